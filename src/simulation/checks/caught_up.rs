//! The promises that must hold in the end, once the faults have stopped.

use std::collections::BTreeMap;

use super::{CheckedManifest, Checker, records};
use crate::archive::PartitionId;
use crate::format::Offset;
use crate::maintain::{Finding, verify};
use crate::simulation::cluster::Cluster;
use crate::simulation::tables;
use crate::testing::broker::ModelReplica;
use crate::testing::orders;

impl Checker {
    /// Checks that the archive has caught up, and that no pins, uploads or garbage are left over.
    /// The error names the first condition that does not hold yet.
    pub async fn check_caught_up(&self, cluster: &Cluster) -> Result<(), String> {
        let leader = &cluster.replicas[cluster.leader];
        let log = &cluster.logs[cluster.leader];
        let require = |holds: bool, what: &str| {
            holds.then_some(()).ok_or_else(|| {
                format!(
                    "{what}: {:?}",
                    self.last_checked.get(&leader.id.topic_id).map(|last| &last.manifest)
                )
            })
        };
        let CheckedManifest { manifest, served } =
            self.last_checked.get(&leader.id.topic_id).ok_or("no manifest")?;
        for &topic_id in self.last_checked.keys().filter(|_| self.scenario.loses_manifests) {
            let partition = self.bucket.archive().partition(PartitionId { topic_id, ..orders(0) });
            require(partition.find_versioned_manifest().await.is_ok(), "a repair")?;
        }
        // An unclean election can leave the log shorter than a trim or a gap of the old history.
        let ahead = self.scenario.unclean_elections && manifest.next_offset > cluster.end();
        require(manifest.next_offset == cluster.end() || ahead, "the archive's end")?;
        require(manifest.last_stable_offset() == manifest.next_offset, "a transaction stays open")?;

        let on_a_broker = cluster.replicas.iter().map(|replica| replica.start()).min().unwrap();
        // Fetches begin at the leader's log start.
        let on_a_broker =
            if self.scenario.cluster_offloaders > 0 { leader.start() } else { on_a_broker };
        let required_from = if self.scenario.lossless { Offset::ZERO } else { on_a_broker };
        for batch in log.iter().filter(|batch| {
            batch.header.base_offset >= required_from
                && batch.header.next_offset() > manifest.trimmed_to
        }) {
            let cleaned = cluster.cleaned.contains(&(leader.id.topic_id, batch.header.base_offset));
            let served_in_parts = || {
                let offsets = batch.header.offsets();
                let parts = served.iter().filter(|part| offsets.contains(&part.header.base_offset));
                let wanted = batch.within(manifest.trimmed_to..Offset::MAX).unwrap();
                parts.flat_map(records).eq(records(&wanted))
            };
            require(
                served.contains(batch) || served_in_parts() || cleaned || self.scenario.keys,
                &format!("offset {}", batch.header.base_offset),
            )?;
        }
        let admits_missed_tombstones =
            self.scenario.compacts_and_deletes() && manifest.may_lack_tombstones();
        if self.scenario.keys && manifest.gaps.is_empty() && !ahead && !admits_missed_tombstones {
            let found =
                tables::of_archive(&self.history(leader.id.topic_id, manifest.clone())).await;
            let mut expected = tables::of_log(log, manifest.offsets());
            // A broker's cleaner can drop a record for a later one that an unclean election then undoes.
            let lost_by_broker = |value: &[u8]| {
                let offset = str::from_utf8(value)
                    .unwrap()
                    .split(['=', '@'])
                    .nth(1)
                    .unwrap()
                    .parse()
                    .unwrap();
                cluster.was_unclean
                    && cluster.cleaned.contains(&(leader.id.topic_id, Offset(offset)))
            };
            expected.retain(|key, value| found.contains_key(key) || !lost_by_broker(value));
            require(found == expected, &format!("the table {found:?}, for {expected:?}"))?;
        }
        let current = self.archive.topic("orders").await.unwrap().map(|topic| topic.id);
        require(current == Some(leader.id.topic_id), "the current topic")?;
        require(
            self.bucket.contents().uploads.values().all(BTreeMap::is_empty),
            "an upload that was never aborted",
        )?;
        // If the archive lacks nothing below its end, only active segments may still be pinned.
        if manifest.wanted().len() == 1 {
            let pins_of = |replica: &ModelReplica| replica.disk.files().paths("/frostline", ".log");
            let mut pins = cluster.replicas.iter().flat_map(pins_of);
            let is_of_active_segment = |pin: &str| {
                cluster.replicas.iter().any(|replica| {
                    pin.contains(&format!("/{:020}-", replica.segments.last().unwrap().0))
                })
            };
            let stray = pins.find(|pin| {
                pin.to_str().is_some_and(|pin| {
                    pin.contains(&leader.id.topic_id.to_string()) && !is_of_active_segment(pin)
                })
            });
            require(stray.is_none(), &format!("the pin {stray:?}"))?;
        }
        for &topic_id in self.last_checked.keys() {
            let partition = self.bucket.archive().partition(PartitionId { topic_id, ..orders(0) });
            let report = verify(&partition, true).await.unwrap();
            assert!(
                !report.findings.iter().any(|finding| matches!(finding, Finding::Damage { .. })),
                "{report:?}"
            );
            // An unlisted upload past the archive's end may be its records' last copy, so it stays.
            let end = self.last_checked[&topic_id].manifest.next_offset;
            let is_garbage = |object: &str| {
                let base = object.rsplit('/').next().unwrap().split('-').next().unwrap();
                base.parse().map_or(true, |base| Offset(base) < end)
            };
            let orphan = (report.findings.iter())
                .find(|it| matches!(it, Finding::Orphan { object, .. } if is_garbage(object)));
            require(
                orphan.is_none() || self.scenario.maintenance.is_none(),
                &format!("{orphan:?}"),
            )?;
        }
        require(self.bucket.keys(".garbage").is_empty(), "a note of garbage")
    }
}

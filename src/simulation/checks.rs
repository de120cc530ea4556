//! The promises, checked against the model for every manifest that the store accepts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Tally;
use super::cluster::Cluster;
use super::world::Weather;
use crate::archive::{Archive, Entry, Manifest, PartitionId};
use crate::format::{Batch, BatchHeader, Offset, Outcome, TopicId, document};
use crate::maintain::{Finding, verify};
use crate::replay::{History, Isolation};
use crate::testing::store::Bucket;
use crate::testing::{consumer, orders};

pub struct Checker {
    bucket: Bucket,
    archive: Archive,
    weather: Weather,
    /// For each topic, the last manifest checked and the batches that it served.
    last: BTreeMap<TopicId, (Arc<Manifest>, Vec<Batch>)>,
    pub tally: Tally,
}

impl Checker {
    pub fn new(bucket: &Bucket, weather: Weather) -> Self {
        Self {
            bucket: bucket.clone(),
            archive: bucket.archive(),
            weather,
            last: BTreeMap::new(),
            tally: Tally::new(),
        }
    }

    fn count(&mut self, name: &'static str, happened: bool) {
        if happened {
            *self.tally.entry(name).or_default() += 1;
        }
    }

    pub async fn check_new_manifests(&mut self, cluster: &Cluster) {
        let manifests = std::mem::take(&mut self.bucket.contents().manifests);
        for (key, bytes) in manifests {
            let topic_id = key.split('/').nth(1).unwrap().parse().unwrap();
            let manifest: Arc<Manifest> = Arc::new(document::decode(&bytes).unwrap());
            let history = History::new(
                self.archive.partition(PartitionId { topic_id, ..orders(0) }),
                manifest.clone(),
            );
            let served = consumer::stored(&history).await;
            for batch in &served {
                assert!(
                    cluster.committed[&topic_id].contains(&batch.bytes),
                    "never committed: {:?}",
                    batch.header
                );
            }
            assert!(
                served.is_sorted_by(|a, b| a.header.next_offset() <= b.header.base_offset),
                "served twice"
            );
            let held = offsets_of(&served);
            for offset in (manifest.start_offset.0..manifest.next_offset.0).map(Offset) {
                let known = held.contains(&offset) || manifest.gap_at(offset).is_some();
                assert!(
                    known || cluster.cleaned.contains(&(topic_id, offset)),
                    "offset {offset} is silently lost in {manifest:?} ({:?})",
                    self.weather
                );
            }
            self.check_isolation(&history, &served).await;
            if let Some((before, served_before)) =
                self.last.insert(topic_id, (manifest.clone(), served))
            {
                self.check_succession(&before, &served_before, &manifest, &held);
            }
        }
    }

    fn check_succession(
        &mut self,
        before: &Manifest,
        served: &[Batch],
        after: &Manifest,
        held: &BTreeSet<Offset>,
    ) {
        assert_eq!(
            after.revision,
            before.revision + 1,
            "a write was not based on the one before it"
        );
        assert!(after.leader_epoch >= before.leader_epoch && after.trimmed_to >= before.trimmed_to);
        let diverged = after.divergences.last().filter(|new| !before.divergences.contains(new));
        assert!(
            diverged.is_none() || self.weather.unclean_elections,
            "a divergence after clean elections"
        );
        let kept =
            after.trimmed_to..diverged.map_or(Offset::MAX, |divergence| divergence.offsets.start);
        let lost = offsets_of(served)
            .into_iter()
            .find(|offset| kept.contains(offset) && !held.contains(offset));
        assert_eq!(lost, None, "an archived offset disappeared between {before:?} and {after:?}");
        let missing = |manifest: &Manifest| {
            manifest.gaps.iter().map(|gap| gap.offsets.end - gap.offsets.start).sum::<i64>()
        };
        self.count("divergence", diverged.is_some());
        self.count("gap", missing(after) > missing(before));
        self.count(
            "gap filled",
            missing(after) < missing(before) && after.trimmed_to == before.trimmed_to,
        );
        self.count("takeover", after.writer != before.writer);
        self.count("trim", after.trimmed_to > before.trimmed_to);
        self.count("page", after.entries.iter().any(|entry| entry.level() > 1));
        self.count(
            "cleaned",
            after
                .entries
                .iter()
                .any(|entry| matches!(entry, Entry::Segment(segment) if segment.cleaned)),
        );
    }

    /// Works out from the batches alone what `read_committed` must show.
    async fn check_isolation(&mut self, history: &History, served: &[Batch]) {
        let (manifest, stable) = (&history.manifest, history.manifest.last_stable_offset());
        let mut expected = Vec::new();
        for (nth, batch) in served
            .iter()
            .enumerate()
            .filter(|(_, batch)| batch.header.base_offset.max(manifest.start_offset) < stable)
        {
            let header = &batch.header;
            let gap = manifest
                .gaps
                .iter()
                .map(|gap| gap.offsets.start)
                .find(|&gap| gap > header.base_offset);
            let reachable = served[nth..]
                .iter()
                .take_while(|later| gap.is_none_or(|gap| later.header.base_offset < gap));
            let outcome = reachable
                .filter(|later| later.header.producer_id == header.producer_id)
                .find_map(|later| later.marker().unwrap());
            assert!(
                !header.awaits_marker() || outcome.is_some() || gap.is_some(),
                "an open transaction is readable"
            );
            self.count("withheld", header.awaits_marker() && outcome.is_none());
            if !header.has(BatchHeader::CONTROL)
                && (!header.awaits_marker() || outcome == Some(Outcome::Commit))
            {
                expected.push(header.base_offset);
            }
        }
        let bytes = if manifest.revision.is_multiple_of(2) { 200 } else { 1 << 20 };
        let replies =
            consumer::replies(history, manifest.start_offset, Isolation::ReadCommitted, bytes)
                .await;
        let shown: Vec<_> = replies
            .iter()
            .flat_map(consumer::visible)
            .map(|batch| batch.header.base_offset)
            .collect();
        assert_eq!(shown, expected, "read_committed is wrong for {manifest:?}");
    }

    /// What is still lacking, if anything.
    pub async fn caught_up(&self, cluster: &Cluster) -> Result<(), String> {
        let (leader, log) = (&cluster.replicas[cluster.leader], &cluster.logs[cluster.leader]);
        let require = |holds: bool, what: &str| {
            holds.then_some(()).ok_or_else(|| {
                format!("{what}: {:?}", self.last.get(&leader.id.topic_id).map(|last| &last.0))
            })
        };
        let (manifest, served) = self.last.get(&leader.id.topic_id).ok_or("no manifest")?;
        // An unclean election can leave the log shorter than a trim or a gap of the old history.
        let ahead = self.weather.unclean_elections && manifest.next_offset > cluster.end();
        require(manifest.next_offset == cluster.end() || ahead, "the archive's end")?;
        require(manifest.last_stable_offset() == manifest.next_offset, "a transaction stays open")?;

        let on_a_broker = cluster.replicas.iter().map(|replica| replica.start()).min().unwrap();
        let owed_from = if self.weather.lossless { Offset::ZERO } else { on_a_broker };
        for batch in log.iter().filter(|batch| {
            batch.header.base_offset >= owed_from
                && batch.header.next_offset() > manifest.trimmed_to
        }) {
            let cleaned = cluster.cleaned.contains(&(leader.id.topic_id, batch.header.base_offset));
            require(
                served.contains(batch) || cleaned,
                &format!("offset {}", batch.header.base_offset),
            )?;
        }
        let current = self.archive.topic("orders").await.unwrap().map(|topic| topic.id);
        require(current == Some(leader.id.topic_id), "the current topic")?;
        require(
            self.bucket.contents().uploads.values().all(BTreeMap::is_empty),
            "an upload that was never aborted",
        )?;
        if manifest.wanted().len() == 1 {
            let under = |replica: &crate::testing::broker::ModelReplica| {
                replica.disk.files().paths("/frostline", ".log")
            };
            let mut pins = cluster.replicas.iter().flat_map(under);
            let active = |pin: &str| {
                cluster
                    .replicas
                    .iter()
                    .any(|r| pin.contains(&format!("/{:020}-", r.segments.last().unwrap().0)))
            };
            let stray = pins.find(|pin| {
                pin.to_str().is_some_and(|pin| {
                    pin.contains(&leader.id.topic_id.to_string()) && !active(pin)
                })
            });
            require(stray.is_none(), &format!("the pin {stray:?}"))?;
        }
        let report = verify(&self.archive.partition(leader.id.clone()), true).await.unwrap();
        assert!(
            !report.findings.iter().any(|finding| matches!(finding, Finding::Damage { .. })),
            "{report:?}"
        );
        Ok(())
    }
}

fn offsets_of(batches: &[Batch]) -> BTreeSet<Offset> {
    batches
        .iter()
        .flat_map(|batch| batch.header.base_offset.0..batch.header.next_offset().0)
        .map(Offset)
        .collect()
}

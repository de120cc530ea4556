//! The promises, checked against the model for every manifest that the store accepts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;

use super::cluster::Cluster;
use super::scenario::Scenario;
use super::{Tally, tables};
use crate::archive::{Archive, Divergence, Entry, Manifest, PartitionId};
use crate::format::{Batch, BatchHeader, MarkerType, Offset, Record, TopicId, batches, document};
use crate::maintain::{Finding, verify};
use crate::replay::{History, Isolation};
use crate::testing::store::Bucket;
use crate::testing::{consumer, orders};

pub struct Checker {
    bucket: Bucket,
    archive: Archive,
    scenario: Scenario,
    /// For each topic, the last manifest checked and the batches that it served.
    last: BTreeMap<TopicId, (Arc<Manifest>, Vec<Batch>)>,
    /// Every manifest that was written on top of the one before it, by key.
    revisions: BTreeMap<String, Vec<Bytes>>,
    /// Every offset that a manifest has listed as lost and accepted.
    pub accepted: BTreeSet<(TopicId, Offset)>,
    pub tally: Tally,
}

impl Checker {
    pub fn new(bucket: &Bucket, scenario: Scenario) -> Self {
        Self {
            bucket: bucket.clone(),
            archive: bucket.historian(),
            scenario,
            last: BTreeMap::new(),
            revisions: BTreeMap::new(),
            accepted: BTreeSet::new(),
            tally: Tally::new(),
        }
    }

    /// The manifest as it was `age` commits ago, if the loss of all since then would leave a trace.
    pub fn earlier_manifest(&self, key: &str, age: usize) -> Option<Bytes> {
        let revisions = self.revisions.get(key)?;
        let copy_key = format!("=topics/{}", key.replace(".json", "-copy.json"));
        let copy = self.bucket.contents().objects.get(&copy_key).cloned();
        let is_copied = copy.as_ref() == revisions.last();
        revisions.iter().rev().nth(age).filter(|_| is_copied).cloned()
    }

    /// No object is deleted while a manifest lists it, and none is listed once it is deleted.
    async fn check_listed(&self, history: &History) {
        let (partition, manifest) = (&history.partition, &history.manifest);
        for entries in manifest
            .divergences
            .iter()
            .map(|divergence| &divergence.entries)
            .chain([&manifest.entries])
        {
            let mut walk = partition.walk(entries, |_| true);
            while let Some(entry) = walk.next_entry().await.unwrap() {
                let keys = match &entry {
                    Entry::Segment(segment) => vec![
                        partition.key(&segment.name, "log"),
                        partition.key(&segment.name, "indexes"),
                    ],
                    Entry::Page(page) => vec![partition.key(&page.name, "page")],
                };
                for key in keys {
                    let beside = self
                        .bucket
                        .contents()
                        .attic
                        .get(&key)
                        .map(|(_, beside)| beside.clone().unwrap());
                    let deleted_at =
                        beside.map(|bytes| document::decode::<Manifest>(&bytes).unwrap().revision);
                    assert!(
                        deleted_at.is_none_or(|at| at > manifest.revision),
                        "{key} is listed and deleted"
                    );
                }
            }
        }
    }

    fn history(&self, topic_id: TopicId, manifest: Arc<Manifest>) -> History {
        History::new(self.archive.partition(PartitionId { topic_id, ..orders(0) }), manifest)
    }

    /// Where records have keys, the bucket may drop any that do not change the table.
    async fn check_table(&mut self, history: &History, served: &[Batch], cluster: &Cluster) {
        let (manifest, topic_id) = (&history.manifest, history.partition.id.topic_id);
        let all = || cluster.committed.get(&topic_id).into_iter().flatten();
        for thinned in served.iter().filter(|batch| {
            cluster.committed.get(&topic_id).is_none_or(|all| !all.contains(&batch.bytes))
        }) {
            let same_place = all()
                .filter(|bytes| bytes[..8] == thinned.bytes[..8])
                .flat_map(|bytes| batches(bytes.clone()));
            let mut originals = same_place.map(|batch| records(&batch.unwrap()));
            assert!(
                originals.any(|whole| records(thinned).iter().all(|record| whole.contains(record))),
                "never committed"
            );
        }
        if cluster.was_unclean
            || topic_id != cluster.topic_id()
            || !manifest.gaps.is_empty()
            || manifest.may_lack_tombstones()
        {
            return;
        }
        let expected = tables::of_log(
            &cluster.logs[cluster.leader],
            manifest.start_offset..manifest.last_stable_offset(),
        );
        let found = tables::of_archive(history).await;
        // A first segment that the broker had cleaned can lack a key until its later record arrives.
        let sound = found == expected
            || (self.scenario.compaction
                && found.iter().all(|(key, value)| expected.get(key) == Some(value)));
        assert!(sound, "{found:?} is not {expected:?} in {manifest:?}");
    }

    fn count(&mut self, name: &'static str, happened: bool) {
        if happened {
            *self.tally.entry(name).or_default() += 1;
        }
    }

    pub async fn check_new_manifests(&mut self, cluster: &Cluster) {
        let manifests = std::mem::take(&mut self.bucket.contents().manifests);
        for (&topic_id, (manifest, _)) in &self.last {
            self.check_listed(&self.history(topic_id, manifest.clone())).await;
        }
        for (key, bytes) in manifests {
            let topic_id = key.split('/').nth(1).unwrap().parse().unwrap();
            let manifest: Arc<Manifest> = Arc::new(document::decode(&bytes).unwrap());
            let last = self.last.get(&topic_id).map_or(0, |(last, _)| last.revision);
            if self.scenario.loses_manifests && manifest.revision <= last {
                assert!(manifest.revision > 1, "a new manifest took the place of a lost one");
                // One commit can land on a manifest that was rolled back. Its copy then stops the next.
                continue;
            }
            self.revisions.entry(key).or_default().push(bytes);
            let accepted = manifest.accepted().flat_map(|gap| gap.start.0..gap.end.0);
            self.accepted.extend(accepted.map(|offset| (topic_id, Offset(offset))));
            let history = self.history(topic_id, manifest.clone());
            self.check_listed(&history).await;
            let served = consumer::stored(&history).await;
            if self.scenario.keys {
                self.check_table(&history, &served, cluster).await;
            }
            for batch in served.iter().filter(|_| !self.scenario.keys) {
                let committed = &cluster.committed[&topic_id];
                // Where the archive starts, or a gap ends, may be the middle of a batch.
                let is_part_of = |whole: &Bytes| {
                    let whole = batches(whole.clone()).next().unwrap().unwrap();
                    let offsets = batch.header.offsets();
                    whole.header.offsets().contains(&offsets.start)
                        && whole.within(offsets).unwrap() == *batch
                };
                assert!(
                    committed.contains(&batch.bytes) || committed.iter().any(is_part_of),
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
                    known || self.scenario.keys || cluster.cleaned.contains(&(topic_id, offset)),
                    "offset {offset} is silently lost in {manifest:?} ({:?})",
                    self.scenario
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
        if self.scenario.loses_manifests && after.revision > before.revision + 1 {
            // A repair may lack a commit that landed after the harm, and was not copied yet.
            let lost = offsets_of(served)
                .into_iter()
                .find(|it| *it >= after.trimmed_to && !held.contains(it));
            return assert!(
                lost.is_none() || self.scenario.keys || self.scenario.unclean_elections,
                "a repair lost offset {lost:?}"
            );
        }
        assert_eq!(
            after.revision,
            before.revision + 1,
            "a write was not based on the one before it"
        );
        if before.has_older_history()
            && before.broker_compacts
            && self.scenario.follows_broker
            && !self.scenario.bucket_compacts
        {
            let older = after.trimmed_to..before.broker_cleaning.map_or(Offset::MAX, |it| it.from);
            let lost =
                offsets_of(served).into_iter().find(|it| older.contains(it) && !held.contains(it));
            assert!(lost.is_none(), "older history lost offset {lost:?} by default");
            self.count("older history kept", after.cleaning.is_some());
        }
        // An election can also revive an older history, which disputes offsets below the trim.
        let disputed = before.epochs.disputes(&after.lineage).first().map(|it| it.offsets.start);
        let restart = (before.restart_under(&after.lineage))
            .or(disputed.filter(|&it| it < before.trimmed_to && after.trimmed_to == it));
        self.count("restart", restart.is_some());
        assert!(
            restart.is_none() || self.scenario.unclean_elections,
            "a restart after clean elections"
        );
        if restart.is_some() {
            let kept = after.divergences.last().map(|last| &last.entries);
            return assert!(
                before.entries.is_empty() || kept == Some(&before.entries),
                "a history is lost"
            );
        }
        assert!(after.leader_epoch >= before.leader_epoch && after.trimmed_to >= before.trimmed_to);
        let is_new = |new: &&Divergence| before.divergences.iter().all(|old| old.id() != new.id());
        let diverged = after.divergences.last().filter(is_new);
        assert!(
            diverged.is_none() || self.scenario.unclean_elections,
            "a divergence after clean elections"
        );
        let kept =
            after.trimmed_to..diverged.map_or(Offset::MAX, |divergence| divergence.offsets.start);
        let lost = offsets_of(served)
            .into_iter()
            .find(|offset| kept.contains(offset) && !held.contains(offset));
        assert!(
            lost.is_none() || self.scenario.keys,
            "offset {lost:?} disappeared between {before:?} and {after:?}"
        );
        let held_tombstones = |manifest: &Manifest| {
            manifest.cleaning.as_ref().map_or(0, |done| done.tombstones.len())
        };
        let same_records =
            (after.generation, after.trimmed_to) == (before.generation, before.trimmed_to);
        self.count(
            "tombstone removed",
            same_records && held_tombstones(after) < held_tombstones(before),
        );
        self.count(
            "mirrored",
            self.scenario.compaction
                && after.generation > before.generation
                && after.next_offset > before.next_offset,
        );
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
                && (!header.awaits_marker() || outcome == Some(MarkerType::Commit))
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
        for &topic_id in self.last.keys().filter(|_| self.scenario.loses_manifests) {
            let partition = self.bucket.archive().partition(PartitionId { topic_id, ..orders(0) });
            require(partition.find_snapshot().await.is_ok(), "a repair")?;
        }
        // An unclean election can leave the log shorter than a trim or a gap of the old history.
        let ahead = self.scenario.unclean_elections && manifest.next_offset > cluster.end();
        require(manifest.next_offset == cluster.end() || ahead, "the archive's end")?;
        require(manifest.last_stable_offset() == manifest.next_offset, "a transaction stays open")?;

        let on_a_broker = cluster.replicas.iter().map(|replica| replica.start()).min().unwrap();
        let owed_from = if self.scenario.lossless { Offset::ZERO } else { on_a_broker };
        for batch in log.iter().filter(|batch| {
            batch.header.base_offset >= owed_from
                && batch.header.next_offset() > manifest.trimmed_to
        }) {
            let cleaned = cluster.cleaned.contains(&(leader.id.topic_id, batch.header.base_offset));
            let in_parts = || {
                let offsets = batch.header.offsets();
                let parts = served.iter().filter(|part| offsets.contains(&part.header.base_offset));
                let wanted = batch.within(manifest.trimmed_to..Offset::MAX).unwrap();
                parts.flat_map(records).eq(records(&wanted))
            };
            require(
                served.contains(batch) || in_parts() || cleaned || self.scenario.keys,
                &format!("offset {}", batch.header.base_offset),
            )?;
        }
        let says_so = self.scenario.expires_table() && manifest.may_lack_tombstones();
        if self.scenario.keys && manifest.gaps.is_empty() && !ahead && !says_so {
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
        for &topic_id in self.last.keys() {
            let partition = self.bucket.archive().partition(PartitionId { topic_id, ..orders(0) });
            let report = verify(&partition, true).await.unwrap();
            assert!(
                !report.findings.iter().any(|finding| matches!(finding, Finding::Damage { .. })),
                "{report:?}"
            );
            // An upload that reaches past the end may be its records' last copy, and stays.
            let end = self.last[&topic_id].0.next_offset;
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

fn records(batch: &Batch) -> Vec<Record> {
    batch.records().unwrap().map(Result::unwrap).collect()
}

fn offsets_of(batches: &[Batch]) -> BTreeSet<Offset> {
    batches
        .iter()
        .flat_map(|batch| batch.header.base_offset.0..batch.header.next_offset().0)
        .map(Offset)
        .collect()
}

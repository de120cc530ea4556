//! The promises, checked against the model for every manifest that the store accepts.

mod caught_up;
mod succession;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;

use super::cluster::Cluster;
use super::scenario::Scenario;
use super::{EventCounts, tables};
use crate::archive::{Archive, Manifest, ManifestEntry, PartitionId};
use crate::format::{
    Batch, BatchHeader, LeaderEpoch, MarkerType, Offset, Record, TopicId, batches, document,
};
use crate::replay::{History, Isolation};
use crate::testing::store::{Bucket, Call};
use crate::testing::{consumer, orders};

/// A manifest that passed the checks, and the batches that it served.
struct CheckedManifest {
    manifest: Arc<Manifest>,
    served: Vec<Batch>,
}

pub struct Checker {
    bucket: Bucket,
    /// Reads deleted objects too, so that a manifest can be checked after it was replaced.
    archive: Archive,
    scenario: Scenario,
    last_checked: BTreeMap<TopicId, CheckedManifest>,
    /// Every manifest that was written on top of the one before it, by key.
    revisions: BTreeMap<String, Vec<Bytes>>,
    /// Every offset that a manifest has listed as lost and accepted.
    pub accepted: BTreeSet<(TopicId, Offset)>,
    pub counts: EventCounts,
}

impl Checker {
    pub fn new(bucket: &Bucket, scenario: Scenario) -> Self {
        Self {
            bucket: bucket.clone(),
            archive: bucket.archive_with_deleted_objects(),
            scenario,
            last_checked: BTreeMap::new(),
            revisions: BTreeMap::new(),
            accepted: BTreeSet::new(),
            counts: EventCounts::new(),
        }
    }

    /// The manifest as it was `age` commits before its copy. `None` if the copy lacks more than appends,
    /// because only the copy can reveal a rollback.
    pub fn earlier_manifest(&self, key: &str, age: usize) -> Option<Bytes> {
        let revisions = self.revisions.get(key)?;
        let copy_key = format!("=topics/{}", key.replace(".json", "-copy"));
        let copy = self.bucket.contents().objects.get(&copy_key).cloned()?;
        let copy: Manifest = document::decode_compressed(&copy).unwrap();
        let latest: Manifest = document::decode(revisions.last()?).unwrap();
        let uncopied = latest.revision.checked_sub(copy.revision)?;
        let is_copied = uncopied <= latest.uncopied_appends;
        revisions.iter().rev().nth(age + uncopied as usize).filter(|_| is_copied).cloned()
    }

    /// No object is deleted while a manifest lists it, and none is listed once it is deleted.
    async fn check_listed_objects_exist(&self, history: &History) {
        let partition = &history.partition;
        let manifest = &history.manifest;
        for entries in manifest
            .divergences
            .iter()
            .map(|divergence| &divergence.entries)
            .chain([&manifest.entries])
        {
            let mut walk = partition.walk(entries, |_| true);
            while let Some(entry) = walk.next_entry().await.unwrap() {
                let key = match &entry {
                    ManifestEntry::Segment(segment) => partition.segment_key(segment),
                    ManifestEntry::Page(page) => partition.key(&page.name, "page"),
                };
                let manifest_copy = self
                    .bucket
                    .contents()
                    .deleted
                    .get(&key)
                    .map(|it| it.manifest_copy.clone().unwrap());
                let deleted_at = manifest_copy
                    .map(|bytes| document::decode_compressed::<Manifest>(&bytes).unwrap().revision);
                assert!(
                    deleted_at.is_none_or(|at| at > manifest.revision),
                    "{key} is listed and deleted"
                );
            }
        }
    }

    fn history(&self, topic_id: TopicId, manifest: Arc<Manifest>) -> History {
        History::new(self.archive.partition(PartitionId { topic_id, ..orders(0) }), manifest)
    }

    /// With keys, the archive may drop records. Checks that each one it serves was committed, and
    /// that they build the same table as the leader's log.
    async fn check_table(&mut self, history: &History, served: &[Batch], cluster: &Cluster) {
        let manifest = &history.manifest;
        let topic_id = history.partition.id.topic_id;
        let committed = || cluster.committed.get(&topic_id).into_iter().flatten();
        for rewritten in served.iter().filter(|batch| {
            cluster.committed.get(&topic_id).is_none_or(|all| !all.contains(&batch.bytes))
        }) {
            let same_base_offset = committed()
                .filter(|bytes| bytes[..8] == rewritten.bytes[..8])
                .flat_map(|bytes| batches(bytes.clone()));
            let mut originals = same_base_offset.map(|batch| records(&batch.unwrap()));
            assert!(
                originals
                    .any(|whole| records(rewritten).iter().all(|record| whole.contains(record))),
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
        let matches = found == expected
            || (self.scenario.compaction
                && found.iter().all(|(key, value)| expected.get(key) == Some(value)));
        assert!(matches, "{found:?} is not {expected:?} in {manifest:?}");
    }

    /// No record is in neither tier: below `start`, the archive has each of the leader's records,
    /// unless an operator or a policy has let it go.
    pub fn check_archived_below(&self, cluster: &Cluster, start: Offset) {
        let topic_id = cluster.topic_id();
        let checked = self.last_checked.get(&topic_id);
        let trimmed_to = checked.map_or(Offset::ZERO, |it| it.manifest.trimmed_to);
        let served = checked.iter().flat_map(|it| &it.served);
        let archived: BTreeMap<_, _> = served.flat_map(epochs_by_offset).collect();
        for (offset, epoch) in cluster.logs[cluster.leader].iter().flat_map(epochs_by_offset) {
            assert!(
                !(trimmed_to..start).contains(&offset)
                    || archived.get(&offset) == Some(&epoch)
                    || self.accepted.contains(&(topic_id, offset)),
                "offset {offset} is in neither tier: {:?} ({:?})",
                checked.map(|it| &it.manifest),
                self.scenario
            );
        }
    }

    /// Whether the writer of this first manifest had last looked before the partition had any. No
    /// store can refuse that write once the manifest is lost, and it acts like a rollback.
    fn is_late_creation(&self, key: &str, bytes: &Bytes) -> bool {
        let calls = &self.bucket.contents().calls;
        let calls = Vec::from_iter(calls.iter().filter(|call| call.key == key));
        let first_write = calls.iter().position(|call| call.writes_manifest()).unwrap();
        let is_this_write = |call: &&Call| call.writes_manifest() && call.len == bytes.len() as u64;
        let (before, from) = calls.split_at(calls.iter().rposition(is_this_write).unwrap());
        let last_look = before.iter().rposition(|call| call.client == from[0].client);
        last_look.is_some_and(|look| look < first_write)
    }

    /// Counts the event `name`, if it happened.
    fn count(&mut self, name: &'static str, happened: bool) {
        if happened {
            *self.counts.entry(name).or_default() += 1;
        }
    }

    /// Checks each manifest that was stored since the last call, in order.
    pub async fn check_new_manifests(&mut self, cluster: &Cluster) {
        let manifests = std::mem::take(&mut self.bucket.contents().manifests);
        for (&topic_id, CheckedManifest { manifest, .. }) in &self.last_checked {
            self.check_listed_objects_exist(&self.history(topic_id, manifest.clone())).await;
        }
        for (key, bytes) in manifests {
            let topic_id = key.split('/').nth(1).unwrap().parse().unwrap();
            let manifest: Arc<Manifest> = Arc::new(document::decode(&bytes).unwrap());
            let last_revision =
                self.last_checked.get(&topic_id).map_or(0, |last| last.manifest.revision);
            if self.scenario.loses_manifests && manifest.revision <= last_revision {
                assert!(
                    manifest.revision > 1 || self.is_late_creation(&key, &bytes),
                    "a new manifest took the place of a lost one"
                );
                // One commit can succeed on top of a manifest that was rolled back. The manifest's
                // copy then stops the next commit.
                continue;
            }
            self.revisions.entry(key).or_default().push(bytes);
            let accepted = manifest.accepted().flat_map(|gap| gap.start.0..gap.end.0);
            self.accepted.extend(accepted.map(|offset| (topic_id, Offset(offset))));
            let history = self.history(topic_id, manifest.clone());
            self.check_listed_objects_exist(&history).await;
            let served = consumer::stored(&history).await;
            if self.scenario.keys {
                self.check_table(&history, &served, cluster).await;
            }
            for batch in served.iter().filter(|_| !self.scenario.keys) {
                let committed = &cluster.committed[&topic_id];
                // The archive may start, and a gap may end, in the middle of a batch.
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
            let served_offsets = offsets_of(&served);
            for offset in (manifest.start_offset.0..manifest.next_offset.0).map(Offset) {
                let accounted_for =
                    served_offsets.contains(&offset) || manifest.gap_at(offset).is_some();
                assert!(
                    accounted_for
                        || self.scenario.keys
                        || cluster.cleaned.contains(&(topic_id, offset)),
                    "offset {offset} is silently lost in {manifest:?} ({:?})",
                    self.scenario
                );
            }
            self.check_isolation(&history, &served).await;
            let checked = CheckedManifest { manifest: manifest.clone(), served };
            if let Some(before) = self.last_checked.insert(topic_id, checked) {
                self.check_succession(&before.manifest, &before.served, &manifest, &served_offsets);
            }
        }
    }

    /// Works out from the batches alone what `read_committed` must show, and checks that it does.
    async fn check_isolation(&mut self, history: &History, served: &[Batch]) {
        let manifest = &history.manifest;
        let stable = history.manifest.last_stable_offset();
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
        let visible: Vec<_> = replies
            .iter()
            .flat_map(consumer::visible)
            .map(|batch| batch.header.base_offset)
            .collect();
        assert_eq!(visible, expected, "read_committed is wrong for {manifest:?}");
    }
}

fn records(batch: &Batch) -> Vec<Record> {
    batch.records().unwrap().map(Result::unwrap).collect()
}

/// An offset and an epoch together identify a record.
fn epochs_by_offset(Batch { header, .. }: &Batch) -> impl Iterator<Item = (Offset, LeaderEpoch)> {
    (header.base_offset.0..header.next_offset().0)
        .map(|offset| (Offset(offset), header.leader_epoch))
}

fn offsets_of(batches: &[Batch]) -> BTreeSet<Offset> {
    batches
        .iter()
        .flat_map(|batch| batch.header.base_offset.0..batch.header.next_offset().0)
        .map(Offset)
        .collect()
}

//! Checks each listed segment. A lost index is rebuilt, and damaged records become a gap.

use std::sync::Arc;

use super::batch_scanner::ExpectedContents;
use super::{PartitionRepair, RepairStep};
use crate::archive::{
    Change, Manifest, Partition, PartitionObjects, Replacement, Rewrite, Segment, SegmentIndex,
    VersionedManifest,
};
use crate::base::{Error, ErrorKind, Result};
use crate::store::Condition;

impl PartitionRepair<'_> {
    /// Returns whether any segment was damaged, and so was withdrawn or replaced.
    pub(super) async fn repair_segments(&mut self) -> Result<bool> {
        let Some(mut versioned) = self.partition.find_versioned_manifest().await? else {
            return Ok(false);
        };
        let initial_manifest = versioned.manifest.clone();
        let objects = self.partition.objects().await?;
        let mut found_damage = false;
        for history in self.partition.histories(&initial_manifest) {
            let manifest = history.history_in(initial_manifest.clone()).await?;
            let mut segments = history.segments(&manifest.entries).await?;
            segments.retain(|segment| !self.sound_segments.contains(&segment.name));
            if self.repair.deep {
                (self.progress)(0, segments.iter().map(|segment| segment.bytes).sum());
            }
            for segment in segments {
                let index = self.partition.find_index(&segment.name).await?;
                let index = index.filter(|index| index.log_len() == segment.bytes);
                if !self.check_segment(&manifest, &segment, index.as_ref(), &objects).await? {
                    // A collector may have deleted it since, and then nothing is wrong.
                    self.partition.check_not_collected(&initial_manifest).await?;
                    self.salvage(&history, &mut versioned, &segment, index.as_ref()).await?;
                    found_damage = true;
                }
                self.sound_segments.insert(segment.name);
            }
        }
        Ok(found_damage)
    }

    /// Returns whether the segment's records are sound. If they are and `index` is missing, writes
    /// a new index.
    async fn check_segment(
        &mut self,
        manifest: &Manifest,
        segment: &Segment,
        index: Option<&SegmentIndex>,
        objects: &PartitionObjects,
    ) -> Result<bool> {
        if objects.get(&segment.name, "log").map(|object| object.len) != Some(segment.bytes) {
            return Ok(false);
        }
        if let Some(index) = index {
            return Ok(
                !self.repair.deep || self.scan_segment(manifest, segment, index).await?.is_sound
            );
        }
        let expected = ExpectedContents {
            len: segment.bytes,
            start: segment.offsets.start,
            ends: vec![segment.offsets.end],
            epochs: manifest.epochs.clone(),
            adopted_at: manifest.adopted_at(),
        };
        let reindexed = self.reindex(&segment.name, expected).await?;
        if !reindexed.lost.is_empty() {
            return Ok(false);
        }
        let key = self.partition.key(&segment.name, "indexes");
        let index = vec![reindexed.indexer.index.encode()];
        self.repair.archive.store.put(&key, index, Condition::Always).await?;
        self.steps.push(RepairStep::Index(segment.name.clone()));
        Ok(true)
    }

    /// Replaces a damaged segment with copies of its sound batches. The other offsets become gaps.
    async fn salvage(
        &mut self,
        history: &Partition,
        versioned: &mut VersionedManifest,
        segment: &Segment,
        index: Option<&SegmentIndex>,
    ) -> Result<()> {
        self.partition.refresh(versioned).await?;
        let manifest = history.history_in(versioned.manifest.clone()).await?;
        let start = segment.offsets.start.max(manifest.start_offset);
        let copies =
            self.copy_sound_batches(&manifest, segment, index, start..segment.offsets.end).await?;

        let mut lost = Vec::new();
        let mut copied_to = start;
        for offsets in copies.iter().map(|uploaded| &uploaded.segment.offsets) {
            lost.push(std::mem::replace(&mut copied_to, offsets.end)..offsets.start);
        }
        lost.push(copied_to..segment.offsets.end);
        lost.retain(|offsets| !offsets.is_empty());

        let changes = match copies.first().filter(|_| lost.is_empty()) {
            // Nothing was lost. Unlike a withdrawal, a rewrite does not mark tombstones as missed.
            Some(whole) => {
                let sources = vec![segment.clone()];
                let segment = whole.segment.clone().replacing(&sources);
                let replacements = vec![Replacement { sources, segment }];
                vec![Change::Rewrite(Arc::new(Rewrite { replacements, ..Rewrite::default() }))]
            }
            None => {
                let replica_epoch = Some(manifest.leader_epoch);
                let adds = copies
                    .into_iter()
                    .map(|it| Change::Add { uploaded: Arc::new(it), replica_epoch });
                std::iter::once(Change::Withdraw(Arc::new(segment.clone()))).chain(adds).collect()
            }
        };
        if !self.partition.commit(versioned, &history.wrap_changes(changes)).await? {
            return Err(Error::new(ErrorKind::Conflict, "its segments changed during the repair"));
        }
        self.steps.push(RepairStep::Salvage { name: segment.name.clone(), lost });
        let repaired = history.history_in(versioned.manifest.clone()).await?;
        self.steps.extend(RepairStep::if_tombstones_newly_missed(&manifest, &repaired));
        Ok(())
    }
}

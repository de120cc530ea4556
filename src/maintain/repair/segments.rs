//! Checks each listed segment. A damaged one is written again, and records that it has lost
//! become a gap.

use std::sync::Arc;

use super::records::Source;
use super::unindexed::SegmentObject;
use super::{PartitionRepair, RepairStep};
use crate::archive::{
    Change, Manifest, Partition, PartitionObjects, Replacement, Rewrite, Segment, SegmentIndex,
    VersionedManifest,
};
use crate::base::{Error, ErrorKind, Result};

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
                let index = self.partition.examine_index(&segment).await?;
                if !self.is_sound(&manifest, &segment, index.as_ref(), &objects).await? {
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

    async fn is_sound(
        &self,
        manifest: &Manifest,
        segment: &Segment,
        index: Option<&SegmentIndex>,
        objects: &PartitionObjects,
    ) -> Result<bool> {
        let len = objects.of_segment(segment).map(|object| object.len);
        match index.filter(|_| len == Some(segment.stored_bytes())) {
            Some(index) if self.repair.deep => {
                Ok(self.scan_segment(manifest, segment, index).await?.is_sound)
            }
            found => Ok(found.is_some()),
        }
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
        let source = Source { segment, object: SegmentObject::of(segment), index };
        let copies = self.copy_sound_batches(&manifest, source, start..segment.offsets.end).await?;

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
        let object = format!("{}.{}", segment.name, segment.format().extension());
        self.steps.push(RepairStep::Salvage { object, lost });
        let repaired = history.history_in(versioned.manifest.clone()).await?;
        self.steps.extend(RepairStep::if_tombstones_newly_missed(&manifest, &repaired));
        Ok(())
    }
}

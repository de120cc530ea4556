//! Checks each listed segment. A lost index is rebuilt, and damaged records become a gap.

use std::sync::Arc;

use super::pieces::Expected;
use super::{RepairStep, Work};
use crate::archive::{
    Change, Manifest, Partition, PartitionObjects, Replacement, Rewrite, Segment, SegmentIndex,
    VersionedManifest,
};
use crate::base::{Error, ErrorKind, Result};
use crate::store::Condition;

impl Work<'_> {
    /// Returns whether any was withdrawn.
    pub(super) async fn repair_segments(&mut self) -> Result<bool> {
        let Some(mut snapshot) = self.partition.find_snapshot().await? else { return Ok(false) };
        let listing = snapshot.manifest.clone();
        let objects = self.partition.objects().await?;
        let mut withdrew = false;
        for history in self.partition.histories(&listing) {
            let manifest = history.history_in(listing.clone()).await?;
            let mut segments = history.segments(&manifest.entries).await?;
            segments.retain(|segment| !self.sound.contains(&segment.name));
            if self.repair.deep {
                (self.progress)(0, segments.iter().map(|segment| segment.bytes).sum());
            }
            for segment in segments {
                let index = self.partition.find_index(&segment.name).await?;
                let index = index.filter(|index| index.log_len() == segment.bytes);
                if !self.check(&manifest, &segment, index.as_ref(), &objects).await? {
                    // A collector may have deleted it since, and then nothing is wrong.
                    self.partition.check_not_collected(&listing).await?;
                    self.salvage(&history, &mut snapshot, &segment, index.as_ref()).await?;
                    withdrew = true;
                }
                self.sound.insert(segment.name);
            }
        }
        Ok(withdrew)
    }

    /// Whether its records are sound. If only its index is not, that is written again.
    async fn check(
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
            return Ok(!self.repair.deep || self.survey(segment, index).await?.2);
        }
        let expected = Expected {
            len: segment.bytes,
            start: segment.offsets.start,
            ends: vec![segment.offsets.end],
            epochs: manifest.epochs.clone(),
        };
        let found = self.reindex(&segment.name, expected).await?;
        if !found.lost.is_empty() {
            return Ok(false);
        }
        let key = self.partition.key(&segment.name, "indexes");
        let index = vec![found.indexer.index.encode()];
        self.repair.archive.store.put(&key, index, Condition::Always).await?;
        self.steps.push(RepairStep::Index(segment.name.clone()));
        Ok(true)
    }

    async fn salvage(
        &mut self,
        history: &Partition,
        snapshot: &mut VersionedManifest,
        segment: &Segment,
        index: Option<&SegmentIndex>,
    ) -> Result<()> {
        self.partition.refresh(snapshot).await?;
        let manifest = history.history_in(snapshot.manifest.clone()).await?;
        let start = segment.offsets.start.max(manifest.start_offset);
        let runs = self.copy(&manifest, segment, index, start..segment.offsets.end).await?;

        let mut lost = Vec::new();
        let mut reached = start;
        for offsets in runs.iter().map(|staged| &staged.segment.offsets) {
            lost.push(std::mem::replace(&mut reached, offsets.end)..offsets.start);
        }
        lost.push(reached..segment.offsets.end);
        lost.retain(|offsets| !offsets.is_empty());

        let changes = match runs.first().filter(|_| lost.is_empty()) {
            // With no gap in between, nothing falls into doubt.
            Some(whole) => {
                let sources = vec![segment.clone()];
                let segment = whole.segment.clone().replacing(&sources);
                let replacements = vec![Replacement { sources, segment }];
                vec![Change::Rewrite(Arc::new(Rewrite { replacements, ..Rewrite::default() }))]
            }
            None => {
                let replica = Some(manifest.leader_epoch);
                let adds = runs.into_iter().map(|it| Change::Add { staged: Arc::new(it), replica });
                std::iter::once(Change::Withdraw(Arc::new(segment.clone()))).chain(adds).collect()
            }
        };
        if !self.partition.commit(snapshot, &history.address(changes)).await? {
            return Err(Error::new(ErrorKind::Conflict, "its segments changed during the repair"));
        }
        self.steps.push(RepairStep::Salvage { name: segment.name.clone(), lost });
        let repaired = history.history_in(snapshot.manifest.clone()).await?;
        self.steps.extend(RepairStep::new_doubt(&manifest, &repaired));
        Ok(())
    }
}

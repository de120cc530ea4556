//! Checks each listed segment. A lost index is rebuilt, and damaged records become a gap.

use std::sync::Arc;

use super::{Step, Work};
use crate::archive::store::Condition;
use crate::archive::{Change, Manifest, Objects, Partition, Segment, SegmentIndex, Snapshot};
use crate::error::{Error, ErrorKind, Result};

impl Work<'_> {
    /// Returns whether any was withdrawn.
    pub(super) async fn repair_segments(&mut self) -> Result<bool> {
        let Some(mut snapshot) = self.partition.find_snapshot().await? else { return Ok(false) };
        let listing = snapshot.manifest.clone();
        let objects = self.partition.objects().await?;
        let mut histories = vec![self.partition.clone()];
        for divergence in &listing.divergences {
            let mut history = self.partition.clone();
            history.id.set_aside = Some(divergence.place(&history.id));
            histories.push(history);
        }
        let mut withdrew = false;
        for history in histories {
            let manifest = history.history_in(listing.clone()).await?;
            let mut segments = history.segments(&manifest.entries).await?;
            segments.retain(|segment| !self.sound.contains(&segment.name));
            if self.repair.deep {
                (self.progress)(0, segments.iter().map(|segment| segment.bytes).sum());
            }
            for segment in segments {
                if let Some(index) = self.check(&manifest, &segment, &objects).await? {
                    // A collector may have deleted it since, and then nothing is wrong.
                    self.partition.check_not_collected(&listing).await?;
                    self.salvage(&history, &mut snapshot, &segment, &index).await?;
                    withdrew = true;
                }
                self.sound.insert(segment.name);
            }
        }
        Ok(withdrew)
    }

    /// If its records are damaged, an index of as many of them as can be found.
    async fn check(
        &mut self,
        manifest: &Manifest,
        segment: &Segment,
        objects: &Objects,
    ) -> Result<Option<SegmentIndex>> {
        let len = objects.get(&segment.name, "log").map(|object| object.len);
        let index = self.partition.find_index(&segment.name).await?;
        if let Some(index) = index.filter(|index| index.log_len() == segment.bytes) {
            let is_sound = len == Some(segment.bytes)
                && (!self.repair.deep || self.survey(segment, &index).await?.2);
            return Ok((!is_sound).then_some(index));
        }
        let found = self.reindex(&segment.name, segment.offsets.start).await?;
        let has_known_epochs = found.epochs.iter().all(|(epoch, run)| {
            manifest.epochs.epoch_at(run.end + -1).is_none_or(|known| known == epoch)
        });
        if !has_known_epochs || found.next_offset > segment.offsets.end {
            return Ok(Some(SegmentIndex::default()));
        }
        if len != Some(segment.bytes) || found.index.log_len() != segment.bytes {
            return Ok(Some(found.index));
        }
        let key = self.partition.key(&segment.name, "indexes");
        self.repair.archive.store.put(&key, vec![found.index.encode()], Condition::Always).await?;
        self.steps.push(Step::Index(segment.name.clone()));
        Ok(None)
    }

    async fn salvage(
        &mut self,
        history: &Partition,
        snapshot: &mut Snapshot,
        segment: &Segment,
        index: &SegmentIndex,
    ) -> Result<()> {
        self.partition.refresh(snapshot).await?;
        let manifest = history.history_in(snapshot.manifest.clone()).await?;
        let start = segment.offsets.start.max(manifest.start_offset);
        let end = match index.chunks.last() {
            _ if index.log_len() == segment.bytes => segment.offsets.end,
            last => last.map_or(start, |last| last.next_offset.max(start)),
        };
        let runs = self.copy(&manifest, segment, index, start..end).await?;

        let mut lost = Vec::new();
        let mut reached = start;
        for offsets in runs.iter().map(|staged| &staged.segment.offsets) {
            lost.push(std::mem::replace(&mut reached, offsets.end)..offsets.start);
        }
        lost.push(reached..segment.offsets.end);
        lost.retain(|offsets| !offsets.is_empty());

        let replica = Some(manifest.leader_epoch);
        let adds = runs.into_iter().map(|staged| Change::Add { staged: Arc::new(staged), replica });
        let changes = std::iter::once(Change::Withdraw(Arc::new(segment.clone()))).chain(adds);
        if !self.partition.commit(snapshot, &history.address(changes.collect())).await? {
            return Err(Error::new(ErrorKind::Conflict, "its segments changed during the repair"));
        }
        self.steps.push(Step::Salvage { name: segment.name.clone(), lost });
        Ok(())
    }
}

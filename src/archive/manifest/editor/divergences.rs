//! The changes that set a history aside, or alter an earlier history.

use std::ops::Range;

use super::{ManifestEditor, transactions_of};
use crate::archive::{Change, Divergence, DivergenceId, Manifest, UploadedSegment};
use crate::base::Result;
use crate::format::{EpochHistory, EpochRuns, Offset};

impl ManifestEditor<'_> {
    /// Moves the segments with `superseded` offsets into a new divergence.
    pub(super) async fn set_aside(&mut self, superseded: Range<Offset>) -> Result<()> {
        let diverges_at = superseded.start;
        let old_end = self.manifest.next_offset;
        let first_kept =
            self.partition.expand_pages_at(&mut self.manifest.entries, superseded.end).await?;
        let kept = self.manifest.entries.split_off(first_kept);
        let entries = self.rewind(diverges_at).await?;
        let manifest = &mut self.manifest;
        manifest.cut_adoptions_at(diverges_at);
        // Compaction may have dropped records in favour of those that are now superseded.
        if manifest.cleaning.is_some() {
            manifest.note_missed_tombstones(diverges_at);
        }
        if let Some(cleaned) = &mut manifest.broker_cleaning {
            cleaned.to = cleaned.to.min(diverges_at);
        }
        manifest.divergences.push(Divergence {
            offsets: diverges_at..superseded.end.min(old_end),
            leader_epoch: manifest.lineage.latest().unwrap_or_default(),
            found_at: self.now,
            entries,
            detached: false,
            manifest: None,
        });
        manifest.epochs.remove(manifest.next_offset..superseded.end);
        // Later segments already follow the new leader. Adding them again gives them the right open
        // transactions.
        let mut kept = self.partition.walk(&kept, |_| true);
        while let Some(segment) = kept.next().await? {
            let transactions = transactions_of(self.partition, &segment).await?.unwrap_or_default();
            let epochs = EpochRuns::default();
            self.add(&UploadedSegment {
                segment,
                transactions,
                epochs,
                first_copy_bytes_before: None,
                has_all_tombstones: false,
            })
            .await?;
        }
        Ok(())
    }

    /// Applies `changes` to an earlier history. Returns false if none applied.
    pub(super) async fn change_set_aside(
        &mut self,
        id: DivergenceId,
        changes: &[Change],
    ) -> Result<bool> {
        let history = self.partition.set_aside_in(&self.manifest, id).await?;
        let mut editor = ManifestEditor::new(self.partition, history);
        let Some(history) = Box::pin(editor.apply(changes)).await? else { return Ok(false) };
        let divergences = &mut self.manifest.divergences;
        if history.offsets().is_empty() {
            divergences.retain(|divergence| divergence.id() != id);
        } else if let Some(divergence) = divergences.iter_mut().find(|it| it.id() == id) {
            divergence.set_history(history);
        }
        Ok(true)
    }

    /// Sets the whole archive aside, and leaves an empty manifest that begins at `start`.
    pub(super) async fn restart(&mut self, lineage: &EpochHistory, start: Offset) -> Result<()> {
        let mut divergences = self.manifest.divergences.clone();
        for divergence in divergences.iter_mut().filter(|divergence| !divergence.detached) {
            divergence
                .set_history(self.partition.set_aside_in(&self.manifest, divergence.id()).await?);
            divergence.detached = true;
        }
        let old = std::mem::take(&mut self.manifest);
        self.manifest = Manifest {
            revision: old.revision,
            writer: old.writer.clone(),
            trimmed_to: start,
            start_offset: start,
            next_offset: start,
            leader_epoch: old.leader_epoch,
            lineage: lineage.clone(),
            fence: old.fence,
            generation: old.generation,
            broker_compacts: old.broker_compacts,
            kept_whole: old.kept_whole,
            adoptions: old.adoptions.clone(),
            cleaning: old.cleaning.clone(),
            ..Manifest::default()
        };
        self.manifest.cut_adoptions_at(start);
        self.manifest.begin_generation();
        if !old.entries.is_empty() {
            let epoch = lineage.latest().unwrap_or_default();
            divergences.push(Divergence::detaching(old, epoch, self.now));
        }
        self.manifest.divergences = divergences;
        Ok(())
    }
}

//! The changes that swap segments for compacted or merged ones.

use std::collections::BTreeSet;
use std::ops::Range;

use super::ManifestEditor;
use crate::archive::{ManifestEntry, Mirror, Replacement, Rewrite};
use crate::base::Result;
use crate::format::{Offset, OpenTransactions, ProducerId, TransactionSummary};

impl ManifestEditor<'_> {
    /// Returns false if a source segment is no longer listed as it was read.
    pub(super) async fn rewrite(&mut self, rewrite: &Rewrite) -> Result<bool> {
        let manifest = &mut self.manifest;
        for Replacement { sources, segment } in &rewrite.replacements {
            let mut end = 0;
            for source in sources {
                let last_offset = source.offsets.end + -1;
                let at = self.partition.expand_pages_at(&mut manifest.entries, last_offset).await?;
                if !matches!(manifest.entries.get(at), Some(ManifestEntry::Segment(listed)) if listed == source)
                {
                    return Ok(false);
                }
                end = at + 1;
            }
            manifest
                .entries
                .splice(end - sources.len()..end, [ManifestEntry::Segment(segment.clone())]);
        }
        if rewrite.removes_tombstones {
            // Refuse older records from now on, since they could revive the deleted keys.
            manifest.trimmed_to = manifest.start_offset;
        }
        if let Some((cleaning, pass)) = manifest.cleaning.as_mut().zip(rewrite.completes.as_ref()) {
            cleaning.advance(pass, self.now);
        }
        Ok(true)
    }

    /// Returns false if the mirror is empty, or starts inside an archived segment.
    pub(super) async fn mirror(&mut self, mirror: &Mirror) -> Result<bool> {
        let Some(Range { start, .. }) = mirror.offsets() else { return Ok(false) };
        let uncommitted = self.uncommitted_at(mirror.log_start).await?;
        self.rewind(start).await?;
        if self.manifest.next_offset < start {
            return Ok(false);
        }
        let manifest = &mut self.manifest;
        manifest.start_offset = manifest.start_offset.min(start);
        manifest.next_offset = start;
        for mut uploaded in mirror.segments.iter().cloned() {
            if uploaded.segment.cleaned && uploaded.segment.offsets.start >= mirror.log_start {
                // The cleaner keeps a marker only while the broker has its transaction's records.
                // So for a transaction from before the broker's log start, keep the outcome that
                // the archive knew.
                let open = &mut self.manifest.open_transactions;
                open.0.retain(|producer, first| {
                    *first >= mirror.log_start || uncommitted.contains(producer)
                });
                uploaded.segment.undecided = open.clone();
                uploaded.segment.undecided.0.retain(|_, first| *first < mirror.log_start);
            }
            self.add(&uploaded).await?;
        }
        let manifest = &mut self.manifest;
        manifest.clear_missed_tombstones();
        let keeps_older_records = manifest.start_offset < mirror.log_start;
        manifest.tombstones_missed_below = keeps_older_records.then_some(mirror.log_start);
        Ok(true)
    }

    /// The producers of transactions that are open at `offset`, and not known to commit.
    async fn uncommitted_at(&self, offset: Offset) -> Result<BTreeSet<ProducerId>> {
        let manifest = &self.manifest;
        let mut uncommitted = manifest.open_transactions.clone();
        manifest
            .gaps
            .iter()
            .filter(|gap| gap.offsets.end > offset)
            .for_each(|gap| uncommitted.merge(&gap.undecided));
        let mut walk = self.partition.walk(&manifest.entries, |extent| extent.offsets.end > offset);
        while let Some(mut segment) = walk.next().await? {
            if segment.offsets.start < offset {
                let index = self.partition.index(&segment).await?;
                let TransactionSummary { first_markers, aborted, .. } = &index.transactions;
                segment.aborted.take(|producer| {
                    first_markers.get(&producer).is_some_and(|&(at, _)| at < offset)
                });
                segment.undecided = OpenTransactions::default();
                let spanning = aborted
                    .iter()
                    .filter(|abort| (abort.first + 1..=abort.marker).contains(&offset));
                uncommitted.0.extend(spanning.map(|abort| (abort.producer, abort.first)));
            }
            uncommitted.merge(&segment.aborted);
            uncommitted.merge(&segment.undecided);
        }
        Ok(uncommitted
            .0
            .into_iter()
            .filter(|&(_, first)| first < offset)
            .map(|(producer, _)| producer)
            .collect())
    }
}

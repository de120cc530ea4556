//! Adds unlisted objects to a manifest, where they hold offsets that the archive lacks.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::batch_scanner::ExpectedContents;
use super::choice::{self, ChosenRange};
use super::records::{Reindexed, SegmentScan, Source};
use super::unindexed::SegmentObject;
use super::{PartitionRepair, RepairStep};
use crate::archive::{
    Change, Divergence, FoundIndex, GapCause, INDEXES, Indexer, Manifest, ObjectName,
    PartitionObjects, SegmentIndex, UploadedSegment,
};
use crate::base::{Result, Timestamp};
use crate::format::{EpochRuns, Offset, OpenTransactions, ProducerId, SegmentFormat};

/// Segments are added this many at a time, so that older entries move to pages in between.
const SEGMENTS_PER_EDIT: usize = 256;
/// An upload that is still unlisted after this long is taken to be abandoned.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// An unlisted object, as far as it can be read.
pub(super) struct Candidate {
    uploaded: UploadedSegment,
    object: SegmentObject,
    index: Option<SegmentIndex>,
    /// Whether the object can be listed as it is. Otherwise its sound batches are copied.
    is_listable: bool,
}

/// What the store's listing says about an unlisted segment.
struct UnlistedObject<'a> {
    name: &'a ObjectName,
    base: Offset,
    /// Empty if only the index of format 1 remains.
    object: SegmentObject,
    written: Timestamp,
}

impl PartitionRepair<'_> {
    /// Reads the unlisted objects that hold offsets which `manifest` lacks, and all that were
    /// uploaded under revision `newer_from` or later. `is_current` means that the manifest is known
    /// to be the latest.
    pub(super) async fn candidates(
        &mut self,
        manifest: &Manifest,
        mut unlisted: PartitionObjects,
        is_current: bool,
        newer_from: u64,
    ) -> Result<Vec<Candidate>> {
        self.partition.remove_listed(manifest, &mut unlisted).await?;
        let recoverable = self.partition.recoverable(manifest, &unlisted).await?.into_iter();
        // A recent upload past the end of a current manifest is about to be committed by its
        // sidecar.
        let now = self.partition.archive.system.now();
        let is_being_committed = |name: &ObjectName, offsets: &Range<Offset>| {
            let is_recent = unlisted
                .segment(name)
                .is_some_and(|(_, it)| now.since(it.modified) < ABANDONED_AFTER);
            is_current && is_recent && offsets.start >= manifest.next_offset
        };
        let recoverable: BTreeSet<ObjectName> = recoverable
            .filter(|(name, offsets)| !is_being_committed(name, offsets))
            .map(|(name, _)| name)
            .collect();
        let is_wanted =
            |name: &ObjectName| recoverable.contains(name) || name.revision() >= Some(newer_from);
        // An index whose segment is gone still tells which offsets are missing.
        let wanted: Vec<_> = (unlisted.0.keys().filter(|name| is_wanted(name)))
            .filter_map(|name| {
                let (format, log) = unlisted.segment(name).unzip();
                let written = log.or(unlisted.get(name, INDEXES))?.modified;
                let format = format.unwrap_or(SegmentFormat::One);
                let object = SegmentObject { format, len: log.map_or(0, |it| it.len) };
                Some(UnlistedObject { name, base: name.base()?, object, written })
            })
            .collect();
        (self.progress)(0, wanted.iter().map(|it| it.object.len).sum());
        // An object without an index can end where listed offsets or another object begin.
        let listed_from = manifest.wanted().into_iter().map(|range| range.end);
        let mut possible_ends: BTreeSet<Offset> =
            listed_from.filter(|&it| it < Offset::MAX).collect();
        possible_ends.extend(unlisted.0.keys().filter_map(ObjectName::base));

        let mut candidates = Vec::new();
        for UnlistedObject { name, base, object, written } in wanted {
            let found = self.partition.find_index(name, object.format, object.len).await?;
            let mut is_listable = false;
            let mut uploaded;
            if let Some(FoundIndex { index, stored }) = &found {
                let indexer = Indexer::resuming(base, index.clone());
                let end = indexer.next_offset;
                uploaded = indexer.finish(name.clone(), *stored, end, written);
                let SegmentScan { epochs, records, is_sound } =
                    self.scan_segment(manifest, &uploaded.segment, index).await?;
                uploaded.epochs = epochs;
                uploaded.segment.cleaned = records < end - base;
                is_listable = is_sound && uploaded.segment.stored_bytes() == object.len;
            } else {
                // Even if no byte is left, the object's name shows that its first offset was
                // archived.
                let len =
                    if object.format == SegmentFormat::One { object.len.max(1) } else { u64::MAX };
                let ends = possible_ends.range(base + 1..).copied().collect();
                let expected = ExpectedContents {
                    len,
                    start: base,
                    ends,
                    epochs: EpochRuns::default(),
                    adopted_at: manifest.adopted_at(),
                };
                let Reindexed { indexer, lost } = self.reindex(name, object, expected).await?;
                let end = lost.iter().map(|it| it.end).fold(indexer.next_offset, Offset::max);
                let records =
                    indexer.records + lost.iter().map(|it| it.end - it.start).sum::<i64>();
                uploaded = indexer.finish(name.clone(), None, end, written);
                uploaded.segment.bytes = len;
                uploaded.segment.cleaned = records < end - base;
            }
            uploaded.segment.sealed = self.sealed;
            // A collector may be about to delete an object below the fence, so that one is copied.
            is_listable &= name.revision() >= Some(manifest.fence.below);
            let offsets = &uploaded.segment.offsets;
            if !offsets.is_empty() && !manifest.is_overtaken(name, offsets.end) {
                let index = found.map(|found| found.index);
                candidates.push(Candidate { uploaded, object, index, is_listable });
            }
        }
        Ok(candidates)
    }

    /// Adds the best candidates to `manifest`, and sets aside those from an older leader's log.
    pub(super) async fn list_candidates(
        &mut self,
        manifest: &mut Manifest,
        candidates: &[Candidate],
        newer_from: u64,
        steps: &mut Vec<RepairStep>,
    ) -> Result<()> {
        let numbered = |&at: &usize| (at, &candidates[at].uploaded);
        let all = Vec::from_iter(0..candidates.len());
        let is_newer =
            |&at: &usize| candidates[at].uploaded.segment.name.revision() >= Some(newer_from);
        let newer = all.iter().filter(|at| is_newer(at)).map(|&at| &candidates[at].uploaded);
        if let Some((offset, epoch)) = choice::first_reused(manifest, newer) {
            let mut lineage = manifest.lineage.clone().below(offset);
            lineage.observe(epoch, offset);
            let examined = manifest.revision;
            let known_divergences = manifest.divergences.len();
            let change = match manifest.restart_under(&lineage) {
                Some(start) => Change::Restart { lineage, examined, start },
                None => Change::Follow { lineage, examined, superseded: Some(offset..Offset::MAX) },
            };
            self.apply(manifest, &[change]).await?;
            let new_divergences = manifest.divergences.iter().skip(known_divergences);
            steps.extend(new_divergences.map(|it| self.set_aside_step(it)));
        }

        let mut choice = choice::choose(manifest, all.iter().map(numbered));
        let is_used = |at: &usize| choice.ranges.iter().any(|chosen| chosen.candidate == *at);
        let unused =
            all.iter().filter(|at| is_newer(at) && !is_used(at) && !choice.superseded.contains(at));
        let rewrites = unused.filter(|_| manifest.cleaning.is_some()).count() as u64;
        steps.extend((rewrites > 0).then_some(RepairStep::UndoRewrites(rewrites)));
        // Where a chosen object turns out to be damaged, the next older candidate is tried.
        let mut untried = all.clone();
        let mut ranges = choice.ranges.clone();
        while !ranges.is_empty() {
            steps.extend(self.list_ranges(manifest, candidates, &ranges).await?);
            untried.retain(|at| ranges.iter().all(|chosen| chosen.candidate != *at));
            ranges = choice::choose(manifest, untried.iter().map(numbered)).ranges;
        }

        for ChosenRange { candidate, offsets } in &choice.ranges {
            self.list_missing_ends(manifest, offsets, is_newer(candidate)).await?;
        }

        // A superseded object older than the manifest was unlisted on purpose, and is garbage. A
        // newer one may be the last copy of an older leader's records, so it becomes an earlier
        // history.
        choice.superseded.retain(is_newer);
        while !choice.superseded.is_empty() {
            let mut history = Manifest { revision: manifest.revision, ..Manifest::default() };
            let older = choice::choose(&history, choice.superseded.iter().map(numbered));
            if older.ranges.is_empty() {
                break;
            }
            self.list_ranges(&mut history, candidates, &older.ranges).await?;
            let now = self.partition.archive.system.now();
            let divergence = Divergence::detaching(history, manifest.leader_epoch, now);
            steps.push(self.set_aside_step(&divergence));
            manifest.divergences.push(divergence);
            choice = older;
        }
        Ok(())
    }

    /// Extends the manifest with gaps until it covers `offsets`, which an object once held.
    /// Otherwise lost records at either end would go unnoticed. The end is extended only if
    /// `was_listed`, which means that a lost revision may have listed the object.
    async fn list_missing_ends(
        &self,
        manifest: &mut Manifest,
        offsets: &Range<Offset>,
        was_listed: bool,
    ) -> Result<()> {
        if manifest.offsets() == Range::default() {
            manifest.start_offset = offsets.start;
            manifest.next_offset = offsets.start;
        }
        if offsets.start < manifest.start_offset {
            let head = offsets.start..std::mem::replace(&mut manifest.start_offset, offsets.start);
            manifest.mark_lost(
                head,
                OpenTransactions::default(),
                self.partition.archive.system.now(),
            );
        }
        if !was_listed || offsets.end <= manifest.next_offset {
            return Ok(());
        }
        let offsets = manifest.next_offset..offsets.end;
        let cause = GapCause::DamagedInBucket;
        self.apply(manifest, &[Change::Gap { offsets, replica_epoch: None, cause }]).await
    }

    fn set_aside_step(&self, divergence: &Divergence) -> RepairStep {
        let read_as = divergence.public_name(&self.partition.id);
        RepairStep::SetAsideHistory { offsets: divergence.offsets.clone(), read_as }
    }

    /// Adds a segment to `manifest` for each of `ranges`, with gaps between those that do not meet.
    async fn list_ranges(
        &mut self,
        manifest: &mut Manifest,
        candidates: &[Candidate],
        ranges: &[ChosenRange],
    ) -> Result<Vec<RepairStep>> {
        let mut segments = Vec::new();
        for ChosenRange { candidate, offsets } in ranges {
            let Candidate { uploaded, object, index, is_listable } = &candidates[*candidate];
            if *is_listable && *offsets == uploaded.segment.offsets {
                self.sound_segments.insert(uploaded.segment.name.clone());
                segments.push(uploaded.clone());
            } else {
                let source =
                    Source { segment: &uploaded.segment, object: *object, index: index.as_ref() };
                segments.extend(self.copy_sound_batches(manifest, source, offsets.clone()).await?);
            }
        }
        let Some(first) = segments.first().map(|it| it.segment.offsets.start) else {
            return Ok(Vec::new());
        };
        if manifest.offsets() == Range::default() {
            manifest.start_offset = first;
            manifest.next_offset = first;
        }
        let runs = segments.chunk_by(|a, b| a.segment.offsets.end == b.segment.offsets.start);
        let steps = runs.map(|run| RepairStep::List {
            offsets: run[0].segment.offsets.start..run[run.len() - 1].segment.offsets.end,
            segments: run.len() as u64,
        });
        let steps = steps.collect();

        let mut open_producers = BTreeSet::<ProducerId>::new();
        for group in segments.chunks(SEGMENTS_PER_EDIT) {
            let mut changes = Vec::new();
            let mut end = manifest.next_offset;
            for mut uploaded in group.iter().cloned() {
                let Range { start, end: next } = uploaded.segment.offsets;
                let replica_epoch = Some(manifest.leader_epoch).max(uploaded.epochs.latest());
                if end < start {
                    let cause = GapCause::DamagedInBucket;
                    changes.push(Change::Gap { offsets: end..start, replica_epoch, cause });
                }
                end = end.max(next);
                // If the segment was cleaned, the markers of transactions that were open before it
                // may be gone, so those transactions count as undecided.
                open_producers.extend(manifest.open_before(start).0.into_keys());
                if uploaded.segment.cleaned {
                    uploaded.segment.undecided.0 =
                        open_producers.iter().map(|&it| (it, start)).collect();
                }
                open_producers.retain(|it| !uploaded.transactions.first_markers.contains_key(it));
                open_producers.extend(uploaded.transactions.open.0.keys());
                changes.push(Change::Add { uploaded: Arc::new(uploaded), replica_epoch });
            }
            self.apply(manifest, &changes).await?;
        }
        Ok(steps)
    }
}

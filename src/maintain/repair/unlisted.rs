//! Lists the objects that no manifest does, where they hold offsets that the archive lacks.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::choice::{self, Part};
use super::pieces::Expected;
use super::records::Reindexed;
use super::{RepairStep, Work};
use crate::archive::{
    Change, Divergence, GapCause, Indexer, Manifest, ObjectName, PartitionObjects, SegmentIndex,
    UploadedSegment,
};
use crate::base::Result;
use crate::format::{EpochRuns, Offset, OpenTransactions, ProducerId};

/// Segments are added this many at a time, and moved to pages in between.
const STRIDE: usize = 256;
/// An older upload has been given up.
const COMMIT_WITHIN: Duration = Duration::from_secs(3600);

/// An unlisted object, as far as it can be read.
pub(super) struct Candidate {
    staged: UploadedSegment,
    index: Option<SegmentIndex>,
    /// Whether it can be listed as it is.
    whole: bool,
}

impl Work<'_> {
    /// The unlisted objects that hold offsets which `manifest` lacks, and all that were
    /// staged on revision `newer_from` or later.
    pub(super) async fn candidates(
        &mut self,
        manifest: &Manifest,
        mut unlisted: PartitionObjects,
        is_current: bool,
        newer_from: u64,
    ) -> Result<Vec<Candidate>> {
        self.partition.remove_listed(manifest, &mut unlisted).await?;
        let recoverable = self.partition.recoverable(manifest, &unlisted).await?.into_iter();
        // A recent upload past the end of a manifest that is known to be current is on its way in.
        let now = self.partition.archive.system.now();
        let is_pending = |name: &ObjectName, held: &Range<Offset>| {
            let is_recent =
                unlisted.get(name, "log").is_some_and(|it| now.since(it.modified) < COMMIT_WITHIN);
            is_current && is_recent && held.start >= manifest.next_offset
        };
        let recoverable: BTreeSet<ObjectName> = recoverable
            .filter(|(name, held)| !is_pending(name, held))
            .map(|(name, _)| name)
            .collect();
        let is_wanted =
            |name: &ObjectName| recoverable.contains(name) || name.revision() >= Some(newer_from);
        // An index whose segment is gone still tells which offsets are missing.
        let wanted: Vec<_> = (unlisted.0.keys().filter(|name| is_wanted(name)))
            .filter_map(|name| {
                let log = unlisted.get(name, "log");
                let written = log.or(unlisted.get(name, "indexes"))?.modified;
                Some((name, name.base()?, log.map(|it| it.len), written))
            })
            .collect();
        (self.progress)(0, wanted.iter().filter_map(|(_, _, len, _)| *len).sum());
        let listed_from = manifest.wanted().into_iter().map(|range| range.end);
        let mut bases: BTreeSet<Offset> = listed_from.filter(|&it| it < Offset::MAX).collect();
        bases.extend(unlisted.0.keys().filter_map(ObjectName::base));

        let mut candidates = Vec::new();
        for (name, base, len, written) in wanted {
            let index = self.partition.find_index(name).await?;
            let mut whole = index.as_ref().is_some_and(|index| Some(index.log_len()) == len);
            let mut staged;
            if let Some(index) = &index {
                let indexer = Indexer::resuming(base, index.clone());
                let end = indexer.next_offset;
                staged = indexer.finish(name.clone(), end, written);
                let (epochs, records, is_sound) = self.survey(&staged.segment, index).await?;
                staged.epochs = epochs;
                staged.segment.cleaned = records < end - base;
                whole &= is_sound;
            } else {
                // Even with no byte left, its name shows that its first offset was archived.
                let len = len.unwrap_or(0).max(1);
                let ends = bases.range(base + 1..).copied().collect();
                let expected = Expected { len, start: base, ends, epochs: EpochRuns::default() };
                let Reindexed { indexer, lost } = self.reindex(name, expected).await?;
                let end = lost.iter().map(|it| it.end).fold(indexer.next_offset, Offset::max);
                let records =
                    indexer.records + lost.iter().map(|it| it.end - it.start).sum::<i64>();
                staged = indexer.finish(name.clone(), end, written);
                staged.segment.bytes = len;
                staged.segment.cleaned = records < end - base;
            }
            staged.segment.sealed = self.sealed;
            // A collector may be about to delete what lies behind its fence.
            whole &= name.revision() >= Some(manifest.fence.below);
            if !staged.segment.offsets.is_empty() {
                candidates.push(Candidate { staged, index, whole });
            }
        }
        Ok(candidates)
    }

    pub(super) async fn list_candidates(
        &mut self,
        manifest: &mut Manifest,
        candidates: &[Candidate],
        newer_from: u64,
        steps: &mut Vec<RepairStep>,
    ) -> Result<()> {
        let staged = |&at: &usize| (at, &candidates[at].staged);
        let all = Vec::from_iter(0..candidates.len());
        let is_newer =
            |&at: &usize| candidates[at].staged.segment.name.revision() >= Some(newer_from);
        let newer = all.iter().filter(|at| is_newer(at)).map(|at| staged(at).1);
        if let Some((offset, epoch)) = choice::first_reused(manifest, newer) {
            let mut lineage = manifest.lineage.clone().below(offset);
            lineage.observe(epoch, offset);
            let examined = manifest.revision;
            let known = manifest.divergences.len();
            let change = match manifest.restart_under(&lineage) {
                Some(start) => Change::Restart { lineage, examined, start },
                None => Change::Follow { lineage, examined, superseded: Some(offset..Offset::MAX) },
            };
            self.apply(manifest, &[change]).await?;
            steps.extend(manifest.divergences.iter().skip(known).map(|it| self.set_aside(it)));
        }

        let mut choice = choice::choose(manifest, all.iter().map(staged));
        let is_used = |at: &usize| choice.parts.iter().any(|part| part.candidate == *at);
        let unused =
            all.iter().filter(|at| is_newer(at) && !is_used(at) && !choice.superseded.contains(at));
        let rewrites = unused.filter(|_| manifest.cleaning.is_some()).count() as u64;
        steps.extend((rewrites > 0).then_some(RepairStep::UndoRewrites(rewrites)));
        // Where the chosen object turns out to be damaged, an older one gets its turn.
        let mut untried = all.clone();
        let mut parts = choice.parts.clone();
        while !parts.is_empty() {
            steps.extend(self.list_parts(manifest, candidates, &parts).await?);
            untried.retain(|at| parts.iter().all(|part| part.candidate != *at));
            parts = choice::choose(manifest, untried.iter().map(staged)).parts;
        }

        for Part { candidate, offsets } in &choice.parts {
            self.list_missing_ends(manifest, offsets, is_newer(candidate)).await?;
        }

        // What a manifest had let go of is garbage. The rest may be an older leader's last copy.
        choice.superseded.retain(is_newer);
        while !choice.superseded.is_empty() {
            let mut history = Manifest { revision: manifest.revision, ..Manifest::default() };
            let older = choice::choose(&history, choice.superseded.iter().map(staged));
            if older.parts.is_empty() {
                break;
            }
            self.list_parts(&mut history, candidates, &older.parts).await?;
            let now = self.partition.archive.system.now();
            let divergence = Divergence::detaching(history, manifest.leader_epoch, now);
            steps.push(self.set_aside(&divergence));
            manifest.divergences.push(divergence);
            choice = older;
        }
        Ok(())
    }

    /// An object had `offsets`. What it could not supply must not pass for the archive's start or
    /// end. Past the end that holds only if it `was_listed`, as it may have been by a lost manifest.
    async fn list_missing_ends(
        &self,
        manifest: &mut Manifest,
        offsets: &Range<Offset>,
        was_listed: bool,
    ) -> Result<()> {
        if manifest.offsets() == Range::default() {
            (manifest.start_offset, manifest.next_offset) = (offsets.start, offsets.start);
        }
        if offsets.start < manifest.start_offset {
            let head = offsets.start..std::mem::replace(&mut manifest.start_offset, offsets.start);
            manifest.lose(head, OpenTransactions::default(), self.partition.archive.system.now());
        }
        if !was_listed || offsets.end <= manifest.next_offset {
            return Ok(());
        }
        let (offsets, cause) = (manifest.next_offset..offsets.end, GapCause::DamagedInBucket);
        self.apply(manifest, &[Change::Gap { offsets, replica: None, cause }]).await
    }

    fn set_aside(&self, divergence: &Divergence) -> RepairStep {
        let read_as = divergence.public_name(&self.partition.id);
        RepairStep::SetAsideHistory { offsets: divergence.offsets.clone(), read_as }
    }

    async fn list_parts(
        &mut self,
        manifest: &mut Manifest,
        candidates: &[Candidate],
        parts: &[Part],
    ) -> Result<Vec<RepairStep>> {
        let mut segments = Vec::new();
        for Part { candidate, offsets } in parts {
            let Candidate { staged, index, whole } = &candidates[*candidate];
            if *whole && *offsets == staged.segment.offsets {
                self.sound.insert(staged.segment.name.clone());
                segments.push(staged.clone());
            } else {
                segments.extend(
                    self.copy(manifest, &staged.segment, index.as_ref(), offsets.clone()).await?,
                );
            }
        }
        let Some(first) = segments.first().map(|it| it.segment.offsets.start) else {
            return Ok(Vec::new());
        };
        if manifest.offsets() == Range::default() {
            (manifest.start_offset, manifest.next_offset) = (first, first);
        }
        let runs = segments.chunk_by(|a, b| a.segment.offsets.end == b.segment.offsets.start);
        let steps = runs.map(|run| RepairStep::List {
            offsets: run[0].segment.offsets.start..run[run.len() - 1].segment.offsets.end,
            segments: run.len() as u64,
        });
        let steps = steps.collect();

        let mut producers = BTreeSet::<ProducerId>::new();
        for stride in segments.chunks(STRIDE) {
            let mut changes = Vec::new();
            let mut end = manifest.next_offset;
            for mut staged in stride.iter().cloned() {
                let Range { start, end: next } = staged.segment.offsets;
                let replica = Some(manifest.leader_epoch).max(staged.epochs.latest());
                if end < start {
                    let cause = GapCause::DamagedInBucket;
                    changes.push(Change::Gap { offsets: end..start, replica, cause });
                }
                end = end.max(next);
                // Nothing tells any more whether the cleaner took an earlier transaction's marker.
                producers.extend(manifest.open_before(start).0.into_keys());
                if staged.segment.cleaned {
                    staged.segment.undecided.0 = producers.iter().map(|&it| (it, start)).collect();
                }
                producers.retain(|it| !staged.transactions.first_markers.contains_key(it));
                producers.extend(staged.transactions.open.0.keys());
                changes.push(Change::Add { staged: Arc::new(staged), replica });
            }
            self.apply(manifest, &changes).await?;
        }
        Ok(steps)
    }
}

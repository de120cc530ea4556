//! Compacts a partition's archive: maps the dirty keys, then rewrites the segments that gain by it.
//!
//! A tombstone is timed from the end of the pass that removed all earlier records of its key, so it
//! can never go before they do, wherever a pass is interrupted.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use tokio::time::Instant;

use super::Action;
use super::partition::PartitionMaintenance;
use crate::archive::{Change, Cleaned, Replacement, Rewrite, Segment, SegmentWriter};
use crate::base::{Result, blocking};
use crate::cleanup::{
    Compaction, KeyMap, SegmentCleaner, SegmentMetadata, Tier, TransactionOutcome,
};
use crate::format::{BatchHeader, Malformed, Offset};
use crate::replay::History;

/// Rewritten segments share a commit for this long, and up to this many.
const COMMIT_INTERVAL: Duration = Duration::from_secs(10);
const MAX_REPLACEMENTS: usize = 64;

fn overlap(left: &Range<Offset>, right: &Range<Offset>) -> bool {
    left.start < right.end && right.start < left.end
}

impl PartitionMaintenance<'_> {
    pub async fn compact(&mut self) -> Result<()> {
        let Some(policy) = self.compaction() else { return Ok(()) };
        // New uploads wait for the next round, so that a busy partition cannot keep the turn.
        let (stable, mut goal) = (self.manifest().last_stable_offset(), None);
        while self.pass(&policy, stable, &mut goal).await? {}
        Ok(())
    }

    /// Returns whether another pass may have work. `goal` is where the passes are to end, which
    /// takes several if the keys do not fit in memory.
    async fn pass(
        &mut self,
        policy: &Compaction,
        stable: Offset,
        goal: &mut Option<Offset>,
    ) -> Result<bool> {
        let (maintainer, manifest, now) = (self.maintainer, self.manifest(), self.now());
        let history = History::new(self.partition.clone(), manifest.clone());
        let follows = self.policy.compaction.is_none();
        // Another maintainer may have noted another scope.
        let noted = manifest.cleaning.clone().filter(|done| done.follows_broker == follows);
        let Some(done) = noted.or(maintainer.settings.dry_run.then(Default::default)) else {
            return Ok(false);
        };
        let stable = stable.min(manifest.last_stable_offset());
        let reach = match manifest.broker_cleaning {
            _ if !follows => Offset::ZERO..Offset::MAX,
            Some(cleaned) if manifest.has_older_history() => cleaned.from..cleaned.to,
            Some(cleaned) => Offset::ZERO..cleaned.to,
            None => return Ok(false),
        };
        let mut segments = self.segments().await?;
        segments.retain(|it| reach.contains(&it.offsets.start) && it.offsets.end <= stable);
        let Some(first) = segments.first() else { return Ok(false) };
        let start = first.offsets.start.max(manifest.start_offset);
        let first_dirty = done.first_dirty.max(start);
        let closed: Vec<SegmentMetadata> = (segments.iter().map(Segment::metadata))
            .map(|it| SegmentMetadata {
                offsets: it.offsets.start..it.offsets.end.min(reach.end),
                ..it
            })
            .collect();
        let held = policy.delete_retention.unwrap_or(Duration::MAX);
        // A tombstone stays while older records that this pass cannot reach may hold its key.
        let first_gap = manifest.gaps.first().map(|gap| gap.offsets.start);
        let unreached = if reach.start > Offset::ZERO { Some(Offset::ZERO) } else { first_gap };
        let expired = done.expired(held, unreached, now);
        *goal = goal
            .filter(|&end| first_dirty < end && end <= stable.min(reach.end))
            .or(policy.due(&closed, first_dirty, None, now));

        // A sidecar may be waiting for the archive's own tombstones to be applied.
        let held = if manifest.unreconciled { Duration::ZERO } else { held };
        // However little is dirty, a tombstone does not wait longer than it would be held.
        let (_, unchecked) = policy.divide(&closed, done.checked_to.max(first_dirty), now);
        let overdue = unchecked.first().is_some_and(|first| now.since(first.oldest()) >= held);
        let to_check =
            unchecked.last().filter(|_| overdue && goal.is_none()).map(|last| last.offsets.end);
        if maintainer.settings.dry_run
            || (goal.is_none() && to_check.is_none() && expired.is_empty())
        {
            let end = goal.or(expired.last().map(|offsets| offsets.end));
            self.outcome
                .actions
                .extend(end.map(|end| Action::CompactionDue { offsets: start..end }));
            return Ok(false);
        }

        let (_alone, memory) =
            (maintainer.rewriting.lock().await, maintainer.settings.cleaner_memory);
        let mut completes = Cleaned { removed_tombstones: expired.clone(), ..Cleaned::default() };
        if let Some(end) = to_check {
            let keys = map_keys(&history, &segments, done.checked_to.max(first_dirty)..end, memory)
                .await?;
            completes.checked_to = keys.end;
            *goal = keys.tombstones.map(|_| end);
        }
        let keys =
            map_keys(&history, &segments, first_dirty..goal.unwrap_or(first_dirty), memory).await?;
        (completes.mapped_to, completes.found_tombstones) = (keys.end, keys.tombstones.clone());
        if goal.is_some() {
            completes.checked_to = Offset::ZERO;
        }

        let blank = || Rewrite {
            generation: Some(manifest.generation),
            removes_tombstones: !expired.is_empty(),
            ..Rewrite::default()
        };
        let (mut rewrite, mut began, mut rewritten, mut saved_bytes) =
            (blank(), Instant::now(), 0, 0);
        let affected = |segment: &&Segment| {
            (keys.end > first_dirty && segment.offsets.start < keys.end)
                || expired.iter().any(|offsets| overlap(offsets, &segment.offsets))
        };
        for source in segments.iter().filter(affected).collect::<Vec<_>>() {
            let waiting = rewrite.replacements.len();
            if waiting >= MAX_REPLACEMENTS || (waiting > 0 && began.elapsed() >= COMMIT_INTERVAL) {
                self.commit(Change::Rewrite(Arc::new(std::mem::replace(&mut rewrite, blank()))))
                    .await?;
            }
            if !sift(
                &history,
                source,
                SegmentCleaner::new(&keys, Tier::Bucket { expired_tombstones: &expired }),
                None,
            )
            .await?
            {
                continue;
            }
            if rewrite.replacements.is_empty() {
                // Names carry the revision, and an old one may already be behind the fence.
                self.partition.refresh(&mut self.snapshot).await?;
                began = Instant::now();
            }
            let mut writer = SegmentWriter::new(
                &self.partition,
                &maintainer.uploads,
                &self.manifest(),
                source.offsets.start,
            );
            sift(
                &history,
                source,
                SegmentCleaner::new(&keys, Tier::Bucket { expired_tombstones: &expired }),
                Some(&mut writer),
            )
            .await?;
            let sources = vec![source.clone()];
            let segment = writer.finish(source.offsets.end).await?.segment.replacing(&sources);
            (rewritten, saved_bytes) =
                (rewritten + 1, saved_bytes + source.bytes.saturating_sub(segment.bytes));
            rewrite.replacements.push(Replacement { sources, segment });
        }
        self.commit(Change::Rewrite(Arc::new(Rewrite { completes: Some(completes), ..rewrite })))
            .await?;
        if goal.is_some() || rewritten > 0 {
            self.outcome.actions.push(Action::Compact {
                offsets: start..keys.end,
                rewritten,
                saved_bytes,
            });
        }
        Ok(true)
    }
}

/// Maps the committed records in `offsets`, or as many as fit.
async fn map_keys(
    history: &History,
    segments: &[Segment],
    offsets: Range<Offset>,
    memory: u64,
) -> Result<KeyMap> {
    let (partition, mut keys) = (&history.partition, KeyMap::new(offsets.start, memory));
    let overlapping = segments
        .iter()
        .filter(|segment| !offsets.is_empty() && overlap(&segment.offsets, &offsets));
    for segment in overlapping.collect::<Vec<_>>() {
        let index = partition.index(segment).await?;
        let transaction_outcomes = history.transaction_outcomes(segment, &index).await?;
        let mut chunks = partition.scan_batches(segment, &index, offsets.clone());
        while let Some(batches) = chunks.try_next().await? {
            let room = blocking(|| {
                for batch in &batches {
                    let counts = !batch.header.has(BatchHeader::CONTROL)
                        && transaction_outcomes.of(&batch.header) == TransactionOutcome::Committed;
                    if counts && !keys.add(batch)? {
                        return Ok(false);
                    }
                }
                Ok(true)
            });
            if !room.map_err(|cause| partition.unreadable(segment, cause))? {
                return Ok(keys);
            }
        }
    }
    keys.end = offsets.end;
    Ok(keys)
}

/// Returns whether the segment is worth rewriting. Without a writer, it reads only until it knows.
async fn sift(
    history: &History,
    segment: &Segment,
    mut cleaner: SegmentCleaner<'_>,
    mut writer: Option<&mut SegmentWriter>,
) -> Result<bool> {
    let (partition, index) = (&history.partition, history.partition.index(segment).await?);
    let transaction_outcomes = history.transaction_outcomes(segment, &index).await?;
    let mut chunks = partition.scan_batches(segment, &index, Offset::ZERO..Offset::MAX);
    while let Some(batches) = chunks.try_next().await? {
        let sifted = blocking(|| {
            batches.iter().try_for_each(|batch| -> Result<(), Malformed> {
                let kept = cleaner.retain(batch, transaction_outcomes.of(&batch.header))?;
                kept.zip(writer.as_mut()).map_or(Ok(()), |(kept, writer)| writer.append(&kept))
            })
        });
        sifted.map_err(|cause| partition.unreadable(segment, cause))?;
        match &mut writer {
            Some(writer) => writer.flush().await?,
            None if cleaner.is_worthwhile(segment.bytes) => break,
            None => {}
        }
    }
    Ok(cleaner.is_worthwhile(segment.bytes))
}

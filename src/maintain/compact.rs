//! Compacts a partition's archive: maps the dirty keys, then rewrites the segments that gain by it.
//!
//! A tombstone's retention counts from the end of the pass that removed all earlier records of its
//! key. So a tombstone is never removed before those records, wherever a pass is interrupted.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use tokio::time::Instant;

use super::Action;
use super::partition::PartitionMaintenance;
use crate::archive::{Change, CleaningPass, Replacement, Rewrite, Segment, SegmentWriter};
use crate::base::{Result, blocking};
use crate::cleanup::{
    Compaction, KeyMap, SegmentCleaner, SegmentMetadata, Tier, TransactionOutcome,
};
use crate::format::{BatchHeader, Malformed, Offset};
use crate::replay::History;

/// Rewritten segments are committed together: after this long, or at `MAX_REPLACEMENTS` of them.
const COMMIT_INTERVAL: Duration = Duration::from_secs(10);
const MAX_REPLACEMENTS: usize = 64;

fn overlap(left: &Range<Offset>, right: &Range<Offset>) -> bool {
    left.start < right.end && right.start < left.end
}

impl PartitionMaintenance<'_> {
    pub async fn compact(&mut self) -> Result<()> {
        let Some(policy) = self.compaction() else { return Ok(()) };
        // Later uploads are left for the next round, so that a busy partition cannot hold up the
        // others for ever.
        let stable = self.manifest().last_stable_offset();
        let mut goal = None;
        while self.compaction_pass(&policy, stable, &mut goal).await? {}
        Ok(())
    }

    /// Runs one pass over the segments that end by `stable`, and returns whether another pass may
    /// have work. `goal` is the offset to compact up to. It carries over between passes, because
    /// reaching it takes several if the keys do not fit in memory.
    async fn compaction_pass(
        &mut self,
        policy: &Compaction,
        stable: Offset,
        goal: &mut Option<Offset>,
    ) -> Result<bool> {
        let maintainer = self.maintainer;
        let manifest = self.manifest();
        let now = self.now();
        let history = History::new(self.partition.clone(), manifest.clone());
        let follows_broker = self.policy.compaction.is_none();
        // Another maintainer may have recorded a different compaction scope in the manifest.
        let recorded =
            manifest.cleaning.clone().filter(|cleaning| cleaning.follows_broker == follows_broker);
        let Some(cleaning) = recorded.or(maintainer.settings.dry_run.then(Default::default)) else {
            return Ok(false);
        };
        let stable = stable.min(manifest.last_stable_offset());
        let scope = match manifest.broker_cleaning {
            _ if !follows_broker => Offset::ZERO..Offset::MAX,
            Some(cleaned) if manifest.has_older_history() => cleaned.from..cleaned.to,
            Some(cleaned) => Offset::ZERO..cleaned.to,
            None => return Ok(false),
        };
        let mut segments = self.segments().await?;
        segments.retain(|it| scope.contains(&it.offsets.start) && it.offsets.end <= stable);
        let Some(first) = segments.first() else { return Ok(false) };
        let start = first.offsets.start.max(manifest.start_offset);
        let first_dirty = cleaning.first_dirty.max(start);
        let closed: Vec<SegmentMetadata> = (segments.iter().map(Segment::metadata))
            .map(|it| SegmentMetadata {
                offsets: it.offsets.start..it.offsets.end.min(scope.end),
                ..it
            })
            .collect();
        let tombstone_retention = policy.delete_retention.unwrap_or(Duration::MAX);
        // A tombstone stays while older records that this pass cannot reach may hold its key.
        let first_gap = manifest.gaps.first().map(|gap| gap.offsets.start);
        let first_out_of_reach =
            if scope.start > Offset::ZERO { Some(Offset::ZERO) } else { first_gap };
        let expired = cleaning.expired(tombstone_retention, first_out_of_reach, now);
        *goal = goal
            .filter(|&end| first_dirty < end && end <= stable.min(scope.end))
            .or(policy.due(&closed, first_dirty, None, now));

        // A sidecar may be waiting for the archive's own tombstones to be applied.
        let max_wait = if manifest.unreconciled { Duration::ZERO } else { tombstone_retention };
        // Even if too little is dirty for a pass, segments older than `max_wait` are searched for
        // tombstones. Finding one makes a pass due.
        let (_, unchecked) =
            policy.split_clean_and_dirty(&closed, cleaning.checked_to.max(first_dirty), now);
        let overdue = unchecked.first().is_some_and(|first| now.since(first.oldest()) >= max_wait);
        let check_to =
            unchecked.last().filter(|_| overdue && goal.is_none()).map(|last| last.offsets.end);
        if maintainer.settings.dry_run
            || (goal.is_none() && check_to.is_none() && expired.is_empty())
        {
            let end = goal.or(expired.last().map(|offsets| offsets.end));
            self.report
                .actions
                .extend(end.map(|end| Action::CompactionDue { offsets: start..end }));
            return Ok(false);
        }

        let _rewrite_guard = maintainer.rewrite_lock.lock().await;
        let memory = maintainer.settings.cleaner_memory;
        let mut completes =
            CleaningPass { removed_tombstones: expired.clone(), ..CleaningPass::default() };
        if let Some(end) = check_to {
            let keys =
                map_keys(&history, &segments, cleaning.checked_to.max(first_dirty)..end, memory)
                    .await?;
            completes.checked_to = keys.end;
            *goal = keys.tombstones.map(|_| end);
        }
        let keys =
            map_keys(&history, &segments, first_dirty..goal.unwrap_or(first_dirty), memory).await?;
        completes.mapped_to = keys.end;
        completes.found_tombstones = keys.tombstones.clone();
        if goal.is_some() {
            completes.checked_to = Offset::ZERO;
        }

        let empty_rewrite = || Rewrite {
            generation: Some(manifest.generation),
            follows_broker_from: manifest
                .broker_cleaning
                .filter(|_| follows_broker)
                .map(|it| it.from),
            removes_tombstones: !expired.is_empty(),
            ..Rewrite::default()
        };
        let mut rewrite = empty_rewrite();
        let mut began = Instant::now();
        let mut rewritten = 0;
        let mut saved_bytes = 0;
        let new_cleaner =
            || SegmentCleaner::new(&keys, Tier::Bucket { expired_tombstones: &expired });
        let is_affected = |segment: &&Segment| {
            (keys.end > first_dirty && segment.offsets.start < keys.end)
                || expired.iter().any(|offsets| overlap(offsets, &segment.offsets))
        };
        for source in segments.iter().filter(is_affected).collect::<Vec<_>>() {
            let uncommitted = rewrite.replacements.len();
            if uncommitted >= MAX_REPLACEMENTS
                || (uncommitted > 0 && began.elapsed() >= COMMIT_INTERVAL)
            {
                let full = std::mem::replace(&mut rewrite, empty_rewrite());
                self.commit(Change::Rewrite(Arc::new(full))).await?;
            }
            if !clean_segment(&history, source, new_cleaner(), None).await? {
                continue;
            }
            if rewrite.replacements.is_empty() {
                // A new object's name carries the manifest's revision, and the cached revision may
                // already be below the fence.
                self.partition.refresh(&mut self.versioned).await?;
                began = Instant::now();
            }
            let mut writer = SegmentWriter::begin(
                &self.partition,
                &maintainer.uploads,
                &self.manifest(),
                source.offsets.start,
            )
            .await?;
            clean_segment(&history, source, new_cleaner(), Some(&mut writer)).await?;
            let sources = vec![source.clone()];
            let segment = writer.finish(source.offsets.end).await?.segment.replacing(&sources);
            rewritten += 1;
            saved_bytes += source.bytes.saturating_sub(segment.bytes);
            rewrite.replacements.push(Replacement { sources, segment });
        }
        self.commit(Change::Rewrite(Arc::new(Rewrite { completes: Some(completes), ..rewrite })))
            .await?;
        if goal.is_some() || rewritten > 0 {
            self.report.actions.push(Action::Compact {
                offsets: start..keys.end,
                rewritten,
                saved_bytes,
            });
        }
        Ok(true)
    }
}

/// Maps the keys of the committed records in `offsets`, or of as many as fit in `memory` bytes.
async fn map_keys(
    history: &History,
    segments: &[Segment],
    offsets: Range<Offset>,
    memory: u64,
) -> Result<KeyMap> {
    let partition = &history.partition;
    let mut keys = KeyMap::new(offsets.start, memory);
    let overlapping = segments
        .iter()
        .filter(|segment| !offsets.is_empty() && overlap(&segment.offsets, &offsets));
    for segment in overlapping.collect::<Vec<_>>() {
        let index = partition.index(segment).await?;
        let transaction_outcomes = history.transaction_outcomes(segment, &index).await?;
        let mut chunks = partition.scan_batches(segment, &index, offsets.clone());
        while let Some(batches) = chunks.try_next().await? {
            let has_room = blocking(|| {
                for batch in &batches {
                    let counts = !batch.header.has(BatchHeader::CONTROL)
                        && transaction_outcomes.of(&batch.header) == TransactionOutcome::Committed;
                    if counts && !keys.add(batch)? {
                        return Ok(false);
                    }
                }
                Ok(true)
            });
            if !has_room.map_err(|cause| partition.unreadable(segment, cause))? {
                return Ok(keys);
            }
        }
    }
    keys.end = offsets.end;
    Ok(keys)
}

/// Runs `cleaner` over the segment, and returns whether a rewrite is worthwhile. The batches that
/// remain go to `writer`. Without a writer, it stops reading as soon as the answer is yes.
async fn clean_segment(
    history: &History,
    segment: &Segment,
    mut cleaner: SegmentCleaner<'_>,
    mut writer: Option<&mut SegmentWriter>,
) -> Result<bool> {
    let partition = &history.partition;
    let index = history.partition.index(segment).await?;
    let transaction_outcomes = history.transaction_outcomes(segment, &index).await?;
    let mut chunks = partition.scan_batches(segment, &index, Offset::ZERO..Offset::MAX);
    while let Some(batches) = chunks.try_next().await? {
        let cleaned = blocking(|| {
            batches.iter().try_for_each(|batch| -> Result<(), Malformed> {
                let kept = cleaner.retain(batch, transaction_outcomes.of(&batch.header))?;
                kept.zip(writer.as_mut()).map_or(Ok(()), |(kept, writer)| writer.append(&kept))
            })
        });
        cleaned.map_err(|cause| partition.unreadable(segment, cause))?;
        match &mut writer {
            Some(writer) => writer.flush().await?,
            None if cleaner.is_worthwhile(segment.bytes) => break,
            None => {}
        }
    }
    Ok(cleaner.is_worthwhile(segment.bytes))
}

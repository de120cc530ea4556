//! One compaction pass: map the dirty keys, then rewrite the closed segments from the start.
//!
//! Output is written as `.cleaned`, synced, and renamed `.swap`. From then on recovery finishes
//! the job. Groups are replaced oldest first, so a tombstone outlives its key's older values.

use std::fs;
use std::time::{Duration, UNIX_EPOCH};

use super::Log;
use super::segment::{self, Segment, SegmentCursor};
use crate::base::{Error, IfPresent, IoContext, Result, Timestamp, lock, sync_dir};
use crate::cleanup::{
    Compaction, KeyMap, SegmentCleaner, SegmentMetadata, Tier, TransactionOutcome,
};
use crate::format::{Offset, names};

impl Log {
    /// Runs a compaction pass if one is due. It touches only segments that end at or before
    /// `limit`.
    pub(crate) fn compact(&self, limit: Offset, now: Timestamp) -> Result<()> {
        let config = self.config();
        let _cleaning = lock(&self.cleaning);
        let Some(mut policy) = config.compaction else { return Ok(()) };
        let state = lock(&self.state);
        state.check_writable()?;
        // Keep tombstones while evicted records precede them, since the archive still has the
        // values that they delete.
        policy.delete_retention.take_if(|_| state.first_base() > state.saved.trimmed_to);
        if state.transactions.entries() > 0 {
            return Err(Error::refused(
                "it holds a broker's transactions, which this cleaner cannot judge",
            )
            .at(self.dir.display()));
        }
        let mut closed = state.closed_metadata();
        let first_dirty = state.saved.first_dirty;
        let within_limit = state.closed.iter().filter(|segment| segment.next_offset <= limit);
        let delete_horizon = within_limit.filter_map(|segment| segment.delete_horizon).min();
        drop(state);
        closed.retain(|segment| segment.offsets.end <= limit);
        let Some(end) = policy.due(&closed, first_dirty, delete_horizon, now) else {
            return Ok(());
        };

        let mut keys = KeyMap::new(first_dirty, config.cleaner_memory);
        let mut has_capacity = true;
        for batch in self.cursors(first_dirty..end).into_iter().flatten() {
            has_capacity =
                keys.add(&batch?).map_err(|cause| Error::damaged(cause).at(self.dir.display()))?;
            if !has_capacity {
                break;
            }
        }
        if has_capacity {
            keys.end = end.max(first_dirty);
        }
        closed.retain(|segment| segment.offsets.start < keys.end && segment.offsets.end <= end);
        for group in merge_groups(&closed, config.segment_bytes) {
            self.rewrite(group, &policy, &keys, now)?;
        }
        lock(&self.state).saved.first_dirty = keys.end;
        self.save(&lock(&self.writing))
    }

    fn cursors(&self, offsets: std::ops::Range<Offset>) -> Vec<SegmentCursor> {
        let state = lock(&self.state);
        let overlapping =
            state.closed.iter().filter(|s| s.base < offsets.end && s.next_offset > offsets.start);
        overlapping.map(|segment| segment.cursor(offsets.start)).collect()
    }

    /// Replaces a group of neighbouring segments with one compacted segment.
    fn rewrite(
        &self,
        group: &[SegmentMetadata],
        policy: &Compaction,
        keys: &KeyMap,
        now: Timestamp,
    ) -> Result<()> {
        let offsets = group[0].offsets.start..group[group.len() - 1].offsets.end;
        let path = |extension| self.dir.join(names::segment_file(offsets.start, extension));
        let cleaned = path("log.cleaned");
        let swap = path("log.swap");
        let live = path("log");
        fs::remove_file(&cleaned).doing("remove", &cleaned).if_present()?;
        let mut output = Segment::open(cleaned.clone(), offsets.start)?;
        output.written_at =
            group.iter().map(|segment| segment.written_at).fold(Timestamp(0), Ord::max);
        let tier = Tier::Local { delete_retention: policy.delete_retention, now };
        let mut cleaner = SegmentCleaner::new(keys, tier);
        let mut copy = || {
            for batch in self.cursors(offsets.clone()).into_iter().flatten() {
                // `compact` has refused a log that holds transactions.
                let kept = cleaner
                    .retain(&batch?, TransactionOutcome::Committed)
                    .map_err(|cause| Error::damaged(cause).at(self.dir.display()))?;
                kept.map_or(Ok(()), |batch| output.append(&batch))?;
            }
            // Cleaning must not extend the records' retention.
            let modified = UNIX_EPOCH + Duration::from_millis(output.written_at.0 as u64);
            output
                .file
                .set_modified(modified)
                .and_then(|()| output.file.sync_all())
                .doing("sync", &cleaned)
        };
        copy().inspect_err(|_| drop(fs::remove_file(&cleaned)))?;

        let rename =
            |from, to| fs::rename(from, to).and_then(|()| sync_dir(&self.dir)).doing("write", to);
        rename(&cleaned, &swap)?;
        group[1..]
            .iter()
            .try_for_each(|source| segment::remove(&self.dir, source.offsets.start))?;
        sync_dir(&self.dir).doing("sync", &self.dir)?;
        rename(&swap, &live)?;
        output.path.clone_from(&live);
        output.index_files(&self.dir).write();
        let replaced: Vec<Segment> = {
            let closed = &mut lock(&self.state).closed;
            let first = closed.partition_point(|segment| segment.base < offsets.start);
            closed.splice(first..first + group.len(), [output]).collect()
        };
        // Closing a deleted file frees its blocks, which fetches must not wait for.
        drop(replaced);
        Ok(())
    }
}

/// Divides `closed` into runs of neighbours that fit in one segment together.
fn merge_groups(
    mut closed: &[SegmentMetadata],
    segment_bytes: u64,
) -> impl Iterator<Item = &[SegmentMetadata]> {
    std::iter::from_fn(move || {
        let base = closed.first()?.offsets.start;
        let mut bytes = 0;
        let fitting = closed.iter().take_while(|segment| {
            bytes += segment.bytes;
            bytes <= segment_bytes && segment.offsets.end - base <= i32::MAX.into()
        });
        closed.split_off(..fitting.count().max(1))
    })
}

//! When a compaction pass is due, and how far it should go.

use std::time::Duration;

use super::SegmentMetadata;
use crate::base::Timestamp;
use crate::format::Offset;

/// Kafka's `min.cleanable.dirty.ratio`, `min.compaction.lag.ms`, `max.compaction.lag.ms` and
/// `delete.retention.ms`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Compaction {
    pub min_dirty_ratio: f64,
    pub min_lag: Duration,
    pub max_lag: Option<Duration>,
    /// `None` keeps every tombstone. That is needed while a key's older values may lie where this
    /// cleaner cannot remove them.
    pub delete_retention: Option<Duration>,
}

impl Default for Compaction {
    fn default() -> Self {
        const DAY: Duration = Duration::from_secs(86_400);
        Self {
            min_dirty_ratio: 0.5,
            min_lag: Duration::ZERO,
            max_lag: Some(7 * DAY),
            delete_retention: Some(DAY),
        }
    }
}

impl Compaction {
    /// Returns the clean segments, which end by `first_dirty`, and then the dirty segments that are
    /// old enough to clean.
    pub fn split_clean_and_dirty<'a>(
        &self,
        closed: &'a [SegmentMetadata],
        first_dirty: Offset,
        now: Timestamp,
    ) -> (&'a [SegmentMetadata], &'a [SegmentMetadata]) {
        let (clean, dirty) =
            closed.split_at(closed.partition_point(|s| s.offsets.end <= first_dirty));
        let cleanable = dirty.iter().take_while(|s| now.since(s.newest()) >= self.min_lag).count();
        (clean, &dirty[..cleanable])
    }

    /// Where a pass should end, if one is due. Everything below `first_dirty` has one record for
    /// each key. `horizon` is the earliest time at which a tombstone there expires.
    pub fn due(
        &self,
        closed: &[SegmentMetadata],
        first_dirty: Offset,
        horizon: Option<Timestamp>,
        now: Timestamp,
    ) -> Option<Offset> {
        let (clean, dirty) = self.split_clean_and_dirty(closed, first_dirty, now);
        let bytes = |segments: &[SegmentMetadata]| {
            segments.iter().map(|segment| segment.bytes).sum::<u64>() as f64
        };
        let is_dirty_enough = bytes(dirty) > self.min_dirty_ratio * (bytes(clean) + bytes(dirty));
        let exceeds_max_lag = dirty
            .first()
            .zip(self.max_lag)
            .is_some_and(|(first, lag)| now.since(first.oldest()) >= lag);
        let has_expired_tombstone =
            self.delete_retention.and(horizon).is_some_and(|horizon| horizon <= now);
        let due = is_dirty_enough || exceeds_max_lag || has_expired_tombstone;
        dirty.last().or(clean.last()).filter(|_| due).map(|segment| segment.offsets.end)
    }
}

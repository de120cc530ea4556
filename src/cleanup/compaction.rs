//! Keeps each key's latest record. Offsets and order never change.

use std::time::Duration;

use super::key_map::Standing;
use super::{Facts, KeyMap};
use crate::format::{Batch, BatchHeader, Malformed, Offset, Record, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Compaction {
    pub min_dirty_ratio: f64,
    pub min_lag: Duration,
    pub max_lag: Option<Duration>,
    /// `None` keeps tombstones, for as long as older values lie beyond the cleaner's reach.
    pub delete_retention: Option<Duration>,
}

impl Compaction {
    /// The segments that end by `first_dirty`, and those after them that are old enough to clean.
    pub fn divide<'a>(
        &self,
        closed: &'a [Facts],
        first_dirty: Offset,
        now: Timestamp,
    ) -> (&'a [Facts], &'a [Facts]) {
        let (clean, dirty) =
            closed.split_at(closed.partition_point(|s| s.offsets.end <= first_dirty));
        let ripe = dirty.iter().take_while(|s| now.since(s.newest()) >= self.min_lag).count();
        (clean, &dirty[..ripe])
    }
    /// Where a pass should end, if one is due. Everything below `first_dirty` has one record for
    /// each key. `horizon` is the earliest time at which a tombstone there may go.
    pub fn due(
        &self,
        closed: &[Facts],
        first_dirty: Offset,
        horizon: Option<Timestamp>,
        now: Timestamp,
    ) -> Option<Offset> {
        let (clean, dirty) = self.divide(closed, first_dirty, now);
        let bytes =
            |segments: &[Facts]| segments.iter().map(|segment| segment.bytes).sum::<u64>() as f64;
        let due = bytes(dirty) > self.min_dirty_ratio * (bytes(clean) + bytes(dirty))
            || dirty
                .first()
                .zip(self.max_lag)
                .is_some_and(|(first, lag)| now.since(first.oldest()) >= lag)
            || self.delete_retention.and(horizon).is_some_and(|horizon| horizon <= now);
        dirty.last().or(clean.last()).filter(|_| due).map(|segment| segment.offsets.end)
    }

    /// What remains of a local batch. As on a broker, the first pass over a tombstone stamps its batch
    /// with a horizon, and a pass after that time removes it.
    pub fn retain(
        &self,
        batch: &Batch,
        keys: &KeyMap,
        now: Timestamp,
    ) -> Result<Option<Batch>, Malformed> {
        let mut header = batch.header;
        if header.base_offset >= keys.end {
            return Ok(Some(batch.clone()));
        }
        let stamped = header.has(BatchHeader::DELETE_HORIZON);
        let expired = stamped && header.base_timestamp <= now && self.delete_retention.is_some();
        let (mut kept, _) = sift(batch, keys, |_| expired)?;
        kept.retain(|record| record.key.is_some());
        let has_tombstone =
            self.delete_retention.is_some() && kept.iter().any(|record| record.value.is_none());
        if kept.is_empty() || (kept.len() == header.count as usize && has_tombstone == stamped) {
            return Ok((!kept.is_empty()).then(|| batch.clone()));
        }
        if has_tombstone != stamped {
            header.attributes ^= BatchHeader::DELETE_HORIZON;
            header.base_timestamp = now + self.delete_retention.unwrap_or_default();
        }
        header.fill(&kept).map(Some)
    }
}

/// The records that are the latest of their key, without the tombstones that have `expired`. Also
/// whether a record of a deleted key was left out.
pub(super) fn sift(
    batch: &Batch,
    keys: &KeyMap,
    expired: impl Fn(Offset) -> bool,
) -> Result<(Vec<Record>, bool), Malformed> {
    let (mut kept, mut erases) = (Vec::new(), false);
    let records = batch.records()?.collect::<Result<Vec<_>, _>>()?;
    for (standing, record) in keys.standings(&records).into_iter().zip(records) {
        let is_tombstone = record.key.is_some() && record.value.is_none();
        match standing {
            Standing::Latest if !(is_tombstone && expired(record.offset)) => kept.push(record),
            Standing::Outdated => {}
            _ => erases = true,
        }
    }
    Ok((kept, erases))
}

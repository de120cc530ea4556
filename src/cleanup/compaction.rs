//! Keeps each key's latest record. Offsets and order never change.

use std::time::Duration;

use super::key_map::Standing;
use super::{Facts, KeyMap};
use crate::format::{
    Batch, BatchBuilder, BatchHeader, BlockingLease, Malformed, Offset, Record, Records, Timestamp,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Compaction {
    pub min_dirty_ratio: f64,
    pub min_lag: Duration,
    pub max_lag: Option<Duration>,
    /// `None` keeps tombstones, for as long as older values lie beyond the cleaner's reach.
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
        let kept = sift(batch, keys, |record| {
            record.key.is_none() || (record.value.is_none() && expired)
        })?;
        let has_tombstone = self.delete_retention.is_some() && kept.has_tombstone;
        if kept.count == 0 || (kept.count == header.count && has_tombstone == stamped) {
            return Ok((kept.count > 0).then(|| batch.clone()));
        }
        if has_tombstone != stamped {
            header.attributes ^= BatchHeader::DELETE_HORIZON;
            header.base_timestamp = now + self.delete_retention.unwrap_or_default();
        }
        kept.into_batch(header).map(Some)
    }
}

/// The records of one batch that stay. They are parsed again if the batch must be rewritten, as
/// a batch can have tens of millions.
pub(super) struct Kept {
    pub count: i32,
    pub has_tombstone: bool,
    /// Whether a record was left out for another reason than a newer value.
    pub erases: bool,
    records: Records,
    stays: Vec<bool>,
    _lease: Option<BlockingLease<'static>>,
}

impl Kept {
    pub fn into_batch(self, header: BatchHeader) -> Result<Batch, Malformed> {
        let mut builder = BatchBuilder::new(header)?;
        for (record, _) in self.records.zip(self.stays).filter(|&(_, stays)| stays) {
            builder.push(&record?)?;
        }
        builder.finish()
    }
}

/// Keeps the records that are the latest of their key, unless they are to be `dropped`.
pub(super) fn sift(
    batch: &Batch,
    keys: &KeyMap,
    dropped: impl Fn(&Record) -> bool,
) -> Result<Kept, Malformed> {
    let (mut records, _lease) = batch.records_in_turn()?;
    let mut kept = Kept {
        count: 0,
        has_tombstone: false,
        erases: false,
        records: records.clone(),
        stays: Vec::new(),
        _lease,
    };
    while let run = records.next_run()?
        && !run.is_empty()
    {
        for (standing, record) in keys.standings(&run).into_iter().zip(&run) {
            let stays = standing == Standing::Latest && !dropped(record);
            kept.stays.push(stays);
            kept.count += i32::from(stays);
            kept.has_tombstone |= stays && record.value.is_none();
            kept.erases |= !stays && standing != Standing::Outdated;
        }
    }
    Ok(kept)
}

//! Keeps each key's latest record. Offsets and order never change.

use std::collections::HashMap;
use std::time::Duration;

use super::Facts;
use crate::format::{Batch, BatchHeader, Malformed, Offset, Record, Timestamp};

/// A hash table's slot, the room it keeps free, and the allocator's share.
const KEY_OVERHEAD: u64 = 96;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Compaction {
    pub min_dirty_ratio: f64,
    pub min_lag: Duration,
    pub max_lag: Option<Duration>,
    /// `None` keeps tombstones, for as long as older values lie beyond the cleaner's reach.
    pub delete_retention: Option<Duration>,
}

impl Compaction {
    /// Where a pass should end, if one is due. Everything below `first_dirty` has one record for
    /// each key. `horizon` is the earliest time at which a tombstone there may go.
    pub fn due(
        &self,
        closed: &[Facts],
        first_dirty: Offset,
        horizon: Option<Timestamp>,
        now: Timestamp,
    ) -> Option<Offset> {
        let (clean, dirty) =
            closed.split_at(closed.partition_point(|s| s.offsets.end <= first_dirty));
        let dirty =
            &dirty[..dirty.iter().take_while(|s| now.since(s.newest()) >= self.min_lag).count()];
        let bytes =
            |segments: &[Facts]| segments.iter().map(|segment| segment.bytes).sum::<u64>() as f64;
        let due = bytes(dirty) > self.min_dirty_ratio * (bytes(clean) + bytes(dirty))
            || dirty
                .first()
                .zip(self.max_lag)
                .is_some_and(|(oldest, lag)| now.since(oldest.newest()) >= lag)
            || self.delete_retention.and(horizon).is_some_and(|horizon| horizon <= now);
        dirty.last().or(clean.last()).filter(|_| due).map(|segment| segment.offsets.end)
    }

    /// What remains of a batch. As on a broker, the first pass over a tombstone stamps its batch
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
        let mut kept = Vec::new();
        for record in batch.records()? {
            let record = record?;
            if keys.is_latest(&record) && !(expired && record.value.is_none()) {
                kept.push(record);
            }
        }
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

/// The latest offset of each key in a run of batches. It holds whole keys, not hashes, so a
/// collision cannot drop a live one. When it is full, the pass ends early and the next goes on.
pub struct KeyMap {
    latest: HashMap<Box<[u8]>, Offset>,
    free_bytes: u64,
    /// Batches below this are mapped.
    pub end: Offset,
}

impl KeyMap {
    pub fn new(start: Offset, memory: u64) -> Self {
        Self { latest: HashMap::new(), free_bytes: memory, end: start }
    }

    /// Maps the next batch, and returns whether there is room for another.
    pub fn add(&mut self, batch: &Batch) -> Result<bool, Malformed> {
        for record in batch.records()? {
            let Record { key: Some(key), offset, .. } = record? else { continue };
            if self.latest.insert(key[..].into(), offset).is_none() {
                self.free_bytes = self.free_bytes.saturating_sub(key.len() as u64 + KEY_OVERHEAD);
            }
        }
        self.end = batch.header.next_offset();
        Ok(self.free_bytes > 0)
    }

    fn is_latest(&self, record: &Record) -> bool {
        record.key.as_ref().is_some_and(|key| {
            self.latest.get(&key[..]).is_none_or(|&latest| latest <= record.offset)
        })
    }
}

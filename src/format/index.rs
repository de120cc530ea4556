//! Kafka's three index files, big-endian, with offsets relative to the segment's base:
//!
//! ```text
//! .index      i32 last offset of a batch, i32 its position
//! .timeindex  i64 largest timestamp so far, i32 last offset of the batch that holds it
//! .txnindex   i16 version, then i64 each: producer, first offset, marker, last stable offset
//! ```

use bytes::BufMut;

use super::{Aborted, BatchHeader, Offset};
use crate::base::{Position, Timestamp};

/// Kafka's default `index.interval.bytes`.
const INTERVAL_BYTES: u64 = 4096;

/// A segment's sparse indexes, built batch by batch as a broker builds them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SparseIndexes {
    base: Offset,
    len: Position,
    /// The entries of the `.index` file.
    positions: Vec<(Offset, Position)>,
    /// The entries of the `.timeindex` file.
    times: Vec<(Timestamp, Offset)>,
    /// The largest timestamp so far, and the last offset of the batch that holds it.
    largest: (Timestamp, Offset),
}

impl SparseIndexes {
    pub fn new(base: Offset) -> Self {
        let largest = (Timestamp::NONE, base);
        Self { base, len: Position(0), positions: Vec::new(), times: Vec::new(), largest }
    }

    /// The length of the `.log` file.
    pub fn log_len(&self) -> u64 {
        self.len.0
    }

    pub fn max_timestamp(&self) -> Timestamp {
        self.largest.0
    }

    /// A batch boundary at or before the batch that holds `offset`.
    pub fn position_of(&self, offset: Offset) -> Position {
        let after = self.positions.partition_point(|&(last, _)| last <= offset);
        self.positions[..after].last().map_or(Position(0), |&(_, position)| position)
    }

    /// A batch boundary at or before `position`.
    pub fn boundary_at_or_before(&self, position: Position) -> Position {
        let after = self.positions.partition_point(|&(_, known)| known <= position);
        self.positions[..after].last().map_or(Position(0), |&(_, known)| known)
    }

    /// An offset at or before the first record whose timestamp is `time` or later.
    pub fn offset_of(&self, time: Timestamp) -> Offset {
        let after = self.times.partition_point(|&(largest, _)| largest < time);
        self.times[..after].last().map_or(self.base, |&(_, offset)| offset)
    }

    /// Whether the batch's relative offset and position fit in 31 bits.
    pub fn can_hold(&self, batch: &BatchHeader) -> bool {
        i32::try_from(batch.last_offset() - self.base).is_ok()
            && i32::try_from(self.len.0 + batch.len as u64).is_ok()
    }

    /// Whether one more batch could make either index file longer than `max_bytes`.
    pub fn is_full(&self, max_bytes: usize) -> bool {
        // The time index gets a last entry when the segment closes.
        (self.positions.len() + 1) * 8 > max_bytes || (self.times.len() + 2) * 12 > max_bytes
    }

    pub fn append(&mut self, batch: &BatchHeader) {
        if batch.max_timestamp > self.largest.0 {
            self.largest = (batch.max_timestamp, batch.last_offset());
        }
        let indexed = self.positions.last().map_or(Position(0), |&(_, position)| position);
        if self.len - indexed > INTERVAL_BYTES {
            self.positions.push((batch.last_offset(), self.len));
            self.times.extend(self.unindexed_time());
        }
        self.len = self.len + batch.len as u64;
    }

    /// The entry for the largest timestamp, unless the time index already has it.
    fn unindexed_time(&self) -> Option<(Timestamp, Offset)> {
        let indexed = self.times.last().map_or(Timestamp::NONE, |&(time, _)| time);
        (self.largest.0 > indexed).then_some(self.largest)
    }

    /// The contents of the `.index` file.
    pub fn offset_index(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.positions.len() * 8);
        for &(offset, position) in &self.positions {
            out.put_i32((offset - self.base) as i32);
            out.put_i32(position.0 as i32);
        }
        out
    }

    /// The contents of the `.timeindex` file. Its last entry is the segment's largest timestamp,
    /// which a broker's retention relies on.
    pub fn time_index(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.times.len() * 12 + 12);
        for (time, offset) in self.times.iter().copied().chain(self.unindexed_time()) {
            out.put_i64(time.0);
            out.put_i32((offset - self.base) as i32);
        }
        out
    }
}

pub fn put_txn_index_entry(out: &mut Vec<u8>, aborted: &Aborted, last_stable: Offset) {
    out.put_i16(0);
    for field in [aborted.producer.0, aborted.first.0, aborted.marker.0, last_stable.0] {
        out.put_i64(field);
    }
}

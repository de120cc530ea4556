//! Chunks: the runs of batches that a segment is stored, checked and downloaded in.

use std::ops::{ControlFlow, Range};

use serde::{Deserialize, Serialize};

use super::codec::{Form, Piece};
use super::encryption::KeyId;
use crate::base::{Position, Timestamp};
use crate::format::{Batch, BatchHeader, ORDINARY_JOB_BYTES, Offset, RecordSummary};

/// A chunk holds as many whole batches as fit in this, or one larger batch.
pub const CHUNK_LEN: u64 = 1 << 20;

/// One entry of a segment's index, which serves as a sparse index by offset and by time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk {
    /// Where its batches begin in Kafka's file.
    pub position: Position,
    pub len: u64,
    pub next_offset: Offset,
    /// Of any batch, as in Kafka's time index.
    pub max_timestamp: Timestamp,
    pub record_times: TimeSpan,
    /// Covers what the batch CRC leaves out: offsets, lengths and epochs.
    pub crc: u32,
    pub stored: StoredChunk,
}

/// Where and how a chunk lies in its segment's object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredChunk {
    pub form: Form,
    pub position: Position,
    pub len: u64,
}

impl StoredChunk {
    pub fn range(&self) -> Range<u64> {
        self.position.0..(self.position + self.len).0
    }
}

impl Chunk {
    /// The chunk's byte range in Kafka's file.
    pub fn range(&self) -> Range<u64> {
        self.position.0..(self.position + self.len).0
    }

    pub fn is_one_large_batch(&self) -> bool {
        self.len > CHUNK_LEN
    }

    pub fn memory_to_decode(&self) -> u64 {
        self.len + if self.stored.form == Form::Compressed { self.stored.len } else { 0 }
    }

    /// The piece that holds the chunk, in a segment that is encrypted under `key`.
    pub fn piece(&self, key: Option<KeyId>) -> Piece {
        let Self { position, len, crc, stored, .. } = *self;
        let StoredChunk { form, position: stored_position, len: stored_len } = stored;
        Piece { form, key, stored_position, stored_len, position, len, crc }
    }
}

/// Bounds on the timestamps of some records, without markers. They may be wider than the truth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "[Timestamp; 2]", into = "[Timestamp; 2]")]
pub struct TimeSpan {
    pub earliest: Timestamp,
    pub latest: Timestamp,
}

impl TimeSpan {
    /// Of no records.
    pub const EMPTY: Self = Self { earliest: Timestamp(i64::MAX), latest: Timestamp::NONE };

    /// For records of which only the largest timestamp is known. Kafka's value for no timestamp is
    /// below every other, so it is always a true bound.
    pub fn up_to(latest: Timestamp) -> Self {
        Self { earliest: Timestamp::NONE, latest }
    }

    /// A batch's header has its first timestamp and its largest, but not its smallest. So this reads
    /// the records, unless that would take much memory. See `Batch::scan` on blocking.
    pub fn of(batch: &Batch) -> Self {
        let header = &batch.header;
        if header.has(BatchHeader::CONTROL) || header.count == 0 {
            return Self::EMPTY;
        }
        let mut span = Self { earliest: header.max_timestamp, latest: header.max_timestamp };
        if header.count == 1 || header.has(BatchHeader::LOG_APPEND_TIME) {
            return span;
        }
        let note = |record: RecordSummary| {
            span = span.with(Self { earliest: record.timestamp, latest: record.timestamp });
            ControlFlow::<()>::Continue(())
        };
        let is_read = batch.scan_memory() <= ORDINARY_JOB_BYTES && batch.scan(note).is_ok();
        if is_read { span } else { Self::up_to(span.latest) }
    }

    pub fn with(self, other: Self) -> Self {
        Self { earliest: self.earliest.min(other.earliest), latest: self.latest.max(other.latest) }
    }
}

impl From<[Timestamp; 2]> for TimeSpan {
    fn from([earliest, latest]: [Timestamp; 2]) -> Self {
        Self { earliest, latest }
    }
}

impl From<TimeSpan> for [Timestamp; 2] {
    fn from(span: TimeSpan) -> Self {
        [span.earliest, span.latest]
    }
}

//! What a log keeps in memory, and the part of that which it saves beside its segments.

use serde::{Deserialize, Serialize};

use super::LogConfig;
use super::producers::Producers;
use super::segment::Segment;
use crate::base::{Error, Result, Timestamp};
use crate::cleanup::SegmentMetadata;
use crate::format::{Document, FileKind, Offset, TransactionSummary};

pub const SAVED_STATE_FILE: &str = "frostline-log.json";

/// The state that cannot be rebuilt from the segments, at least once old segments are gone.
#[derive(Default, Serialize, Deserialize)]
pub struct SavedState {
    /// Records below this are deleted, in every tier.
    pub trimmed_to: Offset,
    /// Where the next compaction pass starts to map keys.
    pub first_dirty: Offset,
    /// The log's end offset when this was written. Everything below it was synced by then.
    pub as_of: Offset,
    pub producers: Producers,
}

impl Document for SavedState {
    const KIND: FileKind = FileKind::LOG_STATE;
}

/// A log's segments and offsets, in memory.
pub struct LogState {
    pub closed: Vec<Segment>,
    pub active: Segment,
    /// Records below this offset are synced, and readers can see them.
    pub flushed: Offset,
    pub saved: SavedState,
    /// Empty unless a broker wrote the segments, since this engine takes no transactions.
    pub transactions: TransactionSummary,
    /// Why the log takes no more writes: it was retired, or a sync failed, after which the page
    /// cache cannot be trusted.
    pub failure: Option<Error>,
}

impl LogState {
    pub fn segments(&self) -> impl Iterator<Item = &Segment> {
        self.closed.iter().chain([&self.active])
    }

    pub fn first_base(&self) -> Offset {
        self.closed.first().unwrap_or(&self.active).base
    }

    pub fn closed_metadata(&self) -> Vec<SegmentMetadata> {
        self.segments()
            .zip(self.segments().skip(1))
            .map(|(segment, next)| segment.metadata(next.base))
            .collect()
    }

    /// Whether the active segment should roll by age.
    pub fn should_roll_by_age(&self, config: &LogConfig, now: Timestamp) -> bool {
        let jitter = config.segment_jitter.min(config.segment_age).mul_f64(self.active.jitter);
        let is_due =
            now.since(self.active.first_written_at) >= config.segment_age.saturating_sub(jitter);
        is_due || self.has_only_expired_records(config, now)
    }

    /// Retention deletes only closed segments. So, like a broker, the log rolls when the active
    /// segment is the only one and has expired.
    fn has_only_expired_records(&self, config: &LogConfig, now: Timestamp) -> bool {
        let active = self.active.metadata(Offset::MAX);
        self.closed.is_empty()
            && active.bytes > 0
            && active.offsets.start <= self.saved.trimmed_to
            && config.retention.age.is_some_and(|age| now.since(active.newest()) > age)
    }

    pub fn check_writable(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Records the result of a sync up to `end`. A failure stops all further writes.
    pub fn note_sync(&mut self, result: Result<()>, end: Offset) -> Result<()> {
        match result {
            Ok(()) if self.failure.is_none() => self.flushed = self.flushed.max(end),
            Ok(()) => {}
            Err(error) => {
                self.failure = Some(error.remedy("the log takes no writes until it is reopened"))
            }
        }
        self.check_writable()
    }
}

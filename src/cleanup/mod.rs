//! Retention, compaction and merging, as pure decisions that hold for segments in any tier.

mod cleaner;
mod compaction;
mod key_map;
mod merging;
mod retention;

pub use cleaner::{SegmentCleaner, Tier, TransactionOutcome};
pub use compaction::Compaction;
pub use key_map::KeyMap;
pub use merging::Merging;
pub use retention::{Expiry, Retention};

use std::ops::Range;

use crate::base::Timestamp;
use crate::format::Offset;

/// The warning for a topic that the broker compacts, and whose archive needs an explicit `cleanup`
/// rule.
pub const NEEDS_CLEANUP_RULE: &str = "the broker compacts it, and the bucket keeps its older or shredded \
    records, deleted keys' values among them; give the topic a rule with cleanup = \"delete\" to \
    keep everything or, unless it is shredded, with cleanup = \"compact\" to compact those too";

/// The warning for an archive whose records below `end` may lack their tombstones.
pub fn missed_tombstones(end: Offset) -> String {
    format!(
        "the archive may have missed a tombstone, so records below offset {end} may belong to \
         deleted keys; trim to that offset, or let readers see them with `frostline accept-gap \
         --before {end}`, or unless the topic is shredded give sidecars cleanup = \"compact\" for it, \
         so that they copy the broker's log"
    )
}

/// A topic's retention and compaction in the bucket. By default nothing expires, and compaction
/// follows the broker.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Policy {
    pub retention: Retention,
    /// What eviction leaves on the brokers. Unlimited unless a rule turns eviction on.
    pub local_retention: Retention,
    pub compaction: Option<Compaction>,
    /// Whether a rule explicitly turns compaction off, as opposed to not mentioning it.
    pub never_compacts: bool,
}

/// What the decisions need to know about a closed segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SegmentMetadata {
    pub offsets: Range<Offset>,
    pub bytes: u64,
    pub max_timestamp: Timestamp,
    /// When its last record was written, or any later time.
    pub written_at: Timestamp,
    /// If it was merged, `newest` of the oldest segment that went into it.
    pub merged_from: Option<Timestamp>,
}

impl SegmentMetadata {
    /// The time that the age of the segment's oldest part would count from, had nothing been
    /// merged.
    pub fn oldest(&self) -> Timestamp {
        self.merged_from.unwrap_or(self.newest())
    }

    /// The time that the segment's age counts from. It is at most `written_at`, so that a record
    /// with a future timestamp, or none, cannot keep the segment for ever.
    pub fn newest(&self) -> Timestamp {
        if self.max_timestamp < Timestamp(0) {
            self.written_at
        } else {
            self.max_timestamp.min(self.written_at)
        }
    }
}

//! Retention, compaction and merging, as pure decisions that hold for segments in any tier.

mod compaction;
mod key_map;
mod merging;
mod retention;
mod sieve;

pub use compaction::Compaction;
pub use key_map::KeyMap;
pub use merging::Merging;
pub use retention::{Expiry, Retention};
pub use sieve::{Fate, Sieve};

use std::ops::Range;

use crate::format::{Offset, Timestamp};

pub const KEPT_WHOLE: &str = "the broker compacts this partition and the bucket keeps it whole, so its tombstones \
                              erase nothing there; if they should, set cleanup = \"compact\" for the topic";

/// What the bucket does with a topic. The default keeps everything.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Policy {
    pub retention: Retention,
    pub compaction: Option<Compaction>,
    /// Whether compaction was turned off in so many words, and not merely left out.
    pub never_compacts: bool,
}

/// What the decisions need to know about a closed segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Facts {
    pub offsets: Range<Offset>,
    pub bytes: u64,
    pub max_timestamp: Timestamp,
    /// When its last record was written, or any later time.
    pub written_at: Timestamp,
    /// If it was merged, `newest` of the oldest segment that went into it.
    pub merged_from: Option<Timestamp>,
}

impl Facts {
    /// What the age of its oldest part would count from, had nothing been merged.
    pub fn oldest(&self) -> Timestamp {
        self.merged_from.unwrap_or(self.newest())
    }
    /// A record dated in the future, or not at all, must not keep its segment for ever.
    pub fn newest(&self) -> Timestamp {
        if self.max_timestamp < Timestamp(0) {
            self.written_at
        } else {
            self.max_timestamp.min(self.written_at)
        }
    }
}

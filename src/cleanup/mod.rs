//! Retention and compaction, as pure decisions that hold for segments in any tier.

mod compaction;
mod retention;

pub use compaction::{Compaction, KeyMap};
pub use retention::Retention;

use std::ops::Range;

use crate::format::{Offset, Timestamp};

/// What the decisions need to know about a closed segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Facts {
    pub offsets: Range<Offset>,
    pub bytes: u64,
    pub max_timestamp: Timestamp,
    /// When its last record was written, or any later time.
    pub written_at: Timestamp,
}

impl Facts {
    /// A record dated in the future, or not at all, must not keep its segment for ever.
    fn newest(&self) -> Timestamp {
        if self.max_timestamp < Timestamp(0) {
            self.written_at
        } else {
            self.max_timestamp.min(self.written_at)
        }
    }
}

//! How far a partition is compacted, and since when its tombstones have been held.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::format::{Offset, Timestamp};

const MAX_HELD: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cleaning {
    /// Each tombstone below this has had all earlier records of its key removed.
    pub first_dirty: Offset,
    /// There is no tombstone from `first_dirty` up to this.
    pub checked_to: Offset,
    pub tombstones: Vec<Held>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Held {
    pub offsets: Range<Offset>,
    pub since: Timestamp,
}

/// What one pass achieved.
#[derive(Clone, Debug, Default)]
pub struct Cleaned {
    pub mapped_to: Offset,
    pub checked_to: Offset,
    pub found_tombstones: Option<Range<Offset>>,
    pub removed_tombstones: Vec<Range<Offset>>,
}

impl Cleaning {
    /// Tombstones that may go. One above a gap stays, since the gap may hold a value of its key.
    pub fn expired(
        &self,
        retention: Duration,
        first_gap: Option<Offset>,
        now: Timestamp,
    ) -> Vec<Range<Offset>> {
        let ripe = self.tombstones.iter().filter(|held| now.since(held.since) >= retention);
        ripe.map(|held| held.offsets.clone())
            .filter(|offsets| first_gap.is_none_or(|gap| offsets.end <= gap))
            .collect()
    }

    /// Passes may finish in any order.
    pub(super) fn advance(&mut self, pass: &Cleaned, now: Timestamp) {
        self.tombstones.retain(|held| !pass.removed_tombstones.contains(&held.offsets));
        let found =
            pass.found_tombstones.iter().map(|found| found.start.max(self.first_dirty)..found.end);
        self.tombstones.extend(
            found.filter(|new| !new.is_empty()).map(|offsets| Held { offsets, since: now }),
        );
        self.first_dirty = self.first_dirty.max(pass.mapped_to);
        self.checked_to = self.checked_to.max(pass.checked_to).max(self.first_dirty);
        if self.tombstones.len() > MAX_HELD {
            // The two that are closest in time share the later one, which only holds some longer.
            let apart =
                |&at: &usize| self.tombstones[at].since.since(self.tombstones[at - 1].since);
            let at = (1..self.tombstones.len()).min_by_key(apart).unwrap_or(1);
            let (earlier, later) = (self.tombstones.remove(at - 1), &mut self.tombstones[at - 1]);
            (later.offsets.start, later.since) =
                (earlier.offsets.start, later.since.max(earlier.since));
        }
    }
}

//! How far a reader may go in the archive, and what it meets there. No I/O.

use std::ops::Range;
use std::time::Duration;

use super::OnGap;
use crate::archive::{Gap, Manifest};
use crate::base::Timestamp;
use crate::format::Offset;
use crate::replay::Isolation;

/// A gap that has just shrunk is probably still being filled.
const FILL_PAUSE: Duration = Duration::from_secs(10);

/// Why a reader can go no further in the archive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StopReason {
    /// The end of the log, or for `read_committed` a transaction that is still open.
    End,
    /// The hot tier has the following offsets.
    HotTier,
    /// These offsets are listed as a gap, or a transaction's marker may lie among them.
    Gap(Range<Offset>),
    /// The archive ends before the hot tier starts. A sidecar's pins may hold what lies between.
    NeitherTier(Range<Offset>),
    /// Records below this offset may belong to deleted keys.
    MissedTombstones(Offset),
}

/// One partition's archive, as readers may use it at one moment.
pub struct Boundary<'a> {
    pub manifest: &'a Manifest,
    /// Where the hot tier takes over, if there is one.
    pub hot_from: Option<Offset>,
    pub on_gap: OnGap,
    pub now: Timestamp,
}

impl Boundary<'_> {
    /// The parts of a gap that readers must not pass.
    fn impassable(&self, gap: &Gap) -> Vec<Range<Offset>> {
        let filling = gap.filled_at.is_some_and(|at| self.now.since(at) < FILL_PAUSE);
        match self.on_gap {
            OnGap::Skip if !filling => Vec::new(),
            _ => self.manifest.unaccepted_in(gap),
        }
    }

    /// Where a reader at `offset` must stop, and why. The stop may lie below `offset`.
    pub fn stop(&self, offset: Offset, isolation: Isolation) -> (Offset, StopReason) {
        // A reader exactly at `end` is stopped too, since it has probably read the records below.
        match self.manifest.unaccepted_missed_tombstones_below() {
            Some(end) if offset <= end && self.on_gap != OnGap::Skip => {
                (offset, StopReason::MissedTombstones(end))
            }
            _ => self.end_of_records(offset, isolation),
        }
    }

    /// Like `stop`, but ignores missed tombstones.
    fn end_of_records(&self, offset: Offset, isolation: Isolation) -> (Offset, StopReason) {
        let manifest = self.manifest;
        let committed = isolation == Isolation::ReadCommitted;
        let end = if committed { manifest.last_stable_offset() } else { manifest.next_offset };
        // Of several stops at one offset, the first in this list wins.
        let mut stops = Vec::from_iter(self.hot_from.map(|from| (from, StopReason::HotTier)));
        for gap in manifest.gaps.iter().filter(|gap| gap.offsets.end > offset) {
            let Some(missing) = self.impassable(gap).into_iter().find(|part| part.end > offset)
            else {
                continue;
            };
            // Passing a transaction whose outcome the gap may yet supply would skip it for good.
            let undecided =
                gap.undecided.earliest().filter(|_| committed && offset < gap.offsets.start);
            stops.push((undecided.unwrap_or(missing.start), StopReason::Gap(missing)));
        }
        let reason_at_end = match self.hot_from {
            Some(from) if manifest.next_offset < from => {
                StopReason::NeitherTier(manifest.next_offset..from)
            }
            _ => StopReason::End,
        };
        stops
            .into_iter()
            .chain([(end, reason_at_end)])
            .min_by_key(|&(at, _)| at)
            .unwrap_or((end, StopReason::End))
    }

    /// Missing offsets that a search by time passed on its way to `found`, or through the whole
    /// archive if that is `None`. Timestamps need not rise, so any of them could be the answer.
    pub fn missing_before(&self, found: Option<Offset>) -> Option<StopReason> {
        match self.end_of_records(self.manifest.start_offset, Isolation::ReadUncommitted) {
            (_, StopReason::End | StopReason::HotTier) => None,
            (at, missing) => found.is_none_or(|found| at <= found).then_some(missing),
        }
    }
}

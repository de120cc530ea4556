//! Which offsets of a manifest's gaps an operator has accepted as lost.

use std::ops::Range;

use super::Manifest;
use super::manifest::Gap;
use crate::format::{Offset, Timestamp};

impl Manifest {
    /// The parts of `gap` that readers must not pass, in order.
    pub fn unaccepted_in(&self, gap: &Gap) -> Vec<Range<Offset>> {
        let mut parts = Vec::new();
        let mut start = gap.offsets.start;
        let overlaps =
            |it: &&Range<Offset>| it.start < gap.offsets.end && gap.offsets.start < it.end;
        for accepted in self.accepted_gaps.iter().filter(overlaps) {
            parts.push(start..accepted.start);
            start = accepted.end;
        }
        parts.push(start..gap.offsets.end);
        parts.retain(|part| !part.is_empty());
        parts
    }

    pub fn unaccepted_gaps(&self) -> Vec<Range<Offset>> {
        self.gaps.iter().flat_map(|gap| self.unaccepted_in(gap)).collect()
    }

    /// The offsets below `before` that the archive lacks, and that nobody has accepted yet. Those
    /// past its end count too.
    pub fn missing_before(&self, before: Offset) -> Vec<Range<Offset>> {
        let all = self.unaccepted_gaps().into_iter().chain([self.next_offset..Offset::MAX]);
        all.map(|gap| gap.start..gap.end.min(before)).filter(|gap| !gap.is_empty()).collect()
    }

    pub(super) fn accept_gaps_before(&mut self, before: Offset, now: Timestamp) {
        if self.next_offset < before {
            self.skip_to(before, now);
        }
        self.accepted_gaps.retain_mut(|accepted| {
            accepted.start = accepted.start.max(before);
            !accepted.is_empty()
        });
        self.accepted_gaps.insert(0, Offset::ZERO..before);
        self.clip_accepted_gaps();
    }

    /// An acceptance ends with its gap, so that it cannot cover a later loss of the same offsets.
    pub(super) fn clip_accepted_gaps(&mut self) {
        let accepted = std::mem::take(&mut self.accepted_gaps);
        let overlaps = self.gaps.iter().flat_map(|Gap { offsets, .. }| {
            accepted.iter().map(|it| it.start.max(offsets.start)..it.end.min(offsets.end))
        });
        for overlap in overlaps.filter(|overlap| !overlap.is_empty()) {
            match self.accepted_gaps.last_mut() {
                Some(last) if last.end == overlap.start => last.end = overlap.end,
                _ => self.accepted_gaps.push(overlap),
            }
        }
    }
}

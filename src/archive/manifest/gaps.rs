//! Offsets that the archive lacks, why it does, and which of them an operator has accepted as lost.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::archive::Manifest;
use crate::base::Timestamp;
use crate::format::{Offset, OpenTransactions};

/// Offsets that one replica could not supply. Another may still have them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    pub offsets: Range<Offset>,
    /// Transactions open at its start. Their markers may lie inside.
    pub undecided: OpenTransactions,
    pub listed_at: Timestamp,
    /// When a replica last filled part of it.
    pub filled_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "GapCause::is_gone")]
    pub cause: GapCause,
}

impl Gap {
    pub fn new(offsets: Range<Offset>, listed_at: Timestamp) -> Self {
        let undecided = OpenTransactions::default();
        Self { offsets, undecided, listed_at, filled_at: None, cause: GapCause::Gone }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GapCause {
    #[default]
    Gone,
    OldFormat,
    DamagedOnBroker,
    KafkaTieredStorage,
    DamagedInBucket,
}

impl GapCause {
    fn is_gone(&self) -> bool {
        *self == Self::Gone
    }
}

/// Completes a sentence that begins "these offsets".
impl fmt::Display for GapCause {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Gone => "were gone before they could be archived",
            Self::OldFormat => {
                "have a message format from before Kafka 0.11, which Frostline does not read"
            }
            Self::DamagedOnBroker => "are damaged on a broker's disk",
            Self::KafkaTieredStorage => {
                "are in the broker's log but not on its disk, as under Kafka's own tiered storage"
            }
            Self::DamagedInBucket => "were damaged or lost in the bucket",
        })
    }
}

impl Manifest {
    /// Lists `offsets`, whose objects are damaged and no longer in `entries`, as a gap.
    pub fn mark_lost(
        &mut self,
        offsets: Range<Offset>,
        undecided: OpenTransactions,
        now: Timestamp,
    ) {
        let offsets = offsets.start.max(self.start_offset)..offsets.end;
        // What a replica supplies may hold values whose tombstones the bucket has removed.
        if self.cleaning.is_some() {
            self.note_missed_tombstones(offsets.end);
        }
        self.begin_generation();
        self.gaps.retain(|gap| !offsets.contains(&gap.offsets.start));
        let at = self.gaps.partition_point(|gap| gap.offsets.start < offsets.start);
        let cause = GapCause::DamagedInBucket;
        self.gaps.insert(at, Gap { undecided, cause, ..Gap::new(offsets, now) });
    }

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

    /// The unaccepted gaps whose records were archived once, and then damaged or lost.
    pub fn damaged_offsets(&self) -> Vec<Range<Offset>> {
        let damaged = self.gaps.iter().filter(|gap| gap.cause == GapCause::DamagedInBucket);
        damaged.flat_map(|gap| self.unaccepted_in(gap)).collect()
    }

    /// The offsets below `before` that the archive lacks, and that nobody has accepted yet. Those
    /// past its end count too.
    pub fn missing_before(&self, before: Offset) -> Vec<Range<Offset>> {
        let all = self.unaccepted_gaps().into_iter().chain([self.end_with_accepted()..Offset::MAX]);
        all.map(|gap| gap.start..gap.end.min(before)).filter(|gap| !gap.is_empty()).collect()
    }

    /// The end of `accepted_past_end` if there is one, and otherwise the archive's end.
    fn end_with_accepted(&self) -> Offset {
        self.accepted_past_end.as_ref().map_or(self.next_offset, |it| it.end)
    }

    /// All the missing offsets that readers may skip, in order.
    pub fn accepted(&self) -> impl Iterator<Item = &Range<Offset>> {
        self.accepted_gaps.iter().chain(&self.accepted_past_end)
    }

    /// The manifest for readers of a hot tier that starts at `hot_start`: accepted offsets between
    /// the archive's end and `hot_start` become an accepted gap. `None` if there are none.
    pub fn with_accepted_gap_to(&self, hot_start: Offset, now: Timestamp) -> Option<Self> {
        let end = self.accepted_past_end.as_ref()?.end.min(hot_start);
        (end > self.next_offset).then(|| {
            let mut extended = self.clone();
            extended.skip_to(end, GapCause::Gone, now);
            extended.clip_accepted_gaps();
            extended
        })
    }

    pub(in crate::archive) fn accept_gaps_before(&mut self, before: Offset) {
        self.missed_tombstones_accepted |=
            self.unaccepted_missed_tombstones_below().is_some_and(|end| end <= before);
        if self.end_with_accepted() < before {
            self.accepted_past_end = Some(self.next_offset..before);
        }
        self.accepted_gaps.retain_mut(|accepted| {
            accepted.start = accepted.start.max(before);
            !accepted.is_empty()
        });
        self.accepted_gaps.insert(0, Offset::ZERO..before);
        self.clip_accepted_gaps();
    }

    /// Cuts the accepted ranges down to the present gaps, so that an acceptance cannot cover a
    /// later loss of the same offsets.
    pub(in crate::archive) fn clip_accepted_gaps(&mut self) {
        let mut accepted = std::mem::take(&mut self.accepted_gaps);
        accepted.extend(self.accepted_past_end.take_if(|it| it.start != self.next_offset));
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

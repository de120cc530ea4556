//! Decides what to upload next, from what a replica offers and what the archive wants.

use std::cmp::Reverse;
use std::ops::Range;
use std::path::PathBuf;

use super::log_dir::high_watermark::CommittedState;
use super::log_dir::pins::FileKey;
use crate::archive::{GapCause, Manifest};
use crate::format::{BatchHeader, LeaderEpoch, Offset};

/// A replica at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct View {
    /// By base offset. A pinned original may overlap the cleaner's copy of it.
    pub offers: Vec<SourceSegment>,
    pub known: CommittedState,
    /// Whether the offers are complete and `known` is current. Absence proves nothing otherwise.
    pub settled: bool,
    /// How far the broker's cleaner has got, if it has been here.
    pub cleaned_to: Option<Offset>,
    /// Where the log starts, if Kafka's own tiered storage holds what lies before the first file.
    pub remote_from: Option<Offset>,
    /// Why a stopped broker's checkpoint is not believed.
    pub doubt: Option<&'static str>,
    /// The broker no longer serves what lies below this.
    pub log_start: Offset,
    /// Where the epochs that were ever seen begin: the log start at the sidecar's first look.
    pub traceable_from: Offset,
    /// Whether or not it has a committed record.
    pub latest_epoch: Option<LeaderEpoch>,
    /// False if only pins remain.
    pub live: bool,
}

/// One `.log` file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceSegment {
    pub key: FileKey,
    pub len: u64,
    /// About how much of `len` is batches, and not the padding of `log.preallocate`.
    pub used: u64,
    /// `Offset::MAX` for the active segment.
    pub end: Offset,
    /// Whether `end` was seen to be the next segment's base.
    pub closed: bool,
    pub committed_to: Offset,
    /// Batches below this were committed, though no epoch entry is left to prove it.
    pub vouched_below: Offset,
    pub live: Option<PathBuf>,
}

impl SourceSegment {
    pub fn overlaps(&self, offsets: &Range<Offset>) -> bool {
        self.key.base < offsets.end && offsets.start < self.end
    }

    /// Whether waiting would add nothing to it.
    fn is_final(&self) -> bool {
        self.live.is_none() || (self.end < Offset::MAX && self.committed_to == self.end)
    }
}

/// Offsets that a file turned out not to supply. Holds only while the offer stays the same.
#[derive(Clone, Debug)]
pub struct UnusableRange {
    pub offer: SourceSegment,
    pub offsets: Range<Offset>,
    pub cause: Option<GapCause>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Next {
    Upload {
        offer: SourceSegment,
        offsets: Range<Offset>,
    },
    /// The archive ends at the start of these offsets, and the replica resumes at their end.
    Gap(Range<Offset>),
    /// Committed records wait in a segment that may still grow.
    Tail,
    Nothing,
}

impl View {
    /// The newest epoch with a committed record.
    pub fn rank(&self) -> Option<LeaderEpoch> {
        self.known.history.latest()
    }

    /// Its rank as a source for `offset`. Below its history it has no say against the lineage.
    pub fn rank_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.known.history.epoch_at(offset).and(self.rank())
    }

    /// Where a new archive starts. What was deleted before the sidecar's first look is no gap.
    pub fn first_offset(&self) -> Offset {
        let traceable =
            |offer: &&SourceSegment| offer.live.is_some() || offer.end > self.traceable_from;
        self.offers
            .iter()
            .find(traceable)
            .map_or(Offset::ZERO, |offer| offer.key.base)
            .max(self.traceable_from)
    }

    /// Whether it shows nothing of its log yet. A replica that is being added looks like this, before
    /// it jumps to its leader's start.
    pub fn is_blank(&self) -> bool {
        self.latest_epoch.is_none()
            && self.offers.iter().all(|it| it.len == 0 && it.key.base == Offset::ZERO)
    }

    /// The first part of `gap` that has one cause, and that cause.
    pub fn first_cause(
        &self,
        gap: Range<Offset>,
        barren: &[UnusableRange],
    ) -> (Range<Offset>, GapCause) {
        let in_files = barren.iter().filter_map(|hole| {
            Some((hole.offsets.start..hole.offsets.end.min(hole.offer.end), hole.cause?))
        });
        let first_file = self.offers.first().map_or(Offset::MAX, |offer| offer.key.base);
        let remote = self.remote_from.map(|from| (from..first_file, GapCause::KafkaTieredStorage));
        let known = in_files.chain(remote).filter(|(offsets, _)| offsets.end > gap.start);
        match known.min_by_key(|(offsets, _)| offsets.start) {
            Some((offsets, cause)) if offsets.start <= gap.start => {
                (gap.start..offsets.end.min(gap.end), cause)
            }
            later => {
                (gap.start..later.map_or(gap.end, |it| it.0.start.min(gap.end)), GapCause::Gone)
            }
        }
    }

    /// Whether a batch was committed and still belongs to this replica's log.
    pub fn vouches_for(&self, offer: &SourceSegment, batch: &BatchHeader) -> bool {
        let (epoch, next) = (batch.leader_epoch, batch.next_offset());
        next <= offer.vouched_below
            || (self.known.commitment.proves(epoch, next)
                && self.known.history.admits(epoch, batch.base_offset))
    }

    /// What the archive is waiting for from this replica. A gap counts only if a pin is kept for it.
    pub fn owed(&self, manifest: &Manifest) -> Vec<Range<Offset>> {
        let pinned = |range: &Range<Offset>| {
            self.offers.iter().any(|offer| offer.live.is_none() && offer.overlaps(range))
        };
        let wanted = manifest
            .wanted()
            .into_iter()
            .filter(|range| manifest.gap_at(range.start).is_none() || pinned(range));
        let held = wanted.map(|range| {
            range.start.max(self.first_offset())..range.end.min(self.known.high_watermark)
        });
        held.filter(|range| !range.is_empty()).collect()
    }

    /// Assumes that a file's bytes are spread evenly over its offsets.
    pub fn backlog_bytes(&self, wanted: &[Range<Offset>]) -> u64 {
        let share = |offer: &SourceSegment, range: &Range<Offset>| {
            let (base, end) = (offer.key.base, offer.committed_to);
            let lacking = (range.end.min(end) - range.start.max(base)).max(0);
            (offer.used as f64 * lacking as f64 / (end - base).max(1) as f64) as u64
        };
        self.offers.iter().flat_map(|offer| wanted.iter().map(move |r| share(offer, r))).sum()
    }

    /// Holes come before the archive's end, so that the pins that fill them go first.
    /// With `tail`, a segment that may still grow is uploaded as far as it is committed.
    pub fn next(&self, wanted: &[Range<Offset>], barren: &[UnusableRange], tail: bool) -> Next {
        for range in wanted {
            let supplies = self.offers.iter().filter_map(|offer| {
                let offsets = first_supply(offer, range.start, barren)?;
                Some((offer, offsets.start..offsets.end.min(range.end)))
            });
            // An original is better than the cleaner's copy, and a later base is a closer fit.
            let best = supplies
                .filter(|(_, offsets)| offsets.start < range.end)
                .filter(|(_, offsets)| {
                    // An empty active segment supplies nothing, but shows where the log resumes.
                    !offsets.is_empty() || (range.end == Offset::MAX && offsets.start > range.start)
                })
                .min_by_key(|(offer, at)| {
                    (
                        at.start,
                        offer.live.is_some(),
                        Reverse(offer.key.base),
                        offer.end,
                        Reverse(offer.len),
                    )
                });
            let Some((offer, offsets)) = best else { continue };
            return match range.end {
                Offset::MAX if offsets.start > range.start && self.settled => {
                    Next::Gap(range.start..offsets.start)
                }
                Offset::MAX if offsets.start > range.start => Next::Nothing,
                // What the broker has stopped serving cannot wait.
                Offset::MAX if !offer.is_final() && !tail && offsets.start >= self.log_start => {
                    Next::Tail
                }
                _ => Next::Upload { offer: offer.clone(), offsets },
            };
        }
        Next::Nothing
    }
}

/// The first committed offsets at or after `from` that the file may hold.
fn first_supply(
    offer: &SourceSegment,
    from: Offset,
    barren: &[UnusableRange],
) -> Option<Range<Offset>> {
    let holes = || barren.iter().filter(|hole| hole.offer == *offer).map(|hole| &hole.offsets);
    let mut start = from.max(offer.key.base);
    while let Some(hole) = holes().find(|hole| hole.contains(&start)) {
        start = hole.end;
    }
    let later = holes().map(|hole| hole.start).filter(|&hole| hole > start);
    let end = later.fold(offer.committed_to, Offset::min);
    (start < end || (start == end && start == offer.key.base && offer.live.is_some()))
        .then_some(start..end)
}

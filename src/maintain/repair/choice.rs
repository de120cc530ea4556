//! Chooses which unlisted objects supply the offsets that a manifest lacks. No I/O.

use std::cmp::Reverse;
use std::ops::Range;

use crate::archive::{Manifest, UploadedSegment};
use crate::format::{EpochRuns, LeaderEpoch, Offset};

/// Offsets that one candidate supplies. A candidate is an unlisted object, and is identified by its
/// index in the caller's list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChosenRange {
    pub candidate: usize,
    pub offsets: Range<Offset>,
}

#[derive(Debug, Default)]
pub struct CandidateChoice {
    /// In offset order.
    pub ranges: Vec<ChosenRange>,
    /// Candidates that hold offsets which a newer leader has reused.
    pub superseded: Vec<usize>,
}

/// The offsets in both ranges, which may be empty.
pub fn overlap(left: &Range<Offset>, right: &Range<Offset>) -> Range<Offset> {
    left.start.max(right.start)..left.end.min(right.end)
}

/// Chooses a candidate for each range of offsets that `manifest` lacks. The newest object wins,
/// since a rewrite or a new leader's upload comes after what it replaces.
pub fn choose<'a>(
    manifest: &Manifest,
    candidates: impl IntoIterator<Item = (usize, &'a UploadedSegment)>,
) -> CandidateChoice {
    let mut candidates = Vec::from_iter(candidates);
    candidates.sort_by_key(|(_, UploadedSegment { segment, .. })| {
        (Reverse(segment.name.revision()), segment.offsets.start, Reverse(segment.offsets.end))
    });
    let mut wanted = manifest.wanted();
    let mut epochs = manifest.epochs.clone();
    let mut choice = CandidateChoice::default();
    for (candidate, uploaded) in candidates {
        let fits = |epoch, run: &Range<Offset>| {
            epochs.fits(epoch, run) && manifest.admits(Some(epoch), epoch, run)
        };
        // If the candidate's epochs diverge from the archive's, its offsets before that point
        // belong to both histories, and are still usable.
        let diverging = uploaded.epochs.iter().find(|(epoch, run)| !fits(*epoch, run));
        let mut usable = uploaded.segment.offsets.clone();
        if let Some((epoch, run)) = diverging {
            choice.superseded.push(candidate);
            let shared_to = start_of_next_epoch(&epochs, epoch).unwrap_or(run.start).min(run.end);
            let is_shared = run.start < shared_to && fits(epoch, &(run.start..shared_to));
            usable.end = if is_shared { shared_to } else { run.start };
        }
        let mut remaining = Vec::new();
        for range in wanted {
            let offsets = overlap(&range, &usable);
            if offsets.is_empty() {
                remaining.push(range);
                continue;
            }
            remaining.extend([range.start..offsets.start, offsets.end..range.end]);
            let runs = uploaded.epochs.iter().map(|(epoch, run)| (epoch, overlap(&run, &offsets)));
            runs.filter(|(_, run)| !run.is_empty()).for_each(|(epoch, run)| epochs.add(epoch, run));
            choice.ranges.push(ChosenRange { candidate, offsets });
        }
        remaining.retain(|range| !range.is_empty());
        wanted = remaining;
    }
    choice.ranges.sort_by_key(|chosen| chosen.offsets.start);
    choice
}

fn start_of_next_epoch(epochs: &EpochRuns, epoch: LeaderEpoch) -> Option<Offset> {
    epochs.iter().find(|(later, _)| *later > epoch).map(|(_, run)| run.start)
}

/// The first archived offset that a candidate holds under an epoch newer than the manifest's, and
/// that epoch.
pub fn first_reused<'a>(
    manifest: &Manifest,
    candidates: impl Iterator<Item = &'a UploadedSegment>,
) -> Option<(Offset, LeaderEpoch)> {
    let end = manifest.epochs.end()?;
    let runs = candidates.flat_map(|uploaded| uploaded.epochs.iter());
    let newer = runs.filter(|(epoch, run)| *epoch > manifest.leader_epoch && run.start < end);
    newer.map(|(epoch, run)| (run.start, epoch)).min()
}

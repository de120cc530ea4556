//! Chooses which unlisted objects supply the offsets that a manifest lacks. No I/O.

use std::cmp::Reverse;
use std::ops::Range;

use crate::archive::{Manifest, UploadedSegment};
use crate::format::{EpochRuns, LeaderEpoch, Offset};

/// Offsets that one of the candidates supplies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub candidate: usize,
    pub offsets: Range<Offset>,
}

#[derive(Debug, Default)]
pub struct Choice {
    /// In offset order.
    pub parts: Vec<Part>,
    /// Candidates with records that a newer leader has displaced.
    pub superseded: Vec<usize>,
}

pub fn overlap(left: &Range<Offset>, right: &Range<Offset>) -> Range<Offset> {
    left.start.max(right.start)..left.end.min(right.end)
}

/// The newest object wins, since a rewrite or a new leader's upload comes after what it replaces.
pub fn choose<'a>(
    manifest: &Manifest,
    candidates: impl IntoIterator<Item = (usize, &'a UploadedSegment)>,
) -> Choice {
    let mut candidates = Vec::from_iter(candidates);
    candidates.sort_by_key(|(_, UploadedSegment { segment, .. })| {
        (Reverse(segment.name.revision()), segment.offsets.start, Reverse(segment.offsets.end))
    });
    let mut wanted = manifest.wanted();
    let mut epochs = manifest.epochs.clone();
    let mut choice = Choice::default();
    for (candidate, staged) in candidates {
        let fits = |epoch, run: &Range<Offset>| {
            epochs.fits(epoch, run) && manifest.admits(Some(epoch), epoch, run)
        };
        // What precedes the point where two histories part belongs to both.
        let parting = staged.epochs.iter().find(|(epoch, run)| !fits(*epoch, run));
        let mut usable = staged.segment.offsets.clone();
        if let Some((epoch, run)) = parting {
            choice.superseded.push(candidate);
            let shared_to = first_of_newer(&epochs, epoch).unwrap_or(run.start).min(run.end);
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
            let runs = staged.epochs.iter().map(|(epoch, run)| (epoch, overlap(&run, &offsets)));
            runs.filter(|(_, run)| !run.is_empty()).for_each(|(epoch, run)| epochs.add(epoch, run));
            choice.parts.push(Part { candidate, offsets });
        }
        remaining.retain(|range| !range.is_empty());
        wanted = remaining;
    }
    choice.parts.sort_by_key(|part| part.offsets.start);
    choice
}

fn first_of_newer(epochs: &EpochRuns, epoch: LeaderEpoch) -> Option<Offset> {
    epochs.iter().find(|(later, _)| *later > epoch).map(|(_, run)| run.start)
}

/// The first offset that a leader which `manifest` has not heard of has reused, with its epoch.
pub fn first_reused<'a>(
    manifest: &Manifest,
    candidates: impl Iterator<Item = &'a UploadedSegment>,
) -> Option<(Offset, LeaderEpoch)> {
    let end = manifest.epochs.end()?;
    let runs = candidates.flat_map(|staged| staged.epochs.iter());
    let newer = runs.filter(|(epoch, run)| *epoch > manifest.leader_epoch && run.start < end);
    newer.map(|(epoch, run)| (run.start, epoch)).min()
}

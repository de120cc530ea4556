//! Finds the offsets that can hold a selection's records, and makes sure that none are missing.

use std::ops::Range;

use roaring::RoaringTreemap;
use tokio::sync::OnceCell;

use super::{Export, Selection};
use crate::archive::{Extent, Manifest, PartitionId};
use crate::base::{Error, Result};
use crate::format::{Offset, describe_offsets};
use crate::replay::History;

/// What is to be read of one partition.
pub(super) struct Source {
    pub history: History,
    /// The selected offsets that the archive has.
    pub offsets: Range<Offset>,
    /// The parts of `offsets` whose chunks can match, in order.
    pub runs: Vec<Range<Offset>>,
    /// Set if `offsets` has a gap that nobody has accepted. `runs` leave it out.
    pub gap: Option<Error>,
    /// With `latest`, the offsets of the current values, once they have been found.
    pub current_values: OnceCell<RoaringTreemap>,
}

pub(super) fn overlap(left: &Range<Offset>, right: &Range<Offset>) -> Option<Range<Offset>> {
    Some(left.start.max(right.start)..left.end.min(right.end)).filter(|both| !both.is_empty())
}

/// The parts of `offsets` that none of the sorted `ranges` has.
pub(super) fn outside(ranges: &[Range<Offset>], offsets: &Range<Offset>) -> Vec<Range<Offset>> {
    let starts = [offsets.start].into_iter().chain(ranges.iter().map(|range| range.end));
    let ends = ranges.iter().map(|range| range.start).chain([offsets.end]);
    starts.zip(ends).filter_map(|(start, end)| overlap(&(start..end), offsets)).collect()
}

impl Export {
    pub(super) async fn plan(&self, id: PartitionId) -> Result<Source> {
        let partition = self.archive.partition(id);
        let manifest = partition.manifest().await?;
        let history = History::new(partition, manifest).with_keys(self.keys.clone());
        let History { partition, manifest, .. } = &history;
        let readable = manifest.start_offset..manifest.last_stable_offset();
        let offsets = self.selection.offsets_within(&readable);
        for note in beyond_the_archive(&self.selection, manifest) {
            self.progress.note(&partition.id, note);
        }
        let runs = find_runs(&history, &self.selection, &offsets).await;
        let runs = partition.unless_collected(manifest, runs).await?;
        // A gap's timestamps are unknown, and its neighbours' say nothing of a late record. So a
        // time range never rules a gap out.
        let gap =
            history.check_gaps_accepted(&offsets).err().map(|error| match self.selection.times() {
                Some(_) => error.remedy(
                    "a gap may hold records of any time, so only --from-offset, --to-offset or \
                 --partition can leave it out",
                ),
                None => error,
            });
        runs.first().map_or(Ok(()), |run| history.check_readable(run.start))?;
        for gap in manifest.accepted_gaps.iter().filter_map(|gap| overlap(gap, &offsets)) {
            let note = format!("{} are an accepted gap", describe_offsets(&gap));
            self.progress.note(&partition.id, note);
        }
        Ok(Source { history, offsets, runs, gap, current_values: OnceCell::new() })
    }
}

/// Says where the selection asks for offsets that the archive cannot give.
fn beyond_the_archive(selection: &Selection, manifest: &Manifest) -> Vec<String> {
    let Range { start, end } = manifest.offsets();
    let stable = manifest.last_stable_offset();
    let mut notes = Vec::new();
    let first_times = manifest.entries.first().map(|entry| entry.extent().record_times());
    let may_ask_earlier = match selection.times() {
        Some(times) => first_times.is_none_or(|first| times.start <= first.latest),
        None => selection.from_offset.or(selection.to_offset).is_some(),
    };
    if may_ask_earlier && selection.from_offset.unwrap_or(Offset::ZERO) < start {
        notes.push(format!("the archive starts at offset {start}"));
    }
    if stable < end && selection.to_offset.is_none_or(|to| stable < to) {
        notes.push(format!("the export stops at offset {stable}, where a transaction is open"));
    } else if selection.to_offset.or(selection.from_offset).is_some_and(|asked| end < asked) {
        notes.push(format!("the archive ends before offset {end}"));
    }
    notes
}

/// Reads only the pages that can match, and the indexes of the segments that match in part.
async fn find_runs(
    history: &History,
    selection: &Selection,
    offsets: &Range<Offset>,
) -> Result<Vec<Range<Offset>>> {
    if selection.times().is_none() {
        return Ok(outside(&history.manifest.unaccepted_gaps(), offsets));
    }
    let mut runs: Vec<Range<Offset>> = Vec::new();
    let mut add = |found: Range<Offset>| match (overlap(&found, offsets), runs.last_mut()) {
        (Some(found), Some(last)) if last.end == found.start => last.end = found.end,
        (found, _) => runs.extend(found),
    };
    let can_match = |it: &Extent| it.overlaps(offsets) && selection.may_match(it.record_times());
    let mut walk = history.partition.walk(&history.manifest.entries, can_match);
    while let Some(segment) = walk.next().await? {
        if selection.matches_all_of(segment.record_times()) {
            add(segment.offsets);
            continue;
        }
        let mut start = segment.offsets.start;
        for chunk in &history.partition.index(&segment).await?.chunks {
            if selection.may_match(chunk.record_times) {
                add(start..chunk.next_offset.min(segment.offsets.end));
            }
            start = chunk.next_offset.max(start);
        }
    }
    Ok(runs)
}

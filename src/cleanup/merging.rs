//! Which small neighbouring segments to merge. A merged segment expires as a whole, when its newest
//! record does. So its time span and its size are kept within a tenth of the topic's limits.

use std::ops::Range;
use std::time::Duration;

use super::{Policy, SegmentMetadata};

const LIMIT_DIVISOR: u32 = 10;
/// Applies even to a topic without retention, because retention may be set later.
const MAX_SPAN: Duration = Duration::from_secs(7 * 86_400);
/// A group that can still grow is not merged until it has this many segments.
const MIN_GROWING_GROUP_LEN: usize = 4;
const MAX_GROUP_LEN: usize = 1024;

/// The size limits of merging, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Merging {
    /// Only segments smaller than this are merged.
    pub below: u64,
    /// The largest that a merged segment may be.
    pub up_to: u64,
}

impl Merging {
    /// The groups to merge, as index ranges of two or more segments in `run`. The segments of `run`
    /// are neighbours, and are either all `dirty` or all compacted. `growing` means that more
    /// segments may follow the last.
    pub fn groups(
        &self,
        run: &[SegmentMetadata],
        policy: &Policy,
        dirty: bool,
        growing: bool,
    ) -> Vec<Range<usize>> {
        let time_limits =
            [policy.retention.age, policy.compaction.and_then(|c| c.max_lag).filter(|_| dirty)];
        let max_span = time_limits
            .into_iter()
            .flatten()
            .map(|limit| limit / LIMIT_DIVISOR)
            .fold(MAX_SPAN, Ord::min);
        let share_of_retention =
            policy.retention.bytes.map_or(u64::MAX, |limit| limit / u64::from(LIMIT_DIVISOR));
        let max_bytes = self.up_to.min(share_of_retention);
        let mut groups = Vec::new();
        let mut start = 0;
        while let Some(first) = run.get(start) {
            let mut bytes = 0;
            let mut oldest = first.oldest();
            let mut newest = first.newest();
            let fitting = run[start..].iter().take(MAX_GROUP_LEN).take_while(|segment| {
                bytes += segment.bytes;
                oldest = oldest.min(segment.oldest());
                newest = newest.max(segment.newest());
                segment.bytes < self.below && bytes <= max_bytes && newest.since(oldest) <= max_span
            });
            let end = start + fitting.count().max(1);
            let from = if growing && end == run.len() {
                start + balanced_tail_start(&run[start..])
            } else {
                start
            };
            groups.extend((end - from > 1).then_some(from..end));
            start = end;
        }
        groups
    }
}

/// The start of the longest tail of `group` in which no segment is larger than the others together,
/// or `group.len()` if no such tail is long enough. Each merge then at least doubles the size of a
/// record's segment, which bounds how often a growing partition rewrites the record.
fn balanced_tail_start(group: &[SegmentMetadata]) -> usize {
    let mut total = 0;
    let mut largest = 0;
    let mut from = group.len();
    for (at, segment) in group.iter().enumerate().rev() {
        total += segment.bytes;
        largest = largest.max(segment.bytes);
        if largest <= total / 2 && group.len() - at >= MIN_GROWING_GROUP_LEN {
            from = at;
        }
    }
    from
}

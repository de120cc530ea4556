//! Which small neighbours to join. A merged segment expires as a whole and with its newest record,
//! so its span of time and its size are held to a tenth of the topic's limits.

use std::ops::Range;
use std::time::Duration;

use super::{Policy, SegmentMetadata};

const SHARE_OF_LIMIT: u32 = 10;
/// Also where no retention is set, because one may be set later.
const LONGEST_SPAN: Duration = Duration::from_secs(7 * 86_400);
/// A group that can still grow waits for this many.
const WORTH_MERGING: usize = 4;
const MOST_SOURCES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Merging {
    /// Only smaller segments are merged.
    pub below: u64,
    pub up_to: u64,
}

impl Merging {
    /// Groups of two or more among neighbours, which are all `dirty` or all compacted. With
    /// `growing`, more segments may follow the last.
    pub fn groups(
        &self,
        run: &[SegmentMetadata],
        policy: &Policy,
        dirty: bool,
        growing: bool,
    ) -> Vec<Range<usize>> {
        let limits =
            [policy.retention.age, policy.compaction.and_then(|c| c.max_lag).filter(|_| dirty)];
        let span = limits
            .into_iter()
            .flatten()
            .map(|limit| limit / SHARE_OF_LIMIT)
            .fold(LONGEST_SPAN, Ord::min);
        let share =
            policy.retention.bytes.map_or(u64::MAX, |limit| limit / u64::from(SHARE_OF_LIMIT));
        let (mut groups, mut start) = (Vec::new(), 0);
        while let Some(first) = run.get(start) {
            let (mut bytes, mut oldest, mut newest) = (0, first.oldest(), first.newest());
            let fitting = run[start..].iter().take(MOST_SOURCES).take_while(|segment| {
                bytes += segment.bytes;
                (oldest, newest) = (oldest.min(segment.oldest()), newest.max(segment.newest()));
                segment.bytes < self.below
                    && bytes <= self.up_to.min(share)
                    && newest.since(oldest) <= span
            });
            let end = start + fitting.count().max(1);
            let from = if growing && end == run.len() {
                start + balanced_from(&run[start..])
            } else {
                start
            };
            groups.extend((end - from > 1).then_some(from..end));
            start = end;
        }
        groups
    }
}

/// Where the longest tail starts in which no segment outweighs the rest. Each merge then at least
/// doubles a record's segment, which bounds how often a growing partition rewrites it.
fn balanced_from(group: &[SegmentMetadata]) -> usize {
    let (mut total, mut largest, mut from) = (0, 0, group.len());
    for (at, segment) in group.iter().enumerate().rev() {
        (total, largest) = (total + segment.bytes, largest.max(segment.bytes));
        if largest <= total / 2 && group.len() - at >= WORTH_MERGING {
            from = at;
        }
    }
    from
}

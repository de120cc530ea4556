//! Decides how far a partition may be evicted. No I/O.
//!
//! DeleteRecords removes a whole prefix. So an eviction ends at the lower of two offsets: how far
//! local retention has passed, and the first offset that the archive cannot stand in for.

use std::ops::Range;

use super::Hold;
use super::broker_logs::BrokerLog;
use crate::archive::{GapCause, Manifest, Segment};
use crate::base::Timestamp;
use crate::cleanup::Retention;
use crate::client::EpochEnd;
use crate::format::{LeaderEpoch, Offset};

/// One partition's log beside its archive.
pub struct Tiers<'a> {
    pub log: &'a BrokerLog,
    pub manifest: &'a Manifest,
    /// The archived segments that end after the log's start.
    pub segments: &'a [Segment],
}

/// What may be evicted now, and why no more.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// From the log's start. Often empty.
    pub offsets: Range<Offset>,
    /// Set if records after `offsets` are past their local retention too.
    pub hold: Option<Hold>,
}

/// How far a log exceeds its size limit.
#[derive(Debug, PartialEq, Eq)]
pub enum Excess<'a> {
    Before(Offset),
    /// Everything before this segment, and this many bytes of it.
    Within(&'a Segment, u64),
}

impl Tiers<'_> {
    /// The plan for a log whose local retention has passed up to `due_to`.
    pub fn plan(&self, due_to: Offset) -> Plan {
        let start = self.log.start;
        if self.log.cleanup.compacts {
            return Plan { offsets: start..start, hold: Some(Hold::Compacted) };
        }
        let due_to = due_to.min(self.log.high_watermark);
        let (safe_to, hold) = self.first_obstacle();
        let end = due_to.min(safe_to).max(start);
        Plan { offsets: start..end, hold: (end < due_to).then_some(hold) }
    }

    /// The first offset that must stay on the brokers, and why.
    fn first_obstacle(&self) -> (Offset, Hold) {
        let Self { log, manifest, segments } = *self;
        let mut obstacles = Vec::new();
        if manifest.unaccepted_missed_tombstones_below().is_some() {
            obstacles.push((log.start, Hold::MissedTombstones));
        }
        let first_needed = log.start.max(manifest.trimmed_to);
        if first_needed < manifest.start_offset {
            obstacles.push((first_needed, Hold::NotArchived(first_needed)));
        }
        for gap in manifest.gaps.iter().filter(|gap| gap.offsets.end > log.start) {
            let (missing, hold): (_, fn(_) -> _) = if log.cleanup.tiered_after.is_some()
                || gap.cause == GapCause::KafkaTieredStorage
            {
                (Some(gap.offsets.clone()), Hold::KafkaTieredStorage)
            } else if gap.cause == GapCause::DamagedInBucket
                && gap.offsets.end > manifest.adopted_at()
            {
                (Some(gap.offsets.clone()), Hold::DamagedInBucket)
            } else {
                (manifest.unaccepted_in(gap).into_iter().find(|it| it.end > log.start), Hold::Gap)
            };
            // The gap may hold the marker of a transaction that began before it.
            obstacles
                .extend(missing.map(|it| (gap.undecided.earliest().unwrap_or(it.start), hold(it))));
        }
        let undecided = segments.iter().flat_map(|segment| segment.undecided.0.values());
        let undecided = undecided.filter(|&&first| first >= log.start);
        obstacles.extend(undecided.map(|&first| (first, Hold::UndecidedTransaction(first))));
        if log.last_stable < log.high_watermark {
            obstacles.push((log.last_stable, Hold::OpenTransaction(log.last_stable)));
        }
        let unfinished = manifest.open_transactions.earliest();
        obstacles.extend(unfinished.map(|first| (first, Hold::MarkerNotArchived(first))));
        let at_end = (manifest.next_offset, Hold::NotArchived(manifest.next_offset));
        // Of several obstacles at one offset, the first in the list wins.
        obstacles.into_iter().chain([at_end.clone()]).min_by_key(|it| it.0).unwrap_or(at_end)
    }

    /// The end of the records that are older than the age limit of `retention`.
    ///
    /// Whole archived segments expire as they do in the bucket, so that a wrong timestamp cannot
    /// keep them for ever. Past those, the broker's own search by time decides.
    pub fn aged_to(&self, retention: Retention, now: Timestamp) -> Offset {
        let metadata = Vec::from_iter(self.segments.iter().map(Segment::metadata));
        let expired = Retention { bytes: None, ..retention }.expiries(&metadata, 0, now).len();
        let expired_to = metadata[..expired].last().map_or(self.log.start, |it| it.offsets.end);
        let recent_from = match metadata.get(expired) {
            // The archive knows this segment to be recent, and the search did not stop in it. A
            // broker misses records without a timestamp, and can give up in a half-deleted file.
            Some(recent) if self.log.recent_from >= recent.offsets.end => recent.offsets.start,
            _ => self.log.recent_from,
        };
        expired_to.max(recent_from)
    }

    /// What can go so that `limit` bytes still remain. `unarchived_bytes` lie past the archive.
    pub fn excess(&self, limit: u64, unarchived_bytes: u64) -> Excess<'_> {
        let total =
            self.segments.iter().map(|it| it.bytes).fold(unarchived_bytes, u64::saturating_add);
        let Some(mut excess) = total.checked_sub(limit) else {
            return Excess::Before(self.log.start);
        };
        for segment in self.segments {
            match excess.checked_sub(segment.bytes) {
                Some(rest) => excess = rest,
                None => return Excess::Within(segment, excess),
            }
        }
        Excess::Before(if excess > 0 { self.log.high_watermark } else { self.manifest.next_offset })
    }

    /// How far each epoch must reach in the leader's log, if that log is the archived one up to
    /// `end`. Empty if the archive knows no epoch.
    pub fn expected_epochs(&self, end: Offset) -> Vec<EpochEnd> {
        let Manifest { epochs, lineage, .. } = self.manifest;
        let on_broker = epochs.iter().filter(|(_, run)| run.end > self.log.start);
        let mut expected =
            Vec::from_iter(on_broker.map(|(epoch, run)| EpochEnd { epoch, end: run.end }));
        // No archived batch has the last offsets. They were trimmed or accepted as lost, which says
        // nothing about what a later leader has written there.
        if expected.last().is_none_or(|last| last.end < end) {
            let first = lineage.entries().first().map(|&(epoch, _)| epoch);
            match lineage.epoch_at(end + -1).or(first) {
                Some(epoch) => expected.push(EpochEnd { epoch, end }),
                None => expected.clear(),
            }
        }
        expected
    }
}

/// The first epoch in which the leader's answers fall short of what the archive expects. One leader
/// writes each epoch, so an epoch that reaches far enough holds the archived records.
pub fn first_divergence(expected: &[EpochEnd], found: &[EpochEnd]) -> Option<LeaderEpoch> {
    let agrees = |nth: usize, expected: &EpochEnd| {
        found.get(nth).is_some_and(|it| it.epoch == expected.epoch && it.end >= expected.end)
    };
    expected.iter().enumerate().find(|(nth, it)| !agrees(*nth, it)).map(|(_, it)| it.epoch)
}

//! Leader epochs. One leader writes each epoch and never rewrites its own log, so an epoch and
//! an offset together identify a record on every replica. Everything here depends on that.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{LeaderEpoch, Malformed, Offset};

/// Where each epoch starts in one replica's log, in rising order.
///
/// Kafka drops entries below the log start, and raises the oldest remaining entry's offset to the
/// log start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<(LeaderEpoch, Offset)>")]
pub struct EpochHistory(Vec<(LeaderEpoch, Offset)>);

impl TryFrom<Vec<(LeaderEpoch, Offset)>> for EpochHistory {
    type Error = Malformed;

    fn try_from(entries: Vec<(LeaderEpoch, Offset)>) -> Result<Self, Malformed> {
        if !entries.is_sorted_by(|earlier, later| earlier.0 < later.0 && earlier.1 <= later.1) {
            return Err(Malformed::invalid("its leader epochs are out of order"));
        }
        Ok(Self(entries))
    }
}

impl EpochHistory {
    pub fn entries(&self) -> &[(LeaderEpoch, Offset)] {
        &self.0
    }

    pub fn latest(&self) -> Option<LeaderEpoch> {
        self.0.last().map(|&(epoch, _)| epoch)
    }

    pub fn start(&self) -> Option<Offset> {
        self.0.first().map(|&(_, start)| start)
    }

    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        let after = self.0.partition_point(|&(_, start)| start <= offset);
        self.0[..after].last().map(|&(epoch, _)| epoch)
    }

    /// Adds an entry if a batch's epoch is newer than the latest, as a follower does.
    pub fn observe(&mut self, epoch: LeaderEpoch, offset: Offset) {
        if epoch > self.latest().unwrap_or(LeaderEpoch::NONE) {
            self.0.push((epoch, offset));
        }
    }

    /// Whether a record of `epoch` at `offset` can belong to this log. Below the first entry, any
    /// epoch up to the first one can.
    pub fn admits(&self, epoch: LeaderEpoch, offset: Offset) -> bool {
        match (self.epoch_at(offset), self.0.first()) {
            (Some(known), _) => known == epoch,
            (None, Some(&(first, _))) => epoch <= first,
            (None, None) => true,
        }
    }

    /// The epochs that start below `end`.
    pub fn below(mut self, end: Offset) -> Self {
        self.0.retain(|&(_, start)| start < end);
        self
    }

    /// Drops the epochs that end at or before `start`.
    pub fn forget_before(&mut self, start: Offset) {
        let reached = self.0.partition_point(|&(_, first)| first <= start);
        self.0.drain(..reached.saturating_sub(1));
    }

    /// This history, with the early entries that Kafka has dropped restored from `older`, an
    /// earlier copy. Unchanged if `older` does not have the first epoch at or before its start
    /// here.
    pub fn continuing(&self, older: &Self) -> Self {
        let Some(&(first, start)) = self.0.first() else { return self.clone() };
        match older.0.iter().position(|&(epoch, from)| epoch == first && from <= start) {
            Some(shared) => Self([&older.0[..=shared], &self.0[1..]].concat()),
            None => self.clone(),
        }
    }
}

/// For each epoch, the offset below which its records are known to have been committed.
///
/// A high watermark alone becomes wrong when a log is truncated and grows again. An offset that is
/// tied to an epoch stays true.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommittedByEpoch(BTreeMap<LeaderEpoch, Offset>);

impl CommittedByEpoch {
    /// Notes that a log with this `history` is committed up to `high_watermark`.
    pub fn learn(&mut self, history: &EpochHistory, high_watermark: Offset) {
        let ends = history.0.iter().skip(1).map(|&(_, start)| start).chain([Offset::MAX]);
        for (&(epoch, start), end) in history.0.iter().zip(ends) {
            if start <= high_watermark {
                let known = self.0.entry(epoch).or_default();
                *known = end.min(high_watermark).max(*known);
            }
        }
    }

    /// Whether a batch of `epoch` that ends at `next_offset` is known to be committed.
    pub fn proves(&self, epoch: LeaderEpoch, next_offset: Offset) -> bool {
        self.0.get(&epoch).is_some_and(|&end| next_offset <= end)
    }

    pub fn forget_before(&mut self, start: Offset) {
        self.0.retain(|_, end| *end >= start);
    }
}

/// For each epoch, its run: the first and next offset of the batches that were seen with that
/// epoch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EpochRuns(BTreeMap<LeaderEpoch, (Offset, Offset)>);

/// Offsets that the archive holds under `epoch`, and that a replica's history assigns to another
/// epoch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dispute {
    pub epoch: LeaderEpoch,
    pub offsets: Range<Offset>,
    /// Whether the dispute counts only if one of the replica's batches confirms it. A replica that
    /// copied a compacted log learns each epoch late, or never, so its history can wrongly name an
    /// older epoch than the archive does.
    pub needs_confirming_batch: bool,
}

impl EpochRuns {
    pub fn iter(&self) -> impl Iterator<Item = (LeaderEpoch, Range<Offset>)> {
        self.0.iter().map(|(&epoch, &(first, next))| (epoch, first..next))
    }

    pub fn latest(&self) -> Option<LeaderEpoch> {
        self.0.keys().next_back().copied()
    }

    pub fn add(&mut self, epoch: LeaderEpoch, offsets: Range<Offset>) {
        let run = self.0.entry(epoch).or_insert((offsets.start, offsets.end));
        *run = (run.0.min(offsets.start), run.1.max(offsets.end));
    }

    /// Whether epochs would still rise with offsets after `add(epoch, offsets)`.
    pub fn fits(&self, epoch: LeaderEpoch, offsets: &Range<Offset>) -> bool {
        let before = self.0.range(..epoch).next_back();
        let after = self.0.range(epoch..).find(|(later, _)| **later > epoch);
        before.is_none_or(|(_, run)| run.1 <= offsets.start)
            && after.is_none_or(|(_, run)| offsets.end <= run.0)
    }

    /// Drops the offsets below `start`, except the newest run's last offset. That offset shows how
    /// far earlier leaders wrote, in case a new leader reuses their offsets.
    pub fn forget_before(&mut self, start: Offset) {
        let last = self.end().map_or(start, |end| end + -1);
        self.remove(Offset::ZERO..start.min(last));
    }

    pub fn end(&self) -> Option<Offset> {
        self.0.values().next_back().map(|&(_, next)| next)
    }

    /// Drops `offsets`, which must not lie in the middle of one run.
    pub fn remove(&mut self, offsets: Range<Offset>) {
        self.0.retain(|_, (first, next)| {
            if *first < offsets.start {
                *next = offsets.start.min(*next);
            } else {
                *first = offsets.end.max(*first);
            }
            first < next
        });
    }

    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.iter().find(|(_, run)| run.contains(&offset)).map(|(epoch, _)| epoch)
    }

    /// Kafka's answer to OffsetForLeaderEpoch: the nearest epoch at or below `epoch`, and where
    /// the next one starts.
    pub fn end_of(&self, epoch: LeaderEpoch, log_end: Offset) -> (LeaderEpoch, Offset) {
        let nearest = self.0.range(..=epoch).next_back().map_or(epoch, |(&found, _)| found);
        let next = self.iter().find(|(later, _)| *later > epoch);
        (nearest, next.map_or(log_end, |(_, run)| run.start))
    }

    /// Where `history` disagrees with these runs, in offset order.
    pub fn disputes(&self, history: &EpochHistory) -> Vec<Dispute> {
        let mut disputes = Vec::new();
        for (epoch, run) in self.iter() {
            let newer = history.0.iter().find(|&&(later, _)| later > epoch);
            let newer_from = newer.map_or(run.end, |&(_, start)| start.clamp(run.start, run.end));
            if run.start < newer_from && !history.admits(epoch, run.start) {
                disputes.push(Dispute {
                    epoch,
                    offsets: run.start..newer_from,
                    needs_confirming_batch: true,
                });
            }
            if newer_from < run.end {
                disputes.push(Dispute {
                    epoch,
                    offsets: newer_from..run.end,
                    needs_confirming_batch: false,
                });
            }
        }
        disputes
    }
}

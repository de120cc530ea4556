//! How far a replica is committed, in which epochs, and since when.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::Timestamp;
use crate::format::{CommittedByEpoch, EpochHistory, Offset};

const MAX_MARKS: usize = 64;

/// Which of a replica's records are certainly committed. A sidecar saves this beside its pins.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommittedState {
    pub high_watermark: Offset,
    pub commitment: CommittedByEpoch,
    /// Only epochs with a committed record. A leader that committed nothing proves nothing,
    /// since a later clean election may keep other records at the offsets it claimed.
    #[serde(rename = "history")]
    pub epochs: EpochHistory,
    /// Past high watermarks, each with the time when the offsets below it were first known to be
    /// committed.
    marks: Vec<(Offset, Timestamp)>,
}

impl CommittedState {
    /// When the record at `offset` was first known to be committed. `None` if it is not committed.
    pub fn committed_since(&self, offset: Offset) -> Option<Timestamp> {
        let later = self.marks.iter().find(|&&(end, _)| end > offset).or(self.marks.last());
        later.map(|&(_, since)| since).filter(|_| offset < self.high_watermark)
    }

    /// Says that the records that were committed at the first look may have been so since `time`.
    pub fn backdate(&mut self, time: Timestamp) {
        if let Some((_, since)) = self.marks.first_mut() {
            *since = time.min(*since);
        }
    }

    /// Drops what concerns only offsets that are archived, or no longer on disk.
    pub fn forget(&mut self, archived_to: Offset, on_disk_from: Offset) {
        let passed = self.marks.partition_point(|&(end, _)| end <= archived_to);
        self.marks.drain(..passed.min(self.marks.len().saturating_sub(1)));
        self.commitment.forget_before(on_disk_from);
        self.epochs.forget_before(on_disk_from);
    }

    /// Notes that a log with this `history` is committed up to `end`. Times within `precision` share
    /// one entry of `marks`.
    pub fn advance(
        &mut self,
        history: &EpochHistory,
        end: Offset,
        now: Timestamp,
        precision: Duration,
    ) {
        self.high_watermark = end;
        self.commitment.learn(history, end);
        self.epochs = history.clone().below(end);
        let full = self.marks.len() >= MAX_MARKS;
        match self.marks.last_mut() {
            Some((last, _)) if *last == end => {}
            // Reusing an earlier time is safe: it can only make an upload early.
            Some((last, since)) if full || *last > end || now.since(*since) < precision => {
                *last = end
            }
            _ => self.marks.push((end, now)),
        }
    }
}

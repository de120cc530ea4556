//! Decides when a broker's high-watermark checkpoint can be believed.
//!
//! The file names no topic id and no epoch, and truncation does not rewrite it. After either
//! changes it may be too high. The next rewrite may have been prepared before the change, so
//! only the second one is certain to describe the log as it is now.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::Timestamp;
use crate::format::{Commitment, EpochHistory, LeaderEpoch, Offset};

const MAX_MARKS: usize = 64;

/// One look at a replica, in the order in which the fields were read.
pub struct Observation {
    pub broker_running: bool,
    pub rewrites_before: u64,
    pub high_watermark: Option<Offset>,
    pub epochs: EpochHistory,
    pub rewrites_after: u64,
    pub now: Timestamp,
}

/// What has been proved about a replica. Kept beside its pins.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommittedState {
    pub high_watermark: Offset,
    pub commitment: Commitment,
    /// Only epochs with a committed record. A leader that committed nothing proves nothing,
    /// since a later clean election may keep other records at the offsets it claimed.
    pub history: EpochHistory,
    /// When offsets below each mark were first known to be committed.
    marks: Vec<(Offset, Timestamp)>,
}

impl CommittedState {
    /// Since when the record at `offset` has waited, if it is committed.
    pub fn committed_since(&self, offset: Offset) -> Option<Timestamp> {
        let later = self.marks.iter().find(|&&(end, _)| end > offset).or(self.marks.last());
        later.map(|&(_, since)| since).filter(|_| offset < self.high_watermark)
    }

    /// Drops what concerns only offsets that are archived, or no longer on disk.
    pub fn forget(&mut self, archived_to: Offset, on_disk_from: Offset) {
        let passed = self.marks.partition_point(|&(end, _)| end <= archived_to);
        self.marks.drain(..passed.min(self.marks.len().saturating_sub(1)));
        self.commitment.forget_before(on_disk_from);
        self.history.forget_before(on_disk_from);
    }

    fn mark(&mut self, now: Timestamp, grain: Duration) {
        let (end, full) = (self.high_watermark, self.marks.len() >= MAX_MARKS);
        match self.marks.last_mut() {
            Some((last, _)) if *last == end => {}
            // Sharing an earlier mark can only make an upload early.
            Some((last, since)) if full || *last > end || now.since(*since) < grain => *last = end,
            _ => self.marks.push((end, now)),
        }
    }
}

#[derive(Debug, Default)]
pub struct HighWatermarkTracker {
    pub known: CommittedState,
    /// Whether `known` describes the log as it was at the last look.
    pub settled: bool,
    /// The latest epoch, and the count of rewrites when it was first seen.
    watching: Option<(Option<LeaderEpoch>, u64)>,
    /// Every epoch entry seen, committed or not, including those that retention has since dropped.
    pub seen_epochs: EpochHistory,
    /// While the broker is stopped: what was proved before. A stopped broker's word holds for the
    /// files as they stand, and not for what it writes after a restart.
    before_stop: Option<CommittedState>,
}

impl HighWatermarkTracker {
    pub fn resuming(known: CommittedState) -> Self {
        Self { seen_epochs: known.history.clone(), known, ..Self::default() }
    }

    /// What still holds whatever the broker does next.
    pub fn lasting(&self) -> &CommittedState {
        self.before_stop.as_ref().unwrap_or(&self.known)
    }

    /// `grain` is how precisely waiting times are kept.
    pub fn observe(&mut self, seen: &Observation, grain: Duration) {
        if !seen.broker_running {
            self.before_stop.get_or_insert_with(|| self.known.clone());
        } else if let Some(proved) = self.before_stop.take() {
            (self.known, self.watching) = (proved, None);
        }
        self.seen_epochs = seen.epochs.continuing(&self.seen_epochs);
        let latest = seen.epochs.latest();
        let watching = self.watching.filter(|&(epoch, _)| epoch == latest);
        let (_, since) = *self.watching.insert(watching.unwrap_or((latest, seen.rewrites_after)));
        let was_settled = self.settled && watching.is_some();
        self.settled = !seen.broker_running || seen.rewrites_before >= since + 2;
        let Some(mut end) = seen.high_watermark.filter(|_| self.settled) else { return };
        if was_settled {
            // A restarting broker can briefly write a lower one.
            end = end.max(self.known.high_watermark);
        }
        self.known.high_watermark = end;
        self.known.commitment.learn(&self.seen_epochs, end);
        self.known.history = self.seen_epochs.clone().below(end);
        self.known.mark(seen.now, grain);
    }
}

//! Decides when a broker's high-watermark checkpoint can be believed.
//!
//! The file names no topic id and no epoch, and truncation does not rewrite it. So an entry may be
//! too high after the topic id or the epoch changes. The next rewrite may have been prepared before
//! the change, so only the second rewrite is certain to describe the log as it is now.

use std::time::Duration;

use crate::base::Timestamp;
use crate::format::{EpochHistory, LeaderEpoch, Offset};
use crate::offload::committed::CommittedState;

/// What one refresh read about a replica. The fields are in the order in which they were read.
pub struct Observation {
    pub broker_running: bool,
    /// How many rewrites of the checkpoint had been seen before `epochs` was read.
    pub rewrites_before: u64,
    pub high_watermark: Option<Offset>,
    pub epochs: EpochHistory,
    /// The same count, after `epochs` was read.
    pub rewrites_after: u64,
    pub now: Timestamp,
}

/// Derives a replica's `CommittedState` from successive observations.
#[derive(Debug, Default)]
pub struct HighWatermarkTracker {
    pub committed: CommittedState,
    /// Whether `committed` describes the log as it was at the last observation.
    pub is_current: bool,
    /// The latest epoch, and the count of rewrites when it was first seen.
    epoch_first_seen: Option<(Option<LeaderEpoch>, u64)>,
    /// Every epoch entry seen, committed or not, including those that retention has since dropped.
    pub seen_epochs: EpochHistory,
    /// While the broker is stopped: `committed` as it was before the stop. A stopped broker's
    /// checkpoint holds for the files as they are, but not for what the broker writes after a
    /// restart.
    before_stop: Option<CommittedState>,
}

impl HighWatermarkTracker {
    pub fn resuming(committed: CommittedState) -> Self {
        Self { seen_epochs: committed.epochs.clone(), committed, ..Self::default() }
    }

    /// The state that stays true even if a stopped broker restarts, and so is safe to save.
    pub fn safe_to_save(&self) -> &CommittedState {
        self.before_stop.as_ref().unwrap_or(&self.committed)
    }

    /// Updates `committed`, if the observed high watermark can be trusted. Commit times are kept to
    /// within `precision`.
    pub fn observe(&mut self, seen: &Observation, precision: Duration) {
        if !seen.broker_running {
            self.before_stop.get_or_insert_with(|| self.committed.clone());
        } else if let Some(before_stop) = self.before_stop.take() {
            self.committed = before_stop;
            self.epoch_first_seen = None;
        }
        self.seen_epochs = seen.epochs.continuing(&self.seen_epochs);
        let latest = seen.epochs.latest();
        let epoch_first_seen = self.epoch_first_seen.filter(|&(epoch, _)| epoch == latest);
        let (_, since) = *self
            .epoch_first_seen
            .insert(epoch_first_seen.unwrap_or((latest, seen.rewrites_after)));
        let was_current = self.is_current && epoch_first_seen.is_some();
        self.is_current = !seen.broker_running || seen.rewrites_before >= since + 2;
        let Some(mut end) = seen.high_watermark.filter(|_| self.is_current) else { return };
        if was_current {
            // A restarting broker can briefly checkpoint a lower high watermark.
            end = end.max(self.committed.high_watermark);
        }
        self.committed.advance(&self.seen_epochs, end, seen.now, precision);
    }
}

//! Compares a replica's leader epochs with the manifest's lineage.

use std::ops::Range;

use super::Manifest;
use crate::format::{EpochHistory, LeaderEpoch, Offset};

impl Manifest {
    /// The lineage combined with a replica's epoch history. `None` unless the history adds
    /// something: a newer leader, or epochs before the lineage's oldest.
    pub fn lineage_with(&self, history: &EpochHistory) -> Option<EpochHistory> {
        let mut lineage = match history.latest() > self.lineage.latest() {
            true => history.continuing(&self.lineage),
            false => self.lineage.continuing(history),
        };
        lineage.forget_before(self.trimmed_to);
        (lineage != self.lineage).then_some(lineage)
    }

    /// The offset at which the archive must start again, if a newer leader in `lineage` has reused
    /// offsets from 0 or from below `trimmed_to`. No archived record is in that leader's log then.
    pub fn restart_under(&self, lineage: &EpochHistory) -> Option<Offset> {
        let &(old_epoch, old_start) = self.lineage.entries().last()?;
        let &(_, start) = lineage.entries().iter().find(|&&(epoch, _)| epoch > old_epoch)?;
        let reused = start <= old_start || Some(start) < self.epochs.end();
        (reused && (start == Offset::ZERO || start < self.trimmed_to)).then_some(start)
    }

    /// Whether the lineage has a newer leader epoch than `replica_epoch`, a replica's latest epoch.
    pub fn has_newer_leader_than(&self, replica_epoch: Option<LeaderEpoch>) -> bool {
        self.lineage.latest() > replica_epoch
    }

    /// Whether batches of `epoch` at `offsets` may be archived from a replica whose latest epoch is
    /// `replica_epoch`. A replica that is behind the lineage must match the lineage exactly.
    pub fn admits(
        &self,
        replica_epoch: Option<LeaderEpoch>,
        epoch: LeaderEpoch,
        offsets: &Range<Offset>,
    ) -> bool {
        let in_lineage = |offset| self.lineage.admits(epoch, offset);
        // The lineage may have an epoch's start too late, but never too early.
        self.lineage.epoch_at(offsets.end + -1).is_none_or(|known| known <= epoch)
            && self.epochs.fits(epoch, offsets)
            && (!self.has_newer_leader_than(replica_epoch)
                || (in_lineage(offsets.start) && in_lineage(offsets.end + -1)))
    }
}

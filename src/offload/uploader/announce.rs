//! Tells the log, the metrics and a run's summary what a worker has committed.

use metrics::counter;

use super::Uploader;
use crate::archive::{Change, Divergence, Manifest, UploadedSegment};
use crate::base::{Error, lock};
use crate::cleanup::{AWAITS_RULE, missed_tombstones};

impl Uploader {
    pub(super) fn warn_if_rule_is_awaited(&self, manifest: &Manifest) {
        if manifest.awaits_cleanup_rule(&self.policy()) {
            tracing::warn!(partition = %self.replica.id, "{AWAITS_RULE}");
        }
    }

    fn count_upload(&self, staged: &UploadedSegment) {
        let (offsets, bytes) = (&staged.segment.offsets, staged.segment.bytes);
        let (first, next) = (offsets.start.0, offsets.end.0);
        tracing::debug!(partition = %self.replica.id, first, next, bytes, "uploaded a segment");
        counter!("frostline_uploaded_bytes_total").increment(bytes);
        counter!("frostline_uploaded_segments_total").increment(1);
        let progress = &mut *lock(&self.context.progress);
        (progress.segments, progress.bytes) = (progress.segments + 1, progress.bytes + bytes);
    }

    pub(super) fn announce(&self, changes: &[Change], before: &Manifest, after: &Manifest) {
        let partition = &self.replica.id;
        let newly_doubted = after.doubted_below().filter(|_| before.doubted_below().is_none());
        // Where the bucket compacts, a mirror comes next, and reports if it fails.
        if let Some(end) = newly_doubted.filter(|_| !self.compacts(after) || !after.unreconciled) {
            let error = Error::damaged(missed_tombstones(end)).at(partition);
            tracing::error!("{error}");
            self.context.report(error);
        }
        for change in changes {
            match change {
                Change::Add { staged, .. } => self.count_upload(staged),
                Change::Mirror(mirror) if after.generation > mirror.generation => {
                    mirror.segments.iter().for_each(|staged| self.count_upload(staged));
                    tracing::info!(%partition, from = mirror.log_start.0, "the broker's cleaned log replaced the archive");
                }
                Change::BrokerCompacts => self.warn_if_rule_is_awaited(after),
                Change::Gap { offsets, cause, .. } if after.gap_at(offsets.end + -1).is_some() => {
                    let (first, last) = (offsets.start.max(before.next_offset), offsets.end + -1);
                    let error = Error::damaged(format_args!(
                        "{partition}: offsets {first} to {last} {cause}, and are now a gap, \
                         unless another replica can fill it"
                    ));
                    tracing::error!(%partition, first = first.0, last = last.0, "{error}");
                    self.context.report(error);
                }
                Change::Follow { .. } | Change::Restart { .. } => {
                    let is_new =
                        |it: &&Divergence| before.divergences.iter().all(|old| old.id() != it.id());
                    let Some(divergence) = after.divergences.last().filter(is_new) else {
                        continue;
                    };
                    let event = match change {
                        Change::Restart { start, .. } => {
                            format!("the partition has begun again at offset {start}")
                        }
                        _ => format!(
                            "an unclean election reused offsets from {}",
                            divergence.offsets.start
                        ),
                    };
                    let error = Error::damaged(format_args!(
                        "{partition}: {event}; the archive follows the new leader, and keeps the \
                         earlier records as topic {}",
                        divergence.public_name(&self.partition.id)
                    ));
                    tracing::error!(%partition, "{error}");
                    self.context.report(error);
                }
                _ => {}
            }
        }
    }
}

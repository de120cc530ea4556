//! Reports what an uploader has committed: in the log, the metrics and the run's summary.

use metrics::counter;

use super::Uploader;
use crate::archive::{Change, Divergence, Manifest, UploadedSegment};
use crate::base::{Error, lock};
use crate::cleanup::{NEEDS_CLEANUP_RULE, missed_tombstones};

impl Uploader {
    pub(super) fn warn_if_rule_is_awaited(&self, manifest: &Manifest) {
        if manifest.awaits_cleanup_rule(&self.policy()) {
            tracing::warn!(partition = %self.replica.id(), "{NEEDS_CLEANUP_RULE}");
        }
    }

    fn count_upload(&self, uploaded: &UploadedSegment) {
        let first = uploaded.segment.offsets.start.0;
        let next = uploaded.segment.offsets.end.0;
        let bytes = uploaded.segment.bytes;
        tracing::debug!(partition = %self.replica.id(), first, next, bytes, "uploaded a segment");
        counter!("frostline_uploaded_bytes_total").increment(bytes);
        counter!("frostline_uploaded_segments_total").increment(1);
        let progress = &mut *lock(&self.context.progress);
        progress.segments += 1;
        progress.bytes += bytes;
    }

    /// Reports `changes`, given the manifest `before` and `after` their commit.
    pub(super) fn announce(&self, changes: &[Change], before: &Manifest, after: &Manifest) {
        let partition = self.replica.id();
        let newly_missed_below = after
            .unaccepted_missed_tombstones_below()
            .filter(|_| before.unaccepted_missed_tombstones_below().is_none());
        // If the bucket compacts this partition, a mirror comes next, and reports its own failure.
        if let Some(end) =
            newly_missed_below.filter(|_| !self.archive_is_compacted(after) || !after.unreconciled)
        {
            let error = Error::damaged(missed_tombstones(end)).at(partition);
            tracing::error!("{error}");
            self.context.report(error);
        }
        for change in changes {
            match change {
                Change::Add { uploaded, .. } => self.count_upload(uploaded),
                Change::Mirror(mirror) if after.generation > mirror.generation => {
                    mirror.segments.iter().for_each(|uploaded| self.count_upload(uploaded));
                    tracing::info!(%partition, from = mirror.log_start.0, "the broker's cleaned log replaced the archive");
                }
                Change::BrokerCompacts => self.warn_if_rule_is_awaited(after),
                Change::Gap { offsets, cause, .. } if after.gap_at(offsets.end + -1).is_some() => {
                    let first = offsets.start.max(before.next_offset);
                    let last = offsets.end + -1;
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

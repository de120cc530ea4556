//! Tells the log, the metrics and a run's summary what a worker has committed.

use std::ops::Range;

use metrics::counter;

use super::Worker;
use crate::archive::{Change, Manifest, Staged};
use crate::error::Error;
use crate::runtime::lock;

impl Worker {
    pub(super) fn warn_if_kept_whole(&self, manifest: &Manifest) {
        if manifest.broker_compacts && !self.compacts(manifest) {
            tracing::warn!(partition = %self.replica.id, "{}", crate::cleanup::KEPT_WHOLE);
        }
    }

    fn count_upload(&self, staged: &Staged) {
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
        for change in changes {
            match change {
                Change::Add { staged, .. } => self.count_upload(staged),
                Change::Mirror(mirror) if after.generation > mirror.generation => {
                    mirror.segments.iter().for_each(|staged| self.count_upload(staged));
                    tracing::info!(%partition, from = mirror.log_start.0, "the broker's cleaned log replaced the archive");
                }
                Change::BrokerCompacts => self.warn_if_kept_whole(after),
                Change::Gap { offsets, .. } if after.gap_at(offsets.end + -1).is_some() => {
                    let (first, last) = (offsets.start.max(before.next_offset), offsets.end + -1);
                    let error = Error::damaged(format_args!(
                        "{partition}: offsets {first} to {last} were gone before they could be \
                         archived, and are now a gap; a replica that still has them will fill it"
                    ));
                    tracing::error!(%partition, first = first.0, last = last.0, "{error}");
                    self.context.report(error);
                }
                Change::Follow { superseded: Some(Range { start: offset, .. }), .. }
                    if after.divergences.len() > before.divergences.len() =>
                {
                    let error = Error::damaged(format_args!(
                        "{partition}: an unclean election reused offsets from {offset}; the archive \
                         follows the new leader, and `frostline verify` lists the superseded objects"
                    ));
                    tracing::error!(%partition, offset = offset.0, "{error}");
                    self.context.report(error);
                }
                _ => {}
            }
        }
    }
}

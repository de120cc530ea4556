//! What Fetch and ListOffsets both do with a loaded history: check it, join it to the hot tier, and
//! report the offsets that it lacks.

use std::ops::Range;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use metrics::counter;

use super::boundary::{Boundary, StopReason};
use super::{OnGap, TieredStorage};
use crate::archive::{Manifest, PartitionId};
use crate::base::Result;
use crate::cleanup::missed_tombstones;
use crate::format::Offset;
use crate::replay::History;

impl TieredStorage {
    /// Tells `problems` how a manifest load ended, and turns a failure into the client's error.
    pub(super) fn check_loaded(
        &self,
        id: &PartitionId,
        loaded: Result<History>,
    ) -> Result<History, ResponseError> {
        // A missing manifest proves nothing if the store has no archive at all, as with a mistyped
        // prefix or a lost mount.
        let loaded = loaded.and_then(|history| match history.manifest.revision {
            0 => self.catalog.archive.require_seen().map(|()| history),
            _ => Ok(history),
        });
        let history = loaded.map_err(|error| self.problems.manifest_failed(id, &error))?;
        self.problems.manifest_read(id, history.manifest.revision);
        Ok(history)
    }

    /// Fails if another cluster has adopted the archive. Its records are not for the clients of this
    /// one, whose offsets they reuse.
    pub(super) fn check_not_fenced(&self, history: &History) -> Result<(), ResponseError> {
        let History { partition, manifest, .. } = history;
        manifest
            .check_not_fenced(partition.id.topic_id)
            .map_err(|error| self.problems.failure(&partition.id, Some(manifest.revision), &error))
    }

    /// Lists as a gap the offsets between the archive's end and `hot_start` whose loss was
    /// accepted.
    pub(super) fn join_at_tier_boundary(&self, history: &mut History, hot_start: Offset) {
        let now = self.catalog.archive.system.now();
        if let Some(bridged) = history.manifest.with_accepted_gap_to(hot_start, now) {
            history.manifest = Arc::new(bridged);
        }
    }

    /// Returns the part of `evicted` that lies before the archive's start and was never trimmed,
    /// and reports it as a problem.
    pub(super) fn lost_after_eviction(
        &self,
        history: &History,
        evicted: Range<Offset>,
    ) -> Range<Offset> {
        let manifest = &history.manifest;
        let archived_from = if manifest.revision > 0 { manifest.start_offset } else { Offset::MAX };
        let lost = evicted.start.max(manifest.trimmed_to)..evicted.end.min(archived_from);
        if !lost.is_empty() {
            let message = format_args!(
                "offsets {} to {} were archived and evicted, and this store does not have them; \
                 put the right store back, or run `frostline trim --before {}` if they are lost",
                lost.start,
                lost.end + -1,
                lost.end
            );
            self.problems.report(&history.partition.id, Some(manifest.revision), message);
        }
        lost
    }

    pub(super) fn boundary<'a>(
        &self,
        manifest: &'a Manifest,
        hot_from: Option<Offset>,
    ) -> Boundary<'a> {
        let now = self.catalog.archive.system.now();
        Boundary { manifest, hot_from, on_gap: self.settings.on_gap, now }
    }

    /// Reports a reader that is stopped by missing offsets, and returns what it is told.
    pub(super) fn report_stop(&self, history: &History, stop: &StopReason) -> ResponseError {
        let stopped_at = |offsets: &Range<Offset>, cause: &str| {
            format!(
                "consumers are stopped at offsets {} to {}, which {cause}; if they are lost, run \
                 `frostline accept-gap --before {}`",
                offsets.start,
                offsets.end + -1,
                offsets.end
            )
        };
        let message = match stop {
            StopReason::End | StopReason::HotTier => return ResponseError::KafkaStorageError,
            StopReason::Gap(offsets) => {
                stopped_at(offsets, "are a gap, unless a replica's sidecar fills it")
            }
            StopReason::NeitherTier(offsets) => {
                stopped_at(offsets, "are in neither tier, unless a sidecar has pinned them")
            }
            StopReason::MissedTombstones(end) => {
                format!("consumers are stopped: {}", missed_tombstones(*end))
            }
        };
        let listed = !matches!(stop, StopReason::NeitherTier(_));
        counter!(if listed { "frostline_gap_reads_total" } else { "frostline_seam_waits_total" })
            .increment(1);
        self.problems.report(&history.partition.id, Some(history.manifest.revision), message);
        match self.settings.on_gap {
            OnGap::Error if listed => ResponseError::CorruptMessage,
            _ => ResponseError::KafkaStorageError,
        }
    }
}

//! Brings a replica up to date with the broker's files: reads the checkpoints and the directory,
//! pins what the archive lacks, and publishes the view.

use std::ops::Range;
use std::time::Duration;

use super::{LocalReplica, ReplicaState};
use crate::base::{ErrorKind, Result};
use crate::format::names::Stage;
use crate::format::{EpochHistory, Offset, TopicId};
use crate::log::{OffsetCheckpoint, PartitionIdentity, SegmentFile};
use crate::offload::log_dir::high_watermark::Observation;
use crate::offload::log_dir::pins::{PinState, Pins};
use crate::offload::plan::{SegmentKey, SourceSegment, View};

/// Longer than the coarsest resolution of a directory's modification time on any filesystem.
const MTIME_RESOLUTION: Duration = Duration::from_secs(3);

/// What the partition's directory holds.
struct PartitionListing {
    identity: PartitionIdentity,
    files: Vec<SegmentFile>,
}

impl LocalReplica {
    /// Whether a refresh would find nothing new. Adding, removing or replacing a file changes the
    /// directory's modification time, and appends matter only once the checkpoint moves.
    pub fn is_unchanged(&self) -> bool {
        let view = self.shared.view();
        let seen = self.state().dir_stat;
        view.is_current
            && view.is_live
            && !self.context.settings.assume_committed
            && !self.is_incomplete()
            && seen.is_some_and(|seen| self.context.disk.stat(&self.dir.path).ok() == Some(seen))
            && self.log_dir.cleaned_to(&(self.shared.id.topic.clone(), self.shared.id.index)).ok()
                == Some(self.state().cleaner_entry)
    }

    /// Reads the directory, pins what the archive lacks, and publishes a new view.
    pub fn refresh_files(&self) -> Result<()> {
        self.try_refresh().inspect_err(|_| self.state().complete = false)
    }

    fn try_refresh(&self) -> Result<()> {
        let state = &mut *self.state();
        let partition = (self.shared.id.topic.clone(), self.shared.id.index);
        state.complete = false;
        let now = self.context.archive.system.now();
        state.dir_stat = self
            .context
            .disk
            .stat(&self.dir.path)
            .ok()
            .filter(|dir| now.since(dir.modified) > MTIME_RESOLUTION);
        // Read the high watermark before the listing, so that the files hold all that it covers.
        let was_running = self.log_dir.broker_is_running()?;
        let watermarks = self.log_dir.watermarks()?;
        state.cleaner_entry = self.log_dir.cleaned_to(&partition)?;
        let listing = self.list()?;
        let broker_running = was_running || self.log_dir.broker_is_running()?;
        let files = listing.as_ref().map_or(&[][..], |listing| &listing.files);
        // The cleaner is in the middle of replacing files, so the listing is not final.
        let swapping = broker_running && files.iter().any(|file| file.stage == Stage::Swap);

        state.checkpointed = watermarks.offsets.get(&partition).copied();
        let mut checkpoint_problem = None;
        let mut log_start = None;
        let mut proven_below = Offset::ZERO;
        if let Some(listing) = &listing {
            checkpoint_problem =
                self.update_high_watermark(state, listing, &watermarks, broker_running)?;
            // The broker drops epochs only below the log start, which truncation cannot reach. So
            // committed batches there need no epoch entry as proof.
            log_start = listing.identity.epochs.start();
            if state.tracker.is_current {
                proven_below =
                    log_start.unwrap_or(Offset::MAX).min(state.tracker.committed.high_watermark);
            }
        }

        let is_live = listing.is_some();
        let all_pinned = update_pins(state, files, is_live)?;
        // A topic created meanwhile could have reused a name and an inode that were just pinned.
        let is_same_topic = !is_live || self.list_identity()?.is_some();
        if !is_same_topic {
            state.tracker.is_current = false;
        }
        state.complete = all_pinned && is_same_topic && !swapping;

        let on_disk_from = state.pins.files.keys().next().map_or(Offset::ZERO, |key| key.base);
        state.tracker.committed.forget(state.manifest.next_offset, on_disk_from);
        state.tracker.seen_epochs.forget_before(on_disk_from);
        let view = View {
            log_start: log_start.unwrap_or_default(),
            first_seen_log_start: state.tracker.seen_epochs.start().unwrap_or_default(),
            segments: source_segments(
                &state.pins,
                state.tracker.committed.high_watermark,
                proven_below,
            ),
            committed: state.tracker.committed.clone(),
            is_current: state.complete && (state.tracker.is_current || !is_live),
            cleaned_to: state.checkpoints.cleaned_to(state.cleaner_entry, files),
            remote_from: self.log_dir.remote_from(log_start, files)?,
            checkpoint_problem,
            latest_epoch: state.tracker.seen_epochs.latest(),
            is_live,
            compacts: None,
            safe_read_time: None,
        };
        self.publish(state, view);
        self.save_pin_state(state, is_live)
    }

    /// Passes the checkpoint's entry and the epochs to the tracker. Returns why a stopped broker's
    /// entry cannot be trusted, if it cannot. `watermarks` must have been read before `listing`.
    fn update_high_watermark(
        &self,
        state: &mut ReplicaState,
        listing: &PartitionListing,
        watermarks: &OffsetCheckpoint,
        broker_running: bool,
    ) -> Result<Option<&'static str>> {
        let settings = &self.context.settings;
        let PartitionListing { identity, files } = listing;
        let needs_checking =
            !broker_running && !settings.assume_committed && settings.only_writer.is_none();
        let mut problem = None;
        if let Some(entry) = state.checkpointed.filter(|_| needs_checking) {
            problem = state.checkpoints.high_watermark_problem(
                &self.log_dir,
                watermarks,
                entry,
                identity,
                files,
            )?;
        }
        let seen = Observation {
            broker_running,
            rewrites_before: watermarks.rewrites,
            high_watermark: (settings.assume_committed && !broker_running)
                .then_some(Offset::MAX)
                .or(state.checkpointed.filter(|_| problem.is_none())),
            epochs: identity.epochs.clone(),
            rewrites_after: self.log_dir.watermarks()?.rewrites,
            now: self.context.archive.system.now(),
        };
        if seen.epochs.latest() != state.tracker.seen_epochs.latest() {
            state.pins.clear_closed_flags();
        }
        state.tracker.observe(&seen, settings.max_lag / 16);
        Ok(problem)
    }

    fn save_pin_state(&self, state: &mut ReplicaState, is_live: bool) -> Result<()> {
        let committed =
            if is_live { state.tracker.safe_to_save() } else { &state.tracker.committed };
        let saved = PinState {
            partition: self.shared.id.clone(),
            created_at: self.shared.created_at,
            known: committed.clone(),
        };
        match state.pins.save(saved) {
            // A full disk must not stop uploads, since they free its space. The next refresh tries
            // again.
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                tracing::debug!(%error, "cannot save what is known of the pins");
                Ok(())
            }
            other => other,
        }
    }

    /// Updates the gauges and the view. The uploader is woken only if the view has changed.
    fn publish(&self, state: &mut ReplicaState, view: View) {
        state.gauges.note_backlog(&view, &state.manifest);
        state.gauges.pinned_bytes = state.pins.last_copies().map(|(_, file)| file.allocated).sum();
        state.gauges.held_open =
            state.pins.files.values().filter(|file| file.is_held_open()).count() as u64;
        self.shared.publish(view);
    }

    /// `None` if the directory is gone, or now holds another topic.
    fn list(&self) -> Result<Option<PartitionListing>> {
        if self.list_identity()?.is_none() {
            return Ok(None);
        }
        let Some(files) = self.dir.segments()? else { return Ok(None) };
        Ok(self.list_identity()?.map(|identity| PartitionListing { identity, files }))
    }

    /// The directory's topic id and epochs. `None` if the id is not this replica's.
    fn list_identity(&self) -> Result<Option<PartitionIdentity>> {
        let identity = self.dir.identity()?;
        let id =
            identity.topic.map_or_else(|| TopicId::stand_in(&self.shared.id.topic), |(id, _)| id);
        Ok((id == self.shared.id.topic_id).then_some(identity))
    }
}

/// Pins the files that the archive may still need, and releases the others. Returns false if a file
/// moved before it could be pinned.
fn update_pins(state: &mut ReplicaState, files: &[SegmentFile], is_live: bool) -> Result<bool> {
    state.pins.track(files);
    let high_watermark = state.tracker.committed.high_watermark;
    let written_to = high_watermark.max(state.checkpointed.unwrap_or_default());
    let wanted = offsets_to_pin(state);
    let needed = |offsets: Range<Offset>| {
        let end = match offsets.end {
            // Once the directory is gone, no more of its records can be proved committed.
            end if !is_live => end.min(high_watermark),
            // The active segment's end is unknown, so assume at least one record.
            Offset::MAX => written_to.max(offsets.start + 1),
            end => end,
        };
        wanted.iter().any(|range| range.start.max(offsets.start) < range.end.min(end))
    };
    state.pins.pin_needed(files, needed)
}

/// The offsets to keep pinned: those that the archive lacks, and those where it disagrees with this
/// replica's epochs. After an unclean election, the archive may hold other records there.
fn offsets_to_pin(state: &ReplicaState) -> Vec<Range<Offset>> {
    if state.declined {
        return Vec::new();
    }
    let manifest = &state.manifest;
    let disputed_under = |history: &EpochHistory| {
        let lineage = manifest.lineage_with(history)?;
        let first_dispute = || Some(manifest.epochs.disputes(&lineage).first()?.offsets.start);
        Some(manifest.restart_under(&lineage).or_else(first_dispute)?..Offset::MAX)
    };
    let histories = [&state.tracker.seen_epochs, &state.tracker.committed.epochs];
    let disputed = histories.into_iter().filter_map(disputed_under);
    let first_log_start = state.tracker.seen_epochs.start().unwrap_or_default();
    disputed.chain(manifest.wanted_from_replica(first_log_start)).collect()
}

/// The files that can be read: those in the broker's log, and those that are pinned.
fn source_segments(
    pins: &Pins,
    high_watermark: Offset,
    proven_below: Offset,
) -> Vec<SourceSegment> {
    let usable = pins.files.iter().filter(|(_, file)| file.live_path.is_some() || file.is_pinned());
    let segments = usable.map(|(&key, file)| SourceSegment {
        key: SegmentKey::File(key),
        base: key.base,
        len: file.len,
        used: if file.closed { file.len } else { file.len.min(file.allocated) },
        committed_to: file.end.min(high_watermark),
        end: file.end,
        closed: file.closed,
        proven_below: if file.live_path.is_some() { proven_below } else { Offset::ZERO },
        is_live: file.live_path.is_some(),
    });
    segments.collect()
}

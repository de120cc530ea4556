//! One partition in one log dir: its files, its pins, and what is known to be committed.

mod read;
mod refresh;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::watch;

use super::checkpoint::Checkpoints;
use super::high_watermark::HighWatermarkTracker;
use super::pins::{DroppedPin, FileKey, PinState, Pins};
use crate::archive::{Manifest, PartitionId};
use crate::base::{Error, Result, Stat, Timestamp, lock};
use crate::format::Offset;
use crate::log::{LogDir, PartitionDir};
use crate::offload::SidecarContext;
use crate::offload::plan::View;

/// A replica's share of the sidecar's gauges.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplicaGauges {
    pub backlog_bytes: u64,
    /// When the oldest pending record was first known to be committed.
    pub waiting_since: Option<Timestamp>,
    /// The disk space of pins whose files have left the broker's log.
    pub pinned_bytes: u64,
    /// How many pins are open files instead of hard links.
    pub held_open: u64,
    pub gap_offsets: u64,
    pub divergences: u64,
}

struct ReplicaState {
    tracker: HighWatermarkTracker,
    pins: Pins,
    checkpoints: Checkpoints,
    /// This partition's entry in the cleaner's checkpoint at the last refresh, trusted or not.
    cleaner_entry: Option<Offset>,
    /// The manifest as the uploader last read it. Until then it is empty, so every file is pinned.
    manifest: Arc<Manifest>,
    /// This partition's entry in the high-watermark checkpoint at the last refresh, trusted or not.
    checkpointed: Option<Offset>,
    /// False if the last refresh failed or raced with the broker, and must be repeated.
    complete: bool,
    /// The topic is not to be archived after all, so nothing is pinned.
    declined: bool,
    gauges: ReplicaGauges,
    /// The directory's metadata at the start of the last refresh. `None` if it had been modified so
    /// recently that a further change might leave its modification time the same.
    dir_stat: Option<Stat>,
}

/// One partition's directory and pins. The scanner refreshes it, and an uploader watches its view.
pub struct Replica {
    pub id: PartitionId,
    pub created_at: Timestamp,
    pub log_dir: Arc<LogDir>,
    context: Arc<SidecarContext>,
    dir: PartitionDir,
    /// Held during file I/O, so async code must take it inside `blocking`.
    state: Mutex<ReplicaState>,
    pub view: watch::Sender<Arc<View>>,
    /// Why the uploader's last round failed, if it did.
    pub failure: Mutex<Option<Error>>,
    /// Differs from `id` for a topic that was first archived without an id.
    pub archived_as: Mutex<PartitionId>,
    /// Whether the uploader must read the manifest again.
    stale: AtomicBool,
}

impl Replica {
    pub fn new(
        context: Arc<SidecarContext>,
        log_dir: Arc<LogDir>,
        pin_dir: PathBuf,
        saved: PinState,
    ) -> Result<Self> {
        let PinState { partition: id, created_at, known } = saved;
        let state = ReplicaState {
            tracker: HighWatermarkTracker::resuming(known),
            // No hard links for a copied log dir or a repair. Nothing deletes files from a copy,
            // and the link to its last segment would never be released.
            pins: Pins::open(
                context.disk.clone(),
                pin_dir,
                !context.settings.assume_committed && !context.settings.only_gaps,
            )?,
            checkpoints: Checkpoints::default(),
            cleaner_entry: None,
            manifest: Arc::default(),
            checkpointed: None,
            complete: false,
            declined: false,
            gauges: ReplicaGauges::default(),
            dir_stat: None,
        };
        let dir = log_dir.partition(&id.topic, id.index);
        Ok(Self {
            archived_as: Mutex::new(id.clone()),
            id,
            created_at,
            log_dir,
            context,
            dir,
            state: Mutex::new(state),
            view: watch::Sender::default(),
            failure: Mutex::default(),
            stale: AtomicBool::new(false),
        })
    }

    fn state(&self) -> MutexGuard<'_, ReplicaState> {
        lock(&self.state)
    }

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    pub fn gauges(&self) -> ReplicaGauges {
        self.state().gauges
    }

    pub fn manifest(&self) -> Arc<Manifest> {
        self.state().manifest.clone()
    }

    /// Wakes the uploader, and makes it read the manifest again.
    pub fn mark_stale(&self) {
        self.stale.store(true, Relaxed);
        self.view.send_modify(|_| {});
    }

    pub fn take_stale(&self) -> bool {
        self.stale.swap(false, Relaxed)
    }

    pub fn link_failure(&self) -> Option<Error> {
        self.state().pins.link_failure.clone()
    }

    /// Whether the last refresh must be repeated.
    pub fn is_incomplete(&self) -> bool {
        !self.state().complete
    }

    /// Whether a rewrite of the high-watermark checkpoint, with this entry, calls for a refresh.
    pub fn needs_refresh_for(&self, checkpointed: Option<Offset>) -> bool {
        let state = self.state();
        state.checkpointed != checkpointed || !state.tracker.is_current
    }

    /// Takes in the uploader's latest manifest, and releases the pins that it covers.
    pub fn set_manifest(&self, manifest: &Arc<Manifest>) -> Result<()> {
        let mut state = self.state();
        let missing =
            manifest.unaccepted_gaps().into_iter().map(|gap| (gap.end - gap.start) as u64);
        state.gauges.gap_offsets = missing.sum();
        state.gauges.divergences =
            manifest.divergences.iter().filter(|it| !it.detached).count() as u64;
        let changed =
            std::mem::replace(&mut state.manifest, manifest.clone()).revision != manifest.revision;
        drop(state);
        if changed { self.refresh() } else { Ok(()) }
    }

    /// Excludes this replica from archiving, and releases every pin for good.
    pub fn decline(&self) -> Result<()> {
        self.state().declined = true;
        self.refresh()
    }

    pub fn is_declined(&self) -> bool {
        self.state().declined
    }

    /// Whether the replica has records, but no usable high watermark has been read for it yet.
    pub fn awaits_high_watermark(&self) -> bool {
        let view = self.view();
        let checkpointed = self.state().checkpointed;
        let lacks_checkpoint = checkpointed.is_none() || !view.is_current;
        view.is_live
            && lacks_checkpoint
            && view.committed.high_watermark == Offset::ZERO
            && view.segments.iter().any(|source| source.len > 0)
    }

    /// Records that a pinned file's batches end at `end`, earlier than was assumed.
    pub fn shorten(&self, key: FileKey, end: Offset) -> Result<()> {
        self.state().pins.files.entry(key).and_modify(|file| file.end = end.min(file.end));
        self.refresh()
    }

    /// Gives up the oldest pin that costs disk space, and returns its size.
    pub fn drop_oldest_pin(&self) -> Result<Option<u64>> {
        let Some(DroppedPin { base, bytes }) = self.state().pins.drop_oldest()? else {
            return Ok(None);
        };
        tracing::error!(
            partition = %self.id, first_offset = %base, bytes,
            "dropped a pin to protect the disk; unless another replica has these records they \
             become a gap. Bring the store back, or free space on this disk",
        );
        self.refresh().map(|()| Some(bytes))
    }
}

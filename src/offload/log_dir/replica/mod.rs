//! One partition in one log dir: its files, its pins, and what is known to be committed.

mod read;
mod refresh;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use async_trait::async_trait;

use super::checkpoint::Checkpoints;
use super::high_watermark::HighWatermarkTracker;
use super::pins::{DroppedPin, PinState, Pins};
use crate::archive::Manifest;
use crate::base::{Error, ReadAt, Result, Stat, blocking, lock};
use crate::format::{Offset, names};
use crate::log::{LogDir, PartitionDir};
use crate::offload::OffloadContext;
use crate::offload::gauges::ReplicaGauges;
use crate::offload::plan::{SegmentKey, SourceSegment, View};
use crate::offload::replica::{ReadRequest, Replica, SegmentReader, SharedState};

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
pub struct LocalReplica {
    pub shared: SharedState,
    log_dir: Arc<LogDir>,
    context: Arc<OffloadContext>,
    dir: PartitionDir,
    /// Held during file I/O, so async code must take it inside `blocking`.
    state: Mutex<ReplicaState>,
}

impl LocalReplica {
    pub fn new(
        context: Arc<OffloadContext>,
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
        let shared = SharedState::new(id, created_at);
        Ok(Self { shared, log_dir, context, dir, state: Mutex::new(state) })
    }

    fn state(&self) -> MutexGuard<'_, ReplicaState> {
        lock(&self.state)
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

    pub fn is_declined(&self) -> bool {
        self.state().declined
    }

    /// Whether the replica has records, but no usable high watermark has been read for it yet.
    fn awaits_high_watermark(&self, view: &View) -> bool {
        let checkpointed = self.state().checkpointed;
        let lacks_checkpoint = checkpointed.is_none() || !view.is_current;
        view.is_live
            && lacks_checkpoint
            && view.committed.high_watermark == Offset::ZERO
            && view.segments.iter().any(|source| source.len > 0)
    }

    /// Gives up the oldest pin that costs disk space, and returns its size.
    pub fn drop_oldest_pin(&self) -> Result<Option<u64>> {
        let Some(DroppedPin { base, bytes }) = self.state().pins.drop_oldest()? else {
            return Ok(None);
        };
        tracing::error!(
            partition = %self.shared.id, first_offset = %base, bytes,
            "dropped a pin to protect the disk; unless another replica has these records they \
             become a gap. Bring the store back, or free space on this disk",
        );
        self.refresh_files().map(|()| Some(bytes))
    }
}

#[async_trait]
impl Replica for LocalReplica {
    fn shared(&self) -> &SharedState {
        &self.shared
    }

    fn log_dir(&self) -> Option<&Path> {
        Some(&self.log_dir.path)
    }

    fn cluster_id(&self) -> Result<Option<String>> {
        self.log_dir.cluster_id()
    }

    fn gauges(&self) -> ReplicaGauges {
        self.state().gauges
    }

    fn manifest(&self) -> Arc<Manifest> {
        self.state().manifest.clone()
    }

    /// Releases the pins that the manifest covers.
    fn set_manifest(&self, manifest: &Arc<Manifest>) -> Result<()> {
        let mut state = self.state();
        state.gauges.count_losses(manifest);
        let changed =
            std::mem::replace(&mut state.manifest, manifest.clone()).revision != manifest.revision;
        drop(state);
        if changed { self.refresh_files() } else { Ok(()) }
    }

    async fn refresh(&self) -> Result<()> {
        blocking(|| self.refresh_files())
    }

    /// Releases every pin for good.
    fn decline(&self) -> Result<()> {
        self.state().declined = true;
        self.refresh_files()
    }

    fn new_archive_start(&self, view: &View) -> Result<Offset> {
        self.log_begins_at(view)
    }

    fn read(&self, request: ReadRequest<'_>) -> Result<Box<dyn SegmentReader>> {
        Ok(Box::new(self.file_reader(request)?))
    }

    fn describe(&self, source: &SourceSegment) -> String {
        let name = names::segment_file(source.base, "log");
        let pinned = if source.is_live { "" } else { " (deleted, and read from its pin)" };
        format!("{}{pinned}", self.dir.path.join(name).display())
    }

    fn problems(&self) -> Vec<String> {
        let view = self.shared.view();
        Vec::from_iter(match view.checkpoint_error() {
            Some(error) => Some(error.to_string()),
            None => self
                .awaits_high_watermark(&view)
                .then(|| "the broker's checkpoint has not shown yet what is committed".to_owned()),
        })
    }

    fn cleaned_to(&self) -> Result<Option<Offset>> {
        self.log_dir.cleaned_to(&(self.shared.id.topic.clone(), self.shared.id.index))
    }

    fn open_live(&self, source: &SourceSegment) -> Result<Option<Arc<dyn ReadAt>>> {
        self.open_brokers_file(source).map(Some)
    }

    fn shorten(&self, key: SegmentKey, end: Offset) -> Result<()> {
        let key = read::file_key(key)?;
        self.state().pins.files.entry(key).and_modify(|file| file.end = end.min(file.end));
        self.refresh_files()
    }
}

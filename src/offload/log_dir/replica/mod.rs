//! One partition in one log dir: its files, its pins, and what is known to be committed.

mod read;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::watch;

use super::checkpoint::Checkpoints;
use super::high_watermark::{HighWatermarkTracker, Observation};
use super::pins::{FileKey, PinState, Pins};
use crate::archive::{Manifest, PartitionId};
use crate::base::{Error, ErrorKind, Result, Stat, Timestamp, lock};
use crate::format::names::Stage;
use crate::format::{Offset, TopicId};
use crate::log::{LogDir, PartitionDir, PartitionIdentity, SegmentFile};
use crate::offload::Context;
use crate::offload::plan::{SourceSegment, View};

/// Above the coarsest clock that a filesystem dates a directory by.
const TIME_GRAIN: std::time::Duration = std::time::Duration::from_secs(3);

/// A replica's share of the sidecar's gauges.
#[derive(Clone, Copy, Debug, Default)]
pub struct Standing {
    pub backlog_bytes: u64,
    pub waiting_since: Option<Timestamp>,
    pub pinned_bytes: u64,
    pub held_open: u64,
    pub gap_offsets: u64,
    pub divergences: u64,
}

struct State {
    trust: HighWatermarkTracker,
    pins: Pins,
    checkpoints: Checkpoints,
    /// The cleaner's entry at the last look, believed or not.
    cleaner_entry: Option<Offset>,
    /// As the worker last read it. Until then it is empty, and so wants everything.
    manifest: Arc<Manifest>,
    /// The checkpoint's entry at the last look, believed or not.
    checkpointed: Option<Offset>,
    /// False while the last look needs repeating.
    complete: bool,
    /// The topic is not to be archived after all, so nothing is pinned.
    declined: bool,
    standing: Standing,
    /// The directory before the last look, if any later change must show in its time.
    dir_stat: Option<Stat>,
}

pub struct Replica {
    pub id: PartitionId,
    pub created_at: Timestamp,
    pub log_dir: Arc<LogDir>,
    context: Arc<Context>,
    dir: PartitionDir,
    state: Mutex<State>,
    pub view: watch::Sender<Arc<View>>,
    /// Why the worker's last round failed, if it did.
    pub failure: Mutex<Option<Error>>,
    /// Differs from `id` for a topic that was first archived without an id.
    pub archived_as: Mutex<PartitionId>,
    /// Whether the worker is to read the manifest again.
    stale: AtomicBool,
}

struct Listing {
    identity: PartitionIdentity,
    files: Vec<SegmentFile>,
}

impl Replica {
    pub fn new(
        context: Arc<Context>,
        log_dir: Arc<LogDir>,
        pin_dir: PathBuf,
        saved: PinState,
    ) -> Result<Self> {
        let PinState { partition: id, created_at, known } = saved;
        let state = State {
            trust: HighWatermarkTracker::resuming(known),
            // Nothing deletes from a copy, and its last segment's pin would never be released.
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
            standing: Standing::default(),
            dir_stat: None,
        };
        let (dir, view) = (log_dir.partition(&id.topic, id.index), watch::Sender::default());
        Ok(Self {
            archived_as: Mutex::new(id.clone()),
            id,
            created_at,
            log_dir,
            context,
            dir,
            state: Mutex::new(state),
            view,
            failure: Mutex::default(),
            stale: AtomicBool::new(false),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    pub fn standing(&self) -> Standing {
        self.state().standing
    }

    pub fn manifest(&self) -> Arc<Manifest> {
        self.state().manifest.clone()
    }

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

    pub fn is_incomplete(&self) -> bool {
        !self.state().complete
    }

    /// Whether a rewritten checkpoint with this entry tells anything new.
    pub fn is_behind(&self, checkpointed: Option<Offset>) -> bool {
        let state = self.state();
        state.checkpointed != checkpointed || !state.trust.settled
    }

    /// Whether a look would find nothing new. A broker changes the directory to add, remove or
    /// replace a file, and what it appends matters only once the checkpoint moves.
    pub fn is_quiet(&self) -> bool {
        let (view, seen) = (self.view(), self.state().dir_stat);
        view.settled
            && view.live
            && !self.context.settings.assume_committed
            && !self.is_incomplete()
            && seen.is_some_and(|seen| self.context.disk.stat(&self.dir.path).ok() == Some(seen))
            && self.log_dir.cleaned_to(&(self.id.topic.clone(), self.id.index)).ok()
                == Some(self.state().cleaner_entry)
    }

    /// Notes what the archive holds, which releases the pins that it covers.
    pub fn learn(&self, manifest: &Arc<Manifest>) -> Result<()> {
        let mut state = self.state();
        let missing =
            manifest.unaccepted_gaps().into_iter().map(|gap| (gap.end - gap.start) as u64);
        state.standing.gap_offsets = missing.sum();
        state.standing.divergences =
            manifest.divergences.iter().filter(|it| !it.detached).count() as u64;
        let changed =
            std::mem::replace(&mut state.manifest, manifest.clone()).revision != manifest.revision;
        drop(state);
        if changed { self.look() } else { Ok(()) }
    }

    /// Releases every pin, for good.
    pub fn decline(&self) -> Result<()> {
        self.state().declined = true;
        self.look()
    }

    pub fn is_declined(&self) -> bool {
        self.state().declined
    }

    /// Reads the directory, pins what the archive lacks, and publishes a new view.
    pub fn look(&self) -> Result<()> {
        self.try_look().inspect_err(|_| self.state().complete = false)
    }

    /// Whether it has records, and no word yet on how many of them are committed.
    pub fn is_unproved(&self) -> bool {
        let (view, checkpointed) = (self.view(), self.state().checkpointed);
        let unheard = checkpointed.is_none() || !view.settled;
        view.live
            && unheard
            && view.known.high_watermark == Offset::ZERO
            && view.offers.iter().any(|offer| offer.len > 0)
    }

    fn try_look(&self) -> Result<()> {
        let (settings, state) = (&self.context.settings, &mut *self.state());
        let partition = (self.id.topic.clone(), self.id.index);
        state.complete = false;
        let now = self.context.archive.system.now();
        state.dir_stat = self
            .context
            .disk
            .stat(&self.dir.path)
            .ok()
            .filter(|dir| now.since(dir.modified) > TIME_GRAIN);
        // The watermark is read before the bytes, so all that it covers is in the files.
        let was_running = self.log_dir.broker_is_running()?;
        let before = self.log_dir.watermarks()?;
        state.cleaner_entry = self.log_dir.cleaned_to(&partition)?;
        let listing = self.list()?;
        let broker_running = was_running || self.log_dir.broker_is_running()?;
        let files = listing.as_ref().map_or(&[][..], |listing| &listing.files);
        let swapping = broker_running && files.iter().any(|file| file.stage == Stage::Swap);

        let (mut vouched_below, mut log_start) = (Offset::ZERO, None);
        state.checkpointed = before.offsets.get(&partition).copied();
        let mut doubt = None;
        if let Some(Listing { identity, .. }) = &listing {
            let is_exact =
                broker_running || settings.assume_committed || settings.only_writer.is_some();
            if let Some(entry) = state.checkpointed.filter(|_| !is_exact) {
                doubt = state.checkpoints.doubt(&self.log_dir, &before, entry, identity, files)?;
            }
            let seen = Observation {
                broker_running,
                rewrites_before: before.rewrites,
                high_watermark: (settings.assume_committed && !broker_running)
                    .then_some(Offset::MAX)
                    .or(state.checkpointed.filter(|_| doubt.is_none())),
                epochs: identity.epochs.clone(),
                rewrites_after: self.log_dir.watermarks()?.rewrites,
                now: self.context.archive.system.now(),
            };
            if seen.epochs.latest() != state.trust.seen_epochs.latest() {
                state.pins.forget_closings();
            }
            state.trust.observe(&seen, settings.max_lag / 16);
            // Epochs are dropped only below the log start, which truncation cannot reach.
            log_start = identity.epochs.start();
            if state.trust.settled {
                vouched_below =
                    log_start.unwrap_or(Offset::MAX).min(state.trust.known.high_watermark);
            }
        }

        state.pins.track(files);
        let (live, proved) = (listing.is_some(), state.trust.known.high_watermark);
        let written = proved.max(state.checkpointed.unwrap_or_default());
        // After an unclean election, what the archive seems to hold may be other records.
        let disputed = [&state.trust.seen_epochs, &state.trust.known.history]
            .into_iter()
            .filter_map(|history| {
                let lineage = state.manifest.lineage_with(history)?;
                let disputed =
                    || Some(state.manifest.epochs.disputes(&lineage).first()?.offsets.start);
                Some(state.manifest.restart_under(&lineage).or_else(disputed)?..Offset::MAX)
            });
        let first_log_start = state.trust.seen_epochs.start().unwrap_or_default();
        let wanted = disputed.chain(state.manifest.wanted_of(first_log_start));
        let wanted: Vec<_> = wanted.filter(|_| !state.declined).collect();
        let needed = |offsets: Range<Offset>| {
            let end = match offsets.end {
                // Nothing more can ever be proved of a replica that is gone.
                end if !live => end.min(proved),
                Offset::MAX => written.max(offsets.start + 1),
                end => end,
            };
            wanted.iter().any(|range| range.start.max(offsets.start) < range.end.min(end))
        };
        let pinned = state.pins.hold(files, needed)?;
        // A topic created meanwhile could have reused a name and an inode that were just pinned.
        let unchanged = !live || self.list_identity()?.is_some();
        if !unchanged {
            state.trust.settled = false;
        }
        state.complete = pinned && unchanged && !swapping;

        let on_disk_from = state.pins.files.keys().next().map_or(Offset::ZERO, |key| key.base);
        state.trust.known.forget(state.manifest.next_offset, on_disk_from);
        state.trust.seen_epochs.forget_before(on_disk_from);
        let view = View {
            log_start: log_start.unwrap_or_default(),
            traceable_from: state.trust.seen_epochs.start().unwrap_or_default(),
            offers: offers(&state.pins, proved, vouched_below),
            known: state.trust.known.clone(),
            settled: state.complete && (state.trust.settled || !live),
            cleaned_to: state.checkpoints.cleaned_to(state.cleaner_entry, files),
            remote_from: self.log_dir.remote_from(log_start, files)?,
            doubt,
            latest_epoch: state.trust.seen_epochs.latest(),
            live,
        };
        self.publish(state, view);
        let (partition, known) = (
            self.id.clone(),
            if live { state.trust.lasting() } else { &state.trust.known }.clone(),
        );
        match state.pins.save(PinState { partition, created_at: self.created_at, known }) {
            // Uploads are what makes room on a full disk. The next look tries again.
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                tracing::debug!(%error, "cannot save what is known of the pins");
                Ok(())
            }
            other => other,
        }
    }

    fn publish(&self, state: &mut State, view: View) {
        let archived_to = state.manifest.next_offset;
        state.standing = Standing {
            backlog_bytes: view.backlog_bytes(&view.owed(&state.manifest)),
            waiting_since: view.known.committed_since(archived_to.max(view.first_offset())),
            pinned_bytes: state.pins.last_copies().map(|(_, file)| file.allocated).sum(),
            held_open: state.pins.files.values().filter(|file| file.is_held_open()).count() as u64,
            ..state.standing
        };
        self.view.send_if_modified(|old| *std::mem::replace(old, Arc::new(view)) != **old);
    }

    /// `None` if the directory is gone, or now holds another topic.
    fn list(&self) -> Result<Option<Listing>> {
        if self.list_identity()?.is_none() {
            return Ok(None);
        }
        let Some(files) = self.dir.segments()? else { return Ok(None) };
        Ok(self.list_identity()?.map(|identity| Listing { identity, files }))
    }

    fn list_identity(&self) -> Result<Option<PartitionIdentity>> {
        let identity = self.dir.identity()?;
        let id = identity.topic.map_or_else(|| TopicId::stand_in(&self.id.topic), |(id, _)| id);
        Ok((id == self.id.topic_id).then_some(identity))
    }

    /// Records that a last copy turned out to end at `end`.
    pub fn shorten(&self, key: FileKey, end: Offset) -> Result<()> {
        self.state().pins.files.entry(key).and_modify(|file| file.end = end.min(file.end));
        self.look()
    }

    /// Gives up the oldest pin that costs disk space, and returns its size.
    pub fn drop_oldest_pin(&self) -> Result<Option<u64>> {
        let Some((offsets, bytes)) = self.state().pins.drop_oldest()? else { return Ok(None) };
        tracing::error!(
            partition = %self.id, first_offset = %offsets.start, bytes,
            "dropped a pin to protect the disk; unless another replica has these records they \
             become a gap. Bring the store back, or free space on this disk",
        );
        self.look().map(|()| Some(bytes))
    }
}

fn offers(pins: &Pins, high_watermark: Offset, vouched_below: Offset) -> Vec<SourceSegment> {
    let usable = pins.files.iter().filter(|(_, file)| file.live.is_some() || file.is_pinned());
    let offers = usable.map(|(&key, file)| SourceSegment {
        key,
        len: file.len,
        used: if file.closed { file.len } else { file.len.min(file.allocated) },
        committed_to: file.end.min(high_watermark),
        end: file.end,
        closed: file.closed,
        vouched_below: if file.live.is_some() { vouched_below } else { Offset::ZERO },
        live: file.live.clone(),
    });
    offers.collect()
}

//! Archives one replica. An `Uploader` runs in rounds (`round.rs`). Each round compares the
//! replica's view with the manifest, commits what is due, and says how long to wait.

mod announce;
mod commit;
mod compaction;
pub mod continuity;
mod first_copy;
mod joining;
mod lineage;
mod mirror;
mod queueing;
mod round;
mod segment_upload;
mod standby;

use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use metrics::counter;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::first_copy::FirstCopy;
use self::joining::SubjectScan;
use self::queueing::CompletingUpload;
use self::standby::Standby;
use super::cleanup_policies::SavedPolicy;
use super::plan::{SegmentKey, UnusableRange, View};
use super::replica::Replica;
use super::{MAX_BACKOFF, OffloadContext, STOP_GRACE};
use crate::archive::{Change, Partition, Topic, VersionedManifest};
use crate::base::{ErrorKind, Position, lock};
use crate::format::Offset;

const ATTEMPTS_WITH_ONCE: u32 = 3;

/// What an uploader does between one round and the next.
enum AfterRound {
    /// Start the next round at once.
    Continue,
    /// Wait this long, or until the replica's view changes.
    WaitAtMost(Duration),
    WaitForChange,
    /// Wait this long, even if the view changes.
    StandBy(Duration),
    Exit,
}

/// The task that archives one replica.
pub struct Uploader {
    context: Arc<OffloadContext>,
    replica: Arc<dyn Replica>,
    partition: Partition,
    /// This offloader's name as a manifest's writer.
    writer_name: String,
    /// `None` until the topic is registered in `topic.json`.
    topic: Option<Topic>,
    /// The manifest as last read or written. `None` until `join` has loaded it.
    versioned: Option<VersionedManifest>,
    /// Set once a new shredded topic's records are being searched for a subject.
    subject_scan: Option<SubjectScan>,
    /// For a log without a topic id: its newest file at the last check for a recreated topic. While
    /// that file remains, the check need not be repeated.
    compared_file: Option<SegmentKey>,
    /// The policy that a maintainer saved, and how far the cleaner had got when it was first read.
    saved_policy: Option<(SavedPolicy, Option<Offset>)>,
    read_at: Instant,
    /// Whether `versioned` must be read again before it is used.
    is_stale: bool,
    /// When this uploader last wrote the manifest, or tried to.
    committed_at: Option<Instant>,
    may_commit_at: Instant,
    /// The changes for the next commit. They are kept if it fails, so nothing is uploaded twice.
    queued: Vec<Change>,
    /// The last queued segment, while the store may still be completing its object.
    completing: Option<CompletingUpload>,
    /// Whether the last upload was of the tail of a growing file, and had all of its records.
    has_uploaded_tail: bool,
    /// Offsets that the replica's files failed to supply, so that the plan skips them.
    unusable: Vec<UnusableRange>,
    /// The view that `next_action` last planned from, and that `unusable` is valid for.
    planned_view: Arc<View>,
    /// The file and the position at which the last upload ended.
    resume: Option<(SegmentKey, Position)>,
    standby: Standby,
    /// With `once`: the high watermark at the start, so that a busy broker cannot prolong the run.
    target: Option<Offset>,
    /// The broker's cleaner removed records from the next segment before its upload, so a mirror
    /// must take the place of that upload.
    must_mirror: bool,
    first_copy: Option<FirstCopy>,
    /// How many mirrors in a row have failed.
    mirror_failures: u32,
    may_mirror_at: Instant,
}

impl Uploader {
    /// A log dir's `writer_name` is the same across restarts. The uploader is boxed, since `run`'s
    /// future would otherwise have room for it twice.
    pub fn new(
        context: Arc<OffloadContext>,
        replica: Arc<dyn Replica>,
        writer_name: String,
    ) -> Box<Self> {
        Box::new(Self {
            partition: context.archive.partition(replica.id().clone()),
            context,
            replica,
            writer_name,
            topic: None,
            versioned: None,
            subject_scan: None,
            compared_file: None,
            saved_policy: None,
            read_at: Instant::now(),
            is_stale: false,
            committed_at: None,
            may_commit_at: Instant::now(),
            completing: None,
            has_uploaded_tail: false,
            queued: Vec::new(),
            unusable: Vec::new(),
            planned_view: Arc::default(),
            resume: None,
            standby: Standby::default(),
            target: None,
            must_mirror: false,
            first_copy: None,
            mirror_failures: 0,
            may_mirror_at: Instant::now(),
        })
    }

    /// Runs rounds until the work is done or `stop` fires. On a stop, it tries to commit what it
    /// has already uploaded.
    pub async fn run(mut self: Box<Self>, stop: CancellationToken) {
        // Not `run_until_cancelled`, whose future holds its argument twice, in thousands of tasks.
        tokio::select! {
            biased;
            () = stop.cancelled() => {}
            () = self.run_rounds() => return,
        }
        if !self.queued.is_empty() {
            let _ = timeout(STOP_GRACE, Box::pin(self.commit())).await;
        }
    }

    async fn run_rounds(&mut self) {
        self.context.store_ready.cancelled().await;
        let mut views = self.replica.shared().view.subscribe();
        let mut failures = 0;
        let once = self.context.settings.once;
        loop {
            let view = views.borrow_and_update().clone();
            let context = self.context.clone();
            let starting =
                OptionFuture::from(self.versioned.is_none().then(|| context.starting.acquire()))
                    .await;
            // Boxed, so that thousands of idle uploaders do not each hold the memory of an upload's
            // future.
            let round = Box::pin(self.round()).await;
            drop(starting);
            *lock(&self.replica.shared().failure) = round.as_ref().err().cloned();
            let after_round = match round {
                Ok(after_round) => after_round,
                Err(error) => {
                    failures += 1;
                    counter!("frostline_offload_errors_total").increment(1);
                    let is_transient =
                        matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Conflict);
                    if once && (!is_transient || failures >= ATTEMPTS_WITH_ONCE) {
                        return self.context.report(error.at(self.replica.id()));
                    }
                    tracing::warn!(partition = %self.replica.id(), %error, failures, "will try again");
                    sleep(self.context.archive.system.backoff(failures, MAX_BACKOFF)).await;
                    continue;
                }
            };
            failures = 0;
            match after_round {
                AfterRound::Exit => return,
                AfterRound::Continue => tokio::task::yield_now().await,
                AfterRound::StandBy(pause) => sleep(pause).await,
                _ if view != self.replica.view() => {}
                // Done: a `once` run has caught up, or the replica and its pins are gone.
                _ if view.is_current && (once || (!view.is_live && view.segments.is_empty())) => {
                    if let Some(error) = view.checkpoint_error() {
                        self.context.report(error.at(self.replica.id()));
                    }
                    return;
                }
                AfterRound::WaitAtMost(pause) => drop(timeout(pause, views.changed()).await),
                AfterRound::WaitForChange => drop(views.changed().await),
            }
        }
    }

    /// How often to read the manifest while waiting for another process to change it.
    fn poll_interval(&self) -> Duration {
        (self.context.settings.takeover_after / 4)
            .clamp(Duration::from_millis(250), Duration::from_secs(30))
    }
}

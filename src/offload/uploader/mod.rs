//! Carries out one replica's plan: upload, commit, stand by, and try again.

mod announce;
pub mod continuity;
mod first_copy;
mod joining;
mod lineage;
mod mirror;
mod mirroring;
mod segment_upload;
mod staging;
mod standby;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use metrics::counter;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use first_copy::FirstCopy;

use super::log_dir::checkpoint;
use super::log_dir::pins::FileKey;
use super::log_dir::replica::Replica;
use super::plan::{Next, UnusableRange, View};
use super::uploader::standby::Standby;
use super::{Context, MAX_BACKOFF, STOP_GRACE};
use crate::archive::{Change, Manifest, Partition, Topic, VersionedManifest};
use crate::base::{Error, ErrorKind, Position, Result, blocking, lock};
use crate::format::Offset;
use crate::shred::SubjectSearch;

const ATTEMPTS_WITH_ONCE: u32 = 3;

enum Rest {
    None,
    /// Until then, or until the replica changes.
    For(Duration),
    UntilChanged,
    /// Until then, however the replica changes.
    StandingBy(Duration),
    ForGood,
}

pub struct Uploader {
    context: Arc<Context>,
    replica: Arc<Replica>,
    partition: Partition,
    name: String,
    /// `None` until it is registered.
    topic: Option<Topic>,
    snapshot: Option<VersionedManifest>,
    /// How far the records have been searched for a subject.
    subject_search: Option<(Offset, SubjectSearch)>,
    /// The newest file of the log whose records were compared with the archive's.
    compared: Option<FileKey>,
    read_at: Instant,
    /// Whether `snapshot` must be read again before it is used.
    is_stale: bool,
    may_commit_at: Instant,
    /// Uploaded, and kept through a failed commit so that nothing is uploaded twice.
    pending: Vec<Change>,
    barren: Vec<UnusableRange>,
    /// The view that `barren` was found under.
    barren_view: Arc<View>,
    resume: Option<(FileKey, Position)>,
    standby: Standby,
    /// With `once`: what was committed at the start, so that a busy broker cannot prolong the run.
    target: Option<Offset>,
    /// Whether the next upload has holes, and so must be part of a mirror.
    met_holes: bool,
    first_copy: Option<FirstCopy>,
    mirror_failures: u32,
    may_mirror_at: Instant,
}

impl Uploader {
    /// `name` is the same for a log dir across restarts.
    pub fn new(context: Arc<Context>, replica: Arc<Replica>, name: String) -> Self {
        Self {
            partition: context.archive.partition(replica.id.clone()),
            context,
            replica,
            name,
            topic: None,
            snapshot: None,
            subject_search: None,
            compared: None,
            read_at: Instant::now(),
            is_stale: false,
            may_commit_at: Instant::now(),
            pending: Vec::new(),
            barren: Vec::new(),
            barren_view: Arc::default(),
            resume: None,
            standby: Standby::default(),
            target: None,
            met_holes: false,
            first_copy: None,
            mirror_failures: 0,
            may_mirror_at: Instant::now(),
        }
    }

    pub async fn run(mut self, stop: CancellationToken) {
        if stop.run_until_cancelled(self.work()).await.is_none() && !self.pending.is_empty() {
            let _ = timeout(STOP_GRACE, Box::pin(self.commit())).await;
        }
    }

    async fn work(&mut self) {
        self.context.store_ready.cancelled().await;
        let (mut changes, mut failures) = (self.replica.view.subscribe(), 0);
        let once = self.context.settings.once;
        loop {
            let view = changes.borrow_and_update().clone();
            let context = self.context.clone();
            let starting =
                OptionFuture::from(self.snapshot.is_none().then(|| context.starting.acquire()))
                    .await;
            // Boxed, so that thousands of idle workers do not each keep room for an upload.
            let round = Box::pin(self.round()).await;
            drop(starting);
            *lock(&self.replica.failure) = round.as_ref().err().cloned();
            let rest = match round {
                Ok(rest) => rest,
                Err(error) => {
                    failures += 1;
                    counter!("frostline_offload_errors_total").increment(1);
                    let passing =
                        matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Conflict);
                    if once && (!passing || failures >= ATTEMPTS_WITH_ONCE) {
                        return self.context.report(error.at(&self.replica.id));
                    }
                    tracing::warn!(partition = %self.replica.id, %error, failures, "will try again");
                    sleep(self.context.archive.system.backoff(failures, MAX_BACKOFF)).await;
                    continue;
                }
            };
            failures = 0;
            match rest {
                Rest::ForGood => return,
                Rest::None => tokio::task::yield_now().await,
                Rest::StandingBy(pause) => sleep(pause).await,
                _ if view != self.replica.view() => {}
                _ if view.settled && (once || (!view.live && view.offers.is_empty())) => {
                    let doubt = view.doubt.map(|it| Error::refused(it).remedy(checkpoint::REMEDY));
                    return doubt
                        .into_iter()
                        .for_each(|it| self.context.report(it.at(&self.replica.id)));
                }
                Rest::For(pause) => drop(timeout(pause, changes.changed()).await),
                Rest::UntilChanged => drop(changes.changed().await),
            }
        }
    }

    async fn round(&mut self) -> Result<Rest> {
        if self.snapshot.is_none()
            && let Some(rest) = self.join().await?
        {
            return Ok(rest);
        }
        let view = self.replica.view();
        if let Some(rest) = self.await_subject(&view).await? {
            return Ok(rest);
        }
        let mut manifest = self.manifest();
        if self.replica.take_stale() {
            self.is_stale = true;
        }
        let follows = |manifest: &Manifest| manifest.lineage_with(&view.known.history).is_some();
        let idle = matches!(self.next(&manifest), Next::Nothing | Next::Tail);
        // A last copy that this replica cannot upload is released once another has covered it.
        // Likewise a gap may be filled or trimmed elsewhere, and should then stop raising alarms.
        let holding =
            view.offers.iter().any(|offer| offer.live.is_none()) || !manifest.gaps.is_empty();
        let doubted = manifest.unreconciled && self.compacts(&manifest);
        let is_barred = |it: &Manifest| {
            self.context
                .settings
                .only_writer
                .as_ref()
                .is_some_and(|name| ![name.as_str(), ""].contains(&it.writer.as_str()))
        };
        let needs_news = !idle || holding || doubted || follows(&manifest) || is_barred(&manifest);
        if self.is_stale || (self.pending.is_empty() && needs_news) {
            manifest = self.refresh().await?;
        }
        if let Some(name) =
            self.context.settings.only_writer.clone().filter(|it| *it != manifest.writer)
        {
            self.pending.clear();
            // The log claims its topics itself, but has forgotten one that only pins remain of.
            if !manifest.writer.is_empty() && view.live {
                return Err(Error::unavailable("this embedded log does not own its archive"));
            }
            self.pending.push(Change::Claim { from: manifest.writer.clone(), to: name });
        }
        if self.pending.is_empty() {
            self.pending = Vec::from_iter(self.recreation(&view, &manifest).await?);
        }
        if self.pending.is_empty() {
            let (context, replica) = (&self.context, &self.replica);
            self.pending =
                lineage::follow(context, replica, &view, &self.partition, &manifest).await?;
        }
        if self.pending.is_empty() {
            self.pending = self.cleaner_news(&view, &manifest);
        }
        if !self.pending.is_empty() {
            return self.commit().await.map(|_| Rest::None);
        }
        let leads = manifest.writer == self.name || self.context.settings.once;
        let doubted = manifest.unreconciled && view.live && self.compacts(&manifest);
        let mirror_in = self.may_mirror_at - Instant::now();
        match self.met_holes || (doubted && mirror_in.is_zero()) {
            true if !view.settled => return Ok(Rest::UntilChanged),
            true if leads || self.met_holes => {
                return self.mirror(&view).await.map(|()| Rest::None);
            }
            true => return self.stand_by(&manifest).await,
            false => {}
        }
        let start = match self.next(&manifest) {
            Next::Upload { offsets, .. } => offsets.start,
            Next::Gap(offsets) if !manifest.outranks(view.rank()) || view.rank().is_none() => {
                offsets.start
            }
            next => {
                self.standby.relax();
                let tail = self.tail_due_in(&manifest).filter(|_| next == Next::Tail);
                let pauses =
                    [tail, holding.then(|| self.poll_interval()), doubted.then_some(mirror_in)];
                let pause = pauses.into_iter().flatten().min();
                return Ok(pause.map_or(Rest::UntilChanged, Rest::For));
            }
        };
        // Any replica may fill a hole. The archive's end belongs to one writer.
        if start >= manifest.next_offset && !leads {
            return self.stand_by(&manifest).await;
        }
        if leads {
            self.pending.extend(self.late_log_start(&view, &manifest)?);
            self.pending.extend(self.policy_news(&view, &manifest));
        }
        if !self.pending.is_empty() {
            return self.commit().await.map(|_| Rest::None);
        }
        self.stage(&manifest, leads).await?;
        self.commit().await.map(|_| Rest::None)
    }

    fn poll_interval(&self) -> Duration {
        (self.context.settings.takeover_after / 4)
            .clamp(Duration::from_millis(250), Duration::from_secs(30))
    }

    async fn stand_by(&mut self, manifest: &Manifest) -> Result<Rest> {
        // A manifest that a trim created has no writer to wait for.
        let patience =
            self.context.settings.takeover_after * u32::from(!manifest.writer.is_empty());
        let patience = patience + self.context.archive.system.jitter(patience / 4);
        let left = self.standby.deadline(manifest, Instant::now(), patience) - Instant::now();
        if !left.is_zero() {
            return Ok(Rest::StandingBy(left.min(self.poll_interval())));
        }
        tracing::info!(partition = %self.replica.id, from = manifest.writer, "taking over");
        // Claimed before uploading, so that the other standbys start their wait again.
        self.pending.push(Change::Claim { from: manifest.writer.clone(), to: self.name.clone() });
        self.commit().await.map(|_| Rest::None)
    }

    /// As last read.
    fn manifest(&self) -> Arc<Manifest> {
        self.snapshot.as_ref().map(|snapshot| snapshot.manifest.clone()).unwrap_or_default()
    }

    async fn refresh(&mut self) -> Result<Arc<Manifest>> {
        if let Some(snapshot) = &mut self.snapshot {
            // After a failure the next round reads it again, even if it has nothing else to do.
            self.is_stale |= self.read_at.elapsed() >= Duration::from_millis(250);
            if self.is_stale {
                self.partition.refresh(snapshot).await?;
                self.read_at = Instant::now();
                self.is_stale = false;
            }
            blocking(|| self.replica.learn(&snapshot.manifest))?;
        }
        Ok(self.manifest())
    }

    fn tail_due_in(&self, manifest: &Manifest) -> Option<Duration> {
        let since = self.replica.view().known.committed_since(manifest.next_offset)?;
        let waited = self.context.archive.system.now().since(since);
        Some(self.context.settings.max_lag.saturating_sub(waited))
    }

    fn next(&mut self, manifest: &Manifest) -> Next {
        let (view, settings) = (self.replica.view(), &self.context.settings);
        let same_grounds = (&view.known.history, view.settled, view.cleaned_to.is_some())
            == (
                &self.barren_view.known.history,
                self.barren_view.settled,
                self.barren_view.cleaned_to.is_some(),
            );
        self.barren.retain(|hole| same_grounds && view.offers.contains(&hole.offer));
        self.barren_view = view.clone();
        if settings.once && view.settled {
            self.target.get_or_insert(view.known.high_watermark);
        }
        let mut wanted = manifest.wanted_of(view.traceable_from);
        for change in &self.pending {
            let taken = match change {
                Change::Add { staged, .. } => &staged.segment.offsets,
                Change::Gap { offsets, .. } => offsets,
                _ => continue,
            };
            let rest =
                |r: Range<Offset>| [r.start..r.end.min(taken.start), r.start.max(taken.end)..r.end];
            wanted = wanted.into_iter().flat_map(rest).filter(|range| !range.is_empty()).collect();
        }
        wanted.retain(|range| self.target.is_none_or(|target| range.start < target));
        wanted.retain(|range| !settings.only_gaps || manifest.gap_at(range.start).is_some());
        let overdue = !settings.once && self.tail_due_in(manifest) == Some(Duration::ZERO);
        view.next(&wanted, &self.barren, settings.tail || overdue)
    }

    /// Returns whether this is known to have changed the manifest.
    async fn commit(&mut self) -> Result<bool> {
        let Some(snapshot) = self.snapshot.as_mut().filter(|_| !self.pending.is_empty()) else {
            return Ok(false);
        };
        sleep_until(self.may_commit_at).await;
        let before = snapshot.manifest.clone();
        let is_claim = matches!(self.pending[..], [Change::Claim { .. }]);
        let guard =
            self.context.settings.only_writer.clone().filter(|_| !is_claim).map(Change::OnlyAs);
        let is_guarded = guard.is_some();
        let changes = Vec::from_iter(guard.into_iter().chain(self.pending.iter().cloned()));
        let result = self.partition.commit(snapshot, &changes).await;
        self.may_commit_at = Instant::now() + self.context.settings.commit_interval;
        let (after, written) = (snapshot.manifest.clone(), result?);
        self.read_at = Instant::now();
        let committed = std::mem::take(&mut self.pending);
        let is_refused = committed.iter().any(|change| change.is_fenced(&after))
            || (is_guarded && after.writer != self.name);
        if written || !is_refused {
            self.announce(&committed, &before, &after);
        }
        blocking(|| self.replica.learn(&after)).map(|()| written)
    }
}

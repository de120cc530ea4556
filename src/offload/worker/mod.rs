//! Carries out one replica's plan: upload, commit, stand by, and try again.

mod announce;

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use metrics::counter;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::pass::{Pass, Passed};
use super::pins::FileKey;
use super::plan::{Barren, Next, Offer, View};
use super::replica::Replica;
use super::turn::Standby;
use super::{Context, MAX_BACKOFF, STOP_GRACE, lineage, mirror};
use crate::archive::{Change, Manifest, Partition, Shredding, Sighting, Snapshot, Staged};
use crate::error::{Error, ErrorKind, Result};
use crate::format::{Offset, OpenTransactions, Position};
use crate::runtime::{blocking, lock};

/// Small files share a commit, up to this many.
const MAX_STAGED: usize = 64;
const MAX_BARREN: usize = 1024;
const ATTEMPTS_WITH_ONCE: u32 = 3;
const STAGING_WITH_ONCE: Duration = Duration::from_secs(10);
/// After this many mirrors in a row have failed, uploads go on without one for a while.
const MIRROR_ATTEMPTS: u32 = 3;
const MIRROR_PAUSE: Duration = Duration::from_secs(600);

enum Rest {
    None,
    /// Until then, or until the replica changes.
    For(Duration),
    UntilChanged,
    /// Until then, however the replica changes.
    StandingBy(Duration),
}

pub struct Worker {
    context: Arc<Context>,
    replica: Arc<Replica>,
    partition: Partition,
    name: String,
    snapshot: Option<Snapshot>,
    read_at: Instant,
    may_commit_at: Instant,
    /// Uploaded, and kept through a failed commit so that nothing is uploaded twice.
    pending: Vec<Change>,
    barren: Vec<Barren>,
    /// The view that `barren` was found under.
    barren_view: Arc<View>,
    resume: Option<(FileKey, Position)>,
    standby: Standby,
    /// With `once`: what was committed at the start, so that a busy broker cannot prolong the run.
    target: Option<Offset>,
    /// Whether the next upload has holes, and so must be part of a mirror.
    met_holes: bool,
    mirror_failures: u32,
    may_mirror_at: Instant,
}

impl Worker {
    /// `name` is the same for a log dir across restarts.
    pub fn new(context: Arc<Context>, replica: Arc<Replica>, name: String) -> Self {
        Self {
            partition: context.archive.partition(replica.id.clone()),
            context,
            replica,
            name,
            snapshot: None,
            read_at: Instant::now(),
            may_commit_at: Instant::now(),
            pending: Vec::new(),
            barren: Vec::new(),
            barren_view: Arc::default(),
            resume: None,
            standby: Standby::default(),
            target: None,
            met_holes: false,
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
                    sleep(self.context.archive.ambient.backoff(failures, MAX_BACKOFF)).await;
                    continue;
                }
            };
            failures = 0;
            match rest {
                Rest::None => tokio::task::yield_now().await,
                Rest::StandingBy(pause) => sleep(pause).await,
                _ if view != self.replica.view() => {}
                _ if view.settled && (once || (!view.live && view.offers.is_empty())) => return,
                Rest::For(pause) => drop(timeout(pause, changes.changed()).await),
                Rest::UntilChanged => drop(changes.changed().await),
            }
        }
    }

    async fn round(&mut self) -> Result<Rest> {
        let mut manifest = self.manifest().await?;
        let view = self.replica.view();
        let follows = |manifest: &Manifest| manifest.lineage_with(&view.known.history).is_some();
        let idle = matches!(self.next(&manifest), Next::Nothing | Next::Tail);
        // A last copy that this replica cannot upload is released once another has covered it.
        // Likewise a gap may be filled or trimmed elsewhere, and should then stop raising alarms.
        let holding =
            view.offers.iter().any(|offer| offer.live.is_none()) || !manifest.gaps.is_empty();
        let doubted = manifest.unreconciled && self.compacts(&manifest);
        if self.pending.is_empty() && (!idle || holding || doubted || follows(&manifest)) {
            manifest = self.refresh().await?;
        }
        if self.pending.is_empty() {
            let (context, replica) = (&self.context, &self.replica);
            self.pending =
                lineage::follow(context, replica, &view, &self.partition, &manifest).await?;
        }
        if self.pending.is_empty() && view.compacted && !manifest.broker_compacts {
            self.pending.push(Change::BrokerCompacts);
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
        self.stage(&manifest, leads).await?;
        self.commit().await.map(|_| Rest::None)
    }

    fn compacts(&self, manifest: &Manifest) -> bool {
        manifest.is_compacted_under(&self.context.settings.policies.of(&self.replica.id.topic))
    }

    async fn mirror(&mut self, view: &View) -> Result<()> {
        let (manifest, context) = (self.refresh().await?, self.context.clone());
        let slot = context.slots.acquire().await;
        let staged = mirror::stage(&context, &self.replica, view, &self.partition, &manifest).await;
        drop(slot);
        self.met_holes = false;
        let failure = match staged {
            Ok(change) => {
                self.pending.push(change);
                if self.commit().await? {
                    self.mirror_failures = 0;
                    return Ok(());
                }
                Error::unavailable("the archive changed meanwhile")
            }
            Err(error) if matches!(error.kind(), ErrorKind::Refused | ErrorKind::Damaged) => error,
            Err(error) => return Err(error),
        };
        self.mirror_failures += 1;
        if self.mirror_failures >= MIRROR_ATTEMPTS || failure.kind() != ErrorKind::Unavailable {
            (self.mirror_failures, self.may_mirror_at) = (0, Instant::now() + MIRROR_PAUSE);
            let error = failure.at(format_args!(
                "{}: cannot mirror the broker's cleaned log, so a deleted key may show until a sidecar can",
                self.replica.id
            ));
            tracing::error!("{error}");
            context.report(error);
        }
        Ok(())
    }

    fn poll_interval(&self) -> Duration {
        (self.context.settings.takeover_after / 4)
            .clamp(Duration::from_millis(250), Duration::from_secs(30))
    }

    async fn stand_by(&mut self, manifest: &Manifest) -> Result<Rest> {
        // A manifest that a trim created has no writer to wait for.
        let patience =
            self.context.settings.takeover_after * u32::from(!manifest.writer.is_empty());
        let patience = patience + self.context.archive.ambient.jitter(patience / 4);
        let left = self.standby.deadline(manifest, Instant::now(), patience) - Instant::now();
        if !left.is_zero() {
            return Ok(Rest::StandingBy(left.min(self.poll_interval())));
        }
        tracing::info!(partition = %self.replica.id, from = manifest.writer, "taking over");
        // Claimed before uploading, so that the other standbys start their wait again.
        self.pending.push(Change::Claim { from: manifest.writer.clone(), to: self.name.clone() });
        self.commit().await.map(|_| Rest::None)
    }

    /// The manifest as last read. The first call records the topic and the partition.
    async fn manifest(&mut self) -> Result<Arc<Manifest>> {
        if let Some(snapshot) = &self.snapshot {
            return Ok(snapshot.manifest.clone());
        }
        let shredding = match self.context.shredding(&self.replica.id.topic)? {
            Some((keys, rule)) => {
                Some(Shredding { by: rule.by.to_string(), keys: keys.prepare().await? })
            }
            None => None,
        };
        let _slot = self.context.slots.acquire().await;
        let view = self.replica.view();
        let sighting = Sighting {
            partition: self.replica.id.clone(),
            cluster_id: blocking(|| self.replica.log_dir.cluster_id())?,
            created_at: self.replica.created_at,
            live: view.live,
            shredding,
        };
        self.context.archive.register(&sighting).await?;
        let snapshot = self.partition.load_or_create(view.first_offset(), &self.name).await?;
        blocking(|| self.replica.learn(&snapshot.manifest))?;
        self.read_at = Instant::now();
        if snapshot.manifest.revision == 1 {
            self.may_commit_at = self.read_at + self.context.settings.commit_interval;
        }
        lock(&self.context.progress).partitions += 1;
        self.warn_if_kept_whole(&snapshot.manifest);
        Ok(self.snapshot.insert(snapshot).manifest.clone())
    }

    async fn refresh(&mut self) -> Result<Arc<Manifest>> {
        if let Some(snapshot) = &mut self.snapshot {
            if self.read_at.elapsed() >= Duration::from_millis(250) {
                self.partition.refresh(snapshot).await?;
                self.read_at = Instant::now();
            }
            blocking(|| self.replica.learn(&snapshot.manifest))?;
        }
        self.manifest().await
    }

    fn tail_due_in(&self, manifest: &Manifest) -> Option<Duration> {
        let since = self.replica.view().known.committed_since(manifest.next_offset)?;
        let waited = self.context.archive.ambient.now().since(since);
        Some(self.context.settings.max_lag.saturating_sub(waited))
    }

    fn next(&mut self, manifest: &Manifest) -> Next {
        let (view, settings) = (self.replica.view(), &self.context.settings);
        let same_grounds = (&view.known.history, view.settled, view.compacted)
            == (
                &self.barren_view.known.history,
                self.barren_view.settled,
                self.barren_view.compacted,
            );
        self.barren.retain(|hole| same_grounds && view.offers.contains(&hole.offer));
        self.barren_view = view.clone();
        if settings.once && view.settled {
            self.target.get_or_insert(view.known.high_watermark);
        }
        let mut wanted = manifest.wanted();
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
        let overdue = !settings.once && self.tail_due_in(manifest) == Some(Duration::ZERO);
        view.next(&wanted, &self.barren, settings.tail || overdue)
    }

    /// Uploads until a commit is allowed again.
    async fn stage(&mut self, manifest: &Manifest, leads: bool) -> Result<()> {
        // Nobody waits for a single run's early commits, and each could delay its last by a second.
        let until = self.may_commit_at + STAGING_WITH_ONCE * u32::from(self.context.settings.once);
        while self.pending.is_empty() || (self.pending.len() < MAX_STAGED && Instant::now() < until)
        {
            let view = self.replica.view();
            let next = self.next(manifest);
            if manifest.lineage_with(&view.known.history).is_some() || view != self.barren_view {
                break;
            }
            match next {
                Next::Upload { offer, offsets }
                    if leads || offsets.start < manifest.next_offset =>
                {
                    let growing = offer.committed_to < offer.end;
                    self.upload(manifest, &view, offer, offsets).await?;
                    if self.met_holes || (growing && !self.context.settings.once) {
                        break;
                    }
                }
                Next::Gap(offsets)
                    if leads && (view.rank().is_none() || !manifest.outranks(view.rank())) =>
                {
                    // A gap is a grave claim, so it must survive a second look.
                    blocking(|| self.replica.look())?;
                    if self.next(manifest) == Next::Gap(offsets.clone()) {
                        self.pending.push(Change::Gap { offsets, replica: view.rank() });
                    }
                }
                _ => break,
            }
        }
        Ok(())
    }

    async fn upload(
        &mut self,
        manifest: &Manifest,
        view: &View,
        offer: Offer,
        offsets: Range<Offset>,
    ) -> Result<()> {
        let (context, replica, partition) = (&*self.context, &*self.replica, &self.partition);
        let _slot = context.slots.acquire().await;
        let resume = self.resume.filter(|(key, _)| *key == offer.key).map(|(_, position)| position);
        let pass = Pass {
            context,
            replica,
            partition,
            manifest,
            view,
            offer: &offer,
            offsets,
            file: None,
        };
        // A mirror is made of the broker's own files, so it cannot stand in for an older pin.
        let in_log = view
            .offers
            .iter()
            .any(|other| other.live.is_some() && other.key.base <= pass.offsets.start);
        let may_mirror = in_log && self.compacts(manifest) && Instant::now() >= self.may_mirror_at;
        match pass.run(resume).await? {
            Passed::Staged { staged, .. } if staged.segment.cleaned && may_mirror => {
                self.met_holes = true
            }
            Passed::Staged { mut staged, resume } => {
                self.resume = resume.map(|position| (offer.key, position));
                staged.segment.undecided =
                    blocking(|| self.orphaned_transactions(manifest, &staged))?;
                let rank = view.rank_at(staged.segment.offsets.start);
                self.pending.push(Change::Add { staged: staged.into(), replica: rank });
            }
            Passed::Barren { mut offsets, damage } => {
                if let Some(error) = damage {
                    tracing::error!(partition = %replica.id, %error, "a local batch is damaged");
                    context.report(error);
                }
                if view.settled
                    && offer.live.is_none()
                    && offsets.start == offer.key.base
                    && offer.end <= offsets.end.min(manifest.start_offset)
                {
                    // It expired before the archive began, and can never be proved.
                    blocking(|| replica.shorten(offer.key, offer.key.base))?;
                }
                if self.barren.len() >= MAX_BARREN {
                    offsets = offer.key.base..Offset::MAX;
                }
                self.barren.push(Barren { offer, offsets });
            }
        }
        Ok(())
    }

    /// The open transactions whose markers the cleaner may have removed. It keeps a marker for
    /// as long as any record of that transaction remains, so a surviving record clears one.
    fn orphaned_transactions(&self, manifest: &Manifest, new: &Staged) -> Result<OpenTransactions> {
        let start = new.segment.offsets.start;
        let (mut open, mut at) = (OpenTransactions::default(), None);
        for change in self.pending.iter().filter(|_| new.segment.cleaned) {
            let Change::Add { staged, .. } = change else { continue };
            if at != Some(staged.segment.offsets.start) {
                open = manifest.open_before(staged.segment.offsets.start);
            }
            open.take(|producer| staged.segment.undecided.0.contains_key(&producer));
            open.close(&staged.transactions);
            open.merge(&staged.transactions.open);
            at = Some(staged.segment.offsets.end);
        }
        if at != Some(start) && new.segment.cleaned {
            open = manifest.open_before(start);
        }
        if let Some(first) = open.earliest() {
            self.replica.scan(first..start, |offer, batch| {
                if offer.live.is_some()
                    && batch.awaits_marker()
                    && open.covers(batch.producer_id, batch.base_offset)
                {
                    open.0.remove(&batch.producer_id);
                }
                if open.is_empty() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })?;
        }
        Ok(open)
    }

    /// Returns whether this is known to have changed the manifest.
    async fn commit(&mut self) -> Result<bool> {
        let Some(snapshot) = self.snapshot.as_mut().filter(|_| !self.pending.is_empty()) else {
            return Ok(false);
        };
        sleep_until(self.may_commit_at).await;
        let before = snapshot.manifest.clone();
        let result = self.partition.commit(snapshot, &self.pending).await;
        self.may_commit_at = Instant::now() + self.context.settings.commit_interval;
        let (after, written) = (snapshot.manifest.clone(), result?);
        self.read_at = Instant::now();
        let committed = std::mem::take(&mut self.pending);
        if written || !committed.iter().any(|change| change.is_fenced(&after)) {
            self.announce(&committed, &before, &after);
        }
        blocking(|| self.replica.learn(&after)).map(|()| written)
    }
}

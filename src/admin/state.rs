//! Where a process's roles sign in, so that the admin address can speak for them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::lag::{self, Lag};
use super::status::Status;
use crate::archive::Archive;
use crate::base::globs::{Rules, repartition_note};
use crate::base::{Freshness, LoadingCache};
use crate::cleanup::Policy;
use crate::offload::Offloader;
use crate::serve::groups::CommittedOffsets;
use crate::serve::tiered::ReaderProblems;

/// The bucket is read only when somebody looks, and then at most this often.
const BUCKET_AGE: Freshness = Freshness::within(Duration::from_secs(10));
const LAG_AGE: Freshness =
    Freshness { refresh_after: Duration::from_secs(30), usable_for: Duration::from_secs(600) };
/// Well within a scrape's time. The load goes on for the next.
const PATIENCE: Duration = Duration::from_secs(3);

const REREAD_PAUSE: Duration = Duration::from_secs(5);

type GroupSource = Box<dyn Fn() -> BoxFuture<'static, Vec<CommittedOffsets>> + Send + Sync>;

pub struct AdminState {
    pub stop: CancellationToken,
    pub(super) partition_metrics: bool,
    archive: OnceLock<Archive>,
    offloader: OnceLock<Offloader>,
    groups: OnceLock<(GroupSource, Rules<Policy>)>,
    readers: OnceLock<Arc<ReaderProblems>>,
    serving: AtomicBool,
    reread_at: tokio::sync::Mutex<Instant>,
    bucket: LoadingCache<(), Arc<Status>>,
    lags: LoadingCache<(), Arc<Vec<Lag>>>,
}

impl AdminState {
    pub fn new(stop: CancellationToken, partition_metrics: bool) -> Arc<Self> {
        let (bucket, lags) =
            (LoadingCache::new(u64::MAX, |_| 0), LoadingCache::new(u64::MAX, |_| 0));
        let (archive, offloader, groups, serving) = Default::default();
        Arc::new(Self {
            stop,
            partition_metrics,
            archive,
            offloader,
            groups,
            readers: OnceLock::new(),
            serving,
            reread_at: Instant::now().into(),
            bucket,
            lags,
        })
    }

    pub fn show_archive(&self, archive: &Archive) {
        self.archive.get_or_init(|| archive.clone());
    }

    pub fn show_offloader(&self, offloader: &Offloader) {
        self.offloader.get_or_init(|| offloader.clone());
    }

    pub fn show_groups(&self, source: GroupSource, policies: Rules<Policy>) {
        self.groups.get_or_init(|| (source, policies));
    }

    pub fn show_readers(&self, problems: &Arc<ReaderProblems>) {
        self.readers.get_or_init(|| problems.clone());
    }

    /// False if there is no sidecar here. Asking often costs no more requests than asking seldom.
    pub(super) async fn reread_manifests(&self) -> bool {
        let Some(offloader) = self.offloader.get() else { return false };
        let mut allowed_at = self.reread_at.lock().await;
        sleep_until(*allowed_at).await;
        offloader.reread_manifests();
        *allowed_at = Instant::now() + REREAD_PAUSE;
        true
    }

    /// For a role that needs nothing more to do its work.
    pub fn set_serving(&self) {
        self.serving.store(true, Relaxed);
    }

    /// A later outage of the store does not count, or a proxy would be cut off from live traffic.
    pub(super) fn is_ready(&self) -> bool {
        !self.stop.is_cancelled()
            && (self.serving.load(Relaxed) || self.offloader.get().is_some_and(Offloader::is_ready))
    }

    pub(super) async fn status(&self) -> Arc<Status> {
        let status = self.status_of_partitions().await;
        let readers = self.readers.get();
        let mut left_out = readers.map(|readers| readers.repartition_topics()).unwrap_or_default();
        left_out.extend(self.offloader.get().into_iter().flat_map(Offloader::repartition_topics));
        let problems = readers.map(|readers| readers.current()).unwrap_or_default();
        let mut notes = Vec::from_iter(repartition_note(&left_out));
        notes.extend(
            self.offloader.get().into_iter().flat_map(Offloader::unmatched_shredding_rules),
        );
        Arc::new(Arc::unwrap_or_clone(status).with(problems, notes))
    }

    async fn status_of_partitions(&self) -> Arc<Status> {
        let Some(archive) = self.archive.get() else {
            return Arc::new(Status::unknown(String::new(), "the process is starting"));
        };
        if let Some(offloader) = self.offloader.get() {
            return Arc::new(crate::base::blocking(|| Status::of_sidecar(archive, offloader)));
        }
        let owned = archive.clone();
        let policies = self.groups.get().map(|(_, policies)| policies.clone()).unwrap_or_default();
        let load = || async move { Status::of_bucket(&owned, &policies).await.map(Arc::new) };
        let load = self.bucket.get((), BUCKET_AGE, load);
        let trouble = match timeout(PATIENCE, load).await {
            Ok(Ok(status)) => return status,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "the bucket is still being read; look again in a moment".to_owned(),
        };
        Arc::new(Status::unknown(archive.store.url_of(""), &trouble))
    }

    pub(super) async fn lags(&self) -> Arc<Vec<Lag>> {
        let Some((archive, (source, policies))) = self.archive.get().zip(self.groups.get()) else {
            return Arc::default();
        };
        let load = || {
            let (archive, groups, policies) = (archive.clone(), source(), policies.clone());
            async move { lag::measure(&archive, &groups.await, &policies).await.map(Arc::new) }
        };
        // A failing store shows in its own metrics.
        timeout(PATIENCE / 2, self.lags.get((), LAG_AGE, load))
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or_default()
    }
}

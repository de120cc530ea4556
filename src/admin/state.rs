//! The state behind the admin address. Each role of the process registers its parts here.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::lag::{self, GroupLag};
use super::status::Status;
use crate::archive::Archive;
use crate::base::globs::{Rules, repartition_note};
use crate::base::{Freshness, LoadingCache, blocking};
use crate::cleanup::Policy;
use crate::maintain::cluster::{ClusterMaintainer, ClusterProgress};
use crate::offload::Offloader;
use crate::serve::groups::CommittedOffsets;
use crate::serve::tiered::ReaderProblems;

/// The bucket is read only when status is requested, and then at most this often.
const BUCKET_STATUS_FRESHNESS: Freshness = Freshness::within(Duration::from_secs(10));
/// While a large archive is being read again, its last status is shown, up to this age.
const MAX_STATUS_AGE: Duration = Duration::from_secs(120);
const LAG_FRESHNESS: Freshness =
    Freshness { refresh_after: Duration::from_secs(30), usable_for: Duration::from_secs(600) };
/// Well within Prometheus's scrape timeout. A slower load continues, and serves a later request.
const LOAD_TIMEOUT: Duration = Duration::from_secs(3);

const MIN_REREAD_INTERVAL: Duration = Duration::from_secs(5);

/// Reads the consumer groups' committed offsets.
type GroupSource = Box<dyn Fn() -> BoxFuture<'static, Vec<CommittedOffsets>> + Send + Sync>;

/// What one process's roles share with its admin address.
pub struct AdminState {
    /// Cancelled when the process is to stop.
    pub stop: CancellationToken,
    pub(super) partition_metrics: bool,
    archive: OnceLock<Archive>,
    offloader: OnceLock<Offloader>,
    cluster: OnceLock<Arc<ClusterMaintainer>>,
    groups: OnceLock<(GroupSource, Rules<Policy>)>,
    reader_problems: OnceLock<Arc<ReaderProblems>>,
    serving: AtomicBool,
    next_reread_at: tokio::sync::Mutex<Instant>,
    bucket_status: LoadingCache<(), (Arc<Status>, Instant)>,
    lags: LoadingCache<(), Arc<Vec<GroupLag>>>,
}

impl AdminState {
    pub fn new(stop: CancellationToken, partition_metrics: bool) -> Arc<Self> {
        Arc::new(Self {
            stop,
            partition_metrics,
            archive: OnceLock::new(),
            offloader: OnceLock::new(),
            cluster: OnceLock::new(),
            groups: OnceLock::new(),
            reader_problems: OnceLock::new(),
            serving: AtomicBool::new(false),
            next_reread_at: Instant::now().into(),
            bucket_status: LoadingCache::new(u64::MAX, |_| 0),
            lags: LoadingCache::new(u64::MAX, |_| 0),
        })
    }

    pub fn register_archive(&self, archive: &Archive) {
        self.archive.get_or_init(|| archive.clone());
    }

    pub fn register_offloader(&self, offloader: &Offloader) {
        self.offloader.get_or_init(|| offloader.clone());
    }

    pub fn register_cluster(&self, cluster: &Arc<ClusterMaintainer>) {
        self.cluster.get_or_init(|| cluster.clone());
    }

    pub(super) fn cluster_progress(&self) -> Option<ClusterProgress> {
        self.cluster.get().map(|cluster| cluster.progress())
    }

    pub fn register_groups(&self, source: GroupSource, policies: Rules<Policy>) {
        self.groups.get_or_init(|| (source, policies));
    }

    pub fn register_reader_problems(&self, problems: &Arc<ReaderProblems>) {
        self.reader_problems.get_or_init(|| problems.clone());
    }

    /// Makes the sidecar read its manifests again, or returns false if this process has no sidecar.
    /// Calls are spaced out, which limits the requests to the store that they cause.
    pub(super) async fn reread_manifests(&self) -> bool {
        let Some(offloader) = self.offloader.get() else { return false };
        let mut allowed_at = self.next_reread_at.lock().await;
        sleep_until(*allowed_at).await;
        offloader.reread_manifests();
        *allowed_at = Instant::now() + MIN_REREAD_INTERVAL;
        true
    }

    /// Marks the process as ready. A server or maintainer calls this once it has started.
    pub fn set_serving(&self) {
        self.serving.store(true, Relaxed);
    }

    /// Stays true if the store fails after the start. Otherwise a load balancer would cut a proxy
    /// off from live traffic.
    pub(super) fn is_ready(&self) -> bool {
        !self.stop.is_cancelled()
            && (self.serving.load(Relaxed) || self.offloader.get().is_some_and(Offloader::is_ready))
    }

    pub(super) async fn status(&self) -> Arc<Status> {
        let status = self.status_of_partitions().await;
        let reader_problems = self.reader_problems.get();
        let mut skipped_topics =
            reader_problems.map(|it| it.repartition_topics()).unwrap_or_default();
        skipped_topics
            .extend(self.offloader.get().into_iter().flat_map(Offloader::repartition_topics));
        let mut problems = reader_problems.map(|it| it.current()).unwrap_or_default();
        problems
            .extend(self.cluster_progress().into_iter().flat_map(|it| it.problems.into_values()));
        let mut notes = Vec::from_iter(repartition_note(&skipped_topics));
        notes.extend(
            self.offloader.get().into_iter().flat_map(Offloader::unmatched_shredding_rules),
        );
        Arc::new(Arc::unwrap_or_clone(status).with_problems_and_notes(problems, notes))
    }

    async fn status_of_partitions(&self) -> Arc<Status> {
        let Some(archive) = self.archive.get() else {
            return Arc::new(Status::unknown(String::new(), "the process is starting"));
        };
        if let Some(offloader) = self.offloader.get() {
            return Arc::new(blocking(|| Status::of_sidecar(archive, offloader)));
        }
        let owned = archive.clone();
        let policies = self.groups.get().map(|(_, policies)| policies.clone()).unwrap_or_default();
        let cluster = self.cluster.get().cloned();
        let load = || async move {
            let status = match cluster {
                Some(cluster) => Status::of_cluster(&cluster).await?,
                None => Status::of_bucket(&owned, &policies).await?,
            };
            Ok((Arc::new(status), Instant::now()))
        };
        let load = self.bucket_status.get((), BUCKET_STATUS_FRESHNESS, load);
        let loaded = timeout(LOAD_TIMEOUT, load).await;
        let earlier = self.bucket_status.peek(&()).filter(|(_, at)| at.elapsed() < MAX_STATUS_AGE);
        let problem = match (loaded, earlier) {
            (Ok(Ok((status, _))), _) => return status,
            (Ok(Err(error)), _) => error.to_string(),
            (Err(_), Some((status, at))) => {
                let note = format!(
                    "this is {} seconds old, and is being read again",
                    at.elapsed().as_secs()
                );
                return Arc::new(
                    Arc::unwrap_or_clone(status).with_problems_and_notes(Vec::new(), vec![note]),
                );
            }
            (Err(_), None) => "the bucket is still being read; look again in a moment".to_owned(),
        };
        Arc::new(Status::unknown(archive.store.url_of(""), &problem))
    }

    pub(super) async fn lags(&self) -> Arc<Vec<GroupLag>> {
        let Some((archive, (source, policies))) = self.archive.get().zip(self.groups.get()) else {
            return Arc::default();
        };
        let load = || {
            let archive = archive.clone();
            let groups = source();
            let policies = policies.clone();
            async move { lag::measure(&archive, &groups.await, &policies).await.map(Arc::new) }
        };
        // Errors are dropped here, because the store's own metrics show them.
        timeout(LOAD_TIMEOUT / 2, self.lags.get((), LAG_FRESHNESS, load))
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or_default()
    }
}

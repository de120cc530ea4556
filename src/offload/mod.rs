//! The offloader: decides which of a source's records are safe to archive, and uploads them.
//!
//! A source keeps every `Replica`'s view current, whatever the store is doing. A sidecar's source is
//! its broker's `log_dir`s, where it also pins files. The other source is a whole `cluster`, read
//! over the protocol. An `Uploader` for each replica turns the view into uploads and commits.

mod cleanup_policies;
mod cluster;
mod committed;
mod gauges;
mod log_dir;
mod plan;
mod replica;
mod settings;
mod status;
mod uploader;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

pub use cluster::{OffloadPace, RetentionRisk};
pub use log_dir::check::check_log_dir;
pub use log_dir::discovery::{FoundLogDir, PARENT, check_outside};
pub use settings::{ClusterSource, FreeSpace, Settings};
pub use status::ReplicaStatus;
pub use uploader::continuity::is_same_batch;

use self::cleanup_policies::CleanupPolicies;
use self::cluster::Peers;
use self::replica::Replica;
use crate::archive::{Archive, LIVENESS_INTERVAL, Uploads};
use crate::base::{Disk, Error, ErrorKind, Result, TopicName, lock};
use crate::shred::{self, KeyStore};

const MAX_BACKOFF: Duration = Duration::from_secs(15);
/// How long a shutdown waits for the last commits, and then again to abort unfinished uploads.
const STOP_GRACE: Duration = Duration::from_secs(3);
const MAX_PROBLEMS: usize = 100;
/// How many uploaders may be in their first round at once.
const MAX_STARTING: usize = 256;

/// What a run has done so far.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    pub partitions: u64,
    pub segments: u64,
    pub bytes: u64,
    /// Read from the source, and perhaps not yet listed in a manifest.
    pub read_bytes: u64,
    /// An estimate of the committed bytes that the archive lacks, for each log dir or cluster.
    pub backlog: BTreeMap<String, u64>,
    /// The gaps, damage and failures that the run met, up to `MAX_PROBLEMS`.
    pub problems: Vec<Error>,
}

/// What all sources and uploaders share.
struct OffloadContext {
    archive: Archive,
    /// The subjects' keys, if shredding is configured.
    keys: Option<Arc<KeyStore>>,
    disk: Arc<dyn Disk>,
    settings: Settings,
    uploads: Arc<Uploads>,
    /// Limits parallel uploads. Permits are granted in order and held for one segment, so a large
    /// backlog cannot starve other partitions.
    upload_permits: Arc<Semaphore>,
    /// Keeps thousands of uploaders from all using a first round's memory at once.
    starting: Semaphore,
    /// Used as a latch: it is cancelled once the store has passed its probe.
    store_ready: CancellationToken,
    progress: Mutex<Progress>,
    replicas: Mutex<Vec<Weak<dyn Replica>>>,
    /// The other offloaders that read the same cluster. `None` for a sidecar.
    peers: Option<Peers>,
    cleanup_policies: CleanupPolicies,
    /// Topics seen on a log dir whose names mark them as Kafka Streams repartition topics.
    repartition_topics: Mutex<BTreeSet<TopicName>>,
    /// The current warnings for the status page, keyed by what each is about.
    warnings: Mutex<BTreeMap<String, String>>,
}

impl OffloadContext {
    /// Sets the warning under `key`, or clears it if `message` is `None`. Returns whether that
    /// changed it.
    fn set_warning(&self, key: String, message: Option<impl ToString>) -> bool {
        let message = message.map(|it| it.to_string());
        let earlier = match message.clone() {
            Some(message) => lock(&self.warnings).insert(key, message),
            None => lock(&self.warnings).remove(&key),
        };
        earlier != message
    }

    /// Shows `replica` in status, until `unfollow`.
    fn follow(&self, replica: Arc<dyn Replica>) {
        lock(&self.replicas).push(Arc::downgrade(&replica));
    }

    fn unfollow(&self, replica: &dyn Replica) {
        lock(&self.replicas).retain(|other| !std::ptr::addr_eq(other.as_ptr(), replica));
    }

    fn replicas(&self) -> Vec<Arc<dyn Replica>> {
        lock(&self.replicas).iter().filter_map(Weak::upgrade).collect()
    }

    /// The keys and the rule to seal `topic` with. `None` if the topic is not shredded.
    fn shredding(&self, topic: &TopicName) -> Result<Option<(&Arc<KeyStore>, shred::ShredRule)>> {
        let keys = self.keys.as_ref().ok_or_else(|| Error::usage("shred_by needs a [shred] table"));
        let choice = shred::ShredChoice::of(topic, &self.settings.shredding)?;
        choice.rule().map(|rule| Ok((keys?, rule))).transpose()
    }

    /// Adds `problem` to the run's summary, unless the same message is already there.
    fn report(&self, problem: Error) {
        let problems = &mut lock(&self.progress).problems;
        let is_repeat = problems.iter().any(|earlier| earlier.to_string() == problem.to_string());
        if !is_repeat && problems.len() < MAX_PROBLEMS {
            problems.push(problem);
        }
    }
}

/// The role that uploads. Clones refer to the same offloader.
#[derive(Clone)]
pub struct Offloader(Arc<OffloadContext>);

impl Offloader {
    pub fn new(
        archive: Archive,
        keys: Option<Arc<KeyStore>>,
        disk: Arc<dyn Disk>,
        settings: Settings,
    ) -> Result<Self> {
        let uploads = match settings.uses_data_dir {
            true => Uploads::open(
                archive.clone(),
                &settings.uploads,
                disk.clone(),
                settings.data_dir.join("uploads"),
            )?,
            false => Uploads::without_journal(archive.clone(), &settings.uploads),
        };
        Ok(Self(Arc::new(OffloadContext {
            uploads,
            upload_permits: Semaphore::new(settings.parallel_partitions.max(1)).into(),
            starting: Semaphore::new(MAX_STARTING.max(settings.parallel_partitions)),
            store_ready: CancellationToken::new(),
            progress: Mutex::default(),
            replicas: Mutex::default(),
            peers: settings.cluster.is_some().then(|| Peers::new(&archive, &settings)),
            cleanup_policies: CleanupPolicies::new(&archive),
            repartition_topics: Mutex::default(),
            warnings: Mutex::new(
                [("start".into(), "uploads have not begun; the log says why".into())].into(),
            ),
            archive,
            keys,
            disk,
            settings,
        })))
    }

    /// A new offloader with the same settings, which catches up and then returns. With `tail`, it
    /// also uploads the committed part of each active segment.
    pub fn once(&self, tail: bool) -> Result<Self> {
        let OffloadContext { archive, keys, disk, settings, .. } = &*self.0;
        let settings = Settings { once: true, tail, ..settings.clone() };
        Self::new(archive.clone(), keys.clone(), disk.clone(), settings)
    }

    pub fn progress(&self) -> Progress {
        lock(&self.0.progress).clone()
    }

    /// Makes every uploader read its manifest again. An idle uploader would not otherwise notice a
    /// repair.
    pub fn reread_manifests(&self) {
        self.0.replicas().iter().for_each(|replica| replica.shared().mark_stale());
    }

    /// Shows `error` on the status page until `run` is next called.
    pub fn show_error_in_status(&self, error: &Error) {
        self.0.set_warning("start".into(), Some(error));
    }

    /// Runs until `stop`, or with `once` until it has caught up.
    pub async fn run(&self, stop: CancellationToken) -> Result<()> {
        self.0.set_warning("start".into(), None::<Error>);
        let source = async {
            match self.0.settings.cluster.as_ref().zip(self.0.peers.as_ref()) {
                Some((source, peers)) => cluster::run(&self.0, source, peers, stop).await,
                None => log_dir::discovery::run(self.0.clone(), stop).await,
            }
        };
        let result = tokio::select! {
            biased;
            error = self.probe_store_and_abort_uploads() => Err(error),
            error = self.check_keys() => Err(error),
            never = self.answer_adoptions() => match never {},
            result = source => result,
        };
        if let Ok(Err(error)) = timeout(STOP_GRACE, self.0.uploads.abort_abandoned()).await {
            tracing::warn!(%error, "the next start will abort the unfinished uploads");
        }
        result
    }

    /// Returns only if the key store is unsupported. Any other failure of the key store delays only
    /// the shredded topics.
    async fn check_keys(&self) -> Error {
        if let Some(keys) = &self.0.keys
            && let Err(error) = keys.prepare().await
            && error.kind() == ErrorKind::Unsupported
        {
            return error;
        }
        std::future::pending().await
    }

    /// While records are pending, tells any `restore --adopt` that this cluster is alive.
    async fn answer_adoptions(&self) -> Infallible {
        let OffloadContext { archive, settings, store_ready, .. } = &*self.0;
        store_ready.cancelled().await;
        loop {
            sleep(LIVENESS_INTERVAL).await;
            let waiting =
                self.0.replicas().into_iter().find(|it| it.gauges().waiting_since.is_some());
            let log_dir = waiting.map(|replica| {
                replica.log_dir().map_or(cluster::PLACE.to_owned(), |dir| dir.display().to_string())
            });
            // An embedded log's archive cannot be adopted.
            if let Some(log_dir) = log_dir.filter(|_| settings.only_writer.is_none())
                && let Err(error) = archive.answer_liveness(&log_dir).await
            {
                tracing::debug!(%error, "cannot look for an adoption's question");
            }
        }
    }

    /// Probes the store, then keeps aborting abandoned uploads. Returns only if the probe fails in
    /// a way that a retry cannot fix, or fails at all with `once`.
    async fn probe_store_and_abort_uploads(&self) -> Error {
        let OffloadContext { archive, settings, uploads, store_ready, .. } = &*self.0;
        let mut failures = 0;
        let prepare = async || {
            archive.prepare_for_writing().await?;
            archive.key_for_writing().await
        };
        while let Err(error) = prepare().await {
            if settings.once || matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Usage) {
                return error;
            }
            tracing::warn!(%error, "cannot use the store yet; will try again");
            self.0.set_warning("store".into(), Some(&error));
            failures += 1;
            sleep(archive.system.backoff(failures, MAX_BACKOFF)).await;
        }
        self.0.set_warning("store".into(), None::<Error>);
        store_ready.cancel();
        loop {
            if let Err(error) = uploads.abort_abandoned().await {
                tracing::warn!(%error, "cannot abort an unfinished upload yet");
            }
            sleep(Duration::from_secs(5)).await;
        }
    }
}

#[cfg(test)]
mod tests;

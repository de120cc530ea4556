//! The sidecar: watch a broker's log dirs, decide what is safe, pin it, and upload it.
//!
//! A scanner for each log dir keeps every `Replica`'s pins and view current, whatever the store
//! is doing. A worker for each replica turns that view into uploads and commits.

mod log_dir;
mod plan;
mod settings;
mod status;
mod uploader;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

pub use log_dir::scanner::check_log_dir;
pub use settings::{FreeSpace, Settings};
pub use status::ReplicaStatus;
pub use uploader::continuity::is_same_batch;

use self::log_dir::replica::Replica;
use self::log_dir::scanner::Scanner;
use crate::archive::{Archive, Uploads};
use crate::base::{Disk, Error, ErrorKind, Result, TopicName, blocking, lock};
use crate::log::MetadataLog;
use crate::shred::{self, Keys};

const MAX_BACKOFF: Duration = Duration::from_secs(15);
/// How long a stop waits for last commits, and then for aborts.
const STOP_GRACE: Duration = Duration::from_secs(3);
const MAX_PROBLEMS: usize = 100;
const MAX_STARTING: usize = 256;

/// What a run has done so far.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    pub partitions: u64,
    pub segments: u64,
    pub bytes: u64,
    /// Read from disk, and perhaps not yet committed.
    pub read_bytes: u64,
    /// An estimate of the committed bytes that the archive lacks, for each log dir.
    pub backlog: Vec<u64>,
    /// The first of the gaps, damage and failures that it met.
    pub problems: Vec<Error>,
}

/// What all scanners and workers share.
struct Context {
    archive: Archive,
    keys: Option<Arc<Keys>>,
    disk: Arc<dyn Disk>,
    settings: Settings,
    uploads: Arc<Uploads>,
    /// First come, first served and held for one segment, so a backfill starves nobody.
    slots: Semaphore,
    /// Keeps thousands of workers from all holding a first round's memory at once.
    starting: Semaphore,
    /// Fires once the store has passed its probe.
    store_ready: CancellationToken,
    progress: Mutex<Progress>,
    replicas: Mutex<Vec<Weak<Replica>>>,
    metadata_logs: Mutex<Vec<MetadataLog>>,
    repartition_topics: Mutex<BTreeSet<TopicName>>,
    /// A message for each place that is in trouble now.
    troubles: Mutex<BTreeMap<String, String>>,
}

impl Context {
    fn set_trouble(&self, place: String, message: Option<impl ToString>) {
        match message {
            Some(message) => lock(&self.troubles).insert(place, message.to_string()),
            None => lock(&self.troubles).remove(&place),
        };
    }

    fn shredding(&self, topic: &TopicName) -> Result<Option<(&Arc<Keys>, shred::Rule)>> {
        let keys = self.keys.as_ref().ok_or_else(|| Error::usage("shred_by needs a [shred] table"));
        let choice = shred::ShredChoice::of(topic, &self.settings.shredding)?;
        choice.rule().map(|rule| Ok((keys?, rule))).transpose()
    }

    /// Whether the topic's own `cleanup.policy` includes compaction, if a log dir tells.
    fn topic_compacts(&self, topic: &TopicName) -> Option<bool> {
        let ask = |log: &mut MetadataLog| {
            // The cleaner's checkpoint still tells, later. That only compacts less.
            let found = log.compacts(topic);
            found
                .inspect_err(|error| tracing::debug!(%error, "cannot read the metadata log"))
                .ok()?
        };
        blocking(|| lock(&self.metadata_logs).iter_mut().find_map(ask))
    }

    fn report(&self, problem: Error) {
        let problems = &mut lock(&self.progress).problems;
        let known = problems.iter().any(|known| known.to_string() == problem.to_string());
        if !known && problems.len() < MAX_PROBLEMS {
            problems.push(problem);
        }
    }
}

#[derive(Clone)]
pub struct Offloader(Arc<Context>);

impl Offloader {
    pub fn new(
        archive: Archive,
        keys: Option<Arc<Keys>>,
        disk: Arc<dyn Disk>,
        settings: Settings,
    ) -> Result<Self> {
        let journal = settings.data_dir.join("uploads");
        let metadata_logs = settings.log_dirs.iter().map(|dir| MetadataLog::new(disk.clone(), dir));
        Ok(Self(Arc::new(Context {
            uploads: Uploads::open(archive.clone(), &settings.uploads, disk.clone(), journal)?,
            slots: Semaphore::new(settings.parallel_partitions.max(1)),
            starting: Semaphore::new(MAX_STARTING.max(settings.parallel_partitions)),
            store_ready: CancellationToken::new(),
            progress: Mutex::new(Progress {
                backlog: vec![0; settings.log_dirs.len()],
                ..Progress::default()
            }),
            replicas: Mutex::default(),
            metadata_logs: Mutex::new(metadata_logs.collect()),
            repartition_topics: Mutex::default(),
            troubles: Mutex::new(
                [("start".into(), "uploads have not begun; the log says why".into())].into(),
            ),
            archive,
            keys,
            disk,
            settings,
        })))
    }

    /// The same offloader, set to catch up and end. With `tail` it includes the active segments.
    pub fn once(&self, tail: bool) -> Result<Self> {
        let Context { archive, keys, disk, settings, .. } = &*self.0;
        let settings = Settings { once: true, tail, ..settings.clone() };
        Self::new(archive.clone(), keys.clone(), disk.clone(), settings)
    }

    pub fn progress(&self) -> Progress {
        lock(&self.0.progress).clone()
    }

    /// An idle partition's manifest is not read again otherwise, so this is how it hears of a repair.
    pub fn reread_manifests(&self) {
        let replicas: Vec<_> = lock(&self.0.replicas).iter().filter_map(Weak::upgrade).collect();
        replicas.iter().for_each(|replica| replica.mark_stale());
    }

    /// Shows in status for as long as the process lives.
    pub fn note_trouble(&self, error: &Error) {
        self.0.set_trouble("start".into(), Some(error));
    }

    /// Runs until `stop`, or with `once` until it has caught up.
    pub async fn run(&self, stop: CancellationToken) -> Result<()> {
        self.0.set_trouble("start".into(), None::<Error>);
        let mut scanners = JoinSet::new();
        for number in 0..self.0.settings.log_dirs.len() {
            scanners.spawn(blocking(|| Scanner::open(self.0.clone(), number))?.run(stop.clone()));
        }
        let scan = async {
            while let Some(ended) = scanners.join_next().await {
                ended??;
            }
            Ok(())
        };
        let result = tokio::select! {
            biased;
            error = self.tend_store() => Err(error),
            error = self.check_keys() => Err(error),
            result = scan => result,
        };
        scanners.shutdown().await;
        if let Ok(Err(error)) = timeout(STOP_GRACE, self.0.uploads.abort_abandoned()).await {
            tracing::warn!(%error, "the next start will abort the unfinished uploads");
        }
        result
    }

    /// Returns only if the key store is unfit. Other trouble with it holds up only sealed topics.
    async fn check_keys(&self) -> Error {
        if let Some(keys) = &self.0.keys
            && let Err(error) = keys.prepare().await
            && error.kind() == ErrorKind::Unsupported
        {
            return error;
        }
        std::future::pending().await
    }

    /// Probes the store, then aborts failed uploads. Returns only an error that time cannot heal.
    async fn tend_store(&self) -> Error {
        let Context { archive, settings, uploads, store_ready, .. } = &*self.0;
        let mut failures = 0;
        while let Err(error) = archive.prepare_for_writing().await {
            if settings.once || matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Usage) {
                return error;
            }
            tracing::warn!(%error, "cannot use the store yet; pinning meanwhile");
            self.0.set_trouble("store".into(), Some(&error));
            failures += 1;
            sleep(archive.system.backoff(failures, MAX_BACKOFF)).await;
        }
        self.0.set_trouble("store".into(), None::<Error>);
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

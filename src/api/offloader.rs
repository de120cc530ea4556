//! Running the sidecar inside a program.

use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::Config;
use crate::admin::{Status, StatusRow};
use crate::app::{SMALL_CACHE, lock_data_dir, open_archive, open_offloader};
use crate::archive::Archive;
use crate::base::{Error, Result, blocking, lock};
use crate::format::Offset;
use crate::offload;

/// What `frostline offload` runs.
pub struct Offloader {
    monitor: OffloadMonitor,
    _data_dir_lock: Option<File>,
}

/// How far [`Offloader::run_once`] uploads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UpTo {
    /// The segments that the broker has closed, like `frostline offload --once`.
    ClosedSegments,
    /// Every committed record, like `frostline offload --once --tail`.
    HighWatermark,
}

/// What one [`Offloader::run_once`] uploaded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OffloadSummary {
    /// How many partitions the run covered.
    pub partitions: u64,
    /// How many segments the run added to the archive.
    pub segments: u64,
    /// The total size of those segments.
    pub bytes: u64,
}

impl Offloader {
    /// The config must set `store` and either `offload.log_dirs`, or `offload.from_cluster` with a
    /// `[cluster]` table. Locks the data directory against other processes, if it uses one.
    pub fn new(config: &Config) -> Result<Self> {
        let settings = config.0.offload()?;
        let lock = lock_data_dir(&settings)?;
        let archive = open_archive(&config.0, SMALL_CACHE)?;
        let offloader = Arc::new(Mutex::new(open_offloader(&config.0, &archive, settings)?));
        Ok(Self { monitor: OffloadMonitor { archive, offloader }, _data_dir_lock: lock })
    }

    /// A handle that reports this offloader's status while it runs.
    pub fn monitor(&self) -> OffloadMonitor {
        self.monitor.clone()
    }

    /// Runs until `stop` completes, and then commits what is already uploaded.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<()> {
        let offloader = self.monitor.offloader();
        let token = CancellationToken::new();
        let mut run = std::pin::pin!(offloader.run(token.clone()));
        tokio::select! {
            result = &mut run => return result,
            () = stop => token.cancel(),
        }
        run.await
    }

    /// Uploads as far as `up_to`, without standing by for other sidecars, and returns.
    ///
    /// If it meets a gap, damage or a failure, it still does what it can for the other partitions,
    /// and then returns the first such problem.
    pub async fn run_once(self, up_to: UpTo) -> Result<OffloadSummary> {
        let offloader = blocking(|| self.monitor.offloader().once(up_to == UpTo::HighWatermark))?;
        *lock(&self.monitor.offloader) = offloader.clone();
        offloader.run(CancellationToken::new()).await?;
        let offload::Progress { partitions, segments, bytes, problems, .. } = offloader.progress();
        let first_problem: Option<Error> = problems.into_iter().next();
        first_problem.map_or(Ok(OffloadSummary { partitions, segments, bytes }), Err)
    }
}

impl Drop for Offloader {
    /// A monitor can outlive its offloader, and must not report a stopped offloader as healthy.
    fn drop(&mut self) {
        self.monitor
            .offloader()
            .show_error_in_status(&Error::unavailable("the offloader has stopped"));
    }
}

/// Reports an [`Offloader`]'s status. It can be cloned, and sent to other tasks.
#[derive(Clone)]
pub struct OffloadMonitor {
    archive: Archive,
    offloader: Arc<Mutex<offload::Offloader>>,
}

/// What `frostline status` shows for a sidecar.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OffloadStatus {
    /// Whether the offloader is running, and neither it nor any partition has a problem.
    pub healthy: bool,
    /// The problems that belong to no single partition.
    pub problems: Vec<String>,
    /// Partitions with problems come first.
    pub partitions: Vec<PartitionStatus>,
}

/// One partition in an [`OffloadStatus`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PartitionStatus {
    /// The topic's name.
    pub topic: String,
    /// The partition's number.
    pub partition: i32,
    /// The archive's offsets, gaps included. `None` until its manifest has been read.
    pub archived: Option<Range<Offset>>,
    /// Offsets that the archive has lost.
    pub gaps: Vec<Range<Offset>>,
    /// Offsets that are committed, and not archived yet.
    pub pending: Vec<Range<Offset>>,
    /// An estimate of the size of `pending`.
    pub unarchived_bytes: u64,
    /// How long the oldest pending record has waited.
    pub oldest_unarchived: Duration,
    /// The partition's problems. Each message says what to do.
    pub problems: Vec<String>,
}

impl OffloadMonitor {
    /// Answers from memory, so it works while the store is down.
    pub fn status(&self) -> OffloadStatus {
        let Status { healthy, problems, partitions, .. } =
            blocking(|| Status::of_sidecar(&self.archive, &self.offloader()));
        OffloadStatus {
            healthy,
            problems,
            partitions: partitions.into_iter().map(partition_status).collect(),
        }
    }

    fn offloader(&self) -> offload::Offloader {
        lock(&self.offloader).clone()
    }
}

fn partition_status(row: StatusRow) -> PartitionStatus {
    let range = |(first, next)| first..next;
    PartitionStatus {
        topic: row.topic,
        partition: row.partition.0,
        archived: row.archived.map(range),
        gaps: row.gaps.into_iter().map(range).collect(),
        pending: row.pending.into_iter().map(range).collect(),
        unarchived_bytes: row.unarchived_bytes,
        oldest_unarchived: Duration::from_secs(row.oldest_unarchived_seconds),
        problems: row.problems,
    }
}

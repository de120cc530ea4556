//! The offloader's settings.

use std::path::PathBuf;
use std::time::Duration;

use crate::archive::UploadSettings;
use crate::base::Space;
use crate::base::globs::{Rules, TopicFilter};
use crate::cleanup::Policy;
use crate::{client, shred};

#[derive(Clone, Debug)]
pub struct Settings {
    /// Paths or globs. Empty if the records come from `cluster`.
    pub log_dirs: Vec<PathBuf>,
    pub cluster: Option<ClusterSource>,
    /// One for each of `log_dirs`, on the same filesystem. If empty, pins go under `data_dir`.
    pub pin_dirs: Vec<PathBuf>,
    pub data_dir: PathBuf,
    /// False if nothing is to be written to `data_dir`, which a cluster's offloader can do without.
    pub uses_data_dir: bool,
    pub topics: TopicFilter,
    pub policies: Rules<Policy>,
    pub shredding: Rules<shred::ShredChoice>,
    /// Catch up without standing by, then return.
    pub once: bool,
    /// Upload the committed part of the active segment without waiting for `max_lag`.
    pub tail: bool,
    /// Treat every record as committed. Only for a log dir that no broker is running on.
    pub assume_committed: bool,
    /// How long a committed record may wait for its segment to roll before it is uploaded anyway.
    pub max_lag: Duration,
    /// How long the writer may make no progress before a standby takes over.
    pub takeover_after: Duration,
    /// Between scans of a log dir, or between reads of a cluster's topics and their configs.
    pub rescan_interval: Duration,
    /// How often the high-watermark checkpoint is polled.
    pub poll_interval: Duration,
    /// How long uploads are gathered for one commit. On a store that limits rewrites, it is also
    /// the least time between two writes of one manifest.
    pub commit_interval: Duration,
    /// Whether to use file events as well as rescans.
    pub watch: bool,
    /// For each log dir, the most bytes that pins may keep of files that the broker has deleted.
    pub pin_limit: Option<u64>,
    pub min_free_space: FreeSpace,
    /// Set for the embedded log: the only writer that its manifests may have. Also means that the
    /// checkpoints are exact.
    pub only_writer: Option<String>,
    /// For `repair`: fill gaps and nothing else.
    pub only_gaps: bool,
    pub parallel_partitions: usize,
    pub uploads: UploadSettings,
}

/// How records are read from a cluster's brokers, over the protocol.
#[derive(Clone, Debug)]
pub struct ClusterSource {
    pub client: client::Settings,
    /// Replicas on brokers with this `broker.rack` are preferred.
    pub rack: Option<String>,
    /// A partition is uploaded once about this many bytes are pending, and in segments of this size.
    pub segment_size: u64,
    pub fetch_bytes_per_second: Option<u64>,
    /// How often the leaders are asked for their high watermarks.
    pub poll_interval: Duration,
}

impl ClusterSource {
    pub const SEGMENT_SIZE: u64 = 128 << 20;

    pub fn new(client: client::Settings) -> Self {
        Self {
            client,
            rack: None,
            segment_size: Self::SEGMENT_SIZE,
            fetch_bytes_per_second: None,
            poll_interval: Duration::from_secs(2),
        }
    }
}

/// What pins must leave free of a log dir's disk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FreeSpace {
    Bytes(u64),
    Percent(f64),
}

impl FreeSpace {
    pub const DEFAULT: Self = Self::Percent(5.0);

    pub fn bytes_of(self, disk: Space) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (disk.total as f64 * percent / 100.0) as u64,
        }
    }
}

impl Settings {
    /// How many bytes pins may keep in all, given that they keep `pinned` now.
    pub fn pin_budget(&self, disk: Space, pinned: u64) -> u64 {
        let floor = self.min_free_space.bytes_of(disk);
        let budget = pinned.saturating_add(disk.free).saturating_sub(floor);
        budget.min(self.pin_limit.unwrap_or(u64::MAX))
    }

    pub fn new(log_dirs: Vec<PathBuf>, data_dir: PathBuf) -> Self {
        Self {
            log_dirs,
            cluster: None,
            pin_dirs: Vec::new(),
            data_dir,
            uses_data_dir: true,
            topics: TopicFilter::default(),
            policies: Rules::default(),
            shredding: Rules::default(),
            once: false,
            tail: false,
            assume_committed: false,
            max_lag: Duration::from_secs(600),
            takeover_after: Duration::from_secs(120),
            rescan_interval: Duration::from_secs(30),
            poll_interval: Duration::from_millis(250),
            commit_interval: Duration::from_secs(1),
            watch: true,
            pin_limit: None,
            min_free_space: FreeSpace::DEFAULT,
            only_writer: None,
            only_gaps: false,
            parallel_partitions: 4,
            uploads: UploadSettings::default(),
        }
    }

    /// How long a committed record can wait in a healthy system, with a minute for its upload.
    pub fn longest_wait(&self) -> Duration {
        self.max_lag + self.takeover_after / 4 * 5 + Duration::from_secs(60)
    }
}

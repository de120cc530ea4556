//! The part of maintenance that needs a login: eviction, and saving the cluster's metadata. It also
//! supplies the status of the whole cluster.
//!
//! A round of eviction has four steps. `survey` compares the brokers' logs with the manifests, and
//! `plan` decides what may go. `read_back` proves that the bucket has it. `delete` checks the leader
//! once more, and sends DeleteRecords. No step depends on another process, so any number of
//! maintainers may run at once.

mod backlog;
mod broker_logs;
mod delete;
mod evict;
mod hold;
mod plan;
mod read_back;
mod save;
mod survey;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use metrics::counter;
use tokio::time::sleep;

pub use self::backlog::Backlog;
pub use self::broker_logs::BrokerDisk;
pub use self::evict::EvictionReport;
pub use self::hold::Hold;
pub use self::read_back::ReadBack;
pub use self::survey::PartitionSurvey;
use crate::archive::Archive;
use crate::base::globs::{Rules, TopicFilter};
use crate::base::{ErrorKind, Result, Timestamp, TopicName, lock};
use crate::cleanup::Policy;
use crate::client::{BrokerCleanup, Client, TopicPartition};
use crate::offload::{OffloadPace, RetentionRisk};
use crate::shred::KeyStore;

#[derive(Clone, Debug)]
pub struct ClusterSettings {
    pub policies: Rules<Policy>,
    /// The topics that sidecars are meant to archive. No other topic is evicted.
    pub topics: TopicFilter,
    /// A record that waits longer than this shows that no sidecar is archiving its partition.
    pub longest_wait: Duration,
    /// The size of the segments that an offloader makes of fetched records.
    pub segment_size: u64,
    /// The pause between rounds of eviction.
    pub interval: Duration,
    /// The pause between saves of the cluster's metadata.
    pub metadata_interval: Duration,
    pub read_back: ReadBack,
    pub dry_run: bool,
}

impl ClusterSettings {
    /// How the brokers could remove the topic's records before an offloader without pins has them.
    pub fn retention_risk(
        &self,
        topic: &TopicName,
        cleanup: &BrokerCleanup,
    ) -> Option<RetentionRisk> {
        let pace = OffloadPace {
            longest_wait: self.longest_wait,
            segment_size: self.segment_size,
            bytes_per_second: 0.0,
        };
        RetentionRisk::of(cleanup, &self.policies.of(topic), pace)
    }
}

/// Works on one cluster and its archive.
pub struct ClusterMaintainer {
    pub client: Arc<Client>,
    pub archive: Archive,
    pub settings: ClusterSettings,
    /// Without these, no record of a shredded topic is evicted.
    keys: Option<Arc<KeyStore>>,
    progress: Mutex<ClusterProgress>,
}

/// What the latest rounds found, for status and metrics.
#[derive(Clone, Default)]
pub struct ClusterProgress {
    /// `None` until `run` is called.
    pub started_at: Option<Timestamp>,
    /// When a round of eviction last reached both the cluster and the archive.
    pub evicted_at: Option<Timestamp>,
    /// When each kind of saved metadata was last known to be current.
    pub saved_at: BTreeMap<&'static str, Timestamp>,
    pub disks: Vec<BrokerDisk>,
    /// `None` while the cluster or the archive cannot be read.
    pub totals: Option<Totals>,
    /// The partitions whose eviction is stalled, and why.
    pub stalled: BTreeMap<TopicPartition, String>,
    /// Problems of no single partition, by the work that met them.
    pub problems: BTreeMap<&'static str, String>,
    /// When each kind of metadata was last thinned.
    thinned_at: BTreeMap<&'static str, Timestamp>,
}

/// One survey, summed over all partitions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub unarchived_bytes: u64,
    pub partitions_without_sidecar: u64,
    /// The least time until a broker's own retention deletes a record that is not archived.
    pub deletion_margin: Option<Duration>,
}

impl ClusterMaintainer {
    pub fn new(client: Arc<Client>, archive: Archive, settings: ClusterSettings) -> Self {
        Self { client, archive, settings, keys: None, progress: Mutex::default() }
    }

    pub fn with_keys(self, keys: Option<Arc<KeyStore>>) -> Self {
        Self { keys, ..self }
    }

    pub fn progress(&self) -> ClusterProgress {
        lock(&self.progress).clone()
    }

    /// Fails if the settings can never work, as when they name a proxy.
    pub async fn check_settings(&self) -> Result<()> {
        match self.client.describe(Some(&[])).await {
            Err(error) if error.kind() == ErrorKind::Usage => Err(error),
            _ => Ok(()),
        }
    }

    /// Evicts and saves for ever, unless `check_settings` fails. The two do not wait for each other.
    pub async fn run(&self) -> Result<()> {
        let system = &self.archive.system;
        lock(&self.progress).started_at = Some(system.now());
        self.check_settings().await?;
        let evict = async {
            let mut holds = BTreeMap::new();
            loop {
                let mut earlier_holds = std::mem::take(&mut holds);
                let log = |report: EvictionReport| {
                    let hold = report.hold.clone().map(|hold| (hold, report.is_stalled));
                    report.log(earlier_holds.remove(&report.partition) != hold);
                    holds.extend(hold.map(|hold| (report.partition, hold)));
                    Ok(())
                };
                let failure = self.evict(log).await.err();
                self.set_problem("eviction", failure.map(|error| format!("cannot evict: {error}")));
                sleep(system.jitter(self.settings.interval)).await;
            }
        };
        let save = async {
            loop {
                for report in self.save_metadata().await {
                    report.log();
                    let kind = report.kind;
                    let problem =
                        |error| format!("cannot save all of the cluster's {kind}: {error}");
                    self.set_problem(kind, report.failure.map(problem));
                }
                sleep(self.settings.metadata_interval).await;
            }
        };
        tokio::select! { biased; ended = evict => ended, ended = save => ended }
    }

    /// Logs and counts a problem, and shows it in status until the same work next succeeds.
    fn set_problem(&self, work: &'static str, problem: Option<String>) {
        let problems = &mut lock(&self.progress).problems;
        problems.remove(work);
        if let Some(problem) = problem {
            counter!("frostline_maintain_errors_total").increment(1);
            tracing::warn!("{problem}");
            problems.insert(work, problem);
        }
    }
}

#[cfg(test)]
mod tests;

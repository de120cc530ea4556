//! The maintainer, which goes over every partition in the bucket in rounds. Compaction and merging
//! can take hours, so they run from a separate queue and never delay retention.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use metrics::{counter, gauge};
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::Action;
use super::partition::{MaintenanceStep, NextCollection, PartitionMaintenance};
use crate::archive::{Archive, PartitionId, Topic, UploadSettings, Uploads};
use crate::base::globs::Rules;
use crate::base::{Disk, Error, ErrorKind, Result, Timestamp, TopicName, lock};
use crate::cleanup::{Merging, Policy};

const PARALLEL_PARTITIONS: usize = 8;
const REWRITE_STEPS: &[MaintenanceStep] =
    &[MaintenanceStep::Compact, MaintenanceStep::Merge, MaintenanceStep::Collect];

#[derive(Clone, Debug)]
pub struct Settings {
    pub policies: Rules<Policy>,
    /// The pause between rounds.
    pub interval: Duration,
    /// How long an object stays after it was found to be in no manifest.
    pub delete_grace: Duration,
    /// How often a partition's objects are listed when nothing suggests garbage among them.
    pub sweep_interval: Duration,
    pub merging: Merging,
    /// The most bytes that compaction's key map may take.
    pub cleaner_memory: u64,
    pub dry_run: bool,
    pub uploads: UploadSettings,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            policies: Rules::default(),
            interval: Duration::from_secs(300),
            delete_grace: Duration::from_secs(3600),
            sweep_interval: Duration::from_secs(3600),
            merging: Merging { below: 16 << 20, up_to: 128 << 20 },
            cleaner_memory: 384 << 20,
            dry_run: false,
            uploads: UploadSettings::default(),
        }
    }
}

impl Settings {
    /// A merge and its collection take about eight requests. So after a partition's newest segments
    /// have been merged, the next ones wait this long, which is six hours by default.
    pub fn tail_merge_interval(&self) -> Duration {
        self.interval.saturating_mul(72)
    }
}

/// What one round did to one partition, or the error for a topic that could not be read.
#[derive(Debug, Default)]
pub struct PartitionReport {
    pub name: String,
    pub partition: Option<PartitionId>,
    pub actions: Vec<Action>,
    pub warnings: Vec<&'static str>,
    pub errors: Vec<Error>,
    /// The archive may have missed a tombstone, so its readers wait.
    pub(super) unreconciled: bool,
    /// Compaction or merging may be due.
    pub(super) needs_rewrite: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum RewriteState {
    Queued,
    Running,
}

/// Applies retention, compacts, merges and collects, for every partition of an archive.
pub struct Maintainer {
    pub archive: Archive,
    pub(super) settings: Settings,
    pub(super) uploads: Arc<Uploads>,
    /// Held while compacting or merging, so that one partition at a time takes the memory.
    pub(super) rewrite_lock: tokio::sync::Mutex<()>,
    pub(super) next_collections: Mutex<HashMap<PartitionId, NextCollection>>,
    /// When this maintainer last merged each partition's newest segments.
    pub(super) tails_merged_at: Mutex<HashMap<PartitionId, Timestamp>>,
    /// Topics whose `topic.json` is known to have its copy.
    backed_up: Mutex<HashSet<TopicName>>,
    /// Partitions that wait for compaction and merging, or are undergoing them.
    rewrite_states: Mutex<HashMap<PartitionId, RewriteState>>,
    /// Each warning that has been logged, with its partition, so that none is logged twice.
    warned: Mutex<HashSet<(String, &'static str)>>,
}

struct PartitionJob {
    topic: Topic,
    id: PartitionId,
    report: PartitionReport,
}

impl Maintainer {
    /// `journal` is a directory that no other process uses, where unfinished uploads are recorded.
    /// Reads that directory, so async code must call this inside `blocking`.
    pub fn new(
        archive: Archive,
        disk: Arc<dyn Disk>,
        journal: PathBuf,
        settings: Settings,
    ) -> Result<Self> {
        let uploads = Uploads::open(archive.clone(), &settings.uploads, disk, journal)?;
        Ok(Self {
            archive,
            settings,
            uploads,
            rewrite_lock: Default::default(),
            next_collections: Default::default(),
            tails_merged_at: Default::default(),
            backed_up: Default::default(),
            rewrite_states: Default::default(),
            warned: Default::default(),
        })
    }

    /// Runs rounds for ever. Returns only if the store can never be used, or the rewriting task
    /// fails.
    pub async fn run(self: Arc<Self>) -> Result<()> {
        // The queue holds each partition at most once, so it needs no bound.
        let (queue, jobs) = mpsc::unbounded_channel();
        let mut rewriter =
            AbortOnDropHandle::new(tokio::spawn(self.clone().run_rewrite_queue(jobs)));
        self.record_round_time();
        loop {
            let finish = |mut job: PartitionJob| {
                let needs_rewrite = job.report.needs_rewrite;
                self.log(std::mem::replace(&mut job.report, empty_report(&job.topic, &job.id)));
                if needs_rewrite && !lock(&self.rewrite_states).contains_key(&job.id) {
                    lock(&self.rewrite_states).insert(job.id.clone(), RewriteState::Queued);
                    let _ = queue.send(job);
                }
                Ok(())
            };
            let round = async {
                let (jobs, failures) = self.list_jobs().await?;
                failures.into_iter().for_each(|report| self.log(report));
                self.expire_all(jobs, &[MaintenanceStep::Expire, MaintenanceStep::Collect], finish)
                    .await
            };
            match round.await {
                Err(error) if error.kind() == ErrorKind::Unsupported => return Err(error),
                Err(error) => {
                    counter!("frostline_maintain_errors_total").increment(1);
                    tracing::warn!(%error, "cannot maintain the archive yet");
                }
                Ok(()) => {}
            }
            tokio::select! {
                biased;
                ended = &mut rewriter => return ended.map_err(Error::from),
                () = sleep(self.archive.system.jitter(self.settings.interval)) => {}
            }
        }
    }

    async fn run_rewrite_queue(self: Arc<Self>, mut jobs: mpsc::UnboundedReceiver<PartitionJob>) {
        while let Some(job) = jobs.recv().await {
            lock(&self.rewrite_states).insert(job.id.clone(), RewriteState::Running);
            let job = self.run_steps(job, REWRITE_STEPS).await;
            lock(&self.rewrite_states).remove(&job.id);
            self.log(job.report);
        }
    }

    /// Collection skips such a partition, or it would take the objects being written for garbage.
    pub(super) fn is_being_rewritten(&self, id: &PartitionId) -> bool {
        lock(&self.rewrite_states).get(id) == Some(&RewriteState::Running)
    }

    fn log(&self, report: PartitionReport) {
        self.record_metrics(&report);
        let partition = &report.name;
        report.actions.iter().for_each(|action| tracing::info!(%partition, "{action}"));
        for warning in report.warnings {
            if lock(&self.warned).insert((partition.clone(), warning)) {
                tracing::warn!(%partition, "{warning}");
            }
        }
        for error in report.errors {
            tracing::error!(%partition, %error, "will try again");
        }
    }

    fn record_metrics(&self, report: &PartitionReport) {
        if !self.settings.dry_run {
            report.actions.iter().for_each(Action::record_metrics);
        }
        counter!("frostline_maintain_errors_total").increment(report.errors.len() as u64);
    }

    /// Runs one round, retention first, and passes each partition's report to `on_report`. A
    /// partition's failure goes in its report, and does not stop the others.
    pub async fn round(
        &self,
        mut on_report: impl FnMut(PartitionReport) -> Result<()>,
    ) -> Result<()> {
        let mut on_report = |report: PartitionReport| {
            self.record_metrics(&report);
            on_report(report)
        };
        let (jobs, failures) = self.list_jobs().await?;
        failures.into_iter().try_for_each(&mut on_report)?;
        let mut rewrites = Vec::new();
        let finish = |job: PartitionJob| {
            if job.report.needs_rewrite {
                rewrites.push(job);
                return Ok(());
            }
            on_report(job.report)
        };
        self.expire_all(
            jobs,
            &[MaintenanceStep::Expire, MaintenanceStep::CollectUnlessRewriting],
            finish,
        )
        .await?;
        let runs = futures::stream::iter(rewrites).map(|job| self.run_steps(job, REWRITE_STEPS));
        let mut finished = runs.buffered(PARALLEL_PARTITIONS).boxed();
        while let Some(job) = finished.next().await {
            on_report(job.report)?;
        }
        Ok(())
    }

    /// Returns a job for each partition, and a report for each topic that cannot be read. Also
    /// makes sure that each `topic.json` has its copy.
    async fn list_jobs(&self) -> Result<(Vec<PartitionJob>, Vec<PartitionReport>)> {
        self.archive.require().await?;
        if !self.settings.dry_run {
            self.archive.probe_once().await?;
        }
        let mut topics = self.archive.topics().await?;
        for Topic { name, .. } in
            topics.found.iter().filter(|it| it.current && !self.settings.dry_run)
        {
            if !lock(&self.backed_up).contains(name) {
                match self.archive.back_up_topic(name).await {
                    Ok(()) => drop(lock(&self.backed_up).insert(name.clone())),
                    Err(error) => topics.unreadable.push((name.clone(), error)),
                }
            }
        }
        let jobs = topics.found.iter().flat_map(|topic| {
            let job =
                |id| PartitionJob { topic: topic.clone(), report: empty_report(topic, &id), id };
            topic.partition_ids().map(job)
        });
        let failures = topics.unreadable.into_iter().map(|(name, error)| PartitionReport {
            name: name.to_string(),
            errors: vec![error],
            ..PartitionReport::default()
        });
        Ok((jobs.collect(), failures.collect()))
    }

    /// Runs `steps` for every job, passes each job to `finish`, and updates the metrics of the
    /// round.
    async fn expire_all(
        &self,
        jobs: Vec<PartitionJob>,
        steps: &[MaintenanceStep],
        mut finish: impl FnMut(PartitionJob) -> Result<()>,
    ) -> Result<()> {
        let runs = futures::stream::iter(jobs).map(|job| self.run_steps(job, steps));
        let mut finished = runs.buffered(PARALLEL_PARTITIONS).boxed();
        let mut unreconciled = 0;
        while let Some(job) = finished.next().await {
            unreconciled += u32::from(job.report.unreconciled);
            finish(job)?;
        }
        gauge!("frostline_unreconciled_partitions").set(unreconciled);
        self.record_round_time();
        if self.settings.dry_run { Ok(()) } else { self.uploads.abort_abandoned().await }
    }

    fn record_round_time(&self) {
        gauge!("frostline_maintain_last_round_timestamp_seconds")
            .set(self.archive.system.now().0 as f64 / 1000.0);
    }

    async fn run_steps(&self, mut job: PartitionJob, steps: &[MaintenanceStep]) -> PartitionJob {
        let partition = self.archive.partition(job.id.clone());
        match partition.find_versioned_manifest().await {
            Ok(Some(versioned)) => {
                let policy = self.settings.policies.of(&job.topic.name);
                let topic = &job.topic;
                let report = &mut job.report;
                let maintenance = PartitionMaintenance {
                    maintainer: self,
                    topic,
                    partition,
                    versioned,
                    policy,
                    report,
                };
                maintenance.run(steps).await;
            }
            Ok(None) => {}
            Err(error) => job.report.errors.push(error),
        }
        job
    }
}

fn empty_report(topic: &Topic, id: &PartitionId) -> PartitionReport {
    let name = format!("{}-{}", topic.public_name(), id.index);
    PartitionReport { name, partition: Some(id.clone()), ..PartitionReport::default() }
}

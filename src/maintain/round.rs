//! Visits every partition in the bucket, again and again. Compaction and merging can take hours, so
//! they wait in a queue of their own, and retention never waits for them.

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
use super::partition::{MaintenanceStep, PartitionMaintenance};
use crate::archive::{Archive, PartitionId, Topic, UploadSettings, Uploads};
use crate::base::globs::Rules;
use crate::base::{Disk, Error, ErrorKind, Result, Timestamp, TopicName, lock};
use crate::cleanup::{Merging, Policy};
use crate::format::Offset;

const PARALLEL_PARTITIONS: usize = 8;

#[derive(Clone, Debug)]
pub struct Settings {
    pub policies: Rules<Policy>,
    pub interval: Duration,
    /// How long an object stays after it was found to be in no manifest.
    pub delete_grace: Duration,
    /// How often a partition's objects are listed when nothing suggests garbage among them.
    pub sweep_interval: Duration,
    pub merging: Merging,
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

/// What became of one partition in one round, or of a topic that could not be read.
#[derive(Debug, Default)]
pub struct PartitionReport {
    pub name: String,
    pub partition: Option<PartitionId>,
    pub actions: Vec<Action>,
    pub warnings: Vec<&'static str>,
    pub errors: Vec<Error>,
    pub(super) unreconciled: bool,
    /// Compaction or merging may be due.
    pub(super) needs_rewrite: bool,
}

/// A partition's start and generation. When either moves, objects were let go.
type Mark = (Offset, u64);

pub struct Maintainer {
    pub archive: Archive,
    pub(super) settings: Settings,
    pub(super) uploads: Arc<Uploads>,
    /// Held while compacting or merging, so that one partition at a time takes the memory.
    pub(super) rewriting: tokio::sync::Mutex<()>,
    /// When each partition's objects are next worth listing, unless its mark moves.
    pub(super) sweep_at: Mutex<HashMap<PartitionId, (Timestamp, Mark)>>,
    /// Topics whose `topic.json` is known to have its copy.
    backed_up: Mutex<HashSet<TopicName>>,
    /// Partitions in the queue for compaction and merging, and whether their turn has come.
    queued: Mutex<HashMap<PartitionId, bool>>,
    warned: Mutex<HashSet<(String, &'static str)>>,
}

struct Job {
    topic: Topic,
    id: PartitionId,
    outcome: PartitionReport,
}

impl Maintainer {
    /// `journal` is a directory for this process alone.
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
            rewriting: Default::default(),
            sweep_at: Default::default(),
            backed_up: Default::default(),
            queued: Default::default(),
            warned: Default::default(),
        })
    }

    /// Returns only if the store can never be used.
    pub async fn run(self: Arc<Self>) -> Result<()> {
        // It holds each partition at most once.
        let (queue, jobs) = mpsc::unbounded_channel();
        let mut rewriter = AbortOnDropHandle::new(tokio::spawn(self.clone().rewrite_all(jobs)));
        self.note_round();
        loop {
            let finish = |mut job: Job| {
                let needs_rewrite = job.outcome.needs_rewrite;
                self.log(std::mem::replace(&mut job.outcome, blank_outcome(&job.topic, &job.id)));
                if needs_rewrite && !lock(&self.queued).contains_key(&job.id) {
                    lock(&self.queued).insert(job.id.clone(), false);
                    let _ = queue.send(job);
                }
                Ok(())
            };
            let round = async {
                let (jobs, failures) = self.list().await?;
                failures.into_iter().for_each(|outcome| self.log(outcome));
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

    async fn rewrite_all(self: Arc<Self>, mut jobs: mpsc::UnboundedReceiver<Job>) {
        while let Some(job) = jobs.recv().await {
            lock(&self.queued).insert(job.id.clone(), true);
            let job = self
                .visit(
                    job,
                    &[MaintenanceStep::Compact, MaintenanceStep::Merge, MaintenanceStep::Collect],
                )
                .await;
            lock(&self.queued).remove(&job.id);
            self.log(job.outcome);
        }
    }

    /// A sweep would take the objects that are being written for garbage.
    pub(super) fn is_being_rewritten(&self, id: &PartitionId) -> bool {
        lock(&self.queued).get(id) == Some(&true)
    }

    fn log(&self, outcome: PartitionReport) {
        self.record(&outcome);
        let partition = &outcome.name;
        outcome.actions.iter().for_each(|action| tracing::info!(%partition, "{action}"));
        for warning in outcome.warnings {
            if lock(&self.warned).insert((partition.clone(), warning)) {
                tracing::warn!(%partition, "{warning}");
            }
        }
        for error in outcome.errors {
            tracing::error!(%partition, %error, "will try again");
        }
    }

    fn record(&self, outcome: &PartitionReport) {
        if !self.settings.dry_run {
            outcome.actions.iter().for_each(Action::record);
        }
        counter!("frostline_maintain_errors_total").increment(outcome.errors.len() as u64);
    }

    /// All the work once, retention first. One partition's failure is in its outcome, and holds up
    /// no other.
    pub async fn round(&self, mut report: impl FnMut(PartitionReport) -> Result<()>) -> Result<()> {
        let mut report = |outcome: PartitionReport| {
            self.record(&outcome);
            report(outcome)
        };
        let (jobs, failures) = self.list().await?;
        failures.into_iter().try_for_each(&mut report)?;
        let mut rewrites = Vec::new();
        let finish = |job: Job| {
            if job.outcome.needs_rewrite {
                rewrites.push(job);
                return Ok(());
            }
            report(job.outcome)
        };
        self.expire_all(
            jobs,
            &[MaintenanceStep::Expire, MaintenanceStep::CollectUnlessRewriting],
            finish,
        )
        .await?;
        let visits = futures::stream::iter(rewrites).map(|job| {
            self.visit(
                job,
                &[MaintenanceStep::Compact, MaintenanceStep::Merge, MaintenanceStep::Collect],
            )
        });
        let mut visited = visits.buffered(PARALLEL_PARTITIONS).boxed();
        while let Some(job) = visited.next().await {
            report(job.outcome)?;
        }
        Ok(())
    }

    /// A job for each partition, and an outcome for each topic that cannot be read.
    async fn list(&self) -> Result<(Vec<Job>, Vec<PartitionReport>)> {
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
            let job = |id| Job { topic: topic.clone(), outcome: blank_outcome(topic, &id), id };
            topic.partition_ids().map(job)
        });
        let failures = topics.unreadable.into_iter().map(|(name, error)| PartitionReport {
            name: name.to_string(),
            errors: vec![error],
            ..PartitionReport::default()
        });
        Ok((jobs.collect(), failures.collect()))
    }

    async fn expire_all(
        &self,
        jobs: Vec<Job>,
        steps: &[MaintenanceStep],
        mut finish: impl FnMut(Job) -> Result<()>,
    ) -> Result<()> {
        let visits = futures::stream::iter(jobs).map(|job| self.visit(job, steps));
        let mut visited = visits.buffered(PARALLEL_PARTITIONS).boxed();
        let mut unreconciled = 0;
        while let Some(job) = visited.next().await {
            unreconciled += u32::from(job.outcome.unreconciled);
            finish(job)?;
        }
        gauge!("frostline_unreconciled_partitions").set(unreconciled);
        self.note_round();
        if self.settings.dry_run { Ok(()) } else { self.uploads.abort_abandoned().await }
    }

    fn note_round(&self) {
        gauge!("frostline_maintain_last_round_timestamp_seconds")
            .set(self.archive.system.now().0 as f64 / 1000.0);
    }

    async fn visit(&self, mut job: Job, steps: &[MaintenanceStep]) -> Job {
        let partition = self.archive.partition(job.id.clone());
        match partition.find_snapshot().await {
            Ok(Some(snapshot)) => {
                let policy = self.settings.policies.of(&job.topic.name);
                let (topic, outcome) = (&job.topic, &mut job.outcome);
                let visit = PartitionMaintenance {
                    maintainer: self,
                    topic,
                    partition,
                    snapshot,
                    policy,
                    outcome,
                };
                visit.run(steps).await;
            }
            Ok(None) => {}
            Err(error) => job.outcome.errors.push(error),
        }
        job
    }
}

fn blank_outcome(topic: &Topic, id: &PartitionId) -> PartitionReport {
    let name = format!("{}-{}", topic.public_name(), id.index);
    PartitionReport { name, partition: Some(id.clone()), ..PartitionReport::default() }
}

//! Follows one log dir: finds its replicas, refreshes those that changed, and starts an uploader
//! for each.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::check::check_log_dir;
use super::discovery::FoundLogDir;
use super::pin_limit::limit_pins;
use super::pins::PinState;
use super::replica::LocalReplica;
use super::watch::Watch;
use crate::archive::PartitionId;
use crate::base::globs::TopicChoice;
use crate::base::{
    Error, ErrorKind, IoContext, Result, Timestamp, TopicName, background, blocking,
};
use crate::format::{PartitionIndex, TopicId, names};
use crate::log::LogDir;
use crate::offload::replica::Replica;
use crate::offload::uploader::Uploader;
use crate::offload::{OffloadContext, gauges};

/// After this long without a rewrite, a running broker's checkpoint counts as stalled. A broker
/// rewrites it every five seconds by default.
const CHECKPOINT_STALLED_AFTER: Duration = Duration::from_secs(60);

type TopicPartition = (TopicName, PartitionIndex);

pub struct Scanner {
    context: Arc<OffloadContext>,
    /// The log dir's path, for messages and metrics.
    place: String,
    log_dir: Arc<LogDir>,
    pin_dir: PathBuf,
    /// This log dir's name as a manifest's writer. It is saved, so it survives restarts.
    writer_name: String,
    watch: Watch,
    /// A topic name and partition has several replicas while the pins of an earlier topic remain.
    replicas: BTreeMap<TopicPartition, Vec<Arc<LocalReplica>>>,
    /// Replicas that have no uploader yet.
    unstarted: Vec<Arc<LocalReplica>>,
    /// Partitions of repartition topics that turned out to have no archive.
    declined: BTreeSet<TopicPartition>,
    /// Partitions to refresh again at the next scan, each with the error that was logged for it.
    /// The message is empty if there was no error.
    to_retry: BTreeMap<TopicPartition, String>,
    /// How many rewrites of the high-watermark checkpoint have been seen, and when the last was.
    rewrites: u64,
    rewritten_at: Instant,
    broker_running: bool,
    rescan_at: Instant,
    gauges_at: Instant,
    warned_of_links: bool,
}

impl Scanner {
    pub fn open(context: Arc<OffloadContext>, found: FoundLogDir) -> Result<Self> {
        let FoundLogDir { path, pin_dir } = found;
        let settings = &context.settings;
        let disk = &context.disk;
        let log_dir = Arc::new(LogDir::new(disk.clone(), path));
        check_log_dir(settings, &**disk, &log_dir)?;
        context.cleanup_policies.add_log_dir(&log_dir);
        disk.create_dir(&pin_dir).doing("create", &pin_dir)?;
        let name_file = pin_dir.join("writer");
        let writer_name = match (&settings.only_writer, disk.read(&name_file)?) {
            (Some(name), _) => name.clone(),
            (None, Some((name, _))) if !name.is_empty() => {
                String::from_utf8_lossy(&name).into_owned()
            }
            _ => {
                let name = context.archive.system.token();
                disk.replace(&name_file, name.as_bytes(), true).doing("write", &name_file)?;
                name
            }
        };
        let watching = settings.watch && !settings.once;
        let mut scanner = Self {
            watch: if watching { Watch::start(&log_dir.path) } else { Watch::default() },
            context,
            place: log_dir.path.display().to_string(),
            log_dir,
            pin_dir,
            writer_name,
            replicas: BTreeMap::new(),
            unstarted: Vec::new(),
            declined: BTreeSet::new(),
            to_retry: BTreeMap::new(),
            rewrites: 0,
            rewritten_at: Instant::now(),
            broker_running: false,
            rescan_at: Instant::now(),
            gauges_at: Instant::now(),
            warned_of_links: false,
        };
        scanner.adopt_pins()?;
        Ok(scanner)
    }

    /// Creates a replica for each pin directory that an earlier run left.
    fn adopt_pins(&mut self) -> Result<()> {
        let disk = self.context.disk.clone();
        let names = disk.list(&self.pin_dir).doing("list", &self.pin_dir)?;
        for dir in names
            .iter()
            .filter(|name| name.contains('='))
            .map(|n| self.pin_dir.join(n))
            .collect::<Vec<_>>()
        {
            match PinState::load(&*disk, &dir) {
                Ok(Some(state)) => self.add(state)?,
                Err(error) if error.kind() != ErrorKind::Damaged => return Err(error),
                _ => tracing::warn!(
                    dir = %dir.display(),
                    "these pins have lost their state, and are usable only while the broker \
                     still has that partition; if it does not, remove the directory",
                ),
            }
        }
        Ok(())
    }

    fn add(&mut self, state: PinState) -> Result<()> {
        let PartitionId { topic, topic_id, index, .. } = state.partition.clone();
        let pin_dir = self.pin_dir.join(format!("{topic_id}={index}"));
        let replica = Arc::new(LocalReplica::new(
            self.context.clone(),
            self.log_dir.clone(),
            pin_dir,
            state,
        )?);
        self.context.follow(replica.clone());
        self.unstarted.push(replica.clone());
        self.replicas.entry((topic, index)).or_default().push(replica);
        Ok(())
    }

    pub async fn run(mut self, stop: CancellationToken) -> Result<()> {
        let mut uploaders = JoinSet::new();
        let once = self.context.settings.once;
        let mut failure = None;
        while !stop.is_cancelled() {
            match blocking(|| self.scan()) {
                Err(error) if once => return Err(error),
                Err(error) if failure.replace(error.to_string()) != failure => {
                    tracing::error!(%error, "cannot scan a log dir; will try again");
                }
                Err(_) => {}
                Ok(()) => failure = None,
            }
            let unreadable = self.to_retry.values().find(|message| !message.is_empty());
            self.context
                .set_warning(format!("scan {}", self.place), failure.as_ref().or(unreadable));
            for replica in self.take_startable() {
                let uploader =
                    Uploader::new(self.context.clone(), replica.clone(), self.writer_name.clone());
                let work = uploader.run(stop.clone());
                // Only the uploads give way. Pins must be made before the broker deletes a file.
                uploaders.spawn_on(work.map(|()| replica), &background());
            }
            while let Some(ended) = uploaders.try_join_next() {
                self.forget_replica(&ended?);
            }
            if once && uploaders.is_empty() && self.unstarted.is_empty() {
                // Even with nothing to upload, a bad store must fail the run.
                stop.run_until_cancelled(self.context.store_ready.cancelled()).await;
                break;
            }
            let pause = timeout(self.context.settings.poll_interval, self.watch.wake.notified());
            tokio::select! {
                biased;
                _ = stop.run_until_cancelled(pause) => {}
                Some(ended) = uploaders.join_next(), if once => self.forget_replica(&ended?),
            }
        }
        uploaders.join_all().await;
        Ok(())
    }

    /// Takes from `unstarted` the replicas whose view is complete. An uploader must not start
    /// sooner, because its first view decides where a new archive starts.
    fn take_startable(&mut self) -> Vec<Arc<LocalReplica>> {
        if self.unstarted.is_empty() {
            return Vec::new();
        }
        blocking(|| self.unstarted.extract_if(.., |replica| !replica.is_incomplete()).collect())
    }

    /// Forgets a replica whose uploader has ended. With `once`, an archived replica is kept, so
    /// that it is not found and started again.
    fn forget_replica(&mut self, replica: &Arc<LocalReplica>) {
        let name = (replica.shared.id.topic.clone(), replica.shared.id.index);
        let declined = blocking(|| replica.is_declined());
        self.declined.extend(declined.then(|| name.clone()));
        let forgets = declined || !self.context.settings.once;
        if let Some(replicas) = self.replicas.get_mut(&name).filter(|_| forgets) {
            replicas.retain(|other| !Arc::ptr_eq(other, replica));
            if replicas.is_empty() {
                self.replicas.remove(&name);
            }
            self.context.unfollow(&**replica);
            // The directory may have come back while the uploader was ending.
            self.to_retry.insert(name, String::new());
        }
    }

    /// Refreshes the partitions that may have changed, then limits the pins and updates the gauges.
    fn scan(&mut self) -> Result<()> {
        let now = Instant::now();
        let once = self.context.settings.once;
        let hints = self.watch.take();
        let mut due: BTreeSet<TopicPartition> = hints.partitions;
        due.extend(self.to_retry.keys().cloned());
        let running = self.log_dir.broker_is_running()?;
        let started_or_stopped = std::mem::replace(&mut self.broker_running, running) != running;
        if hints.everything || started_or_stopped || now >= self.rescan_at {
            let unchanged = |name: &TopicPartition| {
                self.replicas
                    .get(name)
                    .is_some_and(|all| all.iter().all(|replica| replica.is_unchanged()))
            };
            let all: BTreeSet<_> = self
                .log_dir
                .partitions()?
                .into_iter()
                .chain(self.replicas.keys().cloned())
                .collect();
            due.extend(all.into_iter().filter(|name| started_or_stopped || !unchanged(name)));
            self.rescan_at = now + self.context.settings.rescan_interval;
        }
        let watermarks = self.log_dir.watermarks()?;
        if watermarks.rewrites != self.rewrites {
            self.rewrites = watermarks.rewrites;
            self.rewritten_at = now;
            let behind = self.replicas.iter().filter(|(name, replicas)| {
                replicas
                    .iter()
                    .any(|replica| replica.needs_refresh_for(watermarks.offsets.get(name).copied()))
            });
            due.extend(behind.map(|(name, _)| name.clone()));
            let unknown =
                watermarks.offsets.keys().filter(|name| !self.replicas.contains_key(name));
            due.extend(unknown.cloned());
        }
        let stalled = (running && now - self.rewritten_at > CHECKPOINT_STALLED_AFTER).then(|| {
            let error =
                Error::unavailable("the broker holds its lock but has stopped rewriting this");
            error.at(self.log_dir.path.join(names::HIGH_WATERMARKS).display())
        });
        self.context.set_warning(
            format!("checkpoint {}", self.place),
            stalled.as_ref().filter(|_| !self.replicas.is_empty()),
        );
        if let Some(error) = stalled.filter(|_| once) {
            return Err(error);
        }
        for name in &due {
            self.refresh_partition(name);
        }
        if !due.is_empty() || now >= self.gauges_at {
            self.gauges_at = now + Duration::from_secs(1);
            let replicas = self.replicas.values().flatten().collect();
            let budget = limit_pins(&self.context, &self.log_dir.path, replicas)?;
            let replica_gauges: Vec<_> =
                self.replicas.values().flatten().map(|r| r.gauges()).collect();
            gauges::publish(&self.context, &self.place, &replica_gauges);
            gauges::publish_pins(&self.context, &self.place, &replica_gauges, budget);
        }
        Ok(())
    }

    /// Refreshes one partition. A failure is only recorded, so that one bad directory does not hold
    /// up the others.
    fn refresh_partition(&mut self, name: &TopicPartition) {
        let logged = self.to_retry.remove(name);
        match self.try_refresh_partition(name) {
            Ok(true) => {}
            Ok(false) => drop(self.to_retry.insert(name.clone(), String::new())),
            Err(error) if self.context.settings.once => {
                self.unstarted.retain(|replica| {
                    (&replica.shared.id.topic, replica.shared.id.index) != (&name.0, name.1)
                });
                self.context.report(error);
            }
            Err(error) => {
                if logged != Some(error.to_string()) {
                    metrics::counter!("frostline_offload_errors_total").increment(1);
                    tracing::error!(%error, "cannot read a partition; will try again");
                }
                self.to_retry.insert(name.clone(), error.to_string());
            }
        }
    }

    /// Adds a replica if the directory holds a new topic, and refreshes all of the partition's
    /// replicas. Returns false if that must be repeated soon.
    fn try_refresh_partition(&mut self, name: &TopicPartition) -> Result<bool> {
        // A repartition topic is pinned until its uploader has checked whether it has an archive.
        let choice = self.context.settings.topics.choice(&name.0);
        let followed = choice != TopicChoice::Excluded && !self.declined.contains(name);
        let found = if followed { self.identify(name)? } else { None };
        if let Some((topic_id, created_at)) = found
            && !self
                .replicas
                .get(name)
                .into_iter()
                .flatten()
                .any(|known| known.shared.id.topic_id == topic_id)
        {
            let partition = PartitionId::new(name.0.clone(), topic_id, name.1);
            self.add(PinState { partition, created_at, known: Default::default() })?;
        }
        let mut complete = true;
        for replica in self.replicas.get(name).into_iter().flatten() {
            replica.refresh_files()?;
            complete &= !replica.is_incomplete();
            if let Some(error) = replica.link_failure().filter(|_| !self.warned_of_links) {
                self.warned_of_links = true;
                tracing::warn!(
                    %error,
                    "holding files open instead of linking them, so what the broker deletes is \
                     lost if this process restarts; put offload.pin_dirs on the log dir's mount, \
                     and run as the broker's user",
                );
            }
        }
        Ok(complete)
    }

    /// The directory's topic id, or a stand-in id, and when that id was written. `None` if the
    /// directory is not to be followed yet.
    fn identify(&self, name: &TopicPartition) -> Result<Option<(TopicId, Timestamp)>> {
        let (topic, index) = name;
        let dir = self.log_dir.partition(topic, *index);
        if let Some(found) = dir.topic_id()? {
            return Ok(Some(found));
        }
        // Someone is removing this directory or its id. A stopped broker adds no records, and
        // writes the id again when it starts.
        let mut known = self.replicas.get(name).into_iter().flatten();
        let had_id = known.any(|replica| !replica.shared.id.topic_id.is_stand_in());
        if had_id && !self.broker_running && !self.context.settings.once {
            return Ok(None);
        }
        // A broker writes the id before the first record, so an empty log may still get one.
        let has_records = dir.segments()?.into_iter().flatten().any(|file| file.stat.len > 0);
        let stand_in = has_records.then(|| (TopicId::stand_in(topic), Timestamp(0)));
        Ok(dir.topic_id()?.or(stand_in))
    }
}

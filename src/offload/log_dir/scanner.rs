//! Follows one log dir: finds its replicas, looks at those that changed, and limits their pins.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::gauges;
use super::pins::PinState;
use super::replica::Replica;
use super::watch::Watch;
use crate::archive::PartitionId;
use crate::base::globs::TopicChoice;
use crate::base::{
    Disk, Error, ErrorKind, IoContext, Result, Timestamp, TopicName, blocking, lock,
};
use crate::format::{PartitionIndex, TopicId, names};
use crate::log::LogDir;
use crate::offload::uploader::Uploader;
use crate::offload::{Context, Settings};

/// A broker rewrites its checkpoint every five seconds by default.
const CHECKPOINT_PATIENCE: Duration = Duration::from_secs(60);

type Name = (TopicName, PartitionIndex);

/// A disk with less room than this fails appends.
const FULL_BELOW: u64 = 64 << 10;

pub struct Scanner {
    context: Arc<Context>,
    number: usize,
    log_dir: Arc<LogDir>,
    pin_dir: PathBuf,
    writer_name: String,
    watch: Watch,
    /// A name has several replicas while an earlier topic's pins remain.
    replicas: BTreeMap<Name, Vec<Arc<Replica>>>,
    unstarted: Vec<Arc<Replica>>,
    /// Partitions of repartition topics that turned out to have no archive.
    declined: BTreeSet<Name>,
    /// Names whose last look failed, with the message already logged.
    failing: BTreeMap<Name, String>,
    rewrites: (u64, Instant),
    broker_running: bool,
    rescan_at: Instant,
    gauges_at: Instant,
    warned_of_links: bool,
}

impl Scanner {
    pub fn open(context: Arc<Context>, number: usize) -> Result<Self> {
        let (settings, disk) = (&context.settings, &context.disk);
        let log_dir = Arc::new(LogDir::new(disk.clone(), settings.log_dirs[number].clone()));
        check_log_dir(settings, &**disk, &log_dir)?;
        let pin_dir = settings.pin_dir(number);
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
            number,
            log_dir,
            pin_dir,
            writer_name,
            replicas: BTreeMap::new(),
            unstarted: Vec::new(),
            declined: BTreeSet::new(),
            failing: BTreeMap::new(),
            rewrites: (0, Instant::now()),
            broker_running: false,
            rescan_at: Instant::now(),
            gauges_at: Instant::now(),
            warned_of_links: false,
        };
        scanner.adopt_pins()?;
        Ok(scanner)
    }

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
        let replica =
            Arc::new(Replica::new(self.context.clone(), self.log_dir.clone(), pin_dir, state)?);
        lock(&self.context.replicas).push(Arc::downgrade(&replica));
        self.unstarted.push(replica.clone());
        self.replicas.entry((topic, index)).or_default().push(replica);
        Ok(())
    }

    pub async fn run(mut self, stop: CancellationToken) -> Result<()> {
        let (mut workers, once) = (JoinSet::new(), self.context.settings.once);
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
            let unreadable = self.failing.values().find(|message| !message.is_empty());
            self.context
                .set_trouble(format!("scan {}", self.number), failure.as_ref().or(unreadable));
            // A worker's first view decides where a new archive starts.
            for replica in self.unstarted.extract_if(.., |replica| !replica.is_incomplete()) {
                let worker =
                    Uploader::new(self.context.clone(), replica.clone(), self.writer_name.clone());
                let work = worker.run(stop.clone());
                workers.spawn(async move {
                    work.await;
                    replica
                });
            }
            while let Some(ended) = workers.try_join_next() {
                self.retire(&ended?);
            }
            if once && workers.is_empty() && self.unstarted.is_empty() {
                // Even with nothing to upload, a bad store must fail the run.
                stop.run_until_cancelled(self.context.store_ready.cancelled()).await;
                break;
            }
            let pause = timeout(self.context.settings.poll_interval, self.watch.wake.notified());
            tokio::select! {
                biased;
                _ = stop.run_until_cancelled(pause) => {}
                Some(ended) = workers.join_next(), if once => self.retire(&ended?),
            }
        }
        workers.join_all().await;
        Ok(())
    }

    fn retire(&mut self, replica: &Arc<Replica>) {
        let name = (replica.id.topic.clone(), replica.id.index);
        let declined = replica.is_declined();
        self.declined.extend(declined.then(|| name.clone()));
        let forgets = declined || !self.context.settings.once;
        if let Some(replicas) = self.replicas.get_mut(&name).filter(|_| forgets) {
            replicas.retain(|other| !Arc::ptr_eq(other, replica));
            if replicas.is_empty() {
                self.replicas.remove(&name);
            }
            lock(&self.context.replicas).retain(|other| other.as_ptr() != Arc::as_ptr(replica));
            // It may have come back while its worker was ending.
            self.failing.insert(name, String::new());
        }
    }

    fn scan(&mut self) -> Result<()> {
        let (now, once) = (Instant::now(), self.context.settings.once);
        let hints = self.watch.take();
        let mut due: BTreeSet<Name> = hints.partitions;
        due.extend(self.failing.keys().cloned());
        let running = self.log_dir.broker_is_running()?;
        let started_or_stopped = std::mem::replace(&mut self.broker_running, running) != running;
        if hints.everything || started_or_stopped || now >= self.rescan_at {
            let quiet = |name: &Name| {
                self.replicas
                    .get(name)
                    .is_some_and(|all| all.iter().all(|replica| replica.is_quiet()))
            };
            let all: BTreeSet<_> = self
                .log_dir
                .partitions()?
                .into_iter()
                .chain(self.replicas.keys().cloned())
                .collect();
            due.extend(all.into_iter().filter(|name| started_or_stopped || !quiet(name)));
            self.rescan_at = now + self.context.settings.rescan_interval;
        }
        let watermarks = self.log_dir.watermarks()?;
        if watermarks.rewrites != self.rewrites.0 {
            self.rewrites = (watermarks.rewrites, now);
            let behind = self.replicas.iter().filter(|(name, replicas)| {
                replicas
                    .iter()
                    .any(|replica| replica.is_behind(watermarks.offsets.get(name).copied()))
            });
            due.extend(behind.map(|(name, _)| name.clone()));
            let unknown =
                watermarks.offsets.keys().filter(|name| !self.replicas.contains_key(name));
            due.extend(unknown.cloned());
        }
        let stalled = (running && now - self.rewrites.1 > CHECKPOINT_PATIENCE).then(|| {
            let error =
                Error::unavailable("the broker holds its lock but has stopped rewriting this");
            error.at(self.log_dir.path.join(names::HIGH_WATERMARKS).display())
        });
        self.context.set_trouble(
            format!("checkpoint {}", self.number),
            stalled.as_ref().filter(|_| !self.replicas.is_empty()),
        );
        if let Some(error) = stalled.filter(|_| once) {
            return Err(error);
        }
        for name in &due {
            self.visit(name);
        }
        if !due.is_empty() || now >= self.gauges_at {
            self.gauges_at = now + Duration::from_secs(1);
            let room = self.limit_pins()?;
            let standings: Vec<_> =
                self.replicas.values().flatten().map(|r| r.standing()).collect();
            gauges::publish(&self.context, self.number, &standings, room);
        }
        Ok(())
    }

    /// One bad directory must not hold up the others.
    fn visit(&mut self, name: &Name) {
        let logged = self.failing.remove(name);
        match self.look(name) {
            Ok(true) => {}
            Ok(false) => drop(self.failing.insert(name.clone(), String::new())),
            Err(error) if self.context.settings.once => {
                self.unstarted
                    .retain(|replica| (&replica.id.topic, replica.id.index) != (&name.0, name.1));
                self.context.report(error);
            }
            Err(error) => {
                if logged != Some(error.to_string()) {
                    metrics::counter!("frostline_offload_errors_total").increment(1);
                    tracing::error!(%error, "cannot read a partition; will try again");
                }
                self.failing.insert(name.clone(), error.to_string());
            }
        }
    }

    /// Returns false if the look needs repeating soon.
    fn look(&mut self, name: &Name) -> Result<bool> {
        // A repartition topic is pinned until its worker has asked the store for an archive.
        let choice = self.context.settings.topics.choice(&name.0);
        let followed = choice != TopicChoice::Excluded && !self.declined.contains(name);
        let found = if followed { self.identify(name)? } else { None };
        if let Some((topic_id, created_at)) = found
            && !self
                .replicas
                .get(name)
                .into_iter()
                .flatten()
                .any(|known| known.id.topic_id == topic_id)
        {
            let partition = PartitionId::new(name.0.clone(), topic_id, name.1);
            self.add(PinState { partition, created_at, known: Default::default() })?;
        }
        let mut complete = true;
        for replica in self.replicas.get(name).into_iter().flatten() {
            replica.look()?;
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

    fn identify(&self, name: &Name) -> Result<Option<(TopicId, Timestamp)>> {
        let (topic, index) = name;
        let dir = self.log_dir.partition(topic, *index);
        if let Some(found) = dir.topic_id()? {
            return Ok(Some(found));
        }
        // Someone is removing this directory or its id. A stopped broker adds no records, and
        // writes the id again when it starts.
        let mut known = self.replicas.get(name).into_iter().flatten();
        let had_id = known.any(|replica| !replica.id.topic_id.is_stand_in());
        if had_id && !self.broker_running && !self.context.settings.once {
            return Ok(None);
        }
        // A broker writes the id before the first record, so an empty log may still get one.
        let has_records = dir.segments()?.into_iter().flatten().any(|file| file.stat.len > 0);
        let stand_in = has_records.then(|| (TopicId::stand_in(topic), Timestamp(0)));
        Ok(dir.topic_id()?.or(stand_in))
    }

    /// Drops the oldest pin of whichever partition holds most, until the disk is safe. Returns how
    /// much pins may take.
    fn limit_pins(&self) -> Result<u64> {
        let mut replicas: Vec<_> = self.replicas.values().flatten().collect();
        let pinned: u64 = replicas.iter().map(|replica| replica.standing().pinned_bytes).sum();
        let path = &self.log_dir.path;
        let disk = self.context.disk.space(path).doing("measure", path)?;
        let is_full = disk.free < disk.total.min(FULL_BELOW);
        let trouble = is_full.then(|| format!("the disk of {} is full", path.display()));
        self.context.set_trouble(format!("space {}", path.display()), trouble);
        let room = self.context.settings.pin_room(disk, pinned);
        let mut excess = pinned.saturating_sub(room);
        while excess > 0 {
            replicas.sort_by_cached_key(|replica| replica.standing().pinned_bytes);
            let Some(largest) = replicas.last() else { break };
            match largest.drop_oldest_pin()? {
                Some(freed) => excess = excess.saturating_sub(freed),
                None => drop(replicas.pop()),
            }
        }
        Ok(room)
    }
}

pub fn check_log_dir(settings: &Settings, disk: &dyn Disk, log_dir: &LogDir) -> Result<()> {
    let partitions = log_dir.partitions()?;
    let (running, path) = (log_dir.broker_is_running()?, log_dir.path.display());
    let listed = disk.list(&log_dir.path).doing("list", &log_dir.path)?;
    let refusal = if listed.iter().any(|name| names::parse_segment_file(name).is_some()) {
        "this is one partition's directory; name its parent, the broker's log.dirs"
    } else if settings.assume_committed && running {
        "a broker is running here, so its files may hold uncommitted records; leave out \
         --assume-committed"
    } else if settings.once
        && !settings.assume_committed
        && !running
        && !partitions.is_empty()
        && log_dir.watermarks()?.file.is_none()
    {
        "it has no replication-offset-checkpoint to tell what is committed; for a copied \
         directory, add --assume-committed"
    } else {
        return Ok(());
    };
    Err(Error::refused(refusal).at(path))
}

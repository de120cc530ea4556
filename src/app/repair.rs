//! A whole run of `frostline repair`: it repairs every topic's objects, and then replaces damaged
//! records from replicas.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use tempfile::TempDir;
use tokio_util::sync::CancellationToken;

use super::{SMALL_CACHE, open_archive, open_keys, open_offloader};
use crate::admin::request_reread;
use crate::archive::{
    Partition, PartitionId, Shredding, Topic, UploadSettings, Uploads, for_each_topic,
    no_such_topic,
};
use crate::base::globs::TopicFilter;
use crate::base::{Error, OsDisk, Result, TopicName, blocking, lock};
use crate::cleanup::missed_tombstones;
use crate::config::Config;
use crate::format::{Offset, describe_offsets};
use crate::maintain::{ConfiguredShredding, Repair, RepairStep};
use crate::offload::Settings;
use crate::shred::ShredChoice;

pub struct RepairOptions {
    /// Repair only this topic, with its earlier incarnations.
    pub topic: Option<String>,
    /// Take every record in the config's log dirs as committed, for copies that have no checkpoint.
    pub assume_committed: bool,
    /// Read every byte of each segment, and not only its size and indexes.
    pub deep: bool,
    pub dry_run: bool,
}

/// Receives a repair's progress, as it happens.
pub trait RepairObserver: Sync {
    /// Returns a progress callback. Its arguments are the bytes just read, and the bytes to add to
    /// the expected total.
    fn begin_partition(&self, name: &str) -> impl Fn(u64, u64) + Send + Sync;
    /// The repairs that were made at `location`, or that a dry run would make.
    fn steps(&self, location: &str, steps: &[RepairStep]) -> Result<()>;
    /// Called once after the last topic, and before damaged records are replaced.
    fn all_topics_checked(&self, totals: &RepairTotals) -> Result<()>;
    /// A gap that damage had left has been filled from a replica.
    fn replaced(&self, partition: &PartitionId, offsets: &Range<Offset>) -> Result<()>;
}

#[derive(Default)]
pub struct RepairTotals {
    pub partitions: u64,
    pub steps: u64,
    /// Partitions with gaps that damage has left.
    pub damaged: Vec<(Partition, Vec<Range<Offset>>)>,
    /// Partitions whose readers now wait, because a tombstone may be missing.
    may_lack_tombstones: Vec<Partition>,
    errors: Vec<Error>,
}

struct RepairRun<'a, O> {
    config: &'a Config,
    options: &'a RepairOptions,
    observer: &'a O,
    repair: Repair,
    scratch: TempDir,
    totals: Mutex<RepairTotals>,
}

/// Returns an error for each problem that could not be repaired.
pub async fn repair(
    config: &Config,
    options: &RepairOptions,
    observer: &impl RepairObserver,
) -> Result<Vec<Error>> {
    let mut archive = open_archive(config, SMALL_CACHE)?;
    if options.dry_run {
        archive.store = archive.store.dry_run();
    }
    let scratch = blocking(tempfile::tempdir).map_err(Error::unavailable)?;
    let journal = scratch.path().join("journal");
    let uploads = blocking(|| {
        Uploads::open(archive.clone(), &UploadSettings::default(), Arc::new(OsDisk), journal)
    })?;
    let repair = Repair { archive, uploads, deep: options.deep };
    RepairRun { config, options, observer, repair, scratch, totals: Mutex::default() }.run().await
}

impl<O: RepairObserver> RepairRun<'_, O> {
    async fn run(&self) -> Result<Vec<Error>> {
        let archive = &self.repair.archive;
        if archive.repair_format_file().await? {
            self.report("the archive", &[RepairStep::FormatFile])?;
        }
        archive.require().await?;
        if !self.options.dry_run {
            archive.probe().await?;
        }
        let key_files = archive.repair_key_files().await?.into_iter().map(RepairStep::KeyFile);
        self.report("the archive", &Vec::from_iter(key_files))?;
        let results =
            for_each_topic(self.topic_names().await?, 1, |name| self.repair_topic(name)).await;
        let mut totals = std::mem::take(&mut *lock(&self.totals));
        totals
            .errors
            .extend(results.into_iter().filter_map(|(name, result)| Some(result.err()?.at(name))));
        self.observer.all_topics_checked(&totals)?;
        if !self.options.dry_run {
            if !totals.damaged.is_empty() {
                self.replace_damaged(&mut totals).await?;
            }
            for partition in &totals.may_lack_tombstones {
                let end = partition.manifest().await?.unaccepted_missed_tombstones_below();
                totals.errors.extend(
                    end.map(|end| Error::damaged(missed_tombstones(end)).at(&partition.id)),
                );
            }
        }
        self.repair.uploads.abort_abandoned().await.map(|()| totals.errors)
    }

    async fn topic_names(&self) -> Result<Vec<TopicName>> {
        let mut topic_names = self.repair.archive.topic_names().await?;
        let Some(wanted) = &self.options.topic else { return Ok(topic_names) };
        let earlier = Topic::split_name(wanted).map(|(name, _)| name);
        topic_names.retain(|name| name.as_str() == wanted || earlier.as_ref() == Some(name));
        if topic_names.is_empty() { Err(no_such_topic(wanted)) } else { Ok(topic_names) }
    }

    /// What the config says of a topic's shredding, for a `topic.json` that must be written again.
    async fn configured_shredding(&self, name: &TopicName) -> Result<ConfiguredShredding> {
        let rule = match ShredChoice::of(name, &self.config.shredding()?)? {
            ShredChoice::Unspecified => return Ok(ConfiguredShredding::Unspecified),
            ShredChoice::Clear => return Ok(ConfiguredShredding::Clear),
            ShredChoice::Sealed(rule) => rule,
        };
        let Some(keys) = open_keys(self.config)? else {
            return Ok(ConfiguredShredding::Unspecified);
        };
        let sealed =
            |keys| ConfiguredShredding::Sealed(Shredding { by: rule.by.to_string(), keys });
        Ok(keys.id().await?.map_or(ConfiguredShredding::Unspecified, sealed))
    }

    async fn repair_topic(&self, name: TopicName) -> Result<()> {
        let steps = self.repair.topic_file(&name, self.configured_shredding(&name)).await?;
        self.report(name.as_str(), &steps)?;
        for topic in self.repair.archive.topics_named(&name).await? {
            for id in topic.partition_ids() {
                self.repair_partition(&topic, self.repair.archive.partition(id)).await?;
            }
        }
        Ok(())
    }

    async fn repair_partition(&self, topic: &Topic, partition: Partition) -> Result<()> {
        let location = format!("{}-{}", topic.public_name(), partition.id.index);
        let progress = self.observer.begin_partition(&location);
        let mut steps = Vec::new();
        let result = self.repair.partition(topic, &partition, &mut steps, &progress).await;
        drop(progress);
        self.report(&location, &steps)?;
        lock(&self.totals).partitions += 1;
        let with_gaps = result.map_err(|error| lock(&self.totals).errors.push(error.at(&location)));
        for history in with_gaps.unwrap_or_default() {
            let gaps = history.manifest().await?.damaged_offsets();
            lock(&self.totals).damaged.push((history, gaps));
        }
        if steps.iter().any(|step| matches!(step, RepairStep::DoubtTombstones(_))) {
            lock(&self.totals).may_lack_tombstones.push(partition);
        }
        Ok(())
    }

    fn report(&self, location: &str, steps: &[RepairStep]) -> Result<()> {
        lock(&self.totals).steps += steps.len() as u64;
        self.observer.steps(location, steps)
    }

    /// Fills the gaps from local replicas, and asks a running sidecar to do so too. Adds an error
    /// for each gap that remains.
    async fn replace_damaged(&self, totals: &mut RepairTotals) -> Result<()> {
        let config = self.config;
        if config.offloads() {
            let topic_names: Vec<_> =
                totals.damaged.iter().map(|(it, _)| it.id.topic.to_string()).collect();
            let settings = Settings {
                topics: TopicFilter {
                    include: Some(topic_names.try_into()?),
                    internal: true,
                    ..TopicFilter::default()
                },
                data_dir: self.scratch.path().to_owned(),
                pin_dirs: Vec::new(),
                once: true,
                only_gaps: true,
                assume_committed: self.options.assume_committed,
                ..config.offload()?
            };
            let offloader = open_offloader(config, &self.repair.archive, settings)?;
            offloader.run(CancellationToken::new()).await?;
            totals.errors.extend(offloader.progress().problems);
        }
        let sidecar = config.admin.listen.as_ref();
        let sidecar_notified = match sidecar {
            Some(address) => {
                request_reread(address).await.inspect_err(|error| tracing::warn!("{error}")).is_ok()
            }
            None => false,
        };
        for (partition, gaps_before) in &totals.damaged {
            let id = &partition.id;
            let remaining = partition.manifest().await?.damaged_offsets();
            let is_filled = |gap: &&Range<Offset>| {
                remaining.iter().all(|it| it.end <= gap.start || gap.end <= it.start)
            };
            for gap in gaps_before.iter().filter(is_filled) {
                self.observer.replaced(id, gap)?;
            }
            let advice = match sidecar_notified {
                true => "the sidecar now fills it if its replica has them",
                false => {
                    "if a replica has them, repeat this with its --log-dir or its sidecar's --admin"
                }
            };
            totals.errors.extend(remaining.iter().map(|gap| {
                let message = format_args!(
                    "{} are a gap; {advice}, and otherwise run `frostline accept-gap --before {}`",
                    describe_offsets(gap),
                    gap.end
                );
                Error::damaged(message).at(id)
            }));
        }
        Ok(())
    }
}

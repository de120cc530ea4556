//! A whole run of `frostline repair`: every topic's files, and then records from replicas.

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
use crate::maintain::{Configured, Repair, RepairStep};
use crate::offload::Settings;
use crate::shred::ShredChoice;

pub struct RepairOptions {
    /// Only this topic, with the earlier ones of its name.
    pub topic: Option<String>,
    /// For the config's log dirs, if they are copies that have no checkpoint.
    pub assume_committed: bool,
    pub deep: bool,
    pub dry_run: bool,
}

/// Is told what a run does, as it happens.
pub trait Observer: Sync {
    /// Returns what to call with each number of bytes read, and with how many more will be.
    fn begin_partition(&self, name: &str) -> impl Fn(u64, u64) + Send + Sync;
    fn steps(&self, place: &str, steps: &[RepairStep]) -> Result<()>;
    /// Every topic has had its turn.
    fn checked(&self, totals: &Totals) -> Result<()>;
    fn replaced(&self, partition: &PartitionId, offsets: &Range<Offset>) -> Result<()>;
}

#[derive(Default)]
pub struct Totals {
    pub partitions: u64,
    pub steps: u64,
    /// Partitions with gaps that damage has left.
    pub damaged: Vec<(Partition, Vec<Range<Offset>>)>,
    /// Those whose readers now wait, because a tombstone may be missing.
    doubted: Vec<Partition>,
    errors: Vec<Error>,
}

struct Run<'a, O> {
    config: &'a Config,
    options: &'a RepairOptions,
    observer: &'a O,
    repair: Repair,
    scratch: TempDir,
    totals: Mutex<Totals>,
}

/// Returns an error for each thing that it could not mend.
pub async fn repair(
    config: &Config,
    options: &RepairOptions,
    observer: &impl Observer,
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
    Run { config, options, observer, repair, scratch, totals: Mutex::default() }.run().await
}

impl<O: Observer> Run<'_, O> {
    async fn run(&self) -> Result<Vec<Error>> {
        let archive = &self.repair.archive;
        if archive.repair_marker().await? {
            self.report("the archive", &[RepairStep::Marker])?;
        }
        archive.require().await?;
        if !self.options.dry_run {
            archive.probe().await?;
        }
        let results = for_each_topic(self.names().await?, 1, |name| self.repair_topic(name)).await;
        let mut totals = std::mem::take(&mut *lock(&self.totals));
        totals
            .errors
            .extend(results.into_iter().filter_map(|(name, result)| Some(result.err()?.at(name))));
        self.observer.checked(&totals)?;
        if !self.options.dry_run {
            if !totals.damaged.is_empty() {
                self.replace_damaged(&mut totals).await?;
            }
            for partition in &totals.doubted {
                let end = partition.manifest().await?.doubted_below();
                totals.errors.extend(
                    end.map(|end| Error::damaged(missed_tombstones(end)).at(&partition.id)),
                );
            }
        }
        self.repair.uploads.abort_abandoned().await.map(|()| totals.errors)
    }

    async fn names(&self) -> Result<Vec<TopicName>> {
        let mut names = self.repair.archive.topic_names().await?;
        let Some(wanted) = &self.options.topic else { return Ok(names) };
        let earlier = Topic::split_name(wanted).map(|(name, _)| name);
        names.retain(|name| name.as_str() == wanted || earlier.as_ref() == Some(name));
        if names.is_empty() { Err(no_such_topic(wanted)) } else { Ok(names) }
    }

    /// What the config says of a topic's shredding, for a `topic.json` that must be written again.
    async fn configured_shredding(&self, name: &TopicName) -> Result<Configured> {
        let rule = match ShredChoice::of(name, &self.config.shredding()?)? {
            ShredChoice::Unsaid => return Ok(Configured::Unsaid),
            ShredChoice::Clear => return Ok(Configured::Clear),
            ShredChoice::Sealed(rule) => rule,
        };
        let Some(keys) = open_keys(self.config)? else { return Ok(Configured::Unsaid) };
        let sealed = |keys| Configured::Sealed(Shredding { by: rule.by.to_string(), keys });
        Ok(keys.id().await?.map_or(Configured::Unsaid, sealed))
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
        let place = format!("{}-{}", topic.public_name(), partition.id.index);
        let progress = self.observer.begin_partition(&place);
        let mut steps = Vec::new();
        let result = self.repair.partition(topic, &partition, &mut steps, &progress).await;
        drop(progress);
        self.report(&place, &steps)?;
        lock(&self.totals).partitions += 1;
        let with_gaps = result.map_err(|error| lock(&self.totals).errors.push(error.at(&place)));
        for history in with_gaps.unwrap_or_default() {
            let gaps = history.manifest().await?.damaged_offsets();
            lock(&self.totals).damaged.push((history, gaps));
        }
        if steps.iter().any(|step| matches!(step, RepairStep::DoubtTombstones(_))) {
            lock(&self.totals).doubted.push(partition);
        }
        Ok(())
    }

    fn report(&self, place: &str, steps: &[RepairStep]) -> Result<()> {
        lock(&self.totals).steps += steps.len() as u64;
        self.observer.steps(place, steps)
    }

    /// Has replicas fill the gaps, and adds an error for each that remains.
    async fn replace_damaged(&self, totals: &mut Totals) -> Result<()> {
        let config = self.config;
        if !config.offload.log_dirs.is_empty() {
            let names: Vec<_> =
                totals.damaged.iter().map(|(it, _)| it.id.topic.to_string()).collect();
            let settings = Settings {
                topics: TopicFilter {
                    include: Some(names.try_into()?),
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
        let told = match sidecar {
            Some(address) => {
                request_reread(address).await.inspect_err(|error| tracing::warn!("{error}")).is_ok()
            }
            None => false,
        };
        for (partition, before) in &totals.damaged {
            let (id, remaining) = (&partition.id, partition.manifest().await?.damaged_offsets());
            for gap in before
                .iter()
                .filter(|gap| remaining.iter().all(|it| it.end <= gap.start || gap.end <= it.start))
            {
                self.observer.replaced(id, gap)?;
            }
            let next = match told {
                true => "the sidecar now fills it if its replica has them",
                false => {
                    "if a replica has them, repeat this with its --log-dir or its sidecar's --admin"
                }
            };
            totals.errors.extend(remaining.iter().map(|gap| {
                let message = format_args!(
                    "{} are a gap; {next}, and otherwise run `frostline accept-gap --before {}`",
                    describe_offsets(gap),
                    gap.end
                );
                Error::damaged(message).at(id)
            }));
        }
        Ok(())
    }
}

//! `frostline repair`

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::{SMALL_CACHE, count, fail_with, no_topic, open_archive, open_keys, progress_bar, say};
use crate::admin::request_reread;
use crate::archive::{Archive, Partition, Shredding, Topic, UploadSettings, Uploads};
use crate::cleanup::missed_tombstones;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::format::{Offset, TopicName};
use crate::globs::TopicFilter;
use crate::log::OsDisk;
use crate::maintain::{Configured, Repair, Step};
use crate::offload::{Offloader, Settings};
use crate::shred::Choice;
use crate::words::span;

#[derive(clap::Args)]
pub struct Arguments {
    /// Only this topic, with the earlier ones of its name
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    topic: Option<String>,
    /// A broker's log dir to replace damaged records from; may be repeated
    #[arg(long = "log-dir", value_name = "DIR")]
    log_dirs: Vec<PathBuf>,
    /// Take every record there as committed; for copied directories that have no checkpoint
    #[arg(long)]
    assume_committed: bool,
    /// Check only the sizes and indexes of listed segments, and not every byte
    #[arg(long)]
    quick: bool,
    /// Do it; without this, only say what would be done
    #[arg(long)]
    yes: bool,
}

#[derive(Default)]
struct Tally {
    partitions: u64,
    steps: u64,
    /// Partitions with gaps that damage has left.
    damaged: Vec<(Partition, Vec<Range<Offset>>)>,
    /// Those whose readers now wait, because a tombstone may be missing.
    doubted: Vec<Partition>,
    errors: Vec<Error>,
}

impl Arguments {
    pub async fn run(self, mut config: Config) -> Result<()> {
        if !self.log_dirs.is_empty() {
            config.offload.log_dirs.clone_from(&self.log_dirs);
        }
        let mut archive = open_archive(&config, SMALL_CACHE)?;
        if !self.yes {
            archive.store = archive.store.dry_run();
        }
        let scratch = tempfile::tempdir().map_err(Error::unavailable)?;
        let journal = scratch.path().join("journal");
        let uploads =
            Uploads::open(archive.clone(), &UploadSettings::default(), Arc::new(OsDisk), journal)?;
        let repair = Repair { archive: archive.clone(), uploads, deep: !self.quick };
        let mut tally = Tally::default();
        if archive.repair_marker().await? {
            self.print(&mut tally, "the archive", &[Step::Marker])?;
        }
        archive.require().await?;
        if self.yes {
            archive.probe().await?;
        }
        for name in self.names(&archive).await? {
            if let Err(error) = self.repair_topic(&config, &repair, &name, &mut tally).await {
                tally.errors.push(error.at(&name));
            }
        }
        let (steps, partitions) =
            (count(tally.steps, "repair"), count(tally.partitions, "partition"));
        say(match (tally.steps, self.yes) {
            (0, _) if !tally.damaged.is_empty() => {
                format!("Found no new damage in {partitions}, but gaps from earlier damage.")
            }
            (0, _) => format!("Found nothing to repair in {partitions}."),
            (_, true) => format!("Made {steps}, having checked {partitions}."),
            (_, false) => {
                format!("Would make {steps}, having checked {partitions}. Add --yes to go ahead.")
            }
        })?;
        if self.yes && !tally.damaged.is_empty() {
            self.replace_damaged(&config, &archive, scratch.path().to_owned(), &mut tally).await?;
        }
        for partition in tally.doubted.iter().filter(|_| self.yes) {
            let end = partition.manifest().await?.doubted_below();
            tally
                .errors
                .extend(end.map(|end| Error::damaged(missed_tombstones(end)).at(&partition.id)));
        }
        repair.uploads.abort_abandoned().await.and(fail_with(tally.errors))
    }

    async fn names(&self, archive: &Archive) -> Result<Vec<TopicName>> {
        let mut names = archive.topic_names().await?;
        let Some(wanted) = &self.topic else { return Ok(names) };
        let earlier = Topic::split_name(wanted).map(|(name, _)| name);
        names.retain(|name| name.as_str() == wanted || earlier.as_ref() == Some(name));
        if names.is_empty() { Err(no_topic(wanted)) } else { Ok(names) }
    }

    async fn repair_topic(
        &self,
        config: &Config,
        repair: &Repair,
        name: &TopicName,
        tally: &mut Tally,
    ) -> Result<()> {
        let shredding = async {
            let rule = match Choice::of(name, &config.shredding()?)? {
                Choice::Unsaid => return Ok(Configured::Unsaid),
                Choice::Clear => return Ok(Configured::Clear),
                Choice::Sealed(rule) => rule,
            };
            let Some(keys) = open_keys(config)? else { return Ok(Configured::Unsaid) };
            let sealed = |keys| Configured::Sealed(Shredding { by: rule.by.to_string(), keys });
            Ok(keys.id().await?.map_or(Configured::Unsaid, sealed))
        };
        self.print(tally, name.as_str(), &repair.topic_file(name, shredding).await?)?;
        for topic in repair.archive.topics_named(name).await? {
            for partition in topic.partition_ids().map(|id| repair.archive.partition(id)) {
                let place = format!("{}-{}", topic.public_name(), partition.id.index);
                let bar = progress_bar("{msg} {wide_bar} {bytes} of {total_bytes}, {eta} left")
                    .with_message(place.clone());
                let progress = |read, more| {
                    bar.inc_length(more);
                    bar.inc(read);
                };
                let mut steps = Vec::new();
                let result = repair.partition(&topic, &partition, &mut steps, &progress).await;
                drop(bar);
                self.print(tally, &place, &steps)?;
                tally.partitions += 1;
                for history in
                    result.map_err(|it| tally.errors.push(it.at(place))).unwrap_or_default()
                {
                    let gaps = history.manifest().await?.damaged_offsets();
                    tally.damaged.push((history, gaps));
                }
                if steps.iter().any(|step| matches!(step, Step::DoubtTombstones(_))) {
                    tally.doubted.push(partition);
                }
            }
        }
        Ok(())
    }

    fn print(&self, tally: &mut Tally, place: &str, steps: &[Step]) -> Result<()> {
        tally.steps += steps.len() as u64;
        let would = if self.yes { "" } else { "would " };
        steps.iter().try_for_each(|step| say(format_args!("{place}: {would}{step}")))
    }

    /// Has replicas fill the gaps, and adds an error for each that remains.
    async fn replace_damaged(
        &self,
        config: &Config,
        archive: &Archive,
        data_dir: PathBuf,
        tally: &mut Tally,
    ) -> Result<()> {
        if !config.offload.log_dirs.is_empty() {
            let names: Vec<_> =
                tally.damaged.iter().map(|(it, _)| it.id.topic.to_string()).collect();
            let settings = Settings {
                topics: TopicFilter {
                    include: Some(names.try_into()?),
                    internal: true,
                    ..TopicFilter::default()
                },
                data_dir,
                pin_dirs: Vec::new(),
                once: true,
                only_gaps: true,
                assume_committed: self.assume_committed,
                ..config.offload()?
            };
            let offloader =
                Offloader::new(archive.clone(), open_keys(config)?, Arc::new(OsDisk), settings)?;
            offloader.run(CancellationToken::new()).await?;
            tally.errors.extend(offloader.progress().problems);
        }
        let sidecar = config.admin.listen.as_ref();
        let told = match sidecar {
            Some(address) => {
                request_reread(address).await.inspect_err(|error| tracing::warn!("{error}")).is_ok()
            }
            None => false,
        };
        for (partition, before) in &tally.damaged {
            let (id, remaining) = (&partition.id, partition.manifest().await?.damaged_offsets());
            for gap in before
                .iter()
                .filter(|gap| remaining.iter().all(|it| it.end <= gap.start || gap.end <= it.start))
            {
                say(format_args!("{id}: replaced {} from a replica", span(gap)))?;
            }
            let next = match told {
                true => "the sidecar now fills it if its replica has them",
                false => {
                    "if a replica has them, repeat this with its --log-dir or its sidecar's --admin"
                }
            };
            tally.errors.extend(remaining.iter().map(|gap| {
                let message = format_args!(
                    "{} are a gap; {next}, and otherwise run `frostline accept-gap --before {}`",
                    span(gap),
                    gap.end
                );
                Error::damaged(message).at(id)
            }));
        }
        Ok(())
    }
}

//! `frostline maintain`

use std::collections::BTreeSet;
use std::ops::Range;

use super::ClusterFlag;
use super::output::{fail_if_any, print_line};
use crate::app::{
    KnownGroups, missing_login_warning, open_cluster_to_evict, open_maintainer, run_maintainer,
    start_service,
};
use crate::archive::PartitionId;
use crate::archive::cluster_metadata::SaveOutcome;
use crate::base::words::count;
use crate::base::{Error, Result, in_background};
use crate::config::Config;
use crate::format::Offset;
use crate::maintain::cluster::{ClusterMaintainer, EvictionReport};
use crate::maintain::{Action, PartitionReport, Settings};
use crate::serve::groups::{CommittedOffsets, ServedName};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    login: ClusterFlag,
    /// Do one round, print what it did, and exit
    #[arg(long)]
    once: bool,
    /// Print what one round would do and why, and change nothing
    #[arg(long)]
    dry_run: bool,
}

/// Prints one round, and counts what it did.
#[derive(Default)]
struct Printer {
    /// What comes before each action.
    mood: &'static str,
    /// Known only in a dry run.
    groups: Vec<CommittedOffsets>,
    partitions: BTreeSet<String>,
    changed: BTreeSet<String>,
    errors: Vec<Error>,
}

impl Arguments {
    pub async fn run(self, mut config: Config) -> Result<()> {
        let Self { login, once, dry_run } = self;
        config.set_bootstrap(login.cluster);
        if !once && !dry_run {
            return run_maintainer(&config).await;
        }
        in_background(Self::run_one_round(config, dry_run)).await?
    }

    async fn run_one_round(mut config: Config, dry_run: bool) -> Result<()> {
        if dry_run {
            // The maintainer whose config this is may be running, and have the port.
            config.admin.listen = None;
        }
        let (maintainer, _journal) =
            open_maintainer(&config, Settings { dry_run, ..config.maintain()? })?;
        let mut cluster = open_cluster_to_evict(&config, &maintainer.archive)?;
        missing_login_warning(&config)?.inspect(|warning| tracing::warn!("{warning}"));
        let stop = start_service(&config).await?.stop.clone();
        let groups = KnownGroups::new(&config)?;
        let mut printer =
            Printer { mood: if dry_run { "would " } else { "" }, ..Printer::default() };
        let round = async {
            maintainer.archive.require_master_key().await?;
            if let Some(cluster) = &mut cluster {
                cluster.settings.dry_run = dry_run;
                cluster.check_settings().await?;
            }
            if dry_run {
                printer.groups = groups.read().await;
            }
            // The brokers' disks come first, since compaction in the bucket can take hours.
            if let Some(cluster) = &cluster {
                maintainer.archive.require().await?;
                printer.work_on_cluster(cluster).await?;
            }
            maintainer.round(|report| printer.print_maintenance(report)).await
        };
        stop.run_until_cancelled(round)
            .await
            .unwrap_or(Err(Error::unavailable("stopped early; run it again to carry on")))?;
        let verb = if dry_run { "Would change" } else { "Changed" };
        let partitions = count(printer.partitions.len() as u64, "partition");
        print_line(format_args!("{verb} {} of {partitions}.", printer.changed.len()))?;
        if dry_run && printer.groups.is_empty() && cluster.is_none() {
            print_line(
                "No consumer groups are known. Give --cluster, or the --data-dir of a server.",
            )?;
        }
        fail_if_any(printer.errors)
    }
}

impl Printer {
    async fn work_on_cluster(&mut self, cluster: &ClusterMaintainer) -> Result<()> {
        let mut failures =
            Vec::from_iter(cluster.evict(|report| self.print_eviction(report)).await.err());
        for report in cluster.save_metadata().await {
            if report.outcome != SaveOutcome::Unchanged {
                print_line(format_args!("cluster: {}save its {}", self.mood, report.kind))?;
            }
            report.log();
            failures.extend(report.failure);
        }
        // A cluster that cannot be reached fails each step in the same way.
        failures.dedup_by_key(|error| error.to_string());
        self.errors.extend(failures);
        Ok(())
    }

    fn print_eviction(&mut self, report: EvictionReport) -> Result<()> {
        let name = report.name();
        self.partitions.insert(name.clone());
        self.errors.extend(report.failure.map(|error| error.at(&name)));
        if let Some(evicted) = &report.evicted {
            print_line(format_args!("{name}: {}{evicted}", self.mood))?;
            self.print_unread(&name, &evicted.id, &evicted.offsets)?;
            self.changed.insert(name.clone());
        }
        let further = if report.evicted.is_some() { " further" } else { "" };
        report
            .hold
            .map_or(Ok(()), |hold| print_line(format_args!("{name}: not evicted{further}: {hold}")))
    }

    fn print_maintenance(&mut self, report: PartitionReport) -> Result<()> {
        let name = &report.name;
        self.partitions.insert(name.clone());
        self.errors.extend(report.errors.into_iter().map(|error| error.at(name)));
        report.warnings.iter().for_each(|warning| tracing::warn!(partition = %name, "{warning}"));
        for action in &report.actions {
            print_line(format_args!("{name}: {}{action}", self.mood))?;
            self.changed.insert(name.clone());
            if let (Action::Expire { offsets, set_aside: None, .. }, Some(id)) =
                (action, &report.partition)
            {
                self.print_unread(name, id, offsets)?;
            }
        }
        Ok(())
    }

    /// Names the groups that have not read all of `offsets`.
    fn print_unread(&self, name: &str, id: &PartitionId, offsets: &Range<Offset>) -> Result<()> {
        let names = ServedName::all(&id.topic, id.topic_id);
        for (group, committed) in self.groups.iter().flatten() {
            let commits = names.iter().filter_map(|name| committed.get(&(name.clone(), id.index)));
            let unread = commits
                .filter(|commit| commit.topic_id == id.topic_id && commit.offset < offsets.end);
            if let Some(commit) = unread.max_by_key(|commit| commit.offset) {
                let first = commit.offset.max(offsets.start);
                let last = offsets.end + -1;
                print_line(format_args!(
                    "{name}:   group {group:?} has not read offsets {first} to {last}"
                ))?;
            }
        }
        Ok(())
    }
}

//! `frostline maintain`

use super::output::{fail_if_any, print_line};
use crate::app::{KnownGroups, open_maintainer, run_maintainer, start_service};
use crate::base::words::count;
use crate::base::{Error, Result};
use crate::config::Config;
use crate::maintain::{Action, PartitionReport, Settings};
use crate::serve::groups::{CommittedOffsets, ServedName};

#[derive(clap::Args)]
pub struct Arguments {
    /// Do one round, print what it did, and exit
    #[arg(long)]
    once: bool,
    /// Print what one round would do and why, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Arguments {
    pub async fn run(self, config: Config) -> Result<()> {
        if !self.once && !self.dry_run {
            return run_maintainer(&config).await;
        }
        let settings = Settings { dry_run: self.dry_run, ..config.maintain()? };
        let (maintainer, _journal) = open_maintainer(&config, settings)?;
        let stop = start_service(&config).await?.stop.clone();
        let groups = KnownGroups::new(&config)?;
        let groups = if self.dry_run { groups.read().await } else { Vec::new() };
        let mut partitions = 0;
        let mut changed = 0;
        let mut errors = Vec::new();
        let round = maintainer.round(|report| {
            partitions += 1;
            changed += u64::from(!report.actions.is_empty());
            errors.extend(report.errors.iter().map(|error| error.clone().at(&report.name)));
            self.print(&report, &groups)
        });
        stop.run_until_cancelled(round)
            .await
            .unwrap_or(Err(Error::unavailable("stopped early; run it again to carry on")))?;
        let verb = if self.dry_run { "Would change" } else { "Changed" };
        print_line(format_args!("{verb} {changed} of {}.", count(partitions, "partition")))?;
        if self.dry_run && groups.is_empty() {
            print_line(
                "No consumer groups are known. Give the --data-dir of a server, or set serve.upstream.",
            )?;
        }
        fail_if_any(errors)
    }

    /// Prints a partition's actions. After an expiry, it names the groups that had not read those
    /// offsets.
    fn print(&self, report: &PartitionReport, groups: &[CommittedOffsets]) -> Result<()> {
        let name = &report.name;
        report.warnings.iter().for_each(|warning| tracing::warn!(partition = %name, "{warning}"));
        for action in &report.actions {
            print_line(format_args!(
                "{name}: {}{action}",
                if self.dry_run { "would " } else { "" }
            ))?;
            let (Action::Expire { offsets, set_aside: None, .. }, Some(id)) =
                (action, &report.partition)
            else {
                continue;
            };
            let names = ServedName::all(&id.topic, id.topic_id);
            for (group, committed) in groups.iter().flatten() {
                let commits =
                    names.iter().filter_map(|name| committed.get(&(name.clone(), id.index)));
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
        }
        Ok(())
    }
}

//! `frostline maintain`

use super::output::{fail_with, say};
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
        let (mut partitions, mut changed, mut errors) = (0, 0, Vec::new());
        let round = maintainer.round(|outcome| {
            (partitions, changed) =
                (partitions + 1, changed + u64::from(!outcome.actions.is_empty()));
            errors.extend(outcome.errors.iter().map(|error| error.clone().at(&outcome.name)));
            self.print(&outcome, &groups)
        });
        stop.run_until_cancelled(round)
            .await
            .unwrap_or(Err(Error::unavailable("stopped early; run it again to carry on")))?;
        let verb = if self.dry_run { "Would change" } else { "Changed" };
        say(format_args!("{verb} {changed} of {}.", count(partitions, "partition")))?;
        if self.dry_run && groups.is_empty() {
            say(
                "No consumer groups are known. Give the --data-dir of a server, or set serve.upstream.",
            )?;
        }
        fail_with(errors)
    }

    fn print(&self, outcome: &PartitionReport, groups: &[CommittedOffsets]) -> Result<()> {
        let name = &outcome.name;
        outcome.warnings.iter().for_each(|warning| tracing::warn!(partition = %name, "{warning}"));
        for action in &outcome.actions {
            say(format_args!("{name}: {}{action}", if self.dry_run { "would " } else { "" }))?;
            let (Action::Expire { offsets, set_aside: None, .. }, Some(id)) =
                (action, &outcome.partition)
            else {
                continue;
            };
            let names = ServedName::all(&id.topic, id.topic_id);
            for (group, committed) in groups.iter().flatten() {
                let here = names.iter().filter_map(|name| committed.get(&(name.clone(), id.index)));
                let unread =
                    here.filter(|at| at.topic_id == id.topic_id && at.offset < offsets.end);
                if let Some(at) = unread.max_by_key(|at| at.offset) {
                    let (first, last) = (at.offset.max(offsets.start), offsets.end + -1);
                    say(format_args!(
                        "{name}:   group {group:?} has not read offsets {first} to {last}"
                    ))?;
                }
            }
        }
        Ok(())
    }
}

//! `frostline maintain`

use std::sync::Arc;

use super::{KnownGroups, SMALL_CACHE, become_service, count, fail_with, open_archive, say};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::groups::{ServedName, Table};
use crate::log::{OsDisk, lock_dir};
use crate::maintain::{Action, Maintainer, Outcome, Settings};

#[derive(clap::Args)]
pub struct Arguments {
    /// Do one round, print what it did, and exit
    #[arg(long)]
    once: bool,
    /// Print what one round would do and why, and change nothing
    #[arg(long)]
    dry_run: bool,
}

/// A maintainer, and what keeps its journal from other processes.
pub fn open(config: &Config, settings: Settings) -> Result<(Maintainer, impl Send + use<>)> {
    let own = config.data_dir().join("maintain");
    // A second maintainer on one data directory does without a journal that outlasts it.
    let held =
        (config.data_dir.is_some() && !settings.dry_run).then(|| lock_dir(&own).ok()).flatten();
    let scratch = held.is_none().then(tempfile::tempdir).transpose().map_err(Error::unavailable)?;
    let journal = scratch.as_ref().map_or(own, |dir| dir.path().to_owned()).join("uploads");
    Ok((
        Maintainer::new(open_archive(config, SMALL_CACHE)?, Arc::new(OsDisk), journal, settings)?,
        (held, scratch),
    ))
}

impl Arguments {
    pub async fn run(self, config: Config) -> Result<()> {
        let (maintainer, _journal) =
            open(&config, Settings { dry_run: self.dry_run, ..config.maintain()? })?;
        let board = become_service(&config).await?;
        let (stop, groups) = (&board.stop, KnownGroups::new(&config)?);
        if !self.once && !self.dry_run {
            board.show_archive(&maintainer.archive);
            groups.show(&board, &config)?;
            board.set_serving();
            tracing::info!(store = %config.store()?, "maintaining");
            return stop.run_until_cancelled(Arc::new(maintainer).run()).await.unwrap_or(Ok(()));
        }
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

    fn print(&self, outcome: &Outcome, groups: &[Table]) -> Result<()> {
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

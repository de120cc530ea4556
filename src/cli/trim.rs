//! `frostline trim`

use super::{choose_partition, say};
use crate::archive::Change;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::format::Offset;

#[derive(clap::Args)]
pub struct Arguments {
    /// The topic
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    topic: String,
    /// The partition
    #[arg(long, value_name = "N")]
    partition: i32,
    /// The first offset to keep
    #[arg(long, value_name = "OFFSET")]
    before: i64,
    /// Do it; this cannot be undone
    #[arg(long)]
    yes: bool,
}

impl Arguments {
    pub async fn run(self, config: &Config) -> Result<()> {
        let partition = choose_partition(config, &self.topic, self.partition).await?;
        let id = &partition.id;
        let before = Offset(self.before);
        if !self.yes {
            let held = partition.manifest().await?.offsets();
            let beyond = if before > held.end { ", and never archive those up to it" } else { "" };
            return Err(Error::usage(format_args!(
                "{id} starts at {} and ends before {}; this would drop its offsets below {before} for \
                 good{beyond}; add --yes to go ahead",
                held.start, held.end
            )));
        }
        partition.archive.prepare_for_writing().await?;
        let manifest = partition.amend(Change::Trim { before }, before.max(Offset::ZERO)).await?;
        say(format_args!("{id} now starts at offset {}.", manifest.start_offset))
    }
}

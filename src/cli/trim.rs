//! `frostline trim`

use super::output::print_line;
use crate::app::{SMALL_CACHE, open_archive};
use crate::base::{Error, Result};
use crate::config::Config;
use crate::format::{Offset, PartitionIndex};
use crate::maintain::trim;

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
        let archive = open_archive(config, SMALL_CACHE)?;
        let partition =
            archive.choose_partition(&self.topic, PartitionIndex(self.partition)).await?;
        let id = &partition.id;
        let before = Offset(self.before);
        if !self.yes {
            let archived = partition.manifest().await?.offsets();
            let beyond =
                if before > archived.end { ", and never archive those up to it" } else { "" };
            return Err(Error::usage(format_args!(
                "{id} starts at {} and ends before {}; this would drop its offsets below {before} for \
                 good{beyond}; add --yes to go ahead",
                archived.start, archived.end
            )));
        }
        let manifest = trim(&partition, before).await?;
        print_line(format_args!("{id} now starts at offset {}.", manifest.start_offset))
    }
}

//! `frostline trim`

use super::{choose_topics, say};
use crate::archive::Change;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::format::{Offset, PartitionIndex};

#[derive(clap::Args)]
pub struct Arguments {
    /// The topic
    #[arg(long, value_name = "NAME")]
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
        let (archive, topics) = choose_topics(config, Some(&self.topic)).await?;
        let id = topics.iter().find_map(|topic| topic.partition(PartitionIndex(self.partition)));
        let id = id.ok_or_else(|| {
            Error::refused(format_args!("{} has no partition {}", self.topic, self.partition))
        })?;
        let (partition, before) = (archive.partition(id.clone()), Offset(self.before));
        if !self.yes {
            let held = partition.manifest().await?.offsets();
            let beyond = if before > held.end { ", and never archive those up to it" } else { "" };
            return Err(Error::usage(format_args!(
                "{id} starts at {} and ends before {}; this would drop its offsets below {before} for \
                 good{beyond}; add --yes to go ahead",
                held.start, held.end
            )));
        }
        archive.prepare_for_writing().await?;
        let mut snapshot = partition.load_or_create(before.max(Offset::ZERO), "").await?;
        partition.commit(&mut snapshot, &[Change::Trim { before }]).await?;
        say(format_args!("{id} now starts at offset {}.", snapshot.manifest.start_offset))
    }
}

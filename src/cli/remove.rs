//! `frostline remove`

use super::{choose_topics, count, say};
use crate::archive::Divergence;
use crate::config::{Config, Size};
use crate::error::{Error, Result};
use crate::maintain::remove;

#[derive(clap::Args)]
pub struct Arguments {
    /// The topic, or TOPIC.ID for an earlier one of that name
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    topic: String,
    /// Do it; this cannot be undone
    #[arg(long)]
    yes: bool,
}

impl Arguments {
    pub async fn run(self, config: &Config) -> Result<()> {
        let (archive, topics) = choose_topics(config, Some(&self.topic)).await?;
        let partitions: Vec<_> = topics
            .found
            .iter()
            .flat_map(|topic| topic.archived_ids())
            .map(|id| archive.partition(id))
            .collect();
        let (place, mut bytes) =
            (format!("{} of {}", count(partitions.len() as u64, "partition"), self.topic), 0);
        if !self.yes {
            let mut last_upload = None;
            for partition in &partitions {
                let manifest = partition.manifest().await?;
                let set_aside = manifest.divergences.iter().map(Divergence::bytes).sum::<u64>();
                let last =
                    partition.segment_at(&manifest.entries, manifest.next_offset + -1).await?;
                (bytes, last_upload) = (
                    bytes + manifest.size().1 + set_aside,
                    last_upload.max(last.map(|last| last.uploaded_at)),
                );
            }
            let written = last_upload
                .map(|at| format!(", last written {}", super::date(at)))
                .unwrap_or_default();
            return Err(Error::usage(format_args!(
                "this would delete {} in {place}{written}, for good; add --yes to go ahead",
                Size(bytes)
            )));
        }
        archive.probe().await?;
        for partition in &partitions {
            bytes += remove(partition).await?;
        }
        say(format_args!("Deleted {} in {place}.", Size(bytes)))
    }
}

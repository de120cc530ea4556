//! `frostline restore`

use std::path::PathBuf;

use super::output::{fail_if_any, print_line, progress_bar, show_progress};
use crate::app::{SMALL_CACHE, open_archive, open_keys};
use crate::base::words::count;
use crate::base::{Error, Result, Timestamp};
use crate::config::{Config, Size, parse_time};
use crate::format::{Offset, PartitionIndex, TopicId};
use crate::restore::{Restore, RestoreJob, Restored, check_complete};

#[derive(clap::Args)]
pub struct Arguments {
    /// Where the partition directories go
    #[arg(long, value_name = "DIR")]
    into: PathBuf,
    /// Only this topic; by default, every current one
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    topic: Option<String>,
    /// Only this partition; may be repeated
    #[arg(long = "partition", value_name = "N", requires = "topic")]
    partitions: Vec<i32>,
    /// The id that the new cluster gave the topic
    #[arg(long, value_name = "ID", requires = "topic", allow_hyphen_values = true)]
    topic_id: Option<TopicId>,
    /// Start at the batch that holds this offset
    #[arg(long, value_name = "OFFSET")]
    from_offset: Option<i64>,
    /// Stop before this offset
    #[arg(long, value_name = "OFFSET")]
    to_offset: Option<i64>,
    /// Start at the first record at or after this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    from_time: Option<Timestamp>,
    /// Stop before the first record at or after this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    to_time: Option<Timestamp>,
    /// Keep leader epochs, for a cluster whose controller survived
    #[arg(long)]
    keep_epochs: bool,
    /// The size of each segment file, and of the steps that a restore resumes at
    #[arg(long, value_name = "SIZE", default_value = "256MiB")]
    segment_bytes: Size,
}

impl Arguments {
    pub async fn run(self, config: &Config) -> Result<()> {
        let backwards =
            |from: Option<i64>, to: Option<i64>| from.zip(to).is_some_and(|(from, to)| from > to);
        if backwards(self.from_offset, self.to_offset)
            || backwards(self.from_time.map(|t| t.0), self.to_time.map(|t| t.0))
        {
            return Err(Error::usage("the range to restore ends before it starts"));
        }
        let restore = Restore {
            from_offset: self.from_offset.map(Offset),
            to_offset: self.to_offset.map(Offset),
            from_time: self.from_time,
            to_time: self.to_time,
            topic_id: self.topic_id,
            keep_epochs: self.keep_epochs,
            segment_bytes: self.segment_bytes.0,
        };
        let archive = open_archive(config, SMALL_CACHE)?;
        let indexes: Vec<_> = self.partitions.iter().copied().map(PartitionIndex).collect();
        let job = RestoreJob::plan(
            &archive,
            open_keys(config)?,
            self.topic.as_deref(),
            &indexes,
            &self.into,
        )
        .await?;
        let mut errors = job.errors.clone();
        for partition in &job.partitions {
            let restore_partition = async {
                let history = job.history(partition).await?;
                let bar = progress_bar("{msg} {wide_bar} {percent}%, {eta} left")
                    .with_message(partition.id.to_string());
                let restored = restore.run(&history, &self.into, show_progress(bar)).await?;
                print_line(format_args!("{}: {}", partition.id, describe(&restored)))?;
                check_complete(&history, &restored)
            };
            errors.extend(restore_partition.await.err());
        }
        fail_if_any(errors)
    }
}

fn describe(restored: &Restored) -> String {
    let Restored { offsets, bytes, withheld, closed_transactions, gaps } = restored;
    let mut parts = vec![match offsets.is_empty() {
        true => format!("empty at offset {}", offsets.start),
        false => format!("offsets {} to {}, {}", offsets.start, offsets.end + -1, Size(*bytes)),
    }];
    parts.extend(gaps.iter().map(|gap| format!("gap at {} to {}", gap.start, gap.end + -1)));
    parts.extend(
        (*withheld > 0)
            .then(|| format!("left out {} of unknown outcome", count(*withheld, "record"))),
    );
    parts.extend(
        (*closed_transactions > 0)
            .then(|| format!("closed {}", count(*closed_transactions, "transaction"))),
    );
    parts.join("; ")
}

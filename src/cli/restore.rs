//! `frostline restore`

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::{choose_topics, count, fail_with, open_keys, progress_bar, say};
use crate::archive::{Partition, Topics};
use crate::cleanup::missed_tombstones;
use crate::config::{Config, Size, parse_time};
use crate::error::{Error, Result};
use crate::format::{Offset, Timestamp, TopicId};
use crate::log::{LogDir, OsDisk, lock_dir};
use crate::maintain::{Restore, Restored};
use crate::replay::History;
use crate::shred::Keys;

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
        let (archive, Topics { found: mut topics, unreadable }) =
            choose_topics(config, self.topic.as_deref()).await?;
        topics.retain(|topic| topic.current || self.topic.is_some());
        let mut ids: Vec<_> = topics.iter().flat_map(|topic| topic.archived_ids()).collect();
        if let Some(absent) =
            self.partitions.iter().find(|&&n| !ids.iter().any(|id| id.index.0 == n))
        {
            return Err(Error::refused(format_args!(
                "the archive has no partition {absent} of that topic"
            )));
        }
        ids.retain(|id| self.partitions.is_empty() || self.partitions.contains(&id.index.0));
        if LogDir::new(Arc::new(OsDisk), self.into.clone()).broker_is_running()? {
            return Err(Error::refused("a broker is running here; stop it, or restore elsewhere")
                .at(self.into.display()));
        }
        let keys = open_keys(config)?;
        if let Some(sealed) =
            topics.iter().find(|topic| topic.shredding.is_some() && keys.is_none())
        {
            return Err(Error::refused(format_args!(
                "{} is shredded; give --config with its [shred] table",
                sealed.public_name()
            )));
        }
        let _lock = lock_dir(&self.into)?;
        let mut errors = Vec::from_iter(unreadable.into_iter().map(|(_, error)| error));
        for id in ids {
            // By default its directory gets the id that the brokers know.
            let topic = topics.iter().find(|topic| topic.id == id.topic_id);
            let mut partition = archive.partition(id);
            partition.id.topic_id =
                topic.and_then(|it| it.broker_id).unwrap_or(partition.id.topic_id);
            errors.extend(self.restore(&restore, partition, keys.clone()).await.err());
        }
        fail_with(errors)
    }

    async fn restore(
        &self,
        restore: &Restore,
        partition: Partition,
        keys: Option<Arc<Keys>>,
    ) -> Result<()> {
        let id = partition.id.clone();
        let manifest = partition.checked_manifest().await?.unwrap_or_default();
        let history = History::new(partition, manifest.clone()).with_keys(keys);
        let bar =
            progress_bar("{msg} {wide_bar} {percent}%, {eta} left").with_message(id.to_string());
        let advance =
            move |done, total| bar.update(|state| (state.set_len(total), state.set_pos(done)).1);
        let restored = restore.run(&history, &self.into, advance).await?;
        say(format_args!("{id}: {}", describe(&restored)))?;
        let is_accepted = |gap: &&Range<Offset>| {
            manifest.accepted_gaps.iter().any(|it| it.start <= gap.start && gap.end <= it.end)
        };
        let gaps = restored.gaps.iter().filter(|gap| !is_accepted(gap)).count() as u64;
        if gaps > 0 {
            let message = format_args!(
                "all that the archive holds is restored, around {}",
                count(gaps, "gap")
            );
            return Err(Error::damaged(message).at(id));
        }
        match manifest.doubted_below().filter(|&end| restored.offsets.start < end) {
            Some(end) => {
                Err(Error::damaged(missed_tombstones(end))
                    .at(format_args!("{id} is restored, but")))
            }
            None => Ok(()),
        }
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

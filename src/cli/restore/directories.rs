//! `frostline restore --into`

use std::path::Path;

use super::Arguments;
use crate::app::{SMALL_CACHE, open_archive, open_keys};
use crate::base::words::count;
use crate::base::{Error, Result};
use crate::cli::output::{fail_if_any, print_line, progress_bar, show_progress};
use crate::config::{Config, Size};
use crate::format::{Offset, PartitionIndex};
use crate::restore::{Restore, RestoreJob, Restored, check_complete};

impl Arguments {
    pub(super) async fn write_directories(&self, config: &Config, into: &Path) -> Result<()> {
        if self.topics.len() > 1 {
            return Err(Error::usage("with --into, give one --topic, or none for every topic"));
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
        archive.require_master_key().await?;
        let indexes: Vec<_> = self.partitions.iter().copied().map(PartitionIndex).collect();
        let job = RestoreJob::plan(
            &archive,
            open_keys(config)?,
            self.topics.first().map(String::as_str),
            &indexes,
            into,
        )
        .await?;
        let mut errors = job.errors.clone();
        for partition in &job.partitions {
            let restore_partition = async {
                let history = job.history(partition).await?;
                let bar = progress_bar("{msg} {wide_bar} {percent}%, {eta} left")
                    .with_message(partition.id.to_string());
                let restored = restore.run(&history, into, show_progress(bar)).await?;
                print_line(format_args!("{}: {}", partition.id, describe(&restored)))?;
                check_complete(&history, &restored)
            };
            errors.extend(restore_partition.await.err());
        }
        fail_if_any(errors)
    }
}

pub(super) fn describe(restored: &Restored) -> String {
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

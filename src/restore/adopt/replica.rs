//! A stopped broker's directory for one partition: what it holds, and how it is replaced.

use std::os::unix::fs::MetadataExt;
use std::{fmt, fs};

use crate::archive::PartitionId;
use crate::base::{Error, IoContext, Result, TopicName, blocking};
use crate::format::{Offset, PartitionIndex, TopicId};
use crate::log::LogDir;
use crate::replay::History;
use crate::restore::partition::{publish, work_dir_name};
use crate::restore::progress::Progress;
use crate::restore::{Restore, Restored};

/// A replica of a topic that was created for an adoption.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EmptyReplica {
    pub topic: TopicName,
    pub index: PartitionIndex,
}

impl fmt::Display for EmptyReplica {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}-{}", self.topic, self.index)
    }
}

/// The topic id of each replica in a log dir that has one. An interrupted `replace` leaves it only in
/// the work directory.
pub(super) fn topic_ids(log_dir: &LogDir) -> Result<Vec<(TopicName, TopicId)>> {
    let mut found = Vec::new();
    for (topic, index) in log_dir.partitions()? {
        let id = log_dir.partition(&topic, index).topic_id()?;
        found.extend(id.map(|(id, _)| (topic, id)));
    }
    let names = log_dir.disk.list(&log_dir.path).doing("list", &log_dir.path)?;
    for name in names.iter().filter(|name| name.ends_with(".restoring")) {
        let progress = Progress::find(&log_dir.path.join(name))?;
        found.extend(progress.and_then(|it| Some((it.source.topic, it.request.topic_id?))));
    }
    Ok(found)
}

impl EmptyReplica {
    pub(super) fn has_adopted(&self, log_dir: &LogDir, topic_id: TopicId) -> Result<bool> {
        let progress = Progress::find(&log_dir.partition(&self.topic, self.index).path)?;
        Ok(progress.is_some_and(|it| it.request.topic_id == Some(topic_id)))
    }

    /// Fails if the replica has ever had a record, or if the broker could not read what this process
    /// writes in its place.
    pub(super) fn check_replaceable(&self, log_dir: &LogDir) -> Result<()> {
        let dir = log_dir.partition(&self.topic, self.index);
        let segments = dir.segments()?.unwrap_or_default();
        if segments.iter().any(|file| file.stat.len > 0 || file.base > Offset::ZERO) {
            return Err(Error::refused("it has records, which an adoption would overwrite")
                .remedy("delete the topic, create it again, and keep producers away until every broker has adopted")
                .at(dir.path.display()));
        }
        let owner = fs::metadata(&dir.path).doing("read", &dir.path)?.uid();
        if owner != rustix::process::geteuid().as_raw() {
            return Err(Error::refused(format_args!("it belongs to user {owner}"))
                .remedy(
                    "run this as the broker's user, since only their owner can read the new files",
                )
                .at(dir.path.display()));
        }
        Ok(())
    }

    pub(super) async fn replace(
        &self,
        log_dir: &LogDir,
        history: &History,
        restore: Restore,
    ) -> Result<Restored> {
        let id: &PartitionId = &history.partition.id;
        let work_dir = log_dir.path.join(work_dir_name(id));
        // An interrupted run keeps its start, although a rewrite in the bucket may have moved it.
        let begun = blocking(|| Progress::find(&work_dir))?.map(|progress| progress.request);
        let begun =
            begun.filter(|it| it.topic_id == restore.topic_id && it.to_offset == restore.to_offset);
        let restored =
            begun.unwrap_or(restore).fill_work_dir(history, &log_dir.path, |_, _| ()).await?;
        blocking(|| {
            self.check_replaceable(log_dir)?;
            let dir = log_dir.partition(&self.topic, self.index).path;
            for name in log_dir.disk.list(&dir).doing("list", &dir)? {
                let path = dir.join(name);
                fs::remove_file(&path).doing("remove", &path)?;
            }
            publish(&log_dir.path, id)
        })?;
        Ok(restored)
    }
}

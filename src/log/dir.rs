//! Read-only views of a broker's log dir and of one partition in it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::reader;
use crate::base::{
    Disk, Error, IfPresent, IoContext, OsDisk, Position, Result, Stat, Timestamp, TopicName, lock,
};
use crate::format::checkpoint::{self, PartitionOffsets};
use crate::format::names::{self, Stage};
use crate::format::{EpochHistory, HEADER_LEN, Malformed, Offset, PartitionIndex, TopicId};

/// A checkpoint file with one offset for each partition, as last read: the high watermarks, or the
/// cleaner's offsets.
#[derive(Clone, Default)]
pub struct OffsetCheckpoint {
    /// How many times this process has seen the file replaced.
    pub rewrites: u64,
    pub offsets: Arc<PartitionOffsets>,
    /// `None` if there is no such file.
    pub file: Option<Stat>,
}

/// One of a broker's `log.dirs`. Its methods block on the disk.
pub struct LogDir {
    pub disk: Arc<dyn Disk>,
    pub path: PathBuf,
    watermarks: Mutex<OffsetCheckpoint>,
    cleaner_offsets: Mutex<OffsetCheckpoint>,
}

impl LogDir {
    pub fn new(disk: Arc<dyn Disk>, path: PathBuf) -> Self {
        Self { disk, path, watermarks: Mutex::default(), cleaner_offsets: Mutex::default() }
    }

    pub fn partitions(&self) -> Result<Vec<(TopicName, PartitionIndex)>> {
        let listed = self.disk.list(&self.path).doing("list the log dir", &self.path)?;
        Ok(listed.iter().filter_map(|name| names::parse_partition_dir(name)).collect())
    }

    pub fn partition(&self, topic: &TopicName, index: PartitionIndex) -> PartitionDir {
        PartitionDir { disk: self.disk.clone(), path: self.path.join(format!("{topic}-{index}")) }
    }

    pub fn cluster_id(&self) -> Result<Option<String>> {
        let parse = |text: &str| Ok(checkpoint::parse_cluster_id(text));
        let found = read_text(&*self.disk, &self.path.join(names::META_PROPERTIES), parse)?;
        Ok(found.and_then(|(id, _)| id))
    }

    pub fn node_id(&self) -> Result<Option<i32>> {
        let parse = |text: &str| Ok(checkpoint::parse_node_id(text));
        let found = read_text(&*self.disk, &self.path.join(names::META_PROPERTIES), parse)?;
        Ok(found.and_then(|(id, _)| id))
    }

    pub fn broker_is_running(&self) -> Result<bool> {
        let path = self.path.join(names::LOCK);
        let held = self.disk.is_locked(&path).doing("ask about the lock on", &path);
        Ok(held.if_present()?.unwrap_or(false))
    }

    /// Whether the log dir has a file or directory of this name.
    pub fn has(&self, name: &str) -> Result<bool> {
        let path = self.path.join(name);
        Ok(self.disk.stat(&path).doing("read", &path).if_present()?.is_some())
    }

    /// The log's start offset, if its oldest records are only in Kafka's own tiered storage. A
    /// broker keeps the epochs of its whole log, so the sign is an epoch that starts below the
    /// first file. But a copied directory may just lack files, so the broker must also be running,
    /// or have a remote index cache.
    pub fn remote_from(
        &self,
        first_epoch_start: Option<Offset>,
        files: &[SegmentFile],
    ) -> Result<Option<Offset>> {
        let start = first_epoch_start
            .filter(|&start| files.first().is_some_and(|first| start < first.base));
        let is_tiered = start.is_some()
            && (self.broker_is_running()? || self.has(names::REMOTE_INDEX_CACHE)?);
        Ok(start.filter(|_| is_tiered))
    }

    pub fn watermarks(&self) -> Result<OffsetCheckpoint> {
        self.refresh(&self.watermarks, names::HIGH_WATERMARKS)
    }

    /// Whether the cleaner has ever worked on this partition.
    pub fn is_compacted(&self, partition: &(TopicName, PartitionIndex)) -> Result<bool> {
        Ok(self.cleaned_to(partition)?.is_some())
    }

    /// The partition's offset in the cleaner's checkpoint.
    pub fn cleaned_to(&self, partition: &(TopicName, PartitionIndex)) -> Result<Option<Offset>> {
        Ok(self
            .refresh(&self.cleaner_offsets, names::CLEANER_OFFSETS)?
            .offsets
            .get(partition)
            .copied())
    }

    /// Reads the checkpoint `name` again if the file has changed.
    fn refresh(&self, cached: &Mutex<OffsetCheckpoint>, name: &str) -> Result<OffsetCheckpoint> {
        let mut cached = lock(cached);
        let path = self.path.join(name);
        if self.disk.stat(&path).doing("read", &path).if_present()? != cached.file {
            let (offsets, file) = read_text(&*self.disk, &path, checkpoint::parse_offsets)?.unzip();
            let offsets = Arc::new(offsets.unwrap_or_default());
            *cached = OffsetCheckpoint { rewrites: cached.rewrites + 1, offsets, file };
        }
        Ok(cached.clone())
    }
}

/// A partition directory's topic id and leader epochs, which together say which log it holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionIdentity {
    /// The topic id, and when `partition.metadata` was written. `None` if the directory has no id.
    pub topic: Option<(TopicId, Timestamp)>,
    pub epochs: EpochHistory,
    /// When the topic id or the epochs were last written.
    pub changed_at: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SegmentFile {
    pub base: Offset,
    pub stage: Stage,
    pub path: PathBuf,
    /// Its `len` is 0 if it is preallocated and has no batch yet.
    pub stat: Stat,
}

/// One replica's directory. Its methods block on the disk.
#[derive(Clone)]
pub struct PartitionDir {
    disk: Arc<dyn Disk>,
    pub path: PathBuf,
}

impl PartitionDir {
    pub fn at(path: &Path) -> Self {
        Self::on(Arc::new(OsDisk), path.to_owned())
    }

    pub fn on(disk: Arc<dyn Disk>, path: PathBuf) -> Self {
        Self { disk, path }
    }

    /// The topic id, and when `partition.metadata` was written.
    pub fn topic_id(&self) -> Result<Option<(TopicId, Timestamp)>> {
        let parse = |text: &str| (!text.is_empty()).then(|| checkpoint::parse_topic_id(text));
        let path = self.path.join(names::PARTITION_METADATA);
        let found = read_text(&*self.disk, &path, |text| parse(text).transpose())?;
        Ok(found.and_then(|(id, stat)| Some((id?, stat.modified))))
    }

    pub fn identity(&self) -> Result<PartitionIdentity> {
        let path = self.path.join(names::LEADER_EPOCHS);
        let epochs = read_text(&*self.disk, &path, checkpoint::parse_epochs)?;
        let topic = self.topic_id()?;
        let epochs_written_at = epochs.as_ref().map(|(_, stat)| stat.modified);
        let changed_at = epochs_written_at.max(topic.map(|(_, written_at)| written_at));
        let epochs = epochs.map(|(epochs, _)| epochs).unwrap_or_default();
        Ok(PartitionIdentity { topic, epochs, changed_at: changed_at.unwrap_or_default() })
    }

    /// The `.log` files by base offset, or `None` if the directory is gone.
    pub fn segments(&self) -> Result<Option<Vec<SegmentFile>>> {
        // A listing can miss a file that is renamed meanwhile, so two in a row must agree.
        let mut previous = None;
        for _ in 0..8 {
            let listed = self.disk.list(&self.path).doing("list", &self.path).if_present()?;
            let Some(mut listed) = listed else { return Ok(None) };
            listed.retain(|name| names::parse_segment_file(name).is_some());
            if let Some((_, files)) = previous.take_if(|(names, _)| *names == listed) {
                return Ok(Some(files));
            }
            let files = listed.iter().filter_map(|name| self.segment(name).transpose());
            previous = files.collect::<Result<_>>().if_present()?.map(|files| (listed, files));
        }
        Err(Error::unavailable("its files keep changing").at(self.path.display()))
    }

    fn segment(&self, name: &str) -> Result<Option<SegmentFile>> {
        let Some((base, stage)) = names::parse_segment_file(name) else { return Ok(None) };
        let path = self.path.join(name);
        let mut stat = self.disk.stat(&path).doing("read", &path)?;
        if stat.allocated < stat.len {
            let head = self.disk.open(&path).and_then(|file| file.read_at(Position(0), HEADER_LEN));
            if reader::is_blank(&head.doing("read", &path)?) {
                stat.len = 0;
            }
        }
        Ok(Some(SegmentFile { base, stage, path, stat }))
    }
}

fn read_text<T>(
    disk: &dyn Disk,
    path: &Path,
    parse: impl Fn(&str) -> Result<T, Malformed>,
) -> Result<Option<(T, Stat)>> {
    let Some((bytes, stat)) = disk.read(path)? else { return Ok(None) };
    let parsed = parse(&String::from_utf8_lossy(&bytes)).map_err(|cause| {
        Error::damaged(cause).at(path.display()).remedy("check that a Kafka broker wrote it")
    })?;
    Ok(Some((parsed, stat)))
}

//! One replica's directory, changed in the same order of file operations as a broker uses.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::cluster::CLUSTER_ID;
use super::disk::{BROKER_ROOT, MemoryDisk};
use super::orders;
use crate::archive::{PartitionId, UploadSettings};
use crate::base::lock;
use crate::format::{Batch, Offset, TopicId, checkpoint, names};
use crate::offload::Settings;

/// One partition's files in a broker's log dir, on a disk in memory.
pub struct ModelReplica {
    pub disk: Arc<MemoryDisk>,
    pub log_dir: PathBuf,
    pub id: PartitionId,
    /// Each segment's base offset and batches. The last is active.
    pub segments: Vec<(Offset, Vec<Batch>)>,
    /// Each leader epoch and its first offset.
    pub epochs: Vec<(i32, Offset)>,
    pub high_watermark: Offset,
    /// How far DeleteRecords has moved the log start.
    deleted_to: Offset,
}

impl ModelReplica {
    /// Partition 0 of `orders`, empty, on a running broker with a disk of its own.
    pub fn new() -> Self {
        Self::on(Arc::default(), "a", orders(0))
    }

    pub fn on(disk: Arc<MemoryDisk>, log_dir: &str, id: PartitionId) -> Self {
        let log_dir = Path::new(BROKER_ROOT).join(log_dir);
        let mut replica = Self {
            disk,
            log_dir,
            id,
            segments: Vec::new(),
            epochs: Vec::new(),
            high_watermark: Offset::ZERO,
            deleted_to: Offset::ZERO,
        };
        replica.set_running(true);
        replica.create();
        replica.checkpoint();
        replica
    }

    /// Settings with small upload parts and no file events, so changes are found by polling.
    pub fn sidecar_settings(&self) -> Settings {
        Settings {
            watch: false,
            max_lag: Duration::from_secs(20),
            takeover_after: Duration::from_secs(4),
            rescan_interval: Duration::from_secs(1),
            uploads: UploadSettings { part_size: 400, ..UploadSettings::default() },
            ..Settings::new(vec![self.log_dir.clone()], "/frostline".into())
        }
    }

    pub fn dir(&self) -> PathBuf {
        self.log_dir.join(self.id.to_string())
    }

    pub fn path(&self, base: Offset, extension: &str) -> PathBuf {
        self.dir().join(names::segment_file(base, extension))
    }

    fn create(&mut self) {
        let metadata = checkpoint::write_topic_id(self.id.topic_id);
        self.disk.files().write(&self.dir().join(names::PARTITION_METADATA), metadata.as_bytes());
        self.restart_at(Offset::ZERO);
    }

    /// Gives the log dir the id of the model cluster.
    pub fn join_cluster(&self) {
        let properties = format!("version=1\ncluster.id={CLUSTER_ID}\n");
        self.disk.files().write(&self.log_dir.join(names::META_PROPERTIES), properties.as_bytes());
    }

    /// Takes or releases the log dir's lock, which shows that a broker is running.
    pub fn set_running(&self, running: bool) {
        let mut files = self.disk.files();
        let path = self.log_dir.join(names::LOCK);
        if running {
            files.locks.insert(path)
        } else {
            files.locks.remove(&path)
        };
    }

    pub fn start(&self) -> Offset {
        self.segments[0].0.max(self.deleted_to)
    }

    pub fn end(&self) -> Offset {
        let (base, batches) = self.segments.last().unwrap();
        batches.last().map_or(*base, |last| last.header.next_offset())
    }

    /// Writes the high watermark to its checkpoint file.
    pub fn checkpoint(&self) {
        self.write_checkpoint(names::HIGH_WATERMARKS, self.high_watermark);
    }

    /// Sets this partition's line in a checkpoint file, and keeps the lines of other partitions.
    fn write_checkpoint(&self, name: &str, offset: Offset) {
        let mut files = self.disk.files();
        let path = self.log_dir.join(name);
        let old = files.get(&path).map(|file| lock(&file.bytes).clone()).unwrap_or_default();
        let mut all = checkpoint::parse_offsets(str::from_utf8(&old).unwrap()).unwrap();
        all.insert((self.id.topic.clone(), self.id.index), offset);
        let lines: Vec<_> = all
            .iter()
            .map(|((topic, index), offset)| format!("{topic} {index} {offset}\n"))
            .collect();
        files.write(&path, format!("0\n{}\n{}", lines.len(), lines.concat()).as_bytes());
    }

    fn write_epochs(&self) {
        let lines: Vec<_> =
            self.epochs.iter().map(|(epoch, start)| format!("{epoch} {start}\n")).collect();
        let text = format!("0\n{}\n{}", lines.len(), lines.concat());
        self.disk.files().write(&self.dir().join(names::LEADER_EPOCHS), text.as_bytes());
    }

    pub fn begin_epoch(&mut self, epoch: i32) {
        if self.epochs.last().is_none_or(|&(latest, _)| latest != epoch) {
            let end = self.end();
            self.epochs.retain(|&(older, start)| older < epoch && start < end);
            self.epochs.push((epoch, end));
            self.write_epochs();
        }
    }

    pub fn append(&mut self, batches: &[Batch]) {
        for batch in batches {
            self.begin_epoch(batch.header.leader_epoch.0);
            let file =
                self.disk.files().get(&self.path(self.segments.last().unwrap().0, "log")).unwrap();
            lock(&file.bytes).extend_from_slice(&batch.bytes);
            self.segments.last_mut().unwrap().1.push(batch.clone());
        }
    }

    pub fn roll(&mut self) {
        if self.segments.last().is_some_and(|(_, batches)| !batches.is_empty()) {
            self.disk.files().write(&self.path(self.end(), "log"), &[]);
            self.segments.push((self.end(), Vec::new()));
        }
    }

    /// Appends a closed, committed segment.
    pub fn segment(&mut self, batches: &[Batch]) {
        self.append(batches);
        self.roll();
        self.high_watermark = self.end();
    }

    fn mark_deleted(&self, base: Offset) {
        self.disk.files().rename(&self.path(base, "log"), &self.path(base, "log.deleted"));
    }

    /// Unlinks what was renamed for deletion.
    pub fn purge(&self) {
        let mut files = self.disk.files();
        for path in
            [files.paths(BROKER_ROOT, ".deleted"), files.paths(BROKER_ROOT, "-delete")].concat()
        {
            let _ = files.remove(&path);
        }
    }

    /// Retention: marks for deletion the closed, committed segments that end by `offset`.
    pub fn delete_before(&mut self, offset: Offset) {
        while self.segments.len() > 1 && self.segments[1].0 <= offset.min(self.high_watermark) {
            let (base, _) = self.segments.remove(0);
            self.mark_deleted(base);
        }
        self.truncate_epochs_before(self.start());
    }

    /// Moves the log start, which may lie inside the first file.
    pub fn delete_records(&mut self, before: Offset) {
        self.deleted_to = before.max(self.deleted_to);
        self.delete_before(before);
    }

    fn truncate_epochs_before(&mut self, start: Offset) {
        let begun = self.epochs.partition_point(|&(_, from)| from <= start);
        if begun > 0 {
            self.epochs.drain(..begun - 1);
            self.epochs[0].1 = start;
            self.write_epochs();
        }
    }

    /// Removes the batches from `offset` on. As on a broker, the last remaining file shrinks in
    /// place, and the high watermark's checkpoint is not rewritten.
    pub fn truncate(&mut self, offset: Offset) {
        if offset < self.start() {
            return self.restart_at(offset);
        }
        while let Some((base, _)) = self.segments.pop_if(|(base, _)| *base > offset) {
            self.mark_deleted(base);
        }
        let (base, batches) = self.segments.last_mut().unwrap();
        batches.retain(|batch| batch.header.next_offset() <= offset);
        let base = *base;
        let len = batches.iter().map(|batch| batch.bytes.len()).sum();
        lock(&self.disk.files().get(&self.path(base, "log")).unwrap().bytes).truncate(len);
        self.epochs.retain(|&(_, start)| start < offset);
        self.write_epochs();
        self.high_watermark = self.high_watermark.min(offset);
    }

    /// Deletes every segment, and starts an empty log at `offset`.
    pub fn restart_at(&mut self, offset: Offset) {
        for (base, _) in std::mem::replace(&mut self.segments, vec![(offset, Vec::new())]) {
            self.mark_deleted(base);
        }
        self.disk.files().write(&self.path(offset, "log"), &[]);
        self.epochs = Vec::new();
        self.high_watermark = offset;
        self.deleted_to = Offset::ZERO;
        self.write_epochs();
    }

    /// The cleaner: merges the first `count` segments, keeping the batches that `keep` picks.
    pub fn clean(&mut self, count: usize, keep: impl Fn(&Batch) -> bool) {
        let base = self.segments[0].0;
        let sources = self.segments.drain(..count).collect::<Vec<_>>();
        let kept: Vec<Batch> =
            sources.iter().flat_map(|(_, all)| all).filter(|batch| keep(batch)).cloned().collect();
        let bytes: Vec<u8> = kept.iter().flat_map(|batch| batch.bytes.to_vec()).collect();
        self.disk.files().write(&self.path(base, "log.swap"), &bytes);
        sources.iter().for_each(|&(source, _)| self.mark_deleted(source));
        self.disk.files().rename(&self.path(base, "log.swap"), &self.path(base, "log"));
        self.write_checkpoint(names::CLEANER_OFFSETS, self.segments[0].0);
        self.segments.insert(0, (base, kept));
    }

    /// Renames the partition's directory, as both topic deletion and reassignment do.
    pub fn mark_dir_deleted(&self) {
        let renamed = format!("{}.{}-delete", self.id, self.id.topic_id.0.simple());
        self.disk.files().rename(&self.dir(), &self.log_dir.join(renamed));
    }

    /// Deletes the topic and creates it again. The checkpoint keeps the old topic's high watermark.
    pub fn recreate(&mut self, topic_id: TopicId) {
        self.mark_dir_deleted();
        self.id.topic_id = topic_id;
        self.segments = Vec::new();
        self.create();
    }
}

//! Writes a partition directory that a stock broker can load.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::base::{Error, IoContext, Result, create_private_file, write_durably};
use crate::format::index::{SparseIndexes, put_txn_index_entry};
use crate::format::{
    Batch, BatchHeader, EpochHistory, Offset, OpenTransactions, TopicId, checkpoint, names,
};

/// What a writer has written so far. Saved after a roll, it lets a new writer resume from there.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WriterProgress {
    #[serde(default)]
    pub first_offset: Option<Offset>,
    pub next_offset: Option<Offset>,
    pub open: OpenTransactions,
    epochs: EpochHistory,
}

struct ActiveSegment {
    base: Offset,
    log: BufWriter<File>,
    indexes: SparseIndexes,
    txn_index: Vec<u8>,
}

pub struct PartitionWriter {
    dir: PathBuf,
    segment_bytes: u64,
    written: WriterProgress,
    active: Option<ActiveSegment>,
}

impl PartitionWriter {
    pub fn new(dir: PathBuf, segment_bytes: u64, written: WriterProgress) -> Self {
        Self { dir, segment_bytes, written, active: None }
    }

    pub fn written(&self) -> &WriterProgress {
        &self.written
    }

    /// Whether `batch` does not fit in the active segment.
    pub fn must_roll_before(&self, batch: &BatchHeader) -> bool {
        self.active.as_ref().is_some_and(|ActiveSegment { indexes, .. }| {
            indexes.log_len() + batch.len as u64 > self.segment_bytes || !indexes.can_hold(batch)
        })
    }

    pub fn append(&mut self, batch: &Batch) -> Result<()> {
        let header = &batch.header;
        if self.must_roll_before(header) {
            self.roll()?;
        }
        let marker = batch.marker().map_err(Error::damaged)?;
        let active = match self.active.take() {
            Some(active) => active,
            None => self.create(header.base_offset)?,
        };
        let active = self.active.insert(active);
        active.log.write_all(&batch.bytes).doing("write in", &self.dir)?;
        active.indexes.append(header);
        let WriterProgress { first_offset, next_offset, open, epochs } = &mut self.written;
        first_offset.get_or_insert(header.base_offset);
        if let Some(aborted) = open.follow(batch, marker) {
            let last_stable = open.earliest().unwrap_or(header.next_offset());
            put_txn_index_entry(&mut active.txn_index, &aborted, last_stable);
        }
        epochs.observe(header.leader_epoch, header.base_offset);
        *next_offset = Some(header.next_offset());
        Ok(())
    }

    fn path(&self, base: Offset, extension: &str) -> PathBuf {
        self.dir.join(names::segment_file(base, extension))
    }

    fn create(&self, base: Offset) -> Result<ActiveSegment> {
        let path = self.path(base, "log");
        let log =
            BufWriter::with_capacity(1 << 20, create_private_file(&path).doing("create", &path)?);
        Ok(ActiveSegment { base, log, indexes: SparseIndexes::new(base), txn_index: Vec::new() })
    }

    /// Makes the active segment and its indexes durable.
    pub fn roll(&mut self) -> Result<()> {
        let Some(ActiveSegment { base, mut log, indexes, txn_index }) = self.active.take() else {
            return Ok(());
        };
        log.flush()
            .and_then(|()| log.get_ref().sync_all())
            .doing("write", &self.path(base, "log"))?;
        let aborts = (!txn_index.is_empty()).then_some(("txnindex", txn_index));
        let files = [("index", indexes.offset_index()), ("timeindex", indexes.time_index())];
        for (extension, contents) in files.into_iter().chain(aborts) {
            let path = self.path(base, extension);
            write_durably(&path, &contents).doing("write", &path)?;
        }
        Ok(())
    }

    /// Completes the directory, so that the broker's next record gets at least offset `end`.
    pub fn finish(mut self, end: Offset, topic_id: TopicId) -> Result<()> {
        self.roll()?;
        if self.written.next_offset < Some(end) {
            self.active = Some(self.create(end)?);
            self.roll()?;
        }
        let epochs = (names::LEADER_EPOCHS, checkpoint::write_epochs(&self.written.epochs));
        for (name, text) in
            [epochs, (names::PARTITION_METADATA, checkpoint::write_topic_id(topic_id))]
        {
            let path = self.dir.join(name);
            write_durably(&path, text.as_bytes()).doing("write", &path)?;
        }
        Ok(())
    }
}

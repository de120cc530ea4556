//! Streams batches into a remote segment, indexing them in the same pass.

use std::sync::Arc;

use bytes::Bytes;
use tokio::task::JoinSet;

use super::part_buffer::Unsent;
use super::uploads::OpenUpload;
use crate::archive::manifest::ObjectName;
use crate::archive::{Indexer, Manifest, Partition, Segment, Uploads};
use crate::base::{Position, Result};
use crate::format::{Batch, EpochRuns, Malformed, Offset, TransactionSummary};
use crate::store::{Part, len_of};

/// Keeps an index to a few megabytes, even for a log of nothing but aborts.
pub const MAX_TRANSACTION_ENTRIES: usize = 100_000;

/// A segment whose objects are in the bucket, but in no manifest yet.
#[derive(Clone, Debug)]
pub struct UploadedSegment {
    pub segment: Segment,
    pub transactions: TransactionSummary,
    pub epochs: EpochRuns,
    /// If the archive has just this many bytes before it, it lacks no tombstone for them.
    pub cleaned_with_bytes: Option<u64>,
}

pub struct SegmentWriter {
    partition: Partition,
    uploads: Arc<Uploads>,
    name: ObjectName,
    indexer: Indexer,
    unsent: Unsent,
    sent: Position,
    // Declared before `upload`, so that a drop stops the parts before it abandons the upload.
    parts: JoinSet<Result<(usize, String)>>,
    receipts: Vec<String>,
    upload: Option<OpenUpload>,
}

impl SegmentWriter {
    pub fn new(partition: &Partition, uploads: &Arc<Uploads>, on: &Manifest, base: Offset) -> Self {
        Self {
            name: ObjectName::new(Some(base), on.revision, &partition.archive.system.token()),
            partition: partition.clone(),
            uploads: uploads.clone(),
            indexer: Indexer::new(base),
            unsent: Unsent::default(),
            sent: Position(0),
            parts: JoinSet::new(),
            receipts: Vec::new(),
            upload: None,
        }
    }

    pub fn next_offset(&self) -> Offset {
        self.indexer.next_offset
    }

    pub fn epochs(&self) -> &EpochRuns {
        &self.indexer.epochs
    }

    pub fn has_holes(&self) -> bool {
        self.indexer.has_holes()
    }

    /// Whether the segment should end here.
    pub fn is_full(&self) -> bool {
        self.indexer.index.transactions.entries() >= MAX_TRANSACTION_ENTRIES
    }

    /// Whether to call `flush` before appending more.
    pub fn has_part(&self) -> bool {
        self.unsent.len >= self.uploads.part_size
    }

    /// Takes a checked batch that follows the last one. An error leaves the segment as it was.
    pub fn append(&mut self, batch: &Batch) -> Result<(), Malformed> {
        self.indexer.note(batch).map(|()| self.unsent.copy(&batch.bytes))
    }

    /// The same without a copy, for a caller that appends every batch that it reads.
    pub fn append_shared(&mut self, batch: &Batch) -> Result<(), Malformed> {
        self.indexer.note(batch).map(|()| self.unsent.share(&batch.bytes))
    }

    /// Sends the full parts. Waits while the memory budget is spent.
    pub async fn flush(&mut self) -> Result<()> {
        while self.has_part() {
            // Some stores insist that all parts but the last are the same size.
            let part = self.unsent.take(self.uploads.part_size);
            self.send_part(part).await?;
        }
        Ok(())
    }

    async fn send_part(&mut self, data: Vec<Bytes>) -> Result<()> {
        let upload = match self.upload.take() {
            Some(upload) => upload,
            None => self.uploads.begin(&self.partition.key(&self.name, "log")).await?,
        };
        let upload = self.upload.insert(upload).upload.clone();
        let (len, index) = (len_of(&data), self.receipts.len());
        let lease = self.uploads.memory.lease(len).await;
        while let Some(done) = self.parts.try_join_next() {
            self.file_receipt(done)?;
        }
        let (uploads, part) = (self.uploads.clone(), Part { index, position: self.sent, data });
        self.sent = self.sent + len;
        self.receipts.push(String::new());
        self.parts.spawn(async move {
            let _lease = lease;
            Ok((index, uploads.put_part(&upload, part).await?))
        });
        Ok(())
    }

    fn file_receipt(
        &mut self,
        done: Result<Result<(usize, String)>, tokio::task::JoinError>,
    ) -> Result<()> {
        let (index, receipt) = done??;
        self.receipts[index] = receipt;
        Ok(())
    }

    /// Stores the rest and the indexes. The segment stands for all offsets up to `end`.
    pub async fn finish(mut self, end: Offset) -> Result<UploadedSegment> {
        self.flush().await?;
        let rest = self.unsent.take(u64::MAX);
        if self.upload.is_none() {
            self.uploads.put(&self.partition.key(&self.name, "log"), rest).await?;
        } else if !rest.is_empty() {
            self.send_part(rest).await?;
        }
        while let Some(done) = self.parts.join_next().await {
            self.file_receipt(done)?;
        }
        if let Some(upload) = self.upload.take() {
            upload.complete(self.receipts).await?;
        }
        let key = self.partition.key(&self.name, "indexes");
        self.uploads.put(&key, vec![self.indexer.index.encode()]).await?;
        Ok(self.indexer.finish(self.name, end, self.partition.archive.system.now()))
    }
}

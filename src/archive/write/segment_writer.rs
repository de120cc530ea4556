//! Streams batches into a remote segment, indexing and encoding them in the same pass.

use std::sync::Arc;

use bytes::Bytes;
use tokio::task::JoinSet;

use super::part_buffer::PartBuffer;
use super::uploads::OpenUpload;
use crate::archive::codec::SegmentEncoder;
use crate::archive::manifest::ObjectName;
use crate::archive::{Indexer, Manifest, Partition, Segment, SegmentFormat, Uploads};
use crate::base::{Error, Position, Result, blocking};
use crate::format::{Batch, EpochRuns, Malformed, Offset, TransactionSummary};
use crate::store::{Part, len_of};

/// Keeps an index to a few megabytes, even for a log of nothing but aborts.
pub const MAX_TRANSACTION_ENTRIES: usize = 100_000;

/// A segment whose object is in the bucket, but in no manifest yet.
#[derive(Clone, Debug)]
pub struct UploadedSegment {
    pub segment: Segment,
    pub transactions: TransactionSummary,
    pub epochs: EpochRuns,
    /// Set while a sidecar copies a log into an empty archive: how many bytes it has copied before
    /// this segment. If the archive has exactly that many before the segment, then no tombstone was
    /// missed, even if the segment is `cleaned`.
    pub first_copy_bytes_before: Option<u64>,
}

pub struct SegmentWriter {
    partition: Partition,
    uploads: Arc<Uploads>,
    name: ObjectName,
    /// The object's key in the store.
    key: String,
    indexer: Indexer,
    encoder: SegmentEncoder,
    /// The batches of the last chunk, which may still grow.
    unencoded: PartBuffer,
    /// Kept for the next `flush`, because the errors of `append` count against the batch.
    encoding_error: Option<Error>,
    unsent: PartBuffer,
    sent: Position,
    // Declared before `upload`, so that a drop stops the parts before it abandons the upload.
    parts: JoinSet<Result<(usize, String)>>,
    /// What the store returned for each part, which it needs to complete the upload.
    receipts: Vec<String>,
    /// `None` until the first part is sent. A segment smaller than a part takes a single PUT.
    upload: Option<OpenUpload>,
}

impl SegmentWriter {
    /// The object's name includes the revision of `manifest`, for comparison with the fence.
    /// Fails if the archive is encrypted, and this process lacks its key.
    pub async fn begin(
        partition: &Partition,
        uploads: &Arc<Uploads>,
        manifest: &Manifest,
        base: Offset,
    ) -> Result<Self> {
        let archive = &partition.archive;
        let data_key = archive.key_for_writing().await?;
        let format = if data_key.is_some() { SegmentFormat::Encrypted } else { SegmentFormat::Two };
        let name = ObjectName::new(Some(base), manifest.revision, &archive.system.token());
        let key = partition.key(&name, format.extension());
        let cipher = archive.cipher(&key, data_key).await?;
        Ok(Self {
            name,
            key,
            partition: partition.clone(),
            uploads: uploads.clone(),
            indexer: Indexer::new(base, manifest.adopted_at()),
            encoder: SegmentEncoder::new(archive.compression, cipher)?,
            unencoded: PartBuffer::default(),
            encoding_error: None,
            unsent: PartBuffer::default(),
            sent: Position(0),
            parts: JoinSet::new(),
            receipts: Vec::new(),
            upload: None,
        })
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

    /// Appends a checked batch that follows the previous batch. An error changes nothing. It may
    /// compress a chunk, so many calls in a row belong in `blocking`.
    pub fn append(&mut self, batch: &Batch) -> Result<(), Malformed> {
        self.index(batch).map(|()| self.unencoded.copy(&batch.bytes))
    }

    /// Like `append` but without a copy, for a caller that appends every batch that it reads.
    pub fn append_shared(&mut self, batch: &Batch) -> Result<(), Malformed> {
        self.index(batch).map(|()| self.unencoded.share(&batch.bytes))
    }

    /// If the batch begins a new chunk, the chunk before it is complete.
    fn index(&mut self, batch: &Batch) -> Result<(), Malformed> {
        let chunks_before = self.indexer.index.chunks.len();
        self.indexer.note(batch)?;
        if self.indexer.index.chunks.len() > chunks_before {
            self.encode_last_of(chunks_before);
        }
        Ok(())
    }

    /// Encodes the last of the first `count` chunks, if there is one.
    fn encode_last_of(&mut self, count: usize) {
        let Some(chunk) = self.indexer.index.chunks[..count].last_mut() else { return };
        let batches = std::mem::take(&mut self.unencoded);
        match self.encoder.encode_chunk(chunk, batches, &mut self.unsent) {
            Ok(stored) => chunk.stored = stored,
            Err(error) => self.encoding_error = Some(error),
        }
    }

    /// Sends the full parts. Waits while the memory budget is spent.
    pub async fn flush(&mut self) -> Result<()> {
        self.encoding_error.clone().map_or(Ok(()), Err)?;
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
            None => self.uploads.begin(&self.key).await?,
        };
        let upload = self.upload.insert(upload).upload.clone();
        let len = len_of(&data);
        let index = self.receipts.len();
        let lease = self.uploads.memory.lease(len).await;
        while let Some(done) = self.parts.try_join_next() {
            self.record_receipt(done)?;
        }
        let uploads = self.uploads.clone();
        let part = Part { index, position: self.sent, data };
        self.sent = self.sent + len;
        self.receipts.push(String::new());
        self.parts.spawn(async move {
            let _lease = lease;
            Ok((index, uploads.put_part(&upload, part).await?))
        });
        Ok(())
    }

    fn record_receipt(
        &mut self,
        done: Result<Result<(usize, String)>, tokio::task::JoinError>,
    ) -> Result<()> {
        let (index, receipt) = done??;
        self.receipts[index] = receipt;
        Ok(())
    }

    /// Uploads the remaining bytes and the index. The segment covers all offsets up to `end`.
    pub async fn finish(mut self, end: Offset) -> Result<UploadedSegment> {
        blocking(|| self.encode_last_of(self.indexer.index.chunks.len()));
        let stored = self.encoder.encode_index(&self.indexer.index, &mut self.unsent)?;
        self.flush().await?;
        let last_part = self.unsent.take(u64::MAX);
        if self.upload.is_none() {
            self.uploads.put(&self.key, last_part).await?;
        } else if !last_part.is_empty() {
            self.send_part(last_part).await?;
        }
        while let Some(done) = self.parts.join_next().await {
            self.record_receipt(done)?;
        }
        if let Some(upload) = self.upload.take() {
            upload.complete(self.receipts).await?;
        }
        let archive = &self.partition.archive;
        if archive.store.is_dry_run() {
            // The store has kept none of the object, and later steps may need its index.
            archive.caches.indexes.put(self.key, Arc::new(self.indexer.index.clone()));
        }
        Ok(self.indexer.finish(self.name, Some(stored), end, archive.system.now()))
    }
}

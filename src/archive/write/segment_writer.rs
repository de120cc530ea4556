//! Streams batches into a remote segment, indexing and encoding them in the same pass.

use std::sync::Arc;

use super::object_upload::{Completion, ObjectUpload};
use super::part_buffer::PartBuffer;
use crate::archive::codec::SegmentEncoder;
use crate::archive::manifest::ObjectName;
use crate::archive::{Indexer, Manifest, Partition, Segment, Uploads};
use crate::base::{Error, Result, blocking};
use crate::format::{Batch, EpochRuns, Malformed, Offset, SegmentFormat, TransactionSummary};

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
    /// Its records were too new for the cleaner to have removed a tombstone or a marker among them,
    /// even if it is `cleaned`.
    pub has_all_tombstones: bool,
}

pub struct SegmentWriter {
    partition: Partition,
    name: ObjectName,
    indexer: Indexer,
    encoder: SegmentEncoder,
    /// The batches of the last chunk, which may still grow.
    unencoded: PartBuffer,
    /// Kept for the next `flush`, because the errors of `append` count against the batch.
    encoding_error: Option<Error>,
    unsent: PartBuffer,
    part_size: u64,
    object: ObjectUpload,
}

impl UploadedSegment {
    pub fn may_lack_tombstones(&self) -> bool {
        self.segment.cleaned && !self.has_all_tombstones
    }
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
        let data_key = archive.key_for_adding_to(manifest).await?;
        let format = if data_key.is_some() { SegmentFormat::Encrypted } else { SegmentFormat::Two };
        let name = ObjectName::new(Some(base), manifest.revision, &archive.system.token());
        let key = partition.key(&name, format.extension());
        let cipher = archive.cipher(&key, data_key).await?;
        Ok(Self {
            name,
            partition: partition.clone(),
            indexer: Indexer::new(base, manifest.adopted_at()),
            encoder: SegmentEncoder::new(archive.compression, cipher)?,
            unencoded: PartBuffer::default(),
            encoding_error: None,
            unsent: PartBuffer::default(),
            part_size: uploads.part_size,
            object: ObjectUpload::new(uploads.clone(), key),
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
        self.unsent.len >= self.part_size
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
            let part = self.unsent.take(self.part_size);
            self.object.send_part(part).await?;
        }
        Ok(())
    }

    /// Uploads the remaining bytes and the index. The segment covers all offsets up to `end`.
    pub async fn finish(self, end: Offset) -> Result<UploadedSegment> {
        let (uploaded, completion) = self.close(end).await?;
        completion.await.map(|()| uploaded)
    }

    /// Like `finish`, for a caller that goes on to the next segment while the store completes this
    /// one. No commit may list the segment until the returned future has succeeded.
    pub async fn close(mut self, end: Offset) -> Result<(UploadedSegment, Completion)> {
        blocking(|| self.encode_last_of(self.indexer.index.chunks.len()));
        let stored = self.encoder.encode_index(&self.indexer.index, &mut self.unsent)?;
        self.flush().await?;
        let archive = self.partition.archive;
        if archive.store.is_dry_run() {
            // The store keeps none of the object, and later steps may need its index.
            archive
                .caches
                .indexes
                .put(self.object.key.clone(), Arc::new(self.indexer.index.clone()));
        }
        let completion = self.object.end_with(self.unsent.take(u64::MAX)).await?;
        Ok((self.indexer.finish(self.name, Some(stored), end, archive.system.now()), completion))
    }
}

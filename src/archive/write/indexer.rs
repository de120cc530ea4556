//! Works out a segment's index and its manifest entry from its batches.

use crc_fast::{CrcAlgorithm, Digest};

use crate::archive::chunk::{CHUNK_LEN, Chunk, StoredChunk, TimeSpan};
use crate::archive::codec::Form;
use crate::archive::{ObjectName, Segment, SegmentIndex, StoredSegment, UploadedSegment, epoch_of};
use crate::base::{Position, Timestamp};
use crate::format::{Batch, EpochRuns, Malformed, Offset, OpenTransactions};

/// Groups batches into chunks, and tracks their epochs and transactions. It leaves each chunk's
/// `stored` for the writer to set.
pub struct Indexer {
    base: Offset,
    adopted_at: Offset,
    pub next_offset: Offset,
    pub records: i64,
    pub index: SegmentIndex,
    chunk_digest: Digest,
    pub epochs: EpochRuns,
}

impl Indexer {
    pub fn new(base: Offset, adopted_at: Offset) -> Self {
        Self {
            base,
            adopted_at,
            next_offset: base,
            records: 0,
            index: SegmentIndex::default(),
            chunk_digest: Digest::new(CrcAlgorithm::Crc32Iscsi),
            epochs: EpochRuns::default(),
        }
    }

    /// Continues from a stored index, which has neither the epochs nor the number of records.
    pub fn resuming(base: Offset, index: SegmentIndex) -> Self {
        let next_offset = index.chunks.last().map_or(base, |last| last.next_offset);
        Self { next_offset, index, ..Self::new(base, Offset::ZERO) }
    }

    /// Whether some offsets have no record, as after compaction.
    pub fn has_holes(&self) -> bool {
        self.records < self.next_offset - self.base
    }

    /// Indexes a checked batch that follows the previous batch. An error changes nothing. It may
    /// decompress the batch, so the caller must hold no lease of `CODEC_MEMORY`.
    pub fn note(&mut self, batch: &Batch) -> Result<(), Malformed> {
        self.index.transactions.append(batch)?;
        let header = &batch.header;
        let len = batch.bytes.len() as u64;
        self.next_offset = header.next_offset();
        self.records += i64::from(header.count);
        let epoch = epoch_of(header, self.adopted_at);
        self.epochs.add(epoch, header.base_offset.max(self.base)..self.next_offset);

        let mut chunk = self.index.chunks.pop_if(|last| last.len + len <= CHUNK_LEN);
        let chunk = chunk.get_or_insert_with(|| {
            self.chunk_digest.reset();
            let position = Position(self.index.log_len());
            let max_timestamp = Timestamp::NONE;
            let stored = StoredChunk { form: Form::Bare, position, len: 0 };
            Chunk {
                position,
                len: 0,
                next_offset: self.base,
                max_timestamp,
                record_times: TimeSpan::EMPTY,
                crc: 0,
                stored,
            }
        });
        self.chunk_digest.update(&batch.bytes);
        self.index.chunks.push(Chunk {
            len: chunk.len + len,
            next_offset: self.next_offset,
            max_timestamp: chunk.max_timestamp.max(header.max_timestamp),
            record_times: chunk.record_times.with(TimeSpan::of(batch)),
            crc: self.chunk_digest.finalize() as u32,
            ..*chunk
        });
        Ok(())
    }

    /// Describes the batches as a segment that covers all offsets up to `end`.
    pub fn finish(
        self,
        name: ObjectName,
        stored: Option<StoredSegment>,
        end: Offset,
        uploaded_at: Timestamp,
    ) -> UploadedSegment {
        let times = self.index.chunks.iter().map(|chunk| chunk.max_timestamp);
        let spans = self.index.chunks.iter().map(|chunk| chunk.record_times);
        let segment = Segment {
            name,
            offsets: self.base..end,
            bytes: self.index.log_len(),
            stored,
            max_timestamp: times.max().unwrap_or(Timestamp::NONE),
            record_times: stored.map(|_| spans.fold(TimeSpan::EMPTY, TimeSpan::with)),
            uploaded_at,
            dates: None,
            sealed: false,
            without_subject: None,
            cleaned: self.records < end - self.base,
            open_since: None,
            aborted: OpenTransactions::default(),
            undecided: OpenTransactions::default(),
        };
        UploadedSegment {
            segment,
            transactions: self.index.transactions,
            epochs: self.epochs,
            first_copy_bytes_before: None,
            has_all_tombstones: false,
        }
    }
}

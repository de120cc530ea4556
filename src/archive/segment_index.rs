//! A segment's index, big-endian:
//!
//! ```text
//! "FLIX", u32 version
//! u32 count, then each chunk:        u32 length, i64 next offset, i64 max timestamp, u32 CRC-32C,
//!                                    and from version 2 on, u8 form, u32 stored length,
//!                                    i64 earliest and i64 latest timestamp of a record
//! u32 count, then each first marker: i64 producer, i64 offset, u8 1 if it commits
//! u32 count, then each abort:        i64 producer, i64 first offset, i64 marker offset
//! u32 count, then each still open:   i64 producer, i64 first offset
//! u32 CRC-32C of all the above
//! ```

use bytes::{Buf, BufMut, Bytes};

use super::StoredSegment;
use super::chunk::{Chunk, StoredChunk, TimeSpan};
use super::codec::Form;
use crate::base::{Error, Position, Result, Timestamp};
use crate::format::{
    Aborted, FileKind, MAX_BATCH_LEN, Malformed, MarkerType, Offset, OpenTransactions, ProducerId,
    TransactionSummary, crc32c,
};

const MAGIC: &[u8] = b"FLIX";

/// A segment's chunks and transactions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SegmentIndex {
    pub chunks: Vec<Chunk>,
    pub transactions: TransactionSummary,
}

impl SegmentIndex {
    /// The length of the batches, as Kafka stores them.
    pub fn log_len(&self) -> u64 {
        self.chunks.last().map_or(0, |chunk| chunk.range().end)
    }

    /// Whether this can be the index of a segment that is stored in this way, where `None` is
    /// format 1. Readers rely on this check for their limits on memory.
    pub fn fits(&self, stored: Option<StoredSegment>) -> bool {
        let Some(stored) = stored else {
            return self.chunks.iter().all(|chunk| chunk.stored.form == Form::Bare);
        };
        let is_possible = |chunk: &Chunk| {
            matches!(chunk.stored.form, Form::Plain | Form::Compressed)
                && chunk.piece(stored.key).is_possible()
        };
        let end = self.chunks.last().map_or(0, |chunk| chunk.stored.range().end);
        self.chunks.iter().all(is_possible) && end == stored.index_range().start
    }

    /// Roughly how many bytes the index takes in a cache.
    pub fn memory(&self) -> usize {
        (self.chunks.len() + self.transactions.entries()) * size_of::<Chunk>()
    }

    /// The first chunk with a batch that ends after `offset`, or the number of chunks.
    pub fn chunk_at(&self, offset: Offset) -> usize {
        self.chunks.partition_point(|chunk| chunk.next_offset <= offset)
    }

    /// Encodes the newest version, which cannot describe a segment of format 1.
    pub fn encode(&self) -> Bytes {
        let mut out = MAGIC.to_vec();
        out.put_u32(FileKind::INDEXES.newest);
        out.put_u32(self.chunks.len() as u32);
        for chunk in &self.chunks {
            out.put_u32(chunk.len as u32);
            out.put_i64(chunk.next_offset.0);
            out.put_i64(chunk.max_timestamp.0);
            out.put_u32(chunk.crc);
            out.put_u8(chunk.stored.form as u8);
            out.put_u32(chunk.stored.len as u32);
            out.put_i64(chunk.record_times.earliest.0);
            out.put_i64(chunk.record_times.latest.0);
        }
        let TransactionSummary { first_markers, aborted, open } = &self.transactions;
        out.put_u32(first_markers.len() as u32);
        for (producer, (offset, outcome)) in first_markers {
            out.put_i64(producer.0);
            out.put_i64(offset.0);
            out.put_u8((*outcome == MarkerType::Commit).into());
        }
        out.put_u32(aborted.len() as u32);
        for Aborted { producer, first, marker } in aborted {
            [producer.0, first.0, marker.0].into_iter().for_each(|field| out.put_i64(field));
        }
        out.put_u32(open.0.len() as u32);
        for (producer, first) in &open.0 {
            out.put_i64(producer.0);
            out.put_i64(first.0);
        }
        out.put_u32(crc32c(&out));
        out.into()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let not_an_index = || Error::damaged("it is not a Frostline index");
        let (covered, crc) = bytes.split_last_chunk().ok_or_else(not_an_index)?;
        let mut fields = covered.strip_prefix(MAGIC).ok_or_else(not_an_index)?;
        if crc32c(covered) != u32::from_be_bytes(*crc) {
            return Err(Error::damaged(Malformed::Checksum));
        }
        let version = fields.try_get_u32().map_err(|_| not_an_index())?;
        FileKind::INDEXES.check(version)?;
        Self::parse(&mut fields, version).map_err(Error::damaged)
    }

    fn parse(fields: &mut &[u8], version: u32) -> Result<Self, Malformed> {
        let mut end = Position(0);
        let mut stored_end = Position(0);
        let chunks: Vec<Chunk> = parse_list(fields, |fields| {
            let len = u64::from(fields.try_get_u32()?);
            let next_offset = Offset(fields.try_get_i64()?);
            let max_timestamp = Timestamp(fields.try_get_i64()?);
            let crc = fields.try_get_u32()?;
            let mut stored = StoredChunk { form: Form::Bare, position: stored_end, len };
            let mut record_times = TimeSpan::up_to(max_timestamp);
            if version > 1 {
                stored.form = Form::from_id(fields.try_get_u8()?)?;
                stored.len = fields.try_get_u32()?.into();
                record_times = [fields.try_get_i64()?, fields.try_get_i64()?].map(Timestamp).into();
            }
            let chunk =
                Chunk { position: end, len, next_offset, max_timestamp, record_times, crc, stored };
            end = end + len;
            stored_end = stored_end + stored.len;
            Ok(chunk)
        })?;
        let producer_and_offset = |fields: &mut &[u8]| -> Result<_, Malformed> {
            Ok((ProducerId(fields.try_get_i64()?), Offset(fields.try_get_i64()?)))
        };
        let first_markers = parse_list(fields, |fields| {
            let (producer, offset) = producer_and_offset(fields)?;
            let outcome =
                if fields.try_get_u8()? == 1 { MarkerType::Commit } else { MarkerType::Abort };
            Ok((producer, (offset, outcome)))
        })?;
        let aborted = parse_list(fields, |fields| {
            let (producer, first) = producer_and_offset(fields)?;
            Ok(Aborted { producer, first, marker: Offset(fields.try_get_i64()?) })
        })?;
        let open = OpenTransactions(parse_list(fields, producer_and_offset)?);
        let is_valid = fields.is_empty()
            && chunks.iter().all(|chunk| (1..=MAX_BATCH_LEN as u64).contains(&chunk.len))
            && chunks.is_sorted_by(|left, right| left.next_offset < right.next_offset);
        if !is_valid {
            return Err(Malformed::invalid("its entries are impossible"));
        }
        Ok(Self { chunks, transactions: TransactionSummary { first_markers, aborted, open } })
    }
}

/// Reads a count and then that many entries. The count is not trusted for allocation.
fn parse_list<T, C: FromIterator<T>>(
    fields: &mut &[u8],
    mut entry: impl FnMut(&mut &[u8]) -> Result<T, Malformed>,
) -> Result<C, Malformed> {
    (0..fields.try_get_u32()?).map(|_| entry(fields)).collect()
}

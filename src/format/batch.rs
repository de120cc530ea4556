//! Record batches, magic 2. The header, as byte position and field:
//!
//! ```text
//! 0 base offset   8 length   12 leader epoch   16 magic   17 CRC-32C   21 attributes
//! 23 last offset delta   27 base timestamp   35 max timestamp   43 producer id
//! 51 producer epoch   53 base sequence   57 record count   61 records
//! ```
//!
//! The CRC starts at byte 21, so base offset, length and leader epoch are unprotected.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};

use super::record::Records;
use super::{Codec, LeaderEpoch, Malformed, MarkerType, Offset, ProducerId, crc32c};
use crate::base::Timestamp;

pub const HEADER_LEN: usize = 61;
/// Above the 100 MiB that a broker accepts in one request by default.
pub const MAX_BATCH_LEN: usize = 128 << 20;

const LENGTH_END: usize = 12;
const MAGIC_AT: usize = 16;
const CRC_END: usize = 21;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchHeader {
    pub base_offset: Offset,
    /// The length of the whole batch, header included.
    pub len: usize,
    pub leader_epoch: LeaderEpoch,
    pub crc: u32,
    pub attributes: u16,
    pub last_offset_delta: i32,
    pub base_timestamp: Timestamp,
    pub max_timestamp: Timestamp,
    pub producer_id: ProducerId,
    pub producer_epoch: i16,
    pub base_sequence: i32,
    pub count: i32,
}

impl BatchHeader {
    pub const LOG_APPEND_TIME: u16 = 1 << 3;
    pub const TRANSACTIONAL: u16 = 1 << 4;
    pub const CONTROL: u16 = 1 << 5;
    pub const DELETE_HORIZON: u16 = 1 << 6;

    /// The header of a batch with no records, no time and no producer.
    pub fn blank(base_offset: Offset) -> Self {
        Self {
            base_offset,
            len: HEADER_LEN,
            leader_epoch: LeaderEpoch::NONE,
            crc: 0,
            attributes: 0,
            last_offset_delta: 0,
            base_timestamp: Timestamp::NONE,
            max_timestamp: Timestamp::NONE,
            producer_id: ProducerId(-1),
            producer_epoch: -1,
            base_sequence: -1,
            count: 0,
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        // A message with magic 0 or 1 can be shorter than this header, so check the magic first.
        match *bytes.get(MAGIC_AT).ok_or(Malformed::Truncated)? {
            2 => {}
            _ if bytes[8..LENGTH_END] == [0; 4] => return Err(Malformed::invalid("it is blank")),
            old @ (0 | 1) => return Err(Malformed::LegacyMagic(old)),
            other => return Err(Malformed::invalid(format_args!("it has unknown magic {other}"))),
        }
        let mut fields = bytes.get(..HEADER_LEN).ok_or(Malformed::Truncated)?;
        let base_offset = Offset(fields.get_i64());
        let len = (fields.get_u32() as usize).saturating_add(LENGTH_END);
        let leader_epoch = LeaderEpoch(fields.get_i32());
        fields.advance(1);
        let header = Self {
            base_offset,
            len,
            leader_epoch,
            crc: fields.get_u32(),
            attributes: fields.get_u16(),
            last_offset_delta: fields.get_i32(),
            base_timestamp: Timestamp(fields.get_i64()),
            max_timestamp: Timestamp(fields.get_i64()),
            producer_id: ProducerId(fields.get_i64()),
            producer_epoch: fields.get_i16(),
            base_sequence: fields.get_i32(),
            count: fields.get_i32(),
        };
        if !(HEADER_LEN..=MAX_BATCH_LEN).contains(&len) {
            return Err(Malformed::invalid(format_args!(
                "its length of {len} is outside {HEADER_LEN} bytes to {} MiB",
                MAX_BATCH_LEN >> 20
            )));
        }
        let possible = base_offset >= Offset::ZERO
            && header.last_offset_delta >= 0
            && header.next_offset() < Offset::MAX
            && (0..=header.next_offset() - base_offset).contains(&header.count.into());
        if !possible {
            return Err(Malformed::invalid("its offsets or record count are impossible"));
        }
        Ok(header)
    }

    /// A whole batch: this header, with a fresh length and CRC, in front of `records`.
    pub fn encode(&self, records: &[u8]) -> Batch {
        let mut out = Vec::with_capacity(HEADER_LEN + records.len());
        out.put_i64(self.base_offset.0);
        out.put_u32((HEADER_LEN - LENGTH_END + records.len()) as u32);
        out.put_i32(self.leader_epoch.0);
        out.put_u8(2);
        out.put_u32(0);
        out.put_u16(self.attributes);
        out.put_i32(self.last_offset_delta);
        out.put_i64(self.base_timestamp.0);
        out.put_i64(self.max_timestamp.0);
        out.put_i64(self.producer_id.0);
        out.put_i16(self.producer_epoch);
        out.put_i32(self.base_sequence);
        out.put_i32(self.count);
        out.put_slice(records);
        let crc = crc32c(&out[CRC_END..]);
        out[MAGIC_AT + 1..CRC_END].copy_from_slice(&crc.to_be_bytes());
        Batch { header: Self { len: out.len(), crc, ..*self }, bytes: out.into() }
    }

    pub fn last_offset(&self) -> Offset {
        self.base_offset + self.last_offset_delta.into()
    }

    pub fn next_offset(&self) -> Offset {
        self.last_offset() + 1
    }

    pub fn offsets(&self) -> Range<Offset> {
        self.base_offset..self.next_offset()
    }

    pub fn has(&self, attribute: u16) -> bool {
        self.attributes & attribute != 0
    }

    /// Whether the batch holds records that a later marker will commit or abort.
    pub fn awaits_marker(&self) -> bool {
        self.has(Self::TRANSACTIONAL) && !self.has(Self::CONTROL) && self.count > 0
    }

    pub fn codec(&self) -> Result<Codec, Malformed> {
        Codec::from_id(self.attributes & 7)
    }

    pub fn with_codec(self, codec: Codec) -> Self {
        Self { attributes: self.attributes & !7 | codec as u16, ..self }
    }
}

/// One whole batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    pub header: BatchHeader,
    pub bytes: Bytes,
}

impl Batch {
    pub fn check_crc(&self) -> Result<(), Malformed> {
        let matches = crc32c(&self.bytes[CRC_END..]) == self.header.crc;
        matches.then_some(()).ok_or(Malformed::Checksum)
    }

    pub fn records(&self) -> Result<Records, Malformed> {
        let body = self.header.codec()?.decompress(self.bytes.slice(HEADER_LEN..))?;
        Ok(Records::new(self.header, body))
    }

    /// How a transaction ended, if this batch is its marker.
    pub fn marker(&self) -> Result<Option<MarkerType>, Malformed> {
        if !self.header.has(BatchHeader::CONTROL) {
            return Ok(None);
        }
        let record = self.records()?.next().transpose()?;
        // The key is a version and a type, 16 bits each.
        Ok(match record.and_then(|record| record.key).as_deref() {
            Some([_, _, 0, 0, ..]) => Some(MarkerType::Abort),
            Some([_, _, 0, 1, ..]) => Some(MarkerType::Commit),
            _ => None,
        })
    }

    /// The part of this batch that lies in `offsets`, which must overlap it.
    pub fn within(&self, offsets: Range<Offset>) -> Result<Self, Malformed> {
        let header = self.header;
        let kept = offsets.start.max(header.base_offset)..offsets.end.min(header.next_offset());
        if kept == header.offsets() {
            return Ok(self.clone());
        }
        let mut records = self.records()?.collect::<Result<Vec<_>, _>>()?;
        records.retain(|record| kept.contains(&record.offset));
        let base_sequence = match header.base_sequence {
            first @ 0.. => first.wrapping_add((kept.start - header.base_offset) as i32) & i32::MAX,
            none => none,
        };
        let last_offset_delta = (kept.end - kept.start - 1) as i32;
        BatchHeader { base_offset: kept.start, last_offset_delta, base_sequence, ..header }
            .fill(&records)
    }

    /// The same records in a batch whose offsets reach up to `end`, as if the cleaner had removed
    /// records from its tail. `None` if one batch cannot span that many offsets.
    pub fn extended_to(&self, end: Offset) -> Option<Self> {
        let last_offset_delta = i32::try_from(end - self.header.base_offset - 1).ok()?;
        Some(BatchHeader { last_offset_delta, ..self.header }.encode(&self.bytes[HEADER_LEN..]))
    }

    /// This batch with its producer id moved as by `restores` restores. It gets a new CRC, which would
    /// hide damage, so the old one is checked first.
    pub fn with_moved_producer_id(&self, restores: i64) -> Result<Self, Malformed> {
        let producer_id = self.header.producer_id.moved(restores);
        if producer_id == self.header.producer_id {
            return Ok(self.clone());
        }
        self.check_crc()?;
        Ok(BatchHeader { producer_id, ..self.header }.encode(&self.bytes[HEADER_LEN..]))
    }

    /// A copy under another leader epoch. The CRC does not cover the epoch, so it still holds.
    pub fn with_leader_epoch(&self, leader_epoch: LeaderEpoch) -> Self {
        let mut bytes = self.bytes.to_vec();
        bytes[LENGTH_END..MAGIC_AT].copy_from_slice(&leader_epoch.0.to_be_bytes());
        Self { header: BatchHeader { leader_epoch, ..self.header }, bytes: bytes.into() }
    }
}

/// The length and last offset of the message with magic 0 or 1 that `bytes` begin with, if any. A
/// compressed message carries the offset of the last message inside it.
pub fn old_message(mut bytes: &[u8]) -> Option<(usize, Offset)> {
    let is_old = matches!(bytes.get(MAGIC_AT), Some(0 | 1));
    let offset = Offset(bytes.try_get_i64().ok()?);
    let len = (bytes.try_get_u32().ok()? as usize).saturating_add(LENGTH_END);
    (is_old && (MAGIC_AT + 1..=MAX_BATCH_LEN).contains(&len)).then_some((len, offset))
}

/// Whether a whole message with magic 0 or 1 passes its CRC-32, which covers the bytes from the
/// magic on.
pub fn old_message_passes_crc(message: &[u8]) -> bool {
    let crc = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32IsoHdlc, &message[MAGIC_AT..]) as u32;
    message[LENGTH_END..MAGIC_AT] == crc.to_be_bytes()
}

/// Splits bytes into batches, without checking their CRCs. Stops after the first error.
pub fn batches(mut bytes: Bytes) -> impl Iterator<Item = Result<Batch, Malformed>> {
    std::iter::from_fn(move || {
        if bytes.is_empty() {
            return None;
        }
        let batch = BatchHeader::parse(&bytes).and_then(|header| match bytes.len() {
            len if len < header.len => Err(Malformed::Truncated),
            _ => Ok(Batch { header, bytes: bytes.split_to(header.len) }),
        });
        if batch.is_err() {
            bytes.clear();
        }
        Some(batch)
    })
}

/// The control batch that ends a producer's transaction. `template` names the producer.
pub fn marker_batch(template: BatchHeader, outcome: MarkerType) -> Batch {
    let kind = u8::from(outcome == MarkerType::Commit);
    // One record: its length, no deltas, a 4-byte key, a 6-byte value and no headers.
    let record = [32, 0, 0, 0, 8, 0, 0, 0, kind, 12, 0, 0, 0, 0, 0, 0, 0];
    let header = BatchHeader {
        attributes: BatchHeader::TRANSACTIONAL | BatchHeader::CONTROL,
        base_timestamp: template.max_timestamp,
        last_offset_delta: 0,
        base_sequence: -1,
        count: 1,
        ..template
    };
    header.encode(&record)
}

/// A batch that moves a consumer from `offsets.start` to `offsets.end`, or as far as one batch can
/// span, when no real batch follows. A batch without records would do for Java, but kafka-go then
/// starts again from offset 1, and kafkajs stalls. So the filler holds one marker without a
/// producer, just below the consumer's position, where every client skips it. That works even at
/// offset -1.
pub fn filler_batch(offsets: Range<Offset>) -> Batch {
    let marker = marker_batch(BatchHeader::blank(offsets.start + -1), MarkerType::Commit);
    let last_offset_delta = (offsets.end - offsets.start).clamp(0, (i32::MAX - 1).into()) as i32;
    BatchHeader { last_offset_delta, ..marker.header }.encode(&marker.bytes[HEADER_LEN..])
}

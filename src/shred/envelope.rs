//! The format of a sealed record. It keeps its offset and timestamp, and its batch keeps its header
//! except for the codec. Its key is the subject's id, and its value is
//!
//! ```text
//! u8 form: the batch's own codec, plus 8 if the contents are compressed with zstd
//! AES-256-GCM-SIV of the contents: key, value and headers as Kafka encodes them
//! ```
//!
//! The nonce is the partition and offset, and the associated data is the topic id and form, so a
//! record cannot be opened at any other topic, partition or offset. Nonces repeat across topics,
//! which this cipher tolerates. A record with no value was erased or dropped before its upload.

use std::io::BufReader;

use bytes::Bytes;

use super::shard::SubjectId;
use crate::archive::Key;
use crate::archive::PartitionId;
use crate::base::{Error, Result};
use crate::format::{Batch, BatchBuilder, BatchHeader, Codec, Decoder, Malformed, Record};

/// The bit of the form byte that marks zstd-compressed contents.
const COMPRESSED: u8 = 8;
/// Shorter contents seldom shrink.
const MIN_LEN_TO_COMPRESS: usize = 128;

fn nonce_and_context(partition: &PartitionId, record: &Record, form: u8) -> ([u8; 12], [u8; 17]) {
    let mut nonce = [0; 12];
    let mut context = [form; 17];
    nonce[..4].copy_from_slice(&partition.index.0.to_be_bytes());
    nonce[4..].copy_from_slice(&record.offset.0.to_be_bytes());
    context[..16].copy_from_slice(partition.topic_id.0.as_bytes());
    (nonce, context)
}

/// A record with only an offset and a timestamp. It takes the place of an erased or dropped record,
/// so that the segment does not look compacted.
pub fn blank(record: &Record) -> Record {
    Record {
        offset: record.offset,
        timestamp: record.timestamp,
        key: None,
        value: None,
        headers: Vec::new(),
    }
}

/// Whether a batch's records have the shape of sealed records. `None` for a batch that cannot show
/// it: unreadable, a control batch, or with only blank records.
pub fn looks_sealed(batch: &Batch) -> Option<bool> {
    const FORM_AND_TAG_LEN: usize = 1 + 16;
    batch.check_crc().ok().filter(|()| !batch.header.has(BatchHeader::CONTROL))?;
    let (records, _lease) = batch.records_within_budget().ok()?;
    let shapes =
        records.map_while(Result::ok).filter_map(|Record { key, value, headers, .. }| {
            let has_id = key.as_ref().is_some_and(|key| key.len() == size_of::<SubjectId>());
            let has_form =
                |value: &Bytes| value.len() > FORM_AND_TAG_LEN && value[0] < 2 * COMPRESSED;
            let is_blank = key.is_none() && value.is_none();
            (!is_blank)
                .then(|| has_id && value.as_ref().is_some_and(has_form) && headers.is_empty())
        });
    shapes.reduce(|all, this| all && this)
}

/// Seals single records, reusing one zstd compressor.
pub struct RecordSealer(zstd::bulk::Compressor<'static>);

impl RecordSealer {
    pub fn new() -> Result<Self> {
        zstd::bulk::Compressor::new(1).map(Self).map_err(Error::unavailable)
    }

    pub fn seal(
        &mut self,
        partition: &PartitionId,
        record: &Record,
        codec: Codec,
        (subject, key): (SubjectId, Key),
    ) -> Result<Record> {
        let mut contents = Vec::new();
        let mut form = codec as u8;
        record.put_contents(&mut contents);
        // Encrypted bytes do not compress, so compression must come first.
        if codec != Codec::None && contents.len() >= MIN_LEN_TO_COMPRESS {
            let smaller = self.0.compress(&contents).map_err(Error::unavailable)?;
            if smaller.len() < contents.len() {
                contents = smaller;
                form |= COMPRESSED;
            }
        }
        let (nonce, context) = nonce_and_context(partition, record, form);
        key.encrypt(nonce, &context, &mut contents)?;
        let value = [&[form], &contents[..]].concat();
        Ok(Record {
            key: Some(Bytes::copy_from_slice(&subject.0)),
            value: Some(value.into()),
            ..blank(record)
        })
    }
}

/// The id of a sealed record's subject. `None` for a blank record.
pub fn subject(sealed: &Record) -> Result<Option<SubjectId>, Malformed> {
    let id = |_| sealed.key.as_deref()?.try_into().ok().map(SubjectId);
    sealed
        .value
        .as_ref()
        .map(|value| id(value).ok_or_else(|| Malformed::invalid("a record is not sealed")))
        .transpose()
}

/// A record's key, value and headers: decrypted, but not inflated yet.
pub struct DecryptedRecord {
    /// The codec that the record's batch had on the broker.
    pub codec: Codec,
    is_compressed: bool,
    bytes: Vec<u8>,
}

impl DecryptedRecord {
    /// Adds the record to a batch as a stream, because it may inflate to hundreds of megabytes.
    pub fn push_to(&self, batch: &mut BatchBuilder, sealed: &Record) -> Result<(), Malformed> {
        if !self.is_compressed {
            return batch.push_contents(sealed, self.bytes.len(), &self.bytes[..]);
        }
        let stated = zstd::zstd_safe::get_frame_content_size(&self.bytes).ok().flatten();
        let len = stated.and_then(|len| usize::try_from(len).ok());
        let len = len.ok_or_else(|| Malformed::invalid("a record does not state its size"))?;
        let decoder = Decoder::new(Codec::Zstd, &self.bytes)?;
        batch.push_contents(sealed, len, BufReader::with_capacity(len.clamp(1, 32 << 10), decoder))
    }
}

/// Decrypts a sealed record. `None` if `key` is not the key that sealed it.
pub fn open(
    partition: &PartitionId,
    sealed: &Record,
    key: &Key,
) -> Result<Option<DecryptedRecord>, Malformed> {
    let (&form, encrypted) =
        sealed.value.as_deref().and_then(<[u8]>::split_first).ok_or(Malformed::Truncated)?;
    let (nonce, context) = nonce_and_context(partition, sealed, form);
    let Some(bytes) = key.decrypt(nonce, &context, encrypted) else { return Ok(None) };
    let codec = Codec::from_id((form & !COMPRESSED).into())?;
    Ok(Some(DecryptedRecord { codec, is_compressed: form & COMPRESSED != 0, bytes }))
}

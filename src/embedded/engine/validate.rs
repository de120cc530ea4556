//! Validates a producer's batch, and recompresses it if the topic asks for that.

use std::ops::ControlFlow;

use bytes::Bytes;

use super::LogConfig;
use crate::base::{Error, Timestamp, keep_as_source};
use crate::format::{
    Batch, BatchHeader, BlockingLease, CODEC_MEMORY, Codec, Compression, HEADER_LEN, Malformed,
    RecordSummary,
};

keep_as_source!(AppendError);

/// Why a producer's batch was not appended.
#[derive(Debug, thiserror::Error)]
pub enum AppendError {
    #[error("the batch has {0} bytes, which is more than max.message.bytes")]
    TooLarge(usize),
    #[error("the batch has more than max.message.bytes under the topic's compression.type")]
    TooLargeRecompressed,
    #[error("a record's timestamp, {}, is further from now than {key} allows", .timestamp.0)]
    Timestamp { timestamp: Timestamp, key: &'static str },
    #[error("the batch is unusable: {0}")]
    Corrupt(#[from] Malformed),
    #[error("{0}")]
    Invalid(&'static str),
    #[error("the producer's sequence number is not the next one")]
    OutOfOrder,
    #[error("a newer epoch of this producer has written")]
    StaleProducer,
    #[error(transparent)]
    Storage(#[from] Error),
}

/// A batch as it is to be stored.
pub struct ValidatedBatch {
    /// Its `max_timestamp` is computed here, and not taken from the producer.
    pub header: BatchHeader,
    pub records: Bytes,
    /// Reserves the memory of `records`, if they were recompressed.
    _lease: Option<BlockingLease<'static>>,
}

pub fn validate_batch(
    batch: &Batch,
    config: &LogConfig,
    now: Timestamp,
) -> Result<ValidatedBatch, AppendError> {
    let mut header = batch.header;
    if header.len > config.max_batch_bytes {
        return Err(AppendError::TooLarge(header.len));
    }
    batch.check_crc()?;
    if header.has(BatchHeader::TRANSACTIONAL | BatchHeader::CONTROL) {
        return Err(AppendError::Invalid("the embedded log has no transactions"));
    }
    let has_every_offset = header.count > 0 && header.count - 1 == header.last_offset_delta;
    let has_valid_sequence = header.producer_id.0 < 0 || header.base_sequence >= 0;
    if !has_every_offset
        || !has_valid_sequence
        || header.has(BatchHeader::DELETE_HORIZON | BatchHeader::LOG_APPEND_TIME)
    {
        return Err(AppendError::Invalid("the batch's header is not one that a producer may send"));
    }
    let codec = header.codec()?;
    let mut expected = header.base_offset;
    let mut inflated_len = 0;
    header.max_timestamp = Timestamp::NONE;
    let refusal = batch.scan(|record| {
        if record.offset != expected {
            let reason = "the batch's records are not numbered in order";
            return ControlFlow::Break(AppendError::Invalid(reason));
        }
        expected = expected + 1;
        // A record's length prefix takes up to ten more bytes.
        inflated_len += record.len + 10;
        header.max_timestamp = header.max_timestamp.max(record.timestamp);
        record_error(&record, codec, config, now)
            .map_or(ControlFlow::Continue(()), ControlFlow::Break)
    })?;
    if let Some(refusal) = refusal {
        return Err(refusal);
    }
    if config.log_append_time {
        header.attributes |= BatchHeader::LOG_APPEND_TIME;
        header.max_timestamp = now;
    }
    match config.compression.filter(|wanted| wanted.codec != codec) {
        None => {
            Ok(ValidatedBatch { header, records: batch.bytes.slice(HEADER_LEN..), _lease: None })
        }
        Some(wanted) => {
            let validated = Batch { header, bytes: batch.bytes.clone() };
            recompress(&validated, wanted, inflated_len, config.max_batch_bytes)
        }
    }
}

/// Returns the reason why the topic cannot take this record, if there is one.
fn record_error(
    record: &RecordSummary,
    codec: Codec,
    config: &LogConfig,
    now: Timestamp,
) -> Option<AppendError> {
    let timestamp = record.timestamp;
    if !record.has_key && config.compaction.is_some() {
        Some(AppendError::Invalid("a compacted topic cannot take a record without a key"))
    } else if codec != Codec::None && record.len > config.max_inflated_record_bytes {
        Some(AppendError::Invalid("a record is larger than max.decompressed.message.bytes"))
    } else if config.log_append_time || timestamp == Timestamp::NONE {
        None
    } else if now.0.saturating_sub(timestamp.0) > config.max_millis_before {
        Some(AppendError::Timestamp { timestamp, key: "message.timestamp.before.max.ms" })
    } else if timestamp.0.saturating_sub(now.0) > config.max_millis_after {
        Some(AppendError::Timestamp { timestamp, key: "message.timestamp.after.max.ms" })
    } else {
        None
    }
}

fn recompress(
    batch: &Batch,
    wanted: Compression,
    inflated_len: usize,
    max_len: usize,
) -> Result<ValidatedBatch, AppendError> {
    // The output is copied as it grows, and again when it gets its offsets.
    let output = 2 * inflated_len.min(max_len);
    let lease = CODEC_MEMORY.lease(batch.scan_memory() + wanted.memory() + output);
    let stored = batch.recompress(wanted, max_len)?.ok_or(AppendError::TooLargeRecompressed)?;
    let records = stored.bytes.slice(HEADER_LEN..);
    Ok(ValidatedBatch { header: stored.header, records, _lease: Some(lease) })
}

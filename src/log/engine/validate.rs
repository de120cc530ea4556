//! What a producer's batch must be before the log takes it.

use super::LogConfig;
use crate::error::Error;
use crate::format::{Batch, BatchHeader, Malformed, Timestamp};

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the batch has {0} bytes, which is more than max.message.bytes")]
    TooLarge(usize),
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

/// The header to store the batch under, with its true largest time.
pub fn check(batch: &Batch, config: &LogConfig, now: Timestamp) -> Result<BatchHeader, Refusal> {
    let mut header = batch.header;
    if header.len > config.max_batch_bytes {
        return Err(Refusal::TooLarge(header.len));
    }
    batch.check_crc()?;
    if header.has(BatchHeader::TRANSACTIONAL | BatchHeader::CONTROL) {
        return Err(Refusal::Invalid("the embedded log has no transactions"));
    }
    let whole = header.count > 0 && header.count - 1 == header.last_offset_delta;
    let numbered = header.producer_id.0 < 0 || header.base_sequence >= 0;
    if !whole || !numbered || header.has(BatchHeader::DELETE_HORIZON | BatchHeader::LOG_APPEND_TIME)
    {
        return Err(Refusal::Invalid("the batch's header is not one that a producer may send"));
    }
    header.max_timestamp = Timestamp::NONE;
    for (record, nth) in batch.records()?.zip(0..) {
        let record = record?;
        if record.offset != header.base_offset + nth {
            return Err(Refusal::Invalid("the batch's records are not numbered in order"));
        }
        if record.key.is_none() && config.compaction.is_some() {
            return Err(Refusal::Invalid("a compacted topic cannot take a record without a key"));
        }
        header.max_timestamp = header.max_timestamp.max(record.timestamp);
    }
    if config.log_append_time {
        (header.attributes, header.max_timestamp) =
            (header.attributes | BatchHeader::LOG_APPEND_TIME, now);
    }
    Ok(header)
}

//! Converts between the fields of Fetch messages and Frostline's own types.

use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_response::{AbortedTransaction, PartitionData};
use tokio::time::Instant;

use crate::log::RecordBytes;
use crate::replay::{FetchedBatches, Isolation};

/// The largest fetch response. It equals a broker's default `fetch.max.bytes`.
pub const MAX_FETCH_BYTES: u64 = 55 << 20;
/// A fetch waits at least this long for the store, so that a client with `max_wait_ms` of zero does
/// not spin.
const MIN_STORE_WAIT: Duration = Duration::from_millis(100);
/// Some clients retry an error at once, so a reply with a retriable error and no records is delayed
/// by this long.
pub const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// What one partition gets in a reply.
pub enum PartitionResult {
    FetchedBatches(FetchedBatches),
    /// Nothing in this reply. Any download goes on for the next.
    Later,
    Failed(ResponseError),
}

impl PartitionResult {
    /// The error for anything that is not known yet. Every client retries it from the same offset.
    pub const RETRY_ERROR: ResponseError = ResponseError::KafkaStorageError;
    pub const RETRY: Self = Self::Failed(Self::RETRY_ERROR);

    /// The size of the records in bytes.
    pub fn len(&self) -> u64 {
        if let Self::FetchedBatches(fetched) = self { fetched.len() } else { 0 }
    }
}

pub fn isolation(level: i8) -> Isolation {
    if level == 0 { Isolation::ReadUncommitted } else { Isolation::ReadCommitted }
}

/// Returns two deadlines: for waiting for new records, and for waiting for the store.
pub fn fetch_deadlines(fetch: &FetchRequest) -> (Instant, Instant) {
    let wait = Duration::from_millis(fetch.max_wait_ms.clamp(0, 60_000) as u64);
    (Instant::now() + wait, Instant::now() + wait.max(MIN_STORE_WAIT))
}

/// Writes an outcome into a partition's answer, and returns its records.
pub fn fill(
    answer: &mut PartitionData,
    outcome: PartitionResult,
    isolation: Isolation,
) -> Vec<RecordBytes> {
    answer.error_code = 0;
    answer.aborted_transactions = None;
    match outcome {
        PartitionResult::Later => Vec::new(),
        PartitionResult::Failed(error) => {
            answer.error_code = error.code();
            Vec::new()
        }
        PartitionResult::FetchedBatches(fetched) => {
            let aborted = fetched.aborted.iter().map(|(producer, first)| {
                AbortedTransaction::default()
                    .with_producer_id(producer.0.into())
                    .with_first_offset(first.0)
            });
            answer.aborted_transactions =
                (isolation == Isolation::ReadCommitted).then(|| aborted.collect());
            fetched.records
        }
    }
}

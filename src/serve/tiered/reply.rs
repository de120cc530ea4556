//! A fetch's terms and results, in the protocol's words.

use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_response::{AbortedTransaction, PartitionData};
use tokio::time::Instant;

use crate::log::RecordBytes;
use crate::replay::{FetchedBatches, Isolation};

/// As a broker's `fetch.max.bytes`.
pub const MAX_FETCH_BYTES: u64 = 55 << 20;
/// A client that does not wait at all still gives the store this long, rather than spin.
const STORE_PATIENCE: Duration = Duration::from_millis(100);
/// Some clients retry an error at once. A reply with nothing but that is held for this long.
pub const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// What one partition gets in a reply.
pub enum PartitionResult {
    FetchedBatches(FetchedBatches),
    /// Nothing in this reply. Any download goes on for the next.
    Later,
    Failed(ResponseError),
}

impl PartitionResult {
    /// For whatever is not known yet. Every client retries it from the same offset.
    pub const RETRY_ERROR: ResponseError = ResponseError::KafkaStorageError;
    pub const RETRY: Self = Self::Failed(Self::RETRY_ERROR);

    pub fn len(&self) -> u64 {
        if let Self::FetchedBatches(fetched) = self { fetched.len() } else { 0 }
    }
}

pub fn isolation(level: i8) -> Isolation {
    if level == 0 { Isolation::ReadUncommitted } else { Isolation::ReadCommitted }
}

/// How long a fetch may wait for new records, and how long for the store.
pub fn wait_of(fetch: &FetchRequest) -> (Instant, Instant) {
    let wait = Duration::from_millis(fetch.max_wait_ms.clamp(0, 60_000) as u64);
    (Instant::now() + wait, Instant::now() + wait.max(STORE_PATIENCE))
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

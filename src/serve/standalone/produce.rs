//! Produce. `acks=all` waits until the records are synced. Other `acks` start a sync without
//! waiting for it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::{InitProducerIdResponse, ProduceRequest, ProduceResponse};

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::JoinHandle;

use super::StandaloneSession;
use super::topics::{ApiError, code_and_message};
use crate::base::{Error, Result, blocking, lock, unpredictable};
use crate::embedded::{AppendError, BackgroundFlush, LocalPartition};
use crate::format::{BatchHeader, Malformed, ORDINARY_JOB_BYTES, batches};
use crate::protocol::{Reply, Request};

const READ_ONLY: &str =
    "This Frostline listener serves a read-only archive; produce to the Kafka cluster instead";

/// The oldest version that is accepted. Like Kafka 4, the listener advertises older versions too,
/// or librdkafka before 2.11.1 would not compress.
const FIRST_VERSION: i16 = 3;

/// The most memory that validating any one of the request's batches takes.
fn decoder_memory(produce: &ProduceRequest) -> usize {
    let sent = produce.topic_data.iter().flat_map(|topic| &topic.partition_data);
    let first_batches =
        sent.filter_map(|partition| batches(partition.records.clone()?).next()?.ok());
    first_batches.map(|batch| batch.scan_memory()).max().unwrap_or(0)
}

/// Limits how many requests decompress at once. Waiting for a decoder's memory blocks a thread, so
/// most requests wait here instead. Large ones have their own queue.
async fn decode_permit(memory: usize) -> Option<SemaphorePermit<'static>> {
    static ORDINARY: Semaphore = Semaphore::const_new(64);
    static LARGE: Semaphore = Semaphore::const_new(4);
    match memory {
        0 => None,
        1..=ORDINARY_JOB_BYTES => ORDINARY.acquire().await.ok(),
        _ => LARGE.acquire().await.ok(),
    }
}

/// Replaces KAFKA_STORAGE_ERROR for a client that predates it, and so would not retry it.
fn error_for_version(error: ApiError, version: i16) -> ApiError {
    match error {
        ApiError(ResponseError::KafkaStorageError, message) if version <= 3 => {
            ApiError(ResponseError::NotLeaderOrFollower, message)
        }
        other => other,
    }
}

/// Ids are random, so none repeats after a restart or the loss of a disk. A read-only listener
/// grants them too, so that an idempotent producer gets as far as the refusal.
pub fn init_producer_id(request: &Request) -> Result<Reply> {
    let id = unpredictable::<i64>() & i64::MAX;
    request.reply(&InitProducerIdResponse::default().with_producer_id(id.into()))
}

impl From<AppendError> for ApiError {
    fn from(refusal: AppendError) -> Self {
        let code = match refusal {
            AppendError::Storage(error) => return error.into(),
            AppendError::TooLarge(_) | AppendError::TooLargeRecompressed => {
                ResponseError::MessageTooLarge
            }
            AppendError::Timestamp { .. } => ResponseError::InvalidTimestamp,
            AppendError::Corrupt(Malformed::Checksum) => ResponseError::CorruptMessage,
            AppendError::Corrupt(_) | AppendError::Invalid(_) => ResponseError::InvalidRecord,
            AppendError::OutOfOrder => ResponseError::OutOfOrderSequenceNumber,
            AppendError::StaleProducer => ResponseError::InvalidProducerEpoch,
        };
        Self(code, refusal.to_string())
    }
}

impl StandaloneSession<'_> {
    pub(super) async fn produce(&self, request: &Request) -> Result<Option<Reply>> {
        if request.version < FIRST_VERSION {
            return Err(Error::refused(format_args!(
                "Produce version {} carries a message format from before Kafka 0.11; upgrade the \
                 client",
                request.version
            )));
        }
        let produce: ProduceRequest = request.body()?;
        let permit = decode_permit(decoder_memory(&produce)).await;
        let partitions =
            produce.topic_data.iter().flat_map(|t| t.partition_data.iter().map(move |p| (t, p)));
        let appended: Vec<_> = blocking(|| {
            partitions.map(|(t, p)| self.append(&t.name, p.index, p.records.clone())).collect()
        });
        drop(permit);
        let flushes: Vec<_> = appended
            .into_iter()
            .map(|result| {
                result.map(|(local, header)| (self.flush(local, produce.acks == -1), header))
            })
            .collect();
        let mut results = flushes.into_iter();
        let mut topics = Vec::new();
        for topic in &produce.topic_data {
            let mut answers = Vec::new();
            for (asked, result) in topic.partition_data.iter().zip(&mut results) {
                let stored = match result {
                    Ok((Some(flush), header)) => flush.await?.map(|()| header),
                    other => other.map(|(_, header)| header),
                };
                if let (0, Err(ApiError(_, message))) = (produce.acks, &stored) {
                    // With no reply to carry the error, a broker closes the connection.
                    return Err(Error::refused(message));
                }
                let stored = stored.map_err(|error| error_for_version(error, request.version));
                let (error_code, message) = code_and_message(&stored);
                let header = stored.ok();
                let appended_at = header.filter(|header| header.has(BatchHeader::LOG_APPEND_TIME));
                let answer = PartitionProduceResponse::default()
                    .with_index(asked.index)
                    .with_error_code(error_code)
                    .with_error_message(message)
                    .with_base_offset(header.map_or(-1, |header| header.base_offset.0));
                answers.push(answer.with_log_append_time_ms(
                    appended_at.map_or(-1, |header| header.max_timestamp.0),
                ));
            }
            topics.push(
                TopicProduceResponse::default()
                    .with_name(topic.name.clone())
                    .with_partition_responses(answers),
            );
        }
        (produce.acks != 0)
            .then(|| request.reply(&ProduceResponse::default().with_responses(topics)))
            .transpose()
    }

    fn append(
        &self,
        topic: &str,
        index: i32,
        records: Option<Bytes>,
    ) -> Result<(Arc<LocalPartition>, BatchHeader), ApiError> {
        let Some(embedded) = &self.server.embedded else {
            let code = if self.access.may_write(topic) {
                ResponseError::PolicyViolation
            } else {
                ResponseError::TopicAuthorizationFailed
            };
            return Err(ApiError(code, READ_ONLY.into()));
        };
        let local = self.writable_partition(embedded, topic, index)?;
        let mut sent = batches(records.unwrap_or_default());
        let (Some(batch), None) = (sent.next(), sent.next()) else {
            return Err(
                AppendError::Invalid("a request must hold one batch for each partition").into()
            );
        };
        let header = local.log.append_batch(
            &batch.map_err(AppendError::from)?,
            self.server.tiers.catalog.archive.system.now(),
        )?;
        Ok((local, header))
    }

    /// Starts a sync, and returns its handle if it is `awaited`. If it is not awaited and another
    /// such sync is still queued, that one covers these records too.
    fn flush(
        &self,
        local: Arc<LocalPartition>,
        awaited: bool,
    ) -> Option<JoinHandle<Result<(), ApiError>>> {
        if !awaited && local.background_flush.is_queued.swap(true, SeqCst) {
            return None;
        }
        let embedded = self.server.embedded.clone();
        let sync = tokio::task::spawn_blocking(move || {
            let BackgroundFlush { is_queued, running } = &local.background_flush;
            let _running =
                (!awaited).then(|| lock(running)).inspect(|_| is_queued.store(false, SeqCst));
            local.log.flush()?;
            embedded.inspect(|embedded| embedded.flushed.notify_waiters());
            Ok(())
        });
        awaited.then_some(sync)
    }
}

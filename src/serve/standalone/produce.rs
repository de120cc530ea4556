//! Produce. `acks=all` waits until the records are on disk, and the others start that at once.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::{InitProducerIdResponse, ProduceRequest, ProduceResponse};

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::JoinHandle;

use super::Session;
use super::topics::{Denial, verdict};
use crate::base::{Error, Result, blocking, lock, unpredictable};
use crate::embedded::{AppendError, LocalPartition};
use crate::format::{BatchHeader, Malformed, ORDINARY_JOB, batches};
use crate::protocol::{Reply, Request};

const READ_ONLY: &str =
    "This Frostline listener serves a read-only archive; produce to the Kafka cluster instead";

/// Older ones are advertised too, as by Kafka 4, or librdkafka before 2.11.1 would not compress.
const FIRST_VERSION: i16 = 3;

/// The most that checking one of its batches takes.
fn decoder_memory(produce: &ProduceRequest) -> usize {
    let sent = produce.topic_data.iter().flat_map(|topic| &topic.partition_data);
    let first_batches =
        sent.filter_map(|partition| batches(partition.records.clone()?).next()?.ok());
    first_batches.map(|batch| batch.scan_memory()).max().unwrap_or(0)
}

/// A request that waits for a decoder's memory blocks a thread, and the runtime has only so many.
/// So most wait here instead, and those that need much memory wait apart from the others.
async fn turn_to_decode(memory: usize) -> Option<SemaphorePermit<'static>> {
    static ORDINARY: Semaphore = Semaphore::const_new(64);
    static LARGE: Semaphore = Semaphore::const_new(4);
    match memory {
        0 => None,
        1..=ORDINARY_JOB => ORDINARY.acquire().await.ok(),
        _ => LARGE.acquire().await.ok(),
    }
}

/// A client that predates KAFKA_STORAGE_ERROR would not retry it.
fn as_of_version(denial: Denial, version: i16) -> Denial {
    match denial {
        Denial(ResponseError::KafkaStorageError, message) if version <= 3 => {
            Denial(ResponseError::NotLeaderOrFollower, message)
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

impl From<AppendError> for Denial {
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

impl Session<'_> {
    pub(super) async fn produce(&self, request: &Request) -> Result<Option<Reply>> {
        if request.version < FIRST_VERSION {
            return Err(Error::refused(format_args!(
                "Produce version {} carries a message format from before Kafka 0.11; upgrade the \
                 client",
                request.version
            )));
        }
        let produce: ProduceRequest = request.body()?;
        let turn = turn_to_decode(decoder_memory(&produce)).await;
        let each =
            produce.topic_data.iter().flat_map(|t| t.partition_data.iter().map(move |p| (t, p)));
        let appended: Vec<_> = blocking(|| {
            each.map(|(t, p)| self.append(&t.name, p.index, p.records.clone())).collect()
        });
        drop(turn);
        let flushes: Vec<_> = appended
            .into_iter()
            .map(|result| {
                result.map(|(local, header)| (self.flush(local, produce.acks == -1), header))
            })
            .collect();
        let (mut results, mut topics) = (flushes.into_iter(), Vec::new());
        for topic in &produce.topic_data {
            let mut answers = Vec::new();
            for (asked, result) in topic.partition_data.iter().zip(&mut results) {
                let stored = match result {
                    Ok((Some(flush), header)) => flush.await?.map(|()| header),
                    other => other.map(|(_, header)| header),
                };
                if let (0, Err(Denial(_, message))) = (produce.acks, &stored) {
                    // With no reply to carry the error, a broker closes the connection.
                    return Err(Error::refused(message));
                }
                let stored = stored.map_err(|denial| as_of_version(denial, request.version));
                let ((error_code, message), header) = (verdict(&stored), stored.ok());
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
    ) -> Result<(Arc<LocalPartition>, BatchHeader), Denial> {
        let Some(embedded) = &self.broker.embedded else {
            let code = if self.access.may_write(topic) {
                ResponseError::PolicyViolation
            } else {
                ResponseError::TopicAuthorizationFailed
            };
            return Err(Denial(code, READ_ONLY.into()));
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
            self.broker.tiers.catalog.archive.system.now(),
        )?;
        Ok((local, header))
    }

    /// Starts a sync, and returns it if it is `awaited`.
    fn flush(
        &self,
        local: Arc<LocalPartition>,
        awaited: bool,
    ) -> Option<JoinHandle<Result<(), Denial>>> {
        if !awaited && local.background_sync.0.swap(true, SeqCst) {
            return None;
        }
        let embedded = self.broker.embedded.clone();
        let sync = tokio::task::spawn_blocking(move || {
            let (in_line, running) = &local.background_sync;
            let _turn = (!awaited).then(|| lock(running)).inspect(|_| in_line.store(false, SeqCst));
            local.log.flush()?;
            embedded.inspect(|embedded| embedded.flushed.notify_waiters());
            Ok(())
        });
        awaited.then_some(sync)
    }
}

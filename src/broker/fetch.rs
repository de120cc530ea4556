//! Fetch. Sessions are declined, so every request names all of its partitions.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::{
    AbortedTransaction, FetchableTopicResponse, PartitionData,
};
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::archived::MAX_FETCH_BYTES;
use super::{Ask, Named, Outcome, Round, Session};
use crate::archive::Freshness;
use crate::embedded::LocalPartition;
use crate::error::Result;
use crate::format::{LeaderEpoch, Offset, TopicId};
use crate::log::Piece;
use crate::replay::{Isolation, Limit};
use crate::runtime::Lease;
use crate::wire::{Reply, Request};

const POLL: Duration = Duration::from_millis(50);
/// A client that does not wait at all still gives the store this long, rather than spin.
const STORE_PATIENCE: Duration = Duration::from_millis(100);

pub fn isolation(level: i8) -> Isolation {
    if level == 0 { Isolation::ReadUncommitted } else { Isolation::ReadCommitted }
}

/// How long a fetch may wait for new records, and how long for the store.
pub fn wait_of(fetch: &FetchRequest) -> (Instant, Instant) {
    let wait = Duration::from_millis(fetch.max_wait_ms.clamp(0, 60_000) as u64);
    (Instant::now() + wait, Instant::now() + wait.max(STORE_PATIENCE))
}

/// Writes an outcome into a partition's answer, and returns its records.
pub fn fill(answer: &mut PartitionData, outcome: Outcome, isolation: Isolation) -> Vec<Piece> {
    answer.error_code = 0;
    answer.aborted_transactions = None;
    match outcome {
        Outcome::Later => Vec::new(),
        Outcome::Failed(error) => {
            answer.error_code = error.code();
            Vec::new()
        }
        Outcome::Fetched(fetched) => {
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

/// Where one partition's records come from.
enum Source {
    Archive(Ask),
    Local { partition: Arc<LocalPartition>, offset: Offset, max_bytes: u64 },
    Nowhere(Outcome),
}

/// One partition's place in the reply.
struct Slot {
    answer: PartitionData,
    records: Vec<Piece>,
    /// Whether waiting could add nothing: it failed, or it has records and more are ready.
    complete: bool,
}

impl Slot {
    fn fill(&mut self, outcome: Outcome, isolation: Isolation) {
        let end = if isolation == Isolation::ReadCommitted {
            self.answer.last_stable_offset
        } else {
            self.answer.high_watermark
        };
        self.complete = match &outcome {
            Outcome::Fetched(fetched) => fetched.len() > 0 && fetched.next_offset.0 < end,
            other => matches!(other, Outcome::Failed(_)),
        };
        self.records = fill(&mut self.answer, outcome, isolation);
    }
}

fn bytes_in(slots: &[Slot]) -> u64 {
    slots.iter().flat_map(|slot| &slot.records).map(Piece::len).sum()
}

impl Session<'_> {
    pub(super) async fn fetch(&mut self, request: &Request) -> Result<Reply> {
        let fetch: FetchRequest = request.body()?;
        if fetch.session_id != 0 && fetch.session_epoch > 0 {
            let code = ResponseError::FetchSessionIdNotFound.code();
            return request.reply(&FetchResponse::default().with_error_code(code));
        }
        let (broker, user) = (self.broker, self.access.user().map(|user| user.name.as_str()));
        broker.archived.identify(&mut self.reader, user, request.client_id());
        let (poll_until, deadline) = wait_of(&fetch);
        loop {
            // Made before the read, so that it hears of anything that the read misses.
            let flushed = broker.embedded.as_ref().map(|embedded| embedded.flushed.notified());
            let (slots, leases) = self.read_once(&fetch, request.version, deadline).await;
            let bytes = bytes_in(&slots);
            if slots.iter().any(|slot| slot.complete)
                || bytes as i64 >= fetch.min_bytes.into()
                || Instant::now() >= poll_until
            {
                let (answers, records): (Vec<_>, _) =
                    slots.into_iter().map(|slot| (slot.answer, slot.records)).unzip();
                let mut answers = answers.into_iter();
                let topics = fetch.topics.iter().map(|topic| {
                    FetchableTopicResponse::default()
                        .with_topic(topic.topic.clone())
                        .with_topic_id(topic.topic_id)
                        .with_partitions(answers.by_ref().take(topic.partitions.len()).collect())
                });
                let response = FetchResponse::default().with_responses(topics.collect());
                return Ok(Reply { leases, ..request.fetch_reply(response, records)? });
            }
            drop((slots, leases));
            let next_poll = poll_until.min(Instant::now() + POLL);
            match flushed.filter(|_| bytes == 0) {
                Some(flushed) => drop(timeout_at(next_poll, flushed).await),
                None => sleep_until(next_poll).await,
            }
        }
    }

    async fn read_once(
        &mut self,
        fetch: &FetchRequest,
        version: i16,
        deadline: Instant,
    ) -> (Vec<Slot>, Vec<Lease>) {
        let (archived, isolation) = (&self.broker.archived, isolation(fetch.isolation_level));
        // A slow store must not hold up what is on the local disk.
        let deadline = if self.broker.embedded.is_some() {
            deadline.min(Instant::now() + POLL)
        } else {
            deadline
        };
        let mut lookups = Vec::new();
        for topic in &fetch.topics {
            lookups.extend(
                topic.partitions.iter().map(|asked| self.slot(topic, asked, version, deadline)),
            );
        }
        let (mut slots, sources): (Vec<_>, Vec<_>) = join_all(lookups).await.into_iter().unzip();
        let (mut left, mut leases) =
            ((fetch.max_bytes.max(0) as u64).min(MAX_FETCH_BYTES), Vec::new());
        let (mut cold, mut asks, mut may_exceed) = (Vec::new(), Vec::new(), true);
        for (at, source) in sources.into_iter().enumerate() {
            let outcome = match source {
                Source::Nowhere(outcome) => outcome,
                Source::Archive(ask) => {
                    cold.push(at);
                    asks.push(ask);
                    continue;
                }
                Source::Local { partition, offset, .. } if offset >= partition.end(isolation) => {
                    Outcome::Later
                }
                Source::Local { partition, offset, max_bytes } => {
                    let limit = Limit { bytes: max_bytes.min(left), at_least_one: may_exceed };
                    // Only the first waits for memory, so that no fetch waits while it holds some.
                    let patience = if leases.is_empty() { deadline } else { Instant::now() };
                    let Ok(lease) = timeout_at(patience, archived.memory.lease(limit.bytes)).await
                    else {
                        continue;
                    };
                    leases.push(lease);
                    partition.read(offset, isolation, limit)
                }
            };
            (left, may_exceed) =
                (left.saturating_sub(outcome.len()), may_exceed && outcome.len() == 0);
            slots[at].fill(outcome, isolation);
        }
        if !asks.is_empty() {
            let round = Round { isolation, max_bytes: left, may_exceed, deadline };
            let (outcomes, held) = archived.read(&mut self.reader, &asks, &round).await;
            cold.into_iter()
                .zip(outcomes)
                .for_each(|(at, outcome)| slots[at].fill(outcome, isolation));
            leases.extend(held);
        }
        (slots, leases)
    }

    async fn slot(
        &self,
        topic: &FetchTopic,
        asked: &FetchPartition,
        version: i16,
        deadline: Instant,
    ) -> (Slot, Source) {
        let named = if version >= 13 {
            Named::Id(TopicId(topic.topic_id))
        } else {
            Named::Name(&topic.topic)
        };
        let mut answer =
            PartitionData::default().with_partition_index(asked.partition).with_high_watermark(-1);
        let source = match timeout_at(deadline, self.source(named, asked, &mut answer)).await {
            Ok(found) => found.unwrap_or_else(|error| Source::Nowhere(Outcome::Failed(error))),
            Err(_) => Source::Nowhere(Outcome::Later),
        };
        (Slot { answer, records: Vec::new(), complete: false }, source)
    }

    /// Also writes the partition's bounds into `answer`.
    async fn source(
        &self,
        named: Named<'_>,
        asked: &FetchPartition,
        answer: &mut PartitionData,
    ) -> Result<Source, ResponseError> {
        let id = self.partition(named, asked.partition).await?;
        let (offset, epoch) = (Offset(asked.fetch_offset), LeaderEpoch(asked.current_leader_epoch));
        let max_bytes = asked.partition_max_bytes.max(0) as u64;
        let from = |history| {
            Source::Archive(Ask {
                history,
                offset,
                max_bytes,
                skip_limit: Offset::MAX,
                gap_wait: Duration::ZERO,
            })
        };
        let mut report = |start: Offset, stable: Offset, end: Offset| {
            (answer.log_start_offset, answer.last_stable_offset, answer.high_watermark) =
                (start.0, stable.0, end.0);
        };
        if let Some(partition) = self.local(&id, epoch)? {
            let (stable, on_disk) = (partition.log.last_stable_offset(), partition.log.offsets());
            report(partition.log.trimmed_to(), stable, on_disk.end);
            // An acks=1 producer learns an offset a moment before it is flushed.
            if (on_disk.start..=partition.log.next_offset()).contains(&offset) {
                return Ok(Source::Local { partition, offset, max_bytes });
            }
            let history =
                if offset < on_disk.start { self.evicted(&partition).await? } else { None };
            return history
                .filter(|history| history.manifest.start_offset <= offset)
                .map(from)
                .ok_or(ResponseError::OffsetOutOfRange);
        }
        // A client resets on OFFSET_OUT_OF_RANGE, so a cached manifest is no ground for one.
        for freshness in [self.broker.archived.catalog.relaxed(), Freshness::within(Duration::ZERO)]
        {
            let history = self.history(&id, epoch, freshness).await?;
            let manifest = &history.manifest;
            if (manifest.start_offset..=manifest.next_offset).contains(&offset) {
                report(manifest.start_offset, manifest.last_stable_offset(), manifest.next_offset);
                return Ok(from(history));
            }
        }
        Err(ResponseError::OffsetOutOfRange)
    }
}

//! Fetch. Sessions are declined, so every request names all of its partitions.

use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::{
    AbortedTransaction, FetchableTopicResponse, PartitionData,
};
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{Ask, Named, Outcome, Round, Session};
use crate::archive::Freshness;
use crate::error::Result;
use crate::format::{LeaderEpoch, Offset, TopicId};
use crate::replay::Isolation;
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
pub fn fill(answer: &mut PartitionData, outcome: Outcome, isolation: Isolation) -> Vec<Bytes> {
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

impl Session<'_> {
    pub(super) async fn fetch(&mut self, request: &Request) -> Result<Reply> {
        let fetch: FetchRequest = request.body()?;
        if fetch.session_id != 0 && fetch.session_epoch > 0 {
            let code = ResponseError::FetchSessionIdNotFound.code();
            return request.reply(&FetchResponse::default().with_error_code(code));
        }
        let (archived, isolation) = (&self.broker.archived, isolation(fetch.isolation_level));
        let user = self.access.user().map(|user| user.name.as_str());
        archived.identify(&mut self.reader, user, request.client_id());
        let (poll_until, deadline) = wait_of(&fetch);
        loop {
            let each = fetch
                .topics
                .iter()
                .flat_map(|topic| topic.partitions.iter().map(move |p| (topic, p)));
            let asked =
                each.map(|(topic, p)| timeout_at(deadline, self.ask(topic, p, request.version)));
            let asked: Vec<_> = asked.collect();

            let (mut asks, mut refusals) = (Vec::new(), Vec::new());
            for result in join_all(asked).await {
                refusals.push(match result {
                    Ok(Ok(ask)) => {
                        asks.push(ask);
                        None
                    }
                    Ok(Err(error)) => Some(Outcome::Failed(error)),
                    Err(_) => Some(Outcome::Later),
                });
            }
            let max_bytes = fetch.max_bytes.max(0) as u64;
            let round = Round { isolation, max_bytes, may_exceed: true, deadline };
            let (outcomes, leases) = archived.read(&mut self.reader, &asks, &round).await;

            let bytes: u64 = outcomes.iter().map(Outcome::len).sum();
            let failed = outcomes
                .iter()
                .chain(refusals.iter().flatten())
                .any(|o| matches!(o, Outcome::Failed(_)));
            // Waiting adds nothing for a reader that is behind.
            let behind = bytes > 0
                && asks
                    .iter()
                    .zip(&outcomes)
                    .any(|(ask, outcome)| !reaches_end(ask, outcome, isolation));
            if failed
                || behind
                || bytes as i64 >= fetch.min_bytes.into()
                || Instant::now() >= poll_until
            {
                let (response, records) =
                    assemble(&fetch, refusals, asks.iter().zip(outcomes), isolation);
                return Ok(Reply { leases, ..request.fetch_reply(response, records)? });
            }
            drop(leases);
            // Records that are too few are read once more at the end, not at every poll.
            sleep_until(if bytes > 0 { poll_until } else { poll_until.min(Instant::now() + POLL) })
                .await;
        }
    }

    async fn ask(
        &self,
        topic: &FetchTopic,
        asked: &FetchPartition,
        version: i16,
    ) -> Result<Ask, ResponseError> {
        let named = if version >= 13 {
            Named::Id(TopicId(topic.topic_id))
        } else {
            Named::Name(&topic.topic)
        };
        let id = self.partition(named, asked.partition).await?;
        let (offset, epoch) = (Offset(asked.fetch_offset), LeaderEpoch(asked.current_leader_epoch));
        // A client resets on OFFSET_OUT_OF_RANGE, so a cached manifest is no ground for one.
        for freshness in [self.broker.archived.catalog.relaxed(), Freshness::within(Duration::ZERO)]
        {
            let history = self.history(&id, epoch, freshness).await?;
            if (history.manifest.start_offset..=history.manifest.next_offset).contains(&offset) {
                let max_bytes = asked.partition_max_bytes.max(0) as u64;
                return Ok(Ask {
                    history,
                    offset,
                    max_bytes,
                    skip_limit: Offset::MAX,
                    gap_wait: Duration::ZERO,
                });
            }
        }
        Err(ResponseError::OffsetOutOfRange)
    }
}

fn reaches_end(ask: &Ask, outcome: &Outcome, isolation: Isolation) -> bool {
    let Outcome::Fetched(fetched) = outcome else { return false };
    fetched.next_offset.max(ask.offset) >= ask.history.end(isolation)
}

/// `refusals` has an entry for each partition. Those that are `None` are answered by `read`.
fn assemble<'a>(
    fetch: &FetchRequest,
    refusals: Vec<Option<Outcome>>,
    mut read: impl Iterator<Item = (&'a Ask, Outcome)>,
    isolation: Isolation,
) -> (FetchResponse, Vec<Vec<Bytes>>) {
    let (mut refusals, mut records) = (refusals.into_iter(), Vec::new());
    let mut answer = |asked: &FetchPartition| {
        let mut answer =
            PartitionData::default().with_partition_index(asked.partition).with_high_watermark(-1);
        let outcome = refusals.next().flatten().or_else(|| {
            let (ask, outcome) = read.next()?;
            let manifest = &ask.history.manifest;
            answer.high_watermark = manifest.next_offset.0;
            answer.last_stable_offset = manifest.last_stable_offset().0;
            answer.log_start_offset = manifest.start_offset.0;
            Some(outcome)
        });
        records.push(fill(&mut answer, outcome.unwrap_or(Outcome::Later), isolation));
        answer
    };
    let topics = fetch.topics.iter().map(|topic| {
        FetchableTopicResponse::default()
            .with_topic(topic.topic.clone())
            .with_topic_id(topic.topic_id)
            .with_partitions(topic.partitions.iter().map(&mut answer).collect())
    });
    (FetchResponse::default().with_responses(topics.collect()), records)
}

//! Fetch. The broker is always asked first. It checks ACLs before offsets, so its
//! OFFSET_OUT_OF_RANGE proves that this client may read the topic at this moment.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_response::FetchableTopicResponse;
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::Session;
use super::skim::Skim;
use super::upstream::Bounds;
use crate::archive::{Freshness, PartitionId};
use crate::broker::{Ask, Outcome, Round, failure, fill, isolation, wait_of};
use crate::error::Result;
use crate::format::{Offset, PartitionIndex, TopicId, TopicName};
use crate::log::Piece;
use crate::replay::{History, Isolation};
use crate::runtime::Lease;
use crate::wire::{Client, Reply, Request};

/// While the store is slow, live partitions are polled this often.
const LIVE_POLL: Duration = Duration::from_millis(25);
/// How long live records wait for cold ones. Enough for what is cached.
const LIVE_LINGER: Duration = Duration::from_millis(2);
/// A live reply above this is passed on while it arrives.
const WORTH_SKIMMING: usize = 256 << 10;
const BOUNDS_AGE: Duration = Duration::from_millis(500);
/// The log start in a live answer is only informative, so it costs few store requests.
const INFORMATIVE: Freshness =
    Freshness { refresh_after: Duration::from_secs(60), usable_for: Duration::MAX };

/// A partition that the broker called out of range.
struct Cold {
    /// Its topic's place in the response, and its own place in that.
    at: (usize, usize),
    id: PartitionId,
    offset: Offset,
    max_bytes: u64,
}

/// A reply in the making. `records` mirrors the response's topics and partitions.
struct Draft {
    response: FetchResponse,
    records: Vec<Vec<Vec<Piece>>>,
    isolation: Isolation,
}

impl Draft {
    fn new(mut response: FetchResponse, isolation: Isolation) -> Self {
        let records = response.responses.iter_mut().map(|topic| {
            let each = topic.partitions.iter_mut().map(|partition| partition.records.take());
            each.map(|bytes| {
                bytes.into_iter().filter(|bytes| !bytes.is_empty()).map(Piece::from).collect()
            })
            .collect()
        });
        Self { records: records.collect(), response, isolation }
    }

    fn len(&self) -> u64 {
        self.records.iter().flatten().flatten().map(Piece::len).sum()
    }

    fn set(&mut self, (topic, partition): (usize, usize), outcome: Outcome) {
        let answer = &mut self.response.responses[topic].partitions[partition];
        self.records[topic][partition] = fill(answer, outcome, self.isolation);
    }

    fn set_bounds(&mut self, (topic, partition): (usize, usize), bounds: Bounds, start: Offset) {
        let answer = &mut self.response.responses[topic].partitions[partition];
        answer.high_watermark = bounds.high_watermark.0;
        answer.last_stable_offset = bounds.last_stable.0;
        answer.log_start_offset = start.min(bounds.start).0;
    }

    fn has_error(&self) -> bool {
        let mut partitions = self.response.responses.iter().flat_map(|topic| &topic.partitions);
        self.response.error_code != 0 || partitions.any(|partition| partition.error_code != 0)
    }
}

impl Session {
    /// `None` if the reply has gone out already.
    pub(super) async fn fetch(
        &mut self,
        request: &Request,
        client: &mut Client,
    ) -> Result<Option<Reply>> {
        let mut fetch: FetchRequest = request.body()?;
        let from_consumer = fetch.replica_id.0 == -1 && fetch.replica_state.replica_id.0 == -1;
        if from_consumer {
            if fetch.session_id != 0 && fetch.session_epoch > 0 {
                let code = ResponseError::FetchSessionIdNotFound.code();
                return request.reply(&FetchResponse::default().with_error_code(code)).map(Some);
            }
            // An incremental fetch would hide the offsets that we need.
            (fetch.session_id, fetch.session_epoch) = (0, -1);
            self.relay.archived.identify(&mut self.reader, None, request.client_id());
        }
        let (_, deadline) = wait_of(&fetch);
        loop {
            self.upstream.request(&fetch, request.version).await?;
            let len = self.upstream.await_reply().await?;
            if len > WORTH_SKIMMING && from_consumer && !self.reads_cold {
                let skim = Skim::new(
                    &mut self.upstream.connection,
                    &mut client.connection,
                    len,
                    request.version,
                );
                let start =
                    |(name, id): &(String, _), index| self.relay.archive_start(name, *id, index);
                self.reads_cold = skim.run(request.header.correlation_id, start).await?;
                return Ok(None);
            }
            let frame = self.upstream.read_reply(len).await?;
            let (response, lease) = (self.upstream.parse(&frame, request.version)?, frame.lease);
            drop(frame.bytes);
            let mut draft = Draft::new(response, isolation(fetch.isolation_level));
            let mut leases: Vec<Lease> = lease.into_iter().collect();
            let (polled_at, mut waiting) = (Instant::now(), false);
            if from_consumer {
                self.extend_log_starts(&mut draft.response.responses);
                waiting = self
                    .fill_in(&fetch, request.version, &mut draft, &mut leases, deadline)
                    .await?;
                self.reads_cold = waiting;
            }
            if !waiting || draft.len() > 0 || draft.has_error() || Instant::now() >= deadline {
                for broker in &mut draft.response.node_endpoints {
                    self.disguise(broker.node_id, &mut broker.host, &mut broker.port)?;
                }
                let records = draft.records.into_iter().flatten().collect();
                return Ok(Some(Reply { leases, ..request.fetch_reply(draft.response, records)? }));
            }
            drop(leases);
            sleep_until(deadline.min(polled_at + LIVE_POLL)).await;
            fetch.max_wait_ms = (deadline - Instant::now()).as_millis() as i32;
        }
    }

    fn extend_log_starts(&self, topics: &mut [FetchableTopicResponse]) {
        for answers in topics {
            for answer in answers.partitions.iter_mut().filter(|answer| answer.log_start_offset > 0)
            {
                let start = self.relay.archive_start(
                    &answers.topic,
                    TopicId(answers.topic_id),
                    PartitionIndex(answer.partition_index),
                );
                answer.log_start_offset = start
                    .map_or(answer.log_start_offset, |start| start.0.min(answer.log_start_offset));
            }
        }
    }

    /// Replaces the broker's refusals with archived records. Returns whether it met any.
    async fn fill_in(
        &mut self,
        fetch: &FetchRequest,
        version: i16,
        draft: &mut Draft,
        leases: &mut Vec<Lease>,
        deadline: Instant,
    ) -> Result<bool> {
        let (refused, cold) = self.refused_partitions(fetch, version, draft).await?;
        let cold = self.below_the_broker(cold, draft).await?;
        let (live_bytes, asked) =
            (draft.len(), fetch.topics.iter().map(|t| t.partitions.len()).sum::<usize>());
        let patience = || match live_bytes {
            0 if refused == asked => deadline,
            0 => deadline.min(Instant::now() + LIVE_POLL),
            _ => Instant::now() + LIVE_LINGER,
        };
        let (relay, until) = (self.relay.clone(), patience());
        let loads = cold.iter().map(|(cold, _)| timeout_at(until, relay.archived_from(cold)));
        let (mut places, mut asks) = (Vec::new(), Vec::new());
        for ((cold, bounds), loaded) in cold.iter().zip(join_all(loads).await) {
            let history = match loaded {
                Ok(Ok(history)) => history,
                other => {
                    draft.set(
                        cold.at,
                        other.ok().and_then(Result::err).map_or(Outcome::Later, Outcome::Failed),
                    );
                    continue;
                }
            };
            draft.set_bounds(cold.at, *bounds, history.manifest.start_offset);
            match self.bridge(history, cold.offset, *bounds, draft.isolation).await? {
                Ok(history) => {
                    places.push(cold.at);
                    asks.push(Ask {
                        history,
                        offset: cold.offset,
                        max_bytes: cold.max_bytes,
                        skip_limit: bounds.start,
                        gap_wait: relay.settings.gap_wait,
                    });
                }
                Err(outcome) => draft.set(cold.at, outcome),
            }
        }
        let round = Round {
            isolation: draft.isolation,
            max_bytes: (fetch.max_bytes.max(0) as u64).saturating_sub(live_bytes),
            // Even beside live records, or a busy live partition would starve a large cold batch.
            may_exceed: !exceeds_its_limit(fetch, draft),
            deadline: patience(),
        };
        let (outcomes, held) = relay.archived.read(&mut self.reader, &asks, &round).await;
        leases.extend(held);
        places.into_iter().zip(outcomes).for_each(|(at, outcome)| draft.set(at, outcome));
        Ok(refused > 0)
    }

    /// Counts the partitions that are out of range, and returns those whose topic id is certain.
    async fn refused_partitions(
        &mut self,
        fetch: &FetchRequest,
        version: i16,
        draft: &mut Draft,
    ) -> Result<(usize, Vec<Cold>)> {
        let topics = refusals(&draft.response.responses);
        if topics.is_empty() {
            return Ok((0, Vec::new()));
        }
        let names: BTreeSet<TopicName> =
            topics.iter().filter_map(|t| t.name.parse().ok()).collect();
        let earlier: HashMap<_, _> =
            names.iter().map(|n| (n.clone(), self.upstream.ids.get(n).copied())).collect();
        if version >= 13 {
            self.upstream.name(topics.iter().map(|topic| topic.id)).await?;
        } else {
            self.upstream.identify(names).await?;
        }
        let asked: HashMap<_, _> = (fetch.topics.iter())
            .flat_map(|t| {
                t.partitions.iter().map(|p| ((t.topic.as_str(), t.topic_id, p.partition), p))
            })
            .collect();
        let mut cold = Vec::new();
        for refusal in &topics {
            let identity = match refusal.name.parse::<TopicName>() {
                // The same id before and after the fetch shows which topic the permission was for.
                Ok(name) => self
                    .upstream
                    .ids
                    .get(&name)
                    .filter(|&&id| earlier[&name] == Some(id))
                    .map(|&id| (name, id)),
                Err(_) => {
                    self.upstream.names.get(&refusal.id).map(|name| (name.clone(), refusal.id))
                }
            };
            match (identity, asked.get(&(refusal.name.as_str(), refusal.id.0, refusal.index.0))) {
                (Some((topic, topic_id)), Some(asked)) => cold.push(Cold {
                    at: refusal.at,
                    id: PartitionId { topic, topic_id, index: refusal.index },
                    offset: Offset(asked.fetch_offset),
                    max_bytes: asked.partition_max_bytes.max(0) as u64,
                }),
                _ => draft.set(refusal.at, Outcome::Later),
            }
        }
        Ok((topics.len(), cold))
    }

    /// Keeps the offsets that lie before the broker's log. For one past its end, the error stands.
    async fn below_the_broker(
        &mut self,
        cold: Vec<Cold>,
        draft: &mut Draft,
    ) -> Result<Vec<(Cold, Bounds)>> {
        let known = &self.upstream.bounds;
        let current = |c: &&Cold| {
            known
                .get(&c.id)
                .is_some_and(|b| c.offset < b.start && b.asked_at.elapsed() < BOUNDS_AGE)
        };
        let stale: Vec<_> =
            cold.iter().filter(|cold| !current(cold)).map(|cold| cold.id.clone()).collect();
        let errors = self.upstream.measure(&stale).await?;
        let below = cold.into_iter().filter_map(|cold| match self.upstream.bounds.get(&cold.id) {
            Some(&bounds) if cold.offset < bounds.start => {
                draft.set_bounds(cold.at, bounds, bounds.start);
                Some((cold, bounds))
            }
            Some(bounds) if cold.offset > bounds.high_watermark => None,
            // The log has grown to it since, or the broker would not say.
            _ => {
                draft.set(
                    cold.at,
                    errors.get(&cold.id).copied().map_or(Outcome::Later, Outcome::Failed),
                );
                None
            }
        });
        Ok(below.collect())
    }
}

impl super::Relay {
    /// For a live partition, as far as it is known without waiting. A fetch gives either name or id.
    fn archive_start(&self, name: &str, id: TopicId, index: PartitionIndex) -> Option<Offset> {
        let catalog = &self.archived.catalog;
        let topic = match id.0.is_nil() {
            true => catalog.topic(name, INFORMATIVE).now_or_never(),
            false => catalog.topic_by_id(id, INFORMATIVE).now_or_never(),
        };
        let history =
            catalog.history(&topic?.ok()??.partition(index)?, INFORMATIVE).now_or_never()?;
        history.ok().map(|history| history.manifest.start_offset)
    }
    /// The archive, if it starts at or before the offset.
    async fn archived_from(&self, cold: &Cold) -> Result<History, ResponseError> {
        let catalog = &self.archived.catalog;
        // A client resets on OFFSET_OUT_OF_RANGE, so a cached manifest is no ground for one.
        for freshness in [catalog.relaxed(), catalog.recent()] {
            let history =
                catalog.history(&cold.id, freshness).await.map_err(|error| failure(&error))?;
            if history.manifest.revision > 0 && history.manifest.start_offset <= cold.offset {
                return Ok(history);
            }
        }
        Err(ResponseError::OffsetOutOfRange)
    }
}

struct Refusal {
    at: (usize, usize),
    /// Empty where the fetch names topics by id.
    name: String,
    id: TopicId,
    index: PartitionIndex,
}

fn refusals(topics: &[FetchableTopicResponse]) -> Vec<Refusal> {
    let mut found = Vec::new();
    for (nth, topic) in topics.iter().enumerate() {
        for (place, answer) in topic.partitions.iter().enumerate() {
            if answer.error_code == ResponseError::OffsetOutOfRange.code() {
                let (name, id) = (topic.topic.to_string(), TopicId(topic.topic_id));
                found.push(Refusal {
                    at: (nth, place),
                    name,
                    id,
                    index: PartitionIndex(answer.partition_index),
                });
            }
        }
    }
    found
}

/// Whether the broker has already used the one batch that may be too large.
fn exceeds_its_limit(fetch: &FetchRequest, draft: &Draft) -> bool {
    let limits =
        fetch.topics.iter().flat_map(|topic| &topic.partitions).map(|p| p.partition_max_bytes);
    let limit = limits.max().unwrap_or(0).min(fetch.max_bytes).max(0) as u64;
    draft.records.iter().flatten().flatten().any(|run| run.len() > limit)
}

//! A broker as the hot tier: its offsets, its records and its topics' cleanup policy, all requested
//! on the client's own connection. Each of these requests works on a follower too.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{DescribeConfigsRequest, FetchRequest, ListOffsetsRequest};
use tokio::time::Instant;

use crate::archive::PartitionId;
use crate::base::Result;
use crate::client::{BrokerConnection, MAX_REMEMBERED};
use crate::format::{Offset, ProducerId, TopicId};
use crate::log::RecordBytes;
use crate::protocol::text;
use crate::replay::{FetchedBatches, Isolation};
use crate::serve::tiered::{HotBatches, HotCleaner, HotOffsets, HotTier, LATEST};

/// Kafka's debugging replica id, which followers answer too. With it, the latest offset is the
/// log's end, and is never refused because a new leader's high watermark is still behind.
const ANY_REPLICA: i32 = -2;
const TOPIC_RESOURCE: i8 = 2;
/// How long a topic's `cleanup.policy` is cached.
const POLICY_MAX_AGE: Duration = Duration::from_secs(5);

/// A partition's offsets on the broker.
#[derive(Clone, Copy, Debug)]
pub struct BrokerOffsets {
    pub offsets: HotOffsets,
    pub log_end: Offset,
    pub asked_at: Instant,
}

pub fn offsets_in(answer: &PartitionData) -> HotOffsets {
    HotOffsets {
        deleted_to: Offset::ZERO,
        start: Offset(answer.log_start_offset),
        last_stable: Offset(answer.last_stable_offset),
        high_watermark: Offset(answer.high_watermark),
    }
}

/// Maps a partition's error code in a reply to the proxy's own request to what the client is told.
/// `None` means that the reply left the partition out.
fn check_partition_error(error_code: Option<i16>) -> Result<(), ResponseError> {
    match error_code.map(ResponseError::try_from_code) {
        Some(None) => Ok(()),
        Some(Some(error @ ResponseError::TopicAuthorizationFailed)) => Err(error),
        // Every client takes this as a reason to find the leader and try again.
        _ => Err(ResponseError::NotLeaderOrFollower),
    }
}

/// The broker behind one client's connection.
pub struct Upstream {
    pub broker: BrokerConnection,
    /// Each partition's offsets, as the broker last reported them on this connection.
    pub bounds: HashMap<PartitionId, BrokerOffsets>,
    /// Each topic's cleanup policy, and when it was fetched.
    pub cleaners: HashMap<TopicId, (HotCleaner, Instant)>,
}

impl Upstream {
    pub fn new(broker: BrokerConnection) -> Self {
        Self { broker, bounds: HashMap::new(), cleaners: HashMap::new() }
    }

    /// Refreshes `bounds` for these partitions. Returns the error of each partition that failed.
    pub async fn refresh_bounds(
        &mut self,
        partitions: &[PartitionId],
    ) -> Result<HashMap<PartitionId, ResponseError>> {
        let asked_at = Instant::now();
        if self.bounds.len() > MAX_REMEMBERED {
            self.bounds.clear();
        }
        let mut errors = HashMap::new();
        let mut ends = Vec::new();
        for (id, end) in partitions.iter().zip(self.list_offsets(partitions, LATEST).await?) {
            self.bounds.remove(id);
            match end {
                Ok(end) => ends.push((id, end)),
                Err(error) => drop(errors.insert(id.clone(), error)),
            }
        }
        // A fetch at the log's end tells the other offsets, as of one moment.
        let answers = self.fetch(&ends, Isolation::ReadCommitted, 0).await?;
        for ((id, log_end), answer) in ends.into_iter().zip(answers) {
            match check_partition_error(answer.as_ref().map(|answer| answer.error_code))
                .map(|()| answer)
            {
                Ok(answer) => self.bounds.extend(answer.map(|answer| {
                    (id.clone(), BrokerOffsets { offsets: offsets_in(&answer), log_end, asked_at })
                })),
                Err(error) => drop(errors.insert(id.clone(), error)),
            }
        }
        Ok(errors)
    }

    /// Asks for one offset of each partition, in order. `query` is `EARLIEST` or `LATEST`.
    pub async fn list_offsets(
        &mut self,
        partitions: &[PartitionId],
        query: i64,
    ) -> Result<Vec<Result<Offset, ResponseError>>> {
        if partitions.is_empty() {
            return Ok(Vec::new());
        }
        let topics = partitions.chunk_by(|left, right| left.topic == right.topic).map(|run| {
            let each = run.iter().map(|id| {
                ListOffsetsPartition::default()
                    .with_partition_index(id.index.0)
                    .with_timestamp(query)
            });
            ListOffsetsTopic::default()
                .with_name(text(&run[0].topic).into())
                .with_partitions(each.collect())
        });
        let request = ListOffsetsRequest::default()
            .with_replica_id(ANY_REPLICA.into())
            .with_topics(topics.collect());
        let response = self.broker.ask(&request, 5).await?;
        let answers: HashMap<_, _> = (response.topics.iter())
            .flat_map(|topic| {
                topic.partitions.iter().map(|p| ((topic.name.as_str(), p.partition_index), p))
            })
            .collect();
        let offsets = partitions.iter().map(|id| {
            let answer = answers.get(&(id.topic.as_str(), id.index.0));
            check_partition_error(answer.map(|answer| answer.error_code))?;
            answer.map(|answer| Offset(answer.offset)).ok_or(ResponseError::NotLeaderOrFollower)
        });
        Ok(offsets.collect())
    }

    /// Fetches by topic id, without waiting for records. Returns an answer for each position, or
    /// `None` where the reply has none.
    async fn fetch(
        &mut self,
        positions: &[(&PartitionId, Offset)],
        isolation: Isolation,
        max_bytes: u64,
    ) -> Result<Vec<Option<PartitionData>>> {
        if positions.is_empty() {
            return Ok(Vec::new());
        }
        let max_bytes = i32::try_from(max_bytes).unwrap_or(i32::MAX);
        let topics =
            positions.chunk_by(|left, right| left.0.topic_id == right.0.topic_id).map(|run| {
                let each = run.iter().map(|(id, offset)| {
                    FetchPartition::default()
                        .with_partition(id.index.0)
                        .with_fetch_offset(offset.0)
                        .with_partition_max_bytes(max_bytes)
                });
                FetchTopic::default()
                    .with_topic_id(run[0].0.topic_id.0)
                    .with_partitions(each.collect())
            });
        let request = FetchRequest::default()
            .with_isolation_level((isolation == Isolation::ReadCommitted).into())
            .with_max_bytes(max_bytes)
            .with_topics(topics.collect());
        let mut answers = HashMap::new();
        for topic in self.broker.ask(&request, 13).await?.responses {
            answers.extend(
                topic.partitions.into_iter().map(|p| ((topic.topic_id, p.partition_index), p)),
            );
        }
        Ok(positions.iter().map(|(id, _)| answers.remove(&(id.topic_id.0, id.index.0))).collect())
    }
}

#[async_trait]
impl HotTier for Upstream {
    async fn read(
        &mut self,
        id: &PartitionId,
        offset: Offset,
        isolation: Isolation,
        max_bytes: u64,
    ) -> Result<Result<HotBatches, ResponseError>> {
        let max_bytes = max_bytes.min(self.broker.memory.reply_share());
        let Some(Some(answer)) = self.fetch(&[(id, offset)], isolation, max_bytes).await?.pop()
        else {
            return Ok(Err(ResponseError::NotLeaderOrFollower));
        };
        if answer.error_code == ResponseError::OffsetOutOfRange.code() {
            self.bounds.remove(id);
            return Ok(Err(ResponseError::OffsetOutOfRange));
        }
        let aborted = answer.aborted_transactions.iter().flatten();
        let mut fetched = FetchedBatches {
            aborted: aborted
                .map(|it| (ProducerId(it.producer_id.0), Offset(it.first_offset)))
                .collect(),
            records: answer
                .records
                .into_iter()
                .filter(|bytes| !bytes.is_empty())
                .map(RecordBytes::from)
                .collect(),
            ..FetchedBatches::default()
        };
        let last = fetched.whole_batches().pop();
        fetched.next_offset = last.map_or(Offset::ZERO, |last| last.header.next_offset());
        let high_watermark = Offset(answer.high_watermark);
        Ok(check_partition_error(Some(answer.error_code))
            .map(|()| HotBatches { fetched, high_watermark }))
    }

    fn evicted(&self, _: &PartitionId) -> Range<Offset> {
        Range::default()
    }

    async fn cleaner(&mut self, id: &PartitionId) -> Result<HotCleaner> {
        // The broker logs each denial, so the request is not repeated for a client that was denied.
        let is_fresh = |(cleaner, at): &&(HotCleaner, Instant)| {
            *cleaner == HotCleaner::Unknown || at.elapsed() < POLICY_MAX_AGE
        };
        if let Some(&(cleaner, _)) = self.cleaners.get(&id.topic_id).filter(is_fresh) {
            return Ok(cleaner);
        }
        let resource = DescribeConfigsResource::default()
            .with_resource_type(TOPIC_RESOURCE)
            .with_resource_name(text(&id.topic))
            .with_configuration_keys(Some(vec![text("cleanup.policy")]));
        let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
        let results = self.broker.ask(&request, 4).await?.results;
        let policy =
            results.iter().flat_map(|result| &result.configs).find_map(|it| it.value.as_ref());
        let cleaner = match policy {
            Some(policy) if policy.contains("compact") => HotCleaner::RemovesTombstones,
            Some(_) => HotCleaner::KeepsTombstones,
            None => HotCleaner::Unknown,
        };
        if self.cleaners.len() > MAX_REMEMBERED {
            self.cleaners.clear();
        }
        self.cleaners.insert(id.topic_id, (cleaner, Instant::now()));
        Ok(cleaner)
    }
}

//! Fetches one partition's batches as a broker stores them, from its leader or from a follower.

use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use tokio::time::{Instant, sleep_until};

use super::own_client::{check_code, unanswered};
use super::{Client, NodeId, TopicPartition};
use crate::base::{Error, Result, lock};
use crate::format::{LeaderEpoch, Offset, PartitionIndex, TopicId};
use crate::protocol::text;

/// Long enough for a follower to learn the leader's high watermark.
const MAX_WAIT_MILLIS: i32 = 500;
/// No quota asks for a longer pause than this.
const MAX_THROTTLE: Duration = Duration::from_secs(300);

/// A partition on one broker. That broker refuses a fetch once the topic has another id, or the
/// leader another epoch.
#[derive(Clone, Copy)]
pub struct BrokerReplica<'a> {
    pub partition: &'a TopicPartition,
    pub topic_id: TopicId,
    pub node: NodeId,
    pub leader_epoch: LeaderEpoch,
}

pub struct Fetched {
    /// Committed batches, with markers and aborted ones. The last may be cut short.
    pub records: Bytes,
    pub high_watermark: Offset,
    /// The leader has sent no records, and names a follower to ask instead.
    pub is_redirected: bool,
}

pub(super) fn fetch_topic(
    name: &str,
    id: TopicId,
    index: PartitionIndex,
    asked: FetchPartition,
) -> FetchTopic {
    let topic = FetchTopic::default().with_topic(text(name).into()).with_topic_id(id.0);
    topic.with_partitions(vec![asked.with_partition(index.0)])
}

impl Client {
    /// Gets about `max_bytes` from `offset` on, and at least one batch. Waits for as long as the
    /// broker's quota says.
    pub async fn fetch(
        &self,
        replica: BrokerReplica<'_>,
        offset: Offset,
        max_bytes: u64,
    ) -> Result<Fetched> {
        let BrokerReplica { partition: (topic, index), topic_id, node, leader_epoch } = replica;
        let max_bytes = i32::try_from(max_bytes).unwrap_or(i32::MAX);
        let asked = FetchPartition::default()
            .with_current_leader_epoch(leader_epoch.0)
            .with_fetch_offset(offset.0)
            .with_partition_max_bytes(max_bytes);
        let request = FetchRequest::default()
            .with_max_wait_ms(MAX_WAIT_MILLIS)
            .with_min_bytes(1)
            .with_max_bytes(max_bytes)
            .with_topics(vec![fetch_topic(topic.as_str(), topic_id, *index, asked)]);
        loop {
            let throttled_until = lock(&self.throttled_until).get(&node).copied();
            if let Some(until) = throttled_until.filter(|&until| until > Instant::now()) {
                sleep_until(until).await;
                continue;
            }
            let response = self.ask(Some(node), &request).await?;
            check_code("Fetch", response.error_code)?;
            let answer = response.responses.first().and_then(|topic| topic.partitions.first());
            if response.throttle_time_ms > 0 {
                metrics::counter!("frostline_cluster_throttled_fetches_total").increment(1);
                let pause =
                    Duration::from_millis(response.throttle_time_ms as u64).min(MAX_THROTTLE);
                lock(&self.throttled_until).insert(node, Instant::now() + pause);
                // A broker leaves the records out of a response that exceeds the quota.
                if answer.is_none_or(|it| {
                    it.error_code == 0 && it.records.as_ref().is_none_or(Bytes::is_empty)
                }) {
                    continue;
                }
            }
            let answer = answer.ok_or_else(|| unanswered("Fetch"))?;
            // The log start has moved, or a follower is behind. Neither needs an operator.
            if answer.error_code == ResponseError::OffsetOutOfRange.code() {
                return Err(Error::unavailable(format_args!(
                    "broker {node} does not have offset {offset}"
                )));
            }
            check_code("Fetch", answer.error_code)?;
            return Ok(Fetched {
                records: answer.records.clone().unwrap_or_default(),
                high_watermark: Offset(answer.high_watermark),
                is_redirected: answer.preferred_read_replica.0 >= 0,
            });
        }
    }
}

//! The requests about offsets that go to a partition's leader. Each covers many partitions, and has
//! an answer for each of them, in order.

use std::collections::{HashMap, VecDeque};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{
    DeleteRecordsRequest, ListOffsetsRequest, OffsetForLeaderEpochRequest,
};
use tokio::time::Instant;

use super::own_client::{check_code, unanswered};
use super::{Client, NodeId, Session, TopicPartition};
use crate::base::{Result, Timestamp, TopicName};
use crate::format::{LeaderEpoch, Offset};
use crate::protocol::text;

/// With this replica id, only a leader answers.
const CONSUMER: i32 = -1;
/// How long a leader waits for its followers to delete too.
const FOLLOWER_WAIT_MILLIS: i32 = 5000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffsetQuery {
    LogStart,
    HighWatermark,
    /// One request must ask this of all its partitions, or of none.
    LastStable,
    /// The first record with this timestamp or a later one.
    FirstSince(Timestamp),
}

/// A leader's answer to OffsetForLeaderEpoch: the nearest epoch in its history that is not above
/// the one asked for, and where that ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EpochEnd {
    pub epoch: LeaderEpoch,
    pub end: Offset,
}

/// Groups a request's partitions by topic, as each of these requests does.
pub(super) fn by_topic<'a, P>(
    partitions: impl Iterator<Item = (&'a TopicPartition, P)>,
) -> impl Iterator<Item = (kafka_protocol::messages::TopicName, Vec<P>)> {
    let mut topics = std::collections::BTreeMap::<&TopicName, Vec<P>>::new();
    partitions.for_each(|((topic, _), asked)| topics.entry(topic).or_default().push(asked));
    topics.into_iter().map(|(name, partitions)| (text(name).into(), partitions))
}

/// Puts a response's answers in the order of the request. `answers` yields the topic, the partition,
/// the error code and the rest. Several answers for one partition keep their order.
fn in_order<'a, T>(
    request: &str,
    asked: impl Iterator<Item = &'a TopicPartition>,
    answers: impl Iterator<Item = (&'a str, i32, i16, T)>,
) -> Vec<Result<T>> {
    let mut found = HashMap::<_, VecDeque<_>>::new();
    for (topic, index, code, answer) in answers {
        found.entry((topic, index)).or_default().push_back((code, answer));
    }
    let each = asked.map(|(topic, index)| {
        let answer = found.get_mut(&(topic.as_str(), index.0)).and_then(VecDeque::pop_front);
        let (code, answer) = answer.ok_or_else(|| unanswered(request))?;
        check_code(request, code).map(|()| answer)
    });
    each.collect()
}

impl Client {
    /// Asks `leader` about partitions that it leads in the given epochs. An answer is `None` if no
    /// record has such a timestamp.
    pub async fn list_offsets(
        &self,
        leader: NodeId,
        queries: &[(&TopicPartition, LeaderEpoch, OffsetQuery)],
    ) -> Result<Vec<Result<Option<(Offset, Timestamp)>>>> {
        if queries.is_empty() {
            return Ok(Vec::new());
        }
        let partitions = queries.iter().map(|&(partition, epoch, query)| {
            let time = match query {
                OffsetQuery::LogStart => -2,
                OffsetQuery::HighWatermark | OffsetQuery::LastStable => -1,
                OffsetQuery::FirstSince(time) => time.0.max(0),
            };
            let asked = ListOffsetsPartition::default()
                .with_partition_index(partition.1.0)
                .with_current_leader_epoch(epoch.0);
            (partition, asked.with_timestamp(time))
        });
        let topics = by_topic(partitions)
            .map(|(name, all)| ListOffsetsTopic::default().with_name(name).with_partitions(all));
        let reads_committed = queries.iter().any(|(.., query)| *query == OffsetQuery::LastStable);
        let request = ListOffsetsRequest::default()
            .with_replica_id(CONSUMER.into())
            .with_isolation_level(reads_committed.into())
            .with_topics(topics.collect());
        let response = self.ask(Some(leader), &request).await?;
        let answers = response.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|it| {
                let found =
                    (it.offset >= 0).then_some((Offset(it.offset), Timestamp(it.timestamp)));
                (topic.name.as_str(), it.partition_index, it.error_code, found)
            })
        });
        Ok(in_order("ListOffsets", queries.iter().map(|query| query.0), answers))
    }
}

impl Session {
    /// Each query has a partition, the epoch in which this broker must lead it, and the epoch whose
    /// end is wanted.
    pub async fn epoch_ends(
        &mut self,
        queries: &[(&TopicPartition, LeaderEpoch, LeaderEpoch)],
    ) -> Result<Vec<Result<EpochEnd>>> {
        let partitions = queries.iter().map(|&(partition, current, wanted)| {
            let asked = OffsetForLeaderPartition::default()
                .with_partition(partition.1.0)
                .with_current_leader_epoch(current.0);
            (partition, asked.with_leader_epoch(wanted.0))
        });
        let topics = by_topic(partitions).map(|(name, all)| {
            OffsetForLeaderTopic::default().with_topic(name).with_partitions(all)
        });
        let request = OffsetForLeaderEpochRequest::default()
            .with_replica_id(CONSUMER.into())
            .with_topics(topics.collect());
        let response = self.ask(&request).await?;
        let answers = response.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|it| {
                let found =
                    EpochEnd { epoch: LeaderEpoch(it.leader_epoch), end: Offset(it.end_offset) };
                (topic.topic.as_str(), it.partition, it.error_code, found)
            })
        });
        Ok(in_order("OffsetForLeaderEpoch", queries.iter().map(|query| query.0), answers))
    }

    /// Deletes each partition's records below its offset. The request is sent at most once, and not
    /// after `deadline`.
    pub async fn delete_records(
        &mut self,
        deadline: Instant,
        deletions: &[(&TopicPartition, Offset)],
    ) -> Result<Vec<Result<()>>> {
        let response = self.ask_by(Some(deadline), &delete_records_request(deletions)).await?;
        let answers = response.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|it| {
                // A timeout means that the leader has deleted, and a follower is behind.
                let timed_out = it.error_code == ResponseError::RequestTimedOut.code();
                let code = if timed_out { 0 } else { it.error_code };
                (topic.name.as_str(), it.partition_index, code, ())
            })
        });
        Ok(in_order("DeleteRecords", deletions.iter().map(|deletion| deletion.0), answers))
    }
}

pub(super) fn delete_records_request(
    deletions: &[(&TopicPartition, Offset)],
) -> DeleteRecordsRequest {
    let partitions = deletions.iter().map(|&(partition, before)| {
        let asked = DeleteRecordsPartition::default().with_partition_index(partition.1.0);
        // To a broker, -1 means every record.
        (partition, asked.with_offset(before.0.max(0)))
    });
    let topics = by_topic(partitions)
        .map(|(name, all)| DeleteRecordsTopic::default().with_name(name).with_partitions(all));
    DeleteRecordsRequest::default()
        .with_timeout_ms(FOLLOWER_WAIT_MILLIS)
        .with_topics(topics.collect())
}

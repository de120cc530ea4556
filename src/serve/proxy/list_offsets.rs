//! ListOffsets. The broker answers first, and the archive may then know of an earlier record.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_response::ListOffsetsPartitionResponse;
use kafka_protocol::messages::{ListOffsetsRequest, ListOffsetsResponse};
use tokio::time::Instant;

use super::Proxy;
use super::upstream::Upstream;
use crate::archive::PartitionId;
use crate::base::{Result, Timestamp, TopicName};
use crate::format::{LeaderEpoch, Offset, PartitionIndex};
use crate::protocol::{Reply, Request};
use crate::replay::OffsetAndTime;
use crate::serve::tiered::{
    EARLIEST, HotOffsetAnswer, MAX_TIMESTAMP, OffsetQuery, isolation, with_found_offset,
};

/// The longest wait for the store, during which the other requests on the connection wait too.
const MAX_STORE_WAIT: Duration = Duration::from_secs(5);

fn fail(answer: &mut ListOffsetsPartitionResponse, error: ResponseError) {
    *answer = ListOffsetsPartitionResponse::default()
        .with_partition_index(answer.partition_index)
        .with_error_code(error.code());
}

fn found_in(answer: &ListOffsetsPartitionResponse) -> Option<OffsetAndTime> {
    (answer.offset >= 0).then_some(OffsetAndTime {
        offset: Offset(answer.offset),
        timestamp: Timestamp(answer.timestamp),
        leader_epoch: LeaderEpoch(answer.leader_epoch),
    })
}

/// Forwards the request, and corrects the broker's answers from the archive.
pub async fn list_offsets(
    proxy: &Proxy,
    upstream: &mut Upstream,
    request: &Request,
) -> Result<Reply> {
    let asked: ListOffsetsRequest = request.body()?;
    let times: HashMap<(&str, i32), i64> = (asked.topics.iter())
        .flat_map(|t| {
            t.partitions.iter().map(|p| ((t.name.as_str(), p.partition_index), p.timestamp))
        })
        .filter(|&(_, time)| {
            asked.replica_id.0 < 0 && matches!(time, EARLIEST | MAX_TIMESTAMP | 0..)
        })
        .collect();
    let frame = upstream.broker.exchange(&request.frame).await?;
    let mut response: ListOffsetsResponse = upstream.broker.parse(frame.bytes, request.version)?;
    drop(frame.lease);

    // The answers that the archive could change.
    let mut candidates = Vec::new();
    for topic in &mut response.topics {
        let name = topic.name.parse::<TopicName>().ok();
        let Some(name) = name.filter(|name| proxy.settings.topics.chooses(name)) else {
            continue;
        };
        for answer in topic.partitions.iter_mut().filter(|answer| answer.error_code == 0) {
            let time = times.get(&(name.as_str(), answer.partition_index));
            candidates.extend(time.map(|&time| (name.clone(), time, answer)));
        }
    }
    let names: BTreeSet<_> = candidates.iter().map(|(name, ..)| name.clone()).collect();
    upstream.broker.refresh_topic_ids(names).await?;
    let mut identified = Vec::new();
    for (topic, time, answer) in candidates {
        let index = PartitionIndex(answer.partition_index);
        match upstream.broker.topics.ids.get(&topic) {
            Some(&topic_id) => {
                identified.push((PartitionId::new(topic, topic_id, index), time, answer))
            }
            None => fail(answer, ResponseError::NotLeaderOrFollower),
        }
    }

    // A search by time also needs the broker's log start. For EARLIEST, the answer is that start.
    let timed = identified.iter().filter(|(_, time, _)| *time != EARLIEST);
    let timed: Vec<_> = timed.map(|(id, ..)| id.clone()).collect();
    let mut starts = upstream.list_offsets(&timed, EARLIEST).await?.into_iter();
    let mut queries = Vec::new();
    let mut answers = Vec::new();
    for (id, time, answer) in identified {
        let start = if time == EARLIEST { None } else { starts.next() };
        match start.unwrap_or(Ok(Offset(answer.offset))) {
            Ok(start) => {
                let hot =
                    HotOffsetAnswer { found: found_in(answer), start, deleted_to: Offset::ZERO };
                queries.push(OffsetQuery { id, time, hot: Some(hot) });
                answers.push(answer);
            }
            Err(error) => fail(answer, error),
        }
    }
    let isolation = isolation(asked.isolation_level);
    let deadline = Instant::now() + MAX_STORE_WAIT;
    let results = proxy.tiers.list_offsets(Some(upstream), &queries, isolation, deadline);
    for (answer, result) in answers.into_iter().zip(results.await?) {
        match result {
            Ok(Some(found)) => *answer = with_found_offset(answer.clone(), found, request.version),
            Ok(None) => {}
            Err(error) => fail(answer, error),
        }
    }
    request.reply(&response)
}

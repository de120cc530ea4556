//! ListOffsets over both tiers. The broker answers from its own log without any error, so a
//! client would otherwise never learn that older records exist.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use futures::StreamExt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_response::ListOffsetsPartitionResponse;
use kafka_protocol::messages::{ListOffsetsRequest, ListOffsetsResponse};
use tokio::time::{Instant, timeout_at};

use super::{Relay, Session};
use crate::archive::PartitionId;
use crate::broker::{EARLIEST, MAX_TIMESTAMP, find, with_found};
use crate::error::Result;
use crate::format::{Offset, PartitionIndex, TopicName};
use crate::replay::{Found, Isolation};
use crate::wire::{Reply, Request};

/// After this the client is told to ask again. The loads go on, and it holds up its connection.
const STORE_PATIENCE: Duration = Duration::from_secs(5);
const PARALLEL_SEARCHES: usize = 8;

impl Session {
    pub(super) async fn list_offsets(&mut self, request: &Request) -> Result<Reply> {
        let asked: ListOffsetsRequest = request.body()?;
        let queries: HashMap<(&str, i32), i64> = (asked.topics.iter())
            .flat_map(|t| {
                t.partitions.iter().map(|p| ((t.name.as_str(), p.partition_index), p.timestamp))
            })
            .filter(|&(_, query)| {
                asked.replica_id.0 < 0 && matches!(query, EARLIEST | MAX_TIMESTAMP | 0..)
            })
            .collect();
        let frame = self.upstream.exchange(&request.frame).await?;
        let mut response: ListOffsetsResponse = self.upstream.parse(&frame, request.version)?;
        drop(frame.lease);

        let mut open = Vec::new();
        for topic in &mut response.topics {
            let Ok(name) = topic.name.parse::<TopicName>() else { continue };
            for answer in topic.partitions.iter_mut().filter(|answer| answer.error_code == 0) {
                let query = queries.get(&(name.as_str(), answer.partition_index));
                open.extend(query.map(|&query| (name.clone(), query, answer)));
            }
        }
        self.upstream
            .identify(open.iter().map(|(name, ..)| name.clone()).collect::<BTreeSet<_>>())
            .await?;
        let id_of =
            |ids: &HashMap<_, _>, topic: &TopicName, answer: &ListOffsetsPartitionResponse| {
                let (topic_id, index) = (*ids.get(topic)?, PartitionIndex(answer.partition_index));
                Some(PartitionId { topic: topic.clone(), topic_id, index })
            };
        let timed = open.iter().filter(|(_, query, _)| *query != EARLIEST);
        let timed: Vec<_> =
            timed.filter_map(|(name, _, answer)| id_of(&self.upstream.ids, name, answer)).collect();
        self.upstream.measure(&timed).await?;

        let (relay, deadline, mut searches) =
            (&self.relay, Instant::now() + STORE_PATIENCE, Vec::new());
        for (name, query, answer) in open {
            let known = id_of(&self.upstream.ids, &name, answer).and_then(|id| match query {
                EARLIEST => Some((id, Offset(answer.offset))),
                _ => self.upstream.bounds.get(&id).map(|bounds| (id, bounds.start)),
            });
            searches.push(async move {
                let found = match known {
                    Some((id, start)) => {
                        timeout_at(deadline, relay.find_below(&id, query, start)).await
                    }
                    None => Ok(Err(ResponseError::NotLeaderOrFollower)),
                };
                match found.unwrap_or(Err(ResponseError::KafkaStorageError)) {
                    Ok(Some(found))
                        if query != MAX_TIMESTAMP || found.timestamp.0 >= answer.timestamp =>
                    {
                        *answer = with_found(answer.clone(), found, request.version);
                    }
                    Ok(_) => {}
                    Err(error) => {
                        (answer.error_code, answer.offset, answer.timestamp) =
                            (error.code(), -1, -1)
                    }
                }
            });
        }
        futures::stream::iter(searches).buffer_unordered(PARALLEL_SEARCHES).count().await;
        request.reply(&response)
    }
}

impl Relay {
    /// The archive's answer, if it lies before the broker's log.
    async fn find_below(
        &self,
        id: &PartitionId,
        query: i64,
        start: Offset,
    ) -> Result<Option<Found>, ResponseError> {
        // With the whole log on the broker, even a store outage changes nothing.
        if start == Offset::ZERO {
            return Ok(None);
        }
        let history = self.archived.history(id, self.archived.catalog.recent()).await?;
        if history.manifest.revision == 0 {
            return Ok(None);
        }
        // The broker's last stable offset is never below its start, so isolation hides nothing here.
        let found = find(&history, query, Isolation::ReadUncommitted).await?;
        if found.is_none() && query >= 0 && self.awaits_sidecar(&history, start) {
            return Err(ResponseError::KafkaStorageError);
        }
        Ok(found.filter(|found| found.offset < start))
    }
}

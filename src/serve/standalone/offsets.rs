//! ListOffsets and OffsetForLeaderEpoch.

use std::time::Duration;

use futures::StreamExt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_request::ListOffsetsPartition;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::offset_for_leader_epoch_request::OffsetForLeaderPartition;
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{
    ListOffsetsRequest, ListOffsetsResponse, OffsetForLeaderEpochRequest,
    OffsetForLeaderEpochResponse,
};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::{StandaloneSession, TopicRef, epochs};
use crate::archive::PARALLEL_TOPIC_READS;
use crate::base::Result;
use crate::format::{EpochRuns, LeaderEpoch, Offset};
use crate::protocol::{Reply, Request};
use crate::replay::Isolation;
use crate::serve::tiered::{EARLIEST, HotTier, LATEST, OffsetQuery, isolation, with_found_offset};

/// Below the 30 seconds after which clients give up on a request.
const STORE_TIMEOUT: Duration = Duration::from_secs(20);
/// Limits searches of the embedded log by time. Each holds a thread while it waits for memory.
static LOCAL_SEARCHES: Semaphore = Semaphore::const_new(64);

/// What OffsetForLeaderEpoch needs to know about a partition.
struct PartitionEpochs {
    runs: EpochRuns,
    /// The epoch that this listener reports.
    latest: LeaderEpoch,
    log_end: Offset,
}

impl StandaloneSession<'_> {
    pub(super) async fn list_offsets(&self, request: &Request) -> Result<Reply> {
        let asked: ListOffsetsRequest = request.body()?;
        let isolation = isolation(asked.isolation_level);
        let deadline = Instant::now() + STORE_TIMEOUT;
        let mut lookups = Vec::new();
        for topic in &asked.topics {
            lookups
                .extend(topic.partitions.iter().map(|it| self.query(&topic.name, it, isolation)));
        }
        let lookups: Vec<_> =
            futures::stream::iter(lookups).buffered(PARALLEL_TOPIC_READS).collect().await;
        let queries: Vec<OffsetQuery> = lookups.iter().flatten().cloned().collect();
        let mut embedded = self.server.embedded.as_deref();
        let hot = embedded.as_mut().map(|it| it as &mut dyn HotTier);
        let mut found =
            self.server.tiers.list_offsets(hot, &queries, isolation, deadline).await?.into_iter();
        let mut results =
            lookups.into_iter().map(|lookup| lookup.and_then(|_| found.next().unwrap_or(Ok(None))));

        let topics = asked.topics.iter().map(|topic| {
            let answers = topic.partitions.iter().zip(&mut results).map(|(asked, result)| {
                let answer = ListOffsetsPartitionResponse::default()
                    .with_partition_index(asked.partition_index);
                match result {
                    Ok(Some(found)) => with_found_offset(answer, found, request.version),
                    Ok(None) => answer,
                    Err(error) => answer.with_error_code(error.code()),
                }
            });
            ListOffsetsTopicResponse::default()
                .with_name(topic.name.clone())
                .with_partitions(answers.collect())
        });
        request.reply(&ListOffsetsResponse::default().with_topics(topics.collect()))
    }

    /// Makes the query for one partition, which includes the embedded log's answer if there is one.
    async fn query(
        &self,
        topic: &str,
        asked: &ListOffsetsPartition,
        isolation: Isolation,
    ) -> Result<OffsetQuery, ResponseError> {
        let id = self.partition(TopicRef::Name(topic), asked.partition_index).await?;
        let local = self.local_partition(&id, LeaderEpoch(asked.current_leader_epoch))?;
        let is_search = local.is_some() && !matches!(asked.timestamp, EARLIEST | LATEST);
        let _permit = if is_search { LOCAL_SEARCHES.acquire().await.ok() } else { None };
        let hot = local.map(|local| local.list_offset(asked.timestamp, isolation)).transpose()?;
        Ok(OffsetQuery { id, time: asked.timestamp, hot })
    }

    pub(super) async fn offsets_for_leader_epochs(&self, request: &Request) -> Result<Reply> {
        let mut topics = Vec::new();
        for topic in request.body::<OffsetForLeaderEpochRequest>()?.topics {
            let mut answers = Vec::new();
            for asked in &topic.partitions {
                answers.push(self.epoch_end(&topic.topic, asked).await);
            }
            topics.push(
                OffsetForLeaderTopicResult::default()
                    .with_topic(topic.topic)
                    .with_partitions(answers),
            );
        }
        request.reply(&OffsetForLeaderEpochResponse::default().with_topics(topics))
    }

    async fn epoch_end(&self, topic: &str, asked: &OffsetForLeaderPartition) -> EpochEndOffset {
        let answer = EpochEndOffset::default().with_partition(asked.partition);
        let wanted = LeaderEpoch(asked.leader_epoch);
        let lookup = async {
            let id = self.partition(TopicRef::Name(topic), asked.partition).await?;
            let current = LeaderEpoch(asked.current_leader_epoch);
            let Some(local) = self.local_partition(&id, current)? else {
                let manifest = self.server.tiers.recent_history(&id).await?.manifest;
                epochs::check_archive(current, &manifest)?;
                let latest = epochs::of_archive(Some(&manifest));
                let runs = manifest.epochs.clone();
                return Ok(PartitionEpochs { runs, latest, log_end: manifest.next_offset });
            };
            let mut runs = EpochRuns::default();
            local.epochs.entries().iter().for_each(|&(epoch, start)| runs.add(epoch, start..start));
            let latest = local.leader_epoch();
            Ok::<_, ResponseError>(PartitionEpochs {
                runs,
                latest,
                log_end: local.log.offsets().end,
            })
        };
        match lookup.await {
            Err(error) => answer.with_error_code(error.code()),
            Ok(PartitionEpochs { latest, .. }) if wanted.0 < 0 || wanted > latest => answer,
            Ok(PartitionEpochs { runs, log_end, .. }) => {
                let (epoch, end) = runs.end_of(wanted, log_end);
                answer.with_leader_epoch(epoch.0).with_end_offset(end.0)
            }
        }
    }
}

//! ListOffsets and OffsetForLeaderEpoch.

use futures::future::join_all;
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

use super::{Named, Session, failure, isolation};
use crate::archive::PartitionId;
use crate::error::Result;
use crate::format::{EpochRuns, LeaderEpoch, Timestamp};
use crate::replay::{Found, History, Isolation};
use crate::wire::{Reply, Request};

pub const LATEST: i64 = -1;
pub const EARLIEST: i64 = -2;
pub const MAX_TIMESTAMP: i64 = -3;

/// A search holds a chunk in memory, so only this many run at once for one request.
const PARALLEL_SEARCHES: usize = 8;

/// Answers one ListOffsets query: a time, or one of the negative values above.
pub async fn find(
    history: &History,
    query: i64,
    isolation: Isolation,
) -> Result<Option<Found>, ResponseError> {
    let manifest = &history.manifest;
    let bound =
        |offset, leader_epoch| Ok(Some(Found { offset, timestamp: Timestamp::NONE, leader_epoch }));
    let found = match query {
        LATEST => bound(history.end(isolation), manifest.leader_epoch),
        EARLIEST => {
            let epoch = manifest.epochs.epoch_at(manifest.start_offset);
            bound(manifest.start_offset, epoch.unwrap_or(LeaderEpoch::NONE))
        }
        MAX_TIMESTAMP => history.latest_in_time(isolation).await,
        0.. => history.seek(Timestamp(query), isolation).await,
        _ => return Err(ResponseError::UnsupportedVersion),
    };
    found.map_err(|error| failure(&error))
}

impl Session<'_> {
    async fn recent_history(
        &self,
        id: &PartitionId,
        epoch: LeaderEpoch,
    ) -> Result<History, ResponseError> {
        self.history(id, epoch, self.broker.archived.catalog.recent()).await
    }

    pub(super) async fn list_offsets(&self, request: &Request) -> Result<Reply> {
        let asked: ListOffsetsRequest = request.body()?;
        let (isolation, mut topics) = (isolation(asked.isolation_level), Vec::new());
        for topic in &asked.topics {
            let mut answers = Vec::new();
            for group in topic.partitions.chunks(PARALLEL_SEARCHES) {
                let each = group
                    .iter()
                    .map(|p| self.list_offset(&topic.name, p, isolation, request.version));
                answers.extend(join_all(each).await);
            }
            topics.push(
                ListOffsetsTopicResponse::default()
                    .with_name(topic.name.clone())
                    .with_partitions(answers),
            );
        }
        request.reply(&ListOffsetsResponse::default().with_topics(topics))
    }

    async fn list_offset(
        &self,
        topic: &str,
        asked: &ListOffsetsPartition,
        isolation: Isolation,
        version: i16,
    ) -> ListOffsetsPartitionResponse {
        let search = async {
            let id = self.partition(Named::Name(topic), asked.partition_index).await?;
            let epoch = LeaderEpoch(asked.current_leader_epoch);
            match self.local(&id, epoch)? {
                Some(local) => self.find_in_both_tiers(&local, asked.timestamp, isolation).await,
                None => {
                    find(&self.recent_history(&id, epoch).await?, asked.timestamp, isolation).await
                }
            }
        };
        let answer =
            ListOffsetsPartitionResponse::default().with_partition_index(asked.partition_index);
        match search.await {
            Ok(Some(found)) => with_found(answer, found, version),
            Ok(None) => answer,
            Err(error) => answer.with_error_code(error.code()),
        }
    }

    pub(super) async fn epoch_ends(&self, request: &Request) -> Result<Reply> {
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
        let epochs = async {
            let id = self.partition(Named::Name(topic), asked.partition).await?;
            let current = LeaderEpoch(asked.current_leader_epoch);
            let Some(local) = self.local(&id, current)? else {
                let manifest = self.recent_history(&id, current).await?.manifest;
                return Ok((manifest.epochs.clone(), manifest.leader_epoch, manifest.next_offset));
            };
            let mut runs = EpochRuns::default();
            local.epochs.entries().iter().for_each(|&(epoch, start)| runs.add(epoch, start..start));
            Ok::<_, ResponseError>((runs, local.leader_epoch(), local.log.offsets().end))
        };
        match epochs.await {
            Err(error) => answer.with_error_code(error.code()),
            Ok((_, latest, _)) if wanted.0 < 0 || wanted > latest => answer,
            Ok((runs, _, log_end)) => {
                let (epoch, end) = runs.end_of(wanted, log_end);
                answer.with_leader_epoch(epoch.0).with_end_offset(end.0)
            }
        }
    }
}

pub fn with_found(
    answer: ListOffsetsPartitionResponse,
    found: Found,
    version: i16,
) -> ListOffsetsPartitionResponse {
    let epoch = if version >= 4 { found.leader_epoch } else { LeaderEpoch::NONE };
    answer.with_offset(found.offset.0).with_timestamp(found.timestamp.0).with_leader_epoch(epoch.0)
}

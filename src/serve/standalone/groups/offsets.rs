//! OffsetCommit and OffsetFetch.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponsePartition, OffsetFetchResponseTopic,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetFetchRequest, OffsetFetchResponse,
};

use super::{ENTRY_BYTES, or_coordinator_error, with_reservation};
use crate::base::{Result, blocking};
use crate::format::{LeaderEpoch, Offset, PartitionIndex, TopicId};
use crate::protocol::{Reply, Request, text};
use crate::serve::groups::{Committed, ServedName, ServedPartition};
use crate::serve::standalone::{StandaloneSession, TopicRef, code};

/// As a broker's `offset.metadata.max.bytes`.
const MAX_COMMIT_METADATA: usize = 4096;

/// A topic of an OffsetFetch, once it has been looked up.
struct WantedTopic {
    name: String,
    id: Option<TopicId>,
    error_code: i16,
    indexes: BTreeSet<i32>,
}

impl WantedTopic {
    fn answer(self, stored: &BTreeMap<ServedPartition, Committed>) -> OffsetFetchResponseTopic {
        let name = self.name.parse::<ServedName>().ok();
        let answers = self.indexes.iter().map(|&index| {
            let answer = OffsetFetchResponsePartition::default()
                .with_partition_index(index)
                .with_error_code(self.error_code);
            let found = name.clone().and_then(|name| stored.get(&(name, PartitionIndex(index))));
            match found.filter(|found| self.id == Some(found.topic_id)) {
                None => answer.with_committed_offset(-1),
                Some(found) => answer
                    .with_committed_offset(found.offset.0)
                    .with_committed_leader_epoch(found.leader_epoch.0)
                    .with_metadata(Some(text(&found.metadata))),
            }
        });
        OffsetFetchResponseTopic::default()
            .with_partitions(answers.collect())
            .with_name(text(self.name).into())
    }
}

impl StandaloneSession<'_> {
    pub async fn commit_offsets(&self, request: &Request) -> Result<Reply> {
        let asked: OffsetCommitRequest = request.body()?;
        let requester = self.requester(request);
        let mut offsets = BTreeMap::new();
        let mut topics = Vec::new();
        for topic in &asked.topics {
            let mut answers = Vec::new();
            for p in &topic.partitions {
                let metadata = p.committed_metadata.as_deref().unwrap_or_default();
                let accepted = match self
                    .partition(TopicRef::Name(&topic.name), p.partition_index)
                    .await
                {
                    Ok(_) if metadata.len() > MAX_COMMIT_METADATA => {
                        Err(ResponseError::OffsetMetadataTooLarge)
                    }
                    Err(ResponseError::KafkaStorageError) => {
                        Err(ResponseError::CoordinatorLoadInProgress)
                    }
                    found => found.and_then(|id| {
                        Ok((
                            topic.name.parse().map_err(|_| ResponseError::InvalidTopicException)?,
                            id,
                        ))
                    }),
                };
                answers.push(
                    OffsetCommitResponsePartition::default()
                        .with_partition_index(p.partition_index)
                        .with_error_code(code(&accepted)),
                );
                offsets.extend(accepted.map(|(name, id)| {
                    let committed = Committed {
                        topic_id: id.topic_id,
                        offset: Offset(p.committed_offset),
                        leader_epoch: LeaderEpoch(p.committed_leader_epoch),
                        metadata: metadata.to_owned(),
                    };
                    ((name, id.index), committed)
                }));
            }
            topics.push(
                OffsetCommitResponseTopic::default()
                    .with_name(topic.name.clone())
                    .with_partitions(answers),
            );
        }
        let member = &asked.member_id;
        let instance = asked.group_instance_id.as_deref();
        let allowed = self.with_group(requester, &asked.group_id, |group, _, now| {
            group.allow_commit(member, instance, asked.generation_id_or_member_epoch, now)
        });
        let commit = || self.server.groups.offsets.commit(&asked.group_id, requester, offsets);
        let stored = allowed.and_then(|()| or_coordinator_error(blocking(commit)));
        for answer in topics
            .iter_mut()
            .flat_map(|topic| &mut topic.partitions)
            .filter(|answer| answer.error_code == 0)
        {
            answer.error_code = code(&stored);
        }
        request.reply(&OffsetCommitResponse::default().with_topics(topics))
    }

    pub async fn fetch_offsets(&self, request: &Request) -> Result<Reply> {
        let asked: OffsetFetchRequest = request.body()?;
        let groups = &self.server.groups;
        let entries = asked.topics.as_ref().map(|topics| {
            topics.iter().map(|topic| 1 + topic.partition_indexes.len()).sum::<usize>()
        });
        let measure = || {
            let all = groups.offsets.bytes(&asked.group_id);
            entries.map_or(all, |entries| {
                let metadata = all.min(entries * MAX_COMMIT_METADATA);
                request.frame.len() + entries * ENTRY_BYTES + metadata
            })
        };
        loop {
            let reservation = groups.replies.reserve(measure).await;
            let topics = self.look_up_topics(&asked).await?;
            // The group's offsets may have grown while the topics were looked up.
            if measure() <= reservation.bytes {
                let topics = groups.offsets.read(&asked.group_id, |stored| {
                    topics.into_iter().map(|topic| topic.answer(stored)).collect()
                });
                let response = OffsetFetchResponse::default().with_topics(topics);
                return Ok(with_reservation(request.reply(&response)?, reservation));
            }
        }
    }

    /// Looks up the topics of an OffsetFetch: those it names, or else all that the group has
    /// offsets for.
    async fn look_up_topics(&self, asked: &OffsetFetchRequest) -> Result<Vec<WantedTopic>> {
        let mut wanted = BTreeMap::<String, BTreeSet<i32>>::new();
        match &asked.topics {
            Some(topics) => topics.iter().for_each(|t| {
                wanted.entry(t.name.to_string()).or_default().extend(&t.partition_indexes)
            }),
            None => self.server.groups.offsets.read(&asked.group_id, |stored| {
                for (topic, index) in stored.keys() {
                    wanted.entry(topic.as_str().to_owned()).or_default().insert(index.0);
                }
            }),
        }
        let mut topics = Vec::new();
        for (name, indexes) in wanted {
            let topic =
                self.topic(TopicRef::Name(&name), self.server.tiers.catalog.read_freshness()).await;
            let error_code = match topic {
                Ok(_) => 0,
                // "No offset" would make the consumer reset. Close the connection, so that it asks
                // again.
                Err(ResponseError::KafkaStorageError) => {
                    return Err(crate::base::Error::unavailable("cannot look up a topic"));
                }
                Err(_) if asked.topics.is_none() => continue,
                Err(ResponseError::TopicAuthorizationFailed) => code(&topic),
                Err(_) => 0,
            };
            let id = topic.ok().map(|topic| topic.id);
            topics.push(WantedTopic { name, id, error_code, indexes });
        }
        Ok(topics)
    }
}

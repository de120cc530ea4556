//! OffsetCommit and OffsetFetch.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{
    GroupId, OffsetCommitRequest, OffsetCommitResponse, OffsetFetchRequest, OffsetFetchResponse,
    TopicName,
};

use super::{ENTRY_BYTES, or_coordinator_error, with_reservation};
use crate::base::{Result, blocking};
use crate::format::{LeaderEpoch, Offset, PartitionIndex, TopicId};
use crate::protocol::{Reply, Request, text};
use crate::serve::groups::{Committed, ServedName, ServedPartition};
use crate::serve::standalone::{StandaloneSession, TopicRef, code};

/// As a broker's `offset.metadata.max.bytes`.
const MAX_COMMIT_METADATA: usize = 4096;

/// The partitions that an OffsetFetch names for one group, by topic. `None` asks for all.
type AskedTopics = Option<BTreeMap<String, BTreeSet<i32>>>;

/// What is asked of each group. Before version 8, there is only one.
fn asked_groups(asked: OffsetFetchRequest, version: i16) -> BTreeMap<GroupId, AskedTopics> {
    fn gather(
        topics: impl Iterator<Item = (TopicName, Vec<i32>)>,
    ) -> BTreeMap<String, BTreeSet<i32>> {
        let mut all = BTreeMap::<_, BTreeSet<_>>::new();
        topics.for_each(|(name, indexes)| all.entry(name.to_string()).or_default().extend(indexes));
        all
    }
    if version < 8 {
        let topics = asked
            .topics
            .map(|all| gather(all.into_iter().map(|it| (it.name, it.partition_indexes))));
        return [(asked.group_id, topics)].into();
    }
    let groups = asked.groups.into_iter().map(|group| {
        let topics = group
            .topics
            .map(|all| gather(all.into_iter().map(|it| (it.name, it.partition_indexes))));
        (group.group_id, topics)
    });
    groups.collect()
}

/// The same answer, in the types that version 8 has for it.
fn for_version_8(topic: OffsetFetchResponseTopic) -> OffsetFetchResponseTopics {
    let partitions = topic.partitions.into_iter().map(|it| {
        OffsetFetchResponsePartitions::default()
            .with_partition_index(it.partition_index)
            .with_committed_offset(it.committed_offset)
            .with_committed_leader_epoch(it.committed_leader_epoch)
            .with_metadata(it.metadata)
            .with_error_code(it.error_code)
    });
    OffsetFetchResponseTopics::default().with_name(topic.name).with_partitions(partitions.collect())
}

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
        let asked = asked_groups(request.body()?, request.version);
        let groups = &self.server.groups;
        let measure = || {
            let each = asked.iter().map(|(id, topics)| {
                let all = groups.offsets.bytes(id);
                let entries =
                    topics.iter().flatten().map(|(_, indexes)| 1 + indexes.len()).sum::<usize>();
                let named = entries * ENTRY_BYTES + all.min(entries * MAX_COMMIT_METADATA);
                ENTRY_BYTES + if topics.is_some() { named } else { all }
            });
            request.frame.len() + each.sum::<usize>()
        };
        loop {
            let reservation = groups.replies.reserve(measure).await;
            let mut wanted = Vec::new();
            for (id, topics) in &asked {
                wanted.push((id, self.look_up_topics(id, topics).await?));
            }
            // The groups' offsets may have grown while the topics were looked up.
            if measure() > reservation.bytes {
                continue;
            }
            let mut response = OffsetFetchResponse::default();
            for (id, topics) in wanted {
                let topics: Vec<_> = groups.offsets.read(id, |stored| {
                    topics.into_iter().map(|topic| topic.answer(stored)).collect()
                });
                if request.version < 8 {
                    response.topics = topics;
                } else {
                    let group = OffsetFetchResponseGroup::default().with_group_id(id.clone());
                    response
                        .groups
                        .push(group.with_topics(topics.into_iter().map(for_version_8).collect()));
                }
            }
            return Ok(with_reservation(request.reply(&response)?, reservation));
        }
    }

    /// Looks up the topics that are asked for, or else all that the group has offsets for.
    async fn look_up_topics(&self, group: &str, asked: &AskedTopics) -> Result<Vec<WantedTopic>> {
        let mut wanted = asked.clone().unwrap_or_default();
        if asked.is_none() {
            self.server.groups.offsets.read(group, |stored| {
                for (topic, index) in stored.keys() {
                    wanted.entry(topic.as_str().to_owned()).or_default().insert(index.0);
                }
            });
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
                Err(_) if asked.is_none() => continue,
                Err(ResponseError::TopicAuthorizationFailed) => code(&topic),
                Err(_) => 0,
            };
            let id = topic.ok().map(|topic| topic.id);
            topics.push(WantedTopic { name, id, error_code, indexes });
        }
        Ok(topics)
    }
}

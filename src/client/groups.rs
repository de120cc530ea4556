//! Reads and sets how far a cluster's consumer groups have read.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::offset_fetch_response::OffsetFetchResponseGroup;
use kafka_protocol::messages::{
    FindCoordinatorRequest, GroupId, ListGroupsRequest, OffsetCommitRequest, OffsetFetchRequest,
};
use serde::{Deserialize, Serialize};

use super::offsets::by_topic;
use super::own_client::{ATTEMPTS, check_code, check_write, unanswered};
use super::{Client, ClusterDescription, NodeId, TopicPartition, endpoint};
use crate::base::{Error, ErrorKind, Result, TopicName};
use crate::format::{LeaderEpoch, Offset, PartitionIndex, TopicId};
use crate::protocol::text;

const GROUPS_PER_REQUEST: usize = 100;
const OFFSETS_TOPIC: &str = "__consumer_offsets";

/// What one group has committed in one partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupPosition {
    pub offset: Offset,
    pub leader_epoch: LeaderEpoch,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub metadata: String,
}

/// What one group has committed in one topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicPositions {
    pub topic_id: TopicId,
    pub partitions: BTreeMap<PartitionIndex, GroupPosition>,
}

/// The groups that could be read.
#[derive(Default)]
pub struct GroupOffsets {
    pub groups: BTreeMap<String, BTreeMap<TopicName, TopicPositions>>,
    /// Why some groups may be missing. If `None`, a group that is missing does not exist.
    pub failure: Option<Error>,
}

pub(super) fn offset_fetch_request(groups: &[GroupId]) -> OffsetFetchRequest {
    let each = groups.iter().map(|group| {
        OffsetFetchRequestGroup::default().with_group_id(group.clone()).with_topics(None)
    });
    OffsetFetchRequest::default().with_groups(each.collect())
}

impl Client {
    /// Every group's committed offsets in the topics of `cluster`.
    pub async fn group_offsets(&self, cluster: &ClusterDescription) -> GroupOffsets {
        let mut found = GroupOffsets::default();
        let offsets_topic = OFFSETS_TOPIC.parse().ok().and_then(|name| cluster.topic(&name));
        if offsets_topic.is_some_and(|topic| topic.partitions.values().any(Option::is_none)) {
            found.failure = Some(Error::unavailable("some groups have no coordinator"));
        }
        let each = cluster.brokers.iter().map(|&node| self.groups_of(cluster, node));
        for of_broker in join_all(each).await {
            found.groups.extend(of_broker.groups);
            found.failure = found.failure.or(of_broker.failure);
        }
        found
    }

    /// The groups that `node` coordinates.
    async fn groups_of(&self, cluster: &ClusterDescription, node: NodeId) -> GroupOffsets {
        let mut found = GroupOffsets::default();
        let groups = self.list_groups(node).await.unwrap_or_else(|error| {
            found.failure = Some(error);
            Vec::new()
        });
        let groups = Vec::from_iter(groups.into_iter().map(|group| group.group_id));
        for groups in groups.chunks(GROUPS_PER_REQUEST) {
            let mut answers = match self.ask(Some(node), &offset_fetch_request(groups)).await {
                Ok(response) => response.groups,
                Err(error) => return GroupOffsets { failure: Some(error), ..found },
            };
            for group in groups {
                let answer = answers.extract_if(.., |answer| answer.group_id == *group).next();
                let positions = match positions(cluster, answer) {
                    Err(error) if error.kind() == ErrorKind::Unavailable => {
                        self.ask_coordinator(cluster, group).await
                    }
                    other => other,
                };
                match positions {
                    Ok(positions) => drop(found.groups.insert(group.to_string(), positions)),
                    Err(error) => {
                        found.failure = Some(error.at(format_args!("group {:?}", group.as_str())))
                    }
                }
            }
        }
        found
    }

    async fn list_groups(&self, node: NodeId) -> Result<Vec<ListedGroup>> {
        let response = self.ask(Some(node), &ListGroupsRequest::default()).await?;
        check_code("ListGroups", response.error_code)?;
        Ok(response.groups)
    }

    pub async fn groups_with_members(
        &self,
        cluster: &ClusterDescription,
    ) -> Result<BTreeSet<String>> {
        let mut found = BTreeSet::new();
        for &node in &cluster.brokers {
            let mut groups = self.list_groups(node).await?;
            groups.retain(|group| !matches!(&*group.group_state, "Empty" | "Dead"));
            found.extend(groups.iter().map(|group| group.group_id.to_string()));
        }
        Ok(found)
    }

    /// Sets the offsets of a group. The coordinator refuses that while the group has members.
    pub async fn commit_offsets(
        &self,
        group: &str,
        positions: &[(TopicPartition, GroupPosition)],
    ) -> Result<()> {
        let partitions = positions.iter().map(|(partition, position)| {
            let asked = OffsetCommitRequestPartition::default()
                .with_partition_index(partition.1.0)
                .with_committed_offset(position.offset.0)
                .with_committed_leader_epoch(position.leader_epoch.0)
                .with_committed_metadata(Some(text(&position.metadata)));
            (partition, asked)
        });
        let topics = by_topic(partitions).map(|(name, all)| {
            OffsetCommitRequestTopic::default().with_name(name).with_partitions(all)
        });
        let request = OffsetCommitRequest::default()
            .with_group_id(text(group).into())
            .with_topics(topics.collect());
        let coordinator = self.find_coordinator(&request.group_id).await?;
        let response = self.ask(Some(coordinator), &request).await?;
        for answer in response.topics.iter().flat_map(|topic| &topic.partitions) {
            if answer.error_code == ResponseError::UnknownMemberId.code() {
                return Err(Error::refused("it has live members").remedy("stop them"));
            }
            check_write("OffsetCommit", answer.error_code, None)?;
        }
        Ok(())
    }

    /// Reads a group whose coordinator has moved since it was listed.
    async fn ask_coordinator(
        &self,
        cluster: &ClusterDescription,
        group: &GroupId,
    ) -> Result<BTreeMap<TopicName, TopicPositions>> {
        let mut failures = 1;
        loop {
            let attempt = async {
                let coordinator = self.find_coordinator(group).await?;
                let request = offset_fetch_request(std::slice::from_ref(group));
                positions(cluster, self.ask(Some(coordinator), &request).await?.groups.pop())
            };
            match attempt.await {
                Err(error) if error.kind() == ErrorKind::Unavailable && failures < ATTEMPTS => {}
                other => return other,
            }
            self.back_off(failures).await;
            failures += 1;
        }
    }

    async fn find_coordinator(&self, group: &GroupId) -> Result<NodeId> {
        let request = FindCoordinatorRequest::default().with_coordinator_keys(vec![text(&group.0)]);
        let found = self.ask(None, &request).await?.coordinators.pop();
        let found = found.ok_or_else(|| unanswered("FindCoordinator"))?;
        check_code("FindCoordinator", found.error_code)?;
        self.cluster.learn(endpoint(found.node_id.0, &found.host, found.port));
        Ok(NodeId(found.node_id.0))
    }
}

fn positions(
    cluster: &ClusterDescription,
    answer: Option<OffsetFetchResponseGroup>,
) -> Result<BTreeMap<TopicName, TopicPositions>> {
    let answer = answer.ok_or_else(|| unanswered("OffsetFetch"))?;
    // Brokers also list groups of kinds that commit no offsets, such as share groups.
    if answer.error_code != ResponseError::GroupIdNotFound.code() {
        check_code("OffsetFetch", answer.error_code)?;
    }
    let mut found = BTreeMap::new();
    for topic in answer.topics {
        let Ok(name) = topic.name.parse::<TopicName>() else { continue };
        let Some(described) = cluster.topics.get(&name) else { continue };
        let id = described.as_ref().map_err(Error::clone)?.id;
        let mut partitions = BTreeMap::new();
        for partition in topic.partitions {
            check_code("OffsetFetch", partition.error_code)?;
            if partition.committed_offset >= 0 {
                let position = GroupPosition {
                    offset: Offset(partition.committed_offset),
                    leader_epoch: LeaderEpoch(partition.committed_leader_epoch),
                    metadata: partition.metadata.as_deref().unwrap_or_default().to_owned(),
                };
                partitions.insert(PartitionIndex(partition.partition_index), position);
            }
        }
        let topic_id = id.unwrap_or_else(|| TopicId::stand_in(&name));
        found.insert(name, TopicPositions { topic_id, partitions });
    }
    Ok(found)
}

//! Asks a cluster how far its consumer groups have read.

use std::collections::BTreeSet;

use kafka_protocol::messages::{GroupId, ListGroupsRequest, OffsetFetchRequest};

use super::{BrokerConnection, Cluster};
use crate::base::{Result, TopicName};
use crate::format::{LeaderEpoch, Offset, PartitionIndex, TopicId};
use crate::protocol::check_code;

/// One group's committed offset in one partition.
pub struct GroupOffset {
    pub group: String,
    pub topic: TopicName,
    pub topic_id: TopicId,
    pub partition: PartitionIndex,
    pub offset: Offset,
    pub leader_epoch: LeaderEpoch,
}

/// Returns every group's committed offsets. It does not log in, and so fails on a listener that
/// needs SASL.
pub async fn committed_offsets(cluster: &Cluster) -> Result<Vec<GroupOffset>> {
    let brokers = cluster.connect(None).await?.0.brokers().await?;
    cluster.learn(brokers.clone());
    let mut offsets = Vec::new();
    for (node, _) in brokers {
        // Each broker lists the groups that it coordinates.
        let (mut broker, _) = cluster.connect(Some(node)).await?;
        let listed = broker.ask(&ListGroupsRequest::default(), 3).await?;
        check_code(listed.error_code)?;
        for group in listed.groups {
            offsets.extend(offsets_of(&mut broker, group.group_id).await?);
        }
    }
    Ok(offsets)
}

async fn offsets_of(broker: &mut BrokerConnection, group: GroupId) -> Result<Vec<GroupOffset>> {
    let request = OffsetFetchRequest::default().with_group_id(group.clone()).with_topics(None);
    let response = broker.ask(&request, 7).await?;
    check_code(response.error_code)?;
    let names = response.topics.iter().filter_map(|topic| topic.name.parse().ok());
    let unknown: BTreeSet<TopicName> =
        names.filter(|name| !broker.topics.ids.contains_key(name)).collect();
    broker.refresh_topic_ids(unknown).await?;

    let mut offsets = Vec::new();
    for topic in response.topics {
        let known = topic.name.parse().ok().and_then(|name| broker.topics.ids.get_key_value(&name));
        let Some((name, &topic_id)) = known else { continue };
        for found in topic.partitions.iter().filter(|found| found.committed_offset >= 0) {
            offsets.push(GroupOffset {
                group: group.to_string(),
                topic: name.clone(),
                topic_id,
                partition: PartitionIndex(found.partition_index),
                offset: Offset(found.committed_offset),
                leader_epoch: LeaderEpoch(found.committed_leader_epoch),
            });
        }
    }
    Ok(offsets)
}

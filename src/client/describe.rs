//! A cluster's brokers, its topics, and which broker leads each partition.

use std::collections::BTreeMap;

use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{BrokerId, MetadataRequest, MetadataResponse};

use super::own_client::check_code;
use super::{Client, NodeId, Session, endpoint};
use crate::base::{Error, Result, TopicName};
use crate::format::{LeaderEpoch, PartitionIndex, TopicId};
use crate::protocol::text;

pub type TopicPartition = (TopicName, PartitionIndex);

/// What one broker knows of its cluster.
pub struct ClusterDescription {
    pub id: String,
    /// The brokers that are running, in order. Never empty.
    pub brokers: Vec<NodeId>,
    pub racks: BTreeMap<NodeId, String>,
    /// The broker that creates topics. Under KRaft, any does.
    pub controller: Option<NodeId>,
    /// Of all topics, a broker leaves out those that the login may not describe.
    pub topics: BTreeMap<TopicName, Result<TopicDescription>>,
}

pub struct TopicDescription {
    /// `None` on a cluster that gives its topics no ids.
    pub id: Option<TopicId>,
    pub is_internal: bool,
    pub replicas: BTreeMap<PartitionIndex, Vec<NodeId>>,
    pub in_sync: BTreeMap<PartitionIndex, Vec<NodeId>>,
    /// Each partition, and its leader if it has one.
    pub partitions: BTreeMap<PartitionIndex, Option<Leader>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leader {
    pub node: NodeId,
    pub epoch: LeaderEpoch,
}

impl ClusterDescription {
    fn parse(response: MetadataResponse) -> Result<Self> {
        check_code("Metadata", response.error_code)?;
        let mut brokers = Vec::from_iter(response.brokers.iter().map(|it| NodeId(it.node_id.0)));
        brokers.sort();
        let racks = response
            .brokers
            .iter()
            .filter_map(|it| Some((NodeId(it.node_id.0), it.rack.as_ref()?.to_string())))
            .collect();
        let id = response.cluster_id.filter(|_| !brokers.is_empty());
        let id =
            id.ok_or_else(|| Error::unavailable("the broker does not know its cluster yet"))?;
        let topics = response.topics.into_iter().filter_map(|topic| {
            Some((topic.name.as_ref()?.parse().ok()?, TopicDescription::parse(topic)))
        });
        let controller = Some(NodeId(response.controller_id.0)).filter(|it| brokers.contains(it));
        Ok(Self { id: id.to_string(), brokers, racks, controller, topics: topics.collect() })
    }

    /// The topic of this name, if the broker described it.
    pub fn topic(&self, name: &TopicName) -> Option<&TopicDescription> {
        self.topics.get(name)?.as_ref().ok()
    }

    pub fn topic_ids(&self) -> impl Iterator<Item = TopicId> {
        self.topics.values().filter_map(|topic| topic.as_ref().ok()?.id)
    }

    pub fn leader(&self, (topic, index): &TopicPartition) -> Option<Leader> {
        *self.topic(topic)?.partitions.get(index)?
    }
}

impl TopicDescription {
    /// The fewest replicas that any partition has. A reassignment adds some for a while.
    pub fn replication_factor(&self) -> usize {
        self.replicas.values().map(Vec::len).min().unwrap_or(0)
    }

    fn parse(topic: MetadataResponseTopic) -> Result<Self> {
        check_code("Metadata", topic.error_code)?;
        let partitions = topic.partitions.iter().map(|partition| {
            let leader = Leader {
                node: NodeId(partition.leader_id.0),
                epoch: LeaderEpoch(partition.leader_epoch),
            };
            let is_known = leader.node.0 >= 0 && leader.epoch.0 >= 0;
            (PartitionIndex(partition.partition_index), is_known.then_some(leader))
        });
        let nodes = |field: fn(&MetadataResponsePartition) -> &[BrokerId]| {
            let each = topic.partitions.iter().map(|partition| {
                let nodes = field(partition).iter().map(|node| NodeId(node.0));
                (PartitionIndex(partition.partition_index), nodes.collect())
            });
            each.collect()
        };
        Ok(Self {
            id: (!topic.topic_id.is_nil()).then_some(TopicId(topic.topic_id)),
            is_internal: topic.is_internal,
            replicas: nodes(|it| &it.replica_nodes),
            in_sync: nodes(|it| &it.isr_nodes),
            partitions: partitions.collect(),
        })
    }
}

pub(super) fn metadata_request(names: Option<&[TopicName]>) -> MetadataRequest {
    let named = |name| MetadataRequestTopic::default().with_name(Some(text(name).into()));
    MetadataRequest::default()
        .with_topics(names.map(|names| names.iter().map(named).collect()))
        .with_allow_auto_topic_creation(false)
}

impl Client {
    /// Describes the cluster with these topics, or with all. Also learns the brokers' addresses, so
    /// it comes before any request to a particular broker.
    pub async fn describe(&self, topics: Option<&[TopicName]>) -> Result<ClusterDescription> {
        let response = self.ask(None, &metadata_request(topics)).await?;
        let brokers = response.brokers.iter();
        self.cluster.learn(brokers.filter_map(|it| endpoint(it.node_id.0, &it.host, it.port)));
        ClusterDescription::parse(response)
    }

    pub async fn find_leader(&self, partition: &TopicPartition) -> Result<Leader> {
        Ok(self.find_topic_id_and_leader(partition).await?.1)
    }

    pub(super) async fn find_topic_id_and_leader(
        &self,
        partition: &TopicPartition,
    ) -> Result<(TopicId, Leader)> {
        let cluster = self.describe(Some(std::slice::from_ref(&partition.0))).await?;
        let topic = cluster
            .topics
            .get(&partition.0)
            .map(Result::as_ref)
            .transpose()
            .map_err(Error::clone)?;
        let id = topic.and_then(|it| it.id).unwrap_or(TopicId::stand_in(&partition.0));
        Ok((id, cluster.leader(partition).ok_or_else(|| Error::unavailable("it has no leader"))?))
    }
}

impl Session {
    /// Describes the cluster with these topics, as this very broker sees it.
    pub async fn describe(&mut self, topics: &[TopicName]) -> Result<ClusterDescription> {
        ClusterDescription::parse(self.ask(&metadata_request(Some(topics))).await?)
    }
}

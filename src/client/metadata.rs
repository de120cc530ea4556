//! Metadata requests: which brokers there are, and which id each topic has.

use std::collections::HashMap;

use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{MetadataRequest, MetadataResponse};

use super::{BrokerConnection, NodeId};
use crate::base::{Error, Result, TopicName};
use crate::format::TopicId;
use crate::protocol::{Address, text};

/// The first version with topic ids in both request and response, from Kafka 3.1.
const METADATA_VERSION: i16 = 12;
/// The most topics or partitions that one cache holds.
pub const MAX_REMEMBERED: usize = 100_000;

/// Topics as the broker last described them on one connection.
#[derive(Default)]
pub struct TopicIds {
    pub ids: HashMap<TopicName, TopicId>,
    pub names: HashMap<TopicId, TopicName>,
}

impl BrokerConnection {
    async fn metadata(&mut self, topics: Vec<MetadataRequestTopic>) -> Result<MetadataResponse> {
        let request = MetadataRequest::default()
            .with_topics(Some(topics))
            .with_allow_auto_topic_creation(false);
        self.ask(&request, METADATA_VERSION).await
    }

    /// Lists the cluster's brokers. Fails unless the client is logged in or need not be. In the
    /// middle of a login, a broker answers with an empty list before it closes.
    pub async fn brokers(&mut self) -> Result<Vec<(NodeId, Address)>> {
        let MetadataResponse { brokers, cluster_id, .. } = self.metadata(Vec::new()).await?;
        self.cluster_id = cluster_id.map(|id| id.to_string());
        let found = brokers.iter().filter_map(|b| endpoint(b.node_id.0, &b.host, b.port));
        let found: Vec<_> = found.collect();
        if found.is_empty() {
            Err(Error::refused("the broker names no brokers"))
        } else {
            Ok(found)
        }
    }

    /// Asks which ids these names have now, and updates `topics`. A name that the broker does not
    /// confirm is removed.
    pub async fn refresh_topic_ids(
        &mut self,
        names: impl IntoIterator<Item = TopicName>,
    ) -> Result<()> {
        let asked = names.into_iter().map(|name| {
            self.topics.ids.remove(&name);
            MetadataRequestTopic::default().with_name(Some(text(name).into()))
        });
        let asked = asked.collect();
        self.resolve(asked).await
    }

    /// Asks for the names of those ids that are not known yet. An id never changes its name.
    pub async fn find_topic_names(&mut self, ids: impl IntoIterator<Item = TopicId>) -> Result<()> {
        let unknown = ids.into_iter().filter(|id| !self.topics.names.contains_key(id));
        let asked =
            unknown.map(|id| MetadataRequestTopic::default().with_topic_id(id.0).with_name(None));
        self.resolve(asked.collect()).await
    }

    async fn resolve(&mut self, topics: Vec<MetadataRequestTopic>) -> Result<()> {
        if topics.is_empty() {
            return Ok(());
        }
        if self.topics.names.len() > MAX_REMEMBERED {
            self.topics = TopicIds::default();
        }
        for topic in self.metadata(topics).await?.topics {
            let name = topic.name.and_then(|name| name.parse::<TopicName>().ok());
            if let Some(name) = name.filter(|_| topic.error_code == 0) {
                let id = if topic.topic_id.is_nil() {
                    TopicId::stand_in(&name)
                } else {
                    TopicId(topic.topic_id)
                };
                self.topics.ids.insert(name.clone(), id);
                self.topics.names.insert(id, name);
            }
        }
        Ok(())
    }
}

/// A broker's id and address from a response's fields. `None` for the placeholder that means no
/// broker.
pub fn endpoint(node: i32, host: &str, port: i32) -> Option<(NodeId, Address)> {
    let address = Address { host: host.to_owned(), port: port.try_into().ok()? };
    (node >= 0 && !host.is_empty()).then_some((NodeId(node), address))
}

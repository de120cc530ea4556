//! Metadata: one node that leads every partition.

use std::collections::HashSet;

use futures::StreamExt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{BrokerId, MetadataRequest, MetadataResponse};

use super::{Named, Session};
use crate::archive::{PartitionId, Topic};
use crate::error::Result;
use crate::format::{LeaderEpoch, TopicId};
use crate::wire::{Reply, Request, text};

pub const NODE: BrokerId = BrokerId(0);
const PARALLEL_LOADS: usize = 32;

impl Session<'_> {
    pub(super) async fn metadata(&self, request: &Request) -> Result<Reply> {
        let MetadataRequest { topics: asked, allow_auto_topic_creation, .. } = request.body()?;
        let mut topics = Vec::new();
        // In version 0 an empty list asks for everything.
        match asked.filter(|asked| request.version > 0 || !asked.is_empty()) {
            Some(mut asked) => {
                let mut seen = HashSet::new();
                asked.retain(|topic| seen.insert((topic.name.clone(), topic.topic_id)));
                for topic in &asked {
                    if let Some(name) = topic.name.as_ref().filter(|_| allow_auto_topic_creation) {
                        self.auto_create(name);
                    }
                    topics.push(self.describe_asked(topic).await);
                }
            }
            // If the listing fails the connection closes, since there is no field for that error.
            None => {
                let all = match &self.broker.embedded {
                    Some(embedded) => embedded.topics().into(),
                    None => self.broker.archived.catalog.topics().await?,
                };
                for topic in all.iter() {
                    if self.access.may_see(topic.name.as_str()) {
                        topics.push(self.describe(topic).await);
                    }
                }
            }
        }
        let address = self.address();
        let node = MetadataResponseBroker::default()
            .with_node_id(NODE)
            .with_host(text(address.host))
            .with_port(address.port.into());
        let response = MetadataResponse::default()
            .with_brokers(vec![node])
            .with_cluster_id(Some(text("frostline")))
            .with_controller_id(NODE)
            .with_topics(topics);
        request.reply(&response)
    }

    fn auto_create(&self, name: &str) {
        let embedded = self
            .broker
            .embedded
            .as_ref()
            .filter(|log| log.settings.auto_create_topics && log.topic(name).is_none());
        if let (Some(embedded), Ok(name), true) =
            (embedded, name.parse(), self.access.may_write(name))
            && let Err(error) = crate::runtime::blocking(|| {
                embedded.create(&name, embedded.settings.partitions, Default::default())
            })
        {
            tracing::warn!(topic = %name, %error, "cannot create a topic");
        }
    }

    async fn describe_asked(&self, asked: &MetadataRequestTopic) -> MetadataResponseTopic {
        let named = match &asked.name {
            Some(name) if asked.topic_id.is_nil() => Named::Name(name),
            _ => Named::Id(TopicId(asked.topic_id)),
        };
        let error = match (
            self.topic_if(named, self.broker.archived.catalog.recent(), super::Access::may_see)
                .await,
            named,
        ) {
            (Ok(topic), Named::Id(_)) => return self.describe(&topic).await,
            (Ok(topic), _) => return self.describe(&topic).await.with_name(asked.name.clone()),
            (Err(ResponseError::KafkaStorageError), _) => ResponseError::LeaderNotAvailable,
            (Err(error), _) => error,
        };
        MetadataResponseTopic::default()
            .with_name(Some(asked.name.clone().unwrap_or_default()))
            .with_topic_id(asked.topic_id)
            .with_error_code(error.code())
    }

    async fn describe(&self, topic: &Topic) -> MetadataResponseTopic {
        let ids = futures::stream::iter(topic.partition_ids().collect::<Vec<_>>());
        let partitions = ids.map(|id| self.describe_partition(id)).buffered(PARALLEL_LOADS);
        MetadataResponseTopic::default()
            .with_name(Some(text(topic.public_name()).into()))
            .with_topic_id(topic.id.0)
            .with_partitions(partitions.collect().await)
    }

    async fn describe_partition(&self, id: PartitionId) -> MetadataResponsePartition {
        // An unreadable manifest is reported by the fetch, for that partition alone.
        let catalog = &self.broker.archived.catalog;
        let epoch = match self.local(&id, LeaderEpoch::NONE) {
            Ok(None) => {
                catalog.history(&id, catalog.recent()).await.ok().map(|h| h.manifest.leader_epoch)
            }
            local => local.ok().flatten().map(|local| local.leader_epoch()),
        };
        MetadataResponsePartition::default()
            .with_partition_index(id.index.0)
            .with_leader_id(NODE)
            .with_leader_epoch(epoch.unwrap_or(LeaderEpoch::NONE).0)
            .with_replica_nodes(vec![NODE])
            .with_isr_nodes(vec![NODE])
    }
}

//! Metadata: one node that leads every partition. It reads no manifest.

use std::collections::HashSet;

use futures::StreamExt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{BrokerId, MetadataRequest, MetadataResponse};

use super::{Named, Right, Session, epochs};
use crate::archive::{PARALLEL_TOPIC_READS, PartitionId, Topic};
use crate::base::Result;
use crate::format::{LeaderEpoch, TopicId};
use crate::protocol::{Reply, Request, text};

pub const NODE: BrokerId = BrokerId(0);

impl Session<'_> {
    pub(super) async fn metadata(&self, request: &Request) -> Result<Reply> {
        let MetadataRequest { topics: asked, allow_auto_topic_creation, .. } = request.body()?;
        // In version 0 an empty list asks for everything.
        let topics = match asked.filter(|asked| request.version > 0 || !asked.is_empty()) {
            Some(mut asked) => {
                let mut seen = HashSet::new();
                asked.retain(|topic| seen.insert((topic.name.clone(), topic.topic_id)));
                let names = asked.iter().filter_map(|topic| topic.name.as_ref());
                names.filter(|_| allow_auto_topic_creation).for_each(|name| self.auto_create(name));
                let each: Vec<_> = asked.iter().map(|topic| self.describe_asked(topic)).collect();
                futures::stream::iter(each).buffered(PARALLEL_TOPIC_READS).collect().await
            }
            None => self.describe_all().await?,
        };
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
            && let Err(error) = crate::base::blocking(|| {
                embedded.create(&name, embedded.settings.partitions, Default::default())
            })
        {
            tracing::warn!(topic = %name, %error, "cannot create a topic");
        }
    }

    /// If the listing fails the connection closes, since there is no field for that error.
    async fn describe_all(&self) -> Result<Vec<MetadataResponseTopic>> {
        let visible = |topics: Vec<Topic>| {
            let allowed = topics.into_iter().filter(|topic| self.access.has_on(Right::See, topic));
            allowed.map(|topic| self.describe(&topic))
        };
        if let Some(embedded) = &self.broker.embedded {
            return Ok(visible(embedded.topics()).collect());
        }
        let tiers = &self.broker.tiers;
        let mut described = Vec::new();
        let all = tiers.catalog.topics_by_name().await?;
        let store_answers = all.iter().any(|(_, topics)| topics.is_ok());
        for (name, topics) in all {
            match topics {
                Ok(topics) => described.extend(visible(topics)),
                Err(error) if self.access.has(Right::See, name.as_str()) => {
                    let error = tiers.problems.failure(&name, None, &error);
                    // An error here fails some clients' whole listing. So the topic is only named,
                    // with no partitions, and whoever asks for it gets the error.
                    let entry = if store_answers { Default::default() } else { failed(error) };
                    described.push(entry.with_name(Some(text(name).into())));
                }
                Err(_) => {}
            }
        }
        Ok(described)
    }

    async fn describe_asked(&self, asked: &MetadataRequestTopic) -> MetadataResponseTopic {
        let named = match &asked.name {
            Some(name) if asked.topic_id.is_nil() => Named::Name(name),
            _ => Named::Id(TopicId(asked.topic_id)),
        };
        match (self.topic_for(Right::See, named, self.broker.tiers.catalog.recent()).await, named) {
            (Ok(topic), Named::Id(_)) => self.describe(&topic),
            (Ok(topic), Named::Name(_)) => self.describe(&topic).with_name(asked.name.clone()),
            (Err(error), _) => failed(error)
                .with_name(Some(asked.name.clone().unwrap_or_default()))
                .with_topic_id(asked.topic_id),
        }
    }

    fn describe(&self, topic: &Topic) -> MetadataResponseTopic {
        MetadataResponseTopic::default()
            .with_name(Some(text(topic.public_name()).into()))
            .with_topic_id(topic.id.0)
            .with_partitions(topic.partition_ids().map(|id| self.describe_partition(&id)).collect())
    }

    fn describe_partition(&self, id: &PartitionId) -> MetadataResponsePartition {
        let epoch = match self.local(id, LeaderEpoch::NONE) {
            Ok(Some(local)) => local.leader_epoch(),
            Ok(None) => {
                epochs::of_archive(self.broker.tiers.catalog.cached_manifest(id).as_deref())
            }
            Err(_) => LeaderEpoch::NONE,
        };
        MetadataResponsePartition::default()
            .with_partition_index(id.index.0)
            .with_leader_id(NODE)
            .with_leader_epoch(epoch.0)
            .with_replica_nodes(vec![NODE])
            .with_isr_nodes(vec![NODE])
    }
}

fn failed(error: ResponseError) -> MetadataResponseTopic {
    // The error that clients expect here of a topic that is there but cannot be used yet.
    let error = match error {
        ResponseError::KafkaStorageError => ResponseError::LeaderNotAvailable,
        other => other,
    };
    MetadataResponseTopic::default().with_error_code(error.code())
}

//! Metadata: one node that leads every partition. It reads no manifest.

use std::collections::HashSet;

use futures::StreamExt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{BrokerId, MetadataRequest, MetadataResponse};

use super::{StandaloneSession, TopicRef, TopicRight, epochs};
use crate::archive::{PARALLEL_TOPIC_READS, PartitionId, Topic};
use crate::base::Result;
use crate::format::{LeaderEpoch, TopicId};
use crate::protocol::{Reply, Request, text};

pub const NODE: BrokerId = BrokerId(0);

impl StandaloneSession<'_> {
    pub(super) async fn metadata(&self, request: &Request) -> Result<Reply> {
        let MetadataRequest { topics: asked, allow_auto_topic_creation, .. } = request.body()?;
        // In version 0 an empty list asks for everything.
        let topics = match asked.filter(|asked| request.version > 0 || !asked.is_empty()) {
            Some(mut asked) => {
                let mut seen = HashSet::new();
                asked.retain(|topic| seen.insert((topic.name.clone(), topic.topic_id)));
                let names = asked.iter().filter_map(|topic| topic.name.as_ref());
                names.filter(|_| allow_auto_topic_creation).for_each(|name| self.auto_create(name));
                let lookups: Vec<_> =
                    asked.iter().map(|topic| self.describe_requested(topic)).collect();
                futures::stream::iter(lookups).buffered(PARALLEL_TOPIC_READS).collect().await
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
        if let Some(embedded) = &self.server.embedded
            && embedded.settings.auto_create_topics
            && embedded.topic(name).is_none()
            && self.access.may_write(name)
            && let Ok(name) = name.parse()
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
            let allowed = topics
                .into_iter()
                .filter(|topic| self.access.has_on_topic(TopicRight::Describe, topic));
            allowed.map(|topic| self.describe(&topic))
        };
        if let Some(embedded) = &self.server.embedded {
            return Ok(visible(embedded.topics()).collect());
        }
        let tiers = &self.server.tiers;
        let mut described = Vec::new();
        let all = tiers.catalog.topics_by_name().await?;
        let any_readable = all.iter().any(|(_, topics)| topics.is_ok());
        for (name, topics) in all {
            match topics {
                Ok(topics) => described.extend(visible(topics)),
                Err(error) if self.access.has(TopicRight::Describe, name.as_str()) => {
                    let error = tiers.problems.failure(&name, None, &error);
                    // An error on one topic fails some clients' whole listing. So unless all topics
                    // have failed, list this one without partitions. A client that asks for it by
                    // name gets the error.
                    let entry = if any_readable { Default::default() } else { failed_topic(error) };
                    described.push(entry.with_name(Some(text(name).into())));
                }
                Err(_) => {}
            }
        }
        Ok(described)
    }

    async fn describe_requested(&self, asked: &MetadataRequestTopic) -> MetadataResponseTopic {
        let topic_ref = match &asked.name {
            Some(name) if asked.topic_id.is_nil() => TopicRef::Name(name),
            _ => TopicRef::Id(TopicId(asked.topic_id)),
        };
        match (
            self.topic_for(TopicRight::Describe, topic_ref, self.server.tiers.catalog.recent())
                .await,
            topic_ref,
        ) {
            (Ok(topic), TopicRef::Id(_)) => self.describe(&topic),
            (Ok(topic), TopicRef::Name(_)) => self.describe(&topic).with_name(asked.name.clone()),
            (Err(error), _) => failed_topic(error)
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
        let epoch = match self.local_partition(id, LeaderEpoch::NONE) {
            Ok(Some(local)) => local.leader_epoch(),
            Ok(None) => {
                epochs::of_archive(self.server.tiers.catalog.cached_manifest(id).as_deref())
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

fn failed_topic(error: ResponseError) -> MetadataResponseTopic {
    // In Metadata, clients expect LEADER_NOT_AVAILABLE for a topic that exists but is unusable.
    let error = match error {
        ResponseError::KafkaStorageError => ResponseError::LeaderNotAvailable,
        other => other,
    };
    MetadataResponseTopic::default().with_error_code(error.code())
}

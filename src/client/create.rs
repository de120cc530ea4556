//! Creates topics.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::CreateTopicsRequest;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::create_topics_response::CreatableTopicResult;

use super::configs::parse_cleanup;
use super::own_client::{check_write, unanswered};
use super::{BrokerCleanup, Client, ProduceLimits};
use crate::base::{Result, TopicName};
use crate::protocol::text;

/// Below the time that a session waits for any reply.
pub(super) const BROKER_TIMEOUT_MILLIS: i32 = 25_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NewTopic {
    pub name: TopicName,
    pub partitions: i32,
    /// `None` takes the cluster's default.
    pub replication_factor: Option<i16>,
    pub configs: BTreeMap<String, String>,
}

/// What a topic would be like, if it were created.
pub struct ValidatedTopic {
    pub replication_factor: i16,
    /// Every config that the cluster knows.
    pub configs: BTreeMap<String, String>,
    pub cleanup: BrokerCleanup,
    pub limits: ProduceLimits,
}

impl Client {
    /// Fails if the cluster would refuse `topic`. It changes nothing.
    pub async fn validate_topic(&self, topic: &NewTopic) -> Result<ValidatedTopic> {
        let result = self.ask_to_create(topic, true).await?;
        check_write("CreateTopics", result.error_code, result.error_message.as_deref())?;
        check_write("DescribeConfigs", result.topic_config_error_code, None)?;
        let configs = result.configs.iter().flatten();
        let values = configs.map(|it| (&*it.name, it.value.as_deref().unwrap_or_default()));
        let values = BTreeMap::from_iter(values);
        Ok(ValidatedTopic {
            replication_factor: result.replication_factor,
            configs: values.iter().map(|(&name, &value)| (name.into(), value.into())).collect(),
            cleanup: parse_cleanup(&values)?,
            limits: ProduceLimits::parse(&values),
        })
    }

    /// Succeeds if the topic exists already, so that it is safe to repeat.
    pub async fn create_topic(&self, topic: &NewTopic) -> Result<()> {
        let result = self.ask_to_create(topic, false).await?;
        match result.error_code {
            code if code == ResponseError::TopicAlreadyExists.code() => Ok(()),
            code => check_write("CreateTopics", code, result.error_message.as_deref()),
        }
    }

    async fn ask_to_create(
        &self,
        topic: &NewTopic,
        validate_only: bool,
    ) -> Result<CreatableTopicResult> {
        let configs = topic.configs.iter().map(|(name, value)| {
            CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
        });
        let asked = CreatableTopic::default()
            .with_name(text(&topic.name).into())
            .with_num_partitions(topic.partitions)
            .with_replication_factor(topic.replication_factor.unwrap_or(-1))
            .with_configs(configs.collect());
        let request = CreateTopicsRequest::default()
            .with_topics(vec![asked])
            .with_timeout_ms(BROKER_TIMEOUT_MILLIS)
            .with_validate_only(validate_only);
        let controller = self.describe(Some(&[])).await?.controller;
        self.ask(controller, &request).await?.topics.pop().ok_or_else(|| unanswered("CreateTopics"))
    }
}

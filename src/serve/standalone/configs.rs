//! DescribeConfigs and DescribeAcls, which Kafka's tools and MirrorMaker ask before they read.

use std::collections::HashSet;
use std::time::Duration;

use futures::StreamExt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult,
};
use kafka_protocol::messages::{
    DescribeAclsResponse, DescribeConfigsRequest, DescribeConfigsResponse,
};

use super::topics::{ApiError, code_and_message};
use super::{StandaloneSession, TopicRef, TopicRight};
use crate::archive::PARALLEL_TOPIC_READS;
use crate::base::Result;
use crate::cleanup::{Policy, Retention};
use crate::protocol::{Reply, Request, text};

pub const TOPIC_RESOURCE: i8 = 2;
const SET_ON_THE_TOPIC: i8 = 1;
const BY_DEFAULT: i8 = 5;

struct ConfigEntry {
    name: &'static str,
    value: String,
    /// Whether the value was set for this topic, and is not a default.
    is_set: bool,
}

/// The archive's cleanup policy for a topic, as Kafka topic configs.
fn entries_of(policy: &Policy) -> Vec<ConfigEntry> {
    let Retention { age, bytes } = policy.retention;
    let cleanup = match policy.compaction {
        None => "delete",
        Some(_) if policy.retention == Retention::default() => "compact",
        Some(_) => "compact,delete",
    };
    let limit = |name, limit: Option<u128>| ConfigEntry {
        name,
        value: limit.map_or("-1".to_owned(), |limit| limit.to_string()),
        is_set: limit.is_some(),
    };
    vec![
        ConfigEntry {
            name: "cleanup.policy",
            value: cleanup.to_owned(),
            is_set: policy.compaction.is_some(),
        },
        limit("retention.bytes", bytes.map(u128::from)),
        limit("retention.ms", age.as_ref().map(Duration::as_millis)),
        // `kafka-topics --describe` reads it to judge each partition.
        ConfigEntry { name: "min.insync.replicas", value: "1".to_owned(), is_set: false },
    ]
}

/// A broker without an authorizer answers the same.
pub fn describe_acls(request: &Request) -> Result<Reply> {
    let response = DescribeAclsResponse::default()
        .with_error_code(ResponseError::SecurityDisabled.code())
        .with_error_message(Some(text("This listener has no ACLs; its users are in its config")));
    request.reply(&response)
}

impl StandaloneSession<'_> {
    pub(super) async fn describe_configs(&self, request: &Request) -> Result<Reply> {
        let mut asked: DescribeConfigsRequest = request.body()?;
        // Drop duplicates, since each resource's response is far larger than its request.
        let mut seen = HashSet::new();
        asked.resources.retain(|it| seen.insert((it.resource_type, it.resource_name.clone())));
        let results: Vec<_> =
            asked.resources.into_iter().map(|it| self.describe_resource(it)).collect();
        let results = futures::stream::iter(results).buffered(PARALLEL_TOPIC_READS).collect().await;
        request.reply(&DescribeConfigsResponse::default().with_results(results))
    }

    async fn describe_resource(&self, resource: DescribeConfigsResource) -> DescribeConfigsResult {
        let entries = match resource.resource_type {
            TOPIC_RESOURCE => self.topic_configs(&resource.resource_name).await,
            _ => Ok(Vec::new()),
        };
        let (error_code, message) = code_and_message(&entries);
        let keys = resource.configuration_keys.unwrap_or_default();
        let chosen = (entries.into_iter().flatten())
            .filter(|entry| keys.is_empty() || keys.iter().any(|key| key == entry.name));
        let configs = chosen.map(|ConfigEntry { name, value, is_set }| {
            DescribeConfigsResourceResult::default()
                .with_name(text(name))
                .with_value(Some(text(value)))
                .with_config_source(if is_set { SET_ON_THE_TOPIC } else { BY_DEFAULT })
        });
        DescribeConfigsResult::default()
            .with_error_code(error_code)
            .with_error_message(message)
            .with_resource_type(resource.resource_type)
            .with_resource_name(resource.resource_name)
            .with_configs(configs.collect())
    }

    async fn topic_configs(&self, name: &str) -> Result<Vec<ConfigEntry>, ApiError> {
        let freshness = self.server.tiers.catalog.read_freshness();
        let topic = self.topic_for(TopicRight::Describe, TopicRef::Name(name), freshness).await?;
        let Some(embedded) = &self.server.embedded else {
            return Ok(entries_of(&self.server.policies.of(&topic.name)));
        };
        let own = crate::base::blocking(|| embedded.configs(&topic.name));
        let values = embedded.log_config(&own)?.values.into_iter();
        Ok(values
            .map(|(name, value)| ConfigEntry { name, value, is_set: own.contains_key(name) })
            .collect())
    }
}

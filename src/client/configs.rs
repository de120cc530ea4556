//! Topics' configs, and what they make a broker do with old records.

use std::collections::BTreeMap;
use std::time::Duration;

use kafka_protocol::messages::DescribeConfigsRequest;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResult;

use super::own_client::{check_code, unanswered};
use super::{Client, NodeId};
use crate::base::{Error, Result, TopicName};
use crate::cleanup::Retention;
use crate::protocol::text;

const TOPIC_RESOURCE: i8 = 2;
/// Each topic has some forty configs, so this keeps a response to a few megabytes.
const TOPICS_PER_REQUEST: usize = 1000;
// Where a config's value comes from. The values between these two are a broker's.
const SET_ON_TOPIC: i8 = 1;
const KAFKA_DEFAULT: i8 = 5;

/// One topic's configs. Those that the broker marks as sensitive are left out.
pub struct TopicConfigs {
    /// Those that are set on the topic.
    pub own: BTreeMap<String, String>,
    /// Those that a broker's setting changes from Kafka's default.
    pub inherited: BTreeMap<String, String>,
    pub cleanup: BrokerCleanup,
    pub limits: ProduceLimits,
}

/// Which batches a topic accepts, and what it changes in them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProduceLimits {
    pub max_batch_bytes: u64,
    /// The broker decompresses each batch, and then checks its size.
    pub decompresses: bool,
    /// The broker replaces each record's time with its own.
    pub log_append_time: bool,
    /// How far a record's time may lie before the broker's clock, and the config that says so.
    pub max_before: Option<(Duration, &'static str)>,
    pub max_after: Option<(Duration, &'static str)>,
}

impl ProduceLimits {
    pub(super) fn parse(values: &BTreeMap<&str, &str>) -> Self {
        let number = |name| values.get(name)?.parse::<u64>().ok();
        // The single limit for both directions was replaced in Kafka 3.6.
        let distance = |name| {
            let set =
                [name, "message.timestamp.difference.max.ms"].into_iter().filter_map(|name| {
                    let millis = number(name).filter(|&it| it < i64::MAX as u64)?;
                    Some((Duration::from_millis(millis), name))
                });
            set.min()
        };
        let sizes = ["max.message.bytes", "segment.bytes"].into_iter().filter_map(number);
        Self {
            max_batch_bytes: sizes.min().unwrap_or(u64::MAX),
            decompresses: values.get("compression.type") == Some(&"uncompressed"),
            log_append_time: values.get("message.timestamp.type") == Some(&"LogAppendTime"),
            max_before: distance("message.timestamp.before.max.ms"),
            max_after: distance("message.timestamp.after.max.ms"),
        }
    }
}

/// What brokers do with a topic's old records by themselves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BrokerCleanup {
    pub compacts: bool,
    /// Unlimited unless `cleanup.policy` includes `delete`.
    pub retention: Retention,
    /// Present under Kafka's own tiered storage: how long records stay on a broker's disk.
    pub tiered_after: Option<Retention>,
    pub segment_bytes: u64,
    /// How old a segment's first record gets before an append rolls it.
    pub roll_after: Duration,
    pub min_compaction_lag: Duration,
    /// How long the cleaner keeps a tombstone, or a marker whose records have gone.
    pub delete_retention: Duration,
    /// How far a record's timestamp can lie after the time of its append, if that is limited.
    pub max_time_ahead: Option<Duration>,
}

impl BrokerCleanup {
    /// How long records stay where a sidecar can see them.
    pub fn retention_on_disk(&self) -> Retention {
        self.tiered_after.unwrap_or(self.retention)
    }
}

impl TopicConfigs {
    fn parse(result: &DescribeConfigsResult) -> Result<Self> {
        check_code("DescribeConfigs", result.error_code)?;
        let shown = result.configs.iter().filter(|config| !config.is_sensitive);
        let shown =
            shown.filter_map(|it| Some((&*it.name, it.value.as_deref()?, it.config_source)));
        let from = |is_source: fn(i8) -> bool| {
            let chosen = shown.clone().filter(|&(_, _, source)| is_source(source));
            chosen.map(|(name, value, _)| (name.to_owned(), value.to_owned())).collect()
        };
        let values: BTreeMap<_, _> = shown.clone().map(|(name, value, _)| (name, value)).collect();
        Ok(Self {
            own: from(|source| source == SET_ON_TOPIC),
            inherited: from(|source| (SET_ON_TOPIC + 1..KAFKA_DEFAULT).contains(&source)),
            cleanup: parse_cleanup(&values)?,
            limits: ProduceLimits::parse(&values),
        })
    }
}

pub(super) fn parse_cleanup(values: &BTreeMap<&str, &str>) -> Result<BrokerCleanup> {
    let policy = values.get("cleanup.policy");
    let policy = policy.ok_or_else(|| Error::refused("the broker does not show cleanup.policy"))?;
    // Kafka writes "no limit" as -1, and "as for the whole topic" as -2.
    let limit = |name| values.get(name)?.parse::<u64>().ok();
    let limits = |millis, bytes| Retention {
        age: limit(millis).map(Duration::from_millis),
        bytes: limit(bytes),
    };
    let retention = match policy.contains("delete") {
        true => limits("retention.ms", "retention.bytes"),
        false => Retention::default(),
    };
    let is_tiered =
        values.get("remote.storage.enable").is_some_and(|it| it.eq_ignore_ascii_case("true"));
    let local = limits("local.retention.ms", "local.retention.bytes");
    let time = |name| limit(name).map(Duration::from_millis);
    let produce = ProduceLimits::parse(values);
    let roll_after = ["segment.ms", "max.compaction.lag.ms"].into_iter().filter_map(time).min();
    Ok(BrokerCleanup {
        roll_after: roll_after.unwrap_or(Duration::MAX),
        min_compaction_lag: time("min.compaction.lag.ms").unwrap_or_default(),
        delete_retention: time("delete.retention.ms").unwrap_or_default(),
        max_time_ahead: produce
            .log_append_time
            .then_some(Duration::ZERO)
            .or(produce.max_after.map(|it| it.0)),
        compacts: policy.contains("compact"),
        retention,
        tiered_after: is_tiered.then(|| local.or(retention)),
        segment_bytes: limit("segment.bytes").unwrap_or(u64::MAX),
    })
}

pub(super) fn configs_request(topics: &[TopicName]) -> DescribeConfigsRequest {
    let resources = topics.iter().map(|name| {
        DescribeConfigsResource::default()
            .with_resource_type(TOPIC_RESOURCE)
            .with_resource_name(text(name))
            .with_configuration_keys(None)
    });
    DescribeConfigsRequest::default().with_resources(resources.collect())
}

impl Client {
    /// Asks `node` for these topics' configs. The result has an entry for each.
    pub async fn topic_configs(
        &self,
        node: Option<NodeId>,
        topics: &[TopicName],
    ) -> Result<BTreeMap<TopicName, Result<TopicConfigs>>> {
        let mut found = BTreeMap::new();
        for topics in topics.chunks(TOPICS_PER_REQUEST) {
            let results = self.ask(node, &configs_request(topics)).await?.results;
            let by_name: BTreeMap<_, _> =
                results.iter().map(|it| (&*it.resource_name, it)).collect();
            for name in topics {
                let result =
                    by_name.get(name.as_str()).ok_or_else(|| unanswered("DescribeConfigs"));
                found.insert(name.clone(), result.and_then(|result| TopicConfigs::parse(result)));
            }
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult;

    use super::*;

    #[test]
    fn secrets_and_defaults_are_left_out() {
        let configs = [
            ("cleanup.policy", "compact,delete", 4, false),
            ("retention.ms", "5000", 1, false),
            ("retention.bytes", "-1", 5, false),
            ("plugin.password", "hunter2", 1, true),
        ];
        let configs = configs.map(|(name, value, source, is_sensitive)| {
            DescribeConfigsResourceResult::default()
                .with_name(text(name))
                .with_value(Some(text(value)))
                .with_config_source(source)
                .with_is_sensitive(is_sensitive)
        });
        let parse = |configs: &[_]| {
            TopicConfigs::parse(&DescribeConfigsResult::default().with_configs(configs.to_vec()))
        };
        let TopicConfigs { own, inherited, cleanup, .. } = parse(&configs).unwrap();
        assert_eq!(own, [("retention.ms".into(), "5000".into())].into());
        assert_eq!(inherited, [("cleanup.policy".into(), "compact,delete".into())].into());
        assert!(cleanup.compacts && cleanup.tiered_after.is_none());
        assert_eq!(cleanup.retention, Retention { age: Some(Duration::from_secs(5)), bytes: None });
        assert!(parse(&configs[1..]).is_err(), "an unknown policy is not `delete`");
    }
}

//! Creating, altering and deleting the embedded log's topics.

use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::CreatableTopicResult;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::incremental_alter_configs_request::AlterableConfig;
use kafka_protocol::messages::incremental_alter_configs_response::AlterConfigsResourceResponse;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use super::StandaloneSession;
use super::configs::TOPIC_RESOURCE;
use crate::archive::Topic;
use crate::base::{Error, ErrorKind, Result};
use crate::embedded::{Configs, Embedded, LocalPartition};
use crate::format::{Offset, PartitionIndex};
use crate::protocol::{Reply, Request, text};

/// An error code for a response, with its error message.
pub struct ApiError(pub ResponseError, pub String);

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Usage => ResponseError::InvalidConfig,
            ErrorKind::Conflict => ResponseError::TopicAlreadyExists,
            _ => {
                tracing::error!(%error, "cannot write to the embedded log");
                ResponseError::KafkaStorageError
            }
        };
        Self(code, error.to_string())
    }
}

impl From<ResponseError> for ApiError {
    fn from(code: ResponseError) -> Self {
        Self(code, code.to_string())
    }
}

/// The error code and error message that a response carries for `result`.
pub fn code_and_message<T>(result: &Result<T, ApiError>) -> (i16, Option<StrBytes>) {
    result
        .as_ref()
        .err()
        .map_or((0, None), |ApiError(code, message)| (code.code(), Some(text(message))))
}

/// Applies one of SET, DELETE, APPEND and SUBTRACT. `current` is the value in force.
fn apply_config_change(configs: &mut Configs, change: &AlterableConfig, current: &str) {
    let name = change.name.to_string();
    let value = change.value.as_deref().unwrap_or_default();
    let others = current
        .split(',')
        .filter(|item| !item.is_empty() && !value.split(',').any(|named| named == *item));
    match change.config_operation {
        0 => configs.insert(name, value.to_owned()),
        1 => configs.remove(&name),
        operation => configs.insert(
            name,
            others.chain((operation == 2).then_some(value)).collect::<Vec<_>>().join(","),
        ),
    };
}

impl StandaloneSession<'_> {
    pub(super) fn writable_partition(
        &self,
        embedded: &Embedded,
        topic: &str,
        index: i32,
    ) -> Result<Arc<LocalPartition>, ApiError> {
        let id = self.writable_topic(embedded, topic)?.partition(PartitionIndex(index));
        id.and_then(|id| embedded.partition(&id))
            .ok_or(ResponseError::UnknownTopicOrPartition.into())
    }

    fn writable_topic(&self, embedded: &Embedded, name: &str) -> Result<Topic, ApiError> {
        if !self.access.may_write(name) {
            return Err(ResponseError::TopicAuthorizationFailed.into());
        }
        embedded.topic(name).ok_or(ResponseError::UnknownTopicOrPartition.into())
    }

    /// Answers a request that needs the embedded log. It blocks on the disk.
    pub(super) fn administer(&self, embedded: &Embedded, request: &Request) -> Result<Reply> {
        match request.api {
            ApiKey::CreateTopics => self.create_topics(embedded, request),
            ApiKey::CreatePartitions => self.create_partitions(embedded, request),
            ApiKey::DeleteTopics => self.delete_topics(embedded, request),
            ApiKey::DeleteRecords => match request.refuse_eviction()? {
                Some(refusal) => Ok(refusal),
                None => self.delete_records(embedded, request),
            },
            _ => self.alter_configs(embedded, request),
        }
    }

    fn create_topics(&self, embedded: &Embedded, request: &Request) -> Result<Reply> {
        let asked: CreateTopicsRequest = request.body()?;
        let results = asked.topics.iter().map(|topic| {
            let (error_code, message) =
                code_and_message(&self.create_topic(embedded, topic, asked.validate_only));
            CreatableTopicResult::default()
                .with_name(topic.name.clone())
                .with_error_code(error_code)
                .with_error_message(message)
        });
        request.reply(&CreateTopicsResponse::default().with_topics(results.collect()))
    }

    fn create_topic(
        &self,
        embedded: &Embedded,
        topic: &CreatableTopic,
        validate_only: bool,
    ) -> Result<(), ApiError> {
        let name = topic
            .name
            .parse()
            .map_err(|cause| ApiError(ResponseError::InvalidTopicException, format!("{cause}")))?;
        let configs = topic
            .configs
            .iter()
            .filter_map(|c| Some((c.name.to_string(), c.value.as_ref()?.to_string())))
            .collect();
        let partitions = if topic.num_partitions == -1 {
            embedded.settings.partitions
        } else {
            topic.num_partitions
        };
        match self.writable_topic(embedded, &topic.name) {
            Err(ApiError(ResponseError::UnknownTopicOrPartition, _)) => {}
            Err(error) => return Err(error),
            Ok(_) => {
                return Err(ApiError(
                    ResponseError::TopicAlreadyExists,
                    format!("Topic '{name}' already exists."),
                ));
            }
        }
        if ![-1, 1].contains(&topic.replication_factor) || !topic.assignments.is_empty() {
            let message = "The embedded log is one node and does not replicate; use a replication factor of 1";
            return Err(ApiError(ResponseError::InvalidReplicationFactor, message.into()));
        } else if partitions < 1 {
            return Err(ResponseError::InvalidPartitions.into());
        }
        Ok(if validate_only {
            embedded.log_config(&configs).map(drop)
        } else {
            embedded.create(&name, partitions, configs)
        }?)
    }

    fn create_partitions(&self, embedded: &Embedded, request: &Request) -> Result<Reply> {
        let asked: CreatePartitionsRequest = request.body()?;
        let results = asked.topics.iter().map(|wanted| {
            let grown = self.writable_topic(embedded, &wanted.name).and_then(|topic| {
                if wanted.count <= topic.partitions {
                    return Err(ApiError(
                        ResponseError::InvalidPartitions,
                        format!("The topic already has {} partitions", topic.partitions),
                    ));
                }
                let grow = |count: &mut i32, _: &mut Configs| {
                    *count = if asked.validate_only { *count } else { wanted.count.max(*count) };
                    Ok(())
                };
                Ok(embedded.alter(&topic.name, grow)?)
            });
            let (error_code, message) = code_and_message(&grown);
            CreatePartitionsTopicResult::default()
                .with_name(wanted.name.clone())
                .with_error_code(error_code)
                .with_error_message(message)
        });
        request.reply(&CreatePartitionsResponse::default().with_results(results.collect()))
    }

    fn delete_topics(&self, embedded: &Embedded, request: &Request) -> Result<Reply> {
        let results = request.body::<DeleteTopicsRequest>()?.topic_names.into_iter().map(|name| {
            let (error_code, message) = code_and_message(
                &self
                    .writable_topic(embedded, &name)
                    .and_then(|topic| Ok(embedded.delete(&topic)?)),
            );
            DeletableTopicResult::default()
                .with_name(Some(name))
                .with_error_code(error_code)
                .with_error_message(message)
        });
        request.reply(&DeleteTopicsResponse::default().with_responses(results.collect()))
    }

    fn delete_records(&self, embedded: &Embedded, request: &Request) -> Result<Reply> {
        let delete = |topic: &str, index, offset| -> Result<Offset, ApiError> {
            let local = self.writable_partition(embedded, topic, index)?;
            let end = local.log.offsets().end;
            let before = Some(if offset == -1 { end } else { Offset(offset) })
                .filter(|before| (Offset::ZERO..=end).contains(before));
            local.log.delete_before(before.ok_or(ResponseError::OffsetOutOfRange)?)?;
            Ok(local.log.trimmed_to())
        };
        let topics = request.body::<DeleteRecordsRequest>()?.topics.into_iter().map(|topic| {
            let results = topic.partitions.iter().map(|asked| {
                let start = delete(&topic.name, asked.partition_index, asked.offset);
                let result = DeleteRecordsPartitionResult::default()
                    .with_partition_index(asked.partition_index);
                result
                    .with_error_code(code_and_message(&start).0)
                    .with_low_watermark(start.map_or(-1, |start| start.0))
            });
            DeleteRecordsTopicResult::default()
                .with_partitions(results.collect())
                .with_name(topic.name)
        });
        request.reply(&DeleteRecordsResponse::default().with_topics(topics.collect()))
    }

    fn alter_configs(&self, embedded: &Embedded, request: &Request) -> Result<Reply> {
        let asked: IncrementalAlterConfigsRequest = request.body()?;
        let results = asked.resources.iter().map(|resource| {
            let change = |_: &mut i32, configs: &mut Configs| {
                if resource.configs.iter().any(|it| !(0..=3).contains(&it.config_operation)) {
                    return Err(Error::usage(
                        "a config operation is SET, DELETE, APPEND or SUBTRACT",
                    ));
                }
                let current = embedded.log_config(configs)?.values;
                let mut changed = configs.clone();
                resource.configs.iter().for_each(|c| {
                    apply_config_change(
                        &mut changed,
                        c,
                        current.get(c.name.as_str()).map_or("", |value| value),
                    )
                });
                embedded.log_config(&changed)?;
                if !asked.validate_only {
                    *configs = changed;
                }
                Ok(())
            };
            let (error_code, message) = code_and_message(&match resource.resource_type {
                TOPIC_RESOURCE => self
                    .writable_topic(embedded, &resource.resource_name)
                    .and_then(|topic| Ok(embedded.alter(&topic.name, change)?)),
                _ => Err(ApiError(
                    ResponseError::InvalidRequest,
                    "Only topics have configs here".into(),
                )),
            });
            let result = AlterConfigsResourceResponse::default()
                .with_error_code(error_code)
                .with_error_message(message);
            result
                .with_resource_type(resource.resource_type)
                .with_resource_name(resource.resource_name.clone())
        });
        request.reply(&IncrementalAlterConfigsResponse::default().with_responses(results.collect()))
    }
}

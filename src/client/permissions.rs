//! Tries the login's permissions, with requests that change nothing. A broker checks a permission
//! before it looks for the topic or the group, so those need not exist.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;

use super::acls::acls_request;
use super::configs::configs_request;
use super::describe::metadata_request;
use super::fetch::fetch_topic;
use super::groups::offset_fetch_request;
use super::offsets::delete_records_request;
use super::own_client::broker_error;
use super::{Client, ClusterDescription};
use crate::base::{Error, Result, TopicName};
use crate::format::{Offset, PartitionIndex, TopicId};
use crate::protocol::text;

const TOPICS_PER_REQUEST: usize = 1000;

/// An operation on a topic, named as in Kafka's ACLs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    Describe,
    DescribeConfigs,
    Read,
    Delete,
}

impl Client {
    /// Those of `topics` on which the login lacks `permission`.
    pub async fn denied_topics(
        &self,
        permission: Permission,
        topics: &[TopicName],
    ) -> Result<Vec<TopicName>> {
        let mut denied = Vec::new();
        for topics in topics.chunks(TOPICS_PER_REQUEST) {
            let codes = self.try_on_topics(permission, topics).await?.into_iter();
            let refusals =
                codes.filter(|&(_, code)| code == ResponseError::TopicAuthorizationFailed.code());
            denied.extend(refusals.filter_map(|(name, _)| name.parse::<TopicName>().ok()));
        }
        denied.sort();
        Ok(denied)
    }

    /// Those of `topics` that `cluster` may lack only because the login may not describe them, each
    /// with that error.
    pub async fn hidden_topics<'a>(
        &self,
        cluster: &ClusterDescription,
        topics: impl Iterator<Item = &'a TopicName>,
    ) -> Result<Vec<(TopicName, Error)>> {
        let absent =
            Vec::from_iter(topics.filter(|name| !cluster.topics.contains_key(name)).cloned());
        let denied = self.denied_topics(Permission::Describe, &absent).await?;
        let error = broker_error("Metadata", ResponseError::TopicAuthorizationFailed);
        Ok(denied.into_iter().map(|name| (name, error.clone())).collect())
    }

    pub async fn check_may_delete(&self, topic: &TopicName) -> Result<()> {
        match self.denied_topics(Permission::Delete, std::slice::from_ref(topic)).await?.is_empty()
        {
            true => Ok(()),
            false => Err(broker_error("DeleteRecords", ResponseError::TopicAuthorizationFailed)),
        }
    }

    /// Returns topics' names, each with an error code.
    async fn try_on_topics(
        &self,
        permission: Permission,
        topics: &[TopicName],
    ) -> Result<Vec<(String, i16)>> {
        Ok(match permission {
            Permission::Describe => {
                let answers = self.ask(None, &metadata_request(Some(topics))).await?.topics;
                answers
                    .into_iter()
                    .filter_map(|it| Some((it.name?.to_string(), it.error_code)))
                    .collect()
            }
            Permission::DescribeConfigs => {
                let answers = self.ask(None, &configs_request(topics)).await?.results;
                answers
                    .into_iter()
                    .map(|it| (it.resource_name.to_string(), it.error_code))
                    .collect()
            }
            // A fetch names a topic by its id, so only a topic that exists can be tried.
            Permission::Read => {
                let cluster = self.describe(Some(topics)).await?;
                let ids = topics.iter().filter_map(|name| Some((cluster.topic(name)?.id?, name)));
                let names: BTreeMap<_, _> = ids.collect();
                let asked = names.iter().map(|(&id, name)| {
                    fetch_topic(name.as_str(), id, PartitionIndex(i32::MAX), Default::default())
                });
                let request = FetchRequest::default().with_topics(asked.collect());
                let answers = self.ask(None, &request).await?.responses;
                let first_codes = answers.into_iter().filter_map(|topic| {
                    Some((
                        names.get(&TopicId(topic.topic_id))?.to_string(),
                        topic.partitions.first()?.error_code,
                    ))
                });
                first_codes.collect()
            }
            Permission::Delete => {
                // No topic has this partition, and no record lies below this offset.
                let absent = topics.iter().map(|name| (name.clone(), PartitionIndex(i32::MAX)));
                let absent = Vec::from_iter(absent);
                let deletions = Vec::from_iter(absent.iter().map(|it| (it, Offset::ZERO)));
                let answers = self.ask(None, &delete_records_request(&deletions)).await?.topics;
                let first_codes = answers.into_iter().filter_map(|topic| {
                    Some((topic.name.to_string(), topic.partitions.first()?.error_code))
                });
                first_codes.collect()
            }
        })
    }

    pub async fn may_describe_group(&self, group: &str) -> Result<bool> {
        let answers = self.ask(None, &offset_fetch_request(&[text(group).into()])).await?.groups;
        Ok(answers.iter().all(|it| it.error_code != ResponseError::GroupAuthorizationFailed.code()))
    }

    /// This one permission covers ACLs, log dirs and the list of groups.
    pub async fn may_describe_cluster(&self) -> Result<bool> {
        let request = acls_request().with_principal_filter(Some(text("User:")));
        let code = self.ask(None, &request).await?.error_code;
        Ok(code != ResponseError::ClusterAuthorizationFailed.code())
    }
}

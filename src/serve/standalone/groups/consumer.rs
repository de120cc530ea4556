//! The consumer protocol: ConsumerGroupHeartbeat and ConsumerGroupDescribe.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_describe_response as described;
use kafka_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, ConsumerGroupHeartbeatRequest,
    ConsumerGroupHeartbeatResponse,
};
use tokio::time::Instant;

use super::{ENTRY_BYTES, with_reservation};
use crate::archive::Topic;
use crate::base::{Result, unpredictable_uuid};
use crate::format::{PartitionIndex, TopicId};
use crate::protocol::{Reply, Request, text};
use crate::serve::groups::Requester;
use crate::serve::groups::consumer::{
    Assignor, ConsumerGroup, Heartbeat, HeartbeatReply, JOIN_EPOCH, MemberClient, Partitions,
    SubscribedTopics, Subscription,
};
use crate::serve::standalone::{StandaloneSession, TopicRef, TopicRight};

/// Each step of a rebalance takes a heartbeat, so this is shorter than a broker's five seconds.
const HEARTBEAT_INTERVAL_MS: i32 = 1000;
/// How often a subscription's topics are looked up in the bucket.
const LOOK_UP_INTERVAL: Duration = Duration::from_secs(30);
/// The same, while a topic that it names does not exist, or where look-ups are free.
const SHORT_LOOK_UP_INTERVAL: Duration = Duration::from_secs(2);
const MAX_ID_LEN: usize = 256;
const CONSUMER_MEMBER_TYPE: i8 = 1;

/// An error, and what the client is told of its cause.
struct Refusal(ResponseError, Option<&'static str>);

impl From<ResponseError> for Refusal {
    fn from(error: ResponseError) -> Self {
        let is_pattern = error == ResponseError::InvalidRegularExpression;
        Self(error, is_pattern.then_some("the pattern is malformed, or too complex"))
    }
}

fn by_topic(partitions: &Partitions) -> BTreeMap<TopicId, Vec<i32>> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    partitions.iter().for_each(|(id, index)| topics.entry(*id).or_default().push(index.0));
    topics
}

fn check(asked: &ConsumerGroupHeartbeatRequest, version: i16) -> Result<(), Refusal> {
    let subscribes =
        asked.subscribed_topic_names.is_some() || asked.subscribed_topic_regex.is_some();
    let is_joining = asked.member_epoch == JOIN_EPOCH;
    let fault = if asked.member_id.is_empty() && (version > 0 || !is_joining) {
        "the member id is empty"
    } else if asked.instance_id.iter().chain([&asked.member_id]).any(|id| id.len() > MAX_ID_LEN) {
        "the member id or group.instance.id is over 256 bytes"
    } else if is_joining && (!subscribes || asked.rebalance_timeout_ms < 0) {
        "a new member needs a subscription and a rebalance timeout"
    } else {
        return Ok(());
    };
    Err(Refusal(ResponseError::InvalidRequest, Some(fault)))
}

impl StandaloneSession<'_> {
    pub async fn consumer_heartbeat(&self, request: &Request) -> Result<Reply> {
        let response = ConsumerGroupHeartbeatResponse::default()
            .with_heartbeat_interval_ms(HEARTBEAT_INTERVAL_MS);
        request.reply(&match self.take_heartbeat(request, request.body()?).await {
            Err(Refusal(error, message)) => {
                response.with_error_code(error.code()).with_error_message(message.map(text))
            }
            Ok((member_id, HeartbeatReply { epoch, assignment })) => {
                let assignment = assignment.map(|partitions| {
                    let topics = by_topic(&partitions).into_iter().map(|(id, indexes)| {
                        TopicPartitions::default().with_topic_id(id.0).with_partitions(indexes)
                    });
                    Assignment::default().with_topic_partitions(topics.collect())
                });
                response
                    .with_member_id(Some(text(member_id)))
                    .with_member_epoch(epoch)
                    .with_assignment(assignment)
            }
        })
    }

    async fn take_heartbeat(
        &self,
        request: &Request,
        asked: ConsumerGroupHeartbeatRequest,
    ) -> Result<(String, HeartbeatReply), Refusal> {
        check(&asked, request.version)?;
        let requester = self.requester(request);
        let unsupported = Refusal(
            ResponseError::UnsupportedAssignor,
            Some("group.remote.assignor must be uniform or range"),
        );
        let assignor =
            asked.server_assignor.as_ref().map(|name| Assignor::named(name).ok_or(unsupported));
        let owned = asked.topic_partitions.as_ref().map(|topics| {
            let each = topics.iter().flat_map(|topic| {
                topic
                    .partitions
                    .iter()
                    .map(|&index| (TopicId(topic.topic_id), PartitionIndex(index)))
            });
            each.collect()
        });
        let member_id = match asked.member_id.as_str() {
            "" => unpredictable_uuid().to_string(),
            id => id.to_owned(),
        };
        let beat = Heartbeat {
            member_id: member_id.clone(),
            epoch: asked.member_epoch,
            instance_id: asked.instance_id.as_ref().map(ToString::to_string),
            client: MemberClient {
                user: self.user_name(),
                client_id: format!("{:.MAX_ID_LEN$}", request.client_id()),
                client_host: format!("/{}", self.peer.ip()),
            },
            rebalance_timeout: u64::try_from(asked.rebalance_timeout_ms)
                .ok()
                .map(Duration::from_millis),
            assignor: assignor.transpose()?,
            subscription: self.subscription(requester, &asked).await?,
            owned,
        };
        let reply = self.with_group(requester, &asked.group_id, |group, fits, now| {
            group
                .classic
                .members
                .is_empty()
                .then(|| group.consumer.heartbeat(beat, fits, now))
                .transpose()
        })?;
        let message = "the group has members with group.protocol=classic; stop them all first";
        Ok((member_id, reply.ok_or(Refusal(ResponseError::GroupIdNotFound, Some(message)))?))
    }

    /// The member's subscription with its topics, if it is new or due to be looked up again.
    async fn subscription(
        &self,
        requester: Requester,
        asked: &ConsumerGroupHeartbeatRequest,
    ) -> Result<Option<Subscription>, ResponseError> {
        let is_new =
            asked.subscribed_topic_names.is_some() || asked.subscribed_topic_regex.is_some();
        let due = self.with_group(requester, &asked.group_id, |group, _, now| {
            let known = group.consumer.members.get(asked.member_id.as_str());
            Ok(match known.map(|member| &member.subscription) {
                _ if asked.member_epoch == JOIN_EPOCH => Some(Subscription::default()),
                _ if asked.member_epoch < JOIN_EPOCH => None,
                known => known.filter(|known| is_new || self.is_due(known, now)).cloned(),
            })
        })?;
        let Some(mut subscription) = due else { return Ok(None) };
        if let Some(names) = &asked.subscribed_topic_names {
            subscription.names = names.iter().map(|name| name.to_string()).collect();
        }
        if let Some(pattern) = &asked.subscribed_topic_regex {
            subscription.pattern = pattern.to_string();
        }
        match self.look_up(&subscription).await {
            Ok(topics) => subscription.topics = topics,
            // Topics that cannot be looked up now are not taken from the member.
            Err(ResponseError::CoordinatorLoadInProgress) if !is_new => {}
            Err(error) => return Err(error),
        }
        Ok(Some(Subscription { looked_up_at: Some(Instant::now()), ..subscription }))
    }

    fn is_due(&self, subscription: &Subscription, now: Instant) -> bool {
        let is_complete = subscription.topics.names.len() >= subscription.names.len();
        let is_costly = self.server.embedded.is_none();
        let interval =
            if is_complete && is_costly { LOOK_UP_INTERVAL } else { SHORT_LOOK_UP_INTERVAL };
        subscription.looked_up_at.is_none_or(|at| now - at >= interval)
    }

    /// As on a broker, naming a topic that the client may not read is an error, and a pattern leaves
    /// such topics out.
    async fn look_up(
        &self,
        subscription: &Subscription,
    ) -> Result<SubscribedTopics, ResponseError> {
        let unknown = ResponseError::CoordinatorLoadInProgress;
        let catalog = &self.server.tiers.catalog;
        let regex = subscription.regex()?;
        let mut found = SubscribedTopics::default();
        for name in &subscription.names {
            match self.topic(TopicRef::Name(name), catalog.recent()).await {
                Ok(topic) => found.add(&topic),
                Err(ResponseError::UnknownTopicOrPartition) => {}
                Err(error @ ResponseError::TopicAuthorizationFailed) => return Err(error),
                Err(_) => return Err(unknown),
            }
        }
        let Some(regex) = regex else { return Ok(found) };
        let mut all = self.server.embedded.as_ref().map(|it| it.topics()).unwrap_or_default();
        if self.server.embedded.is_none() {
            for (name, topics) in catalog.topics_by_name().await.map_err(|_| unknown)? {
                match topics {
                    Ok(topics) => all.extend(topics),
                    // One unreadable topic must not hold up the others. A member that has it keeps it.
                    Err(_) => found.keep(&subscription.topics, name.as_str()),
                }
            }
        }
        let is_chosen = |topic: &&Topic| {
            regex.is_match(&topic.public_name())
                && self.access.has_on_topic(TopicRight::Read, topic)
        };
        all.iter().filter(is_chosen).for_each(|topic| found.add(topic));
        Ok(found)
    }

    pub async fn describe_consumer_groups(&self, request: &Request) -> Result<Reply> {
        let ids = BTreeSet::from_iter(request.body::<ConsumerGroupDescribeRequest>()?.group_ids);
        let groups = &self.server.groups;
        let requester = self.requester(request);
        let measure =
            || ids.iter().map(|id| ENTRY_BYTES + id.len() + 2 * groups.member_bytes(id)).sum();
        let reservation = groups.replies.reserve(measure).await;
        let each = ids.into_iter().map(|id| {
            // After this error, clients ask for the group as a classic one.
            let found = self.with_group(requester, &id, |group, _, _| {
                let found = group.has_consumer_protocol().then(|| describe(&group.consumer));
                found.ok_or(ResponseError::GroupIdNotFound)
            });
            let failed = |error: ResponseError| {
                described::DescribedGroup::default().with_error_code(error.code())
            };
            found.unwrap_or_else(failed).with_group_id(id)
        });
        let response = ConsumerGroupDescribeResponse::default().with_groups(each.collect());
        Ok(with_reservation(request.reply(&response)?, reservation))
    }
}

fn describe(group: &ConsumerGroup) -> described::DescribedGroup {
    let members = group.members.iter().map(|(id, member)| {
        let Subscription { names, pattern, topics, .. } = &member.subscription;
        let assignment = |partitions| {
            let each = by_topic(partitions).into_iter().filter_map(|(id, indexes)| {
                let topic = described::TopicPartitions::default().with_topic_id(id.0);
                Some(
                    topic
                        .with_topic_name(text(topics.names.get(&id)?).into())
                        .with_partitions(indexes),
                )
            });
            described::Assignment::default().with_topic_partitions(each.collect())
        };
        described::Member::default()
            .with_member_id(text(id))
            .with_instance_id(member.instance_id.as_ref().map(text))
            .with_member_epoch(member.epoch)
            .with_member_type(CONSUMER_MEMBER_TYPE)
            .with_client_id(text(&member.client.client_id))
            .with_client_host(text(&member.client.client_host))
            .with_subscribed_topic_names(names.iter().map(|name| text(name).into()).collect())
            .with_subscribed_topic_regex(Some(text(pattern)))
            .with_assignment(assignment(&member.assigned))
            .with_target_assignment(assignment(&member.target))
    });
    described::DescribedGroup::default()
        .with_group_state(text(group.state()))
        .with_group_epoch(group.epoch)
        .with_assignment_epoch(group.epoch)
        .with_assignor_name(text(group.assignor().name()))
        .with_members(members.collect())
}

//! The requests of consumer groups.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponsePartition, OffsetFetchResponseTopic,
};
use kafka_protocol::messages::*;

use super::metadata::NODE;
use super::{Named, Session, code};
use crate::error::Result;
use crate::format::{LeaderEpoch, Offset, PartitionIndex};
use crate::groups::{Committed, Group, Join, Joined};
use crate::runtime::blocking;
use crate::wire::{Reply, Request, text};

/// As a broker's `offset.metadata.max.bytes`.
const MAX_COMMIT_METADATA: usize = 4096;

fn millis(value: i32) -> Duration {
    Duration::from_millis(value.max(0) as u64)
}

fn protocol_type(group: &Group) -> &str {
    group.members.values().next().map_or("consumer", |member| &member.join.protocol_type)
}

impl Session<'_> {
    fn user_name(&self) -> Option<String> {
        self.access.user().map(|user| user.name.clone())
    }

    /// While a group has members it belongs to their user, so no other can inspect or stall it.
    fn group<T>(
        &self,
        id: &str,
        work: impl FnOnce(&mut Group, tokio::time::Instant) -> Result<T, ResponseError>,
    ) -> Result<T, ResponseError> {
        self.broker.groups.with(id, |group, now| match group.members.values().next() {
            Some(member) if member.join.user != self.user_name() => {
                Err(ResponseError::GroupAuthorizationFailed)
            }
            _ => work(group, now),
        })
    }

    pub(super) fn find_coordinator(&self, request: &Request) -> Result<Reply> {
        let (asked, address): (FindCoordinatorRequest, _) = (request.body()?, self.address());
        let response = FindCoordinatorResponse::default();
        request.reply(&match asked.key_type {
            0 => response
                .with_node_id(NODE)
                .with_host(text(address.host))
                .with_port(address.port.into()),
            // Clients retry most errors here for a minute, and give up at once on this one.
            _ => response.with_error_code(ResponseError::InvalidRequest.code()).with_error_message(
                Some(text(
                    "Frostline's own listeners have no transactions; remove transactional.id",
                )),
            ),
        })
    }

    pub(super) async fn join_group(&self, request: &Request) -> Result<Reply> {
        let asked: JoinGroupRequest = request.body()?;
        let join = Join {
            member_id: asked.member_id.to_string(),
            instance_id: asked.group_instance_id.map(|id| id.to_string()),
            user: self.user_name(),
            client_id: request.client_id().to_owned(),
            client_host: format!("/{}", self.peer.ip()),
            protocol_type: asked.protocol_type.to_string(),
            // Copied, because a slice would keep the whole request in memory.
            protocols: asked
                .protocols
                .iter()
                .map(|p| (p.name.to_string(), Bytes::copy_from_slice(&p.metadata)))
                .collect(),
            session_timeout: millis(asked.session_timeout_ms),
            rebalance_timeout: millis(asked.rebalance_timeout_ms.max(asked.session_timeout_ms)),
        };
        let joined = match self.group(&asked.group_id, |group, now| group.join(join, now)) {
            Ok(waiting) => waiting.await.map_err(|_| ResponseError::UnknownMemberId),
            Err(error) => Err(error),
        };
        let (error_code, joined) =
            (code(&joined), joined.unwrap_or(Joined { generation: -1, ..Joined::default() }));
        let members = joined.members.into_iter().map(|(id, instance, metadata)| {
            let instance = instance.filter(|_| request.version >= 5).map(text);
            JoinGroupResponseMember::default()
                .with_member_id(text(id))
                .with_group_instance_id(instance)
                .with_metadata(metadata)
        });
        let response = JoinGroupResponse::default()
            .with_error_code(error_code)
            .with_generation_id(joined.generation)
            .with_protocol_name(Some(text(joined.protocol)))
            .with_leader(text(joined.leader))
            .with_member_id(text(joined.member_id));
        request.reply(&response.with_members(members.collect()))
    }

    pub(super) async fn sync_group(&self, request: &Request) -> Result<Reply> {
        let asked: SyncGroupRequest = request.body()?;
        let assignments = asked
            .assignments
            .iter()
            .map(|a| (a.member_id.to_string(), Bytes::copy_from_slice(&a.assignment)))
            .collect();
        let assigned = match self.group(&asked.group_id, |group, now| {
            group.sync(&asked.member_id, asked.generation_id, assignments, now)
        }) {
            Ok(waiting) => waiting.await.map_err(|_| ResponseError::RebalanceInProgress),
            Err(error) => Err(error),
        };
        request.reply(
            &SyncGroupResponse::default()
                .with_error_code(code(&assigned))
                .with_assignment(assigned.unwrap_or_default()),
        )
    }

    pub(super) fn heartbeat(&self, request: &Request) -> Result<Reply> {
        let HeartbeatRequest { group_id, member_id, group_instance_id, generation_id, .. } =
            request.body()?;
        let heard = self.group(&group_id, |group, now| {
            group.heartbeat(&member_id, group_instance_id.as_deref(), generation_id, now)
        });
        request.reply(&HeartbeatResponse::default().with_error_code(code(&heard)))
    }

    pub(super) fn leave_group(&self, request: &Request) -> Result<Reply> {
        let asked: LeaveGroupRequest = request.body()?;
        let leave = |id: &str, instance: Option<&str>| {
            code(&self.group(&asked.group_id, |group, now| group.leave(id, instance, now)))
        };
        let members = asked.members.iter().map(|member| {
            let error_code = leave(&member.member_id, member.group_instance_id.as_deref());
            let answer = MemberResponse::default()
                .with_member_id(member.member_id.clone())
                .with_error_code(error_code);
            answer.with_group_instance_id(member.group_instance_id.clone())
        });
        let error_code = if request.version < 3 { leave(&asked.member_id, None) } else { 0 };
        request.reply(
            &LeaveGroupResponse::default()
                .with_error_code(error_code)
                .with_members(members.collect()),
        )
    }

    pub(super) async fn commit_offsets(&self, request: &Request) -> Result<Reply> {
        let asked: OffsetCommitRequest = request.body()?;
        let (mut changes, mut topics) = (Vec::new(), Vec::new());
        for topic in &asked.topics {
            let mut answers = Vec::new();
            for p in &topic.partitions {
                let metadata = p.committed_metadata.as_deref().unwrap_or_default().to_owned();
                let accepted = match self
                    .partition(Named::Name(&topic.name), p.partition_index)
                    .await
                {
                    Ok(_) if metadata.len() > MAX_COMMIT_METADATA => {
                        Err(ResponseError::OffsetMetadataTooLarge)
                    }
                    Err(ResponseError::KafkaStorageError) => {
                        Err(ResponseError::CoordinatorLoadInProgress)
                    }
                    found => found.and_then(|id| {
                        Ok((
                            topic.name.parse().map_err(|_| ResponseError::InvalidTopicException)?,
                            id,
                        ))
                    }),
                };
                answers.push(
                    OffsetCommitResponsePartition::default()
                        .with_partition_index(p.partition_index)
                        .with_error_code(code(&accepted)),
                );
                changes.extend(accepted.map(|(name, id)| {
                    let (offset, leader_epoch) =
                        (Offset(p.committed_offset), LeaderEpoch(p.committed_leader_epoch));
                    (
                        (name, id.index),
                        Some(Committed { topic_id: id.topic_id, offset, leader_epoch, metadata }),
                    )
                }));
            }
            topics.push(
                OffsetCommitResponseTopic::default()
                    .with_name(topic.name.clone())
                    .with_partitions(answers),
            );
        }
        let (member, instance) = (&asked.member_id, asked.group_instance_id.as_deref());
        let allowed = self.group(&asked.group_id, |group, now| {
            group.allow_commit(member, instance, asked.generation_id_or_member_epoch, now)
        });
        let stored = allowed.and_then(|()| self.store_offsets(&asked.group_id, changes));
        for answer in topics
            .iter_mut()
            .flat_map(|topic| &mut topic.partitions)
            .filter(|answer| answer.error_code == 0)
        {
            answer.error_code = code(&stored);
        }
        request.reply(&OffsetCommitResponse::default().with_topics(topics))
    }

    fn store_offsets(
        &self,
        group: &str,
        changes: Vec<(crate::groups::Place, Option<Committed>)>,
    ) -> Result<(), ResponseError> {
        blocking(|| self.broker.groups.offsets.commit(group, changes)).map_err(|error| {
            tracing::error!(%error, "cannot store a group's offsets");
            ResponseError::CoordinatorNotAvailable
        })
    }

    pub(super) async fn fetch_offsets(&self, request: &Request) -> Result<Reply> {
        let asked: OffsetFetchRequest = request.body()?;
        let stored = self.broker.groups.offsets.of(&asked.group_id);
        let mut wanted = BTreeMap::<String, Vec<i32>>::new();
        match &asked.topics {
            Some(topics) => topics.iter().for_each(|t| {
                wanted.entry(t.name.to_string()).or_default().extend(&t.partition_indexes)
            }),
            None => stored.keys().for_each(|(topic, index)| {
                wanted.entry(topic.to_string()).or_default().push(index.0)
            }),
        }
        let mut topics = Vec::new();
        for (name, indexes) in wanted {
            let topic = self.topic(Named::Name(&name), self.broker.tiers.catalog.relaxed()).await;
            let error_code = match topic {
                Ok(_) => 0,
                // "No offset" would make the consumer reset, so the connection closes and it asks again.
                Err(ResponseError::KafkaStorageError) => {
                    return Err(crate::error::Error::unavailable("cannot look up a topic"));
                }
                Err(_) if asked.topics.is_none() => continue,
                Err(ResponseError::TopicAuthorizationFailed) => code(&topic),
                Err(_) => 0,
            };
            let answers = indexes.into_iter().map(|index| {
                let answer = OffsetFetchResponsePartition::default()
                    .with_partition_index(index)
                    .with_error_code(error_code);
                let found =
                    name.parse().ok().and_then(|name| stored.get(&(name, PartitionIndex(index))));
                match found
                    .filter(|found| topic.as_ref().is_ok_and(|topic| topic.id == found.topic_id))
                {
                    None => answer.with_committed_offset(-1),
                    Some(found) => answer
                        .with_committed_offset(found.offset.0)
                        .with_committed_leader_epoch(found.leader_epoch.0)
                        .with_metadata(Some(text(&found.metadata))),
                }
            });
            topics.push(
                OffsetFetchResponseTopic::default()
                    .with_partitions(answers.collect())
                    .with_name(text(name).into()),
            );
        }
        request.reply(&OffsetFetchResponse::default().with_topics(topics))
    }

    pub(super) fn list_groups(&self, request: &Request) -> Result<Reply> {
        let (asked, groups): (ListGroupsRequest, _) = (request.body()?, &self.broker.groups);
        let listed = groups.ids().into_iter().filter_map(|id| {
            let (state, kind) =
                self.group(&id, |group, _| Ok((group.state(), text(protocol_type(group))))).ok()?;
            let chosen = asked.states_filter.is_empty()
                || asked.states_filter.iter().any(|wanted| wanted.eq_ignore_ascii_case(state));
            chosen.then(|| {
                ListedGroup::default()
                    .with_group_id(text(id).into())
                    .with_group_state(text(state))
                    .with_protocol_type(kind)
            })
        });
        request.reply(&ListGroupsResponse::default().with_groups(listed.collect()))
    }

    pub(super) fn describe_groups(&self, request: &Request) -> Result<Reply> {
        let (asked, groups): (DescribeGroupsRequest, _) = (request.body()?, &self.broker.groups);
        let (known, asked) = (groups.ids(), std::collections::BTreeSet::from_iter(asked.groups));
        let described = asked.into_iter().map(|id| {
            let described = self.group(&id, |group, _| {
                let members = group.members.iter().map(|(id, member)| {
                    DescribedGroupMember::default()
                        .with_member_id(text(id))
                        .with_group_instance_id(member.join.instance_id.as_ref().map(text))
                        .with_client_id(text(&member.join.client_id))
                        .with_client_host(text(&member.join.client_host))
                        .with_member_metadata(member.metadata(&group.protocol).unwrap_or_default())
                        .with_member_assignment(member.assignment.clone())
                });
                Ok(DescribedGroup::default()
                    .with_group_state(text(if known.contains(id.as_str()) {
                        group.state()
                    } else {
                        "Dead"
                    }))
                    .with_protocol_type(text(protocol_type(group)))
                    .with_protocol_data(text(&group.protocol))
                    .with_members(members.collect()))
            });
            described
                .unwrap_or_else(|error| DescribedGroup::default().with_error_code(error.code()))
                .with_group_id(id)
        });
        request.reply(&DescribeGroupsResponse::default().with_groups(described.collect()))
    }

    pub(super) fn delete_groups(&self, request: &Request) -> Result<Reply> {
        let groups = &self.broker.groups;
        let results = request.body::<DeleteGroupsRequest>()?.groups_names.into_iter().map(|id| {
            let (active, stored) =
                (self.group(&id, |group, _| Ok(!group.members.is_empty())), groups.offsets.of(&id));
            let deleted = active.and_then(|active| match stored {
                _ if active => Err(ResponseError::NonEmptyGroup),
                _ if stored.is_empty() => Err(ResponseError::GroupIdNotFound),
                _ if stored.keys().any(|(topic, _)| !self.access.may_read(topic.as_str())) => {
                    Err(ResponseError::GroupAuthorizationFailed)
                }
                _ => {
                    self.store_offsets(&id, stored.into_keys().map(|place| (place, None)).collect())
                }
            });
            DeletableGroupResult::default().with_group_id(id).with_error_code(code(&deleted))
        });
        request.reply(&DeleteGroupsResponse::default().with_results(results.collect()))
    }
}

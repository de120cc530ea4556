//! The requests of consumer groups.

use std::collections::{BTreeMap, BTreeSet};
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
use crate::base::{Result, blocking};
use crate::format::{LeaderEpoch, Offset, PartitionIndex, TopicId};
use crate::log::RecordBytes;
use crate::protocol::{Reply, Request, SMALL_FRAME, text};
use crate::serve::groups::{
    Allowance, Committed, Fits, Group, Join, Joined, Owner, Place, ServedName,
};

/// As a broker's `offset.metadata.max.bytes`.
const MAX_COMMIT_METADATA: usize = 4096;
/// What one group or partition takes in a response, beside its strings.
const ENTRY_BYTES: usize = 192;

/// The reply holds its memory until it is sent.
fn paid_for(mut reply: Reply, allowance: Allowance) -> Reply {
    if let (Some(lease), Some(RecordBytes::Memory(bytes))) =
        (allowance.lease, reply.pieces.last_mut())
    {
        *bytes = lease.attach(std::mem::take(bytes));
    }
    reply
}

fn stored(result: Result<()>) -> Result<(), ResponseError> {
    result.map_err(|error| {
        tracing::error!(%error, "cannot store a group's offsets");
        ResponseError::CoordinatorNotAvailable
    })
}

fn millis(value: i32) -> Duration {
    Duration::from_millis(value.max(0) as u64)
}

/// A topic of an OffsetFetch, once it has been looked up.
struct WantedTopic {
    name: String,
    id: Option<TopicId>,
    error_code: i16,
    indexes: BTreeSet<i32>,
}

impl WantedTopic {
    fn answer(self, stored: &BTreeMap<Place, Committed>) -> OffsetFetchResponseTopic {
        let name = self.name.parse::<ServedName>().ok();
        let answers = self.indexes.iter().map(|&index| {
            let answer = OffsetFetchResponsePartition::default()
                .with_partition_index(index)
                .with_error_code(self.error_code);
            let found = name.clone().and_then(|name| stored.get(&(name, PartitionIndex(index))));
            match found.filter(|found| self.id == Some(found.topic_id)) {
                None => answer.with_committed_offset(-1),
                Some(found) => answer
                    .with_committed_offset(found.offset.0)
                    .with_committed_leader_epoch(found.leader_epoch.0)
                    .with_metadata(Some(text(&found.metadata))),
            }
        });
        OffsetFetchResponseTopic::default()
            .with_partitions(answers.collect())
            .with_name(text(self.name).into())
    }
}

impl Session<'_> {
    fn user_name(&self) -> Option<String> {
        self.access.user().map(|user| user.name.clone())
    }

    fn owner(&self, request: &Request) -> Owner {
        let user = self.access.user().map(|user| user.name.as_str());
        Owner::new(user, self.peer.ip(), request.client_id())
    }

    /// While a group has members it belongs to their user, so no other can inspect or stall it.
    fn group<T>(
        &self,
        asker: Owner,
        id: &str,
        work: impl FnOnce(&mut Group, Fits, tokio::time::Instant) -> Result<T, ResponseError>,
    ) -> Result<T, ResponseError> {
        self.broker.groups.with(id, asker, |group, fits, now| match group.members.values().next() {
            Some(member) if member.join.user != self.user_name() => {
                Err(ResponseError::GroupAuthorizationFailed)
            }
            _ => work(group, fits, now),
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
        let asker = self.owner(request);
        let groups = &self.broker.groups;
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
            request_len: request.frame.len(),
        };
        let id = &asked.group_id;
        let joined = match self.group(asker, id, |group, fits, now| group.join(join, fits, now)) {
            Ok(waiting) => waiting.await.map_err(|_| ResponseError::UnknownMemberId),
            Err(error) => Err(error),
        };
        let leads = joined.as_ref().is_ok_and(|joined| joined.leader == joined.member_id);
        let allowance =
            groups.replies.allow(|| if leads { groups.member_bytes(id) } else { 0 }).await;
        let error_code = code(&joined);
        let joined = joined.unwrap_or(Joined { generation: -1, ..Joined::default() });
        // If the members have changed meanwhile, the leader's SyncGroup fails and it joins again.
        let list = |group: &Group| {
            let members = group.members.iter().map(|(id, member)| {
                let instance = member.join.instance_id.as_ref().filter(|_| request.version >= 5);
                JoinGroupResponseMember::default()
                    .with_member_id(text(id))
                    .with_group_instance_id(instance.map(text))
                    .with_metadata(member.metadata(&joined.protocol).unwrap_or_default())
            });
            members.collect()
        };
        let members = leads.then(|| self.group(asker, id, |group, _, _| Ok(list(group))));
        let response = JoinGroupResponse::default()
            .with_error_code(error_code)
            .with_generation_id(joined.generation)
            .with_protocol_name(Some(text(joined.protocol)))
            .with_leader(text(joined.leader))
            .with_member_id(text(joined.member_id))
            .with_members(members.and_then(Result::ok).unwrap_or_default());
        Ok(paid_for(request.reply(&response)?, allowance))
    }

    pub(super) async fn sync_group(&self, request: &Request) -> Result<Reply> {
        let asked: SyncGroupRequest = request.body()?;
        let asker = self.owner(request);
        let assignments =
            asked.assignments.iter().map(|a| (a.member_id.as_str(), &a.assignment[..])).collect();
        let synced = match self.group(asker, &asked.group_id, |group, fits, now| {
            group.sync(&asked.member_id, asked.generation_id, &assignments, fits, now)
        }) {
            // Only the leader has much to say, and it never waits. Others would hold memory.
            Ok(mut waiting) if request.frame.len() > SMALL_FRAME => {
                waiting.try_recv().map_err(|_| ResponseError::InvalidRequest)
            }
            Ok(waiting) => waiting.await.map_err(|_| ResponseError::RebalanceInProgress),
            Err(error) => Err(error),
        };
        let assignment = || {
            synced?;
            self.group(asker, &asked.group_id, |group, _, _| {
                group.assignment(&asked.member_id, asked.generation_id).cloned()
            })
        };
        let measure = || assignment().map_or(0, |assignment| assignment.len());
        let allowance = self.broker.groups.replies.allow(measure).await;
        let assigned = assignment();
        let response = SyncGroupResponse::default()
            .with_error_code(code(&assigned))
            .with_assignment(assigned.unwrap_or_default());
        Ok(paid_for(request.reply(&response)?, allowance))
    }

    pub(super) fn heartbeat(&self, request: &Request) -> Result<Reply> {
        let HeartbeatRequest { group_id, member_id, group_instance_id, generation_id, .. } =
            request.body()?;
        let heard = self.group(self.owner(request), &group_id, |group, _, now| {
            group.heartbeat(&member_id, group_instance_id.as_deref(), generation_id, now)
        });
        request.reply(&HeartbeatResponse::default().with_error_code(code(&heard)))
    }

    pub(super) fn leave_group(&self, request: &Request) -> Result<Reply> {
        let asked: LeaveGroupRequest = request.body()?;
        let asker = self.owner(request);
        let leave = |id: &str, instance: Option<&str>| {
            code(
                &self.group(asker, &asked.group_id, |group, _, now| group.leave(id, instance, now)),
            )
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
        let asker = self.owner(request);
        let mut offsets = BTreeMap::new();
        let mut topics = Vec::new();
        for topic in &asked.topics {
            let mut answers = Vec::new();
            for p in &topic.partitions {
                let metadata = p.committed_metadata.as_deref().unwrap_or_default();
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
                offsets.extend(accepted.map(|(name, id)| {
                    let committed = Committed {
                        topic_id: id.topic_id,
                        offset: Offset(p.committed_offset),
                        leader_epoch: LeaderEpoch(p.committed_leader_epoch),
                        metadata: metadata.to_owned(),
                    };
                    ((name, id.index), committed)
                }));
            }
            topics.push(
                OffsetCommitResponseTopic::default()
                    .with_name(topic.name.clone())
                    .with_partitions(answers),
            );
        }
        let (member, instance) = (&asked.member_id, asked.group_instance_id.as_deref());
        let allowed = self.group(asker, &asked.group_id, |group, _, now| {
            group.allow_commit(member, instance, asked.generation_id_or_member_epoch, now)
        });
        let commit = || self.broker.groups.offsets.commit(&asked.group_id, asker, offsets);
        let stored = allowed.and_then(|()| stored(blocking(commit)));
        for answer in topics
            .iter_mut()
            .flat_map(|topic| &mut topic.partitions)
            .filter(|answer| answer.error_code == 0)
        {
            answer.error_code = code(&stored);
        }
        request.reply(&OffsetCommitResponse::default().with_topics(topics))
    }

    pub(super) async fn fetch_offsets(&self, request: &Request) -> Result<Reply> {
        let asked: OffsetFetchRequest = request.body()?;
        let groups = &self.broker.groups;
        let entries = asked.topics.as_ref().map(|topics| {
            topics.iter().map(|topic| 1 + topic.partition_indexes.len()).sum::<usize>()
        });
        let measure = || {
            let all = groups.offsets.bytes(&asked.group_id);
            entries.map_or(all, |entries| {
                let metadata = all.min(entries * MAX_COMMIT_METADATA);
                request.frame.len() + entries * ENTRY_BYTES + metadata
            })
        };
        loop {
            let allowance = groups.replies.allow(measure).await;
            let topics = self.look_up_topics(&asked).await?;
            // The group may have grown while the store was asked.
            if measure() <= allowance.bytes {
                let topics = groups.offsets.read(&asked.group_id, |stored| {
                    topics.into_iter().map(|topic| topic.answer(stored)).collect()
                });
                let response = OffsetFetchResponse::default().with_topics(topics);
                return Ok(paid_for(request.reply(&response)?, allowance));
            }
        }
    }

    async fn look_up_topics(&self, asked: &OffsetFetchRequest) -> Result<Vec<WantedTopic>> {
        let mut wanted = BTreeMap::<String, BTreeSet<i32>>::new();
        match &asked.topics {
            Some(topics) => topics.iter().for_each(|t| {
                wanted.entry(t.name.to_string()).or_default().extend(&t.partition_indexes)
            }),
            None => self.broker.groups.offsets.read(&asked.group_id, |stored| {
                for (topic, index) in stored.keys() {
                    wanted.entry(topic.as_str().to_owned()).or_default().insert(index.0);
                }
            }),
        }
        let mut topics = Vec::new();
        for (name, indexes) in wanted {
            let topic = self.topic(Named::Name(&name), self.broker.tiers.catalog.relaxed()).await;
            let error_code = match topic {
                Ok(_) => 0,
                // "No offset" would make the consumer reset, so the connection closes and it asks again.
                Err(ResponseError::KafkaStorageError) => {
                    return Err(crate::base::Error::unavailable("cannot look up a topic"));
                }
                Err(_) if asked.topics.is_none() => continue,
                Err(ResponseError::TopicAuthorizationFailed) => code(&topic),
                Err(_) => 0,
            };
            let id = topic.ok().map(|topic| topic.id);
            topics.push(WantedTopic { name, id, error_code, indexes });
        }
        Ok(topics)
    }

    pub(super) async fn list_groups(&self, request: &Request) -> Result<Reply> {
        let (asked, groups): (ListGroupsRequest, _) = (request.body()?, &self.broker.groups);
        let asker = self.owner(request);
        let allowance = groups.replies.allow(|| groups.listing_bytes()).await;
        let listed = groups.ids().into_iter().filter_map(|id| {
            let (state, kind) = self
                .group(asker, &id, |group, _, _| Ok((group.state(), text(group.protocol_type()))))
                .ok()?;
            let chosen = asked.states_filter.is_empty()
                || asked.states_filter.iter().any(|wanted| wanted.eq_ignore_ascii_case(state));
            chosen.then(|| {
                ListedGroup::default()
                    .with_group_id(text(id).into())
                    .with_group_state(text(state))
                    .with_protocol_type(kind)
            })
        });
        let response = ListGroupsResponse::default().with_groups(listed.collect());
        Ok(paid_for(request.reply(&response)?, allowance))
    }

    pub(super) async fn describe_groups(&self, request: &Request) -> Result<Reply> {
        let (asked, groups): (DescribeGroupsRequest, _) = (request.body()?, &self.broker.groups);
        let asker = self.owner(request);
        let ids = BTreeSet::from_iter(asked.groups);
        let measure =
            || ids.iter().map(|id| ENTRY_BYTES + id.len() + groups.member_bytes(id)).sum();
        let allowance = groups.replies.allow(measure).await;
        let described = ids.into_iter().map(|id| {
            let has_offsets = groups.offsets.bytes(&id) > 0;
            let described = self.group(asker, &id, |group, _, _| {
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
                    .with_group_state(text(if has_offsets || !group.members.is_empty() {
                        group.state()
                    } else {
                        "Dead"
                    }))
                    .with_protocol_type(text(group.protocol_type()))
                    .with_protocol_data(text(&group.protocol))
                    .with_members(members.collect()))
            });
            described
                .unwrap_or_else(|error| DescribedGroup::default().with_error_code(error.code()))
                .with_group_id(id)
        });
        let response = DescribeGroupsResponse::default().with_groups(described.collect());
        Ok(paid_for(request.reply(&response)?, allowance))
    }

    pub(super) fn delete_groups(&self, request: &Request) -> Result<Reply> {
        let groups = &self.broker.groups;
        let asker = self.owner(request);
        let results = request.body::<DeleteGroupsRequest>()?.groups_names.into_iter().map(|id| {
            let active = self.group(asker, &id, |group, _, _| Ok(!group.members.is_empty()));
            let allowed = active.and_then(|active| {
                groups.offsets.read(&id, |stored| match stored {
                    _ if active => Err(ResponseError::NonEmptyGroup),
                    _ if stored.is_empty() => Err(ResponseError::GroupIdNotFound),
                    _ if stored.keys().any(|(topic, _)| !self.access.may_read(topic.as_str())) => {
                        Err(ResponseError::GroupAuthorizationFailed)
                    }
                    _ => Ok(()),
                })
            });
            let deleted =
                allowed.and_then(|()| stored(blocking(|| groups.offsets.delete(&id, asker))));
            DeletableGroupResult::default().with_group_id(id).with_error_code(code(&deleted))
        });
        request.reply(&DeleteGroupsResponse::default().with_results(results.collect()))
    }
}

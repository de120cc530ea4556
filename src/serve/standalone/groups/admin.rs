//! ListGroups, DescribeGroups and DeleteGroups.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse,
    ListGroupsRequest, ListGroupsResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::{ENTRY_BYTES, or_coordinator_error, with_reservation};
use crate::base::{Result, blocking};
use crate::protocol::{Reply, Request, text};
use crate::serve::standalone::{StandaloneSession, code};

impl StandaloneSession<'_> {
    pub async fn list_groups(&self, request: &Request) -> Result<Reply> {
        let asked: ListGroupsRequest = request.body()?;
        let groups = &self.server.groups;
        let requester = self.requester(request);
        let reservation = groups.replies.reserve(|| groups.listing_bytes()).await;
        let listed = groups.ids().into_iter().filter_map(|id| {
            let (state, protocol_type, kind) = self
                .with_group(requester, &id, |group, _, _| {
                    let kind = if group.has_consumer_protocol() { "consumer" } else { "classic" };
                    Ok((group.state(), text(group.classic.protocol_type()), kind))
                })
                .ok()?;
            let passes = |filter: &[StrBytes], value| {
                filter.is_empty() || filter.iter().any(|wanted| wanted.eq_ignore_ascii_case(value))
            };
            let chosen = passes(&asked.states_filter, state) && passes(&asked.types_filter, kind);
            chosen.then(|| {
                ListedGroup::default()
                    .with_group_id(text(id).into())
                    .with_group_state(text(state))
                    .with_protocol_type(protocol_type)
                    .with_group_type(text(kind))
            })
        });
        let response = ListGroupsResponse::default().with_groups(listed.collect());
        Ok(with_reservation(request.reply(&response)?, reservation))
    }

    pub async fn describe_groups(&self, request: &Request) -> Result<Reply> {
        let asked: DescribeGroupsRequest = request.body()?;
        let groups = &self.server.groups;
        let requester = self.requester(request);
        let ids = BTreeSet::from_iter(asked.groups);
        let measure =
            || ids.iter().map(|id| ENTRY_BYTES + id.len() + groups.member_bytes(id)).sum();
        let reservation = groups.replies.reserve(measure).await;
        let described = ids.into_iter().map(|id| {
            let has_offsets = groups.offsets.bytes(&id) > 0;
            let described = self.with_group(requester, &id, |group, _, _| {
                // As on a broker, a group of the other protocol shows here as one that does not exist.
                let exists = !group.has_consumer_protocol() && (has_offsets || !group.is_empty());
                let group = &group.classic;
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
                    .with_group_state(text(if exists { group.state() } else { "Dead" }))
                    .with_protocol_type(text(group.protocol_type()))
                    .with_protocol_data(text(&group.protocol))
                    .with_members(members.collect()))
            });
            described
                .unwrap_or_else(|error| DescribedGroup::default().with_error_code(error.code()))
                .with_group_id(id)
        });
        let response = DescribeGroupsResponse::default().with_groups(described.collect());
        Ok(with_reservation(request.reply(&response)?, reservation))
    }

    pub fn delete_groups(&self, request: &Request) -> Result<Reply> {
        let groups = &self.server.groups;
        let requester = self.requester(request);
        let results = request.body::<DeleteGroupsRequest>()?.groups_names.into_iter().map(|id| {
            let active = self.with_group(requester, &id, |group, _, _| Ok(!group.is_empty()));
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
            let deleted = allowed.and_then(|()| {
                or_coordinator_error(blocking(|| groups.offsets.delete(&id, requester)))
            });
            DeletableGroupResult::default().with_group_id(id).with_error_code(code(&deleted))
        });
        request.reply(&DeleteGroupsResponse::default().with_results(results.collect()))
    }
}

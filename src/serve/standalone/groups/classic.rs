//! The classic protocol: JoinGroup, SyncGroup, Heartbeat and LeaveGroup.

use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    HeartbeatRequest, HeartbeatResponse, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest,
    LeaveGroupResponse, SyncGroupRequest, SyncGroupResponse,
};

use super::with_reservation;
use crate::base::Result;
use crate::protocol::{Reply, Request, SMALL_FRAME, text};
use crate::serve::groups::{ClassicGroup, JoinRequest, JoinResult};
use crate::serve::standalone::{StandaloneSession, code};

fn millis(value: i32) -> Duration {
    Duration::from_millis(value.max(0) as u64)
}

impl StandaloneSession<'_> {
    pub async fn join_group(&self, request: &Request) -> Result<Reply> {
        let asked: JoinGroupRequest = request.body()?;
        let requester = self.requester(request);
        let groups = &self.server.groups;
        let join = JoinRequest {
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
        let joined = match self
            .with_classic_group(requester, id, |group, fits, now| group.join(join, fits, now))
        {
            Ok(waiting) => waiting.await.map_err(|_| ResponseError::UnknownMemberId),
            Err(error) => Err(error),
        };
        let is_leader = joined.as_ref().is_ok_and(|joined| joined.leader == joined.member_id);
        let reservation =
            groups.replies.reserve(|| if is_leader { groups.member_bytes(id) } else { 0 }).await;
        let error_code = code(&joined);
        let joined = joined.unwrap_or(JoinResult { generation: -1, ..JoinResult::default() });
        // If the members have changed meanwhile, the leader's SyncGroup fails and it joins again.
        let list = |group: &ClassicGroup| {
            let members = group.members.iter().map(|(id, member)| {
                let instance = member.join.instance_id.as_ref().filter(|_| request.version >= 5);
                JoinGroupResponseMember::default()
                    .with_member_id(text(id))
                    .with_group_instance_id(instance.map(text))
                    .with_metadata(member.metadata(&joined.protocol).unwrap_or_default())
            });
            members.collect()
        };
        let members = is_leader
            .then(|| self.with_classic_group(requester, id, |group, _, _| Ok(list(group))));
        let response = JoinGroupResponse::default()
            .with_error_code(error_code)
            .with_generation_id(joined.generation)
            .with_protocol_name(Some(text(joined.protocol)))
            .with_leader(text(joined.leader))
            .with_member_id(text(joined.member_id))
            .with_members(members.and_then(Result::ok).unwrap_or_default());
        Ok(with_reservation(request.reply(&response)?, reservation))
    }

    pub async fn sync_group(&self, request: &Request) -> Result<Reply> {
        let asked: SyncGroupRequest = request.body()?;
        let requester = self.requester(request);
        let assignments =
            asked.assignments.iter().map(|a| (a.member_id.as_str(), &a.assignment[..])).collect();
        let synced =
            match self.with_classic_group(requester, &asked.group_id, |group, fits, now| {
                group.sync(&asked.member_id, asked.generation_id, &assignments, fits, now)
            }) {
                // Only the leader sends a large request, and the leader never has to wait. Any other
                // large request is refused, since it would hold its memory while it waits.
                Ok(mut waiting) if request.frame.len() > SMALL_FRAME => {
                    waiting.try_recv().map_err(|_| ResponseError::InvalidRequest)
                }
                Ok(waiting) => waiting.await.map_err(|_| ResponseError::RebalanceInProgress),
                Err(error) => Err(error),
            };
        let assignment = || {
            synced?;
            self.with_classic_group(requester, &asked.group_id, |group, _, _| {
                group.assignment(&asked.member_id, asked.generation_id).cloned()
            })
        };
        let measure = || assignment().map_or(0, |assignment| assignment.len());
        let reservation = self.server.groups.replies.reserve(measure).await;
        let assigned = assignment();
        let response = SyncGroupResponse::default()
            .with_error_code(code(&assigned))
            .with_assignment(assigned.unwrap_or_default());
        Ok(with_reservation(request.reply(&response)?, reservation))
    }

    pub fn heartbeat(&self, request: &Request) -> Result<Reply> {
        let HeartbeatRequest { group_id, member_id, group_instance_id, generation_id, .. } =
            request.body()?;
        let result =
            self.with_classic_group(self.requester(request), &group_id, |group, _, now| {
                group.heartbeat(&member_id, group_instance_id.as_deref(), generation_id, now)
            });
        request.reply(&HeartbeatResponse::default().with_error_code(code(&result)))
    }

    pub fn leave_group(&self, request: &Request) -> Result<Reply> {
        let asked: LeaveGroupRequest = request.body()?;
        let requester = self.requester(request);
        let leave = |id: &str, instance: Option<&str>| {
            code(&self.with_group(requester, &asked.group_id, |group, _, now| {
                group.leave(id, instance, now)
            }))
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
}

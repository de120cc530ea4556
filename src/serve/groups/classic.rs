//! A group under the classic protocol. All members join, the leader among them assigns, and all sync.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::{MAX_MEMBERS, MAX_STRING_LEN, QuotaCheck};
use crate::base::unpredictable_uuid;

const MAX_PROTOCOLS: usize = 32;
const MAX_METADATA_BYTES: usize = 1 << 20;
/// The bytes that a member and a protocol take beside their names and metadata.
const MEMBER_OVERHEAD: usize = 1024;
const PROTOCOL_OVERHEAD: usize = 128;

/// A member's JoinGroup request, and who sent it.
pub struct JoinRequest {
    /// Empty for a new member.
    pub member_id: String,
    pub instance_id: Option<String>,
    pub user: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub protocol_type: String,
    /// In order of preference, each with its metadata.
    pub protocols: Vec<(String, Bytes)>,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    /// The request stays in memory while the member waits for the others.
    pub request_len: usize,
}

impl JoinRequest {
    fn names(&self) -> impl Iterator<Item = &String> {
        let protocols = self.protocols.iter().map(|(name, _)| name);
        [&self.client_id, &self.protocol_type].into_iter().chain(&self.instance_id).chain(protocols)
    }

    fn bytes(&self) -> usize {
        let names: usize = self.names().map(String::len).sum();
        let metadata: usize =
            self.protocols.iter().map(|(_, metadata)| PROTOCOL_OVERHEAD + metadata.len()).sum();
        // The member id is stored twice: here, and as a key of `ClassicGroup::members`.
        MEMBER_OVERHEAD + 2 * self.member_id.len() + self.request_len.max(names + metadata)
    }
}

/// What a member is told when every member has joined.
#[derive(Default)]
pub struct JoinResult {
    pub member_id: String,
    pub generation: i32,
    pub protocol: String,
    pub leader: String,
}

pub struct Member {
    pub join: JoinRequest,
    pub assignment: Bytes,
    seen_at: Instant,
    /// Set while the member waits for its JoinGroup response.
    joining: Option<oneshot::Sender<JoinResult>>,
    /// Set while the member waits for its SyncGroup response.
    syncing: Option<oneshot::Sender<()>>,
}

impl Member {
    fn bytes(&self) -> usize {
        self.join.bytes() + self.assignment.len()
    }

    pub fn metadata(&self, protocol: &str) -> Option<Bytes> {
        self.join
            .protocols
            .iter()
            .find(|(name, _)| name == protocol)
            .map(|(_, metadata)| metadata.clone())
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum RebalancePhase {
    #[default]
    Stable,
    /// Members that have not joined by this deadline are removed.
    Joining(Instant),
    /// A leader that has not sent assignments by this deadline is removed.
    Syncing(Instant),
}

/// One consumer group. A waiting member whose channel is dropped must join again.
///
/// The channels carry no metadata or assignments, which a waiting request would keep in memory
/// after the group has freed them.
#[derive(Default)]
pub struct ClassicGroup {
    pub members: BTreeMap<String, Box<Member>>,
    pub protocol: String,
    generation: i32,
    leader: String,
    phase: RebalancePhase,
    bytes: usize,
}

impl ClassicGroup {
    /// The memory that its members take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn protocol_type(&self) -> &str {
        self.members.values().next().map_or("consumer", |member| &member.join.protocol_type)
    }

    pub fn state(&self) -> &'static str {
        match self.phase {
            _ if self.members.is_empty() => "Empty",
            RebalancePhase::Stable => "Stable",
            RebalancePhase::Joining(_) => "PreparingRebalance",
            RebalancePhase::Syncing(_) => "CompletingRebalance",
        }
    }

    /// Adds or replaces a member, and starts a rebalance. The receiver gets its result when the new
    /// generation begins.
    pub fn join(
        &mut self,
        mut join: JoinRequest,
        fits: QuotaCheck,
        now: Instant,
    ) -> Result<oneshot::Receiver<JoinResult>, ResponseError> {
        if join.protocols.len() > MAX_PROTOCOLS
            || join.names().any(|name| name.len() > MAX_STRING_LEN)
        {
            return Err(ResponseError::InvalidRequest);
        }
        let same_instance = |member: &Member| {
            join.instance_id.is_some() && member.join.instance_id == join.instance_id
        };
        let others = || {
            self.members
                .iter()
                .filter(|(id, m)| **id != join.member_id && !same_instance(m))
                .map(|(_, m)| m)
        };
        let has_common_protocol = join
            .protocols
            .iter()
            .any(|(name, _)| others().all(|other| other.metadata(name).is_some()));
        let metadata_bytes: usize =
            join.protocols.iter().map(|(name, metadata)| name.len() + metadata.len()).sum();
        if !(Duration::from_secs(1)..=Duration::from_secs(1800)).contains(&join.session_timeout) {
            return Err(ResponseError::InvalidSessionTimeout);
        } else if !join.member_id.is_empty() && !self.members.contains_key(&join.member_id) {
            return Err(self.unknown_member_error(join.instance_id.as_deref()));
        } else if !has_common_protocol
            || others().any(|other| other.join.protocol_type != join.protocol_type)
        {
            return Err(ResponseError::InconsistentGroupProtocol);
        } else if others().count() >= MAX_MEMBERS {
            return Err(ResponseError::GroupMaxSizeReached);
        } else if metadata_bytes > MAX_METADATA_BYTES {
            return Err(ResponseError::InvalidRequest);
        }
        let others_bytes: usize = others().map(|other| other.bytes()).sum();
        if join.member_id.is_empty() {
            join.member_id = format!("{:.200}-{}", join.client_id, unpredictable_uuid());
        }
        if !fits(others_bytes + join.bytes()) {
            return Err(ResponseError::CoordinatorNotAvailable);
        }
        self.bytes = others_bytes + join.bytes();
        self.members.retain(|_, member| !same_instance(member));
        let (sender, receiver) = oneshot::channel();
        let member = Member {
            join,
            assignment: Bytes::new(),
            seen_at: now,
            joining: Some(sender),
            syncing: None,
        };
        self.members.insert(member.join.member_id.clone(), Box::new(member));
        self.rebalance(now);
        Ok(receiver)
    }

    /// The error for an unknown member id. A static member that another process has replaced is
    /// fenced, so that it stops and does not join again.
    fn unknown_member_error(&self, instance_id: Option<&str>) -> ResponseError {
        let replaced = instance_id.is_some()
            && self.members.values().any(|m| m.join.instance_id.as_deref() == instance_id);
        if replaced { ResponseError::FencedInstanceId } else { ResponseError::UnknownMemberId }
    }

    fn deadline(&self, now: Instant) -> Instant {
        now + self
            .members
            .values()
            .map(|member| member.join.rebalance_timeout)
            .max()
            .unwrap_or_default()
    }

    fn rebalance(&mut self, now: Instant) {
        if !matches!(self.phase, RebalancePhase::Joining(_)) {
            self.phase = RebalancePhase::Joining(self.deadline(now));
            self.members.values_mut().for_each(|member| member.syncing = None);
        }
        if self.members.values().all(|member| member.joining.is_some()) {
            self.begin_generation(now);
        }
    }

    fn begin_generation(&mut self, now: Instant) {
        let Some(leader) = self.members.get(&self.leader).or(self.members.values().next()) else {
            return;
        };
        let mut preferred = leader.join.protocols.iter().map(|(name, _)| name);
        let protocol = preferred
            .find(|name| self.members.values().all(|member| member.metadata(name).is_some()));
        self.leader = leader.join.member_id.clone();
        self.protocol = protocol.cloned().unwrap_or_default();
        self.generation = self.generation.wrapping_add(1) & i32::MAX;
        self.phase = RebalancePhase::Syncing(self.deadline(now));
        for (id, member) in &mut self.members {
            let protocol = self.protocol.clone();
            let leader = self.leader.clone();
            member.seen_at = now;
            let joined =
                JoinResult { member_id: id.clone(), generation: self.generation, protocol, leader };
            member.joining.take().map(|waiter| waiter.send(joined));
        }
    }

    /// Checks a request's member id and generation, and renews the member's session.
    fn check_member(
        &mut self,
        id: &str,
        instance_id: Option<&str>,
        generation: i32,
        now: Instant,
    ) -> Result<(), ResponseError> {
        let unknown = self.unknown_member_error(instance_id);
        self.members.get_mut(id).ok_or(unknown)?.seen_at = now;
        if generation == self.generation { Ok(()) } else { Err(ResponseError::IllegalGeneration) }
    }

    pub fn heartbeat(
        &mut self,
        id: &str,
        instance_id: Option<&str>,
        generation: i32,
        now: Instant,
    ) -> Result<(), ResponseError> {
        self.check_member(id, instance_id, generation, now)?;
        if matches!(self.phase, RebalancePhase::Joining(_)) {
            Err(ResponseError::RebalanceInProgress)
        } else {
            Ok(())
        }
    }

    /// The receiver fires once the leader has sent the assignments.
    pub fn sync(
        &mut self,
        id: &str,
        generation: i32,
        assignments: &BTreeMap<&str, &[u8]>,
        fits: QuotaCheck,
        now: Instant,
    ) -> Result<oneshot::Receiver<()>, ResponseError> {
        self.heartbeat(id, None, generation, now)?;
        if self.phase != RebalancePhase::Stable && id == self.leader {
            self.assign(assignments, fits, now)?;
        }
        let (sender, receiver) = oneshot::channel();
        self.members.entry(id.to_owned()).and_modify(|member| member.syncing = Some(sender));
        for member in self.members.values_mut().filter(|_| self.phase == RebalancePhase::Stable) {
            member.syncing.take().map(|waiter| waiter.send(()));
        }
        Ok(receiver)
    }

    fn assign(
        &mut self,
        assignments: &BTreeMap<&str, &[u8]>,
        fits: QuotaCheck,
        now: Instant,
    ) -> Result<(), ResponseError> {
        let assigned = |id: &str| assignments.get(id).copied().unwrap_or_default();
        let bytes =
            self.members.iter().map(|(id, member)| member.join.bytes() + assigned(id).len()).sum();
        if !fits(bytes) {
            return Err(ResponseError::CoordinatorNotAvailable);
        }
        self.bytes = bytes;
        self.phase = RebalancePhase::Stable;
        for (id, member) in &mut self.members {
            member.assignment = Bytes::copy_from_slice(assigned(id));
            member.seen_at = now;
        }
        Ok(())
    }

    /// What a member was assigned in a generation, unless it has joined again since.
    pub fn assignment(&self, id: &str, generation: i32) -> Result<&Bytes, ResponseError> {
        let member = self.members.get(id).filter(|member| member.joining.is_none());
        let member = member.filter(|_| generation == self.generation);
        member.map(|member| &member.assignment).ok_or(ResponseError::RebalanceInProgress)
    }

    /// A client that assigns its own partitions may commit only while the group has no members.
    pub fn allow_commit(
        &mut self,
        id: &str,
        instance_id: Option<&str>,
        generation: i32,
        now: Instant,
    ) -> Result<(), ResponseError> {
        if generation < 0 && self.members.is_empty() {
            return Ok(());
        }
        self.check_member(id, instance_id, generation, now)?;
        if matches!(self.phase, RebalancePhase::Syncing(_)) {
            Err(ResponseError::RebalanceInProgress)
        } else {
            Ok(())
        }
    }

    pub fn leave(
        &mut self,
        id: &str,
        instance_id: Option<&str>,
        now: Instant,
    ) -> Result<(), ResponseError> {
        let is_leaving = |known: &str, m: &Member| {
            known == id
                || (id.is_empty()
                    && instance_id.is_some()
                    && m.join.instance_id.as_deref() == instance_id)
        };
        self.remove(is_leaving, now).then_some(()).ok_or(ResponseError::UnknownMemberId)
    }

    /// Removes members whose session or rebalance deadline has passed.
    pub fn expire_members(&mut self, now: Instant) {
        let phase = self.phase;
        let leader = self.leader.clone();
        let has_timed_out = |id: &str, member: &Member| match phase {
            _ if member.joining.is_some() || member.syncing.is_some() => false,
            RebalancePhase::Joining(deadline) if now >= deadline => true,
            RebalancePhase::Syncing(deadline) if now >= deadline && id == leader => true,
            _ => now - member.seen_at > member.join.session_timeout,
        };
        self.remove(has_timed_out, now);
    }

    /// Removes the matching members and starts a rebalance. Returns whether any matched.
    fn remove(&mut self, should_remove: impl Fn(&str, &Member) -> bool, now: Instant) -> bool {
        let removed =
            self.members.extract_if(.., |id, member| should_remove(id, member)).count() > 0;
        if removed {
            self.bytes = self.members.values().map(|member| member.bytes()).sum();
            self.rebalance(now);
        }
        removed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(id: &str, instance: Option<&str>, protocol: &str) -> JoinRequest {
        JoinRequest {
            member_id: id.into(),
            instance_id: instance.map(Into::into),
            user: None,
            client_id: "c".into(),
            client_host: String::new(),
            protocol_type: "consumer".into(),
            protocols: vec![(protocol.into(), Bytes::new())],
            session_timeout: Duration::from_secs(10),
            rebalance_timeout: Duration::from_secs(60),
            request_len: 0,
        }
    }

    const ALWAYS_FITS: QuotaCheck = &|_| true;

    fn with_one_member(instance: Option<&str>, now: Instant) -> (ClassicGroup, String) {
        let mut group = ClassicGroup::default();
        let id = group
            .join(member("", instance, "range"), ALWAYS_FITS, now)
            .unwrap()
            .try_recv()
            .unwrap()
            .member_id;
        let mut synced =
            group.sync(&id, 1, &[(&*id, &b"all"[..])].into(), ALWAYS_FITS, now).unwrap();
        synced.try_recv().unwrap();
        assert_eq!(group.assignment(&id, 1).unwrap(), "all");
        (group, id)
    }

    #[test]
    fn a_member_that_goes_silent_or_never_rejoins_is_dropped() {
        for (heartbeats, seconds) in [(false, 11), (true, 60)] {
            let start = Instant::now();
            let (mut group, first) = with_one_member(None, start);
            let mut second = group.join(member("", None, "range"), ALWAYS_FITS, start).unwrap();
            for elapsed in 1..=seconds {
                assert!(second.try_recv().is_err(), "at {elapsed} s");
                let now = start + Duration::from_secs(elapsed);
                assert!(
                    !heartbeats
                        || group.heartbeat(&first, None, 1, now)
                            == Err(ResponseError::RebalanceInProgress)
                );
                group.expire_members(now);
            }
            let joined = second.try_recv().unwrap();
            assert_eq!(Vec::from_iter(group.members.keys()), [&joined.leader]);
            assert_eq!(joined.leader, joined.member_id);
            assert_eq!(
                group.allow_commit(&first, None, 1, start),
                Err(ResponseError::UnknownMemberId)
            );
        }
    }

    #[test]
    fn outsiders_and_old_generations_are_refused() {
        let now = Instant::now();
        let (mut group, old) = with_one_member(Some("pod-1"), now);
        assert_eq!(
            group.join(member("", None, "sticky"), ALWAYS_FITS, now).err(),
            Some(ResponseError::InconsistentGroupProtocol)
        );
        assert_eq!(group.allow_commit("", None, -1, now), Err(ResponseError::UnknownMemberId));
        assert_eq!(group.allow_commit(&old, None, 0, now), Err(ResponseError::IllegalGeneration));
        assert_eq!(
            group
                .join(member("", Some("pod-1"), "range"), ALWAYS_FITS, now)
                .unwrap()
                .try_recv()
                .unwrap()
                .generation,
            2
        );
        assert_eq!(
            group.heartbeat(&old, Some("pod-1"), 1, now),
            Err(ResponseError::FencedInstanceId)
        );
    }

    #[test]
    fn a_join_or_assignment_over_the_quota_changes_nothing() {
        let now = Instant::now();
        let (mut group, id) = with_one_member(None, now);
        let held = group.bytes();
        let no_growth: QuotaCheck = &|bytes| bytes <= held;
        let full = Some(ResponseError::CoordinatorNotAvailable);
        assert_eq!(group.join(member("", None, "range"), no_growth, now).err(), full);
        assert_eq!(group.state(), "Stable");

        group.join(member(&id, None, "range"), no_growth, now).unwrap();
        let mut assign =
            |bytes: &[u8]| group.sync(&id, 2, &[(&*id, bytes)].into(), no_growth, now).err();
        assert_eq!([assign(b"more"), assign(b"all")], [full, None]);
        assert_eq!(group.bytes(), held);
        group.leave(&id, None, now).unwrap();
        assert_eq!(group.bytes(), 0);
    }
}

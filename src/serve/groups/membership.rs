//! One group's rebalances. All members join, the leader among them assigns, and all sync.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::MAX_STRING_LEN;
use crate::base::unpredictable_uuid;

const MAX_MEMBERS: usize = 1000;
const MAX_PROTOCOLS: usize = 32;
const MAX_METADATA_BYTES: usize = 1 << 20;
/// What a member and a protocol take beside their names and metadata.
const MEMBER_OVERHEAD: usize = 1024;
const PROTOCOL_OVERHEAD: usize = 128;

/// Says whether the group's members may come to hold this many bytes.
pub type Fits<'a> = &'a dyn Fn(usize) -> bool;

pub struct Join {
    /// Empty for a new member.
    pub member_id: String,
    pub instance_id: Option<String>,
    pub user: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub protocol_type: String,
    /// By preference, each with its metadata.
    pub protocols: Vec<(String, Bytes)>,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    /// The request stays in memory while the member waits for the others.
    pub request_len: usize,
}

impl Join {
    fn names(&self) -> impl Iterator<Item = &String> {
        let protocols = self.protocols.iter().map(|(name, _)| name);
        [&self.client_id, &self.protocol_type].into_iter().chain(&self.instance_id).chain(protocols)
    }

    fn bytes(&self) -> usize {
        let names: usize = self.names().map(String::len).sum();
        let metadata: usize =
            self.protocols.iter().map(|(_, metadata)| PROTOCOL_OVERHEAD + metadata.len()).sum();
        // The id is a key too.
        MEMBER_OVERHEAD + 2 * self.member_id.len() + self.request_len.max(names + metadata)
    }
}

#[derive(Default)]
pub struct Joined {
    pub member_id: String,
    pub generation: i32,
    pub protocol: String,
    pub leader: String,
}

pub struct Member {
    pub join: Join,
    pub assignment: Bytes,
    seen_at: Instant,
    joining: Option<oneshot::Sender<Joined>>,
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
enum Phase {
    #[default]
    Stable,
    /// Members that have not joined by then are dropped.
    Joining(Instant),
    /// A leader that has not assigned by then is dropped.
    Syncing(Instant),
}

/// A waiter whose sender is dropped must join again. Waiters are not sent metadata or assignments,
/// which they would keep in memory after the group has let go of them.
#[derive(Default)]
pub struct Group {
    pub members: BTreeMap<String, Box<Member>>,
    pub protocol: String,
    generation: i32,
    leader: String,
    phase: Phase,
    bytes: usize,
}

impl Group {
    /// What its members hold.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn protocol_type(&self) -> &str {
        self.members.values().next().map_or("consumer", |member| &member.join.protocol_type)
    }

    pub fn state(&self) -> &'static str {
        match self.phase {
            _ if self.members.is_empty() => "Empty",
            Phase::Stable => "Stable",
            Phase::Joining(_) => "PreparingRebalance",
            Phase::Syncing(_) => "CompletingRebalance",
        }
    }

    pub fn join(
        &mut self,
        mut join: Join,
        fits: Fits,
        now: Instant,
    ) -> Result<oneshot::Receiver<Joined>, ResponseError> {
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
        let shared = join
            .protocols
            .iter()
            .any(|(name, _)| others().all(|other| other.metadata(name).is_some()));
        if !(Duration::from_secs(1)..=Duration::from_secs(1800)).contains(&join.session_timeout) {
            return Err(ResponseError::InvalidSessionTimeout);
        } else if !join.member_id.is_empty() && !self.members.contains_key(&join.member_id) {
            return Err(self.stranger(join.instance_id.as_deref()));
        } else if !shared || others().any(|other| other.join.protocol_type != join.protocol_type) {
            return Err(ResponseError::InconsistentGroupProtocol);
        } else if others().count() >= MAX_MEMBERS {
            return Err(ResponseError::GroupMaxSizeReached);
        } else if join
            .protocols
            .iter()
            .map(|(name, metadata)| name.len() + metadata.len())
            .sum::<usize>()
            > MAX_METADATA_BYTES
        {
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

    /// A static member that another process has replaced must stop, not join again.
    fn stranger(&self, instance_id: Option<&str>) -> ResponseError {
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
        if !matches!(self.phase, Phase::Joining(_)) {
            self.phase = Phase::Joining(self.deadline(now));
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
        let mut offered = leader.join.protocols.iter().map(|(name, _)| name);
        let protocol = offered
            .find(|name| self.members.values().all(|member| member.metadata(name).is_some()));
        (self.leader, self.protocol) =
            (leader.join.member_id.clone(), protocol.cloned().unwrap_or_default());
        (self.generation, self.phase) =
            (self.generation.wrapping_add(1) & i32::MAX, Phase::Syncing(self.deadline(now)));
        for (id, member) in &mut self.members {
            let (protocol, leader) = (self.protocol.clone(), self.leader.clone());
            member.seen_at = now;
            let joined =
                Joined { member_id: id.clone(), generation: self.generation, protocol, leader };
            member.joining.take().map(|waiter| waiter.send(joined));
        }
    }

    /// Checks who is speaking, and counts it as a sign of life.
    fn hear(
        &mut self,
        id: &str,
        instance_id: Option<&str>,
        generation: i32,
        now: Instant,
    ) -> Result<(), ResponseError> {
        let stranger = self.stranger(instance_id);
        self.members.get_mut(id).ok_or(stranger)?.seen_at = now;
        if generation == self.generation { Ok(()) } else { Err(ResponseError::IllegalGeneration) }
    }

    pub fn heartbeat(
        &mut self,
        id: &str,
        instance_id: Option<&str>,
        generation: i32,
        now: Instant,
    ) -> Result<(), ResponseError> {
        self.hear(id, instance_id, generation, now)?;
        if matches!(self.phase, Phase::Joining(_)) {
            Err(ResponseError::RebalanceInProgress)
        } else {
            Ok(())
        }
    }

    pub fn sync(
        &mut self,
        id: &str,
        generation: i32,
        assignments: &BTreeMap<&str, &[u8]>,
        fits: Fits,
        now: Instant,
    ) -> Result<oneshot::Receiver<()>, ResponseError> {
        self.heartbeat(id, None, generation, now)?;
        if self.phase != Phase::Stable && id == self.leader {
            self.assign(assignments, fits, now)?;
        }
        let (sender, receiver) = oneshot::channel();
        self.members.entry(id.to_owned()).and_modify(|member| member.syncing = Some(sender));
        for member in self.members.values_mut().filter(|_| self.phase == Phase::Stable) {
            member.syncing.take().map(|waiter| waiter.send(()));
        }
        Ok(receiver)
    }

    fn assign(
        &mut self,
        assignments: &BTreeMap<&str, &[u8]>,
        fits: Fits,
        now: Instant,
    ) -> Result<(), ResponseError> {
        let assigned = |id: &str| assignments.get(id).copied().unwrap_or_default();
        let bytes =
            self.members.iter().map(|(id, member)| member.join.bytes() + assigned(id).len()).sum();
        if !fits(bytes) {
            return Err(ResponseError::CoordinatorNotAvailable);
        }
        self.bytes = bytes;
        self.phase = Phase::Stable;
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
        self.hear(id, instance_id, generation, now)?;
        if matches!(self.phase, Phase::Syncing(_)) {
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
        let named = |known: &str, m: &Member| {
            known == id
                || (id.is_empty()
                    && instance_id.is_some()
                    && m.join.instance_id.as_deref() == instance_id)
        };
        self.remove(named, now).then_some(()).ok_or(ResponseError::UnknownMemberId)
    }

    pub fn tick(&mut self, now: Instant) {
        let (phase, leader) = (self.phase, self.leader.clone());
        let late = |id: &str, member: &Member| match phase {
            _ if member.joining.is_some() || member.syncing.is_some() => false,
            Phase::Joining(deadline) if now >= deadline => true,
            Phase::Syncing(deadline) if now >= deadline && id == leader => true,
            _ => now - member.seen_at > member.join.session_timeout,
        };
        self.remove(late, now);
    }

    fn remove(&mut self, goes: impl Fn(&str, &Member) -> bool, now: Instant) -> bool {
        let removed = self.members.extract_if(.., |id, member| goes(id, member)).count() > 0;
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

    fn member(id: &str, instance: Option<&str>, protocol: &str) -> Join {
        Join {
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

    const ANY: Fits = &|_| true;

    fn with_one_member(instance: Option<&str>, now: Instant) -> (Group, String) {
        let mut group = Group::default();
        let id = group
            .join(member("", instance, "range"), ANY, now)
            .unwrap()
            .try_recv()
            .unwrap()
            .member_id;
        let mut synced = group.sync(&id, 1, &[(&*id, &b"all"[..])].into(), ANY, now).unwrap();
        synced.try_recv().unwrap();
        assert_eq!(group.assignment(&id, 1).unwrap(), "all");
        (group, id)
    }

    #[test]
    fn a_member_that_goes_silent_or_never_rejoins_is_dropped() {
        for (heartbeats, seconds) in [(false, 11), (true, 60)] {
            let start = Instant::now();
            let (mut group, first) = with_one_member(None, start);
            let mut second = group.join(member("", None, "range"), ANY, start).unwrap();
            for elapsed in 1..=seconds {
                assert!(second.try_recv().is_err(), "at {elapsed} s");
                let now = start + Duration::from_secs(elapsed);
                assert!(
                    !heartbeats
                        || group.heartbeat(&first, None, 1, now)
                            == Err(ResponseError::RebalanceInProgress)
                );
                group.tick(now);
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
            group.join(member("", None, "sticky"), ANY, now).err(),
            Some(ResponseError::InconsistentGroupProtocol)
        );
        assert_eq!(group.allow_commit("", None, -1, now), Err(ResponseError::UnknownMemberId));
        assert_eq!(group.allow_commit(&old, None, 0, now), Err(ResponseError::IllegalGeneration));
        assert_eq!(
            group
                .join(member("", Some("pod-1"), "range"), ANY, now)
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
    fn what_does_not_fit_changes_nothing() {
        let now = Instant::now();
        let (mut group, id) = with_one_member(None, now);
        let held = group.bytes();
        let no_growth: Fits = &|bytes| bytes <= held;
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

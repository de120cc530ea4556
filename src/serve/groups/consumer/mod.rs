//! A group under the consumer protocol (KIP-848). The coordinator computes each member's *target*, and
//! leads each there by its heartbeats: first it revokes, and then it gets what others have revoked.
//! So no partition ever has two owners, and nobody waits for the whole group.

mod assignors;
mod subscription;

use std::collections::BTreeMap;
use std::time::Duration;

use kafka_protocol::ResponseError;
use tokio::time::Instant;

use assignors::Subscriber;
pub use assignors::{Assignor, Partitions};
pub use subscription::{SubscribedTopics, Subscription};

use super::{MAX_MEMBERS, QuotaCheck};

/// A broker's default.
const SESSION_TIMEOUT: Duration = Duration::from_secs(45);
pub const JOIN_EPOCH: i32 = 0;
const LEAVE_EPOCH: i32 = -1;
/// A static member leaves with this, and its partitions wait for its next process.
const AWAY_EPOCH: i32 = -2;
/// The bytes that a member and a partition take, beside any names.
const MEMBER_OVERHEAD: usize = 1024;
const PARTITION_BYTES: usize = 128;

/// Who sends a member's heartbeats.
#[derive(Clone, Default)]
pub struct MemberClient {
    pub user: Option<String>,
    pub client_id: String,
    pub client_host: String,
}

/// A ConsumerGroupHeartbeat request. An absent field has not changed.
#[derive(Clone, Default)]
pub struct Heartbeat {
    pub member_id: String,
    pub epoch: i32,
    pub instance_id: Option<String>,
    pub client: MemberClient,
    pub rebalance_timeout: Option<Duration>,
    pub assignor: Option<Assignor>,
    pub subscription: Option<Subscription>,
    pub owned: Option<Partitions>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct HeartbeatReply {
    pub epoch: i32,
    /// Absent if the member is known to have it.
    pub assignment: Option<Partitions>,
}

#[derive(Default)]
pub struct Member {
    pub instance_id: Option<String>,
    pub client: MemberClient,
    pub subscription: Subscription,
    pub epoch: i32,
    pub assigned: Partitions,
    pub target: Partitions,
    /// What it has been told to give up, and by when.
    revoking: Option<(Partitions, Instant)>,
    previous_epoch: i32,
    /// It has given up nothing since it had this epoch.
    kept_all_since: i32,
    assignor: Option<Assignor>,
    rebalance_timeout: Duration,
    expires_at: Option<Instant>,
}

impl Member {
    fn held(&self) -> impl Iterator<Item = &Partitions> {
        [&self.assigned].into_iter().chain(self.revoking.as_ref().map(|(partitions, _)| partitions))
    }

    /// The reply to the last heartbeat may have been lost. Its epoch is then still good, unless it
    /// claims partitions that have moved on.
    fn accepts(&self, epoch: i32, owned: Option<&Partitions>) -> bool {
        let is_retry =
            epoch == self.previous_epoch && owned.is_some_and(|it| it.is_subset(&self.assigned));
        epoch == self.epoch || (is_retry && self.epoch != AWAY_EPOCH)
    }
}

#[derive(Default)]
pub struct ConsumerGroup {
    pub members: BTreeMap<String, Box<Member>>,
    /// Rises whenever the targets are computed.
    pub epoch: i32,
    bytes: usize,
}

/// The memory for members with these ids, clients and subscriptions.
fn bytes_of<'a>(
    members: impl Iterator<Item = (&'a str, &'a MemberClient, &'a Subscription)>,
) -> usize {
    let mut sizes = BTreeMap::new();
    let mut bytes = 0;
    for (id, client, subscription) in members {
        bytes += MEMBER_OVERHEAD + id.len() + client.client_id.len() + subscription.bytes();
        sizes.extend(&subscription.topics.sizes);
    }
    bytes + sizes.into_values().map(|&size: &i32| size as usize * PARTITION_BYTES).sum::<usize>()
}

impl ConsumerGroup {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn state(&self) -> &'static str {
        let is_settled = |it: &Member| it.epoch == self.epoch && it.assigned == it.target;
        if self.members.values().all(|member| is_settled(member)) {
            "Stable"
        } else {
            "Reconciling"
        }
    }

    /// The one that most members ask for.
    pub fn assignor(&self) -> Assignor {
        let votes =
            |assignor| self.members.values().filter(|it| it.assignor == Some(assignor)).count();
        if votes(Assignor::Range) > votes(Assignor::Uniform) {
            Assignor::Range
        } else {
            Assignor::Uniform
        }
    }

    pub fn heartbeat(
        &mut self,
        mut beat: Heartbeat,
        fits: QuotaCheck,
        now: Instant,
    ) -> Result<HeartbeatReply, ResponseError> {
        let known_id = self.identify(&beat)?;
        if beat.epoch < JOIN_EPOCH {
            self.leave(&beat, now);
            return Ok(HeartbeatReply { epoch: beat.epoch, assignment: None });
        }
        let known = known_id.as_ref().and_then(|id| self.members.get(id));
        let new = beat.subscription.as_ref();
        let has_changed = known.is_none_or(|known| {
            new.is_some_and(|new| !new.is_like(&known.subscription))
                || beat.assignor.is_some_and(|assignor| Some(assignor) != known.assignor)
        });
        if let Some(new) = new.filter(|_| has_changed) {
            let others = self.members.iter().filter(|(id, _)| Some(*id) != known_id.as_ref());
            let others = others.map(|(id, it)| (id.as_str(), &it.client, &it.subscription));
            if !fits(bytes_of(others.chain([(beat.member_id.as_str(), &beat.client, new)]))) {
                return Err(ResponseError::CoordinatorNotAvailable);
            }
        }

        let mut member = known_id.and_then(|id| self.members.remove(&id)).unwrap_or_default();
        if beat.epoch == JOIN_EPOCH {
            // It owns nothing now. What it had is kept for it, so that it gets the same again.
            beat.owned = Some(Partitions::new());
            member.kept_all_since = i32::MAX;
            (member.instance_id, member.client) = (beat.instance_id, beat.client);
        }
        member.assignor = beat.assignor.or(member.assignor);
        member.rebalance_timeout = beat.rebalance_timeout.unwrap_or(member.rebalance_timeout);
        member.subscription = beat.subscription.unwrap_or(member.subscription);
        member.expires_at = Some(now + SESSION_TIMEOUT);
        self.members.insert(beat.member_id.clone(), member);
        if has_changed {
            self.compute_targets();
        }
        // A member repeats every field after it has joined, or has missed a reply.
        let wants_assignment = beat.rebalance_timeout.is_some() && beat.owned.is_some();
        self.reconcile(&beat.member_id, beat.owned.as_ref(), wants_assignment, now)
    }

    /// The id of the member that a heartbeat is from, or takes the place of. `None` for a new one.
    fn identify(&self, beat: &Heartbeat) -> Result<Option<String>, ResponseError> {
        let of_instance = beat.instance_id.as_ref().and_then(|instance| {
            self.members.iter().find(|(_, member)| member.instance_id.as_ref() == Some(instance))
        });
        let of_id = self.members.get(&beat.member_id);
        match (of_instance.filter(|(id, _)| **id != beat.member_id), of_id, beat.epoch) {
            (Some((id, other)), None, JOIN_EPOCH) if other.epoch == AWAY_EPOCH => {
                Ok(Some(id.clone()))
            }
            (Some(_), _, JOIN_EPOCH) => Err(ResponseError::UnreleasedInstanceId),
            (Some(_), ..) => Err(ResponseError::FencedInstanceId),
            (None, None, JOIN_EPOCH) if self.members.len() >= MAX_MEMBERS => {
                Err(ResponseError::GroupMaxSizeReached)
            }
            (None, None, JOIN_EPOCH) => Ok(None),
            (None, None, _) => Err(ResponseError::UnknownMemberId),
            (None, Some(member), epoch @ 1..) if !member.accepts(epoch, beat.owned.as_ref()) => {
                Err(ResponseError::FencedMemberEpoch)
            }
            (None, Some(_), _) => Ok(Some(beat.member_id.clone())),
        }
    }

    fn leave(&mut self, beat: &Heartbeat, now: Instant) {
        match self.members.get_mut(&beat.member_id) {
            Some(member) if beat.epoch != LEAVE_EPOCH && member.instance_id.is_some() => {
                (member.epoch, member.revoking) = (AWAY_EPOCH, None);
                member.expires_at = Some(now + SESSION_TIMEOUT);
            }
            _ => self.remove(|id, _| id == beat.member_id),
        }
    }

    /// For an administrator's LeaveGroup, which names a static member by its instance id.
    pub fn remove_member(
        &mut self,
        member_id: &str,
        instance_id: Option<&str>,
    ) -> Result<(), ResponseError> {
        let before = self.members.len();
        self.remove(|id, member| match member_id {
            "" => instance_id.is_some() && member.instance_id.as_deref() == instance_id,
            _ => id == member_id,
        });
        if self.members.len() < before { Ok(()) } else { Err(ResponseError::UnknownMemberId) }
    }

    fn compute_targets(&mut self) {
        let assignor = self.assignor();
        // Static members keep their places under new member ids.
        let mut members = Vec::from_iter(self.members.values_mut());
        members.sort_by(|left, right| left.instance_id.cmp(&right.instance_id));
        let subscribers = members
            .iter()
            .map(|it| Subscriber { topics: &it.subscription.topics.sizes, target: &it.target });
        let targets = assignor.assign(&Vec::from_iter(subscribers));
        members.into_iter().zip(targets).for_each(|(member, target)| member.target = target);
        self.epoch = self.epoch.checked_add(1).unwrap_or(1);
        self.bytes = bytes_of(
            self.members.iter().map(|(id, it)| (id.as_str(), &it.client, &it.subscription)),
        );
    }

    /// Takes a member one step towards its target.
    fn reconcile(
        &mut self,
        id: &str,
        owned: Option<&Partitions>,
        wants_assignment: bool,
        now: Instant,
    ) -> Result<HeartbeatReply, ResponseError> {
        let (id, mut member) =
            self.members.remove_entry(id).ok_or(ResponseError::UnknownMemberId)?;
        let may_own = |partitions: &Partitions| owned.is_none_or(|it| !it.is_disjoint(partitions));
        let mut has_changed = false;
        member.revoking.take_if(|(partitions, _)| !may_own(partitions));
        if member.revoking.is_none() {
            let lost = Partitions::from_iter(
                member.assigned.extract_if(.., |it| !member.target.contains(it)),
            );
            if !lost.is_empty() {
                has_changed = true;
                member.kept_all_since = i32::MAX;
                member.revoking = may_own(&lost).then(|| (lost, now + member.rebalance_timeout));
            }
        }
        if member.revoking.is_none() {
            let mut free = &member.target - &member.assigned;
            for held in self.members.values().flat_map(|other| other.held()) {
                free.retain(|partition| !held.contains(partition));
            }
            has_changed |= !free.is_empty();
            member.assigned.append(&mut free);
            if member.epoch != self.epoch {
                member.previous_epoch = std::mem::replace(&mut member.epoch, self.epoch);
            }
            member.kept_all_since = member.kept_all_since.min(self.epoch);
        }
        let assignment = (has_changed || wants_assignment).then(|| member.assigned.clone());
        let epoch = member.epoch;
        self.members.insert(id, member);
        Ok(HeartbeatReply { epoch, assignment })
    }

    /// A commit may cross a heartbeat that raises the epoch. It stays good if the member has given
    /// up nothing meanwhile.
    pub fn allow_commit(&self, id: &str, epoch: i32) -> Result<(), ResponseError> {
        let member = self.members.get(id).ok_or(ResponseError::UnknownMemberId)?;
        let is_good = (member.kept_all_since.min(member.epoch)..=member.epoch).contains(&epoch);
        if is_good && epoch > JOIN_EPOCH { Ok(()) } else { Err(ResponseError::StaleMemberEpoch) }
    }

    /// Removes the members that have gone silent, or take too long to revoke.
    pub fn expire_members(&mut self, now: Instant) {
        self.remove(|_, member| {
            let revoke_by = member.revoking.as_ref().map(|&(_, deadline)| deadline);
            member.expires_at.into_iter().chain(revoke_by).any(|deadline| now > deadline)
        });
    }

    fn remove(&mut self, should_remove: impl Fn(&str, &Member) -> bool) {
        if self.members.extract_if(.., |id, member| should_remove(id, member)).count() > 0 {
            self.compute_targets();
        }
    }
}

#[cfg(test)]
mod tests;

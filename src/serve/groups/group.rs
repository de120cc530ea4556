//! A group under either protocol. All its members use the same one, and only an empty group can
//! change it.

use kafka_protocol::ResponseError;
use tokio::time::Instant;

use super::classic::ClassicGroup;
use super::consumer::ConsumerGroup;

/// At most one of the two has members.
#[derive(Default)]
pub struct Group {
    pub classic: ClassicGroup,
    pub consumer: ConsumerGroup,
}

impl Group {
    pub fn is_empty(&self) -> bool {
        self.classic.members.is_empty() && !self.has_consumer_protocol()
    }

    pub fn has_consumer_protocol(&self) -> bool {
        !self.consumer.members.is_empty()
    }

    /// Whether `user` may use it. A group with members belongs to their user, so that no other user
    /// can inspect or stall it.
    pub fn is_open_to(&self, user: Option<&str>) -> bool {
        let classic = self.classic.members.values().map(|member| &member.join.user);
        let consumer = self.consumer.members.values().map(|member| &member.client.user);
        classic.chain(consumer).next().is_none_or(|owner| owner.as_deref() == user)
    }

    /// The memory that its members take.
    pub fn bytes(&self) -> usize {
        self.classic.bytes() + self.consumer.bytes()
    }

    pub fn state(&self) -> &'static str {
        if self.has_consumer_protocol() { self.consumer.state() } else { self.classic.state() }
    }

    /// `epoch` is a generation under the classic protocol.
    pub fn allow_commit(
        &mut self,
        member_id: &str,
        instance_id: Option<&str>,
        epoch: i32,
        now: Instant,
    ) -> Result<(), ResponseError> {
        match self.has_consumer_protocol() {
            true => self.consumer.allow_commit(member_id, epoch),
            false => self.classic.allow_commit(member_id, instance_id, epoch, now),
        }
    }

    pub fn leave(
        &mut self,
        member_id: &str,
        instance_id: Option<&str>,
        now: Instant,
    ) -> Result<(), ResponseError> {
        match self.has_consumer_protocol() {
            true => self.consumer.remove_member(member_id, instance_id),
            false => self.classic.leave(member_id, instance_id, now),
        }
    }

    pub fn expire_members(&mut self, now: Instant) {
        self.classic.expire_members(now);
        self.consumer.expire_members(now);
    }
}

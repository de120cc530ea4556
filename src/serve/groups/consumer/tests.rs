//! Members that come and go, lose replies and revoke slowly.

use kafka_protocol::ResponseError::*;
use proptest::prelude::*;

use super::*;
use crate::format::PartitionIndex;
use crate::testing::{seeded_config, topic_id};

const ALWAYS_FITS: QuotaCheck = &|_| true;

/// To topics 0, 1 and so on, which have these sizes.
fn subscription(sizes: &[i32]) -> Subscription {
    let sizes = (0..).map(topic_id).zip(sizes.iter().copied()).collect();
    Subscription {
        topics: SubscribedTopics { sizes, names: BTreeMap::new() },
        ..Subscription::default()
    }
}

/// A client, as far as its heartbeats go.
#[derive(Default)]
struct Consumer {
    beat: Heartbeat,
    owned: Partitions,
    /// It takes new partitions at once, and gives up the others when it acts.
    assignment: Partitions,
}

impl Consumer {
    fn new(id: &str, sizes: &[i32]) -> Self {
        let beat = Heartbeat {
            member_id: id.into(),
            rebalance_timeout: Some(Duration::from_secs(10)),
            subscription: Some(subscription(sizes)),
            ..Heartbeat::default()
        };
        Self { beat, ..Self::default() }
    }

    fn send(
        &self,
        group: &mut ConsumerGroup,
        epoch: i32,
        now: Instant,
    ) -> Result<HeartbeatReply, ResponseError> {
        let beat = Heartbeat { epoch, owned: Some(self.owned.clone()), ..self.beat.clone() };
        group.heartbeat(beat, ALWAYS_FITS, now)
    }

    fn heartbeat(&mut self, group: &mut ConsumerGroup, now: Instant) {
        match self.send(group, self.beat.epoch, now) {
            Ok(reply) => {
                (self.beat.epoch, self.assignment) = (reply.epoch, reply.assignment.unwrap());
                self.owned.extend(&self.assignment);
            }
            Err(error) => {
                assert!([FencedMemberEpoch, UnknownMemberId].contains(&error));
                *self =
                    Self { beat: Heartbeat { epoch: 0, ..self.beat.clone() }, ..Self::default() };
            }
        }
    }

    fn act(&mut self) {
        self.owned = self.assignment.clone();
    }
}

fn settle(group: &mut ConsumerGroup, consumers: &mut [Consumer], now: Instant) -> Vec<usize> {
    for _ in 0..6 {
        for consumer in &mut *consumers {
            consumer.heartbeat(group, now);
            consumer.act();
        }
    }
    assert_eq!(group.state(), "Stable");
    consumers.iter().map(|consumer| consumer.owned.len()).collect()
}

proptest! {
    #![proptest_config(seeded_config())]

    #[test]
    fn no_partition_ever_has_two_owners_and_all_end_evenly_owned(
        sizes in proptest::collection::vec(1..9, 1..4),
        steps in proptest::collection::vec((0..4_usize, 0..8), 0..200),
    ) {
        let (mut group, now) = (ConsumerGroup::default(), Instant::now());
        let mut consumers = ["a", "b", "c", "d"].map(|id| Consumer::new(id, &sizes));
        for (nth, step) in steps {
            let consumer = &mut consumers[nth];
            match step {
                0 => {
                    let _ = consumer.send(&mut group, LEAVE_EPOCH, now);
                    *consumer = Consumer::new(&consumer.beat.member_id, &sizes);
                }
                1 => drop(consumer.send(&mut group, consumer.beat.epoch, now)),
                2..4 => consumer.act(),
                _ => consumer.heartbeat(&mut group, now),
            }
            let in_use = consumers.each_ref().map(|it| it.owned.clone());
            let distinct = Partitions::from_iter(in_use.iter().flatten().copied());
            prop_assert_eq!(distinct.len(), in_use.iter().map(Partitions::len).sum::<usize>());
        }
        let loads = settle(&mut group, &mut consumers, now);
        prop_assert_eq!(loads.iter().sum::<usize>(), sizes.iter().sum::<i32>() as usize);
        prop_assert!(loads.iter().max().unwrap() - loads.iter().min().unwrap() <= 1);
    }
}

#[test]
fn a_new_member_takes_its_share_and_nothing_else_moves() {
    let (mut group, now) = (ConsumerGroup::default(), Instant::now());
    let mut consumers = Vec::from(["a", "b"].map(|id| Consumer::new(id, &[12, 9])));
    settle(&mut group, &mut consumers, now);
    let before = Vec::from_iter(consumers.iter().map(|it| it.owned.clone()));
    consumers.push(Consumer::new("c", &[12, 9]));
    assert_eq!(settle(&mut group, &mut consumers, now), [7, 7, 7]);
    assert!(consumers.iter().zip(&before).all(|(after, before)| after.owned.is_subset(before)));
    consumers[0].beat.subscription = Some(subscription(&[12, 9, 30]));
    assert_eq!(settle(&mut group, &mut consumers, now)[0], 30);
}

#[test]
fn range_splits_topics_of_one_size_alike() {
    let (mut group, now) = (ConsumerGroup::default(), Instant::now());
    let mut consumers = ["a", "b"].map(|id| Consumer::new(id, &[3, 3]));
    consumers[0].beat.assignor = Assignor::named("range");
    assert_eq!(settle(&mut group, &mut consumers, now), [4, 2]);
    assert_eq!(consumers[1].owned, [0, 1].map(|topic| (topic_id(topic), PartitionIndex(2))).into());
}

#[test]
fn a_static_members_partitions_wait_for_its_next_process() {
    let (mut group, now) = (ConsumerGroup::default(), Instant::now());
    let mut consumers = ["a", "b"].map(|id| Consumer::new(id, &[4]));
    let mut next = Consumer::new("next", &[4]);
    consumers[0].beat.instance_id = Some("pod".into());
    next.beat.instance_id = Some("pod".into());
    settle(&mut group, &mut consumers, now);
    let epoch = group.epoch;
    assert_eq!(next.send(&mut group, 0, now), Err(UnreleasedInstanceId));
    consumers[0].send(&mut group, AWAY_EPOCH, now).unwrap();
    let assignment = Some(consumers[0].owned.clone());
    assert_eq!(next.send(&mut group, 0, now), Ok(HeartbeatReply { epoch, assignment }));
    assert_eq!(consumers[0].send(&mut group, epoch, now), Err(FencedInstanceId));
}

#[test]
fn a_member_that_is_silent_or_never_revokes_is_dropped_and_cannot_commit() {
    for (heartbeats, seconds) in [(false, 46), (true, 12)] {
        let (mut group, start) = (ConsumerGroup::default(), Instant::now());
        let [mut slow, mut new] = ["slow", "new"].map(|id| Consumer::new(id, &[2]));
        settle(&mut group, std::slice::from_mut(&mut slow), start);
        for elapsed in 0..seconds {
            let now = start + Duration::from_secs(elapsed);
            assert_eq!((group.allow_commit("slow", 1), new.assignment.len()), (Ok(()), 0));
            new.heartbeat(&mut group, now);
            if heartbeats {
                slow.heartbeat(&mut group, now);
            }
            group.expire_members(now);
        }
        assert_eq!(group.allow_commit("slow", 1).is_ok(), !heartbeats);
        group.expire_members(start + Duration::from_secs(seconds));
        assert_eq!(group.allow_commit("slow", 1), Err(UnknownMemberId));
        assert_eq!(settle(&mut group, &mut [new], start), [2]);
    }
}

#[test]
fn an_earlier_epoch_may_commit_only_if_nothing_was_given_up_since() {
    let (mut group, now) = (ConsumerGroup::default(), Instant::now());
    let mut consumers =
        [Consumer::new("a", &[2]), Consumer::new("b", &[]), Consumer::new("c", &[2])];
    settle(&mut group, &mut consumers[..2], now);
    let commits =
        |group: &ConsumerGroup| [-1, 1, 2, 3].map(|epoch| group.allow_commit("a", epoch).is_ok());
    assert_eq!(commits(&group), [false, true, true, false]);
    settle(&mut group, &mut consumers, now);
    assert_eq!(commits(&group), [false, false, false, true]);
}

#[test]
fn a_subscription_over_the_quota_changes_nothing() {
    let (mut group, now) = (ConsumerGroup::default(), Instant::now());
    let mut consumers = [Consumer::new("a", &[2])];
    settle(&mut group, &mut consumers, now);
    let held = group.bytes();
    let huge = Consumer::new("b", &[i32::MAX]).beat;
    assert_eq!(group.heartbeat(huge, &|bytes| bytes < 1 << 20, now), Err(CoordinatorNotAvailable));
    assert_eq!((group.bytes(), group.state()), (held, "Stable"));
    consumers[0].send(&mut group, LEAVE_EPOCH, now).unwrap();
    assert_eq!(group.bytes(), 0);
}

#[test]
fn a_pattern_matches_whole_names_and_a_bad_one_is_refused() {
    let regex =
        |pattern: &str| Subscription { pattern: pattern.into(), ..Subscription::default() }.regex();
    let orders = regex(r"(?i)orders\.\w+|audit").unwrap().unwrap();
    let names = ["Orders.eu", "audit", "audits", "my-orders.eu"];
    assert_eq!(names.map(|name| orders.is_match(name)), [true, true, false, false]);
    for bad in ["(", "a)|(b", "(a{1000}){1000}"] {
        assert_eq!(regex(bad).err(), Some(InvalidRegularExpression), "{bad}");
    }
}

//! Shares partitions out among a group's members. No I/O, and no state.

use std::collections::{BTreeMap, BTreeSet};

use crate::format::{PartitionIndex, TopicId};

pub type Partitions = BTreeSet<(TopicId, PartitionIndex)>;
/// Each topic's number of partitions.
pub type TopicSizes = BTreeMap<TopicId, i32>;

/// The two that a broker has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Assignor {
    /// As even as the subscriptions allow, with few moves.
    #[default]
    Uniform,
    /// Each topic in consecutive runs, so that topics of one size are split alike.
    Range,
}

/// One member's topics, and the partitions that it was last meant to have.
pub struct Subscriber<'a> {
    pub topics: &'a TopicSizes,
    pub target: &'a Partitions,
}

/// A topic's size, and its subscribers by their place in the list.
type Topics = BTreeMap<TopicId, (i32, Vec<usize>)>;

impl Assignor {
    pub fn named(name: &str) -> Option<Self> {
        [Self::Uniform, Self::Range].into_iter().find(|assignor| assignor.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Uniform => "uniform",
            Self::Range => "range",
        }
    }

    /// Gives every partition to exactly one of its topic's subscribers.
    pub fn assign(self, members: &[Subscriber]) -> Vec<Partitions> {
        let mut topics = Topics::new();
        for (member, subscriber) in members.iter().enumerate() {
            for (&id, &size) in subscriber.topics {
                let (largest, subscribers) = topics.entry(id).or_default();
                *largest = size.max(*largest);
                subscribers.push(member);
            }
        }
        match self {
            Self::Uniform => uniform(&topics, members),
            Self::Range => range(&topics, members.len()),
        }
    }
}

fn range(topics: &Topics, members: usize) -> Vec<Partitions> {
    let mut assigned = vec![Partitions::new(); members];
    for (&id, (size, subscribers)) in topics {
        let mut unassigned = (0..*size).map(|index| (id, PartitionIndex(index)));
        for (nth, &member) in subscribers.iter().enumerate() {
            let share = unassigned.len().div_ceil(subscribers.len() - nth);
            assigned[member].extend(unassigned.by_ref().take(share));
        }
    }
    assigned
}

fn uniform(topics: &Topics, members: &[Subscriber]) -> Vec<Partitions> {
    let mut owners = BTreeMap::new();
    let mut loads = vec![0; members.len()];
    for (member, Subscriber { topics: subscribed, target }) in members.iter().enumerate() {
        for &(id, index) in *target {
            if subscribed.contains_key(&id) && index.0 < topics[&id].0 {
                owners.insert((id, index), member);
                loads[member] += 1;
            }
        }
    }
    let total: usize = topics.values().map(|(size, _)| *size as usize).sum();
    // The first pass places the partitions that have no owner. The second takes only from members
    // above their share, so that none gives up a partition and then needs another.
    for keeps_up_to in [usize::MAX, total.div_ceil(members.len().max(1)), 0] {
        for (&id, (size, subscribers)) in topics {
            let mut by_load = BTreeSet::from_iter(subscribers.iter().map(|&it| (loads[it], it)));
            for partition in (0..*size).map(|index| (id, PartitionIndex(index))) {
                let Some(&(least, taker)) = by_load.first() else { break };
                let owner = owners.get(&partition).copied();
                if owner.is_some_and(|owner| loads[owner] <= keeps_up_to.max(least + 1)) {
                    continue;
                }
                for (member, change) in owner.map(|it| (it, -1)).into_iter().chain([(taker, 1)]) {
                    by_load.remove(&(loads[member], member));
                    loads[member] = loads[member].saturating_add_signed(change);
                    by_load.insert((loads[member], member));
                }
                owners.insert(partition, taker);
            }
        }
    }
    let mut assigned = vec![Partitions::new(); members.len()];
    for (partition, member) in owners {
        assigned[member].insert(partition);
    }
    assigned
}

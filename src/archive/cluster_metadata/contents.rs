//! What each kind of saved metadata holds.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::TopicName;
use crate::client::{Acl, TopicPositions};
use crate::format::TopicId;

pub trait Contents: Serialize + DeserializeOwned + PartialEq + Send + Sync {
    /// The name of its file.
    const NAME: &str;

    /// Whether at least half of `earlier` has gone, as when a cluster is emptied.
    fn lacks_most_of(&self, earlier: &Self) -> bool;
}

pub type Topics = BTreeMap<TopicName, SavedTopic>;
pub type Acls = BTreeSet<Acl>;
/// Each group's committed offsets.
pub type Groups = BTreeMap<String, BTreeMap<TopicName, TopicPositions>>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedTopic {
    pub topic_id: Option<TopicId>,
    pub partitions: usize,
    pub replication_factor: usize,
    /// `None` if the login has never been allowed to read them.
    pub configs: Option<SavedConfigs>,
}

/// A topic's configs that differ from Kafka's defaults.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedConfigs {
    /// Those that are set on the topic.
    pub own: BTreeMap<String, String>,
    /// Those that come from a broker's settings.
    pub inherited: BTreeMap<String, String>,
}

impl SavedTopic {
    /// Whether its `cleanup.policy` includes `compact`, if that is known.
    pub fn compacts(&self) -> Option<bool> {
        let SavedConfigs { own, inherited } = self.configs.as_ref()?;
        let policy = own.get("cleanup.policy").or(inherited.get("cleanup.policy"));
        Some(policy.is_some_and(|policy| policy.contains("compact")))
    }
}

/// `are_kept` says for each earlier entry whether it is still there.
fn most_are_gone(are_kept: impl Iterator<Item = bool>) -> bool {
    let (kept, gone): (Vec<_>, Vec<_>) = are_kept.partition(|&is_kept| is_kept);
    !gone.is_empty() && gone.len() >= kept.len()
}

impl Contents for Topics {
    const NAME: &str = "topics";

    fn lacks_most_of(&self, earlier: &Self) -> bool {
        most_are_gone(earlier.iter().map(|(name, before)| {
            self.get(name).is_some_and(|now| now.topic_id == before.topic_id)
        }))
    }
}

impl Contents for Acls {
    const NAME: &str = "acls";

    fn lacks_most_of(&self, earlier: &Self) -> bool {
        most_are_gone(earlier.iter().map(|acl| self.contains(acl)))
    }
}

impl Contents for Groups {
    const NAME: &str = "groups";

    fn lacks_most_of(&self, earlier: &Self) -> bool {
        most_are_gone(earlier.iter().flat_map(|(group, topics)| {
            topics.iter().map(move |(name, before)| {
                let now = self.get(group).and_then(|topics| topics.get(name));
                now.is_some_and(|now| now.topic_id == before.topic_id)
            })
        }))
    }
}

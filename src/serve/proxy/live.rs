//! Partitions whose records the broker has. They must not wait for the store, so everything here
//! goes by what is cached.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use kafka_protocol::messages::{FetchRequest, MetadataResponse};

use super::Proxy;
use crate::archive::{Manifest, PartitionId};
use crate::base::globs::TopicChoice;
use crate::base::{Freshness, LruMap, TopicName};
use crate::client::MAX_REMEMBERED;
use crate::format::{Offset, PartitionIndex, TopicId};
use crate::serve::tiered::Reader;

/// The log start in a live answer is only informative, so it costs few store requests.
const INFORMATIVE: Freshness =
    Freshness { refresh_after: Duration::from_secs(120), usable_for: Duration::MAX };

/// A topic in a fetch: its name, or from version 13 its id.
#[derive(Clone, Copy, Hash)]
pub struct FetchedTopic<'a> {
    pub name: &'a str,
    pub id: TopicId,
}

/// Topics as any client's broker last named them. No ground for serving archived records, because
/// a name may have passed to a new topic since.
pub struct KnownTopics {
    ids: LruMap<TopicName, TopicId>,
    names: LruMap<TopicId, TopicName>,
}

impl Default for KnownTopics {
    fn default() -> Self {
        Self { ids: LruMap::new(MAX_REMEMBERED), names: LruMap::new(MAX_REMEMBERED) }
    }
}

/// The partitions whose replies need no look inside, and so can be passed on as they arrive.
#[derive(Default)]
pub struct Unwatched {
    hasher: RandomState,
    hashes: HashSet<u64>,
}

impl Unwatched {
    pub fn set(&mut self, topic: FetchedTopic, index: PartitionIndex, unwatched: bool) {
        let hash = self.hasher.hash_one((topic, index));
        if !unwatched {
            self.hashes.remove(&hash);
        } else if self.hashes.len() < MAX_REMEMBERED {
            self.hashes.insert(hash);
        }
    }

    pub fn covers(&self, fetch: &FetchRequest) -> bool {
        fetch.topics.iter().all(|asked| {
            let topic = FetchedTopic { name: &asked.topic, id: TopicId(asked.topic_id) };
            let mut indexes = asked.partitions.iter().map(|it| PartitionIndex(it.partition));
            indexes.all(|index| self.hashes.contains(&self.hasher.hash_one((topic, index))))
        })
    }
}

/// What is known at once of the archive behind a partition whose log starts above zero.
pub enum Behind {
    /// The filters leave the topic out.
    Nothing,
    UnknownTopic,
    Archive(PartitionId, Option<Arc<Manifest>>),
}

impl Behind {
    pub fn start(&self) -> Option<Offset> {
        let Self::Archive(_, Some(manifest)) = self else { return None };
        (manifest.revision > 0 && !manifest.may_lack_tombstones()).then_some(manifest.start_offset)
    }

    /// Whether the broker's cleaner could remove what this reader still needs.
    pub fn needs_watching(&self, reader: &Reader) -> bool {
        match self {
            Self::Nothing => false,
            Self::Archive(id, Some(manifest)) => {
                manifest.broker_compacts || reader.is_replaying(id)
            }
            _ => true,
        }
    }
}

impl Proxy {
    pub(super) fn learn_topics(&self, metadata: &MetadataResponse) {
        for topic in metadata.topics.iter().filter(|topic| topic.error_code == 0) {
            if let Some(name) = topic.name.as_ref().and_then(|name| name.parse().ok()) {
                self.learn_topic(name, TopicId(topic.topic_id));
            }
        }
    }

    pub(super) fn learn_topic(&self, name: TopicName, id: TopicId) {
        if self.settings.topics.choice(&name) == TopicChoice::Repartition {
            self.tiers.problems.note_repartition_topic(&name);
        }
        if !id.0.is_nil() && self.topics.ids.get(&name) != Some(id) {
            self.topics.ids.insert(name.clone(), id);
            self.topics.names.insert(id, name);
        }
    }

    pub(super) fn knows(&self, topic: FetchedTopic) -> bool {
        let by_name =
            topic.name.parse::<TopicName>().is_ok_and(|name| self.topics.ids.contains_key(&name));
        by_name || self.topics.names.contains_key(&topic.id)
    }

    pub(super) fn behind(&self, topic: FetchedTopic, index: PartitionIndex) -> Behind {
        let Some(name) = topic.name.parse().ok().or_else(|| self.topics.names.get(&topic.id))
        else {
            return Behind::UnknownTopic;
        };
        if !self.settings.topics.chooses(&name) {
            return Behind::Nothing;
        }
        let topic_id = Some(topic.id).filter(|id| !id.0.is_nil());
        let Some(topic_id) = topic_id.or_else(|| self.topics.ids.get(&name)) else {
            return Behind::UnknownTopic;
        };
        let id = PartitionId::new(name, topic_id, index);
        let history = self.tiers.catalog.history(&id, INFORMATIVE).now_or_never();
        Behind::Archive(id, history.and_then(Result::ok).map(|history| history.manifest))
    }
}

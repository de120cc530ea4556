//! Live partitions: those that a client reads from the broker and not from the archive. They must
//! not wait for the store, so everything here uses only what is cached.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use kafka_protocol::messages::MetadataResponse;

use super::Proxy;
use crate::archive::{Manifest, PartitionId};
use crate::base::globs::TopicChoice;
use crate::base::{Freshness, LruMap, TopicName};
use crate::client::MAX_REMEMBERED;
use crate::format::{Offset, PartitionIndex, TopicId};
use crate::serve::tiered::ReaderState;

/// An old manifest will do where the broker has the records: the log start offset in a response is
/// only informative, and a bypass is checked against the broker. That saves store requests.
pub const LIVE_FRESHNESS: Freshness =
    Freshness { refresh_after: Duration::from_secs(120), usable_for: Duration::MAX };

/// A topic in a fetch: its name, or from version 13 its id.
#[derive(Clone, Copy, Hash)]
pub struct FetchedTopic<'a> {
    pub name: &'a str,
    pub id: TopicId,
}

/// Topic names and ids, as last seen on any connection. Not reliable enough to serve archived
/// records by, because a topic may have been recreated since.
pub struct KnownTopics {
    ids: LruMap<TopicName, TopicId>,
    names: LruMap<TopicId, TopicName>,
}

impl Default for KnownTopics {
    fn default() -> Self {
        Self { ids: LruMap::new(MAX_REMEMBERED), names: LruMap::new(MAX_REMEMBERED) }
    }
}

/// The partitions whose records the proxy need not inspect, so that their responses can be streamed
/// to the client.
#[derive(Default)]
pub struct StreamablePartitions {
    hasher: RandomState,
    hashes: HashSet<u64>,
}

impl StreamablePartitions {
    pub fn set(&mut self, topic: FetchedTopic, index: PartitionIndex, streamable: bool) {
        let hash = self.hasher.hash_one((topic, index));
        if !streamable {
            self.hashes.remove(&hash);
        } else if self.hashes.len() < MAX_REMEMBERED {
            self.hashes.insert(hash);
        }
    }

    pub fn contains(&self, topic: FetchedTopic, index: PartitionIndex) -> bool {
        self.hashes.contains(&self.hasher.hash_one((topic, index)))
    }
}

/// What the caches know of the archive of a partition whose log starts above zero.
pub enum CachedArchive {
    /// The filters leave the topic out.
    Excluded,
    UnknownTopic,
    /// The manifest is `None` if it is not cached.
    Archive(PartitionId, Option<Arc<Manifest>>),
}

impl CachedArchive {
    /// The archive's start, if there is an archive and it may be shown to clients.
    pub fn start(&self) -> Option<Offset> {
        let Self::Archive(_, Some(manifest)) = self else { return None };
        let is_hidden = manifest.may_lack_tombstones() && !manifest.has_evicted_records();
        (manifest.revision > 0 && !is_hidden).then_some(manifest.start_offset)
    }

    /// Whether the broker's records must be inspected, because its cleaner could remove tombstones
    /// that this reader still needs.
    pub fn needs_inspection(&self, reader: &ReaderState) -> bool {
        match self {
            Self::Excluded => false,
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

    pub(super) fn knows_topic(&self, topic: FetchedTopic) -> bool {
        let by_name =
            topic.name.parse::<TopicName>().is_ok_and(|name| self.topics.ids.contains_key(&name));
        by_name || self.topics.names.contains_key(&topic.id)
    }

    fn name_of(&self, topic: FetchedTopic) -> Option<TopicName> {
        topic.name.parse().ok().or_else(|| self.topics.names.get(&topic.id))
    }

    fn id_of(&self, topic: FetchedTopic, name: &TopicName) -> Option<TopicId> {
        Some(topic.id).filter(|id| !id.0.is_nil()).or_else(|| self.topics.ids.get(name))
    }

    pub(super) fn has_bypass_rules(&self) -> bool {
        self.settings.bypass_after.0.iter().any(|(_, age)| age.is_some())
    }

    /// The partition's likely id, and the age from which its records bypass the broker, if they do.
    pub(super) fn bypass_rule(
        &self,
        topic: FetchedTopic,
        index: PartitionIndex,
    ) -> Option<(PartitionId, Duration)> {
        let name = self.name_of(topic)?;
        let age =
            self.settings.bypass_after.of(&name).filter(|_| self.settings.topics.chooses(&name))?;
        let topic_id = self.id_of(topic, &name)?;
        Some((PartitionId::new(name, topic_id, index), age))
    }

    /// Looks up the partition's archive without waiting for the store.
    pub(super) fn cached_archive(
        &self,
        topic: FetchedTopic,
        index: PartitionIndex,
    ) -> CachedArchive {
        let Some(name) = self.name_of(topic) else { return CachedArchive::UnknownTopic };
        if !self.settings.topics.chooses(&name) {
            return CachedArchive::Excluded;
        }
        let Some(topic_id) = self.id_of(topic, &name) else { return CachedArchive::UnknownTopic };
        let id = PartitionId::new(name, topic_id, index);
        let history = self.tiers.catalog.history(&id, LIVE_FRESHNESS).now_or_never();
        CachedArchive::Archive(id, history.and_then(Result::ok).map(|history| history.manifest))
    }
}

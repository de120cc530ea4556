//! A server's view of the bucket: topics and manifests, kept fresh while clients ask for them.

use std::sync::Arc;
use std::time::Duration;

use super::History;
use crate::archive::{
    Archive, Entry, Manifest, PARALLEL_TOPIC_READS, Partition, PartitionId, Topic, for_each_topic,
};
use crate::base::{Freshness, LoadCount, LoadingCache, LruMap, Result, TopicName};
use crate::format::TopicId;
use crate::shred::Keys;

const MANIFEST_CACHE_BYTES: u64 = 256 << 20;
const TOPIC_CACHE_BYTES: u64 = 16 << 20;

/// How long a reader goes on with a cached file while its refresh is on the way. Short, because
/// the records that it lists may have been deleted since.
const REFRESH_PATIENCE: Duration = Duration::from_secs(1);
/// From then on a reader's topic is read as seldom as clients refresh their own metadata.
const LONG_IDLE: Duration = Duration::from_secs(30);
const IDLE_MANIFEST_INTERVAL: Duration = Duration::from_secs(40);
const IDLE_TOPIC_INTERVAL: Duration = Duration::from_secs(300);

pub struct Catalog {
    pub archive: Archive,
    keys: Option<Arc<Keys>>,
    refresh_interval: Duration,
    names: LoadingCache<(), Arc<Vec<TopicName>>>,
    topics: LoadingCache<TopicName, Vec<Topic>>,
    names_by_id: Arc<LruMap<TopicId, TopicName>>,
    manifests: LoadingCache<PartitionId, (Partition, Arc<Manifest>)>,
}

impl Catalog {
    pub fn new(archive: Archive, keys: Option<Arc<Keys>>, refresh_interval: Duration) -> Self {
        Self {
            archive,
            keys,
            refresh_interval,
            names: LoadingCache::new(TOPIC_CACHE_BYTES, |_| 0),
            topics: LoadingCache::new(TOPIC_CACHE_BYTES, |topics| {
                topics.len() * size_of::<Topic>()
            }),
            names_by_id: Arc::new(LruMap::new(100_000)),
            manifests: LoadingCache::new(MANIFEST_CACHE_BYTES, |(_, manifest)| {
                size_of::<Manifest>() + manifest.entries.len() * 2 * size_of::<Entry>()
            }),
        }
    }

    fn refreshed_every(&self, interval: Duration) -> Freshness {
        let refresh_after = interval.max(self.refresh_interval);
        Freshness { refresh_after, usable_for: refresh_after + REFRESH_PATIENCE }
    }

    /// For reading on: what is cached serves at once, and is refreshed behind the reader.
    pub fn relaxed(&self) -> Freshness {
        self.refreshed_every(Duration::ZERO)
    }

    /// For answers that a client takes as final, such as the latest offset.
    pub fn recent(&self) -> Freshness {
        Freshness::within(self.refresh_interval)
    }

    /// For the manifest of a reader that has waited at the end for `idle`. Each wait is twice as long
    /// as all before it, up to a limit, because every look costs a request.
    pub fn idle_manifest(&self, idle: Duration) -> Freshness {
        self.refreshed_every(IDLE_MANIFEST_INTERVAL.min(idle / 3 * 2))
    }

    pub fn idle_topic(&self, idle: Duration) -> Freshness {
        if idle < LONG_IDLE {
            self.idle_manifest(idle)
        } else {
            self.refreshed_every(IDLE_TOPIC_INTERVAL)
        }
    }

    /// For each name, the topics that have had it or why they cannot be read.
    pub async fn topics_by_name(&self) -> Result<Vec<(TopicName, Result<Vec<Topic>>)>> {
        let archive = self.archive.clone();
        let load = || async move { archive.topic_names().await.map(Arc::new) };
        let names = self.names.get((), self.recent(), load).await?;
        let read = |name| self.topics_named(name, self.recent());
        Ok(for_each_topic(names.to_vec(), PARALLEL_TOPIC_READS, read).await)
    }

    async fn topics_named(&self, name: TopicName, freshness: Freshness) -> Result<Vec<Topic>> {
        let load = || {
            let archive = self.archive.clone();
            let names_by_id = self.names_by_id.clone();
            let name = name.clone();
            async move {
                let topics = archive.find_topics(&name).await?;
                topics.iter().for_each(|topic| names_by_id.insert(topic.id, name.clone()));
                Ok(topics)
            }
        };
        self.topics.get(name.clone(), freshness, load).await
    }

    pub async fn topic(&self, public_name: &str, freshness: Freshness) -> Result<Option<Topic>> {
        Topic::by_public_name(public_name, |name| self.topics_named(name, freshness)).await
    }

    pub async fn topic_by_id(&self, id: TopicId, freshness: Freshness) -> Result<Option<Topic>> {
        if let Some(name) = self.names_by_id.get(&id) {
            let topics = self.topics_named(name, freshness).await?;
            return Ok(Topic::by_id(topics, id));
        }
        // The id may be in a file that cannot be read, so its absence needs them all.
        let mut absent = Ok(None);
        for (_, topics) in self.topics_by_name().await? {
            match topics.map(|topics| Topic::by_id(topics, id)) {
                Ok(None) => {}
                Ok(Some(found)) => {
                    self.names_by_id.insert(id, found.name.clone());
                    return Ok(Some(found));
                }
                Err(error) => absent = Err(error),
            }
        }
        absent
    }

    pub async fn history(&self, id: &PartitionId, freshness: Freshness) -> Result<History> {
        self.history_since(id, freshness, LoadCount::default()).await
    }

    /// Names this moment, for `history_since`.
    pub fn load_count(&self) -> LoadCount {
        self.manifests.load_count()
    }

    /// With a manifest that was asked for after the moment `since`.
    pub async fn history_since(
        &self,
        id: &PartitionId,
        freshness: Freshness,
        since: LoadCount,
    ) -> Result<History> {
        let known = self.manifests.peek(id).map(|(partition, _)| partition);
        let load = || {
            let partition = known.unwrap_or_else(|| self.archive.partition(id.clone()));
            async move {
                if let Some(manifest) = partition.find_manifest_to_serve().await? {
                    return Ok((partition, manifest));
                }
                let partition = partition.archive.locate(partition.id.clone()).await?;
                let is_elsewhere = partition.stored_as.topic_id != partition.id.topic_id;
                let manifest =
                    if is_elsewhere { partition.manifest().await? } else { Arc::default() };
                Ok((partition, manifest))
            }
        };
        let (partition, manifest) =
            self.manifests.get_since(id.clone(), freshness, since, load).await?;
        Ok(History::new(partition, manifest).with_keys(self.keys.clone()))
    }

    /// The manifest as last read, however long ago. It costs no request.
    pub fn cached_manifest(&self, id: &PartitionId) -> Option<Arc<Manifest>> {
        self.manifests.peek(id).map(|(_, manifest)| manifest)
    }

    /// For a process that knows the manifest to have changed.
    pub fn forget(&self, id: &PartitionId) {
        self.manifests.forget(id);
    }
}

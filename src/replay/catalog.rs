//! A server's cache of topics and manifests, refreshed while clients ask for them.

use std::sync::Arc;
use std::time::Duration;

use super::History;
use crate::archive::{
    Archive, Manifest, ManifestEntry, PARALLEL_TOPIC_READS, Partition, PartitionId, Topic,
    for_each_topic,
};
use crate::base::{Freshness, LoadCount, LoadingCache, LruMap, Result, TopicName};
use crate::format::TopicId;
use crate::shred::KeyStore;

const MANIFEST_CACHE_BYTES: u64 = 256 << 20;
const TOPIC_CACHE_BYTES: u64 = 16 << 20;

/// How long a cached file stays usable while it is being refreshed. Short, because the records that
/// it lists may have been deleted since.
const STALE_WHILE_REFRESHING: Duration = Duration::from_secs(1);
/// Once a reader has been idle this long, its topic is refreshed only every `IDLE_TOPIC_INTERVAL`,
/// which is as often as clients refresh their own metadata.
const LONG_IDLE: Duration = Duration::from_secs(30);
const IDLE_MANIFEST_INTERVAL: Duration = Duration::from_secs(40);
const IDLE_TOPIC_INTERVAL: Duration = Duration::from_secs(300);

/// Looks up topics and histories. Each look-up takes a `Freshness`, which says how old the cached
/// answer may be.
pub struct Catalog {
    pub archive: Archive,
    keys: Option<Arc<KeyStore>>,
    refresh_interval: Duration,
    names: LoadingCache<(), Arc<Vec<TopicName>>>,
    topics: LoadingCache<TopicName, Vec<Topic>>,
    names_by_id: Arc<LruMap<TopicId, TopicName>>,
    manifests: LoadingCache<PartitionId, (Partition, Arc<Manifest>)>,
}

impl Catalog {
    pub fn new(archive: Archive, keys: Option<Arc<KeyStore>>, refresh_interval: Duration) -> Self {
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
                size_of::<Manifest>() + manifest.entries.len() * 2 * size_of::<ManifestEntry>()
            }),
        }
    }

    fn refreshed_every(&self, interval: Duration) -> Freshness {
        let refresh_after = interval.max(self.refresh_interval);
        Freshness { refresh_after, usable_for: refresh_after + STALE_WHILE_REFRESHING }
    }

    /// The freshness for sequential reads: a cached value is used at once, and refreshed in the
    /// background.
    pub fn read_freshness(&self) -> Freshness {
        self.refreshed_every(Duration::ZERO)
    }

    /// The freshness for answers that a client takes as final, such as the latest offset.
    pub fn recent(&self) -> Freshness {
        Freshness::within(self.refresh_interval)
    }

    /// The freshness of the manifest for a reader that has waited at the end for `idle`. Every
    /// refresh costs a request, so each interval is twice as long as all earlier ones together, up
    /// to a limit.
    pub fn idle_manifest_freshness(&self, idle: Duration) -> Freshness {
        self.refreshed_every(IDLE_MANIFEST_INTERVAL.min(idle / 3 * 2))
    }

    /// The freshness of `topic.json` for a reader that has waited at the end for `idle`.
    pub fn idle_topic_freshness(&self, idle: Duration) -> Freshness {
        if idle < LONG_IDLE {
            self.idle_manifest_freshness(idle)
        } else {
            self.refreshed_every(IDLE_TOPIC_INTERVAL)
        }
    }

    /// Every topic name, with its incarnations or the error from reading them.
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
        // The id may be in a `topic.json` that cannot be read, so it is absent only if all can be
        // read.
        let mut not_found = Ok(None);
        for (_, topics) in self.topics_by_name().await? {
            match topics.map(|topics| Topic::by_id(topics, id)) {
                Ok(None) => {}
                Ok(Some(found)) => {
                    self.names_by_id.insert(id, found.name.clone());
                    return Ok(Some(found));
                }
                Err(error) => not_found = Err(error),
            }
        }
        not_found
    }

    pub async fn history(&self, id: &PartitionId, freshness: Freshness) -> Result<History> {
        self.history_since(id, freshness, LoadCount::default()).await
    }

    /// How many manifest loads have begun. Pass it to `history_since` to exclude those loads.
    pub fn load_count(&self) -> LoadCount {
        self.manifests.load_count()
    }

    /// Like `history`, but with a manifest whose load began after `since` was taken from
    /// `load_count`.
    pub async fn history_since(
        &self,
        id: &PartitionId,
        freshness: Freshness,
        since: LoadCount,
    ) -> Result<History> {
        let cached = self.manifests.peek(id).map(|(partition, _)| partition);
        let load = || {
            let partition = cached.unwrap_or_else(|| self.archive.partition(id.clone()));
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

    /// Drops the cached manifest, for a caller that knows that it has changed.
    pub fn forget(&self, id: &PartitionId) {
        self.manifests.forget(id);
    }
}

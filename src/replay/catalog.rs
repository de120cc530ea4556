//! A server's view of the bucket: topics and manifests, kept fresh while clients ask for them.

use std::sync::Arc;
use std::time::Duration;

use super::History;
use crate::archive::{Archive, Entry, Freshness, Loads, Manifest, PartitionId, Topic};
use crate::error::Result;
use crate::format::TopicId;
use crate::shred::Keys;

const MANIFEST_CACHE_BYTES: u64 = 256 << 20;
const TOPIC_CACHE_BYTES: u64 = 16 << 20;

/// How long a reader may go on with a manifest while the store does not answer. It must stay far
/// below the time for which replaced objects are kept.
const STALE_LIMIT: Duration = Duration::from_secs(30);

pub struct Catalog {
    pub archive: Archive,
    keys: Option<Arc<Keys>>,
    refresh_interval: Duration,
    all: Loads<(), Arc<Vec<Topic>>>,
    named: Loads<String, Option<Topic>>,
    names: moka::sync::Cache<TopicId, String>,
    manifests: Loads<PartitionId, Arc<Manifest>>,
}

impl Catalog {
    pub fn new(archive: Archive, keys: Option<Arc<Keys>>, refresh_interval: Duration) -> Self {
        Self {
            archive,
            keys,
            refresh_interval,
            all: Loads::new(TOPIC_CACHE_BYTES, |_| 0),
            named: Loads::new(TOPIC_CACHE_BYTES, |_| size_of::<Topic>()),
            names: moka::sync::Cache::new(100_000),
            manifests: Loads::new(MANIFEST_CACHE_BYTES, |manifest| {
                size_of::<Manifest>() + manifest.entries.len() * 2 * size_of::<Entry>()
            }),
        }
    }

    /// For reading on: what is cached serves at once, and is refreshed behind the reader.
    pub fn relaxed(&self) -> Freshness {
        Freshness { refresh_after: self.refresh_interval, usable_for: STALE_LIMIT }
    }

    /// For answers that a client takes as final, such as the latest offset.
    pub fn recent(&self) -> Freshness {
        Freshness::within(self.refresh_interval)
    }

    pub async fn topics(&self) -> Result<Arc<Vec<Topic>>> {
        let archive = self.archive.clone();
        let load = || async move { archive.topics().await.map(Arc::new) };
        self.all.get((), self.recent(), load).await
    }

    pub async fn topic(&self, name: &str, freshness: Freshness) -> Result<Option<Topic>> {
        let (archive, owned) = (self.archive.clone(), name.to_owned());
        let load = || async move { archive.topic(&owned).await };
        let topic = self.named.get(name.to_owned(), freshness, load).await?;
        if let Some(topic) = topic.as_ref().filter(|topic| !self.names.contains_key(&topic.id)) {
            self.names.insert(topic.id, topic.name.to_string());
        }
        Ok(topic)
    }

    pub async fn topic_by_id(&self, id: TopicId, freshness: Freshness) -> Result<Option<Topic>> {
        let name = match self.names.get(&id) {
            Some(name) => name,
            None => match self.topics().await?.iter().find(|topic| topic.id == id) {
                Some(topic) => topic.name.to_string(),
                None => return Ok(None),
            },
        };
        // The name is usually cached already, and an earlier topic takes two more reads.
        match self.topic(&name, freshness).await? {
            Some(current) if current.id == id => Ok(Some(current)),
            _ => self.topic(&format!("{name}.{id}"), freshness).await,
        }
    }

    pub async fn history(&self, id: &PartitionId, freshness: Freshness) -> Result<History> {
        let partition = self.archive.partition(id.clone());
        let load = || {
            let partition = partition.clone();
            async move { partition.manifest().await }
        };
        let manifest = self.manifests.get(id.clone(), freshness, load).await?;
        Ok(History::new(partition, manifest).with_keys(self.keys.clone()))
    }

    /// For a process that knows the manifest to have changed.
    pub fn forget(&self, id: &PartitionId) {
        self.manifests.forget(id);
    }
}

//! Starting up: from the data directory, or from the bucket alone if that is empty.

use std::collections::BTreeMap;

use std::sync::{Arc, Mutex};

use super::{
    CLUSTER_ID, Definition, Embedded, REGISTRY, Registry, Settings, create_dir, open_partition,
    remove_dir, save, write,
};
use crate::archive::{Archive, PartitionId};
use crate::error::{Error, IoContext, Result};
use crate::format::{LeaderEpoch, PartitionIndex, TopicId, document, names};
use crate::log::{Disk, LogDir, OsDisk};
use crate::runtime::{blocking, lock};

impl Embedded {
    /// The first start needs the store, to learn what it already holds. Later ones do not.
    pub async fn open(settings: Settings, archive: Archive) -> Result<Arc<Self>> {
        let (dir, path) = (settings.dir.clone(), settings.dir.join(REGISTRY));
        std::fs::create_dir_all(&dir).doing("create", &dir)?;
        let registry = match OsDisk.read(&path)? {
            Some((bytes, _)) => {
                document::decode(&bytes).map_err(|error| error.at(path.display()))?
            }
            None => continue_archive(&settings, &archive).await?,
        };
        let (registry, partitions, flushed) =
            (Mutex::new(registry), Mutex::default(), Default::default());
        let embedded = Self { settings, archive, registry, partitions, flushed };
        blocking(|| embedded.load())?;
        Ok(Arc::new(embedded))
    }

    fn load(&self) -> Result<()> {
        let (registry, dir) = (&mut *lock(&self.registry), &self.settings.dir);
        self.log_config(&BTreeMap::new()).map_err(|error| error.at("embedded.topic_defaults"))?;
        write(&dir.join(names::META_PROPERTIES), format!("cluster.id={CLUSTER_ID}\n").as_bytes())?;
        let listed = OsDisk.list(dir).doing("list", dir)?;
        for name in
            listed.iter().filter(|name| name.ends_with("-delete") || name.ends_with("-future"))
        {
            OsDisk.remove(&dir.join(name)).doing("remove", &dir.join(name))?;
        }
        let log_dir = LogDir::new(Arc::new(OsDisk), dir.clone());
        for (topic, index) in log_dir.partitions()? {
            let found = log_dir.partition(&topic, index).topic_id()?;
            let topic_id = found.map_or(TopicId::stand_in(&topic), |(id, _)| id);
            if registry.deleted.contains(&topic_id) {
                remove_dir(dir, &PartitionId { topic, topic_id, index })?;
                continue;
            }
            let unknown = Definition { id: topic_id, partitions: 0, configs: BTreeMap::new() };
            let known = registry.topics.entry(topic.clone()).or_insert(unknown);
            known.partitions = known.partitions.max(index.0.saturating_add(1));
            if known.id != topic_id {
                let error =
                    Error::refused("it belongs to another topic of that name; move it away");
                return Err(error.at(log_dir.partition(&topic, index).path.display()));
            }
        }
        registry.deleted.clear();
        let watermarks = log_dir.watermarks()?.offsets;
        for (topic, known) in &registry.topics {
            let config = self.log_config(&known.configs)?;
            let partitions = (0..known.partitions).map(PartitionIndex).map(|index| {
                let path = log_dir.partition(topic, index).path;
                if !path.is_dir() {
                    return Err(Error::damaged(
                        "it is missing; put it back with `frostline restore --keep-epochs`",
                    )
                    .at(path.display()));
                }
                let durable = watermarks.get(&(topic.clone(), index)).copied().unwrap_or_default();
                open_partition(
                    dir,
                    PartitionId { topic: topic.clone(), topic_id: known.id, index },
                    config.clone(),
                    durable,
                )
            });
            let partitions = partitions.collect::<Result<_>>()?;
            lock(&self.partitions).insert(topic.clone(), partitions);
        }
        save(dir, registry).and_then(|()| self.write_watermarks())
    }
}

/// Starts each archived partition where its archive ends. Records that were never archived had
/// those offsets too, so the new ones get a new epoch, by which consumers can tell.
async fn continue_archive(settings: &Settings, archive: &Archive) -> Result<Registry> {
    let (dir, mut registry) = (&settings.dir, Registry::default());
    archive.exists().await?;
    let topics = archive.topics().await?;
    if let Some(topic) =
        topics.iter().find(|topic| topic.cluster_id.as_ref().is_some_and(|id| id != CLUSTER_ID))
    {
        let error =
            Error::refused("it is a Kafka cluster's archive; give the embedded log its own prefix");
        return Err(error.at(archive.store.url_of(topic.name.as_str())));
    }
    // A topic's own configs are lost, and it may have been exempt from the default retention.
    let limits = ["retention.ms", "retention.bytes"]
        .into_iter()
        .filter(|key| settings.topic_defaults.contains_key(*key));
    let configs: BTreeMap<_, _> = limits.map(|key| (key.to_owned(), "-1".to_owned())).collect();
    for topic in topics.iter().filter(|topic| topic.current) {
        tracing::warn!(topic = %topic.name, "configs are not in the archive; it keeps everything until you set them again");
        let definition =
            Definition { id: topic.id, partitions: topic.partitions, configs: configs.clone() };
        registry.topics.insert(topic.name.clone(), definition);
    }
    for id in topics.iter().filter(|topic| topic.current).flat_map(|topic| topic.partition_ids()) {
        if !dir.join(id.to_string()).exists() {
            let manifest = archive.partition(id.clone()).manifest().await?;
            let epoch = LeaderEpoch(manifest.leader_epoch.0.saturating_add(1));
            blocking(|| create_dir(dir, &id, epoch, manifest.next_offset))?;
            tracing::info!(partition = %id, offset = manifest.next_offset.0, "continuing where the archive ends");
        }
    }
    Ok(registry)
}

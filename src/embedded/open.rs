//! Starting up: from the data directory, or from the bucket alone if that is empty.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio_util::task::AbortOnDropHandle;

use super::ownership::{self, Ownership, Topics};
use super::{
    CLUSTER_ID, Definition, Embedded, Registry, Settings, open_partition, remove_dir, write,
};
use crate::archive::{Archive, PartitionId};
use crate::base::{Disk, Error, ErrorKind, IoContext, OsDisk, Result, blocking, lock};
use crate::format::{PartitionIndex, TopicId, names};
use crate::log::LogDir;

impl Embedded {
    /// The first start needs the store, to learn what it already holds. Later ones do not.
    pub async fn open(settings: Settings, archive: Archive) -> Result<Arc<Self>> {
        let dir = &settings.dir;
        OsDisk.create_dir(dir).doing("create", dir)?;
        let stored = Registry::read(dir)?;
        let is_first_start = stored.is_none();
        let mut registry = stored.unwrap_or_default();
        if registry.log_id.is_empty() {
            registry.log_id = archive.system.token();
        }
        let inode = OsDisk.stat(dir).doing("read", dir)?.id.0;
        let ownership = Arc::new(Ownership::new(archive.clone(), registry.log_id.clone(), inode));
        let previous_writer = std::mem::replace(&mut registry.writer, ownership.writer());
        let keeper = AbortOnDropHandle::new(tokio::spawn(ownership.clone().keep()));
        if is_first_start {
            let topics = take_over(&settings, &archive, &ownership).await?;
            registry.awaited = topics.existing;
            registry.deleted_names = topics.deleted;
            registry.expiring = topics.expiring;
            registry.has_owned = true;
        }
        let embedded = Self {
            settings,
            archive,
            registry: Mutex::new(registry),
            partitions: Mutex::default(),
            flushed: Default::default(),
            previous_writer,
            ownership,
            _keeper: keeper,
        };
        blocking(|| embedded.load())?;
        if is_first_start {
            for error in embedded.continue_awaited().await {
                tracing::error!(%error, "this topic cannot be used until its archive can be read");
            }
        }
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
            // A topic that is still awaited has taken no record.
            let is_unfinished = registry.awaited.get(&topic).is_some_and(|it| it.id == topic_id)
                && log_dir
                    .partition(&topic, index)
                    .segments()?
                    .iter()
                    .flatten()
                    .all(|it| it.stat.len == 0);
            if registry.deleted.contains(&topic_id) || is_unfinished {
                remove_dir(dir, &PartitionId::new(topic, topic_id, index))?;
                continue;
            }
            let configs = registry.awaited.remove(&topic).map(|it| it.configs).unwrap_or_default();
            let unknown = Definition { id: topic_id, partitions: 0, configs };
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
                    PartitionId::new(topic.clone(), known.id, index),
                    config.clone(),
                    durable,
                )
            });
            let partitions = partitions.collect::<Result<_>>()?;
            lock(&self.partitions).insert(topic.clone(), partitions);
        }
        self.ownership.topics.send_replace(Arc::new(registry.for_bucket()));
        match self.save(registry).and(self.write_watermarks()) {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                tracing::warn!(%error, "starting all the same, since uploads make room");
                Ok(())
            }
            other => other,
        }
    }
}

/// Takes the prefix for an empty data directory, and returns the topics that it is to continue.
async fn take_over(
    settings: &Settings,
    archive: &Archive,
    ownership: &Ownership,
) -> Result<Topics> {
    archive.exists().await?;
    let mut archived = archive.topics().await?;
    if ownership::last_known(archive).await?.is_none() {
        super::archive_check::refuse_a_cluster(archive, &archived.found)?;
    }
    archived.found.retain(|topic| topic.cluster_id.as_ref().is_none_or(|id| id == CLUSTER_ID));
    archive.prepare_for_writing().await?;
    // A topic that the record lacks has lost its configs, and may have been exempt from retention.
    let limits = ["retention.ms", "retention.bytes"]
        .into_iter()
        .filter(|key| settings.topic_defaults.contains_key(*key));
    let configs: BTreeMap<_, _> = limits.map(|key| (key.to_owned(), "-1".to_owned())).collect();
    let choose = |recorded: Option<&Topics>| {
        let mut topics = recorded.cloned().unwrap_or_default();
        for topic in archived.found.iter().filter(|topic| topic.current) {
            match topics.existing.get_mut(&topic.name) {
                Some(known) if known.id == topic.id => {
                    known.partitions = known.partitions.max(topic.partitions)
                }
                None if !topics.deleted.contains(&topic.name) => {
                    tracing::warn!(topic = %topic.name, "its configs are not in the archive; it keeps everything until you set them again");
                    let definition = Definition {
                        id: topic.id,
                        partitions: topic.partitions,
                        configs: configs.clone(),
                    };
                    topics.existing.insert(topic.name.clone(), definition);
                }
                _ => {}
            }
        }
        topics
    };
    for (name, error) in &archived.unreadable {
        tracing::error!(topic = %name, %error, "cannot read this topic's archive");
    }
    ownership.acquire(choose).await
}

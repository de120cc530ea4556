//! Starting up: from the data directory, or from the bucket alone if the directory is empty.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio_util::task::AbortOnDropHandle;

use super::files::{open_partition, remove_dir, write_if_changed};
use super::ownership::{self, BucketTopics, Ownership};
use super::registry::{Registry, TopicDefinition};
use super::{CLUSTER_ID, Embedded, Settings};
use crate::archive::{Archive, PartitionId};
use crate::base::{Disk, Error, ErrorKind, IoContext, OsDisk, Result, blocking, lock};
use crate::format::{PartitionIndex, TopicId, names};
use crate::log::LogDir;

impl Embedded {
    /// The first start needs the store, to learn which topics it holds. Later starts do not.
    pub async fn open(settings: Settings, archive: Archive) -> Result<Arc<Self>> {
        let dir = &settings.dir;
        blocking(|| OsDisk.create_dir(dir)).doing("create", dir)?;
        let stored = blocking(|| Registry::read(dir))?;
        let is_first_start = stored.is_none();
        let mut registry = stored.unwrap_or_default();
        if registry.log_id.is_empty() {
            registry.log_id = archive.system.token();
        }
        let inode = blocking(|| OsDisk.stat(dir)).doing("read", dir)?.id.0;
        let ownership = Arc::new(Ownership::new(archive.clone(), registry.log_id.clone(), inode));
        let previous_writer = std::mem::replace(&mut registry.writer, ownership.writer());
        let ownership_task =
            AbortOnDropHandle::new(tokio::spawn(ownership.clone().confirm_until_lost()));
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
            _ownership_task: ownership_task,
        };
        blocking(|| embedded.load())?;
        if is_first_start {
            for error in embedded.continue_awaited_topics().await {
                tracing::error!(%error, "this topic cannot be used until its archive can be read");
            }
        }
        Ok(Arc::new(embedded))
    }

    /// Reconciles the registry with the directories on disk, and opens every partition.
    fn load(&self) -> Result<()> {
        let registry = &mut *lock(&self.registry);
        let dir = &self.settings.dir;
        self.log_config(&BTreeMap::new()).map_err(|error| error.at("embedded.topic_defaults"))?;
        write_if_changed(
            &dir.join(names::META_PROPERTIES),
            format!("cluster.id={CLUSTER_ID}\n").as_bytes(),
        )?;
        let listed = OsDisk.list(dir).doing("list", dir)?;
        for name in
            listed.iter().filter(|name| name.ends_with("-delete") || name.ends_with("-future"))
        {
            OsDisk.remove(&dir.join(name)).doing("remove", &dir.join(name))?;
        }
        let log_dir = LogDir::new(Arc::new(OsDisk), dir.clone());
        for (topic, index) in log_dir.partitions()? {
            let stored_id = log_dir.partition(&topic, index).topic_id()?;
            let topic_id = stored_id.map_or(TopicId::stand_in(&topic), |(id, _)| id);
            // A crash interrupted the recovery of this topic from the bucket. It has no records
            // yet, so it can be created again.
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
            let unregistered = TopicDefinition { id: topic_id, partitions: 0, configs };
            let definition = registry.topics.entry(topic.clone()).or_insert(unregistered);
            definition.partitions = definition.partitions.max(index.0.saturating_add(1));
            if definition.id != topic_id {
                let error =
                    Error::refused("it belongs to another topic of that name; move it away");
                return Err(error.at(log_dir.partition(&topic, index).path.display()));
            }
        }
        registry.deleted.clear();
        let watermarks = log_dir.watermarks()?.offsets;
        for (topic, definition) in &registry.topics {
            let config = self.log_config(&definition.configs)?;
            let partitions = (0..definition.partitions).map(PartitionIndex).map(|index| {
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
                    PartitionId::new(topic.clone(), definition.id, index),
                    config.clone(),
                    durable,
                )
            });
            let partitions = partitions.collect::<Result<_>>()?;
            lock(&self.partitions).insert(topic.clone(), partitions);
        }
        self.ownership.topics.send_replace(Arc::new(registry.for_bucket()));
        match self.save_registry(registry).and(self.write_checkpoints()) {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                tracing::warn!(%error, "starting all the same, since uploads make room");
                Ok(())
            }
            other => other,
        }
    }
}

/// Takes the prefix for an empty data directory, and returns the archived topics to continue.
async fn take_over(
    settings: &Settings,
    archive: &Archive,
    ownership: &Ownership,
) -> Result<BucketTopics> {
    archive.exists().await?;
    let mut archived = archive.topics().await?;
    if ownership::read_owner_document(archive).await?.is_none() {
        super::archive_check::refuse_cluster_archive(archive, &archived.found)?;
    }
    archived.found.retain(|topic| topic.cluster_id.as_ref().is_none_or(|id| id == CLUSTER_ID));
    archive.prepare_for_writing().await?;
    // A topic that the owner document lacks has lost its configs. It may have been exempt from the
    // default retention, so it gets unlimited retention.
    let limits = ["retention.ms", "retention.bytes"]
        .into_iter()
        .filter(|key| settings.topic_defaults.contains_key(*key));
    let configs: BTreeMap<_, _> = limits.map(|key| (key.to_owned(), "-1".to_owned())).collect();
    let choose_topics = |recorded: Option<&BucketTopics>| {
        let mut topics = recorded.cloned().unwrap_or_default();
        for topic in archived.found.iter().filter(|topic| topic.current) {
            match topics.existing.get_mut(&topic.name) {
                Some(definition) if definition.id == topic.id => {
                    definition.partitions = definition.partitions.max(topic.partitions)
                }
                None if !topics.deleted.contains(&topic.name) => {
                    tracing::warn!(topic = %topic.name, "its configs are not in the archive; it keeps everything until you set them again");
                    let definition = TopicDefinition {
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
    ownership.acquire(choose_topics).await
}

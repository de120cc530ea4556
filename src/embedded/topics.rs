//! Creating, altering and deleting topics. Each change blocks on the disk.

use super::deleted::ExpiringTopic;
use super::files::{create_dir, open_partition, remove_dir};
use super::registry::{Registry, TopicDefinition};
use super::{Configs, Embedded};
use crate::archive::{PartitionId, Topic};
use crate::base::{Error, ErrorKind, Result, TopicName, lock, unpredictable_uuid};
use crate::format::{LeaderEpoch, Offset, PartitionIndex, TopicId};

/// Over all topics. Each partition takes at least two file descriptors.
const MAX_PARTITIONS: usize = 10_000;

impl Embedded {
    /// Creates a topic. Fails with `Conflict` if the name is taken.
    pub fn create(&self, name: &TopicName, partitions: i32, configs: Configs) -> Result<()> {
        let registry = &mut *lock(&self.registry);
        if registry.topics.contains_key(name) || registry.awaited.contains_key(name) {
            return Err(Error::new(
                ErrorKind::Conflict,
                format_args!("Topic '{name}' already exists."),
            ));
        }
        // Kafka avoids ids whose text starts with a dash, which tools would take for a flag.
        let id = TopicId(uuid::Uuid::from_u128(unpredictable_uuid().as_u128() & u128::MAX >> 1));
        self.define_topic(registry, name, TopicDefinition { id, partitions, configs }, &[])
    }

    /// Changes a topic's configs, or raises its number of partitions.
    pub fn alter(
        &self,
        name: &TopicName,
        change: impl FnOnce(&mut i32, &mut Configs) -> Result<()>,
    ) -> Result<()> {
        let registry = &mut *lock(&self.registry);
        let missing = || Error::new(ErrorKind::Missing, format_args!("there is no topic {name}"));
        let mut topic = registry.topics.get(name).cloned().ok_or_else(missing)?;
        change(&mut topic.partitions, &mut topic.configs)?;
        self.define_topic(registry, name, topic, &[])
    }

    /// Creates or updates a topic. New directories are made before the registry is saved, and after
    /// a crash the next start registers them.
    ///
    /// `starts` has the first epoch and offset of each partition that continues an archive.
    pub(super) fn define_topic(
        &self,
        registry: &mut Registry,
        name: &TopicName,
        topic: TopicDefinition,
        starts: &[(LeaderEpoch, Offset)],
    ) -> Result<()> {
        self.check_prefix_not_lost()?;
        let config = self.log_config(&topic.configs)?;
        let mut partitions = lock(&self.partitions).get(name).cloned().unwrap_or_default();
        let old_count = partitions.len();
        if self.all_partitions().len() - old_count + topic.partitions as usize > MAX_PARTITIONS {
            return Err(Error::usage(format_args!(
                "the embedded log holds at most {MAX_PARTITIONS} partitions"
            )));
        }
        let id = |index| PartitionId::new(name.clone(), topic.id, PartitionIndex(index));
        let mut created_count = 0;
        let added = (old_count as i32..topic.partitions).try_for_each(|index| {
            let (epoch, start) = starts.get(index as usize).copied().unwrap_or_default();
            create_dir(&self.settings.dir, &id(index), epoch, start)?;
            created_count = index + 1;
            partitions.push(open_partition(
                &self.settings.dir,
                id(index),
                config.clone(),
                Offset::ZERO,
            )?);
            Ok(())
        });
        let previous = registry.topics.insert(name.clone(), topic.clone());
        let awaited = registry.awaited.remove_entry(name);
        if let Err(error) = added.and_then(|()| self.save_registry(registry)) {
            registry.awaited.extend(awaited);
            registry.topics.remove(name);
            registry.topics.extend(previous.map(|previous| (name.clone(), previous)));
            (old_count as i32..created_count)
                .rev()
                .for_each(|index| drop(remove_dir(&self.settings.dir, &id(index))));
            return Err(error);
        }
        partitions.iter().for_each(|partition| partition.log.reconfigure(config.clone()));
        lock(&self.partitions).insert(name.clone(), partitions);
        Ok(())
    }

    /// Removes the local log. As with a broker, the topic's archive stays.
    pub fn delete(&self, topic: &Topic) -> Result<()> {
        let registry = &mut *lock(&self.registry);
        let dir = &self.settings.dir;
        if registry.topics.get(&topic.name).is_none_or(|known| known.id != topic.id) {
            return Ok(());
        }
        self.check_prefix_not_lost()?;
        let definition = registry.topics.remove(&topic.name);
        registry.deleted_names.insert(topic.name.clone());
        registry.deleted.insert(topic.id);
        let partitions = lock(&self.partitions).remove(&topic.name).unwrap_or_default();
        let retention = partitions.first().and_then(|it| it.log.config().retention.age);
        registry.expiring.extend(retention.map(|retention| ExpiringTopic {
            name: topic.name.clone(),
            id: topic.id,
            ends: partitions.iter().map(|it| it.log.next_offset()).collect(),
            retention,
            deleted_at: self.archive.system.now(),
        }));
        // Write the high watermarks first. Otherwise recovery would expect a later topic of this
        // name to reach the deleted topic's offsets.
        if let Err(error) = self.write_checkpoints().and_then(|()| self.save_registry(registry)) {
            registry.deleted.remove(&topic.id);
            registry.expiring.retain(|it| it.id != topic.id);
            registry.topics.extend(definition.map(|definition| (topic.name.clone(), definition)));
            lock(&self.partitions).insert(topic.name.clone(), partitions);
            return Err(error);
        }
        partitions.iter().for_each(|partition| {
            partition.log.retire(Error::unavailable("the topic was deleted"))
        });
        partitions.iter().try_for_each(|partition| remove_dir(dir, &partition.id))?;
        registry.deleted.remove(&topic.id);
        Ok(())
    }
}

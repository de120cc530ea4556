//! The embedded log's topics: a log dir like a broker's, which the ordinary offloader tiers.

mod archive_check;
mod claim;
mod deleted;
mod engine;
mod files;
mod open;
mod ownership;
mod tiering;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

pub use archive_check::check_prefix;
use deleted::Expiring;
use files::{create_dir, open_partition, remove_dir, write, write_checkpoint};
use ownership::{Ownership, State, Topics};

pub use self::engine::{AppendError, Log, LogConfig};
use crate::archive::{Archive, PartitionId, Topic};
use crate::base::{Disk, Error, ErrorKind, OsDisk, Result, TopicName, lock, unpredictable_uuid};
use crate::format::{
    Document, EpochHistory, FileKind, LeaderEpoch, Offset, PartitionIndex, TopicId, checkpoint,
    document, names,
};
use crate::offload::FreeSpace;

/// Keeps a real cluster's sidecars and this log out of each other's topics.
const CLUSTER_ID: &str = "frostline-embedded";
const REGISTRY: &str = "frostline-topics.json";
/// Over all topics. Each takes at least two file descriptors.
const MAX_PARTITIONS: usize = 10_000;

pub type Configs = BTreeMap<String, String>;

#[derive(Clone, Debug)]
pub struct Settings {
    pub dir: PathBuf,
    pub auto_create_topics: bool,
    pub partitions: i32,
    pub topic_defaults: Configs,
    /// Below this, what is archived is evicted at once.
    pub min_free_space: FreeSpace,
    /// Starts on a store that lacks this log's archive or some of it, and gives that up.
    pub archive_is_lost: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Registry {
    topics: BTreeMap<TopicName, Definition>,
    /// Topics whose directories may not all be gone yet.
    deleted: BTreeSet<TopicId>,
    /// Names this data directory in the bucket.
    #[serde(default)]
    log_id: String,
    /// Whether it has ever owned a prefix.
    #[serde(default)]
    has_owned: bool,
    /// Topics of an earlier data directory, whose archives' ends are not known yet.
    #[serde(default)]
    awaited: BTreeMap<TopicName, Definition>,
    /// Those that must not come back from the bucket.
    #[serde(default)]
    deleted_names: BTreeSet<TopicName>,
    #[serde(default)]
    expiring: Vec<Expiring>,
    /// The name that the latest process had in its manifests.
    #[serde(default)]
    writer: String,
}

impl Registry {
    fn read(dir: &Path) -> Result<Option<Self>> {
        let path = dir.join(REGISTRY);
        let stored = OsDisk.read(&path)?.map(|(bytes, _)| document::decode(&bytes));
        stored.transpose().map_err(|error| match error.kind() {
            ErrorKind::Damaged => error
                .at(path.display())
                .remedy("move it away, and the configs come from the bucket"),
            _ => error.at(path.display()),
        })
    }

    fn for_bucket(&self) -> Topics {
        let existing = self.topics.clone().into_iter().chain(self.awaited.clone()).collect();
        Topics { existing, deleted: self.deleted_names.clone(), expiring: self.expiring.clone() }
    }
}

impl Document for Registry {
    const KIND: FileKind = FileKind::TOPIC_REGISTRY;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Definition {
    id: TopicId,
    partitions: i32,
    configs: Configs,
}

pub struct LocalPartition {
    pub id: PartitionId,
    pub log: Log,
    pub epochs: EpochHistory,
    /// The log's end when it was opened.
    opened_at: Offset,
    /// Whether its manifest, if it has one, is known to name this log as its writer.
    is_claimed: AtomicBool,
    /// For syncs that nobody waits for: one runs, and one more may stand in line.
    pub background_sync: (AtomicBool, Mutex<()>),
}

pub struct Embedded {
    pub settings: Settings,
    pub archive: Archive,
    /// Held through each change to the set of topics.
    registry: Mutex<Registry>,
    partitions: Mutex<BTreeMap<TopicName, Vec<Arc<LocalPartition>>>>,
    /// Fires when more records can be read.
    pub flushed: Notify,
    /// What the process before this one wrote under that name is known to be this log's.
    previous_writer: String,
    ownership: Arc<Ownership>,
    _keeper: AbortOnDropHandle<()>,
}

impl Embedded {
    pub fn topics(&self) -> Vec<Topic> {
        lock(&self.partitions).values().filter_map(|partitions| describe(partitions)).collect()
    }

    pub fn topic(&self, name: &str) -> Option<Topic> {
        describe(lock(&self.partitions).get(&name.parse().ok()?)?)
    }

    pub fn topic_by_id(&self, id: TopicId) -> Option<Topic> {
        describe(
            lock(&self.partitions)
                .values()
                .find(|all| all.first().is_some_and(|first| first.id.topic_id == id))?,
        )
    }

    pub fn partition(&self, id: &PartitionId) -> Option<Arc<LocalPartition>> {
        let found = lock(&self.partitions).get(&id.topic)?.get(id.index.0 as usize).cloned();
        found.filter(|partition| partition.id == *id)
    }

    pub fn all_partitions(&self) -> Vec<Arc<LocalPartition>> {
        lock(&self.partitions).values().flatten().cloned().collect()
    }

    /// The configs that were set on the topic itself.
    pub fn configs(&self, name: &TopicName) -> Configs {
        lock(&self.registry).topics.get(name).map(|topic| topic.configs.clone()).unwrap_or_default()
    }

    pub fn log_config(&self, configs: &Configs) -> Result<LogConfig> {
        LogConfig::parse(
            self.settings
                .topic_defaults
                .iter()
                .chain(configs)
                .map(|(key, value)| (key.as_str(), value.as_str())),
        )
    }

    /// `Conflict` if the name is taken.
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
        self.define(registry, name, Definition { id, partitions, configs }, &[])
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
        self.define(registry, name, topic, &[])
    }

    /// Directories come first. After a crash, the next start adopts those that are not registered.
    /// `starts` has the epoch and offset of each partition that continues an archive.
    fn define(
        &self,
        registry: &mut Registry,
        name: &TopicName,
        topic: Definition,
        starts: &[(LeaderEpoch, Offset)],
    ) -> Result<()> {
        self.check_not_lost()?;
        let config = self.log_config(&topic.configs)?;
        let mut partitions = lock(&self.partitions).get(name).cloned().unwrap_or_default();
        let existing = partitions.len();
        if self.all_partitions().len() - existing + topic.partitions as usize > MAX_PARTITIONS {
            return Err(Error::usage(format_args!(
                "the embedded log holds at most {MAX_PARTITIONS} partitions"
            )));
        }
        let id = |index| PartitionId::new(name.clone(), topic.id, PartitionIndex(index));
        let mut created = 0;
        let added = (existing as i32..topic.partitions).try_for_each(|index| {
            let (epoch, start) = starts.get(index as usize).copied().unwrap_or_default();
            create_dir(&self.settings.dir, &id(index), epoch, start)?;
            created = index + 1;
            partitions.push(open_partition(
                &self.settings.dir,
                id(index),
                config.clone(),
                Offset::ZERO,
            )?);
            Ok(())
        });
        let before = registry.topics.insert(name.clone(), topic.clone());
        let awaited = registry.awaited.remove_entry(name);
        if let Err(error) = added.and_then(|()| self.save(registry)) {
            registry.awaited.extend(awaited);
            registry.topics.remove(name);
            registry.topics.extend(before.map(|before| (name.clone(), before)));
            (existing as i32..created)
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
        let (registry, dir) = (&mut *lock(&self.registry), &self.settings.dir);
        if registry.topics.get(&topic.name).is_none_or(|known| known.id != topic.id) {
            return Ok(());
        }
        self.check_not_lost()?;
        let definition = registry.topics.remove(&topic.name);
        registry.deleted_names.insert(topic.name.clone());
        registry.deleted.insert(topic.id);
        let partitions = lock(&self.partitions).remove(&topic.name).unwrap_or_default();
        let retention = partitions.first().and_then(|it| it.log.config().retention.age);
        registry.expiring.extend(retention.map(|retention| Expiring {
            name: topic.name.clone(),
            id: topic.id,
            ends: partitions.iter().map(|it| it.log.next_offset()).collect(),
            retention,
            deleted_at: self.archive.system.now(),
        }));
        // Watermarks first, or a later topic of this name would be held to this one's.
        if let Err(error) = self.write_watermarks().and_then(|()| self.save(registry)) {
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

    fn save(&self, registry: &Registry) -> Result<()> {
        write(&self.settings.dir.join(REGISTRY), &document::encode(registry)?)?;
        self.ownership.topics.send_replace(Arc::new(registry.for_bucket()));
        Ok(())
    }

    /// The name that its manifests must have as their writer.
    pub fn writer(&self) -> String {
        self.ownership.writer()
    }

    /// Gives the bucket a moment to hear of a change to the topics.
    pub async fn topics_saved(&self) {
        self.ownership.saved().await;
    }

    fn check_not_lost(&self) -> Result<()> {
        if let State::Lost(error) = &*self.ownership.state.borrow() {
            Err(error.clone())
        } else {
            Ok(())
        }
    }

    fn watermarks(&self) -> checkpoint::PartitionOffsets {
        self.all_partitions()
            .iter()
            .map(|p| ((p.id.topic.clone(), p.id.index), p.log.offsets().end))
            .collect()
    }

    /// The caller holds `registry`. The offloader reads these files, and recovery the watermarks.
    fn write_watermarks(&self) -> Result<()> {
        // The cleaner's comes first, so that no record of a compacted topic is uploaded without it.
        let compacted =
            self.all_partitions().into_iter().filter(|it| it.log.config().compaction.is_some());
        let cleaned =
            compacted.map(|it| ((it.id.topic.clone(), it.id.index), it.log.first_dirty()));
        let checkpoints = [
            (names::CLEANER_OFFSETS, cleaned.collect()),
            (names::HIGH_WATERMARKS, self.watermarks()),
        ];
        let written = checkpoints.map(|(name, offsets)| {
            write_checkpoint(
                &self.settings.dir.join(name),
                checkpoint::write_offsets(&offsets).as_bytes(),
            )
        });
        written.into_iter().collect()
    }
}

fn describe(partitions: &[Arc<LocalPartition>]) -> Option<Topic> {
    let PartitionId { topic, topic_id, .. } = partitions.first()?.id.clone();
    Some(Topic {
        name: topic,
        id: topic_id,
        partitions: partitions.len() as i32,
        current: true,
        cluster_id: None,
        shredding: None,
        awaits_subject: false,
        broker_id: None,
        set_aside: None,
    })
}

//! The embedded log's topics. They live in a log dir like a broker's, which the ordinary
//! `Offloader` archives.
//!
//! `engine` is one partition's log. The other modules manage the set of topics, and make sure that
//! only one embedded log writes to a prefix (a store URL).

mod archive_check;
mod claim;
mod deleted;
mod engine;
mod files;
mod open;
mod ownership;
mod registry;
mod tiering;
mod topics;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

pub use archive_check::check_prefix;
use files::{write_checkpoint, write_if_changed};
use ownership::{Ownership, OwnershipState};
use registry::{REGISTRY_FILE, Registry};

pub use self::engine::{AppendError, Log, LogConfig};
use crate::archive::{Archive, PartitionId, Topic};
use crate::base::{Result, Timestamp, TopicName, lock};
use crate::format::{EpochHistory, Offset, TopicId, checkpoint, document, names};
use crate::offload::FreeSpace;

/// Keeps a real cluster's sidecars and this log out of each other's topics.
pub const CLUSTER_ID: &str = "frostline-embedded";

/// Topic configs under Kafka's names, such as `retention.ms`.
pub type Configs = BTreeMap<String, String>;

#[derive(Clone, Debug)]
pub struct Settings {
    pub dir: PathBuf,
    pub auto_create_topics: bool,
    /// For a topic that is created without a partition count.
    pub partitions: i32,
    pub topic_defaults: Configs,
    /// With less free space than this, archived segments are evicted regardless of local retention.
    pub min_free_space: FreeSpace,
    /// Start even if the store lacks all or part of this log's archive, and give up those records.
    pub archive_is_lost: bool,
}

/// One open partition of the embedded log.
pub struct LocalPartition {
    pub id: PartitionId,
    pub log: Log,
    pub epochs: EpochHistory,
    /// The log's end offset when this process opened it.
    end_at_open: Offset,
    /// Whether the partition's manifest, if there is one, is known to name this log as its writer.
    is_claimed: AtomicBool,
    pub background_flush: BackgroundFlush,
}

/// Limits the flushes that no producer waits for: one runs, and at most one more is queued.
#[derive(Default)]
pub struct BackgroundFlush {
    pub is_queued: AtomicBool,
    pub running: Mutex<()>,
}

/// The embedded log: all of its topics, and its ownership of the archive's prefix.
pub struct Embedded {
    pub settings: Settings,
    pub archive: Archive,
    /// Held through each change to the set of topics, including the file I/O.
    registry: Mutex<Registry>,
    partitions: Mutex<BTreeMap<TopicName, Vec<Arc<LocalPartition>>>>,
    /// Fires when more records can be read.
    pub flushed: Notify,
    /// The previous process's writer name. A manifest with that writer holds this log's records.
    previous_writer: String,
    ownership: Arc<Ownership>,
    _ownership_task: AbortOnDropHandle<()>,
}

impl Embedded {
    pub fn topics(&self) -> Vec<Topic> {
        lock(&self.partitions).values().filter_map(|partitions| topic_of(partitions)).collect()
    }

    pub fn topic(&self, name: &str) -> Option<Topic> {
        topic_of(lock(&self.partitions).get(&name.parse().ok()?)?)
    }

    pub fn topic_by_id(&self, id: TopicId) -> Option<Topic> {
        topic_of(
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

    /// Validates `configs`, and applies them over the topic defaults.
    pub fn log_config(&self, configs: &Configs) -> Result<LogConfig> {
        LogConfig::parse(
            self.settings
                .topic_defaults
                .iter()
                .chain(configs)
                .map(|(key, value)| (key.as_str(), value.as_str())),
        )
    }

    /// Writes the registry to disk. The ownership task then copies its topics to the bucket.
    fn save_registry(&self, registry: &Registry) -> Result<()> {
        write_if_changed(&self.settings.dir.join(REGISTRY_FILE), &document::encode(registry)?)?;
        self.ownership.topics.send_replace(Arc::new(registry.for_bucket()));
        Ok(())
    }

    /// This process's writer name, which each of its manifests must have.
    pub fn writer(&self) -> String {
        self.ownership.writer()
    }

    /// Waits briefly for a change to the topics to be saved in the bucket.
    pub async fn wait_until_topics_saved(&self) {
        self.ownership.wait_until_saved().await;
    }

    /// Fails if another embedded log has taken the prefix over.
    fn check_prefix_not_lost(&self) -> Result<()> {
        if let OwnershipState::Lost(error) = &*self.ownership.state.borrow() {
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

    /// Writes the cleaner's checkpoint and the high watermarks. The offloader reads both files, and
    /// recovery reads the high watermarks. The caller must hold `registry`.
    fn write_checkpoints(&self) -> Result<()> {
        // The cleaner's checkpoint comes first, so that the offloader knows that a topic is
        // compacted before it uploads any of its records.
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

fn topic_of(partitions: &[Arc<LocalPartition>]) -> Option<Topic> {
    let PartitionId { topic, topic_id, .. } = partitions.first()?.id.clone();
    Some(Topic {
        name: topic,
        id: topic_id,
        partitions: partitions.len() as i32,
        current: true,
        cluster_id: None,
        shredding: None,
        awaits_subject: false,
        created_at: Timestamp::NONE,
        broker_id: None,
        former_ids: Vec::new(),
        adoptions: Arc::default(),
        set_aside: None,
    })
}

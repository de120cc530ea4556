//! Restores into a running cluster, over Kafka's protocol.
//!
//! `ClusterPlan::new` asks and checks everything first, and changes nothing. The steps then run in
//! this order: topics, ACLs, records, groups. Each can be repeated.

mod acls;
mod batcher;
mod configs;
mod copy;
mod groups;
mod limits;
mod plan;
mod progress;
mod records;
mod rename;
mod resume;
mod topics;

use std::sync::Arc;

pub use self::configs::ConfigOverride;
pub use self::copy::CopiedPartition;
pub use self::groups::{GroupMove, offsets_lost};
pub use self::plan::{ClusterPlan, PlannedCopy};
pub use self::rename::Rename;
pub use self::topics::TargetTopic;
use crate::archive::Archive;
use crate::base::globs::Globs;
use crate::base::{Throttle, Timestamp};
use crate::client::Client;
use crate::shred::KeyStore;

/// Which parts to restore.
#[derive(Clone, Copy, Debug)]
pub struct Parts {
    pub topics: bool,
    pub acls: bool,
    pub records: bool,
    pub groups: bool,
}

pub struct Settings {
    pub parts: Parts,
    /// Patterns or public names. Empty chooses every topic.
    pub topics: Vec<String>,
    /// `None` chooses every group.
    pub groups: Option<Globs>,
    pub renames: Vec<Rename>,
    pub from_time: Option<Timestamp>,
    pub to_time: Option<Timestamp>,
    pub replication_factor: Option<i16>,
    pub configs: Vec<ConfigOverride>,
    pub bytes_per_second: Option<u64>,
    /// Use the metadata as it was saved by this time, and not the newest.
    pub metadata_time: Option<Timestamp>,
}

/// What all steps of one restore share.
pub struct Context {
    archive: Archive,
    keys: Option<Arc<KeyStore>>,
    client: Arc<Client>,
    throttle: Option<Throttle>,
    pub settings: Settings,
}

impl Context {
    pub fn new(
        archive: Archive,
        keys: Option<Arc<KeyStore>>,
        client: Arc<Client>,
        settings: Settings,
    ) -> Self {
        Self {
            archive,
            keys,
            client,
            throttle: settings.bytes_per_second.map(Throttle::new),
            settings,
        }
    }
}

#[cfg(test)]
mod tests;

//! The file in which a data directory lists its topics and their configs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Configs;
use super::deleted::ExpiringTopic;
use super::ownership::BucketTopics;
use crate::base::{Disk, ErrorKind, OsDisk, Result, TopicName};
use crate::format::{Document, FileKind, TopicId, document};

pub const REGISTRY_FILE: &str = "frostline-topics.json";

/// The data directory's list of topics, as stored in `REGISTRY_FILE`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Registry {
    pub topics: BTreeMap<TopicName, TopicDefinition>,
    /// Deleted topics whose directories may not all be removed yet.
    pub deleted: BTreeSet<TopicId>,
    /// Identifies this data directory in the bucket.
    #[serde(default)]
    pub log_id: String,
    /// Whether this data directory has ever owned a prefix.
    #[serde(default)]
    pub has_owned: bool,
    /// Topics that another data directory archived. Each is opened here once the end offsets of its
    /// archive have been read.
    #[serde(default)]
    pub awaited: BTreeMap<TopicName, TopicDefinition>,
    /// Deleted topics, which must not be recovered from the bucket.
    #[serde(default)]
    pub deleted_names: BTreeSet<TopicName>,
    #[serde(default)]
    pub expiring: Vec<ExpiringTopic>,
    /// The writer name that the latest process used in manifests.
    #[serde(default)]
    pub writer: String,
}

impl Registry {
    pub fn read(dir: &Path) -> Result<Option<Self>> {
        let path = dir.join(REGISTRY_FILE);
        let stored = OsDisk.read(&path)?.map(|(bytes, _)| document::decode(&bytes));
        stored.transpose().map_err(|error| match error.kind() {
            ErrorKind::Damaged => error
                .at(path.display())
                .remedy("move it away, and the configs come from the bucket"),
            _ => error.at(path.display()),
        })
    }

    /// The topics as the owner document in the bucket should list them.
    pub fn for_bucket(&self) -> BucketTopics {
        let existing = self.topics.clone().into_iter().chain(self.awaited.clone()).collect();
        BucketTopics {
            existing,
            deleted: self.deleted_names.clone(),
            expiring: self.expiring.clone(),
        }
    }
}

impl Document for Registry {
    const KIND: FileKind = FileKind::TOPIC_REGISTRY;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicDefinition {
    pub id: TopicId,
    pub partitions: i32,
    pub configs: Configs,
}

//! The list of the offloaders that read the cluster over the protocol, by which they share its
//! partitions. It only saves work: no record is lost if it is wrong, damaged or missing.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Archive, Manifest};
use crate::base::{Result, System, Timestamp};
use crate::format::{Document, FileKind};

const KEY: &str = "=cluster/offloaders.json";
const NAME_PREFIX: &str = "cluster-";

/// By the name that each has as a manifest's writer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offloaders(pub BTreeMap<String, Presence>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Presence {
    /// When it last wrote this, which it does only while records are pending.
    pub seen_at: Timestamp,
    /// A digest of its choice of topics. Only those with the same digest share partitions.
    pub topics: u32,
    /// It has fetched records since its last entry, and none of its partitions is failing.
    pub is_working: bool,
}

impl Document for Offloaders {
    const KIND: FileKind = FileKind::OFFLOADERS;
}

impl Offloaders {
    pub fn new_name(system: &System) -> String {
        format!("{NAME_PREFIX}{}", system.token())
    }
}

/// Whether a manifest's writer reads over the protocol, and so has no pins.
pub fn reads_cluster(writer: &str) -> bool {
    writer.starts_with(NAME_PREFIX)
}

impl Manifest {
    /// Whether its writer reads a broker's disk.
    pub fn has_sidecar(&self) -> bool {
        !self.writer.is_empty() && !reads_cluster(&self.writer)
    }
}

impl Archive {
    /// A missing or damaged list counts as empty.
    pub async fn offloaders(&self) -> Result<Offloaders> {
        Ok(self.examine::<Offloaders>(KEY).await?.sound().cloned().unwrap_or_default())
    }

    pub async fn edit_offloaders(&self, edit: impl Fn(&mut Offloaders)) -> Result<Offloaders> {
        let edited = |stored: Option<Offloaders>| {
            let mut offloaders = stored.unwrap_or_default();
            edit(&mut offloaders);
            Ok(offloaders)
        };
        self.update(KEY, edited).await
    }
}

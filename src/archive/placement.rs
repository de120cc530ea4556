//! Where a new cluster has put the topics that `restore` created for it to adopt. A stopped broker
//! cannot be asked, so this is how each broker's adoption knows of the others.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Archive;
use crate::base::{Result, TopicName};
use crate::client::NodeId;
use crate::format::{Document, FileKind, PartitionIndex, TopicId};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub topics: BTreeMap<TopicName, PlacedTopic>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlacedTopic {
    /// Its id on the new cluster.
    pub topic_id: TopicId,
    /// The id that the archive which it continues is stored under.
    pub source: TopicId,
    pub partitions: i32,
    pub compacts: bool,
    /// Each broker's replicas that have not adopted the archive yet.
    pub unadopted: BTreeMap<NodeId, BTreeSet<PartitionIndex>>,
}

impl Document for Placement {
    const KIND: FileKind = FileKind::PLACEMENT;
}

impl Placement {
    pub fn note_adopted(&mut self, node: NodeId, topic: &TopicName, index: PartitionIndex) {
        let Some(PlacedTopic { unadopted, .. }) = self.topics.get_mut(topic) else { return };
        unadopted.entry(node).or_default().remove(&index);
        unadopted.retain(|_, indexes| !indexes.is_empty());
    }

    /// For each broker that has any, the names of its replicas that have not adopted the archive.
    pub fn unadopted(&self) -> BTreeMap<NodeId, Vec<String>> {
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for (name, topic) in &self.topics {
            for (&node, indexes) in &topic.unadopted {
                let replicas = indexes.iter().map(|index| format!("{name}-{index}"));
                found.entry(node).or_default().extend(replicas);
            }
        }
        found
    }
}

/// A cluster id can be any text, so the name has its hash.
fn key(cluster_id: &str) -> String {
    format!("=cluster/placement-{:016x}.json", crc_fast::crc64_nvme(cluster_id.as_bytes()))
}

impl Archive {
    pub async fn placement(&self, cluster_id: &str) -> Result<Option<Placement>> {
        Ok(self.examine::<Placement>(&key(cluster_id)).await?.sound().cloned())
    }

    /// Applies `edit`, perhaps several times, and returns what is stored.
    pub async fn edit_placement(
        &self,
        cluster_id: &str,
        edit: impl Fn(&mut Placement),
    ) -> Result<Placement> {
        let edited = |stored: Option<Placement>| {
            let mut placement = stored.unwrap_or_default();
            edit(&mut placement);
            Ok(placement)
        };
        self.update(&key(cluster_id), edited).await
    }
}

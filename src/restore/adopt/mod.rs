//! Makes a new cluster continue an archive. It runs once on each stopped broker.
//!
//! The first run fences the old cluster and fixes each partition's end (`fence`). Every run then
//! replaces its broker's empty partitions by ones that end there (`replica`). Each step can be
//! repeated, and brokers may run at once.

mod fence;
mod plan;
mod replica;
mod silence;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

pub use self::plan::AdoptionPlan;
use self::plan::PlannedTopic;
pub use self::replica::EmptyReplica;
use super::job::load_history;
use super::{Restore, Restored};
use crate::archive::PartitionId;
use crate::base::{Error, Result, Timestamp};
use crate::client::NodeId;
use crate::format::{Offset, PartitionIndex};
use crate::replay::{History, Isolation};

pub struct Settings {
    pub log_dir: PathBuf,
    /// The brokers get the records from this time on. Without it they get none, unless the topic is
    /// compacted.
    pub from_time: Option<Timestamp>,
    pub segment_bytes: u64,
}

impl AdoptionPlan {
    async fn history(&self, topic: &PlannedTopic, index: PartitionIndex) -> Result<History> {
        let id = PartitionId::new(topic.source.name.clone(), topic.source.id, index);
        load_history(self.archive.partition(id), self.keys.as_ref()).await
    }

    /// The offsets that a replica gets. The new cluster's first record will follow them.
    pub async fn offsets_for(&self, replica: &EmptyReplica) -> Result<Range<Offset>> {
        let topic = &self.topics[&replica.topic];
        self.tail(topic, &self.history(topic, replica.index).await?).await
    }

    async fn tail(&self, topic: &PlannedTopic, history: &History) -> Result<Range<Offset>> {
        let manifest = &history.manifest;
        let end = match manifest.is_adopted_by(topic.topic_id) {
            true => manifest.adopted_at(),
            false => manifest.next_offset + manifest.open_transactions.0.len() as i64,
        };
        let (wanted, floor) = if topic.compacts {
            (compacted_from(history), manifest.start_offset)
        } else if let Some(time) = self.settings.from_time {
            let found = history.seek(time, Isolation::Restore).await?;
            // A broker would pass what the archive lacks without a word, and the proxy does not.
            let lacking = manifest.unaccepted_gaps().pop().map(|gap| gap.end);
            let lacking = lacking.max(manifest.unaccepted_missed_tombstones_below());
            (found.map_or(end, |it| it.offset), lacking.unwrap_or(manifest.start_offset))
        } else {
            (end, end)
        };
        Ok(history.last_without_open(wanted, floor).await?.min(end)..end)
    }

    /// Replaces one replica's directory. `fence` must have succeeded.
    pub async fn write(&self, replica: &EmptyReplica) -> Result<Restored> {
        let topic = &self.topics[&replica.topic];
        let history = self.history(topic, replica.index).await?;
        if !history.manifest.is_adopted_by(topic.topic_id) {
            return Err(Error::refused("another cluster has adopted it meanwhile"));
        }
        let offsets = self.tail(topic, &history).await?;
        let restore = Restore {
            from_offset: Some(offsets.start),
            to_offset: Some(offsets.end),
            from_time: None,
            to_time: None,
            topic_id: Some(topic.topic_id),
            keep_epochs: false,
            segment_bytes: self.settings.segment_bytes,
        };
        replica.replace(&self.log_dir, &history, restore).await
    }

    /// Records that `replicas` have adopted the archive, and returns those of the cluster that have
    /// not. `None` if nothing recorded where the replicas are.
    pub async fn finish(
        &self,
        replicas: &[EmptyReplica],
    ) -> Result<Option<BTreeMap<NodeId, Vec<String>>>> {
        if !self.is_placed {
            return Ok(None);
        }
        let placement = self.archive.edit_placement(&self.cluster_id, |placement| {
            for replica in replicas.iter().chain(&self.adopted) {
                placement.note_adopted(self.node, &replica.topic, replica.index);
            }
        });
        Ok(Some(placement.await?.unadopted()))
    }
}

/// Where a compacted topic's table begins. What the archive has from before the topic was compacted
/// was no longer on the old brokers, and a cleaner must not get at it.
fn compacted_from(history: &History) -> Offset {
    let manifest = &history.manifest;
    manifest.broker_cleaning.map_or(Offset::ZERO, |it| it.from).max(manifest.start_offset)
}

#[cfg(test)]
pub mod tests;

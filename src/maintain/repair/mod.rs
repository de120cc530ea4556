//! Rebuilds what is lost or damaged in the bucket from the objects that remain.
//!
//! A repair deletes nothing, and each step is one conditional write, so it is safe to stop and to
//! repeat. A dry run does the same work on a store that discards writes.
//!
//! *Sound* means undamaged throughout this directory.

mod batch_scanner;
mod choice;
mod manifest;
mod records;
mod segments;
mod step;
mod topic;
mod unindexed;
mod unlisted;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use step::RepairStep;
pub use topic::ConfiguredShredding;

use crate::archive::{Adoption, Archive, ObjectName, Partition, Topic, Uploads};
use crate::base::{ErrorKind, Result};

/// A repair can lose a race, because sidecars and maintainers may be committing to a sound
/// manifest.
const ATTEMPTS: usize = 5;

/// Repairs an archive's `topic.json` files and partitions.
pub struct Repair {
    pub archive: Archive,
    pub uploads: Arc<Uploads>,
    /// Whether to read every byte. Otherwise only damage that sizes and indexes show is found.
    pub deep: bool,
}

/// One partition's repair.
struct PartitionRepair<'a> {
    repair: &'a Repair,
    partition: Partition,
    /// Whether the topic is shredded.
    sealed: bool,
    /// According to `topic.json`.
    adoptions: &'a [Adoption],
    steps: &'a mut Vec<RepairStep>,
    /// Called with the bytes just read, and with bytes to add to the total that will be read.
    progress: &'a (dyn Fn(u64, u64) + Send + Sync),
    /// Segments that this run has read or written, and knows to be sound.
    sound_segments: BTreeSet<ObjectName>,
}

impl Repair {
    /// Repairs one partition, and adds each step to `steps`, even if a later one fails. Returns the
    /// histories, current or earlier, in which damage has left gaps.
    pub async fn partition(
        &self,
        topic: &Topic,
        partition: &Partition,
        steps: &mut Vec<RepairStep>,
        progress: &(dyn Fn(u64, u64) + Send + Sync),
    ) -> Result<Vec<Partition>> {
        let mut repair = PartitionRepair {
            repair: self,
            partition: partition.current(),
            sealed: topic.shredding.is_some(),
            adoptions: topic.adoptions_of(partition.id.index),
            steps,
            progress,
            sound_segments: BTreeSet::new(),
        };
        for _ in 1..ATTEMPTS {
            match repair.run().await {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                other => return other,
            }
        }
        repair.run().await
    }
}

impl PartitionRepair<'_> {
    async fn run(&mut self) -> Result<Vec<Partition>> {
        // The manifest comes first, because uploads wait for it and the rest can take hours.
        self.repair_manifest().await?;
        let has_new_gap = self.steps.iter().any(|step| matches!(step, RepairStep::Gap(_)));
        if self.repair_segments().await? || has_new_gap {
            // A new gap may be fillable: the segments that a damaged one replaced may still exist,
            // and the rebuilt manifest can confirm more batches of a damaged object.
            self.repair_manifest().await?;
        }
        self.repair_copies().await?;
        let manifest = self.partition.manifest().await?;
        let mut damaged = Vec::new();
        for history in self.partition.histories(&manifest) {
            if !history.history_in(manifest.clone()).await?.damaged_offsets().is_empty() {
                damaged.push(history);
            }
        }
        Ok(damaged)
    }
}

#[cfg(test)]
mod tests;

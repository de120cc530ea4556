//! Rebuilds what is lost or damaged in the bucket from the objects that remain.
//!
//! It deletes nothing, and each step is one conditional write, so it is safe to stop and to repeat.
//! A dry run is the same work on a store whose writes go nowhere.

mod choice;
mod manifest;
mod pieces;
mod records;
mod segments;
mod step;
mod topic;
mod unlisted;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use step::RepairStep;
pub use topic::Configured;

use crate::archive::{Archive, ObjectName, Partition, Topic, Uploads};
use crate::base::{ErrorKind, Result};

/// Sidecars and maintainers may be committing to a manifest that is sound.
const ATTEMPTS: usize = 5;

pub struct Repair {
    pub archive: Archive,
    pub uploads: Arc<Uploads>,
    /// Whether to read every byte. Otherwise only damage that sizes and indexes show is found.
    pub deep: bool,
}

/// One partition's repair.
struct Work<'a> {
    repair: &'a Repair,
    partition: Partition,
    sealed: bool,
    steps: &'a mut Vec<RepairStep>,
    /// Told of each run of bytes that is read, and of how many more will be.
    progress: &'a (dyn Fn(u64, u64) + Send + Sync),
    /// Segments that this run has read or written, and knows to be sound.
    sound: BTreeSet<ObjectName>,
}

impl Repair {
    /// Adds what it has done to `steps`, even if it then fails. Returns each history in
    /// which damage has left gaps.
    pub async fn partition(
        &self,
        topic: &Topic,
        partition: &Partition,
        steps: &mut Vec<RepairStep>,
        progress: &(dyn Fn(u64, u64) + Send + Sync),
    ) -> Result<Vec<Partition>> {
        let mut work = Work {
            repair: self,
            partition: partition.current(),
            sealed: topic.shredding.is_some(),
            steps,
            progress,
            sound: BTreeSet::new(),
        };
        for _ in 1..ATTEMPTS {
            match work.run().await {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                other => return other,
            }
        }
        work.run().await
    }
}

impl Work<'_> {
    async fn run(&mut self) -> Result<Vec<Partition>> {
        // The manifest comes first, because uploads wait for it and the rest can take hours.
        self.repair_manifest().await?;
        let has_new_gap = self.steps.iter().any(|step| matches!(step, RepairStep::Gap(_)));
        if self.repair_segments().await? || has_new_gap {
            // An object that a damaged one had replaced may still be there, and a rebuilt manifest
            // can vouch for more of a damaged one.
            self.repair_manifest().await?;
        }
        self.repair_copies().await?;
        let listing = self.partition.manifest().await?;
        let mut damaged = Vec::new();
        for history in self.partition.histories(&listing) {
            if !history.history_in(listing.clone()).await?.damaged_offsets().is_empty() {
                damaged.push(history);
            }
        }
        Ok(damaged)
    }
}

#[cfg(test)]
mod tests;

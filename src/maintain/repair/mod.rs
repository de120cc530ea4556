//! Rebuilds what is lost or damaged in the bucket from the objects that remain.
//!
//! It deletes nothing, and each step is one conditional write, so it is safe to stop and to repeat.
//! A dry run is the same work on a store whose writes go nowhere.

mod choice;
mod manifest;
mod records;
mod segments;
mod step;
mod topic;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use step::Step;

use crate::archive::{Archive, ObjectName, Partition, Topic, Uploads};
use crate::error::{ErrorKind, Result};
use crate::format::Offset;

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
    steps: &'a mut Vec<Step>,
    /// Told of each run of bytes that is read, and of how many more will be.
    progress: &'a (dyn Fn(u64, u64) + Send + Sync),
    /// Segments that this run has read or written, and knows to be sound.
    sound: BTreeSet<ObjectName>,
}

impl Repair {
    /// Adds what it has done to `steps`, even if it then fails. Returns the gaps that damage has left,
    /// which only a replica can fill.
    pub async fn partition(
        &self,
        topic: &Topic,
        partition: &Partition,
        steps: &mut Vec<Step>,
        progress: &(dyn Fn(u64, u64) + Send + Sync),
    ) -> Result<Vec<std::ops::Range<Offset>>> {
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
    async fn run(&mut self) -> Result<Vec<std::ops::Range<Offset>>> {
        // The manifest comes first, because uploads wait for it and the rest can take hours.
        self.repair_manifest().await?;
        if self.repair_segments().await? {
            // An object that a damaged one had replaced may still be there.
            self.repair_manifest().await?;
        }
        Ok(self.partition.manifest().await?.damaged_offsets())
    }
}

#[cfg(test)]
mod tests;

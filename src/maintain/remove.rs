//! Deletes all that the archive holds of a topic.

use std::time::Duration;

use super::collect::Collector;
use crate::archive::{Archive, Change, Divergence, Manifest, Partition, Topic};
use crate::base::{Result, Timestamp};

/// The partitions that `frostline remove` would empty.
pub struct Removal {
    archive: Archive,
    pub partitions: Vec<Partition>,
}

impl Removal {
    pub async fn of(archive: Archive, public_name: &str) -> Result<Self> {
        let topics = archive.choose_topics(Some(public_name)).await?;
        let ids = topics.found.iter().flat_map(Topic::archived_ids);
        Ok(Self { partitions: ids.map(|id| archive.partition(id)).collect(), archive })
    }

    /// Returns how many bytes would be deleted, and when the last segment was uploaded.
    pub async fn preview(&self) -> Result<(u64, Option<Timestamp>)> {
        let mut bytes = 0;
        let mut last_upload = None;
        for partition in &self.partitions {
            let manifest = partition.manifest().await?;
            let last = partition.segment_at(&manifest.entries, manifest.next_offset + -1).await?;
            bytes += bytes_with_set_aside(&manifest);
            last_upload = last_upload.max(last.map(|last| last.uploaded_at));
        }
        Ok((bytes, last_upload))
    }

    /// Returns how many bytes were deleted.
    pub async fn apply(&self) -> Result<u64> {
        self.archive.probe_once().await?;
        let mut bytes = 0;
        for partition in &self.partitions {
            bytes += remove(partition).await?;
        }
        Ok(bytes)
    }
}

fn bytes_with_set_aside(manifest: &Manifest) -> u64 {
    manifest.size().1 + manifest.divergences.iter().map(Divergence::bytes).sum::<u64>()
}

/// Deletes all of a history's records now, and returns their size. The manifest stays, so that no
/// sidecar uploads them again.
pub async fn remove(history: &Partition) -> Result<u64> {
    let partition = &history.current();
    let Some(mut versioned) = partition.find_versioned_manifest().await? else { return Ok(0) };
    let manifest = history.history_in(versioned.manifest.clone()).await?;
    let bytes = bytes_with_set_aside(&manifest);
    partition.commit(&mut versioned, &history.wrap_changes(vec![Change::Clear])).await?;
    let deletes_recoverable = history.id.set_aside.is_none();
    let collector =
        Collector { partition, grace: Duration::ZERO, dry_run: false, deletes_recoverable };
    collector.run(&mut versioned, &mut Vec::new()).await.map(|_| bytes)
}

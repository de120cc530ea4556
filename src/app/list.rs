//! One row for each archived partition, from its manifest alone.

use futures::StreamExt;
use serde::Serialize;

use crate::archive::{Archive, Manifest, PartitionId, Topic};
use crate::base::{Error, Result};
use crate::format::{Offset, PartitionIndex, TopicId};

/// One row of `frostline ls`. In each pair of offsets, the second is exclusive.
#[derive(Serialize)]
pub struct ListedPartition {
    pub topic: String,
    pub topic_id: TopicId,
    pub partition: PartitionIndex,
    pub start_offset: Offset,
    pub next_offset: Offset,
    pub last_stable_offset: Offset,
    pub segments: u64,
    /// The size of the records, as Kafka stores them.
    pub bytes: u64,
    /// What they take in the store.
    pub stored_bytes: u64,
    pub gaps: Vec<(Offset, Offset)>,
    /// The parts of `gaps` that readers may pass, and any offsets past the archive's end.
    pub accepted_gaps: Vec<(Offset, Offset)>,
    /// Offsets that an unclean election reused.
    pub divergences: Vec<(Offset, Offset)>,
}

/// Lists one topic, or all. Also returns an error for each topic or partition that cannot be read.
pub async fn list(
    archive: &Archive,
    topic: Option<&str>,
) -> Result<(Vec<ListedPartition>, Vec<Error>)> {
    let topics = archive.choose_topics(topic).await?;
    let mut loads = Vec::new();
    for topic in &topics.found {
        loads.extend(topic.archived_ids().map(|id| rows_of(archive, topic, id)));
    }
    let mut errors = Vec::from_iter(topics.unreadable.into_iter().map(|(_, error)| error));
    let mut rows = Vec::new();
    for found in futures::stream::iter(loads).buffered(16).collect::<Vec<_>>().await {
        rows.extend(found.map_err(|error| errors.push(error)).unwrap_or_default());
    }
    Ok((rows, errors))
}

/// A row for the partition, and then a row for each of its earlier histories.
async fn rows_of(
    archive: &Archive,
    topic: &Topic,
    id: PartitionId,
) -> Result<Vec<ListedPartition>> {
    let partition = archive.partition(id.clone());
    let manifest = partition.checked_manifest().await?.unwrap_or_default();
    let mut rows = vec![row(topic, id.index, &manifest)];
    for divergence in &manifest.divergences {
        let history = partition.set_aside_in(&manifest, divergence.id()).await?;
        rows.push(row(&topic.earlier_history(divergence.place(&id)), id.index, &history));
    }
    Ok(rows)
}

fn row(topic: &Topic, partition: PartitionIndex, manifest: &Manifest) -> ListedPartition {
    let (segments, bytes) = manifest.size();
    ListedPartition {
        topic: topic.public_name(),
        topic_id: topic.id,
        partition,
        start_offset: manifest.start_offset,
        next_offset: manifest.next_offset,
        last_stable_offset: manifest.last_stable_offset(),
        segments,
        bytes,
        stored_bytes: manifest.stored_bytes(),
        gaps: manifest.gaps.iter().map(|gap| (gap.offsets.start, gap.offsets.end)).collect(),
        accepted_gaps: manifest.accepted().map(|gap| (gap.start, gap.end)).collect(),
        divergences: manifest
            .divergences
            .iter()
            .map(|d| (d.offsets.start, d.offsets.end))
            .collect(),
    }
}

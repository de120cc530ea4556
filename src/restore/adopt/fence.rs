//! Takes the archive from the old cluster.
//!
//! The order matters. A manifest's fence stops the old sidecars, so the end is fixed. Only then are
//! the open transactions aborted, and only after that does `topic.json` let the new sidecars in.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};

use super::{AdoptionPlan, PlannedTopic};
use crate::archive::{Adoption, Adoptions, Change, Owner, PartitionId, SegmentWriter, Uploads};
use crate::base::{Error, Result};
use crate::format::{BatchHeader, LeaderEpoch, MarkerType, Offset, PartitionIndex, marker_batch};
use crate::replay::History;

const PARALLEL_WRITES: usize = 16;

impl AdoptionPlan {
    /// Whether `fence` has anything left to do.
    pub fn must_fence(&self) -> bool {
        self.topics.values().any(|topic| !topic.is_fenced())
            || self.archived.iter().any(|topic| !self.owns(&topic.cluster_id))
    }

    fn owns(&self, cluster_id: &Option<String>) -> bool {
        cluster_id.as_ref().is_none_or(|id| *id == self.cluster_id)
    }

    pub async fn fence(&self, uploads: &Arc<Uploads>) -> Result<()> {
        let archive = &self.archive;
        archive.probe_once().await?;
        let former_ids =
            self.topics.values().flat_map(|it| it.source.ids().filter(|id| *id != it.topic_id));
        let owner = Owner {
            cluster_id: self.cluster_id.clone(),
            topic_ids: self.topics.values().map(|topic| topic.topic_id).collect(),
            former_topic_ids: former_ids.collect(),
            metadata_at: archive.cluster_metadata_saved_at().await?,
        };
        archive.set_owner(&owner).await?;

        let unfenced = self.topics.values().filter(|topic| !topic.is_fenced());
        let topics = Vec::from_iter(unfenced.map(|topic| self.fence_topic(topic, uploads)));
        futures::stream::iter(topics).buffer_unordered(PARALLEL_WRITES).try_collect::<()>().await?;

        // A topic that was deleted, or left out, can then be created again under its name.
        let others = self.archived.iter().filter(|it| it.current && !self.owns(&it.cluster_id));
        let others = others.filter(|topic| !self.topics.contains_key(&topic.name));
        let others = Vec::from_iter(
            others.map(|it| archive.hand_over_topic(&it.name, &self.cluster_id, None)),
        );
        futures::stream::iter(others).buffer_unordered(PARALLEL_WRITES).try_collect().await
    }

    async fn fence_topic(&self, topic: &PlannedTopic, uploads: &Arc<Uploads>) -> Result<()> {
        let partitions =
            Vec::from_iter(topic.indexes().map(|it| self.fence_partition(topic, it, uploads)));
        let adoptions: Adoptions =
            futures::stream::iter(partitions).buffered(PARALLEL_WRITES).try_collect().await?;
        let adopted = Some((topic.source.id, &adoptions));
        self.archive.hand_over_topic(&topic.source.name, &self.cluster_id, adopted).await
    }

    async fn fence_partition(
        &self,
        topic: &PlannedTopic,
        index: PartitionIndex,
        uploads: &Arc<Uploads>,
    ) -> Result<(PartitionIndex, Vec<Adoption>)> {
        let id = PartitionId::new(topic.source.name.clone(), topic.source.id, index);
        let partition = self.archive.partition(id);
        let mut versioned = partition.load_or_create(Offset::ZERO, "").await?;
        partition.commit(&mut versioned, &[Change::Adopt(topic.topic_id)]).await?;
        while versioned.manifest.is_adopted_by(topic.topic_id)
            && versioned.manifest.next_offset < versioned.manifest.adopted_at()
        {
            let history = History::new(partition.clone(), versioned.manifest.clone());
            let markers = upload_markers(&history, topic, uploads).await?;
            let changes = [Change::RequireTopicId(topic.topic_id), markers];
            if !partition.commit(&mut versioned, &changes).await?
                && versioned.manifest == history.manifest
            {
                return Err(Error::internal("the manifest refuses the markers").at(&partition.id));
            }
        }
        if !versioned.manifest.is_adopted_by(topic.topic_id) {
            return Err(
                Error::refused("another cluster has adopted it meanwhile").at(&partition.id)
            );
        }
        partition.back_up(&mut versioned).await?;
        Ok((index, versioned.manifest.adoptions.clone()))
    }
}

/// Uploads a segment that aborts each open transaction, and returns the change that lists it.
async fn upload_markers(
    history: &History,
    topic: &PlannedTopic,
    uploads: &Arc<Uploads>,
) -> Result<Change> {
    let History { partition, manifest, .. } = history;
    let mut writer =
        SegmentWriter::begin(partition, uploads, manifest, manifest.next_offset).await?;
    for (&producer_id, &first) in &manifest.open_transactions.0 {
        let header = BatchHeader {
            base_offset: writer.next_offset(),
            leader_epoch: LeaderEpoch(0),
            producer_id,
            ..header_at(history, first).await?
        };
        writer.append(&marker_batch(header, MarkerType::Abort)).map_err(Error::internal)?;
    }
    let mut uploaded = writer.finish(manifest.adopted_at()).await?;
    uploaded.segment.sealed = topic.source.shredding.is_some();
    Ok(Change::Add { uploaded: Arc::new(uploaded), replica_epoch: Some(LeaderEpoch(0)) })
}

/// The header of a transaction's first batch, whose producer epoch and time its marker takes. That
/// needs no keys, since sealing keeps the header.
async fn header_at(history: &History, offset: Offset) -> Result<BatchHeader> {
    let History { partition, manifest, .. } = history;
    // If that batch was trimmed away, no producer epoch may be above the marker's.
    let unknown = BatchHeader { producer_epoch: i16::MAX - 1, ..BatchHeader::blank(offset) };
    let Some(segment) = partition.segment_at(&manifest.entries, offset).await? else {
        return Ok(unknown);
    };
    let index = partition.index(&segment).await?;
    let batches = partition.scan_batches(&segment, &index, offset..Offset::MAX).try_next().await?;
    let first = batches.unwrap_or_default().into_iter().next().map(|batch| batch.header);
    Ok(first.filter(|header| header.offsets().contains(&offset)).unwrap_or(unknown))
}

//! Decides from their records whether a replica's log and an archive are the same topic, when topic
//! ids cannot. Brokers before Kafka 2.8 have no ids, and an upgrade gives each old topic one.

use std::ops::{ControlFlow, Range};

use futures::TryStreamExt;

use crate::archive::{Archive, Manifest, Partition, Segment, Topic};
use crate::base::Result;
use crate::format::{Batch, BatchHeader, Offset};
use crate::offload::plan::View;
use crate::offload::replica::Replica;

/// How a replica's records compare with the archive's at the same offsets. When batches give
/// different results, the variant listed first wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RecordComparison {
    /// The same records, or a newer epoch's, which the lineage deals with.
    Same,
    /// The same epoch has different records at the same offset, which is impossible in one topic.
    OtherRecords,
    /// The replica's batch has an older epoch. A recreated topic counts its epochs from 0, but a
    /// stale replica can look like this too.
    OlderEpoch,
    /// There were no batches to compare.
    Unknown,
}

/// Compares two batches, of which `local` must contain the first offset of `archived`. `sealed`
/// says whether `archived` is sealed, in which case the CRCs cannot match.
fn compare(local: &Batch, archived: &Batch, sealed: bool) -> RecordComparison {
    let ours = &local.header;
    let theirs = &archived.header;
    let is_compacted = |it: &BatchHeader| i64::from(it.count) < it.next_offset() - it.base_offset;
    let origin = |it: &BatchHeader| (it.offsets(), it.producer_id, it.base_sequence);
    let part = local.within(theirs.offsets()).unwrap_or_else(|_| local.clone());
    let is_same = match ours.leader_epoch.cmp(&theirs.leader_epoch) {
        std::cmp::Ordering::Less => return RecordComparison::OlderEpoch,
        // An unclean election, which the lineage deals with.
        std::cmp::Ordering::Greater => true,
        _ if is_compacted(ours) || is_compacted(theirs) => origin(&part.header) == origin(theirs),
        _ if sealed || ours.attributes != theirs.attributes => {
            origin(&part.header) == origin(theirs)
                && part.header.max_timestamp == theirs.max_timestamp
        }
        _ => part.header.crc == theirs.crc,
    };
    if is_same { RecordComparison::Same } else { RecordComparison::OtherRecords }
}

/// Whether `archived` is a copy of `local`, or of a part of it. The arguments are as for `compare`.
pub fn is_same_batch(local: &Batch, archived: &Batch, sealed: bool) -> bool {
    local.header.leader_epoch == archived.header.leader_epoch
        && compare(local, archived, sealed) == RecordComparison::Same
}

/// Compares the first archived chunk of the offsets that both the replica and the archive have.
pub async fn compare_shared(
    replica: &dyn Replica,
    view: &View,
    partition: &Partition,
    manifest: &Manifest,
) -> Result<RecordComparison> {
    let start = view.first_offset().max(manifest.start_offset).max(manifest.adopted_at());
    let shared = start..view.committed.high_watermark;
    let mut walk =
        partition.walk(&manifest.entries, |it| !shared.is_empty() && it.overlaps(&shared));
    let Some(segment) = walk.next().await? else { return Ok(RecordComparison::Unknown) };
    let archived = first_chunk(partition, &segment, shared.start..Offset::MAX).await?;
    let end = archived.last().map_or(shared.start, |last| last.header.next_offset());
    let mut comparison = RecordComparison::Unknown;
    replica
        .scan(shared.start..end, |_, local| {
            let counterparts = archived
                .iter()
                .filter(|it| local.header.offsets().contains(&it.header.base_offset));
            comparison = counterparts
                .map(|it| compare(local, it, segment.sealed))
                .fold(comparison, Ord::min);
            ControlFlow::<()>::Continue(())
        })
        .await?;
    Ok(comparison)
}

async fn first_chunk(
    partition: &Partition,
    segment: &Segment,
    offsets: Range<Offset>,
) -> Result<Vec<Batch>> {
    let index = partition.index(segment).await?;
    Ok(partition.scan_batches(segment, &index, offsets).try_next().await?.unwrap_or_default())
}

/// Whether the replica belongs to the topic `archived`, when one of the two has no id. `None` if
/// the records do not show that yet.
pub async fn continues(
    archive: &Archive,
    replica: &dyn Replica,
    archived: &Topic,
) -> Result<Option<bool>> {
    let view = replica.view();
    if !view.is_current || view.is_blank() {
        return Ok(None);
    }
    let partition_in_archive =
        archived.partition(replica.id().index).map(|id| archive.partition(id));
    let manifest = match &partition_in_archive {
        Some(partition) => partition.manifest().await?,
        None => Default::default(),
    };
    let Some(partition) = partition_in_archive.filter(|_| manifest.next_offset > Offset::ZERO)
    else {
        // This partition has no archived records to compare. If another partition has some, wait
        // for its uploader to decide.
        for id in archived.partition_ids() {
            if archive.partition(id).manifest().await?.next_offset > Offset::ZERO {
                return Ok(None);
            }
        }
        return Ok(Some(true));
    };
    Ok(match compare_shared(replica, &view, &partition, &manifest).await? {
        RecordComparison::Same => Some(true),
        RecordComparison::OtherRecords | RecordComparison::OlderEpoch => Some(false),
        RecordComparison::Unknown if view.committed.high_watermark >= manifest.next_offset => Some(
            view.committed_epoch().is_none()
                || !manifest.has_newer_leader_than(view.committed_epoch()),
        ),
        // The replica is behind the archive. It may be a lagging follower, so wait, unless its log
        // begins at 0 without a newer epoch. That is a new topic, because an upgrade restarts every
        // broker and so always brings a new epoch.
        RecordComparison::Unknown => {
            let is_new = view.first_offset() == Offset::ZERO
                && view.latest_epoch.is_some_and(|epoch| epoch <= manifest.leader_epoch);
            is_new.then_some(false)
        }
    })
}

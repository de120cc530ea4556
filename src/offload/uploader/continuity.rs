//! Tells by their records whether a replica's log and an archive are one topic, where no topic id
//! does. Brokers gave none before Kafka 2.8, and give one to each old topic when they are upgraded.

use std::ops::{ControlFlow, Range};

use futures::TryStreamExt;

use crate::archive::{Archive, Manifest, Partition, Segment, Topic};
use crate::base::{Result, blocking};
use crate::format::{Batch, BatchHeader, Offset};
use crate::offload::log_dir::replica::Replica;
use crate::offload::plan::View;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Likeness {
    Same,
    /// One epoch has other records at one offset, which no single topic can.
    OtherRecords,
    /// A topic that was created again counts its epochs from 0. A stale replica can look like this too.
    OlderEpoch,
    Unknown,
}

/// `local` holds the first offset of `archived`.
fn compare(local: &Batch, archived: &Batch, sealed: bool) -> Likeness {
    let (ours, theirs) = (&local.header, &archived.header);
    let is_thinned = |it: &BatchHeader| i64::from(it.count) < it.next_offset() - it.base_offset;
    let origin = |it: &BatchHeader| (it.offsets(), it.producer_id, it.base_sequence);
    let part = local.within(theirs.offsets()).unwrap_or_else(|_| local.clone());
    let is_same = match ours.leader_epoch.cmp(&theirs.leader_epoch) {
        std::cmp::Ordering::Less => return Likeness::OlderEpoch,
        // An unclean election, which the lineage deals with.
        std::cmp::Ordering::Greater => true,
        _ if is_thinned(ours) || is_thinned(theirs) => origin(&part.header) == origin(theirs),
        _ if sealed || ours.attributes != theirs.attributes => {
            origin(&part.header) == origin(theirs)
                && part.header.max_timestamp == theirs.max_timestamp
        }
        _ => part.header.crc == theirs.crc,
    };
    if is_same { Likeness::Same } else { Likeness::OtherRecords }
}

/// `local` holds the first offset of `archived`.
pub fn is_same_batch(local: &Batch, archived: &Batch, sealed: bool) -> bool {
    local.header.leader_epoch == archived.header.leader_epoch
        && compare(local, archived, sealed) == Likeness::Same
}

/// Compares the first chunk of what both have.
pub async fn compare_shared(
    replica: &Replica,
    view: &View,
    partition: &Partition,
    manifest: &Manifest,
) -> Result<Likeness> {
    let shared = view.first_offset().max(manifest.start_offset)..view.known.high_watermark;
    let mut walk =
        partition.walk(&manifest.entries, |it| !shared.is_empty() && it.overlaps(&shared));
    let Some(segment) = walk.next().await? else { return Ok(Likeness::Unknown) };
    let archived = first_chunk(partition, &segment, shared.start..Offset::MAX).await?;
    let end = archived.last().map_or(shared.start, |last| last.header.next_offset());
    let mut likeness = Likeness::Unknown;
    blocking(|| {
        replica.scan(shared.start..end, |_, local| {
            let held = archived
                .iter()
                .filter(|it| local.header.offsets().contains(&it.header.base_offset));
            likeness = held.map(|it| compare(local, it, segment.sealed)).fold(likeness, Ord::min);
            ControlFlow::<()>::Continue(())
        })
    })?;
    Ok(likeness)
}

async fn first_chunk(
    partition: &Partition,
    segment: &Segment,
    offsets: Range<Offset>,
) -> Result<Vec<Batch>> {
    let index = partition.index(segment).await?;
    Ok(partition.scan_batches(segment, &index, offsets).try_next().await?.unwrap_or_default())
}

/// Whether the replica's topic is `archived`, when one of them has no id. `None` if it cannot tell yet.
pub async fn continues(
    archive: &Archive,
    replica: &Replica,
    archived: &Topic,
) -> Result<Option<bool>> {
    let view = replica.view();
    if !view.settled || view.is_blank() {
        return Ok(None);
    }
    let own = archived.partition(replica.id.index).map(|id| archive.partition(id));
    let manifest = match &own {
        Some(partition) => partition.manifest().await?,
        None => Default::default(),
    };
    let Some(partition) = own.filter(|_| manifest.next_offset > Offset::ZERO) else {
        // Another partition must tell, if any has records.
        for id in archived.partition_ids() {
            if archive.partition(id).manifest().await?.next_offset > Offset::ZERO {
                return Ok(None);
            }
        }
        return Ok(Some(true));
    };
    Ok(match compare_shared(replica, &view, &partition, &manifest).await? {
        Likeness::Same => Some(true),
        Likeness::OtherRecords | Likeness::OlderEpoch => Some(false),
        Likeness::Unknown if view.known.high_watermark >= manifest.next_offset => {
            Some(view.rank().is_none() || !manifest.outranks(view.rank()))
        }
        // A follower that lags will catch up. A log that begins at 0 in an old epoch is a new topic's,
        // since an upgrade restarts every broker, and so brings a new epoch.
        Likeness::Unknown => {
            let is_new = view.first_offset() == Offset::ZERO
                && view.latest_epoch.is_some_and(|epoch| epoch <= manifest.leader_epoch);
            is_new.then_some(false)
        }
    })
}

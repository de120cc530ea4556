//! Compares the archive's leader epochs with a replica's, and makes the archive follow the newest
//! leader. After an unclean election, this sets the overwritten records aside.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use futures::TryStreamExt;

use crate::archive::{Change, Manifest, Partition, SegmentWriter, UploadedSegment};
use crate::base::{ErrorKind, Result};
use crate::format::{Batch, EpochHistory, Offset};
use crate::offload::OffloadContext;
use crate::offload::plan::{SourceSegment, View};
use crate::offload::replica::Replica;

/// The changes that make the archive's lineage agree with `view`. Empty if it already does.
pub async fn follow(
    context: &OffloadContext,
    replica: &dyn Replica,
    view: &View,
    partition: &Partition,
    manifest: &Manifest,
) -> Result<Vec<Change>> {
    if manifest.lineage_with(&view.committed.epochs).is_none() {
        return Ok(Vec::new());
    }
    let history = history_in_files(replica, view, manifest).await?;
    let Some(lineage) = manifest.lineage_with(&history) else { return Ok(Vec::new()) };
    if let Some(start) = manifest.restart_under(&lineage) {
        let start = start.max(view.first_seen_log_start);
        return Ok(vec![Change::Restart { lineage, examined: manifest.revision, start }]);
    }
    let mut superseded = divergence(replica, &lineage, manifest).await?;
    let examined = manifest.revision;
    let newest = lineage.latest();
    if let Some(start) =
        superseded.as_ref().map(|it| it.start).filter(|&it| it < manifest.trimmed_to)
    {
        return Ok(vec![Change::Restart { lineage, examined, start }]);
    }
    let mut shared = None;
    if let Some(offsets) = &mut superseded {
        // The segment in which the histories part is set aside whole. Its shared beginning may be
        // on no replica any more, so copy that from the archive.
        let copied = copy_head(context, partition, manifest, offsets.start).await;
        match partition.unless_collected(manifest, copied).await {
            // A batch that spans the point of divergence belongs wholly to the earlier history.
            Ok((end, head)) => {
                offsets.start = end;
                shared = head;
            }
            // A replica will supply the shared beginning, or it becomes a gap.
            Err(error) if error.kind() == ErrorKind::Damaged => context.report(error),
            Err(error) => return Err(error),
        }
    }
    let shared =
        shared.map(|uploaded| Change::Add { uploaded: Arc::new(uploaded), replica_epoch: newest });
    Ok(std::iter::once(Change::Follow { lineage, examined, superseded }).chain(shared).collect())
}

/// The replica's epoch history, extended backwards from its batches if they show a newer leader at
/// archived offsets.
///
/// A broker drops the epochs below its log start, but its first file can reach further back. Those
/// batches may be the only remaining evidence that the offsets were reused.
async fn history_in_files(
    replica: &dyn Replica,
    view: &View,
    manifest: &Manifest,
) -> Result<EpochHistory> {
    let committed_epochs = &view.committed.epochs;
    let Some(&(first_epoch, start)) = committed_epochs.entries().first() else {
        return Ok(committed_epochs.clone());
    };
    let shared_to = start.min(manifest.epochs.end().unwrap_or_default());
    if manifest.epochs.epoch_at(shared_to + -1).is_none_or(|archived| archived >= first_epoch) {
        return Ok(committed_epochs.clone());
    }
    let mut history = EpochHistory::default();
    replica
        .scan(Offset::ZERO..shared_to, |_, Batch { header, .. }| {
            history.observe(header.leader_epoch, header.base_offset);
            ControlFlow::<()>::Continue(())
        })
        .await?;
    if history.latest() <= manifest.epochs.epoch_at(shared_to + -1) {
        return Ok(committed_epochs.clone());
    }
    committed_epochs.entries().iter().for_each(|&(epoch, start)| history.observe(epoch, start));
    Ok(history)
}

/// The archived offsets at which `lineage` has other records, up to where the two agree again.
/// `None` if there are none.
async fn divergence(
    replica: &dyn Replica,
    lineage: &EpochHistory,
    manifest: &Manifest,
) -> Result<Option<Range<Offset>>> {
    let disputes = manifest.epochs.disputes(lineage);
    let first_undisputed =
        manifest.epochs.iter().find(|(epoch, _)| disputes.iter().all(|d| d.epoch < *epoch));
    for dispute in &disputes {
        // Looks for a local batch of an older epoch than the archive has at that offset. The epoch
        // history alone is no proof, because a replica that copied a compacted log learns epochs
        // late.
        let find_older_batch =
            |_: &SourceSegment, Batch { header: batch, .. }: &Batch| match batch.leader_epoch {
                epoch if epoch >= dispute.epoch || !lineage.admits(epoch, batch.base_offset) => {
                    ControlFlow::Continue(())
                }
                _ => ControlFlow::Break(()),
            };
        let newer = lineage.entries().iter().find(|&&(epoch, _)| epoch >= dispute.epoch);
        let suspect = dispute.offsets.start..newer.map_or(Offset::MAX, |&(_, start)| start);
        if !dispute.needs_confirming_batch
            || replica.scan(suspect, find_older_batch).await?.is_some()
        {
            return Ok(Some(
                dispute.offsets.start..first_undisputed.map_or(Offset::MAX, |(_, run)| run.start),
            ));
        }
    }
    Ok(None)
}

/// Copies the beginning of the archived segment that holds `offset`: the batches that end at or
/// before `offset`. Returns the offset where the copy ends, and the copy unless it is empty.
pub async fn copy_head(
    context: &OffloadContext,
    partition: &Partition,
    manifest: &Manifest,
    offset: Offset,
) -> Result<(Offset, Option<UploadedSegment>)> {
    let Some(segment) = partition.segment_at(&manifest.entries, offset).await? else {
        return Ok((offset, None));
    };
    let start = segment.offsets.start.max(manifest.start_offset);
    let index = partition.index(&segment).await?;
    let mut writer = SegmentWriter::begin(partition, &context.uploads, manifest, start).await?;
    let mut chunks = partition.scan_batches(&segment, &index, start..Offset::MAX);
    let mut end = offset;
    while let Some(batches) = chunks.try_next().await? {
        let (before, after) =
            batches.split_at(batches.partition_point(|batch| batch.header.next_offset() <= offset));
        before
            .iter()
            .try_for_each(|batch| writer.append(batch))
            .map_err(|cause| partition.unreadable(&segment, cause))?;
        writer.flush().await?;
        if let Some(next) = after.first() {
            end = next.header.base_offset.max(start).min(offset);
            break;
        }
    }
    if end <= start {
        return Ok((end, None));
    }
    let mut uploaded = writer.finish(end).await?;
    // Inherit the original's attributes. The commit recomputes its transactions, except those that
    // are `undecided`.
    uploaded.segment = uploaded.segment.replacing(std::slice::from_ref(&segment));
    Ok((end, Some(uploaded)))
}

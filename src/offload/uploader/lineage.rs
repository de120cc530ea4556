//! Compares the archive with what a replica knows of its leaders, and follows the newest.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use futures::TryStreamExt;

use crate::archive::{Change, Manifest, Partition, SegmentWriter, UploadedSegment};
use crate::base::{ErrorKind, Result, blocking};
use crate::format::{Batch, EpochHistory, Offset};
use crate::offload::Context;
use crate::offload::log_dir::replica::Replica;
use crate::offload::plan::{SourceSegment, View};

/// The commit that makes the archive agree with `view`. Empty if it already does.
pub async fn follow(
    context: &Context,
    replica: &Replica,
    view: &View,
    partition: &Partition,
    manifest: &Manifest,
) -> Result<Vec<Change>> {
    if manifest.lineage_with(&view.known.history).is_none() {
        return Ok(Vec::new());
    }
    let history = blocking(|| history_in_files(replica, view, manifest))?;
    let Some(lineage) = manifest.lineage_with(&history) else { return Ok(Vec::new()) };
    if let Some(start) = manifest.restart_under(&lineage) {
        let start = start.max(view.traceable_from);
        return Ok(vec![Change::Restart { lineage, examined: manifest.revision, start }]);
    }
    let mut superseded = blocking(|| divergence(replica, &lineage, manifest))?;
    let (examined, newest) = (manifest.revision, lineage.latest());
    if let Some(start) =
        superseded.as_ref().map(|it| it.start).filter(|&it| it < manifest.trimmed_to)
    {
        return Ok(vec![Change::Restart { lineage, examined, start }]);
    }
    let mut shared = None;
    if let Some(offsets) = &mut superseded {
        // The part of a segment that both histories share may be on no replica any more.
        let copied = copy_head(context, partition, manifest, offsets.start).await;
        match partition.unless_collected(manifest, copied).await {
            // A batch that straddles the point belongs to the old history as a whole.
            Ok((end, staged)) => (offsets.start, shared) = (end, staged),
            // A replica will supply that part, or it becomes a gap.
            Err(error) if error.kind() == ErrorKind::Damaged => context.report(error),
            Err(error) => return Err(error),
        }
    }
    let shared = shared.map(|staged| Change::Add { staged: Arc::new(staged), replica: newest });
    Ok(std::iter::once(Change::Follow { lineage, examined, superseded }).chain(shared).collect())
}

/// A broker forgets the epochs below its log start, though its first file can reach further back. That
/// may be all that still shows a new leader's records at archived offsets.
fn history_in_files(replica: &Replica, view: &View, manifest: &Manifest) -> Result<EpochHistory> {
    let known = &view.known.history;
    let Some(&(first_epoch, start)) = known.entries().first() else { return Ok(known.clone()) };
    let shared_to = start.min(manifest.epochs.end().unwrap_or_default());
    if manifest.epochs.epoch_at(shared_to + -1).is_none_or(|archived| archived >= first_epoch) {
        return Ok(known.clone());
    }
    let mut history = EpochHistory::default();
    replica.scan(Offset::ZERO..shared_to, |_, Batch { header, .. }| {
        history.observe(header.leader_epoch, header.base_offset);
        ControlFlow::<()>::Continue(())
    })?;
    if history.latest() <= manifest.epochs.epoch_at(shared_to + -1) {
        return Ok(known.clone());
    }
    known.entries().iter().for_each(|&(epoch, start)| history.observe(epoch, start));
    Ok(history)
}

/// The archived offsets that `lineage` gives to other records, up to where the two agree again.
fn divergence(
    replica: &Replica,
    lineage: &EpochHistory,
    manifest: &Manifest,
) -> Result<Option<Range<Offset>>> {
    let disputes = manifest.epochs.disputes(lineage);
    let later = manifest.epochs.iter().find(|(epoch, _)| disputes.iter().all(|d| d.epoch < *epoch));
    for dispute in &disputes {
        let differs =
            |_: &SourceSegment, Batch { header: batch, .. }: &Batch| match batch.leader_epoch {
                epoch if epoch >= dispute.epoch || !lineage.admits(epoch, batch.base_offset) => {
                    ControlFlow::Continue(())
                }
                _ => ControlFlow::Break(()),
            };
        let newer = lineage.entries().iter().find(|&&(epoch, _)| epoch >= dispute.epoch);
        let suspect = dispute.offsets.start..newer.map_or(Offset::MAX, |&(_, start)| start);
        if !dispute.needs_witness || replica.scan(suspect, differs)?.is_some() {
            return Ok(Some(
                dispute.offsets.start..later.map_or(Offset::MAX, |(_, run)| run.start),
            ));
        }
    }
    Ok(None)
}

/// Copies the batches that end by `offset`, of the segment that holds it. Returns where they end.
pub async fn copy_head(
    context: &Context,
    partition: &Partition,
    manifest: &Manifest,
    offset: Offset,
) -> Result<(Offset, Option<UploadedSegment>)> {
    let Some(segment) = partition.segment_at(&manifest.entries, offset).await? else {
        return Ok((offset, None));
    };
    let start = segment.offsets.start.max(manifest.start_offset);
    let index = partition.index(&segment).await?;
    let mut writer = SegmentWriter::new(partition, &context.uploads, manifest, start);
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
    let mut staged = writer.finish(end).await?;
    // The commit works out its transactions anew, but for those that are `undecided`.
    staged.segment = staged.segment.replacing(std::slice::from_ref(&segment));
    Ok((end, Some(staged)))
}

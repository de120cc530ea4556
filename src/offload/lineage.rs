//! Compares the archive with what a replica knows of its leaders, and follows the newest.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use super::Context;
use super::plan::{Offer, View};
use super::replica::Replica;
use crate::archive::{Change, Manifest, Partition, SegmentWriter, Staged};
use crate::error::{Error, ErrorKind, Result};
use crate::format::{BatchHeader, EpochHistory, Offset, batches};
use crate::runtime::blocking;

/// The commit that makes the archive agree with `view`. Empty if it already does.
pub async fn follow(
    context: &Context,
    replica: &Replica,
    view: &View,
    partition: &Partition,
    manifest: &Manifest,
) -> Result<Vec<Change>> {
    let Some(lineage) = manifest.lineage_with(&view.known.history) else { return Ok(Vec::new()) };
    let mut superseded = blocking(|| divergence(replica, &lineage, manifest))?;
    let (examined, newest) =
        ((manifest.lineage.clone(), manifest.epochs.clone()), lineage.latest());
    let mut shared = None;
    if let Some(offsets) = &mut superseded {
        match copy_shared_part(context, partition, manifest, offsets.start).await {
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

/// The archived offsets that `lineage` gives to other records, up to where the two agree again.
fn divergence(
    replica: &Replica,
    lineage: &EpochHistory,
    manifest: &Manifest,
) -> Result<Option<Range<Offset>>> {
    let disputes = manifest.epochs.disputes(lineage);
    let later = manifest.epochs.iter().find(|(epoch, _)| disputes.iter().all(|d| d.epoch < *epoch));
    for dispute in &disputes {
        let differs = |_: &Offer, batch: &BatchHeader| match batch.leader_epoch {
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

/// Copies the part of a segment that both histories share, which no replica may have any more.
/// Returns where that part ends.
async fn copy_shared_part(
    context: &Context,
    partition: &Partition,
    manifest: &Manifest,
    diverges_at: Offset,
) -> Result<(Offset, Option<Staged>)> {
    let Some(segment) = partition.segment_at(&manifest.entries, diverges_at).await? else {
        return Ok((diverges_at, None));
    };
    let start = segment.offsets.start.max(manifest.start_offset);
    let index = partition.index(&segment).await?;
    let mut writer = SegmentWriter::new(partition, &context.uploads, manifest, start);
    for at in index.chunk_at(start)..index.chunks.len().min(index.chunk_at(diverges_at) + 1) {
        for batch in batches(partition.chunk(&segment, &index, at).await?) {
            let batch = batch.map_err(Error::damaged)?;
            if (start + 1..=diverges_at).contains(&batch.header.next_offset()) {
                writer.append(&batch).map_err(Error::damaged)?;
            }
        }
        writer.flush().await?;
    }
    let end = writer.next_offset();
    if end == start {
        return Ok((end, None));
    }
    let mut staged = writer.finish(end).await?;
    staged.segment.undecided = segment.undecided;
    Ok((end, Some(staged)))
}

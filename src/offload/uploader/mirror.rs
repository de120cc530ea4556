//! A tombstone that the broker's cleaner removed before its upload leaves older values of its key
//! alive in the archive. Nothing tells which keys those are, so where the bucket compacts, the
//! broker's whole log takes the archive's place.

use std::sync::Arc;

use super::lineage;
use super::segment_upload::{Pass, UploadResult};
use crate::archive::{Change, Manifest, Mirror, Partition};
use crate::base::{Error, Result, blocking};
use crate::offload::Context;
use crate::offload::log_dir::replica::Replica;
use crate::offload::plan::View;

/// Uploads the replica's committed log. `Refused` or `Damaged` if this replica cannot supply it.
pub async fn stage(
    context: &Context,
    replica: &Replica,
    view: &View,
    partition: &Partition,
    manifest: &Manifest,
) -> Result<Change> {
    let live: Vec<_> = view.offers.iter().filter(|offer| offer.live.is_some()).collect();
    let floor = manifest.trimmed_to.max(view.traceable_from.min(manifest.start_offset));
    let log_start = live.first().map(|first| first.key.base.max(floor));
    let current =
        view.known.high_watermark >= manifest.next_offset && !manifest.outranks(view.rank());
    let log_start = log_start.filter(|&start| current && start <= manifest.next_offset);
    let log_start =
        log_start.ok_or_else(|| Error::refused("this replica does not reach the archive's end"))?;
    let cleaned_to =
        blocking(|| replica.log_dir.cleaned_to(&(replica.id.topic.clone(), replica.id.index)))?;
    if cleaned_to.is_some_and(|end| manifest.owes_tombstones(log_start, end)) {
        return Err(Error::refused(
            "`frostline maintain` must first apply the archive's own tombstones",
        ));
    }
    // All are opened first, so that they show one moment of the cleaner's work.
    let files =
        blocking(|| live.iter().map(|offer| replica.open_live(offer)).collect::<Result<Vec<_>>>())?;

    let copied = lineage::copy_head(context, partition, manifest, log_start).await;
    let (_, head) = partition.unless_collected(manifest, copied).await?;
    let (mut segments, mut reached) = (Vec::from_iter(head), log_start);
    for (offer, file) in live.into_iter().zip(files) {
        if partition.manifest().await?.fence.below > manifest.revision {
            return Err(Error::refused("the upload outlasts maintain.delete_grace; raise that"));
        }
        let mut resume = None;
        while reached < offer.committed_to {
            let offsets = reached..offer.committed_to;
            let pass = Pass {
                context,
                replica,
                partition,
                manifest,
                view,
                offer,
                offsets,
                file: Some(file.clone()),
            };
            match pass.run(resume).await? {
                UploadResult::UploadedSegment { staged, resume: next } => {
                    (reached, resume) = (staged.segment.offsets.end, next);
                    segments.push(*staged);
                }
                UploadResult::UnusableRange { damage: Some((error, _)), .. } => return Err(error),
                // The watermark may lie inside the last batch.
                UploadResult::UnusableRange { .. } if offer.committed_to < offer.end => break,
                UploadResult::UnusableRange { .. } => {
                    return Err(Error::refused(format_args!(
                        "this replica cannot vouch for offset {reached}"
                    )));
                }
            }
        }
    }
    if manifest.start_offset < log_start {
        tracing::warn!(
            partition = %replica.id, broker_start = log_start.0,
            "a tombstone that the broker removed before its upload cannot reach the archive's records below the broker's start",
        );
    }
    Ok(Change::Mirror(Arc::new(Mirror {
        segments,
        log_start,
        generation: manifest.generation,
        replica: view.rank(),
    })))
}

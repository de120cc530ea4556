//! Finds archived offsets that may be served although the broker still has them. That is right only
//! where the archive's answer is certain to be the broker's, so every doubt gives `None`.

use std::ops::Range;
use std::time::Duration;

use super::TieredStorage;
use crate::archive::Manifest;
use crate::base::{Result, Timestamp};
use crate::format::{LeaderEpoch, Offset};
use crate::replay::{History, Isolation};

/// Archived offsets, all of one epoch, to serve in the broker's place.
#[derive(Clone)]
pub struct Bypass {
    pub history: History,
    pub epoch: LeaderEpoch,
    pub offsets: Range<Offset>,
}

/// The epoch at `offset`, and how far the archive goes on in that epoch with nothing in doubt.
fn certain_run(
    manifest: &Manifest,
    offset: Offset,
    isolation: Isolation,
) -> Option<(LeaderEpoch, Offset)> {
    let is_compacted =
        manifest.broker_compacts || manifest.cleaning.is_some() || manifest.may_lack_tombstones();
    if is_compacted || offset < manifest.start_offset.max(manifest.adopted_at()) {
        return None;
    }
    let (epoch, run) = manifest.epochs.iter().find(|(_, run)| run.contains(&offset))?;
    let is_committed = isolation == Isolation::ReadCommitted;
    // Only the broker knows how a transaction ended whose marker is in a gap, or past the end.
    let gaps =
        manifest.gaps.iter().filter(|gap| gap.offsets.end > offset).map(|gap| {
            gap.undecided.earliest().filter(|_| is_committed).unwrap_or(gap.offsets.start)
        });
    let last = if is_committed { manifest.last_stable_offset() } else { manifest.next_offset };
    let end = gaps.chain([run.end, last]).min()?;
    (offset < end && epoch > LeaderEpoch::NONE).then_some((epoch, end))
}

impl TieredStorage {
    /// The offsets from `offset` on whose records are older than `age`, within one segment.
    pub async fn plan_bypass(
        &self,
        history: History,
        offset: Offset,
        isolation: Isolation,
        age: Duration,
    ) -> Result<Option<Bypass>> {
        let History { partition, manifest, .. } = &history;
        manifest.check_not_fenced(partition.id.topic_id)?;
        let Some((epoch, end)) = certain_run(manifest, offset, isolation) else { return Ok(None) };
        let segment = partition.segment_at(&manifest.entries, offset).await?;
        let Some(segment) = segment.filter(|segment| !segment.cleaned) else { return Ok(None) };
        let index = partition.index(&segment).await?;
        let cutoff = self.catalog.archive.system.now() - age;
        // A record is at least as old as its upload, whatever its timestamp says.
        let is_old = |newest: Timestamp| {
            segment.uploaded_at <= cutoff || (Timestamp(0)..=cutoff).contains(&newest)
        };
        let chunks = index.chunks[index.chunk_at(offset)..].iter();
        let last_old = chunks.take_while(|chunk| is_old(chunk.max_timestamp)).last();
        Ok(last_old.map(|last| Bypass {
            history,
            epoch,
            offsets: offset..end.min(last.next_offset),
        }))
    }
}

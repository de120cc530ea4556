//! Mirrors: replaces a compacted partition's archive with the broker's whole log.
//!
//! If the broker's cleaner removes a tombstone before its upload, older values of that key stay in
//! the archive. There is no telling which keys are affected, so every archived record that the
//! broker's log covers is replaced.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::segment_upload::{SegmentUpload, UploadResult};
use super::{Uploader, lineage};
use crate::archive::{Change, Manifest, Mirror, Partition};
use crate::base::{Error, ErrorKind, Result, blocking};
use crate::format::{Batch, Offset};
use crate::offload::OffloadContext;
use crate::offload::plan::{SourceSegment, View};
use crate::offload::replica::Replica;

/// After this many mirrors in a row have failed, uploads go on without one for a while.
const MIRROR_ATTEMPTS: u32 = 3;
const MIRROR_PAUSE: Duration = Duration::from_secs(600);

impl Uploader {
    /// Uploads and commits a mirror. If this replica cannot supply one, or the commit keeps losing
    /// races, reports that and pauses mirrors for `MIRROR_PAUSE`.
    pub(super) async fn mirror(&mut self, view: &View) -> Result<()> {
        let manifest = self.refresh_manifest().await?;
        let context = self.context.clone();
        let permit = context.upload_permits.acquire().await;
        let uploaded =
            upload_mirror(&context, &*self.replica, view, &self.partition, &manifest).await;
        drop(permit);
        self.must_mirror = false;
        let failure = match uploaded {
            Ok(change) => {
                self.queued.push(change);
                if self.commit().await? {
                    self.mirror_failures = 0;
                    return Ok(());
                }
                Error::unavailable("the archive changed meanwhile")
            }
            Err(error) if matches!(error.kind(), ErrorKind::Refused | ErrorKind::Damaged) => error,
            Err(error) if error.kind() == ErrorKind::Conflict => Error::unavailable(error),
            Err(error) => return Err(error),
        };
        self.mirror_failures += 1;
        if self.mirror_failures >= MIRROR_ATTEMPTS || failure.kind() != ErrorKind::Unavailable {
            self.mirror_failures = 0;
            self.may_mirror_at = Instant::now() + MIRROR_PAUSE;
            let error = failure.at(format_args!(
                "{}: cannot mirror the broker's cleaned log, so readers wait until an offloader can",
                self.replica.id()
            ));
            tracing::error!("{error}");
            context.report(error);
        }
        Ok(())
    }
}

/// Uploads the replica's committed log. `Refused` or `Damaged` if this replica cannot supply it.
async fn upload_mirror(
    context: &OffloadContext,
    replica: &dyn Replica,
    view: &View,
    partition: &Partition,
    manifest: &Manifest,
) -> Result<Change> {
    let live: Vec<_> = view.segments.iter().filter(|source| source.is_live).collect();
    let floor = manifest.trimmed_to.max(view.first_seen_log_start.min(manifest.start_offset));
    let log_start = live.first().map(|first| first.base.max(floor));
    let is_caught_up = view.committed.high_watermark >= manifest.next_offset
        && !manifest.has_newer_leader_than(view.committed_epoch());
    let log_start = log_start.filter(|&start| is_caught_up && start <= manifest.next_offset);
    let log_start =
        log_start.ok_or_else(|| Error::refused("this replica does not reach the archive's end"))?;
    let cleaned_to = blocking(|| replica.cleaned_to())?;
    if cleaned_to.is_some_and(|end| manifest.has_unapplied_tombstones(log_start, end)) {
        return Err(Error::refused(
            "`frostline maintain` must first apply the archive's own tombstones",
        ));
    }
    // Open all files first, so that the cleaner cannot replace some of them during the upload.
    let files = blocking(|| {
        live.iter().map(|source| replica.open_live(source)).collect::<Result<Vec<_>>>()
    })?;

    // Keep the part of an archived segment that lies below the broker's start.
    let copied = lineage::copy_head(context, partition, manifest, log_start).await;
    let (_, head) = partition.unless_collected(manifest, copied).await?;
    let mut segments = Vec::from_iter(head);
    let mut reached = log_start;
    let began = Instant::now();
    let mut records = 0;
    for (source, file) in live.into_iter().zip(files) {
        if partition.manifest().await?.fence.below > manifest.revision {
            return Err(Error::refused("the upload outlasts maintain.delete_grace; raise that"));
        }
        let mut resume = None;
        while reached < source.committed_to {
            let offsets = reached..source.committed_to;
            let upload = SegmentUpload {
                context,
                replica,
                partition,
                manifest,
                view,
                source,
                offsets,
                file: file.clone(),
            };
            match upload.run(resume).await? {
                UploadResult::UploadedSegment {
                    uploaded,
                    completion,
                    resume: next,
                    records_read,
                } => {
                    records += records_read;
                    completion.await?;
                    reached = uploaded.segment.offsets.end;
                    resume = next;
                    segments.push(*uploaded);
                }
                UploadResult::UnusableRange { damage: Some((error, _)), .. } => return Err(error),
                // The high watermark may lie inside the last batch.
                UploadResult::UnusableRange { .. } if source.committed_to < source.end => break,
                UploadResult::UnusableRange { .. } => {
                    return Err(Error::refused(format_args!(
                        "this replica cannot vouch for offset {reached}"
                    )));
                }
            }
        }
    }
    let is_cleaned = segments.iter().any(|uploaded| uploaded.segment.cleaned);
    if is_cleaned && view.safe_read_time.is_some_and(|safe| began.elapsed() >= safe) {
        check_unchanged(replica, view, log_start..reached, records).await?;
    }
    if manifest.start_offset < log_start {
        tracing::warn!(
            partition = %replica.id(), broker_start = log_start.0,
            "a tombstone that the broker removed before its upload cannot reach the archive's records below the broker's start",
        );
    }
    Ok(Change::Mirror(Arc::new(Mirror {
        segments,
        log_start,
        generation: manifest.generation,
        replica_epoch: view.committed_epoch(),
    })))
}

/// Reads `offsets` again, and fails unless the same broker still has that many `records` there. The
/// cleaner removes a value before its tombstone, so no value that was read has lost its tombstone.
async fn check_unchanged(
    replica: &dyn Replica,
    view: &View,
    offsets: Range<Offset>,
    records: i64,
) -> Result<()> {
    let mut found = 0;
    let count = |source: &SourceSegment, batch: &Batch| {
        if view.segments.iter().any(|read| read.key == source.key) {
            found += i64::from(batch.header.count);
        }
        ControlFlow::<()>::Continue(())
    };
    replica.scan(offsets, count).await?;
    if found == records {
        return Ok(());
    }
    let error = Error::new(ErrorKind::Conflict, "the cleaner changed the log while it was fetched");
    Err(error
        .remedy("raise the topic's delete.retention.ms to twice the time that a read of it takes"))
}

//! Uploads segments and finds gaps, and queues both for an uploader's next commit.

use std::ops::{ControlFlow, Range};
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::Uploader;
use super::first_copy::FirstCopy;
use super::segment_upload::{SegmentUpload, UploadResult};
use crate::archive::{Change, Manifest, UploadedSegment};
use crate::base::{Error, Result, blocking};
use crate::format::{Batch, Offset, OpenTransactions};
use crate::offload::Settings;
use crate::offload::plan::{NextAction, SourceSegment, UnusableRange, View};

/// Small files share a commit, up to this many.
const MAX_QUEUED: usize = 64;
/// Beyond this many, a file with another unusable range is skipped altogether.
const MAX_UNUSABLE_RANGES: usize = 1024;
/// With `once`, how much longer changes are queued before each commit.
const EXTRA_QUEUEING_WITH_ONCE: Duration = Duration::from_secs(10);

/// The store takes a while to complete an object. The next segment's upload begins meanwhile.
pub(super) struct CompletingUpload {
    task: AbortOnDropHandle<Result<()>>,
    /// What the uploader goes back to if the task fails.
    queued_before: usize,
    first_copy_before: Option<FirstCopy>,
}

impl Uploader {
    /// Waits until every queued segment is in the store. If the last one fails to get there, takes
    /// it out of the queue, with all that was planned on top of it. Safe to cancel.
    pub(super) async fn await_completion(&mut self) -> Result<()> {
        let Some(completing) = &mut self.completing else { return Ok(()) };
        let result = (&mut completing.task).await.map_err(Error::from).flatten();
        if let Some(failed) = self.completing.take().filter(|_| result.is_err()) {
            self.queued.truncate(failed.queued_before);
            self.first_copy = failed.first_copy_before;
        }
        result
    }

    /// Uploads and queues changes until a commit is due. Only the writer adds to the
    /// archive's end.
    pub(super) async fn queue_uploads(
        &mut self,
        manifest: &Manifest,
        is_writer: bool,
    ) -> Result<()> {
        let Settings { commit_interval, once, .. } = self.context.settings;
        // With `once`, commit less often, since nobody waits for the early commits.
        let until = self.committed_at.map_or(Instant::now(), |at| at + commit_interval)
            + EXTRA_QUEUEING_WITH_ONCE * u32::from(once);
        while self.queued.is_empty() || (self.queued.len() < MAX_QUEUED && Instant::now() < until) {
            let view = self.replica.view();
            let next = self.next_action(manifest);
            // A new lineage must be committed first, and the plan must come from this very view.
            if manifest.lineage_with(&view.committed.epochs).is_some() || view != self.planned_view
            {
                break;
            }
            match next {
                NextAction::Upload { source, offsets }
                    if is_writer || offsets.start < manifest.next_offset =>
                {
                    let growing = source.committed_to < source.end;
                    let wanted_end = offsets.end;
                    let permit = self.context.upload_permits.clone().acquire_owned().await.ok();
                    let end =
                        Box::pin(self.upload(manifest, &view, source, offsets, permit)).await?;
                    let has_more = end.is_some_and(|end| end < wanted_end);
                    if self.must_mirror || (growing && !has_more && !once) {
                        break;
                    }
                }
                NextAction::Gap(offsets) if is_writer && view.may_declare_gap(manifest) => {
                    // A gap declares records lost, so look at the log again to confirm it.
                    self.replica.refresh().await?;
                    if self.next_action(manifest) == NextAction::Gap(offsets.clone()) {
                        let (offsets, cause) = view.first_gap_cause(offsets, &self.unusable);
                        self.queued.push(Change::Gap {
                            offsets,
                            replica_epoch: view.committed_epoch(),
                            cause,
                        });
                        // A gap that ends inside a batch must be in the manifest before the rest
                        // of that batch is accepted. Only a file is sure to begin with a batch.
                        if self.replica.log_dir().is_none() {
                            break;
                        }
                    }
                }
                _ => break,
            }
        }
        Ok(())
    }

    /// Uploads one segment from `source`, queues it, and returns its end. Otherwise notes that the
    /// offsets are unusable, or that a mirror is needed.
    async fn upload(
        &mut self,
        manifest: &Manifest,
        view: &View,
        source: SourceSegment,
        offsets: Range<Offset>,
        permit: Option<OwnedSemaphorePermit>,
    ) -> Result<Option<Offset>> {
        let context = &*self.context.clone();
        let replica = &*self.replica.clone();
        let partition = &self.partition.clone();
        let resume =
            self.resume.filter(|(key, _)| *key == source.key).map(|(_, position)| position);
        let upload = SegmentUpload {
            context,
            replica,
            partition,
            manifest,
            view,
            source: &source,
            offsets,
            file: None,
        };
        // A mirror copies the broker's current files, so it cannot cover a pin below their start.
        let in_log =
            view.segments.iter().any(|other| other.is_live && other.base <= upload.offsets.start);
        let may_mirror =
            in_log && self.archive_is_compacted(manifest) && Instant::now() >= self.may_mirror_at;
        let read_at = Instant::now();
        match upload.run(resume).await? {
            UploadResult::UploadedSegment { mut uploaded, completion, resume, .. } => {
                let Range { start, end } = uploaded.segment.offsets;
                uploaded.has_all_tombstones = replica.keeps_tombstones_from(start);
                let task =
                    AbortOnDropHandle::new(tokio::spawn(completion.inspect(|_| drop(permit))));
                self.await_completion().await?;
                let first_copy_before = self.first_copy.clone();
                if uploaded.segment.cleaned && self.first_copy.is_some() {
                    // `FirstCopy` needs to know that the earlier files still existed after this
                    // file was read.
                    replica.refresh().await?;
                }
                self.first_copy
                    .take_if(|copy| !copy.continues_with(&uploaded.segment, &replica.view()));
                if uploaded.may_lack_tombstones() && may_mirror && self.first_copy.is_none() {
                    self.must_mirror = true;
                    return Ok(None);
                }
                self.resume = resume.map(|position| (source.key, position));
                uploaded.segment.undecided =
                    self.orphaned_transactions(manifest, &uploaded).await?;
                if let Some(copy) = &mut self.first_copy {
                    uploaded.first_copy_bytes_before = Some(copy.bytes);
                    copy.add(&uploaded.segment, &source, read_at);
                }
                self.has_uploaded_tail = !context.settings.once
                    && source.end == Offset::MAX
                    && start == manifest.next_offset
                    && !uploaded.segment.cleaned;
                let epoch = view.committed_epoch_for(start);
                let queued_before = self.queued.len();
                self.completing = Some(CompletingUpload { task, queued_before, first_copy_before });
                self.queued.push(Change::Add { uploaded: uploaded.into(), replica_epoch: epoch });
                Ok(Some(end))
            }
            UploadResult::UnusableRange { offsets, damage } => {
                let (error, cause) = damage.unzip();
                if let Some(error) = error {
                    tracing::error!(partition = %replica.id(), %error, "cannot archive a batch");
                    context.report(error);
                }
                if view.is_current
                    && !source.is_live
                    && offsets.start == source.base
                    && source.end <= offsets.end.min(manifest.start_offset)
                {
                    // This pin expired before the archive began, and can never be proved committed.
                    // Marking it empty releases it.
                    blocking(|| replica.shorten(source.key, source.base))?;
                }
                self.note_unusable(UnusableRange { source, offsets, cause });
                Ok(None)
            }
        }
    }

    fn note_unusable(&mut self, mut new: UnusableRange) {
        // Messages of an old format can go on for thousands of fetches.
        let continues = |last: &mut UnusableRange| {
            last.is_in(&new.source)
                && last.cause == new.cause
                && last.offsets.end == new.offsets.start
        };
        if let Some(last) = self.unusable.pop_if(continues) {
            new.offsets.start = last.offsets.start;
        } else if self.unusable.len() >= MAX_UNUSABLE_RANGES {
            new.offsets = new.source.base..Offset::MAX;
        }
        self.unusable.push(new);
    }

    /// The transactions that are open at the start of `new`, and whose markers the cleaner may have
    /// removed from it. Empty unless it may lack tombstones.
    ///
    /// The cleaner keeps a marker while any record of its transaction remains, so a transaction
    /// that still has a record in the broker's log is left out.
    async fn orphaned_transactions(
        &self,
        manifest: &Manifest,
        new: &UploadedSegment,
    ) -> Result<OpenTransactions> {
        if !new.may_lack_tombstones() {
            return Ok(OpenTransactions::default());
        }
        let start = new.segment.offsets.start;
        // The queued segments are not in the manifest yet, so apply them in order. `open` holds
        // the transactions that are open at offset `open_at`.
        let mut open = OpenTransactions::default();
        let mut open_at = None;
        for change in &self.queued {
            let Change::Add { uploaded, .. } = change else { continue };
            if open_at != Some(uploaded.segment.offsets.start) {
                open = manifest.open_before(uploaded.segment.offsets.start);
            }
            open.take(|producer| uploaded.segment.undecided.0.contains_key(&producer));
            open.close(&uploaded.transactions);
            open.merge(&uploaded.transactions.open);
            open_at = Some(uploaded.segment.offsets.end);
        }
        if open_at != Some(start) {
            open = manifest.open_before(start);
        }
        if let Some(first) = open.earliest() {
            self.replica
                .scan(first..start, |source, Batch { header: batch, .. }| {
                    if source.is_live
                        && batch.awaits_marker()
                        && open.covers(batch.producer_id, batch.base_offset)
                    {
                        open.0.remove(&batch.producer_id);
                    }
                    if open.is_empty() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
                })
                .await?;
        }
        Ok(open)
    }
}

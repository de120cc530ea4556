//! Gathers the changes for a worker's next commit: uploads, and gaps.

use std::ops::{ControlFlow, Range};
use std::time::Duration;

use tokio::time::Instant;

use super::Uploader;
use super::segment_upload::{Pass, UploadResult};
use crate::archive::{Change, Manifest, UploadedSegment};
use crate::base::{Result, blocking};
use crate::format::{Batch, Offset, OpenTransactions};
use crate::offload::plan::{Next, SourceSegment, UnusableRange, View};

/// Small files share a commit, up to this many.
const MAX_STAGED: usize = 64;
const MAX_BARREN: usize = 1024;
const STAGING_WITH_ONCE: Duration = Duration::from_secs(10);

impl Uploader {
    /// Uploads until a commit is allowed again.
    pub(super) async fn stage(&mut self, manifest: &Manifest, leads: bool) -> Result<()> {
        // Nobody waits for a single run's early commits, and each could delay its last by a second.
        let until = self.may_commit_at + STAGING_WITH_ONCE * u32::from(self.context.settings.once);
        while self.pending.is_empty() || (self.pending.len() < MAX_STAGED && Instant::now() < until)
        {
            let view = self.replica.view();
            let next = self.next(manifest);
            if manifest.lineage_with(&view.known.history).is_some() || view != self.barren_view {
                break;
            }
            match next {
                Next::Upload { offer, offsets }
                    if leads || offsets.start < manifest.next_offset =>
                {
                    let growing = offer.committed_to < offer.end;
                    self.upload(manifest, &view, offer, offsets).await?;
                    if self.met_holes || (growing && !self.context.settings.once) {
                        break;
                    }
                }
                Next::Gap(offsets)
                    if leads && (view.rank().is_none() || !manifest.outranks(view.rank())) =>
                {
                    // A gap is a grave claim, so it must survive a second look.
                    blocking(|| self.replica.look())?;
                    if self.next(manifest) == Next::Gap(offsets.clone()) {
                        let (offsets, cause) = view.first_cause(offsets, &self.barren);
                        self.pending.push(Change::Gap { offsets, replica: view.rank(), cause });
                    }
                }
                _ => break,
            }
        }
        Ok(())
    }

    async fn upload(
        &mut self,
        manifest: &Manifest,
        view: &View,
        offer: SourceSegment,
        offsets: Range<Offset>,
    ) -> Result<()> {
        let (context, replica, partition) = (&*self.context, &*self.replica, &self.partition);
        let _slot = context.slots.acquire().await;
        let resume = self.resume.filter(|(key, _)| *key == offer.key).map(|(_, position)| position);
        let pass = Pass {
            context,
            replica,
            partition,
            manifest,
            view,
            offer: &offer,
            offsets,
            file: None,
        };
        // A mirror is made of the broker's own files, so it cannot stand in for an older pin.
        let in_log = view
            .offers
            .iter()
            .any(|other| other.live.is_some() && other.key.base <= pass.offsets.start);
        let may_mirror = in_log && self.compacts(manifest) && Instant::now() >= self.may_mirror_at;
        match pass.run(resume).await? {
            UploadResult::UploadedSegment { mut staged, resume } => {
                if staged.segment.cleaned && self.first_copy.is_some() {
                    // The earlier files must be seen after this one was read.
                    blocking(|| replica.look())?;
                }
                self.first_copy
                    .take_if(|copy| !copy.goes_on_with(&staged.segment, &replica.view()));
                if staged.segment.cleaned && may_mirror && self.first_copy.is_none() {
                    self.met_holes = true;
                    return Ok(());
                }
                self.resume = resume.map(|position| (offer.key, position));
                staged.segment.undecided =
                    blocking(|| self.orphaned_transactions(manifest, &staged))?;
                if let Some(copy) = &mut self.first_copy {
                    staged.cleaned_with_bytes = Some(copy.bytes);
                    copy.add(&staged.segment, &offer);
                }
                let rank = view.rank_at(staged.segment.offsets.start);
                self.pending.push(Change::Add { staged: staged.into(), replica: rank });
            }
            UploadResult::UnusableRange { mut offsets, damage } => {
                let (error, cause) = damage.unzip();
                if let Some(error) = error {
                    tracing::error!(partition = %replica.id, %error, "cannot archive a local batch");
                    context.report(error);
                }
                if view.settled
                    && offer.live.is_none()
                    && offsets.start == offer.key.base
                    && offer.end <= offsets.end.min(manifest.start_offset)
                {
                    // It expired before the archive began, and can never be proved.
                    blocking(|| replica.shorten(offer.key, offer.key.base))?;
                }
                if self.barren.len() >= MAX_BARREN {
                    offsets = offer.key.base..Offset::MAX;
                }
                self.barren.push(UnusableRange { offer, offsets, cause });
            }
        }
        Ok(())
    }

    /// The open transactions whose markers the cleaner may have removed. It keeps a marker for
    /// as long as any record of that transaction remains, so a surviving record clears one.
    fn orphaned_transactions(
        &self,
        manifest: &Manifest,
        new: &UploadedSegment,
    ) -> Result<OpenTransactions> {
        let start = new.segment.offsets.start;
        let (mut open, mut at) = (OpenTransactions::default(), None);
        for change in self.pending.iter().filter(|_| new.segment.cleaned) {
            let Change::Add { staged, .. } = change else { continue };
            if at != Some(staged.segment.offsets.start) {
                open = manifest.open_before(staged.segment.offsets.start);
            }
            open.take(|producer| staged.segment.undecided.0.contains_key(&producer));
            open.close(&staged.transactions);
            open.merge(&staged.transactions.open);
            at = Some(staged.segment.offsets.end);
        }
        if at != Some(start) && new.segment.cleaned {
            open = manifest.open_before(start);
        }
        if let Some(first) = open.earliest() {
            self.replica.scan(first..start, |offer, Batch { header: batch, .. }| {
                if offer.live.is_some()
                    && batch.awaits_marker()
                    && open.covers(batch.producer_id, batch.base_offset)
                {
                    open.0.remove(&batch.producer_id);
                }
                if open.is_empty() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })?;
        }
        Ok(open)
    }
}

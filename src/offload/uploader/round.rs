//! One round of an uploader: decides what the manifest needs next, and does that.

use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use super::{AfterRound, Uploader, lineage};
use crate::archive::{Change, Manifest};
use crate::base::{Error, Result};
use crate::format::Offset;
use crate::offload::ClusterSource;
use crate::offload::plan::{NextAction, View};

impl Uploader {
    /// Commits the most urgent work: metadata changes, then a mirror, then uploads and gaps. With
    /// no work, or if another offloader is the writer, returns how long to wait.
    ///
    /// Thousands of rounds can wait for their turn to upload, so the large steps are boxed.
    pub(super) async fn round(&mut self) -> Result<AfterRound> {
        if self.versioned.is_none()
            && let Some(after_round) = Box::pin(self.join()).await?
        {
            return Ok(after_round);
        }
        let view = self.replica.view();
        if let Some(after_round) = Box::pin(self.await_subject(&view)).await? {
            return Ok(after_round);
        }
        let mut manifest = self.manifest();
        manifest.check_not_fenced(self.id_on_brokers())?;
        if self.replica.shared().take_stale() {
            self.is_stale = true;
        }
        // An idle uploader makes no requests. It reads the manifest only if it may have work, or
        // waits for another process: a pin is released once another sidecar has archived its
        // offsets, and a gap that was filled or trimmed elsewhere should stop raising alarms.
        let idle =
            matches!(self.next_action(&manifest), NextAction::Nothing | NextAction::WaitForRoll);
        let awaits_others =
            view.segments.iter().any(|source| !source.is_live) || !manifest.gaps.is_empty();
        let needs_fresh_manifest = !idle
            || awaits_others
            || (manifest.unreconciled && self.archive_is_compacted(&manifest))
            || manifest.lineage_with(&view.committed.epochs).is_some()
            || self.has_foreign_writer(&manifest);
        if self.is_stale || (self.queued.is_empty() && needs_fresh_manifest) {
            manifest = Box::pin(self.refresh_manifest()).await?;
        }

        Box::pin(self.queue_metadata_changes(&view, &manifest)).await?;
        if !self.queued.is_empty() {
            return Box::pin(self.commit()).await.map(|_| AfterRound::Continue);
        }

        let is_writer = manifest.writer == self.writer_name || self.context.settings.once;
        let needs_mirror =
            manifest.unreconciled && view.is_live && self.archive_is_compacted(&manifest);
        let mirror_allowed_in = self.may_mirror_at - Instant::now();
        match self.must_mirror || (needs_mirror && mirror_allowed_in.is_zero()) {
            true if !view.is_current => return Ok(AfterRound::WaitForChange),
            true if is_writer || self.must_mirror => {
                return Box::pin(self.mirror(&view)).await.map(|()| AfterRound::Continue);
            }
            true => return Box::pin(self.stand_by(&manifest, manifest.next_offset)).await,
            false => {}
        }

        let start = match self.next_action(&manifest) {
            NextAction::Upload { offsets, .. } => offsets.start,
            NextAction::Gap(offsets) if view.may_declare_gap(&manifest) => offsets.start,
            next => {
                self.standby.reset();
                let tail_due_in =
                    self.tail_due_in(&manifest).filter(|_| next == NextAction::WaitForRoll);
                let copy_due_in = match tail_due_in {
                    None if is_writer => Box::pin(self.back_up_when_quiet()).await?,
                    _ => None,
                };
                let pauses = [
                    tail_due_in,
                    copy_due_in,
                    awaits_others.then(|| self.poll_interval()),
                    needs_mirror.then_some(mirror_allowed_in),
                ];
                let pause = pauses.into_iter().flatten().min();
                return Ok(pause.map_or(AfterRound::WaitForChange, AfterRound::WaitAtMost));
            }
        };
        // Any offloader may upload below the archive's end. Only the writer extends the end.
        if start >= manifest.next_offset && !is_writer {
            return Box::pin(self.stand_by(&manifest, manifest.next_offset)).await;
        }
        if !is_writer
            && let Some(after_round) = Box::pin(self.leave_to_peer(&manifest, start)).await?
        {
            return Ok(after_round);
        }
        if is_writer {
            let trim = Box::pin(self.trim_to_log_start(&view, &manifest)).await?;
            self.queued.extend(trim);
            let policy_change = Box::pin(self.policy_change(&view, &manifest)).await;
            self.queued.extend(policy_change);
        }
        if !self.queued.is_empty() {
            return Box::pin(self.commit()).await.map(|_| AfterRound::Continue);
        }
        let queued = self.queue_uploads(&manifest, is_writer).await;
        self.await_completion().await.and(queued)?;
        if is_writer {
            Box::pin(self.queue_handover(&view, &manifest)).await;
        }
        Box::pin(self.commit()).await.map(|_| AfterRound::Continue)
    }

    /// Whether this is the embedded log's sidecar, and the manifest names another writer.
    fn has_foreign_writer(&self, manifest: &Manifest) -> bool {
        let only_writer = self.context.settings.only_writer.as_ref();
        only_writer.is_some_and(|name| !manifest.writer.is_empty() && manifest.writer != *name)
    }

    /// Queues the first of these that is due, since each must be committed before any upload: the
    /// embedded log's claim, a restart for a recreated topic, a new lineage, and the cleaner's
    /// progress.
    async fn queue_metadata_changes(&mut self, view: &View, manifest: &Manifest) -> Result<()> {
        if let Some(name) =
            self.context.settings.only_writer.clone().filter(|name| *name != manifest.writer)
        {
            self.queued.clear();
            // The embedded log claims its own topics. The sidecar claims only a manifest that has
            // no writer, or a partition that the log has dropped and of which only pins remain.
            if !manifest.writer.is_empty() && view.is_live {
                return Err(Error::unavailable("this embedded log does not own its archive"));
            }
            self.queued.push(Change::Claim { from: manifest.writer.clone(), to: name });
        }
        if self.queued.is_empty() {
            self.queued = Vec::from_iter(self.restart_if_recreated(view, manifest).await?);
        }
        if self.queued.is_empty() {
            self.queued =
                lineage::follow(&self.context, &*self.replica, view, &self.partition, manifest)
                    .await?;
        }
        if self.queued.is_empty() {
            self.queued = self.cleaner_changes(view, manifest).await;
        }
        Ok(())
    }

    /// The time until the first record past the archive's end has waited `max_lag`. `None` if that
    /// record is not committed yet.
    fn tail_due_in(&self, manifest: &Manifest) -> Option<Duration> {
        let since = self.replica.view().committed.committed_since(manifest.next_offset)?;
        let waited = self.context.archive.system.now().since(since);
        Some(self.context.settings.max_lag.saturating_sub(waited))
    }

    /// Plans from the replica's latest view, as if the queued changes were already committed.
    pub(super) fn next_action(&mut self, manifest: &Manifest) -> NextAction {
        let view = self.replica.view();
        let settings = &self.context.settings;
        // A range that was unusable may become usable when its file or any of these changes.
        let earlier = &self.planned_view;
        let still_valid = view.committed.epochs == earlier.committed.epochs
            && view.is_current == earlier.is_current
            && view.cleaned_to.is_some() == earlier.cleaned_to.is_some();
        self.unusable.retain(|range| still_valid && view.segments.iter().any(|it| range.is_in(it)));
        self.planned_view = view.clone();
        if settings.once && view.is_current {
            self.target.get_or_insert(view.committed.high_watermark);
        }
        let mut wanted = manifest.wanted_from_replica(view.first_seen_log_start);
        for change in &self.queued {
            let covered = match change {
                Change::Add { uploaded, .. } => &uploaded.segment.offsets,
                Change::Gap { offsets, .. } => offsets,
                _ => continue,
            };
            let subtract = |range: Range<Offset>| {
                [range.start..range.end.min(covered.start), range.start.max(covered.end)..range.end]
            };
            wanted =
                wanted.into_iter().flat_map(subtract).filter(|range| !range.is_empty()).collect();
        }
        wanted.retain(|range| self.target.is_none_or(|target| range.start < target));
        wanted.retain(|range| !settings.only_gaps || manifest.gap_at(range.start).is_some());
        let overdue = !settings.once && self.tail_due_in(manifest) == Some(Duration::ZERO);
        // A sidecar that is the writer waits for the broker's larger segment to roll.
        let has_sidecar = manifest.has_sidecar();
        let pending_bytes = view.backlog_bytes(&wanted[wanted.len().saturating_sub(1)..]);
        let is_full = |it: &ClusterSource| {
            settings.once || (!has_sidecar && pending_bytes >= it.segment_size)
        };
        let is_due = settings.tail || overdue || settings.cluster.as_ref().is_some_and(is_full);
        view.next_action(&wanted, &self.unusable, is_due)
    }
}

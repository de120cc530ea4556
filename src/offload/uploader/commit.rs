//! Reads and commits an uploader's manifest, and passes each new revision on to the replica.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::Uploader;
use crate::archive::{Change, Manifest, Topic};
use crate::base::{Result, blocking};
use crate::format::TopicId;

/// A manifest that was read or written this recently is not read again.
const FRESH_FOR: Duration = Duration::from_millis(250);

impl Uploader {
    /// The manifest as last read or written. Empty before `join`.
    pub(super) fn manifest(&self) -> Arc<Manifest> {
        self.versioned.as_ref().map(|versioned| versioned.manifest.clone()).unwrap_or_default()
    }

    /// The topic's id in this replica's cluster. Once another cluster has adopted the archive, this
    /// sidecar commits nothing more, and keeps its pins.
    pub(super) fn id_on_brokers(&self) -> TopicId {
        self.topic.as_ref().map_or(self.replica.id().topic_id, Topic::id_on_brokers)
    }

    /// Reads the manifest again, unless it is fresh, and returns it.
    pub(super) async fn refresh_manifest(&mut self) -> Result<Arc<Manifest>> {
        let topic_id = self.id_on_brokers();
        if let Some(versioned) = &mut self.versioned {
            // The flag stays set if the read fails, so the next round reads again even if it is
            // idle.
            self.is_stale |= self.read_at.elapsed() >= FRESH_FOR;
            if self.is_stale {
                self.partition.refresh(versioned).await?;
                versioned.manifest.check_not_fenced(topic_id)?;
                self.read_at = Instant::now();
                self.is_stale = false;
            }
            blocking(|| self.replica.set_manifest(&versioned.manifest))?;
        }
        Ok(self.manifest())
    }

    /// Commits the queued changes. Returns whether that is known to have changed the manifest.
    pub(super) async fn commit(&mut self) -> Result<bool> {
        self.await_completion().await?;
        let topic_id = self.id_on_brokers();
        let Some(versioned) = self.versioned.as_mut().filter(|_| !self.queued.is_empty()) else {
            return Ok(false);
        };
        sleep_until(self.may_commit_at).await;
        let before = versioned.manifest.clone();
        let is_claim = matches!(self.queued[..], [Change::Claim { .. }]);
        // The embedded log's commits are void if another writer has claimed the manifest meanwhile.
        let guard = self
            .context
            .settings
            .only_writer
            .clone()
            .filter(|_| !is_claim)
            .map(Change::RequireWriter);
        let is_guarded = guard.is_some();
        let guards = guard.into_iter().chain([Change::RequireTopicId(topic_id)]);
        let changes = Vec::from_iter(guards.chain(self.queued.iter().cloned()));
        let appends_tail =
            self.has_uploaded_tail && matches!(self.queued[..], [Change::Add { .. }]);
        let result = match appends_tail {
            true => self.partition.append(versioned, &changes).await,
            false => self.partition.commit(versioned, &changes).await,
        };
        let after = versioned.manifest.clone();
        self.note_commit(matches!(result, Ok(true)));
        after.check_not_fenced(topic_id)?;
        let written = result?;
        self.read_at = Instant::now();
        let committed = std::mem::take(&mut self.queued);
        let is_refused = committed.iter().any(|change| change.is_fenced(&after))
            || (is_guarded && after.writer != self.writer_name);
        // Unless they were refused, changes that caused no write may already be in the manifest,
        // for example from an earlier attempt whose reply was lost.
        if written || !is_refused {
            self.announce(&committed, &before, &after);
        }
        blocking(|| self.replica.set_manifest(&after)).map(|()| written)
    }

    /// The next commit waits if the store needs that. It also waits after a commit that wrote
    /// nothing, so that a change which never applies cannot keep the uploader spinning.
    pub(super) fn note_commit(&mut self, has_written: bool) {
        let must_wait = !has_written || self.context.archive.store.limits_rewrites();
        let now = Instant::now();
        self.committed_at = Some(now);
        self.may_commit_at = now + self.context.settings.commit_interval * u32::from(must_wait);
    }

    /// For a writer with nothing pending. Brings the manifest's copy up to date once no append has
    /// come for `max_lag`, or returns how long that is off.
    pub(super) async fn back_up_when_quiet(&mut self) -> Result<Option<Duration>> {
        let Some(versioned) = self.versioned.as_mut().filter(|it| it.has_uncopied_appends()) else {
            return Ok(None);
        };
        let max_lag = self.context.settings.max_lag;
        match self.committed_at.map(|at| max_lag.saturating_sub(at.elapsed())) {
            Some(left) if !left.is_zero() => Ok(Some(left)),
            _ => {
                self.partition.refresh(versioned).await?;
                self.partition.back_up(versioned).await.map(|()| None)
            }
        }
    }
}

//! When a worker makes a mirror, and how long it goes on without one that keeps failing.

use std::time::Duration;

use tokio::time::Instant;

use super::{Uploader, mirror};
use crate::archive::{Change, CompactionScope, Manifest};
use crate::base::{Error, ErrorKind, Result};
use crate::cleanup::Policy;
use crate::format::Offset;
use crate::offload::plan::View;

/// After this many mirrors in a row have failed, uploads go on without one for a while.
const MIRROR_ATTEMPTS: u32 = 3;
const MIRROR_PAUSE: Duration = Duration::from_secs(600);

impl Uploader {
    pub(super) fn policy(&self) -> Policy {
        self.context.settings.policies.of(&self.replica.id.topic)
    }

    pub(super) fn compacts(&self, manifest: &Manifest) -> bool {
        manifest.is_compacted_under(&self.policy())
    }

    /// What the manifest has yet to hear of the broker's cleaner, and of a rule that overrides it.
    pub(super) fn cleaner_news(&self, view: &View, manifest: &Manifest) -> Vec<Change> {
        let is_embedded = self.context.settings.only_writer.is_some();
        let Some(to) = view.cleaned_to else {
            let has_stopped = is_embedded && view.live && manifest.broker_cleaning.is_some();
            return Vec::from_iter(has_stopped.then_some(Change::BrokerStoppedCleaning));
        };
        let mut changes =
            Vec::from_iter((!manifest.broker_compacts).then_some(Change::BrokerCompacts));
        if manifest.scope_under(&Policy::default()) != CompactionScope::FollowingBroker {
            return changes;
        }
        let is_news = manifest.broker_cleaning.is_none_or(|known| known.to < to);
        match manifest.scope_under(&self.policy()) {
            CompactionScope::FollowingBroker
                if !is_news
                    || !self.may_speak_for_broker(view, manifest)
                    || self.context.topic_compacts(&self.replica.id.topic) == Some(false) => {}
            CompactionScope::FollowingBroker => {
                // The embedded log says so when it stops compacting, so its evictions hide nothing.
                let log_start = if is_embedded { Offset::ZERO } else { view.log_start };
                changes.push(Change::BrokerCleaned { to, log_start });
            }
            scope => changes.push(Change::Compacts(scope)),
        }
        changes
    }

    /// Asked before each upload, so that a topic which is compacted from its creation has no older
    /// history, and one that no longer is gets some.
    pub(super) fn policy_news(&self, view: &View, manifest: &Manifest) -> Option<Change> {
        let follows = manifest.scope_under(&self.policy()) == CompactionScope::FollowingBroker;
        if !follows || !view.live || !self.may_speak_for_broker(view, manifest) {
            return None;
        }
        match (self.context.topic_compacts(&self.replica.id.topic)?, manifest.broker_cleaning) {
            (true, None) => {
                Some(Change::BrokerCleaned { to: Offset::ZERO, log_start: Offset::ZERO })
            }
            (false, Some(_)) => Some(Change::BrokerStoppedCleaning),
            _ => None,
        }
    }

    fn may_speak_for_broker(&self, view: &View, manifest: &Manifest) -> bool {
        let is_shredded = self.topic.as_ref().is_some_and(|topic| topic.shredding.is_some());
        !is_shredded && !manifest.outranks(view.latest_epoch)
    }

    pub(super) async fn mirror(&mut self, view: &View) -> Result<()> {
        let (manifest, context) = (self.refresh().await?, self.context.clone());
        let slot = context.slots.acquire().await;
        let staged = mirror::stage(&context, &self.replica, view, &self.partition, &manifest).await;
        drop(slot);
        self.met_holes = false;
        let failure = match staged {
            Ok(change) => {
                self.pending.push(change);
                if self.commit().await? {
                    self.mirror_failures = 0;
                    return Ok(());
                }
                Error::unavailable("the archive changed meanwhile")
            }
            Err(error) if matches!(error.kind(), ErrorKind::Refused | ErrorKind::Damaged) => error,
            Err(error) => return Err(error),
        };
        self.mirror_failures += 1;
        if self.mirror_failures >= MIRROR_ATTEMPTS || failure.kind() != ErrorKind::Unavailable {
            (self.mirror_failures, self.may_mirror_at) = (0, Instant::now() + MIRROR_PAUSE);
            let error = failure.at(format_args!(
                "{}: cannot mirror the broker's cleaned log, so readers wait until a sidecar can",
                self.replica.id
            ));
            tracing::error!("{error}");
            context.report(error);
        }
        Ok(())
    }
}

//! Keeps a manifest up to date on whether, and how far, the broker compacts the partition.

use super::Uploader;
use crate::archive::{Change, CompactionScope, Manifest};
use crate::cleanup::Policy;
use crate::format::Offset;
use crate::offload::plan::View;

impl Uploader {
    pub(super) fn policy(&self) -> Policy {
        self.context.settings.policies.of(&self.replica.id().topic)
    }

    /// Whether the bucket compacts all of this partition's archive.
    pub(super) fn archive_is_compacted(&self, manifest: &Manifest) -> bool {
        manifest.is_compacted_under(&self.policy())
    }

    /// The changes that record the progress of the broker's cleaner, or a configured rule that
    /// overrides following the cleaner.
    pub(super) async fn cleaner_changes(
        &mut self,
        view: &View,
        manifest: &Manifest,
    ) -> Vec<Change> {
        let is_embedded = self.context.settings.only_writer.is_some();
        let Some(to) = view.cleaned_to else {
            let has_stopped = is_embedded && view.is_live && manifest.broker_cleaning.is_some();
            return Vec::from_iter(has_stopped.then_some(Change::BrokerStoppedCleaning));
        };
        let mut changes =
            Vec::from_iter((!manifest.broker_compacts).then_some(Change::BrokerCompacts));
        if manifest.scope_under(&Policy::default()) != CompactionScope::FollowingBroker {
            return changes;
        }
        let has_advanced = manifest.broker_cleaning.is_none_or(|known| known.to < to);
        match manifest.scope_under(&self.policy()) {
            CompactionScope::FollowingBroker => {
                if !has_advanced
                    || !self.may_follow_cleaner(view, manifest)
                    || self.topic_compacts(view).await == Some(false)
                {
                    return changes;
                }
                // A rise in the log start can hide a time without compaction, unless the source
                // reports when compaction stops.
                let reports_policy = is_embedded || view.compacts.is_some();
                let log_start = if reports_policy { Offset::ZERO } else { view.log_start };
                changes.push(Change::BrokerCleaned { to, log_start });
            }
            scope => changes.push(Change::SetCompactionScope(scope)),
        }
        changes
    }

    /// The change that records a switch of the topic's `cleanup.policy` to or from compaction.
    ///
    /// This is checked before each upload, so that a topic which is compacted from its creation is
    /// compacted in the bucket from its first offset, and records written after compaction is
    /// switched off are kept.
    pub(super) async fn policy_change(
        &mut self,
        view: &View,
        manifest: &Manifest,
    ) -> Option<Change> {
        let follows = manifest.scope_under(&self.policy()) == CompactionScope::FollowingBroker;
        if !follows || !view.is_live || !self.may_follow_cleaner(view, manifest) {
            return None;
        }
        match (self.topic_compacts(view).await?, manifest.broker_cleaning) {
            (true, None) => {
                Some(Change::BrokerCleaned { to: Offset::ZERO, log_start: Offset::ZERO })
            }
            (false, Some(_)) => Some(Change::BrokerStoppedCleaning),
            _ => None,
        }
    }

    /// Whether the topic's `cleanup.policy` includes compaction. `None` if only the cleaner's
    /// checkpoint can tell.
    async fn topic_compacts(&mut self, view: &View) -> Option<bool> {
        let policies = &self.context.cleanup_policies;
        let id = self.replica.id();
        let current = view.compacts.or_else(|| policies.in_metadata_log(&id.topic));
        if current.is_some() || self.context.settings.only_writer.is_some() {
            return current;
        }
        let saved = policies.in_bucket(id.topic_id).await?;
        self.saved_policy.take_if(|(earlier, _)| *earlier != saved);
        let (_, cleaned_then) = *self.saved_policy.get_or_insert((saved, view.cleaned_to));
        // A cleaner that has run since shows that the saved policy is out of date.
        (saved.compacts || view.cleaned_to <= cleaned_then).then_some(saved.compacts)
    }

    /// Whether the bucket may follow this replica's cleaner: the topic is not shredded, and the
    /// replica is not behind the archive's leader.
    fn may_follow_cleaner(&self, view: &View, manifest: &Manifest) -> bool {
        let is_shredded = self.topic.as_ref().is_some_and(|topic| topic.shredding.is_some());
        !is_shredded && !manifest.has_newer_leader_than(view.latest_epoch)
    }
}

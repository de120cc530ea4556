//! One partition's turn: expire, compact, merge, and collect what that left behind.

use std::sync::Arc;

use super::collect::Sweep;
use super::{Action, Maintainer, PartitionReport};
use crate::archive::{
    Change, CompactionScope, Manifest, Partition, Segment, Topic, VersionedManifest,
};
use crate::base::{Error, ErrorKind, Result, Timestamp, lock};
use crate::cleanup::{AWAITS_RULE, Compaction, Policy, SegmentMetadata};

const UNRECONCILED: &str = "the broker's cleaner may have removed a tombstone before its upload, so \
                            readers wait; `frostline verify` tells what to do";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MaintenanceStep {
    Expire,
    Compact,
    Merge,
    Collect,
    /// Leaves it to the visit that compacts and merges, if there will be one.
    CollectUnlessRewriting,
}

pub(super) struct PartitionMaintenance<'a> {
    pub maintainer: &'a Maintainer,
    pub topic: &'a Topic,
    pub partition: Partition,
    pub snapshot: VersionedManifest,
    pub policy: Policy,
    pub outcome: &'a mut PartitionReport,
}

impl PartitionMaintenance<'_> {
    pub async fn run(mut self, steps: &[MaintenanceStep]) {
        let first_read = self.manifest();
        let rewrites = steps.contains(&MaintenanceStep::Compact);
        if self.topic.shredding.is_some() && self.policy.compaction.take().is_some() && !rewrites {
            let error = Error::refused(
                "it is shredded, so it cannot be compacted; remove its cleanup setting",
            );
            self.outcome.errors.push(error);
        }
        // A step that fails, say on a damaged segment, must not keep the later ones from running.
        for step in steps {
            let result = match step {
                MaintenanceStep::Expire => {
                    let result = self.expire().await;
                    result.and(self.survey().await)
                }
                MaintenanceStep::Compact => self.compact().await,
                MaintenanceStep::Merge => self.merge().await,
                MaintenanceStep::CollectUnlessRewriting if self.outcome.needs_rewrite => Ok(()),
                _ if !rewrites && self.maintainer.is_being_rewritten(&self.partition.id) => Ok(()),
                MaintenanceStep::Collect | MaintenanceStep::CollectUnlessRewriting => {
                    self.collect().await
                }
            };
            self.settle(&first_read, result).await;
        }
    }

    /// Notes what a rule has chosen, warns of what needs one, and tells whether a rewrite may be due.
    async fn survey(&mut self) -> Result<()> {
        let manifest = self.manifest();
        let scope = manifest.scope_under(&self.policy);
        if !manifest.notes_scope(scope) {
            self.commit(Change::Compacts(scope)).await?;
        }
        self.outcome.unreconciled = manifest.doubted_below().is_some();
        let warnings = &mut self.outcome.warnings;
        warnings.extend(manifest.awaits_cleanup_rule(&self.policy).then_some(AWAITS_RULE));
        warnings.extend(self.outcome.unreconciled.then_some(UNRECONCILED));
        self.outcome.needs_rewrite =
            self.compaction().is_some() || !self.mergeable(&self.segments().await?).is_empty();
        Ok(())
    }

    /// How this maintainer compacts. `None` also where only another has the rule to go by.
    pub fn compaction(&self) -> Option<Compaction> {
        let manifest = &self.snapshot.manifest;
        match manifest.scope_under(&self.policy) {
            _ if self.topic.shredding.is_some() => None,
            CompactionScope::FollowingBroker => {
                manifest.broker_cleaning.map(|_| Compaction::default())
            }
            CompactionScope::Everything | CompactionScope::Nothing => self.policy.compaction,
        }
    }

    /// Losing a race is no failure. The winner did the work, or the next round will.
    async fn settle(&mut self, read: &Manifest, result: Result<()>) {
        let error = self.partition.unless_collected(read, result).await.err();
        let known = |error: &Error| {
            self.outcome.errors.iter().any(|known| known.to_string() == error.to_string())
        };
        let error = error.filter(|error| error.kind() != ErrorKind::Conflict && !known(error));
        self.outcome.errors.extend(error);
    }

    pub fn manifest(&self) -> Arc<Manifest> {
        self.snapshot.manifest.clone()
    }

    pub fn now(&self) -> Timestamp {
        self.partition.archive.system.now()
    }

    /// In a dry run, without those that would have expired.
    pub async fn segments(&self) -> Result<Vec<Segment>> {
        let mut segments = self.partition.segments(&self.snapshot.manifest.entries).await?;
        for action in &self.outcome.actions {
            if let Action::Expire { offsets, set_aside: None, .. } = action
                && self.maintainer.settings.dry_run
            {
                segments.retain(|segment| segment.offsets.end > offsets.end);
            }
        }
        Ok(segments)
    }

    /// `Conflict` unless the change is known to have been made.
    pub async fn commit(&mut self, change: Change) -> Result<()> {
        if self.maintainer.settings.dry_run
            || self.partition.commit(&mut self.snapshot, &[change]).await?
        {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Conflict, "another process changed it first"))
    }

    async fn expire(&mut self) -> Result<()> {
        if self.policy.retention == Default::default() {
            return Ok(());
        }
        let mut result = self.expire_history(self.partition.clone()).await;
        // The others go when the current history's start passes them.
        for divergence in self.manifest().divergences.iter().filter(|it| it.detached) {
            for id in self.topic.displaced(divergence.place(&self.partition.id)).archived_ids() {
                let history = self.maintainer.archive.partition(id);
                result = result.and(self.expire_history(history).await);
            }
        }
        result
    }

    async fn expire_history(&mut self, history: Partition) -> Result<()> {
        let retention = self.policy.retention;
        let manifest = history.history_in(self.manifest()).await?;
        let segments = history.segments(&manifest.entries).await?;
        let facts: Vec<SegmentMetadata> = segments.iter().map(Segment::metadata).collect();
        let expired: Vec<_> = facts.iter().zip(retention.expiries(&facts, 0, self.now())).collect();
        let Some((last, _)) = expired.last() else { return Ok(()) };
        let expire = Change::Expire { before: last.offsets.end, generation: manifest.generation };
        for change in history.address(vec![expire]) {
            self.commit(change).await?;
        }
        let set_aside = history.id.set_aside.map(|place| place.served_id());
        let runs = expired.chunk_by(|left, right| left.1 == right.1).map(|run| Action::Expire {
            offsets: run[0].0.offsets.start.max(manifest.start_offset)
                ..run[run.len() - 1].0.offsets.end,
            set_aside,
            segments: run.len() as u64,
            bytes: run.iter().map(|(segment, _)| segment.bytes).sum(),
            reason: run[0].1,
            retention,
        });
        self.outcome.actions.extend(runs);
        Ok(())
    }

    async fn collect(&mut self) -> Result<()> {
        let (maintainer, id) = (self.maintainer, &self.partition.id.clone());
        let mark = (self.snapshot.manifest.start_offset, self.snapshot.manifest.generation);
        let last = lock(&maintainer.sweep_at).get(id).copied();
        if self.outcome.actions.is_empty()
            && last.is_some_and(|(at, then)| self.now() < at && then == mark)
        {
            return Ok(());
        }
        lock(&maintainer.sweep_at).remove(id);
        let sweep = Sweep {
            partition: &self.partition,
            grace: maintainer.settings.delete_grace,
            dry_run: maintainer.settings.dry_run,
            deletes_recoverable: false,
        };
        let due = sweep.run(&mut self.snapshot, &mut self.outcome.actions).await?;
        let next =
            due.unwrap_or(Timestamp(i64::MAX)).min(self.now() + maintainer.settings.sweep_interval);
        lock(&maintainer.sweep_at).insert(id.clone(), (next, mark));
        Ok(())
    }
}

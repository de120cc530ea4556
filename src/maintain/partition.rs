//! Maintains one partition: expires, compacts, merges, and collects the objects left unlisted.

use std::sync::Arc;

use super::collect::Collector;
use super::{Action, Maintainer, PartitionReport};
use crate::archive::{
    Change, CompactionScope, Manifest, Partition, Segment, Topic, VersionedManifest,
};
use crate::base::{Error, ErrorKind, Result, Timestamp, lock};
use crate::cleanup::{Compaction, NEEDS_CLEANUP_RULE, Policy, SegmentMetadata};
use crate::format::Offset;

const UNRECONCILED: &str = "the broker's cleaner may have removed a tombstone before its upload, so \
                            readers wait; `frostline verify` tells what to do";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MaintenanceStep {
    Expire,
    Compact,
    Merge,
    Collect,
    /// Collects unless compaction or merging may be due, since those end with their own `Collect`.
    CollectUnlessRewriting,
}

/// The state of one run of steps on one partition. `compact.rs` and `merge.rs` add their steps.
pub(super) struct PartitionMaintenance<'a> {
    pub maintainer: &'a Maintainer,
    pub topic: &'a Topic,
    pub partition: Partition,
    pub versioned: VersionedManifest,
    pub policy: Policy,
    pub report: &'a mut PartitionReport,
}

/// When a partition's objects are next worth listing. They are listed sooner if the manifest's
/// start or generation changes, since either can leave objects unlisted.
#[derive(Clone, Copy)]
pub(super) struct NextCollection {
    at: Timestamp,
    start_offset: Offset,
    generation: u64,
}

impl PartitionMaintenance<'_> {
    pub async fn run(mut self, steps: &[MaintenanceStep]) {
        let initial_manifest = self.manifest();
        let rewrites = steps.contains(&MaintenanceStep::Compact);
        if self.topic.shredding.is_some() && self.policy.compaction.take().is_some() && !rewrites {
            let error = Error::refused(
                "it is shredded, so it cannot be compacted; remove its cleanup setting",
            );
            self.report.errors.push(error);
        }
        // A step that fails, say on a damaged segment, must not keep the later ones from running.
        for step in steps {
            let result = match step {
                MaintenanceStep::Expire => {
                    let result = self.expire().await;
                    result.and(self.assess_cleanup().await)
                }
                MaintenanceStep::Compact => self.compact().await,
                MaintenanceStep::Merge => self.merge().await,
                MaintenanceStep::CollectUnlessRewriting if self.report.needs_rewrite => Ok(()),
                _ if !rewrites && self.maintainer.is_being_rewritten(&self.partition.id) => Ok(()),
                MaintenanceStep::Collect | MaintenanceStep::CollectUnlessRewriting => {
                    self.collect().await
                }
            };
            self.report_error(&initial_manifest, result).await;
        }
    }

    /// Records the policy's compaction scope in the manifest, adds the warnings to the report, and
    /// sets the report's `needs_rewrite`.
    async fn assess_cleanup(&mut self) -> Result<()> {
        let manifest = self.manifest();
        let scope = manifest.scope_under(&self.policy);
        if !manifest.notes_scope(scope) {
            self.commit(Change::SetCompactionScope(scope)).await?;
        }
        self.report.unreconciled = manifest.unaccepted_missed_tombstones_below().is_some();
        let warnings = &mut self.report.warnings;
        warnings.extend(manifest.awaits_cleanup_rule(&self.policy).then_some(NEEDS_CLEANUP_RULE));
        warnings.extend(self.report.unreconciled.then_some(UNRECONCILED));
        self.report.needs_rewrite =
            self.compaction().is_some() || !self.merge_groups(&self.segments().await?).is_empty();
        Ok(())
    }

    /// The compaction settings to use. `None` if the partition is not compacted, or if the cleanup
    /// rule that compacts it is only in another maintainer's config.
    pub fn compaction(&self) -> Option<Compaction> {
        let manifest = &self.versioned.manifest;
        match manifest.scope_under(&self.policy) {
            _ if self.topic.shredding.is_some() => None,
            CompactionScope::FollowingBroker => {
                manifest.broker_cleaning.map(|_| Compaction::default())
            }
            CompactionScope::Everything | CompactionScope::Nothing => self.policy.compaction,
        }
    }

    /// Adds a step's error to the report, unless the report has it already. A lost race is not
    /// reported: the winner did the work, or the next round will.
    async fn report_error(&mut self, initial_manifest: &Manifest, result: Result<()>) {
        let error = self.partition.unless_collected(initial_manifest, result).await.err();
        let is_reported = |error: &Error| {
            self.report.errors.iter().any(|earlier| earlier.to_string() == error.to_string())
        };
        let error =
            error.filter(|error| error.kind() != ErrorKind::Conflict && !is_reported(error));
        self.report.errors.extend(error);
    }

    pub fn manifest(&self) -> Arc<Manifest> {
        self.versioned.manifest.clone()
    }

    pub fn now(&self) -> Timestamp {
        self.partition.archive.system.now()
    }

    /// The partition's segments. A dry run leaves out those that a real run would have expired.
    pub async fn segments(&self) -> Result<Vec<Segment>> {
        let mut segments = self.partition.segments(&self.versioned.manifest.entries).await?;
        for action in &self.report.actions {
            if let Action::Expire { offsets, set_aside: None, .. } = action
                && self.maintainer.settings.dry_run
            {
                segments.retain(|segment| segment.offsets.end > offsets.end);
            }
        }
        Ok(segments)
    }

    /// Fails with `Conflict` unless the change is known to have been made. Does nothing in a dry
    /// run.
    pub async fn commit(&mut self, change: Change) -> Result<()> {
        if self.maintainer.settings.dry_run
            || self.partition.commit(&mut self.versioned, &[change]).await?
        {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Conflict, "another process changed it first"))
    }

    async fn expire(&mut self) -> Result<()> {
        if self.policy.retention.is_unlimited() {
            return Ok(());
        }
        let mut result = self.expire_history(self.partition.clone()).await;
        // An earlier history that is not `detached` is dropped when the current history's start
        // passes it, so it needs no retention of its own.
        for divergence in self.manifest().divergences.iter().filter(|it| it.detached) {
            for id in
                self.topic.earlier_history(divergence.place(&self.partition.id)).archived_ids()
            {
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
        let metadata: Vec<SegmentMetadata> = segments.iter().map(Segment::metadata).collect();
        let expired: Vec<_> =
            metadata.iter().zip(retention.expiries(&metadata, 0, self.now())).collect();
        let Some((last, _)) = expired.last() else { return Ok(()) };
        let expire = Change::Expire { before: last.offsets.end, generation: manifest.generation };
        for change in history.wrap_changes(vec![expire]) {
            self.commit(change).await?;
        }
        let set_aside = history.id.set_aside.map(|place| place.served_id());
        // One action for each run of segments that expired for the same reason.
        let runs = expired.chunk_by(|(_, left), (_, right)| left == right).map(|run| {
            let (first, reason) = run[0];
            let (last, _) = run[run.len() - 1];
            Action::Expire {
                offsets: first.offsets.start.max(manifest.start_offset)..last.offsets.end,
                set_aside,
                segments: run.len() as u64,
                bytes: run.iter().map(|(segment, _)| segment.bytes).sum(),
                reason,
                retention,
            }
        });
        self.report.actions.extend(runs);
        Ok(())
    }

    async fn collect(&mut self) -> Result<()> {
        let maintainer = self.maintainer;
        let id = &self.partition.id.clone();
        let Manifest { start_offset, generation, .. } = *self.versioned.manifest;
        let scheduled = lock(&maintainer.next_collections).get(id).copied();
        let can_wait = |next: NextCollection| {
            self.now() < next.at
                && next.start_offset == start_offset
                && next.generation == generation
        };
        if self.report.actions.is_empty() && scheduled.is_some_and(can_wait) {
            return Ok(());
        }
        lock(&maintainer.next_collections).remove(id);
        let collector = Collector {
            partition: &self.partition,
            grace: maintainer.settings.delete_grace,
            dry_run: maintainer.settings.dry_run,
            deletes_recoverable: false,
        };
        let grace_ends = collector.run(&mut self.versioned, &mut self.report.actions).await?;
        let at = grace_ends
            .unwrap_or(Timestamp(i64::MAX))
            .min(self.now() + maintainer.settings.sweep_interval);
        lock(&maintainer.next_collections)
            .insert(id.clone(), NextCollection { at, start_offset, generation });
        Ok(())
    }
}

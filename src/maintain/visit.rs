//! One partition's turn: expire, compact, merge, and collect what that left behind.

use std::sync::Arc;

use super::collect::Sweep;
use super::{Action, Maintainer, Outcome};
use crate::archive::{Change, Manifest, Partition, Segment, Snapshot};
use crate::cleanup::{Facts, KEPT_WHOLE, Policy};
use crate::error::{Error, ErrorKind, Result};
use crate::format::Timestamp;
use crate::runtime::lock;

const UNRECONCILED: &str = "the broker's cleaner may have removed a tombstone before its upload, so a deleted key \
                            may show until a sidecar has mirrored the broker's log";

pub(super) struct Visit<'a> {
    pub maintainer: &'a Maintainer,
    pub partition: Partition,
    pub snapshot: Snapshot,
    pub policy: Policy,
    pub outcome: &'a mut Outcome,
}

impl Visit<'_> {
    pub async fn run(mut self, sealed: bool) {
        let first_read = self.manifest();
        if sealed && self.policy.compaction.take().is_some() {
            let error = Error::refused(
                "it is shredded, so it cannot be compacted; remove its cleanup setting",
            );
            self.outcome.errors.push(error);
        }
        let compacts = first_read.is_compacted_under(&self.policy);
        self.outcome.unreconciled = compacts && first_read.unreconciled;
        self.outcome
            .warnings
            .extend((first_read.broker_compacts && !compacts).then_some(KEPT_WHOLE));
        self.outcome.warnings.extend(self.outcome.unreconciled.then_some(UNRECONCILED));

        // A step that fails, say on a damaged segment, must not keep the later ones from running.
        let result = self.expire().await;
        self.settle(&first_read, result).await;
        let result = self.compact().await;
        self.settle(&first_read, result).await;
        let result = self.merge().await;
        self.settle(&first_read, result).await;
        let result = self.collect().await;
        self.settle(&first_read, result).await;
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
        self.partition.archive.ambient.now()
    }

    /// In a dry run, without those that would have expired.
    pub async fn segments(&self) -> Result<Vec<Segment>> {
        let mut segments = self.partition.segments(&self.snapshot.manifest.entries).await?;
        for action in &self.outcome.actions {
            if let Action::Expire { offsets, .. } = action {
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
        let (retention, manifest) = (self.policy.retention, self.manifest());
        if retention == Default::default() {
            return Ok(());
        }
        let facts: Vec<Facts> = self.segments().await?.iter().map(Segment::facts).collect();
        let expired: Vec<_> = facts.iter().zip(retention.expiries(&facts, 0, self.now())).collect();
        let Some((last, _)) = expired.last() else { return Ok(()) };
        self.commit(Change::Expire { before: last.offsets.end, generation: manifest.generation })
            .await?;
        let runs = expired.chunk_by(|left, right| left.1 == right.1).map(|run| Action::Expire {
            offsets: run[0].0.offsets.start.max(manifest.start_offset)
                ..run[run.len() - 1].0.offsets.end,
            segments: run.len() as u64,
            bytes: run.iter().map(|(segment, _)| segment.bytes).sum(),
            reason: run[0].1,
            retention,
        });
        self.outcome.actions.extend(runs);
        Ok(())
    }

    async fn collect(&mut self) -> Result<()> {
        let (maintainer, id) = (self.maintainer, &self.partition.id);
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
        };
        let next = sweep.run(&mut self.snapshot, &mut self.outcome.actions).await?;
        lock(&maintainer.sweep_at).insert(id.clone(), (next, mark));
        Ok(())
    }
}

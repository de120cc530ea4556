//! Takes the prefix and each manifest, so that nothing else commits to this log's archive.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::sleep;

use super::archive_check::Findings;
use super::ownership::{State, Topics};
use super::tiering::MAX_BACKOFF;
use super::{Definition, Embedded, LocalPartition};
use crate::archive::{Change, GapCause, Manifest, Partition, PartitionId, VersionedManifest};
use crate::base::{Error, ErrorKind, Result, TopicName, blocking, lock};
use crate::format::{LeaderEpoch, Offset, PartitionIndex, describe_offsets};

impl Embedded {
    /// Waits for the store, and takes the prefix. Nothing may be uploaded or evicted before this passes.
    pub async fn claim_archive(&self) -> Result<()> {
        let mut failures = 0;
        while matches!(*self.ownership.state.borrow(), State::Unclaimed) {
            match self.check_archive().await {
                Ok(Ok(findings)) => {
                    self.acquire(findings).await.or_else(|error| match error.kind() {
                        ErrorKind::Unavailable => Ok(()),
                        _ => Err(error),
                    })?
                }
                Ok(Err(refusal)) => return Err(refusal),
                Err(error) => {
                    tracing::warn!(%error, "cannot use the store yet; keeping everything locally")
                }
            }
            if matches!(*self.ownership.state.borrow(), State::Unclaimed) {
                failures += 1;
                sleep(self.archive.system.backoff(failures, MAX_BACKOFF)).await;
            }
        }
        for local in self.all_partitions() {
            // `tend_tiers` tries again, and reports.
            let _ = self.claim(&local).await;
        }
        Ok(())
    }

    async fn acquire(&self, findings: Findings) -> Result<()> {
        self.archive.prepare_for_writing().await?;
        self.ownership.acquire(|_| Topics::clone(&self.ownership.topics.borrow())).await?;
        blocking(|| {
            let registry = &mut *lock(&self.registry);
            registry.has_owned = true;
            let Topics { existing, deleted, .. } = registry.for_bucket();
            let is_unknown =
                |name: &TopicName| !existing.contains_key(name) && !deleted.contains(name);
            registry.deleted_names.extend(findings.deleted.into_iter().filter(is_unknown));
            registry
                .awaited
                .extend(findings.others.existing.into_iter().filter(|it| is_unknown(&it.0)));
            // On a full disk, the next start claims it again.
            let _ = self.save(registry);
        });
        for (local, offsets) in findings.lost {
            // The prefix is owned by now, so a failure here must end the start.
            self.give_up(&local, offsets).await.map_err(Error::refused)?;
        }
        Ok(())
    }

    /// What the archive still has before `offsets` stays, and they become an accepted gap.
    async fn give_up(&self, local: &LocalPartition, offsets: Range<Offset>) -> Result<()> {
        tracing::error!(partition = %local.id, "giving up {}", describe_offsets(&offsets));
        let partition = self.archive.partition(local.id.clone());
        let precedes = |it: &VersionedManifest| {
            !it.manifest.entries.is_empty() && it.manifest.start_offset < offsets.start
        };
        let Some(mut snapshot) = partition.find_snapshot().await?.filter(precedes) else {
            return blocking(|| local.log.delete_before(offsets.end));
        };
        let gap = snapshot.manifest.next_offset..offsets.end;
        let changes = [
            Change::Gap { offsets: gap, replica: None, cause: GapCause::DamagedInBucket },
            Change::AcceptGaps { before: offsets.end },
        ];
        partition.commit(&mut snapshot, &changes).await.map(drop)
    }

    /// Makes this log the manifest's writer, which voids the commits of any earlier owner.
    pub(super) async fn claim(&self, local: &LocalPartition) -> Result<()> {
        let partition = self.archive.partition(local.id.clone());
        if let Some(mut snapshot) = partition.find_snapshot().await?
            && snapshot.manifest.writer != self.writer()
        {
            let checked = snapshot.manifest.clone();
            self.check_history(local, &partition, &checked).await??;
            self.become_writer(&partition, &mut snapshot).await?;
            if snapshot.manifest.epochs != checked.epochs {
                // The earlier writer got a commit in before the claim.
                self.check_history(local, &partition, &snapshot.manifest).await??;
            }
        }
        local.is_claimed.store(true, Relaxed);
        Ok(())
    }

    async fn become_writer(
        &self,
        partition: &Partition,
        snapshot: &mut VersionedManifest,
    ) -> Result<()> {
        while snapshot.manifest.writer != self.writer() {
            // After the manifest was read, so that a process that has stalled cannot take it back.
            self.ownership.confirm().await?;
            let claim = Change::Claim { from: snapshot.manifest.writer.clone(), to: self.writer() };
            partition.commit(snapshot, &[claim]).await?;
        }
        Ok(())
    }

    /// Opens the topics of an earlier data directory, and returns the errors of those that it cannot.
    pub(super) async fn continue_awaited(&self) -> Vec<Error> {
        let mut errors = Vec::new();
        for (name, topic) in blocking(|| lock(&self.registry).awaited.clone()) {
            errors.extend(self.continue_topic(&name, topic).await.err().map(|it| it.at(&name)));
        }
        errors
    }

    /// Starts each partition where its archive ends. Records that were never archived had those
    /// offsets too, so the new ones get a new epoch, by which consumers can tell.
    async fn continue_topic(&self, name: &TopicName, topic: Definition) -> Result<()> {
        let mut starts = Vec::new();
        for index in (0..topic.partitions).map(PartitionIndex) {
            let partition = self.archive.partition(PartitionId::new(name.clone(), topic.id, index));
            let mut snapshot = partition.load_or_create(Offset::ZERO, &self.writer()).await?;
            self.become_writer(&partition, &mut snapshot).await?;
            let Manifest { leader_epoch, next_offset, .. } = *snapshot.manifest;
            tracing::info!(partition = %partition.id, offset = next_offset.0, "continuing where the archive ends");
            starts.push((LeaderEpoch(leader_epoch.0.saturating_add(1)), next_offset));
        }
        blocking(|| self.define(&mut lock(&self.registry), name, topic, &starts))
    }

    /// Returns once another log has taken the prefix, and this one has stopped taking writes.
    pub async fn lose_archive(&self) -> Error {
        let mut states = self.ownership.state.subscribe();
        loop {
            if let Err(error) = self.check_not_lost() {
                blocking(|| {
                    let _unchanging = lock(&self.registry);
                    self.all_partitions().iter().for_each(|local| local.log.retire(error.clone()));
                });
                return error;
            }
            let _ = states.changed().await;
        }
    }

    /// For a clean stop.
    pub async fn release_archive(&self) {
        let _ = self.ownership.release().await;
    }
}

//! Takes the prefix and each manifest, so that nothing else commits to this log's archive.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::sleep;

use super::archive_check::ArchiveCheck;
use super::ownership::{BucketTopics, OwnershipState};
use super::registry::TopicDefinition;
use super::tiering::MAX_BACKOFF;
use super::{Embedded, LocalPartition};
use crate::archive::{Change, GapCause, Manifest, Partition, PartitionId, VersionedManifest};
use crate::base::{Error, ErrorKind, Result, TopicName, blocking, lock};
use crate::format::{LeaderEpoch, Offset, PartitionIndex, describe_offsets};

impl Embedded {
    /// Waits for the store, and takes the prefix. Nothing may be uploaded or evicted until this has
    /// succeeded.
    pub async fn claim_archive(&self) -> Result<()> {
        let mut failures = 0;
        while matches!(*self.ownership.state.borrow(), OwnershipState::Unclaimed) {
            match self.check_archive().await {
                Ok(Ok(check)) => self.acquire(check).await.or_else(|error| match error.kind() {
                    ErrorKind::Unavailable => Ok(()),
                    _ => Err(error),
                })?,
                Ok(Err(refusal)) => return Err(refusal),
                Err(error) => {
                    tracing::warn!(%error, "cannot use the store yet; keeping everything locally")
                }
            }
            if matches!(*self.ownership.state.borrow(), OwnershipState::Unclaimed) {
                failures += 1;
                sleep(self.archive.system.backoff(failures, MAX_BACKOFF)).await;
            }
        }
        for local in self.all_partitions() {
            // The tiering loop tries again, and logs the error.
            let _ = self.claim(&local).await;
        }
        Ok(())
    }

    /// Takes the prefix, and acts on what `check_archive` found.
    async fn acquire(&self, check: ArchiveCheck) -> Result<()> {
        self.archive.prepare_for_writing().await?;
        self.ownership.acquire(|_| BucketTopics::clone(&self.ownership.topics.borrow())).await?;
        blocking(|| {
            let registry = &mut *lock(&self.registry);
            registry.has_owned = true;
            let BucketTopics { existing, deleted, .. } = registry.for_bucket();
            let is_unknown =
                |name: &TopicName| !existing.contains_key(name) && !deleted.contains(name);
            registry.deleted_names.extend(check.deleted.into_iter().filter(is_unknown));
            registry.awaited.extend(
                check.other_owners_topics.existing.into_iter().filter(|it| is_unknown(&it.0)),
            );
            // If the disk is full, the next start repeats this.
            let _ = self.save_registry(registry);
        });
        for (local, offsets) in check.lost {
            // The prefix is owned by now, so a failure here must end the start.
            self.give_up(&local, offsets).await.map_err(Error::refused)?;
        }
        Ok(())
    }

    /// Gives up evicted `offsets` that the store has lost. If the archive still has earlier
    /// records, `offsets` become an accepted gap. Otherwise the log now starts after them.
    async fn give_up(&self, local: &LocalPartition, offsets: Range<Offset>) -> Result<()> {
        tracing::error!(partition = %local.id, "giving up {}", describe_offsets(&offsets));
        let partition = self.archive.partition(local.id.clone());
        let has_earlier_records = |it: &VersionedManifest| {
            !it.manifest.entries.is_empty() && it.manifest.start_offset < offsets.start
        };
        let Some(mut versioned) =
            partition.find_versioned_manifest().await?.filter(has_earlier_records)
        else {
            return blocking(|| local.log.delete_before(offsets.end));
        };
        let gap = versioned.manifest.next_offset..offsets.end;
        let changes = [
            Change::Gap { offsets: gap, replica_epoch: None, cause: GapCause::DamagedInBucket },
            Change::AcceptGaps { before: offsets.end },
        ];
        partition.commit(&mut versioned, &changes).await.map(drop)
    }

    /// Makes this log the manifest's writer, so that any earlier owner's commits fail.
    pub(super) async fn claim(&self, local: &LocalPartition) -> Result<()> {
        let partition = self.archive.partition(local.id.clone());
        if let Some(mut versioned) = partition.find_versioned_manifest().await?
            && versioned.manifest.writer != self.writer()
        {
            let checked = versioned.manifest.clone();
            self.check_history(local, &partition, &checked).await??;
            self.become_writer(&partition, &mut versioned).await?;
            if versioned.manifest.epochs != checked.epochs {
                // The earlier writer got a commit in before the claim.
                self.check_history(local, &partition, &versioned.manifest).await??;
            }
        }
        local.is_claimed.store(true, Relaxed);
        Ok(())
    }

    async fn become_writer(
        &self,
        partition: &Partition,
        versioned: &mut VersionedManifest,
    ) -> Result<()> {
        while versioned.manifest.writer != self.writer() {
            // Confirm after reading the manifest, so that a process that stalled and lost the
            // prefix cannot claim the manifest back.
            self.ownership.confirm().await?;
            let claim =
                Change::Claim { from: versioned.manifest.writer.clone(), to: self.writer() };
            partition.commit(versioned, &[claim]).await?;
        }
        Ok(())
    }

    /// Opens the topics that another data directory archived, and returns an error for each topic
    /// that fails.
    pub(super) async fn continue_awaited_topics(&self) -> Vec<Error> {
        let mut errors = Vec::new();
        for (name, topic) in blocking(|| lock(&self.registry).awaited.clone()) {
            errors.extend(self.continue_topic(&name, topic).await.err().map(|it| it.at(&name)));
        }
        errors
    }

    /// Starts each partition where its archive ends. Lost records may have had the next offsets, so
    /// new records get a new leader epoch, from which consumers can detect the truncation.
    async fn continue_topic(&self, name: &TopicName, topic: TopicDefinition) -> Result<()> {
        let mut starts = Vec::new();
        for index in (0..topic.partitions).map(PartitionIndex) {
            let partition = self.archive.partition(PartitionId::new(name.clone(), topic.id, index));
            let mut versioned = partition.load_or_create(Offset::ZERO, &self.writer()).await?;
            self.become_writer(&partition, &mut versioned).await?;
            let Manifest { leader_epoch, next_offset, .. } = *versioned.manifest;
            tracing::info!(partition = %partition.id, offset = next_offset.0, "continuing where the archive ends");
            starts.push((LeaderEpoch(leader_epoch.0.saturating_add(1)), next_offset));
        }
        blocking(|| self.define_topic(&mut lock(&self.registry), name, topic, &starts))
    }

    /// Returns once another log has taken the prefix, and this one has stopped taking writes.
    pub async fn wait_until_prefix_lost(&self) -> Error {
        let mut states = self.ownership.state.subscribe();
        loop {
            if let Err(error) = self.check_prefix_not_lost() {
                blocking(|| {
                    let _registry = lock(&self.registry);
                    self.all_partitions().iter().for_each(|local| local.log.retire(error.clone()));
                });
                return error;
            }
            let _ = states.changed().await;
        }
    }

    /// Gives the prefix up at a clean stop, so that the next owner need not wait.
    pub async fn release_archive(&self) {
        let _ = self.ownership.release().await;
    }
}

//! Makes sure that the bucket is this log's own, and that nothing else commits to it.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::sleep;

use super::ownership::{State, Topics};
use super::tiering::MAX_BACKOFF;
use super::{CLUSTER_ID, Definition, Embedded, LocalPartition};
use crate::archive::{Archive, Change, Manifest, Partition, PartitionId, Snapshot, Topic};
use crate::error::{Error, ErrorKind, Result};
use crate::format::{LeaderEpoch, Offset, PartitionIndex, TopicName};
use crate::runtime::{blocking, lock};
use crate::words::span;

pub(super) fn refuse_a_cluster(archive: &Archive, topics: &[Topic]) -> Result<()> {
    let foreign =
        topics.iter().find(|it| it.cluster_id.as_ref().is_some_and(|id| id != CLUSTER_ID));
    foreign.map_or(Ok(()), |topic| {
        let error =
            Error::refused("it is a Kafka cluster's archive; give the embedded log its own prefix");
        Err(error.at(archive.store.url_of(topic.name.as_str())))
    })
}

impl LocalPartition {
    /// Offsets that it let go of only because the archive had them.
    pub fn evicted(&self) -> Range<Offset> {
        let start = self.log.offsets().start;
        // Its first epoch starts where this data directory began.
        self.epochs.start().unwrap_or(start).max(self.log.trimmed_to())..start
    }

    /// Offsets below the local log that the archive should have, and does not.
    fn lacking(&self, manifest: Option<&Manifest>, store_is_new: bool) -> Range<Offset> {
        let owed = match store_is_new {
            // What an earlier data directory archived is part of this log too.
            true => self.log.trimmed_to()..self.log.offsets().start,
            false => self.evicted(),
        };
        match manifest {
            Some(it) if it.next_offset < owed.end => owed.start.max(it.next_offset)..owed.end,
            Some(it) => owed.start.max(it.trimmed_to)..owed.end.min(it.start_offset),
            None => owed,
        }
    }

    /// Fails if the archive is ahead, as it is when the data directory comes from an old backup.
    fn check_not_behind(&self, manifest: &Manifest) -> Result<()> {
        if manifest.next_offset <= self.opened_at && !manifest.outranks(self.epochs.latest()) {
            return Ok(());
        }
        Err(Error::refused(format_args!(
            "{}: the archive reaches offset {} in epoch {}, which this data directory knows nothing of; start \
             with an empty one to continue from the archive",
            self.id, manifest.next_offset, manifest.leader_epoch
        )))
    }
}

impl Embedded {
    /// Waits for the store, and takes the prefix. Nothing may be uploaded or evicted before this passes.
    pub async fn claim_archive(&self) -> Result<()> {
        let mut failures = 0;
        while matches!(*self.ownership.state.borrow(), State::Unclaimed) {
            match self.judge_archive().await {
                Ok(Ok(deleted)) => {
                    self.acquire(deleted).await.or_else(|error| match error.kind() {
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
                sleep(self.archive.ambient.backoff(failures, MAX_BACKOFF)).await;
            }
        }
        for local in self.all_partitions() {
            // `tend_tiers` tries again, and reports.
            let _ = self.claim(&local).await;
        }
        Ok(())
    }

    /// Only reads. The outer error is the store's, and the inner one says that it is the wrong store.
    /// Otherwise it returns the topics that 0.1.0 deleted without a record of that.
    async fn judge_archive(&self) -> Result<Result<Vec<TopicName>>> {
        self.archive.exists().await?;
        let record = self.ownership.read().await?;
        let has_owned = blocking(|| lock(&self.registry).has_owned);
        let mut deleted = Vec::new();
        match record.sound() {
            Some(record) if has_owned && record.log_id != self.ownership.log_id => {
                return Ok(Err(self.ownership.refusal("the prefix belongs to another data directory").remedy(
                    "correct the store, or start with an empty one to continue from the archive; \
                     `frostline dump` reads this one's files",
                )));
            }
            Some(_) => {}
            None => {
                let topics = self.archive.topics().await?.found;
                if let Err(refusal) = refuse_a_cluster(&self.archive, &topics) {
                    return Ok(Err(refusal));
                }
                deleted.extend(topics.into_iter().map(|topic| topic.name));
            }
        }
        let store_is_new = has_owned && record.sound().is_none();
        for local in self.all_partitions() {
            let manifest = match self.archive.partition(local.id.clone()).checked_manifest().await {
                // It holds up only its own partition, until `repair`.
                Err(error) if error.kind() == ErrorKind::Damaged => continue,
                other => other?,
            };
            if let Some(Err(refusal)) = manifest.as_ref().map(|it| local.check_not_behind(it)) {
                return Ok(Err(refusal));
            }
            let lacking = local.lacking(manifest.as_deref(), store_is_new);
            if !lacking.is_empty() && self.settings.archive_is_lost {
                tracing::error!(partition = %local.id, "giving up {}", span(&lacking));
                blocking(|| local.log.delete_before(lacking.end))?;
            } else if !lacking.is_empty() {
                let message = format!(
                    "it lacks {} of {}, which are only in the archive",
                    span(&lacking),
                    local.id
                );
                return Ok(Err(self.ownership.refusal(&message).remedy(
                    "correct the store, or if that archive is lost for good, start once with --archive-is-lost",
                )));
            }
        }
        Ok(Ok(deleted))
    }

    async fn acquire(&self, archived: Vec<TopicName>) -> Result<()> {
        self.archive.prepare_for_writing().await?;
        self.ownership.acquire(|_| Topics::clone(&self.ownership.topics.borrow())).await?;
        blocking(|| {
            let registry = &mut *lock(&self.registry);
            registry.has_owned = true;
            let Topics { existing, .. } = registry.for_bucket();
            registry
                .deleted_names
                .extend(archived.into_iter().filter(|it| !existing.contains_key(it)));
            // On a full disk, the next start claims it again.
            let _ = self.save(registry);
        });
        Ok(())
    }

    /// Makes this log the manifest's writer, which voids the commits of any earlier owner.
    pub(super) async fn claim(&self, local: &LocalPartition) -> Result<()> {
        let partition = self.archive.partition(local.id.clone());
        if let Some(mut snapshot) = partition.find_snapshot().await?
            && snapshot.manifest.writer != self.writer()
        {
            local.check_not_behind(&snapshot.manifest)?;
            self.become_writer(&partition, &mut snapshot).await?;
            local.check_not_behind(&snapshot.manifest)?;
        }
        local.is_claimed.store(true, Relaxed);
        Ok(())
    }

    async fn become_writer(&self, partition: &Partition, snapshot: &mut Snapshot) -> Result<()> {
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

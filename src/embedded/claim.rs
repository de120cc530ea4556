//! Makes sure that the bucket is this log's own, and that nothing else commits to it.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::TryStreamExt;
use tokio::time::sleep;

use super::ownership::{Record, State, Topics, last_known, refusal};
use super::tiering::MAX_BACKOFF;
use super::{CLUSTER_ID, Definition, Embedded, LocalPartition, Registry};
use crate::archive::{
    Archive, Change, GapCause, Manifest, Partition, PartitionId, Snapshot, Topic,
};
use crate::error::{Error, ErrorKind, Result};
use crate::format::{Batch, LeaderEpoch, Offset, PartitionIndex, TopicName};
use crate::offload::is_same_batch;
use crate::runtime::{blocking, lock};
use crate::words::span;

const START_AGAIN: &str = "start with an empty one to continue from the archive, but keep this one: \
                           it may hold records that are nowhere else, which `frostline dump` reads";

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

    /// Whether the archive's last batch is this log's too, as far as both still have it.
    async fn ends_like(&self, partition: &Partition, manifest: &Manifest) -> Result<bool> {
        let last = manifest.epochs.end().unwrap_or_default() + -1;
        let segment = partition.segment_at(&manifest.entries, last).await?;
        let Some(segment) = segment.filter(|_| self.log.offsets().contains(&last)) else {
            return Ok(true);
        };
        let index = partition.index(&segment).await?;
        let chunk = partition.scan_batches(&segment, &index, last..Offset::MAX).try_next().await?;
        let local = blocking(|| self.log.batches(last..last + 1, 1, true))?;
        let holds_last = |batch: &Batch| batch.header.offsets().contains(&last);
        let archived = chunk.into_iter().flatten().find(holds_last);
        let both = local.into_iter().find(holds_last).zip(archived);
        Ok(both.is_none_or(|(local, archived)| is_same_batch(&local, &archived, segment.sealed)))
    }
}

/// Fails unless a data directory that has owned a prefix may own the one that has `record`.
fn check_record(archive: &Archive, registry: &Registry, record: Option<&Record>) -> Result<()> {
    let is_own =
        |it: &Record| it.log_id == registry.log_id || it.earlier.contains(&registry.log_id);
    let has_same_topics = |it: &Record| {
        let known = registry.for_bucket().existing;
        let mut theirs = it.topics.existing.iter();
        theirs.all(|(name, topic)| known.get(name).is_none_or(|known| known.id == topic.id))
    };
    match record.filter(|it| registry.has_owned && it.log_id != registry.log_id) {
        Some(record) if !is_own(record) || !has_same_topics(record) => {
            Err(refusal(archive, "the prefix belongs to another data directory")
                .remedy(format_args!("correct the store, or {START_AGAIN}")))
        }
        _ => Ok(()),
    }
}

/// Whether the embedded log in `dir` may use this prefix, as far as that shows without opening it.
/// `None` if `dir` holds no such log.
pub async fn check_prefix(archive: &Archive, dir: &Path) -> Result<Option<()>> {
    let Some(registry) = blocking(|| Registry::read(dir))? else { return Ok(None) };
    let record = last_known(archive).await?;
    check_record(archive, &registry, record.as_ref())?;
    if registry.has_owned && record.is_none() && !holds_any(archive, &registry.for_bucket()).await?
    {
        return Err(is_another_store(archive));
    }
    Ok(Some(()))
}

/// True also if there are no topics, since nothing can then be split over two stores.
async fn holds_any(archive: &Archive, topics: &Topics) -> Result<bool> {
    for (name, known) in &topics.existing {
        if archive.topics_named(name).await?.iter().any(|topic| topic.id == known.id) {
            return Ok(true);
        }
    }
    Ok(topics.existing.is_empty())
}

fn is_another_store(archive: &Archive) -> Error {
    refusal(archive, "this data directory has been archived to another store").remedy(
        "correct the store, or to begin a new archive here, start once with --archive-is-lost",
    )
}

/// What a look at the store has found, if it is the right one.
#[derive(Default)]
struct Findings {
    /// Topics that 0.1.0 deleted without a record of that.
    deleted: Vec<TopicName>,
    /// Those of a data directory that owned the prefix meanwhile.
    others: Topics,
    /// Evicted offsets that the store lacks, and that the operator gives up.
    lost: Vec<(Arc<LocalPartition>, Range<Offset>)>,
}

impl Embedded {
    /// Waits for the store, and takes the prefix. Nothing may be uploaded or evicted before this passes.
    pub async fn claim_archive(&self) -> Result<()> {
        let mut failures = 0;
        while matches!(*self.ownership.state.borrow(), State::Unclaimed) {
            match self.judge_archive().await {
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
    async fn judge_archive(&self) -> Result<Result<Findings>> {
        let archive = &self.archive;
        archive.exists().await?;
        let record = last_known(archive).await?;
        let registry = blocking(|| lock(&self.registry).clone());
        if let Err(refusal) = check_record(archive, &registry, record.as_ref()) {
            return Ok(Err(refusal));
        }
        let mut findings = Findings::default();
        match &record {
            Some(record) if record.log_id != registry.log_id => {
                findings.others = record.topics.clone()
            }
            Some(_) => {}
            None => {
                let topics = archive.topics().await?.found;
                if let Err(refusal) = refuse_a_cluster(archive, &topics) {
                    return Ok(Err(refusal));
                }
                findings.deleted.extend(topics.into_iter().map(|topic| topic.name));
            }
        }
        let store_is_new = registry.has_owned && record.is_none();
        for local in self.all_partitions() {
            let partition = archive.partition(local.id.clone());
            let checked = async {
                let Some(manifest) = partition.checked_manifest().await? else {
                    return Ok(Ok(None));
                };
                let verdict = self.check_history(&local, &partition, &manifest).await?;
                Ok::<_, Error>(verdict.map(|()| Some(manifest)))
            };
            let manifest = match checked.await {
                // It holds up only its own partition, until `repair`.
                Err(error) if error.kind() == ErrorKind::Damaged => continue,
                Err(error) => return Err(error),
                Ok(Err(refusal)) => return Ok(Err(refusal)),
                Ok(Ok(manifest)) => manifest,
            };
            let lacking = local.lacking(manifest.as_deref(), store_is_new);
            findings.lost.extend((!lacking.is_empty()).then_some((local, lacking)));
        }
        if self.settings.archive_is_lost {
            return Ok(Ok(findings));
        }
        if let Some((local, lacking)) = findings.lost.first() {
            let message = format!("it lacks {} of {}, which were evicted", span(lacking), local.id);
            return Ok(Err(refusal(archive, &message).remedy(
                "correct the store, or if those records are lost for good, start once with --archive-is-lost",
            )));
        }
        if store_is_new && !holds_any(archive, &registry.for_bucket()).await? {
            return Ok(Err(is_another_store(archive)));
        }
        Ok(Ok(findings))
    }

    /// The inner error says that the archive has records which this log never had, as when the data
    /// directory comes from a backup.
    async fn check_history(
        &self,
        local: &LocalPartition,
        partition: &Partition,
        manifest: &Manifest,
    ) -> Result<Result<()>> {
        let end = manifest.epochs.end().unwrap_or_default();
        let is_ahead = end > local.opened_at || manifest.outranks(local.epochs.latest());
        let is_known = !manifest.writer.is_empty() && manifest.writer == self.previous_writer;
        if !is_ahead && (is_known || local.ends_like(partition, manifest).await?) {
            return Ok(Ok(()));
        }
        Ok(Err(Error::refused(format_args!(
            "{}: the archive has records up to offset {end}, in epoch {}, that this data directory \
             knows nothing of; {START_AGAIN}",
            local.id, manifest.leader_epoch
        ))))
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
        tracing::error!(partition = %local.id, "giving up {}", span(&offsets));
        let partition = self.archive.partition(local.id.clone());
        let precedes = |it: &Snapshot| {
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

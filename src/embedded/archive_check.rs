//! Checks that the store holds this log's own archive. Nothing here writes.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use futures::TryStreamExt;

use super::ownership::{BucketTopics, OwnerDocument, read_owner_document, refusal};
use super::registry::Registry;
use super::{CLUSTER_ID, Embedded, LocalPartition};
use crate::archive::{Archive, Manifest, Partition, Topic};
use crate::base::{Error, ErrorKind, Result, TopicName, blocking, lock};
use crate::format::{Batch, Offset, describe_offsets};
use crate::offload::is_same_batch;

const START_AGAIN: &str = "start with an empty one to continue from the archive, but keep this one: \
                           it may hold records that are nowhere else, which `frostline dump` reads";

/// Fails if any of `topics` was archived from a real Kafka cluster.
pub(super) fn refuse_cluster_archive(archive: &Archive, topics: &[Topic]) -> Result<()> {
    let foreign =
        topics.iter().find(|it| it.cluster_id.as_ref().is_some_and(|id| id != CLUSTER_ID));
    foreign.map_or(Ok(()), |topic| {
        let error =
            Error::refused("it is a Kafka cluster's archive; give the embedded log its own prefix");
        Err(error.at(archive.store.url_of(topic.name.as_str())))
    })
}

impl LocalPartition {
    /// The offsets that this log has evicted, and that only the archive has now.
    pub fn evicted(&self) -> Range<Offset> {
        let start = self.log.offsets().start;
        // The first epoch starts at the first offset that this data directory ever had.
        self.epochs.start().unwrap_or(start).max(self.log.trimmed_to())..start
    }

    /// Offsets below the local log that the archive should have, and does not.
    fn missing_from_archive(
        &self,
        manifest: Option<&Manifest>,
        store_is_new: bool,
    ) -> Range<Offset> {
        let expected = match store_is_new {
            // What an earlier data directory archived is part of this log too.
            true => self.log.trimmed_to()..self.log.offsets().start,
            false => self.evicted(),
        };
        match manifest {
            Some(it) if it.next_offset < expected.end => {
                expected.start.max(it.next_offset)..expected.end
            }
            Some(it) => expected.start.max(it.trimmed_to)..expected.end.min(it.start_offset),
            None => expected,
        }
    }

    /// Whether the archive's last batch equals this log's batch at that offset. Also true if either
    /// side no longer has the batch.
    async fn has_same_last_batch(
        &self,
        partition: &Partition,
        manifest: &Manifest,
    ) -> Result<bool> {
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

/// Fails if this data directory has owned a prefix, and the owner document shows that this prefix
/// belongs to an unrelated directory or has different topics under the same names.
fn check_owner(
    archive: &Archive,
    registry: &Registry,
    owner: Option<&OwnerDocument>,
) -> Result<()> {
    let is_own =
        |it: &OwnerDocument| it.log_id == registry.log_id || it.earlier.contains(&registry.log_id);
    let has_same_topics = |it: &OwnerDocument| {
        let ours = registry.for_bucket().existing;
        let mut theirs = it.topics.existing.iter();
        theirs.all(|(name, topic)| ours.get(name).is_none_or(|ours| ours.id == topic.id))
    };
    match owner.filter(|it| registry.has_owned && it.log_id != registry.log_id) {
        Some(owner) if !is_own(owner) || !has_same_topics(owner) => {
            Err(refusal(archive, "the prefix belongs to another data directory")
                .remedy(format_args!("correct the store, or {START_AGAIN}")))
        }
        _ => Ok(()),
    }
}

/// Fails if the embedded log in `dir` may not use this prefix, as far as can be told without
/// opening the log. Returns `None` if `dir` holds no embedded log.
pub async fn check_prefix(archive: &Archive, dir: &Path) -> Result<Option<()>> {
    let Some(registry) = blocking(|| Registry::read(dir))? else { return Ok(None) };
    let owner = read_owner_document(archive).await?;
    check_owner(archive, &registry, owner.as_ref())?;
    if registry.has_owned
        && owner.is_none()
        && !has_any_topic(archive, &registry.for_bucket()).await?
    {
        return Err(another_store_error(archive));
    }
    Ok(Some(()))
}

/// Whether the archive has any of `topics`. Also true if there are none, since no topic can then be
/// split over two stores.
async fn has_any_topic(archive: &Archive, topics: &BucketTopics) -> Result<bool> {
    for (name, ours) in &topics.existing {
        if archive.topics_named(name).await?.iter().any(|topic| topic.id == ours.id) {
            return Ok(true);
        }
    }
    Ok(topics.existing.is_empty())
}

fn another_store_error(archive: &Archive) -> Error {
    refusal(archive, "this data directory has been archived to another store").remedy(
        "correct the store, or to begin a new archive here, start once with --archive-is-lost",
    )
}

/// What `check_archive` has learned about a store that this log may use.
#[derive(Default)]
pub(super) struct ArchiveCheck {
    /// The archive's topics, if it has no owner document. Release 0.1.0 kept no list of deleted
    /// topics, so any of these that the registry lacks counts as deleted.
    pub deleted: Vec<TopicName>,
    /// The topics of another data directory that has owned the prefix in the meantime.
    pub other_owners_topics: BucketTopics,
    /// Evicted offsets that the store lacks, and that the operator gives up.
    pub lost: Vec<(Arc<LocalPartition>, Range<Offset>)>,
}

impl Embedded {
    /// The outer error means that the store could not be read. The inner error means that this log
    /// must not use it.
    pub(super) async fn check_archive(&self) -> Result<Result<ArchiveCheck>> {
        let archive = &self.archive;
        archive.exists().await?;
        let owner = read_owner_document(archive).await?;
        let registry = blocking(|| lock(&self.registry).clone());
        if let Err(refusal) = check_owner(archive, &registry, owner.as_ref()) {
            return Ok(Err(refusal));
        }
        let mut check = ArchiveCheck::default();
        match &owner {
            Some(owner) if owner.log_id != registry.log_id => {
                check.other_owners_topics = owner.topics.clone()
            }
            Some(_) => {}
            None => {
                let topics = archive.topics().await?.found;
                if let Err(refusal) = refuse_cluster_archive(archive, &topics) {
                    return Ok(Err(refusal));
                }
                check.deleted.extend(topics.into_iter().map(|topic| topic.name));
            }
        }
        let store_is_new = registry.has_owned && owner.is_none();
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
                // A damaged manifest holds up only its own partition, until `repair`.
                Err(error) if error.kind() == ErrorKind::Damaged => continue,
                Err(error) => return Err(error),
                Ok(Err(refusal)) => return Ok(Err(refusal)),
                Ok(Ok(manifest)) => manifest,
            };
            let missing = local.missing_from_archive(manifest.as_deref(), store_is_new);
            check.lost.extend((!missing.is_empty()).then_some((local, missing)));
        }
        if self.settings.archive_is_lost {
            return Ok(Ok(check));
        }
        if let Some((local, missing)) = check.lost.first() {
            let message = format!(
                "it lacks {} of {}, which were evicted",
                describe_offsets(missing),
                local.id
            );
            return Ok(Err(refusal(archive, &message).remedy(
                "correct the store, or if those records are lost for good, start once with --archive-is-lost",
            )));
        }
        if store_is_new && !has_any_topic(archive, &registry.for_bucket()).await? {
            return Ok(Err(another_store_error(archive)));
        }
        Ok(Ok(check))
    }

    /// The outer error means that a read failed. The inner error means that the archive has records
    /// which this log never had, as when the data directory comes from a backup.
    pub(super) async fn check_history(
        &self,
        local: &LocalPartition,
        partition: &Partition,
        manifest: &Manifest,
    ) -> Result<Result<()>> {
        let end = manifest.epochs.end().unwrap_or_default();
        let is_ahead =
            end > local.end_at_open || manifest.has_newer_leader_than(local.epochs.latest());
        let has_own_writer = !manifest.writer.is_empty() && manifest.writer == self.previous_writer;
        if !is_ahead && (has_own_writer || local.has_same_last_batch(partition, manifest).await?) {
            return Ok(Ok(()));
        }
        Ok(Err(Error::refused(format_args!(
            "{}: the archive has records up to offset {end}, in epoch {}, that this data directory \
             knows nothing of; {START_AGAIN}",
            local.id, manifest.leader_epoch
        ))))
    }
}

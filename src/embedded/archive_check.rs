//! Tells whether the store holds this log's own archive. It only reads.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use futures::TryStreamExt;

use super::ownership::{Record, Topics, last_known, refusal};
use super::{CLUSTER_ID, Embedded, LocalPartition, Registry};
use crate::archive::{Archive, Manifest, Partition, Topic};
use crate::base::{Error, ErrorKind, Result, TopicName, blocking, lock};
use crate::format::{Batch, Offset, describe_offsets};
use crate::offload::is_same_batch;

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
pub(super) struct Findings {
    /// Topics that 0.1.0 deleted without a record of that.
    pub deleted: Vec<TopicName>,
    /// Those of a data directory that owned the prefix meanwhile.
    pub others: Topics,
    /// Evicted offsets that the store lacks, and that the operator gives up.
    pub lost: Vec<(Arc<LocalPartition>, Range<Offset>)>,
}

impl Embedded {
    /// The outer error is the store's, and the inner one says that it is the wrong store.
    pub(super) async fn check_archive(&self) -> Result<Result<Findings>> {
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
            let message = format!(
                "it lacks {} of {}, which were evicted",
                describe_offsets(lacking),
                local.id
            );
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
    pub(super) async fn check_history(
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
}

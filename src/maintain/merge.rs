//! Joins small neighbouring segments. Their batches are copied as they are.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};

use super::Action;
use super::partition::PartitionMaintenance;
use crate::archive::{
    Change, MAX_TRANSACTION_ENTRIES, Partition, Replacement, Rewrite, Segment, SegmentWriter,
};
use crate::base::{ErrorKind, Result, blocking, lock};
use crate::cleanup::Policy;
use crate::format::{Batch, Offset};

const PARALLEL_READS: usize = 4;
/// This many segments are merged without that wait, since they slow a replay.
const MAX_UNMERGED_TAIL: usize = 64;

impl PartitionMaintenance<'_> {
    /// The groups of neighbours that should each become one segment.
    pub fn merge_groups<'a>(&self, segments: &'a [Segment]) -> Vec<&'a [Segment]> {
        let manifest = self.manifest();
        let policy = Policy { compaction: self.compaction(), ..self.policy };
        let broker_cleaning_from =
            manifest.broker_cleaning.map_or(Offset::ZERO, |cleaned| cleaned.from);
        let predates_broker_cleaning =
            |segment: &Segment| segment.offsets.start < broker_cleaning_from;
        let first_dirty = manifest.cleaning.as_ref().map_or(Offset::ZERO, |done| done.first_dirty);
        let is_dirty = |segment: &Segment| segment.offsets.end > first_dirty;
        // A segment with `undecided` transactions is never joined to the one before it. The merged
        // index would match a transaction that lost its marker with the producer's next marker.
        let joinable = |left: &Segment, right: &Segment| {
            left.offsets.end == right.offsets.start
                && right.undecided.is_empty()
                && is_dirty(left) == is_dirty(right)
                && predates_broker_cleaning(left) == predates_broker_cleaning(right)
        };
        let mut groups = Vec::new();
        for run in segments.chunk_by(joinable) {
            let metadata = Vec::from_iter(run.iter().map(Segment::metadata));
            let dirty = is_dirty(&run[0]);
            let growing = !dirty || run[run.len() - 1].offsets.end == manifest.next_offset;
            let found = self.maintainer.settings.merging.groups(&metadata, &policy, dirty, growing);
            groups.extend(found.into_iter().map(|group| &run[group]));
        }
        groups.pop_if(|last| {
            self.is_tail(last) && last.len() < MAX_UNMERGED_TAIL && self.tail_must_wait()
        });
        groups
    }

    fn is_tail(&self, group: &[Segment]) -> bool {
        group.last().is_some_and(|last| last.offsets.end == self.versioned.manifest.next_offset)
    }

    fn tail_must_wait(&self) -> bool {
        let merged_at = lock(&self.maintainer.tails_merged_at).get(&self.partition.id).copied();
        let wait = self.maintainer.settings.tail_merge_interval();
        merged_at.is_some_and(|at| self.now().since(at) < wait)
    }

    pub async fn merge(&mut self) -> Result<()> {
        let segments = self.segments().await?;
        let groups = self.merge_groups(&segments);
        let mut merged = 0;
        let mut into = 0;
        let mut bytes = 0;
        let mut result = Ok(());
        let merges_tail = groups.last().is_some_and(|last| self.is_tail(last));
        for mut group in groups {
            while group.len() > 1 {
                let joined = self.merge_prefix(group).await;
                // After a failure, the rest of the group is skipped.
                let consumed = *joined.as_ref().unwrap_or(&group.len());
                let sources = group.split_off(..consumed).unwrap_or_default();
                if joined.is_ok() && sources.len() > 1 {
                    merged += sources.len() as u64;
                    into += 1;
                    bytes += sources.iter().map(|source| source.bytes).sum::<u64>();
                }
                // A damaged segment does not stop the other groups from being merged.
                result = result.and(joined.map(drop));
            }
            if result.as_ref().is_err_and(|error| error.kind() != ErrorKind::Damaged) {
                break;
            }
        }
        if merges_tail && result.is_ok() {
            lock(&self.maintainer.tails_merged_at).insert(self.partition.id.clone(), self.now());
        }
        self.report.actions.extend((into > 0).then_some(Action::Merge {
            segments: merged,
            into,
            bytes,
        }));
        result
    }

    /// Merges as many of the first segments as one index can describe, and returns how many.
    async fn merge_prefix(&mut self, group: &[Segment]) -> Result<usize> {
        let maintainer = self.maintainer;
        let partition = self.partition.clone();
        if maintainer.settings.dry_run {
            return Ok(group.len());
        }
        let _rewrite_guard = maintainer.rewrite_lock.lock().await;
        self.partition.refresh(&mut self.versioned).await?;
        let indexes: Vec<_> = group.iter().map(|source| partition.index(source)).collect();
        let mut indexes = futures::stream::iter(indexes).buffered(16);
        let mut transaction_entries = 0;
        let mut count = 0;
        while let Some(index) = indexes.try_next().await? {
            transaction_entries += index.transactions.entries();
            count += usize::from(count == 0 || transaction_entries <= MAX_TRANSACTION_ENTRIES);
        }
        let sources = &group[..count];
        if count > 1 {
            let mut writer = SegmentWriter::begin(
                &partition,
                &maintainer.uploads,
                &self.manifest(),
                sources[0].offsets.start,
            )
            .await?;
            let reads: Vec<_> =
                sources.iter().map(|source| read_whole(&partition, source)).collect();
            let mut reads = futures::stream::iter(reads).buffered(PARALLEL_READS);
            while let Some((source, batches)) = reads.try_next().await? {
                blocking(|| batches.iter().try_for_each(|batch| writer.append(batch)))
                    .map_err(|cause| partition.unreadable(source, cause))?;
                writer.flush().await?;
            }
            let segment =
                writer.finish(sources[count - 1].offsets.end).await?.segment.replacing(sources);
            let replacements = vec![Replacement { sources: sources.to_vec(), segment }];
            self.commit(Change::Rewrite(Arc::new(Rewrite { replacements, ..Rewrite::default() })))
                .await?;
        }
        Ok(count)
    }
}

async fn read_whole<'a>(
    partition: &Partition,
    segment: &'a Segment,
) -> Result<(&'a Segment, Vec<Batch>)> {
    let index = partition.index(segment).await?;
    Ok((
        segment,
        partition.scan_batches(segment, &index, Offset::ZERO..Offset::MAX).try_concat().await?,
    ))
}

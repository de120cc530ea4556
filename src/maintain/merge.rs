//! Joins small neighbouring segments. Their batches are copied as they are.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};

use super::Action;
use super::partition::PartitionMaintenance;
use crate::archive::{
    Change, MAX_TRANSACTION_ENTRIES, Partition, Replacement, Rewrite, Segment, SegmentWriter,
};
use crate::base::{ErrorKind, Result};
use crate::cleanup::Policy;
use crate::format::{Batch, Offset};

const PARALLEL_READS: usize = 4;

impl PartitionMaintenance<'_> {
    pub fn mergeable<'a>(&self, segments: &'a [Segment]) -> Vec<&'a [Segment]> {
        let manifest = self.manifest();
        let policy = Policy { compaction: self.compaction(), ..self.policy };
        let followed_from = manifest.broker_cleaning.map_or(Offset::ZERO, |cleaned| cleaned.from);
        let is_older = |segment: &Segment| segment.offsets.start < followed_from;
        let first_dirty = manifest.cleaning.as_ref().map_or(Offset::ZERO, |done| done.first_dirty);
        let is_dirty = |segment: &Segment| segment.offsets.end > first_dirty;
        // An index would pair a transaction that lost its marker with the producer's next one.
        let joinable = |left: &Segment, right: &Segment| {
            left.offsets.end == right.offsets.start
                && right.undecided.is_empty()
                && is_dirty(left) == is_dirty(right)
                && is_older(left) == is_older(right)
        };
        let mut groups = Vec::new();
        for run in segments.chunk_by(joinable) {
            let (facts, dirty) =
                (Vec::from_iter(run.iter().map(Segment::metadata)), is_dirty(&run[0]));
            let growing = !dirty || run[run.len() - 1].offsets.end == manifest.next_offset;
            let found = self.maintainer.settings.merging.groups(&facts, &policy, dirty, growing);
            groups.extend(found.into_iter().map(|group| &run[group]));
        }
        groups
    }

    pub async fn merge(&mut self) -> Result<()> {
        let segments = self.segments().await?;
        let groups = self.mergeable(&segments);
        let (mut merged, mut into, mut bytes, mut result) = (0, 0, 0, Ok(()));
        for mut group in groups {
            while group.len() > 1 {
                let joined = self.join(group).await;
                let sources =
                    group.split_off(..*joined.as_ref().unwrap_or(&group.len())).unwrap_or_default();
                if joined.is_ok() && sources.len() > 1 {
                    (merged, into) = (merged + sources.len() as u64, into + 1);
                    bytes += sources.iter().map(|source| source.bytes).sum::<u64>();
                }
                // One damaged segment does not keep the other groups apart.
                result = result.and(joined.map(drop));
            }
            if result.as_ref().is_err_and(|error| error.kind() != ErrorKind::Damaged) {
                break;
            }
        }
        self.outcome.actions.extend((into > 0).then_some(Action::Merge {
            segments: merged,
            into,
            bytes,
        }));
        result
    }

    /// Merges as many of the first segments as one index can describe, and returns how many.
    async fn join(&mut self, group: &[Segment]) -> Result<usize> {
        let (maintainer, partition) = (self.maintainer, self.partition.clone());
        if maintainer.settings.dry_run {
            return Ok(group.len());
        }
        let _alone = maintainer.rewriting.lock().await;
        self.partition.refresh(&mut self.snapshot).await?;
        let indexes: Vec<_> = group.iter().map(|source| partition.index(source)).collect();
        let (mut indexes, mut entries, mut count) =
            (futures::stream::iter(indexes).buffered(16), 0, 0);
        while let Some(index) = indexes.try_next().await? {
            entries += index.transactions.entries();
            count += usize::from(count == 0 || entries <= MAX_TRANSACTION_ENTRIES);
        }
        let sources = &group[..count];
        if count > 1 {
            let mut writer = SegmentWriter::new(
                &partition,
                &maintainer.uploads,
                &self.manifest(),
                sources[0].offsets.start,
            );
            let reads: Vec<_> =
                sources.iter().map(|source| read_whole(&partition, source)).collect();
            let mut reads = futures::stream::iter(reads).buffered(PARALLEL_READS);
            while let Some((source, batches)) = reads.try_next().await? {
                batches
                    .iter()
                    .try_for_each(|batch| writer.append(batch))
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

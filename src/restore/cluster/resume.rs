//! Finds where a killed copy stopped, by matching the records that it wrote after its last checkpoint
//! with the archive's. Counting them would not do, since compaction or an erasure may have removed
//! some from either side meanwhile.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use futures::TryStreamExt;
use siphasher::sip128::{Hasher128, SipHasher13};

use super::Context;
use super::progress::{CopyProgress, Mark};
use super::records::SourceRecords;
use crate::base::{Error, Result};
use crate::client::TopicPartition;
use crate::format::{Offset, Record};

/// A copy saves its progress at least once in this many records.
pub(super) const MAX_UNSAVED_RECORDS: i64 = 200_000;

pub(super) fn other_records() -> Error {
    Error::refused("it holds records that this restore did not write")
        .remedy("delete the topic and keep producers away, or use --rename")
}

/// Identifies a record by all but its offset.
pub(super) fn digest(record: &Record) -> u128 {
    let mut hasher = SipHasher13::new();
    (&record.key, &record.value, &record.headers).hash(&mut hasher);
    hasher.write_i64(record.timestamp.0);
    hasher.finish128().as_u128()
}

/// Returns the archived offset to go on from, and a mark for each of `positions` before it. `written`
/// has the digest and offset of each record from `from.target` to `end` on the new cluster.
pub(super) async fn align(
    source: &SourceRecords,
    from: Mark,
    mut written: Vec<(u128, Offset)>,
    end: Offset,
    positions: &[Offset],
) -> Result<(Offset, Vec<Mark>)> {
    written.sort_unstable();
    let mut matched = from;
    let mut marks = Vec::new();
    let mut positions = positions.iter().copied().filter(|&it| it >= from.source).peekable();
    // No more records than that can have been written, since the archive only loses them.
    let mut candidates = end - from.target;
    let mut runs = source.read(from.source..Offset::MAX);
    while candidates > 0
        && let Some(run) = runs.try_next().await?
    {
        for record in run.records.iter().take(candidates as usize) {
            let wanted = (digest(record), matched.target);
            let found = written.get(written.partition_point(|&it| it < wanted));
            let Some(&(_, target)) = found.filter(|(digest, _)| *digest == wanted.0) else {
                continue;
            };
            while let Some(source) = positions.next_if(|&it| it <= record.offset) {
                marks.push(Mark { source, target });
            }
            matched = Mark { source: record.offset + 1, target: target + 1 };
        }
        candidates -= run.records.len() as i64;
    }
    Ok((matched.source, marks))
}

impl Context {
    /// The partition's offsets, once nothing that was sent to it is in doubt.
    pub(super) async fn settled_offsets(
        &self,
        partition: &TopicPartition,
    ) -> Result<Range<Offset>> {
        let client = &self.client;
        client
            .persist(|| async {
                client.settled_offsets(client.find_leader(partition).await?, partition).await
            })
            .await
    }

    /// The offset that the partition's next record gets. Fails if it has any.
    pub(super) async fn empty_at(&self, partition: &TopicPartition) -> Result<Offset> {
        let client = &self.client;
        let ask =
            || async { client.log_offsets(client.find_leader(partition).await?, partition).await };
        let offsets = client.persist(ask).await?;
        if offsets.is_empty() { Ok(offsets.end) } else { Err(other_records()) }
    }

    /// Moves `progress` over whatever the partition has beyond it.
    pub(super) async fn catch_up(
        &self,
        partition: &TopicPartition,
        source: &SourceRecords,
        progress: &mut CopyProgress,
        positions: &[Offset],
    ) -> Result<()> {
        let client = &self.client;
        let offsets = self.settled_offsets(partition).await?;
        let mut next = progress.reached.target;
        if offsets.start > progress.start.target || offsets.end < next {
            return Err(Error::refused("the cluster has deleted or lost records that were copied")
                .remedy("delete the topic, and copy it again"));
        } else if offsets.end - next > 2 * MAX_UNSAVED_RECORDS {
            return Err(other_records());
        }
        let mut written = Vec::new();
        while next < offsets.end {
            let fetch = || client.fetch_from_leader(partition, next);
            let batches = client.persist(fetch).await?;
            let Some(last) = batches.last() else { break };
            for batch in &batches {
                if batch.header.producer_id != progress.producer.id {
                    return Err(other_records());
                }
                for record in batch.records().map_err(Error::damaged)? {
                    let record = record.map_err(Error::damaged)?;
                    written.extend(
                        (next..offsets.end)
                            .contains(&record.offset)
                            .then(|| (digest(&record), record.offset)),
                    );
                }
            }
            next = last.header.next_offset().max(next + 1);
        }
        let (reached, marks) =
            align(source, progress.reached, written, offsets.end, positions).await?;
        progress.marks.extend(marks.into_iter().map(|mark| (mark.source, mark.target)));
        progress.reached = Mark { source: reached, target: offsets.end };
        Ok(())
    }
}

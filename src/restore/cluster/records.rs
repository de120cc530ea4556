//! The archived records that a copy takes.

use std::ops::Range;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use super::progress::LeftOut;
use super::{Context, TargetTopic};
use crate::base::{Error, Result, Timestamp};
use crate::format::{Codec, Offset, OpenTransactions, PartitionIndex, Record};
use crate::replay::{History, Isolation, VisibleBatches, records_in};
use crate::restore::job::load_history;

/// One partition's committed records, less those that the new topic cannot take.
pub(super) struct SourceRecords {
    pub history: History,
    /// The transactions whose records are left out, because they were open at the archive's end.
    pub open: OpenTransactions,
    pub needs_keys: bool,
}

/// Some records of one archived batch.
pub(super) struct Run {
    pub records: Vec<Record>,
    pub codec: Codec,
    /// What was left out after the previous run, and before this one's end.
    pub left_out: LeftOut,
}

/// Parsed records take more memory than their bytes, so only this many are held at a time.
const RECORDS_PER_RUN: usize = 1024;

impl SourceRecords {
    /// Makes the transactions that are open at `end` count as aborted. No read may go beyond it.
    pub async fn close_at(&mut self, end: Option<Offset>) -> Result<()> {
        if let Some(end) = end {
            self.open = self.history.open_at(end).await?;
        }
        Ok(())
    }

    /// What retention or a trim has removed since an earlier run is passed over.
    pub fn read(&self, offsets: Range<Offset>) -> BoxStream<'_, Result<Run>> {
        let offsets = offsets.start.max(self.history.manifest.start_offset)..offsets.end;
        let reads = self.history.clone().visible_batches(offsets, Isolation::Restore);
        reads.map_ok(|visible| futures::stream::iter(self.runs_in(visible))).try_flatten().boxed()
    }

    fn runs_in(&self, visible: VisibleBatches) -> impl Iterator<Item = Result<Run>> + Send {
        let VisibleBatches { mut batches, offsets, mut withheld } = visible;
        let open = batches.extract_if(.., |batch| {
            batch.header.awaits_marker()
                && self.open.covers(batch.header.producer_id, batch.header.base_offset)
        });
        withheld += open.map(|batch| batch.header.count as u64).sum::<u64>();
        let left_out = LeftOut { of_unknown_outcome: withheld, without_key: 0 };
        let counted = Run { records: Vec::new(), codec: Codec::None, left_out };
        let runs = batches.into_iter().flat_map(move |batch| {
            let mut records =
                records_in(&self.history.partition.id, &batch, offsets.clone()).peekable();
            std::iter::from_fn(move || {
                records.peek()?;
                let run = records.by_ref().take(RECORDS_PER_RUN).collect::<Result<Vec<_>>>();
                Some(run.and_then(|mut records| {
                    let keyless = records.extract_if(.., |it| self.needs_keys && it.key.is_none());
                    let left_out =
                        LeftOut { without_key: keyless.count() as u64, of_unknown_outcome: 0 };
                    Ok(Run {
                        records,
                        codec: batch.header.codec().map_err(Error::damaged)?,
                        left_out,
                    })
                }))
            })
        });
        std::iter::once(Ok(counted)).chain(runs)
    }

    pub async fn count(&self, offsets: Range<Offset>) -> Result<i64> {
        self.read(offsets).try_fold(0, async |sum, run| Ok(sum + run.records.len() as i64)).await
    }
}

impl Context {
    /// `None` if the archive has nothing of the partition.
    pub(super) async fn source_records(
        &self,
        topic: &TargetTopic,
        index: PartitionIndex,
    ) -> Result<Option<SourceRecords>> {
        let Some(partition) = self.archived_partition(&topic.source, index) else {
            return Ok(None);
        };
        let history = load_history(partition, self.keys.as_ref()).await?;
        let open = history.manifest.open_transactions.clone();
        Ok(Some(SourceRecords { history, open, needs_keys: topic.cleanup.compacts }))
    }

    /// The offsets that `--from-time` and `--to-time` choose.
    pub(super) async fn chosen_offsets(&self, history: &History) -> Result<Range<Offset>> {
        let Range { start, end } = history.manifest.offsets();
        let seek = async |time: Option<Timestamp>, otherwise| match time {
            Some(time) => {
                Ok(history.seek(time, Isolation::Restore).await?.map_or(end, |it| it.offset))
            }
            None => Ok::<_, Error>(otherwise),
        };
        let start = seek(self.settings.from_time, start).await?;
        Ok(start..seek(self.settings.to_time, end).await?.max(start))
    }
}

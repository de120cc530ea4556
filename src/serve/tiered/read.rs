//! Reads many archived partitions for one fetch, within its size limits, its time, the client's
//! quota and the server's memory.

use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use metrics::{counter, histogram};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::reader::EmptyRange;
use super::{FetchLimits, MAX_FETCH_BYTES, PartitionResult, ReaderState, TieredStorage};
use crate::base::{ErrorKind, Lease, Result, lock};
use crate::format::Offset;
use crate::log::RecordBytes;
use crate::replay::{FetchedBatches, History, Isolation, ReadLimit, ReadPlan};

/// How long records that are ready wait for other partitions' downloads.
const LINGER: Duration = Duration::from_millis(20);

/// Offsets of one partition that a reader may be served or moved over. Any gap among them may be
/// passed.
pub(super) struct ArchiveRange {
    pub history: History,
    pub offsets: Range<Offset>,
    pub max_bytes: u64,
}

/// The result of reading one range.
pub(super) enum RangeResult {
    Done(PartitionResult),
    /// The range has no record to return.
    Empty,
}

impl RangeResult {
    pub fn len(&self) -> u64 {
        if let Self::Done(outcome) = self { outcome.len() } else { 0 }
    }
}

/// What is left of a reply's size limit, which all its partitions share.
struct ReplyBudget {
    bytes: u64,
    /// Whether one batch may still exceed the limits.
    may_exceed: bool,
}

impl TieredStorage {
    /// Returns a result for each range, in order.
    pub(super) async fn read(
        &self,
        reader: &mut ReaderState,
        ranges: &[ArchiveRange],
        limits: &FetchLimits,
    ) -> Vec<RangeResult> {
        let unread = |range: &ArchiveRange| match range.offsets.is_empty() {
            true => RangeResult::Empty,
            false => RangeResult::Done(PartitionResult::Later),
        };
        let mut results: Vec<RangeResult> = ranges.iter().map(unread).collect();
        let mut order: Vec<usize> =
            (0..ranges.len()).filter(|&at| !ranges[at].offsets.is_empty()).collect();
        if order.is_empty() || !wait_for_quota(reader, limits.deadline).await {
            return results;
        }
        // Sorted first, because a client that rotates its own list could cancel out this rotation.
        order.sort_by_key(|&at| &ranges[at].history.partition.id);
        let first = reader.rotation % order.len();
        order.rotate_left(first);

        let bytes = limits.max_bytes.min(MAX_FETCH_BYTES).min(self.archive_memory.reply_share());
        let budget = Mutex::new(ReplyBudget { bytes, may_exceed: limits.may_exceed });
        let reached: Vec<_> = ranges
            .iter()
            .map(|it| Mutex::new(first_unscanned_offset(reader, it, limits.isolation)))
            .collect();
        let read = async |at: usize| {
            (at, self.read_one(&ranges[at], &reached[at], limits.isolation, &budget).await)
        };
        let started = Instant::now();
        let mut deadline = limits.deadline;
        let mut reads: FuturesUnordered<_> = order.iter().copied().map(&read).collect();
        while let Ok(Some((at, result))) = timeout_at(deadline, reads.next()).await {
            let ArchiveRange { history, offsets, .. } = &ranges[at];
            let id = &history.partition.id;
            results[at] = result.unwrap_or_else(|error| {
                RangeResult::Done(if error.kind() == ErrorKind::Conflict {
                    self.catalog.forget(id);
                    PartitionResult::Later
                } else {
                    PartitionResult::Failed(self.problems.failure(
                        id,
                        Some(history.manifest.revision),
                        &error,
                    ))
                })
            });
            if let RangeResult::Done(PartitionResult::FetchedBatches(fetched)) = &results[at] {
                let served = offsets.start..fetched.next_offset;
                self.read_ahead.follow(&mut reader.read_ahead, history, served, fetched.len());
                histogram!("frostline_fetch_seconds").record(started.elapsed());
                deadline = deadline.min(Instant::now() + LINGER);
            }
        }
        drop(reads);

        for ((range, reached), result) in ranges.iter().zip(&reached).zip(&results) {
            let Some(position) = reader.positions.get_mut(&range.history.partition.id) else {
                continue;
            };
            position.replaying |= result.len() > 0;
            position.empty = Some(EmptyRange {
                from: range.offsets.start,
                to: *lock(reached),
                isolation: limits.isolation,
                generation: range.history.manifest.generation,
            });
        }
        // The rotation moves on only past partitions that were answered. Otherwise each fetch would
        // ask a slow store for yet more partitions.
        let is_answered =
            |at: &usize| !matches!(results[*at], RangeResult::Done(PartitionResult::Later));
        let answered_in_order = order.iter().copied().take_while(is_answered).count();
        let any_answered = order.iter().any(is_answered);
        reader.rotation += if answered_in_order == order.len() {
            1
        } else {
            answered_in_order.max(any_answered.into())
        };
        let bytes: u64 = results.iter().map(RangeResult::len).sum();
        reader.quota.as_ref().map(|quota| quota.book(bytes));
        counter!("frostline_archive_served_bytes_total").increment(bytes);
        results
    }

    /// Like a broker, skips ahead to the next batch that exists. `reached` records the progress, so
    /// that the next fetch can resume a read that the deadline cut short.
    async fn read_one(
        &self,
        range: &ArchiveRange,
        reached: &Mutex<Offset>,
        isolation: Isolation,
        budget: &Mutex<ReplyBudget>,
    ) -> Result<RangeResult> {
        let history = &range.history;
        let partition = &history.partition.id;
        loop {
            let offset = *lock(reached);
            let max_bytes = range.max_bytes.min(lock(budget).bytes);
            let located = history.locate(offset..range.offsets.end, isolation, max_bytes).await?;
            let fetched = match &located {
                ReadPlan::End => return Ok(RangeResult::Empty),
                ReadPlan::Gap(gap) => {
                    let first = gap.start.0;
                    let last = gap.end.0 - 1;
                    counter!("frostline_gap_reads_total").increment(1);
                    tracing::warn!(%partition, first, last, "a consumer passed a gap in the archive");
                    FetchedBatches::skipping(gap.clone())
                }
                ReadPlan::Chunks(_) => self.read_chunks(range, &located, budget).await?,
            };
            if fetched.withheld > 0 {
                counter!("frostline_withheld_records_total").increment(fetched.withheld);
                tracing::warn!(
                    %partition, offset = offset.0, records = fetched.withheld,
                    "withheld records from read_committed because their transaction's outcome was lost",
                );
            }
            if fetched.len() > 0 {
                return Ok(RangeResult::Done(PartitionResult::FetchedBatches(fetched)));
            } else if fetched.next_offset <= offset {
                return Ok(RangeResult::Done(PartitionResult::Later));
            }
            *lock(reached) = fetched.next_offset;
            // Reading cached chunks never yields, so give the deadline a chance to fire.
            tokio::task::yield_now().await;
        }
    }

    /// Reads the located chunks, and charges them to the reply's size limit and the server's
    /// memory.
    async fn read_chunks(
        &self,
        range: &ArchiveRange,
        located: &ReadPlan,
        budget: &Mutex<ReplyBudget>,
    ) -> Result<FetchedBatches> {
        let (limit, taken) = {
            let left = &mut *lock(budget);
            let bytes = range.max_bytes.min(left.bytes);
            let at_least_one = std::mem::take(&mut left.may_exceed);
            if !at_least_one && (bytes == 0 || located.first_batch_exceeds(bytes)) {
                return Ok(FetchedBatches::default());
            }
            let taken = located.bytes().min(left.bytes);
            left.bytes -= taken;
            (ReadLimit { bytes, at_least_one }, taken)
        };
        let mut leases = self.lease(located.bytes()).await;
        let mut fetched = range.history.read(located, limit).await?;
        // Sealed batches can grow when they are opened.
        if fetched.len() > located.bytes() {
            drop(leases);
            leases = self.lease(fetched.len()).await;
            let left = &mut *lock(budget);
            left.bytes = left.bytes.saturating_sub(fetched.len() - taken);
        }
        if fetched.records.is_empty() {
            let left = &mut *lock(budget);
            left.bytes += taken;
            left.may_exceed |= limit.at_least_one;
        }
        // Records in a file take no memory. Records in memory keep the leases until they are sent.
        let last_in_memory = fetched.records.iter_mut().rev().find_map(|records| match records {
            RecordBytes::Memory(bytes) => Some(bytes),
            RecordBytes::File(..) => None,
        });
        if let Some(bytes) = last_in_memory {
            *bytes = leases.into_iter().fold(bytes.clone(), |bytes, lease| lease.attach(bytes));
        }
        Ok(fetched)
    }

    async fn lease(&self, bytes: u64) -> [Lease; 2] {
        [self.archive_memory.lease(bytes).await, self.memory.lease(bytes).await]
    }
}

/// Waits until the reader's quota allows a read. Returns false if the deadline comes first.
async fn wait_for_quota(reader: &ReaderState, deadline: Instant) -> bool {
    let free_at = reader.quota.as_ref().map(|quota| quota.free_at());
    let Some(free_at) = free_at.filter(|&at| at > Instant::now()) else { return true };
    counter!("frostline_throttled_fetches_total").increment(1);
    sleep_until(free_at.min(deadline)).await;
    free_at <= deadline
}

/// The range's first offset that earlier fetches have not found empty.
fn first_unscanned_offset(
    reader: &ReaderState,
    range: &ArchiveRange,
    isolation: Isolation,
) -> Offset {
    let ArchiveRange { history, offsets, .. } = range;
    let known = reader.positions.get(&history.partition.id).and_then(|position| position.empty);
    let applies = |empty: &EmptyRange| {
        (empty.from..empty.to).contains(&offsets.start)
            && empty.isolation == isolation
            && empty.generation == history.manifest.generation
    };
    known.filter(applies).map_or(offsets.start, |empty| empty.to)
}

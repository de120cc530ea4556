//! Reads many archived partitions for one fetch, within its size limits, its time, the client's
//! quota and the server's memory.

use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use metrics::{counter, histogram};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::reader::EmptyStretch;
use super::{MAX_FETCH_BYTES, PartitionResult, Reader, Round, Tiers};
use crate::base::{ErrorKind, Lease, Result, lock};
use crate::format::Offset;
use crate::log::RecordBytes;
use crate::replay::{FetchedBatches, History, Isolation, ReadLimit, ReadPlan};

/// How long records that are ready wait for other partitions' downloads.
const LINGER: Duration = Duration::from_millis(20);

/// Offsets that a reader may be served or moved over. Any gap among them may be passed.
pub(super) struct Stretch {
    pub history: History,
    pub offsets: Range<Offset>,
    pub max_bytes: u64,
}

pub(super) enum Read {
    Done(PartitionResult),
    /// The stretch has no record to show.
    Empty,
}

impl Read {
    pub fn len(&self) -> u64 {
        if let Self::Done(outcome) = self { outcome.len() } else { 0 }
    }
}

/// What the partitions of one reply share.
struct Allowance {
    bytes: u64,
    may_exceed: bool,
}

impl Tiers {
    /// A result for each stretch, in order.
    pub(super) async fn read(
        &self,
        reader: &mut Reader,
        stretches: &[Stretch],
        round: &Round,
    ) -> Vec<Read> {
        let unread = |stretch: &Stretch| match stretch.offsets.is_empty() {
            true => Read::Empty,
            false => Read::Done(PartitionResult::Later),
        };
        let mut results: Vec<Read> = stretches.iter().map(unread).collect();
        let mut order: Vec<usize> =
            (0..stretches.len()).filter(|&at| !stretches[at].offsets.is_empty()).collect();
        if order.is_empty() || !within_quota(reader, round.deadline).await {
            return results;
        }
        // Sorted first, because a client that rotates its own list could cancel the turns.
        order.sort_by_key(|&at| &stretches[at].history.partition.id);
        let first = reader.turn % order.len();
        order.rotate_left(first);

        let bytes = round.max_bytes.min(MAX_FETCH_BYTES).min(self.archive_memory.reply_share());
        let allowance = Mutex::new(Allowance { bytes, may_exceed: round.may_exceed });
        let reached: Vec<_> = stretches
            .iter()
            .map(|it| Mutex::new(first_unknown(reader, it, round.isolation)))
            .collect();
        let read = async |at: usize| {
            (at, self.read_one(&stretches[at], &reached[at], round.isolation, &allowance).await)
        };
        let started = Instant::now();
        let mut deadline = round.deadline;
        let mut reads: FuturesUnordered<_> = order.iter().copied().map(&read).collect();
        while let Ok(Some((at, result))) = timeout_at(deadline, reads.next()).await {
            let Stretch { history, offsets, .. } = &stretches[at];
            let id = &history.partition.id;
            results[at] = result.unwrap_or_else(|error| {
                Read::Done(if error.kind() == ErrorKind::Conflict {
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
            if let Read::Done(PartitionResult::FetchedBatches(fetched)) = &results[at] {
                let served = offsets.start..fetched.next_offset;
                self.ahead.follow(&mut reader.streams, history, served, fetched.len());
                histogram!("frostline_fetch_seconds").record(started.elapsed());
                deadline = deadline.min(Instant::now() + LINGER);
            }
        }
        drop(reads);

        for ((stretch, reached), result) in stretches.iter().zip(&reached).zip(&results) {
            let Some(position) = reader.positions.get_mut(&stretch.history.partition.id) else {
                continue;
            };
            position.replaying |= result.len() > 0;
            position.empty = Some(EmptyStretch {
                from: stretch.offsets.start,
                to: *lock(reached),
                isolation: round.isolation,
                generation: stretch.history.manifest.generation,
            });
        }
        // A turn passes only once it was used, or a slow store would be asked for ever more.
        let used = |at: &usize| !matches!(results[*at], Read::Done(PartitionResult::Later));
        let turns = order.iter().copied().take_while(used).count();
        reader.turn +=
            if turns == order.len() { 1 } else { turns.max(order.iter().any(used).into()) };
        let bytes: u64 = results.iter().map(Read::len).sum();
        reader.quota.as_ref().map(|quota| quota.book(bytes));
        counter!("frostline_archive_served_bytes_total").increment(bytes);
        results
    }

    /// Like a broker, it goes on to the next batch that exists. `reached` follows it there, so that
    /// a read that is cut short does not start again.
    async fn read_one(
        &self,
        stretch: &Stretch,
        reached: &Mutex<Offset>,
        isolation: Isolation,
        allowance: &Mutex<Allowance>,
    ) -> Result<Read> {
        let history = &stretch.history;
        let partition = &history.partition.id;
        loop {
            let offset = *lock(reached);
            let room = stretch.max_bytes.min(lock(allowance).bytes);
            let located = history.locate(offset..stretch.offsets.end, isolation, room).await?;
            let fetched = match &located {
                ReadPlan::End => return Ok(Read::Empty),
                ReadPlan::Gap(gap) => {
                    let (first, last) = (gap.start.0, gap.end.0 - 1);
                    counter!("frostline_gap_reads_total").increment(1);
                    tracing::warn!(%partition, first, last, "a consumer passed a gap in the archive");
                    FetchedBatches::skipping(gap.clone())
                }
                ReadPlan::Chunks(_) => self.read_chunks(stretch, &located, allowance).await?,
            };
            if fetched.withheld > 0 {
                counter!("frostline_withheld_records_total").increment(fetched.withheld);
                tracing::warn!(
                    %partition, offset = offset.0, records = fetched.withheld,
                    "withheld records from read_committed because their transaction's outcome was lost",
                );
            }
            if fetched.len() > 0 {
                return Ok(Read::Done(PartitionResult::FetchedBatches(fetched)));
            } else if fetched.next_offset <= offset {
                return Ok(Read::Done(PartitionResult::Later));
            }
            *lock(reached) = fetched.next_offset;
            // Cached chunks never wait, and the deadline needs a chance to strike.
            tokio::task::yield_now().await;
        }
    }

    async fn read_chunks(
        &self,
        stretch: &Stretch,
        located: &ReadPlan,
        allowance: &Mutex<Allowance>,
    ) -> Result<FetchedBatches> {
        let (limit, taken) = {
            let left = &mut *lock(allowance);
            let bytes = stretch.max_bytes.min(left.bytes);
            let at_least_one = std::mem::take(&mut left.may_exceed);
            if !at_least_one && (bytes == 0 || located.starts_above(bytes)) {
                return Ok(FetchedBatches::default());
            }
            let taken = located.bytes().min(left.bytes);
            left.bytes -= taken;
            (ReadLimit { bytes, at_least_one }, taken)
        };
        let mut leases = self.lease(located.bytes()).await;
        let mut fetched = stretch.history.read(located, limit).await?;
        // Sealed batches can grow when they are opened.
        if fetched.len() > located.bytes() {
            drop(leases);
            leases = self.lease(fetched.len()).await;
            let left = &mut *lock(allowance);
            left.bytes = left.bytes.saturating_sub(fetched.len() - taken);
        }
        if fetched.records.is_empty() {
            let left = &mut *lock(allowance);
            left.bytes += taken;
            left.may_exceed |= limit.at_least_one;
        }
        // A piece of a file takes no memory. The others keep the leases until they are sent.
        let last_in_memory = fetched.records.iter_mut().rev().find_map(|piece| match piece {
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

/// Waits for the reader's quota, and returns whether that was in time.
async fn within_quota(reader: &Reader, deadline: Instant) -> bool {
    let free_at = reader.quota.as_ref().map(|quota| quota.free_at());
    let Some(free_at) = free_at.filter(|&at| at > Instant::now()) else { return true };
    counter!("frostline_throttled_fetches_total").increment(1);
    sleep_until(free_at.min(deadline)).await;
    free_at <= deadline
}

/// The stretch's first offset that earlier fetches have not found empty.
fn first_unknown(reader: &Reader, stretch: &Stretch, isolation: Isolation) -> Offset {
    let Stretch { history, offsets, .. } = stretch;
    let known = reader.positions.get(&history.partition.id).and_then(|position| position.empty);
    let holds = |empty: &EmptyStretch| {
        (empty.from..empty.to).contains(&offsets.start)
            && empty.isolation == isolation
            && empty.generation == history.manifest.generation
    };
    known.filter(holds).map_or(offsets.start, |empty| empty.to)
}

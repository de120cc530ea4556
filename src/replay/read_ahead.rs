//! Downloads what a reader is about to ask for. The *window* is how many bytes ahead of the reader
//! that goes: none after a seek, and more as the reader continues in sequence.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use lru::LruCache;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::History;
use crate::archive::{PartitionId, REQUEST_LEN};
use crate::base::{Result, lock};
use crate::format::Offset;

/// The window is at most this many times what has been read in sequence.
const GROWTH: u64 = 8;
/// The window holds what the reader consumes in this many store delays. A store delay is the time
/// to a download's first chunk, and a whole request takes up to eight.
const DELAYS_COVERED: f64 = 16.0;
/// Enough for full-sized requests, with one always in progress.
const MIN_WINDOW: u64 = 2 * REQUEST_LEN;
const MAX_SEGMENTS: usize = 32;
const MAX_PARTITIONS_PER_CONNECTION: usize = 10_000;
/// A reader that has paused for this long no longer takes a share of the cache.
const ACTIVE_FOR: Duration = Duration::from_secs(10);

/// Divides the cache's read-ahead space among all of a server's readers.
pub struct ReadAhead {
    /// Nothing from this offset on is downloaded.
    end: Offset,
    /// The widest window, for one partition of one reader.
    limit: u64,
    next_id: AtomicU64,
    /// When each `SequentialRead` last advanced, by its id.
    active: Mutex<LruCache<u64, Instant>>,
}

/// One connection's progress through each partition.
#[derive(Default)]
pub struct ReadAheadState(HashMap<PartitionId, SequentialRead>);

/// One connection's run of consecutive reads in one partition.
struct SequentialRead {
    id: u64,
    last_read: Range<Offset>,
    read_rate: ReadRate,
    task: Option<AbortOnDropHandle<Result<()>>>,
}

/// How much a reader has read in sequence, and how fast.
struct ReadRate {
    bytes: u64,
    recent_bytes: u64,
    recent_since: Instant,
}

impl ReadRate {
    fn new(bytes: u64, now: Instant) -> Self {
        Self { bytes, recent_bytes: 0, recent_since: now }
    }

    /// Records a read, and returns the window in bytes. A wider window would only fill the cache
    /// sooner than the reader needs it.
    fn window(&mut self, bytes: u64, store_delay: Duration, now: Instant) -> u64 {
        let growth_limit = self.bytes.saturating_mul(GROWTH);
        let horizon = store_delay.mul_f64(DELAYS_COVERED);
        self.bytes += bytes;
        self.recent_bytes += bytes;
        // Two reads in quick succession say little of a rate.
        let elapsed = (now - self.recent_since).max(store_delay / 4).max(Duration::from_millis(10));
        let needed = self.recent_bytes as f64 * horizon.div_duration_f64(elapsed);
        if elapsed > horizon.max(Duration::from_secs(1)) {
            // Halving both keeps the rate, and gives older reads less weight.
            self.recent_bytes /= 2;
            self.recent_since = now - elapsed / 2;
        }
        growth_limit.min((needed as u64).max(MIN_WINDOW))
    }
}

impl ReadAhead {
    pub fn new(limit: u64) -> Self {
        Self::up_to(Offset::MAX, limit)
    }

    /// For a reader that is known to stop at `end`.
    pub fn up_to(end: Offset, limit: u64) -> Self {
        Self { end, limit, next_id: AtomicU64::new(0), active: Mutex::new(LruCache::unbounded()) }
    }

    /// Records that `offsets` were served, in `bytes`. If they continue the previous read, starts
    /// downloading what follows.
    pub fn follow(
        &self,
        state: &mut ReadAheadState,
        history: &History,
        offsets: Range<Offset>,
        bytes: u64,
    ) {
        let id = &history.partition.id;
        let continues = |sequence: &SequentialRead| {
            sequence.last_read.start < offsets.start && offsets.start <= sequence.last_read.end
        };
        let Some(sequence) = state.0.get_mut(id).filter(|sequence| continues(sequence)) else {
            if state.0.len() >= MAX_PARTITIONS_PER_CONNECTION {
                state.0.clear();
            }
            let sequence = SequentialRead {
                id: self.next_id.fetch_add(1, Relaxed),
                last_read: offsets,
                read_rate: ReadRate::new(bytes, Instant::now()),
                task: None,
            };
            state.0.insert(id.clone(), sequence);
            return;
        };
        let archive = &history.partition.archive;
        let share = self.limit.min(archive.read_ahead_capacity() / self.count_active(sequence.id));
        let window =
            sequence.read_rate.window(bytes, archive.store_delay(), Instant::now()).min(share);
        sequence.last_read = offsets.clone();
        let unread = offsets.end..self.end;
        if window > 0
            && !unread.is_empty()
            && sequence.task.as_ref().is_none_or(AbortOnDropHandle::is_finished)
        {
            // An error is ignored here. The read that needs the chunk will report it.
            let task = tokio::spawn(start_downloads(history.clone(), unread, window, share));
            sequence.task = Some(AbortOnDropHandle::new(task));
        }
    }

    /// Marks the `SequentialRead` with this id as active, and returns how many are.
    fn count_active(&self, id: u64) -> u64 {
        let active = &mut *lock(&self.active);
        active.put(id, Instant::now());
        while active.peek_lru().is_some_and(|(_, seen)| seen.elapsed() > ACTIVE_FOR) {
            active.pop_lru();
        }
        active.len().max(1) as u64
    }
}

/// Starts the downloads for `window` bytes of `unread`, across segments. `share` is how many
/// bytes of the cache this reader may use.
async fn start_downloads(
    history: History,
    unread: Range<Offset>,
    window: u64,
    share: u64,
) -> Result<()> {
    let offset = unread.start;
    let partition = &history.partition;
    let mut walk = partition.walk(&history.manifest.entries, |extent| extent.overlaps(&unread));
    let Some(current) = walk.next().await? else { return Ok(()) };
    let current = partition.open(current).await?;
    let first = current.index.chunk_at(offset);
    let start = match current.index.chunks.get(first) {
        // The cache would drop so large a chunk before it is read.
        Some(chunk) if chunk.len > share => return Ok(()),
        Some(chunk) => chunk.position.0,
        None => current.index.log_len(),
    };
    // The last request may overshoot, so the window leaves room for it.
    let overshoot = REQUEST_LEN.min(window / 2);
    let mut window_end = start + window - overshoot;

    let mut later = Vec::new();
    let mut covered = current.index.log_len();
    while covered < window_end && later.len() < MAX_SEGMENTS {
        let Some(segment) = walk.next().await? else { break };
        covered += segment.bytes;
        later.push(partition.open(segment));
    }
    let mut segments =
        futures::stream::iter([Ok(current)]).chain(futures::stream::iter(later).buffered(8));
    while let Some(segment) = segments.try_next().await? {
        let wanted = &segment.index.chunks;
        let wanted = &wanted[..wanted.len().min(segment.index.chunk_at(unread.end + -1) + 1)];
        let end = wanted.partition_point(|chunk| chunk.position.0 < window_end);
        let overshoot = overshoot.min(wanted[end..].iter().map(|chunk| chunk.len).sum());
        segment.read_ahead(segment.index.chunk_at(offset).min(end)..end, overshoot).await;
        window_end = window_end.saturating_sub(segment.index.log_len());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// The window in MiB after each phase. A phase is a number of 1 MiB reads, and their rate in
    /// MiB/s.
    fn windows<const N: usize>(store_delay_ms: u64, phases: [(u32, u32); N]) -> [u64; N] {
        let mut now = Instant::now();
        let delay = Duration::from_millis(store_delay_ms);
        let mut read_rate = ReadRate::new(MIB, now);
        phases.map(|(reads, rate)| {
            let windows = (0..reads).map(|_| {
                now += Duration::from_secs(1) / rate;
                read_rate.window(MIB, delay, now)
            });
            windows.fold(0, |_, last| last).div_ceil(MIB)
        })
    }

    #[test]
    fn the_window_grows_and_then_follows_the_readers_rate_and_the_stores_delay() {
        let least = MIN_WINDOW / MIB;
        assert_eq!(windows(1000, [(1, 200), (4, 200)]), [8, 40]);
        assert_eq!(windows(30, [(2000, 200), (100, 5), (8000, 400)]), [96, least, 192]);
        assert_eq!(windows(1, [(2000, 200)]), [least]);
    }
}

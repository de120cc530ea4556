//! Downloads what a reader is about to ask for: nothing after a seek, and more as it reads on.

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
/// It lasts the reader for this many of the store's delays. A whole request takes up to eight.
const DELAYS_COVERED: f64 = 16.0;
/// Enough for full requests, one of which is always on its way.
const LEAST_WINDOW: u64 = 2 * REQUEST_LEN;
const MAX_SEGMENTS: usize = 32;
const MAX_STREAMS: usize = 10_000;
/// A stream that has paused for this long no longer takes a share of the cache.
const ACTIVE_FOR: Duration = Duration::from_secs(10);

/// What all of a server's readers share.
pub struct ReadAhead {
    /// The widest window, for one partition of one reader.
    limit: u64,
    next_id: AtomicU64,
    active: Mutex<LruCache<u64, Instant>>,
}

/// One connection's progress through each partition.
#[derive(Default)]
pub struct ReadAheadState(HashMap<PartitionId, Stream>);

struct Stream {
    id: u64,
    last_read: Range<Offset>,
    pace: Pace,
    task: Option<AbortOnDropHandle<Result<()>>>,
}

/// How much a stream has read, and how fast.
struct Pace {
    bytes: u64,
    recent_bytes: u64,
    recent_since: Instant,
}

impl Pace {
    fn new(bytes: u64, now: Instant) -> Self {
        Self { bytes, recent_bytes: 0, recent_since: now }
    }

    /// Notes a read, and returns how far ahead of it to download. More would only wait in memory.
    fn window(&mut self, bytes: u64, store_delay: Duration, now: Instant) -> u64 {
        let (earned, covered) =
            (self.bytes.saturating_mul(GROWTH), store_delay.mul_f64(DELAYS_COVERED));
        (self.bytes, self.recent_bytes) = (self.bytes + bytes, self.recent_bytes + bytes);
        // Two reads in quick succession say little of a rate.
        let elapsed = (now - self.recent_since).max(store_delay / 4).max(Duration::from_millis(10));
        let needed = self.recent_bytes as f64 * covered.div_duration_f64(elapsed);
        if elapsed > covered.max(Duration::from_secs(1)) {
            (self.recent_bytes, self.recent_since) = (self.recent_bytes / 2, now - elapsed / 2);
        }
        earned.min((needed as u64).max(LEAST_WINDOW))
    }
}

impl ReadAhead {
    pub fn new(limit: u64) -> Self {
        Self { limit, next_id: AtomicU64::new(0), active: Mutex::new(LruCache::unbounded()) }
    }

    /// Notes that `offsets` were served, in `bytes`.
    pub fn follow(
        &self,
        streams: &mut ReadAheadState,
        history: &History,
        offsets: Range<Offset>,
        bytes: u64,
    ) {
        let id = &history.partition.id;
        let continues = |stream: &Stream| {
            stream.last_read.start < offsets.start && offsets.start <= stream.last_read.end
        };
        let Some(stream) = streams.0.get_mut(id).filter(|stream| continues(stream)) else {
            if streams.0.len() >= MAX_STREAMS {
                streams.0.clear();
            }
            let stream = Stream {
                id: self.next_id.fetch_add(1, Relaxed),
                last_read: offsets,
                pace: Pace::new(bytes, Instant::now()),
                task: None,
            };
            streams.0.insert(id.clone(), stream);
            return;
        };
        let archive = &history.partition.archive;
        let share = self.limit.min(archive.room_ahead() / self.count_active(stream.id));
        let window = stream.pace.window(bytes, archive.store_delay(), Instant::now()).min(share);
        stream.last_read = offsets.clone();
        if window > 0 && stream.task.as_ref().is_none_or(AbortOnDropHandle::is_finished) {
            // An error is left for the read that meets it.
            let task = tokio::spawn(request(history.clone(), offsets.end, window, share));
            stream.task = Some(AbortOnDropHandle::new(task));
        }
    }

    fn count_active(&self, stream: u64) -> u64 {
        let active = &mut *lock(&self.active);
        active.put(stream, Instant::now());
        while active.peek_lru().is_some_and(|(_, seen)| seen.elapsed() > ACTIVE_FOR) {
            active.pop_lru();
        }
        active.len().max(1) as u64
    }
}

/// Starts the downloads for `window` bytes from `offset` on, across segments.
async fn request(history: History, offset: Offset, window: u64, share: u64) -> Result<()> {
    let partition = &history.partition;
    let mut walk =
        partition.walk(&history.manifest.entries, move |extent| extent.offsets.end > offset);
    let Some(current) = walk.next().await? else { return Ok(()) };
    let current = partition.open(current).await?;
    let first = current.index.chunk_at(offset);
    let start = match current.index.chunks.get(first) {
        // The cache has no room for it, and would drop it before it is read.
        Some(chunk) if chunk.len > share => return Ok(()),
        Some(chunk) => chunk.position.0,
        None => current.index.log_len(),
    };
    // The last request may overshoot, so the window leaves room for it.
    let overshoot = REQUEST_LEN.min(window / 2);
    let mut reach = start + window - overshoot;

    let (mut later, mut covered) = (Vec::new(), current.index.log_len());
    while covered < reach && later.len() < MAX_SEGMENTS {
        let Some(segment) = walk.next().await? else { break };
        covered += segment.bytes;
        later.push(partition.open(segment));
    }
    let mut segments =
        futures::stream::iter([Ok(current)]).chain(futures::stream::iter(later).buffered(8));
    while let Some(opened) = segments.try_next().await? {
        let end = opened.index.chunks.partition_point(|chunk| chunk.position.0 < reach);
        opened.read_ahead(opened.index.chunk_at(offset).min(end)..end, overshoot).await;
        reach = reach.saturating_sub(opened.index.log_len());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// The window in mebibytes after each stretch, of so many reads at so many mebibytes a second.
    fn windows<const N: usize>(store_delay_ms: u64, stretches: [(u32, u32); N]) -> [u64; N] {
        let (mut now, delay) = (Instant::now(), Duration::from_millis(store_delay_ms));
        let mut pace = Pace::new(MIB, now);
        stretches.map(|(reads, rate)| {
            let windows = (0..reads).map(|_| {
                now += Duration::from_secs(1) / rate;
                pace.window(MIB, delay, now)
            });
            windows.fold(0, |_, last| last).div_ceil(MIB)
        })
    }

    #[test]
    fn the_window_is_earned_and_then_follows_the_readers_rate_and_the_stores_delay() {
        let least = LEAST_WINDOW / MIB;
        assert_eq!(windows(1000, [(1, 200), (4, 200)]), [8, 40]);
        assert_eq!(windows(30, [(2000, 200), (100, 5), (8000, 400)]), [96, least, 192]);
        assert_eq!(windows(1, [(2000, 200)]), [least]);
    }
}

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
use crate::error::Result;
use crate::format::Offset;
use crate::runtime::lock;

/// The window is this many times what has been read in sequence.
const GROWTH: u64 = 8;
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
pub struct Streams(HashMap<PartitionId, Stream>);

struct Stream {
    id: u64,
    last_read: Range<Offset>,
    bytes: u64,
    task: Option<AbortOnDropHandle<Result<()>>>,
}

impl ReadAhead {
    pub fn new(limit: u64) -> Self {
        Self { limit, next_id: AtomicU64::new(0), active: Mutex::new(LruCache::unbounded()) }
    }

    /// Notes that `offsets` were served, in `bytes`.
    pub fn follow(
        &self,
        streams: &mut Streams,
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
                bytes,
                task: None,
            };
            streams.0.insert(id.clone(), stream);
            return;
        };
        let share = history.partition.archive.room_ahead() / self.count_active(stream.id);
        let window = stream.bytes.saturating_mul(GROWTH).min(self.limit).min(share);
        (stream.last_read, stream.bytes) = (offsets.clone(), stream.bytes + bytes);
        if window > 0 && stream.task.as_ref().is_none_or(AbortOnDropHandle::is_finished) {
            // An error is left for the read that meets it.
            stream.task = Some(AbortOnDropHandle::new(tokio::spawn(request(
                history.clone(),
                offsets.end,
                window,
            ))));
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
async fn request(history: History, offset: Offset, window: u64) -> Result<()> {
    let partition = &history.partition;
    let mut walk =
        partition.walk(&history.manifest.entries, move |extent| extent.offsets.end > offset);
    let Some(current) = walk.next().await? else { return Ok(()) };
    let current = partition.open(current).await?;
    let first = current.index.chunk_at(offset);
    let start =
        current.index.chunks.get(first).map_or(current.index.log_len(), |chunk| chunk.position.0);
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

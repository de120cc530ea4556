//! Holds what was read ahead in memory, until its reader has had it and it is on the disk.
//!
//! Background threads write the files, so that neither a download nor a reader waits for the disk.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use metrics::gauge;
use tokio::time::Instant;

use super::files::Files;
use super::{CachedChunk, ChunkKey, GRAIN};
use crate::base::lock;
use crate::format::Offset;

const MEMORY_BYTES: u64 = 128 << 20;
/// A reader this far behind another is still served from memory.
const TRAIL_BYTES: u64 = 8 << 20;
/// A chunk that nobody has come for in this time gives way to others.
const PATIENCE: Duration = Duration::from_secs(5);
/// Each waits for the disk. With fewer, a replay on two cores outran them.
const WRITERS: usize = 8;

struct Held {
    chunk: CachedChunk,
    read_to: Offset,
    read_again: bool,
    read_through: bool,
    written: bool,
}

fn weight(chunk: &CachedChunk) -> u64 {
    // The extra block stands for the bookkeeping, and limits how many tiny chunks are held.
    chunk.piece.len() + GRAIN
}

#[derive(Default)]
struct Queue {
    held: HashMap<ChunkKey, Held>,
    bytes: u64,
    unwritten: VecDeque<ChunkKey>,
    unwritten_bytes: u64,
    /// Written, and waiting for a reader since then.
    unread: VecDeque<(ChunkKey, Instant)>,
    /// Written and read.
    trail: VecDeque<ChunkKey>,
    trail_bytes: u64,
    writers: usize,
}

impl Queue {
    fn add(&mut self, key: ChunkKey, chunk: &CachedChunk, now: Instant) -> bool {
        while self.bytes + weight(chunk) > MEMORY_BYTES {
            let stale = self.unread.pop_front_if(|(_, since)| now - *since >= PATIENCE);
            let Some((stale, _)) = stale else { return false };
            self.remove(&stale);
        }
        let held = Held {
            chunk: chunk.clone(),
            read_to: Offset::ZERO,
            read_again: false,
            read_through: false,
            written: false,
        };
        self.held.insert(key, held);
        self.unwritten.push_back(key);
        self.bytes += weight(chunk);
        self.unwritten_bytes += chunk.piece.len();
        true
    }

    fn remove(&mut self, key: &ChunkKey) -> u64 {
        let freed = self.held.remove(key).map_or(0, |held| weight(&held.chunk));
        self.bytes -= freed;
        freed
    }

    /// Returns how far the chunk has been read, and whether more than once.
    fn note_written(&mut self, key: ChunkKey, now: Instant) -> Option<(Offset, bool)> {
        let held = self.held.get_mut(&key)?;
        let reads = (held.read_to, held.read_again);
        held.written = true;
        self.unwritten_bytes -= held.chunk.piece.len();
        if held.read_through {
            self.retire(key)
        } else {
            self.unread.push_back((key, now))
        }
        Some(reads)
    }

    fn note_read(&mut self, key: &ChunkKey, offsets: &Range<Offset>, to_end: bool) -> bool {
        let Some(held) = self.held.get_mut(key) else { return false };
        held.read_again |= offsets.start < std::mem::replace(&mut held.read_to, offsets.end);
        let written = held.written;
        if to_end && !std::mem::replace(&mut held.read_through, true) && written {
            if let Some(at) = self.unread.iter().position(|(other, _)| other == key) {
                self.unread.remove(at);
            }
            self.retire(*key);
        }
        !written
    }

    fn retire(&mut self, key: ChunkKey) {
        self.trail_bytes += self.held.get(&key).map_or(0, |held| weight(&held.chunk));
        self.trail.push_back(key);
        while let Some(oldest) = self.trail.pop_front_if(|_| self.trail_bytes > TRAIL_BYTES) {
            self.trail_bytes -= self.remove(&oldest);
        }
    }

    fn publish(&self) {
        gauge!("frostline_cache_unwritten_bytes").set(self.unwritten_bytes as f64);
    }
}

pub struct WriteBehind {
    files: Arc<Files>,
    queue: Mutex<Queue>,
}

impl WriteBehind {
    pub fn new(files: Arc<Files>) -> Arc<Self> {
        let queue = Queue::default();
        queue.publish();
        Arc::new(Self { files, queue: Mutex::new(queue) })
    }

    pub fn contains(&self, key: &ChunkKey) -> bool {
        lock(&self.queue).held.contains_key(key)
    }

    pub fn get(&self, key: &ChunkKey) -> Option<CachedChunk> {
        lock(&self.queue).held.get(key).map(|held| held.chunk.clone())
    }

    /// True if the chunk's file is still to come, and will be told of this read then.
    pub fn note_read(&self, key: &ChunkKey, offsets: &Range<Offset>, to_end: bool) -> bool {
        lock(&self.queue).note_read(key, offsets, to_end)
    }

    /// False if there is no room, because the disk or the readers are behind.
    pub fn take(self: &Arc<Self>, key: ChunkKey, chunk: &CachedChunk) -> bool {
        let queue = &mut *lock(&self.queue);
        // A longer backlog would displace chunks that went to the disk first and are still unread.
        let fits = queue.unwritten_bytes + chunk.piece.len() <= self.files.room() / 2;
        if !(queue.held.contains_key(&key) || (fits && queue.add(key, chunk, Instant::now()))) {
            return false;
        }
        queue.publish();
        if queue.writers < WRITERS {
            queue.writers += 1;
            let this = self.clone();
            tokio::task::spawn_blocking(move || this.write_all());
        }
        true
    }

    fn write_all(&self) {
        while let Some((key, chunk)) = self.next_to_write() {
            self.files.insert(key, &chunk);
            let queue = &mut *lock(&self.queue);
            if let Some((read_to, read_again)) = queue.note_written(key, Instant::now()) {
                self.files.note_earlier_reads(&key, read_to, read_again);
            }
            queue.publish();
        }
    }

    /// `None` ends the writer.
    fn next_to_write(&self) -> Option<(ChunkKey, CachedChunk)> {
        let queue = &mut *lock(&self.queue);
        let key = queue.unwritten.pop_front();
        let next = key.and_then(|key| Some((key, queue.held.get(&key)?.chunk.clone())));
        queue.writers -= usize::from(next.is_none());
        next
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::batches::sized;

    const FIRST: Range<Offset> = Offset(0)..Offset(1);

    fn key(at: usize) -> ChunkKey {
        ChunkKey(1, at)
    }

    /// A queue that takes no more, and how many chunks it took.
    fn full(chunk: &CachedChunk, now: Instant) -> (Queue, usize) {
        let mut queue = Queue::default();
        let count = (0..).take_while(|&at| queue.add(key(at), chunk, now)).count();
        assert_eq!(count as u64, MEMORY_BYTES / weight(chunk));
        (queue, count)
    }

    #[test]
    fn a_chunk_stays_until_it_is_both_read_and_written() {
        let (chunk, now) = (CachedChunk::new(sized(0, 1 << 20).bytes).unwrap(), Instant::now());
        for read_first in [true, false] {
            let (mut queue, count) = full(&chunk, now);
            for reads in [read_first, !read_first] {
                assert_eq!(queue.held.len(), count);
                for at in 0..count {
                    match reads {
                        true => assert_eq!(
                            [(); 2].map(|()| queue.note_read(&key(at), &FIRST, true)),
                            [read_first; 2]
                        ),
                        false => {
                            assert_eq!(queue.note_written(key(at), now).unwrap().1, read_first)
                        }
                    }
                }
            }
            let trail = TRAIL_BYTES / weight(&chunk);
            assert!((count - trail as usize..count).all(|at| queue.held.contains_key(&key(at))));
            assert_eq!((queue.bytes, queue.unwritten_bytes), (trail * weight(&chunk), 0));
            assert!(queue.unread.is_empty());
        }
    }

    #[test]
    fn a_chunk_that_nobody_finishes_gives_way_once_it_is_written() {
        let (chunk, now) = (CachedChunk::new(sized(0, 1 << 20).bytes).unwrap(), Instant::now());
        let ((mut queue, count), later) = (full(&chunk, now), now + PATIENCE);
        assert!(!queue.add(key(count), &chunk, later), "dropped a chunk that is not on the disk");
        queue.note_read(&key(3), &FIRST, false);
        assert_eq!(queue.note_written(key(3), later), Some((FIRST.end, false)));
        assert!(!queue.add(key(count), &chunk, later));
        assert!(queue.add(key(count), &chunk, later + PATIENCE));
        assert!(!queue.held.contains_key(&key(3)) && queue.held.len() == count);
    }
}

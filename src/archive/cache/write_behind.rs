//! Keeps read-ahead chunks in memory until they have been both read and written to the disk.
//!
//! Background threads write the files, so that neither a download nor a reader waits for the disk.
//!
//! Most history is replayed once, and writing it would take as much CPU time as all else. So new
//! chunks are written only at a modest rate, and the others once they are wanted a second time.

use std::collections::{HashMap, VecDeque};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lru::LruCache;
use metrics::gauge;
use tokio::time::Instant;

use super::files::ChunkFiles;
use super::{BLOCK_LEN, CachedChunk, ChunkKey};
use crate::base::{Throttle, background, lock};
use crate::format::Offset;

const MEMORY_BYTES: u64 = 128 << 20;
/// How much of the finished chunks stays in memory, for a reader that closely follows another.
const FINISHED_BYTES: u64 = 8 << 20;
/// A written chunk that is not read to its end within this time may be dropped from memory.
const UNREAD_TIMEOUT: Duration = Duration::from_secs(5);
/// The most writer threads. Each waits for the disk, and with fewer a replay on two cores outran
/// them.
const WRITERS: usize = 8;
/// How fast chunks are written that have been downloaded for the first time.
const NEW_BYTES_PER_SECOND: u64 = 16 << 20;
/// How far a burst of them may run ahead of that rate.
const NEW_BYTES_BURST: Duration = Duration::from_secs(3);
/// How many skipped chunks are remembered. Most have a mebibyte.
const REMEMBERED_CHUNKS: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FileStage {
    /// The chunk gets no file, unless it is read again or its reader is slow to come.
    Skipped,
    Queued,
    Written,
}

/// How a chunk has been read so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct ChunkReads {
    /// Where the last read ended.
    read_to: Offset,
    /// Whether a read has gone back below `read_to`.
    read_again: bool,
}

struct QueuedChunk {
    chunk: CachedChunk,
    reads: ChunkReads,
    /// Whether a read has reached the end of the chunk.
    read_to_end: bool,
    file: FileStage,
}

fn weight(chunk: &CachedChunk) -> u64 {
    // The extra block stands for the bookkeeping, and limits how many tiny chunks are held.
    chunk.piece.len() + BLOCK_LEN
}

#[derive(Default)]
struct WriteQueue {
    chunks: HashMap<ChunkKey, QueuedChunk>,
    bytes: u64,
    unwritten: VecDeque<ChunkKey>,
    unwritten_bytes: u64,
    /// Chunks that are written or skipped but not read to their end, each with the time since when.
    unread: VecDeque<(ChunkKey, Instant)>,
    /// Chunks that are written or skipped, and read, oldest first.
    finished: VecDeque<ChunkKey>,
    finished_bytes: u64,
    /// How many writer threads are running.
    writers: usize,
}

impl WriteQueue {
    /// Returns false if the chunk does not fit in memory.
    fn add(&mut self, key: ChunkKey, chunk: &CachedChunk, file: FileStage, now: Instant) -> bool {
        while self.bytes + weight(chunk) > MEMORY_BYTES {
            let stale = self.unread.pop_front_if(|(_, since)| now - *since >= UNREAD_TIMEOUT);
            let Some((stale, _)) = stale else { return false };
            match self.chunks.get(&stale).map(|queued| queued.file) {
                Some(FileStage::Skipped) => self.queue_write(stale),
                _ => drop(self.remove(&stale)),
            }
        }
        let queued = QueuedChunk {
            chunk: chunk.clone(),
            reads: ChunkReads { read_to: Offset::ZERO, read_again: false },
            read_to_end: false,
            file,
        };
        self.chunks.insert(key, queued);
        self.bytes += weight(chunk);
        match file {
            FileStage::Queued => self.queue_write(key),
            _ => self.unread.push_back((key, now)),
        }
        true
    }

    /// The chunk must be in neither `unread` nor `finished`.
    fn queue_write(&mut self, key: ChunkKey) {
        let Some(queued) = self.chunks.get_mut(&key) else { return };
        queued.file = FileStage::Queued;
        self.unwritten.push_back(key);
        self.unwritten_bytes += queued.chunk.piece.len();
    }

    /// Returns the weight that was freed.
    fn remove(&mut self, key: &ChunkKey) -> u64 {
        let freed = self.chunks.remove(key).map_or(0, |queued| weight(&queued.chunk));
        self.bytes -= freed;
        freed
    }

    /// Returns the reads so far, or `None` if the chunk is not in the queue.
    fn note_written(&mut self, key: ChunkKey, now: Instant) -> Option<ChunkReads> {
        let queued = self.chunks.get_mut(&key)?;
        let reads = queued.reads;
        queued.file = FileStage::Written;
        self.unwritten_bytes -= queued.chunk.piece.len();
        if queued.read_to_end {
            self.mark_finished(key)
        } else {
            self.unread.push_back((key, now))
        }
        Some(reads)
    }

    /// Returns true if the chunk is in the queue and not written yet.
    fn note_read(&mut self, key: &ChunkKey, offsets: &Range<Offset>, to_end: bool) -> bool {
        let Some(queued) = self.chunks.get_mut(key) else { return false };
        queued.reads.read_again |= offsets.start < queued.reads.read_to;
        queued.reads.read_to = offsets.end;
        let was_read_to_end = queued.read_to_end;
        queued.read_to_end |= to_end;
        let file = queued.file;
        if file == FileStage::Skipped && queued.reads.read_again {
            self.finished_bytes -= if was_read_to_end { weight(&queued.chunk) } else { 0 };
            self.finished.retain(|other| other != key);
            self.unread.retain(|(other, _)| other != key);
            self.queue_write(*key);
        } else if file != FileStage::Queued && to_end && !was_read_to_end {
            self.unread.retain(|(other, _)| other != key);
            self.mark_finished(*key);
        }
        file != FileStage::Written
    }

    fn mark_finished(&mut self, key: ChunkKey) {
        self.finished_bytes += self.chunks.get(&key).map_or(0, |queued| weight(&queued.chunk));
        self.finished.push_back(key);
        while let Some(oldest) =
            self.finished.pop_front_if(|_| self.finished_bytes > FINISHED_BYTES)
        {
            self.finished_bytes -= self.remove(&oldest);
        }
    }

    fn publish_backlog(&self) {
        gauge!("frostline_cache_unwritten_bytes").set(self.unwritten_bytes as f64);
    }
}

pub struct WriteBehind {
    files: Arc<ChunkFiles>,
    queue: Mutex<WriteQueue>,
    new_bytes: Throttle,
    skipped: Mutex<LruCache<ChunkKey, ()>>,
}

impl WriteBehind {
    pub fn new(files: Arc<ChunkFiles>) -> Arc<Self> {
        let queue = WriteQueue::default();
        queue.publish_backlog();
        Arc::new(Self {
            files,
            queue: Mutex::new(queue),
            new_bytes: Throttle::new(NEW_BYTES_PER_SECOND),
            skipped: Mutex::new(LruCache::sparse(REMEMBERED_CHUNKS)),
        })
    }

    pub fn contains(&self, key: &ChunkKey) -> bool {
        lock(&self.queue).chunks.contains_key(key)
    }

    pub fn get(&self, key: &ChunkKey) -> Option<CachedChunk> {
        lock(&self.queue).chunks.get(key).map(|queued| queued.chunk.clone())
    }

    /// Returns true if the chunk's file is not written yet. The writer then passes this read on to
    /// `ChunkFiles`, so the caller need not.
    pub fn note_read(
        self: &Arc<Self>,
        key: &ChunkKey,
        offsets: &Range<Offset>,
        to_end: bool,
    ) -> bool {
        let queue = &mut *lock(&self.queue);
        let is_unwritten = queue.note_read(key, offsets, to_end);
        self.start_writer(queue);
        is_unwritten
    }

    /// Takes the chunk, to write it or to skip it. Returns false if the queue is full, because the
    /// disk or the readers are behind.
    pub fn try_enqueue(self: &Arc<Self>, key: ChunkKey, chunk: &CachedChunk) -> bool {
        let queue = &mut *lock(&self.queue);
        // A longer backlog would evict chunks that went to the disk first and are still unread.
        let fits =
            queue.unwritten_bytes + chunk.piece.len() <= self.files.read_ahead_capacity() / 2;
        let is_queued = queue.chunks.contains_key(&key)
            || (fits && queue.add(key, chunk, self.choose_stage(key, chunk), Instant::now()));
        self.start_writer(queue);
        is_queued
    }

    fn choose_stage(&self, key: ChunkKey, chunk: &CachedChunk) -> FileStage {
        let skipped = &mut *lock(&self.skipped);
        if skipped.pop(&key).is_some() {
            FileStage::Queued
        } else if self.new_bytes.free_at() < Instant::now() + NEW_BYTES_BURST {
            self.new_bytes.book(chunk.piece.len());
            FileStage::Queued
        } else {
            skipped.put(key, ());
            FileStage::Skipped
        }
    }

    fn start_writer(self: &Arc<Self>, queue: &mut WriteQueue) {
        if queue.writers < WRITERS && !queue.unwritten.is_empty() {
            queue.writers += 1;
            queue.publish_backlog();
            let this = self.clone();
            background().spawn_blocking(move || this.write_all());
        }
    }

    fn write_all(&self) {
        while let Some((key, chunk)) = self.next_to_write() {
            self.files.insert(key, &chunk);
            let queue = &mut *lock(&self.queue);
            if let Some(ChunkReads { read_to, read_again }) =
                queue.note_written(key, Instant::now())
            {
                self.files.note_earlier_reads(&key, read_to, read_again);
            }
            queue.publish_backlog();
        }
    }

    /// Returns `None` when nothing is left, and then counts the calling writer as stopped.
    fn next_to_write(&self) -> Option<(ChunkKey, CachedChunk)> {
        let queue = &mut *lock(&self.queue);
        let key = queue.unwritten.pop_front();
        let next = key.and_then(|key| Some((key, queue.chunks.get(&key)?.chunk.clone())));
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
        ChunkKey { object: 1, number: at }
    }

    /// Returns a full queue, and the number of chunks in it.
    fn full_queue(chunk: &CachedChunk, now: Instant) -> (WriteQueue, usize) {
        let mut queue = WriteQueue::default();
        let count =
            (0..).take_while(|&at| queue.add(key(at), chunk, FileStage::Queued, now)).count();
        assert_eq!(count as u64, MEMORY_BYTES / weight(chunk));
        (queue, count)
    }

    #[test]
    fn a_chunk_stays_until_it_is_both_read_and_written() {
        let chunk = CachedChunk::new(sized(0, 1 << 20).bytes).unwrap();
        let now = Instant::now();
        for read_first in [true, false] {
            let (mut queue, count) = full_queue(&chunk, now);
            for reads in [read_first, !read_first] {
                assert_eq!(queue.chunks.len(), count);
                for at in 0..count {
                    match reads {
                        true => assert_eq!(
                            [(); 2].map(|()| queue.note_read(&key(at), &FIRST, true)),
                            [read_first; 2]
                        ),
                        false => {
                            assert_eq!(
                                queue.note_written(key(at), now).unwrap().read_again,
                                read_first
                            )
                        }
                    }
                }
            }
            let finished = FINISHED_BYTES / weight(&chunk);
            assert!(
                (count - finished as usize..count).all(|at| queue.chunks.contains_key(&key(at)))
            );
            assert_eq!((queue.bytes, queue.unwritten_bytes), (finished * weight(&chunk), 0));
            assert!(queue.unread.is_empty());
        }
    }

    #[test]
    fn a_partly_read_chunk_is_dropped_only_after_it_is_written_and_times_out() {
        let chunk = CachedChunk::new(sized(0, 1 << 20).bytes).unwrap();
        let now = Instant::now();
        let (mut queue, count) = full_queue(&chunk, now);
        let later = now + UNREAD_TIMEOUT;
        assert!(
            !queue.add(key(count), &chunk, FileStage::Queued, later),
            "dropped a chunk that is not on the disk"
        );
        queue.note_read(&key(3), &FIRST, false);
        let read_once = ChunkReads { read_to: FIRST.end, read_again: false };
        assert_eq!(queue.note_written(key(3), later), Some(read_once));
        assert!(!queue.add(key(count), &chunk, FileStage::Queued, later));
        assert!(queue.add(key(count), &chunk, FileStage::Queued, later + UNREAD_TIMEOUT));
        assert!(!queue.chunks.contains_key(&key(3)) && queue.chunks.len() == count);
    }

    #[test]
    fn a_skipped_chunk_is_written_after_all_if_it_is_read_again_or_not_in_time() {
        let chunk = CachedChunk::new(sized(0, 1 << 20).bytes).unwrap();
        let now = Instant::now();
        let mut queue = WriteQueue::default();
        let count =
            (0..).take_while(|&at| queue.add(key(at), &chunk, FileStage::Skipped, now)).count();
        for (at, to_end) in [(0, true), (0, true), (1, false), (1, false), (2, true)] {
            assert!(queue.note_read(&key(at), &FIRST, to_end));
        }
        assert_eq!(queue.unwritten, [key(0), key(1)]);
        assert_eq!((&queue.finished, queue.finished_bytes), (&[key(2)].into(), weight(&chunk)));
        assert!(!queue.add(key(count), &chunk, FileStage::Skipped, now + UNREAD_TIMEOUT));
        assert_eq!((queue.chunks.len(), queue.unwritten.len()), (count, count - 1));
    }
}

//! Reads chunks through the cache. Readers share each download, and it finishes even if all of
//! them have given up, so a client that waits less than the store takes still makes progress.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::Shared;
use metrics::counter;
use siphasher::sip128::SipHasher13;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::Instant;

use crate::archive::cache::{CachedChunk, CachedSegment, ChunkCache, ChunkKey};
use crate::archive::chunk::Chunk;
use crate::archive::encryption::SegmentCipher;
use crate::archive::{Partition, Segment, SegmentIndex};
use crate::base::{Error, Lease, MemoryBudget, Result, background, catch_panic, lock};
use crate::format::Offset;
use crate::log::Blocks;

/// Memory for chunks that are arriving. A request buffers one chunk at a time.
const DOWNLOAD_BYTES: u64 = 64 << 20;
/// Memory for chunks that are being searched for a timestamp.
const SEARCH_BYTES: u64 = 128 << 20;
const MAX_PENDING_CHUNKS: usize = 16_384;
/// Few enough to leave memory for the requests that a reader is waiting for.
const MAX_READ_AHEAD_REQUESTS: usize = 24;

const DELAY_SAMPLE_LIFETIME: Duration = Duration::from_secs(10);

/// A chunk that is being downloaded. Any number of readers can wait for it.
type PendingChunk = Shared<oneshot::Receiver<Result<CachedChunk>>>;

/// The chunk cache and the downloads that fill it, shared by all of an archive's readers.
pub struct Downloads {
    pub(in crate::archive) cache: ChunkCache,
    in_progress: Mutex<HashMap<ChunkKey, PendingChunk>>,
    download_memory: MemoryBudget,
    search_memory: MemoryBudget,
    read_ahead_permits: Arc<Semaphore>,
    /// The shortest recent wait for a request's first chunk, and when it was measured.
    delay: Mutex<Option<(Duration, Instant)>>,
}

impl Downloads {
    pub fn new(cache: ChunkCache) -> Self {
        Self {
            cache,
            in_progress: Mutex::default(),
            download_memory: MemoryBudget::new(DOWNLOAD_BYTES),
            search_memory: MemoryBudget::new(SEARCH_BYTES),
            read_ahead_permits: Arc::new(Semaphore::new(MAX_READ_AHEAD_REQUESTS)),
            delay: Mutex::default(),
        }
    }

    pub fn read_ahead_capacity(&self) -> u64 {
        self.cache.read_ahead_capacity()
    }

    /// How long the store takes to deliver a request's first chunk, when nothing is queued.
    pub fn delay(&self) -> Duration {
        lock(&self.delay).map_or(Duration::ZERO, |(least, _)| least)
    }

    /// Keeps the minimum. Read-ahead causes most of the longer waits and grows with this delay, so
    /// an average would keep rising.
    fn note_delay(&self, sample: Duration) {
        let delay = &mut *lock(&self.delay);
        if delay.is_none_or(|(least, at)| sample <= least || at.elapsed() > DELAY_SAMPLE_LIFETIME) {
            *delay = Some((sample, Instant::now()));
        }
    }
}

/// One segment, ready to be read.
#[derive(Clone)]
pub struct OpenSegment {
    pub partition: Partition,
    pub segment: Segment,
    pub index: Arc<SegmentIndex>,
    /// See `ChunkKey::object`.
    object: u128,
    cipher: Option<SegmentCipher>,
    /// The object's file, if the store is a directory on this machine's own disk.
    local_path: Option<PathBuf>,
}

impl Partition {
    pub async fn open(&self, segment: Segment) -> Result<OpenSegment> {
        let key = self.segment_key(&segment);
        let index = self.index(&segment).await?;
        let url = self.archive.store.url_of(&key);
        let local_path = self.archive.store.local_path(&key);
        let object = SipHasher13::new().hash(url.as_bytes()).as_u128();
        let is_stored_as_it_is = |chunk: &Chunk| chunk.piece(segment.data_key()).blocks().is_some();
        if local_path.is_none() || !index.chunks.iter().all(is_stored_as_it_is) {
            self.archive.caches.chunks.cache.note_segment(object, || CachedSegment {
                partition: if self.id.set_aside.is_some() { &self.id } else { &self.stored_as }
                    .clone(),
                name: segment.name.clone(),
                last_offset: segment.offsets.end + -1,
            });
        }
        Ok(OpenSegment {
            partition: self.clone(),
            cipher: self.archive.cipher(&key, segment.data_key()).await?,
            index,
            segment,
            object,
            local_path,
        })
    }
}

impl OpenSegment {
    fn downloads(&self) -> &Downloads {
        &self.partition.archive.caches.chunks
    }

    fn key(&self, at: usize) -> ChunkKey {
        ChunkKey { object: self.object, number: at }
    }

    /// Reserves memory for searching one chunk. Downloads have a separate budget, so the holder may
    /// wait for a download without a deadlock.
    pub async fn lease_for_search(&self, bytes: u64) -> Lease {
        self.downloads().search_memory.lease(bytes).await
    }

    /// Returns chunk number `at` if it needs no download.
    pub fn ready(&self, at: usize) -> Option<CachedChunk> {
        let found = self.in_place(at).or_else(|| {
            self.downloads().cache.get(&self.key(at), &self.index.chunks[at], self.cipher.as_ref())
        });
        found.inspect(|_| counter!("frostline_cache_hits_total").increment(1))
    }

    /// Reads the chunk from a local store's file. A failure gives `None`, and the download that
    /// follows reports the error.
    fn in_place(&self, at: usize) -> Option<CachedChunk> {
        let (path, blocks) = self.local_blocks(at)?;
        self.downloads().cache.get_in_place(self.key(at), &self.index.chunks[at], path, blocks).ok()
    }

    /// Where a chunk's batches are, if they lie in a local file as they are.
    fn local_blocks(&self, at: usize) -> Option<(&Path, Blocks)> {
        self.local_path
            .as_deref()
            .zip(self.index.chunks[at].piece(self.segment.data_key()).blocks())
    }

    /// Returns the first of `chunks`, and downloads the others along with it.
    pub async fn chunk(&self, chunks: Range<usize>) -> Result<CachedChunk> {
        if let Some(cached) = self.in_place(chunks.start) {
            return Ok(cached);
        }
        // A chunk can be evicted, or found damaged, between `start_downloads` and `ready`.
        for _ in 0..3 {
            self.start_downloads(chunks.clone(), None);
            let download =
                lock(&self.downloads().in_progress).get(&self.key(chunks.start)).cloned();
            if let Some(download) = download {
                counter!("frostline_cache_misses_total").increment(1);
                return download
                    .await
                    .map_err(|_| Error::unavailable("the process is stopping"))?;
            }
            if let Some(cached) = self.ready(chunks.start) {
                return Ok(cached);
            }
        }
        Err(Error::unavailable("too many reads are waiting for the store"))
    }

    /// Tells the cache which of a chunk's offsets were served.
    pub fn note_read(&self, at: usize, offsets: Range<Offset>) {
        let first =
            self.index.chunks[..at].last().map_or(Offset::ZERO, |before| before.next_offset);
        let to_end = offsets.end >= self.index.chunks[at].next_offset;
        self.downloads().cache.note_read(
            &self.key(at),
            offsets.start.max(first)..offsets.end,
            to_end,
        );
    }

    /// Starts downloading those of `chunks` that are not cached. A request may go up to `overshoot`
    /// bytes past them, so that requests stay large although the caller's window moves in small
    /// steps.
    pub async fn read_ahead(&self, mut chunks: Range<usize>, overshoot: u64) {
        let Some(last) = self.index.chunks[chunks.clone()].last() else { return };
        self.downloads().cache.prefetch_files(chunks.clone().map(|at| self.key(at)));
        let overshoot_end = self
            .index
            .chunks
            .partition_point(|chunk| chunk.range().end <= last.range().end + overshoot);
        loop {
            let needed = {
                let in_progress = lock(&self.downloads().in_progress);
                // The kernel reads ahead in a local file.
                chunks.find(|&at| {
                    self.local_blocks(at).is_none() && self.needs_download(&in_progress, at)
                })
            };
            let Some(run) =
                needed.and_then(|first| self.index.requests(first..overshoot_end).next())
            else {
                return;
            };
            let permit = self.downloads().read_ahead_permits.clone().acquire_owned().await;
            self.start_downloads(run, permit.ok());
        }
    }

    fn needs_download(&self, in_progress: &HashMap<ChunkKey, PendingChunk>, at: usize) -> bool {
        !in_progress.contains_key(&self.key(at)) && !self.downloads().cache.contains(&self.key(at))
    }

    /// Spawns requests for those of `chunks` that are neither cached nor being downloaded. Only
    /// read-ahead passes a `permit`, which is held until the requests end.
    fn start_downloads(&self, chunks: Range<usize>, permit: Option<OwnedSemaphorePermit>) {
        let in_progress = &mut *lock(&self.downloads().in_progress);
        let permit = permit.map(Arc::new);
        let needed: Vec<usize> = chunks
            .filter(|&at| self.needs_download(in_progress, at))
            .take(MAX_PENDING_CHUNKS.saturating_sub(in_progress.len()))
            .collect();
        for neighbours in needed.chunk_by(|left, right| left + 1 == *right) {
            for run in self.index.requests(neighbours[0]..neighbours[0] + neighbours.len()) {
                let senders = run.clone().map(|at| {
                    let (sender, receiver) = oneshot::channel();
                    in_progress.insert(self.key(at), receiver.shared());
                    (at, sender)
                });
                background().spawn(self.clone().download_run(
                    run.clone(),
                    senders.collect(),
                    permit.clone(),
                ));
            }
        }
    }

    /// Makes one request, and caches each chunk and sends it to its waiting readers.
    async fn download_run(
        self,
        run: Range<usize>,
        senders: Vec<(usize, oneshot::Sender<Result<CachedChunk>>)>,
        permit: Option<Arc<OwnedSemaphorePermit>>,
    ) {
        let Self { partition, segment, index, .. } = &self;
        let downloads = self.downloads();
        let largest_chunk = index.chunks[run.clone()].iter().map(Chunk::memory_to_decode).max();
        let _lease = downloads.download_memory.lease(largest_chunk.unwrap_or(0)).await;

        let mut senders = senders.into_iter();
        let started = Instant::now();
        let in_bulk = permit.is_some() || run.len() > 1;
        let insert = if in_bulk { ChunkCache::insert_read_ahead } else { ChunkCache::insert };
        let mut deliver = |result: Result<CachedChunk>| {
            // The sender stays in `senders` until the end, so that a panic here is reported too.
            let Some(&(at, _)) = senders.as_slice().first() else { return };
            if at == run.start && result.is_ok() {
                downloads.note_delay(started.elapsed());
            }
            let result = result.map(|chunk| insert(&downloads.cache, self.key(at), chunk));
            lock(&downloads.in_progress).remove(&self.key(at));
            if let Some((_, sender)) = senders.next() {
                let _ = sender.send(result);
            }
        };
        let parse = |bytes| match CachedChunk::new(bytes) {
            Ok(chunk) => Ok(chunk.with_cipher(self.cipher.clone())),
            Err(cause) => Err(partition.unreadable(segment, cause)),
        };
        let download =
            partition.download(segment, index, run.clone(), |chunk| deliver(chunk.and_then(parse)));
        if let Err(error) = catch_panic(download).await {
            run.clone().for_each(|_| deliver(Err(error.clone())));
        }
    }
}

//! Reads chunks through the cache. Readers share each download, and it finishes even if all of
//! them have given up, so a client that waits less than the store takes still makes progress.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::Shared;
use metrics::counter;
use siphasher::sip128::SipHasher13;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::Instant;

use crate::archive::cache::{CachedChunk, ChunkCache, ChunkKey, Source};
use crate::archive::{Partition, Segment, SegmentIndex};
use crate::base::{Error, Lease, MemoryBudget, Result, catch_panic, lock};
use crate::format::Offset;

/// For chunks that are arriving. A request holds one at a time.
const DOWNLOAD_BYTES: u64 = 64 << 20;
/// For chunks that are being searched by time.
const SEARCH_BYTES: u64 = 128 << 20;
const MAX_FLIGHTS: usize = 16_384;
/// Few enough to leave memory for the requests that a reader is waiting for.
const REQUESTS_AHEAD: usize = 24;

const DELAY_MEMORY: Duration = Duration::from_secs(10);

type Flight = Shared<oneshot::Receiver<Result<CachedChunk>>>;

pub struct Downloads {
    pub(in crate::archive) cache: ChunkCache,
    flights: Mutex<HashMap<ChunkKey, Flight>>,
    memory: MemoryBudget,
    searches: MemoryBudget,
    ahead: Arc<Semaphore>,
    /// The least of late, and when it was seen.
    delay: Mutex<Option<(Duration, Instant)>>,
}

impl Downloads {
    pub fn new(cache: ChunkCache) -> Self {
        Self {
            cache,
            flights: Mutex::default(),
            memory: MemoryBudget::new(DOWNLOAD_BYTES),
            searches: MemoryBudget::new(SEARCH_BYTES),
            ahead: Arc::new(Semaphore::new(REQUESTS_AHEAD)),
            delay: Mutex::default(),
        }
    }

    pub fn room(&self) -> u64 {
        self.cache.room()
    }

    /// How long the store takes over a request's first chunk, when nothing queues before it.
    pub fn delay(&self) -> Duration {
        lock(&self.delay).map_or(Duration::ZERO, |(least, _)| least)
    }

    /// Our own requests cause most of the longer waits, so an average would feed on itself.
    fn note_delay(&self, seen: Duration) {
        let delay = &mut *lock(&self.delay);
        if delay.is_none_or(|(least, at)| seen <= least || at.elapsed() > DELAY_MEMORY) {
            *delay = Some((seen, Instant::now()));
        }
    }
}

/// One segment, ready to be read.
#[derive(Clone)]
pub struct OpenSegment {
    pub partition: Partition,
    pub segment: Segment,
    pub index: Arc<SegmentIndex>,
    object: u128,
    /// Its file, if the store is a directory on this machine's own disk.
    local: Option<PathBuf>,
}

impl Partition {
    pub async fn open(&self, segment: Segment) -> Result<OpenSegment> {
        let key = self.key(&segment.name, "log");
        let (url, local) = (self.archive.store.url_of(&key), self.archive.store.local_path(&key));
        let object = SipHasher13::new().hash(url.as_bytes()).as_u128();
        if local.is_none() {
            self.archive.caches.chunks.cache.note_source(object, || Source {
                partition: if self.id.set_aside.is_some() { &self.id } else { &self.stored_as }
                    .clone(),
                name: segment.name.clone(),
                last_offset: segment.offsets.end + -1,
            });
        }
        Ok(OpenSegment {
            partition: self.clone(),
            index: self.index(&segment).await?,
            segment,
            object,
            local,
        })
    }
}

impl OpenSegment {
    fn downloads(&self) -> &Downloads {
        &self.partition.archive.caches.chunks
    }

    fn key(&self, at: usize) -> ChunkKey {
        ChunkKey(self.object, at)
    }

    /// Memory for searching one chunk. No download needs any of it, so a holder may wait for one.
    pub async fn lease_for_search(&self, bytes: u64) -> Lease {
        self.downloads().searches.lease(bytes).await
    }

    /// The chunk, if it is here already.
    pub fn ready(&self, at: usize) -> Option<CachedChunk> {
        let found = self
            .in_place(at)
            .or_else(|| self.downloads().cache.get(&self.key(at), &self.index.chunks[at]));
        found.inspect(|_| counter!("frostline_cache_hits_total").increment(1))
    }

    /// A failure is left to a download, which names it.
    fn in_place(&self, at: usize) -> Option<CachedChunk> {
        self.downloads()
            .cache
            .get_in_place(self.key(at), &self.index.chunks[at], self.local.as_ref()?)
            .ok()
    }

    /// Waits for the first of `chunks`, and has the others downloaded with it.
    pub async fn chunk(&self, chunks: Range<usize>) -> Result<CachedChunk> {
        if let Some(cached) = self.in_place(chunks.start) {
            return Ok(cached);
        }
        // A chunk can be evicted, or found damaged, between the two looks.
        for _ in 0..3 {
            self.request(chunks.clone(), None);
            let flight = lock(&self.downloads().flights).get(&self.key(chunks.start)).cloned();
            if let Some(flight) = flight {
                counter!("frostline_cache_misses_total").increment(1);
                return flight.await.map_err(|_| Error::unavailable("the process is stopping"))?;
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

    /// Starts the downloads that `chunks` lack. Each request may go on for `overshoot` bytes past
    /// them, so that it is full although the caller's window moves in small steps.
    pub async fn read_ahead(&self, mut chunks: Range<usize>, overshoot: u64) {
        // The kernel reads ahead in a local file.
        let Some(last) = self.index.chunks[chunks.clone()].last().filter(|_| self.local.is_none())
        else {
            return;
        };
        self.downloads().cache.expect(chunks.clone().map(|at| self.key(at)));
        let reach = self
            .index
            .chunks
            .partition_point(|chunk| chunk.range().end <= last.range().end + overshoot);
        loop {
            let lacking = {
                let flights = lock(&self.downloads().flights);
                chunks.find(|&at| self.lacks(&flights, at))
            };
            let Some(run) = lacking.and_then(|first| self.index.requests(first..reach).next())
            else {
                return;
            };
            let turn = self.downloads().ahead.clone().acquire_owned().await;
            self.request(run, turn.ok());
        }
    }

    fn lacks(&self, flights: &HashMap<ChunkKey, Flight>, at: usize) -> bool {
        !flights.contains_key(&self.key(at)) && !self.downloads().cache.contains(&self.key(at))
    }

    /// `turn` marks read-ahead, and is held until the request ends.
    fn request(&self, chunks: Range<usize>, turn: Option<OwnedSemaphorePermit>) {
        let (flights, turn) = (&mut *lock(&self.downloads().flights), turn.map(Arc::new));
        let lacking: Vec<usize> = chunks
            .filter(|&at| self.lacks(flights, at))
            .take(MAX_FLIGHTS.saturating_sub(flights.len()))
            .collect();
        for neighbours in lacking.chunk_by(|left, right| left + 1 == *right) {
            for run in self.index.requests(neighbours[0]..neighbours[0] + neighbours.len()) {
                let senders = run.clone().map(|at| {
                    let (sender, receiver) = oneshot::channel();
                    flights.insert(self.key(at), receiver.shared());
                    (at, sender)
                });
                tokio::spawn(self.clone().fly(run.clone(), senders.collect(), turn.clone()));
            }
        }
    }

    async fn fly(
        self,
        run: Range<usize>,
        senders: Vec<(usize, oneshot::Sender<Result<CachedChunk>>)>,
        turn: Option<Arc<OwnedSemaphorePermit>>,
    ) {
        let (Self { partition, segment, index, .. }, downloads) = (&self, self.downloads());
        let _lease = downloads
            .memory
            .lease(index.chunks[run.clone()].iter().map(|chunk| chunk.len).max().unwrap_or(0))
            .await;

        let (mut senders, started) = (senders.into_iter(), Instant::now());
        let in_bulk = turn.is_some() || run.len() > 1;
        let insert = if in_bulk { ChunkCache::insert_ahead } else { ChunkCache::insert };
        let mut land = |result: Result<CachedChunk>| {
            let Some((at, sender)) = senders.next() else { return };
            if at == run.start && result.is_ok() {
                downloads.note_delay(started.elapsed());
            }
            let result = result.map(|chunk| insert(&downloads.cache, self.key(at), chunk));
            lock(&downloads.flights).remove(&self.key(at));
            let _ = sender.send(result);
        };
        let parse =
            |bytes| CachedChunk::new(bytes).map_err(|cause| partition.unreadable(segment, cause));
        let download =
            partition.download(segment, index, run.clone(), |chunk| land(chunk.and_then(parse)));
        if let Err(error) = catch_panic(download).await {
            run.clone().for_each(|_| land(Err(error.clone())));
        }
    }
}

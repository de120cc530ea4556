//! Keeps verified chunks, each in a file of its own, or in memory if there is no disk to use.

mod check;
mod files;
mod slru;
mod sources;
mod write_behind;

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use metrics::gauge;

use self::check::{CrcCheck, open_checked};
use self::files::ChunkFiles;
use self::slru::Slru;
pub(super) use self::sources::CachedSegment;
use self::sources::CachedSegments;
use self::write_behind::WriteBehind;
use super::chunk::Chunk;
use super::encryption::SegmentCipher;
use crate::base::{Result, lock};
use crate::format::index::SparseIndexes;
use crate::format::{Malformed, Offset, batches};
use crate::log::{Blocks, RecordBytes};

/// Memory for the chunks that a disk cache fails to write, or has decrypted.
const FALLBACK_MEMORY_BYTES: u64 = 64 << 20;
/// How many bytes of a local store's chunks have their last CRC check remembered.
const IN_PLACE_BYTES: u64 = 8 << 30;
/// Sizes are rounded up to this disk block, which also limits the number of entries.
const BLOCK_LEN: u64 = 4096;

/// Identifies a chunk in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChunkKey {
    /// A hash of the segment's URL.
    pub object: u128,
    /// The chunk's number within that object.
    pub number: usize,
}

/// A chunk's bytes, and where its batches begin.
#[derive(Clone)]
pub struct CachedChunk {
    pub piece: RecordBytes,
    pub index: Arc<SparseIndexes>,
    /// Present if its segment is encrypted. Its file in the cache is then encrypted too.
    cipher: Option<SegmentCipher>,
}

impl CachedChunk {
    pub fn new(bytes: Bytes) -> Result<Self, Malformed> {
        let mut index = SparseIndexes::new(Offset::ZERO);
        batches(bytes.clone())
            .try_for_each(|batch| batch.map(|batch| index.append(&batch.header)))?;
        Ok(Self { piece: bytes.into(), index: Arc::new(index), cipher: None })
    }

    pub(super) fn with_cipher(self, cipher: Option<SegmentCipher>) -> Self {
        Self { cipher, ..self }
    }
}

struct CacheEntry<T> {
    contents: T,
    /// Where the last read ended. A read that starts below this offset is a second use of the
    /// chunk, and any other read continues the first.
    read_to: Offset,
}

type ChunkLru<T> = Mutex<Slru<ChunkKey, CacheEntry<T>>>;

/// Returns the keys that were evicted to make space.
fn insert_into<T>(lru: &ChunkLru<T>, key: ChunkKey, contents: T, len: u64) -> Vec<ChunkKey> {
    let entry = CacheEntry { contents, read_to: Offset::ZERO };
    lock(lru).insert(key, entry, len.next_multiple_of(BLOCK_LEN))
}

/// Protects the chunk from scans if these offsets are being read for a second time.
fn note_read<T>(lru: &ChunkLru<T>, key: &ChunkKey, offsets: &Range<Offset>) {
    let lru = &mut *lock(lru);
    let Some(entry) = lru.get(key) else { return };
    if offsets.start < std::mem::replace(&mut entry.read_to, offsets.end) {
        lru.protect(key);
    }
}

/// A chunk is added to `files` before it leaves `write_behind`, so a look-up must try
/// `write_behind` first.
struct DiskCache {
    write_behind: Arc<WriteBehind>,
    files: Arc<ChunkFiles>,
    segments: CachedSegments,
}

pub struct ChunkCache {
    /// All chunks if there is no disk cache, and otherwise those that could not be written, and
    /// those that have been decrypted from their files.
    memory: ChunkLru<CachedChunk>,
    disk: Option<DiskCache>,
    /// The last check of each chunk that is read straight from a local store's file.
    in_place: ChunkLru<CrcCheck>,
}

impl ChunkCache {
    pub fn in_memory(capacity: u64) -> Self {
        Self {
            memory: Mutex::new(Slru::new(capacity)),
            disk: None,
            in_place: Mutex::new(Slru::new(IN_PLACE_BYTES)),
        }
    }

    /// Does blocking file I/O.
    pub fn on_disk(dir: &Path, capacity: u64) -> Result<Self> {
        let files = Arc::new(ChunkFiles::open(dir, capacity)?);
        let write_behind = WriteBehind::new(files.clone());
        let disk = DiskCache { write_behind, files, segments: CachedSegments::open(dir)? };
        Ok(Self { disk: Some(disk), ..Self::in_memory(FALLBACK_MEMORY_BYTES) })
    }

    fn working_disk(&self) -> Option<&DiskCache> {
        self.disk.as_ref().filter(|disk| !disk.files.is_failing())
    }

    /// How much can be read ahead without displacing other read-ahead.
    pub fn read_ahead_capacity(&self) -> u64 {
        self.working_disk().map_or_else(
            || lock(&self.memory).probation_capacity(),
            |disk| disk.files.read_ahead_capacity(),
        )
    }

    pub fn contains(&self, key: &ChunkKey) -> bool {
        self.disk.iter().any(|disk| disk.write_behind.contains(key) || disk.files.contains(key))
            || lock(&self.memory).contains(key)
    }

    /// `cipher` is that of the chunk's segment.
    pub fn get(
        &self,
        key: &ChunkKey,
        chunk: &Chunk,
        cipher: Option<&SegmentCipher>,
    ) -> Option<CachedChunk> {
        let in_memory = || lock(&self.memory).get(key).map(|entry| entry.contents.clone());
        let Some(disk) = &self.disk else { return in_memory() };
        disk.write_behind.get(key).or_else(|| match cipher {
            None => disk.files.get(key, chunk).or_else(in_memory),
            // A reader with small fetches comes back to one chunk many times.
            Some(cipher) => in_memory().or_else(|| {
                let decrypted = disk.files.get_encrypted(key, chunk, cipher)?;
                insert_into(&self.memory, *key, decrypted.clone(), chunk.len);
                Some(decrypted)
            }),
        })
    }

    /// Checks and returns a chunk that lies in `blocks` of a local store's file, `object`. Copying it
    /// to the cache would gain nothing.
    pub fn get_in_place(
        &self,
        key: ChunkKey,
        chunk: &Chunk,
        object: &Path,
        blocks: Blocks,
    ) -> io::Result<CachedChunk> {
        let last_check = lock(&self.in_place).get(&key).map(|entry| entry.contents.clone());
        let (cached, new_check) = open_checked(object, blocks, chunk, last_check)?;
        if let Some(new_check) = new_check {
            insert_into(&self.in_place, key, new_check, chunk.len);
        }
        Ok(cached)
    }

    /// Returns the chunk as it is now kept: in a file or in memory.
    pub fn insert(&self, key: ChunkKey, chunk: CachedChunk) -> CachedChunk {
        self.disk.as_ref().and_then(|disk| disk.files.insert(key, &chunk)).unwrap_or_else(|| {
            insert_into(&self.memory, key, chunk.clone(), chunk.piece.len());
            if self.disk.is_none() {
                gauge!("frostline_cache_bytes").set(lock(&self.memory).bytes as f64);
            }
            chunk
        })
    }

    /// Like `insert`, for a chunk that a replay will read soon, and most likely once. The file is
    /// written in the background if possible.
    pub fn insert_read_ahead(&self, key: ChunkKey, chunk: CachedChunk) -> CachedChunk {
        let is_queued =
            self.working_disk().is_some_and(|disk| disk.write_behind.try_enqueue(key, &chunk));
        if is_queued { chunk } else { self.insert(key, chunk) }
    }

    /// Asks the kernel to load these chunks' files into the page cache, unless they are in memory.
    pub fn prefetch_files(&self, keys: impl Iterator<Item = ChunkKey>) {
        if let Some(disk) = &self.disk {
            disk.files.prefetch_files(keys.filter(|key| !disk.write_behind.contains(key)));
        }
    }

    /// Records a read, which decides what is evicted first. `to_end` means that the read reached
    /// the end of the chunk.
    pub fn note_read(&self, key: &ChunkKey, offsets: Range<Offset>, to_end: bool) {
        note_read(&self.memory, key, &offsets);
        if let Some(disk) = &self.disk
            && !disk.write_behind.note_read(key, &offsets, to_end)
        {
            disk.files.note_read(key, &offsets);
        }
    }
}

#[cfg(test)]
mod tests;

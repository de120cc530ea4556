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

use self::check::{Checked, open_checked};
use self::files::Files;
use self::slru::Slru;
pub(super) use self::sources::Source;
use self::sources::Sources;
use self::write_behind::WriteBehind;
use super::chunk::Chunk;
use crate::base::{Result, lock};
use crate::format::index::SparseIndexes;
use crate::format::{Malformed, Offset, batches};
use crate::log::RecordBytes;

/// For chunks that the disk would not take.
const SPILL_BYTES: u64 = 64 << 20;
/// How much of a local store is remembered as checked.
const IN_PLACE_BYTES: u64 = 8 << 30;
/// A disk block, which also limits how many entries there can be.
const GRAIN: u64 = 4096;

/// A hash of the object's URL, and the chunk's number in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChunkKey(pub u128, pub usize);

/// A chunk's bytes, and where its batches begin.
#[derive(Clone)]
pub struct CachedChunk {
    pub piece: RecordBytes,
    pub index: Arc<SparseIndexes>,
}

impl CachedChunk {
    pub fn new(bytes: Bytes) -> Result<Self, Malformed> {
        let mut index = SparseIndexes::new(Offset::ZERO);
        batches(bytes.clone())
            .try_for_each(|batch| batch.map(|batch| index.append(&batch.header)))?;
        Ok(Self { piece: bytes.into(), index: Arc::new(index) })
    }
}

struct Entry<T> {
    contents: T,
    /// A read from below this is a second use, and not the rest of the first.
    read_to: Offset,
}

type Shelf<T> = Mutex<Slru<ChunkKey, Entry<T>>>;

fn put<T>(shelf: &Shelf<T>, key: ChunkKey, contents: T, len: u64) -> Vec<ChunkKey> {
    lock(shelf).insert(key, Entry { contents, read_to: Offset::ZERO }, len.next_multiple_of(GRAIN))
}

fn note_read<T>(shelf: &Shelf<T>, key: &ChunkKey, offsets: &Range<Offset>) {
    let shelf = &mut *lock(shelf);
    let Some(entry) = shelf.get(key) else { return };
    if offsets.start < std::mem::replace(&mut entry.read_to, offsets.end) {
        shelf.protect(key);
    }
}

/// A chunk reaches `files` before it leaves `behind`, so a search looks in `behind` first.
struct Disk {
    behind: Arc<WriteBehind>,
    files: Arc<Files>,
    sources: Sources,
}

pub struct ChunkCache {
    memory: Shelf<CachedChunk>,
    disk: Option<Disk>,
    in_place: Shelf<Checked>,
}

impl ChunkCache {
    pub fn in_memory(capacity: u64) -> Self {
        Self {
            memory: Mutex::new(Slru::new(capacity)),
            disk: None,
            in_place: Mutex::new(Slru::new(IN_PLACE_BYTES)),
        }
    }

    pub fn on_disk(dir: &Path, capacity: u64) -> Result<Self> {
        let files = Arc::new(Files::open(dir, capacity)?);
        let disk =
            Disk { behind: WriteBehind::new(files.clone()), files, sources: Sources::open(dir)? };
        Ok(Self { disk: Some(disk), ..Self::in_memory(SPILL_BYTES) })
    }

    fn working_disk(&self) -> Option<&Disk> {
        self.disk.as_ref().filter(|disk| !disk.files.is_failing())
    }

    /// How much can be read ahead without displacing other read-ahead.
    pub fn room(&self) -> u64 {
        self.working_disk().map_or_else(|| lock(&self.memory).room(), |disk| disk.files.room())
    }

    pub fn contains(&self, key: &ChunkKey) -> bool {
        self.disk.iter().any(|disk| disk.behind.contains(key) || disk.files.contains(key))
            || lock(&self.memory).contains(key)
    }

    pub fn get(&self, key: &ChunkKey, chunk: &Chunk) -> Option<CachedChunk> {
        let on_disk = |disk: &Disk| disk.behind.get(key).or_else(|| disk.files.get(key, chunk));
        let in_memory = || lock(&self.memory).get(key).map(|entry| entry.contents.clone());
        self.disk.as_ref().and_then(on_disk).or_else(in_memory)
    }

    /// The chunk within its object's own file, under the same checks. A copy would gain nothing.
    pub fn get_in_place(
        &self,
        key: ChunkKey,
        chunk: &Chunk,
        object: &Path,
    ) -> io::Result<CachedChunk> {
        let known = lock(&self.in_place).get(&key).map(|entry| entry.contents.clone());
        let (cached, checked) = open_checked(object, chunk.position, chunk, known)?;
        if let Some(checked) = checked {
            put(&self.in_place, key, checked, chunk.len);
        }
        Ok(cached)
    }

    /// Returns the chunk in the form in which it is now kept.
    pub fn insert(&self, key: ChunkKey, chunk: CachedChunk) -> CachedChunk {
        self.disk.as_ref().and_then(|disk| disk.files.insert(key, &chunk)).unwrap_or_else(|| {
            put(&self.memory, key, chunk.clone(), chunk.piece.len());
            if self.disk.is_none() {
                gauge!("frostline_cache_bytes").set(lock(&self.memory).bytes as f64);
            }
            chunk
        })
    }

    /// The same for a chunk that a replay will read soon, and most likely once.
    pub fn insert_ahead(&self, key: ChunkKey, chunk: CachedChunk) -> CachedChunk {
        let taken = self.working_disk().is_some_and(|disk| disk.behind.take(key, &chunk));
        if taken { chunk } else { self.insert(key, chunk) }
    }

    /// Has the kernel start reading those of the chunks that may be on the disk alone.
    pub fn expect(&self, keys: impl Iterator<Item = ChunkKey>) {
        if let Some(disk) = &self.disk {
            disk.files.expect(keys.filter(|key| !disk.behind.contains(key)));
        }
    }

    /// `to_end` says that the read reached the end of the chunk.
    pub fn note_read(&self, key: &ChunkKey, offsets: Range<Offset>, to_end: bool) {
        note_read(&self.memory, key, &offsets);
        if let Some(disk) = &self.disk
            && !disk.behind.note_read(key, &offsets, to_end)
        {
            disk.files.note_read(key, &offsets);
        }
    }
}

#[cfg(test)]
mod tests;

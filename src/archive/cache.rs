//! Keeps verified chunks, each in a file of its own, or in memory if there is no disk to use.
//!
//! Files are never synced. One is checked against its chunk's CRC when it is first used after a
//! start, when it has changed, and now and then, and is downloaded again if that fails.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use metrics::{counter, gauge};
use tokio::time::Instant;

use super::segment_index::Chunk;
use super::slru::Slru;
use crate::error::{IoContext, Result};
use crate::format::index::SparseIndexes;
use crate::format::{Malformed, Offset, batches, crc32c};
use crate::log::{Piece, lock_dir};
use crate::runtime::{blocking, lock};

const EXTENSION: &str = "chunk";
const CHECK_INTERVAL: Duration = Duration::from_secs(600);
/// For chunks that the disk would not take.
const SPILL_BYTES: u64 = 64 << 20;
/// The cache leaves this much of its disk free, or a tenth of a small one. It is more than a sidecar
/// leaves by default, so that chunks go before pins do.
const KEEP_FREE: u64 = 2 << 30;
/// How much of a local store is remembered as checked.
const IN_PLACE_BYTES: u64 = 8 << 30;
/// A disk block, which also limits how many entries there can be.
const GRAIN: u64 = 4096;

/// A hash of the object's URL, and the chunk's number in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChunkKey(pub u128, pub usize);

/// A chunk's bytes, and where its batches begin.
#[derive(Clone)]
pub struct Cached {
    pub piece: Piece,
    pub index: Arc<SparseIndexes>,
}

impl Cached {
    pub fn new(bytes: Bytes) -> Result<Self, Malformed> {
        let mut index = SparseIndexes::new(Offset::ZERO);
        batches(bytes.clone())
            .try_for_each(|batch| batch.map(|batch| index.append(&batch.header)))?;
        Ok(Self { piece: bytes.into(), index: Arc::new(index) })
    }
}

#[derive(Clone)]
struct Checked {
    index: Arc<SparseIndexes>,
    modified: SystemTime,
    at: Instant,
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

fn note_read<T>(shelf: &Shelf<T>, key: &ChunkKey, offsets: &std::ops::Range<Offset>) {
    let shelf = &mut *lock(shelf);
    let Some(entry) = shelf.get(key) else { return };
    if offsets.start < std::mem::replace(&mut entry.read_to, offsets.end) {
        shelf.protect(key);
    }
}

struct Files {
    dir: PathBuf,
    shelf: Shelf<Option<Checked>>,
    failing: AtomicBool,
    _lock: File,
}

pub struct ChunkCache {
    memory: Shelf<Cached>,
    files: Option<Files>,
    in_place: Shelf<Checked>,
}

impl ChunkCache {
    pub fn in_memory(capacity: u64) -> Self {
        Self {
            memory: Mutex::new(Slru::new(capacity)),
            files: None,
            in_place: Mutex::new(Slru::new(IN_PLACE_BYTES)),
        }
    }

    /// Takes over the files that an earlier process left, the oldest first in line to go.
    pub fn on_disk(dir: &Path, capacity: u64) -> Result<Self> {
        let files = Files {
            _lock: lock_dir(dir)?,
            dir: dir.to_owned(),
            shelf: Mutex::new(Slru::new(capacity)),
            failing: false.into(),
        };
        gauge!("frostline_cache_bytes").set(0);
        let mut found = Vec::new();
        for entry in fs::read_dir(dir).doing("list", dir)?.flatten() {
            let Some((key, meta)) =
                parse_name(&entry.file_name().to_string_lossy()).zip(entry.metadata().ok())
            else {
                continue;
            };
            found.push((meta.modified().ok(), key, meta.len()));
        }
        found.sort_by_key(|&(modified, ..)| modified);
        found.into_iter().for_each(|(_, key, len)| files.admit(key, None, len));
        Ok(Self { files: Some(files), ..Self::in_memory(SPILL_BYTES) })
    }

    /// How much can be read ahead without displacing other read-ahead.
    pub fn room(&self) -> u64 {
        match self.files.as_ref().filter(|files| !files.failing.load(Relaxed)) {
            Some(files) => lock(&files.shelf).room(),
            None => lock(&self.memory).room(),
        }
    }

    pub fn contains(&self, key: &ChunkKey) -> bool {
        self.files.as_ref().is_some_and(|files| lock(&files.shelf).contains(key))
            || lock(&self.memory).contains(key)
    }

    pub fn get(&self, key: &ChunkKey, chunk: &Chunk) -> Option<Cached> {
        let on_disk = self.files.as_ref().and_then(|files| files.get(key, chunk));
        on_disk.or_else(|| lock(&self.memory).get(key).map(|entry| entry.contents.clone()))
    }

    /// The chunk within its object's own file, under the same checks. A copy would gain nothing.
    pub fn get_in_place(&self, key: ChunkKey, chunk: &Chunk, object: &Path) -> io::Result<Cached> {
        let known = lock(&self.in_place).get(&key).map(|entry| entry.contents.clone());
        let (cached, checked) = open_checked(object, chunk.position.0, chunk, known)?;
        if let Some(checked) = checked {
            put(&self.in_place, key, checked, chunk.len);
        }
        Ok(cached)
    }

    /// Returns the chunk in the form in which it is now kept.
    pub fn insert(&self, key: ChunkKey, chunk: Cached) -> Cached {
        self.files.as_ref().and_then(|files| files.insert(key, &chunk)).unwrap_or_else(|| {
            put(&self.memory, key, chunk.clone(), chunk.piece.len());
            if self.files.is_none() {
                gauge!("frostline_cache_bytes").set(lock(&self.memory).bytes as f64);
            }
            chunk
        })
    }

    pub fn note_read(&self, key: &ChunkKey, offsets: std::ops::Range<Offset>) {
        note_read(&self.memory, key, &offsets);
        self.files.iter().for_each(|files| note_read(&files.shelf, key, &offsets));
    }
}

fn parse_name(name: &str) -> Option<ChunkKey> {
    let (object, number) = name.strip_suffix(EXTENSION)?.strip_suffix('.')?.split_once('-')?;
    Some(ChunkKey(u128::from_str_radix(object, 16).ok()?, number.parse().ok()?))
}

impl Files {
    fn path(&self, ChunkKey(object, number): &ChunkKey) -> PathBuf {
        self.dir.join(format!("{object:032x}-{number}.{EXTENSION}"))
    }

    fn admit(&self, key: ChunkKey, checked: Option<Checked>, len: u64) {
        for evicted in put(&self.shelf, key, checked, len) {
            // A reply that is being sent from it has it open.
            let _ = fs::remove_file(self.path(&evicted));
        }
        gauge!("frostline_cache_bytes").set(lock(&self.shelf).bytes as f64);
    }

    fn make_room(&self) -> io::Result<()> {
        loop {
            let disk = rustix::fs::statvfs(&self.dir)?;
            if disk.f_bavail >= (KEEP_FREE / disk.f_frsize.max(1)).min(disk.f_blocks / 10) {
                return Ok(());
            }
            let evicted = lock(&self.shelf).evict().ok_or(io::ErrorKind::StorageFull)?;
            let _ = fs::remove_file(self.path(&evicted));
        }
    }

    fn insert(&self, key: ChunkKey, chunk: &Cached) -> Option<Cached> {
        let (path, len) = (self.path(&key), chunk.piece.len());
        let write = || {
            self.make_room()?;
            let mut file = File::options().read(true).write(true).create_new(true).open(&path)?;
            file.write_all(&chunk.piece.load()?)?;
            let checked = Checked {
                index: chunk.index.clone(),
                modified: file.metadata()?.modified()?,
                at: Instant::now(),
            };
            self.admit(key, Some(checked), len);
            Ok(Cached { piece: Piece::File(Arc::new(file), 0..len), ..chunk.clone() })
        };
        let written: io::Result<Cached> = blocking(|| {
            write().inspect_err(|_| {
                let _ = fs::remove_file(&path);
                // Somebody may have cleared the cache by removing it.
                let _ = fs::create_dir_all(&self.dir);
            })
        });
        match (self.failing.swap(written.is_err(), Relaxed), &written) {
            (false, Err(cause)) => {
                tracing::warn!(dir = %self.dir.display(), %cause, "cannot write to the cache; using a little memory meanwhile")
            }
            (true, Ok(_)) => tracing::info!("the cache takes writes again"),
            _ => {}
        }
        written.ok()
    }

    fn get(&self, key: &ChunkKey, chunk: &Chunk) -> Option<Cached> {
        let known = lock(&self.shelf).get(key)?.contents.clone();
        let opened = self.open(key, chunk, known).inspect_err(|cause| {
            lock(&self.shelf).remove(key);
            if cause.kind() != io::ErrorKind::NotFound {
                let _ = fs::remove_file(self.path(key));
                counter!("frostline_cache_damaged_total").increment(1);
                tracing::warn!(file = %self.path(key).display(), %cause, "dropped a cached chunk; it is downloaded again");
            }
        });
        opened.ok()
    }

    fn open(&self, key: &ChunkKey, chunk: &Chunk, known: Option<Checked>) -> io::Result<Cached> {
        let (cached, checked) = open_checked(&self.path(key), 0, chunk, known)?;
        if checked.is_some()
            && let Some(entry) = lock(&self.shelf).get(key)
        {
            entry.contents = checked;
        }
        Ok(cached)
    }
}

/// The chunk at `position` of a file, and a new record of its check if it needed one.
fn open_checked(
    path: &Path,
    position: u64,
    chunk: &Chunk,
    known: Option<Checked>,
) -> io::Result<(Cached, Option<Checked>)> {
    let (file, end) = (File::open(path)?, position + chunk.len);
    let (meta, piece) = (file.metadata()?, Piece::File(Arc::new(file), position..end));
    let modified = meta.modified()?;
    let sound = |known: &Checked| {
        known.modified == modified && meta.len() >= end && known.at.elapsed() < CHECK_INTERVAL
    };
    if let Some(Checked { index, .. }) = known.filter(sound) {
        return Ok((Cached { piece, index }, None));
    }
    let bytes = blocking(|| piece.load())?;
    let checked =
        if crc32c(&bytes) == chunk.crc { Cached::new(bytes) } else { Err(Malformed::Checksum) };
    let index = checked.map_err(io::Error::other)?.index;
    Ok((
        Cached { piece, index: index.clone() },
        Some(Checked { index, modified, at: Instant::now() }),
    ))
}

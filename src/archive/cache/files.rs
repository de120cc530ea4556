//! The cache's directory. Its files are never synced, since each is checked before it is trusted.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use metrics::{counter, gauge};
use rustix::fs::{Advice, fadvise};
use rustix::io::Errno;
use tokio::time::Instant;

use super::check::{CrcCheck, open_checked};
use super::slru::Slru;
use super::{CachedChunk, ChunkKey, ChunkLru, insert_into, note_read};
use crate::archive::chunk::Chunk;
use crate::archive::encryption::{ENCRYPTION_OVERHEAD, SegmentCipher};
use crate::base::{
    Disk, IoContext, OsDisk, Position, ReadAt, Result, Space, blocking, lock, lock_dir,
    private_file,
};
use crate::format::Offset;
use crate::log::{Blocks, RecordBytes};

const EXTENSION: &str = "chunk";
/// The cache leaves one part in this many of its disk free. That is more than a sidecar leaves by
/// default, so a filling disk evicts chunks before it costs pins.
const KEEP_FREE_ONE_IN: u64 = 16;
const MEASURE_INTERVAL: Duration = Duration::from_secs(1);
/// How long after its last use a file is assumed to be still in the page cache.
const IN_PAGE_CACHE_FOR: Duration = Duration::from_secs(30);

#[derive(Default)]
struct FileState {
    last_check: Option<CrcCheck>,
    used_at: Option<Instant>,
}

/// Returns how many more bytes of its disk the cache may use. If negative, the cache must shrink.
type MeasureSpareBytes = dyn Fn(&Path) -> io::Result<i64> + Send + Sync;

pub struct ChunkFiles {
    dir: PathBuf,
    lru: ChunkLru<FileState>,
    capacity: u64,
    spare_bytes: Box<MeasureSpareBytes>,
    /// The largest cache that the disk had space for, and when that was measured.
    disk_limit: Mutex<Option<(u64, Instant)>>,
    /// Whether the last write failed.
    failing: AtomicBool,
    _lock: File,
}

fn spare_bytes(dir: &Path) -> io::Result<i64> {
    let Space { free, total } = OsDisk.space(dir)?;
    Ok(free.checked_signed_diff(total / KEEP_FREE_ONE_IN).unwrap_or(i64::MAX))
}

/// Ties an encrypted file to its chunk. No piece in the store has a header this short.
fn cipher_context(key: &ChunkKey) -> [u8; 8] {
    (key.number as u64).to_be_bytes()
}

fn parse_name(name: &str) -> Option<ChunkKey> {
    let (object, number) = name.strip_suffix(EXTENSION)?.strip_suffix('.')?.split_once('-')?;
    Some(ChunkKey { object: u128::from_str_radix(object, 16).ok()?, number: number.parse().ok()? })
}

impl ChunkFiles {
    /// Adopts the files that an earlier process left. The oldest will be evicted first.
    pub fn open(dir: &Path, capacity: u64) -> Result<Self> {
        OsDisk.create_dir(dir).doing("create", dir)?;
        let files = Self {
            _lock: lock_dir(dir)?,
            dir: dir.to_owned(),
            lru: Mutex::new(Slru::new(capacity)),
            capacity,
            spare_bytes: Box::new(spare_bytes),
            disk_limit: Mutex::default(),
            failing: false.into(),
        };
        let found = fs::read_dir(dir).doing("list", dir)?.flatten().filter_map(|entry| {
            let key = parse_name(entry.file_name().to_str()?)?;
            let meta = entry.metadata().ok()?;
            Some((meta.modified().ok(), key, meta.len()))
        });
        let mut found: Vec<_> = found.collect();
        found.sort_by_key(|&(modified, ..)| modified);
        found.into_iter().for_each(|(_, key, len)| files.track(key, FileState::default(), len));
        files.publish_size();
        Ok(files)
    }

    fn path(&self, ChunkKey { object, number }: &ChunkKey) -> PathBuf {
        self.dir.join(format!("{object:032x}-{number}.{EXTENSION}"))
    }

    pub fn is_failing(&self) -> bool {
        self.failing.load(Relaxed)
    }

    pub fn read_ahead_capacity(&self) -> u64 {
        lock(&self.lru).probation_capacity()
    }

    pub fn contains(&self, key: &ChunkKey) -> bool {
        lock(&self.lru).contains(key)
    }

    pub fn note_read(&self, key: &ChunkKey, offsets: &Range<Offset>) {
        note_read(&self.lru, key, offsets);
    }

    /// Records the reads that were served from memory before the chunk's file was written.
    pub fn note_earlier_reads(&self, key: &ChunkKey, to: Offset, repeated: bool) {
        self.note_read(key, &(to..to));
        if repeated {
            lock(&self.lru).protect(key);
        }
    }

    /// Returns the chunk, as a range of its new file unless that is encrypted. `None` if the write
    /// failed.
    pub fn insert(&self, key: ChunkKey, chunk: &CachedChunk) -> Option<CachedChunk> {
        let file = blocking(|| self.create(key, chunk))?;
        let mut cached = chunk.clone();
        if chunk.cipher.is_none() {
            cached.piece = RecordBytes::in_file(Arc::new(file), chunk.piece.len());
        }
        Some(cached)
    }

    fn create(&self, key: ChunkKey, chunk: &CachedChunk) -> Option<File> {
        let path = self.path(&key);
        let written = self.resize_to_disk(chunk.piece.len()).and_then(|()| {
            let mut bytes = chunk.piece.load()?;
            if let Some(cipher) = &chunk.cipher {
                bytes =
                    cipher.encrypt(&cipher_context(&key), &[bytes]).map_err(io::Error::other)?;
            }
            let mut file = private_file().create_new(true).open(&path)?;
            file.write_all(&bytes)?;
            let check = CrcCheck::now(chunk, file.metadata()?.modified()?);
            let state = FileState { last_check: Some(check), used_at: Some(Instant::now()) };
            self.track(key, state, bytes.len() as u64);
            Ok(file)
        });
        if written.is_err() {
            let _ = fs::remove_file(&path);
            // Somebody may have cleared the cache by removing it.
            let _ = OsDisk.create_dir(&self.dir);
        }
        match (self.failing.swap(written.is_err(), Relaxed), &written) {
            (false, Err(cause)) => {
                tracing::warn!(dir = %self.dir.display(), %cause, "cannot write to the cache; using a little memory meanwhile")
            }
            (true, Ok(_)) => tracing::info!("the cache takes writes again"),
            _ => {}
        }
        self.publish_size();
        written.ok()
    }

    /// Adds a file to the LRU, and deletes the files that this evicts.
    fn track(&self, key: ChunkKey, state: FileState, len: u64) {
        self.delete_files(&insert_into(&self.lru, key, state, len));
    }

    /// Safe while a response is being sent from one of the files, since the sender has it open.
    fn delete_files(&self, keys: &[ChunkKey]) {
        keys.iter().for_each(|key| drop(fs::remove_file(self.path(key))));
    }

    pub fn keys(&self) -> Vec<ChunkKey> {
        lock(&self.lru).keys().collect()
    }

    /// Does blocking file I/O.
    pub fn remove(&self, keys: &[ChunkKey]) {
        keys.iter().for_each(|key| lock(&self.lru).remove(key));
        self.delete_files(keys);
        self.publish_size();
    }

    fn publish_size(&self) {
        gauge!("frostline_cache_bytes").set(lock(&self.lru).bytes as f64);
    }

    /// Resizes the cache to the space on its disk, and fails if `len` bytes do not fit. It measures
    /// at intervals: doing so after each deletion would empty the cache on a filesystem that frees
    /// space late.
    fn resize_to_disk(&self, len: u64) -> io::Result<()> {
        let disk_limit = &mut *lock(&self.disk_limit);
        let bytes = match *disk_limit {
            Some((bytes, at)) if at.elapsed() < MEASURE_INTERVAL => bytes,
            _ => {
                let spare_bytes = (self.spare_bytes)(&self.dir)?;
                let bytes = lock(&self.lru).bytes.saturating_add_signed(spare_bytes);
                let evicted = lock(&self.lru).resize(bytes.min(self.capacity));
                self.delete_files(&evicted);
                disk_limit.insert((bytes, Instant::now())).0
            }
        };
        if len <= bytes { Ok(()) } else { Err(io::ErrorKind::StorageFull.into()) }
    }

    /// Asks the kernel to load the files that have probably left the page cache.
    pub fn prefetch_files(&self, keys: impl Iterator<Item = ChunkKey>) {
        let is_cold = |key: &ChunkKey| {
            lock(&self.lru).get(key).is_some_and(|entry| {
                let used_at = entry.contents.used_at.replace(Instant::now());
                used_at.is_none_or(|at| at.elapsed() > IN_PAGE_CACHE_FOR)
            })
        };
        let cold: Vec<ChunkKey> = keys.filter(is_cold).collect();
        if !cold.is_empty() {
            blocking(|| {
                // The read that needs the file will handle any failure.
                for file in cold.iter().filter_map(|key| File::open(self.path(key)).ok()) {
                    let _ = fadvise(file, 0, None, Advice::WillNeed);
                }
            });
        }
    }

    /// Returns `None` if the chunk is not cached, or if its file is unusable and has been removed.
    pub fn get(&self, key: &ChunkKey, chunk: &Chunk) -> Option<CachedChunk> {
        let last_check = lock(&self.lru).get(key)?.contents.last_check.clone();
        let result =
            open_checked(&self.path(key), Blocks::unbroken(Position(0)), chunk, last_check);
        let (cached, new_check) =
            result.inspect_err(|cause| self.drop_unusable(key, cause)).ok()?;
        if let Some(entry) = lock(&self.lru).get(key).filter(|_| new_check.is_some()) {
            entry.contents = FileState { last_check: new_check, used_at: Some(Instant::now()) };
        }
        Some(cached)
    }

    /// Like `get`, for a chunk of an encrypted segment. It is returned in memory.
    pub fn get_encrypted(
        &self,
        key: &ChunkKey,
        chunk: &Chunk,
        cipher: &SegmentCipher,
    ) -> Option<CachedChunk> {
        lock(&self.lru).get(key)?.contents.used_at = Some(Instant::now());
        let result = blocking(|| {
            let len = (chunk.len + ENCRYPTION_OVERHEAD) as usize;
            let bytes = File::open(self.path(key))?.read_at(Position(0), len)?;
            let batches = cipher.decrypt(&cipher_context(key), bytes.into());
            batches.and_then(CachedChunk::new).map_err(io::Error::other)
        });
        let cached = result.inspect_err(|cause| self.drop_unusable(key, cause)).ok()?;
        Some(cached.with_cipher(Some(cipher.clone())))
    }

    fn drop_unusable(&self, key: &ChunkKey, cause: &io::Error) {
        let path = self.path(key);
        lock(&self.lru).remove(key);
        let _ = blocking(|| fs::remove_file(&path));
        let not_damage = [Errno::NOENT, Errno::MFILE, Errno::NFILE, Errno::NOMEM];
        if !Errno::from_io_error(cause).is_some_and(|errno| not_damage.contains(&errno)) {
            counter!("frostline_cache_damaged_total").increment(1);
            tracing::warn!(file = %path.display(), %cause, "dropped a cached chunk; it is downloaded again");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::archive::cache::BLOCK_LEN;
    use crate::testing::batches::sized;

    #[tokio::test(start_paused = true)]
    async fn the_cache_shrinks_when_its_disk_fills_and_grows_again() {
        let dir = tempfile::tempdir().unwrap();
        let blocks = Arc::new(Mutex::new(0));
        let key = |number| ChunkKey { object: 1, number };
        // Like some filesystems, this one does not show at once what a deletion has freed.
        let reported = blocks.clone();
        let spare_bytes = move |_: &Path| Ok(*lock(&reported) * BLOCK_LEN as i64);
        let files = ChunkFiles {
            spare_bytes: Box::new(spare_bytes),
            ..ChunkFiles::open(dir.path(), 1 << 20).unwrap()
        };
        let chunk = CachedChunk::new(sized(0, 100).bytes).unwrap();
        let insert = async |spare_blocks, numbers: Range<usize>| {
            *lock(&blocks) = spare_blocks;
            tokio::time::advance(MEASURE_INTERVAL).await;
            let taken = numbers.filter(|&at| files.insert(key(at), &chunk).is_some()).count();
            let kept = (0..9).filter(|&at| files.path(&key(at)).exists());
            (
                taken,
                Vec::from_iter(kept),
                files.read_ahead_capacity() / BLOCK_LEN,
                files.is_failing(),
            )
        };
        assert_eq!(insert(9, 0..5).await, (5, vec![0, 1, 2, 3, 4], 9, false));
        assert_eq!(insert(-2, 5..6).await, (1, vec![3, 4, 5], 3, false));
        assert_eq!(insert(-3, 6..7).await, (0, vec![], 0, true));
        assert_eq!(insert(999, 7..8).await, (1, vec![7], 256, false));
    }
}

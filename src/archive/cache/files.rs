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

use super::check::{Checked, open_checked};
use super::slru::Slru;
use super::{CachedChunk, ChunkKey, Shelf, note_read, put};
use crate::archive::chunk::Chunk;
use crate::base::{
    Disk, IoContext, OsDisk, Position, Result, Space, blocking, lock, lock_dir, private_file,
};
use crate::format::Offset;
use crate::log::RecordBytes;

const EXTENSION: &str = "chunk";
/// The cache leaves one part in this many of its disk free. That is more than a sidecar leaves by
/// default, so that chunks go before pins do.
const KEEP_FREE_ONE_IN: u64 = 16;
const MEASURE_INTERVAL: Duration = Duration::from_secs(1);
/// How long after its last use a file is taken to be in the page cache still.
const RESIDENT_FOR: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Known {
    checked: Option<Checked>,
    used_at: Option<Instant>,
}

/// How many more bytes the cache may take of its disk. Below zero, it must give some back.
type Spare = dyn Fn(&Path) -> io::Result<i64> + Send + Sync;

pub struct Files {
    dir: PathBuf,
    shelf: Shelf<Known>,
    capacity: u64,
    spare: Box<Spare>,
    /// How much the disk had room for, and when.
    fitting: Mutex<Option<(u64, Instant)>>,
    failing: AtomicBool,
    _lock: File,
}

fn spare(dir: &Path) -> io::Result<i64> {
    let Space { free, total } = OsDisk.space(dir)?;
    Ok(free.checked_signed_diff(total / KEEP_FREE_ONE_IN).unwrap_or(i64::MAX))
}

fn parse_name(name: &str) -> Option<ChunkKey> {
    let (object, number) = name.strip_suffix(EXTENSION)?.strip_suffix('.')?.split_once('-')?;
    Some(ChunkKey(u128::from_str_radix(object, 16).ok()?, number.parse().ok()?))
}

impl Files {
    /// Takes over the files that an earlier process left, the oldest first in line to go.
    pub fn open(dir: &Path, capacity: u64) -> Result<Self> {
        OsDisk.create_dir(dir).doing("create", dir)?;
        let files = Self {
            _lock: lock_dir(dir)?,
            dir: dir.to_owned(),
            shelf: Mutex::new(Slru::new(capacity)),
            capacity,
            spare: Box::new(spare),
            fitting: Mutex::default(),
            failing: false.into(),
        };
        let found = fs::read_dir(dir).doing("list", dir)?.flatten().filter_map(|entry| {
            let (key, meta) = (parse_name(entry.file_name().to_str()?)?, entry.metadata().ok()?);
            Some((meta.modified().ok(), key, meta.len()))
        });
        let mut found: Vec<_> = found.collect();
        found.sort_by_key(|&(modified, ..)| modified);
        found.into_iter().for_each(|(_, key, len)| files.admit(key, Known::default(), len));
        files.publish_size();
        Ok(files)
    }

    fn path(&self, ChunkKey(object, number): &ChunkKey) -> PathBuf {
        self.dir.join(format!("{object:032x}-{number}.{EXTENSION}"))
    }

    pub fn is_failing(&self) -> bool {
        self.failing.load(Relaxed)
    }

    pub fn room(&self) -> u64 {
        lock(&self.shelf).room()
    }

    pub fn contains(&self, key: &ChunkKey) -> bool {
        lock(&self.shelf).contains(key)
    }

    pub fn note_read(&self, key: &ChunkKey, offsets: &Range<Offset>) {
        note_read(&self.shelf, key, offsets);
    }

    /// Takes over the record of reads that came before the file was written.
    pub fn note_earlier_reads(&self, key: &ChunkKey, to: Offset, repeated: bool) {
        self.note_read(key, &(to..to));
        if repeated {
            lock(&self.shelf).protect(key);
        }
    }

    /// Returns the chunk as a range of its file, or `None` if the disk would not take it.
    pub fn insert(&self, key: ChunkKey, chunk: &CachedChunk) -> Option<CachedChunk> {
        let file = blocking(|| self.create(key, chunk))?;
        Some(CachedChunk {
            piece: RecordBytes::File(Arc::new(file), 0..chunk.piece.len()),
            ..chunk.clone()
        })
    }

    fn create(&self, key: ChunkKey, chunk: &CachedChunk) -> Option<File> {
        let path = self.path(&key);
        let written = self.fit_disk(chunk.piece.len()).and_then(|()| {
            let mut file = private_file().create_new(true).open(&path)?;
            file.write_all(&chunk.piece.load()?)?;
            let checked = Checked::now(chunk, file.metadata()?.modified()?);
            let known = Known { checked: Some(checked), used_at: Some(Instant::now()) };
            self.admit(key, known, chunk.piece.len());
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

    fn admit(&self, key: ChunkKey, known: Known, len: u64) {
        self.delete(&put(&self.shelf, key, known, len));
    }

    /// A reply that is being sent from one has it open.
    fn delete(&self, keys: &[ChunkKey]) {
        keys.iter().for_each(|key| drop(fs::remove_file(self.path(key))));
    }

    pub fn keys(&self) -> Vec<ChunkKey> {
        lock(&self.shelf).keys().collect()
    }

    pub fn forget(&self, keys: &[ChunkKey]) {
        keys.iter().for_each(|key| lock(&self.shelf).remove(key));
        self.delete(keys);
        self.publish_size();
    }

    fn publish_size(&self) {
        gauge!("frostline_cache_bytes").set(lock(&self.shelf).bytes as f64);
    }

    /// Sizes the cache to its disk, and fails if `len` bytes do not fit. Measuring after each
    /// deletion would empty the cache on a filesystem that frees space late.
    fn fit_disk(&self, len: u64) -> io::Result<()> {
        let fitting = &mut *lock(&self.fitting);
        let bytes = match *fitting {
            Some((bytes, at)) if at.elapsed() < MEASURE_INTERVAL => bytes,
            _ => {
                let spare = (self.spare)(&self.dir)?;
                let bytes = lock(&self.shelf).bytes.saturating_add_signed(spare);
                let evicted = lock(&self.shelf).resize(bytes.min(self.capacity));
                self.delete(&evicted);
                fitting.insert((bytes, Instant::now())).0
            }
        };
        if len <= bytes { Ok(()) } else { Err(io::ErrorKind::StorageFull.into()) }
    }

    pub fn expect(&self, keys: impl Iterator<Item = ChunkKey>) {
        let is_cold = |key: &ChunkKey| {
            lock(&self.shelf).get(key).is_some_and(|entry| {
                let used_at = entry.contents.used_at.replace(Instant::now());
                used_at.is_none_or(|at| at.elapsed() > RESIDENT_FOR)
            })
        };
        let cold: Vec<ChunkKey> = keys.filter(is_cold).collect();
        if !cold.is_empty() {
            blocking(|| {
                // A failure is left for the read that meets it.
                for file in cold.iter().filter_map(|key| File::open(self.path(key)).ok()) {
                    let _ = fadvise(file, 0, None, Advice::WillNeed);
                }
            });
        }
    }

    pub fn get(&self, key: &ChunkKey, chunk: &Chunk) -> Option<CachedChunk> {
        let (known, path) = (lock(&self.shelf).get(key)?.contents.checked.clone(), self.path(key));
        let opened = open_checked(&path, Position(0), chunk, known).inspect_err(|cause| {
            lock(&self.shelf).remove(key);
            let _ = fs::remove_file(&path);
            let blameless = [Errno::NOENT, Errno::MFILE, Errno::NFILE, Errno::NOMEM];
            if !Errno::from_io_error(cause).is_some_and(|errno| blameless.contains(&errno)) {
                counter!("frostline_cache_damaged_total").increment(1);
                tracing::warn!(file = %path.display(), %cause, "dropped a cached chunk; it is downloaded again");
            }
        });
        let (cached, checked) = opened.ok()?;
        if let Some(entry) = lock(&self.shelf).get(key).filter(|_| checked.is_some()) {
            entry.contents = Known { checked, used_at: Some(Instant::now()) };
        }
        Some(cached)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::archive::cache::GRAIN;
    use crate::testing::batches::sized;

    #[tokio::test(start_paused = true)]
    async fn it_shrinks_by_what_its_disk_lacks_and_grows_again() {
        let (dir, blocks) = (tempfile::tempdir().unwrap(), Arc::new(Mutex::new(0)));
        // Like some filesystems, this one does not show at once what a deletion has freed.
        let reported = blocks.clone();
        let spare = move |_: &Path| Ok(*lock(&reported) * GRAIN as i64);
        let files = Files { spare: Box::new(spare), ..Files::open(dir.path(), 1 << 20).unwrap() };
        let chunk = CachedChunk::new(sized(0, 100).bytes).unwrap();
        let insert = async |spare_blocks, numbers: Range<usize>| {
            *lock(&blocks) = spare_blocks;
            tokio::time::advance(MEASURE_INTERVAL).await;
            let taken =
                numbers.filter(|&at| files.insert(ChunkKey(1, at), &chunk).is_some()).count();
            let kept = (0..9).filter(|&at| files.path(&ChunkKey(1, at)).exists());
            (taken, Vec::from_iter(kept), files.room() / GRAIN, files.is_failing())
        };
        assert_eq!(insert(9, 0..5).await, (5, vec![0, 1, 2, 3, 4], 9, false));
        assert_eq!(insert(-2, 5..6).await, (1, vec![3, 4, 5], 3, false));
        assert_eq!(insert(-3, 6..7).await, (0, vec![], 0, true));
        assert_eq!(insert(999, 7..8).await, (1, vec![7], 256, false));
    }
}

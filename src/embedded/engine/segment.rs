//! One `.log` file. Its indexes are kept in memory, and written out when the segment closes.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::base::{
    Error, IfPresent, IoContext, Position, Result, Timestamp, create_private_file, private_file,
    unpredictable,
};
use crate::cleanup::SegmentMetadata;
use crate::format::index::SparseIndexes;
use crate::format::{Batch, BatchHeader, Offset, names};
use crate::log::{BatchReader, ReadStep};

pub struct Segment {
    pub base: Offset,
    pub next_offset: Offset,
    pub path: PathBuf,
    pub file: Arc<File>,
    pub indexes: SparseIndexes,
    pub first_written_at: Timestamp,
    pub written_at: Timestamp,
    /// The earliest delete horizon of its batches: when the first tombstone may be removed.
    pub delete_horizon: Option<Timestamp>,
    /// In bytes.
    pub largest_batch: usize,
    /// The fraction of `segment.jitter.ms` by which this segment rolls early.
    pub jitter: f64,
}

impl Segment {
    /// Opens or creates the file, without reading it. The segment counts as empty until `note` is
    /// called for its batches.
    pub fn open(path: PathBuf, base: Offset) -> Result<Self> {
        let file = private_file().create(true).truncate(false).open(&path);
        let file = file.doing("open", &path)?;
        let written_at =
            file.metadata().and_then(|meta| meta.modified()).doing("read", &path)?.into();
        let file = Arc::new(file);
        let indexes = SparseIndexes::new(base);
        Ok(Self {
            base,
            next_offset: base,
            path,
            file,
            indexes,
            first_written_at: written_at,
            written_at,
            delete_horizon: None,
            largest_batch: 0,
            jitter: unpredictable(),
        })
    }

    pub fn len(&self) -> u64 {
        self.indexes.log_len()
    }

    /// Updates the indexes and offsets for a batch that is already in the file.
    pub fn note(&mut self, batch: &BatchHeader) {
        self.indexes.append(batch);
        self.next_offset = batch.next_offset();
        self.largest_batch = self.largest_batch.max(batch.len);
        if batch.has(BatchHeader::DELETE_HORIZON) {
            self.delete_horizon = Some(
                self.delete_horizon
                    .map_or(batch.base_timestamp, |known| known.min(batch.base_timestamp)),
            );
        }
    }

    pub fn append(&mut self, batch: &Batch) -> Result<()> {
        self.end().write(batch).map(|()| self.note(&batch.header))
    }

    pub fn end(&self) -> SegmentEnd {
        SegmentEnd {
            file: self.file.clone(),
            path: self.path.clone(),
            len: self.len(),
            offset: self.next_offset,
        }
    }

    pub fn index_files(&self, dir: &Path) -> IndexFiles {
        let path = |extension| dir.join(names::segment_file(self.base, extension));
        IndexFiles([
            (path("index"), self.indexes.offset_index()),
            (path("timeindex"), self.indexes.time_index()),
        ])
    }

    pub fn metadata(&self, end: Offset) -> SegmentMetadata {
        let max_timestamp = self.indexes.max_timestamp();
        SegmentMetadata {
            offsets: self.base..end,
            bytes: self.len(),
            max_timestamp,
            written_at: self.written_at,
            merged_from: None,
        }
    }

    pub fn cursor(&self, offset: Offset) -> SegmentCursor {
        let reader =
            BatchReader::new(self.file.clone(), self.indexes.position_of(offset), self.base);
        // A reader holds one buffer while it fills the next.
        let memory = 2 * self.largest_batch.max(1 << 20);
        SegmentCursor {
            reader,
            path: self.path.clone(),
            from: offset,
            len: Position(self.len()),
            memory,
        }
    }
}

/// Where a segment ends now, for disk work that must not hold the log's lock.
pub struct SegmentEnd {
    file: Arc<File>,
    path: PathBuf,
    len: u64,
    pub offset: Offset,
}

impl SegmentEnd {
    pub fn write(&self, batch: &Batch) -> Result<()> {
        self.file.write_all_at(&batch.bytes, self.len).doing("write", &self.path)
    }

    /// Drops whatever follows the last whole batch, and makes the rest durable.
    pub fn sync(&self) -> Result<()> {
        self.file.set_len(self.len).and_then(|()| self.file.sync_data()).doing("sync", &self.path)
    }
}

/// For Kafka's tools, and for a broker that is given this directory. The engine never reads them.
pub struct IndexFiles([(PathBuf, Vec<u8>); 2]);

impl IndexFiles {
    /// Ignores failures, since a log on a full disk must still open and roll so that its segments
    /// can be evicted.
    pub fn write(self) {
        for (path, contents) in self.0 {
            if fs::read(&path).ok().as_ref() != Some(&contents)
                && let Err(cause) =
                    create_private_file(&path).and_then(|mut file| file.write_all(&contents))
            {
                // A broker rebuilds a missing index, but may trust a partial one.
                let _ = fs::remove_file(&path);
                tracing::debug!(file = %path.display(), %cause, "the next start will write this index");
            }
        }
    }
}

/// Removes a segment's files, the log last.
pub fn remove(dir: &Path, base: Offset) -> Result<()> {
    ["index", "timeindex", "txnindex", "snapshot", "log"].iter().try_for_each(|extension| {
        let path = dir.join(names::segment_file(base, extension));
        fs::remove_file(&path).doing("remove", &path).if_present().map(drop)
    })
}

/// Reads a segment's batches from an offset up to where the segment ended when the cursor was made.
/// It stays valid if the file is deleted.
pub struct SegmentCursor {
    reader: BatchReader,
    path: PathBuf,
    from: Offset,
    len: Position,
    /// The most bytes that the cursor holds at once.
    pub memory: usize,
}

impl Iterator for SegmentCursor {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        while self.reader.cursor().0 < self.len {
            let fault = match self.reader.step().doing("read", &self.path) {
                Ok(ReadStep::Good(batch)) if batch.header.next_offset() <= self.from => continue,
                Ok(ReadStep::Good(batch)) => return Some(Ok(batch)),
                Ok(ReadStep::Bad(bad)) => Error::damaged(bad).at(self.path.display()),
                Ok(ReadStep::End) => Error::damaged("it ends too early").at(self.path.display()),
                Err(error) => error,
            };
            self.len = Position(0);
            return Some(Err(fault));
        }
        None
    }
}

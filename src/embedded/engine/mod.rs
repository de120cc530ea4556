//! A partition's log, in Kafka's on-disk format.
//!
//! Appends go to the page cache, and `flush` syncs them. Callers that flush together share one
//! sync. Readers see only what is flushed, so no offset that anyone has read is ever reused.

mod cleaner;
mod config;
mod config_keys;
mod producers;
mod read;
mod recovery;
mod segment;
mod state;
mod validate;

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

pub use config::LogConfig;
use segment::Segment;
use state::{LogState, SAVED_STATE_FILE};
pub use validate::AppendError;
use validate::ValidatedBatch;

use crate::base::{Error, IoContext, Result, Timestamp, lock, lock_dir, sync_dir, write_durably};
use crate::cleanup::{Retention, SegmentMetadata};
use crate::format::{Batch, BatchHeader, LeaderEpoch, Offset, Record, document, names};

/// A function that takes a reference to this needs `Log::writing` to be held.
struct WriteLock;

/// One partition. It can be shared between threads, and its methods block on the disk.
pub struct Log {
    dir: PathBuf,
    config: Mutex<Arc<LogConfig>>,
    leader_epoch: LeaderEpoch,
    /// Never held across disk work, because fetches take it on the runtime's own threads.
    state: Mutex<LogState>,
    /// Held by whatever appends, rolls or saves.
    writing: Mutex<WriteLock>,
    /// Held by `flush`, so that concurrent callers share one sync.
    syncing: Mutex<()>,
    /// Held by whatever removes or replaces closed segments.
    cleaning: Mutex<()>,
    _lock: File,
}

impl Log {
    /// Opens or creates the log in `dir`, and locks it. A torn tail is cut, and other damage is
    /// an error.
    pub fn open(dir: impl AsRef<Path>, config: LogConfig) -> Result<Self> {
        let dir = dir.as_ref();
        let epoch = crate::log::PartitionDir::at(dir).identity()?.epochs.latest();
        Self::open_at(dir, config, epoch.unwrap_or_default(), Offset::ZERO)
    }

    /// Offsets below `durable` are known to have been synced.
    pub(crate) fn open_at(
        dir: &Path,
        config: LogConfig,
        leader_epoch: LeaderEpoch,
        durable: Offset,
    ) -> Result<Self> {
        let dir_lock = lock_dir(dir)?;
        dir.parent()
            .filter(|parent| parent.is_dir())
            .map_or(Ok(()), sync_dir)
            .doing("sync", dir)?;
        Ok(Self {
            state: Mutex::new(recovery::recover(dir, durable)?),
            dir: dir.to_owned(),
            config: Mutex::new(Arc::new(config)),
            leader_epoch,
            writing: Mutex::new(WriteLock),
            syncing: Mutex::new(()),
            cleaning: Mutex::new(()),
            _lock: dir_lock,
        })
    }

    pub(crate) fn config(&self) -> Arc<LogConfig> {
        lock(&self.config).clone()
    }

    pub(crate) fn reconfigure(&self, config: LogConfig) {
        *lock(&self.config) = Arc::new(config);
    }

    /// The offsets that can be read: from the first on disk to the end of what is flushed.
    pub fn offsets(&self) -> Range<Offset> {
        let state = lock(&self.state);
        state.first_base().max(state.saved.trimmed_to)..state.flushed
    }

    /// The offset of the next append. Unlike `offsets`, it counts records that are not flushed.
    pub(crate) fn next_offset(&self) -> Offset {
        lock(&self.state).active.next_offset
    }

    /// The log start offset over both tiers. Records below it are deleted.
    pub(crate) fn trimmed_to(&self) -> Offset {
        lock(&self.state).saved.trimmed_to
    }

    /// Below this offset, each key has at most one record.
    pub(crate) fn first_dirty(&self) -> Offset {
        lock(&self.state).saved.first_dirty
    }

    /// The closed segments, and the size of the active one.
    pub(crate) fn metadata(&self) -> (Vec<SegmentMetadata>, u64) {
        let state = lock(&self.state);
        (state.closed_metadata(), state.active.len())
    }

    /// Appends records as one batch, and returns the offsets that they were given. The records' own
    /// offsets are ignored.
    pub fn append(&self, records: &[Record], now: Timestamp) -> Result<Range<Offset>> {
        let numbered: Vec<_> = records
            .iter()
            .zip(0..)
            .map(|(r, nth)| Record { offset: Offset(nth), ..r.clone() })
            .collect();
        let header = BatchHeader {
            last_offset_delta: records.len() as i32 - 1,
            ..BatchHeader::blank(Offset::ZERO)
        };
        match self.append_batch(&header.fill(&numbered).map_err(Error::usage)?, now) {
            Ok(header) => Ok(header.offsets()),
            Err(AppendError::Storage(error)) => Err(error),
            Err(refusal) => Err(Error::usage(refusal)),
        }
    }

    /// Appends a producer's batch, and returns its header as stored. A duplicate is not appended
    /// again, and gets the offsets of the original.
    pub(crate) fn append_batch(
        &self,
        batch: &Batch,
        now: Timestamp,
    ) -> Result<BatchHeader, AppendError> {
        let config = self.config();
        let validated = validate::validate_batch(batch, &config, now)?;
        let header = self.write(validated, &config, now)?;
        let unflushed = header.next_offset() - self.offsets().end;
        if unflushed >= config.flush_messages {
            self.flush()?;
        }
        Ok(header)
    }

    fn write(
        &self,
        validated: ValidatedBatch,
        config: &LogConfig,
        now: Timestamp,
    ) -> Result<BatchHeader, AppendError> {
        let mut header = validated.header;
        let writing = lock(&self.writing);
        let must_roll = {
            let state = lock(&self.state);
            state.check_writable()?;
            if let Some(base_offset) = state.saved.producers.check_sequence(&header)? {
                return Ok(BatchHeader { base_offset, ..header });
            }
            header.base_offset = state.active.next_offset;
            header.leader_epoch = self.leader_epoch;
            state.active.len() + header.len as u64 > config.segment_bytes
                || state.active.indexes.is_full(config.index_bytes)
                || !state.active.indexes.can_hold(&header)
                || state.should_roll_by_age(config, now)
        };
        if must_roll {
            self.roll(&writing)?;
        }
        let batch = header.encode(&validated.records);
        let end = lock(&self.state).active.end();
        if let Err(error) = end.write(&batch) {
            // Truncate the partial batch, which would hide every later batch from recovery.
            return Err(self.sync_active(&writing).err().unwrap_or(error).into());
        }
        let state = &mut *lock(&self.state);
        if state.active.len() == 0 {
            state.active.first_written_at = now;
        }
        state.active.note(&batch.header);
        state.active.written_at = now;
        state.saved.producers.note(&header);
        Ok(header)
    }

    /// Returns once everything appended so far is on disk.
    pub fn flush(&self) -> Result<()> {
        let wanted = self.next_offset();
        let _syncing = lock(&self.syncing);
        let state = lock(&self.state);
        if state.flushed >= wanted {
            return Ok(());
        }
        let file = state.active.file.clone();
        let end = state.active.next_offset;
        drop(state);
        let result = file.sync_data().doing("sync a segment in", &self.dir);
        lock(&self.state).note_sync(result, end)
    }

    fn sync_active(&self, _: &WriteLock) -> Result<()> {
        let end = lock(&self.state).active.end();
        let result = end.sync();
        lock(&self.state).note_sync(result, end.offset)
    }

    fn write_active_indexes(&self, _: &WriteLock) {
        let files = lock(&self.state).active.index_files(&self.dir);
        files.write();
    }

    fn roll(&self, writing: &WriteLock) -> Result<()> {
        let base = match &*lock(&self.state) {
            state if state.active.len() == 0 => return state.check_writable(),
            state => state.check_writable().map(|()| state.active.next_offset)?,
        };
        self.save(writing)?;
        self.write_active_indexes(writing);
        let next = Segment::open(self.dir.join(names::segment_file(base, "log")), base)?;
        next.index_files(&self.dir).write();
        let synced = sync_dir(&self.dir).doing("sync", &self.dir);
        let state = &mut *lock(&self.state);
        state.closed.push(std::mem::replace(&mut state.active, next));
        state.note_sync(synced, base)
    }

    /// Syncs the active segment, and writes the `SavedState` file.
    fn save(&self, writing: &WriteLock) -> Result<()> {
        self.sync_active(writing)?;
        let contents = {
            let state = &mut *lock(&self.state);
            state.saved.as_of = state.flushed;
            document::encode(&state.saved)?
        };
        let path = self.dir.join(SAVED_STATE_FILE);
        write_durably(&path, &contents).doing("write", &path)
    }

    /// Makes the log read-only. Each later change fails with `reason`.
    pub(crate) fn retire(&self, reason: Error) {
        let _cleaning = lock(&self.cleaning);
        let _writing = lock(&self.writing);
        lock(&self.state).failure = Some(reason);
    }

    /// Flushes, and writes the `SavedState` file and the active segment's indexes.
    pub(crate) fn checkpoint(&self) -> Result<()> {
        let writing = lock(&self.writing);
        self.save(&writing).map(|()| self.write_active_indexes(&writing))
    }

    /// Rolls by age, applies retention, and compacts if that is due. It also flushes if `flush.ms`
    /// is set. Call it now and then.
    pub fn maintain(&self, now: Timestamp) -> Result<()> {
        if self.config().flushes_by_time {
            self.flush()?;
        }
        self.roll_if_old(now)?;
        if let Some(offset) = self.expired_to(self.config().retention, now) {
            self.delete_before(offset)?;
        }
        self.compact(Offset::MAX, now)
    }

    /// The end offset of the last local segment that has expired under `retention`.
    pub(crate) fn expired_to(&self, retention: Retention, now: Timestamp) -> Option<Offset> {
        let (closed, active_bytes) = self.metadata();
        retention.expired_to(&closed, active_bytes, now)
    }

    pub(crate) fn roll_if_old(&self, now: Timestamp) -> Result<()> {
        let config = self.config();
        let should_roll_by_age = || lock(&self.state).should_roll_by_age(&config, now);
        match should_roll_by_age().then(|| lock(&self.writing)) {
            Some(writing) if should_roll_by_age() => self.roll(&writing),
            _ => Ok(()),
        }
    }

    /// Deletes the records below `offset`, or all that are flushed if it lies past them.
    pub fn delete_before(&self, offset: Offset) -> Result<()> {
        {
            let state = &mut *lock(&self.state);
            state.saved.trimmed_to = state.saved.trimmed_to.max(offset.min(state.flushed));
        }
        let saved = self.save(&lock(&self.writing));
        // On a full disk, the new start can be saved only after segments have been removed.
        self.evict_before(self.trimmed_to())?;
        saved.or_else(|_| self.save(&lock(&self.writing)))
    }

    /// Removes the closed segments that end by `offset`, oldest first.
    pub(crate) fn evict_before(&self, offset: Offset) -> Result<()> {
        let _cleaning = lock(&self.cleaning);
        loop {
            let base = {
                let state = lock(&self.state);
                state.check_writable()?;
                match state.segments().nth(1) {
                    Some(next) if next.base <= offset => state.first_base(),
                    _ => return Ok(()),
                }
            };
            segment::remove(&self.dir, base)?;
            // Closing the file is what frees its blocks, which can take long.
            let evicted = lock(&self.state).closed.remove(0);
            drop(evicted);
            sync_dir(&self.dir).doing("sync", &self.dir)?;
        }
    }
}

#[cfg(test)]
mod tests;

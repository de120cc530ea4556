//! Reads a replica's files, from the broker's directory or from their pins.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

use super::LocalReplica;
use crate::base::{Error, ErrorKind, IfPresent, IoContext, Position, ReadAt, Result};
use crate::format::{Malformed, Offset};
use crate::log::{BatchReader, ReadStep};
use crate::offload::plan::{FileKey, SegmentKey, SourceSegment, View};
use crate::offload::replica::{ReadPurpose, ReadRequest, Replica, SegmentReader};

pub(super) struct FileReader {
    batches: BatchReader,
    file: Arc<dyn ReadAt>,
    /// The length that the file had in the view, if its segment is closed.
    closed_len: Option<u64>,
    description: String,
}

#[async_trait]
impl SegmentReader for FileReader {
    fn step(&mut self) -> Result<Option<ReadStep>> {
        let step = self.batches.step().map(Some);
        step.map_err(|cause| Error::unavailable(cause).at(&self.description))
    }

    async fn receive(&mut self) -> Result<()> {
        Ok(())
    }

    fn cursor(&self) -> (Position, Offset) {
        self.batches.cursor()
    }

    /// The batches must fill the file: Kafka trims a closed segment, so zeros at its end are damage
    /// and not padding.
    fn is_exhausted(&self) -> bool {
        let has_len = |len| len == 0 || self.file.stat().is_ok_and(|stat| stat.len == len);
        self.closed_len.is_some_and(|len| self.cursor().0 == Position(len) && has_len(len))
    }
}

pub(super) fn file_key(key: SegmentKey) -> Result<FileKey> {
    match key {
        SegmentKey::File(key) => Ok(key),
        SegmentKey::Broker(..) => Err(Error::internal("a log dir was asked for a broker's log")),
    }
}

impl LocalReplica {
    pub(super) fn file_reader(&self, request: ReadRequest<'_>) -> Result<FileReader> {
        let ReadRequest { source, offsets, purpose, file } = request;
        let file: Arc<dyn ReadAt> = match file {
            _ if source.len == 0 => Arc::new(Bytes::new()),
            Some(file) => file,
            None => self.open_pin(file_key(source.key)?)?,
        };
        let at = |position| BatchReader::new(file.clone(), position, offsets.start);
        // After a truncation the position can hold other bytes, so use the hint only if the wanted
        // batch starts there.
        let starts_at = |position| matches!(at(position).step(), Ok(ReadStep::Good(it)) if it.header.base_offset == offsets.start);
        let batches = match purpose {
            ReadPurpose::Upload { resume: Some(position) } if starts_at(position) => at(position),
            _ => BatchReader::new(file.clone(), Position(0), source.base),
        };
        Ok(FileReader {
            batches: batches.closed(source.closed),
            file,
            closed_len: source.closed.then_some(source.len),
            description: self.describe(source),
        })
    }

    /// If the pin is missing, this fails, and the next refresh tries to pin the file again.
    fn open_pin(&self, key: FileKey) -> Result<Arc<dyn ReadAt>> {
        let mut state = self.state();
        match state.pins.open_pinned(key) {
            Ok(Some(file)) => return Ok(file),
            Err(error) if error.kind() != ErrorKind::Missing => return Err(error),
            _ => state.pins.forget_pin(key),
        }
        state.complete = false;
        Err(Error::unavailable(format_args!("the segment at offset {} is not pinned", key.base)))
    }

    /// Fails if the file has been moved or replaced since the last refresh.
    pub(super) fn open_brokers_file(&self, source: &SourceSegment) -> Result<Arc<dyn ReadAt>> {
        let key = file_key(source.key)?;
        let moved = || Error::unavailable("it has just moved").at(self.describe(source));
        let path = self.state().pins.files.get(&key).and_then(|file| file.live_path.clone());
        let path = path.ok_or_else(moved)?;
        let file = self.context.disk.open(&path).doing("open", &path).if_present()?;
        file.filter(|file| file.stat().is_ok_and(|stat| stat.id == key.id)).ok_or_else(moved)
    }

    /// This is before `View::first_offset` if the log begins in Kafka's own tiered storage, or with
    /// messages from before Kafka 0.11, which have no epoch.
    pub(super) fn log_begins_at(&self, view: &View) -> Result<Offset> {
        let start = view.first_offset();
        let before = view.segments.iter().rfind(|source| source.base < start && source.len > 0);
        let mut follows_old_format = false;
        if let Some(source) = before.filter(|source| source.is_live) {
            let mut reader =
                BatchReader::new(self.open_brokers_file(source)?, Position(0), source.base);
            if let ReadStep::Bad(bad) = reader.step().doing("read", &self.dir.path)? {
                follows_old_format =
                    matches!(bad.cause, Malformed::LegacyMagic(_)) && bad.offsets.end >= start;
            }
        }
        let first_file =
            view.segments.first().map(|source| source.base).filter(|_| follows_old_format);
        Ok(first_file.or(view.remote_from).unwrap_or(start).min(start))
    }
}

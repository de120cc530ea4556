//! Reads a replica's files, from the broker's directory or from their pins.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use super::Replica;
use crate::base::{Error, ErrorKind, IfPresent, IoContext, Position, ReadAt, Result};
use crate::format::{Batch, Malformed, Offset, names};
use crate::log::{BatchReader, ReadStep};
use crate::offload::log_dir::pins::FileKey;
use crate::offload::plan::{SourceSegment, View};

impl Replica {
    /// Opens a file through its pin. If the pin is missing, this fails, and the next refresh tries
    /// to pin the file again.
    pub fn open(&self, key: FileKey) -> Result<Arc<dyn ReadAt>> {
        let mut state = self.state();
        match state.pins.open_pinned(key) {
            Ok(Some(file)) => return Ok(file),
            Err(error) if error.kind() != ErrorKind::Missing => return Err(error),
            _ => state.pins.forget_pin(key),
        }
        state.complete = false;
        Err(Error::unavailable(format_args!("the segment at offset {} is not pinned", key.base)))
    }

    /// Opens the broker's own file, pinned or not. Fails if the file has been moved or replaced
    /// since the view was published.
    pub fn open_live(&self, source: &SourceSegment) -> Result<Arc<dyn ReadAt>> {
        let path = source.live_path.as_ref().unwrap_or(&self.dir.path);
        let file = self.context.disk.open(path).doing("open", path).if_present()?;
        let same = file.filter(|file| file.stat().is_ok_and(|stat| stat.id == source.key.id));
        same.ok_or_else(|| Error::unavailable("it has just moved").at(path.display()))
    }

    /// Where a file is, for messages.
    pub fn describe(&self, source: &SourceSegment) -> String {
        let name = names::segment_file(source.key.base, "log");
        let pinned =
            if source.live_path.is_some() { "" } else { " (deleted, and read from its pin)" };
        format!("{}{pinned}", self.dir.path.join(name).display())
    }

    /// Calls `on_batch` for each committed batch that overlaps `offsets`, file by file. Returns the
    /// value that it breaks with, if any. Damaged batches are skipped.
    pub fn scan<T>(
        &self,
        offsets: Range<Offset>,
        mut on_batch: impl FnMut(&SourceSegment, &Batch) -> ControlFlow<T>,
    ) -> Result<Option<T>> {
        let view = self.view();
        for source in view.segments.iter().filter(|source| source.overlaps(&offsets)) {
            let path = source.live_path.as_ref().unwrap_or(&self.dir.path);
            let file = if source.live_path.is_some() {
                self.open_live(source)
            } else {
                self.open(source.key)
            }?;
            let mut reader = BatchReader::new(file, Position(0), source.key.base);
            loop {
                match reader.step().doing("read", path)? {
                    ReadStep::Good(batch) if batch.header.base_offset >= offsets.end => break,
                    ReadStep::Good(batch) if batch.header.next_offset() > offsets.start => {
                        if view.is_committed(source, &batch.header)
                            && let ControlFlow::Break(found) = on_batch(source, &batch)
                        {
                            return Ok(Some(found));
                        }
                    }
                    ReadStep::End => break,
                    _ => {}
                }
            }
        }
        Ok(None)
    }

    /// Where a new archive should start. That is before `View::first_offset` if the log begins in
    /// Kafka's own tiered storage, or with messages from before Kafka 0.11, which have no epoch.
    pub fn new_archive_start(&self, view: &View) -> Result<Offset> {
        let start = view.first_offset();
        let before = view.segments.iter().rfind(|source| source.key.base < start && source.len > 0);
        let mut follows_old_format = false;
        if let Some((source, Some(path))) = before.map(|source| (source, &source.live_path)) {
            let mut reader =
                BatchReader::new(self.open_live(source)?, Position(0), source.key.base);
            if let ReadStep::Bad(bad) = reader.step().doing("read", path)? {
                follows_old_format =
                    matches!(bad.cause, Malformed::LegacyMagic(_)) && bad.offsets.end >= start;
            }
        }
        let first_file =
            view.segments.first().map(|source| source.key.base).filter(|_| follows_old_format);
        Ok(first_file.or(view.remote_from).unwrap_or(start).min(start))
    }
}

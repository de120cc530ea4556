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
    pub fn open(&self, key: FileKey) -> Result<Arc<dyn ReadAt>> {
        let mut state = self.state();
        match state.pins.open_pinned(key) {
            Ok(Some(file)) => return Ok(file),
            Err(error) if error.kind() != ErrorKind::Missing => return Err(error),
            _ => state.pins.lose(key),
        }
        state.complete = false;
        Err(Error::unavailable(format_args!("the segment at offset {} is not pinned", key.base)))
    }

    /// The broker's own file, pinned or not, as long as it is the one that was offered.
    pub fn open_live(&self, offer: &SourceSegment) -> Result<Arc<dyn ReadAt>> {
        let path = offer.live.as_ref().unwrap_or(&self.dir.path);
        let file = self.context.disk.open(path).doing("open", path).if_present()?;
        let same = file.filter(|file| file.stat().is_ok_and(|stat| stat.id == offer.key.id));
        same.ok_or_else(|| Error::unavailable("it has just moved").at(path.display()))
    }

    /// Where a file is, for messages.
    pub fn describe(&self, offer: &SourceSegment) -> String {
        let name = names::segment_file(offer.key.base, "log");
        let pinned = if offer.live.is_some() { "" } else { " (deleted, and read from its pin)" };
        format!("{}{pinned}", self.dir.path.join(name).display())
    }

    /// Shows `visit` the committed batches that overlap `offsets`, file by file.
    pub fn scan<T>(
        &self,
        offsets: Range<Offset>,
        mut visit: impl FnMut(&SourceSegment, &Batch) -> ControlFlow<T>,
    ) -> Result<Option<T>> {
        let view = self.view();
        for offer in view.offers.iter().filter(|offer| offer.overlaps(&offsets)) {
            let path = offer.live.as_ref().unwrap_or(&self.dir.path);
            let file =
                if offer.live.is_some() { self.open_live(offer) } else { self.open(offer.key) }?;
            let mut reader = BatchReader::new(file, Position(0), offer.key.base);
            loop {
                match reader.step().doing("read", path)? {
                    ReadStep::Good(batch) if batch.header.base_offset >= offsets.end => break,
                    ReadStep::Good(batch) if batch.header.next_offset() > offsets.start => {
                        if view.vouches_for(offer, &batch.header)
                            && let ControlFlow::Break(found) = visit(offer, &batch)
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

    /// Where the broker's log starts, for a new archive. Messages from before Kafka 0.11 have no epoch,
    /// so the epochs then begin after it.
    pub fn log_start(&self, view: &View) -> Result<Offset> {
        let start = view.first_offset();
        let before = view.offers.iter().rfind(|offer| offer.key.base < start && offer.len > 0);
        let mut follows_old_format = false;
        if let Some((offer, Some(path))) = before.map(|offer| (offer, &offer.live)) {
            let mut reader = BatchReader::new(self.open_live(offer)?, Position(0), offer.key.base);
            if let ReadStep::Bad(bad) = reader.step().doing("read", path)? {
                follows_old_format =
                    matches!(bad.cause, Malformed::LegacyMagic(_)) && bad.offsets.end >= start;
            }
        }
        let first_file =
            view.offers.first().map(|offer| offer.key.base).filter(|_| follows_old_format);
        Ok(first_file.or(view.remote_from).unwrap_or(start).min(start))
    }
}

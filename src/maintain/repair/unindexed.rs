//! Finds the sound batches in a segment's object that has no usable index.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::Arc;

use super::PartitionRepair;
use super::batch_scanner::{BatchScanner, ExpectedContents, ScanItem};
use crate::archive::{ChunkRecovery, ObjectName, REQUEST_LEN, Recovered, Segment};
use crate::base::{Error, IfPresent, Position, Result, blocking};
use crate::format::{Offset, SegmentFormat, batches};

/// A segment's object, as the manifest or the store's listing describes it.
#[derive(Clone, Copy)]
pub(super) struct SegmentObject {
    pub format: SegmentFormat,
    pub len: u64,
}

impl SegmentObject {
    pub fn of(segment: &Segment) -> Self {
        Self { format: segment.format(), len: segment.stored_bytes() }
    }
}

pub(super) enum ObjectScanner {
    Batches(Box<BatchScanner>),
    Chunks(Box<ChunkScanner>),
}

impl ObjectScanner {
    pub fn next(&mut self) -> Result<Option<ScanItem>> {
        blocking(|| match self {
            Self::Batches(scanner) => scanner.next().map_err(temp_file_error),
            Self::Chunks(scanner) => scanner.next(),
        })
    }
}

/// Scans an object of format 2. Each chunk there has a check of its own, which also covers its
/// batches' offsets and epochs.
pub(super) struct ChunkScanner {
    /// `None` after the end.
    chunks: Option<ChunkRecovery>,
    expected: ExpectedContents,
    queued: VecDeque<ScanItem>,
    /// Where the last sound chunk ends, in Kafka's file and in offsets.
    sound_to: Position,
    next_offset: Offset,
}

impl ChunkScanner {
    fn next(&mut self) -> Result<Option<ScanItem>> {
        while self.queued.is_empty()
            && let Some(chunks) = &mut self.chunks
        {
            match chunks.next()? {
                Some(Recovered::Chunk(position, bytes)) => {
                    let end = position + bytes.len() as u64;
                    for batch in batches(bytes).map_while(Result::ok) {
                        if self.sound_to != position && self.queued.is_empty() {
                            let lost = self.next_offset..batch.header.base_offset;
                            self.queued.push_back(ScanItem::Lost(lost));
                        }
                        self.next_offset = batch.header.next_offset();
                        self.queued.push_back(ScanItem::Sound(batch));
                    }
                    self.sound_to = end;
                }
                Some(Recovered::Damage(_)) => {}
                Some(Recovered::Index { log_len, .. }) => self.finish(log_len),
                None => self.finish(self.expected.len),
            }
        }
        Ok(self.queued.pop_front())
    }

    /// `log_len` is how many bytes the batches had.
    fn finish(&mut self, log_len: u64) {
        self.chunks = None;
        if self.sound_to.0 < log_len {
            self.queued.push_back(ScanItem::Lost(self.expected.tail_from(self.next_offset)));
        }
    }
}

fn temp_file_error(cause: std::io::Error) -> Error {
    Error::unavailable(cause).at("a temporary file").remedy("set TMPDIR to a disk with room")
}

impl PartitionRepair<'_> {
    /// Downloads the object to a temporary file, where the scanner can search for what follows any
    /// damage. An encrypted object stays encrypted there.
    pub(super) async fn download_and_scan(
        &self,
        name: &ObjectName,
        object: SegmentObject,
        expected: ExpectedContents,
    ) -> Result<ObjectScanner> {
        let archive = &self.repair.archive;
        let key = self.partition.key(name, object.format.extension());
        let mut file = blocking(tempfile::tempfile).map_err(temp_file_error)?;
        for start in (0..object.len).step_by(REQUEST_LEN as usize) {
            let read = archive.store.get_range(&key, start..object.len.min(start + REQUEST_LEN));
            let bytes = read.await.if_present()?.unwrap_or_default();
            if bytes.is_empty() {
                break;
            }
            (self.progress)(bytes.len() as u64, 0);
            blocking(|| file.write_all(&bytes)).map_err(temp_file_error)?;
        }
        if object.format == SegmentFormat::One {
            let scanner = blocking(|| BatchScanner::new(Arc::new(file), expected));
            return Ok(ObjectScanner::Batches(Box::new(scanner.map_err(temp_file_error)?)));
        }
        let keys = archive.keys_for(&key).await?;
        Ok(ObjectScanner::Chunks(Box::new(ChunkScanner {
            chunks: Some(ChunkRecovery::new(Arc::new(file), keys)),
            queued: VecDeque::new(),
            sound_to: Position(0),
            next_offset: expected.start,
            expected,
        })))
    }
}

//! Walks the batches of a `.log` file, trusting neither its indexes nor its lengths.

use std::fmt;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use crate::base::{Position, ReadAt, keep_as_source};
use crate::format::{
    Batch, BatchHeader, HEADER_LEN, Malformed, Offset, old_message, old_message_passes_crc,
};

const READ_LEN: usize = 1 << 20;
/// A record's value can itself look like a batch. So a batch that is found after damage counts only
/// if this many batches follow it in order, or the file ends cleanly before that many.
const CONFIRMING_BATCHES: usize = 8;

/// A batch that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadBatch {
    pub position: Position,
    /// The offsets it should hold. They end at `Offset::MAX` if nothing after it can be found.
    pub offsets: Range<Offset>,
    pub cause: Malformed,
}

impl std::error::Error for BadBatch {}
keep_as_source!(BadBatch);

impl std::fmt::Display for BadBatch {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the batch at byte {} (offsets {} ", self.position, self.offsets.start)?;
        match self.offsets.end {
            Offset::MAX => write!(out, "and later")?,
            end => write!(out, "to {}", end + -1)?,
        }
        write!(out, ") is unusable: {}", self.cause)
    }
}

/// What `BatchReader::step` found next.
#[derive(Debug)]
pub enum ReadStep {
    /// A batch that passed its checks.
    Good(Batch),
    Bad(BadBatch),
    End,
}

/// Reads and checks a file's batches in order, and skips over damage.
pub struct BatchReader {
    file: Arc<dyn ReadAt>,
    /// Where `buffer` starts in the file.
    position: Position,
    buffer: Bytes,
    /// No later batch may start below this.
    next_offset: Offset,
    /// Whether no batch could be found after some damage. Every later step is then `End`.
    gave_up: bool,
    /// Whether the segment is closed, so that zeros are damage. In an active segment they are the
    /// padding of `log.preallocate`.
    closed: bool,
}

/// Whether `bytes` have only zeros where a batch header would be.
pub(super) fn is_blank(bytes: &[u8]) -> bool {
    bytes.iter().take(HEADER_LEN).all(|&byte| byte == 0)
}

impl BatchReader {
    /// Starts at a batch boundary, where offsets are at least `next_offset`.
    pub fn new(file: Arc<dyn ReadAt>, position: Position, next_offset: Offset) -> Self {
        Self { file, position, buffer: Bytes::new(), next_offset, gave_up: false, closed: false }
    }

    /// Says whether the segment is closed. Kafka trims the padding of a segment when it closes it.
    pub fn closed(self, closed: bool) -> Self {
        Self { closed, ..self }
    }

    /// The position where the next batch starts, and the offset after the previous batch.
    pub fn cursor(&self) -> (Position, Offset) {
        (self.position, self.next_offset)
    }

    pub fn step(&mut self) -> io::Result<ReadStep> {
        let (position, expected) = self.cursor();
        let header = match self.header_at(0)? {
            Some(Ok(header)) if !self.gave_up => header,
            Some(Err(Malformed::LegacyMagic(magic))) if !self.gave_up => {
                return self.skip_old_messages(magic);
            }
            Some(Err(cause)) if !self.gave_up => return self.skip_damage(cause),
            None if self.closed && !self.gave_up && !self.buffer.is_empty() => {
                return self.skip_damage(Malformed::invalid("it is blank"));
            }
            _ => return Ok(ReadStep::End),
        };
        self.fill(header.len)?;
        if self.buffer.len() < header.len {
            return self.skip_damage(Malformed::Truncated);
        }
        let batch = Batch { header, bytes: self.buffer.slice(..header.len) };
        let mut checked = batch.check_crc();
        if checked.is_ok() && header.base_offset == expected {
            return Ok(self.accept(batch));
        }
        // The CRC does not cover the base offset, so check a jump in offsets against both
        // neighbours.
        let following = self.header_at(header.len)?.and_then(Result::ok);
        let overlaps = following.is_some_and(|next| next.base_offset < header.next_offset());
        if header.base_offset < expected || overlaps {
            checked = checked.and(Err(Malformed::invalid("its base offset is out of order")));
        }
        Ok(match (checked, following) {
            (Ok(()), _) => self.accept(batch),
            (Err(cause), Some(next)) if next.base_offset > expected => {
                self.advance(header.len, next.base_offset);
                ReadStep::Bad(BadBatch { position, offsets: expected..next.base_offset, cause })
            }
            (Err(cause), _) => self.skip_damage(cause)?,
        })
    }

    fn accept(&mut self, batch: Batch) -> ReadStep {
        self.advance(batch.header.len, batch.header.next_offset());
        ReadStep::Good(batch)
    }

    fn advance(&mut self, len: usize, next_offset: Offset) {
        self.buffer.advance(len.min(self.buffer.len()));
        self.position = self.position + len as u64;
        self.next_offset = next_offset;
    }

    /// Skips a run of messages with magic 0 or 1, and reports them as one bad batch.
    fn skip_old_messages(&mut self, magic: u8) -> io::Result<ReadStep> {
        let (position, start) = self.cursor();
        self.fill(HEADER_LEN)?;
        while let Some((len, last)) = old_message(&self.buffer) {
            self.fill(len)?;
            if last < self.next_offset
                || !self.buffer.get(..len).is_some_and(old_message_passes_crc)
            {
                break;
            }
            self.advance(len, last + 1);
            self.fill(HEADER_LEN)?;
        }
        if self.position == position {
            return self.skip_damage(Malformed::Checksum);
        }
        let cause = Malformed::LegacyMagic(magic);
        Ok(ReadStep::Bad(BadBatch { position, offsets: start..self.next_offset, cause }))
    }

    /// Searches byte by byte for the next batch, because the current batch's length cannot be
    /// trusted.
    fn skip_damage(&mut self, cause: Malformed) -> io::Result<ReadStep> {
        let (position, start) = self.cursor();
        let mut from = position + 1;
        loop {
            let window = self.file.read_at(from, READ_LEN + HEADER_LEN)?;
            for (nth, bytes) in window.windows(HEADER_LEN).take(READ_LEN).enumerate() {
                let has_magic_2 = bytes[16] == 2;
                let header = has_magic_2.then(|| BatchHeader::parse(bytes));
                if let Some(Ok(header)) = header
                    && header.base_offset > start
                    && self.is_confirmed_batch(from + nth as u64, header)?
                {
                    self.position = from + nth as u64;
                    self.next_offset = header.base_offset;
                    self.buffer.clear();
                    return Ok(ReadStep::Bad(BadBatch {
                        position,
                        offsets: start..header.base_offset,
                        cause,
                    }));
                }
            }
            if window.len() < READ_LEN + HEADER_LEN {
                self.gave_up = true;
                return Ok(ReadStep::Bad(BadBatch {
                    position,
                    offsets: start..Offset::MAX,
                    cause,
                }));
            }
            from = from + READ_LEN as u64;
        }
    }

    /// Whether the batch at `position` passes its CRC, and the headers after it are in order.
    fn is_confirmed_batch(&self, position: Position, first: BatchHeader) -> io::Result<bool> {
        let mut at = position;
        let mut last = first;
        for _ in 0..CONFIRMING_BATCHES {
            at = at + last.len as u64;
            let bytes = self.file.read_at(at, HEADER_LEN)?;
            match BatchHeader::parse(&bytes) {
                Ok(next) if next.base_offset >= last.next_offset() => last = next,
                _ if bytes.is_empty() || (bytes.len() == HEADER_LEN && is_blank(&bytes)) => break,
                _ => return Ok(false),
            }
        }
        let batch = Batch { header: first, bytes: self.file.read_at(position, first.len)? };
        Ok(batch.bytes.len() == first.len && batch.check_crc().is_ok())
    }

    /// Where the file's offsets end, by its headers alone. `None` if one of them is unusable.
    pub fn end_offset(mut self) -> io::Result<Option<Offset>> {
        while let Some(header) = self.header_at(0)? {
            let Ok(header) = header else { return Ok(None) };
            self.advance(header.len, header.next_offset());
        }
        Ok(Some(self.next_offset))
    }

    /// The header `skip` bytes after the current position. `None` at the end of the file, or where
    /// the zeros of `log.preallocate` begin.
    fn header_at(&mut self, skip: usize) -> io::Result<Option<Result<BatchHeader, Malformed>>> {
        self.fill(skip + HEADER_LEN)?;
        let bytes = self.buffer.get(skip..).unwrap_or_default();
        Ok((!is_blank(bytes)).then(|| BatchHeader::parse(bytes)))
    }

    fn fill(&mut self, len: usize) -> io::Result<()> {
        if self.buffer.len() < len {
            self.buffer = self.file.read_at(self.position, READ_LEN.max(len + HEADER_LEN))?;
        }
        Ok(())
    }
}

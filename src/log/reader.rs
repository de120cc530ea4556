//! Walks the batches of a `.log` file, trusting neither its indexes nor its lengths.

use std::fmt;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use super::ReadAt;
use crate::format::{Batch, BatchHeader, HEADER_LEN, Malformed, Offset, Position};

const READ_LEN: usize = 1 << 20;

/// A batch that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadBatch {
    pub position: Position,
    /// The offsets it should hold. They end at `Offset::MAX` if nothing after it can be found.
    pub offsets: Range<Offset>,
    pub cause: Malformed,
}

impl fmt::Display for BadBatch {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the batch at byte {} (offsets {} ", self.position, self.offsets.start)?;
        match self.offsets.end {
            Offset::MAX => write!(out, "and later")?,
            end => write!(out, "to {}", end + -1)?,
        }
        write!(out, ") is unusable: {}", self.cause)
    }
}

#[derive(Debug)]
pub enum Step {
    /// A batch that passed its checks.
    Good(Batch),
    Bad(BadBatch),
    End,
}

pub struct BatchReader {
    file: Arc<dyn ReadAt>,
    /// Where `buffer` starts in the file.
    position: Position,
    buffer: Bytes,
    /// No later batch may start below this.
    next_offset: Offset,
    lost: bool,
}

impl BatchReader {
    /// Starts at a batch boundary, where offsets are at least `next_offset`.
    pub fn new(file: Arc<dyn ReadAt>, position: Position, next_offset: Offset) -> Self {
        Self { file, position, buffer: Bytes::new(), next_offset, lost: false }
    }

    /// Where the next batch starts, and the end of the one before it.
    pub fn place(&self) -> (Position, Offset) {
        (self.position, self.next_offset)
    }

    pub fn step(&mut self) -> io::Result<Step> {
        let (position, expected) = self.place();
        let header = match self.header_at(0)? {
            Some(Ok(header)) if !self.lost => header,
            Some(Err(cause)) if !self.lost => return Ok(self.give_up(cause)),
            _ => return Ok(Step::End),
        };
        self.fill(header.len)?;
        if self.buffer.len() < header.len {
            return Ok(self.give_up(Malformed::Truncated));
        }
        let batch = Batch { header, bytes: self.buffer.slice(..header.len) };
        let mut verdict = batch.check_crc();
        if verdict.is_ok() && header.base_offset == expected {
            return Ok(self.accept(batch));
        }
        // The CRC leaves out the base offset, so the neighbours must vouch for a jump.
        let following = self.header_at(header.len)?.and_then(Result::ok);
        let overlaps = following.is_some_and(|next| next.base_offset < header.next_offset());
        if header.base_offset < expected || overlaps {
            verdict = verdict.and(Err(Malformed::invalid("its base offset is out of order")));
        }
        Ok(match (verdict, following) {
            (Ok(()), _) => self.accept(batch),
            (Err(cause), Some(next)) if next.base_offset > expected => {
                self.advance(header.len, next.base_offset);
                Step::Bad(BadBatch { position, offsets: expected..next.base_offset, cause })
            }
            (Err(cause), _) => self.give_up(cause),
        })
    }

    fn accept(&mut self, batch: Batch) -> Step {
        self.advance(batch.header.len, batch.header.next_offset());
        Step::Good(batch)
    }

    fn advance(&mut self, len: usize, next_offset: Offset) {
        self.buffer.advance(len.min(self.buffer.len()));
        (self.position, self.next_offset) = (self.position + len as u64, next_offset);
    }

    fn give_up(&mut self, cause: Malformed) -> Step {
        self.lost = true;
        let offsets = self.next_offset..Offset::MAX;
        Step::Bad(BadBatch { position: self.position, offsets, cause })
    }

    /// `None` at the end of the file, or of the zeros that `preallocate` pads it with.
    fn header_at(&mut self, skip: usize) -> io::Result<Option<Result<BatchHeader, Malformed>>> {
        self.fill(skip + HEADER_LEN)?;
        let bytes = self.buffer.get(skip..).unwrap_or_default();
        let blank = bytes.iter().take(HEADER_LEN).all(|&byte| byte == 0);
        Ok((!blank).then(|| BatchHeader::parse(bytes)))
    }

    fn fill(&mut self, len: usize) -> io::Result<()> {
        if self.buffer.len() < len {
            self.buffer = self.file.read_at(self.position, READ_LEN.max(len + HEADER_LEN))?;
        }
        Ok(())
    }
}

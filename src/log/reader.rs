//! Walks the batches of a `.log` file, trusting neither its indexes nor its lengths.

use std::fmt;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use crate::base::{Position, ReadAt, keep_as_source};
use crate::format::{
    Batch, BatchHeader, HEADER_LEN, Malformed, Offset, old_message, old_message_is_sound,
};

const READ_LEN: usize = 1 << 20;
/// A record can hold a whole batch as its value. So after damage, a batch counts only if this many
/// follow it in order, or the file ends right after them.
const WITNESSES: usize = 8;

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

#[derive(Debug)]
pub enum ReadStep {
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
    /// Whether zeros are damage. Otherwise they are the padding of `log.preallocate`.
    closed: bool,
}

pub(super) fn is_blank(bytes: &[u8]) -> bool {
    bytes.iter().take(HEADER_LEN).all(|&byte| byte == 0)
}

impl BatchReader {
    /// Starts at a batch boundary, where offsets are at least `next_offset`.
    pub fn new(file: Arc<dyn ReadAt>, position: Position, next_offset: Offset) -> Self {
        Self { file, position, buffer: Bytes::new(), next_offset, lost: false, closed: false }
    }

    /// Kafka trims a segment when it closes it.
    pub fn closed(self, closed: bool) -> Self {
        Self { closed, ..self }
    }

    /// Where the next batch starts, and the end of the one before it.
    pub fn place(&self) -> (Position, Offset) {
        (self.position, self.next_offset)
    }

    pub fn step(&mut self) -> io::Result<ReadStep> {
        let (position, expected) = self.place();
        let header = match self.header_at(0)? {
            Some(Ok(header)) if !self.lost => header,
            Some(Err(Malformed::LegacyMagic(magic))) if !self.lost => return self.skip_old(magic),
            Some(Err(cause)) if !self.lost => return self.skip_damage(cause),
            None if self.closed && !self.lost && !self.buffer.is_empty() => {
                return self.skip_damage(Malformed::invalid("it is blank"));
            }
            _ => return Ok(ReadStep::End),
        };
        self.fill(header.len)?;
        if self.buffer.len() < header.len {
            return self.skip_damage(Malformed::Truncated);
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
        (self.position, self.next_offset) = (self.position + len as u64, next_offset);
    }

    /// Passes a run of messages with magic 0 or 1.
    fn skip_old(&mut self, magic: u8) -> io::Result<ReadStep> {
        let (position, start) = self.place();
        self.fill(HEADER_LEN)?;
        while let Some((len, last)) = old_message(&self.buffer) {
            self.fill(len)?;
            if last < self.next_offset || !self.buffer.get(..len).is_some_and(old_message_is_sound)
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

    /// Searches for the next batch, where no length leads to it.
    fn skip_damage(&mut self, cause: Malformed) -> io::Result<ReadStep> {
        let (position, start) = self.place();
        let mut from = position + 1;
        loop {
            let window = self.file.read_at(from, READ_LEN + HEADER_LEN)?;
            for (nth, bytes) in window.windows(HEADER_LEN).take(READ_LEN).enumerate() {
                let header = Some(bytes).filter(|it| it[16] == 2).map(BatchHeader::parse);
                if let Some(Ok(header)) = header
                    && header.base_offset > start
                    && self.begins_a_run(from + nth as u64, header)?
                {
                    (self.position, self.next_offset) = (from + nth as u64, header.base_offset);
                    self.buffer.clear();
                    return Ok(ReadStep::Bad(BadBatch {
                        position,
                        offsets: start..header.base_offset,
                        cause,
                    }));
                }
            }
            if window.len() < READ_LEN + HEADER_LEN {
                self.lost = true;
                return Ok(ReadStep::Bad(BadBatch {
                    position,
                    offsets: start..Offset::MAX,
                    cause,
                }));
            }
            from = from + READ_LEN as u64;
        }
    }

    fn begins_a_run(&self, position: Position, first: BatchHeader) -> io::Result<bool> {
        let (mut at, mut last) = (position, first);
        for _ in 0..WITNESSES {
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

    /// `None` at the end of the file, or of the zeros that `preallocate` pads it with.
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

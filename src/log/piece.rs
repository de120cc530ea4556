//! Runs of whole batches that can go from a file to a socket without passing through this process.

use std::fs::File;
use std::io::{self, IoSliceMut, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use rustix::io::{Errno, ReadWriteFlags, preadv2};

use crate::base::{Position, blocking};
use crate::format::index::SparseIndexes;
use crate::format::{BatchHeader, HEADER_LEN, Offset};

/// Enough for all the headers between two entries of a sparse index.
const WINDOW: usize = 4096 + 2 * HEADER_LEN;
/// Less is copied, which is as fast and holds no file open.
pub const WORTH_SENDING: u64 = 32 << 10;

#[derive(Clone, Debug)]
pub enum RecordBytes {
    Memory(Bytes),
    File(Arc<File>, Range<u64>),
}

impl From<Bytes> for RecordBytes {
    fn from(bytes: Bytes) -> Self {
        Self::Memory(bytes)
    }
}

/// Where a search for batches can begin. They come from an index, which its owner may have locked.
#[derive(Clone, Copy)]
pub struct SeekHints {
    first: Position,
    last: Position,
}

impl SeekHints {
    pub fn new(index: &SparseIndexes, offsets: &Range<Offset>, max_bytes: u64) -> Self {
        let first = index.position_of(offsets.start);
        Self {
            first,
            last: index.position_of(offsets.end + -1).min(index.boundary_by(first + max_bytes)),
        }
    }
}

pub struct SelectedBatches {
    pub piece: RecordBytes,
    /// No batch that was left out has an offset below this.
    pub next_offset: Offset,
    /// Whether a limit ended it, and not the end of the data.
    pub limited: bool,
}

/// Reads as much as the page cache has.
fn read_resident(file: &File, position: u64, into: &mut [u8]) -> Result<usize, Errno> {
    preadv2(file, &mut [IoSliceMut::new(into)], position, ReadWriteFlags::NOWAIT)
}

impl RecordBytes {
    pub fn len(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File(_, range) => range.end - range.start,
        }
    }

    pub fn slice(&self, part: Range<u64>) -> Self {
        let (start, end) = (part.start.min(self.len()), part.end.min(self.len()));
        match self {
            Self::Memory(bytes) => Self::Memory(bytes.slice(start as usize..end as usize)),
            Self::File(file, range) => {
                Self::File(file.clone(), range.start + start..range.start + end)
            }
        }
    }

    /// Whether it would have to come from a disk, going by its last byte. Some filesystems do not
    /// tell.
    pub fn is_known_cold(&self) -> bool {
        let Self::File(file, range) = self else { return false };
        read_resident(file, range.end.saturating_sub(1), &mut [0]) == Err(Errno::AGAIN)
    }

    /// Fills `into` with its bytes from `at` on.
    pub fn read_into(&self, at: u64, into: &mut [u8]) -> io::Result<()> {
        let (file, position) = match self.slice(at..at + into.len() as u64) {
            part if part.len() < into.len() as u64 => {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            Self::Memory(bytes) => return (&bytes[..]).read_exact(into),
            Self::File(file, range) => (file, range.start),
        };
        // Leaving the runtime's thread costs more than a read from the page cache.
        match read_resident(&file, position, into) {
            Ok(read) if read == into.len() => Ok(()),
            Err(Errno::OPNOTSUPP) if into.len() <= WINDOW => file.read_exact_at(into, position),
            _ => blocking(|| file.read_exact_at(into, position)),
        }
    }

    pub fn load(&self) -> io::Result<Bytes> {
        if let Self::Memory(bytes) = self {
            return Ok(bytes.clone());
        }
        let mut bytes = vec![0; self.len() as usize];
        self.read_into(0, &mut bytes).map(|()| bytes.into())
    }

    /// The batches that overlap `offsets` and fit in `max_bytes`, found by reading a few headers.
    pub fn cut(
        &self,
        hints: SeekHints,
        offsets: &Range<Offset>,
        max_bytes: u64,
        at_least_one: bool,
    ) -> io::Result<SelectedBatches> {
        let mut window = (0, Bytes::new());
        let mut header_at = |at: u64| {
            if at >= self.len() {
                return Ok(None);
            }
            if at + HEADER_LEN as u64 > window.0 + window.1.len() as u64 {
                window = (at, self.slice(at..at + WINDOW as u64).load()?);
            }
            let header = BatchHeader::parse(&window.1[(at - window.0) as usize..]);
            header.map(Some).map_err(|cause| {
                io::Error::new(
                    io::ErrorKind::InvalidData,
                    format!("the batch at byte {at} is unusable: {cause}"),
                )
            })
        };
        let mut start = hints.first.0;
        while let Some(passed) =
            header_at(start)?.filter(|header| header.next_offset() <= offsets.start)
        {
            start += passed.len as u64;
        }
        let (mut end, mut next_offset, mut limited) =
            (start.max(hints.last.0), offsets.start, false);
        while let Some(header) = header_at(end)? {
            let fits =
                end + header.len as u64 - start <= max_bytes || (at_least_one && end == start);
            if !fits || header.base_offset >= offsets.end {
                (next_offset, limited) =
                    (next_offset.max(header.base_offset.min(offsets.end)), true);
                break;
            }
            (end, next_offset) = (end + header.len as u64, header.next_offset());
        }
        if end > self.len() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let piece = self.slice(start..end);
        Ok(SelectedBatches {
            piece: if piece.len() < WORTH_SENDING { piece.load()?.into() } else { piece },
            next_offset,
            limited,
        })
    }
}

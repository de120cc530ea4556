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
const HEADER_WINDOW_LEN: usize = 4096 + 2 * HEADER_LEN;
/// The fewest bytes to send straight from a file. Fewer are copied into memory, which is as fast
/// and holds no file open.
pub const MIN_SENDFILE_BYTES: u64 = 32 << 10;

/// Encoded batches, in memory or in an open file.
#[derive(Clone, Debug)]
pub enum RecordBytes {
    Memory(Bytes),
    File(FileBytes),
}

/// How batches lie in a file: in blocks of one length, with other bytes in between.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    pub first: Position,
    pub len: u64,
    pub gap: u64,
}

impl Blocks {
    pub fn unbroken(first: Position) -> Self {
        Self { first, len: u64::MAX, gap: 0 }
    }

    /// Where in the file byte `at` of the batches is.
    pub fn position_of(&self, at: u64) -> Position {
        self.first + (at + at / self.len * self.gap)
    }
}

#[derive(Clone, Debug)]
pub struct FileBytes {
    pub file: Arc<File>,
    blocks: Blocks,
    /// Counts the bytes of the blocks, and not of the gaps.
    range: Range<u64>,
}

impl FileBytes {
    /// The ranges of the file that hold the bytes, in order.
    pub fn extents(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let blocks = self.blocks;
        let mut rest = self.range.clone();
        std::iter::from_fn(move || {
            let len = (rest.end - rest.start).min(blocks.len - rest.start % blocks.len);
            let start = blocks.position_of(rest.start).0;
            rest.start += len;
            (len > 0).then_some(start..start + len)
        })
    }
}

impl From<Bytes> for RecordBytes {
    fn from(bytes: Bytes) -> Self {
        Self::Memory(bytes)
    }
}

/// Positions from a sparse index, where `RecordBytes::cut` starts to read headers. They are looked
/// up beforehand, so that a lock on the index need not be held during the reads.
#[derive(Clone, Copy)]
pub struct SeekHints {
    /// A batch boundary at or before the first wanted batch.
    first: Position,
    /// A batch boundary at or before the last batch that is wanted and fits.
    last: Position,
}

impl SeekHints {
    pub fn new(index: &SparseIndexes, offsets: &Range<Offset>, max_bytes: u64) -> Self {
        let first = index.position_of(offsets.start);
        Self {
            first,
            last: index
                .position_of(offsets.end + -1)
                .min(index.boundary_at_or_before(first + max_bytes)),
        }
    }
}

/// The result of `RecordBytes::cut`.
pub struct SelectedBatches {
    pub piece: RecordBytes,
    /// Where the next read should start. No batch after the selected ones has an offset below this.
    pub next_offset: Offset,
    /// Whether the selection stopped at the byte limit or the end offset, and not at the end of the
    /// data.
    pub limited: bool,
}

/// Reads as much as the page cache has, without waiting for the disk.
fn read_from_page_cache(file: &File, position: u64, into: &mut [u8]) -> Result<usize, Errno> {
    preadv2(file, &mut [IoSliceMut::new(into)], position, ReadWriteFlags::NOWAIT)
}

fn read_exact_at(file: &File, position: u64, into: &mut [u8]) -> io::Result<()> {
    // Leaving the runtime's thread costs more than a read from the page cache.
    match read_from_page_cache(file, position, into) {
        Ok(read) if read == into.len() => Ok(()),
        Err(Errno::OPNOTSUPP) if into.len() <= HEADER_WINDOW_LEN => {
            file.read_exact_at(into, position)
        }
        _ => blocking(|| file.read_exact_at(into, position)),
    }
}

impl RecordBytes {
    /// The first `len` bytes of a file.
    pub fn in_file(file: Arc<File>, len: u64) -> Self {
        Self::in_blocks(file, Blocks::unbroken(Position(0)), len)
    }

    pub fn in_blocks(file: Arc<File>, blocks: Blocks, len: u64) -> Self {
        Self::File(FileBytes { file, blocks, range: 0..len })
    }

    pub fn len(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File(FileBytes { range, .. }) => range.end - range.start,
        }
    }

    pub fn slice(&self, part: Range<u64>) -> Self {
        let start = part.start.min(self.len());
        let end = part.end.min(self.len());
        match self {
            Self::Memory(bytes) => Self::Memory(bytes.slice(start as usize..end as usize)),
            Self::File(whole) => {
                let range = whole.range.start + start..whole.range.start + end;
                Self::File(FileBytes { range, ..whole.clone() })
            }
        }
    }

    /// Whether the last byte is known not to be in the page cache, so that a read would wait for
    /// the disk. False on filesystems that cannot tell.
    pub fn is_known_cold(&self) -> bool {
        let Self::File(FileBytes { file, blocks, range }) = self else { return false };
        let last = blocks.position_of(range.end.saturating_sub(1));
        read_from_page_cache(file, last.0, &mut [0]) == Err(Errno::AGAIN)
    }

    /// Fills `into` with the bytes that start at `at`.
    pub fn read_into(&self, at: u64, mut into: &mut [u8]) -> io::Result<()> {
        match self.slice(at..at + into.len() as u64) {
            part if part.len() < into.len() as u64 => Err(io::ErrorKind::UnexpectedEof.into()),
            Self::Memory(bytes) => (&bytes[..]).read_exact(into),
            Self::File(part) => part.extents().try_for_each(|extent| {
                let into = into.split_off_mut(..(extent.end - extent.start) as usize);
                read_exact_at(&part.file, extent.start, into.unwrap_or_default())
            }),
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
        let mut window_start = 0;
        let mut window = Bytes::new();
        let mut header_at = |at: u64| {
            if at >= self.len() {
                return Ok(None);
            }
            if at + HEADER_LEN as u64 > window_start + window.len() as u64 {
                window = self.slice(at..at + HEADER_WINDOW_LEN as u64).load()?;
                window_start = at;
            }
            let header = BatchHeader::parse(&window[(at - window_start) as usize..]);
            header.map(Some).map_err(|cause| {
                io::Error::new(
                    io::ErrorKind::InvalidData,
                    format!("the batch at byte {at} is unusable: {cause}"),
                )
            })
        };
        let mut start = hints.first.0;
        while let Some(skipped) =
            header_at(start)?.filter(|header| header.next_offset() <= offsets.start)
        {
            start += skipped.len as u64;
        }
        let mut end = start.max(hints.last.0);
        let mut next_offset = offsets.start;
        let mut limited = false;
        while let Some(header) = header_at(end)? {
            let fits =
                end + header.len as u64 - start <= max_bytes || (at_least_one && end == start);
            if !fits || header.base_offset >= offsets.end {
                next_offset = next_offset.max(header.base_offset.min(offsets.end));
                limited = true;
                break;
            }
            end += header.len as u64;
            next_offset = header.next_offset();
        }
        if end > self.len() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let selected = self.slice(start..end);
        Ok(SelectedBatches {
            piece: if selected.len() < MIN_SENDFILE_BYTES {
                selected.load()?.into()
            } else {
                selected
            },
            next_offset,
            limited,
        })
    }
}

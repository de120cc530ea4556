//! Decides when a chunk in a file must be checked against its CRC, and checks it.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crc_fast::{CrcAlgorithm, Digest};
use tokio::time::Instant;

use super::Cached;
use crate::archive::segment_index::Chunk;
use crate::format::index::SparseIndexes;
use crate::format::{BatchHeader, HEADER_LEN, Malformed, Offset, Position};
use crate::log::Piece;

const CHECK_INTERVAL: Duration = Duration::from_secs(600);
/// Small enough to stay in a core's own cache between the read and the CRC.
const WINDOW_LEN: usize = 128 << 10;

thread_local! {
    static WINDOW: RefCell<Vec<u8>> = RefCell::new(vec![0; WINDOW_LEN]);
}

#[derive(Clone)]
pub struct Checked {
    index: Arc<SparseIndexes>,
    modified: SystemTime,
    at: Instant,
}

impl Checked {
    pub fn now(chunk: &Cached, modified: SystemTime) -> Self {
        Self { index: chunk.index.clone(), modified, at: Instant::now() }
    }
}

/// The chunk at `position` of a file, and a new record of its check if it needed one.
pub fn open_checked(
    path: &Path,
    position: Position,
    chunk: &Chunk,
    known: Option<Checked>,
) -> io::Result<(Cached, Option<Checked>)> {
    let (file, end) = (File::open(path)?, position.0 + chunk.len);
    let (meta, piece) = (file.metadata()?, Piece::File(Arc::new(file), position.0..end));
    let modified = meta.modified()?;
    // An earlier check says nothing of bytes that have to come from the disk again.
    let sound = |known: &Checked| {
        known.modified == modified
            && meta.len() >= end
            && known.at.elapsed() < CHECK_INTERVAL
            && !piece.is_known_cold()
    };
    if let Some(Checked { index, .. }) = known.filter(sound) {
        return Ok((Cached { piece, index }, None));
    }
    let index = WINDOW.with_borrow_mut(|window| check(&piece, chunk.crc, window))?;
    let cached = Cached { piece, index: Arc::new(index) };
    let checked = Checked::now(&cached, modified);
    Ok((cached, Some(checked)))
}

/// Reads the piece through, and indexes its batches on the way.
fn check(piece: &Piece, crc: u32, window: &mut [u8]) -> io::Result<SparseIndexes> {
    let (mut index, mut digest) =
        (SparseIndexes::new(Offset::ZERO), Digest::new(CrcAlgorithm::Crc32Iscsi));
    let (mut start, mut batch_at, len) = (0, 0, piece.len() as usize);
    while start < len {
        let mut end = len.min(start + window.len());
        piece.read_into(start as u64, &mut window[..end - start])?;
        while batch_at < end {
            if batch_at + HEADER_LEN > end && end < len {
                // The next window begins with this header.
                end = batch_at;
                break;
            }
            let header = BatchHeader::parse(&window[batch_at - start..end - start]);
            let header = header.map_err(io::Error::other)?;
            index.append(&header);
            batch_at += header.len;
        }
        digest.update(&window[..end - start]);
        start = end;
    }
    if digest.finalize() != u64::from(crc) {
        return Err(io::Error::other(Malformed::Checksum));
    }
    if batch_at == len { Ok(index) } else { Err(io::Error::other(Malformed::Truncated)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::crc32c;
    use crate::testing::batches::sized;

    #[test]
    fn any_window_gives_the_same_index_and_notices_any_flipped_or_missing_byte() {
        let each = (0..9).map(|offset| sized(offset, [1, 5000, 70][offset as usize % 3]).bytes);
        let bytes = each.collect::<Vec<_>>().concat();
        let (crc, whole) = (crc32c(&bytes), Cached::new(bytes.clone().into()).unwrap());
        let run = |bytes: &[u8], crc, window| {
            check(&Piece::Memory(bytes.to_vec().into()), crc, &mut vec![0; window])
        };
        let positions = |index: &SparseIndexes| {
            (0..9).map(|offset| index.position_of(Offset(offset))).collect::<Vec<_>>()
        };
        for window in (HEADER_LEN..300).chain([WINDOW_LEN]) {
            assert_eq!(positions(&run(&bytes, crc, window).unwrap()), positions(&whole.index));
        }
        for at in (0..200).chain([bytes.len() - 1]) {
            let (mut flipped, short) = (bytes.clone(), &bytes[..bytes.len() - 1 - at % 100]);
            flipped[at] ^= 0x40;
            assert!(run(&flipped, crc, 100).is_err(), "byte {at}");
            assert!(run(short, crc32c(short), 100).is_err(), "{} bytes", short.len());
        }
    }
}

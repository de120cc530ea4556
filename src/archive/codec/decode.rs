//! Turns a piece's stored bytes back into its contents, and checks them.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};
use zstd::zstd_safe::DCtx;

use super::piece::Section;
use super::{Form, Piece};
use crate::archive::encryption::SegmentCipher;
use crate::format::index::SparseIndexes;
use crate::format::{BatchHeader, HEADER_LEN, Malformed, Offset, crc32c};
use crate::log::RecordBytes;

/// A file is checked this much at a time: little enough to stay in the CPU's cache between the read
/// and the CRC.
pub(super) const WINDOW_LEN: usize = 128 << 10;

thread_local! {
    static WINDOW: RefCell<Vec<u8>> = RefCell::new(vec![0; WINDOW_LEN]);
    static ZSTD: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
}

/// Takes one piece's bytes as they arrive, and copies its payload only once.
pub struct PieceDecoder {
    piece: Piece,
    /// What has yet to arrive.
    awaited: VecDeque<Section>,
    payload: Vec<u8>,
    has_wrong_framing: bool,
}

impl PieceDecoder {
    /// `piece` must be possible. It then needs at most its `len` and its `stored_len` in memory.
    pub fn new(piece: Piece) -> Self {
        Self {
            awaited: piece.sections().into(),
            payload: Vec::with_capacity(piece.payload_len()),
            has_wrong_framing: false,
            piece,
        }
    }

    /// A decoder that has been given `stored`.
    pub fn with_bytes(piece: Piece, mut stored: &[u8]) -> Self {
        let mut decoder = Self::new(piece);
        decoder.take_from(&mut stored);
        decoder
    }

    /// Takes as much from the front of `received` as belongs to this piece. Returns true once the
    /// piece is complete.
    pub fn take_from(&mut self, received: &mut &[u8]) -> bool {
        let mut take =
            |len: usize| received.split_off(..len.min(received.len())).unwrap_or_default();
        while let Some(section) = self.awaited.front_mut() {
            let framing = take(section.framing.len());
            self.has_wrong_framing |= !section.framing.starts_with(framing);
            section.framing.drain(..framing.len());
            let payload = take(section.payload_len);
            self.payload.extend_from_slice(payload);
            section.payload_len -= payload.len();
            if !section.framing.is_empty() || section.payload_len > 0 {
                return false;
            }
            self.awaited.pop_front();
        }
        true
    }

    /// Returns the contents. Fails if any of the piece is damaged or missing. An encrypted piece
    /// needs its segment's `cipher`.
    pub fn finish(self, cipher: Option<&SegmentCipher>) -> Result<Bytes, Malformed> {
        if !self.awaited.is_empty() {
            return Err(Malformed::Truncated);
        }
        if self.has_wrong_framing {
            return Err(Malformed::Checksum);
        }
        self.finish_ignoring_framing(cipher)
    }

    /// Like `finish`, for `repair`: the contents are sound if the payload is.
    pub fn finish_ignoring_framing(
        self,
        cipher: Option<&SegmentCipher>,
    ) -> Result<Bytes, Malformed> {
        let Self { piece, payload, .. } = self;
        let mut contents = match (piece.key, cipher) {
            (None, None) => payload.into(),
            (Some(_), Some(cipher)) => cipher.decrypt(&piece.header(), payload)?,
            _ => return Err(Malformed::invalid("a piece is not encrypted as its segment is")),
        };
        if piece.form == Form::Compressed {
            contents = decompress(&contents, piece.len as usize)?;
        }
        // The cipher has already authenticated an encrypted piece.
        let is_sound = contents.len() as u64 == piece.len
            && (piece.key.is_some() || crc32c(&contents) == piece.crc);
        if is_sound { Ok(contents) } else { Err(Malformed::Checksum) }
    }

    /// The batches that have arrived, unchecked. `None` unless they are stored as they are, since
    /// damage to other forms can spread to any of the chunk's bytes.
    pub fn unchecked_batches(self) -> Option<Bytes> {
        self.piece.blocks().map(|_| self.payload.into())
    }
}

/// zstd decodes straight into the buffer, which never grows. So whatever a frame claims, it cannot
/// take more than `len` bytes.
fn decompress(frame: &[u8], len: usize) -> Result<Bytes, Malformed> {
    let mut contents = Vec::with_capacity(len);
    match ZSTD.with_borrow_mut(|zstd| zstd.decompress(&mut contents, frame)) {
        Ok(_) => Ok(contents.into()),
        Err(_) => Err(Malformed::invalid("a chunk does not decompress to its stated size")),
    }
}

/// Checks a chunk whose batches lie in a local file, so that they can be sent from there without a
/// copy. Returns an index of the batches.
pub fn check_in_place(batches: &RecordBytes, crc: u32) -> io::Result<SparseIndexes> {
    WINDOW.with_borrow_mut(|window| check_and_index(batches, crc, window))
}

/// Checks `stored` against `crc` one window at a time, and indexes its batches on the way.
pub(super) fn check_and_index(
    stored: &RecordBytes,
    crc: u32,
    window: &mut [u8],
) -> io::Result<SparseIndexes> {
    let mut index = SparseIndexes::new(Offset::ZERO);
    let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
    let len = stored.len() as usize;
    let mut start = 0;
    let mut next_batch_position = 0;
    while start < len {
        let mut end = len.min(start + window.len());
        stored.read_into(start as u64, &mut window[..end - start])?;
        while next_batch_position < end {
            if next_batch_position + HEADER_LEN > end && end < len {
                // The next window begins with this header.
                end = next_batch_position;
                break;
            }
            let header = BatchHeader::parse(&window[next_batch_position - start..end - start]);
            let header = header.map_err(io::Error::other)?;
            index.append(&header);
            next_batch_position += header.len;
        }
        digest.update(&window[..end - start]);
        start = end;
    }
    if digest.finalize() != u64::from(crc) {
        return Err(io::Error::other(Malformed::Checksum));
    }
    if next_batch_position == len { Ok(index) } else { Err(io::Error::other(Malformed::Truncated)) }
}

//! The layout of one piece of a segment's object. Each piece begins with this header:
//!
//! ```text
//! 5A 2A 4D 18, 2E 00 00 00    a frame that zstd skips, of 46 more bytes
//! "FLSG", u8 version, u8 form
//! u64 data key id             0 unless the piece is encrypted
//! u64 position, u32 length    of the whole piece in the object
//! u64 position, u32 length    of its contents in Kafka's file
//! u32 CRC-32C of its contents 0 if it is encrypted
//! u32 CRC-32C of all the above
//! ```
//!
//! An object in clear is a series of zstd frames, so that `zstd -d` turns it into Kafka's file. A
//! plain chunk is therefore a frame of uncompressed blocks, and the index is in a skipped frame.
//!
//! The index's header is repeated after the index. So the object's last bytes lead to it.

use bytes::{Buf, BufMut};

use crate::archive::bucket::MAX_METADATA_LEN;
use crate::archive::encryption::{ENCRYPTION_OVERHEAD, KeyId};
use crate::base::{Error, Position, Result};
use crate::format::{FileKind, MAX_BATCH_LEN, Malformed, crc32c};
use crate::log::Blocks;

pub const HEADER_LEN: usize = 54;
/// The version of this layout. The cipher covers it, so these pieces keep it in any later release.
const VERSION: u8 = 2;
/// The bytes that every header begins with.
pub const MAGIC: &[u8] = b"\x5a\x2a\x4d\x18\x2e\0\0\0FLSG";
const SKIPPED_FRAME_MAGIC: &[u8] = MAGIC.split_at(4).0;
/// Begins a zstd frame that has a window of one block, and states its length in four more bytes.
const PLAIN_FRAME_START: &[u8] = b"\x28\xb5\x2f\xfd\x80\x38";
/// The longest block that zstd allows.
const BLOCK_LEN: u64 = 128 << 10;
const BLOCK_HEADER_LEN: usize = 3;

/// What a piece holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// A chunk of format 1, which has no header.
    Bare = 0,
    Plain = 1,
    Compressed = 2,
    Index = 3,
}

impl Form {
    pub fn from_id(id: u8) -> Result<Self, Malformed> {
        let known = [Self::Plain, Self::Compressed, Self::Index];
        let found = known.into_iter().find(|form| *form as u8 == id);
        found.ok_or_else(|| Malformed::invalid("a piece has an unknown form"))
    }
}

/// What a piece's header says, or what the index says that it must.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub form: Form,
    pub key: Option<KeyId>,
    pub stored_position: Position,
    pub stored_len: u64,
    /// For the index, this is the length of Kafka's file.
    pub position: Position,
    pub len: u64,
    /// Of the contents. It is not stored for an encrypted piece, where it would help to guess them.
    pub crc: u32,
}

/// Bytes that follow from a piece's header alone, and how much of its payload comes after them.
pub struct Section {
    pub framing: Vec<u8>,
    pub payload_len: usize,
}

impl Piece {
    pub fn header(&self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        out.put_u8(VERSION);
        out.put_u8(self.form as u8);
        out.put_u64(self.key.map_or(0, |key| key.0));
        out.put_u64(self.stored_position.0);
        out.put_u32(self.stored_len as u32);
        out.put_u64(self.position.0);
        out.put_u32(self.len as u32);
        out.put_u32(if self.key.is_some() { 0 } else { self.crc });
        out.put_u32(crc32c(&out));
        out
    }

    /// Reads the header that `bytes` begin with.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let no_header = || Error::damaged("a piece has no header");
        let header = bytes.get(..HEADER_LEN).ok_or_else(no_header)?;
        let (covered, crc) = header.split_last_chunk().ok_or_else(no_header)?;
        let mut fields = covered.strip_prefix(MAGIC).ok_or_else(no_header)?;
        if crc32c(covered) != u32::from_be_bytes(*crc) {
            return Err(Error::damaged("a piece's header fails its checksum"));
        }
        FileKind::SEGMENT.check(fields.get_u8().into())?;
        let piece = Self {
            form: Form::from_id(fields.get_u8()).map_err(Error::damaged)?,
            key: Some(KeyId(fields.get_u64())).filter(|key| key.0 != 0),
            stored_position: Position(fields.get_u64()),
            stored_len: fields.get_u32().into(),
            position: Position(fields.get_u64()),
            len: fields.get_u32().into(),
            crc: fields.get_u32(),
        };
        let is_possible = piece.is_possible();
        is_possible.then_some(piece).ok_or_else(|| Error::damaged("a piece's header is impossible"))
    }

    /// Whether the lengths agree with each other, and are within the limits on memory.
    pub fn is_possible(&self) -> bool {
        let limit = if self.form == Form::Index { MAX_METADATA_LEN } else { MAX_BATCH_LEN as u64 };
        let is_in_range = |position: Position| position.0 <= i64::MAX as u64;
        if !(1..=limit).contains(&self.len)
            || !is_in_range(self.position)
            || !is_in_range(self.stored_position)
        {
            return false;
        }
        match self.form {
            Form::Compressed => {
                (self.stored_len_for(1)..=self.stored_len_for(self.len)).contains(&self.stored_len)
            }
            _ => self.stored_len == self.stored_len_for(self.len),
        }
    }

    /// The length of the whole piece, if its contents take `len` bytes after any compression.
    pub fn stored_len_for(&self, len: u64) -> u64 {
        len + self.framing_len() + if self.key.is_some() { ENCRYPTION_OVERHEAD } else { 0 }
    }

    fn framing_len(&self) -> u64 {
        self.sections_for(0).iter().map(|section| section.framing.len() as u64).sum()
    }

    /// The length of the contents as they are stored, without the framing.
    pub fn payload_len(&self) -> usize {
        self.stored_len.saturating_sub(self.framing_len()) as usize
    }

    /// The whole piece, in order.
    pub fn sections(&self) -> Vec<Section> {
        self.sections_for(self.payload_len())
    }

    fn sections_for(&self, payload_len: usize) -> Vec<Section> {
        let repeated_header = || Section { framing: self.header(), payload_len: 0 };
        match (self.form, self.key) {
            (Form::Bare, _) => vec![Section { framing: Vec::new(), payload_len }],
            (Form::Plain, None) => self.plain_frame(),
            (Form::Index, None) => {
                let frame_len = (payload_len as u32).to_le_bytes();
                let framing = [&self.header(), SKIPPED_FRAME_MAGIC, &frame_len].concat();
                vec![Section { framing, payload_len }, repeated_header()]
            }
            (Form::Index, Some(_)) => {
                vec![Section { framing: self.header(), payload_len }, repeated_header()]
            }
            (Form::Compressed, _) | (Form::Plain, Some(_)) => {
                vec![Section { framing: self.header(), payload_len }]
            }
        }
    }

    fn plain_frame(&self) -> Vec<Section> {
        let mut framing =
            [&self.header(), PLAIN_FRAME_START, &(self.len as u32).to_le_bytes()].concat();
        let blocks = (0..self.len).step_by(BLOCK_LEN as usize).map(|start| {
            let len = BLOCK_LEN.min(self.len - start);
            let is_last = start + len == self.len;
            framing.put_uint_le(len << 3 | u64::from(is_last), BLOCK_HEADER_LEN);
            Section { framing: std::mem::take(&mut framing), payload_len: len as usize }
        });
        blocks.collect()
    }

    /// Where the batches lie in the object. `None` unless they are stored as they are.
    pub fn blocks(&self) -> Option<Blocks> {
        const FIRST_BLOCK: usize = HEADER_LEN + PLAIN_FRAME_START.len() + 4 + BLOCK_HEADER_LEN;
        match (self.form, self.key) {
            (Form::Bare, _) => Some(Blocks::unbroken(self.stored_position)),
            (Form::Plain, None) => Some(Blocks {
                first: self.stored_position + FIRST_BLOCK as u64,
                len: BLOCK_LEN,
                gap: BLOCK_HEADER_LEN as u64,
            }),
            _ => None,
        }
    }
}

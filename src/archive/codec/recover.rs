//! Reads an object of format 2 by its pieces' headers, for `dump` and for a lost index.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::piece::{HEADER_LEN, MAGIC};
use super::{Form, Piece, PieceDecoder};
use crate::archive::encryption::SegmentKeys;
use crate::base::{Error, ErrorKind, Position, ReadAt, Result};

const SEARCH_LEN: usize = 1 << 20;

pub enum Recovered {
    /// A sound chunk, and its position in Kafka's file.
    Chunk(Position, Bytes),
    /// A damaged part of the object, which may have held chunks. It is empty if the object ends
    /// early.
    Damage(Range<Position>),
    /// The index, so no chunk follows. Its header has the length of Kafka's file.
    Index { log_len: u64, is_sound: bool },
}

/// Yields an object's pieces in order, and skips over damage.
pub struct ChunkRecovery {
    object: Arc<dyn ReadAt>,
    /// Present if the object is encrypted.
    keys: Option<SegmentKeys>,
    /// `None` after the end.
    next_piece: Option<Position>,
}

fn read_error(cause: io::Error) -> Error {
    cause.downcast().unwrap_or_else(Error::unavailable)
}

impl ChunkRecovery {
    pub fn new(object: Arc<dyn ReadAt>, keys: Option<SegmentKeys>) -> Self {
        Self { object, keys, next_piece: Some(Position(0)) }
    }

    /// Damage is a result. An error means that the object or its key cannot be read.
    pub fn next(&mut self) -> Result<Option<Recovered>> {
        let Some(start) = self.next_piece.take() else { return Ok(None) };
        let header = self.object.read_at(start, HEADER_LEN).map_err(read_error)?;
        let Some(piece) = self.piece_at(start, &header)? else {
            return self.skip_damage(start).map(Some);
        };
        let cipher = self.keys.as_ref().zip(piece.key).map(|(keys, id)| keys.cipher(id));
        let stored = self.object.read_at(start, piece.stored_len as usize).map_err(read_error)?;
        let decoder = PieceDecoder::with_bytes(piece, &stored);
        let cipher = cipher.transpose()?;
        if piece.form == Form::Index {
            let is_sound = decoder.finish(cipher.as_ref()).is_ok();
            return Ok(Some(Recovered::Index { log_len: piece.position.0, is_sound }));
        }
        let end = start + stored.len() as u64;
        self.next_piece = (stored.len() as u64 == piece.stored_len).then_some(end);
        Ok(Some(match decoder.finish_ignoring_framing(cipher.as_ref()) {
            Ok(batches) => Recovered::Chunk(piece.position, batches),
            Err(_) => Recovered::Damage(start..end),
        }))
    }

    /// `None` unless `bytes` begin with a header that belongs at `position` of this object. A
    /// record may itself hold a header, but that one names another position.
    fn piece_at(&self, position: Position, bytes: &[u8]) -> Result<Option<Piece>> {
        match Piece::parse(bytes) {
            Ok(piece) => Ok(Some(piece).filter(|piece| {
                piece.stored_position == position && piece.key.is_some() == self.keys.is_some()
            })),
            Err(error) if error.kind() == ErrorKind::Damaged => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Searches for the next header.
    fn skip_damage(&mut self, start: Position) -> Result<Recovered> {
        let mut from = start;
        loop {
            let window = self.object.read_at(from, SEARCH_LEN + HEADER_LEN).map_err(read_error)?;
            for (nth, bytes) in window.windows(HEADER_LEN).enumerate() {
                let position = from + nth as u64;
                if bytes.starts_with(MAGIC) && matches!(self.piece_at(position, bytes), Ok(Some(_)))
                {
                    self.next_piece = Some(position);
                    return Ok(Recovered::Damage(start..position));
                }
            }
            if window.len() < SEARCH_LEN + HEADER_LEN {
                return Ok(Recovered::Damage(start..from + window.len() as u64));
            }
            from = from + SEARCH_LEN as u64;
        }
    }
}

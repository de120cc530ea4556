//! Turns chunks, and then their index, into the pieces of a segment's object.

use bytes::Bytes;
use zstd::bulk::Compressor;

use super::{Compression, Form, Piece};
use crate::archive::chunk::{Chunk, StoredChunk};
use crate::archive::encryption::SegmentCipher;
use crate::archive::write::part_buffer::PartBuffer;
use crate::archive::{SegmentIndex, StoredSegment};
use crate::base::{Error, Position, Result};
use crate::format::crc32c;

/// Higher levels save a few percent more of JSON, and cost the broker's machine half as much again.
const LEVEL: i32 = 1;
/// A chunk stays plain unless it shrinks by one part in this many. Plain chunks are faster to read.
const MIN_SAVING_ONE_IN: usize = 16;
/// After a chunk that did not shrink, only a sample of this length is tried on each of the next.
const SAMPLE_LEN: usize = 8 << 10;
/// A sample misses repeats that lie far apart. So one chunk in this many is tried whole anyway.
const WHOLE_TRIAL_INTERVAL: usize = 64;

pub struct SegmentEncoder {
    compressor: Option<ChunkCompressor>,
    cipher: Option<SegmentCipher>,
    /// Where the next piece goes.
    stored_position: Position,
}

impl SegmentEncoder {
    pub fn new(compression: Compression, cipher: Option<SegmentCipher>) -> Result<Self> {
        let compressor = (compression == Compression::Zstd).then(ChunkCompressor::new);
        Ok(Self { compressor: compressor.transpose()?, cipher, stored_position: Position(0) })
    }

    /// Appends the piece for `chunk`, whose bytes are `batches`, and returns how it is stored.
    pub fn encode_chunk(
        &mut self,
        chunk: &Chunk,
        batches: PartBuffer,
        out: &mut PartBuffer,
    ) -> Result<StoredChunk> {
        let (form, contents) = match &mut self.compressor {
            Some(compressor) => compressor.compress(batches),
            None => (Form::Plain, batches),
        };
        let piece = self.next_piece(form, chunk.position, chunk.len, chunk.crc);
        let Piece { stored_position, stored_len, .. } = self.append(piece, contents, out)?;
        Ok(StoredChunk { form, position: stored_position, len: stored_len })
    }

    /// Appends the index, which ends the object.
    pub fn encode_index(
        &mut self,
        index: &SegmentIndex,
        out: &mut PartBuffer,
    ) -> Result<StoredSegment> {
        let bytes = index.encode();
        let position = Position(index.log_len());
        let piece = self.next_piece(Form::Index, position, bytes.len() as u64, crc32c(&bytes));
        self.append(piece, bytes.into(), out).map(|piece| StoredSegment::ending_with(&piece))
    }

    fn next_piece(&self, form: Form, position: Position, len: u64, crc: u32) -> Piece {
        let key = self.cipher.as_ref().map(SegmentCipher::key_id);
        Piece {
            form,
            key,
            stored_position: self.stored_position,
            stored_len: 0,
            position,
            len,
            crc,
        }
    }

    /// Returns `piece` with its stored length.
    fn append(
        &mut self,
        piece: Piece,
        mut contents: PartBuffer,
        out: &mut PartBuffer,
    ) -> Result<Piece> {
        let piece = Piece { stored_len: piece.stored_len_for(contents.len), ..piece };
        if let Some(cipher) = &self.cipher {
            contents = cipher.encrypt(&piece.header(), &contents.take(u64::MAX))?.into();
        }
        for section in piece.sections() {
            out.copy(&section.framing);
            contents.take(section.payload_len as u64).iter().for_each(|bytes| out.share(bytes));
        }
        self.stored_position = self.stored_position + piece.stored_len;
        Ok(piece)
    }
}

/// Compresses the chunks that shrink, and spends little on the others.
struct ChunkCompressor {
    zstd: Compressor<'static>,
    /// How many chunks in a row have stayed plain.
    plain_chunks: usize,
}

impl ChunkCompressor {
    fn new() -> Result<Self> {
        Ok(Self { zstd: Compressor::new(LEVEL).map_err(Error::unavailable)?, plain_chunks: 0 })
    }

    fn compress(&mut self, mut batches: PartBuffer) -> (Form, PartBuffer) {
        let len = batches.len as usize;
        let is_worth_trying = self.plain_chunks.is_multiple_of(WHOLE_TRIAL_INTERVAL)
            || len <= SAMPLE_LEN
            || self.shrink(&batches.read((len - SAMPLE_LEN) / 2, SAMPLE_LEN)).is_some();
        if is_worth_trying && let Some(compressed) = self.shrink(&batches.read(0, len)) {
            self.plain_chunks = 0;
            return (Form::Compressed, compressed.into());
        }
        self.plain_chunks += 1;
        (Form::Plain, batches)
    }

    /// `None` unless the bytes shrink enough.
    fn shrink(&mut self, bytes: &[u8]) -> Option<Bytes> {
        let mut compressed = self.zstd.compress(bytes).ok()?;
        (compressed.len() <= bytes.len() - bytes.len().div_ceil(MIN_SAVING_ONE_IN)).then(|| {
            // The upload's budget counts lengths, and not capacities.
            compressed.shrink_to_fit();
            compressed.into()
        })
    }
}

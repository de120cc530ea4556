//! The one translation between a segment's batches and its stored bytes.
//!
//! In format 1, a `.log` object is its chunks as they are, and the index is a second object.
//!
//! In format 2, one object holds *pieces*: each chunk, and then the index. A piece is compressed
//! and encrypted alone, so that a ranged read can get it. `piece.rs` has the layout.
//!
//! `encode` writes format 2. `decode` reads both formats by their index, and `recover` reads format
//! 2 without one.

mod decode;
mod encode;
mod piece;
mod recover;

pub use decode::{PieceDecoder, check_in_place};
pub use encode::SegmentEncoder;
pub use piece::{Form, HEADER_LEN as PIECE_HEADER_LEN, Piece};
pub use recover::{ChunkRecovery, Recovered};

/// Whether new chunks are compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Compression {
    #[default]
    Zstd,
    None,
}

#[cfg(test)]
mod tests;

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

/// How a segment is stored, which its object's extension shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SegmentFormat {
    One,
    Two,
    /// Format 2, with each piece encrypted.
    Encrypted,
}

impl SegmentFormat {
    pub const ALL: [Self; 3] = [Self::One, Self::Two, Self::Encrypted];

    pub const fn extension(self) -> &'static str {
        match self {
            Self::One => "log",
            Self::Two => "log.zst",
            Self::Encrypted => "log.enc",
        }
    }

    /// The format of the object or file with this name. `None` if it is no segment.
    pub fn of_name(name: &str) -> Option<Self> {
        let ends_name = |format: &Self| {
            name.strip_suffix(format.extension()).is_some_and(|stem| stem.ends_with('.'))
        };
        Self::ALL.into_iter().find(ends_name)
    }
}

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

//! Decides when a chunk in a file must be checked against its CRC again.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::CachedChunk;
use crate::archive::chunk::Chunk;
use crate::base::Position;
use crate::format::index::SparseIndexes;
use crate::log::RecordBytes;

const CHECK_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Checked {
    index: Arc<SparseIndexes>,
    modified: SystemTime,
    at: Instant,
}

impl Checked {
    pub fn now(chunk: &CachedChunk, modified: SystemTime) -> Self {
        Self { index: chunk.index.clone(), modified, at: Instant::now() }
    }
}

/// The chunk at `position` of a file, and a new record of its check if it needed one.
pub fn open_checked(
    path: &Path,
    position: Position,
    chunk: &Chunk,
    known: Option<Checked>,
) -> io::Result<(CachedChunk, Option<Checked>)> {
    let (file, end) = (File::open(path)?, position.0 + chunk.len);
    let (meta, piece) = (file.metadata()?, RecordBytes::File(Arc::new(file), position.0..end));
    let modified = meta.modified()?;
    // An earlier check says nothing of bytes that have to come from the disk again.
    let sound = |known: &Checked| {
        known.modified == modified
            && meta.len() >= end
            && known.at.elapsed() < CHECK_INTERVAL
            && !piece.is_known_cold()
    };
    if let Some(Checked { index, .. }) = known.filter(sound) {
        return Ok((CachedChunk { piece, index }, None));
    }
    let index = chunk.decode_in_place(&piece)?;
    let cached = CachedChunk { piece, index: Arc::new(index) };
    let checked = Checked::now(&cached, modified);
    Ok((cached, Some(checked)))
}

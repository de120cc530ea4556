//! Decides when a chunk in a file must be checked against its CRC again.

use std::fs::{File, Metadata};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::CachedChunk;
use crate::archive::chunk::Chunk;
use crate::base::{Position, blocking};
use crate::format::index::SparseIndexes;
use crate::log::RecordBytes;

const CHECK_INTERVAL: Duration = Duration::from_secs(600);

/// Records that a chunk in a file matched its CRC.
#[derive(Clone)]
pub struct CrcCheck {
    index: Arc<SparseIndexes>,
    /// The file's modification time at the check.
    modified: SystemTime,
    at: Instant,
}

impl CrcCheck {
    pub fn now(chunk: &CachedChunk, modified: SystemTime) -> Self {
        Self { index: chunk.index.clone(), modified, at: Instant::now() }
    }
}

/// Opens the chunk at `position` of a file, and checks it unless `last_check` is still valid.
/// Returns the chunk, and the new check if one was made.
pub fn open_checked(
    path: &Path,
    position: Position,
    chunk: &Chunk,
    last_check: Option<CrcCheck>,
) -> io::Result<(CachedChunk, Option<CrcCheck>)> {
    let end = position.0 + chunk.len;
    let open = || -> io::Result<(RecordBytes, Metadata)> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        Ok((RecordBytes::File(Arc::new(file), position.0..end), metadata))
    };
    let check = |bytes: RecordBytes, metadata: Metadata| {
        let modified = metadata.modified()?;
        let index = chunk.decode_in_place(&bytes)?;
        let cached = CachedChunk { piece: bytes, index: Arc::new(index) };
        let new_check = CrcCheck::now(&cached, modified);
        Ok((cached, Some(new_check)))
    };
    let Some(recent) = last_check.filter(|last| last.at.elapsed() < CHECK_INTERVAL) else {
        return blocking(|| open().and_then(|(bytes, metadata)| check(bytes, metadata)));
    };
    // This is the hot read path. Opening a recently checked file costs less than `blocking` does.
    let (bytes, metadata) = open()?;
    let is_unchanged = recent.modified == metadata.modified()? && metadata.len() >= end;
    // An earlier check says nothing about bytes that have to come from the disk again.
    if is_unchanged && !bytes.is_known_cold() {
        return Ok((CachedChunk { piece: bytes, index: recent.index }, None));
    }
    blocking(|| check(bytes, metadata))
}

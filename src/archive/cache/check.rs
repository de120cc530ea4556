//! Decides when a chunk in a file must be checked against its CRC again.

use std::fs::{File, Metadata};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::CachedChunk;
use crate::archive::chunk::Chunk;
use crate::archive::codec::check_in_place;
use crate::base::blocking;
use crate::format::index::SparseIndexes;
use crate::log::{Blocks, RecordBytes};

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

/// Opens the chunk that lies in `blocks` of a file, and checks it unless `last_check` is still valid.
/// Returns the chunk, and the new check if one was made.
pub fn open_checked(
    path: &Path,
    blocks: Blocks,
    chunk: &Chunk,
    last_check: Option<CrcCheck>,
) -> io::Result<(CachedChunk, Option<CrcCheck>)> {
    let last_byte = blocks.position_of(chunk.len - 1);
    let open = || -> io::Result<(RecordBytes, Metadata)> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        Ok((RecordBytes::in_blocks(Arc::new(file), blocks, chunk.len), metadata))
    };
    let check = |bytes: RecordBytes, metadata: Metadata| {
        let modified = metadata.modified()?;
        let index = check_in_place(&bytes, chunk.crc)?;
        let cached = CachedChunk { piece: bytes, index: Arc::new(index), cipher: None };
        let new_check = CrcCheck::now(&cached, modified);
        Ok((cached, Some(new_check)))
    };
    let Some(recent) = last_check.filter(|last| last.at.elapsed() < CHECK_INTERVAL) else {
        return blocking(|| open().and_then(|(bytes, metadata)| check(bytes, metadata)));
    };
    // This is the hot read path. Opening a recently checked file costs less than `blocking` does.
    let (bytes, metadata) = open()?;
    let is_unchanged = recent.modified == metadata.modified()? && metadata.len() > last_byte.0;
    // An earlier check says nothing about bytes that have to come from the disk again.
    if is_unchanged && !bytes.is_known_cold() {
        return Ok((CachedChunk { piece: bytes, index: recent.index, cipher: None }, None));
    }
    blocking(|| check(bytes, metadata))
}

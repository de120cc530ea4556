//! Records which segment each cached object belongs to, so that chunks can be purged from the disk
//! once their records have left the archive. Each record is a `.source` file beside the chunks.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::{ChunkCache, ChunkKey};
use crate::archive::{Archive, Manifest, ObjectName, Partition, PartitionId};
use crate::base::{Disk, IoContext, OsDisk, Result, blocking, lock};
use crate::format::{Document, FileKind, Offset, document};

const EXTENSION: &str = ".source";

/// The contents of a `.source` file: enough to find the segment in its manifest.
#[derive(Clone, Serialize, Deserialize)]
pub struct CachedSegment {
    pub partition: PartitionId,
    pub name: ObjectName,
    pub last_offset: Offset,
}

impl Document for CachedSegment {
    const KIND: FileKind = FileKind::CACHED;
}

pub struct CachedSegments {
    dir: PathBuf,
    /// Keyed by `ChunkKey::object`.
    by_object: Mutex<HashMap<u128, CachedSegment>>,
}

impl CachedSegments {
    pub fn open(dir: &Path) -> Result<Self> {
        let mut by_object = HashMap::new();
        for name in OsDisk.list(dir).doing("list", dir)? {
            let Some(object) = name.strip_suffix(EXTENSION) else { continue };
            let found = OsDisk.read(&dir.join(&name))?.map(|(bytes, _)| document::decode(&bytes));
            match (u128::from_str_radix(object, 16), found) {
                (Ok(object), Some(Ok(segment))) => drop(by_object.insert(object, segment)),
                _ => drop(OsDisk.remove(&dir.join(name))),
            }
        }
        Ok(Self { dir: dir.to_owned(), by_object: Mutex::new(by_object) })
    }

    fn path(&self, object: u128) -> PathBuf {
        self.dir.join(format!("{object:032x}{EXTENSION}"))
    }
}

impl ChunkCache {
    /// Records which segment `object` is, unless that is known or there is no disk cache.
    pub fn note_segment(&self, object: u128, segment: impl FnOnce() -> CachedSegment) {
        let Some(segments) = self.disk.as_ref().map(|disk| &disk.segments) else { return };
        if lock(&segments.by_object).contains_key(&object) {
            return;
        }
        let segment = segment();
        // If this fails, the only cost is that the next process purges the segment's chunks.
        if let Ok(contents) = document::encode(&segment) {
            let _ = blocking(|| OsDisk.replace(&segments.path(object), &contents, false));
        }
        lock(&segments.by_object).insert(object, segment);
    }
}

impl Archive {
    /// Deletes the cached files of records that were trimmed, removed or rewritten.
    pub async fn purge_cache(&self) {
        let Some(disk) = &self.caches.chunks.cache.disk else { return };
        let mut chunks: HashMap<u128, Vec<ChunkKey>> = HashMap::new();
        for key in disk.files.keys() {
            chunks.entry(key.object).or_default().push(key);
        }
        let mut by_partition: BTreeMap<PartitionId, Vec<(u128, CachedSegment)>> = BTreeMap::new();
        for (object, segment) in lock(&disk.segments.by_object).clone() {
            by_partition.entry(segment.partition.clone()).or_default().push((object, segment));
        }
        let mut obsolete = Vec::new();
        for (id, segments) in by_partition {
            let partition = self.partition(id);
            let manifest = partition.manifest().await;
            for (object, segment) in segments {
                let cached = chunks.remove(&object).unwrap_or_default();
                let first_kept = match &manifest {
                    Ok(manifest) => first_chunk_to_keep(&partition, manifest, &segment).await.ok(),
                    Err(_) => None,
                };
                // If the store cannot answer now, keep everything until the next purge.
                let first_kept = first_kept.unwrap_or(0);
                if cached.iter().all(|key| key.number < first_kept) {
                    lock(&disk.segments.by_object).remove(&object);
                    let _ = blocking(|| OsDisk.remove(&disk.segments.path(object)));
                }
                obsolete.extend(cached.into_iter().filter(|key| key.number < first_kept));
            }
        }
        // The remaining chunks belong to no known segment.
        obsolete.extend(chunks.into_values().flatten());
        blocking(|| disk.files.remove(&obsolete));
    }
}

/// The number of the segment's first chunk that has no trimmed records, or `usize::MAX` if the
/// manifest no longer lists the segment.
async fn first_chunk_to_keep(
    partition: &Partition,
    manifest: &Manifest,
    cached: &CachedSegment,
) -> Result<usize> {
    let listed = partition.segment_at(&manifest.entries, cached.last_offset).await?;
    let Some(segment) = listed.filter(|it| it.name == cached.name) else {
        return Ok(usize::MAX);
    };
    if segment.offsets.start >= manifest.start_offset {
        return Ok(0);
    }
    // The chunk that holds the start offset may have trimmed records too.
    Ok(partition.index(&segment).await?.chunk_at(manifest.start_offset) + 1)
}

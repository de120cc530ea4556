//! Which segment each cached object is, so that chunks leave the disk once their records have left
//! the archive. Each has a small file beside its chunks.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::{ChunkCache, ChunkKey};
use crate::archive::{Archive, ObjectName, PartitionId};
use crate::base::{Disk, IoContext, OsDisk, Result, blocking, lock};
use crate::format::{Document, FileKind, Offset, document};

const EXTENSION: &str = ".source";

#[derive(Clone, Serialize, Deserialize)]
pub struct Source {
    pub partition: PartitionId,
    pub name: ObjectName,
    pub last_offset: Offset,
}

impl Document for Source {
    const KIND: FileKind = FileKind::CACHED;
}

pub struct Sources {
    dir: PathBuf,
    known: Mutex<HashMap<u128, Source>>,
}

impl Sources {
    pub fn open(dir: &Path) -> Result<Self> {
        let mut known = HashMap::new();
        for name in OsDisk.list(dir).doing("list", dir)? {
            let Some(object) = name.strip_suffix(EXTENSION) else { continue };
            let found = OsDisk.read(&dir.join(&name))?.map(|(bytes, _)| document::decode(&bytes));
            match (u128::from_str_radix(object, 16), found) {
                (Ok(object), Some(Ok(source))) => drop(known.insert(object, source)),
                _ => drop(OsDisk.remove(&dir.join(name))),
            }
        }
        Ok(Self { dir: dir.to_owned(), known: Mutex::new(known) })
    }

    fn path(&self, object: u128) -> PathBuf {
        self.dir.join(format!("{object:032x}{EXTENSION}"))
    }
}

impl ChunkCache {
    pub fn note_source(&self, object: u128, source: impl FnOnce() -> Source) {
        let Some(sources) = self.disk.as_ref().map(|disk| &disk.sources) else { return };
        if lock(&sources.known).contains_key(&object) {
            return;
        }
        let source = source();
        // Without its file, the next process only drops these chunks.
        if let Ok(contents) = document::encode(&source) {
            let _ = blocking(|| OsDisk.replace(&sources.path(object), &contents, false));
        }
        lock(&sources.known).insert(object, source);
    }
}

impl Archive {
    /// Removes from the cache's disk what was trimmed, removed or rewritten.
    pub async fn purge_cache(&self) {
        let Some(disk) = &self.caches.chunks.cache.disk else { return };
        let mut chunks: HashMap<u128, Vec<ChunkKey>> = HashMap::new();
        disk.files.keys().into_iter().for_each(|key| chunks.entry(key.0).or_default().push(key));
        let mut by_partition: BTreeMap<PartitionId, Vec<(u128, Source)>> = BTreeMap::new();
        for (object, source) in lock(&disk.sources.known).clone() {
            by_partition.entry(source.partition.clone()).or_default().push((object, source));
        }
        let mut doomed = Vec::new();
        for (id, sources) in by_partition {
            let partition = self.partition(id);
            let manifest = partition.manifest().await;
            for (object, source) in sources {
                let cached = chunks.remove(&object).unwrap_or_default();
                let first_kept = async {
                    let manifest = manifest.clone()?;
                    let listed =
                        partition.segment_at(&manifest.entries, source.last_offset).await?;
                    let Some(segment) = listed.filter(|it| it.name == source.name) else {
                        return Ok(usize::MAX);
                    };
                    if segment.offsets.start >= manifest.start_offset {
                        return Ok(0);
                    }
                    // The chunk that the start lies in has trimmed records too.
                    Ok::<_, crate::base::Error>(
                        partition.index(&segment).await?.chunk_at(manifest.start_offset) + 1,
                    )
                };
                // What the store cannot tell now is asked again next time.
                let first_kept = first_kept.await.unwrap_or(0);
                if cached.iter().all(|key| key.1 < first_kept) {
                    lock(&disk.sources.known).remove(&object);
                    let _ = blocking(|| OsDisk.remove(&disk.sources.path(object)));
                }
                doomed.extend(cached.into_iter().filter(|key| key.1 < first_kept));
            }
        }
        // Nothing tells what these are.
        doomed.extend(chunks.into_values().flatten());
        blocking(|| disk.files.forget(&doomed));
    }
}

//! An open bucket: its format marker, its JSON documents and the caches that readers share.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::absence::Seen;
use super::chunks::Downloads;
use super::store::{Condition, Store, Version};
use super::{ChunkCache, Entry, Loads, Partition, PartitionId, SegmentIndex};
use crate::error::{Error, ErrorKind, IfPresent, Result};
use crate::format::{Document, FileKind, document};
use crate::runtime::Ambient;

pub(super) const MARKER: &str = "frostline.json";
/// Far above any manifest, page or index that Frostline writes.
pub(super) const MAX_METADATA_LEN: u64 = 64 << 20;

const METADATA_CACHE_BYTES: u64 = 32 << 20;

#[derive(Serialize, Deserialize)]
struct Marker {
    format: String,
}

impl Document for Marker {
    const KIND: FileKind = FileKind::MARKER;
}

#[derive(Clone)]
pub struct Archive {
    pub store: Store,
    pub ambient: Ambient,
    pub(super) caches: Arc<Caches>,
    pub(super) seen: Arc<Seen>,
    /// Entries in a full page.
    pub(super) page_len: usize,
}

pub(super) struct Caches {
    pub pages: Loads<String, Arc<Vec<Entry>>>,
    pub indexes: Loads<String, Arc<SegmentIndex>>,
    pub chunks: Downloads,
}

impl Archive {
    pub fn new(store: Store, ambient: Ambient, cache_bytes: u64) -> Self {
        Self::with_cache(store, ambient, ChunkCache::in_memory(cache_bytes))
    }

    pub fn with_cache(store: Store, ambient: Ambient, cache: ChunkCache) -> Self {
        let caches = Caches {
            pages: Loads::new(METADATA_CACHE_BYTES, |page| page.len() * 2 * size_of::<Entry>()),
            indexes: Loads::new(METADATA_CACHE_BYTES, |index| index.memory()),
            chunks: Downloads::new(cache),
        };
        Self { store, ambient, caches: Arc::new(caches), seen: Arc::default(), page_len: 256 }
    }

    /// For a second view of one bucket: a file that either has read must not vanish for the other.
    pub fn remembering_with(self, other: &Self) -> Self {
        Self { seen: other.seen.clone(), ..self }
    }

    #[cfg(test)]
    pub fn with_page_len(self, page_len: usize) -> Self {
        Self { page_len, ..self }
    }

    /// How much all readers together can have read ahead, and still find it in the cache.
    pub fn room_ahead(&self) -> u64 {
        self.caches.chunks.room() / 2
    }

    /// How long a download takes to bring its first chunk.
    pub fn store_delay(&self) -> std::time::Duration {
        self.caches.chunks.delay()
    }

    pub fn partition(&self, id: PartitionId) -> Partition {
        Partition::new(self.clone(), id)
    }

    /// Whether a writer has been here. Fails if it used a newer format, or the marker has vanished.
    pub async fn exists(&self) -> Result<bool> {
        let was_seen = self.seen.has_marker();
        match self.read::<Marker>(MARKER).await? {
            Some(_) => self.seen.note_marker(),
            None if was_seen => return Err(self.vanished(MARKER, "it is gone")),
            None => return Ok(false),
        }
        Ok(true)
    }

    /// Fails unless there is an archive, so that a mistyped prefix does not look like an empty one.
    pub async fn require(&self) -> Result<()> {
        self.exists().await?;
        self.require_seen()
    }

    /// The same, by what this process has read so far.
    pub fn require_seen(&self) -> Result<()> {
        if self.seen.has_marker() {
            return Ok(());
        }
        let error = Error::new(ErrorKind::Missing, "there is no Frostline archive here");
        Err(error
            .at(self.store.url_of(""))
            .remedy("check the URL, or run `frostline offload` first"))
    }

    /// Proves that the store honours conditional writes, and marks the bucket as ours.
    pub async fn prepare_for_writing(&self) -> Result<()> {
        let exists = self.exists().await?;
        self.probe().await?;
        if !exists {
            let marker = Marker { format: "frostline".into() };
            match self.write(MARKER, &marker, Condition::Absent).await {
                Err(error) if error.kind() == ErrorKind::Conflict => self.require().await?,
                other => drop(other?),
            }
        }
        Ok(())
    }

    /// Fails unless the store honours conditional writes.
    pub async fn probe(&self) -> Result<()> {
        let key = format!("=probe-{}", self.ambient.token());
        let verdict = self.try_conditions(&key).await;
        if verdict.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Unsupported) {
            // An uploader's policy may well forbid deletes, and then a few bytes stay behind.
            let _ = self.store.delete(&key).await;
        }
        verdict
    }

    async fn try_conditions(&self, key: &str) -> Result<()> {
        let put = |text: &'static str, condition| self.store.put(key, vec![text.into()], condition);
        let first = put("1", Condition::Absent).await?;
        put("2", Condition::Unchanged(first.clone())).await?;
        for broken in [Condition::Absent, Condition::Unchanged(first)] {
            match put("3", broken).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                Err(error) => return Err(error),
                Ok(_) => {
                    let message = "the store ignores conditional writes, so two writers could \
                                   lose each other's data; use one that honours If-Match and \
                                   If-None-Match";
                    return Err(
                        Error::new(ErrorKind::Unsupported, message).at(self.store.url_of(""))
                    );
                }
            }
        }
        Ok(())
    }

    pub async fn read<T: Document>(&self, key: &str) -> Result<Option<(T, Version)>> {
        let Some((bytes, version)) = self.store.get(key, MAX_METADATA_LEN).await.if_present()?
        else {
            return Ok(None);
        };
        Ok(Some((document::decode(&bytes).map_err(|error| self.blame(key, error))?, version)))
    }

    pub async fn write(
        &self,
        key: &str,
        body: &impl Document,
        condition: Condition,
    ) -> Result<Version> {
        let bytes = document::encode(body)?;
        if bytes.len() as u64 > MAX_METADATA_LEN {
            let error = Error::refused("it would grow too large to read back; trim the partition");
            return Err(error.at(self.store.url_of(key)));
        }
        self.store.put(key, vec![bytes], condition).await
    }

    /// Names the object behind an error, and what to do if it is damaged.
    pub(super) fn blame(&self, key: &str, error: Error) -> Error {
        match error.at(self.store.url_of(key)) {
            error if error.kind() == ErrorKind::Damaged => {
                error.remedy("put the object back from a backup or an earlier version")
            }
            error => error,
        }
    }
}

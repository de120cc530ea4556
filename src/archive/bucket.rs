//! An open bucket: its format file, its JSON documents and the caches that readers share.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::absence::SeenObjects;
use super::encryption::KeyCache;
use super::read::open_segment::Downloads;
use super::{
    ChunkCache, Compression, ManifestEntry, MasterKeys, ObjectState, Partition, PartitionId,
    SegmentIndex,
};
use crate::base::{Error, ErrorKind, IfPresent, LoadingCache, Result, System};
use crate::format::{Document, FileKind, document};
use crate::store::{Condition, Store, Version};

/// The format file, which shows that a prefix holds an archive.
pub(super) const FORMAT_FILE: &str = "frostline.json";
/// The longest manifest, page or index.
pub(super) const MAX_METADATA_LEN: u64 = document::MAX_LEN;

const METADATA_CACHE_BYTES: u64 = 32 << 20;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct FormatFile {
    format: String,
    /// Since version 2, which keeps out the releases that would upload in clear.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    encrypted: bool,
}

impl FormatFile {
    fn new(encrypted: bool) -> Self {
        Self { format: "frostline".into(), encrypted }
    }
}

impl Document for FormatFile {
    const KIND: FileKind = FileKind::FORMAT_FILE;

    fn version(&self) -> u32 {
        if self.encrypted { 2 } else { 1 }
    }
}

/// Everything that Frostline keeps under one store URL. Clones share their caches.
#[derive(Clone)]
pub struct Archive {
    pub store: Store,
    pub system: System,
    /// For the segments that this process writes.
    pub compression: Compression,
    /// Present if this process has an `[encryption]` table.
    pub master_keys: Option<MasterKeys>,
    pub(super) caches: Arc<Caches>,
    pub(super) seen: Arc<SeenObjects>,
    /// Set once the store has passed its probe.
    probed: Arc<OnceCell<()>>,
    /// Entries in a full page.
    pub(super) page_len: usize,
}

pub(super) struct Caches {
    pub pages: LoadingCache<String, Arc<Vec<ManifestEntry>>>,
    pub indexes: LoadingCache<String, Arc<SegmentIndex>>,
    pub chunks: Downloads,
    pub keys: KeyCache,
}

impl Archive {
    pub fn new(store: Store, system: System, cache_bytes: u64) -> Self {
        Self::with_cache(store, system, ChunkCache::in_memory(cache_bytes))
    }

    pub fn with_cache(store: Store, system: System, cache: ChunkCache) -> Self {
        let caches = Caches {
            pages: LoadingCache::new(METADATA_CACHE_BYTES, |page| {
                page.len() * 2 * size_of::<ManifestEntry>()
            }),
            indexes: LoadingCache::new(METADATA_CACHE_BYTES, |index| index.memory()),
            chunks: Downloads::new(cache),
            keys: KeyCache::new(),
        };
        Self {
            store,
            system,
            compression: Compression::default(),
            master_keys: None,
            caches: Arc::new(caches),
            seen: Arc::default(),
            probed: Arc::default(),
            page_len: 256,
        }
    }

    /// For a second `Archive` on the same bucket. Once either has read an object, both treat its
    /// absence as an error.
    pub fn sharing_seen_objects_with(self, other: &Self) -> Self {
        Self { seen: other.seen.clone(), ..self }
    }

    /// The same archive, for a caller that must see what the store holds now.
    pub fn with_empty_caches(&self) -> Self {
        Self {
            caches: Self::new(self.store.clone(), self.system.clone(), 0).caches,
            ..self.clone()
        }
    }

    #[cfg(test)]
    pub fn with_page_len(self, page_len: usize) -> Self {
        Self { page_len, ..self }
    }

    /// How many bytes all readers together can read ahead without evicting each other's chunks.
    pub fn read_ahead_capacity(&self) -> u64 {
        self.caches.chunks.read_ahead_capacity() / 2
    }

    /// How long a download takes to bring its first chunk.
    pub fn store_delay(&self) -> std::time::Duration {
        self.caches.chunks.delay()
    }

    pub fn partition(&self, id: PartitionId) -> Partition {
        let stored_under = id.set_aside.map_or(id.topic_id, |history| history.topic_id);
        Partition::new(self.clone(), id, stored_under)
    }

    /// Whether the format file exists. Fails if its format is too new, or if it has vanished.
    pub async fn exists(&self) -> Result<bool> {
        let was_seen = self.seen.has_format_file();
        match self.read::<FormatFile>(FORMAT_FILE).await? {
            Some((file, _)) => {
                self.seen.note_format_file();
                if file.encrypted {
                    self.seen.note_encrypted();
                }
            }
            None if was_seen => return Err(self.vanished(FORMAT_FILE, "it is gone")),
            None => return Ok(false),
        }
        Ok(true)
    }

    /// Fails unless there is an archive, so that a mistyped prefix does not look like an empty one.
    pub async fn require(&self) -> Result<()> {
        self.exists().await?;
        self.require_seen()
    }

    /// Like `require`, but makes no request: the format file must have been read before.
    pub fn require_seen(&self) -> Result<()> {
        if self.seen.has_format_file() {
            return Ok(());
        }
        let error = Error::new(ErrorKind::Missing, "there is no Frostline archive here");
        Err(error
            .at(self.store.url_of(""))
            .remedy("check the URL, or run `frostline offload` first"))
    }

    /// Like `probe`, but free once the store has passed.
    pub async fn probe_once(&self) -> Result<()> {
        self.probed.get_or_try_init(|| self.probe()).await.copied()
    }

    /// Proves that the store honours conditional writes, and writes the format file if absent.
    pub async fn prepare_for_writing(&self) -> Result<()> {
        let exists = self.exists().await?;
        self.probe_once().await?;
        if !exists {
            let file = FormatFile::new(self.has_traces_of_encryption().await?);
            match self.write(FORMAT_FILE, &file, Condition::Absent).await {
                Err(error) if error.kind() == ErrorKind::Conflict => self.require().await?,
                other => drop(other?),
            }
        }
        Ok(())
    }

    /// Records in the format file that the archive has data keys, so that their loss is noticed.
    pub(super) async fn mark_encrypted(&self) -> Result<()> {
        if !self.seen.is_encrypted() {
            self.update(FORMAT_FILE, |_| Ok(FormatFile::new(true))).await?;
            self.seen.note_encrypted();
            tracing::info!("the archive is encrypted from now on; back up the master key");
        }
        Ok(())
    }

    /// Rewrites the format file if it is damaged, or absent although topics exist. Returns true
    /// if it wrote the file.
    pub async fn repair_format_file(&self) -> Result<bool> {
        let found = self.examine::<FormatFile>(FORMAT_FILE).await?;
        let mut is_needed = matches!(found, ObjectState::Damaged(_));
        if matches!(found, ObjectState::Absent) {
            for name in self.topic_names().await? {
                is_needed = is_needed || self.topic_file_was_written(&name).await?;
            }
        }
        if is_needed {
            let file = FormatFile::new(self.has_traces_of_encryption().await?);
            self.write(FORMAT_FILE, &file, found.condition()).await?;
        }
        Ok(is_needed)
    }

    /// Reads a JSON document. Returns `None` if the store reports no such key.
    pub async fn read<T: Document>(&self, key: &str) -> Result<Option<(T, Version)>> {
        let Some((bytes, version)) = self.store.get(key, MAX_METADATA_LEN).await.if_present()?
        else {
            return Ok(None);
        };
        Ok(Some((document::decode(&bytes).map_err(|error| self.error_at(key, error))?, version)))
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
    pub fn error_at(&self, key: &str, error: Error) -> Error {
        match error.at(self.store.url_of(key)) {
            error if error.kind() == ErrorKind::Damaged => {
                error.remedy("run `frostline repair`, or put the object back from a backup")
            }
            error => error,
        }
    }
}

//! Encryption before upload. A master key wraps the archive's data keys, and each segment has a key
//! of its own that is derived from one of those.
//!
//! Once an archive has data keys, no process writes a segment in clear. A missing or wrong key is
//! always `Refused` and never `Damaged`, so that nothing is repaired or given up because of it.

mod cipher;
mod data_keys;
mod key_files;
mod master;

use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use self::cipher::{ENCRYPTION_OVERHEAD, SegmentCipher};
pub use self::data_keys::{DataKeys, KeyId};
use self::key_files::{KEY_FILES, KeyChange, KeyFiles};
pub use self::master::{Key, MasterKeys};
use super::{Archive, Manifest, ManifestEntry, topic};
use crate::base::{Error, Freshness, LoadingCache, Result, lock};
use crate::format::SegmentFormat;

/// How long a writer goes on with what it last read of the key files.
const RECHECK_AFTER: Duration = Duration::from_secs(5);

/// What a process has read of an archive's data keys.
pub(super) struct KeyCache {
    known: Mutex<Arc<DataKeys>>,
    /// Shares a read of the key files between the readers that lack a key.
    reads: LoadingCache<(), ()>,
    /// The key for new segments. `None` if the archive is not encrypted.
    for_writing: LoadingCache<(), Option<KeyId>>,
}

impl KeyCache {
    pub fn new() -> Self {
        Self {
            known: Mutex::default(),
            reads: LoadingCache::new(0, |_| 0),
            for_writing: LoadingCache::new(0, |_| 0),
        }
    }

    fn known(&self) -> Arc<DataKeys> {
        lock(&self.known).clone()
    }

    fn learn(&self, keys: &DataKeys) {
        Arc::make_mut(&mut lock(&self.known)).merge(keys);
    }
}

/// The keys that one object may be encrypted under.
pub struct SegmentKeys {
    keys: Arc<DataKeys>,
    /// The object's key in the store.
    object: String,
}

impl SegmentKeys {
    pub fn new(keys: Arc<DataKeys>, object: String) -> Self {
        Self { keys, object }
    }

    pub fn cipher(&self, id: KeyId) -> Result<SegmentCipher> {
        let key = self.keys.get(id).ok_or_else(|| {
            Error::refused(format_args!(
                "it is encrypted under data key {id}, which the archive lacks"
            ))
            .at(&self.object)
            .remedy(format_args!("put {} back from a backup that has it", KEY_FILES[0]))
        })?;
        SegmentCipher::new(id, key, &self.object)
    }
}

fn is_encrypted_segment(name: &str) -> bool {
    SegmentFormat::of_name(name) == Some(SegmentFormat::Encrypted)
}

impl Archive {
    fn master_keys(&self) -> Result<&MasterKeys> {
        self.master_keys.as_ref().ok_or_else(|| {
            Error::refused("the archive is encrypted")
                .at(self.store.url_of(""))
                .remedy("give this process a config with its encryption.master_key_file")
        })
    }

    /// Whether the archive has ever had data keys.
    pub async fn is_encrypted(&self) -> Result<bool> {
        if !self.seen.has_format_file() && !self.exists().await? {
            return self.has_traces_of_encryption().await;
        }
        Ok(self.seen.is_encrypted() || self.has_key_files().await?)
    }

    /// Like `is_encrypted`, when the format file is lost. The key files may be lost with it.
    pub(super) async fn has_traces_of_encryption(&self) -> Result<bool> {
        if self.seen.is_encrypted() || self.has_key_files().await? {
            return Ok(true);
        }
        for name in self.topic_names().await? {
            if self.has_object(topic::directory(&name), is_encrypted_segment).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// For the start of a job: fails if the archive is encrypted, and this process cannot read it.
    pub async fn require_master_key(&self) -> Result<()> {
        if !self.seen.has_format_file() {
            self.exists().await?;
        }
        if self.seen.is_encrypted() { self.read_data_keys().await } else { Ok(()) }
    }

    /// The data key for a segment that `manifest` is to list. An encrypted segment there proves that
    /// encryption is on, whatever has become of the other traces.
    pub(super) async fn key_for_adding_to(&self, manifest: &Manifest) -> Result<Option<KeyId>> {
        let key = self.key_for_writing().await?;
        let is_encrypted = |entry: &ManifestEntry| matches!(entry, ManifestEntry::Segment(segment) if segment.data_key().is_some());
        if key.is_none() && manifest.entries.iter().any(is_encrypted) {
            self.master_keys()?;
        }
        Ok(key)
    }

    /// For a segment whose data key is not known beforehand. `None` if the name of its `object` shows
    /// that it is in clear.
    pub async fn keys_for(&self, object: &str) -> Result<Option<SegmentKeys>> {
        if !is_encrypted_segment(object) {
            return Ok(None);
        }
        self.read_data_keys().await?;
        Ok(Some(SegmentKeys::new(self.caches.keys.known(), object.to_owned())))
    }

    /// Reads the key files, and remembers their keys. Fails if they hold none.
    async fn load_key_files(&self) -> Result<KeyFiles> {
        let files = self.read_key_files(self.master_keys()?).await?;
        let keys = files.keys();
        keys.newest().ok_or_else(|| self.data_keys_lost())?;
        self.caches.keys.learn(&keys);
        Ok(files)
    }

    async fn read_data_keys(&self) -> Result<()> {
        let load = || {
            let archive = self.clone();
            async move { archive.load_key_files().await.map(drop) }
        };
        let reads = &self.caches.keys.reads;
        reads.get_since((), Freshness::IMMUTABLE, reads.load_count(), load).await
    }

    /// The cipher of the segment in `object`. `None` if it has no `key`, and so is in clear.
    pub(super) async fn cipher(
        &self,
        object: &str,
        key: Option<KeyId>,
    ) -> Result<Option<SegmentCipher>> {
        let Some(id) = key else { return Ok(None) };
        if self.caches.keys.known().get(id).is_none() {
            self.read_data_keys().await?;
        }
        SegmentKeys::new(self.caches.keys.known(), object.to_owned()).cipher(id).map(Some)
    }

    /// Like `require_master_key`, but returns an error for each key file that needs repair.
    pub async fn check_data_keys(&self) -> Result<Vec<Error>> {
        if !self.is_encrypted().await? {
            return Ok(Vec::new());
        }
        let files = self.load_key_files().await?;
        let keys = files.keys();
        let fault = || {
            Error::damaged("it is lost, damaged or outdated, so some data keys have no second copy")
        };
        Ok(files.lacking(&keys).into_iter().map(|name| self.error_at(name, fault())).collect())
    }

    /// The data key for a new segment, or `None` to write it in clear. With a master key, this
    /// turns encryption on. Without one, it fails if encryption is on.
    pub async fn key_for_writing(&self) -> Result<Option<KeyId>> {
        let load = || {
            let archive = self.clone();
            async move {
                if archive.master_keys.is_none() && !archive.is_encrypted().await? {
                    return Ok(None);
                }
                Ok(archive.update_data_keys(KeyChange::None).await?.0.newest())
            }
        };
        self.caches.keys.for_writing.get((), Freshness::within(RECHECK_AFTER), load).await
    }

    /// Returns the keys, and the names of the key files that were written.
    async fn update_data_keys(&self, change: KeyChange) -> Result<(DataKeys, Vec<&'static str>)> {
        let known = self.caches.keys.known();
        let (keys, written) = self.store_data_keys(self.master_keys()?, &known, change).await?;
        self.caches.keys.learn(&keys);
        self.mark_encrypted().await?;
        Ok((keys, written))
    }

    /// Writes each lost or damaged key file again from the other, and returns their names.
    pub async fn repair_key_files(&self) -> Result<Vec<&'static str>> {
        if !self.is_encrypted().await? {
            return Ok(Vec::new());
        }
        Ok(self.update_data_keys(KeyChange::None).await?.1)
    }

    /// Wraps the data keys under the current master key. It also adds a data key for new segments,
    /// so that the old master key and an old key file together do not open those.
    pub async fn rotate_keys(&self) -> Result<()> {
        self.require().await?;
        if !self.is_encrypted().await? {
            return Err(Error::refused("the archive is not encrypted yet, so it has no keys")
                .at(self.store.url_of(""))
                .remedy("start a sidecar with the [encryption] table first"));
        }
        self.probe_once().await?;
        self.update_data_keys(KeyChange::Rotate).await.map(drop)
    }
}

#[cfg(test)]
mod tests;

//! Tells a file that never existed from one that has vanished.
//!
//! A look-up has three results: `Ok(Some(_))` is here, `Ok(None)` is provably not here, and an error
//! is unknown. The store's "no such key" is only half of that proof, because an unmounted directory
//! or a careless delete gives it too. Nothing else may show that the file was ever there: neither
//! this process's memory, nor the objects that are written after it.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::{Archive, Manifest, Partition, PartitionId, Topic, topic};
use crate::error::{Error, Result};
use crate::format::TopicName;
use crate::runtime::lock;

/// What this process has read of files that Frostline never deletes.
#[derive(Default)]
pub struct Seen {
    marker: AtomicBool,
    topics: Mutex<BTreeSet<TopicName>>,
    revisions: Mutex<HashMap<PartitionId, u64>>,
}

impl Seen {
    pub fn note_marker(&self) {
        self.marker.store(true, Relaxed);
    }

    pub fn has_marker(&self) -> bool {
        self.marker.load(Relaxed)
    }

    pub fn note_topic(&self, name: &TopicName) {
        lock(&self.topics).insert(name.clone());
    }

    pub fn topics(&self) -> BTreeSet<TopicName> {
        lock(&self.topics).clone()
    }

    pub fn note_manifest(&self, id: &PartitionId, manifest: &Manifest) {
        let revisions = &mut *lock(&self.revisions);
        let known = revisions.entry(id.clone()).or_default();
        *known = manifest.revision.max(*known);
    }

    fn revision(&self, id: &PartitionId) -> u64 {
        lock(&self.revisions).get(id).copied().unwrap_or(0)
    }
}

impl Archive {
    pub(super) fn vanished(&self, key: &str, what_happened: impl std::fmt::Display) -> Error {
        Error::unavailable(what_happened).at(self.store.url_of(key)).remedy(
            "check the store's endpoint or mount, or put the file back; if you did this on \
             purpose, restart this process",
        )
    }

    /// Every topic that has had this name, the current one first. Empty only if none ever had.
    pub async fn find_topics(&self, name: &TopicName) -> Result<Vec<Topic>> {
        let was_seen = lock(&self.seen.topics).contains(name);
        let found = self.topics_named(name).await?;
        if !found.is_empty() {
            return Ok(found);
        }
        if !was_seen && !self.has_segments(name).await? {
            return self.exists().await.map(|_| found);
        }
        // A sidecar may have written it and a first segment since the read above.
        let found = self.topics_named(name).await?;
        if found.is_empty() {
            return Err(
                self.vanished(&topic::key(name), "it is gone, but the topic had an archive")
            );
        }
        Ok(found)
    }

    /// A trim can create a manifest before any sidecar has written `topic.json`, so only other
    /// objects show that one did.
    pub async fn has_segments(&self, name: &TopicName) -> Result<bool> {
        let mut directories = vec![topic::directory(name)];
        while let Some(directory) = directories.pop() {
            let listing = self.store.list(&directory).await?;
            if listing.objects.iter().any(|object| object.name.ends_with(".log")) {
                return Ok(true);
            }
            // A topic's directory holds topic ids, and those hold partitions.
            if directory.matches('/').count() < 2 {
                let inner = listing.directories.iter().map(|name| format!("{directory}/{name}"));
                directories.extend(inner);
            }
        }
        Ok(false)
    }
}

impl Partition {
    /// The manifest, or `None` if the partition never had one.
    pub async fn find_manifest(&self) -> Result<Option<Arc<Manifest>>> {
        let archive = &self.archive;
        let seen = archive.seen.revision(&self.id);
        let mut found = self.load().await?;
        if found.is_none() && seen == 0 {
            if archive.store.list(&self.directory).await?.objects.is_empty() {
                return archive.exists().await.map(|_| None);
            }
            // A sidecar may have written it since the read above.
            found = self.load().await?;
        }
        let what_happened = match found.map(|snapshot| snapshot.manifest) {
            Some(manifest) if manifest.revision >= seen => return Ok(Some(manifest)),
            Some(manifest) => {
                format!("it has gone back from revision {seen} to {}", manifest.revision)
            }
            None => "it is gone, but the partition had an archive".to_owned(),
        };
        Err(archive.vanished(&self.manifest_key(), what_happened))
    }

    /// The manifest, or an empty one if no sidecar has reached this partition yet.
    pub async fn manifest(&self) -> Result<Arc<Manifest>> {
        Ok(self.find_manifest().await?.unwrap_or_default())
    }
}

//! Tells a file that never existed from one that has vanished.
//!
//! A look-up has three results: `Ok(Some(_))` is here, `Ok(None)` is provably not here, and an
//! error is unknown. The store's "no such key" is only half of that proof, because an unmounted
//! directory or a careless delete gives it too. Nothing else may show that the file was ever there:
//! neither this process's memory, nor the objects that are written after it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::{
    Archive, Manifest, ObjectState, Partition, PartitionId, Topic, TopicFile, VersionedManifest,
    topic,
};
use crate::base::{Error, Reason, Result, TopicName, lock};
use crate::format::{TopicId, is_segment};

/// Which objects this process has read, of the kinds that Frostline never deletes. If one is absent
/// later, it has vanished.
#[derive(Default)]
pub struct SeenObjects {
    format_file: AtomicBool,
    /// The format file has said that the archive is encrypted.
    encrypted: AtomicBool,
    topics: Mutex<BTreeSet<TopicName>>,
    /// The highest revision seen of each partition's manifest.
    revisions: Mutex<HashMap<PartitionId, u64>>,
    /// Partitions whose objects' names were compared with their manifest's revision.
    names_checked: Mutex<HashSet<PartitionId>>,
    /// Partitions that a server has checked for a rollback.
    checked_to_serve: Mutex<HashSet<PartitionId>>,
}

impl SeenObjects {
    pub fn note_format_file(&self) {
        self.format_file.store(true, Relaxed);
    }

    pub fn has_format_file(&self) -> bool {
        self.format_file.load(Relaxed)
    }

    pub fn note_encrypted(&self) {
        self.encrypted.store(true, Relaxed);
    }

    pub fn is_encrypted(&self) -> bool {
        self.encrypted.load(Relaxed)
    }

    pub fn note_topic(&self, name: &TopicName) {
        lock(&self.topics).insert(name.clone());
    }

    pub fn topics(&self) -> BTreeSet<TopicName> {
        lock(&self.topics).clone()
    }

    pub fn note_revision(&self, id: &PartitionId, revision: u64) {
        if revision > 0 {
            let revisions = &mut *lock(&self.revisions);
            let known = revisions.entry(id.clone()).or_default();
            *known = revision.max(*known);
        }
    }

    fn revision(&self, id: &PartitionId) -> u64 {
        lock(&self.revisions).get(id).copied().unwrap_or(0)
    }
}

impl Archive {
    pub(super) fn vanished(&self, key: &str, what_happened: impl Reason) -> Error {
        Error::unavailable(what_happened).at(self.store.url_of(key)).remedy(
            "check the store's endpoint or mount, or run `frostline repair`; a process that was \
             running when you removed the archive on purpose needs a restart",
        )
    }

    /// Every topic that has had this name, the current one first. Empty only if none ever had.
    pub async fn find_topics(&self, name: &TopicName) -> Result<Vec<Topic>> {
        let was_seen = lock(&self.seen.topics).contains(name);
        let found = self.topics_named(name).await?;
        if !found.is_empty() {
            return Ok(found);
        }
        if !was_seen && !self.topic_file_was_written(name).await? {
            return self.exists().await.map(|_| found);
        }
        // A sidecar may have written `topic.json` and a first segment since the read above.
        let found = self.topics_named(name).await?;
        if found.is_empty() {
            return Err(
                self.vanished(&topic::key(name), "it is gone, but the topic had an archive")
            );
        }
        Ok(found)
    }

    /// Like `find_topics`, but also reads the copy of `topic.json`, to detect a rollback.
    pub async fn checked_topics(&self, name: &TopicName) -> Result<Vec<Topic>> {
        // The copy is written second, so it is read first.
        let copy = self.examine::<TopicFile>(&topic::copy_key(name)).await?;
        let topics = self.find_topics(name).await?;
        match copy.sound() {
            Some(copy) if copy.is_ahead_of(&topics) => Err(self.topic_rolled_back(name)),
            _ => Ok(topics),
        }
    }

    pub(super) fn topic_rolled_back(&self, name: &TopicName) -> Error {
        self.error_at(&topic::key(name), Error::damaged("it was rolled back: its copy is newer"))
    }

    /// Whether an object shows that `topic.json` was written. A manifest does not, because a trim
    /// can create one before any sidecar has seen the topic.
    pub async fn topic_file_was_written(&self, name: &TopicName) -> Result<bool> {
        let copy = self.examine::<TopicFile>(&topic::copy_key(name)).await?;
        Ok(!matches!(copy, ObjectState::Absent)
            || self.has_object(topic::directory(name), is_segment).await?)
    }

    /// The topic ids under this name that have segments, but are not among `topics`.
    pub async fn unlisted_topic_ids(
        &self,
        name: &TopicName,
        topics: &[Topic],
    ) -> Result<Vec<TopicId>> {
        let directory = topic::directory(name);
        let mut unlisted = Vec::new();
        for id in self.store.list(&directory).await?.directories {
            let Ok(id) = id.parse::<TopicId>() else { continue };
            if topics.iter().all(|topic| topic.id != id)
                && self.has_object(format!("{directory}/{id}"), is_segment).await?
            {
                unlisted.push(id);
            }
        }
        Ok(unlisted)
    }

    /// Whether there is an object whose name `matches` below `directory`, which is a topic's or a
    /// topic id's.
    pub(super) async fn has_object(
        &self,
        directory: String,
        matches: fn(&str) -> bool,
    ) -> Result<bool> {
        let mut directories = vec![directory];
        while let Some(directory) = directories.pop() {
            let listing = self.store.list(&directory).await?;
            let is_partition = directory.matches('/').count() == 2;
            if is_partition && listing.objects.iter().any(|object| matches(&object.name)) {
                return Ok(true);
            }
            // A topic's directory holds topic ids, and those hold partitions.
            if !is_partition {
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
        let seen_revision = archive.seen.revision(&self.stored_as);
        let mut found = self.load().await?;
        if found.is_none() && seen_revision == 0 {
            let (listing, copy) =
                tokio::try_join!(archive.store.list(&self.directory), self.read_copy())?;
            if listing.objects.is_empty() && !copy.is_ahead_of(&Manifest::default()) {
                return archive.exists().await.map(|_| None);
            }
            // A sidecar may have written the manifest since the read above.
            found = self.load().await?;
        }
        let what_happened = match found.map(|versioned| versioned.manifest) {
            Some(manifest) if manifest.revision >= seen_revision => {
                return self.history_in(manifest).await.map(Some);
            }
            Some(manifest) => {
                format!("it has gone back from revision {seen_revision} to {}", manifest.revision)
            }
            None => "it is gone, but the partition had an archive".to_owned(),
        };
        Err(archive.vanished(&self.manifest_key(), what_happened))
    }

    /// Like `find_manifest`, but the first read also looks for signs of a rollback. Later reads
    /// rely on the revisions that this process has seen.
    pub async fn find_manifest_to_serve(&self) -> Result<Option<Arc<Manifest>>> {
        let seen = &self.archive.seen;
        if !lock(&seen.checked_to_serve).contains(&self.id) {
            let (copy, found) = tokio::try_join!(self.read_copy(), self.find_manifest())?;
            let mut revision = copy.revision;
            // The copy may lack the last appends, but their objects lie past the manifest's end.
            if let Some(manifest) = found.as_ref().filter(|_| self.id.set_aside.is_none()) {
                revision = revision.max(self.latest_revision_from(manifest.next_offset).await?);
            }
            seen.note_revision(&self.stored_as, revision);
            if found.is_some() {
                lock(&seen.checked_to_serve).insert(self.id.clone());
            }
            // Usually a later revision only shows that a commit came between the reads.
            if found.as_ref().map_or(0, |manifest| manifest.revision) >= revision {
                return Ok(found);
            }
        }
        self.find_manifest().await
    }

    /// The stored manifest, for a caller that will commit or decide on it. Returns `None` if the
    /// partition never had one, and fails as `Damaged` if it is lost or was rolled back.
    pub async fn find_versioned_manifest(&self) -> Result<Option<VersionedManifest>> {
        let seen = &self.archive.seen;
        // Read the evidence before the manifest, so that a concurrent commit cannot look like a
        // rollback.
        let mut revision = seen.revision(&self.stored_as);
        if !lock(&seen.names_checked).contains(&self.stored_as) {
            revision = revision.max(self.objects().await?.latest_revision());
        }
        let copy = self.read_copy().await?;
        let Some(versioned) = self.load().await? else {
            if revision == 0 && !copy.is_ahead_of(&Manifest::default()) {
                return self.archive.exists().await.map(|_| None);
            }
            let error = Error::damaged("it is gone, but the partition had an archive");
            return Err(self.archive.error_at(&self.manifest_key(), error));
        };
        if versioned.manifest.revision < revision || copy.is_ahead_of(&versioned.manifest) {
            return Err(self.rolled_back());
        }
        lock(&seen.names_checked).insert(self.stored_as.clone());
        Ok(Some(VersionedManifest { copy: Some(copy), ..versioned }))
    }

    /// Like `find_manifest`, but also makes the requests that detect a rollback.
    pub async fn checked_manifest(&self) -> Result<Option<Arc<Manifest>>> {
        match self.find_versioned_manifest().await? {
            Some(versioned) => self.history_in(versioned.manifest).await.map(Some),
            None => Ok(None),
        }
    }

    /// The manifest, or an empty one if no sidecar has reached this partition yet.
    pub async fn manifest(&self) -> Result<Arc<Manifest>> {
        Ok(self.find_manifest().await?.unwrap_or_default())
    }
}

//! One partition in the bucket: loading and committing its manifest, and reading its objects.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::manifest::copy::{CopyState, MAX_UNCOPIED_APPENDS};
use super::manifest::{ObjectName, Page};
use super::{Archive, Change, Manifest, ManifestEntry, Segment, SetAsideHistory, topic};
use crate::base::{Error, ErrorKind, Freshness, Result, TopicName};
use crate::format::{Offset, PartitionIndex, TopicId};
use crate::store::{Condition, Version};

const COMMIT_ATTEMPTS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartitionId {
    pub topic: TopicName,
    pub topic_id: TopicId,
    pub index: PartitionIndex,
    /// Present for an earlier history. `topic_id` may then be the id that it is served under.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub set_aside: Option<SetAsideHistory>,
}

impl PartitionId {
    pub fn new(topic: TopicName, topic_id: TopicId, index: PartitionIndex) -> Self {
        Self { topic, topic_id, index, set_aside: None }
    }
}

impl fmt::Display for PartitionId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.set_aside {
            Some(history) => write!(out, "{}.{}-{}", self.topic, history.served_id(), self.index),
            None => write!(out, "{}-{}", self.topic, self.index),
        }
    }
}

/// A manifest, and the version that a write on top of it must name.
#[derive(Clone, Debug)]
pub struct VersionedManifest {
    pub manifest: Arc<Manifest>,
    pub(super) version: Version,
    /// `None` until the manifest's copy has been read.
    pub(super) copy: Option<CopyState>,
}

/// A handle on one partition's archive, or on one of its earlier histories.
#[derive(Clone)]
pub struct Partition {
    pub archive: Archive,
    /// The id that the caller asked for.
    pub id: PartitionId,
    /// The id that its objects were stored and sealed under. This differs from `id` for an earlier
    /// history, and for a topic that got its id after it was first archived.
    pub stored_as: PartitionId,
    pub directory: String,
}

impl Partition {
    pub(super) fn new(archive: Archive, id: PartitionId, stored_under: TopicId) -> Self {
        let directory = format!("{}/{stored_under}/{}", topic::directory(&id.topic), id.index);
        let stored_as = PartitionId::new(id.topic.clone(), stored_under, id.index);
        Self { archive, id, stored_as, directory }
    }

    /// The partition that owns the stored manifest: this one, unless it is an earlier history.
    pub fn current(&self) -> Self {
        Self { id: self.stored_as.clone(), ..self.clone() }
    }

    pub fn key(&self, name: &ObjectName, extension: &str) -> String {
        format!("{}/{name}.{extension}", self.directory)
    }

    pub fn segment_key(&self, segment: &Segment) -> String {
        self.key(&segment.name, segment.format().extension())
    }

    pub fn manifest_key(&self) -> String {
        format!("{}/manifest.json", self.directory)
    }

    /// Reads the stored manifest. `None` does not prove that there never was one: for that, a
    /// reader needs `find_manifest`, and a writer `find_versioned_manifest`.
    pub async fn load(&self) -> Result<Option<VersionedManifest>> {
        let key = self.manifest_key();
        let Some((manifest, version)) = self.archive.read::<Manifest>(&key).await? else {
            return Ok(None);
        };
        manifest.check().map_err(|error| self.archive.error_at(&key, error))?;
        self.archive.seen.note_revision(&self.stored_as, manifest.revision);
        Ok(Some(VersionedManifest { manifest: Arc::new(manifest), version, copy: None }))
    }

    /// Loads the manifest, or creates one that is empty at `start` if there has never been any.
    pub async fn load_or_create(&self, start: Offset, writer: &str) -> Result<VersionedManifest> {
        match self.find_versioned_manifest().await? {
            Some(versioned) => Ok(versioned),
            None => self.create(start, writer).await,
        }
    }

    /// Creates an empty manifest, or loads the one that another writer created first. Call this
    /// only after `find_versioned_manifest` has returned `None`.
    pub async fn create(&self, start: Offset, writer: &str) -> Result<VersionedManifest> {
        let empty = Manifest {
            writer: writer.to_owned(),
            start_offset: start,
            next_offset: start,
            ..Manifest::default()
        };
        match self.write(empty, self.archive.system.token(), Condition::Absent).await {
            Ok(versioned) => Ok(VersionedManifest { copy: Some(CopyState::ABSENT), ..versioned }),
            Err(error) => self.load().await?.ok_or(error),
        }
    }

    /// Brings `versioned` up to date. Fails if the manifest was deleted or rolled back.
    pub async fn refresh(&self, versioned: &mut VersionedManifest) -> Result<()> {
        let revision = versioned.manifest.revision;
        match self.load().await? {
            Some(found) if found.version == versioned.version => {}
            Some(found) if found.manifest.revision > revision => *versioned = found,
            _ => {
                let message =
                    format_args!("it was deleted or rolled back after revision {revision}");
                return Err(self.archive.error_at(&self.manifest_key(), Error::damaged(message)));
            }
        }
        Ok(())
    }

    /// Applies those of `changes` that still make sense, in one conditional write, and leaves
    /// `versioned` up to date. A change that has been applied no longer makes sense, so it is safe
    /// to repeat a commit whose outcome is unknown. Returns true if this call is known to have
    /// written.
    pub async fn commit(
        &self,
        versioned: &mut VersionedManifest,
        changes: &[Change],
    ) -> Result<bool> {
        self.commit_and_copy(versioned, changes, 0).await
    }

    /// Like `commit`, for changes that only append a segment with all of its records. It writes
    /// the manifest's copy only at intervals, so call `back_up` once the appends have stopped.
    pub async fn append(
        &self,
        versioned: &mut VersionedManifest,
        changes: &[Change],
    ) -> Result<bool> {
        self.commit_and_copy(versioned, changes, MAX_UNCOPIED_APPENDS).await
    }

    async fn commit_and_copy(
        &self,
        versioned: &mut VersionedManifest,
        changes: &[Change],
        max_uncopied: u64,
    ) -> Result<bool> {
        let written = self.write_changes(versioned, changes, max_uncopied).await?;
        if written && let Err(error) = self.back_up_below(versioned, Offset::ZERO).await {
            tracing::debug!(%error, "the next commit will bring the manifest's copy up to date");
        }
        Ok(written)
    }

    async fn write_changes(
        &self,
        versioned: &mut VersionedManifest,
        changes: &[Change],
        max_uncopied: u64,
    ) -> Result<bool> {
        for _ in 0..COMMIT_ATTEMPTS {
            let base = versioned.manifest.clone();
            let mut manifest = match self.with_changes(&base, changes).await {
                Ok(Some(manifest)) => manifest,
                Ok(None) => return Ok(false),
                Err(error) if error.kind() == ErrorKind::Damaged => {
                    // A page of an old revision may have been collected.
                    self.refresh(versioned).await?;
                    if versioned.manifest.revision == base.revision {
                        return Err(error);
                    }
                    continue;
                }
                Err(error) => return Err(error),
            };
            // This also keeps a commit from building on a manifest that was rolled back.
            if base.revision > 1 || versioned.copy.is_none() {
                self.back_up_below(versioned, Offset::ZERO).await?;
            }
            let may_go_uncopied = base.uncopied_appends < max_uncopied;
            manifest.uncopied_appends = if may_go_uncopied { base.uncopied_appends + 1 } else { 0 };
            let commit_id = self.archive.system.token();
            let condition = Condition::Unchanged(versioned.version.clone());
            let failure = match self.write(manifest, commit_id.clone(), condition).await {
                Ok(written) => {
                    *versioned = VersionedManifest { copy: versioned.copy.take(), ..written };
                    return Ok(true);
                }
                Err(failure) => failure,
            };
            self.refresh(versioned).await?;
            if versioned.manifest.commit_id == commit_id {
                return Ok(true);
            }
            if versioned.manifest.revision == base.revision && failure.kind() != ErrorKind::Conflict
            {
                return Err(failure);
            }
        }
        let error = Error::new(ErrorKind::Conflict, "other writers keep changing it");
        Err(self.archive.error_at(&self.manifest_key(), error))
    }

    /// Commits changes that need no sidecar. A partition without a manifest gets one that is
    /// empty at `start`, but a manifest that has vanished is never replaced.
    pub async fn amend(&self, changes: Vec<Change>, start: Offset) -> Result<Arc<Manifest>> {
        let mut versioned = self.load_or_create(start, "").await?;
        self.commit(&mut versioned, &self.wrap_changes(changes)).await?;
        // The copy must have the change before success is reported, or `repair` could undo it.
        self.back_up(&mut versioned).await?;
        self.history_in(versioned.manifest).await
    }

    /// Turns changes to this history into changes to the stored manifest. For an earlier history,
    /// that wraps them in `Change::InSetAside`.
    pub fn wrap_changes(&self, changes: Vec<Change>) -> Vec<Change> {
        match self.id.set_aside {
            Some(history) => vec![Change::InSetAside(history.divergence, changes)],
            None => changes,
        }
    }

    /// This history's own manifest: `stored` itself, or an earlier history that `stored` lists.
    pub async fn history_in(&self, stored: Arc<Manifest>) -> Result<Arc<Manifest>> {
        match self.id.set_aside {
            Some(history) => self.set_aside_in(&stored, history.divergence).await.map(Arc::new),
            None => Ok(stored),
        }
    }

    /// Passes `result` on, but turns `Damaged` into `Conflict` if objects may have been collected
    /// since the manifest `read` was loaded. The reader should then load the manifest again.
    pub async fn unless_collected<T>(&self, read: &Manifest, result: Result<T>) -> Result<T> {
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Damaged) {
            self.check_not_collected(read).await?;
        }
        result
    }

    /// Fails with `Conflict` if objects that the manifest `read` lists may have been collected.
    pub async fn check_not_collected(&self, read: &Manifest) -> Result<()> {
        if self.current().manifest().await?.fence.raised_at <= read.revision {
            return Ok(());
        }
        let error = Error::new(ErrorKind::Conflict, "its objects were replaced during the read");
        Err(error.at(&self.id).remedy("try again, or raise maintain.delete_grace"))
    }

    /// Writes `manifest` as its next revision, with one attempt and no copy. See `commit`.
    pub async fn write(
        &self,
        manifest: Manifest,
        commit_id: String,
        condition: Condition,
    ) -> Result<VersionedManifest> {
        let manifest = Manifest { revision: manifest.revision + 1, commit_id, ..manifest };
        manifest.check().map_err(|error| error.at("refusing to write a manifest"))?;
        let version = self.archive.write(&self.manifest_key(), &manifest, condition).await?;
        self.archive.seen.note_revision(&self.stored_as, manifest.revision);
        Ok(VersionedManifest { manifest: Arc::new(manifest), version, copy: None })
    }

    pub async fn page(&self, page: &Page) -> Result<Arc<Vec<ManifestEntry>>> {
        let key = self.key(&page.name, "page");
        let load = || {
            let archive = self.archive.clone();
            let key = key.clone();
            let page = page.clone();
            async move {
                let found = archive.read::<Vec<ManifestEntry>>(&key).await?;
                let (entries, _) = found.ok_or_else(|| archive.error_at(&key, missing_object()))?;
                if !page.matches(&entries) {
                    return Err(archive.error_at(&key, mismatched_object()));
                }
                Ok(Arc::new(entries))
            }
        };
        self.archive.caches.pages.get(key.clone(), Freshness::IMMUTABLE, load).await
    }
}

pub(super) fn missing_object() -> Error {
    Error::damaged("the manifest lists it, but it does not exist")
}

pub(super) fn mismatched_object() -> Error {
    Error::damaged("it differs from what the manifest says of it")
}

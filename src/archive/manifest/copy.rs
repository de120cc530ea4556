//! The manifest's copy, which is written after a commit. It shows that a manifest was rolled back,
//! and tells `repair` what was trimmed, compacted or set aside. Each page has a copy too. Copies
//! are seldom read, so they are compressed to keep a commit small.
//!
//! A commit that only appends a segment may leave the copy behind, which saves a third of a quiet
//! partition's writes. The segment's own object then tells `repair` all that the copy would.

use crate::archive::topic::COPIES;
use crate::archive::{
    Manifest, ManifestEntry, ObjectName, ObjectState, PAGE_COPY, Page, Partition, VersionedManifest,
};
use crate::base::{Error, ErrorKind, Result};
use crate::format::{Offset, document};
use crate::store::Condition;

/// The most revisions by which a copy may be behind.
pub const MAX_UNCOPIED_APPENDS: u64 = 16;
const ATTEMPTS: usize = 4;

/// The manifest's copy, as last read or written. Revision 0 means absent or damaged.
#[derive(Clone, Debug)]
pub(in crate::archive) struct CopyState {
    pub revision: u64,
    commit_id: String,
    next_offset: Offset,
    condition: Condition,
}

impl CopyState {
    pub const ABSENT: Self = Self {
        revision: 0,
        commit_id: String::new(),
        next_offset: Offset::ZERO,
        condition: Condition::Absent,
    };

    fn of(manifest: &Manifest, condition: Condition) -> Self {
        Self {
            revision: manifest.revision,
            commit_id: manifest.commit_id.clone(),
            next_offset: manifest.next_offset,
            condition,
        }
    }

    /// Whether the copy records a commit that `manifest` does not include.
    pub fn is_ahead_of(&self, manifest: &Manifest) -> bool {
        self.revision > manifest.revision
            || (self.revision == manifest.revision && self.commit_id != manifest.commit_id)
    }
}

fn checked(manifest: Manifest) -> Result<Manifest> {
    manifest.check().map(|()| manifest)
}

impl VersionedManifest {
    /// Whether the copy may lack some of the manifest's appends.
    pub fn has_uncopied_appends(&self) -> bool {
        let is_copied = |copy: &CopyState| copy.revision >= self.manifest.revision;
        self.manifest.uncopied_appends > 0 && !self.copy.as_ref().is_some_and(is_copied)
    }
}

impl Partition {
    /// The copy is outside the partition's directory, so that it reveals the loss of that whole
    /// directory.
    pub fn copy_key(&self) -> String {
        format!("{COPIES}/{}/manifest-copy", self.directory)
    }

    /// Reads the manifest. Offsets that are out of order count as damage.
    pub async fn examine_manifest(&self) -> Result<ObjectState<Manifest>> {
        let decode = |bytes: &[u8]| document::decode(bytes).and_then(checked);
        self.archive.examine_with(&self.manifest_key(), decode).await
    }

    pub async fn examine_copy(&self) -> Result<ObjectState<Manifest>> {
        let decode = |bytes: &[u8]| document::decode_compressed(bytes).and_then(checked);
        self.archive.examine_with(&self.copy_key(), decode).await
    }

    pub(in crate::archive) async fn read_copy(&self) -> Result<CopyState> {
        let found = self.examine_copy().await?;
        Ok(CopyState::of(found.sound().unwrap_or(&Manifest::default()), found.condition()))
    }

    /// Makes the copy at least as new as `versioned`. Fails if the manifest was rolled back.
    pub async fn back_up(&self, versioned: &mut VersionedManifest) -> Result<()> {
        self.back_up_below(versioned, Offset::MAX).await
    }

    /// Like `back_up`, but the copy may go on lacking the uncopied appends from `end` on.
    pub async fn back_up_below(
        &self,
        versioned: &mut VersionedManifest,
        end: Offset,
    ) -> Result<()> {
        for _ in 0..ATTEMPTS {
            let copy = match versioned.copy.take() {
                Some(copy) => copy,
                None => self.read_copy().await?,
            };
            if copy.is_ahead_of(&versioned.manifest) {
                // Usually another writer has just committed, and then the manifest is ahead too.
                let current = self.load().await?.filter(|it| !copy.is_ahead_of(&it.manifest));
                return current.map(drop).ok_or_else(|| self.rolled_back());
            }
            let may_lack =
                if end <= copy.next_offset { versioned.manifest.uncopied_appends } else { 0 };
            if versioned.manifest.revision - copy.revision <= may_lack {
                versioned.copy = Some(copy);
                return Ok(());
            }
            let bytes = document::encode_compressed(&*versioned.manifest)?;
            match self.archive.store.put(&self.copy_key(), vec![bytes], copy.condition).await {
                Ok(version) => {
                    versioned.copy =
                        Some(CopyState::of(&versioned.manifest, Condition::Unchanged(version)));
                    return Ok(());
                }
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                Err(error) => return Err(error),
            }
        }
        let error = Error::new(ErrorKind::Conflict, "other writers keep changing it");
        Err(self.archive.error_at(&self.copy_key(), error))
    }

    /// Writes a page and its copy.
    pub async fn write_page(&self, name: &ObjectName, entries: &Vec<ManifestEntry>) -> Result<()> {
        self.archive.write(&self.key(name, "page"), entries, Condition::Always).await?;
        let copy = document::encode_compressed(entries)?;
        let key = self.key(name, PAGE_COPY);
        self.archive.store.put(&key, vec![copy], Condition::Always).await.map(drop)
    }

    /// The entries in the page's copy, or `None` if the copy is absent or damaged.
    pub async fn page_copy(&self, page: &Page) -> Result<Option<Vec<ManifestEntry>>> {
        let key = self.key(&page.name, PAGE_COPY);
        let found = self.archive.examine_with(&key, document::decode_compressed::<Vec<_>>).await?;
        Ok(found.sound().filter(|entries| page.matches(entries)).cloned())
    }

    pub fn rolled_back(&self) -> Error {
        let error = Error::damaged("it was rolled back: other objects stem from a later revision");
        self.archive.error_at(&self.manifest_key(), error)
    }
}

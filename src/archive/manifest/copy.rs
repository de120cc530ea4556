//! The manifest's copy, which is written after each commit. It shows that a manifest was rolled
//! back, and tells `repair` what was trimmed, compacted or set aside. Each page has a copy too.

use std::io::Read;

use crate::archive::bucket::MAX_METADATA_LEN;
use crate::archive::topic::COPIES;
use crate::archive::{
    Manifest, ManifestEntry, ObjectName, ObjectState, PAGE_COPY, Page, Partition, VersionedManifest,
};
use crate::base::{Error, ErrorKind, IfPresent, Result};
use crate::format::document;
use crate::store::Condition;

const ATTEMPTS: usize = 4;

/// The manifest's copy, as last read or written. Revision 0 means absent or damaged.
#[derive(Clone, Debug)]
pub(in crate::archive) struct CopyState {
    pub revision: u64,
    commit_id: String,
    condition: Condition,
}

impl CopyState {
    pub const ABSENT: Self =
        Self { revision: 0, commit_id: String::new(), condition: Condition::Absent };

    fn of(manifest: &Manifest, condition: Condition) -> Self {
        Self { revision: manifest.revision, commit_id: manifest.commit_id.clone(), condition }
    }

    /// Whether the copy records a commit that `manifest` does not include.
    pub fn is_ahead_of(&self, manifest: &Manifest) -> bool {
        self.revision > manifest.revision
            || (self.revision == manifest.revision && self.commit_id != manifest.commit_id)
    }
}

impl Partition {
    /// The copy is outside the partition's directory, so that it reveals the loss of that whole
    /// directory.
    pub fn copy_key(&self) -> String {
        format!("{COPIES}/{}/manifest-copy.json", self.directory)
    }

    /// Reads the manifest or its copy at `key`. Offsets that are out of order count as damage.
    pub async fn examine(&self, key: &str) -> Result<ObjectState<Manifest>> {
        Ok(match self.archive.examine::<Manifest>(key).await? {
            ObjectState::Sound(manifest, version) if manifest.check().is_err() => {
                ObjectState::Damaged(version)
            }
            other => other,
        })
    }

    pub(in crate::archive) async fn read_copy(&self) -> Result<CopyState> {
        let found = self.examine(&self.copy_key()).await?;
        Ok(CopyState::of(found.sound().unwrap_or(&Manifest::default()), found.condition()))
    }

    /// Makes the copy at least as new as `versioned`. Fails if the manifest was rolled back.
    pub async fn back_up(&self, versioned: &mut VersionedManifest) -> Result<()> {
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
            if copy.revision == versioned.manifest.revision {
                versioned.copy = Some(copy);
                return Ok(());
            }
            match self.archive.write(&self.copy_key(), &*versioned.manifest, copy.condition).await {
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

    /// Writes a page and its copy. Only `repair` reads the copy, so it is compressed to keep the
    /// commit small.
    pub async fn write_page(&self, name: &ObjectName, entries: &Vec<ManifestEntry>) -> Result<()> {
        self.archive.write(&self.key(name, "page"), entries, Condition::Always).await?;
        let copy = zstd::encode_all(&*document::encode(entries)?, 1).map_err(Error::unavailable)?;
        let key = self.key(name, PAGE_COPY);
        self.archive.store.put(&key, vec![copy.into()], Condition::Always).await.map(drop)
    }

    /// The entries in the page's copy, or `None` if the copy is absent or damaged.
    pub async fn page_copy(&self, page: &Page) -> Result<Option<Vec<ManifestEntry>>> {
        let key = self.key(&page.name, PAGE_COPY);
        let found = self.archive.store.get(&key, MAX_METADATA_LEN).await.if_present()?;
        let entries = found.and_then(|(bytes, _)| {
            let mut text = Vec::new();
            zstd::Decoder::new(&*bytes).ok()?.take(MAX_METADATA_LEN).read_to_end(&mut text).ok()?;
            document::decode::<Vec<ManifestEntry>>(&text).ok()
        });
        Ok(entries.filter(|entries| page.matches(entries)))
    }

    pub fn rolled_back(&self) -> Error {
        let error = Error::damaged("it was rolled back: other objects stem from a later revision");
        self.archive.error_at(&self.manifest_key(), error)
    }
}

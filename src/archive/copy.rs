//! The manifest's copy, which is written after each commit. It shows that a manifest was rolled
//! back, and tells `repair` what was trimmed, compacted or set aside. Each page has a copy too.

use std::io::Read;

use super::bucket::MAX_METADATA_LEN;
use super::store::{Condition, Version};
use super::topic::COPIES;
use super::{Archive, Entry, Manifest, ObjectName, PAGE_COPY, Page, Partition, Snapshot};
use crate::error::{Error, ErrorKind, IfPresent, Result};
use crate::format::{Document, document};

const ATTEMPTS: usize = 4;

/// What the store has under a key, for a caller that may replace it.
#[derive(Clone, Debug)]
pub enum Found<T> {
    Absent,
    Damaged(Version),
    Sound(T, Version),
}

impl<T> Found<T> {
    pub fn sound(&self) -> Option<&T> {
        if let Self::Sound(contents, _) = self { Some(contents) } else { None }
    }

    /// For a write that replaces just this.
    pub fn condition(&self) -> Condition {
        match self {
            Self::Absent => Condition::Absent,
            Self::Damaged(version) | Self::Sound(_, version) => {
                Condition::Unchanged(version.clone())
            }
        }
    }
}

/// The copy, as last read or written. Revision 0 stands for one that is absent or damaged.
#[derive(Clone, Debug)]
pub(super) struct CopyState {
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

    /// Whether it records a commit that `manifest` does not stem from.
    pub fn is_ahead_of(&self, manifest: &Manifest) -> bool {
        self.revision > manifest.revision
            || (self.revision == manifest.revision && self.commit_id != manifest.commit_id)
    }
}

impl Archive {
    pub async fn examine<T: Document>(&self, key: &str) -> Result<Found<T>> {
        let Some((bytes, version)) = self.store.get(key, MAX_METADATA_LEN).await.if_present()?
        else {
            return Ok(Found::Absent);
        };
        match document::decode(&bytes) {
            Ok(contents) => Ok(Found::Sound(contents, version)),
            Err(error) if error.kind() == ErrorKind::Damaged => Ok(Found::Damaged(version)),
            Err(error) => Err(self.blame(key, error)),
        }
    }
}

impl Partition {
    /// Away from the partition's directory, so that it shows the loss of all of that.
    pub fn copy_key(&self) -> String {
        format!("{COPIES}/{}/manifest-copy.json", self.directory)
    }

    /// The manifest or its copy.
    pub async fn examine(&self, key: &str) -> Result<Found<Manifest>> {
        Ok(match self.archive.examine::<Manifest>(key).await? {
            Found::Sound(manifest, version) if manifest.check().is_err() => Found::Damaged(version),
            other => other,
        })
    }

    pub(super) async fn read_copy(&self) -> Result<CopyState> {
        let found = self.examine(&self.copy_key()).await?;
        Ok(CopyState::of(found.sound().unwrap_or(&Manifest::default()), found.condition()))
    }

    /// Makes the copy at least as new as `known`. Fails if the manifest was rolled back.
    pub async fn back_up(&self, known: &mut Snapshot) -> Result<()> {
        for _ in 0..ATTEMPTS {
            let copy = match known.copy.take() {
                Some(copy) => copy,
                None => self.read_copy().await?,
            };
            if copy.is_ahead_of(&known.manifest) {
                // Usually another writer has just committed, and then the manifest is ahead too.
                let current = self.load().await?.filter(|it| !copy.is_ahead_of(&it.manifest));
                return current.map(drop).ok_or_else(|| self.rolled_back());
            }
            if copy.revision == known.manifest.revision {
                known.copy = Some(copy);
                return Ok(());
            }
            match self.archive.write(&self.copy_key(), &*known.manifest, copy.condition).await {
                Ok(version) => {
                    known.copy =
                        Some(CopyState::of(&known.manifest, Condition::Unchanged(version)));
                    return Ok(());
                }
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                Err(error) => return Err(error),
            }
        }
        let error = Error::new(ErrorKind::Conflict, "other writers keep changing it");
        Err(self.archive.blame(&self.copy_key(), error))
    }

    /// Only `repair` reads the copy, so it is compressed to keep the commit small.
    pub async fn write_page(&self, name: &ObjectName, entries: &Vec<Entry>) -> Result<()> {
        self.archive.write(&self.key(name, "page"), entries, Condition::Always).await?;
        let copy = zstd::encode_all(&*document::encode(entries)?, 1).map_err(Error::unavailable)?;
        let key = self.key(name, PAGE_COPY);
        self.archive.store.put(&key, vec![copy.into()], Condition::Always).await.map(drop)
    }

    /// `None` if it is absent or damaged.
    pub async fn page_copy(&self, page: &Page) -> Result<Option<Vec<Entry>>> {
        let key = self.key(&page.name, PAGE_COPY);
        let found = self.archive.store.get(&key, MAX_METADATA_LEN).await.if_present()?;
        let entries = found.and_then(|(bytes, _)| {
            let mut text = Vec::new();
            zstd::Decoder::new(&*bytes).ok()?.take(MAX_METADATA_LEN).read_to_end(&mut text).ok()?;
            document::decode::<Vec<Entry>>(&text).ok()
        });
        Ok(entries.filter(|entries| page.lists(entries)))
    }

    pub fn rolled_back(&self) -> Error {
        let error = Error::damaged("it was rolled back: other objects stem from a later revision");
        self.archive.blame(&self.manifest_key(), error)
    }
}

//! One partition in the bucket: loading and committing its manifest, and reading its objects.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::bucket::MAX_METADATA_LEN;
use super::draft::Draft;
use super::manifest::{Extent, ObjectName, Page};
use super::segment_index::Chunk;
use super::store::{Condition, Version};
use super::{Archive, Change, Entry, Freshness, Manifest, Segment, SegmentIndex, topic};
use crate::error::{Error, ErrorKind, IfPresent, Result};
use crate::format::{Offset, PartitionIndex, TopicId, TopicName, crc32c};

const COMMIT_ATTEMPTS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartitionId {
    pub topic: TopicName,
    pub topic_id: TopicId,
    pub index: PartitionIndex,
}

impl fmt::Display for PartitionId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}-{}", self.topic, self.index)
    }
}

/// A manifest, and the version that a write on top of it must name.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub manifest: Arc<Manifest>,
    version: Version,
}

#[derive(Clone)]
pub struct Partition {
    pub archive: Archive,
    pub id: PartitionId,
    pub directory: String,
}

impl Partition {
    pub(super) fn new(archive: Archive, id: PartitionId) -> Self {
        let directory = format!("{}/{}/{}", topic::directory(&id.topic), id.topic_id, id.index);
        Self { archive, id, directory }
    }

    pub fn key(&self, name: &ObjectName, extension: &str) -> String {
        format!("{}/{name}.{extension}", self.directory)
    }

    fn manifest_key(&self) -> String {
        format!("{}/manifest.json", self.directory)
    }

    pub async fn load(&self) -> Result<Option<Snapshot>> {
        let key = self.manifest_key();
        let Some((manifest, version)) = self.archive.read::<Manifest>(&key).await? else {
            return Ok(None);
        };
        manifest.check().map_err(|error| self.archive.blame(&key, error))?;
        Ok(Some(Snapshot { manifest: Arc::new(manifest), version }))
    }

    /// The manifest, or an empty one if no sidecar has reached this partition yet.
    pub async fn manifest(&self) -> Result<Arc<Manifest>> {
        Ok(self.load().await?.map(|snapshot| snapshot.manifest).unwrap_or_default())
    }

    /// Loads the manifest, or creates one that is empty at `start`.
    pub async fn load_or_create(&self, start: Offset, writer: &str) -> Result<Snapshot> {
        if let Some(snapshot) = self.load().await? {
            return Ok(snapshot);
        }
        let empty = Manifest {
            writer: writer.to_owned(),
            start_offset: start,
            next_offset: start,
            ..Manifest::default()
        };
        match self.write(empty, self.archive.ambient.token(), Condition::Absent).await {
            Ok(snapshot) => Ok(snapshot),
            Err(error) => self.load().await?.ok_or(error),
        }
    }

    pub async fn refresh(&self, known: &mut Snapshot) -> Result<()> {
        match self.load().await? {
            Some(found) if found.manifest.revision >= known.manifest.revision => *known = found,
            _ => {
                let message = format_args!(
                    "it was deleted or rolled back after revision {}",
                    known.manifest.revision
                );
                return Err(self.archive.blame(&self.manifest_key(), Error::damaged(message)));
            }
        }
        Ok(())
    }

    /// Applies those of `changes` that still make sense, in one conditional write, and leaves
    /// `known` up to date. A change that has been applied no longer makes sense, so it is safe
    /// to repeat a commit whose outcome is unknown.
    pub async fn commit(&self, known: &mut Snapshot, changes: &[Change]) -> Result<()> {
        for _ in 0..COMMIT_ATTEMPTS {
            let base = known.manifest.clone();
            let mut draft = Draft::new(self, Manifest::clone(&base));
            let Some(manifest) = draft.apply(changes).await? else { return Ok(()) };
            let (commit_id, condition) =
                (self.archive.ambient.token(), Condition::Unchanged(known.version.clone()));
            let failure = match self.write(manifest, commit_id.clone(), condition).await {
                Ok(written) => {
                    *known = written;
                    return Ok(());
                }
                Err(failure) => failure,
            };
            self.refresh(known).await?;
            if known.manifest.commit_id == commit_id {
                return Ok(());
            }
            if known.manifest.revision == base.revision && failure.kind() != ErrorKind::Conflict {
                return Err(failure);
            }
        }
        let error = Error::new(ErrorKind::Conflict, "other writers keep changing it");
        Err(self.archive.blame(&self.manifest_key(), error))
    }

    async fn write(
        &self,
        manifest: Manifest,
        commit_id: String,
        condition: Condition,
    ) -> Result<Snapshot> {
        let manifest = Manifest { revision: manifest.revision + 1, commit_id, ..manifest };
        manifest.check().map_err(|error| error.at("refusing to write a manifest"))?;
        let version = self.archive.write(&self.manifest_key(), &manifest, condition).await?;
        Ok(Snapshot { manifest: Arc::new(manifest), version })
    }

    pub async fn page(&self, page: &Page) -> Result<Arc<Vec<Entry>>> {
        let key = self.key(&page.name, "page");
        let load = || {
            let (archive, key, page) = (self.archive.clone(), key.clone(), page.clone());
            async move {
                let found = archive.read::<Vec<Entry>>(&key).await?;
                let (entries, _) = found.ok_or_else(|| archive.blame(&key, missing()))?;
                // Falling levels rule out a cycle.
                if Extent::of(&entries) != Some(page.extent)
                    || entries.iter().any(|entry| entry.level() >= page.level)
                {
                    return Err(archive.blame(&key, mismatched()));
                }
                Ok(Arc::new(entries))
            }
        };
        self.archive.caches.pages.get(key.clone(), Freshness::IMMUTABLE, load).await
    }

    pub async fn index(&self, segment: &Segment) -> Result<Arc<SegmentIndex>> {
        let key = self.key(&segment.name, "indexes");
        let load = || {
            let (archive, key, len) = (self.archive.clone(), key.clone(), segment.bytes);
            async move {
                let found = archive.store.get(&key, MAX_METADATA_LEN).await.if_present()?;
                let index =
                    found.ok_or_else(missing).and_then(|(bytes, _)| SegmentIndex::decode(&bytes));
                let index = index.map_err(|error| archive.blame(&key, error))?;
                if index.log_len() != len {
                    return Err(archive.blame(&key, mismatched()));
                }
                Ok(Arc::new(index))
            }
        };
        self.archive.caches.indexes.get(key.clone(), Freshness::IMMUTABLE, load).await
    }

    /// The verified bytes of one of the chunks in `index`.
    pub async fn chunk(&self, segment: &Segment, index: &SegmentIndex, at: usize) -> Result<Bytes> {
        let key = self.key(&segment.name, "log");
        let load = || {
            let first = index.chunks[..at].last().map_or(segment.offsets.start, |c| c.next_offset);
            download(self.archive.clone(), key.clone(), index.chunks[at].clone(), first)
        };
        self.archive.caches.chunks.get((key.clone(), at), Freshness::IMMUTABLE, load).await
    }
}

async fn download(archive: Archive, key: String, chunk: Chunk, first: Offset) -> Result<Bytes> {
    let _lease = archive.caches.downloads.lease(chunk.len).await;
    let found = archive.store.get_range(&key, chunk.range()).await.if_present()?;
    let bytes = found.ok_or_else(|| archive.blame(&key, missing()))?;
    if bytes.len() as u64 != chunk.len || crc32c(&bytes) != chunk.crc {
        let (position, last) = (chunk.position, chunk.next_offset + -1);
        let message =
            format_args!("offsets {first} to {last}, from byte {position}, fail their checksum");
        return Err(archive.blame(&key, Error::damaged(message)));
    }
    Ok(bytes)
}

fn missing() -> Error {
    Error::damaged("the manifest lists it, but it does not exist")
}

fn mismatched() -> Error {
    Error::damaged("it differs from what the manifest says of it")
}

//! Deletes objects that no manifest lists.
//!
//! They are first written down in a `.garbage` note, which starts their grace period. When that is
//! over, a fence in the manifest stops any commit that could still list them, and those that it
//! does not list then are deleted. Safety rests on the fence alone. The clock only spares readers
//! and slow uploads from starting again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use super::Action;
use crate::archive::store::Condition;
use crate::archive::{Change, Entry, Manifest, ObjectName, Partition, Snapshot};
use crate::error::{Error, ErrorKind, IfPresent, Result};
use crate::format::{Document, FileKind, Timestamp};

pub(super) const NOTE: &str = "garbage";
const KINDS: [&str; 3] = ["log", "indexes", "page"];
const MAX_NOTED: usize = 200_000;
const PARALLEL_DELETES: usize = 16;

#[derive(Default, Serialize, Deserialize)]
struct Note {
    noted_at: Timestamp,
    names: BTreeSet<ObjectName>,
}

impl Document for Note {
    const KIND: FileKind = FileKind::GARBAGE;
}

/// The key and size of each object under a name.
type Objects = BTreeMap<ObjectName, Vec<(String, u64)>>;

fn totals(objects: &Objects) -> (u64, u64) {
    (
        objects.values().flatten().count() as u64,
        objects.values().flatten().map(|(_, len)| len).sum(),
    )
}

pub(super) struct Sweep<'a> {
    pub partition: &'a Partition,
    pub grace: Duration,
    pub dry_run: bool,
}

impl Sweep<'_> {
    /// Returns when the next sweep is due.
    pub async fn run(
        &self,
        snapshot: &mut Snapshot,
        actions: &mut Vec<Action>,
    ) -> Result<Timestamp> {
        let (partition, archive) = (self.partition, &self.partition.archive);
        let (mut unlisted, note_keys) = self.list().await?;
        // Read after the listing, so that what was committed meanwhile is not taken for garbage.
        partition.refresh(snapshot).await?;
        let (examined, now) = (snapshot.manifest.clone(), archive.ambient.now());
        self.spare_listed(&examined, &mut unlisted).await?;
        if unlisted.keys().any(|name| name.revision() > Some(examined.revision)) {
            let error = Error::refused(
                "an object is newer than the manifest, which must have been rolled back",
            );
            let error =
                error.remedy("put the latest manifest back, or remove such objects by hand");
            return Err(error.at(archive.store.url_of(&partition.directory)));
        }

        let (mut doomed, mut spent, mut next) = (Objects::new(), Vec::new(), now + self.grace);
        for key in note_keys {
            let note = match archive.read::<Note>(&key).await {
                // Its objects are noted again.
                Err(error) if error.kind() == ErrorKind::Damaged => Note::default(),
                other => other?.map(|(note, _)| note).unwrap_or_default(),
            };
            let noted: Objects =
                note.names.iter().filter_map(|name| unlisted.remove_entry(name)).collect();
            if noted.is_empty() || now.since(note.noted_at) >= self.grace {
                doomed.extend(noted);
                spent.push(key);
            } else {
                next = next.min(note.noted_at + self.grace);
            }
        }
        if self.grace.is_zero() {
            doomed.append(&mut unlisted);
        }
        if !self.dry_run {
            self.fence(snapshot, &mut doomed).await?;
            self.delete(doomed.values().flatten().map(|(key, _)| key.clone()).collect()).await?;
            self.delete(spent).await?;
            self.note(&unlisted, examined.revision, now).await?;
        }
        let [(deleted, deleted_bytes), (noted, noted_bytes)] = [&doomed, &unlisted].map(totals);
        actions.extend(
            (deleted > 0).then_some(Action::Collect { objects: deleted, bytes: deleted_bytes }),
        );
        actions.extend((noted > 0).then_some(Action::Note { objects: noted, bytes: noted_bytes }));
        Ok(next)
    }

    /// The objects that a manifest could list, and the notes. Anything else is not ours to delete.
    async fn list(&self) -> Result<(Objects, Vec<String>)> {
        let (mut objects, mut notes) = (Objects::new(), Vec::new());
        for object in self.partition.archive.store.list(&self.partition.directory).await?.objects {
            let Some((name, kind)) = object.name.split_once('.') else { continue };
            let Some(name) =
                ObjectName::try_from(name.to_owned()).ok().filter(|name| name.revision().is_some())
            else {
                continue;
            };
            let key = self.partition.key(&name, kind);
            match kind {
                NOTE => notes.push(key),
                _ if KINDS.contains(&kind) => {
                    objects.entry(name).or_default().push((key, object.len))
                }
                _ => {}
            }
        }
        Ok((objects, notes))
    }

    async fn spare_listed(&self, manifest: &Manifest, objects: &mut Objects) -> Result<()> {
        let superseded = manifest.divergences.iter().map(|divergence| &divergence.entries);
        for entries in superseded.chain([&manifest.entries]).collect::<Vec<_>>() {
            let mut walk = self.partition.walk(entries, |_| true);
            while let Some(entry) = walk.next_entry().await? {
                objects.remove(match &entry {
                    Entry::Segment(segment) => &segment.name,
                    Entry::Page(page) => &page.name,
                });
            }
        }
        Ok(())
    }

    /// Leaves in `doomed` what no manifest lists, or ever can.
    async fn fence(&self, snapshot: &mut Snapshot, doomed: &mut Objects) -> Result<()> {
        let Some(latest) = doomed.keys().filter_map(ObjectName::revision).max() else {
            return Ok(());
        };
        let fence = Change::Fence { below: latest + 1, examined: snapshot.manifest.revision };
        self.partition.commit(snapshot, &[fence]).await?;
        self.spare_listed(&snapshot.manifest, doomed).await
    }

    async fn delete(&self, keys: Vec<String>) -> Result<()> {
        let store = &self.partition.archive.store;
        let deletes = futures::stream::iter(keys)
            .map(|key| async move { store.delete(&key).await.if_present().map(drop) });
        deletes.buffer_unordered(PARALLEL_DELETES).try_collect().await
    }

    async fn note(&self, objects: &Objects, revision: u64, noted_at: Timestamp) -> Result<()> {
        let (archive, names) = (&self.partition.archive, Vec::from_iter(objects.keys().cloned()));
        for names in names.chunks(MAX_NOTED) {
            let key = self
                .partition
                .key(&ObjectName::new(None, revision, &archive.ambient.token()), NOTE);
            archive
                .write(
                    &key,
                    &Note { noted_at, names: names.iter().cloned().collect() },
                    Condition::Always,
                )
                .await?;
        }
        Ok(())
    }
}

/// Deletes all of a partition's records now, and returns their size. The manifest stays, so that
/// no sidecar uploads them again.
pub async fn remove(partition: &Partition) -> Result<u64> {
    let Some(mut snapshot) = partition.load().await? else { return Ok(0) };
    let (_, bytes) = snapshot.manifest.size();
    partition.commit(&mut snapshot, &[Change::Clear]).await?;
    Sweep { partition, grace: Duration::ZERO, dry_run: false }
        .run(&mut snapshot, &mut Vec::new())
        .await?;
    Ok(bytes)
}

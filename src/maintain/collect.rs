//! Deletes objects that no manifest lists.
//!
//! They are first written down in a `.garbage` note, which starts their grace period. When that is
//! over, a fence in the manifest stops any commit that could still list them, and those that it
//! does not list then are deleted. Safety rests on the fence alone. The clock only spares readers
//! and slow uploads from starting again.
//!
//! An object that holds offsets which the archive lacks is never garbage. `repair` can list it.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use super::Action;
use crate::archive::{
    Change, GARBAGE_NOTE, Manifest, ObjectName, Partition, PartitionObjects, VersionedManifest,
};
use crate::base::{ErrorKind, IfPresent, Result, Timestamp};
use crate::format::{Document, FileKind};
use crate::store::Condition;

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

/// How many there are, and their bytes.
fn totals(objects: &PartitionObjects) -> (u64, u64) {
    let each = || objects.0.values().flat_map(|by_extension| by_extension.values());
    (each().count() as u64, each().map(|object| object.len).sum())
}

pub(super) struct Sweep<'a> {
    pub partition: &'a Partition,
    pub grace: Duration,
    pub dry_run: bool,
    /// For `remove`, which wants no record to survive.
    pub deletes_recoverable: bool,
}

impl Sweep<'_> {
    /// Returns when the next grace period ends, if any has begun.
    pub async fn run(
        &self,
        snapshot: &mut VersionedManifest,
        actions: &mut Vec<Action>,
    ) -> Result<Option<Timestamp>> {
        let partition = self.partition;
        let mut unlisted = partition.objects().await?;
        // Read after the listing, so that what was committed meanwhile is not taken for garbage.
        partition.refresh(snapshot).await?;
        let examined = snapshot.manifest.clone();
        if unlisted.latest_revision() > examined.revision {
            return Err(partition.rolled_back());
        }
        let notes = unlisted.0.extract_if(.., |_, objects| objects.contains_key(GARBAGE_NOTE));
        let notes: Vec<String> =
            notes.map(|(name, _)| partition.key(&name, GARBAGE_NOTE)).collect();
        self.spare(&examined, &mut unlisted).await?;

        let now = partition.archive.system.now();
        let mut doomed = PartitionObjects::default();
        let mut spent = Vec::new();
        let mut waiting_since = Vec::new();
        for key in notes {
            let note = match partition.archive.read::<Note>(&key).await {
                // Its objects are noted again.
                Err(error) if error.kind() == ErrorKind::Damaged => Note::default(),
                other => other?.map(|(note, _)| note).unwrap_or_default(),
            };
            let noted: Vec<_> =
                note.names.iter().filter_map(|name| unlisted.0.remove_entry(name)).collect();
            if noted.is_empty() || now.since(note.noted_at) >= self.grace {
                doomed.0.extend(noted);
                spent.push(key);
            } else {
                waiting_since.push(note.noted_at);
            }
        }
        if self.grace.is_zero() {
            doomed.0.append(&mut unlisted.0);
        }
        if !self.dry_run {
            self.fence(snapshot, &mut doomed).await?;
            // The manifest's copy must not list what is about to go.
            partition.back_up(snapshot).await?;
            let keys = doomed.0.iter().flat_map(|(name, objects)| {
                objects.keys().map(move |extension| partition.key(name, extension))
            });
            self.delete(keys.collect()).await?;
            self.delete(spent).await?;
            self.note(&unlisted, examined.revision, now).await?;
        }
        let (objects, bytes) = totals(&doomed);
        actions.extend((objects > 0).then_some(Action::Collect { objects, bytes }));
        let (objects, bytes) = totals(&unlisted);
        actions.extend((objects > 0).then_some(Action::Note { objects, bytes }));
        waiting_since.extend((objects > 0).then_some(now));
        Ok(waiting_since.into_iter().min().map(|since| since + self.grace))
    }

    /// Takes out of `objects` what is no garbage under `manifest`.
    async fn spare(&self, manifest: &Manifest, objects: &mut PartitionObjects) -> Result<()> {
        self.partition.remove_listed(manifest, objects).await?;
        if !self.deletes_recoverable {
            for (name, _) in self.partition.recoverable(manifest, objects).await? {
                objects.0.remove(&name);
            }
        }
        Ok(())
    }

    /// Leaves in `doomed` what no manifest lists, or ever can.
    async fn fence(
        &self,
        snapshot: &mut VersionedManifest,
        doomed: &mut PartitionObjects,
    ) -> Result<()> {
        if doomed.0.is_empty() {
            return Ok(());
        }
        let below = doomed.latest_revision() + 1;
        let fence = Change::Fence { below, examined: snapshot.manifest.revision };
        self.partition.commit(snapshot, &[fence]).await?;
        self.spare(&snapshot.manifest, doomed).await
    }

    async fn delete(&self, keys: Vec<String>) -> Result<()> {
        let store = &self.partition.archive.store;
        let deletes = futures::stream::iter(keys)
            .map(|key| async move { store.delete(&key).await.if_present().map(drop) });
        deletes.buffer_unordered(PARALLEL_DELETES).try_collect().await
    }

    async fn note(
        &self,
        objects: &PartitionObjects,
        revision: u64,
        noted_at: Timestamp,
    ) -> Result<()> {
        let (archive, names) = (&self.partition.archive, Vec::from_iter(objects.0.keys().cloned()));
        for names in names.chunks(MAX_NOTED) {
            let key = self
                .partition
                .key(&ObjectName::new(None, revision, &archive.system.token()), GARBAGE_NOTE);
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

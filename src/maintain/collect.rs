//! Deletes objects that no manifest lists.
//!
//! Unlisted objects are first named in a `.garbage` note, which starts their grace period. When the
//! period ends, the manifest's fence is raised, so that no later commit can list them. Those that
//! are still unlisted are then deleted. The fence alone makes this safe. The grace period only
//! saves readers and slow uploads from starting again.
//!
//! An object that holds offsets which the archive lacks is never garbage, because `repair` can list
//! it.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use super::Action;
use crate::archive::{
    Change, GARBAGE_NOTE, Manifest, ObjectName, Partition, PartitionObjects, VersionedManifest,
};
use crate::base::{ErrorKind, IfPresent, Result, Timestamp};
use crate::format::{Document, FileKind, Offset};
use crate::store::Condition;

const MAX_NAMES_PER_NOTE: usize = 200_000;
const PARALLEL_DELETES: usize = 16;

/// A `.garbage` object: the names of unlisted objects, and when their grace period began.
#[derive(Default, Serialize, Deserialize)]
struct GarbageNote {
    noted_at: Timestamp,
    names: BTreeSet<ObjectName>,
}

impl Document for GarbageNote {
    const KIND: FileKind = FileKind::GARBAGE;
}

fn count_and_bytes(objects: &PartitionObjects) -> (u64, u64) {
    let each = || objects.0.values().flat_map(|by_extension| by_extension.values());
    (each().count() as u64, each().map(|object| object.len).sum())
}

/// One collection of one partition.
pub(super) struct Collector<'a> {
    pub partition: &'a Partition,
    pub grace: Duration,
    pub dry_run: bool,
    /// Also deletes unlisted objects that hold offsets which the archive lacks. Set by `remove`,
    /// which must leave no record behind.
    pub deletes_recoverable: bool,
}

impl Collector<'_> {
    /// Returns when the next grace period ends, if any has begun.
    pub async fn run(
        &self,
        versioned: &mut VersionedManifest,
        actions: &mut Vec<Action>,
    ) -> Result<Option<Timestamp>> {
        let partition = self.partition;
        let mut unlisted = partition.objects().await?;
        // Read after the listing, so that what was committed meanwhile is not taken for garbage.
        partition.refresh(versioned).await?;
        let examined = versioned.manifest.clone();
        if unlisted.latest_revision() > examined.revision {
            return Err(partition.rolled_back());
        }
        let notes = unlisted.0.extract_if(.., |_, objects| objects.contains_key(GARBAGE_NOTE));
        let notes: Vec<String> =
            notes.map(|(name, _)| partition.key(&name, GARBAGE_NOTE)).collect();
        self.retain_garbage(&examined, &mut unlisted).await?;

        let now = partition.archive.system.now();
        let mut to_delete = PartitionObjects::default();
        let mut finished_notes = Vec::new();
        let mut waiting_since = Vec::new();
        for key in notes {
            let note = match partition.archive.read::<GarbageNote>(&key).await {
                // The objects that a damaged note named go into a new note.
                Err(error) if error.kind() == ErrorKind::Damaged => GarbageNote::default(),
                other => other?.map(|(note, _)| note).unwrap_or_default(),
            };
            let noted: Vec<_> =
                note.names.iter().filter_map(|name| unlisted.0.remove_entry(name)).collect();
            if noted.is_empty() || now.since(note.noted_at) >= self.grace {
                to_delete.0.extend(noted);
                finished_notes.push(key);
            } else {
                waiting_since.push(note.noted_at);
            }
        }
        if self.grace.is_zero() {
            to_delete.0.append(&mut unlisted.0);
        }
        if !self.dry_run {
            self.raise_fence(versioned, &mut to_delete).await?;
            // The manifest's copy must not list what is about to go.
            let copied_below = if to_delete.0.is_empty() { Offset::ZERO } else { Offset::MAX };
            partition.back_up_below(versioned, copied_below).await?;
            let keys = to_delete.0.iter().flat_map(|(name, objects)| {
                objects.keys().map(move |extension| partition.key(name, extension))
            });
            self.delete(keys.collect()).await?;
            self.delete(finished_notes).await?;
            self.write_notes(&unlisted, examined.revision, now).await?;
        }
        let (objects, bytes) = count_and_bytes(&to_delete);
        actions.extend((objects > 0).then_some(Action::Collect { objects, bytes }));
        let (objects, bytes) = count_and_bytes(&unlisted);
        actions.extend((objects > 0).then_some(Action::Note { objects, bytes }));
        waiting_since.extend((objects > 0).then_some(now));
        Ok(waiting_since.into_iter().min().map(|since| since + self.grace))
    }

    /// Leaves only garbage in `objects`: what `manifest` neither lists nor needs to fill a gap.
    async fn retain_garbage(
        &self,
        manifest: &Manifest,
        objects: &mut PartitionObjects,
    ) -> Result<()> {
        self.partition.remove_listed(manifest, objects).await?;
        if !self.deletes_recoverable {
            for (name, _) in self.partition.recoverable(manifest, objects).await? {
                objects.0.remove(&name);
            }
        }
        Ok(())
    }

    /// Raises the fence above `to_delete`, then removes from it whatever was listed in the
    /// meantime.
    async fn raise_fence(
        &self,
        versioned: &mut VersionedManifest,
        to_delete: &mut PartitionObjects,
    ) -> Result<()> {
        if to_delete.0.is_empty() {
            return Ok(());
        }
        let below = to_delete.latest_revision() + 1;
        let fence = Change::Fence { below, examined: versioned.manifest.revision };
        self.partition.commit(versioned, &[fence]).await?;
        self.retain_garbage(&versioned.manifest, to_delete).await
    }

    async fn delete(&self, keys: Vec<String>) -> Result<()> {
        let store = &self.partition.archive.store;
        let deletes = futures::stream::iter(keys)
            .map(|key| async move { store.delete(&key).await.if_present().map(drop) });
        deletes.buffer_unordered(PARALLEL_DELETES).try_collect().await
    }

    async fn write_notes(
        &self,
        objects: &PartitionObjects,
        revision: u64,
        noted_at: Timestamp,
    ) -> Result<()> {
        let archive = &self.partition.archive;
        let names = Vec::from_iter(objects.0.keys().cloned());
        for names in names.chunks(MAX_NAMES_PER_NOTE) {
            let note_name = ObjectName::new(None, revision, &archive.system.token());
            let key = self.partition.key(&note_name, GARBAGE_NOTE);
            let note = GarbageNote { noted_at, names: names.iter().cloned().collect() };
            archive.write(&key, &note, Condition::Always).await?;
        }
        Ok(())
    }
}

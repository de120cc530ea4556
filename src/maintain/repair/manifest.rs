//! Rebuilds a manifest from its copy, its pages and the objects that neither lists.

use std::ops::Range;
use std::sync::Arc;

use super::choice::overlap;
use super::{PartitionRepair, RepairStep};
use crate::archive::{Change, Fence, Manifest, ManifestEntry, ObjectState, Page, PartitionObjects};
use crate::base::{ErrorKind, Result};
use crate::format::{Offset, OpenTransactions};

/// How far a rebuilt manifest's revision jumps ahead. A running process refuses a revision below
/// one that it has seen, and the last revisions before the loss may have left no object behind.
const REVISION_LEAP: u64 = 1_000_000;

/// What is wrong with the stored manifest, as a phrase that follows "which". `latest_revision` is
/// the highest in any object's name.
fn manifest_fault(
    stored: &ObjectState<Manifest>,
    copy: Option<&Manifest>,
    latest_revision: u64,
) -> Option<&'static str> {
    match stored {
        ObjectState::Absent => Some("is lost"),
        ObjectState::Damaged(_) => Some("is damaged"),
        ObjectState::Sound(manifest, _) => {
            let shows_rollback =
                |copy: &Manifest| copy.revision >= manifest.revision && copy != manifest;
            (manifest.revision < latest_revision || copy.is_some_and(shows_rollback))
                .then_some("was rolled back")
        }
    }
}

impl PartitionRepair<'_> {
    pub(super) async fn repair_manifest(&mut self) -> Result<()> {
        let partition = self.partition.clone();
        // The manifest is read last, so a sound one is at least as new as its copy and the objects.
        let examine = async || -> Result<_> {
            let objects = partition.objects().await?;
            let copy = partition.examine_copy().await?;
            Ok((objects, copy, partition.examine_manifest().await?))
        };
        let (mut objects, mut copy, mut stored) = examine().await?;
        // It may have been lost after the other two were read, and after commits that they lack.
        if manifest_fault(&stored, copy.sound(), objects.latest_revision()).is_some() {
            (objects, copy, stored) = examine().await?;
        }
        if objects.0.is_empty()
            && matches!((&stored, &copy), (ObjectState::Absent, ObjectState::Absent))
        {
            return Ok(());
        }
        let fault = manifest_fault(&stored, copy.sound(), objects.latest_revision());
        let newest = stored.sound().into_iter().chain(copy.sound()).max_by_key(|it| it.revision);
        let mut manifest = newest.cloned().unwrap_or_default();
        let base = manifest.clone();
        let mut steps = Vec::new();
        if let Some(fault) = fault {
            steps.push(match copy.sound() {
                Some(copy) if *copy == base && objects.latest_revision() <= base.revision => {
                    RepairStep::ManifestFromCopy { fault, revision: base.revision }
                }
                _ => RepairStep::ManifestFromObjects {
                    fault,
                    known_to: newest.map(|it| it.revision),
                },
            });
            manifest.revision = base.revision.max(objects.latest_revision()) + REVISION_LEAP;
            manifest.generation = manifest.revision;
        }

        if fault.is_some() {
            manifest.restore_adoptions(self.adoptions);
        }
        self.repair_pages(&mut manifest, &mut steps).await?;
        if fault.is_some() {
            self.withdraw_deleted_segments(&mut manifest, &objects, &mut steps).await?;
        }
        let is_current = fault.is_none() && copy.sound().is_some();
        // Objects uploaded at this revision or later may have been listed by the lost revisions.
        let newer_from = if fault.is_some() { base.revision } else { u64::MAX };
        let candidates = self.candidates(&manifest, objects, is_current, newer_from).await?;
        self.list_candidates(&mut manifest, &candidates, newer_from, &mut steps).await?;
        let known_gaps = base.damaged_offsets();
        let is_new = |gap: &Range<Offset>| known_gaps.iter().all(|it| overlap(it, gap).is_empty());
        steps.extend(manifest.damaged_offsets().into_iter().filter(is_new).map(RepairStep::Gap));
        steps.extend(RepairStep::if_tombstones_newly_missed(&base, &manifest));

        // The lost revisions may have recorded an eviction, if a maintainer has had a login.
        let has_lost_revisions =
            steps.iter().any(|step| matches!(step, RepairStep::ManifestFromObjects { .. }));
        if has_lost_revisions && partition.archive.has_cluster_metadata().await? {
            manifest.evicted_below = Some(manifest.next_offset);
        }
        if fault.is_some() {
            // Uploads that began under the lost revisions must start again.
            manifest.fence = Fence { below: manifest.revision, raised_at: manifest.revision + 1 };
        }
        if manifest != base {
            manifest.uncopied_appends = 0;
            let commit_id = partition.archive.system.token();
            let mut written = partition.write(manifest, commit_id, stored.condition()).await?;
            self.steps.append(&mut steps);
            partition.back_up(&mut written).await?;
        }
        self.steps.append(&mut steps);
        Ok(())
    }

    /// Writes the missing copies of a sound manifest and of its pages. Pages that 0.1.0 wrote get
    /// their first copies here too.
    pub(super) async fn repair_copies(&mut self) -> Result<()> {
        let partition = &self.partition;
        let Some(mut versioned) = partition.find_versioned_manifest().await? else { return Ok(()) };
        // A manifest has no copy until its first commit.
        let mut copies_written = 0;
        if versioned.manifest.revision > 1 {
            let copy = partition.examine_copy().await?;
            copies_written += u64::from(copy.sound().is_none());
            partition.back_up(&mut versioned).await?;
        }
        let set_aside = versioned.manifest.divergences.iter().map(|it| &it.entries);
        for entries in set_aside.chain([&versioned.manifest.entries]).collect::<Vec<_>>() {
            let mut walk = partition.walk(entries, |_| true);
            while let Some(entry) = walk.next_entry().await? {
                if let ManifestEntry::Page(page) = entry
                    && partition.page_copy(&page).await?.is_none()
                {
                    partition.write_page(&page.name, &*partition.page(&page).await?).await?;
                    copies_written += 1;
                }
            }
        }
        self.steps.extend((copies_written > 0).then_some(RepairStep::Copies(copies_written)));
        Ok(())
    }

    /// Restores damaged pages from their copies. A page without a copy is replaced by a gap, and
    /// its segments, now unlisted, fill that gap later.
    async fn repair_pages(
        &self,
        manifest: &mut Manifest,
        steps: &mut Vec<RepairStep>,
    ) -> Result<()> {
        let mut lost = Vec::new();
        manifest.entries = self.without_lost_pages(&manifest.entries, &mut lost, steps).await?;
        for Page { name, extent, .. } in lost {
            let before = self.partition.segment_at(&manifest.entries, extent.offsets.start + -1);
            let undecided = match before.await? {
                Some(it) => {
                    let since = it.open_since.unwrap_or(it.offsets.start);
                    self.partition.open_after(&manifest.entries, since..it.offsets.end).await?
                }
                None => OpenTransactions::default(),
            };
            manifest.mark_lost(
                extent.offsets.clone(),
                undecided,
                self.partition.archive.system.now(),
            );
            steps.push(RepairStep::PageFromObjects(name, extent.offsets));
        }
        for divergence in &manifest.divergences {
            // If a page of an earlier history stays damaged, later walks of the manifest fail, so
            // its segments are never collected.
            self.without_lost_pages(&divergence.entries, &mut Vec::new(), steps).await?;
        }
        Ok(())
    }

    /// Returns `entries` without the pages that cannot be restored, which go to `lost`. A page
    /// above a lost one is replaced by its remaining entries.
    async fn without_lost_pages(
        &self,
        entries: &[ManifestEntry],
        lost: &mut Vec<Page>,
        steps: &mut Vec<RepairStep>,
    ) -> Result<Vec<ManifestEntry>> {
        let mut kept = Vec::new();
        for entry in entries {
            let lost_before = lost.len();
            let mut contents = Vec::new();
            if let ManifestEntry::Page(page) = entry {
                match self.read_page(page, steps).await? {
                    Some(inner) => {
                        contents = Box::pin(self.without_lost_pages(&inner, lost, steps)).await?
                    }
                    None => lost.push(page.clone()),
                }
            }
            kept.extend(if lost.len() == lost_before { vec![entry.clone()] } else { contents });
        }
        Ok(kept)
    }

    /// Reads a page, and restores it from its copy if it is damaged. `None` if that fails too.
    async fn read_page(
        &self,
        page: &Page,
        steps: &mut Vec<RepairStep>,
    ) -> Result<Option<Arc<Vec<ManifestEntry>>>> {
        let partition = &self.partition;
        match partition.page(page).await {
            Err(error) if error.kind() == ErrorKind::Damaged => {}
            other => return other.map(Some),
        }
        let Some(entries) = partition.page_copy(page).await? else { return Ok(None) };
        partition.write_page(&page.name, &entries).await?;
        steps.push(RepairStep::PageFromCopy(page.name.clone()));
        Ok(Some(Arc::new(entries)))
    }

    /// Withdraws the listed segments whose objects are gone. An older revision can list segments
    /// that have since been merged or compacted, and then deleted.
    async fn withdraw_deleted_segments(
        &self,
        manifest: &mut Manifest,
        objects: &PartitionObjects,
        steps: &mut Vec<RepairStep>,
    ) -> Result<()> {
        let mut deleted = self.partition.segments(&manifest.entries).await?;
        deleted.retain(|segment| objects.of_segment(segment).is_none());
        steps.extend((!deleted.is_empty()).then_some(RepairStep::Unlist(deleted.len() as u64)));
        for segment in deleted {
            self.apply(manifest, &[Change::Withdraw(Arc::new(segment))]).await?;
        }
        Ok(())
    }

    /// Applies `changes` to `manifest` in memory, without committing it.
    pub(super) async fn apply(&self, manifest: &mut Manifest, changes: &[Change]) -> Result<()> {
        if let Some(changed) = self.partition.with_changes(manifest, changes).await? {
            *manifest = changed;
        }
        Ok(())
    }
}

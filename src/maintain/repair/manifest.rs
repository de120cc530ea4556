//! Rebuilds a manifest from its copy, its pages and the objects that neither lists.

use std::ops::Range;
use std::sync::Arc;

use super::choice::overlap;
use super::{RepairStep, Work};
use crate::archive::{Change, Entry, Fence, Manifest, ObjectState, Page, PartitionObjects};
use crate::base::{ErrorKind, Result};
use crate::format::{Offset, OpenTransactions};

/// A running process refuses a revision below one that it has seen, and the last few before a loss
/// may have left no trace.
const REVISION_LEAP: u64 = 1_000_000;
/// What is wrong with a stored manifest, to follow the word "which".
fn fault(
    stored: &ObjectState<Manifest>,
    copy: Option<&Manifest>,
    latest: u64,
) -> Option<&'static str> {
    match stored {
        ObjectState::Absent => Some("is lost"),
        ObjectState::Damaged(_) => Some("is damaged"),
        ObjectState::Sound(manifest, _) => {
            let is_behind =
                |copy: &Manifest| copy.revision >= manifest.revision && copy != manifest;
            (manifest.revision < latest || copy.is_some_and(is_behind)).then_some("was rolled back")
        }
    }
}

impl Work<'_> {
    pub(super) async fn repair_manifest(&mut self) -> Result<()> {
        let partition = self.partition.clone();
        // In this order, a sound manifest is at least as new as the rest.
        let objects = partition.objects().await?;
        let copy = partition.examine(&partition.copy_key()).await?;
        let stored = partition.examine(&partition.manifest_key()).await?;
        if objects.0.is_empty()
            && matches!((&stored, &copy), (ObjectState::Absent, ObjectState::Absent))
        {
            return Ok(());
        }
        let fault = fault(&stored, copy.sound(), objects.latest_revision());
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

        self.repair_pages(&mut manifest, &mut steps).await?;
        if fault.is_some() {
            self.withdraw_deleted(&mut manifest, &objects, &mut steps).await?;
        }
        let is_current = fault.is_none() && copy.sound().is_some();
        let newer_from = if fault.is_some() { base.revision } else { u64::MAX };
        let candidates = self.candidates(&manifest, objects, is_current, newer_from).await?;
        self.list_candidates(&mut manifest, &candidates, newer_from, &mut steps).await?;
        let known_gaps = base.damaged_offsets();
        let is_new = |gap: &Range<Offset>| known_gaps.iter().all(|it| overlap(it, gap).is_empty());
        steps.extend(manifest.damaged_offsets().into_iter().filter(is_new).map(RepairStep::Gap));
        steps.extend(RepairStep::new_doubt(&base, &manifest));

        if fault.is_some() {
            // Whatever was staged on the lost revisions starts again.
            manifest.fence = Fence { below: manifest.revision, raised_at: manifest.revision + 1 };
        }
        if manifest != base {
            let commit_id = partition.archive.system.token();
            let mut written = partition.write(manifest, commit_id, stored.condition()).await?;
            self.steps.append(&mut steps);
            partition.back_up(&mut written).await?;
        }
        self.steps.append(&mut steps);
        Ok(())
    }

    /// For a sound manifest. Pages that 0.1.0 wrote get their first copies here too.
    pub(super) async fn repair_copies(&mut self) -> Result<()> {
        let partition = &self.partition;
        let Some(mut snapshot) = partition.find_snapshot().await? else { return Ok(()) };
        // A manifest has none until its first commit.
        let mut written = 0;
        if snapshot.manifest.revision > 1 {
            let copy = partition.examine(&partition.copy_key()).await?;
            written += u64::from(copy.sound().is_none());
            partition.back_up(&mut snapshot).await?;
        }
        let set_aside = snapshot.manifest.divergences.iter().map(|it| &it.entries);
        for entries in set_aside.chain([&snapshot.manifest.entries]).collect::<Vec<_>>() {
            let mut walk = partition.walk(entries, |_| true);
            while let Some(entry) = walk.next_entry().await? {
                if let Entry::Page(page) = entry
                    && partition.page_copy(&page).await?.is_none()
                {
                    partition.write_page(&page.name, &*partition.page(&page).await?).await?;
                    written += 1;
                }
            }
        }
        self.steps.extend((written > 0).then_some(RepairStep::Copies(written)));
        Ok(())
    }

    /// A page without a copy makes way for a gap, which its segments then fill as unlisted objects.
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
            manifest.lose(extent.offsets.clone(), undecided, self.partition.archive.system.now());
            steps.push(RepairStep::PageFromObjects(name, extent.offsets));
        }
        for divergence in &manifest.divergences {
            // One that stays damaged fails the walks that follow, so nothing under it is deleted.
            self.without_lost_pages(&divergence.entries, &mut Vec::new(), steps).await?;
        }
        Ok(())
    }

    async fn without_lost_pages(
        &self,
        entries: &[Entry],
        lost: &mut Vec<Page>,
        steps: &mut Vec<RepairStep>,
    ) -> Result<Vec<Entry>> {
        let mut kept = Vec::new();
        for entry in entries {
            let lost_before = lost.len();
            let mut contents = Vec::new();
            if let Entry::Page(page) = entry {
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

    async fn read_page(
        &self,
        page: &Page,
        steps: &mut Vec<RepairStep>,
    ) -> Result<Option<Arc<Vec<Entry>>>> {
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

    /// An older revision can list segments that were merged or compacted into others, and deleted.
    async fn withdraw_deleted(
        &self,
        manifest: &mut Manifest,
        objects: &PartitionObjects,
        steps: &mut Vec<RepairStep>,
    ) -> Result<()> {
        let mut deleted = self.partition.segments(&manifest.entries).await?;
        deleted.retain(|segment| objects.get(&segment.name, "log").is_none());
        steps.extend((!deleted.is_empty()).then_some(RepairStep::Unlist(deleted.len() as u64)));
        for segment in deleted {
            self.apply(manifest, &[Change::Withdraw(Arc::new(segment))]).await?;
        }
        Ok(())
    }

    pub(super) async fn apply(&self, manifest: &mut Manifest, changes: &[Change]) -> Result<()> {
        if let Some(changed) = self.partition.draft(manifest, changes).await? {
            *manifest = changed;
        }
        Ok(())
    }
}

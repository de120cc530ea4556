//! Rebuilds a manifest from its copy, its pages and the objects that neither lists.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::choice::{self, Part};
use super::{Step, Work};
use crate::archive::{
    Change, Divergence, Entry, Fence, Found, GapCause, Indexer, Manifest, ObjectName, Objects,
    Page, SegmentIndex, Staged,
};
use crate::error::{ErrorKind, Result};
use crate::format::{Offset, OpenTransactions, ProducerId};

/// A running process refuses a revision below one that it has seen, and the last few before a loss
/// may have left no trace.
const REVISION_LEAP: u64 = 1_000_000;
/// Segments are added this many at a time, and moved to pages in between.
const STRIDE: usize = 256;

const COMMIT_WITHIN: Duration = Duration::from_secs(3600);

/// An unlisted object, as far as it can be read.
struct Candidate {
    staged: Staged,
    index: SegmentIndex,
    /// Whether it can be listed as it is.
    whole: bool,
}

/// What is wrong with a stored manifest, to follow the word "which".
fn fault(stored: &Found<Manifest>, copy: Option<&Manifest>, latest: u64) -> Option<&'static str> {
    match stored {
        Found::Absent => Some("is lost"),
        Found::Damaged(_) => Some("is damaged"),
        Found::Sound(manifest, _) => {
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
        if objects.0.is_empty() && matches!((&stored, &copy), (Found::Absent, Found::Absent)) {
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
                    Step::ManifestFromCopy { fault, revision: base.revision }
                }
                _ => Step::ManifestFromObjects { fault, known_to: newest.map(|it| it.revision) },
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
        if let Some(end) = manifest.doubted_below().filter(|_| base.doubted_below().is_none()) {
            steps.push(Step::DoubtTombstones(end));
        }

        if fault.is_some() {
            // Whatever was staged on the lost revisions starts again.
            manifest.fence = Fence { below: manifest.revision, raised_at: manifest.revision + 1 };
        }
        if manifest != base {
            let commit_id = partition.archive.ambient.token();
            let mut written = partition.write(manifest, commit_id, stored.condition()).await?;
            self.steps.append(&mut steps);
            partition.back_up(&mut written).await?;
        }
        self.steps.append(&mut steps);
        Ok(())
    }

    /// A page without a copy makes way for a gap, which its segments then fill as unlisted objects.
    async fn repair_pages(&self, manifest: &mut Manifest, steps: &mut Vec<Step>) -> Result<()> {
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
            manifest.lose(extent.offsets.clone(), undecided, self.partition.archive.ambient.now());
            steps.push(Step::PageFromObjects(name, extent.offsets));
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
        steps: &mut Vec<Step>,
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
        steps: &mut Vec<Step>,
    ) -> Result<Option<Arc<Vec<Entry>>>> {
        let partition = &self.partition;
        match partition.page(page).await {
            Err(error) if error.kind() == ErrorKind::Damaged => {}
            other => return other.map(Some),
        }
        let Some(entries) = partition.page_copy(page).await? else { return Ok(None) };
        partition.write_page(&page.name, &entries).await?;
        steps.push(Step::PageFromCopy(page.name.clone()));
        Ok(Some(Arc::new(entries)))
    }

    /// An older revision can list segments that were merged or compacted into others, and deleted.
    async fn withdraw_deleted(
        &self,
        manifest: &mut Manifest,
        objects: &Objects,
        steps: &mut Vec<Step>,
    ) -> Result<()> {
        let mut deleted = self.partition.segments(&manifest.entries).await?;
        deleted.retain(|segment| objects.get(&segment.name, "log").is_none());
        steps.extend((!deleted.is_empty()).then_some(Step::Unlist(deleted.len() as u64)));
        for segment in deleted {
            self.apply(manifest, &[Change::Withdraw(Arc::new(segment))]).await?;
        }
        Ok(())
    }

    async fn apply(&self, manifest: &mut Manifest, changes: &[Change]) -> Result<()> {
        if let Some(changed) = self.partition.draft(manifest, changes).await? {
            *manifest = changed;
        }
        Ok(())
    }

    /// The unlisted objects that hold offsets which `manifest` lacks, and all that were
    /// staged on revision `newer_from` or later.
    async fn candidates(
        &mut self,
        manifest: &Manifest,
        mut unlisted: Objects,
        is_current: bool,
        newer_from: u64,
    ) -> Result<Vec<Candidate>> {
        self.partition.remove_listed(manifest, &mut unlisted).await?;
        let recoverable = self.partition.recoverable(manifest, &unlisted).await?.into_iter();
        // A recent upload past the end of a manifest that is known to be current is on its way in.
        let now = self.partition.archive.ambient.now();
        let is_pending = |name: &ObjectName, held: &Range<Offset>| {
            let is_recent =
                unlisted.get(name, "log").is_some_and(|it| now.since(it.modified) < COMMIT_WITHIN);
            is_current && is_recent && held.start >= manifest.next_offset
        };
        let recoverable: BTreeSet<ObjectName> = recoverable
            .filter(|(name, held)| !is_pending(name, held))
            .map(|(name, _)| name)
            .collect();
        let is_wanted =
            |name: &ObjectName| recoverable.contains(name) || name.revision() >= Some(newer_from);
        let wanted: Vec<_> = (unlisted.0.keys().filter(|name| is_wanted(name)))
            .filter_map(|name| Some((name, name.base()?, unlisted.get(name, "log")?)))
            .collect();
        (self.progress)(0, wanted.iter().map(|(.., object)| object.len).sum());

        let mut candidates = Vec::new();
        for (name, base, object) in wanted {
            let stored = self.partition.find_index(name).await?;
            let indexer = match stored.clone() {
                Some(index) => Indexer::resuming(base, index),
                None => self.reindex(name, base).await?,
            };
            let (index, end) = (indexer.index.clone(), indexer.next_offset);
            let mut staged = indexer.finish(name.clone(), end, object.modified);
            let mut whole = stored.is_some() && index.log_len() == object.len;
            if stored.is_some() {
                let (epochs, records, is_sound) = self.survey(&staged.segment, &index).await?;
                staged.epochs = epochs;
                staged.segment.cleaned = records < end - base;
                whole &= is_sound;
            }
            staged.segment.sealed = self.sealed;
            // A collector may be about to delete what lies behind its fence.
            whole &= name.revision() >= Some(manifest.fence.below);
            candidates.extend((base < end).then_some(Candidate { staged, index, whole }));
        }
        Ok(candidates)
    }

    async fn list_candidates(
        &mut self,
        manifest: &mut Manifest,
        candidates: &[Candidate],
        newer_from: u64,
        steps: &mut Vec<Step>,
    ) -> Result<()> {
        let staged = |&at: &usize| (at, &candidates[at].staged);
        let all = Vec::from_iter(0..candidates.len());
        let is_newer =
            |&at: &usize| candidates[at].staged.segment.name.revision() >= Some(newer_from);
        let newer = all.iter().filter(|at| is_newer(at)).map(|at| staged(at).1);
        if let Some((offset, epoch)) = choice::first_reused(manifest, newer) {
            let mut lineage = manifest.lineage.clone().below(offset);
            lineage.observe(epoch, offset);
            let examined = manifest.revision;
            let known = manifest.divergences.len();
            let change = match manifest.restart_under(&lineage) {
                Some(start) => Change::Restart { lineage, examined, start },
                None => Change::Follow { lineage, examined, superseded: Some(offset..Offset::MAX) },
            };
            self.apply(manifest, &[change]).await?;
            steps.extend(manifest.divergences.iter().skip(known).map(|it| self.set_aside(it)));
        }

        let mut choice = choice::choose(manifest, all.iter().map(staged));
        let is_used = |at: &usize| choice.parts.iter().any(|part| part.candidate == *at);
        let unused =
            all.iter().filter(|at| is_newer(at) && !is_used(at) && !choice.superseded.contains(at));
        let rewrites = unused.filter(|_| manifest.cleaning.is_some()).count() as u64;
        steps.extend((rewrites > 0).then_some(Step::UndoRewrites(rewrites)));
        // Where the chosen object turns out to be damaged, an older one gets its turn.
        let mut untried = all.clone();
        let mut parts = choice.parts.clone();
        while !parts.is_empty() {
            steps.extend(self.list_parts(manifest, candidates, &parts).await?);
            untried.retain(|at| parts.iter().all(|part| part.candidate != *at));
            parts = choice::choose(manifest, untried.iter().map(staged)).parts;
        }

        // What a manifest had let go of is garbage. The rest may be an older leader's last copy.
        choice.superseded.retain(is_newer);
        while !choice.superseded.is_empty() {
            let mut history = Manifest { revision: manifest.revision, ..Manifest::default() };
            let older = choice::choose(&history, choice.superseded.iter().map(staged));
            if older.parts.is_empty() {
                break;
            }
            self.list_parts(&mut history, candidates, &older.parts).await?;
            let now = self.partition.archive.ambient.now();
            let divergence = Divergence::detaching(history, manifest.leader_epoch, now);
            steps.push(self.set_aside(&divergence));
            manifest.divergences.push(divergence);
            choice = older;
        }
        Ok(())
    }

    fn set_aside(&self, divergence: &Divergence) -> Step {
        let read_as = divergence.public_name(&self.partition.id);
        Step::SetAside { offsets: divergence.offsets.clone(), read_as }
    }

    async fn list_parts(
        &mut self,
        manifest: &mut Manifest,
        candidates: &[Candidate],
        parts: &[Part],
    ) -> Result<Vec<Step>> {
        let mut segments = Vec::new();
        for Part { candidate, offsets } in parts {
            let Candidate { staged, index, whole } = &candidates[*candidate];
            if *whole && *offsets == staged.segment.offsets {
                self.sound.insert(staged.segment.name.clone());
                segments.push(staged.clone());
            } else {
                segments
                    .extend(self.copy(manifest, &staged.segment, index, offsets.clone()).await?);
            }
        }
        let Some(first) = segments.first().map(|it| it.segment.offsets.start) else {
            return Ok(Vec::new());
        };
        if manifest.offsets() == Range::default() {
            (manifest.start_offset, manifest.next_offset) = (first, first);
        }
        let runs = segments.chunk_by(|a, b| a.segment.offsets.end == b.segment.offsets.start);
        let steps = runs.map(|run| Step::List {
            offsets: run[0].segment.offsets.start..run[run.len() - 1].segment.offsets.end,
            segments: run.len() as u64,
        });
        let steps = steps.collect();

        let mut producers = BTreeSet::<ProducerId>::new();
        for stride in segments.chunks(STRIDE) {
            let mut changes = Vec::new();
            let mut end = manifest.next_offset;
            for mut staged in stride.iter().cloned() {
                let Range { start, end: next } = staged.segment.offsets;
                let replica = Some(manifest.leader_epoch).max(staged.epochs.latest());
                if end < start {
                    let cause = GapCause::DamagedInBucket;
                    changes.push(Change::Gap { offsets: end..start, replica, cause });
                }
                end = end.max(next);
                // Nothing tells any more whether the cleaner took an earlier transaction's marker.
                producers.extend(manifest.open_before(start).0.into_keys());
                if staged.segment.cleaned {
                    staged.segment.undecided.0 = producers.iter().map(|&it| (it, start)).collect();
                }
                producers.retain(|it| !staged.transactions.first_markers.contains_key(it));
                producers.extend(staged.transactions.open.0.keys());
                changes.push(Change::Add { staged: Arc::new(staged), replica });
            }
            self.apply(manifest, &changes).await?;
        }
        Ok(steps)
    }
}

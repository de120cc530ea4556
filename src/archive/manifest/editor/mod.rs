//! Applies changes to a copy of a manifest.

mod divergences;
mod rewrites;

use std::ops::Range;

use super::earliest;
use crate::archive::{
    Change, Fence, Gap, GapCause, Manifest, ManifestEntry, Partition, Segment, UploadedSegment,
};
use crate::base::{ErrorKind, Result, Timestamp};
use crate::format::{Offset, OpenTransactions, TransactionSummary};

pub(in crate::archive) struct ManifestEditor<'a> {
    partition: &'a Partition,
    pub manifest: Manifest,
    now: Timestamp,
}

impl<'a> ManifestEditor<'a> {
    pub fn new(partition: &'a Partition, manifest: Manifest) -> Self {
        Self { partition, manifest, now: partition.archive.system.now() }
    }

    /// The manifest to write, with its new pages stored, or `None` if nothing applied.
    pub async fn apply(&mut self, changes: &[Change]) -> Result<Option<Manifest>> {
        if changes.iter().any(|change| change.is_fenced(&self.manifest)) {
            return Ok(None);
        }
        let mut changed = false;
        for change in changes {
            if !change.applies(&self.manifest) {
                // Later changes were planned on top of this one.
                match change {
                    Change::RequireWriter(_) | Change::RequireTopicId(_) => return Ok(None),
                    Change::Follow { .. } | Change::Restart { .. } | Change::Claim { .. } => break,
                    _ => continue,
                }
            }
            match change {
                Change::RequireWriter(_) | Change::RequireTopicId(_) => continue,
                Change::Adopt(topic_id) => self.manifest.adopt(*topic_id),
                Change::Claim { to, .. } => self.manifest.writer.clone_from(to),
                Change::Add { uploaded, .. } => {
                    let offsets = &uploaded.segment.offsets;
                    if offsets.start < self.manifest.next_offset {
                        self.manifest.begin_generation();
                        // The segment may hold values whose tombstones a later, cleaned segment
                        // lacks.
                        if self.has_cleaned_segment_from(offsets.end).await? {
                            self.manifest.note_missed_tombstones(offsets.end);
                        }
                    }
                    self.add(uploaded).await?;
                }
                Change::Gap { offsets, cause, .. } => {
                    self.manifest.skip_to(offsets.end, *cause, self.now)
                }
                Change::Withdraw(segment) if self.withdraw(segment).await? => {}
                Change::InSetAside(id, changes) if self.change_set_aside(*id, changes).await? => {}
                Change::InSetAside(..) => continue,
                Change::Restart { lineage, start, .. } => self.restart(lineage, *start).await?,
                Change::Trim { before } | Change::Expire { before, .. } => {
                    self.trim(*before).await?
                }
                Change::AcceptGaps { before } => self.manifest.accept_gaps_before(*before),
                Change::Clear => {
                    self.trim(self.manifest.next_offset).await?;
                    self.manifest.divergences.clear();
                }
                Change::Fence { below, .. } => {
                    let Manifest { fence, revision, .. } = &mut self.manifest;
                    *fence = Fence { below: fence.below.max(*below), raised_at: *revision + 1 };
                }
                Change::Evict { before } => {
                    self.manifest.evicted_below = Some(self.manifest.next_offset.max(*before))
                }
                Change::BrokerCompacts => self.manifest.broker_compacts = true,
                Change::BrokerCleaned { to, log_start } => {
                    self.manifest.note_broker_cleaning(*to, *log_start)
                }
                Change::BrokerStoppedCleaning => self.manifest.broker_cleaning = None,
                Change::SetCompactionScope(scope) => self.manifest.note_scope(*scope),
                Change::Rewrite(rewrite) if self.rewrite(rewrite).await? => {}
                Change::Mirror(mirror) if self.mirror(mirror).await? => {}
                Change::Rewrite(_) | Change::Mirror(_) | Change::Withdraw(_) => return Ok(None),
                Change::Follow { lineage, superseded, .. } => {
                    self.manifest.lineage = lineage.clone();
                    if let Some(offsets) = superseded {
                        self.set_aside(offsets.clone()).await?;
                    }
                }
            }
            changed = true;
            self.manifest.clip_accepted_gaps();
            let Manifest { leader_epoch, lineage, epochs, .. } = &mut self.manifest;
            *leader_epoch =
                lineage.latest().max(epochs.latest()).unwrap_or_default().max(*leader_epoch);
        }
        if !changed {
            return Ok(None);
        }
        self.partition.move_into_pages(&mut self.manifest.entries, self.manifest.revision).await?;
        Ok(Some(std::mem::take(&mut self.manifest)))
    }

    /// Lists a segment. Its offsets are first made part of a gap, so that appending, prepending and
    /// filling a gap are all the same case.
    async fn add(&mut self, uploaded: &UploadedSegment) -> Result<()> {
        let offsets = uploaded.segment.offsets.clone();
        if offsets.end > self.manifest.next_offset {
            self.manifest.skip_to(offsets.end, GapCause::Gone, self.now);
        }
        let manifest = &mut self.manifest;
        if offsets.start < manifest.start_offset {
            let old_start = std::mem::replace(&mut manifest.start_offset, offsets.start);

            match manifest.gaps.first_mut() {
                Some(first) if first.offsets.start == old_start => {
                    first.offsets.start = offsets.start
                }
                _ => manifest.gaps.insert(0, Gap::new(offsets.start..old_start, self.now)),
            }
        }
        let mut open = manifest.open_before(offsets.start);
        let at = manifest.gaps.partition_point(|gap| gap.offsets.end <= offsets.start);
        let gap = Gap { filled_at: Some(self.now), ..manifest.gaps.remove(at) };

        let mut segment = uploaded.segment.clone();
        segment.open_since = open.earliest();
        segment.undecided =
            open.take(|producer| uploaded.segment.undecided.0.contains_key(&producer));
        segment.aborted = open.close(&uploaded.transactions);
        open.merge(&uploaded.transactions.open);
        uploaded.epochs.iter().for_each(|(epoch, run)| manifest.epochs.add(epoch, run));

        let after = Gap { offsets: offsets.end..gap.offsets.end, undecided: open.clone(), ..gap };
        let before = Gap { offsets: gap.offsets.start..offsets.start, ..gap };
        let reaches_gap_end = after.offsets.is_empty();
        let remaining = [before, after].into_iter().filter(|gap| !gap.offsets.is_empty());
        manifest.gaps.splice(at..at, remaining);
        let entry_index =
            self.partition.expand_pages_at(&mut manifest.entries, offsets.start).await?;
        let bytes_before = manifest.entries[..entry_index].iter().map(|it| it.extent().bytes).sum();
        if uploaded.may_lack_tombstones()
            && entry_index > 0
            && uploaded.first_copy_bytes_before != Some(bytes_before)
        {
            manifest.note_missed_tombstones(offsets.start);
        }
        manifest.entries.insert(entry_index, ManifestEntry::Segment(segment));
        if reaches_gap_end {
            self.propagate_open_transactions(open, offsets.end).await
        } else {
            Ok(())
        }
    }

    /// Follows the transactions that are open at `offset` through the segments that are already
    /// archived after it, and records where each ends.
    async fn propagate_open_transactions(
        &mut self,
        mut open: OpenTransactions,
        mut offset: Offset,
    ) -> Result<()> {
        let manifest = &mut self.manifest;
        while !open.is_empty() && offset < manifest.next_offset {
            if let Some(gap) = manifest.gaps.iter_mut().find(|gap| gap.offsets.start == offset) {
                gap.undecided.merge(&open);
                return Ok(());
            }
            let at = self.partition.expand_pages_at(&mut manifest.entries, offset).await?;
            let Some(ManifestEntry::Segment(segment)) = manifest.entries.get_mut(at) else { break };
            segment.open_since = earliest(segment.open_since, open.earliest());
            match transactions_of(self.partition, segment).await?.filter(|_| !segment.cleaned) {
                Some(transactions) => segment.aborted.merge(&open.close(&transactions)),
                None => segment.undecided.merge(&std::mem::take(&mut open)),
            }
            offset = segment.offsets.end;
        }
        manifest.open_transactions.merge(&open);
        Ok(())
    }

    async fn has_cleaned_segment_from(&self, offset: Offset) -> Result<bool> {
        let entries = &self.manifest.entries;
        let compacted = self.manifest.broker_compacts;
        let mut walk = self.partition.walk(entries, |it| compacted && it.offsets.end > offset);
        while let Some(segment) = walk.next().await? {
            if segment.cleaned {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Replaces the segment by a gap. Returns false if the segment is no longer listed.
    async fn withdraw(&mut self, segment: &Segment) -> Result<bool> {
        let Range { start, end } = segment.offsets;
        let at = self.partition.expand_pages_at(&mut self.manifest.entries, end + -1).await?;
        let manifest = &mut self.manifest;
        let Some(ManifestEntry::Segment(listed)) = manifest.entries.get(at) else {
            return Ok(false);
        };
        if listed.name != segment.name {
            return Ok(false);
        }
        let since = listed.open_since.unwrap_or(start);
        let mut undecided = self.partition.open_after(&manifest.entries, since..start).await?;
        undecided.merge(&listed.aborted);
        undecided.merge(&listed.undecided);
        manifest.entries.remove(at);
        manifest.mark_lost(start..end, undecided, self.now);
        Ok(true)
    }

    pub async fn trim(&mut self, before: Offset) -> Result<()> {
        let manifest = &mut self.manifest;
        if before <= manifest.trimmed_to {
            return Ok(());
        }
        manifest.trimmed_to = before;
        manifest.start_offset = manifest.start_offset.max(before);
        if before >= manifest.next_offset {
            manifest.next_offset = before;
            manifest.open_transactions = OpenTransactions::default();
        }
        let kept = self.partition.expand_pages_at(&mut manifest.entries, before).await?;
        manifest.entries.drain(..kept);
        manifest.gaps.retain_mut(|gap| {
            if gap.offsets.start <= before {
                gap.offsets.start = before;
                gap.undecided = OpenTransactions::default();
            }
            !gap.offsets.is_empty()
        });
        manifest.clip_accepted_gaps();
        manifest.divergences.retain(|it| it.detached || it.offsets.end > before);
        let is_trimmed_away = manifest.tombstones_missed_below.is_some_and(|below| below <= before);
        if is_trimmed_away || manifest.entries.is_empty() {
            manifest.clear_missed_tombstones();
        }
        if let Some(cleaning) = &mut manifest.cleaning {
            cleaning.tombstones.retain(|held| held.offsets.end > before);
        }

        manifest.epochs.forget_before(before);
        manifest.lineage.forget_before(before);
        Ok(())
    }

    /// Moves the end back to `offset`, or to the start of the segment that holds it. Returns the
    /// entries that this cuts off.
    async fn rewind(&mut self, offset: Offset) -> Result<Vec<ManifestEntry>> {
        let at = self.partition.expand_pages_at(&mut self.manifest.entries, offset).await?;
        let (end, open) = match self.manifest.entries.get(at) {
            Some(ManifestEntry::Segment(segment)) if segment.offsets.start <= offset => {
                let since = segment.open_since.unwrap_or(segment.offsets.start);
                let before = since..segment.offsets.start;
                (before.end, self.partition.open_after(&self.manifest.entries, before).await?)
            }
            _ => (offset, self.manifest.open_before(offset)),
        };
        let manifest = &mut self.manifest;
        let end = end.max(manifest.start_offset);
        manifest.next_offset = end;
        manifest.open_transactions = open;
        manifest.gaps.retain_mut(|gap| {
            gap.offsets.end = gap.offsets.end.min(end);
            !gap.offsets.is_empty()
        });
        manifest.clip_accepted_gaps();
        manifest.begin_generation();
        Ok(manifest.entries.split_off(at))
    }
}

impl Partition {
    /// Returns `manifest` after the `changes` that apply, or `None` if none does. Writes any new
    /// pages, but not the manifest.
    pub async fn with_changes(
        &self,
        manifest: &Manifest,
        changes: &[Change],
    ) -> Result<Option<Manifest>> {
        ManifestEditor::new(self, manifest.clone()).apply(changes).await
    }

    /// The transactions that are open at the end of `offsets`, assuming that none is open at the
    /// start.
    pub async fn open_after(
        &self,
        entries: &[ManifestEntry],
        offsets: Range<Offset>,
    ) -> Result<OpenTransactions> {
        let mut open = OpenTransactions::default();
        let mut walk = self.walk(entries, |extent| extent.overlaps(&offsets));
        while let Some(segment) = walk.next().await? {
            let transactions = transactions_of(self, &segment).await?.unwrap_or_default();
            open.take(|producer| segment.undecided.0.contains_key(&producer));
            open.close(&transactions);
            open.merge(&transactions.open);
        }
        Ok(open)
    }
}

/// `None` if the index is damaged. Readers stop at such a segment, but commits must go on.
async fn transactions_of(
    partition: &Partition,
    segment: &Segment,
) -> Result<Option<TransactionSummary>> {
    match partition.index(segment).await {
        Err(error) if error.kind() == ErrorKind::Damaged => Ok(None),
        found => found.map(|index| Some(index.transactions.clone())),
    }
}

//! The changes that a manifest can undergo, and the rules that keep each one safe to race.

use std::ops::Range;
use std::sync::Arc;

use super::manifest::{Divergence, Gap, earliest};
use super::{Entry, Manifest, Partition, Segment, Staged};
use crate::error::{ErrorKind, Result};
use crate::format::{
    EpochHistory, EpochRuns, LeaderEpoch, Offset, OpenTransactions, Timestamp, TransactionSummary,
};

#[derive(Clone)]
pub enum Change {
    /// Takes over from `from`, unless another sidecar did so first.
    Claim {
        from: String,
        to: String,
    },
    /// `replica` is the newest epoch that the sender knows to be committed.
    Add {
        staged: Arc<Staged>,
        replica: Option<LeaderEpoch>,
    },
    /// Moves the archive's end over offsets that the sender no longer has.
    Gap {
        offsets: Range<Offset>,
        replica: Option<LeaderEpoch>,
    },
    /// Adopts a lineage, if the archive's is still as `examined`, and its epochs too. The
    /// `superseded` offsets are set aside, with the whole segment that holds the first.
    Follow {
        lineage: EpochHistory,
        examined: (EpochHistory, EpochRuns),
        superseded: Option<Range<Offset>>,
    },
    Trim {
        before: Offset,
    },
}

pub(super) struct Draft<'a> {
    partition: &'a Partition,
    manifest: Manifest,
    now: Timestamp,
}

impl<'a> Draft<'a> {
    pub fn new(partition: &'a Partition, manifest: Manifest) -> Self {
        Self { partition, manifest, now: partition.archive.ambient.now() }
    }

    /// The manifest to write, with its new pages stored, or `None` if nothing applied.
    pub async fn apply(&mut self, changes: &[Change]) -> Result<Option<Manifest>> {
        let mut changed = false;
        for change in changes {
            if !applies(&self.manifest, change) {
                // Later changes were planned on top of this one.
                if matches!(change, Change::Follow { .. } | Change::Claim { .. }) {
                    break;
                }
                continue;
            }
            changed = true;
            match change {
                Change::Claim { to, .. } => self.manifest.writer.clone_from(to),
                Change::Add { staged, .. } => self.add(staged).await?,
                Change::Gap { offsets, .. } => self.manifest.skip_to(offsets.end, self.now),
                Change::Trim { before } => self.trim(*before).await?,
                Change::Follow { lineage, superseded, .. } => {
                    self.manifest.lineage = lineage.clone();
                    if let Some(offsets) = superseded {
                        self.set_aside(offsets.clone()).await?;
                    }
                }
            }
            let Manifest { leader_epoch, lineage, epochs, .. } = &mut self.manifest;
            *leader_epoch =
                lineage.latest().max(epochs.latest()).unwrap_or_default().max(*leader_epoch);
        }
        if !changed {
            return Ok(None);
        }
        self.partition.fold(&mut self.manifest.entries, self.manifest.revision).await?;
        Ok(Some(std::mem::take(&mut self.manifest)))
    }

    /// Every place that a segment can go is first made a gap, which the segment then fills.
    async fn add(&mut self, staged: &Staged) -> Result<()> {
        let offsets = staged.segment.offsets.clone();
        if offsets.end > self.manifest.next_offset {
            self.manifest.skip_to(offsets.end, self.now);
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

        let mut segment = staged.segment.clone();
        segment.open_since = open.earliest();
        segment.undecided =
            open.take(|producer| staged.segment.undecided.0.contains_key(&producer));
        segment.aborted = open.close(&staged.transactions);
        open.merge(&staged.transactions.open);
        staged.epochs.iter().for_each(|(epoch, run)| manifest.epochs.add(epoch, run));

        let after = Gap { offsets: offsets.end..gap.offsets.end, undecided: open.clone(), ..gap };
        let before = Gap { offsets: gap.offsets.start..offsets.start, ..gap };
        let closed = after.offsets.is_empty();
        let remaining = [before, after].into_iter().filter(|gap| !gap.offsets.is_empty());
        manifest.gaps.splice(at..at, remaining);
        let place = self.partition.unfold(&mut manifest.entries, offsets.start).await?;
        manifest.entries.insert(place, Entry::Segment(segment));
        if closed { self.carry(open, offsets.end).await } else { Ok(()) }
    }

    /// Follows transactions that are open at `offset` through what is already archived after it.
    async fn carry(&mut self, mut open: OpenTransactions, mut offset: Offset) -> Result<()> {
        let manifest = &mut self.manifest;
        while !open.is_empty() && offset < manifest.next_offset {
            if let Some(gap) = manifest.gaps.iter_mut().find(|gap| gap.offsets.start == offset) {
                gap.undecided.merge(&open);
                return Ok(());
            }
            let at = self.partition.unfold(&mut manifest.entries, offset).await?;
            let Some(Entry::Segment(segment)) = manifest.entries.get_mut(at) else { break };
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

    async fn trim(&mut self, before: Offset) -> Result<()> {
        let manifest = &mut self.manifest;
        manifest.trimmed_to = before;
        manifest.start_offset = manifest.start_offset.max(before);
        if before >= manifest.next_offset {
            manifest.next_offset = before;
            manifest.open_transactions = OpenTransactions::default();
        }
        let kept = self.partition.unfold(&mut manifest.entries, before).await?;
        manifest.entries.drain(..kept);
        manifest.gaps.retain_mut(|gap| {
            if gap.offsets.start <= before {
                (gap.offsets.start, gap.undecided) = (before, OpenTransactions::default());
            }
            !gap.offsets.is_empty()
        });
        manifest.divergences.retain(|divergence| divergence.offsets.end > before);

        manifest.epochs.remove(Offset::ZERO..before);
        manifest.lineage.forget_before(before);
        Ok(())
    }

    async fn set_aside(&mut self, superseded: Range<Offset>) -> Result<()> {
        let (diverges_at, old_end) = (superseded.start, self.manifest.next_offset);
        let kept = self.partition.unfold(&mut self.manifest.entries, superseded.end).await?;
        let kept = self.manifest.entries.split_off(kept);
        let at = self.partition.unfold(&mut self.manifest.entries, diverges_at).await?;
        let (end, open) = match self.manifest.entries.get(at) {
            Some(Entry::Segment(segment)) if segment.offsets.start <= diverges_at => {
                let since = segment.open_since.unwrap_or(segment.offsets.start);
                (segment.offsets.start, self.retrace(since..segment.offsets.start).await?)
            }
            _ => (diverges_at, self.manifest.open_before(diverges_at)),
        };
        let manifest = &mut self.manifest;
        let end = end.max(manifest.start_offset);
        manifest.divergences.push(Divergence {
            offsets: diverges_at..superseded.end.min(old_end),
            leader_epoch: manifest.lineage.latest().unwrap_or_default(),
            found_at: self.now,
            entries: manifest.entries.split_off(at),
        });
        (manifest.next_offset, manifest.open_transactions) = (end, open);
        manifest.gaps.retain_mut(|gap| {
            gap.offsets.end = gap.offsets.end.min(end);
            !gap.offsets.is_empty()
        });
        manifest.epochs.remove(end..superseded.end);
        // What already followed the new leader is added again, to inherit the right transactions.
        let mut kept = self.partition.walk(&kept, |_| true);
        while let Some(segment) = kept.next().await? {
            let transactions = transactions_of(self.partition, &segment).await?.unwrap_or_default();
            self.add(&Staged { segment, transactions, epochs: EpochRuns::default() }).await?;
        }
        Ok(())
    }

    /// The transactions open at the end of `offsets`, if none of them began before it.
    async fn retrace(&self, offsets: Range<Offset>) -> Result<OpenTransactions> {
        let mut open = OpenTransactions::default();
        let mut walk = self.partition.walk(&self.manifest.entries, |e| e.overlaps(&offsets));
        while let Some(segment) = walk.next().await? {
            let transactions = transactions_of(self.partition, &segment).await?.unwrap_or_default();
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

fn applies(manifest: &Manifest, change: &Change) -> bool {
    match change {
        Change::Claim { from, to } => manifest.writer == *from && from != to,
        Change::Trim { before } => *before > manifest.trimmed_to,
        Change::Follow { examined: (lineage, epochs), .. } => {
            (lineage, epochs) == (&manifest.lineage, &manifest.epochs)
        }
        Change::Gap { offsets, replica } => {
            // A replica whose log is empty has no epoch to be judged by.
            offsets.contains(&manifest.next_offset)
                && (replica.is_none() || !manifest.outranks(*replica))
        }
        Change::Add { staged, replica } => {
            let Range { start, end } = staged.segment.offsets;
            let holds = |wanted: &Range<Offset>| wanted.start <= start && end <= wanted.end;
            start < end
                && start <= manifest.next_offset
                && manifest.wanted().iter().any(holds)
                && staged.epochs.iter().all(|(epoch, run)| manifest.admits(*replica, epoch, &run))
        }
    }
}

//! A partition's manifest. Segments and gaps together cover each offset from `start_offset` to
//! `next_offset` exactly once.

pub mod adoption;
pub mod change;
pub mod cleaning;
pub mod copy;
pub mod divergence;
pub mod editor;
mod entry;
pub mod gaps;
mod lineage;
pub mod tree;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use self::entry::{Extent, ManifestEntry, ObjectName, Page, Segment, StoredSegment, earliest};
use super::{Adoption, BrokerCleaning, Cleaning, Divergence, Gap, GapCause};
use crate::base::{Error, Result, Timestamp};
use crate::format::{
    Document, EpochHistory, EpochRuns, FileKind, LeaderEpoch, Offset, OpenTransactions,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// Rises with each write, so the contents never repeat and neither does their ETag.
    pub revision: u64,
    /// Lets a writer that lost the reply recognise its own write.
    pub commit_id: String,
    /// How many of the latest revisions only appended a segment, and may be missing from the
    /// manifest's copy. Since version 2.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub uncopied_appends: u64,
    /// The sidecar that adds to the end. The others stand by.
    pub writer: String,
    /// Nothing below this may enter the archive again.
    pub trimmed_to: Offset,
    pub start_offset: Offset,
    pub next_offset: Offset,
    /// At least the epoch of every batch that was ever archived. It falls only at an adoption.
    pub leader_epoch: LeaderEpoch,
    /// The epochs of the archived batches.
    pub epochs: EpochRuns,
    /// The epoch history of the replica with the newest leader. The archived batches always agree
    /// with it.
    pub lineage: EpochHistory,
    /// Transactions without a marker at `next_offset`.
    pub open_transactions: OpenTransactions,
    /// In an earlier history, the transactions that will never get a marker.
    #[serde(default, skip_serializing_if = "OpenTransactions::is_empty")]
    pub abandoned_transactions: OpenTransactions,
    pub gaps: Vec<Gap>,
    /// The parts of gaps that an operator lets readers pass, in order. Since version 2.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub accepted_gaps: Vec<Range<Offset>>,
    /// Offsets from `next_offset` on that readers may skip if the hot tier lacks them too. This
    /// lasts only until the end moves, so that too large a range cannot cover later losses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub accepted_past_end: Option<Range<Offset>>,
    pub divergences: Vec<Divergence>,
    pub fence: Fence,
    /// Rises when records below the end are added or exchanged for others.
    pub generation: u64,
    /// The broker's log cleaner has run on this partition.
    pub broker_compacts: bool,
    /// The broker's cleaner may have removed a tombstone before its upload, so the archive may keep
    /// a key that the broker has deleted.
    pub unreconciled: bool,
    /// Records below this may belong to deleted keys, whose tombstones the archive never got.
    /// Since version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tombstones_missed_below: Option<Offset>,
    /// An operator lets readers see the records below `tombstones_missed_below` anyway. Since
    /// version 2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub missed_tombstones_accepted: bool,
    /// The offsets that the maintainer compacts if no rule says otherwise. Since version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub broker_cleaning: Option<BrokerCleaning>,
    /// A rule has said not to compact the archive, although the broker compacts. Since version 2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub kept_whole: bool,
    /// Eviction may have deleted the brokers' records below this offset. Since version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evicted_below: Option<Offset>,
    /// Oldest first. Since version 2.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adoptions: Vec<Adoption>,
    /// Compaction's progress. Present if the maintainer compacts the partition.
    pub cleaning: Option<Cleaning>,
    /// The segments, and the pages that list older segments, in offset order.
    pub entries: Vec<ManifestEntry>,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Document for Manifest {
    const KIND: FileKind = FileKind::MANIFEST;

    fn version(&self) -> u32 {
        let needs_version_2 = entry::has_format_2(&self.entries)
            || self.divergences.iter().any(|divergence| entry::has_format_2(&divergence.entries))
            || self.accepted().next().is_some()
            || self.tombstones_missed_below.is_some()
            || self.missed_tombstones_accepted
            || self.broker_cleaning.is_some()
            || self.kept_whole
            || self.evicted_below.is_some()
            || !self.adoptions.is_empty()
            || self.cleaning.as_ref().is_some_and(|cleaning| cleaning.follows_broker)
            || self.divergences.iter().any(|divergence| divergence.manifest.is_some());
        if needs_version_2 { 2 } else { 1 }
    }
}

/// Makes it safe to collect unlisted objects while uploads and reads go on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fence {
    /// An object whose upload began at a lower revision can no longer enter the manifest.
    pub below: u64,
    /// The revision that last raised the fence. Objects that only earlier revisions list may have
    /// been deleted.
    pub raised_at: u64,
}

impl Manifest {
    pub fn offsets(&self) -> Range<Offset> {
        self.start_offset..self.next_offset
    }

    /// The number of segments, and of bytes in their batches.
    pub fn size(&self) -> (u64, u64) {
        Extent::of(&self.entries).map_or((0, 0), |extent| (extent.segments, extent.bytes))
    }

    /// The bytes that the segments take in the store.
    pub fn stored_bytes(&self) -> u64 {
        Extent::of(&self.entries).map_or(0, |extent| extent.stored_bytes())
    }

    /// Where `read_committed` stops.
    pub fn last_stable_offset(&self) -> Offset {
        self.open_transactions.earliest().unwrap_or(self.next_offset).max(self.start_offset)
    }

    /// Whether the archive may hold records that the brokers would still have, but for eviction.
    pub fn has_evicted_records(&self) -> bool {
        self.evicted_below.is_some_and(|end| self.start_offset < end)
    }

    pub fn gap_at(&self, offset: Offset) -> Option<&Gap> {
        self.gaps.iter().find(|gap| gap.offsets.contains(&offset))
    }

    /// Moves the end to `end`, leaving a gap.
    pub fn skip_to(&mut self, end: Offset, cause: GapCause, now: Timestamp) {
        let start = std::mem::replace(&mut self.next_offset, end);
        let undecided = std::mem::take(&mut self.open_transactions);
        match self.gaps.last_mut() {
            Some(last) if last.offsets.end == start && last.cause == cause => {
                last.offsets.end = end
            }
            _ => self.gaps.push(Gap { undecided, cause, ..Gap::new(start..end, now) }),
        }
    }

    /// The offsets that the archive would accept, in order: untrimmed offsets before its start, its
    /// gaps, and everything from its end on.
    pub fn wanted(&self) -> Vec<Range<Offset>> {
        let gaps = self.gaps.iter().map(|gap| gap.offsets.clone());
        let all = std::iter::once(self.trimmed_to..self.start_offset).chain(gaps);
        all.chain([self.next_offset..Offset::MAX]).filter(|range| !range.is_empty()).collect()
    }

    /// Like `wanted`, for a replica whose log started at `log_start` when its sidecar first saw it.
    /// The replica's files can begin earlier, with deleted records, which must not extend the
    /// archive backwards. Below an adoption it has only what it got from the archive.
    pub fn wanted_from_replica(&self, log_start: Offset) -> Vec<Range<Offset>> {
        let floor = log_start.min(self.start_offset).max(self.adopted_at());
        let wanted = self.wanted().into_iter().map(|range| range.start.max(floor)..range.end);
        wanted.filter(|range| !range.is_empty()).collect()
    }

    /// The open transactions that a segment would inherit if it were added at `offset`.
    pub fn open_before(&self, offset: Offset) -> OpenTransactions {
        match self.gap_at(offset) {
            Some(gap) if gap.offsets.start == offset => gap.undecided.clone(),
            _ if offset == self.next_offset => self.open_transactions.clone(),
            _ => OpenTransactions::default(),
        }
    }

    /// Checks the order of offsets that searches rely on. Called on every read and before every
    /// write.
    pub fn check(&self) -> Result<()> {
        let are_ordered = |ranges: Vec<Range<Offset>>| {
            ranges.iter().all(|range| range.start < range.end && range.end <= self.next_offset)
                && ranges.is_sorted_by(|left, right| left.end <= right.start)
        };
        let ordered = [Offset::ZERO, self.trimmed_to, self.start_offset, self.next_offset]
            .is_sorted()
            && self.revision.max(self.generation) < u64::MAX
            && self.open_transactions.earliest().is_none_or(|first| first < self.next_offset)
            && are_ordered(self.entries.iter().map(|entry| entry.extent().offsets).collect())
            && self.gaps.first().is_none_or(|gap| gap.offsets.start >= self.start_offset)
            && are_ordered(self.accepted_gaps.clone())
            && self
                .accepted_past_end
                .iter()
                .all(|it| it.start == self.next_offset && it.start < it.end)
            && are_ordered(self.gaps.iter().map(|gap| gap.offsets.clone()).collect());
        ordered.then_some(()).ok_or_else(|| Error::damaged("its offsets are out of order"))?;
        self.divergences.iter().filter_map(|it| it.manifest.as_deref()).try_for_each(Self::check)
    }
}

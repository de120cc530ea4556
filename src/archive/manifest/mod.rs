//! What a partition's manifest says. Segments and gaps together cover each offset from
//! `start_offset` to `next_offset` exactly once.

pub mod change;
pub mod cleaning;
pub mod copy;
pub mod divergence;
pub mod editor;
pub mod gaps;
pub mod tree;

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{BrokerCleaning, Cleaning, Divergence, Gap, GapCause};
use crate::base::{Error, Result, Timestamp};
use crate::cleanup::SegmentMetadata;
use crate::format::{
    Document, EpochHistory, EpochRuns, FileKind, LeaderEpoch, Offset, OpenTransactions,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// Rises with each write, so the contents never repeat and neither does their tag.
    pub revision: u64,
    /// Lets a writer that lost the reply recognise its own write.
    pub commit_id: String,
    /// The sidecar that carries on while the others stand by.
    pub writer: String,
    /// Nothing below this may enter the archive again.
    pub trimmed_to: Offset,
    pub start_offset: Offset,
    pub next_offset: Offset,
    /// Never falls, and is at least the epoch of every batch that was ever archived.
    pub leader_epoch: LeaderEpoch,
    /// The epochs of the archived batches.
    pub epochs: EpochRuns,
    /// The history of the replica with the newest leader. The archive always agrees with it.
    pub lineage: EpochHistory,
    /// Transactions without a marker at `next_offset`.
    pub open_transactions: OpenTransactions,
    /// In a history that was set aside, those that will never get one.
    #[serde(default, skip_serializing_if = "OpenTransactions::is_empty")]
    pub abandoned_transactions: OpenTransactions,
    pub gaps: Vec<Gap>,
    /// The parts of gaps that an operator lets readers pass, in order. Since version 2.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub accepted_gaps: Vec<Range<Offset>>,
    /// Offsets from the end on that readers may pass if the hot tier lacks them too. It lasts only
    /// until the end moves, so that too large a range cannot cover later losses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub accepted_past_end: Option<Range<Offset>>,
    pub divergences: Vec<Divergence>,
    pub fence: Fence,
    /// Rises when records below the end are added or exchanged for others.
    pub generation: u64,
    pub broker_compacts: bool,
    /// The broker's log may say otherwise of a key, because a tombstone was gone before its upload.
    pub unreconciled: bool,
    /// Records below this may belong to deleted keys, whose tombstones the archive never got.
    /// Since version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tombstones_missed_below: Option<Offset>,
    /// An operator lets readers see those records all the same. Since version 2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub missed_tombstones_accepted: bool,
    /// What the bucket compacts where no rule decides. Since version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub broker_cleaning: Option<BrokerCleaning>,
    /// A rule has said that the bucket does not follow the broker's cleaner. Since version 2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub kept_whole: bool,
    /// Present if the bucket compacts the partition.
    pub cleaning: Option<Cleaning>,
    pub entries: Vec<Entry>,
}

impl Document for Manifest {
    const KIND: FileKind = FileKind::MANIFEST;

    fn version(&self) -> u32 {
        let needs_version_2 = self.accepted().next().is_some()
            || self.tombstones_missed_below.is_some()
            || self.missed_tombstones_accepted
            || self.broker_cleaning.is_some()
            || self.kept_whole
            || self.cleaning.as_ref().is_some_and(|cleaning| cleaning.follows_broker)
            || self.divergences.iter().any(|divergence| divergence.manifest.is_some());
        if needs_version_2 { 2 } else { 1 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fence {
    /// An object that was staged below this revision can no longer enter the manifest.
    pub below: u64,
    /// Objects that only earlier revisions list may have been deleted.
    pub raised_at: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Segment(Segment),
    Page(Page),
}

/// A run of whole batches: one `.log` object and its `.indexes`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub name: ObjectName,
    /// Includes offsets that compaction had already removed.
    pub offsets: Range<Offset>,
    pub bytes: u64,
    pub max_timestamp: Timestamp,
    pub uploaded_at: Timestamp,
    /// For a rewritten segment, what the age of its oldest and its newest source counted from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dates: Option<(Timestamp, Timestamp)>,
    /// Its records are sealed under their subjects' keys.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sealed: bool,
    /// How many of those have no subject, so that no erase reaches them. 0.1.0 did not count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub without_subject: Option<u64>,
    /// The broker's cleaner got here first, so tombstones and markers may be missing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cleaned: bool,
    /// The first offset of the oldest transaction that was open at its start.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub open_since: Option<Offset>,
    /// Transactions that began earlier and abort here. Its other aborts are in `.indexes`.
    #[serde(default, skip_serializing_if = "OpenTransactions::is_empty")]
    pub aborted: OpenTransactions,
    /// Transactions that began earlier, and whose markers the cleaner may have removed here.
    #[serde(default, skip_serializing_if = "OpenTransactions::is_empty")]
    pub undecided: OpenTransactions,
}

impl Segment {
    pub fn metadata(&self) -> SegmentMetadata {
        let (oldest, newest) = self.dates.unzip();
        SegmentMetadata {
            offsets: self.offsets.clone(),
            bytes: self.bytes,
            max_timestamp: newest.unwrap_or(self.max_timestamp),
            written_at: newest.unwrap_or(self.uploaded_at),
            merged_from: oldest,
        }
    }

    /// This segment as a stand-in for neighbours, of which only the first has `undecided` entries.
    pub fn replacing(mut self, sources: &[Self]) -> Self {
        let facts = || sources.iter().map(Self::metadata);
        self.dates =
            facts().map(|each| each.oldest()).min().zip(facts().map(|each| each.newest()).max());
        self.sealed = sources.iter().any(|source| source.sealed);
        self.without_subject = sources.iter().map(|source| source.without_subject).sum();
        self.cleaned = sources.iter().any(|source| source.cleaned);
        self.open_since = sources.first().and_then(|first| first.open_since);
        for source in sources {
            self.aborted.merge(&source.aborted);
            self.undecided.merge(&source.undecided);
        }
        // The rest now begin inside it, so its index has them.
        self.aborted.0.retain(|_, first| *first < self.offsets.start);
        self
    }
}

/// An immutable list of older entries, one level down.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page {
    pub name: ObjectName,
    pub level: u8,
    pub extent: Extent,
}

impl Page {
    /// Whether `entries` can be its contents. Falling levels rule out a cycle.
    pub(super) fn lists(&self, entries: &[Entry]) -> bool {
        Extent::of(entries).as_ref() == Some(&self.extent)
            && entries.iter().all(|entry| entry.level() < self.level)
    }
}

impl Document for Vec<Entry> {
    const KIND: FileKind = FileKind::PAGE;
}

/// What a search needs to know about an entry without opening it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub offsets: Range<Offset>,
    pub segments: u64,
    pub bytes: u64,
    pub max_timestamp: Timestamp,
    /// The earliest offset that an `aborted` or `undecided` list inside reaches back to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hides_from: Option<Offset>,
}

/// An object's name without its extension. It cannot lead out of the partition's directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ObjectName(String);

impl ObjectName {
    /// The revision tells a collector which commits could still list the object.
    pub fn new(base: Option<Offset>, revision: u64, token: &str) -> Self {
        let base = base.map_or(String::new(), |base| format!("{base:020}-"));
        Self(format!("{base}{revision}x{token}"))
    }

    /// A segment's first offset.
    pub fn base(&self) -> Option<Offset> {
        self.0.split_once('-')?.0.parse().ok().map(Offset)
    }

    /// The manifest's revision when the object was staged.
    pub fn revision(&self) -> Option<u64> {
        self.0.rsplit('-').next()?.split_once('x')?.0.parse().ok()
    }
}

impl TryFrom<String> for ObjectName {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        (plain && name.len() < 128).then_some(Self(name)).ok_or("an object's name is not plain")
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

pub fn earliest(left: Option<Offset>, right: Option<Offset>) -> Option<Offset> {
    left.into_iter().chain(right).min()
}

impl Extent {
    pub fn overlaps(&self, offsets: &Range<Offset>) -> bool {
        self.offsets.start < offsets.end && offsets.start < self.offsets.end
    }

    pub fn of(entries: &[Entry]) -> Option<Self> {
        entries.iter().map(Entry::extent).reduce(|sum, next| Self {
            offsets: sum.offsets.start..next.offsets.end,
            segments: sum.segments.saturating_add(next.segments),
            bytes: sum.bytes.saturating_add(next.bytes),
            max_timestamp: sum.max_timestamp.max(next.max_timestamp),
            hides_from: earliest(sum.hides_from, next.hides_from),
        })
    }
}

impl Entry {
    pub fn extent(&self) -> Extent {
        match self {
            Self::Page(page) => page.extent.clone(),
            Self::Segment(segment) => Extent {
                offsets: segment.offsets.clone(),
                segments: 1,
                bytes: segment.bytes,
                max_timestamp: segment.max_timestamp,
                hides_from: earliest(segment.aborted.earliest(), segment.undecided.earliest()),
            },
        }
    }

    pub fn level(&self) -> u8 {
        match self {
            Self::Segment(_) => 0,
            Self::Page(page) => page.level,
        }
    }
}

impl Manifest {
    pub fn offsets(&self) -> Range<Offset> {
        self.start_offset..self.next_offset
    }

    /// The number of segments, and of bytes in them.
    pub fn size(&self) -> (u64, u64) {
        Extent::of(&self.entries).map_or((0, 0), |extent| (extent.segments, extent.bytes))
    }

    /// Where `read_committed` stops.
    pub fn last_stable_offset(&self) -> Offset {
        self.open_transactions.earliest().unwrap_or(self.next_offset).max(self.start_offset)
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

    /// The offsets that the archive would accept, in order: before its start, in gaps, and on.
    pub fn wanted(&self) -> Vec<Range<Offset>> {
        let gaps = self.gaps.iter().map(|gap| gap.offsets.clone());
        let all = std::iter::once(self.trimmed_to..self.start_offset).chain(gaps);
        all.chain([self.next_offset..Offset::MAX]).filter(|range| !range.is_empty()).collect()
    }

    /// The same of a replica whose log started at `log_start` when its sidecar first saw it. Its
    /// files can begin earlier, with deleted records, and those must not extend the archive.
    pub fn wanted_of(&self, log_start: Offset) -> Vec<Range<Offset>> {
        let floor = log_start.min(self.start_offset);
        let wanted = self.wanted().into_iter().map(|range| range.start.max(floor)..range.end);
        wanted.filter(|range| !range.is_empty()).collect()
    }

    /// The transactions that a segment starting at the wanted `offset` would inherit.
    pub fn open_before(&self, offset: Offset) -> OpenTransactions {
        match self.gap_at(offset) {
            Some(gap) if gap.offsets.start == offset => gap.undecided.clone(),
            _ if offset == self.next_offset => self.open_transactions.clone(),
            _ => OpenTransactions::default(),
        }
    }

    /// The lineage after learning a replica's history, if that tells anything new: a newer
    /// leader, or what came before the oldest epoch that the lineage knows.
    pub fn lineage_with(&self, history: &EpochHistory) -> Option<EpochHistory> {
        let mut lineage = match history.latest() > self.lineage.latest() {
            true => history.continuing(&self.lineage),
            false => self.lineage.continuing(history),
        };
        lineage.forget_before(self.trimmed_to);
        (lineage != self.lineage).then_some(lineage)
    }

    /// Where the partition must begin again under `lineage`, if its newer leader has reused offsets
    /// from 0, or from below the trim. Nothing of the archive belongs to that leader's log then.
    pub fn restart_under(&self, lineage: &EpochHistory) -> Option<Offset> {
        let &(old_epoch, old_start) = self.lineage.entries().last()?;
        let &(_, start) = lineage.entries().iter().find(|&&(epoch, _)| epoch > old_epoch)?;
        let reused = start <= old_start || Some(start) < self.epochs.end();
        (reused && (start == Offset::ZERO || start < self.trimmed_to)).then_some(start)
    }

    /// Whether the archive follows a newer leader than the one a replica knows.
    pub fn outranks(&self, replica: Option<LeaderEpoch>) -> bool {
        self.lineage.latest() > replica
    }

    /// Whether batches of `epoch` at `offsets` may come from that replica.
    pub fn admits(
        &self,
        replica: Option<LeaderEpoch>,
        epoch: LeaderEpoch,
        offsets: &Range<Offset>,
    ) -> bool {
        let in_lineage = |offset| self.lineage.admits(epoch, offset);
        // The lineage may have an epoch's start too late, but never too early.
        self.lineage.epoch_at(offsets.end + -1).is_none_or(|known| known <= epoch)
            && self.epochs.fits(epoch, offsets)
            && (!self.outranks(replica)
                || (in_lineage(offsets.start) && in_lineage(offsets.end + -1)))
    }

    /// The order that searches rely on. Checked on every read and before every write.
    pub fn check(&self) -> Result<()> {
        let rising = |ranges: Vec<Range<Offset>>| {
            ranges.iter().all(|range| range.start < range.end && range.end <= self.next_offset)
                && ranges.is_sorted_by(|left, right| left.end <= right.start)
        };
        let ordered = [Offset::ZERO, self.trimmed_to, self.start_offset, self.next_offset]
            .is_sorted()
            && self.revision.max(self.generation) < u64::MAX
            && self.open_transactions.earliest().is_none_or(|first| first < self.next_offset)
            && rising(self.entries.iter().map(|entry| entry.extent().offsets).collect())
            && self.gaps.first().is_none_or(|gap| gap.offsets.start >= self.start_offset)
            && rising(self.accepted_gaps.clone())
            && self
                .accepted_past_end
                .iter()
                .all(|it| it.start == self.next_offset && it.start < it.end)
            && rising(self.gaps.iter().map(|gap| gap.offsets.clone()).collect());
        ordered.then_some(()).ok_or_else(|| Error::damaged("its offsets are out of order"))?;
        self.divergences.iter().filter_map(|it| it.manifest.as_deref()).try_for_each(Self::check)
    }
}

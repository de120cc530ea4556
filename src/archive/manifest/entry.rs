//! What a manifest lists: segments, and pages of older entries.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::archive::TimeSpan;
use crate::archive::codec::Piece;
use crate::archive::encryption::KeyId;
use crate::base::Timestamp;
use crate::cleanup::SegmentMetadata;
use crate::format::{Document, FileKind, Offset, OpenTransactions, SegmentFormat};

/// One item of a manifest or of a page.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ManifestEntry {
    Segment(Segment),
    Page(Page),
}

/// A run of whole batches, and their index.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub name: ObjectName,
    /// Includes offsets that compaction had already removed.
    pub offsets: Range<Offset>,
    /// The length of the batches, as Kafka stores them.
    pub bytes: u64,
    /// Absent for format 1. Since version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stored: Option<StoredSegment>,
    pub max_timestamp: Timestamp,
    /// Absent for format 1. Since version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::archive) record_times: Option<TimeSpan>,
    pub uploaded_at: Timestamp,
    /// For a rewritten segment, the times that the ages of its oldest and newest sources counted
    /// from. Rewriting therefore does not reset retention.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dates: Option<(Timestamp, Timestamp)>,
    /// Its records are sealed under their subjects' keys.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sealed: bool,
    /// How many sealed records have no subject, so that no erase reaches them. Version 0.1.0 did
    /// not count them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub without_subject: Option<u64>,
    /// The broker's cleaner ran before the upload, so tombstones and markers may be missing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cleaned: bool,
    /// The first offset of the oldest transaction that was open at its start.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub open_since: Option<Offset>,
    /// Transactions that began earlier and abort here. Its other aborts are in its index.
    #[serde(default, skip_serializing_if = "OpenTransactions::is_empty")]
    pub aborted: OpenTransactions,
    /// Transactions that began earlier, and whose markers the cleaner may have removed here.
    #[serde(default, skip_serializing_if = "OpenTransactions::is_empty")]
    pub undecided: OpenTransactions,
}

/// The object of a segment of format 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredSegment {
    pub bytes: u64,
    /// How many of the last bytes hold the index.
    pub index_bytes: u64,
    /// The data key, if it is encrypted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<KeyId>,
}

impl StoredSegment {
    pub(in crate::archive) fn ending_with(index: &Piece) -> Self {
        let bytes = (index.stored_position + index.stored_len).0;
        Self { bytes, index_bytes: index.stored_len, key: index.key }
    }

    pub fn index_range(&self) -> Range<u64> {
        self.bytes.saturating_sub(self.index_bytes)..self.bytes
    }
}

impl Segment {
    pub fn format(&self) -> SegmentFormat {
        match self.stored {
            None => SegmentFormat::One,
            Some(StoredSegment { key: None, .. }) => SegmentFormat::Two,
            Some(_) => SegmentFormat::Encrypted,
        }
    }

    pub fn data_key(&self) -> Option<KeyId> {
        self.stored.and_then(|stored| stored.key)
    }

    /// The length of its object.
    pub fn stored_bytes(&self) -> u64 {
        self.stored.map_or(self.bytes, |stored| stored.bytes)
    }

    pub fn record_times(&self) -> TimeSpan {
        self.record_times.unwrap_or(TimeSpan::up_to(self.max_timestamp))
    }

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

    /// Gives this segment the metadata of the adjacent `sources` that it replaces. Only the first
    /// source may have `undecided` transactions.
    pub fn replacing(mut self, sources: &[Self]) -> Self {
        let oldest = sources.iter().map(|source| source.metadata().oldest()).min();
        let newest = sources.iter().map(|source| source.metadata().newest()).max();
        self.dates = oldest.zip(newest);
        self.sealed = sources.iter().any(|source| source.sealed);
        self.without_subject = sources.iter().map(|source| source.without_subject).sum();
        self.cleaned = sources.iter().any(|source| source.cleaned);
        self.open_since = sources.first().and_then(|first| first.open_since);
        for source in sources {
            self.aborted.merge(&source.aborted);
            self.undecided.merge(&source.undecided);
        }
        // The other aborted transactions now begin inside this segment, so its index has them.
        self.aborted.0.retain(|_, first| *first < self.offsets.start);
        self
    }
}

/// An immutable list of older entries, one level down.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page {
    pub name: ObjectName,
    /// 1 for a page of segments, and one more for each level of pages above that.
    pub level: u8,
    pub extent: Extent,
}

impl Page {
    /// Whether `entries` can be this page's contents. Requiring lower levels rules out a cycle.
    pub(in crate::archive) fn matches(&self, entries: &[ManifestEntry]) -> bool {
        Extent::of(entries).as_ref() == Some(&self.extent)
            && entries.iter().all(|entry| entry.level() < self.level)
    }
}

impl Document for Vec<ManifestEntry> {
    const KIND: FileKind = FileKind::PAGE;

    fn version(&self) -> u32 {
        if has_format_2(self) { 2 } else { 1 }
    }
}

/// Whether any segment under `entries` has format 2.
pub fn has_format_2(entries: &[ManifestEntry]) -> bool {
    entries.iter().any(|entry| entry.extent().stored_bytes.is_some())
}

/// What a search needs to know about an entry without opening it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub offsets: Range<Offset>,
    pub segments: u64,
    pub bytes: u64,
    /// Absent if all the segments have format 1, and so take `bytes`. Since version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stored_bytes: Option<u64>,
    pub max_timestamp: Timestamp,
    /// Absent if all the segments have format 1. Since version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    record_times: Option<TimeSpan>,
    /// The earliest offset that an `aborted` or `undecided` list inside reaches back to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hides_from: Option<Offset>,
}

/// An object's name without its extension. It cannot lead out of the partition's directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ObjectName(String);

impl ObjectName {
    /// `base` is a segment's first offset. The revision tells the maintainer whether a commit could
    /// still list the object; see `Fence`.
    pub fn new(base: Option<Offset>, revision: u64, token: &str) -> Self {
        let base = base.map_or(String::new(), |base| format!("{base:020}-"));
        Self(format!("{base}{revision}x{token}"))
    }

    /// A segment's first offset.
    pub fn base(&self) -> Option<Offset> {
        self.0.split_once('-')?.0.parse().ok().map(Offset)
    }

    /// The manifest's revision when the object's upload began.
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
    /// The length of the segments' objects.
    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes.unwrap_or(self.bytes)
    }

    pub fn record_times(&self) -> TimeSpan {
        self.record_times.unwrap_or(TimeSpan::up_to(self.max_timestamp))
    }

    pub fn overlaps(&self, offsets: &Range<Offset>) -> bool {
        self.offsets.start < offsets.end && offsets.start < self.offsets.end
    }

    pub fn of(entries: &[ManifestEntry]) -> Option<Self> {
        entries.iter().map(ManifestEntry::extent).reduce(|sum, next| Self {
            offsets: sum.offsets.start..next.offsets.end,
            segments: sum.segments.saturating_add(next.segments),
            bytes: sum.bytes.saturating_add(next.bytes),
            stored_bytes: (sum.stored_bytes.or(next.stored_bytes))
                .map(|_| sum.stored_bytes().saturating_add(next.stored_bytes())),
            max_timestamp: sum.max_timestamp.max(next.max_timestamp),
            record_times: (sum.record_times.or(next.record_times))
                .map(|_| sum.record_times().with(next.record_times())),
            hides_from: earliest(sum.hides_from, next.hides_from),
        })
    }
}

impl ManifestEntry {
    pub fn extent(&self) -> Extent {
        match self {
            Self::Page(page) => page.extent.clone(),
            Self::Segment(segment) => Extent {
                offsets: segment.offsets.clone(),
                segments: 1,
                bytes: segment.bytes,
                stored_bytes: segment.stored.map(|stored| stored.bytes),
                max_timestamp: segment.max_timestamp,
                record_times: segment.record_times,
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

//! Proves that the first upload of an already compacted log has missed no tombstone.
//!
//! A cleaned segment may lack the tombstone for a value in an earlier archived segment. The
//! broker's cleaner removes a value before its tombstone, so that cannot have happened while the
//! broker still has the very files that the earlier segments came from. Over the protocol there
//! are no files to compare, so the copy must be quicker than the cleaner can remove both.

use std::collections::BTreeSet;

use tokio::time::Instant;

use crate::archive::{Manifest, Segment};
use crate::format::Offset;
use crate::offload::plan::{SegmentKey, SourceSegment, View};

/// Everything that an uploader has added to an archive that it found empty.
#[derive(Clone)]
pub struct FirstCopy {
    end: Offset,
    pub bytes: u64,
    files: BTreeSet<FileIdentity>,
    /// When the read of its first segment began.
    began: Option<Instant>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct FileIdentity {
    key: SegmentKey,
    /// A new file can reuse an inode, so the length counts too. `None` for the active segment.
    final_len: Option<u64>,
}

fn identity(source: &SourceSegment) -> FileIdentity {
    FileIdentity { key: source.key, final_len: (source.end < Offset::MAX).then_some(source.len) }
}

impl FirstCopy {
    /// `None` if the archive already has segments.
    pub fn begin(manifest: &Manifest) -> Option<Self> {
        let empty =
            Self { end: manifest.next_offset, bytes: 0, files: BTreeSet::new(), began: None };
        manifest.entries.is_empty().then_some(empty)
    }

    /// Whether `segment` starts where this copy ends and, if `segment` is cleaned, the broker still
    /// has every earlier file, or cannot have removed a tombstone of their records.
    pub fn continues_with(&self, segment: &Segment, view: &View) -> bool {
        let live = || view.segments.iter().filter(|source| source.is_live).map(identity).collect();
        let is_quick =
            self.began.zip(view.safe_read_time).is_none_or(|(began, safe)| began.elapsed() < safe);
        // Checking at cleaned segments is enough, since a file that has gone does not come back.
        self.end == segment.offsets.start
            && (!segment.cleaned || (is_quick && self.files.is_subset(&live())))
    }

    pub fn add(&mut self, segment: &Segment, source: &SourceSegment, read_at: Instant) {
        self.began.get_or_insert(read_at);
        self.end = segment.offsets.end;
        self.bytes += segment.bytes;
        self.files.insert(identity(source));
    }
}

//! A cleaned segment may lack a tombstone for a value in an earlier one. That cannot be so while the
//! broker still has the very files that the earlier ones came from, because its cleaner removes a
//! value before its tombstone. So the first copy of a log that is already cleaned can be trusted.

use std::collections::BTreeSet;

use crate::archive::{Manifest, Segment};
use crate::format::Offset;
use crate::offload::log_dir::pins::FileKey;
use crate::offload::plan::{SourceSegment, View};

/// All that a worker has uploaded to an archive that it found empty.
pub struct FirstCopy {
    end: Offset,
    pub bytes: u64,
    files: BTreeSet<(FileKey, Option<u64>)>,
}

/// A new file can have an old one's inode, so the length counts too, once it is final.
fn identity(offer: &SourceSegment) -> (FileKey, Option<u64>) {
    (offer.key, (offer.end < Offset::MAX).then_some(offer.len))
}

impl FirstCopy {
    pub fn begin(manifest: &Manifest) -> Option<Self> {
        let empty = Self { end: manifest.next_offset, bytes: 0, files: BTreeSet::new() };
        manifest.entries.is_empty().then_some(empty)
    }

    /// Whether `segment` follows on, and the broker in `view` still has every earlier file.
    pub fn goes_on_with(&self, segment: &Segment, view: &View) -> bool {
        let live =
            || view.offers.iter().filter(|offer| offer.live.is_some()).map(identity).collect();
        // Only a cleaned segment needs the proof, and a file that has gone does not come back.
        self.end == segment.offsets.start && (!segment.cleaned || self.files.is_subset(&live()))
    }

    pub fn add(&mut self, segment: &Segment, source: &SourceSegment) {
        self.end = segment.offsets.end;
        self.bytes += segment.bytes;
        self.files.insert(identity(source));
    }
}

//! What a repair did, or in a dry run would do.

use std::fmt;
use std::ops::Range;

use crate::archive::{Manifest, ObjectName};
use crate::base::words::count;
use crate::format::{Offset, describe_offsets};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RepairStep {
    /// `frostline.json` was written again.
    FormatFile,
    /// This key file was written again from the other.
    KeyFile(&'static str),
    TopicFileFromCopy,
    TopicFileFromDirectories {
        topics: u64,
        shredded: bool,
    },
    /// `fault` says what was wrong with the manifest.
    ManifestFromCopy {
        fault: &'static str,
        revision: u64,
    },
    /// `known_to` is the revision of the older manifest that the rebuild started from, if any.
    ManifestFromObjects {
        fault: &'static str,
        known_to: Option<u64>,
    },
    PageFromCopy(ObjectName),
    PageFromObjects(ObjectName, Range<Offset>),
    /// Objects that no manifest listed now supply these offsets.
    List {
        offsets: Range<Offset>,
        segments: u64,
    },
    /// No object has sound records for these offsets.
    Gap(Range<Offset>),
    /// This many copies of sound files were missing or damaged, and were written again.
    Copies(u64),
    /// An older manifest lists this many segments that have been deleted since.
    Unlist(u64),
    /// Unlisted objects from an older leader's log became the earlier history `read_as`.
    SetAsideHistory {
        offsets: Range<Offset>,
        read_as: String,
    },
    /// The sound parts of a damaged segment are kept, and `lost` becomes a gap.
    Salvage {
        object: String,
        lost: Vec<Range<Offset>>,
    },
    /// This many rewritten segments are newer than the manifest's copy, and stay unlisted.
    UndoRewrites(u64),
    /// Records below this offset may belong to deleted keys, because the repair could not show that
    /// their tombstones survived.
    DoubtTombstones(Offset),
}

impl RepairStep {
    /// `DoubtTombstones`, if `after` may have missed tombstones and `before` had not.
    pub(super) fn if_tombstones_newly_missed(before: &Manifest, after: &Manifest) -> Option<Self> {
        after
            .unaccepted_missed_tombstones_below()
            .filter(|_| before.unaccepted_missed_tombstones_below().is_none())
            .map(Self::DoubtTombstones)
    }
}

const CAVEAT: &str = "Records that were trimmed, expired, compacted or superseded come back if their \
                      objects were not deleted yet";

impl fmt::Display for RepairStep {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FormatFile => write!(out, "write frostline.json again"),
            Self::KeyFile(name) => write!(out, "restore {name} from the other key file"),
            Self::TopicFileFromCopy => write!(out, "restore topic.json from its copy"),
            Self::TopicFileFromDirectories { topics, shredded } => write!(
                out,
                "rebuild topic.json from the directories of {}. The one written last gets the \
                 name, and is taken to be {}",
                count(*topics, "topic id"),
                if *shredded { "shredded as the config says" } else { "not shredded" }
            ),
            Self::ManifestFromCopy { fault, revision } => write!(
                out,
                "restore the manifest, which {fault}, from its copy of revision {revision}"
            ),
            Self::ManifestFromObjects { fault, known_to } => {
                write!(out, "rebuild the manifest, which {fault}")?;
                match known_to {
                    Some(revision) => write!(
                        out,
                        ", from revision {revision} and the segments uploaded since. {CAVEAT}, \
                         unless that revision knew of it; repeat any later trim or accept-gap"
                    ),
                    None => write!(
                        out,
                        " and has no usable copy. {CAVEAT}; repeat any trim and any accept-gap"
                    ),
                }?;
                write!(out, ". A first or last segment that is gone without trace leaves no gap")
            }
            Self::PageFromCopy(name) => write!(out, "restore {name}.page from its copy"),
            Self::PageFromObjects(name, offsets) => write!(
                out,
                "rebuild {} from their objects, because {name}.page has no usable copy. {CAVEAT}",
                describe_offsets(offsets)
            ),
            Self::List { offsets, segments } => {
                write!(
                    out,
                    "list {} from {}",
                    describe_offsets(offsets),
                    count(*segments, "unlisted segment")
                )
            }
            Self::Gap(offsets) => write!(out, "list a gap at {}", describe_offsets(offsets)),
            Self::Copies(files) => write!(out, "write a new copy of {}", count(*files, "file")),
            Self::Unlist(segments) => write!(
                out,
                "stop listing {} deleted since. Offsets that no other object holds become a gap",
                count(*segments, "segment")
            ),
            Self::SetAsideHistory { offsets, read_as } => {
                write!(
                    out,
                    "set aside an older leader's {}, as topic {read_as}",
                    describe_offsets(offsets)
                )
            }
            Self::Salvage { object, lost } if lost.is_empty() => {
                write!(out, "write the records of {object} again, none of which is damaged")
            }
            Self::Salvage { object, lost } => {
                let lost: Vec<_> = lost.iter().map(describe_offsets).collect();
                write!(
                    out,
                    "keep what is sound of {object}, and list a gap at {}",
                    lost.join(" and ")
                )
            }
            Self::UndoRewrites(segments) => write!(
                out,
                "leave out {} that may have replaced listed ones. What they compacted away is back \
                 until `frostline maintain` does so again",
                count(*segments, "newer segment")
            ),
            Self::DoubtTombstones(end) => write!(
                out,
                "hold readers up, because records below offset {end} may belong to deleted keys; \
                 `frostline verify` tells what to do"
            ),
        }
    }
}

//! How far one partition has been copied. This is kept on the new cluster, as the metadata of a
//! committed offset, so that a copy needs no disk and never writes to the archive.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::base::{Error, Result, Timestamp};
use crate::client::{GroupPosition, Producer};
use crate::format::{Document, FileKind, LeaderEpoch, Offset, TopicId, document};
use crate::replay::History;

pub(super) const PROGRESS_GROUP: &str = "frostline-restore";
/// By default a broker takes 4,096 bytes of metadata, and a mark can take 42.
const MAX_STORED_MARKS: usize = 64;

/// The archived records below `source` are those that the new topic has below `target`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Mark {
    pub source: Offset,
    pub target: Offset,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct CopyProgress {
    pub source: TopicId,
    pub target: TopicId,
    pub from_time: Option<Timestamp>,
    /// When the last unclean election before the copy set a history aside.
    pub diverged_at: Option<Timestamp>,
    /// Every run uses it, so that the broker refuses a late request of a run that was killed.
    pub producer: Producer,
    pub start: Mark,
    pub reached: Mark,
    /// The new offset of each group's position between those two.
    pub marks: BTreeMap<Offset, Offset>,
    /// The archive's end, once the copy has passed a transaction that was open there. That leaves it
    /// out for good, so the copy cannot go on beyond this.
    pub closed_at: Option<Offset>,
    pub is_finished: bool,
    pub left_out: LeftOut,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeftOut {
    /// Records that a compacted topic refuses, and its cleaner would drop.
    pub without_key: u64,
    /// Records whose transaction was open at the archive's end, or has lost its marker.
    pub of_unknown_outcome: u64,
}

impl Document for CopyProgress {
    const KIND: FileKind = FileKind::COPY;
}

pub(super) fn last_divergence(history: &History) -> Option<Timestamp> {
    history.manifest.divergences.iter().map(|divergence| divergence.found_at).max()
}

impl CopyProgress {
    pub fn decode(position: &GroupPosition) -> Result<Self> {
        document::decode(position.metadata.as_bytes())
            .map_err(|error| error.at(format_args!("its offset in the group {PROGRESS_GROUP}")))
    }

    /// Marks that do not fit are left out. `groups` then counts records from the nearest one.
    pub fn encode(&self) -> Result<GroupPosition> {
        let step = self.marks.len().div_ceil(MAX_STORED_MARKS).max(1);
        let marks = self.marks.clone().into_iter().step_by(step).collect();
        let metadata = String::from_utf8_lossy(&document::encode(&Self { marks, ..self.clone() })?)
            .into_owned();
        Ok(GroupPosition { offset: self.reached.target, leader_epoch: LeaderEpoch::NONE, metadata })
    }

    /// Fails unless this is the progress of a copy of `history`, from `from_time`.
    pub fn check_continues(&self, history: &History, from_time: Option<Timestamp>) -> Result<()> {
        let cause = if self.source != history.partition.id.topic_id {
            "it holds a copy of another topic"
        } else if self.from_time != from_time {
            "its copy began with another --from-time"
        } else if self.diverged_at < last_divergence(history) {
            "an unclean election has changed the archive since its copy began"
        } else {
            return Ok(());
        };
        Err(Error::refused(cause).remedy("delete the topic, or use --rename"))
    }

    /// The marks on either side of the archived offset `source`. They are the same if it has one.
    pub fn marks_around(&self, source: Offset) -> (Mark, Mark) {
        let mark = |(&source, &target)| Mark { source, target };
        if source <= self.start.source {
            return (self.start, self.start);
        } else if source >= self.reached.source {
            return (self.reached, self.reached);
        }
        let below = self.marks.range(..=source).next_back().map_or(self.start, mark);
        (below, self.marks.range(source..).next().map_or(self.reached, mark))
    }
}

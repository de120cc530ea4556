//! Detects checkpoint entries that do not describe a replica's present log. An entry names no topic
//! id and no epoch, so it can outlive the log that it was written for.

use crate::base::{IfPresent, IoContext, Position, Result, Stat};
use crate::format::Offset;
use crate::format::names::{self, Stage};
use crate::log::{BatchReader, LogDir, OffsetCheckpoint, PartitionIdentity, SegmentFile};

const OLDER: &str = "the broker was killed, and its replication-offset-checkpoint is older than this \
                     partition's topic id or leader epochs";
const PAST_THE_END: &str = "the stopped broker's replication-offset-checkpoint lies past the end of \
                            this partition's log";
pub const REMEDY: &str = "nothing more counts as committed until you start the broker, or, if you know \
                          the records to be committed, run `frostline offload --once --assume-committed`";

/// What the checks of one replica's entries remember between refreshes.
#[derive(Default)]
pub struct Checkpoints {
    /// The active segment's metadata and end offset, cached so that an unchanged file is read once.
    active_end: Option<(Stat, Option<Offset>)>,
    /// An entry in the cleaner's checkpoint that an earlier topic of this name left behind.
    stale_cleaned_to: Option<Offset>,
}

fn active(files: &[SegmentFile]) -> Option<&SegmentFile> {
    files.iter().rfind(|file| file.stage == Stage::Live)
}

impl Checkpoints {
    /// Why a stopped broker's `high_watermark` cannot be trusted, or `None` if it can. A running
    /// broker would correct the entry at a later rewrite.
    pub fn high_watermark_problem(
        &mut self,
        log_dir: &LogDir,
        watermarks: &OffsetCheckpoint,
        high_watermark: Offset,
        identity: &PartitionIdentity,
        files: &[SegmentFile],
    ) -> Result<Option<&'static str>> {
        if log_dir.has(names::CLEAN_SHUTDOWN)? {
            return Ok(None);
        }
        let is_older = watermarks.file.is_some_and(|file| file.modified < identity.changed_at);
        if is_older && log_dir.has(names::LOCK)? {
            return Ok(Some(OLDER));
        }
        let Some(active) = active(files).filter(|file| file.base < high_watermark) else {
            return Ok(None);
        };
        let end = match self.active_end {
            Some((stat, end)) if stat == active.stat => end,
            _ => {
                let file = log_dir.disk.open(&active.path);
                let end =
                    file.and_then(|it| BatchReader::new(it, Position(0), active.base).end_offset());
                let end = end.doing("read", &active.path).if_present()?.flatten();
                self.active_end = Some((active.stat, end));
                end
            }
        };
        Ok(end.is_some_and(|end| end < high_watermark).then_some(PAST_THE_END))
    }

    /// Returns the cleaner's `entry`, unless it cannot be about this log. `entry` must have been
    /// read before `files`.
    pub fn cleaned_to(&mut self, entry: Option<Offset>, files: &[SegmentFile]) -> Option<Offset> {
        // The cleaner never enters the active segment.
        if active(files).is_some_and(|active| entry > Some(active.base)) {
            self.stale_cleaned_to = entry;
        }
        entry.filter(|_| entry != self.stale_cleaned_to)
    }
}

//! Decides what to upload next, by comparing a replica's view with the offsets that the archive
//! lacks. No I/O.

use std::cmp::Reverse;
use std::ops::Range;
use std::time::Duration;

use super::committed::CommittedState;
use super::log_dir::checkpoint;
use crate::archive::{GapCause, Manifest};
use crate::base::{Error, FileId};
use crate::client::NodeId;
use crate::format::{BatchHeader, LeaderEpoch, Offset};

/// What a source publishes about one replica: its files, and how far they are committed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct View {
    /// Sorted by base offset. A pinned original may overlap the cleaner's copy of it.
    pub segments: Vec<SourceSegment>,
    pub committed: CommittedState,
    /// Whether `segments` is complete and `committed` is up to date. If not, an offset that is
    /// missing from this view may still exist on the replica.
    pub is_current: bool,
    /// The offset that the broker's cleaner has reached. `None` if it has not cleaned this log.
    pub cleaned_to: Option<Offset>,
    /// Where the log starts, if Kafka's own tiered storage holds what lies before the first file.
    pub remote_from: Option<Offset>,
    /// Why a stopped broker's high-watermark checkpoint cannot be trusted, if it cannot.
    pub checkpoint_problem: Option<&'static str>,
    /// The broker no longer serves what lies below this.
    pub log_start: Offset,
    /// The oldest log start that this sidecar still remembers. Unlike `log_start`, it stays behind
    /// while older files or pins remain on disk.
    pub first_seen_log_start: Offset,
    /// The replica's newest leader epoch, even if that epoch has no committed record.
    pub latest_epoch: Option<LeaderEpoch>,
    /// Whether the broker still has the partition's directory. False if only pins remain.
    pub is_live: bool,
    /// Whether the topic's `cleanup.policy` includes compaction, if the source can ask a broker.
    pub compacts: Option<bool>,
    /// Set if the cleaner can change a segment while it is read. A read that takes no longer than
    /// this cannot get a value and then miss its tombstone.
    pub safe_read_time: Option<Duration>,
}

/// Identifies a segment file across renames. The cleaner's copy has the same base and another id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileKey {
    pub base: Offset,
    pub id: FileId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SegmentKey {
    File(FileKey),
    /// One broker's log, for as long as the partition's leader has this epoch.
    Broker(NodeId, LeaderEpoch),
}

/// What records can be uploaded from: one of the broker's `.log` files, or a pin. Fetches show no
/// files, so to them a broker's whole log is one active segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceSegment {
    pub key: SegmentKey,
    pub base: Offset,
    pub len: u64,
    /// About how much of `len` is batches, and not the padding of `log.preallocate`.
    pub used: u64,
    /// An exclusive upper bound of the file's offsets. `Offset::MAX` for the active segment.
    pub end: Offset,
    /// Whether `end` was seen to be the next segment's base.
    pub closed: bool,
    /// The lower of `end` and the high watermark.
    pub committed_to: Offset,
    /// Batches below this offset were committed, although the broker has dropped the epoch entries
    /// that would prove it.
    pub proven_below: Offset,
    /// Whether it is part of the broker's log. False if only a pin remains.
    pub is_live: bool,
}

impl SourceSegment {
    pub fn overlaps(&self, offsets: &Range<Offset>) -> bool {
        self.base < offsets.end && offsets.start < self.end
    }

    /// Whether the file will gain no more committed records, so that there is no reason to wait.
    fn is_final(&self) -> bool {
        !self.is_live || (self.end < Offset::MAX && self.committed_to == self.end)
    }
}

/// Offsets that an upload failed to get from a segment.
#[derive(Clone, Debug)]
pub struct UnusableRange {
    pub source: SourceSegment,
    pub offsets: Range<Offset>,
    /// Set if the reason is damage or an old message format.
    pub cause: Option<GapCause>,
}

impl UnusableRange {
    /// A file that changes may have been truncated and written again. Within one leader epoch, a
    /// broker's committed records stay as they are, so their damage does too.
    pub fn is_in(&self, source: &SourceSegment) -> bool {
        match source.key {
            SegmentKey::Broker(..) if self.cause.is_some() => self.source.key == source.key,
            _ => self.source == *source,
        }
    }
}

/// What an uploader should do next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NextAction {
    Upload {
        source: SourceSegment,
        offsets: Range<Offset>,
    },
    /// The archive ends at the start of these offsets, and the replica resumes at their end.
    Gap(Range<Offset>),
    /// Committed records are pending, but their segment may still grow.
    WaitForRoll,
    Nothing,
}

impl View {
    /// `checkpoint_problem` as an error with its remedy.
    pub fn checkpoint_error(&self) -> Option<Error> {
        self.checkpoint_problem.map(|problem| Error::refused(problem).remedy(checkpoint::REMEDY))
    }

    /// The newest epoch with a committed record. When replicas disagree, the archive follows the
    /// replica for which this is highest.
    pub fn committed_epoch(&self) -> Option<LeaderEpoch> {
        self.committed.epochs.latest()
    }

    /// `committed_epoch`, or `None` if the replica's epoch history starts after `offset`. Such a
    /// replica cannot overrule the archive's epochs there.
    pub fn committed_epoch_for(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.committed.epochs.epoch_at(offset).and(self.committed_epoch())
    }

    /// Whether this replica may move the archive's end over offsets that it lacks. A replica that
    /// is behind the archive's leader may not, unless it has no committed epoch to compare.
    pub fn may_declare_gap(&self, manifest: &Manifest) -> bool {
        self.committed_epoch().is_none() || !manifest.has_newer_leader_than(self.committed_epoch())
    }

    /// The first offset that this replica's files can supply. Records that were deleted before the
    /// sidecar first saw the replica do not count as a gap.
    pub fn first_offset(&self) -> Offset {
        let is_in_log =
            |source: &&SourceSegment| source.is_live || source.end > self.first_seen_log_start;
        self.segments
            .iter()
            .find(is_in_log)
            .map_or(Offset::ZERO, |source| source.base)
            .max(self.first_seen_log_start)
    }

    /// Whether the replica has no epochs, no records and no start offset yet. A replica that is
    /// being added looks like this until it jumps to its leader's log start.
    pub fn is_blank(&self) -> bool {
        self.latest_epoch.is_none()
            && self.segments.iter().all(|it| it.len == 0 && it.base == Offset::ZERO)
    }

    /// The longest prefix of `gap` that has a single cause, and that cause.
    pub fn first_gap_cause(
        &self,
        gap: Range<Offset>,
        unusable: &[UnusableRange],
    ) -> (Range<Offset>, GapCause) {
        let in_files = unusable.iter().filter_map(|range| {
            Some((range.offsets.start..range.offsets.end.min(range.source.end), range.cause?))
        });
        let first_file = self.segments.first().map_or(Offset::MAX, |source| source.base);
        let remote = self.remote_from.map(|from| (from..first_file, GapCause::KafkaTieredStorage));
        let explained = in_files.chain(remote).filter(|(offsets, _)| offsets.end > gap.start);
        match explained.min_by_key(|(offsets, _)| offsets.start) {
            Some((offsets, cause)) if offsets.start <= gap.start => {
                (gap.start..offsets.end.min(gap.end), cause)
            }
            later => {
                let end = later.map_or(gap.end, |(offsets, _)| offsets.start.min(gap.end));
                (gap.start..end, GapCause::Gone)
            }
        }
    }

    /// Whether a batch was committed and still belongs to this replica's log.
    pub fn is_committed(&self, source: &SourceSegment, batch: &BatchHeader) -> bool {
        let epoch = batch.leader_epoch;
        let next = batch.next_offset();
        next <= source.proven_below
            || (self.committed.commitment.proves(epoch, next)
                && self.committed.epochs.admits(epoch, batch.base_offset))
    }

    /// The offsets that are committed on this replica and not archived yet. A gap in the archive
    /// counts only if it overlaps a file that remains only as a pin.
    pub fn pending_offsets(&self, manifest: &Manifest) -> Vec<Range<Offset>> {
        let pinned = |range: &Range<Offset>| {
            self.segments.iter().any(|source| !source.is_live && source.overlaps(range))
        };
        let wanted = manifest
            .wanted()
            .into_iter()
            .filter(|range| manifest.gap_at(range.start).is_none() || pinned(range));
        let on_replica = wanted.map(|range| {
            let start = range.start.max(self.first_offset()).max(manifest.adopted_at());
            start..range.end.min(self.committed.high_watermark)
        });
        on_replica.filter(|range| !range.is_empty()).collect()
    }

    /// Estimates the bytes in `wanted`, assuming that a file's bytes are spread evenly over its
    /// offsets.
    pub fn backlog_bytes(&self, wanted: &[Range<Offset>]) -> u64 {
        let share = |source: &SourceSegment, range: &Range<Offset>| {
            let base = source.base;
            let end = source.committed_to;
            let lacking = (range.end.min(end) - range.start.max(base)).max(0);
            (source.used as f64 * lacking as f64 / (end - base).max(1) as f64) as u64
        };
        self.segments.iter().flat_map(|source| wanted.iter().map(move |r| share(source, r))).sum()
    }

    /// Picks the action for the first range in `wanted` that this replica can supply.
    ///
    /// `wanted` is in offset order, so gaps are filled, and their pins released, before the
    /// archive's end is extended. With `tail`, a segment that may still grow is uploaded as far as
    /// it is committed.
    pub fn next_action(
        &self,
        wanted: &[Range<Offset>],
        unusable: &[UnusableRange],
        tail: bool,
    ) -> NextAction {
        for range in wanted {
            let Some((source, offsets)) = self.best_source(range, unusable) else { continue };
            let extends_archive = range.end == Offset::MAX;
            if extends_archive && offsets.start > range.start {
                // Only a current view proves that the offsets in between are gone.
                return match self.is_current {
                    true => NextAction::Gap(range.start..offsets.start),
                    false => NextAction::Nothing,
                };
            }
            // Records below the log start must not wait, since the broker no longer serves them.
            let may_wait = !source.is_final() && !tail && offsets.start >= self.log_start;
            if extends_archive && may_wait {
                return NextAction::WaitForRoll;
            }
            return NextAction::Upload { source: source.clone(), offsets };
        }
        NextAction::Nothing
    }

    /// The file that supplies the earliest offsets of `wanted`, and those offsets.
    fn best_source(
        &self,
        wanted: &Range<Offset>,
        unusable: &[UnusableRange],
    ) -> Option<(&SourceSegment, Range<Offset>)> {
        let candidates = self.segments.iter().filter_map(|source| {
            let offsets = first_usable_range(source, wanted.start, unusable)?;
            Some((source, offsets.start..offsets.end.min(wanted.end)))
        });
        candidates
            .filter(|(_, offsets)| offsets.start < wanted.end)
            .filter(|(_, offsets)| {
                // An empty active segment supplies nothing, but shows where the log resumes.
                !offsets.is_empty() || (wanted.end == Offset::MAX && offsets.start > wanted.start)
            })
            // Among files that start equally early, a pinned original is better than the cleaner's
            // copy, and a later base offset leaves less to skip.
            .min_by_key(|(source, offsets)| {
                (
                    offsets.start,
                    source.is_live,
                    Reverse(source.base),
                    source.end,
                    Reverse(source.len),
                )
            })
    }
}

/// The first run of committed offsets at or after `from` that `source` may hold, leaving out
/// `unusable`. The run is empty for a live file that has no committed record yet.
fn first_usable_range(
    source: &SourceSegment,
    from: Offset,
    unusable: &[UnusableRange],
) -> Option<Range<Offset>> {
    let unusable_offsets =
        || unusable.iter().filter(|range| range.is_in(source)).map(|range| &range.offsets);
    let mut start = from.max(source.base);
    while let Some(range) = unusable_offsets().find(|range| range.contains(&start)) {
        start = range.end;
    }
    let later_starts = unusable_offsets().map(|range| range.start).filter(|&later| later > start);
    let end = later_starts.fold(source.committed_to, Offset::min);
    let is_empty_live_file = start == end && start == source.base && source.is_live;
    (start < end || is_empty_live_file).then_some(start..end)
}

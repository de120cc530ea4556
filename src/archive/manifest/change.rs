//! The changes that a manifest can undergo, and the conditions that keep each one safe to race.

use std::ops::Range;
use std::sync::Arc;

use crate::archive::{
    CleaningPass, CompactionScope, DivergenceId, GapCause, Manifest, Segment, UploadedSegment,
};
use crate::format::{EpochHistory, LeaderEpoch, Offset, TopicId};

/// One edit to a manifest. A commit drops it if its condition no longer holds; see `applies`.
#[derive(Clone)]
pub enum Change {
    /// Makes `to` the writer in place of `from`, unless another sidecar took over first.
    Claim {
        from: String,
        to: String,
    },
    /// Cancels the whole commit unless the named sidecar is still the writer.
    RequireWriter(String),
    /// Cancels the whole commit if the brokers that know the topic by this id have been replaced.
    RequireTopicId(TopicId),
    /// Hands the archive to the cluster that knows the topic by this id.
    Adopt(TopicId),
    /// Lists an uploaded segment. `replica_epoch` is the newest epoch that the source replica knows to be
    /// committed.
    Add {
        uploaded: Arc<UploadedSegment>,
        replica_epoch: Option<LeaderEpoch>,
    },
    /// Moves the archive's end past offsets that the source replica cannot supply.
    Gap {
        offsets: Range<Offset>,
        replica_epoch: Option<LeaderEpoch>,
        cause: GapCause,
    },
    /// Turns a damaged segment into a gap, which a replica can fill.
    Withdraw(Arc<Segment>),
    /// Adopts a lineage, if the manifest is still at revision `examined`. The `superseded` offsets
    /// are set aside, with the whole segment that holds the first of them.
    Follow {
        lineage: EpochHistory,
        examined: u64,
        superseded: Option<Range<Offset>>,
    },
    /// Sets everything aside and begins again at `start`, on the same condition as `Follow`.
    Restart {
        lineage: EpochHistory,
        examined: u64,
        start: Offset,
    },
    /// Applies changes to an earlier history.
    InSetAside(DivergenceId, Vec<Change>),
    /// Moves the archive's start forward for good.
    Trim {
        before: Offset,
    },
    /// Lets readers pass what is missing below this offset, which may lie past the archive's end.
    AcceptGaps {
        before: Offset,
    },
    /// A trim by retention. It was worked out from the segments' age or size, so it applies only
    /// while the manifest is still at `generation`.
    Expire {
        before: Offset,
        generation: u64,
    },
    /// Trims everything, and drops the earlier histories too.
    Clear,
    /// Refuses objects whose upload began `below` this revision. The maintainer commits this before
    /// it deletes objects that revision `examined` does not list.
    Fence {
        below: u64,
        examined: u64,
    },
    /// Notes that the brokers are about to delete the records below this offset. The manifest
    /// records its own end instead, so that most evictions need no commit.
    Evict {
        before: Offset,
    },
    /// Notes that the broker compacts the partition.
    BrokerCompacts,
    /// Notes how far the cleaner has got on a broker whose log starts at `log_start`.
    BrokerCleaned {
        to: Offset,
        log_start: Offset,
    },
    /// The topic's policy no longer includes compaction.
    BrokerStoppedCleaning,
    /// Records how much of the partition the maintainer compacts.
    SetCompactionScope(CompactionScope),
    Rewrite(Arc<Rewrite>),
    Mirror(Arc<Mirror>),
}

/// Swaps segments for others of the same offsets, all or none.
#[derive(Default)]
pub struct Rewrite {
    pub replacements: Vec<Replacement>,
    /// The generation that the manifest must still have. Compaction drops records because of later
    /// ones, so its result is valid only while those are unchanged.
    pub generation: Option<u64>,
    /// For compaction that follows the broker, where `BrokerCleaning` must still begin. Records
    /// that have left that range are kept from then on.
    pub follows_broker_from: Option<Offset>,
    pub removes_tombstones: bool,
    /// Set on the last rewrite of a compaction pass.
    pub completes: Option<CleaningPass>,
}

/// Adjacent segments, and the segment that takes their place.
pub struct Replacement {
    pub sources: Vec<Segment>,
    pub segment: Segment,
}

/// Replaces the archive, from the first of `segments` to beyond its end, with a broker's log.
pub struct Mirror {
    pub segments: Vec<UploadedSegment>,
    /// Where the broker's log begins. A segment before that was copied from the archive.
    pub log_start: Offset,
    pub generation: u64,
    pub replica_epoch: Option<LeaderEpoch>,
}

impl Mirror {
    pub fn offsets(&self) -> Option<Range<Offset>> {
        Some(
            self.segments.first()?.segment.offsets.start..self.segments.last()?.segment.offsets.end,
        )
    }
}

impl Change {
    /// Whether the change would list an object that may already have been collected.
    pub fn is_fenced(&self, manifest: &Manifest) -> bool {
        let fenced =
            |segment: &Segment| segment.name.revision().is_none_or(|at| at < manifest.fence.below);
        match self {
            Self::Add { uploaded, .. } => fenced(&uploaded.segment),
            Self::Rewrite(rewrite) => rewrite.replacements.iter().any(|each| fenced(&each.segment)),
            Self::Mirror(mirror) => mirror.segments.iter().any(|each| fenced(&each.segment)),
            Self::InSetAside(_, changes) => changes.iter().any(|each| each.is_fenced(manifest)),
            _ => false,
        }
    }

    /// Whether the change is still valid for `manifest`, and has not been applied yet.
    pub(in crate::archive) fn applies(&self, manifest: &Manifest) -> bool {
        let epochs_agree = |uploaded: &UploadedSegment, replica_epoch| {
            uploaded.epochs.iter().all(|(epoch, run)| manifest.admits(replica_epoch, epoch, &run))
        };
        match self {
            Self::Claim { from, to } => manifest.writer == *from && from != to,
            Self::RequireWriter(writer) => manifest.writer == *writer,
            Self::RequireTopicId(id) => manifest.check_not_fenced(*id).is_ok(),
            Self::Adopt(id) => manifest.adoptions.iter().all(|it| it.topic_id != *id),
            Self::Withdraw(_) => true,
            Self::InSetAside(id, _) => manifest.divergences.iter().any(|each| each.id() == *id),
            Self::Trim { before } => *before > manifest.trimmed_to,
            Self::AcceptGaps { before } => {
                !manifest.missing_before(*before).is_empty()
                    || manifest
                        .unaccepted_missed_tombstones_below()
                        .is_some_and(|end| end <= *before)
            }
            Self::Expire { before, generation } => {
                *before > manifest.trimmed_to && *generation == manifest.generation
            }
            Self::Clear => {
                manifest.trimmed_to < manifest.next_offset || !manifest.divergences.is_empty()
            }
            Self::Fence { below, examined } => {
                *below > manifest.fence.below || *examined > manifest.fence.raised_at
            }
            Self::Evict { before } => manifest.evicted_below < Some(*before),
            Self::BrokerCompacts => !manifest.broker_compacts,
            Self::BrokerCleaned { to, .. } => {
                manifest.scope_under(&Default::default()) == CompactionScope::FollowingBroker
                    && manifest.broker_cleaning.is_none_or(|known| known.to < *to)
            }
            Self::BrokerStoppedCleaning => manifest.broker_cleaning.is_some(),
            Self::SetCompactionScope(scope) => !manifest.notes_scope(*scope),
            Self::Follow { examined, .. } | Self::Restart { examined, .. } => {
                *examined == manifest.revision
            }
            Self::Gap { offsets, replica_epoch, .. } => {
                // A replica whose log is empty has no epoch to compare with the lineage.
                offsets.contains(&manifest.next_offset)
                    && (replica_epoch.is_none() || !manifest.has_newer_leader_than(*replica_epoch))
            }
            Self::Add { uploaded, replica_epoch } => {
                let Range { start, end } = uploaded.segment.offsets;
                let holds = |wanted: &Range<Offset>| wanted.start <= start && end <= wanted.end;
                start < end
                    && start <= manifest.next_offset
                    && manifest.wanted().iter().any(holds)
                    && epochs_agree(uploaded, *replica_epoch)
            }
            Self::Rewrite(rewrite) => {
                let from = manifest.broker_cleaning.map(|cleaned| cleaned.from);
                rewrite.generation.is_none_or(|then| then == manifest.generation)
                    && rewrite.follows_broker_from.is_none_or(|then| Some(then) == from)
            }
            Self::Mirror(mirror) => {
                let spans = |new: Range<Offset>| {
                    (manifest.trimmed_to..=manifest.next_offset).contains(&new.start)
                        && manifest.next_offset <= new.end
                };
                let last_cleaned = mirror.segments.iter().rfind(|each| each.segment.cleaned);
                mirror.generation == manifest.generation
                    && last_cleaned.is_none_or(|last| {
                        !manifest
                            .has_unapplied_tombstones(mirror.log_start, last.segment.offsets.end)
                    })
                    && mirror.offsets().is_some_and(spans)
                    && !manifest.has_newer_leader_than(mirror.replica_epoch)
                    && mirror.segments.iter().all(|each| epochs_agree(each, mirror.replica_epoch))
            }
        }
    }
}

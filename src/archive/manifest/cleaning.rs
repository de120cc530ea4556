//! Whether and how far a partition is compacted, since when its tombstones have been held, and
//! whether it may have missed one.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::archive::Manifest;
use crate::base::Timestamp;
use crate::cleanup::Policy;
use crate::format::Offset;

const MAX_TOMBSTONE_RANGES: usize = 64;

/// How far the maintainer has compacted a partition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cleaning {
    /// Each tombstone below this has had all earlier records of its key removed.
    pub first_dirty: Offset,
    /// There is no tombstone from `first_dirty` up to this.
    pub checked_to: Offset,
    pub tombstones: Vec<HeldTombstones>,
    /// The fields above apply only to the offsets in `BrokerCleaning`. Since version 2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub follows_broker: bool,
}

/// The offsets that were archived while the broker was known to compact the topic, and that the
/// broker's cleaner has since cleaned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerCleaning {
    pub from: Offset,
    pub to: Offset,
}

/// How much of a partition the maintainer compacts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompactionScope {
    Nothing,
    /// The default: only the offsets in `BrokerCleaning`. So a policy that was set on the broker by
    /// mistake cannot destroy older history.
    FollowingBroker,
    Everything,
}

impl Manifest {
    /// The scope that `policy` sets, or else the scope that the manifest records. So a process
    /// without the rule still follows it.
    pub fn scope_under(&self, policy: &Policy) -> CompactionScope {
        match &self.cleaning {
            _ if policy.compaction.is_some() => CompactionScope::Everything,
            _ if policy.never_compacts => CompactionScope::Nothing,
            Some(cleaning) if !cleaning.follows_broker => CompactionScope::Everything,
            _ if self.kept_whole => CompactionScope::Nothing,
            _ => CompactionScope::FollowingBroker,
        }
    }

    /// Whether `cleaning` and `kept_whole` need no change to record `scope`.
    pub fn notes_scope(&self, scope: CompactionScope) -> bool {
        let follows = self.cleaning.as_ref().map(|cleaning| cleaning.follows_broker);
        match scope {
            CompactionScope::Nothing => {
                follows.is_none() && (self.kept_whole || !self.broker_compacts)
            }
            CompactionScope::FollowingBroker => {
                follows.is_some() || self.kept_whole || self.broker_cleaning.is_none()
            }
            CompactionScope::Everything => follows == Some(false),
        }
    }

    pub(in crate::archive) fn note_scope(&mut self, scope: CompactionScope) {
        let follows_broker = scope == CompactionScope::FollowingBroker;
        self.kept_whole = scope == CompactionScope::Nothing && self.broker_compacts;
        self.cleaning = (scope != CompactionScope::Nothing)
            .then(|| Cleaning { follows_broker, ..Cleaning::default() });
        self.broker_cleaning.take_if(|_| !follows_broker);
        // The default scope keeps the generation, so that a mirror planned earlier stays valid.
        self.generation += u64::from(!follows_broker);
    }

    /// Whether the archive has records that the default scope does not compact.
    pub fn has_older_history(&self) -> bool {
        !self.entries.is_empty()
            && self.broker_cleaning.is_none_or(|it| self.start_offset < it.from)
    }

    /// Whether the whole archive is compacted.
    pub fn is_compacted_under(&self, policy: &Policy) -> bool {
        match self.scope_under(policy) {
            CompactionScope::Nothing => false,
            CompactionScope::FollowingBroker => {
                self.broker_cleaning.is_some() && !self.has_older_history()
            }
            CompactionScope::Everything => true,
        }
    }

    /// Whether the archive may keep deleted keys' values, and no rule says that this is intended.
    pub fn awaits_cleanup_rule(&self, policy: &Policy) -> bool {
        self.broker_compacts
            && self.scope_under(policy) == CompactionScope::FollowingBroker
            && self.has_older_history()
    }

    /// Records that a broker whose log starts at `log_start` has cleaned its log below `to`.
    pub(in crate::archive) fn note_broker_cleaning(&mut self, to: Offset, log_start: Offset) {
        let from = match self.broker_cleaning {
            _ if self.entries.is_empty() => Offset::ZERO,
            None => self.next_offset,
            // Records that the broker deleted before cleaning them may have had another policy.
            Some(known) if known.to < log_start => known.from.max(log_start),
            Some(known) => known.from,
        };
        self.broker_cleaning = Some(BrokerCleaning { from, to });
    }

    /// Whether a broker's log that starts at `log_start`, and is cleaned below `cleaned_to`, may
    /// lack a tombstone that the archive holds but has not yet applied to its older records.
    pub fn has_unapplied_tombstones(&self, log_start: Offset, cleaned_to: Offset) -> bool {
        let applied_to = self.cleaning.as_ref().map_or(Offset::ZERO, |done| done.checked_to);
        self.start_offset < log_start
            && applied_to.max(log_start) < cleaned_to.min(self.next_offset)
    }

    /// Whether the broker's cleaner may have removed a tombstone whose older values are archived.
    pub fn may_lack_tombstones(&self) -> bool {
        self.unreconciled || self.tombstones_missed_below.is_some()
    }

    /// The offset below which records may belong to deleted keys. `None` if no tombstone was
    /// missed, or an operator has accepted the risk.
    pub fn unaccepted_missed_tombstones_below(&self) -> Option<Offset> {
        let end = self.tombstones_missed_below.unwrap_or(self.next_offset);
        (self.may_lack_tombstones() && !self.missed_tombstones_accepted).then_some(end)
    }

    /// Records that tombstones may be missing for the records below `end`.
    pub(in crate::archive) fn note_missed_tombstones(&mut self, end: Offset) {
        // Version 0.1.0 set `unreconciled` without an offset, which means the whole archive.
        let known = self.tombstones_missed_below.or(self.unreconciled.then_some(self.next_offset));
        self.tombstones_missed_below = known.max(Some(end));
        self.unreconciled = true;
        self.missed_tombstones_accepted = false;
    }

    pub(in crate::archive) fn clear_missed_tombstones(&mut self) {
        self.tombstones_missed_below = None;
        self.unreconciled = false;
        self.missed_tombstones_accepted = false;
    }

    /// Raises the generation and resets compaction's progress, which the changed records
    /// invalidate.
    pub(in crate::archive) fn begin_generation(&mut self) {
        self.generation += 1;
        if let Some(cleaning) = &mut self.cleaning {
            *cleaning = Cleaning { follows_broker: cleaning.follows_broker, ..Cleaning::default() };
        }
    }
}

/// Offsets with tombstones that compaction has applied, and since when it has kept them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldTombstones {
    pub offsets: Range<Offset>,
    pub since: Timestamp,
}

/// What one compaction pass achieved.
#[derive(Clone, Debug, Default)]
pub struct CleaningPass {
    /// The end of the offsets whose keys the pass mapped: the new `first_dirty`.
    pub mapped_to: Offset,
    pub checked_to: Offset,
    pub found_tombstones: Option<Range<Offset>>,
    pub removed_tombstones: Vec<Range<Offset>>,
}

impl Cleaning {
    /// The ranges whose tombstones may be removed. Tombstones above a gap stay, since the gap may
    /// hold a value of their key.
    pub fn expired(
        &self,
        retention: Duration,
        first_gap: Option<Offset>,
        now: Timestamp,
    ) -> Vec<Range<Offset>> {
        let old_enough = self.tombstones.iter().filter(|held| now.since(held.since) >= retention);
        old_enough
            .map(|held| held.offsets.clone())
            .filter(|offsets| first_gap.is_none_or(|gap| offsets.end <= gap))
            .collect()
    }

    /// Records a finished pass. Passes may finish in any order.
    pub(in crate::archive) fn advance(&mut self, pass: &CleaningPass, now: Timestamp) {
        self.tombstones.retain(|held| !pass.removed_tombstones.contains(&held.offsets));
        let found =
            pass.found_tombstones.iter().map(|found| found.start.max(self.first_dirty)..found.end);
        self.tombstones.extend(
            found
                .filter(|new| !new.is_empty())
                .map(|offsets| HeldTombstones { offsets, since: now }),
        );
        self.first_dirty = self.first_dirty.max(pass.mapped_to);
        self.checked_to = self.checked_to.max(pass.checked_to).max(self.first_dirty);
        if self.tombstones.len() > MAX_TOMBSTONE_RANGES {
            // Merge the two ranges that are closest in time. Using the later time only keeps some
            // tombstones longer.
            let time_apart =
                |&at: &usize| self.tombstones[at].since.since(self.tombstones[at - 1].since);
            let at = (1..self.tombstones.len()).min_by_key(time_apart).unwrap_or(1);
            let earlier = self.tombstones.remove(at - 1);
            let later = &mut self.tombstones[at - 1];
            later.offsets.start = earlier.offsets.start;
            later.since = later.since.max(earlier.since);
        }
    }
}

//! Whether and how far a partition is compacted, since when its tombstones have been held, and
//! whether it may have missed one.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::archive::Manifest;
use crate::base::Timestamp;
use crate::cleanup::Policy;
use crate::format::Offset;

const MAX_HELD: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cleaning {
    /// Each tombstone below this has had all earlier records of its key removed.
    pub first_dirty: Offset,
    /// There is no tombstone from `first_dirty` up to this.
    pub checked_to: Offset,
    pub tombstones: Vec<Held>,
    /// These speak only of the offsets in `BrokerCleaning`. Since version 2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub follows_broker: bool,
}

/// The offsets that were archived while the broker was known to compact the topic, and that
/// its cleaner has since been over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerCleaning {
    pub from: Offset,
    pub to: Offset,
}

/// What the bucket compacts of a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompactionScope {
    Nothing,
    /// The default: what `BrokerCleaning` names. A policy that was set on the broker by mistake
    /// cannot destroy older history then.
    FollowingBroker,
    Everything,
}

impl Manifest {
    /// A rule's choice is noted in the manifest, so another process needs no `policy` of its own.
    pub fn scope_under(&self, policy: &Policy) -> CompactionScope {
        match &self.cleaning {
            _ if policy.compaction.is_some() => CompactionScope::Everything,
            _ if policy.never_compacts => CompactionScope::Nothing,
            Some(cleaning) if !cleaning.follows_broker => CompactionScope::Everything,
            _ if self.kept_whole => CompactionScope::Nothing,
            _ => CompactionScope::FollowingBroker,
        }
    }

    /// Whether `cleaning` and `kept_whole` already say this.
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
        // A mirror that was planned before the first pass of the default scope still holds.
        self.generation += u64::from(!follows_broker);
    }

    /// Whether it has records that the default scope does not reach.
    pub fn has_older_history(&self) -> bool {
        !self.entries.is_empty()
            && self.broker_cleaning.is_none_or(|it| self.start_offset < it.from)
    }

    /// Whether compaction reaches all of it.
    pub fn is_compacted_under(&self, policy: &Policy) -> bool {
        match self.scope_under(policy) {
            CompactionScope::Nothing => false,
            CompactionScope::FollowingBroker => {
                self.broker_cleaning.is_some() && !self.has_older_history()
            }
            CompactionScope::Everything => true,
        }
    }

    /// Whether it may keep deleted keys' values, and no rule has said that this is meant.
    pub fn awaits_cleanup_rule(&self, policy: &Policy) -> bool {
        self.broker_compacts
            && self.scope_under(policy) == CompactionScope::FollowingBroker
            && self.has_older_history()
    }

    /// Notes that a broker whose log starts at `log_start` has cleaned it below `to`.
    pub(in crate::archive) fn note_broker_cleaning(&mut self, to: Offset, log_start: Offset) {
        let from = match self.broker_cleaning {
            _ if self.entries.is_empty() => Offset::ZERO,
            None => self.next_offset,
            // What expired before the cleaner came may have been written under another policy.
            Some(known) if known.to < log_start => known.from.max(log_start),
            Some(known) => known.from,
        };
        self.broker_cleaning = Some(BrokerCleaning { from, to });
    }

    /// Whether a broker's log that starts at `log_start`, and is cleaned below `cleaned_to`, may lack
    /// a tombstone that the archive holds and has yet to apply to its own older records.
    pub fn owes_tombstones(&self, log_start: Offset, cleaned_to: Offset) -> bool {
        let applied_to = self.cleaning.as_ref().map_or(Offset::ZERO, |done| done.checked_to);
        self.start_offset < log_start
            && applied_to.max(log_start) < cleaned_to.min(self.next_offset)
    }

    /// Whether the broker's cleaner may have removed a tombstone whose older values are archived.
    pub fn may_lack_tombstones(&self) -> bool {
        self.unreconciled || self.tombstones_missed_below.is_some()
    }

    /// Where the records that may belong to deleted keys end, unless an operator has accepted them.
    pub fn doubted_below(&self) -> Option<Offset> {
        let end = self.tombstones_missed_below.unwrap_or(self.next_offset);
        (self.may_lack_tombstones() && !self.missed_tombstones_accepted).then_some(end)
    }

    pub(in crate::archive) fn doubt_below(&mut self, end: Offset) {
        // 0.1.0 did not note where its doubt ended.
        let known = self.tombstones_missed_below.or(self.unreconciled.then_some(self.next_offset));
        self.tombstones_missed_below = known.max(Some(end));
        self.unreconciled = true;
        self.missed_tombstones_accepted = false;
    }

    pub(in crate::archive) fn end_doubt(&mut self) {
        self.tombstones_missed_below = None;
        self.unreconciled = false;
        self.missed_tombstones_accepted = false;
    }

    /// What compaction has found out no longer holds, so it starts again.
    pub(in crate::archive) fn begin_generation(&mut self) {
        self.generation += 1;
        if let Some(cleaning) = &mut self.cleaning {
            *cleaning = Cleaning { follows_broker: cleaning.follows_broker, ..Cleaning::default() };
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Held {
    pub offsets: Range<Offset>,
    pub since: Timestamp,
}

/// What one pass achieved.
#[derive(Clone, Debug, Default)]
pub struct Cleaned {
    pub mapped_to: Offset,
    pub checked_to: Offset,
    pub found_tombstones: Option<Range<Offset>>,
    pub removed_tombstones: Vec<Range<Offset>>,
}

impl Cleaning {
    /// Tombstones that may go. One above a gap stays, since the gap may hold a value of its key.
    pub fn expired(
        &self,
        retention: Duration,
        first_gap: Option<Offset>,
        now: Timestamp,
    ) -> Vec<Range<Offset>> {
        let ripe = self.tombstones.iter().filter(|held| now.since(held.since) >= retention);
        ripe.map(|held| held.offsets.clone())
            .filter(|offsets| first_gap.is_none_or(|gap| offsets.end <= gap))
            .collect()
    }

    /// Passes may finish in any order.
    pub(in crate::archive) fn advance(&mut self, pass: &Cleaned, now: Timestamp) {
        self.tombstones.retain(|held| !pass.removed_tombstones.contains(&held.offsets));
        let found =
            pass.found_tombstones.iter().map(|found| found.start.max(self.first_dirty)..found.end);
        self.tombstones.extend(
            found.filter(|new| !new.is_empty()).map(|offsets| Held { offsets, since: now }),
        );
        self.first_dirty = self.first_dirty.max(pass.mapped_to);
        self.checked_to = self.checked_to.max(pass.checked_to).max(self.first_dirty);
        if self.tombstones.len() > MAX_HELD {
            // The two that are closest in time share the later one, which only holds some longer.
            let apart =
                |&at: &usize| self.tombstones[at].since.since(self.tombstones[at - 1].since);
            let at = (1..self.tombstones.len()).min_by_key(apart).unwrap_or(1);
            let (earlier, later) = (self.tombstones.remove(at - 1), &mut self.tombstones[at - 1]);
            (later.offsets.start, later.since) =
                (earlier.offsets.start, later.since.max(earlier.since));
        }
    }
}

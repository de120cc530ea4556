//! Adoptions: the points at which a new cluster has continued a partition's archive.
//!
//! A new cluster counts leader epochs and producer ids from 0 again, while the segments below the
//! adoption stay as they are. So:
//!
//! - Every batch below it counts as epoch 0, and is served so. A client would distrust the leader
//!   after reading an epoch above the leader's own.
//! - Every transaction ends below it, so a reused producer id never meets its earlier self in the
//!   archive. On the brokers, which remember producers, the earlier ids are moved out of the way.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Fence, Manifest, ObjectName};
use crate::base::{Error, Result};
use crate::format::{BatchHeader, EpochHistory, EpochRuns, LeaderEpoch, Offset, TopicId};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Adoption {
    /// The id that the new cluster knows the topic by.
    pub topic_id: TopicId,
    /// The manifest's first revision under the new cluster.
    pub revision: u64,
    /// From the end of the old cluster's records to the first offset of the new one's. Each offset is
    /// for the abort marker of a transaction that was open.
    pub markers: Range<Offset>,
}

/// The leader epoch of a batch in an archive that was last adopted at `adopted_at`.
pub fn epoch_of(header: &BatchHeader, adopted_at: Offset) -> LeaderEpoch {
    if header.base_offset < adopted_at { LeaderEpoch(0) } else { header.leader_epoch }
}

pub fn replaced_cluster() -> Error {
    Error::refused("another cluster has adopted its archive, so this one is fenced")
        .remedy("stop this process, or give its cluster a new prefix")
}

impl Manifest {
    /// Where the present cluster's records begin. Zero if the archive was never adopted.
    pub fn adopted_at(&self) -> Offset {
        self.adoptions.last().map_or(Offset::ZERO, |adoption| adoption.markers.end)
    }

    /// How often the producer id at `offset` has been moved on the present cluster's brokers.
    pub fn adoptions_after(&self, offset: Offset) -> i64 {
        self.adoptions.iter().filter(|adoption| offset < adoption.markers.end).count() as i64
    }

    pub fn is_adopted_by(&self, topic_id: TopicId) -> bool {
        self.adoptions.last().is_some_and(|adoption| adoption.topic_id == topic_id)
    }

    /// Fails if brokers that know the topic by this id have been replaced by another cluster.
    pub fn check_not_fenced(&self, topic_id: TopicId) -> Result<()> {
        let is_owner = self.adoptions.is_empty() || self.is_adopted_by(topic_id);
        is_owner.then_some(()).ok_or_else(replaced_cluster)
    }

    /// Whether this segment, which reaches `end`, is an old cluster's upload that an adoption
    /// overtook. Its offsets belong to the new cluster.
    pub fn is_overtaken(&self, name: &ObjectName, end: Offset) -> bool {
        let overtakes =
            |it: &Adoption| name.revision() < Some(it.revision) && it.markers.start < end;
        self.adoptions.iter().any(overtakes)
    }

    pub(super) fn adopt(&mut self, topic_id: TopicId) {
        let revision = self.revision + 1;
        let end = self.next_offset + self.open_transactions.0.len() as i64;
        self.fence = Fence { below: revision, ..self.fence };
        self.add_adoption(Adoption { topic_id, revision, markers: self.next_offset..end });
    }

    /// Adds those of `adoptions` that only lost revisions of the manifest had.
    pub fn restore_adoptions(&mut self, adoptions: &[Adoption]) {
        for adoption in adoptions.iter().skip(self.adoptions.len()) {
            self.add_adoption(adoption.clone());
        }
    }

    fn add_adoption(&mut self, adoption: Adoption) {
        let end = adoption.markers.end;
        self.adoptions.push(adoption);
        self.writer.clear();
        self.accepted_past_end = None;
        self.evicted_below = Some(end);
        self.leader_epoch = LeaderEpoch(0);
        self.epochs = EpochRuns::default();
        self.lineage = EpochHistory::default();
        if end > Offset::ZERO {
            let start = self.start_offset.min(end + -1);
            self.epochs.add(LeaderEpoch(0), start..end);
            self.lineage.observe(LeaderEpoch(0), start);
        }
    }

    /// For a leader that has reused the offsets from `offset` on, whose records are its own.
    pub(super) fn cut_adoptions_at(&mut self, offset: Offset) {
        for Adoption { markers, .. } in &mut self.adoptions {
            *markers = markers.start.min(offset)..markers.end.min(offset);
        }
    }
}

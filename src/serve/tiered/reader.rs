//! What the tier boundary remembers of one connection.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::archive::PartitionId;
use crate::base::{LoadCount, Throttle};
use crate::format::Offset;
use crate::replay::{Isolation, ReadAheadState};

/// More partitions than a single request can name.
const MAX_POSITIONS: usize = 50_000;

/// One connection's quota, read-ahead, and position in each partition.
pub struct ReaderState {
    pub(super) address: IpAddr,
    /// Picks the partition that is read first. Only the first may exceed its size limit, so this
    /// rotates.
    pub(super) rotation: usize,
    pub(super) quota: Option<Arc<Throttle>>,
    pub(super) read_ahead: ReadAheadState,
    pub(super) positions: HashMap<PartitionId, ReadPosition>,
}

/// Where a connection is in one partition.
#[derive(Clone, Copy)]
pub(super) struct ReadPosition {
    offset: Offset,
    first_asked_at: Instant,
    /// How many manifest loads had begun when the client first asked for this offset. Only a later
    /// load may justify OFFSET_OUT_OF_RANGE, and finishing one may take several fetches.
    pub loads_before: LoadCount,
    /// The last range that turned out to have no records. Scanning a long one takes several
    /// fetches.
    pub empty: Option<EmptyRange>,
    /// Whether the client has received archived records, and has not caught up with the hot tier
    /// since.
    pub replaying: bool,
}

/// Offsets in which a read found no record to return.
#[derive(Clone, Copy)]
pub(super) struct EmptyRange {
    pub from: Offset,
    pub to: Offset,
    /// The range is known to be empty only for this isolation level and manifest generation.
    pub isolation: Isolation,
    pub generation: u64,
}

impl ReaderState {
    pub fn new(address: IpAddr) -> Self {
        let positions = HashMap::new();
        Self { address, rotation: 0, quota: None, read_ahead: ReadAheadState::default(), positions }
    }

    /// Notes that the client asks for `offset`, and returns its position.
    pub(super) fn move_to(
        &mut self,
        id: &PartitionId,
        offset: Offset,
        loads: LoadCount,
    ) -> ReadPosition {
        let known = self.positions.get(id).copied();
        if let Some(same) = known.filter(|known| known.offset == offset) {
            return same;
        }
        if self.positions.len() >= MAX_POSITIONS {
            self.positions.clear();
        }
        let position = ReadPosition {
            offset,
            first_asked_at: Instant::now(),
            loads_before: loads,
            empty: known.and_then(|known| known.empty),
            replaying: known.is_some_and(|known| known.replaying),
        };
        self.positions.insert(id.clone(), position);
        position
    }

    /// How long the client has been asking for exactly this offset.
    pub fn idle(&self, id: &PartitionId, offset: Offset) -> Duration {
        let same = self.positions.get(id).filter(|known| known.offset == offset);
        same.map_or(Duration::ZERO, ReadPosition::idle)
    }

    /// Whether its quota holds it back now.
    pub fn is_throttled(&self) -> bool {
        self.quota.as_ref().is_some_and(|quota| quota.free_at() > Instant::now())
    }

    pub fn is_replaying(&self, id: &PartitionId) -> bool {
        self.positions.get(id).is_some_and(|position| position.replaying)
    }

    /// Drops the position of a client that has reached the hot tier's end, or was told to reset.
    pub fn forget(&mut self, id: &PartitionId) {
        self.positions.remove(id);
    }
}

impl ReadPosition {
    pub fn idle(&self) -> Duration {
        self.first_asked_at.elapsed()
    }
}

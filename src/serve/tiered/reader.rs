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

/// More than one request can name.
const MAX_POSITIONS: usize = 50_000;

pub struct Reader {
    pub(super) address: IpAddr,
    /// Which partition goes first. Only that one may exceed its limit, so they take turns.
    pub(super) turn: usize,
    pub(super) quota: Option<Arc<Throttle>>,
    pub(super) streams: ReadAheadState,
    pub(super) positions: HashMap<PartitionId, Position>,
}

/// Where a connection is in one partition.
#[derive(Clone, Copy)]
pub(super) struct Position {
    offset: Offset,
    arrived_at: Instant,
    /// The manifest loads begun before it asked for this offset. It may take several fetches until
    /// a later one has finished.
    pub loads_before: LoadCount,
    /// The last stretch that turned out to have nothing to show. A long one takes several fetches.
    pub empty: Option<EmptyStretch>,
    /// Whether it has had archived records, and has not caught up with the hot tier since.
    pub replaying: bool,
}

#[derive(Clone, Copy)]
pub(super) struct EmptyStretch {
    pub from: Offset,
    pub to: Offset,
    /// It holds only for this isolation level, and while no records are added below the end.
    pub isolation: Isolation,
    pub generation: u64,
}

impl Reader {
    pub fn new(address: IpAddr) -> Self {
        let positions = HashMap::new();
        Self { address, turn: 0, quota: None, streams: ReadAheadState::default(), positions }
    }

    /// Notes that it asks for `offset`.
    pub(super) fn move_to(
        &mut self,
        id: &PartitionId,
        offset: Offset,
        loads: LoadCount,
    ) -> Position {
        let known = self.positions.get(id).copied();
        if let Some(same) = known.filter(|known| known.offset == offset) {
            return same;
        }
        if self.positions.len() >= MAX_POSITIONS {
            self.positions.clear();
        }
        let position = Position {
            offset,
            arrived_at: Instant::now(),
            loads_before: loads,
            empty: known.and_then(|known| known.empty),
            replaying: known.is_some_and(|known| known.replaying),
        };
        self.positions.insert(id.clone(), position);
        position
    }

    /// How long it has been asking for this very offset.
    pub fn idle(&self, id: &PartitionId, offset: Offset) -> Duration {
        let same = self.positions.get(id).filter(|known| known.offset == offset);
        same.map_or(Duration::ZERO, Position::idle)
    }

    pub fn is_replaying(&self, id: &PartitionId) -> bool {
        self.positions.get(id).is_some_and(|position| position.replaying)
    }

    /// For a reader that has reached the hot tier's end, or was told to reset.
    pub fn forget(&mut self, id: &PartitionId) {
        self.positions.remove(id);
    }
}

impl Position {
    pub fn idle(&self) -> Duration {
        self.arrived_at.elapsed()
    }
}

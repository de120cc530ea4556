//! Memory for replies that copy groups' data. A short request can ask for a very large reply.

use crate::base::{Lease, MemoryBudget};
use crate::protocol::SMALL_FRAME;

/// Larger replies have a budget of their own, so that they do not hold up consumers.
const ORDINARY_REPLY: usize = 4 << 20;

pub struct ReplyMemory {
    ordinary: MemoryBudget,
    large: MemoryBudget,
}

/// Memory that is reserved for one reply.
pub struct ReplyReservation {
    /// The size of the largest reply that it covers.
    pub bytes: usize,
    pub lease: Option<Lease>,
}

impl ReplyMemory {
    pub fn new() -> Self {
        Self { ordinary: MemoryBudget::new(32 << 20), large: MemoryBudget::new(32 << 20) }
    }

    /// Reserves memory for a reply of `measure()` bytes, before anything is copied. The reply is
    /// measured again after each wait, because the groups may have grown.
    pub async fn reserve(&self, measure: impl Fn() -> usize) -> ReplyReservation {
        // Every connection is allowed a small frame anyway.
        let mut reservation = ReplyReservation { bytes: SMALL_FRAME, lease: None };
        while let needed = measure()
            && needed > reservation.bytes
        {
            drop(reservation);
            let bytes = needed + needed / 8;
            let budget = if bytes <= ORDINARY_REPLY { &self.ordinary } else { &self.large };
            // The reply exists twice while it is encoded.
            reservation =
                ReplyReservation { bytes, lease: Some(budget.lease(2 * bytes as u64).await) };
        }
        reservation
    }
}

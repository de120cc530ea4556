//! Memory for replies that copy what groups hold, and that a short request can make very large.

use crate::base::{Lease, MemoryBudget};
use crate::protocol::SMALL_FRAME;

/// Larger replies have a budget of their own, so that they do not hold up consumers.
const ORDINARY_REPLY: usize = 4 << 20;

pub struct ReplyMemory {
    ordinary: MemoryBudget,
    large: MemoryBudget,
}

pub struct Allowance {
    /// The largest reply that it pays for.
    pub bytes: usize,
    pub lease: Option<Lease>,
}

impl ReplyMemory {
    pub fn new() -> Self {
        Self { ordinary: MemoryBudget::new(32 << 20), large: MemoryBudget::new(32 << 20) }
    }

    /// Waits until a reply of `measure()` bytes is paid for. It is measured again after a wait,
    /// because nothing may be copied before then.
    pub async fn allow(&self, measure: impl Fn() -> usize) -> Allowance {
        // Every connection is allowed a small frame anyway.
        let mut allowance = Allowance { bytes: SMALL_FRAME, lease: None };
        while let needed = measure()
            && needed > allowance.bytes
        {
            drop(allowance);
            let bytes = needed + needed / 8;
            let budget = if bytes <= ORDINARY_REPLY { &self.ordinary } else { &self.large };
            // It exists twice while it is encoded.
            allowance = Allowance { bytes, lease: Some(budget.lease(2 * bytes as u64).await) };
        }
        allowance
    }
}

//! The one way to read history: seeking, isolation and gaps, for serving, restoring and dumping.

mod catalog;
mod fetch;
mod seek;

use std::sync::Arc;

pub use catalog::Catalog;
pub use fetch::{Fetched, Limit, Located};
pub use seek::Found;

use crate::archive::{Manifest, Partition};
use crate::error::Result;
use crate::format::{Offset, OpenTransactions};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// Every archived batch.
    ReadUncommitted,
    /// Stops at the first open transaction, lists aborts, and withholds the batches of
    /// transactions whose outcome was lost.
    ReadCommitted,
    /// Like `ReadCommitted`, but reads on through open transactions.
    Restore,
}

/// One partition's archive, as one revision of its manifest describes it.
#[derive(Clone)]
pub struct History {
    pub partition: Partition,
    pub manifest: Arc<Manifest>,
    /// Transactions that the archive leaves open, and that are known to abort after its end.
    pub aborted_later: OpenTransactions,
}

impl History {
    pub fn new(partition: Partition, manifest: Arc<Manifest>) -> Self {
        Self { partition, manifest, aborted_later: OpenTransactions::default() }
    }

    pub async fn load(partition: Partition) -> Result<Self> {
        let manifest = partition.manifest().await?;
        Ok(Self::new(partition, manifest))
    }

    /// The first offset that a reader at this level may not see.
    pub fn end(&self, isolation: Isolation) -> Offset {
        match isolation {
            Isolation::ReadCommitted => self.manifest.last_stable_offset(),
            Isolation::ReadUncommitted | Isolation::Restore => self.manifest.next_offset,
        }
    }
}

#[cfg(test)]
mod tests;

//! The one way to read history: seeking, isolation and gaps, for serving, restoring and dumping.

mod catalog;
mod fetch;
mod read_ahead;
mod records;
mod seek;
mod transactions;

use std::sync::Arc;

pub use catalog::Catalog;
pub use fetch::{FetchedBatches, ReadLimit, ReadPlan};
pub use read_ahead::{ReadAhead, ReadAheadState};
pub use records::{VisibleBatches, records_in};
pub use seek::OffsetAndTime;

use crate::archive::{Manifest, Partition};
use crate::base::{Error, Result};
use crate::format::{Batch, Offset, OpenTransactions};
use crate::shred::KeyStore;

/// Which batches a read returns: Kafka's two isolation levels, and one for restores.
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
    keys: Option<Arc<KeyStore>>,
}

impl History {
    pub fn new(partition: Partition, manifest: Arc<Manifest>) -> Self {
        Self { partition, manifest, aborted_later: OpenTransactions::default(), keys: None }
    }

    /// Without keys, reading a sealed segment is an error.
    pub fn with_keys(self, keys: Option<Arc<KeyStore>>) -> Self {
        Self { keys, ..self }
    }

    /// Moves on to the manifest's current revision. Fails if there has been a divergence since,
    /// because the same offsets may then hold other records.
    pub async fn reload(&mut self) -> Result<()> {
        let current = self.partition.manifest().await?;
        if current.divergences.iter().any(|new| !self.manifest.divergences.contains(new)) {
            return Err(Error::refused("an unclean election changed it during the read")
                .at(&self.partition.id));
        }
        self.manifest = current;
        Ok(())
    }

    /// Opens sealed batches. May return only the first few, because they can grow when opened.
    async fn unseal(&self, batches: &[Batch]) -> Result<Vec<Batch>> {
        let no_keys = || {
            Error::refused("its records are sealed; give this process the [shred] table")
                .at(&self.partition.id)
        };
        self.keys.as_ref().ok_or_else(no_keys)?.open(&self.partition.stored_as, batches).await
    }

    #[cfg(test)]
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

//! What the tier boundary needs of the tier that holds the newest records.

use std::ops::Range;

use async_trait::async_trait;
use kafka_protocol::ResponseError;

use crate::archive::PartitionId;
use crate::base::Result;
use crate::format::Offset;
use crate::replay::{FetchedBatches, Isolation};

/// A partition's offsets in the hot tier.
#[derive(Clone, Copy, Debug)]
pub struct HotOffsets {
    /// Records below this are deleted from both tiers, even if the manifest does not say so yet.
    /// Only the embedded log knows such an offset.
    pub deleted_to: Offset,
    pub start: Offset,
    pub last_stable: Offset,
    pub high_watermark: Offset,
}

impl HotOffsets {
    /// The offset up to which a consumer with this isolation level may read.
    pub fn end(&self, isolation: Isolation) -> Offset {
        if isolation == Isolation::ReadCommitted { self.last_stable } else { self.high_watermark }
    }
}

/// The result of one read from the hot tier.
pub struct HotBatches {
    /// The last batch may be cut short, as in a broker's reply.
    pub fetched: FetchedBatches,
    pub high_watermark: Offset,
}

/// Whether the hot tier may remove a tombstone whose older values are only in the archive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HotCleaner {
    /// The embedded log's cleaner, which keeps a tombstone for as long as there are older, evicted
    /// records.
    Own,
    /// The topic is not compacted now, though it may have been.
    KeepsTombstones,
    RemovesTombstones,
    /// The client may not read the topic's configs.
    Unknown,
}

/// The broker behind a proxy, or the embedded log. An outer `Err` from any method ends the client's
/// connection.
#[async_trait]
pub trait HotTier: Send {
    /// Reads about `max_bytes` from `offset` on, and at least one batch if there is any. It does
    /// not wait for new records.
    async fn read(
        &mut self,
        id: &PartitionId,
        offset: Offset,
        isolation: Isolation,
        max_bytes: u64,
    ) -> Result<Result<HotBatches, ResponseError>>;

    /// Offsets that the hot tier deleted only because the archive had them. Always empty for a
    /// broker.
    fn evicted(&self, id: &PartitionId) -> Range<Offset>;

    /// What the hot tier does with the tombstones of this partition.
    async fn cleaner(&mut self, id: &PartitionId) -> Result<HotCleaner>;
}

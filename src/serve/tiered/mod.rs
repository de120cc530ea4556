//! The tier boundary: where the archive meets the hot tier, which is an upstream broker or the
//! embedded log. Every listener reads the archive through here, with or without a hot tier.
//!
//! One rule holds throughout. A reader moves past an offset only if it is known to hold no record,
//! or an operator has accepted its loss. What is unknown gives an error that clients retry.

mod boundary;
mod bypass;
mod fetch;
mod history;
mod hot;
mod markers;
mod offsets;
mod problems;
mod read;
mod reader;
mod reply;
mod tombstones;

use std::sync::Arc;

use serde::Deserialize;

pub use bypass::Bypass;
pub use fetch::{FetchLimits, PartitionFetch, TieredAnswer};
pub use hot::{HotBatches, HotCleaner, HotOffsets, HotTier};
pub use offsets::{
    EARLIEST, HotOffsetAnswer, LATEST, MAX_TIMESTAMP, OffsetQuery, with_found_offset,
};
pub use problems::{ReaderProblems, error_code};
pub use reader::ReaderState;
pub use reply::{MAX_FETCH_BYTES, PartitionResult, RETRY_PAUSE, fetch_deadlines, fill, isolation};
pub use tombstones::shows_cleaning;

use crate::base::{LruMap, MemoryBudget, Throttle};
use crate::replay::{Catalog, ReadAhead};

/// What a reader gets at a gap that nobody has accepted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnGap {
    /// An error that it retries, until the gap is filled or accepted.
    #[default]
    Wait,
    Skip,
    /// An error that ends it.
    Error,
}

/// How a listener serves archived records.
#[derive(Clone, Debug, Default)]
pub struct ReadSettings {
    pub on_gap: OnGap,
    /// Bytes a second for each user, or for each client id at each address.
    pub quota: Option<u64>,
    /// The most bytes to download ahead, for one partition of one consumer.
    pub read_ahead: u64,
}

/// Answers Fetch and ListOffsets from the archive and the hot tier together. All connections of a
/// listener share it.
pub struct TieredStorage {
    pub catalog: Catalog,
    pub problems: Arc<ReaderProblems>,
    /// The memory for fetch responses.
    pub memory: MemoryBudget,
    /// The part of `memory` that reads may hold while they wait for the store. The rest is kept for
    /// fetches from the hot tier.
    archive_memory: MemoryBudget,
    settings: ReadSettings,
    read_ahead: ReadAhead,
    /// By user, or by address and client id.
    quotas: LruMap<String, Arc<Throttle>>,
    marker_searches: markers::MarkerSearches,
    cleaning_checks: tombstones::CleaningChecks,
}

impl TieredStorage {
    pub fn new(catalog: Catalog, settings: ReadSettings, memory: MemoryBudget) -> Self {
        Self {
            catalog,
            problems: Arc::default(),
            archive_memory: memory.part(memory.bytes() / 4 * 3),
            memory,
            read_ahead: ReadAhead::new(settings.read_ahead),
            settings,
            quotas: LruMap::new(100_000),
            marker_searches: markers::MarkerSearches::default(),
            cleaning_checks: tombstones::CleaningChecks::default(),
        }
    }

    /// Chooses the quota that the connection's next reads count against.
    pub fn identify(&self, reader: &mut ReaderState, user: Option<&str>, client_id: &str) {
        reader.quota = self.settings.quota.map(|rate| {
            let key =
                user.map_or_else(|| format!("{} {client_id:.256}", reader.address), str::to_owned);
            self.quotas.get_or_insert_with(key, || Arc::new(Throttle::new(rate)))
        });
    }
}

#[cfg(test)]
mod tests;

//! Searches the hot tier for the markers of transactions that are still open at the archive's end.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{HotOffsets, HotTier, TieredStorage};
use crate::archive::PartitionId;
use crate::base::{LruMap, Result};
use crate::format::{MarkerType, Offset, ProducerId};
use crate::replay::{History, Isolation};

/// How much one step of a search reads from the hot tier.
pub(super) const SEARCH_STEP_BYTES: u64 = 1 << 20;

/// The searches so far, by partition and by the archive's end, where each search began.
pub(super) struct MarkerSearches(LruMap<(PartitionId, Offset), MarkerSearch>);

impl Default for MarkerSearches {
    fn default() -> Self {
        Self(LruMap::new(10_000))
    }
}

/// The markers of the archive's open transactions that were found in the hot tier.
#[derive(Clone)]
struct MarkerSearch {
    searched_to: Offset,
    outcomes: BTreeMap<ProducerId, MarkerType>,
}

impl TieredStorage {
    /// Closes in `history` each open transaction whose marker was found in the hot tier. First it
    /// searches one step further, if a transaction that began at or before `offset` has no known
    /// marker.
    pub(super) async fn close_transactions(
        &self,
        history: &mut History,
        offset: Offset,
        hot: &mut dyn HotTier,
        hot_offsets: HotOffsets,
    ) -> Result<()> {
        let end = history.manifest.next_offset;
        let key = (history.partition.id.clone(), end);
        let fresh = || MarkerSearch { searched_to: end, outcomes: BTreeMap::new() };
        let mut search = self.marker_searches.0.get(&key).unwrap_or_else(fresh);
        let mut open = history.manifest.open_transactions.0.iter();
        let blocked = open
            .any(|(producer, &first)| first <= offset && !search.outcomes.contains_key(producer));
        if blocked && search.searched_to < hot_offsets.high_watermark {
            search.step(history, hot).await?;
            self.marker_searches.0.insert(key, search.clone());
        }
        let outcome = |producer| search.outcomes.get(&producer).copied();
        let open = &mut Arc::make_mut(&mut history.manifest).open_transactions;
        open.take(|producer| outcome(producer) == Some(MarkerType::Commit));
        history.aborted_later = open.take(|producer| outcome(producer).is_some());
        Ok(())
    }
}

impl MarkerSearch {
    /// Reads the hot tier's next batches, and notes the markers among them. A broker's own list of
    /// aborted transactions would be quicker, but a replica that joined after a transaction began
    /// does not list it.
    async fn step(&mut self, history: &History, hot: &mut dyn HotTier) -> Result<()> {
        let id = &history.partition.id;
        let read = hot.read(id, self.searched_to, Isolation::ReadUncommitted, SEARCH_STEP_BYTES);
        let Ok(found) = read.await? else { return Ok(()) };
        for batch in found.fetched.whole_batches() {
            // Stop at missing offsets, where the cleaner may have removed a marker. The sidecar
            // decides such transactions.
            let contiguous = batch.header.base_offset <= self.searched_to;
            let Some(marker) = batch.marker().ok().filter(|_| contiguous) else { break };
            let producer = batch.header.producer_id;
            if let Some(outcome) =
                marker.filter(|_| history.manifest.open_transactions.0.contains_key(&producer))
            {
                self.outcomes.entry(producer).or_insert(outcome);
            }
            self.searched_to = batch.header.next_offset();
        }
        Ok(())
    }
}

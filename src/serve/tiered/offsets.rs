//! ListOffsets over both tiers. A hot tier answers from its own log without any error, so a client
//! would otherwise never learn that older records exist.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use futures::StreamExt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_response::ListOffsetsPartitionResponse;
use tokio::time::{Instant, timeout_at};

use super::tombstones::{ReaderContext, TombstoneStatus};
use super::{HotTier, PartitionResult, TieredStorage};
use crate::archive::PartitionId;
use crate::base::{Result, Timestamp};
use crate::format::{LeaderEpoch, Offset};
use crate::replay::{History, Isolation, OffsetAndTime};

// ListOffsets' special timestamps.
pub const LATEST: i64 = -1;
pub const EARLIEST: i64 = -2;
pub const MAX_TIMESTAMP: i64 = -3;

const PARALLEL_LOADS: usize = 64;
/// A search holds a chunk in memory, so only this many run at once for one request.
const PARALLEL_SEARCHES: usize = 8;

const RETRY: ResponseError = PartitionResult::RETRY_ERROR;

/// `Ok(None)` if no record matches.
type OffsetResult = Result<Option<OffsetAndTime>, ResponseError>;

/// One partition of a ListOffsets request.
#[derive(Clone)]
pub struct OffsetQuery {
    pub id: PartitionId,
    /// A time, or one of the negative values above.
    pub time: i64,
    /// `None` on a bucket-only listener.
    pub hot: Option<HotOffsetAnswer>,
}

/// What the hot tier says by itself. `start` is read after the search, so that the archive is
/// searched for whatever was deleted meanwhile.
#[derive(Clone, Copy)]
pub struct HotOffsetAnswer {
    pub found: Option<OffsetAndTime>,
    pub start: Offset,
    /// As in `HotOffsets`.
    pub deleted_to: Offset,
}

/// What is left to do for a query once its manifest is loaded.
enum QueryStep {
    Search(Box<History>),
    Done(OffsetResult),
}

impl TieredStorage {
    /// An answer for each query, in order. At the deadline the client is told to ask again, while
    /// the loads go on.
    pub async fn list_offsets(
        &self,
        mut hot: Option<&mut (dyn HotTier + '_)>,
        queries: &[OffsetQuery],
        isolation: Isolation,
        deadline: Instant,
    ) -> Result<Vec<OffsetResult>> {
        let loads = queries.iter().map(|query| {
            let evicted = hot.as_ref().map(|hot| hot.evicted(&query.id)).unwrap_or_default();
            timeout_at(deadline, self.load(query, evicted))
        });
        let loads: Vec<_> = loads.collect();
        let steps: Vec<_> = futures::stream::iter(loads).buffered(PARALLEL_LOADS).collect().await;
        let mut searches = Vec::new();
        for (query, step) in queries.iter().zip(steps) {
            let mut step = step.unwrap_or(QueryStep::Done(Err(RETRY)));
            if let (QueryStep::Search(history), Some(hot), Some(answer)) =
                (&step, &mut hot, query.hot)
            {
                let context = ReaderContext {
                    id: &query.id,
                    hot_start: answer.start,
                    replaying: false,
                    saw_cleaning: false,
                    deadline,
                };
                match self.tombstones(&history.manifest, context, *hot).await? {
                    TombstoneStatus::Kept
                    | TombstoneStatus::Archived
                    | TombstoneStatus::Overdue => {}
                    TombstoneStatus::Checking | TombstoneStatus::AwaitingUpload => {
                        step = QueryStep::Done(Err(RETRY))
                    }
                    TombstoneStatus::Missed => step = QueryStep::Done(Ok(answer.found)),
                }
            }
            searches.push(async move {
                match step {
                    QueryStep::Done(answer) => answer,
                    QueryStep::Search(history) => {
                        let search = self.search(query, &history, isolation);
                        timeout_at(deadline, search).await.unwrap_or(Err(RETRY))
                    }
                }
            });
        }
        Ok(futures::stream::iter(searches).buffered(PARALLEL_SEARCHES).collect().await)
    }

    /// The partition's history, fresh enough for answers that a client takes as final.
    pub async fn recent_history(&self, id: &PartitionId) -> Result<History, ResponseError> {
        self.check_loaded(id, self.catalog.history(id, self.catalog.recent()).await)
    }

    /// Loads the partition's history, unless the hot tier's answer is enough.
    async fn load(&self, query: &OffsetQuery, evicted: Range<Offset>) -> QueryStep {
        // With the whole log in the hot tier, even a store outage changes nothing.
        if let Some(hot) =
            query.hot.filter(|hot| hot.start <= hot.deleted_to || query.time == LATEST)
        {
            return QueryStep::Done(Ok(hot.found));
        }
        let mut history = match self.recent_history(&query.id).await {
            Ok(history) => history,
            Err(error) => return QueryStep::Done(Err(error)),
        };
        let Some(hot) = query.hot else { return QueryStep::Search(Box::new(history)) };
        if let Err(error) = self.check_not_fenced(&history) {
            return QueryStep::Done(Err(error));
        }
        self.join_at_tier_boundary(&mut history, hot.start);
        if !self.lost_after_eviction(&history, evicted).is_empty()
            || (history.manifest.revision == 0 && self.problems.follows_outage(&query.id))
        {
            return QueryStep::Done(Err(RETRY));
        } else if history.manifest.revision == 0 || history.manifest.start_offset >= hot.start {
            return QueryStep::Done(Ok(hot.found));
        } else if history.manifest.start_offset < hot.deleted_to {
            Arc::make_mut(&mut history.manifest).start_offset = hot.deleted_to;
        }
        QueryStep::Search(Box::new(history))
    }

    /// Searches the archive, and returns the better of its answer and the hot tier's.
    async fn search(
        &self,
        query: &OffsetQuery,
        history: &History,
        isolation: Isolation,
    ) -> OffsetResult {
        let manifest = &history.manifest;
        // A hot tier's last stable offset is never below its start, so it hides nothing here.
        let isolation = if query.hot.is_some() { Isolation::ReadUncommitted } else { isolation };
        let without_time = |offset, leader_epoch| OffsetAndTime {
            offset,
            timestamp: Timestamp::NONE,
            leader_epoch,
        };
        let found = match query.time {
            LATEST => return Ok(Some(without_time(history.end(isolation), manifest.leader_epoch))),
            EARLIEST => {
                let epoch = manifest.epochs.epoch_at(manifest.start_offset);
                return Ok(Some(without_time(
                    manifest.start_offset,
                    epoch.unwrap_or(LeaderEpoch::NONE),
                )));
            }
            MAX_TIMESTAMP => history.seek_max_timestamp(isolation).await,
            time @ 0.. => history.seek(Timestamp(time), isolation).await,
            _ => return Err(ResponseError::UnsupportedVersion),
        };
        let found = found
            .map_err(|error| self.problems.failure(&query.id, Some(manifest.revision), &error))?;
        let hot_from = query.hot.map(|hot| hot.start);
        let found = found.filter(|found| hot_from.is_none_or(|from| found.offset < from));
        let searched_to = found.filter(|_| query.time >= 0).map(|found| found.offset);
        if let Some(missing) = self.boundary(manifest, hot_from).missing_before(searched_to) {
            return Err(self.report_stop(history, &missing));
        }
        // The lowest offset wins. For MAX_TIMESTAMP, the latest time comes before that.
        let both = found.into_iter().chain(query.hot.and_then(|hot| hot.found));
        Ok(both.min_by_key(|found| {
            (Reverse((query.time == MAX_TIMESTAMP).then_some(found.timestamp)), found.offset)
        }))
    }
}

/// Writes `found` into a partition's response.
pub fn with_found_offset(
    answer: ListOffsetsPartitionResponse,
    found: OffsetAndTime,
    version: i16,
) -> ListOffsetsPartitionResponse {
    let epoch = if version >= 4 { found.leader_epoch } else { LeaderEpoch::NONE };
    answer.with_offset(found.offset.0).with_timestamp(found.timestamp.0).with_leader_epoch(epoch.0)
}

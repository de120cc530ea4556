//! Decides which tier answers each partition of a fetch, and joins their records up.

use std::sync::Arc;

use futures::future::join_all;
use kafka_protocol::ResponseError;
use metrics::counter;
use tokio::time::{Instant, timeout_at};

use super::boundary::StopReason;
use super::read::{ArchiveRange, RangeResult};
use super::reader::ReadPosition;
use super::tombstones::{ReaderContext, TombstoneStatus, shows_cleaning};
use super::{Bypass, HotOffsets, HotTier, PartitionResult, ReaderState, TieredStorage};
use crate::archive::{Manifest, PartitionId};
use crate::base::Result;
use crate::format::Offset;
use crate::replay::{FetchedBatches, History, Isolation};

/// One partition of a fetch that the hot tier cannot answer by itself.
pub struct PartitionFetch {
    pub id: PartitionId,
    pub offset: Offset,
    pub max_bytes: u64,
    /// `None` on a bucket-only listener.
    pub hot: Option<HotOffsets>,
    /// Whether the hot tier has the offset, and its records there show signs of compaction.
    pub cleaned: bool,
    /// Set if the hot tier has the offset, and the archive is to answer anyway.
    pub bypass: Option<Box<Bypass>>,
}

/// The limits that all partitions of one fetch share.
pub struct FetchLimits {
    pub isolation: Isolation,
    pub max_bytes: u64,
    /// Whether the reply can still take one batch above the limits.
    pub may_exceed: bool,
    pub deadline: Instant,
}

/// What the tier boundary decided for one partition of a fetch.
pub struct TieredAnswer {
    /// `None` where the hot tier's own answer stands.
    pub outcome: Option<PartitionResult>,
    /// The manifest, if it could be read and the archive's records may be served.
    pub manifest: Option<Arc<Manifest>>,
}

/// Whether one partition needs a read from the archive.
enum FetchPlan {
    Read(Box<ArchiveRange>, StopReason),
    Answered(TieredAnswer),
}

impl TieredAnswer {
    fn without_manifest(outcome: PartitionResult) -> Self {
        Self { outcome: Some(outcome), manifest: None }
    }

    /// The answer that the client would get if there were no archive.
    fn hot_tier_alone(wanted: &PartitionFetch) -> Self {
        let in_hot_tier = wanted.hot.is_some_and(|hot| wanted.offset >= hot.start);
        let outcome =
            (!in_hot_tier).then_some(PartitionResult::Failed(ResponseError::OffsetOutOfRange));
        Self { outcome, manifest: None }
    }
}

impl PartitionFetch {
    /// Whether the archive may serve the offset: it is not below the archive's start, and the
    /// archive starts before the hot tier. Without a hot tier, it must not be past the archive's
    /// end.
    fn is_within(&self, manifest: &Manifest) -> bool {
        manifest.start_offset <= self.offset
            && match self.hot {
                Some(hot) => manifest.revision > 0 && manifest.start_offset < hot.start,
                None => self.offset <= manifest.next_offset,
            }
    }
}

impl TieredStorage {
    /// Returns an answer for each of `wanted`, in order.
    pub async fn fetch(
        &self,
        reader: &mut ReaderState,
        mut hot: Option<&mut (dyn HotTier + '_)>,
        wanted: &[PartitionFetch],
        limits: &FetchLimits,
    ) -> Result<Vec<TieredAnswer>> {
        let loads = self.catalog.load_count();
        let positions: Vec<ReadPosition> =
            wanted.iter().map(|each| reader.move_to(&each.id, each.offset, loads)).collect();
        let histories = wanted.iter().zip(&positions).map(|(wanted, position)| {
            timeout_at(limits.deadline, self.history_for(wanted, position, limits.isolation))
        });
        let histories = join_all(histories).await;

        let mut answers = Vec::new();
        let mut ranges = Vec::new();
        let mut stops = Vec::new();
        for (at, loaded) in histories.into_iter().enumerate() {
            let plan = match loaded {
                Ok(Ok(history)) => {
                    self.plan(&wanted[at], &positions[at], history, hot.as_deref_mut(), limits)
                        .await?
                }
                Ok(Err(error)) => FetchPlan::Answered(TieredAnswer::without_manifest(
                    PartitionResult::Failed(error),
                )),
                Err(_) => {
                    FetchPlan::Answered(TieredAnswer::without_manifest(PartitionResult::Later))
                }
            };
            answers.push(match plan {
                FetchPlan::Answered(answer) => answer,
                FetchPlan::Read(range, stop) => {
                    let manifest = Some(range.history.manifest.clone());
                    ranges.push(*range);
                    stops.push((at, stop));
                    TieredAnswer { outcome: Some(PartitionResult::Later), manifest }
                }
            });
        }

        let reads = self.read(reader, &ranges, limits).await;
        // The hot tier returns its first batch whatever its size, so at most one partition may read
        // from it.
        let mut hot = hot.filter(|_| limits.may_exceed && reads.iter().all(|read| read.len() == 0));
        for ((range, (at, stop)), read) in ranges.iter().zip(stops).zip(reads) {
            answers[at].outcome = Some(match (read, stop) {
                (RangeResult::Done(outcome), _) => outcome,
                (RangeResult::Empty, _) if wanted[at].bypass.is_some() => PartitionResult::RETRY,
                (RangeResult::Empty, StopReason::HotTier) => match hot.take() {
                    Some(hot) => {
                        continue_in_hot_tier(hot, &wanted[at], range, limits.isolation).await?
                    }
                    None => skip_empty_range(range),
                },
                (RangeResult::Empty, StopReason::End) => skip_empty_range(range),
                (RangeResult::Empty, stop) => {
                    PartitionResult::Failed(self.report_stop(&range.history, &stop))
                }
            });
        }
        for (wanted, answer) in wanted.iter().zip(&answers) {
            if matches!(
                answer.outcome,
                Some(PartitionResult::Failed(ResponseError::OffsetOutOfRange))
            ) {
                reader.forget(&wanted.id);
            }
        }
        Ok(answers)
    }

    /// Loads a history that is fresh enough. A cached manifest is enough to serve records or to
    /// make a client wait. A client resets on OFFSET_OUT_OF_RANGE, so that error needs a manifest
    /// which was read after the client asked.
    async fn history_for(
        &self,
        wanted: &PartitionFetch,
        position: &ReadPosition,
        isolation: Isolation,
    ) -> Result<History, ResponseError> {
        if let Some(bypass) = &wanted.bypass {
            return Ok(bypass.history.clone());
        }
        let catalog = &self.catalog;
        let id = &wanted.id;
        let load = async {
            if wanted.hot.is_none() {
                let history =
                    catalog.history(id, catalog.idle_manifest_freshness(position.idle())).await?;
                if wanted.is_within(&history.manifest) && wanted.offset >= history.end(isolation) {
                    return Ok(history);
                }
            }
            let history = catalog.history(id, catalog.read_freshness()).await?;
            if wanted.is_within(&history.manifest) {
                return Ok(history);
            }
            catalog.history_since(id, catalog.read_freshness(), position.loads_before).await
        };
        self.check_loaded(id, load.await)
    }

    /// Answers one partition at once, or picks the archived offsets to read for it.
    async fn plan(
        &self,
        wanted: &PartitionFetch,
        position: &ReadPosition,
        mut history: History,
        hot: Option<&mut (dyn HotTier + '_)>,
        limits: &FetchLimits,
    ) -> Result<FetchPlan> {
        let PartitionFetch { id, offset, max_bytes, .. } = wanted;
        if let Some(Bypass { offsets, .. }) = wanted.bypass.as_deref() {
            let range = ArchiveRange { history, offsets: offsets.clone(), max_bytes: *max_bytes };
            return Ok(FetchPlan::Read(Box::new(range), StopReason::HotTier));
        }
        let answered = |outcome| Ok(FetchPlan::Answered(TieredAnswer::without_manifest(outcome)));
        if let Some(hot) = wanted.hot {
            if let Err(error) = self.check_not_fenced(&history) {
                return answered(PartitionResult::Failed(error));
            }
            self.join_at_tier_boundary(&mut history, hot.start);
        }
        let manifest = history.manifest.clone();
        if !wanted.is_within(&manifest) {
            let evicted = hot.map(|hot| hot.evicted(id)).unwrap_or_default();
            if self.lost_after_eviction(&history, evicted).contains(offset) {
                return answered(PartitionResult::RETRY);
            }
            let may_arrive = *offset >= manifest.trimmed_to && self.problems.follows_outage(id);
            return match TieredAnswer::hot_tier_alone(wanted) {
                TieredAnswer { outcome: Some(_), .. } if may_arrive => {
                    answered(PartitionResult::RETRY)
                }
                answer => {
                    let manifest = wanted.hot.is_none().then_some(manifest);
                    Ok(FetchPlan::Answered(TieredAnswer { manifest, ..answer }))
                }
            };
        }
        let mut hot_from = None;
        if let Some((hot, hot_offsets)) = hot.zip(wanted.hot) {
            let context = ReaderContext {
                id,
                hot_start: hot_offsets.start,
                replaying: position.replaying,
                saw_cleaning: wanted.cleaned,
                deadline: limits.deadline,
            };
            let tombstones = self.tombstones(&manifest, context, hot).await?;
            let from = match tombstones {
                TombstoneStatus::Kept => hot_offsets.start,
                TombstoneStatus::Archived => manifest
                    .next_offset
                    .min(hot_offsets.end(limits.isolation))
                    .max(hot_offsets.start),
                TombstoneStatus::Checking => return answered(PartitionResult::Later),
                TombstoneStatus::Overdue if *offset >= hot_offsets.start => hot_offsets.start,
                TombstoneStatus::AwaitingUpload | TombstoneStatus::Overdue => {
                    return answered(PartitionResult::RETRY);
                }
                TombstoneStatus::Missed => {
                    let answer = self.hide_archive(wanted, position, &manifest);
                    let in_time = timeout_at(limits.deadline, answer).await;
                    return Ok(FetchPlan::Answered(
                        in_time.unwrap_or(TieredAnswer::without_manifest(PartitionResult::Later)),
                    ));
                }
            };
            if *offset >= from {
                // The cleaner is ahead of the archive, and may have taken this reader's tombstones.
                let waits = wanted.cleaned
                    && position.replaying
                    && tombstones == TombstoneStatus::Archived
                    && *offset >= manifest.next_offset;
                return Ok(FetchPlan::Answered(TieredAnswer {
                    outcome: waits.then_some(PartitionResult::RETRY),
                    manifest: Some(manifest),
                }));
            }
            let at_open_transaction = *offset >= history.end(limits.isolation);
            if at_open_transaction && manifest.next_offset >= hot_offsets.start {
                self.close_transactions(&mut history, *offset, hot, hot_offsets).await?;
            }
            hot_from = Some(from);
        }
        let (end, stop) =
            self.boundary(&history.manifest, hot_from).stop(*offset, limits.isolation);
        let range = ArchiveRange { history, offsets: *offset..end, max_bytes: *max_bytes };
        Ok(FetchPlan::Read(Box::new(range), stop))
    }

    /// Answers as if there were no archive. That may reset the client, so it first checks that
    /// `manifest` is still current.
    async fn hide_archive(
        &self,
        wanted: &PartitionFetch,
        position: &ReadPosition,
        manifest: &Manifest,
    ) -> TieredAnswer {
        let catalog = &self.catalog;
        let id = &wanted.id;
        let again =
            catalog.history_since(id, catalog.read_freshness(), position.loads_before).await;
        match self.check_loaded(id, again) {
            Ok(now) if now.manifest.revision == manifest.revision => {
                TieredAnswer::hot_tier_alone(wanted)
            }
            Ok(_) => TieredAnswer::without_manifest(PartitionResult::Later),
            Err(error) => TieredAnswer::without_manifest(PartitionResult::Failed(error)),
        }
    }
}

/// Reads the hot tier's first batches, for a reader that has no records left in the archive.
async fn continue_in_hot_tier(
    hot: &mut dyn HotTier,
    wanted: &PartitionFetch,
    range: &ArchiveRange,
    isolation: Isolation,
) -> Result<PartitionResult> {
    let from = range.offsets.end;
    let fetched = match hot.read(&wanted.id, from, isolation, wanted.max_bytes).await? {
        Ok(found) => found.fetched,
        // Its start has moved, and the next fetch sees where to.
        Err(ResponseError::OffsetOutOfRange) => return Ok(PartitionResult::Later),
        Err(error) => return Ok(PartitionResult::Failed(error)),
    };
    // A batch that starts below `from` would show this reader deleted records. Compacted batches
    // must go through the tombstone check, which the next fetch does.
    let batches = fetched.whole_batches();
    let usable = batches.first().is_some_and(|first| first.header.base_offset == from)
        && !shows_cleaning(&batches, from);
    Ok(if usable { PartitionResult::FetchedBatches(fetched) } else { skip_empty_range(range) })
}

/// Returns a filler batch, which moves the client past a range that has no records.
fn skip_empty_range(range: &ArchiveRange) -> PartitionResult {
    if !range.offsets.is_empty() {
        counter!("frostline_holes_passed_total").increment(1);
    }
    PartitionResult::FetchedBatches(FetchedBatches::filler(range.offsets.clone()))
}

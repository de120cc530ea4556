//! Decides which tier answers each partition of a fetch, and joins their records up.

use std::ops::Range;
use std::sync::Arc;

use futures::future::join_all;
use kafka_protocol::ResponseError;
use metrics::counter;
use tokio::time::{Instant, timeout_at};

use super::boundary::{Boundary, Stop};
use super::read::{Read, Stretch};
use super::reader::Position;
use super::tombstones::{Tombstones, Visitor, shows_cleaning};
use super::{HotOffsets, HotTier, OnGap, PartitionResult, Reader, Tiers};
use crate::archive::{Manifest, PartitionId};
use crate::base::Result;
use crate::cleanup::missed_tombstones;
use crate::format::Offset;
use crate::replay::{FetchedBatches, History, Isolation};

/// One partition of a fetch that the hot tier cannot answer by itself.
pub struct Wanted {
    pub id: PartitionId,
    pub offset: Offset,
    pub max_bytes: u64,
    /// `None` on a bucket-only listener.
    pub hot: Option<HotOffsets>,
    /// Whether the hot tier has the offset, and its cleaner has been there.
    pub cleaned: bool,
}

pub struct Round {
    pub isolation: Isolation,
    pub max_bytes: u64,
    /// Whether the reply can still take one batch above the limits.
    pub may_exceed: bool,
    pub deadline: Instant,
}

pub struct Answer {
    /// `None` where the hot tier's own answer stands.
    pub outcome: Option<PartitionResult>,
    /// If it could be read, and its records are on offer.
    pub manifest: Option<Arc<Manifest>>,
}

enum Plan {
    Read(Box<Stretch>, Stop),
    Answered(Answer),
}

impl Answer {
    fn bare(outcome: PartitionResult) -> Self {
        Self { outcome: Some(outcome), manifest: None }
    }

    /// As if there were no archive.
    fn hot_tier_alone(wanted: &Wanted) -> Self {
        let held = wanted.hot.is_some_and(|hot| wanted.offset >= hot.start);
        let outcome = (!held).then_some(PartitionResult::Failed(ResponseError::OffsetOutOfRange));
        Self { outcome, manifest: None }
    }
}

impl Wanted {
    /// Whether the offset lies in the log that `manifest` begins.
    fn is_within(&self, manifest: &Manifest) -> bool {
        manifest.start_offset <= self.offset
            && match self.hot {
                Some(hot) => manifest.revision > 0 && manifest.start_offset < hot.start,
                None => self.offset <= manifest.next_offset,
            }
    }
}

impl Tiers {
    /// An answer for each of `wanted`, in order.
    pub async fn fetch(
        &self,
        reader: &mut Reader,
        mut hot: Option<&mut (dyn HotTier + '_)>,
        wanted: &[Wanted],
        round: &Round,
    ) -> Result<Vec<Answer>> {
        let loads = self.catalog.load_count();
        let positions: Vec<Position> =
            wanted.iter().map(|each| reader.move_to(&each.id, each.offset, loads)).collect();
        let histories = wanted.iter().zip(&positions).map(|(wanted, position)| {
            timeout_at(round.deadline, self.history_for(wanted, position, round.isolation))
        });
        let histories = join_all(histories).await;

        let mut answers = Vec::new();
        let (mut stretches, mut stops) = (Vec::new(), Vec::new());
        for (at, loaded) in histories.into_iter().enumerate() {
            let plan = match loaded {
                Ok(Ok(history)) => {
                    self.plan(&wanted[at], &positions[at], history, hot.as_deref_mut(), round)
                        .await?
                }
                Ok(Err(error)) => Plan::Answered(Answer::bare(PartitionResult::Failed(error))),
                Err(_) => Plan::Answered(Answer::bare(PartitionResult::Later)),
            };
            answers.push(match plan {
                Plan::Answered(answer) => answer,
                Plan::Read(stretch, stop) => {
                    let manifest = Some(stretch.history.manifest.clone());
                    stretches.push(*stretch);
                    stops.push((at, stop));
                    Answer { outcome: Some(PartitionResult::Later), manifest }
                }
            });
        }

        let reads = self.read(reader, &stretches, round).await;
        // The hot tier returns a batch of any size, so only one partition may go on there.
        let mut hot = hot.filter(|_| round.may_exceed && reads.iter().all(|read| read.len() == 0));
        for ((stretch, (at, stop)), read) in stretches.iter().zip(stops).zip(reads) {
            answers[at].outcome = Some(match (read, stop) {
                (Read::Done(outcome), _) => outcome,
                (Read::Empty, Stop::HotTier) => match hot.take() {
                    Some(hot) => read_on(hot, &wanted[at], stretch, round.isolation).await?,
                    None => move_reader_over(stretch),
                },
                (Read::Empty, Stop::End) => move_reader_over(stretch),
                (Read::Empty, missing) => {
                    PartitionResult::Failed(self.missing(&stretch.history, &missing))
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

    /// The one freshness rule. A cached manifest is ground for serving, and for waiting. A client
    /// resets on OFFSET_OUT_OF_RANGE, so that needs one which was read after the client asked.
    async fn history_for(
        &self,
        wanted: &Wanted,
        position: &Position,
        isolation: Isolation,
    ) -> Result<History, ResponseError> {
        let (catalog, id) = (&self.catalog, &wanted.id);
        let load = async {
            if wanted.hot.is_none() {
                let history = catalog.history(id, catalog.idle_manifest(position.idle())).await?;
                if wanted.is_within(&history.manifest) && wanted.offset >= history.end(isolation) {
                    return Ok(history);
                }
            }
            let history = catalog.history(id, catalog.relaxed()).await?;
            if wanted.is_within(&history.manifest) {
                return Ok(history);
            }
            catalog.history_since(id, catalog.relaxed(), position.loads_before).await
        };
        self.noted(id, load.await)
    }

    pub(super) fn noted(
        &self,
        id: &PartitionId,
        loaded: Result<History>,
    ) -> Result<History, ResponseError> {
        // A mistyped prefix or a lost mount says nothing of what was archived.
        let loaded = loaded.and_then(|history| match history.manifest.revision {
            0 => self.catalog.archive.require_seen().map(|()| history),
            _ => Ok(history),
        });
        let history = loaded.map_err(|error| self.problems.manifest_failed(id, &error))?;
        self.problems.manifest_read(id, history.manifest.revision);
        Ok(history)
    }

    async fn plan(
        &self,
        wanted: &Wanted,
        position: &Position,
        mut history: History,
        hot: Option<&mut (dyn HotTier + '_)>,
        round: &Round,
    ) -> Result<Plan> {
        let Wanted { id, offset, .. } = wanted;
        let answered = |outcome| Ok(Plan::Answered(Answer::bare(outcome)));
        if let Some(hot) = wanted.hot {
            self.join_at_tier_boundary(&mut history, hot.start);
        }
        let manifest = history.manifest.clone();
        if !wanted.is_within(&manifest) {
            let evicted = hot.map(|hot| hot.evicted(id)).unwrap_or_default();
            if self.lost_of(&history, evicted).contains(offset) {
                return answered(PartitionResult::RETRY);
            }
            let may_arrive = *offset >= manifest.trimmed_to && self.problems.follows_outage(id);
            return match Answer::hot_tier_alone(wanted) {
                Answer { outcome: Some(_), .. } if may_arrive => answered(PartitionResult::RETRY),
                answer => {
                    let manifest = wanted.hot.is_none().then_some(manifest);
                    Ok(Plan::Answered(Answer { manifest, ..answer }))
                }
            };
        }
        let mut hot_from = None;
        if let Some((hot, hot_offsets)) = hot.zip(wanted.hot) {
            let visitor = Visitor {
                id,
                hot_start: hot_offsets.start,
                replaying: position.replaying,
                saw_cleaning: wanted.cleaned,
                deadline: round.deadline,
            };
            let tombstones = self.tombstones(&manifest, visitor, hot).await?;
            let from = match tombstones {
                Tombstones::Kept => hot_offsets.start,
                Tombstones::Archived => manifest
                    .next_offset
                    .min(hot_offsets.end(round.isolation))
                    .max(hot_offsets.start),
                Tombstones::Checking => return answered(PartitionResult::Later),
                Tombstones::Expected => return answered(PartitionResult::RETRY),
                Tombstones::Missed => {
                    let answer = self.hide_archive(wanted, position, &manifest);
                    let in_time = timeout_at(round.deadline, answer).await;
                    return Ok(Plan::Answered(
                        in_time.unwrap_or(Answer::bare(PartitionResult::Later)),
                    ));
                }
            };
            if *offset >= from {
                // The cleaner is ahead of the archive, and may have taken this reader's tombstones.
                let waits = wanted.cleaned
                    && position.replaying
                    && tombstones == Tombstones::Archived
                    && *offset >= manifest.next_offset;
                return Ok(Plan::Answered(Answer {
                    outcome: waits.then_some(PartitionResult::RETRY),
                    manifest: Some(manifest),
                }));
            }
            let at_open_transaction = *offset >= history.end(round.isolation);
            if at_open_transaction && manifest.next_offset >= hot_offsets.start {
                self.close_transactions(&mut history, *offset, hot, hot_offsets).await?;
            }
            hot_from = Some(from);
        }
        let (end, stop) = self.boundary(&history.manifest, hot_from).stop(*offset, round.isolation);
        let stretch = Stretch { history, offsets: *offset..end, max_bytes: wanted.max_bytes };
        Ok(Plan::Read(Box::new(stretch), stop))
    }

    pub(super) fn join_at_tier_boundary(&self, history: &mut History, hot_start: Offset) {
        let now = self.catalog.archive.system.now();
        if let Some(bridged) = history.manifest.bridged_to(hot_start, now) {
            history.manifest = Arc::new(bridged);
        }
    }

    /// The part of `evicted` that lies before the archive and was never trimmed. Status names it.
    pub(super) fn lost_of(&self, history: &History, evicted: Range<Offset>) -> Range<Offset> {
        let manifest = &history.manifest;
        let archived_from = if manifest.revision > 0 { manifest.start_offset } else { Offset::MAX };
        let lost = evicted.start.max(manifest.trimmed_to)..evicted.end.min(archived_from);
        if !lost.is_empty() {
            let message = format_args!(
                "offsets {} to {} were archived and evicted, and this store does not have them; \
                 put the right store back, or run `frostline trim --before {}` if they are lost",
                lost.start,
                lost.end + -1,
                lost.end
            );
            self.problems.report(&history.partition.id, Some(manifest.revision), message);
        }
        lost
    }

    /// It may reset the client, so `manifest` must still be current.
    async fn hide_archive(
        &self,
        wanted: &Wanted,
        position: &Position,
        manifest: &Manifest,
    ) -> Answer {
        let (catalog, id) = (&self.catalog, &wanted.id);
        let again = catalog.history_since(id, catalog.relaxed(), position.loads_before).await;
        match self.noted(id, again) {
            Ok(now) if now.manifest.revision == manifest.revision => Answer::hot_tier_alone(wanted),
            Ok(_) => Answer::bare(PartitionResult::Later),
            Err(error) => Answer::bare(PartitionResult::Failed(error)),
        }
    }

    pub(super) fn boundary<'a>(
        &self,
        manifest: &'a Manifest,
        hot_from: Option<Offset>,
    ) -> Boundary<'a> {
        let now = self.catalog.archive.system.now();
        Boundary { manifest, hot_from, on_gap: self.settings.on_gap, now }
    }

    /// Reports a reader that is stopped by missing offsets, and returns what it is told.
    pub(super) fn missing(&self, history: &History, stop: &Stop) -> ResponseError {
        let stopped_at = |offsets: &Range<Offset>, cause: &str| {
            format!(
                "consumers are stopped at offsets {} to {}, which {cause}; if they are lost, run \
                 `frostline accept-gap --before {}`",
                offsets.start,
                offsets.end + -1,
                offsets.end
            )
        };
        let message = match stop {
            Stop::End | Stop::HotTier => return ResponseError::KafkaStorageError,
            Stop::Gap(offsets) => {
                stopped_at(offsets, "are a gap, unless a replica's sidecar fills it")
            }
            Stop::NeitherTier(offsets) => {
                stopped_at(offsets, "are in neither tier, unless a sidecar has pinned them")
            }
            Stop::MissedTombstones(end) => {
                format!("consumers are stopped: {}", missed_tombstones(*end))
            }
        };
        let listed = !matches!(stop, Stop::NeitherTier(_));
        counter!(if listed { "frostline_gap_reads_total" } else { "frostline_seam_waits_total" })
            .increment(1);
        self.problems.report(&history.partition.id, Some(history.manifest.revision), message);
        match self.settings.on_gap {
            OnGap::Error if listed => ResponseError::CorruptMessage,
            _ => ResponseError::KafkaStorageError,
        }
    }
}

/// The hot tier's first batches, for a reader that the rest of the archive has nothing for.
async fn read_on(
    hot: &mut dyn HotTier,
    wanted: &Wanted,
    stretch: &Stretch,
    isolation: Isolation,
) -> Result<PartitionResult> {
    let from = stretch.offsets.end;
    let fetched = match hot.read(&wanted.id, from, isolation, wanted.max_bytes).await? {
        Ok(found) => found.fetched,
        // Its start has moved, and the next fetch sees where to.
        Err(ResponseError::OffsetOutOfRange) => return Ok(PartitionResult::Later),
        Err(error) => return Ok(PartitionResult::Failed(error)),
    };
    // A reader below `from` would see a first batch's deleted records, and what a cleaner has been
    // over must take the usual way.
    let batches = fetched.whole_batches();
    let usable = batches.first().is_some_and(|first| first.header.base_offset == from)
        && !shows_cleaning(&batches, from);
    Ok(if usable { PartitionResult::FetchedBatches(fetched) } else { move_reader_over(stretch) })
}

fn move_reader_over(stretch: &Stretch) -> PartitionResult {
    if !stretch.offsets.is_empty() {
        counter!("frostline_holes_passed_total").increment(1);
    }
    PartitionResult::FetchedBatches(FetchedBatches::filler(stretch.offsets.clone()))
}

//! Looks for signs that the old cluster is alive. One sign is a write, whose absence means something
//! only once the next is overdue. The other is an answer from a sidecar that has records pending.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use tokio::time::{Instant, sleep_until};

use super::AdoptionPlan;
use crate::archive::{LIVENESS_INTERVAL, ManifestEntry, PARALLEL_TOPIC_READS, PartitionId};
use crate::base::{Error, Result, Timestamp};
use crate::format::Offset;

/// Gives each sidecar the time to answer.
const SHORTEST_SILENCE: Duration = LIVENESS_INTERVAL.saturating_add(Duration::from_secs(5));
/// How many of a partition's last uploads show how often it gets one.
const UPLOADS_COMPARED: usize = 6;

/// What the old cluster has written, at one moment.
pub struct LastWrites {
    /// Each partition that is still the old cluster's, its end, and when its last uploads were.
    partitions: Vec<(PartitionId, Offset, Vec<Timestamp>)>,
    metadata_saved_at: Option<Timestamp>,
}

/// When a partition whose last uploads were at these times is overdue for the next.
pub(super) fn overdue_at(uploads: &[Timestamp], longest: Duration) -> Option<Timestamp> {
    let mut pauses = Vec::from_iter(uploads.windows(2).map(|pair| pair[1].since(pair[0])));
    pauses.sort();
    let usual = pauses.get(pauses.len() / 2).copied().unwrap_or_default();
    Some(*uploads.last()? + (usual / 2 * 3).min(longest))
}

impl LastWrites {
    /// What has been written since `earlier`.
    fn change_since(&self, earlier: &Self) -> Option<String> {
        let has_grown = |(id, end, _): &&(PartitionId, Offset, _)| {
            let before = earlier.partitions.binary_search_by(|(other, ..)| other.cmp(id));
            before.is_ok_and(|at| earlier.partitions[at].1 < *end)
        };
        let upload =
            self.partitions.iter().find(has_grown).map(|(id, ..)| format!("archived more of {id}"));
        let has_saved = self.metadata_saved_at > earlier.metadata_saved_at;
        upload.or(has_saved.then(|| "saved its metadata".to_owned()))
    }
}

impl AdoptionPlan {
    pub async fn last_writes(&self) -> Result<LastWrites> {
        let is_foreign = |id: &Option<String>| id.as_ref().is_some_and(|id| *id != self.cluster_id);
        let watched = self.archived.iter().filter(|topic| match self.topics.get(&topic.name) {
            Some(planned) if planned.source.id == topic.id => !planned.is_fenced(),
            _ => topic.current && is_foreign(&topic.cluster_id),
        });
        let mut ids = Vec::from_iter(watched.flat_map(|topic| topic.partition_ids()));
        ids.sort();
        let reads = futures::stream::iter(ids).map(|id| async move {
            let manifest = self.archive.partition(id.clone()).manifest().await?;
            let planned = self.topics.get(&id.topic);
            if planned.is_some_and(|topic| manifest.is_adopted_by(topic.topic_id)) {
                return Ok::<_, Error>(None);
            }
            let last = &manifest.entries[manifest.entries.len().saturating_sub(UPLOADS_COMPARED)..];
            let uploads = last.iter().filter_map(|entry| match entry {
                ManifestEntry::Segment(it) => {
                    Some(it.dates.map_or(it.uploaded_at, |(_, newest)| newest))
                }
                ManifestEntry::Page(_) => None,
            });
            Ok(Some((id, manifest.next_offset, uploads.collect())))
        });
        let partitions: Vec<_> = reads.buffered(PARALLEL_TOPIC_READS).try_collect().await?;
        let metadata_saved_at =
            match self.archived.iter().any(|topic| is_foreign(&topic.cluster_id)) {
                true => self.archive.cluster_metadata_saved_at().await?,
                false => None,
            };
        Ok(LastWrites { partitions: partitions.into_iter().flatten().collect(), metadata_saved_at })
    }

    /// How long from now nothing may be written. `longest` is the most that a running sidecar
    /// holds a record back.
    pub fn silence_needed(&self, writes: &LastWrites, longest: Duration) -> Duration {
        let now = self.archive.system.now();
        let overdue =
            writes.partitions.iter().filter_map(|(_, _, uploads)| overdue_at(uploads, longest));
        let until_overdue = overdue.max().map_or(Duration::ZERO, |at| at.since(now).min(longest));
        if writes.partitions.is_empty() {
            Duration::ZERO
        } else {
            until_overdue.max(SHORTEST_SILENCE)
        }
    }

    /// Waits for `silence`, and fails as soon as it sees an answer, or a write after `before`.
    pub async fn await_silence(&self, before: &LastWrites, silence: Duration) -> Result<()> {
        let answers = self.archive.ask_liveness().await?;
        let began = Instant::now();
        let mut watched = Duration::ZERO;
        while watched < silence {
            watched = (watched * 2).max(Duration::from_secs(1)).min(silence);
            sleep_until(began + watched).await;
            let change = self.last_writes().await?.change_since(before);
            let change = change.map(|change| format!("it has just {change}"));
            let answer = self.archive.liveness_answer_after(answers).await?;
            let answer = answer.map(|dir| format!("the sidecar of {dir:?} has records to upload"));
            if let Some(sign) = change.or(answer) {
                return Err(Error::refused(format_args!("the old cluster is alive: {sign}")).remedy(
                    "let its sidecars finish, and stop them and its maintainers; or rehearse on a copy of the prefix",
                ));
            }
        }
        Ok(())
    }
}

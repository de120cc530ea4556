//! One round of eviction over the whole cluster.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use futures::{Stream, StreamExt};
use metrics::counter;
use tokio::time::Instant;

use super::backlog::bytes_within;
use super::delete::Deletion;
use super::plan::Tiers;
use super::survey::Assessment;
use super::{ClusterMaintainer, Hold, PartitionSurvey, ReadBack};
use crate::archive::{Archive, Change, PartitionId};
use crate::base::words::size;
use crate::base::{Error, Result, lock};
use crate::client::TopicPartition;
use crate::format::{Offset, describe_offsets};
use crate::shred::KeyStore;

const PARALLEL_READ_BACKS: usize = 8;
/// A partition's turn ends with the first segment that is read back after this long. So a large
/// backlog frees disk as it goes, and does not hold up the other partitions.
const READ_BACK_TURN: Duration = Duration::from_secs(10);
/// What has been read back is deleted together, this often.
const DELETE_INTERVAL: Duration = Duration::from_secs(30);

/// What eviction did to one partition, or in a dry run would do.
#[derive(Debug)]
pub struct EvictionReport {
    pub partition: TopicPartition,
    pub evicted: Option<Evicted>,
    /// Why records that are past their local retention stay.
    pub hold: Option<Hold>,
    pub failure: Option<Error>,
    /// Whether the hold or the failure needs an operator, if it lasts.
    pub is_stalled: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Evicted {
    /// With the topic id that the brokers know.
    pub id: PartitionId,
    pub offsets: Range<Offset>,
    /// An estimate, for one replica.
    pub bytes: u64,
}

impl fmt::Display for Evicted {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            out,
            "evict {} from the brokers ({})",
            describe_offsets(&self.offsets),
            size(self.bytes)
        )
    }
}

impl EvictionReport {
    pub fn name(&self) -> String {
        format!("{}-{}", self.partition.0, self.partition.1)
    }

    /// A hold is logged only when it is new, and not while it awaits a sidecar's next upload.
    pub(super) fn log(&self, hold_is_new: bool) {
        let partition = self.name();
        if let Some(evicted) = &self.evicted {
            tracing::info!(%partition, "{evicted}");
        }
        match self.hold.as_ref().filter(|_| hold_is_new) {
            Some(hold) if self.is_stalled => {
                tracing::warn!(%partition, "eviction is stalled: {hold}")
            }
            Some(hold) if !hold.awaits_upload() => tracing::info!(%partition, "{hold}"),
            _ => {}
        }
        if let Some(error) = &self.failure {
            counter!("frostline_maintain_errors_total").increment(1);
            tracing::error!(%partition, %error, "will try to evict again");
        }
    }
}

/// A partition's report while a round is at work on it.
struct Pending<'a> {
    survey: &'a PartitionSurvey,
    evicted: Option<Evicted>,
    hold: Option<Hold>,
    failure: Option<Error>,
    /// Whether its turn ended before all that is due was read back.
    has_more: bool,
}

impl Pending<'_> {
    fn into_report(self) -> EvictionReport {
        let Self { survey, evicted, hold, failure, .. } = self;
        let is_stalled = failure.is_some() || hold.iter().any(|hold| survey.is_stalled_by(hold));
        EvictionReport { partition: survey.partition.clone(), evicted, hold, failure, is_stalled }
    }
}

/// The turns that end within `DELETE_INTERVAL`, and the one after. Empty once all have ended.
async fn next_batch<T>(turns: &mut (impl Stream<Item = T> + Unpin)) -> Vec<T> {
    let mut batch = Vec::new();
    let delete_at = Instant::now() + DELETE_INTERVAL;
    while Instant::now() < delete_at
        && let Some(turn) = turns.next().await
    {
        batch.push(turn);
    }
    batch
}

impl ClusterMaintainer {
    /// Evicts what is due, and passes `on_report` a report for each partition that has a local
    /// retention. A partition's failure goes in its report, and does not stop the others.
    pub async fn evict(
        &self,
        mut on_report: impl FnMut(EvictionReport) -> Result<()>,
    ) -> Result<()> {
        while self.evict_pass(&mut on_report).await? {}
        Ok(())
    }

    /// Gives each partition one turn. Returns whether any needs another.
    async fn evict_pass(
        &self,
        on_report: &mut impl FnMut(EvictionReport) -> Result<()>,
    ) -> Result<bool> {
        let survey = self.survey().await.inspect_err(|_| lock(&self.progress).totals = None)?;
        {
            let progress = &mut *lock(&self.progress);
            progress.disks.clone_from(&survey.disks);
            progress.totals = survey.archived.is_ok().then(|| survey.totals());
        }
        survey.archived.as_ref().map_err(Error::clone)?;
        if !self.settings.dry_run {
            self.archive.probe_once().await?;
        }
        // A cached page, index or key would hide the loss of its object.
        let archive = &self.archive.with_empty_caches();
        let keys = self.keys.as_deref().map(KeyStore::with_empty_caches);
        let has_local_retention = |it: &&PartitionSurvey| {
            !self.settings.policies.of(&it.partition.0).local_retention.is_unlimited()
        };
        let chosen = Vec::from_iter(survey.partitions.iter().filter(has_local_retention));
        let turns =
            futures::stream::iter(chosen).map(|it| self.take_turn(archive, keys.as_ref(), it));
        let mut turns = turns.buffer_unordered(PARALLEL_READ_BACKS).boxed().fuse();
        let mut stalled = BTreeMap::new();
        let mut has_more = false;
        let mut batch = next_batch(&mut turns).await;
        while !batch.is_empty() {
            // Downloads go on meanwhile, or their deadlines would pass.
            let (finished, next) =
                tokio::join!(self.delete_batch(&survey.cluster_id, batch), next_batch(&mut turns));
            batch = next;
            for pending in finished {
                has_more |= pending.has_more && pending.evicted.is_some();
                let report = pending.into_report();
                let cause = report.failure.as_ref().map(Error::to_string);
                let cause = cause.or(report.hold.as_ref().map(Hold::to_string));
                stalled.extend(
                    cause.filter(|_| report.is_stalled).map(|it| (report.partition.clone(), it)),
                );
                on_report(report)?;
            }
        }
        let progress = &mut *lock(&self.progress);
        progress.stalled = stalled;
        progress.evicted_at = Some(self.archive.system.now());
        Ok(has_more)
    }

    async fn take_turn<'a>(
        &self,
        archive: &Archive,
        keys: Option<&Arc<KeyStore>>,
        survey: &'a PartitionSurvey,
    ) -> (Pending<'a>, Option<Deletion>) {
        let mut pending = Pending {
            survey,
            evicted: None,
            hold: survey.hold().cloned(),
            failure: survey.failure.clone(),
            has_more: false,
        };
        if !survey.is_due() {
            return (pending, None);
        }
        let proved = self.prove_archived(archive, keys, &mut pending).await;
        let deletion = proved.unwrap_or_else(|error| {
            pending.failure = Some(error);
            None
        });
        (pending, deletion)
    }

    /// Plans again from the manifest as it is now, reads the records back, and notes the eviction in
    /// the manifest.
    async fn prove_archived(
        &self,
        archive: &Archive,
        keys: Option<&Arc<KeyStore>>,
        pending: &mut Pending<'_>,
    ) -> Result<Option<Deletion>> {
        let survey = pending.survey;
        let Some((id, log)) = survey.archived_as.clone().zip(survey.log.clone()) else {
            return Ok(None);
        };
        let partition = archive.partition(id);
        let Some(mut versioned) = partition.find_versioned_manifest().await? else {
            return Ok(None);
        };
        let manifest = versioned.manifest.clone();
        manifest.check_not_fenced(log.topic_id)?;
        let Assessment { segments, plan, .. } = self.assess(&partition, &log, &manifest).await?;
        pending.hold = plan.hold;
        if plan.offsets.is_empty() {
            return Ok(None);
        }
        let (read_back, deadline) = match self.settings.dry_run {
            true => (ReadBack::LastChunk, None),
            false => (self.settings.read_back, Some(Instant::now() + READ_BACK_TURN)),
        };
        let read = read_back.run(&partition, keys, &segments, &plan.offsets, deadline).await;
        let offsets = plan.offsets.start..partition.unless_collected(&manifest, read).await?;
        if self.settings.dry_run {
            self.client.check_may_delete(&survey.partition.0).await?;
        } else {
            partition.commit(&mut versioned, &[Change::Evict { before: offsets.end }]).await?;
            // From now on, `repair` must be able to tell if the manifest is lost or rolled back.
            partition.back_up_below(&mut versioned, offsets.end).await?;
        }
        pending.has_more = offsets.end < plan.offsets.end;
        let bytes = segments.iter().map(|segment| bytes_within(segment, &offsets)).sum();
        let id = PartitionId { topic_id: log.topic_id, ..partition.id.clone() };
        pending.evicted = Some(Evicted { id, offsets: offsets.clone(), bytes });
        let expected_epochs = Tiers { log: &log, manifest: &manifest, segments: &segments }
            .expected_epochs(offsets.end);
        Ok(Some(Deletion { partition: survey.partition.clone(), log, offsets, expected_epochs }))
    }

    /// Sends each leader its deletions. Returns the batch's reports, in order of partition.
    async fn delete_batch<'a>(
        &self,
        cluster_id: &str,
        mut batch: Vec<(Pending<'a>, Option<Deletion>)>,
    ) -> Vec<Pending<'a>> {
        batch.sort_by_key(|(pending, _)| &pending.survey.partition);
        let mut by_leader = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        for (pending, deletion) in &mut batch {
            let Some(deletion) = deletion.take() else { continue };
            by_leader.entry(deletion.log.leader.node).or_default().extend([(pending, deletion)]);
        }
        let each = by_leader.into_iter().map(|(node, (reports, deletions))| async move {
            let verdicts = self.delete(cluster_id, node, &deletions).await;
            for (pending, verdict) in reports.into_iter().zip(verdicts) {
                let evicted = pending.evicted.take();
                match verdict {
                    Ok(None) => pending.evicted = evicted,
                    Ok(hold) => pending.hold = hold,
                    Err(error) => pending.failure = Some(error),
                }
                if let Some(evicted) = pending.evicted.as_ref().filter(|_| !self.settings.dry_run) {
                    counter!("frostline_evicted_bytes_total").increment(evicted.bytes);
                }
            }
        });
        join_all(each).await;
        batch.into_iter().map(|(pending, _)| pending).collect()
    }
}

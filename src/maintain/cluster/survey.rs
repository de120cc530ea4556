//! Compares each partition's log on the brokers with its archive. Status shows the result, and
//! eviction starts from it.

use std::collections::BTreeMap;
use std::ops::Range;

use futures::StreamExt;
use futures::future::join_all;

use super::broker_logs::{BrokerDisk, BrokerLog, BrokerLogs};
use super::plan::{Excess, Plan, Tiers};
use super::{Backlog, ClusterMaintainer, Hold, Totals};
use crate::archive::{
    Manifest, Partition, PartitionId, Segment, Topic, Topics, other_cluster, reads_cluster,
};
use crate::base::{Error, Result, Timestamp};
use crate::client::{ClusterDescription, OffsetQuery, TopicPartition};
use crate::format::{Offset, TopicId};
use crate::offload::RetentionRisk;

const PARALLEL_MANIFESTS: usize = 16;

pub struct Survey {
    pub cluster_id: String,
    pub partitions: Vec<PartitionSurvey>,
    pub disks: Vec<BrokerDisk>,
    /// Every topic of the archive, or why it cannot be read. `partitions` is then empty.
    pub archived: Result<Topics>,
    /// Failures that belong to no single partition.
    pub problems: Vec<Error>,
}

/// One partition of a topic that is meant to be archived.
pub struct PartitionSurvey {
    pub partition: TopicPartition,
    /// Why the broker's log or the manifest could not be read. What follows is then incomplete.
    pub failure: Option<Error>,
    pub(super) log: Option<BrokerLog>,
    /// The id of the partition's archive, if `topic.json` lists it.
    pub archived_as: Option<PartitionId>,
    /// Without its entries, so that thousands of manifests fit in memory.
    pub manifest: Option<Manifest>,
    pub archived_bytes: u64,
    pub stored_bytes: u64,
    pub awaits_cleanup_rule: bool,
    pub backlog: Backlog,
    /// Whether its records have waited so long that no sidecar can be archiving it.
    pub lacks_sidecar: bool,
    /// Set only if it is archived over the protocol.
    pub retention_risk: Option<RetentionRisk>,
    pub(super) plan: Plan,
}

/// What `assess` works out from a log and a manifest.
pub(super) struct Assessment {
    /// The archived segments that end after the log's start.
    pub segments: Vec<Segment>,
    pub backlog: Backlog,
    pub plan: Plan,
}

impl PartitionSurvey {
    pub fn topic_id(&self) -> Option<TopicId> {
        self.log.as_ref().map(|log| log.topic_id)
    }

    /// The committed offsets that the leader has.
    pub fn on_broker(&self) -> Option<Range<Offset>> {
        self.log.as_ref().map(|log| log.start..log.high_watermark)
    }

    /// Whether it has records that may be evicted now.
    pub fn is_due(&self) -> bool {
        !self.plan.offsets.is_empty()
    }

    pub fn hold(&self) -> Option<&Hold> {
        self.plan.hold.as_ref()
    }

    /// Whether `hold` needs an operator, as opposed to being intended or about to end.
    pub fn is_stalled_by(&self, hold: &Hold) -> bool {
        *hold != Hold::Compacted && (self.lacks_sidecar || !hold.awaits_upload())
    }
}

impl Survey {
    pub fn totals(&self) -> Totals {
        let each = || self.partitions.iter();
        Totals {
            unarchived_bytes: each().map(|it| it.backlog.bytes).fold(0, u64::saturating_add),
            partitions_without_sidecar: each().filter(|it| it.lacks_sidecar).count() as u64,
            deletion_margin: each().filter_map(|it| it.backlog.deletion_margin).min(),
        }
    }
}

/// Adds to each log the id of its archive. That must have the same cluster id and topic id. For a log
/// that could not be read, it is the archive of the topic's name, which status then shows.
fn find_archives(
    cluster_id: &str,
    logs: BTreeMap<TopicPartition, Result<BrokerLog>>,
    topics: &Topics,
) -> Vec<(TopicPartition, Result<BrokerLog>, Result<Option<PartitionId>>)> {
    let mut by_name = BTreeMap::<_, Result<Vec<&Topic>>>::new();
    for topic in topics.found.iter().filter(|it| it.cluster_id.as_deref() == Some(cluster_id)) {
        by_name
            .entry(&topic.name)
            .or_insert(Ok(Vec::new()))
            .iter_mut()
            .for_each(|all| all.push(topic));
    }
    by_name.extend(topics.unreadable.iter().map(|(name, error)| (name, Err(error.clone()))));
    let each = logs.into_iter().map(|(partition, log)| {
        let is_same = |topic: &&Topic| match &log {
            Ok(log) => topic.id_on_brokers() == log.topic_id,
            Err(_) => topic.current,
        };
        let named = by_name.get(&partition.0).cloned().unwrap_or(Ok(Vec::new()));
        let archived_as = named.map(|all| all.into_iter().find(is_same)?.partition(partition.1));
        (partition, log, archived_as)
    });
    each.collect()
}

impl ClusterMaintainer {
    /// Fails only if the cluster cannot be described. It changes nothing.
    pub async fn survey(&self) -> Result<Survey> {
        // The brokers come first. An offset that they had deleted by then must be in the manifests.
        let mut brokers = self.broker_logs().await?;
        let archived = self.archived_topics(&brokers.cluster).await;
        let mut partitions = Vec::new();
        if let Ok(topics) = &archived {
            self.add_hidden_topics(&mut brokers, topics).await?;
            let logs = std::mem::take(&mut brokers.logs);
            let surveys = futures::stream::iter(find_archives(&brokers.cluster.id, logs, topics))
                .map(|(partition, log, archived_as)| {
                    self.survey_partition(partition, log, archived_as)
                });
            partitions = surveys.buffered(PARALLEL_MANIFESTS).collect().await;
            self.date_backlogs(&mut partitions).await;
        }
        Ok(Survey {
            cluster_id: brokers.cluster.id,
            partitions,
            disks: brokers.disks,
            archived,
            problems: brokers.problems,
        })
    }

    async fn archived_topics(&self, cluster: &ClusterDescription) -> Result<Topics> {
        let cluster_id = cluster.id.as_str();
        self.archive.require().await?;
        if let Some(owner) = self.archive.owner().await? {
            owner.check(cluster_id, cluster.topic_ids())?;
        }
        let topics = self.archive.topics().await?;
        let mut ids = topics.found.iter().filter_map(|topic| topic.cluster_id.as_deref());
        match ids.clone().next() {
            Some(other) if ids.all(|id| id != cluster_id) => Err(other_cluster(other, cluster_id)),
            _ => Ok(topics),
        }
    }

    /// Gives each partition an error if the login may not see its archived topic. That topic would
    /// otherwise look deleted, and fill the disks unnoticed.
    async fn add_hidden_topics(&self, brokers: &mut BrokerLogs, archived: &Topics) -> Result<()> {
        let chosen =
            archived.found.iter().filter(|it| it.current && self.settings.topics.chooses(&it.name));
        let chosen: BTreeMap<_, _> = chosen.map(|topic| (&topic.name, topic)).collect();
        for (name, error) in
            self.client.hidden_topics(&brokers.cluster, chosen.keys().copied()).await?
        {
            let ids = chosen.get(&name).into_iter().flat_map(|topic| topic.partition_ids());
            brokers.logs.extend(ids.map(|id| ((id.topic, id.index), Err(error.clone()))));
        }
        Ok(())
    }

    async fn survey_partition(
        &self,
        partition: TopicPartition,
        log: Result<BrokerLog>,
        archived_as: Result<Option<PartitionId>>,
    ) -> PartitionSurvey {
        let mut survey = PartitionSurvey {
            partition,
            failure: None,
            log: log.clone().ok(),
            archived_as: archived_as.clone().ok().flatten(),
            manifest: None,
            archived_bytes: 0,
            stored_bytes: 0,
            awaits_cleanup_rule: false,
            backlog: Backlog::default(),
            lacks_sidecar: false,
            retention_risk: None,
            plan: Plan::default(),
        };
        let compared = async {
            let partition = archived_as?.map(|id| self.archive.partition(id));
            self.compare(&mut survey, partition, log).await
        };
        survey.failure = compared.await.err();
        survey
    }

    async fn compare(
        &self,
        survey: &mut PartitionSurvey,
        partition: Option<Partition>,
        log: Result<BrokerLog>,
    ) -> Result<()> {
        let (topic, index) = survey.partition.clone();
        let stored = match &partition {
            Some(partition) => partition.checked_manifest().await?,
            None => None,
        };
        let manifest = stored.clone().unwrap_or_default();
        survey.archived_bytes = manifest.size().1;
        survey.stored_bytes = manifest.stored_bytes();
        survey.awaits_cleanup_rule =
            manifest.awaits_cleanup_rule(&self.settings.policies.of(&topic));
        survey.manifest = stored.map(|it| Manifest { entries: Vec::new(), ..Manifest::clone(&it) });

        let log = log?;
        if reads_cluster(&manifest.writer) {
            survey.retention_risk = self.settings.retention_risk(&topic, &log.cleanup);
        }
        let partition = partition.unwrap_or(self.archive.partition(PartitionId::new(
            topic,
            log.topic_id,
            index,
        )));
        let Assessment { backlog, mut plan, .. } = self.assess(&partition, &log, &manifest).await?;
        if survey.manifest.is_none() {
            // A sidecar creates the manifest as soon as it sees a record.
            survey.lacks_sidecar = !backlog.offsets.is_empty();
            plan.hold =
                plan.hold.map(|hold| if hold.awaits_upload() { Hold::NoArchive } else { hold });
        }
        survey.backlog = backlog;
        survey.plan = plan;
        Ok(())
    }

    pub(super) async fn assess(
        &self,
        partition: &Partition,
        log: &BrokerLog,
        manifest: &Manifest,
    ) -> Result<Assessment> {
        let last_offset = manifest.next_offset + -1;
        let mut walk =
            partition.walk(&manifest.entries, |it| it.offsets.end > log.start.min(last_offset));
        let mut segments = Vec::new();
        while let Some(segment) = walk.next().await? {
            segments.push(segment);
        }
        let last = segments.last().cloned();
        segments.retain(|segment| segment.offsets.end > log.start);
        let tiers = Tiers { log, manifest, segments: &segments };
        let backlog = Backlog::of(&tiers, last.as_ref());

        let retention = self.settings.policies.of(&partition.id.topic).local_retention;
        if retention.is_unlimited() {
            return Ok(Assessment { segments, backlog, plan: Plan::default() });
        }
        let oversize_to = match retention.bytes.map(|limit| tiers.excess(limit, backlog.bytes)) {
            None => log.start,
            Some(Excess::Before(offset)) => offset,
            Some(Excess::Within(segment, bytes)) => {
                let index = partition.index(segment).await?;
                let whole = index.chunks.iter().take_while(|chunk| chunk.range().end <= bytes);
                whole.last().map_or(segment.offsets.start, |chunk| chunk.next_offset)
            }
        };
        let plan = tiers.plan(tiers.aged_to(retention, self.archive.system.now()).max(oversize_to));
        Ok(Assessment { segments, backlog, plan })
    }

    /// Asks each leader when the records that the archive lacks began to arrive.
    async fn date_backlogs(&self, partitions: &mut [PartitionSurvey]) {
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        for survey in partitions.iter_mut().filter(|it| !it.backlog.offsets.is_empty()) {
            let Some(log) = survey.log.clone() else { continue };
            by_leader.entry(log.leader.node).or_default().push((survey, log));
        }
        let each = by_leader.into_iter().map(|(node, surveys)| async move {
            let queries = surveys.iter().map(|(survey, log)| {
                let newest =
                    survey.backlog.last_archived.map_or(Timestamp::NONE, |(newest, _)| newest);
                let query = OffsetQuery::FirstSince(Timestamp(newest.0.saturating_add(1)));
                (&survey.partition, log.leader.epoch, query)
            });
            // Without an answer, the archive's own times serve as the estimate.
            let answers = self.client.list_offsets(node, &Vec::from_iter(queries)).await;
            let mut answers = answers.unwrap_or_default().into_iter();
            let now = self.archive.system.now();
            for (survey, log) in surveys {
                let first_written =
                    answers.next().and_then(Result::ok).flatten().map(|(_, time)| time);
                let backlog = std::mem::take(&mut survey.backlog);
                survey.backlog =
                    backlog.with_times(first_written, log.cleanup.retention_on_disk(), now);
                survey.lacks_sidecar |= survey.backlog.waited > self.settings.longest_wait;
            }
        });
        join_all(each).await;
    }
}

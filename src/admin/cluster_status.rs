//! The status of the whole cluster, from a survey of its brokers and its archive.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::status::{Status, StatusRow, format_seconds, span};
use crate::archive::PartitionId;
use crate::base::Result;
use crate::base::words::{size, some_of};
use crate::cleanup::NEEDS_CLEANUP_RULE;
use crate::client::NodeId;
use crate::format::{TopicId, describe_offsets};
use crate::maintain::cluster::{BrokerDisk, ClusterMaintainer, Hold, PartitionSurvey};

/// A log dir that is this full gets a note.
const FULL_PERCENT: u64 = 85;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterStatus {
    pub id: String,
    pub log_dirs: Vec<LogDirStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogDirStatus {
    pub broker: NodeId,
    pub path: String,
    pub total_bytes: u64,
    pub free_bytes: u64,
}

impl LogDirStatus {
    fn of(BrokerDisk { node, log_dir, space }: BrokerDisk) -> Self {
        Self { broker: node, path: log_dir, total_bytes: space.total, free_bytes: space.free }
    }

    fn note(&self) -> Option<String> {
        let Self { broker, path, total_bytes, free_bytes } = self;
        let used = total_bytes.saturating_sub(*free_bytes) / (total_bytes / 100).max(1);
        (used >= FULL_PERCENT).then(|| {
            format!(
                "the disk of {path} on broker {broker} is {used}% full, with {} free",
                size(*free_bytes)
            )
        })
    }
}

impl Status {
    /// If the cluster cannot be reached, this is the bucket's status with that problem.
    pub async fn of_cluster(cluster: &ClusterMaintainer) -> Result<Self> {
        let archive = &cluster.archive;
        let policies = &cluster.settings.policies;
        let survey = match cluster.survey().await {
            Ok(survey) => survey,
            Err(error) => {
                let problem = format!("cannot see the cluster: {error}");
                let status = Self::of_bucket(archive, policies).await?;
                return Ok(status.with_problems_and_notes(vec![problem], Vec::new()));
            }
        };
        let topics = survey.archived?;
        let stalled = cluster.progress().stalled;
        let rows = survey.partitions.iter().map(|it| cluster_row(it, stalled.get(&it.partition)));
        let mut rows = Vec::from_iter(rows);

        // The archive also has topics that the cluster no longer has.
        let surveyed: BTreeSet<_> =
            survey.partitions.iter().flat_map(|it| &it.archived_as).collect();
        let archived = (topics.found.iter())
            .flat_map(|topic| topic.partition_ids().map(|id| (topic.public_name(), id)));
        let others = Vec::from_iter(archived.filter(|(_, id)| !surveyed.contains(id)));
        let gone = topics.found.iter().filter(|topic| {
            topic.current
                && cluster.settings.topics.chooses(&topic.name)
                && topic.partition_ids().all(|id| !surveyed.contains(&id))
        });
        let gone = Vec::from_iter(gone.map(|topic| topic.name.as_str()));
        rows.extend(StatusRow::of_archive(archive, policies, others).await);

        let unreadable = topics.unreadable.iter().map(|(_, error)| error);
        let problems = survey.problems.iter().chain(unreadable).map(ToString::to_string).collect();
        let log_dirs = Vec::from_iter(survey.disks.into_iter().map(LogDirStatus::of));
        let mut notes = Vec::from_iter(log_dirs.iter().filter_map(LogDirStatus::note));
        notes.extend((!gone.is_empty()).then(|| {
            format!(
                "only the archive has these topics, since the cluster has deleted them: {}",
                some_of(&gone)
            )
        }));
        let compacted = survey.partitions.iter().filter(|it| it.hold() == Some(&Hold::Compacted));
        let compacted: BTreeSet<_> = compacted.map(|it| &it.partition.0).collect();
        notes.extend(compacted.iter().map(|topic| format!("{topic}: {}", Hold::Compacted)));
        let cluster = Some(ClusterStatus { id: survey.cluster_id, log_dirs });
        let status = Self::new(archive.store.url_of(""), true, cluster, problems, rows);
        Ok(status.with_problems_and_notes(Vec::new(), notes))
    }
}

/// `stall` is what the last round of eviction in this process found, which a survey cannot see.
fn cluster_row(survey: &PartitionSurvey, stall: Option<&String>) -> StatusRow {
    let PartitionSurvey { partition: (topic, index), backlog, manifest, .. } = survey;
    let topic_id = survey.topic_id().unwrap_or(TopicId::stand_in(topic));
    let id =
        survey.archived_as.clone().unwrap_or(PartitionId::new(topic.clone(), topic_id, *index));
    let mut row = StatusRow {
        local: survey.on_broker().as_ref().map(span),
        pending: Vec::from_iter((!backlog.offsets.is_empty()).then(|| span(&backlog.offsets))),
        archived_bytes: survey.archived_bytes,
        stored_bytes: survey.stored_bytes,
        unarchived_bytes: backlog.bytes,
        oldest_unarchived_seconds: backlog.waited.as_secs(),
        deletion_margin_seconds: backlog.deletion_margin.map(|margin| margin.as_secs()),
        without_sidecar: survey.lacks_sidecar,
        eviction_hold: survey.hold().map(Hold::to_string),
        ..StatusRow::new(topic.to_string(), &id, manifest.as_ref())
    };
    let problems = &mut row.problems;
    problems.extend(survey.failure.iter().map(ToString::to_string));
    problems.extend(survey.awaits_cleanup_rule.then(|| NEEDS_CLEANUP_RULE.to_owned()));
    problems.extend(survey.retention_risk.map(|risk| risk.to_string()));
    if survey.lacks_sidecar {
        problems.push(match manifest {
            Some(_) => format!(
                "no sidecar is archiving it, and no cluster offloader: its records have waited {}",
                format_seconds(backlog.waited.as_secs())
            ),
            None => "no sidecar is archiving it; start one, run `frostline offload --cluster`, or \
                     list its topic in offload.exclude_topics"
                .to_owned(),
        });
    }
    if let Some((manifest, on_broker)) = manifest.as_ref().zip(survey.on_broker()) {
        let missing = manifest.missing_before(on_broker.start).pop();
        let missing = missing.filter(|missing| missing.start >= manifest.next_offset);
        problems.extend(missing.map(|offsets| {
            format!(
                "{} are in neither tier, unless a sidecar has pinned them",
                describe_offsets(&offsets)
            )
        }));
    }
    // A missing sidecar is named above.
    let hold = survey.hold().filter(|hold| survey.is_stalled_by(hold));
    let cause = match hold {
        Some(hold) => (!hold.awaits_upload()).then(|| hold.to_string()),
        None => stall.filter(|_| survey.is_due()).cloned(),
    };
    problems.extend(cause.map(|cause| format!("eviction is stalled: {cause}")));
    row
}

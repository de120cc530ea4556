//! The status of every partition, which the page, the terminal and the JSON all show.

use std::cmp::Reverse;
use std::ops::Range;
use std::time::Duration;

use futures::StreamExt;
use serde::{Deserialize, Serialize};

use super::cluster_status::ClusterStatus;
use crate::archive::{Archive, GapCause, Manifest, PartitionId};
use crate::base::Result;
use crate::base::globs::Rules;
use crate::base::words::size;
use crate::cleanup::{NEEDS_CLEANUP_RULE, Policy, missed_tombstones};
use crate::format::{Offset, PartitionIndex, TopicId};
use crate::offload::{Offloader, ReplicaStatus};

/// The first offset, and the offset after the last.
pub type OffsetSpan = (Offset, Offset);

/// What `frostline status` and `/status.json` report.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub store: String,
    /// Whether this status comes from a sidecar, or from a login. The bucket alone does not show
    /// what is still on brokers.
    pub sees_broker: bool,
    /// Present if it comes from a login, and so covers every broker.
    #[serde(default)]
    pub cluster: Option<ClusterStatus>,
    pub healthy: bool,
    pub summary: String,
    pub unarchived_bytes: u64,
    pub oldest_unarchived_seconds: u64,
    /// Problems that belong to no single partition.
    pub problems: Vec<String>,
    /// What an operator should know, though it may be as intended.
    #[serde(default)]
    pub notes: Vec<String>,
    /// Partitions with problems come first.
    pub partitions: Vec<StatusRow>,
}

/// The status of one partition, or of one replica if a sidecar reports it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StatusRow {
    pub topic: String,
    pub topic_id: TopicId,
    pub partition: PartitionIndex,
    pub log_dir: Option<String>,
    pub archived: Option<OffsetSpan>,
    pub local: Option<OffsetSpan>,
    pub pending: Vec<OffsetSpan>,
    pub gaps: Vec<OffsetSpan>,
    /// The parts of `gaps` that readers may pass, and any offsets past the archive's end.
    #[serde(default)]
    pub accepted_gaps: Vec<OffsetSpan>,
    /// The size of the archived records, as Kafka stores them.
    pub archived_bytes: u64,
    /// What they take in the store.
    #[serde(default)]
    pub stored_bytes: u64,
    pub unarchived_bytes: u64,
    pub oldest_unarchived_seconds: u64,
    pub pinned_bytes: u64,
    /// The time until the broker's own retention deletes a record that is not archived. This and
    /// the next two are known only with a login.
    #[serde(default)]
    pub deletion_margin_seconds: Option<u64>,
    #[serde(default)]
    pub without_sidecar: bool,
    /// Why records that are past their local retention stay on the brokers.
    #[serde(default)]
    pub eviction_hold: Option<String>,
    pub problems: Vec<String>,
    /// Copied into `Status::notes`, and shown there.
    #[serde(skip)]
    pub(super) notes: Vec<String>,
}

/// Where a run of offsets is held, as a partition's bar shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffsetLocation {
    Archived,
    ArchivedAndLocal,
    Pending,
    Gap,
    NotToBeArchived,
}

pub(super) fn span(offsets: &Range<Offset>) -> OffsetSpan {
    (offsets.start, offsets.end)
}

/// Its two largest units.
pub fn format_seconds(seconds: u64) -> String {
    let all = humantime::format_duration(Duration::from_secs(seconds)).to_string();
    Vec::from_iter(all.split(' ').take(2)).join(" ")
}

fn gap_problem(manifest: &Manifest) -> Option<String> {
    const SHOWN: usize = 3;
    let gaps = manifest.unaccepted_gaps();
    let first = manifest.gap_at(gaps.first()?.start)?;
    let missing = gaps.iter().map(|gap| gap.end - gap.start).fold(0, i64::saturating_add);
    let shown = gaps.iter().take(SHOWN).map(|gap| format!("{} to {}", gap.start, gap.end + -1));
    let shown: Vec<_> = shown.chain((gaps.len() > SHOWN).then(|| "and more".to_owned())).collect();
    let refill = match first.cause {
        GapCause::DamagedInBucket => {
            "take them from a replica with `frostline repair --log-dir`, or "
        }
        _ => "",
    };
    Some(format!(
        "{missing} offsets are missing from the archive: {}. Those from {} {}; {refill}if no replica has \
         them, run `frostline accept-gap --before {}`",
        shown.join(", "),
        gaps.first()?.start,
        first.cause,
        gaps.last()?.end
    ))
}

impl StatusRow {
    pub(super) fn new(topic: String, id: &PartitionId, manifest: Option<&Manifest>) -> Self {
        let gaps: Vec<OffsetSpan> =
            manifest.iter().flat_map(|it| &it.gaps).map(|gap| span(&gap.offsets)).collect();
        let mut problems = Vec::from_iter(manifest.and_then(gap_problem));
        let mut notes = Vec::new();
        if let Some(manifest) = manifest {
            for divergence in &manifest.divergences {
                let name = divergence.public_name(id);
                if divergence.detached {
                    notes.push(format!(
                        "{id} has begun again; its earlier records are read as topic {name}"
                    ));
                } else {
                    let offset = divergence.offsets.start;
                    problems.push(format!("an unclean election reused offsets from {offset}; the earlier records are read as topic {name}"));
                }
            }
            problems.extend(manifest.unaccepted_missed_tombstones_below().map(missed_tombstones));
        }
        Self {
            topic,
            topic_id: id.topic_id,
            partition: id.index,
            log_dir: None,
            archived: manifest.map(|it| span(&it.offsets())),
            local: None,
            pending: Vec::new(),
            gaps,
            accepted_gaps: manifest.iter().flat_map(|it| it.accepted()).map(span).collect(),
            archived_bytes: manifest.map_or(0, |it| it.size().1),
            stored_bytes: manifest.map_or(0, Manifest::stored_bytes),
            unarchived_bytes: 0,
            oldest_unarchived_seconds: 0,
            pinned_bytes: 0,
            deletion_margin_seconds: None,
            without_sidecar: false,
            eviction_hold: None,
            problems,
            notes,
        }
    }

    fn of_replica(replica: ReplicaStatus) -> Self {
        let mut row = Self {
            log_dir: replica.log_dir.map(|dir| dir.display().to_string()),
            local: replica.local.as_ref().map(span),
            pending: replica.pending.iter().map(span).collect(),
            unarchived_bytes: replica.unarchived_bytes,
            oldest_unarchived_seconds: replica.waited.as_secs(),
            pinned_bytes: replica.pinned_bytes,
            ..Self::new(replica.id.topic.to_string(), &replica.id, replica.manifest.as_deref())
        };
        row.problems.extend(replica.overdue.then(|| {
            format!("committed records have waited {}", format_seconds(replica.waited.as_secs()))
        }));
        row.problems.extend(replica.problems);
        row.problems.extend(replica.awaits_cleanup_rule.then(|| NEEDS_CLEANUP_RULE.to_owned()));
        row.problems.extend(replica.failure.map(|error| error.to_string()));
        row
    }

    /// A row for each of these partitions, which come with their topics' public names.
    pub(super) async fn of_archive(
        archive: &Archive,
        policies: &Rules<Policy>,
        partitions: Vec<(String, PartitionId)>,
    ) -> Vec<Self> {
        let rows = futures::stream::iter(partitions).map(|(name, id)| async move {
            let loaded = archive.partition(id.clone()).checked_manifest().await;
            let manifest = loaded.as_ref().ok().and_then(Option::as_deref);
            let mut row = Self::new(name, &id, manifest);
            let awaits_rule =
                manifest.is_some_and(|it| it.awaits_cleanup_rule(&policies.of(&id.topic)));
            row.problems.extend(awaits_rule.then(|| NEEDS_CLEANUP_RULE.to_owned()));
            row.problems.extend(loaded.err().map(|error| error.to_string()));
            row
        });
        rows.buffered(16).collect().await
    }

    pub fn name(&self) -> String {
        format!("{}-{}", self.topic, self.partition)
    }

    /// Splits the partition's offsets into consecutive runs, from the lowest in any tier to the
    /// highest.
    pub fn offset_runs(&self) -> Vec<(OffsetLocation, OffsetSpan)> {
        let all = self.archived.iter().chain(&self.local).chain(&self.pending).chain(&self.gaps);
        let mut edges: Vec<Offset> = all.flat_map(|&(first, next)| [first, next]).collect();
        edges.sort();
        edges.dedup();
        let run = |pair: &[Offset]| {
            let within = |spans: &[OffsetSpan]| {
                spans.iter().any(|&(first, next)| (first..next).contains(&pair[0]))
            };
            let location = match (within(self.archived.as_slice()), within(self.local.as_slice())) {
                _ if within(&self.pending) => OffsetLocation::Pending,
                _ if within(&self.gaps) => OffsetLocation::Gap,
                (true, true) => OffsetLocation::ArchivedAndLocal,
                (true, false) => OffsetLocation::Archived,
                (false, _) => OffsetLocation::NotToBeArchived,
            };
            (location, (pair[0], pair[1]))
        };
        edges.windows(2).map(run).collect()
    }

    /// The texts of the columns that `Status::headings` names, after the partition and its bar.
    pub fn table_cells(&self) -> [String; 6] {
        let describe = |offsets, if_unknown: &str| match offsets {
            None => if_unknown.to_owned(),
            Some((first, next)) if first == next => format!("empty at {next}"),
            Some((first, next)) => format!("{first}-{}", next + -1),
        };
        let waiting = format!(
            "{}, {}",
            size(self.unarchived_bytes),
            format_seconds(self.oldest_unarchived_seconds)
        );
        [
            describe(self.archived, "unknown"),
            size(self.archived_bytes),
            size(self.stored_bytes),
            if self.pending.is_empty() { "-".to_owned() } else { waiting },
            describe(self.local, "-"),
            self.deletion_margin_seconds.map_or("-".to_owned(), format_seconds),
        ]
    }
}

impl Status {
    pub(super) fn new(
        store: String,
        sees_broker: bool,
        cluster: Option<ClusterStatus>,
        problems: Vec<String>,
        mut partitions: Vec<StatusRow>,
    ) -> Self {
        partitions
            .sort_by_key(|row| (Reverse(row.problems.len()), row.topic.clone(), row.partition));
        let with_problems = partitions.iter().filter(|row| !row.problems.is_empty()).count();
        let unarchived_bytes = partitions.iter().map(|row| row.unarchived_bytes).sum();
        let oldest = partitions.iter().map(|row| row.oldest_unarchived_seconds).max().unwrap_or(0);
        let backlog = match partitions.iter().any(|row| !row.pending.is_empty()) {
            true => format!(
                "{} is not archived yet, and has waited up to {}.",
                size(unarchived_bytes),
                format_seconds(oldest)
            ),
            false => "No record that is known to be committed is waiting.".to_owned(),
        };
        let healthy = with_problems == 0 && problems.is_empty();
        let total = partitions.len();
        let problem_summary = if with_problems > 0 {
            format!("Problems in {with_problems} of {total} partitions.")
        } else {
            "See the problems below.".to_owned()
        };
        let reads_cluster = partitions.iter().any(|row| row.log_dir.is_none());
        let summary = match (sees_broker, healthy) {
            (_, true) if cluster.is_some() => format!("The archive is keeping up with the cluster. {backlog}"),
            (_, false) if cluster.is_some() => format!("{problem_summary} {backlog}"),
            (true, true) if total == 0 => "No partitions were found. Check offload.topics, and offload.log_dirs or the login's ACLs.".to_owned(),
            (true, true) if reads_cluster => format!("The archive is keeping up with the cluster. {backlog}"),
            (true, true) => format!("The archive is keeping up with this broker. {backlog}"),
            (true, false) => format!("Do not shorten local retention. {problem_summary} {backlog}"),
            (false, true) => "The archive has no gaps that stop readers. Only a sidecar's status, or --cluster, shows what is still on the brokers.".to_owned(),
            (false, false) => problem_summary,
        };
        Self {
            store,
            sees_broker,
            cluster,
            healthy,
            summary,
            unarchived_bytes,
            oldest_unarchived_seconds: oldest,
            problems,
            notes: partitions.iter().flat_map(|row| row.notes.clone()).collect(),
            partitions,
        }
    }

    /// The headings of the table of partitions. Only a cluster's status has the last two.
    pub fn headings(&self) -> &'static [&'static str] {
        const ALL: [&str; 8] = [
            "Partition",
            "Offsets",
            "Archived",
            "Size",
            "Stored",
            "Pending",
            "On brokers",
            "Deleted in",
        ];
        &ALL[..if self.cluster.is_some() { 8 } else { 6 }]
    }

    /// A status with no partitions, and `why` as its only problem.
    pub(super) fn unknown(store: String, why: &str) -> Self {
        Self::new(store, false, None, vec![why.to_owned()], Vec::new())
    }

    pub fn of_sidecar(archive: &Archive, offloader: &Offloader) -> Self {
        let rows = offloader.replicas().into_iter().map(StatusRow::of_replica).collect();
        Self::new(archive.store.url_of(""), true, None, offloader.warnings(), rows)
    }

    /// Adds problems and notes that only this process knows, and recomputes the summary.
    pub(super) fn with_problems_and_notes(self, problems: Vec<String>, notes: Vec<String>) -> Self {
        let problems = [self.problems, problems].concat();
        let notes = [self.notes, notes].concat();
        Self {
            notes,
            ..Self::new(self.store, self.sees_broker, self.cluster, problems, self.partitions)
        }
    }

    pub async fn of_bucket(archive: &Archive, policies: &Rules<Policy>) -> Result<Self> {
        archive.require().await?;
        let topics = archive.topics().await?;
        let problems = topics.unreadable.iter().map(|(_, error)| error.to_string()).collect();
        let named = (topics.found.iter())
            .flat_map(|topic| topic.partition_ids().map(|id| (topic.public_name(), id)));
        let rows = StatusRow::of_archive(archive, policies, named.collect()).await;
        Ok(Self::new(archive.store.url_of(""), false, None, problems, rows))
    }
}

//! Each replica's status. It comes from memory alone, so it is available while the store is down.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::Offloader;
use crate::archive::{Manifest, PartitionId};
use crate::base::{Error, TopicName, lock};
use crate::format::Offset;

pub struct ReplicaStatus {
    pub id: PartitionId,
    /// `None` if the records come over the protocol.
    pub log_dir: Option<PathBuf>,
    /// `None` until the manifest has been read.
    pub manifest: Option<Arc<Manifest>>,
    /// The committed offsets in the broker's log. `None` if only pins remain.
    pub local: Option<Range<Offset>>,
    /// Committed, on disk or pinned, and not in the archive.
    pub pending: Vec<Range<Offset>>,
    pub unarchived_bytes: u64,
    /// How long the oldest pending record has waited.
    pub waited: Duration,
    /// Whether `waited` is longer than an upload and a takeover should take.
    pub overdue: bool,
    /// What its source has to report.
    pub problems: Vec<String>,
    pub pinned_bytes: u64,
    pub failure: Option<Error>,
    /// The archive may keep values of keys that the broker has deleted, and no rule says whether
    /// that is intended.
    pub awaits_cleanup_rule: bool,
}

impl Offloader {
    pub fn replicas(&self) -> Vec<ReplicaStatus> {
        let settings = &self.0.settings;
        let now = self.0.archive.system.now();
        let replicas = self.0.replicas();
        let statuses = replicas.iter().map(|replica| {
            let view = replica.view();
            let gauges = replica.gauges();
            let manifest = replica.manifest();
            let end = view.committed.high_watermark;
            let live = view.segments.iter().find(|source| source.is_live);
            let waited = gauges.waiting_since.map_or(Duration::ZERO, |since| now.since(since));
            ReplicaStatus {
                id: lock(&replica.shared().archived_as).clone(),
                log_dir: replica.log_dir().map(Path::to_owned),
                local: live.map(|first| first.base..end.max(first.base)),
                pending: view.pending_offsets(&manifest),
                unarchived_bytes: gauges.backlog_bytes,
                waited,
                overdue: waited > settings.longest_wait(),
                problems: replica.problems(),
                pinned_bytes: gauges.pinned_bytes,
                failure: lock(&replica.shared().failure).clone(),
                awaits_cleanup_rule: manifest
                    .awaits_cleanup_rule(&settings.policies.of(&replica.id().topic)),
                manifest: Some(manifest).filter(|manifest| manifest.revision > 0),
            }
        });
        statuses.collect()
    }

    /// The topics seen on a log dir that are left out only because their names mark them as
    /// repartition topics.
    pub fn repartition_topics(&self) -> BTreeSet<TopicName> {
        lock(&self.0.repartition_topics).clone()
    }

    pub fn unmatched_shredding_rules(&self) -> Vec<String> {
        let topics = self.0.replicas().into_iter().map(|it| it.id().topic.clone());
        crate::shred::unmatched_rules(&self.0.settings.shredding, &topics.collect())
    }

    /// The current warnings that concern no single replica.
    pub fn warnings(&self) -> Vec<String> {
        lock(&self.0.warnings).values().cloned().collect()
    }

    /// Whether the store has passed its probe.
    pub fn is_ready(&self) -> bool {
        self.0.store_ready.is_cancelled()
    }
}

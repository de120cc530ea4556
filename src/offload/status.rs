//! How each replica stands, from memory alone, so that it can be told while the store is down.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::Offloader;
use super::log_dir::checkpoint;
use crate::archive::{Manifest, PartitionId};
use crate::base::{Error, TopicName, lock};
use crate::format::Offset;

pub struct ReplicaStatus {
    pub id: PartitionId,
    pub log_dir: PathBuf,
    /// `None` until the manifest has been read.
    pub manifest: Option<Arc<Manifest>>,
    /// What the broker has, as far as it is committed.
    pub local: Option<Range<Offset>>,
    /// Committed, on disk or pinned, and not in the archive.
    pub pending: Vec<Range<Offset>>,
    pub unarchived_bytes: u64,
    pub waited: Duration,
    /// Whether it has waited longer than an upload and a takeover should take.
    pub overdue: bool,
    /// Nothing tells yet which of its records are committed, so the backlog is unknown.
    pub unproved: bool,
    pub pinned_bytes: u64,
    pub failure: Option<Error>,
    pub awaits_cleanup_rule: bool,
}

impl Offloader {
    pub fn replicas(&self) -> Vec<ReplicaStatus> {
        let (settings, now) = (&self.0.settings, self.0.archive.system.now());
        let replicas: Vec<_> = lock(&self.0.replicas).iter().filter_map(Weak::upgrade).collect();
        let each = replicas.iter().map(|replica| {
            let (view, standing, manifest) =
                (replica.view(), replica.standing(), replica.manifest());
            let end = view.known.high_watermark;
            let live = view.offers.iter().find(|offer| offer.live.is_some());
            let waited = standing.waiting_since.map_or(Duration::ZERO, |since| now.since(since));
            ReplicaStatus {
                id: lock(&replica.archived_as).clone(),
                log_dir: replica.log_dir.path.clone(),
                local: live.map(|first| first.key.base..end.max(first.key.base)),
                pending: view.owed(&manifest),
                unarchived_bytes: standing.backlog_bytes,
                waited,
                overdue: waited > settings.longest_wait(),
                unproved: replica.is_unproved() && view.doubt.is_none(),
                pinned_bytes: standing.pinned_bytes,
                failure: lock(&replica.failure)
                    .clone()
                    .or_else(|| view.doubt.map(|it| Error::refused(it).remedy(checkpoint::REMEDY))),
                awaits_cleanup_rule: manifest
                    .awaits_cleanup_rule(&settings.policies.of(&replica.id.topic)),
                manifest: Some(manifest).filter(|manifest| manifest.revision > 0),
            }
        });
        each.collect()
    }

    /// The topics that have been on a log dir, and are left out for their names alone.
    pub fn repartition_topics(&self) -> BTreeSet<TopicName> {
        lock(&self.0.repartition_topics).clone()
    }

    pub fn unmatched_shredding_rules(&self) -> Vec<String> {
        let replicas = lock(&self.0.replicas);
        let topics = replicas.iter().filter_map(Weak::upgrade).map(|it| it.id.topic.clone());
        crate::shred::unmatched_rules(&self.0.settings.shredding, &topics.collect())
    }

    /// Trouble that belongs to no one replica, as of now.
    pub fn troubles(&self) -> Vec<String> {
        lock(&self.0.troubles).values().cloned().collect()
    }

    /// Whether the store has passed its probe.
    pub fn is_ready(&self) -> bool {
        self.0.store_ready.is_cancelled()
    }
}

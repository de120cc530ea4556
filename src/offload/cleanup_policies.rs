//! Where a sidecar learns whether a topic's `cleanup.policy` includes compaction.
//!
//! A failure here is harmless: the cleaner's checkpoint reveals compaction later, and until then the
//! bucket only compacts less.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::archive::Archive;
use crate::archive::cluster_metadata::Topics;
use crate::base::{Freshness, LoadingCache, Timestamp, TopicName, blocking, lock};
use crate::format::TopicId;
use crate::log::{LogDir, MetadataLog};

/// By default a maintainer saves the cluster's topics this often.
const SAVED_FRESHNESS: Freshness = Freshness::within(Duration::from_secs(60));

/// A topic's policy, as a maintainer saved it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SavedPolicy {
    pub compacts: bool,
    pub saved_at: Timestamp,
}

pub struct CleanupPolicies {
    metadata_logs: Mutex<Vec<MetadataLog>>,
    archive: Archive,
    saved: LoadingCache<(), Arc<HashMap<TopicId, SavedPolicy>>>,
}

impl CleanupPolicies {
    pub fn new(archive: &Archive) -> Self {
        Self {
            metadata_logs: Mutex::default(),
            archive: archive.clone(),
            saved: LoadingCache::new(u64::MAX, |_| 0),
        }
    }

    pub fn add_log_dir(&self, log_dir: &LogDir) {
        lock(&self.metadata_logs).push(MetadataLog::new(log_dir.disk.clone(), &log_dir.path));
    }

    /// What a log dir's KRaft metadata log says. It is up to date, but has only the policies that
    /// are set on topics themselves.
    pub fn in_metadata_log(&self, topic: &TopicName) -> Option<bool> {
        let read_policy = |log: &mut MetadataLog| {
            let found = log.compacts(topic);
            found
                .inspect_err(|error| tracing::debug!(%error, "cannot read the metadata log"))
                .ok()?
        };
        blocking(|| lock(&self.metadata_logs).iter_mut().find_map(read_policy))
    }

    /// What a maintainer with a login last saved. It is as old as that maintainer's last round.
    pub async fn in_bucket(&self, topic_id: TopicId) -> Option<SavedPolicy> {
        let archive = self.archive.clone();
        let load = || async move {
            let saved = archive.cluster_metadata::<Topics>().await;
            let saved =
                saved.inspect_err(|error| tracing::debug!(%error, "cannot read the saved topics"));
            let policies = saved.iter().flatten().flat_map(|saved| {
                saved.contents.values().filter_map(|topic| {
                    let policy =
                        SavedPolicy { compacts: topic.compacts()?, saved_at: saved.saved_at };
                    Some((topic.topic_id?, policy))
                })
            });
            Ok(Arc::new(policies.collect()))
        };
        self.saved.get((), SAVED_FRESHNESS, load).await.ok()?.get(&topic_id).copied()
    }
}

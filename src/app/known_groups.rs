//! The committed offsets of every consumer group that this process can find. They show which groups
//! are about to lose unread records to retention.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use tokio::time::Instant;

use crate::admin::AdminState;
use crate::base::{Error, Result, blocking, lock};
use crate::client::{Cluster, GroupOffset, committed_offsets};
use crate::config::Config;
use crate::serve::groups::{Committed, CommittedOffsets, OffsetStore};
use crate::serve::proxy;

/// A cluster that needs a login refuses every request and logs each refusal, so retry seldom.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(600);

/// The groups in the data directory, and those of the upstream cluster.
pub struct KnownGroups {
    dir: PathBuf,
    upstream: Option<proxy::Settings>,
    /// The cluster's last successful response, which is used until another request succeeds.
    upstream_offsets: Mutex<CommittedOffsets>,
    failed_at: Mutex<Option<Instant>>,
}

impl KnownGroups {
    pub fn new(config: &Config) -> Result<Self> {
        Ok(Self {
            dir: config.data_dir().join("groups"),
            upstream: config.proxy()?,
            upstream_offsets: Mutex::default(),
            failed_at: Mutex::default(),
        })
    }

    pub fn in_dir(self, dir: PathBuf) -> Self {
        Self { dir, ..self }
    }

    /// Returns the data directory's offsets and the cluster's as separate tables, and omits an
    /// empty table.
    pub async fn read(&self) -> Vec<CommittedOffsets> {
        let warn = |error: &Error| tracing::warn!(%error, "cannot read consumer groups' offsets");
        let local = blocking(|| OffsetStore::peek(&self.dir)).inspect_err(warn).unwrap_or_default();
        let may_ask = lock(&self.failed_at).is_none_or(|at| at.elapsed() > PAUSE_AFTER_FAILURE);
        if let Some(settings) = self.upstream.as_ref().filter(|_| may_ask) {
            let cluster = Cluster::new(settings.upstream.clone(), settings.network.clone());
            match committed_offsets(&cluster).await {
                Ok(offsets) => *lock(&self.upstream_offsets) = by_group(offsets),
                Err(error) => {
                    warn(&error.at("serve.upstream"));
                    *lock(&self.failed_at) = Some(Instant::now());
                }
            }
        }
        [local, lock(&self.upstream_offsets).clone()]
            .into_iter()
            .filter(|table| !table.is_empty())
            .collect()
    }

    /// Makes these groups the source of the admin address's lag metrics.
    pub fn register_with(self, admin: &AdminState, config: &Config) -> Result<()> {
        let known = Arc::new(self);
        let source = move || {
            let known = known.clone();
            async move { known.read().await }.boxed()
        };
        config.policies().map(|policies| admin.register_groups(Box::new(source), policies))
    }
}

fn by_group(offsets: Vec<GroupOffset>) -> CommittedOffsets {
    let mut groups = CommittedOffsets::new();
    for GroupOffset { group, topic, topic_id, partition, offset, leader_epoch } in offsets {
        let committed = Committed { topic_id, offset, leader_epoch, metadata: String::new() };
        groups.entry(group).or_default().insert((topic.into(), partition), committed);
    }
    groups
}

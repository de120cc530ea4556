//! The committed offsets of every consumer group that this process can find. They show which groups
//! are about to lose unread records to retention.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use tokio::time::Instant;

use super::open_client;
use crate::admin::AdminState;
use crate::base::{Error, Result, System, TopicName, blocking, lock};
use crate::client::{self, Client, GroupOffsets, GroupPosition, TopicPositions};
use crate::config::Config;
use crate::format::PartitionIndex;
use crate::serve::groups::{Committed, CommittedOffsets, OffsetStore, ServedName};

/// A cluster that needs a login refuses every request without one and logs each refusal, so retry
/// seldom.
const PAUSE_WITHOUT_LOGIN: Duration = Duration::from_secs(600);

/// The groups in the data directory, and those of the cluster.
pub struct KnownGroups {
    dir: PathBuf,
    /// Under `[cluster]`, or else at `serve.upstream` without a login.
    client: Option<Arc<Client>>,
    pause_after_failure: Duration,
    /// The cluster's last answer for each group, which is used until another request succeeds.
    cluster_offsets: Mutex<CommittedOffsets>,
    failed_at: Mutex<Option<Instant>>,
}

impl KnownGroups {
    pub fn new(config: &Config) -> Result<Self> {
        let anonymous = config.proxy()?.filter(|it| it.certificates.is_none()).map(|proxy| {
            let settings = client::Settings {
                bootstrap: proxy.upstream,
                network: proxy.network,
                credentials: None,
                logs_in_only_on_loopback: false,
            };
            Arc::new(Client::new(settings, System::real()))
        });
        let own = open_client(config)?;
        Ok(Self {
            dir: config.data_dir().join("groups"),
            pause_after_failure: if own.is_some() { Duration::ZERO } else { PAUSE_WITHOUT_LOGIN },
            client: own.or(anonymous),
            cluster_offsets: Mutex::default(),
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
        let may_ask =
            lock(&self.failed_at).is_none_or(|at| at.elapsed() >= self.pause_after_failure);
        if let Some(client) = self.client.as_ref().filter(|_| may_ask)
            && let Err(error) = self.ask_cluster(client).await
        {
            warn(&error);
        }
        [local, lock(&self.cluster_offsets).clone()]
            .into_iter()
            .filter(|table| !table.is_empty())
            .collect()
    }

    async fn ask_cluster(&self, client: &Client) -> Result<()> {
        let cluster = client.describe(None).await;
        let cluster = cluster.inspect_err(|_| *lock(&self.failed_at) = Some(Instant::now()))?;
        let GroupOffsets { groups, failure } = client.group_offsets(&cluster).await;
        let known = &mut *lock(&self.cluster_offsets);
        if failure.is_none() {
            known.clear();
        }
        known.extend(groups.into_iter().map(|(group, topics)| (group, by_partition(topics))));
        failure.map_or(Ok(()), Err)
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

fn by_partition(
    topics: BTreeMap<TopicName, TopicPositions>,
) -> BTreeMap<(ServedName, PartitionIndex), Committed> {
    let each = topics.into_iter().flat_map(|(topic, TopicPositions { topic_id, partitions })| {
        partitions.into_iter().map(
            move |(index, GroupPosition { offset, leader_epoch, metadata })| {
                (
                    (topic.clone().into(), index),
                    Committed { topic_id, offset, leader_epoch, metadata },
                )
            },
        )
    });
    each.collect()
}

//! The source that reads a whole cluster over the protocol, for brokers that allow no sidecar.
//!
//! It polls the leaders for their offsets, and fetches a partition only when its uploader asks. It
//! keeps nothing on disk, so it cannot stop a broker from deleting: see `retention.rs`.

mod fetch;
mod observe;
mod peers;
mod replica;
mod response;
mod retention;
mod state;
mod topics;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use tokio::sync::{Notify, Semaphore};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

pub use self::peers::{PeerState, Peers};
pub use self::retention::{OffloadPace, RetentionRisk};

use self::fetch::Fetcher;
use self::observe::{Depth, Led};
use self::replica::RemoteReplica;
use self::topics::FollowedTopics;
use super::replica::Replica;
use super::uploader::Uploader;
use super::{ClusterSource, OffloadContext, STOP_GRACE, gauges};
use crate::base::{Error, ErrorKind, Result, Throttle, Timestamp, background, lock};
use crate::client::{Client, NodeId};
use crate::format::Offset;

/// Stands in metrics and messages where a sidecar has its log dir.
pub const PLACE: &str = "cluster";
/// New topics are looked for after this many polls, or sooner if `rescan_interval` says so.
const POLLS_FOR_METADATA: u32 = 5;
/// With `once`, how often a partition's leader is asked before the run goes on without it.
const LOOKS_WITH_ONCE: u32 = 10;

/// What all of a cluster's replicas share.
pub struct ClusterContext {
    offload: Arc<OffloadContext>,
    source: ClusterSource,
    client: Client,
    /// One for each stream of fetches, which bounds their memory and their connections.
    fetch_permits: Semaphore,
    throttle: Option<Throttle>,
}

impl ClusterContext {
    fn now(&self) -> Timestamp {
        self.offload.archive.system.now()
    }
}

struct ClusterOffload<'a> {
    cluster: Arc<ClusterContext>,
    topics: FollowedTopics,
    peers: &'a Peers,
    /// Notified when a leader may have moved.
    metadata_wanted: Arc<Notify>,
    /// Notified when there may be new replicas to look at, or to start.
    replicas_changed: Arc<Notify>,
}

/// Runs until `stop`, or with `once` until the archive has caught up.
pub async fn run(
    offload: &Arc<OffloadContext>,
    source: &ClusterSource,
    peers: &Peers,
    stop: CancellationToken,
) -> Result<()> {
    let cluster = Arc::new(ClusterContext {
        offload: offload.clone(),
        source: source.clone(),
        client: Client::new(source.client.clone(), offload.archive.system.clone()),
        fetch_permits: Semaphore::new(offload.settings.parallel_partitions.max(1)),
        throttle: source.fetch_bytes_per_second.map(Throttle::new),
    });
    let this = ClusterOffload {
        topics: FollowedTopics::new(cluster.clone()),
        cluster,
        peers,
        metadata_wanted: Arc::default(),
        replicas_changed: Arc::default(),
    };
    offload.set_warning(PLACE.into(), Some("the cluster has not answered yet"));
    if offload.settings.once {
        return this.run_once(&stop).await;
    }
    tokio::select! {
        biased;
        error = this.follow_topics() => return Err(error),
        never = this.poll_leaders() => match never {},
        never = this.sign_list() => match never {},
        result = this.run_uploaders(&stop) => result?,
    }
    if offload.store_ready.is_cancelled()
        && let Ok(Err(error)) = timeout(STOP_GRACE, peers.leave()).await
    {
        tracing::warn!(%error, "the other offloaders will wait for this one before they take over");
    }
    Ok(())
}

impl ClusterOffload<'_> {
    async fn run_once(&self, stop: &CancellationToken) -> Result<()> {
        let offload = &self.cluster.offload;
        stop.run_until_cancelled(self.look_until_all_answer()).await.transpose()?;
        tokio::select! {
            never = self.publish_gauges() => match never {},
            result = self.run_uploaders(stop) => result?,
        }
        // Even with nothing to upload, a bad store must fail the run.
        stop.run_until_cancelled(offload.store_ready.cancelled()).await;
        Ok(())
    }

    async fn look_until_all_answer(&self) -> Result<()> {
        let offload = &self.cluster.offload;
        let unseen =
            || Vec::from_iter(self.topics.replicas().into_iter().filter(|it| !it.has_view()));
        let mut problems = Vec::new();
        for failures in 1..=LOOKS_WITH_ONCE {
            problems = self.topics.refresh(false).await?;
            let looks = observe::by_leader(&unseen()).into_iter();
            join_all(looks.map(|(leader, led)| self.look(leader, led, Depth::LogStarts))).await;
            if unseen()
                .iter()
                .all(|it| it.look_failure().is_some_and(|it| it.kind() != ErrorKind::Unavailable))
            {
                break;
            }
            self.cluster.client.back_off(failures).await;
        }
        offload.set_warning(PLACE.into(), None::<Error>);
        problems
            .extend(unseen().iter().filter_map(|it| Some(it.look_failure()?.at(&it.shared.id))));
        // Success would tell the user that the topics they have named are safe to delete.
        if let Some(named) =
            offload.settings.topics.include.as_ref().filter(|_| problems.is_empty())
            && self.topics.replicas().is_empty()
        {
            let named = Vec::from_iter(named.patterns()).join(", ");
            let error = Error::refused(format_args!("no topic to archive matches {named}"));
            problems
                .push(error.remedy("check the name, and that the login may describe the topic"));
        }
        problems.into_iter().for_each(|error| offload.report(error));
        Ok(())
    }

    /// Returns only for an error in the settings. Any other may pass, and is shown until it does.
    async fn follow_topics(&self) -> Error {
        let ClusterContext { offload, source, .. } = &*self.cluster;
        let rescan_interval = offload.settings.rescan_interval;
        let mut configs_due_at = Instant::now();
        loop {
            let began = Instant::now();
            let all_configs = began >= configs_due_at;
            let problem = match self.topics.refresh(all_configs).await {
                Ok(problems) => {
                    if all_configs {
                        configs_due_at = began + rescan_interval;
                        self.warn_of_retention();
                    }
                    self.replicas_changed.notify_waiters();
                    problems.into_iter().next()
                }
                Err(error) if error.kind() == ErrorKind::Usage => return error,
                Err(error) => {
                    self.metadata_wanted.notify_one();
                    Some(error.at("cannot see the cluster"))
                }
            };
            if offload.set_warning(PLACE.into(), problem.as_ref())
                && let Some(error) = problem
            {
                tracing::warn!(%error, "will try again");
            }
            sleep(source.poll_interval).await;
            let pause = (source.poll_interval * POLLS_FOR_METADATA).min(rescan_interval);
            let _ = timeout(
                pause.saturating_sub(source.poll_interval),
                self.metadata_wanted.notified(),
            )
            .await;
        }
    }

    fn warn_of_retention(&self) {
        let replicas = self.topics.replicas();
        let chosen = replicas
            .iter()
            .filter(|it| self.cluster.offload.settings.topics.chooses(&it.partition.0));
        let risks =
            Vec::from_iter(chosen.filter_map(|it| Some((&it.partition.0, it.retention_risk()?))));
        metrics::gauge!("frostline_short_retention_partitions").set(risks.len() as f64);
        let first = risks.first().map(|(topic, risk)| format!("{topic}: {risk}"));
        if self.cluster.offload.set_warning("retention".into(), first.as_ref())
            && let Some(first) = first
        {
            tracing::warn!(partitions = risks.len(), "{first}");
        }
    }

    /// Each leader has a task of its own, so that a silent one holds up no other.
    async fn poll_leaders(&self) -> Infallible {
        let ClusterContext { offload, source, .. } = &*self.cluster;
        let mut looks = BTreeMap::<NodeId, AbortOnDropHandle<()>>::new();
        let mut log_starts_due_at = BTreeMap::new();
        loop {
            looks.retain(|_, look| !look.is_finished());
            let replicas = self.topics.replicas();
            for (leader, led) in observe::by_leader(&replicas) {
                looks.entry(leader).or_insert_with(|| {
                    let mut depth = Depth::HighWatermarks;
                    if log_starts_due_at.get(&leader).is_none_or(|&at| at <= Instant::now()) {
                        log_starts_due_at
                            .insert(leader, Instant::now() + offload.settings.rescan_interval);
                        depth = Depth::LogStarts;
                    }
                    AbortOnDropHandle::new(tokio::spawn(self.look(leader, led, depth)))
                });
            }
            self.publish_gauges_of(&replicas);
            match replicas.is_empty() {
                true => drop(timeout(source.poll_interval, self.replicas_changed.notified()).await),
                false => sleep(source.poll_interval).await,
            }
        }
    }

    fn look(
        &self,
        leader: NodeId,
        led: Vec<Led>,
        depth: Depth,
    ) -> impl Future<Output = ()> + use<> {
        let cluster = self.cluster.clone();
        let metadata_wanted = self.metadata_wanted.clone();
        let replicas_changed = self.replicas_changed.clone();
        async move {
            let results = observe::look(&cluster, leader, &led, depth).await;
            replicas_changed.notify_waiters();
            for ((replica, _), mut result) in led.iter().zip(results) {
                if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable) {
                    metadata_wanted.notify_one();
                }
                // A denied fetch is not tried again at each poll.
                let denial = replica
                    .look_failure()
                    .filter(|it| it.kind() == ErrorKind::Refused && depth != Depth::LogStarts);
                if result.is_ok()
                    && let Some(offset) = offset_to_sample(replica)
                {
                    result = match denial {
                        Some(denial) => Err(denial),
                        None => sample(replica, offset).await,
                    };
                }
                replica.note_look(result);
            }
        }
    }

    async fn publish_gauges(&self) -> Infallible {
        loop {
            self.publish_gauges_of(&self.topics.replicas());
            sleep(Duration::from_secs(1)).await;
        }
    }

    fn publish_gauges_of(&self, replicas: &[Arc<RemoteReplica>]) {
        let each = Vec::from_iter(replicas.iter().map(|replica| replica.gauges()));
        gauges::publish(&self.cluster.offload, PLACE, &each);
    }

    /// Signs the list of offloaders at the start, and then only while there is work to share.
    async fn sign_list(&self) -> Infallible {
        let ClusterContext { offload, source, .. } = &*self.cluster;
        offload.store_ready.cancelled().await;
        let mut signed_with_bytes = None;
        loop {
            let read_bytes = lock(&offload.progress).read_bytes;
            let replicas = self.topics.replicas();
            let has_work = self.peers.take_consulted()
                || replicas.iter().any(|it| it.gauges().waiting_since.is_some());
            if !has_work && signed_with_bytes == Some(read_bytes) {
                sleep(source.poll_interval).await;
                continue;
            }
            let is_failing = |it: &Arc<RemoteReplica>| {
                it.look_failure().is_some() || lock(&it.shared.failure).is_some()
            };
            let is_working = signed_with_bytes.is_some_and(|bytes| bytes < read_bytes)
                && !replicas.iter().any(is_failing);
            match self.peers.sign(is_working).await {
                Ok(()) => signed_with_bytes = Some(read_bytes),
                Err(error) => tracing::debug!(%error, "cannot sign the list of offloaders"),
            }
            sleep(self.peers.signing_interval().max(source.poll_interval)).await;
        }
    }

    async fn run_uploaders(&self, stop: &CancellationToken) -> Result<()> {
        let ClusterContext { offload, source, .. } = &*self.cluster;
        let mut uploaders = JoinSet::new();
        loop {
            for replica in self.topics.take_startable() {
                let uploader =
                    Uploader::new(offload.clone(), replica.clone(), self.peers.name.clone());
                uploaders.spawn_on(uploader.run(stop.clone()).map(|()| replica), &background());
            }
            let is_ending = offload.settings.once || stop.is_cancelled();
            if is_ending && uploaders.is_empty() {
                return Ok(());
            }
            tokio::select! {
                biased;
                Some(ended) = uploaders.join_next() => {
                    let replica = ended?;
                    if replica.is_declined() {
                        offload.unfollow(&*replica);
                    }
                }
                _ = stop.run_until_cancelled(timeout(source.poll_interval, self.replicas_changed.notified())), if !is_ending => {}
            }
        }
    }
}

/// The first pending offset, if nothing shows yet how large the partition's records are.
fn offset_to_sample(replica: &RemoteReplica) -> Option<Offset> {
    let state = replica.state();
    let offsets = &state.last_seen.as_ref()?.offsets;
    let first = state.manifest.next_offset.max(offsets.start);
    (state.offset_bytes().is_none() && state.manifest.revision > 0 && first < offsets.end)
        .then_some(first)
}

async fn sample(replica: &Arc<RemoteReplica>, offset: Offset) -> Result<()> {
    let view = replica.shared.view();
    let Some(log) = view.segments.first() else { return Ok(()) };
    let bytes = Fetcher::new(replica.clone(), log)?.sample(offset).await?;
    replica.update(|state| state.sampled_offset_bytes = Some(bytes));
    Ok(())
}

//! One partition of a cluster, as an uploader sees it.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use async_trait::async_trait;

use super::fetch::FetchReader;
use super::state::{Placement, RemoteState};
use super::{ClusterContext, OffloadPace, RetentionRisk, observe};
use crate::archive::{Manifest, PartitionId};
use crate::base::{Error, Result, Timestamp, lock};
use crate::client::{ClusterDescription, TopicPartition};
use crate::format::Offset;
use crate::offload::gauges::ReplicaGauges;
use crate::offload::plan::{SegmentKey, SourceSegment, View};
use crate::offload::replica::{ReadRequest, Replica, SegmentReader, SharedState};

/// An election makes a look fail for a moment, which is no problem to report.
const REPORT_FAILURE_AFTER: Duration = Duration::from_secs(5);

pub struct RemoteReplica {
    pub shared: SharedState,
    pub partition: TopicPartition,
    pub cluster: Arc<ClusterContext>,
    cluster_id: String,
    this: Weak<Self>,
    state: Mutex<RemoteState>,
    gauges: Mutex<ReplicaGauges>,
    /// Why the last look at the log failed, and since when looks have.
    look_failure: Mutex<Option<(Error, Timestamp)>>,
    declined: AtomicBool,
}

impl RemoteReplica {
    pub fn new(cluster: Arc<ClusterContext>, cluster_id: String, id: PartitionId) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            partition: (id.topic.clone(), id.index),
            // No broker tells when a topic was created. This still orders the topics of one name.
            shared: SharedState::new(id, cluster.now()),
            cluster,
            cluster_id,
            this: this.clone(),
            state: Mutex::default(),
            gauges: Mutex::default(),
            look_failure: Mutex::default(),
            declined: AtomicBool::new(false),
        })
    }

    pub fn state(&self) -> MutexGuard<'_, RemoteState> {
        lock(&self.state)
    }

    /// Changes the state, and publishes the view and the gauges that follow from it.
    pub fn update<T>(&self, change: impl FnOnce(&mut RemoteState) -> T) -> T {
        let state = &mut *self.state();
        let result = change(state);
        if let Some(view) = state.view(self.cluster.now()) {
            let gauges = &mut *lock(&self.gauges);
            gauges.note_backlog(&view, &state.manifest);
            gauges.count_losses(&state.manifest);
            self.shared.publish(view);
        }
        result
    }

    /// Takes the partition's leader and replicas from `cluster`, if that has this very topic.
    pub fn place(&self, cluster: &ClusterDescription) -> Result<()> {
        let (name, index) = &self.partition;
        let topic =
            cluster.topics.get(name).map(Result::as_ref).transpose().map_err(Error::clone)?;
        let topic = topic.filter(|topic| topic.id == Some(self.shared.id.topic_id));
        let topic =
            topic.ok_or_else(|| Error::unavailable("the cluster no longer has this topic"))?;
        let leader = cluster
            .leader(&self.partition)
            .ok_or_else(|| Error::unavailable("it has no leader"))?;
        let rack = self.cluster.source.rack.as_ref();
        let in_sync = topic.in_sync.get(index).map_or(&[][..], Vec::as_slice);
        let placement = Placement::new(leader, in_sync, |node| {
            rack.is_some() && cluster.racks.get(&node) == rack
        });
        self.update(|state| state.place(placement));
        Ok(())
    }

    pub fn note_look(&self, result: Result<()>) {
        let failure = &mut *lock(&self.look_failure);
        let since = failure.as_ref().map_or_else(|| self.cluster.now(), |&(_, since)| since);
        *failure = result.err().map(|error| (error, since));
    }

    pub fn look_failure(&self) -> Option<Error> {
        lock(&self.look_failure).as_ref().map(|(error, _)| error.clone())
    }

    pub fn has_view(&self) -> bool {
        self.shared.view().is_current
    }

    pub fn is_declined(&self) -> bool {
        self.declined.load(Relaxed)
    }

    pub fn retention_risk(&self) -> Option<RetentionRisk> {
        let settings = &self.cluster.offload.settings;
        let state = self.state();
        if state.manifest.has_sidecar() {
            return None;
        }
        let pace = OffloadPace {
            longest_wait: settings.longest_wait(),
            segment_size: self.cluster.source.segment_size,
            bytes_per_second: state.bytes_per_second(self.cluster.now()).unwrap_or(0.0),
        };
        RetentionRisk::of(&state.cleanup?, &settings.policies.of(&self.partition.0), pace)
    }

    fn to_arc(&self) -> Result<Arc<Self>> {
        self.this.upgrade().ok_or_else(|| Error::internal("a replica is used while it is dropped"))
    }
}

#[async_trait]
impl Replica for RemoteReplica {
    fn shared(&self) -> &SharedState {
        &self.shared
    }

    fn log_dir(&self) -> Option<&Path> {
        None
    }

    fn cluster_id(&self) -> Result<Option<String>> {
        Ok(Some(self.cluster_id.clone()))
    }

    fn gauges(&self) -> ReplicaGauges {
        *lock(&self.gauges)
    }

    fn manifest(&self) -> Arc<Manifest> {
        self.state().manifest.clone()
    }

    fn set_manifest(&self, manifest: &Arc<Manifest>) -> Result<()> {
        self.update(|state| state.manifest = manifest.clone());
        Ok(())
    }

    async fn refresh(&self) -> Result<()> {
        let topics = [self.partition.0.clone()];
        self.place(&self.cluster.client.describe(Some(&topics)).await?)?;
        let this = self.to_arc()?;
        for (leader, replicas) in observe::by_leader([&this]) {
            observe::look(&self.cluster, leader, &replicas, observe::Depth::LogStarts)
                .await
                .into_iter()
                .collect::<Result<()>>()?;
        }
        Ok(())
    }

    fn decline(&self) -> Result<()> {
        self.declined.store(true, Relaxed);
        Ok(())
    }

    /// What the brokers have deleted since the first look is a gap.
    fn new_archive_start(&self, view: &View) -> Result<Offset> {
        Ok(view.first_seen_log_start)
    }

    fn read(&self, request: ReadRequest<'_>) -> Result<Box<dyn SegmentReader>> {
        Ok(Box::new(FetchReader::start(self.to_arc()?, request)?))
    }

    fn describe(&self, source: &SourceSegment) -> String {
        match source.key {
            SegmentKey::Broker(node, _) => format!("{} on broker {node}", self.shared.id),
            SegmentKey::File(_) => self.shared.id.to_string(),
        }
    }

    fn problems(&self) -> Vec<String> {
        let failure = lock(&self.look_failure).clone();
        let failure =
            failure.filter(|&(_, since)| self.cluster.now().since(since) >= REPORT_FAILURE_AFTER);
        let unseen = || {
            (!self.has_view()).then(|| "its leader has not shown yet what is committed".to_owned())
        };
        let failure = failure.map(|(error, _)| error.to_string()).or_else(unseen);
        failure.into_iter().chain(self.retention_risk().map(|risk| risk.to_string())).collect()
    }

    fn cleaned_to(&self) -> Result<Option<Offset>> {
        Ok(Some(self.state().holes_below))
    }

    fn note_pending_since(&self, time: Timestamp) {
        // The records may be much newer, and should not be called overdue.
        let time = time.max(self.cluster.now() - self.cluster.offload.settings.max_lag);
        self.update(|state| {
            if state.was_pending_at_first_look() {
                state.committed.backdate(time);
            }
        });
    }

    fn keeps_tombstones_from(&self, offset: Offset) -> bool {
        self.state().keeps_tombstones_from(offset, self.cluster.now())
    }
}

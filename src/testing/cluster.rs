//! Three brokers around one `ModelBroker`'s partition, on a network in memory. They answer what
//! Frostline's own client asks.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use async_trait::async_trait;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::delete_records_response::*;
use kafka_protocol::messages::describe_configs_response::*;
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::list_offsets_response::*;
use kafka_protocol::messages::metadata_response::*;
use kafka_protocol::messages::offset_fetch_response::*;
use kafka_protocol::messages::offset_for_leader_epoch_response::*;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsResponse, DeleteRecordsRequest, DescribeAclsResponse,
    DescribeLogDirsResponse, FetchRequest, FetchResponse, FindCoordinatorResponse,
    ListGroupsResponse, ListOffsetsRequest, OffsetFetchRequest, OffsetForLeaderEpochRequest,
};
use tokio::time::{Instant, sleep};

use super::broker::ModelReplica;
use super::upstream::{ModelBroker, ModelBrokerLog};
use crate::base::{MemoryBudget, Result, System, lock};
use crate::client::{self, Client, Leader, Network, NodeId};
use crate::format::{LeaderEpoch, Offset};
use crate::offload::{ClusterSource, Settings};
use crate::protocol::{Address, ByteStream, Connection, Reply, Request, text};

pub const CLUSTER_ID: &str = "model-cluster";
/// Broker N listens on this port plus N.
const FIRST_PORT: u16 = 9000;

/// Runs before each request is answered. Returns how long the reply takes, or `None` to close the
/// connection in place of a reply.
pub type Hook =
    Box<dyn FnMut(ApiKey, &mut ClusterState, &mut ModelBrokerLog) -> Option<Duration> + Send>;

#[derive(Clone, Copy)]
pub struct SeenFetch {
    pub node: NodeId,
    pub is_to_leader: bool,
    pub at: Instant,
    /// Of the records in its response.
    pub bytes: usize,
}

/// What a test changes directly, beside the log itself.
pub struct ClusterState {
    pub id: &'static str,
    pub leader: Leader,
    /// The leader's epoch history.
    pub epochs: Vec<(i32, Offset)>,
    pub configs: BTreeMap<&'static str, &'static str>,
    /// Each group's offset.
    pub groups: BTreeMap<&'static str, i64>,
    /// The broker that lists the groups, and the one that gives their offsets.
    pub coordinators: [NodeId; 2],
    /// The offset of each DeleteRecords that the leader has carried out.
    pub deletions: Vec<Offset>,
    /// The in-sync replicas. Broker N is in the rack named N.
    pub in_sync: Vec<NodeId>,
    /// The logs of followers. Any other broker has the leader's.
    pub followers: BTreeMap<NodeId, ModelBrokerLog>,
    /// The most bytes in a fetch's response, unless its first batch is larger.
    pub max_fetch_bytes: i32,
    /// How long each of the next fetches is throttled for, from the last entry back.
    pub throttles: Vec<i32>,
    pub fetches: Vec<SeenFetch>,
    pub hook: Option<Hook>,
}

#[derive(Clone)]
pub struct ModelCluster {
    pub broker: ModelBroker,
    state: Arc<Mutex<ClusterState>>,
}

impl ModelCluster {
    pub fn new(broker: ModelBroker) -> Self {
        let state = ClusterState {
            id: CLUSTER_ID,
            leader: Leader { node: NodeId(0), epoch: LeaderEpoch(0) },
            epochs: vec![(0, Offset::ZERO)],
            configs: [("cleanup.policy", "delete")].into(),
            groups: BTreeMap::new(),
            coordinators: [NodeId(0); 2],
            deletions: Vec::new(),
            in_sync: (0..3).map(NodeId).collect(),
            followers: BTreeMap::new(),
            max_fetch_bytes: i32::MAX,
            throttles: Vec::new(),
            fetches: Vec::new(),
            hook: None,
        };
        Self { broker, state: Arc::new(Mutex::new(state)) }
    }

    pub fn state(&self) -> MutexGuard<'_, ClusterState> {
        lock(&self.state)
    }

    pub fn client(&self, system: System) -> Arc<Client> {
        Arc::new(Client::new(self.client_settings(), system))
    }

    /// Settings with small parts and segments, for an offloader that reads this cluster.
    pub fn offload_settings(&self) -> Settings {
        let source = ClusterSource {
            segment_size: 1000,
            poll_interval: Duration::from_millis(500),
            ..ClusterSource::new(self.client_settings())
        };
        let sidecars = ModelReplica::new().sidecar_settings();
        Settings { log_dirs: Vec::new(), cluster: Some(source), uses_data_dir: false, ..sidecars }
    }

    fn client_settings(&self) -> client::Settings {
        client::Settings {
            bootstrap: vec![Address { host: "model".into(), port: FIRST_PORT }],
            network: Arc::new(self.clone()),
            credentials: None,
            logs_in_only_on_loopback: false,
        }
    }

    async fn serve(self, node: NodeId, mut connection: Connection) -> Result<()> {
        let memory = MemoryBudget::new(1 << 20);
        while connection.has_more().await {
            let len = connection.read_length().await?;
            let request = Request::parse(connection.read_body(len, len, &memory).await?.bytes)?;
            let (delay, reply) = {
                let state = &mut *self.state();
                let log = &mut *self.broker.log();
                let mut hook = state.hook.take();
                let delay = hook
                    .as_mut()
                    .map_or(Some(Duration::ZERO), |hook| hook(request.api, state, log));
                state.hook = hook;
                (delay, state.answer(node, log, &request).unwrap())
            };
            let Some(delay) = delay else { break };
            if !delay.is_zero() {
                sleep(delay).await;
            }
            connection.write(reply.pieces, None).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Network for ModelCluster {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn ByteStream>> {
        let (client_end, broker_end) = tokio::io::duplex(1 << 16);
        let connection = Connection::new(Box::new(broker_end), Duration::from_secs(30));
        tokio::spawn(self.clone().serve(NodeId((address.port - FIRST_PORT).into()), connection));
        Ok(Box::new(client_end))
    }
}

impl ClusterState {
    fn answer(
        &mut self,
        node: NodeId,
        log: &mut ModelBrokerLog,
        request: &Request,
    ) -> Result<Reply> {
        match request.api {
            ApiKey::ApiVersions => {
                let apis =
                    (0..60).map(|key| ApiVersion::default().with_api_key(key).with_max_version(13));
                request.reply(&ApiVersionsResponse::default().with_api_keys(apis.collect()))
            }
            ApiKey::Metadata => request.reply(&self.metadata(log)),
            ApiKey::DescribeConfigs => request.reply(&self.configs(log)),
            ApiKey::Fetch => request.reply(&self.fetch(node, log, request.body()?)),
            ApiKey::ListOffsets => request.reply(&self.list_offsets(node, log, request.body()?)),
            ApiKey::OffsetForLeaderEpoch => {
                request.reply(&self.epoch_ends(node, log, request.body()?))
            }
            ApiKey::DeleteRecords => {
                request.reply(&self.delete_records(node, log, request.body()?))
            }
            ApiKey::DescribeLogDirs => request.reply(&DescribeLogDirsResponse::default()),
            ApiKey::DescribeAcls => request.reply(&DescribeAclsResponse::default()),
            ApiKey::ListGroups => {
                let own = self.groups.keys().filter(|_| node == self.coordinators[0]);
                let groups =
                    own.map(|name| ListedGroup::default().with_group_id(text(name).into()));
                request.reply(&ListGroupsResponse::default().with_groups(groups.collect()))
            }
            ApiKey::FindCoordinator => {
                let found = Coordinator::default().with_node_id(self.coordinators[1].0.into());
                request.reply(&FindCoordinatorResponse::default().with_coordinators(vec![found]))
            }
            ApiKey::OffsetFetch => request.reply(&self.group_offsets(node, log, request.body()?)),
            other => panic!("the model does not answer {other:?}"),
        }
    }

    fn leader_error(&self, node: NodeId, epoch: i32) -> i16 {
        match self.leader {
            leader if leader.node != node => ResponseError::NotLeaderOrFollower.code(),
            leader if leader.epoch.0 != epoch => ResponseError::FencedLeaderEpoch.code(),
            _ => 0,
        }
    }

    fn metadata(&self, log: &ModelBrokerLog) -> MetadataResponse {
        let brokers = (0..3).map(|id| {
            let broker = MetadataResponseBroker::default().with_node_id(id.into());
            broker
                .with_rack(Some(text(id)))
                .with_host(text("model"))
                .with_port(i32::from(FIRST_PORT) + id)
        });
        let partition = MetadataResponsePartition::default()
            .with_leader_id(self.leader.node.0.into())
            .with_leader_epoch(self.leader.epoch.0)
            .with_isr_nodes(self.in_sync.iter().map(|node| node.0.into()).collect())
            .with_replica_nodes((0..3).map(Into::into).collect());
        let topic = MetadataResponseTopic::default()
            .with_name(Some(text(&log.id.topic).into()))
            .with_topic_id(log.id.topic_id.0)
            .with_partitions(vec![partition]);
        MetadataResponse::default()
            .with_cluster_id(Some(text(self.id)))
            .with_brokers(brokers.collect())
            .with_topics(vec![topic])
    }

    fn configs(&self, log: &ModelBrokerLog) -> DescribeConfigsResponse {
        let configs = self.configs.iter().map(|(name, value)| {
            let config = DescribeConfigsResourceResult::default().with_config_source(1);
            config.with_name(text(name)).with_value(Some(text(value)))
        });
        let result = DescribeConfigsResult::default().with_resource_name(text(&log.id.topic));
        DescribeConfigsResponse::default()
            .with_results(vec![result.with_configs(configs.collect())])
    }

    fn fetch(
        &mut self,
        node: NodeId,
        log: &ModelBrokerLog,
        mut request: FetchRequest,
    ) -> FetchResponse {
        let seen = SeenFetch {
            node,
            is_to_leader: node == self.leader.node,
            at: Instant::now(),
            bytes: 0,
        };
        if let Some(millis) = self.throttles.pop() {
            self.fetches.push(seen);
            return FetchResponse::default().with_throttle_time_ms(millis);
        }
        request.max_bytes = request.max_bytes.min(self.max_fetch_bytes);
        let log = self.followers.get(&node).filter(|_| node != self.leader.node).unwrap_or(log);
        let asked = &request.topics[0].partitions[0];
        let mut answer = match self.leader_error(self.leader.node, asked.current_leader_epoch) {
            0 => log.fetch(&request),
            code => PartitionData::default().with_error_code(code),
        };
        // Before Kafka 4.0, the cleaner can leave nothing of a log's last batches.
        let wanted = Offset(asked.fetch_offset)..log.high_watermark;
        if !log
            .batches
            .iter()
            .any(|it| it.header.next_offset() > wanted.start && it.header.base_offset < wanted.end)
        {
            answer.records = None;
        }
        self.fetches
            .push(SeenFetch { bytes: answer.records.as_ref().map_or(0, |it| it.len()), ..seen });
        let topic = FetchableTopicResponse::default().with_topic_id(request.topics[0].topic_id);
        FetchResponse::default().with_responses(vec![topic.with_partitions(vec![answer])])
    }

    fn list_offsets(
        &self,
        node: NodeId,
        log: &ModelBrokerLog,
        request: ListOffsetsRequest,
    ) -> ListOffsetsResponse {
        let asked = &request.topics[0].partitions[0];
        let records =
            log.batches.iter().flat_map(|batch| batch.records().unwrap()).map(Result::unwrap);
        let mut committed =
            records.filter(|it| (log.start..log.high_watermark).contains(&it.offset));
        let (offset, time) = match asked.timestamp {
            -2 => (log.start.0, -1),
            -1 if request.isolation_level == 1 => (log.last_stable_offset().0, -1),
            -1 => (log.high_watermark.0, -1),
            time => committed
                .find(|it| it.timestamp.0 >= time)
                .map_or((-1, -1), |it| (it.offset.0, it.timestamp.0)),
        };
        let answer = ListOffsetsPartitionResponse::default()
            .with_error_code(self.leader_error(node, asked.current_leader_epoch))
            .with_offset(offset)
            .with_timestamp(time);
        let topic = ListOffsetsTopicResponse::default().with_name(request.topics[0].name.clone());
        ListOffsetsResponse::default().with_topics(vec![topic.with_partitions(vec![answer])])
    }

    fn epoch_ends(
        &self,
        node: NodeId,
        log: &ModelBrokerLog,
        request: OffsetForLeaderEpochRequest,
    ) -> OffsetForLeaderEpochResponse {
        let end_of = |wanted| {
            let later = self.epochs.iter().find(|&&(epoch, _)| epoch > wanted);
            let nearest = self.epochs.iter().rfind(|&&(epoch, _)| epoch <= wanted);
            match (nearest.map(|it| it.0), later) {
                (nearest, Some(&(_, start))) => (nearest.unwrap_or(wanted), start.0),
                (Some(latest), None) if latest == wanted => (wanted, log.end().0),
                _ => (-1, -1),
            }
        };
        let topics = request.topics.into_iter().map(|topic| {
            let answers = topic.partitions.iter().map(|asked| {
                let (epoch, end) = end_of(asked.leader_epoch);
                let code = self.leader_error(node, asked.current_leader_epoch);
                EpochEndOffset::default()
                    .with_error_code(code)
                    .with_leader_epoch(epoch)
                    .with_end_offset(end)
            });
            OffsetForLeaderTopicResult::default()
                .with_partitions(answers.collect())
                .with_topic(topic.topic)
        });
        OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
    }

    fn delete_records(
        &mut self,
        node: NodeId,
        log: &mut ModelBrokerLog,
        request: DeleteRecordsRequest,
    ) -> DeleteRecordsResponse {
        let before = Offset(request.topics[0].partitions[0].offset);
        let code = match self.leader_error(node, self.leader.epoch.0) {
            0 if before > log.high_watermark => ResponseError::OffsetOutOfRange.code(),
            code => code,
        };
        if code == 0 && before > log.start {
            log.delete_before(before.0);
            self.deletions.push(before);
        }
        let answer = DeleteRecordsPartitionResult::default().with_error_code(code);
        let topic = DeleteRecordsTopicResult::default().with_name(request.topics[0].name.clone());
        DeleteRecordsResponse::default().with_topics(vec![topic.with_partitions(vec![answer])])
    }

    fn group_offsets(
        &self,
        node: NodeId,
        log: &ModelBrokerLog,
        request: OffsetFetchRequest,
    ) -> OffsetFetchResponse {
        let groups = request.groups.into_iter().map(|group| {
            let offset = self.groups[group.group_id.as_str()];
            let topic = OffsetFetchResponseTopics::default()
                .with_name(text(&log.id.topic).into())
                .with_partitions(vec![
                    OffsetFetchResponsePartitions::default().with_committed_offset(offset),
                ]);
            let answer = OffsetFetchResponseGroup::default().with_group_id(group.group_id);
            match node == self.coordinators[1] {
                true => answer.with_topics(vec![topic]),
                false => answer.with_error_code(ResponseError::NotCoordinator.code()),
            }
        });
        OffsetFetchResponse::default().with_groups(groups.collect())
    }
}

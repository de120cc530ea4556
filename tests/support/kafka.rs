//! Stock Apache Kafka brokers, and its own tools.

use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use base64::prelude::*;
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, CreateTopicsRequest, ElectLeadersRequest,
};
use tempfile::TempDir;

use super::process::{Process, free_ports, wait_for, wait_until};
use super::wire::{Client, LATEST, text};
use super::zookeeper::{ZooKeeper, old_java};

/// Where `scripts/tools.sh` installs.
pub fn tools_dir() -> PathBuf {
    std::env::var_os("FROSTLINE_TOOLS")
        .map_or(Path::new(env!("CARGO_MANIFEST_DIR")).join(".cache"), PathBuf::from)
}

pub fn java(class: &str) -> Command {
    let tools = tools_dir();
    assert!(
        tools.join("kafka/classes").is_dir(),
        "Kafka is not installed; run the tests with scripts/test"
    );
    let mut command = Command::new("java");
    // These start faster, and leave the cores to the processes under test.
    command.args(["-Xmx768m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]);
    command.arg(format!("-XX:SharedArchiveFile={}/kafka/classes.jsa", tools.display()));
    // A JVM that cannot use that archive starts without it, and must not say so in its output.
    command.args(["-Xlog:cds*=off", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp"]);
    // The archive is valid only if the class path begins with the libraries.
    command.arg(format!("{0}/kafka/libs/*:{0}/kafka/classes", tools.display())).arg(class);
    command
}

/// Runs one of Kafka's tools. Arguments are split at spaces.
#[track_caller]
pub fn tool(class: &str, arguments: &str) -> String {
    Process::spawn(java(&format!("org.apache.kafka.tools.{class}")).args(arguments.split(' ')))
        .finish()
}

/// Which Kafka to run. `scripts/test --long` installs the older ones.
#[derive(Clone, Copy, PartialEq)]
pub enum Release {
    Current,
    Kraft(&'static str),
    ZooKeeper(&'static str),
}

impl Release {
    fn java(self, class: &str) -> Command {
        match self {
            Self::Current => java(class),
            Self::Kraft(version) | Self::ZooKeeper(version) => old_java(version, class),
        }
    }
}

pub struct Kafka {
    release: Release,
    pub cluster_id: String,
    first_port: u16,
    brokers: Vec<Option<Process>>,
    zookeeper: Option<ZooKeeper>,
    /// Dropped after the brokers, whose logs would otherwise end with complaints that it has gone.
    dir: TempDir,
}

impl Kafka {
    pub fn start(brokers: usize) -> Self {
        Self::start_with(brokers, |_| String::new())
    }

    /// `settings` is given a spare port, and returns broker properties that override the defaults.
    /// In those, `{id}` stands for the broker's id.
    pub fn start_with(brokers: usize, settings: impl Fn(u16) -> String) -> Self {
        Self::start_release(Release::Current, brokers, settings)
    }

    pub fn start_release(
        release: Release,
        brokers: usize,
        settings: impl Fn(u16) -> String,
    ) -> Self {
        Self::start_as(
            &BASE64_URL_SAFE_NO_PAD.encode(format!("test{:012x}", rand::random::<u32>())),
            release,
            brokers,
            settings,
        )
    }

    /// Under ZooKeeper, the cluster chooses another id.
    pub fn start_as(
        cluster_id: &str,
        release: Release,
        brokers: usize,
        settings: impl Fn(u16) -> String,
    ) -> Self {
        let first_port = free_ports(3 * brokers as u16);
        let mut kafka = Self {
            dir: tempfile::tempdir().unwrap(),
            release,
            cluster_id: cluster_id.to_owned(),
            zookeeper: matches!(release, Release::ZooKeeper(_)).then(ZooKeeper::start),
            first_port,
            brokers: (0..brokers).map(|_| None).collect(),
        };
        let voters: Vec<_> =
            kafka.ids().map(|id| format!("{id}@127.0.0.1:{}", kafka.port(id) + 1)).collect();
        let formats = kafka.ids().filter_map(|id| {
            let port = kafka.port(id);
            let log_dir = kafka.log_dir(id);
            let quorum = match &kafka.zookeeper {
                Some(zookeeper) => format!("broker.id={id}\nzookeeper.connect=127.0.0.1:{}", zookeeper.port),
                None => format!(
                    "process.roles=broker,controller\nnode.id={id}\ncontroller.quorum.voters={}\n\
                     controller.listener.names=CONTROLLER",
                    voters.join(",")
                ),
            };
            let config = format!(
                "{quorum}\nlisteners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{}\n\
                 listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL\n\
                 log.dirs={}\n\
                 offsets.topic.replication.factor={brokers}\noffsets.topic.num.partitions=1\n\
                 transaction.state.log.replication.factor={brokers}\ntransaction.state.log.min.isr=1\n\
                 transaction.state.log.num.partitions=1\ngroup.initial.rebalance.delay.ms=0\n\
                 share.coordinator.state.topic.replication.factor={brokers}\nshare.coordinator.state.topic.min.isr=1\n\
                 share.coordinator.state.topic.num.partitions=1\n\
                 log.initial.task.delay.ms=100\nlog.retention.check.interval.ms=500\n\
                 log.segment.delete.delay.ms=1000\nlog.cleaner.dedupe.buffer.size=2097152\n\
                 replica.high.watermark.checkpoint.interval.ms=200\nauto.leader.rebalance.enable=false\n\
                 auto.create.topics.enable=false\n{}\n",
                port + 1,
                log_dir.display(),
                settings(port + 2).replace("{id}", &id.to_string()),
            );
            std::fs::write(kafka.config(id), config).unwrap();
            kafka.zookeeper.is_none().then(|| kafka.format(id))
        });
        formats.collect::<Vec<_>>().into_iter().for_each(|format| drop(format.finish()));
        kafka.ids().for_each(|id| kafka.launch(id));
        kafka.ids().for_each(|id| kafka.wait_for_broker(id));
        kafka
    }

    /// Adds a broker that is no controller, and that the other methods here do not know.
    pub fn join(&self, id: i32, settings: &str) -> Process {
        let first = std::fs::read_to_string(self.config(1)).unwrap();
        let own = format!(
            "process.roles=broker\nnode.id={id}\nlisteners=PLAINTEXT://127.0.0.1:{}\nlog.dirs={}",
            free_ports(1),
            self.log_dir(id).display()
        );
        std::fs::write(self.config(id), format!("{first}{own}\n{settings}")).unwrap();
        self.format(id).finish();
        let mut broker = Process::spawn(java("kafka.Kafka").arg(self.config(id)));
        broker.wait_while_alive("the broker to join", |_| {
            self.client().metadata(None).brokers.iter().any(|broker| broker.node_id.0 == id)
        });
        broker
    }

    fn format(&self, id: i32) -> Process {
        let arguments = ["format", "-t", &self.cluster_id, "-c"];
        Process::spawn(
            self.release.java("kafka.tools.StorageTool").args(arguments).arg(self.config(id)),
        )
    }

    pub fn ids(&self) -> std::ops::RangeInclusive<i32> {
        1..=self.brokers.len() as i32
    }

    pub fn port(&self, id: i32) -> u16 {
        self.first_port + 3 * (id as u16 - 1)
    }

    pub fn log_dir(&self, id: i32) -> PathBuf {
        self.dir.path().join(format!("broker-{id}"))
    }

    fn config(&self, id: i32) -> PathBuf {
        self.log_dir(id).with_extension("properties")
    }

    fn launch(&mut self, id: i32) {
        self.brokers[id as usize - 1] =
            Some(Process::spawn(self.release.java("kafka.Kafka").arg(self.config(id))));
    }

    fn wait_for_broker(&mut self, id: i32) {
        let port = self.port(id);
        let count = self.brokers.len();
        let broker = self.brokers[id as usize - 1].as_mut().unwrap();
        broker.wait_while_alive("the broker to listen", |_| {
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        wait_until("every broker to join", || {
            Client::new(port).metadata(None).brokers.len() == count
        });
    }

    pub fn restart(&mut self, id: i32) {
        // ZooKeeper refuses a broker whose earlier session has not expired yet.
        wait_until("the broker to leave", || {
            self.zookeeper.is_none()
                || self.brokers.iter().all(Option::is_none)
                || self.client().metadata(None).brokers.iter().all(|it| it.node_id.0 != id)
        });
        self.launch(id);
        self.wait_for_broker(id);
    }

    /// Starts every broker again, after all were stopped.
    pub fn restart_all(&mut self) {
        self.ids().for_each(|id| self.launch(id));
        self.ids().for_each(|id| self.wait_for_broker(id));
    }

    pub fn kill(&mut self, id: i32) {
        self.brokers[id as usize - 1] = None;
    }

    pub fn stop(&mut self, id: i32) {
        self.brokers[id as usize - 1].take().unwrap().terminate();
    }

    pub fn client(&self) -> Client {
        Client::new(
            self.port(self.ids().find(|&id| self.brokers[id as usize - 1].is_some()).unwrap()),
        )
    }

    /// A client of the broker that takes administrative requests. Under KRaft, any does.
    pub fn controller(&self) -> Client {
        let known = || Some(self.client().metadata(None).controller_id.0).filter(|id| *id > 0);
        match self.zookeeper {
            Some(_) => Client::new(self.port(wait_for("a controller", known))),
            None => self.client(),
        }
    }

    pub fn leader(&self, topic: &str, partition: i32) -> Option<i32> {
        let found = self.client().metadata(Some(topic)).topics.remove(0).partitions;
        let leader = found.iter().find(|found| found.partition_index == partition)?.leader_id.0;
        (leader > 0 && self.brokers[leader as usize - 1].is_some()).then_some(leader)
    }

    pub fn reassign(&self, topic: &str, partition: i32, replicas: Vec<BrokerId>) {
        let assigned = ReassignablePartition::default()
            .with_partition_index(partition)
            .with_replicas(Some(replicas));
        let reassignment = AlterPartitionReassignmentsRequest::default().with_topics(vec![
            ReassignableTopic::default()
                .with_name(text(topic).into())
                .with_partitions(vec![assigned]),
        ]);
        assert_eq!(
            self.controller().call(&reassignment, 0).responses[0].partitions[0].error_code,
            0
        );
    }

    /// Hands a partition to the next broker, by reordering its replicas and electing the preferred
    /// one. That is much quicker than a restart. Every broker must be running.
    pub fn move_leader(&self, topic: &str, partition: i32) {
        let old_leader = wait_for("a leader", || self.leader(topic, partition));
        let mut replicas: Vec<_> = self.ids().map(BrokerId).collect();
        replicas.rotate_left(old_leader as usize);
        let new_leader = replicas[0];
        self.reassign(topic, partition, replicas);
        let elected = TopicPartitions::default()
            .with_topic(text(topic).into())
            .with_partitions(vec![partition]);
        let election = ElectLeadersRequest::default().with_topic_partitions(Some(vec![elected]));
        let knows = |id| {
            let partitions =
                Client::new(self.port(id)).metadata(Some(topic)).topics.remove(0).partitions;
            partitions
                .iter()
                .any(|found| found.partition_index == partition && found.leader_id == new_leader)
        };
        wait_until("every broker to know the new leader", || {
            // The election is refused while the new leader is out of sync.
            self.controller().call(&election, 2);
            self.ids().all(knows)
        });
        wait_until("the new leader to answer", || {
            Client::new(self.port(new_leader.0)).list_offset(topic, partition, LATEST).is_ok()
        });
    }

    /// Segments are 1 MiB, the least that Kafka allows, unless `configs` says otherwise.
    pub fn create_topic(&self, name: &str, partitions: i32, configs: &[(&str, &str)]) {
        let all: std::collections::BTreeMap<_, _> =
            [("segment.bytes", "1048576")].iter().chain(configs).copied().collect();
        let configs = all.iter().map(|(name, value)| {
            CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
        });
        let topic = CreatableTopic::default()
            .with_name(text(name).into())
            .with_num_partitions(partitions)
            .with_replication_factor(self.brokers.len() as i16)
            .with_configs(configs.collect());
        let request =
            CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(60_000);
        assert_eq!(self.controller().call(&request, 7).topics[0].error_code, 0);
        self.offsets(name, partitions, LATEST);
        // A broker leads a partition before it has written the topic's id to its directory.
        let running = self.ids().filter(|&id| self.brokers[id as usize - 1].is_some());
        for (id, partition) in running.flat_map(|id| (0..partitions).map(move |nth| (id, nth))) {
            let file = self.log_dir(id).join(format!("{name}-{partition}/partition.metadata"));
            wait_until("the partition's metadata file", || file.exists());
        }
    }

    /// Asks each partition's leader, once it has one.
    pub fn offsets(&self, topic: &str, partitions: i32, query: i64) -> Vec<i64> {
        let ask = |partition| {
            Client::new(self.port(self.leader(topic, partition)?))
                .list_offset(topic, partition, query)
                .ok()
        };
        (0..partitions).map(|partition| wait_for("a leader", || ask(partition))).collect()
    }

    pub fn topic_id(&self, topic: &str) -> String {
        let metadata =
            std::fs::read_to_string(self.log_dir(1).join(format!("{topic}-0/partition.metadata")));
        metadata.unwrap().rsplit(' ').next().unwrap().trim().to_owned()
    }
}

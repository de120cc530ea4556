//! One seeded run: faults and cluster events, then healing.

mod processes;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Tally;
use super::checks::Checker;
use super::cluster::{Cluster, PRODUCERS};
use super::consumers::Consumers;
use super::scenario::Scenario;
use crate::archive::Change;
use crate::format::{MarkerType, Offset};
use crate::testing::batches::marker;
use crate::testing::disk::MemoryDisk;
use crate::testing::proxy::TestProxy;
use crate::testing::store::Bucket;
use crate::testing::system;
use crate::testing::upstream::{HotLog, ModelBroker};

const STEPS: usize = 60;

/// What the store is doing to every process.
#[derive(Default)]
struct StoreFaults {
    outage: AtomicBool,
    /// The proxy is told that manifests do not exist.
    vanished: AtomicBool,
    healed: AtomicBool,
    no_crashes: AtomicBool,
}

pub struct World {
    random: StdRng,
    began: Instant,
    scenario: Scenario,
    store_faults: Arc<StoreFaults>,
    cluster: Cluster,
    bucket: Bucket,
    sidecars: Vec<Option<JoinHandle<()>>>,
    maintainers: [(Arc<MemoryDisk>, Option<JoinHandle<()>>); 2],
    /// What the maintainers and the reader have met.
    events: Arc<Mutex<Tally>>,
    checker: Checker,
    consumers: Consumers,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let scenario = Scenario::draw(&mut random);
        let bucket = Bucket::default();
        let broker = ModelBroker::new();
        let proxy = Arc::new(Mutex::new(TestProxy::new(&broker, bucket.archive())));
        let journal = Arc::default();
        Self {
            random,
            began: Instant::now(),
            scenario,
            store_faults: Arc::default(),
            cluster: Cluster::new(),
            checker: Checker::new(&bucket, scenario),
            consumers: Consumers { broker, proxy, bucket: bucket.clone(), scenario, journal },
            bucket,
            sidecars: vec![None, None, None],
            maintainers: Default::default(),
            events: Arc::default(),
        }
    }

    pub async fn run(mut self) -> (Tally, u64) {
        (0..3).for_each(|broker| self.start_sidecar(broker));
        let reader = self.start_reader();
        self.restart_proxy();
        let random = StdRng::seed_from_u64(self.random.random());
        let consumer = tokio::spawn(self.consumers.clone().follow(random));
        for _ in 0..STEPS {
            self.step().await;
            self.checker.check_new_manifests(&self.cluster).await;
        }
        self.heal().await;
        self.let_consumer_finish(consumer).await;
        self.checker.tally.append(&mut self.consumers.journal().tally);
        assert!(!reader.is_finished(), "the reader met damage");
        self.checker.tally.append(&mut self.events.lock().unwrap());
        let calls = self
            .bucket
            .take_calls()
            .into_iter()
            .map(|c| format!("{} {} {:?}", c.operation, c.key, c.at - self.began));
        (self.checker.tally, crc_fast::crc64_nvme(calls.collect::<String>().as_bytes()))
    }

    /// Lets the proxy see the leader as it is now.
    fn publish(&self) {
        let leader = &self.cluster.replicas[self.cluster.leader];
        let policy = if self.scenario.compaction { "compact,delete" } else { "delete" };
        *self.consumers.broker.log() = HotLog {
            id: leader.id.clone(),
            start: leader.start(),
            high_watermark: leader.high_watermark,
            batches: leader.segments.iter().flat_map(|(_, batches)| batches).cloned().collect(),
            written: self.cluster.logs[self.cluster.leader].clone(),
            policy: self.scenario.configs_readable.then_some(policy),
        };
    }

    async fn pass(&mut self, millis: u64) {
        self.publish();
        sleep(Duration::from_millis(millis)).await;
        let now = system(self.began, 0).now();
        self.cluster.replicas.iter().for_each(|replica| replica.disk.files().clock = now);
    }

    /// Gives a sidecar the checkpoints that it needs to prove what is committed.
    async fn let_sidecar_see(&mut self, broker: usize) {
        if !self.scenario.lossless {
            return;
        }
        self.store_faults.no_crashes.store(true, Relaxed);
        for _ in 0..4 {
            self.pass(600).await;
            self.start_sidecar(broker);
            self.cluster.replicas[broker].checkpoint();
        }
        self.pass(600).await;
        self.store_faults.no_crashes.store(false, Relaxed);
    }

    async fn step(&mut self) {
        let (broker, scenario) = (self.random.random_range(0..3), self.scenario);
        let (random, cluster) = (&mut self.random, &mut self.cluster);
        for _ in 0..random.random_range(0..3) {
            cluster.produce(random, !scenario.compaction, scenario.keys);
        }
        for follower in 0..3 {
            if random.random_ratio(if cluster.in_sync.contains(&follower) { 6 } else { 1 }, 10) {
                cluster.replicate(follower, random.random_range(0..12));
            }
            if random.random_ratio(7, 10) {
                cluster.replicas[follower].checkpoint();
            }
        }
        match random.random_range(0..40) {
            0..12 => cluster.replicas[broker].roll(),
            12..15 => cluster.elect(random, false),
            15..18 => cluster.fall_behind(broker),
            // A second one can revive records that the first made it right to let go of.
            18..20 if scenario.unclean_elections && !(scenario.lossless && cluster.was_unclean) => {
                if random.random_ratio(1, 4) {
                    cluster.replace_disk(broker);
                }
                cluster.elect(random, true)
            }
            20..22 => self.store_faults.outage.store(random.random_ratio(2, 3), Relaxed),
            22 => self.store_faults.outage.store(false, Relaxed),
            23..26 => cluster.replicas[broker].purge(),
            26..28 | 36.. if scenario.compaction => {
                cluster.clean(broker, scenario.keys);
                cluster.replicas[broker].purge();
            }
            28 if scenario.recreation => {
                self.pass(1).await;
                self.cluster.recreate_topic();
                *self.checker.tally.entry("recreated").or_default() += 1;
            }
            29 if scenario.trims => {
                let end = cluster.replicas[cluster.leader].high_watermark;
                let before = Offset(random.random_range(0..=end.0));
                self.amend(Change::Trim { before });
            }
            30..32 => {
                if let Some(task) = self.sidecars[broker].take() {
                    task.abort();
                }
            }
            // Where the broker's log is to put the table right, it has to keep its start.
            32..36 if !(scenario.keys && scenario.unclean_elections) => {
                self.let_sidecar_see(broker).await;
                self.cluster.replicas[broker].delete_before(Offset::MAX);
                if self.random.random() {
                    self.cluster.replicas[broker].purge();
                }
            }
            _ => {}
        }
        let pause = self.random.random_range(1..900);
        self.pass(pause).await;
        self.trouble_consumers().await;
        self.trouble_manifests().await;
        if self.random.random_ratio(1, 3) {
            self.start_sidecar(broker);
            self.start_maintainer(broker % 2);
        }
    }

    /// An operator harms the manifest by mistake, or repairs it.
    async fn trouble_manifests(&mut self) {
        if !self.scenario.loses_manifests {
            return;
        }
        self.checker.check_new_manifests(&self.cluster).await;
        let key = self
            .bucket
            .archive()
            .partition(self.cluster.replicas[self.cluster.leader].id.clone())
            .manifest_key();
        let (choice, age) = (self.random.random_range(0..16), self.random.random_range(1..6));
        let older = self.checker.earlier_manifest(&key, age);
        let mut contents = self.bucket.contents();
        match (choice, older) {
            (0, Some(_)) => drop(contents.objects.remove(&key)),
            (1, Some(_)) => drop(contents.objects.insert(key, "{}".into())),
            (2, Some(older)) => drop(contents.objects.insert(key, older)),
            (3..7, _) => {
                drop(contents);
                self.start_repair();
            }
            _ => {}
        }
    }

    async fn trouble_consumers(&mut self) {
        match self.random.random_range(0..20) {
            0 => self.restart_proxy(),
            1..4 => self.store_faults.vanished.store(self.random.random_ratio(1, 3), Relaxed),
            7..10 if self.scenario.acceptance => self.accept_gaps(),
            4..7 if self.scenario.expires_table() => self.check_table(3).await,
            _ => {}
        }
    }

    async fn check_table(&mut self, seconds: u64) {
        let max_bytes = [1, 1 << 20][self.random.random_range(0..2)];
        let check = self.consumers.check_table(&self.cluster, max_bytes);
        // Waiting is always allowed.
        let _ = timeout(Duration::from_secs(seconds), check).await;
    }

    fn accept_gaps(&mut self) {
        let before = self.cluster.replicas[self.cluster.leader].start();
        self.amend(Change::AcceptGaps { before });
    }

    /// An operator's command, which runs beside everything else and may fail.
    fn amend(&mut self, change: Change) {
        let partition = self
            .archive(CancellationToken::new())
            .partition(self.cluster.replicas[self.cluster.leader].id.clone());
        tokio::spawn(async move {
            if let Ok(Some(mut snapshot)) = partition.find_snapshot().await {
                let _ = partition.commit(&mut snapshot, &[change]).await;
            }
        });
    }

    /// Once what is lost has been accepted, nothing may hold a consumer up.
    async fn let_consumer_finish(&mut self, consumer: JoinHandle<()>) {
        if self.scenario.expires_table() {
            self.check_table(30).await;
        }
        let end = Some((self.cluster.topic_id(), self.cluster.end()));
        for waited in 0.. {
            assert!(!consumer.is_finished(), "the consumer was misled");
            let position = self.consumers.journal().position;
            if position >= end {
                break;
            }
            assert!(waited < 900, "the consumer is stuck at {position:?}: {}", self.describe());
            if waited % 10 == 0 {
                let before = self.cluster.end();
                self.amend(Change::AcceptGaps { before });
            }
            self.pass(1000).await;
        }
        self.checker.check_new_manifests(&self.cluster).await;
        self.consumers.check(&self.cluster, &self.checker.accepted);
    }

    fn describe(&self) -> String {
        let hot = self.consumers.broker.log().clone();
        let offsets: Vec<_> = hot.batches.iter().map(|batch| batch.header.base_offset.0).collect();
        let manifest = self.consumers.manifest(&hot.id);
        format!("the broker has {offsets:?} from {}, {manifest:?}, {:?}", hot.start, self.scenario)
    }

    async fn heal(&mut self) {
        self.store_faults.healed.store(true, Relaxed);
        for producer in 1..=PRODUCERS {
            self.cluster.write(marker(producer, self.cluster.end().0, MarkerType::Commit));
        }
        [0, 1, 2, 0, 1, 2]
            .into_iter()
            .for_each(|follower| self.cluster.replicate(follower, usize::MAX));
        let mut verdict = Ok(());
        // Long enough for a silent call's deadline, a takeover and the pause after a failed mirror.
        for second in 0..900 {
            if self.scenario.loses_manifests && second % 10 == 0 {
                self.start_repair();
            }
            for broker in 0..3 {
                self.start_maintainer(broker % 2);
                self.start_sidecar(broker);
                self.cluster.replicas[broker].checkpoint();
            }
            self.pass(1000).await;
            self.checker.check_new_manifests(&self.cluster).await;
            verdict = self.checker.caught_up(&self.cluster).await;
            if verdict.is_ok() {
                break;
            }
        }
        verdict.unwrap_or_else(|lacking| {
            panic!("no progress after healing: {lacking} ({:?})", self.scenario)
        });
    }
}

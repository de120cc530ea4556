//! The run of one seed: faults and cluster events, then healing, until the archive has caught up.

mod brokers;
mod eviction;
mod processes;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::checks::Checker;
use super::cluster::{Cluster, PRODUCERS};
use super::consumers::Consumers;
use super::scenario::Scenario;
use super::{EventCounts, Variant};
use crate::archive::Change;
use crate::archive::MasterKeys;
use crate::format::{MarkerType, Offset};
use crate::testing::batches::marker;
use crate::testing::cluster::ModelCluster;
use crate::testing::disk::MemoryDisk;
use crate::testing::proxy::TestProxy;
use crate::testing::store::Bucket;
use crate::testing::system;
use crate::testing::upstream::{ModelBroker, ModelBrokerLog};

const STEPS: usize = 60;

/// Switches that affect every process's calls to the store.
#[derive(Default)]
struct StoreFaults {
    /// Every call fails.
    outage: AtomicBool,
    /// The proxy is told that manifests do not exist.
    manifests_missing: AtomicBool,
    /// No more faults are injected. This overrides `outage` and `manifests_missing`.
    healed: AtomicBool,
    /// No call makes its process crash.
    no_crashes: AtomicBool,
}

/// A maintainer's disk, which outlives its crashes, and its current run.
#[derive(Default)]
struct MaintainerHost {
    disk: Arc<MemoryDisk>,
    task: Option<JoinHandle<()>>,
}

/// The cluster, the bucket and every process of one run. Reordering the draws from `random` changes
/// what every seed means.
pub struct World {
    random: StdRng,
    began: Instant,
    scenario: Scenario,
    store_faults: Arc<StoreFaults>,
    cluster: Cluster,
    /// The cluster as the maintainers' own client sees it.
    brokers: ModelCluster,
    bucket: Bucket,
    /// By broker.
    sidecars: Vec<Option<JoinHandle<()>>>,
    maintainers: [MaintainerHost; 2],
    /// Events that the maintainers, the repairs and the stale reader count from their own tasks.
    events: Arc<Mutex<EventCounts>>,
    checker: Checker,
    consumers: Consumers,
}

impl World {
    pub fn new(seed: u64, Variant { evicts, fetches }: Variant) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let mut scenario = Scenario::draw(&mut random);
        if evicts {
            scenario = scenario.with_eviction(&mut random);
        }
        if fetches {
            scenario = scenario.with_cluster_offloaders(&mut random);
        }
        let bucket = Bucket::default();
        bucket.contents().master_keys = seed.is_multiple_of(3).then(|| MasterKeys::of(&[1]));
        let broker = ModelBroker::new();
        let proxy = Arc::new(Mutex::new(TestProxy::new(&broker, bucket.archive())));
        let observations = Arc::default();
        Self {
            random,
            began: Instant::now(),
            scenario,
            store_faults: Arc::default(),
            cluster: Cluster::new(),
            brokers: ModelCluster::new(broker.clone()),
            checker: Checker::new(&bucket, scenario),
            consumers: Consumers { broker, proxy, bucket: bucket.clone(), scenario, observations },
            bucket,
            sidecars: vec![None, None, None],
            maintainers: Default::default(),
            events: Arc::default(),
        }
    }

    /// Returns the event counts, and a digest of every call that the store saw.
    pub async fn run(mut self) -> (EventCounts, u64) {
        if self.scenario.evicts() || self.scenario.cluster_offloaders > 0 {
            self.prepare_model_cluster();
        }
        (0..3).for_each(|broker| self.start_sidecar(broker));
        let reader = self.start_stale_reader();
        self.restart_proxy();
        let random = StdRng::seed_from_u64(self.random.random());
        let consumer = tokio::spawn(self.consumers.clone().read_forever(random));
        for _ in 0..STEPS {
            self.step().await;
            self.checker.check_new_manifests(&self.cluster).await;
            self.apply_evictions().await;
        }
        self.heal().await;
        self.let_consumer_finish(consumer).await;
        self.checker.counts.append(&mut self.consumers.observations().counts);
        assert!(!reader.is_finished(), "the reader met damage");
        self.checker.counts.append(&mut self.events.lock().unwrap());
        self.count_fetches();
        let calls = self
            .bucket
            .take_calls()
            .into_iter()
            .map(|call| format!("{} {} {:?}", call.operation, call.key, call.at - self.began));
        let digest = crc_fast::crc64_nvme(calls.collect::<String>().as_bytes());
        (self.checker.counts, digest)
    }

    /// Lets the proxy and the maintainers see the leader as it is now.
    fn update_model_broker(&self) {
        self.update_model_cluster();
        *self.consumers.broker.log() = self.model_log(self.cluster.leader);
    }

    fn cleanup_policy(&self) -> &'static str {
        if self.scenario.compaction { "compact,delete" } else { "delete" }
    }

    fn model_log(&self, broker: usize) -> ModelBrokerLog {
        let replica = &self.cluster.replicas[broker];
        ModelBrokerLog {
            served: Vec::new(),
            id: replica.id.clone(),
            start: replica.start(),
            high_watermark: replica.high_watermark,
            batches: replica.segments.iter().flat_map(|(_, batches)| batches).cloned().collect(),
            written: self.cluster.logs[broker].clone(),
            policy: self.scenario.configs_readable.then_some(self.cleanup_policy()),
        }
    }

    async fn advance_time(&mut self, millis: u64) {
        self.update_model_broker();
        sleep(Duration::from_millis(millis)).await;
        self.apply_evictions().await;
        let now = system(self.began, 0).now();
        self.cluster.replicas.iter().for_each(|replica| replica.disk.files().clock = now);
    }

    /// In a lossless scenario, gives a sidecar the time to pin files, and the checkpoints that it
    /// needs to prove what is committed.
    async fn wait_for_sidecar_to_pin(&mut self, broker: usize) {
        if !self.scenario.lossless {
            return;
        }
        self.store_faults.no_crashes.store(true, Relaxed);
        for _ in 0..4 {
            self.advance_time(600).await;
            self.start_sidecar(broker);
            self.cluster.replicas[broker].checkpoint();
        }
        self.advance_time(600).await;
        self.store_faults.no_crashes.store(false, Relaxed);
    }

    /// Produces and replicates a little, applies one random event, and lets some time pass.
    async fn step(&mut self) {
        let broker = self.random.random_range(0..3);
        let scenario = self.scenario;
        let random = &mut self.random;
        let cluster = &mut self.cluster;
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
            // A second unclean election can bring back records that the sidecars rightly released
            // after the first, so a lossless scenario has at most one.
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
            28 if scenario.recreates_topic => {
                self.advance_time(1).await;
                self.cluster.recreate_topic();
                *self.checker.counts.entry("recreated").or_default() += 1;
            }
            29 if scenario.trims => {
                let end = cluster.replicas[cluster.leader].high_watermark;
                let before = Offset(random.random_range(0..=end.0));
                self.commit_as_operator(Change::Trim { before });
            }
            30..32 => {
                if let Some(task) = self.sidecars[broker].take() {
                    task.abort();
                }
            }
            // With keys and unclean elections, a mirror of the broker's log must be able to repair
            // the table, so the broker deletes nothing.
            32..36 if !(scenario.evicts() || scenario.keys && scenario.unclean_elections) => {
                self.wait_for_sidecar_to_pin(broker).await;
                self.cluster.replicas[broker].delete_before(Offset::MAX);
                if self.random.random() {
                    self.cluster.replicas[broker].purge();
                }
            }
            32 if scenario.evicts() && scenario.unclean_elections && !cluster.was_unclean => {
                self.reuse_archived_offsets_unseen().await;
            }
            _ => {}
        }
        let pause = self.random.random_range(1..900);
        self.advance_time(pause).await;
        self.disturb_consumers().await;
        self.damage_or_repair_manifest().await;
        if self.random.random_ratio(1, 3) {
            self.start_sidecar(broker);
            self.start_maintainer(broker % 2);
        }
    }

    /// At times an operator deletes, overwrites or rolls back the manifest, or runs `repair`.
    async fn damage_or_repair_manifest(&mut self) {
        if !self.scenario.loses_manifests {
            return;
        }
        self.checker.check_new_manifests(&self.cluster).await;
        let key = self
            .bucket
            .archive()
            .partition(self.cluster.replicas[self.cluster.leader].id.clone())
            .manifest_key();
        let choice = self.random.random_range(0..16);
        let age = self.random.random_range(1..6);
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

    async fn disturb_consumers(&mut self) {
        match self.random.random_range(0..20) {
            0 => self.restart_proxy(),
            1..4 => {
                self.store_faults.manifests_missing.store(self.random.random_ratio(1, 3), Relaxed)
            }
            7..10 if self.scenario.accepts_gaps => self.accept_gaps(),
            4..7 if self.scenario.compacts_and_deletes() => self.check_table(3).await,
            _ => {}
        }
    }

    async fn check_table(&mut self, seconds: u64) {
        let max_bytes = [1, 1 << 20][self.random.random_range(0..2)];
        let check = self.consumers.check_table(&self.cluster, max_bytes);
        // A timeout is no failure, because the proxy may always make a consumer wait.
        let _ = timeout(Duration::from_secs(seconds), check).await;
    }

    fn accept_gaps(&mut self) {
        let before = self.cluster.replicas[self.cluster.leader].start();
        self.commit_as_operator(Change::AcceptGaps { before });
    }

    /// Starts an operator's change to the manifest, which runs in the background and may fail.
    fn commit_as_operator(&mut self, change: Change) {
        let partition = self
            .archive(CancellationToken::new())
            .partition(self.cluster.replicas[self.cluster.leader].id.clone());
        tokio::spawn(async move {
            if let Ok(Some(mut versioned)) = partition.find_versioned_manifest().await {
                let _ = partition.commit(&mut versioned, &[change]).await;
            }
        });
    }

    /// Accepts every gap, and checks that the consumer then reaches the end of the log.
    async fn let_consumer_finish(&mut self, consumer: JoinHandle<()>) {
        if self.scenario.compacts_and_deletes() {
            self.check_table(30).await;
        }
        let end = Some((self.cluster.topic_id(), self.cluster.end()));
        for waited in 0.. {
            assert!(!consumer.is_finished(), "the consumer was misled");
            let position = self.consumers.observations().position;
            if position >= end {
                break;
            }
            assert!(waited < 900, "the consumer is stuck at {position:?}: {}", self.describe());
            if waited % 10 == 0 {
                let before = self.cluster.end();
                self.commit_as_operator(Change::AcceptGaps { before });
            }
            self.advance_time(1000).await;
        }
        self.checker.check_new_manifests(&self.cluster).await;
        self.consumers.check(&self.cluster, &self.checker.accepted);
    }

    fn describe(&self) -> String {
        let log = self.consumers.broker.log().clone();
        let offsets: Vec<_> = log.batches.iter().map(|batch| batch.header.base_offset.0).collect();
        let manifest = self.consumers.manifest(&log.id);
        format!("the broker has {offsets:?} from {}, {manifest:?}, {:?}", log.start, self.scenario)
    }

    /// Ends the faults, commits open transactions, and waits for the archive to catch up.
    async fn heal(&mut self) {
        self.store_faults.healed.store(true, Relaxed);
        for producer in 1..=PRODUCERS {
            self.cluster.write(marker(producer, self.cluster.end().0, MarkerType::Commit));
        }
        [0, 1, 2, 0, 1, 2]
            .into_iter()
            .for_each(|follower| self.cluster.replicate(follower, usize::MAX));
        let mut caught_up = Ok(());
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
            self.advance_time(1000).await;
            self.checker.check_new_manifests(&self.cluster).await;
            caught_up = self.checker.check_caught_up(&self.cluster).await;
            if caught_up.is_ok() {
                break;
            }
        }
        caught_up.unwrap_or_else(|unmet| {
            panic!("no progress after healing: {unmet} ({:?})", self.scenario)
        });
    }
}

//! One seeded run: faults and cluster events, then healing.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::Tally;
use super::checks::Checker;
use super::cluster::{Cluster, PRODUCERS};
use crate::archive::{Archive, Change};
use crate::error::ErrorKind;
use crate::format::{Offset, Outcome};
use crate::offload::{Offloader, Settings};
use crate::testing::ambient;
use crate::testing::batches::marker;
use crate::testing::store::{Bucket, Call, Fault};

const STEPS: usize = 60;

/// Which troubles this seed has. Leaving some out lets the others go deeper.
#[derive(Clone, Copy, Debug)]
pub struct Weather {
    /// Brokers delete only what their sidecar has had time to see, so no gap may remain.
    pub lossless: bool,
    pub unclean_elections: bool,
    pub compaction: bool,
    recreation: bool,
    trims: bool,
    faults_per_hundred: u32,
}

/// What the store is doing to every sidecar.
#[derive(Default)]
struct Climate {
    outage: AtomicBool,
    healed: AtomicBool,
    no_crashes: AtomicBool,
}

pub struct World {
    random: StdRng,
    began: Instant,
    weather: Weather,
    climate: Arc<Climate>,
    cluster: Cluster,
    bucket: Bucket,
    sidecars: Vec<Option<JoinHandle<()>>>,
    checker: Checker,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let weather = Weather {
            lossless: random.random(),
            unclean_elections: random.random(),
            compaction: random.random_ratio(1, 5),
            recreation: random.random_ratio(1, 5),
            trims: random.random_ratio(1, 4),
            faults_per_hundred: [0, 5, 20][random.random_range(0..3)],
        };
        let bucket = Bucket::default();
        Self {
            random,
            began: Instant::now(),
            weather,
            climate: Arc::default(),
            cluster: Cluster::new(),
            checker: Checker::new(&bucket, weather),
            bucket,
            sidecars: vec![None, None, None],
        }
    }

    pub async fn run(mut self) -> (Tally, u64) {
        (0..3).for_each(|broker| self.start_sidecar(broker));
        for _ in 0..STEPS {
            self.step().await;
            self.checker.check_new_manifests(&self.cluster).await;
        }
        self.heal().await;
        let calls = self
            .bucket
            .take_calls()
            .into_iter()
            .map(|c| format!("{} {} {:?}", c.operation, c.key, c.at - self.began));
        (self.checker.tally, crc_fast::crc64_nvme(calls.collect::<String>().as_bytes()))
    }

    fn archive(&mut self, crash: CancellationToken) -> Archive {
        let (climate, weather) = (self.climate.clone(), self.weather);
        let random = Mutex::new(StdRng::seed_from_u64(self.random.random()));
        let faults = move |_: &Call| {
            let mut random = random.lock().unwrap();
            let pause = Duration::from_millis(random.random_range(1..4000));
            match random.random_range(0..10) {
                _ if crash.is_cancelled() => Fault::Silence,
                _ if climate.healed.load(Relaxed) => Fault::None,
                _ if climate.outage.load(Relaxed) => Fault::Fail(ErrorKind::Unavailable),
                _ if !random.random_ratio(weather.faults_per_hundred, 100) => {
                    Fault::Delay(pause / 200)
                }
                0 if !climate.no_crashes.load(Relaxed) => {
                    crash.cancel();
                    if random.random() { Fault::Late(pause) } else { Fault::Silence }
                }
                1 => Fault::Fail(ErrorKind::Refused),
                2 | 3 => Fault::LoseReply,
                4 | 5 => Fault::Late(pause),
                6 => Fault::Silence,
                _ => Fault::Delay(pause),
            }
        };
        Archive::new(self.bucket.store(faults), ambient(self.began, self.random.random()), 1 << 20)
            .with_page_len(2)
    }

    fn start_sidecar(&mut self, broker: usize) {
        if self.sidecars[broker].as_ref().is_some_and(|task| !task.is_finished()) {
            return;
        }
        if let Some(ended) = self.sidecars[broker].take() {
            futures::FutureExt::now_or_never(ended).unwrap().unwrap();
            *self.checker.tally.entry("crash").or_default() += 1;
        }
        let crash = CancellationToken::new();
        let (archive, replica) = (self.archive(crash.clone()), &self.cluster.replicas[broker]);
        let settings = Settings {
            max_lag: Duration::from_secs(3),
            takeover_after: Duration::from_secs(2),
            rescan_interval: Duration::from_secs(2),
            poll_interval: Duration::from_millis(500),
            ..replica.sidecar_settings()
        };
        let offloader = Offloader::new(archive, replica.disk.clone(), settings).unwrap();
        self.sidecars[broker] = Some(tokio::spawn(async move {
            crash
                .run_until_cancelled(offloader.run(CancellationToken::new()))
                .await
                .transpose()
                .unwrap();
        }));
    }

    async fn pass(&mut self, millis: u64) {
        sleep(Duration::from_millis(millis)).await;
        let now = ambient(self.began, 0).now();
        self.cluster.replicas.iter().for_each(|replica| replica.disk.files().clock = now);
    }

    /// Gives a sidecar the checkpoints that it needs to prove what is committed.
    async fn let_sidecar_see(&mut self, broker: usize) {
        if !self.weather.lossless {
            return;
        }
        self.climate.no_crashes.store(true, Relaxed);
        for _ in 0..4 {
            self.pass(600).await;
            self.start_sidecar(broker);
            self.cluster.replicas[broker].checkpoint();
        }
        self.pass(600).await;
        self.climate.no_crashes.store(false, Relaxed);
    }

    async fn step(&mut self) {
        let (broker, weather) = (self.random.random_range(0..3), self.weather);
        let (random, cluster) = (&mut self.random, &mut self.cluster);
        for _ in 0..random.random_range(0..3) {
            cluster.produce(random, !weather.compaction);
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
            18..20 if weather.unclean_elections && !(weather.lossless && cluster.was_unclean) => {
                cluster.elect(random, true)
            }
            20..22 => self.climate.outage.store(random.random_ratio(2, 3), Relaxed),
            22 => self.climate.outage.store(false, Relaxed),
            23..26 => cluster.replicas[broker].purge(),
            26..28 | 36.. if weather.compaction => {
                cluster.clean(broker);
                cluster.replicas[broker].purge();
            }
            28 if weather.recreation => {
                self.pass(1).await;
                self.cluster.recreate_topic();
                *self.checker.tally.entry("recreated").or_default() += 1;
            }
            29 if weather.trims => self.trim(),
            30..32 => {
                if let Some(task) = self.sidecars[broker].take() {
                    task.abort();
                }
            }
            32..36 => {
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
        if self.random.random_ratio(1, 3) {
            self.start_sidecar(broker);
        }
    }

    fn trim(&mut self) {
        let partition = self
            .archive(CancellationToken::new())
            .partition(self.cluster.replicas[self.cluster.leader].id.clone());
        let before = Offset(
            self.random
                .random_range(0..=self.cluster.replicas[self.cluster.leader].high_watermark.0),
        );
        tokio::spawn(async move {
            if let Ok(Some(mut snapshot)) = partition.load().await {
                let _ = partition.commit(&mut snapshot, &[Change::Trim { before }]).await;
            }
        });
    }

    async fn heal(&mut self) {
        self.climate.healed.store(true, Relaxed);
        for producer in 0..PRODUCERS {
            self.cluster.write(marker(producer, self.cluster.end().0, Outcome::Commit));
        }
        [0, 1, 2, 0, 1, 2]
            .into_iter()
            .for_each(|follower| self.cluster.replicate(follower, usize::MAX));
        let mut verdict = Ok(());
        // Long enough for a silent call's deadline, the longest backoff and a takeover.
        for _ in 0..200 {
            for broker in 0..3 {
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
            panic!("no progress after healing: {lacking} ({:?})", self.weather)
        });
    }
}

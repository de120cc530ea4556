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
use crate::archive::{Archive, Change, UploadSettings};
use crate::cleanup::{Merging, Policy, Retention};
use crate::error::ErrorKind;
use crate::format::{Offset, Outcome};
use crate::globs::Rules;
use crate::maintain::{self, Action, Maintainer};
use crate::offload::{Offloader, Settings};
use crate::replay::{History, Isolation};
use crate::testing::batches::marker;
use crate::testing::disk::MemoryDisk;
use crate::testing::store::{Bucket, Call, Fault};
use crate::testing::{ambient, compacting, orders};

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
    /// Records have keys, and the bucket compacts.
    pub keys: bool,
    pub maintenance: Option<Maintenance>,
    faults_per_hundred: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Maintenance {
    retention: Retention,
    grace: Duration,
}

impl Weather {
    fn policies(&self) -> Rules<Policy> {
        let retention =
            self.maintenance.map(|maintenance| maintenance.retention).unwrap_or_default();
        Rules::always(Policy {
            retention,
            ..if self.keys { compacting(Duration::from_secs(2)) } else { Policy::default() }
        })
    }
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
    maintainers: [(Arc<MemoryDisk>, Option<JoinHandle<()>>); 2],
    /// What the maintainers and the reader have met.
    events: Arc<Mutex<Tally>>,
    checker: Checker,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let maintenance = random.random_ratio(2, 3).then(|| Maintenance {
            retention: match random.random_range(0..6) {
                0 => Retention { bytes: Some(3000), age: None },
                // The model's records are dated 1970, so they all expire about ten seconds in.
                1 => Retention {
                    bytes: None,
                    age: Some(Duration::from_millis(1_800_000_000_000 + 10_000)),
                },
                _ => Retention::default(),
            },
            grace: Duration::from_secs([0, 1, 6][random.random_range(0..3)]),
        });
        let keys = maintenance.is_some() && random.random();
        let weather = Weather {
            maintenance,
            keys,
            lossless: random.random(),
            unclean_elections: random.random(),
            compaction: random.random_ratio(if keys { 2 } else { 1 }, 5),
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
            maintainers: Default::default(),
            events: Arc::default(),
        }
    }

    pub async fn run(mut self) -> (Tally, u64) {
        (0..3).for_each(|broker| self.start_sidecar(broker));
        let reader = self.start_reader();
        for _ in 0..STEPS {
            self.step().await;
            self.checker.check_new_manifests(&self.cluster).await;
        }
        self.heal().await;
        assert!(!reader.is_finished(), "the reader met damage");
        self.checker.tally.append(&mut self.events.lock().unwrap());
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
            policies: self.weather.policies(),
            ..replica.sidecar_settings()
        };
        let offloader = Offloader::new(archive, None, replica.disk.clone(), settings).unwrap();
        self.sidecars[broker] = Some(tokio::spawn(async move {
            crash
                .run_until_cancelled(offloader.run(CancellationToken::new()))
                .await
                .transpose()
                .unwrap();
        }));
    }

    fn start_maintainer(&mut self, which: usize) {
        let Some(Maintenance { grace, .. }) = self.weather.maintenance else { return };
        if self.maintainers[which].1.as_ref().is_some_and(|task| !task.is_finished()) {
            return;
        }
        if let Some(ended) = self.maintainers[which].1.take() {
            futures::FutureExt::now_or_never(ended).unwrap().unwrap();
        }
        let settings = maintain::Settings {
            policies: self.weather.policies(),
            delete_grace: grace,
            merging: Merging { below: 600, up_to: 1500 },
            // Room for a few keys, so that passes end early.
            cleaner_memory: 400,
            uploads: UploadSettings { part_size: 400, ..UploadSettings::default() },
            ..maintain::Settings::default()
        };
        let (crash, events) = (CancellationToken::new(), self.events.clone());
        let (archive, disk) = (self.archive(crash.clone()), self.maintainers[which].0.clone());
        let maintainer =
            Maintainer::new(archive.clone(), disk, "/uploads".into(), settings).unwrap();
        let note = move |outcome: maintain::Outcome| {
            assert!(
                outcome.errors.iter().all(|error| error.kind() != ErrorKind::Damaged),
                "{outcome:?}"
            );
            for action in outcome.actions {
                let name = match action {
                    Action::Expire { .. } => "expired",
                    Action::Compact { rewritten: 1.., .. } => "compacted",
                    Action::Merge { .. } => "merged",
                    Action::Collect { .. } => "collected",
                    _ => continue,
                };
                *events.lock().unwrap().entry(name).or_default() += 1;
            }
            Ok(())
        };
        let rounds = async move {
            loop {
                let _ = maintainer.round(&note).await;
                sleep(archive.ambient.jitter(Duration::from_secs(3))).await;
            }
        };
        self.maintainers[which].1 =
            Some(tokio::spawn(
                async move { crash.run_until_cancelled(rounds).await.unwrap_or(()) },
            ));
    }

    /// Reads from the start with a manifest that has grown old. Ends if it meets damage.
    fn start_reader(&mut self) -> JoinHandle<()> {
        let (bucket, events, ambient) =
            (self.bucket.clone(), self.events.clone(), ambient(self.began, self.random.random()));
        tokio::spawn(async move {
            loop {
                let history = History::load(bucket.archive().partition(orders(0))).await.unwrap();
                sleep(ambient.jitter(Duration::from_secs(4))).await;
                if let Err(error) =
                    history.fetch(history.manifest.start_offset, Isolation::ReadCommitted, 1).await
                {
                    assert_eq!(error.kind(), ErrorKind::Conflict, "{error}");
                    *events.lock().unwrap().entry("reader overtaken").or_default() += 1;
                }
            }
        })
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
            cluster.produce(random, !weather.compaction, weather.keys);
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
                cluster.clean(broker, weather.keys);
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
            // Where the broker's log is to put the table right, it has to keep its start.
            32..36 if !(weather.keys && (weather.compaction || weather.unclean_elections)) => {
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
            self.start_maintainer(broker % 2);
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
        for producer in 1..=PRODUCERS {
            self.cluster.write(marker(producer, self.cluster.end().0, Outcome::Commit));
        }
        [0, 1, 2, 0, 1, 2]
            .into_iter()
            .for_each(|follower| self.cluster.replicate(follower, usize::MAX));
        let mut verdict = Ok(());
        // Long enough for a silent call's deadline, a takeover and the pause after a failed mirror.
        for _ in 0..900 {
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
            panic!("no progress after healing: {lacking} ({:?})", self.weather)
        });
    }
}

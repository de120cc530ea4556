//! Starts the real sidecars, maintainers, proxy and reader, each on a store that fails in its own way.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::World;
use crate::archive::{Archive, UploadSettings, Uploads};
use crate::base::ErrorKind;
use crate::cleanup::Merging;
use crate::maintain::{self, Action, Maintainer, Repair, RepairStep};
use crate::offload::{ClusterSource, Offloader, Settings};
use crate::replay::{History, Isolation};
use crate::simulation::scenario::Maintenance;
use crate::testing::proxy::TestProxy;
use crate::testing::store::{Call, Fault};
use crate::testing::{orders, system};

/// Decides which faults a process gets.
#[derive(Clone, Copy, PartialEq)]
enum ProcessKind {
    /// Never crashes, but is replaced at times, and may be told that manifests do not exist.
    Proxy,
    /// Often stalls between writing a segment and listing it.
    Maintainer,
    Other,
}

impl World {
    /// A faulty archive for a sidecar or an operator.
    pub(super) fn archive(&mut self, crash: CancellationToken) -> Archive {
        self.faulty_archive_for(ProcessKind::Other, crash)
    }

    /// An archive whose store calls get random faults. One kind of fault cancels `crash`: the
    /// caller must then end the process, and no later call takes effect.
    fn faulty_archive_for(&mut self, process: ProcessKind, crash: CancellationToken) -> Archive {
        let is_proxy = process == ProcessKind::Proxy;
        let wrote_segment = AtomicBool::new(false);
        let store_faults = self.store_faults.clone();
        let scenario = self.scenario;
        let random = Mutex::new(StdRng::seed_from_u64(self.random.random()));
        let faults = move |call: &Call| {
            let mut random = random.lock().unwrap();
            let pause = Duration::from_millis(random.random_range(1..4000));
            wrote_segment.fetch_or(call.writes_records(), Relaxed);
            match random.random_range(0..10) {
                _ if crash.is_cancelled() => Fault::Silence,
                _ if store_faults.healed.load(Relaxed) => Fault::None,
                _ if store_faults.outage.load(Relaxed) => Fault::Fail(ErrorKind::Unavailable),
                _ if is_proxy
                    && store_faults.manifests_missing.load(Relaxed)
                    && call.key.ends_with("manifest.json") =>
                {
                    Fault::Fail(ErrorKind::Missing)
                }
                // The probe's dozens of calls would hardly ever all get through.
                _ if call.key.starts_with("=probe-") => Fault::None,
                0..8 if process == ProcessKind::Maintainer
                    && call.writes_manifest()
                    && wrote_segment.swap(false, Relaxed) =>
                {
                    Fault::Delay(pause * 3)
                }
                _ if !random.random_ratio(scenario.faults_per_hundred, 100) => {
                    Fault::Delay(pause / 200)
                }
                0 if !is_proxy && !store_faults.no_crashes.load(Relaxed) => {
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
        self.bucket
            .open(self.bucket.store(faults), system(self.began, self.random.random()), 1 << 20)
            .with_page_len(2)
    }

    /// Connections to the old proxy stay open, as in a rolling restart.
    pub(super) fn restart_proxy(&mut self) {
        let archive = self.faulty_archive_for(ProcessKind::Proxy, CancellationToken::new());
        *self.consumers.proxy.lock().unwrap() = TestProxy::new(&self.consumers.broker, archive);
    }

    /// Starts the broker's sidecar, or an offloader in its rack, unless that is running.
    pub(super) fn start_sidecar(&mut self, broker: usize) {
        if self.sidecars[broker].as_ref().is_some_and(|task| !task.is_finished()) {
            return;
        }
        if let Some(ended) = self.sidecars[broker].take() {
            futures::FutureExt::now_or_never(ended).unwrap().unwrap();
            *self.checker.counts.entry("crash").or_default() += 1;
        }
        let crash = CancellationToken::new();
        let archive = self.archive(crash.clone());
        let replica = &self.cluster.replicas[broker];
        let settings = Settings {
            max_lag: Duration::from_secs(3),
            takeover_after: Duration::from_secs(2),
            rescan_interval: Duration::from_secs(2),
            poll_interval: Duration::from_millis(500),
            policies: self.scenario.policies(),
            ..replica.sidecar_settings()
        };
        let settings = match broker < self.scenario.cluster_offloaders {
            true => {
                let source = self.brokers.offload_settings().cluster;
                let source =
                    source.map(|it| ClusterSource { rack: Some(broker.to_string()), ..it });
                Settings { log_dirs: Vec::new(), cluster: source, ..settings }
            }
            false => settings,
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

    /// Does nothing if this maintainer is running, or if the scenario has none.
    pub(super) fn start_maintainer(&mut self, index: usize) {
        let Some(Maintenance { grace, .. }) = self.scenario.maintenance else { return };
        if self.maintainers[index].task.as_ref().is_some_and(|task| !task.is_finished()) {
            return;
        }
        if let Some(ended) = self.maintainers[index].task.take() {
            futures::FutureExt::now_or_never(ended).unwrap().unwrap();
        }
        // Without a grace period, the second maintainer does not merge. It collects the first one's
        // unfinished merges, and only the fence keeps those from being listed afterwards.
        let merges = index == 0 || !grace.is_zero();
        let settings = maintain::Settings {
            policies: self.scenario.policies(),
            delete_grace: grace,
            sweep_interval: grace,
            merging: Merging { below: if merges { 600 } else { 0 }, up_to: 1500 },
            // Enough for only a few keys, so that the cleaner's passes end early.
            cleaner_memory: 400,
            uploads: UploadSettings { part_size: 400, ..UploadSettings::default() },
            ..maintain::Settings::default()
        };
        let crash = CancellationToken::new();
        let events = self.events.clone();
        let archive = self.faulty_archive_for(ProcessKind::Maintainer, crash.clone());
        let disk = self.maintainers[index].disk.clone();
        let maintainer =
            Maintainer::new(archive.clone(), disk, "/uploads".into(), settings).unwrap();
        let loses_manifests = self.scenario.loses_manifests;
        let count_actions = move |report: maintain::PartitionReport| {
            assert!(
                loses_manifests
                    || report.errors.iter().all(|error| error.kind() != ErrorKind::Damaged),
                "{report:?}"
            );
            for action in report.actions {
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
        let evictions = self.evict_forever(archive.clone());
        let rounds = async move {
            loop {
                let _ = maintainer.round(&count_actions).await;
                sleep(archive.system.jitter(Duration::from_secs(3))).await;
            }
        };
        let work = futures::future::join(rounds, evictions);
        self.maintainers[index].task = Some(tokio::spawn(async move {
            crash.run_until_cancelled(work).await;
        }));
    }

    /// Starts a repair, which runs in the background and may fail or crash at any call.
    pub(super) fn start_repair(&mut self) {
        let crash = CancellationToken::new();
        let archive = self.archive(crash.clone());
        let events = self.events.clone();
        let settings = UploadSettings { part_size: 400, ..UploadSettings::default() };
        let disk = self.maintainers[0].disk.clone();
        let uploads = Uploads::open(archive.clone(), &settings, disk, "/repair".into()).unwrap();
        let repair = Repair { archive, uploads, deep: false };
        let work = async move {
            let _ = repair.uploads.abort_abandoned().await;
            for topic in repair.archive.topics().await?.found {
                let partition = repair.archive.partition(topic.partition_ids().next().unwrap());
                let mut steps = Vec::new();
                repair.partition(&topic, &partition, &mut steps, &|_, _| {}).await?;
                for step in steps {
                    let event = match step {
                        RepairStep::ManifestFromCopy { .. } => "repaired",
                        RepairStep::ManifestFromObjects { .. } => "repaired past the copy",
                        _ => continue,
                    };
                    *events.lock().unwrap().entry(event).or_default() += 1;
                }
            }
            Ok::<(), crate::Error>(())
        };
        tokio::spawn(async move { crash.run_until_cancelled(work).await });
    }

    /// Starts a reader that keeps fetching the first offset with an outdated manifest. Its task
    /// panics on any error but a conflict.
    pub(super) fn start_stale_reader(&mut self) -> JoinHandle<()> {
        let bucket = self.bucket.clone();
        let events = self.events.clone();
        let system = system(self.began, self.random.random());
        let loses_manifests = self.scenario.loses_manifests;
        tokio::spawn(async move {
            // The reader would fail on the manifests that this scenario damages on purpose.
            if loses_manifests {
                std::future::pending::<()>().await;
            }
            loop {
                let history = History::load(bucket.archive().partition(orders(0))).await.unwrap();
                sleep(system.jitter(Duration::from_secs(4))).await;
                if let Err(error) =
                    history.fetch(history.manifest.start_offset, Isolation::ReadCommitted, 1).await
                {
                    assert_eq!(error.kind(), ErrorKind::Conflict, "{error}");
                    *events.lock().unwrap().entry("reader overtaken").or_default() += 1;
                }
            }
        })
    }
}

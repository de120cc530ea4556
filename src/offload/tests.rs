//! The sidecar against a model broker and store, under paused time.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::*;
use crate::archive::{Change, CompactionScope, GapCause, Manifest, PartitionId};
use crate::format::{Batch, MarkerType, Offset, names};
use crate::maintain::{Finding, verify};
use crate::replay::{History, Isolation};
use crate::testing::batches::{marker, plain, tens, transactional};
use crate::testing::broker::ModelReplica;
use crate::testing::store::{Bucket, Call, Fault};
use crate::testing::{consumer, orders, system, topic_id, until};

type Faults = Arc<Mutex<Box<dyn Fn(&Call) -> Fault + Send>>>;

/// A running offloader. Dropping it simulates a crash.
struct Sidecar {
    offloader: Offloader,
    task: JoinHandle<Result<()>>,
    stop: CancellationToken,
    faults: Faults,
}

impl Sidecar {
    fn fail(&self, faults: impl Fn(&Call) -> Fault + Send + 'static) {
        *lock(&self.faults) = Box::new(faults);
    }

    fn outage(&self) {
        self.fail(|_| Fault::Fail(ErrorKind::Unavailable));
    }

    fn clear_faults(&self) {
        self.fail(|_| Fault::None);
    }

    fn backlog(&self) -> u64 {
        self.offloader.progress().backlog.values().sum()
    }

    fn problems(&self) -> String {
        self.offloader.progress().problems.iter().map(|error| format!("{error}\n")).collect()
    }
}

impl Drop for Sidecar {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// The stores that a test's sidecars share.
struct Fixture {
    bucket: Bucket,
    key_store: Bucket,
    began: Instant,
}

impl Fixture {
    fn new() -> Self {
        Self { bucket: Bucket::default(), key_store: Bucket::default(), began: Instant::now() }
    }

    fn keys(&self) -> Arc<KeyStore> {
        let masters = crate::archive::MasterKeys::of(&[1]);
        KeyStore::new(
            self.key_store.store(|_| Fault::None),
            system(self.began, rand::random()),
            masters,
            Duration::from_secs(60),
        )
    }

    fn start(&self, replica: &ModelReplica) -> Sidecar {
        self.start_with(replica, replica.sidecar_settings())
    }

    fn start_with(&self, replica: &ModelReplica, settings: Settings) -> Sidecar {
        let faults: Faults = Arc::new(Mutex::new(Box::new(|_| Fault::None)));
        let stop = CancellationToken::new();
        let shared = faults.clone();
        let token = stop.clone();
        let store = self.bucket.store(move |call| lock(&shared)(call));
        let archive = self.bucket.open(store, system(self.began, rand::random()), 1 << 20);
        let offloader = Offloader::new(
            archive,
            (!settings.shredding.0.is_empty()).then(|| self.keys()),
            replica.disk.clone(),
            settings,
        )
        .unwrap();
        let running = offloader.clone();
        Sidecar {
            offloader,
            task: tokio::spawn(async move { running.run(token).await }),
            stop,
            faults,
        }
    }

    /// Runs a sidecar until it has caught up.
    async fn once(&self, replica: &ModelReplica, settings: Settings) -> Sidecar {
        let mut sidecar = self.start_with(replica, Settings { once: true, ..settings });
        (&mut sidecar.task).await.unwrap().unwrap();
        sidecar
    }

    async fn history(&self, id: &PartitionId) -> History {
        History::load(self.bucket.archive().partition(id.clone()))
            .await
            .unwrap()
            .with_keys(Some(self.keys()))
    }

    async fn manifest(&self) -> Arc<Manifest> {
        self.history(&orders(0)).await.manifest
    }

    /// The archived batches of `orders-0`.
    async fn stored(&self) -> Vec<Batch> {
        consumer::stored(&self.history(&orders(0)).await).await
    }

    async fn gaps(&self) -> Vec<(i64, i64)> {
        self.manifest()
            .await
            .gaps
            .iter()
            .map(|gap| (gap.offsets.start.0, gap.offsets.end.0))
            .collect()
    }

    /// Keeps checkpointing `replicas` until the archive of `orders-0` ends at `next_offset`.
    async fn await_archived(&self, replicas: &[&ModelReplica], next_offset: i64) {
        until(&format!("the archive reaches {next_offset}"), async || {
            replicas.iter().for_each(|replica| replica.checkpoint());
            self.manifest().await.next_offset.0 == next_offset
        })
        .await;
    }

    /// The bytes of records that have been sent to the store. Asserts that no part was sent twice.
    fn uploaded_bytes(&self) -> u64 {
        let contents = self.bucket.contents();
        let sent = contents.calls.iter().filter(|call| call.writes_records());
        let sent_keys = BTreeSet::from_iter(sent.clone().map(|call| &call.key));
        let sent_objects = Vec::from_iter(sent_keys.into_iter().map(|key| &contents.objects[key]));
        let stored: usize = sent_objects.iter().map(|bytes| bytes.len()).sum();
        assert_eq!(sent.map(|call| call.len).sum::<u64>(), stored as u64);
        sent_objects.iter().map(|bytes| zstd::decode_all(&bytes[..]).unwrap().len() as u64).sum()
    }
}

/// Lets simulated time pass, with a checkpoint each second.
async fn run_for(replicas: &[&ModelReplica], seconds: u64) {
    for _ in 0..seconds {
        replicas.iter().for_each(|replica| replica.checkpoint());
        sleep(Duration::from_secs(1)).await;
    }
}

fn pin_count(replica: &ModelReplica) -> usize {
    replica.disk.files().paths("/frostline", ".log").len()
}

fn size(batches: &[Batch]) -> u64 {
    batches.iter().map(|batch| batch.bytes.len() as u64).sum()
}

/// Deletes every closed segment, as retention would.
fn expire(replica: &mut ModelReplica) {
    replica.delete_before(Offset::MAX);
    replica.purge();
}

/// A replica with a closed segment between each two neighbouring `bounds`.
fn with_segments(bounds: &[i64]) -> ModelReplica {
    let mut replica = ModelReplica::new();
    if bounds[0] > 0 {
        replica.restart_at(Offset(bounds[0]));
        replica.purge();
    }
    bounds.windows(2).for_each(|pair| replica.segment(&tens(pair[0]..pair[1], 0)));
    replica
}

/// Changes the bytes of the segment file at `base`.
fn edit_segment(replica: &ModelReplica, base: i64, change: impl FnOnce(&mut Vec<u8>)) {
    let file = replica.disk.files().get(&replica.path(Offset(base), "log")).unwrap();
    change(&mut lock(&file.bytes));
}

mod cluster;
mod cluster_peers;
mod commitment;
mod disk;
mod faults;
mod histories;
mod lifecycle;
mod replicas;
mod requests;
mod subjects;

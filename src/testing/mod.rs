//! Models of a disk, a store, a broker's log dir and a consumer, for tests that inject faults.

#[path = "../../tests/support/azurite.rs"]
#[allow(dead_code, reason = "shared with the end-to-end tests, which use the rest")]
pub mod azurite;
pub mod batches;
pub mod broker;
pub mod cluster;
pub mod consumer;
pub mod disk;
#[path = "../../tests/support/gcs.rs"]
#[allow(dead_code, reason = "shared with the end-to-end tests, which use the rest")]
pub mod gcs;
#[path = "../../tests/support/http.rs"]
#[allow(dead_code, reason = "shared with the end-to-end tests, which use the rest")]
pub mod http;
mod layout;
#[path = "../../tests/support/minio.rs"]
#[allow(dead_code, reason = "shared with the end-to-end tests, which use the rest")]
pub mod minio;
#[path = "../../tests/support/process.rs"]
#[allow(dead_code, reason = "shared with the end-to-end tests, which use the rest")]
pub mod process;
pub mod proxy;
pub mod sealing;
pub mod store;
pub mod upstream;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

pub use self::layout::Layout;
use crate::archive::{
    Archive, Change, Compression, MasterKeys, PartitionId, SegmentWriter, TopicRegistration,
    UploadSettings, UploadedSegment, Uploads, VersionedManifest,
};
use crate::base::{System, Timestamp};
use crate::cleanup::{Compaction, Policy};
use crate::format::{Batch, Offset, PartitionIndex, TopicId};
use crate::replay::History;

/// A proptest config that gives the same cases on every run, unless `PROPTEST_RNG_SEED` is set.
pub fn seeded_config() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let config = Config { failure_persistence: None, ..Config::default() };
    match config.rng_seed {
        RngSeed::Random => Config { rng_seed: RngSeed::Fixed(1), ..config },
        RngSeed::Fixed(_) => config,
    }
}

/// Random numbers from `seed`, and a wall clock that follows tokio's clock, which tests pause.
pub fn system(since: Instant, seed: u64) -> System {
    let mut key = [0; 32];
    key[..8].copy_from_slice(&seed.to_le_bytes());
    System::new(move || Timestamp(1_800_000_000_000 + since.elapsed().as_millis() as i64), key)
}

pub fn topic_id(number: u128) -> TopicId {
    TopicId(uuid::Uuid::from_u128(number))
}

/// A partition of `orders`, the topic that most tests use.
pub fn orders(index: i32) -> PartitionId {
    PartitionId::new("orders".parse().unwrap(), topic_id(1), PartitionIndex(index))
}

/// A policy that compacts whatever is dirty, and keeps tombstones for `delete_retention`.
pub fn compacting(delete_retention: Duration) -> Policy {
    let compaction = Compaction {
        min_dirty_ratio: 0.0,
        min_lag: Duration::ZERO,
        max_lag: None,
        delete_retention: Some(delete_retention),
    };
    Policy { compaction: Some(compaction), ..Policy::default() }
}

/// Polls a condition for up to an hour of paused time.
pub async fn until(what: &str, condition: impl AsyncFn() -> bool) {
    let started = Instant::now();
    while !condition().await {
        assert!(started.elapsed() < Duration::from_secs(3600), "gave up waiting until {what}");
        sleep(Duration::from_millis(100)).await;
    }
}

/// An archive in memory that tests fill directly, without a sidecar. Methods that take no
/// partition id work on partition 0 of `orders`.
pub struct ArchiveFixture {
    pub bucket: store::Bucket,
    pub archive: Archive,
    pub uploads: Arc<Uploads>,
    /// The instant from which the clock of `archive` counts. See [`system`].
    pub began: Instant,
    layout: Layout,
}

impl ArchiveFixture {
    pub fn new() -> Self {
        Self::with_page_len(256)
    }

    /// A small `page_len` makes the manifest move its entries to pages sooner.
    pub fn with_page_len(page_len: usize) -> Self {
        let bucket = store::Bucket::default();
        let began = Instant::now();
        let mut archive = bucket.archive().with_page_len(page_len);
        archive.system = system(began, rand::random());
        let body = r#"{"format":"frostline"}"#;
        let crc = crate::format::crc32c(body.as_bytes());
        let marker = format!(r#"{{"version":1,"crc32c":{crc},"body":{body}}}"#);
        bucket.contents().objects.insert("frostline.json".into(), marker.into());
        let disk = Arc::new(disk::MemoryDisk::default());
        let uploads =
            Uploads::open(archive.clone(), &UploadSettings::default(), disk, "/uploads".into());
        Self { bucket, archive, uploads: uploads.unwrap(), began, layout: Layout::default() }
    }

    /// Stores later segments in this way. Once an archive is encrypted, it stays so.
    pub fn storing(mut self, layout: Layout) -> Self {
        if layout == Layout::Encrypted {
            self.bucket.contents().master_keys = Some(MasterKeys::of(&[1]));
        }
        self.archive.master_keys = self.bucket.contents().master_keys.clone();
        self.archive.compression =
            if layout == Layout::Plain { Compression::None } else { Compression::Zstd };
        // The cache may remember that the archive is not encrypted.
        if layout == Layout::Encrypted {
            self.archive = self.archive.with_empty_caches();
        }
        Self { layout, ..self }
    }

    /// Uploads a segment that covers `offsets`, without listing it in the manifest.
    pub async fn upload(
        &self,
        id: &PartitionId,
        batches: &[Batch],
        offsets: std::ops::Range<i64>,
    ) -> UploadedSegment {
        let partition = self.archive.partition(id.clone());
        let manifest = self.register_and_load(id).await.manifest;
        if self.layout == Layout::FormatOne {
            let offsets = Offset(offsets.start)..Offset(offsets.end);
            return layout::upload_format_1(&partition, &manifest, batches, offsets).await;
        }
        let mut writer =
            SegmentWriter::begin(&partition, &self.uploads, &manifest, Offset(offsets.start))
                .await
                .unwrap();
        for batch in batches {
            writer.append(batch).unwrap();
            writer.flush().await.unwrap();
        }
        writer.finish(Offset(offsets.end)).await.unwrap()
    }

    /// Registers the topic, and loads or creates the manifest, as a sidecar does at its start.
    async fn register_and_load(&self, id: &PartitionId) -> VersionedManifest {
        let registration = TopicRegistration {
            partition: id.clone(),
            cluster_id: Some(cluster::CLUSTER_ID.to_owned()),
            created_at: Timestamp(id.topic_id.0.as_u128() as i64 - 1),
            live: true,
            shredding: None,
            shredding_is_sure: false,
            continues_stand_in: false,
        };
        self.archive.register(&registration).await.unwrap();
        self.archive.partition(id.clone()).load_or_create(Offset::ZERO, "test").await.unwrap()
    }

    pub async fn commit(&self, id: &PartitionId, changes: &[Change]) {
        let mut versioned = self.register_and_load(id).await;
        self.archive.partition(id.clone()).commit(&mut versioned, changes).await.unwrap();
    }

    /// Adds one segment that spans these batches.
    pub async fn add_to(&self, id: &PartitionId, batches: &[Batch]) {
        let offsets =
            batches[0].header.base_offset.0..batches[batches.len() - 1].header.next_offset().0;
        self.commit(id, &[add(self.upload(id, batches, offsets).await)]).await;
    }

    pub async fn add(&self, batches: &[Batch]) {
        self.add_to(&orders(0), batches).await;
    }

    pub async fn gap(&self, offsets: std::ops::Range<i64>) {
        let offsets = Offset(offsets.start)..Offset(offsets.end);
        self.commit(
            &orders(0),
            &[Change::Gap { offsets, replica_epoch: None, cause: Default::default() }],
        )
        .await;
    }

    pub async fn trim(&self, before: i64) {
        self.commit(&orders(0), &[Change::Trim { before: Offset(before) }]).await;
    }

    /// Loads the history afresh, with empty caches.
    pub async fn history(&self) -> History {
        History::load(self.bucket.archive().partition(orders(0))).await.unwrap()
    }
}

/// The change that lists an uploaded segment.
pub fn add(uploaded: UploadedSegment) -> Change {
    Change::Add { uploaded: Arc::new(uploaded), replica_epoch: None }
}

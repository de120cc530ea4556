//! What a consumer gets through the proxy, in front of a model broker and under paused time.

mod bypass;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use kafka_protocol::ResponseError::{self, *};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::*;
use crate::archive::{Archive, Change};
use crate::base::ErrorKind;
use crate::base::globs::TopicFilter;
use crate::format::{Batch, MarkerType, Offset, Record};
use crate::offload::Offloader;
use crate::replay::Isolation;
use crate::testing::batches::{header, keyed, marker, plain, tens, transactional};
use crate::testing::broker::ModelReplica;
use crate::testing::proxy::{Consumer, TestProxy};
use crate::testing::store::{Call, Fault};
use crate::testing::upstream::ModelBroker;
use crate::testing::{ArchiveFixture, add, consumer, orders, system, until};

const MANIFEST: &str = "orders/AAAAAAAAAAAAAAAAAAAAAQ/0/manifest.json";

/// A model broker, and the archive of its one partition.
struct TestCluster {
    fixture: ArchiveFixture,
    broker: ModelBroker,
}

/// What a consumer had got when it reached the end or gave up, and what held it up last.
struct Consumed {
    records: Vec<Record>,
    position: i64,
    error: Option<ResponseError>,
}

impl TestCluster {
    /// The broker has had `log`, and has deleted what lies below `start`.
    fn new(log: &[Batch], start: i64) -> Self {
        let broker = ModelBroker::new();
        broker.log().append(log);
        broker.log().delete_before(start);
        Self { fixture: ArchiveFixture::new(), broker }
    }

    fn archive(&self, faults: impl Fn(&Call) -> Fault + Send + Sync + 'static) -> Archive {
        Archive::new(self.fixture.bucket.store(faults), system(self.fixture.began, 1), 1 << 20)
    }

    fn proxy(&self) -> TestProxy {
        TestProxy::new(&self.broker, self.archive(|_| Fault::None))
    }

    fn proxy_with(&self, on_gap: OnGap) -> TestProxy {
        let reads = ReadSettings { on_gap, ..ReadSettings::default() };
        TestProxy::with(&self.broker, self.archive(|_| Fault::None), reads, TopicFilter::default())
    }

    async fn segment(&self, batches: &[Batch], offsets: std::ops::Range<i64>) {
        let uploaded = self.fixture.upload(&orders(0), batches, offsets).await;
        self.fixture.commit(&orders(0), &[add(uploaded)]).await;
    }

    async fn accept_gaps(&self, before: i64) {
        self.fixture.commit(&orders(0), &[Change::AcceptGaps { before: Offset(before) }]).await;
    }

    /// Retries as a stock client does, for up to `seconds`.
    async fn read(&self, consumer: &mut Consumer, from: i64, seconds: u64) -> Consumed {
        let give_up_at = Instant::now() + Duration::from_secs(seconds);
        let mut consumed = Consumed { records: Vec::new(), position: from, error: None };
        while consumed.position < self.broker.log().end().0 && Instant::now() < give_up_at {
            let result = consumer.fetch(Offset(consumed.position)).await;
            consumed.error = result.as_ref().err().copied();
            let fetched = match result {
                Ok(fetched) => fetched,
                Err(KafkaStorageError) => {
                    sleep(Duration::from_secs(1)).await;
                    continue;
                }
                Err(_) => break,
            };
            assert!(fetched.batches().unwrap().iter().all(|batch| batch.header.count > 0));
            let all = consumer::visible(&fetched).into_iter().flat_map(|it| it.records().unwrap());
            let new = all.map(Result::unwrap).filter(|record| record.offset.0 >= consumed.position);
            consumed.records.extend(new.collect::<Vec<_>>());
            consumed.position = fetched.next_offset.0;
        }
        consumed
    }

    /// Returns where a new consumer is told to start, and the final value that it has for each key.
    async fn table(&self, proxy: &TestProxy) -> (i64, String) {
        let mut consumer = proxy.consumer();
        consumer.max_bytes = 1;
        let start = loop {
            match consumer.list_offset(EARLIEST).await {
                Ok(start) => break start.0,
                Err(error) => assert_eq!(error, KafkaStorageError),
            }
            sleep(Duration::from_secs(1)).await;
        };
        let consumed = self.read(&mut consumer, start, 60).await;
        assert_eq!(consumed.position, self.broker.log().end().0);
        let values = consumer::table(consumed.records).into_values();
        (start, values.map(|it| it.escape_ascii().to_string()).collect::<Vec<_>>().join(" "))
    }
}

impl Consumed {
    fn offsets(&self) -> Vec<i64> {
        self.records.iter().map(|record| record.offset.0).collect()
    }

    #[track_caller]
    fn assert_waits_at(&self, offset: i64) {
        assert_eq!((self.position, self.error), (offset, Some(KafkaStorageError)));
    }
}

#[track_caller]
fn assert_reports(proxy: &TestProxy, words: &str) {
    let problems = proxy.problems.current();
    assert!(problems.iter().any(|problem| problem.contains(words)), "{problems:?}");
}

#[tokio::test(start_paused = true)]
async fn a_consumer_outwaits_a_long_outage_and_gets_what_was_pinned() {
    // The outage may strike the proxy too, or only the sidecar.
    for proxy_is_cut_off in [true, false] {
        let cluster = TestCluster::new(&tens(0..100, 0), 90);
        let outage = Arc::new(AtomicBool::new(false));
        let faults = |applies: bool| {
            let outage = outage.clone();
            move |_: &Call| match applies && outage.load(Relaxed) {
                true => Fault::Fail(ErrorKind::Unavailable),
                false => Fault::None,
            }
        };
        let mut replica = ModelReplica::new();
        replica.segment(&tens(0..30, 0));
        let disk = replica.disk.clone();
        let settings = replica.sidecar_settings();
        let sidecar = Offloader::new(cluster.archive(faults(true)), None, disk, settings).unwrap();
        let sidecar = tokio::spawn(async move { sidecar.run(CancellationToken::new()).await });
        until("the upload", async || {
            replica.checkpoint();
            cluster.fixture.history().await.manifest.next_offset == Offset(30)
        })
        .await;
        let proxy = TestProxy::new(&cluster.broker, cluster.archive(faults(proxy_is_cut_off)));
        let mut consumer = proxy.consumer();
        cluster.read(&mut consumer, 0, 5).await.assert_waits_at(30);

        outage.store(true, Relaxed);
        replica.segment(&tens(30..90, 0));
        for _ in 0..5 {
            replica.checkpoint();
            cluster.read(&mut consumer, 30, 3).await.assert_waits_at(30);
        }
        replica.delete_before(Offset(90));
        replica.purge();
        cluster.read(&mut consumer, 30, 1800).await.assert_waits_at(30);
        assert_eq!(consumer.list_offset(1050).await, Err(KafkaStorageError));

        outage.store(false, Relaxed);
        assert_eq!(cluster.read(&mut consumer, 30, 60).await.offsets(), Vec::from_iter(30..100));
        sidecar.abort();
    }
}

async fn with_a_gap() -> TestCluster {
    let cluster = TestCluster::new(&tens(0..310, 0), 300);
    cluster.fixture.add(&tens(0..100, 0)).await;
    cluster.fixture.gap(100..200).await;
    cluster.fixture.add(&tens(200..300, 0)).await;
    cluster
}

#[tokio::test(start_paused = true)]
async fn a_consumer_waits_at_a_gap_and_gets_what_fills_it() {
    let cluster = with_a_gap().await;
    let proxy = cluster.proxy();
    let mut consumer = proxy.consumer();
    cluster.read(&mut consumer, 0, 60).await.assert_waits_at(100);
    cluster.read(&mut consumer, 150, 5).await.assert_waits_at(150);
    assert_reports(&proxy, "offsets 100 to 199, which are a gap");
    assert_eq!(cluster.read(&mut consumer, 200, 5).await.offsets(), Vec::from_iter(200..310));
    // A missing record could be the first that is this late.
    for (time, answer) in [(1050, Ok(Offset(50))), (1150, Err(KafkaStorageError))] {
        assert_eq!(consumer.list_offset(time).await, answer);
    }

    cluster.fixture.add(&tens(100..150, 0)).await;
    cluster.read(&mut consumer, 100, 60).await.assert_waits_at(150);
    cluster.fixture.add(&tens(150..200, 0)).await;
    assert_eq!(cluster.read(&mut consumer, 150, 60).await.offsets(), Vec::from_iter(150..310));
    assert_eq!(proxy.problems.current(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn only_an_operator_lets_consumers_pass_a_gap() {
    let cluster = with_a_gap().await;
    let around = Vec::from_iter((0..100).chain(200..310));
    let skipping = cluster.read(&mut cluster.proxy_with(OnGap::Skip).consumer(), 0, 15).await;
    assert_eq!(skipping.offsets(), around);
    let ended = cluster.read(&mut cluster.proxy_with(OnGap::Error).consumer(), 0, 5).await;
    assert_eq!((ended.position, ended.error), (100, Some(CorruptMessage)));

    cluster.accept_gaps(150).await;
    cluster.read(&mut cluster.proxy().consumer(), 100, 5).await.assert_waits_at(100);
    cluster.accept_gaps(200).await;
    for on_gap in [OnGap::Wait, OnGap::Error] {
        let mut consumer = cluster.proxy_with(on_gap).consumer();
        assert_eq!(cluster.read(&mut consumer, 0, 5).await.offsets(), around);
        assert_eq!(consumer.list_offset(1150).await, Ok(Offset(200)));
    }
}

#[tokio::test(start_paused = true)]
async fn offsets_in_neither_tier_stop_even_a_skipping_consumer_until_accepted() {
    let cluster = TestCluster::new(&tens(0..310, 0), 300);
    cluster.fixture.add(&tens(0..100, 0)).await;
    let proxy = cluster.proxy_with(OnGap::Skip);
    cluster.read(&mut proxy.consumer(), 0, 600).await.assert_waits_at(100);
    assert_reports(&proxy, "accept-gap --before 300");
    cluster.accept_gaps(300).await;
    let consumed = cluster.read(&mut cluster.proxy().consumer(), 0, 5).await;
    assert_eq!(consumed.offsets(), Vec::from_iter((0..100).chain(300..310)));
}

#[tokio::test(start_paused = true)]
async fn accepting_too_much_moves_no_end_and_covers_no_later_loss() {
    let cluster = TestCluster::new(&tens(0..600, 0), 300);
    cluster.fixture.add(&tens(0..100, 0)).await;
    cluster.accept_gaps(1_000_000).await;
    assert_eq!(cluster.fixture.history().await.manifest.next_offset, Offset(100));
    let mut consumer = cluster.proxy().consumer();
    let around = Vec::from_iter((0..100).chain(300..600));
    assert_eq!(cluster.read(&mut consumer, 0, 5).await.offsets(), around);

    // A sidecar lists the hole and carries on, and then misses more.
    cluster.fixture.gap(100..300).await;
    cluster.fixture.add(&tens(300..400, 0)).await;
    cluster.broker.log().delete_before(500);
    cluster.read(&mut cluster.proxy().consumer(), 0, 60).await.assert_waits_at(400);
    cluster.fixture.gap(400..500).await;
    cluster.read(&mut cluster.proxy().consumer(), 0, 60).await.assert_waits_at(400);
}

#[tokio::test(start_paused = true)]
async fn a_store_without_any_archive_makes_consumers_retry_and_not_reset() {
    let cluster = TestCluster::new(&tens(0..110, 0), 100);
    let marker = std::mem::take(&mut cluster.fixture.bucket.contents().objects);
    let proxy = cluster.proxy();
    let mut consumer = proxy.consumer();
    cluster.read(&mut consumer, 50, 120).await.assert_waits_at(50);
    assert_eq!(consumer.list_offset(EARLIEST).await, Err(KafkaStorageError));
    assert_reports(&proxy, "there is no Frostline archive here");
    assert_eq!(cluster.read(&mut consumer, 100, 5).await.position, 110);
    cluster.fixture.bucket.contents().objects = marker;
    assert_eq!(cluster.read(&mut consumer, 50, 60).await.error, Some(OffsetOutOfRange));
}

#[tokio::test(start_paused = true)]
async fn read_committed_waits_for_a_marker_that_a_gap_may_hold() {
    let log = [
        plain(0..2, 0),
        transactional(1, 2..4),
        plain(4..6, 0),
        marker(1, 6, MarkerType::Commit),
        plain(7..9, 0),
        plain(9..10, 0),
    ];
    let cluster = TestCluster::new(&log, 9);
    cluster.fixture.add(&log[..3]).await;
    cluster.fixture.gap(6..7).await;
    cluster.fixture.add(&log[4..5]).await;
    let mut consumer = cluster.proxy().consumer();
    consumer.isolation = Isolation::ReadCommitted;
    cluster.read(&mut consumer, 0, 5).await.assert_waits_at(2);
    cluster.fixture.add(&log[3..4]).await;
    assert_eq!(cluster.read(&mut consumer, 2, 5).await.offsets(), [2, 3, 4, 5, 7, 8, 9]);
}

#[tokio::test(start_paused = true)]
async fn a_manifest_that_has_vanished_or_gone_back_is_not_an_empty_archive() {
    let cluster = TestCluster::new(&tens(0..110, 0), 100);
    cluster.fixture.add(&tens(0..50, 0)).await;
    let older = cluster.fixture.bucket.contents().objects[MANIFEST].clone();
    cluster.fixture.add(&tens(50..100, 0)).await;
    let served = cluster.proxy();
    assert_eq!(cluster.read(&mut served.consumer(), 0, 5).await.position, 110);

    let whole = cluster.fixture.bucket.contents().objects.remove(MANIFEST).unwrap();
    sleep(Duration::from_secs(2)).await;
    for proxy in [&served, &cluster.proxy()] {
        let mut consumer = proxy.consumer();
        cluster.read(&mut consumer, 10, 120).await.assert_waits_at(10);
        assert_eq!(consumer.list_offset(EARLIEST).await, Err(KafkaStorageError));
        assert_reports(proxy, "manifest.json: it is gone");
    }
    // As if the store were no longer mounted.
    let objects = std::mem::take(&mut cluster.fixture.bucket.contents().objects);
    cluster.read(&mut served.consumer(), 10, 120).await.assert_waits_at(10);
    cluster.fixture.bucket.contents().objects = objects;
    cluster.fixture.bucket.contents().objects.insert(MANIFEST.into(), older);
    cluster.read(&mut served.consumer(), 10, 5).await.assert_waits_at(10);
    assert_reports(&served, "gone back from revision");

    cluster.fixture.bucket.contents().objects.insert(MANIFEST.into(), whole);
    assert_eq!(
        cluster.read(&mut served.consumer(), 10, 5).await.offsets(),
        Vec::from_iter(10..110)
    );
}

#[tokio::test(start_paused = true)]
async fn out_of_range_takes_a_manifest_that_was_read_after_the_client_asked() {
    let cluster = TestCluster::new(&tens(0..110, 0), 100);
    let mut consumer = cluster.proxy().consumer();
    assert_eq!(cluster.read(&mut consumer, 10, 5).await.error, Some(OffsetOutOfRange));
    // No time passes, so the cache still says that there is no archive.
    cluster.fixture.add(&tens(0..100, 0)).await;
    assert_eq!(cluster.read(&mut consumer, 10, 5).await.offsets(), Vec::from_iter(10..110));
    cluster.fixture.trim(20).await;
    sleep(Duration::from_secs(2)).await;
    assert_eq!(cluster.read(&mut consumer, 10, 5).await.error, Some(OffsetOutOfRange));
}

#[tokio::test(start_paused = true)]
async fn clients_too_old_to_know_a_storage_error_get_one_that_they_retry() {
    let cluster = with_a_gap().await;
    for (version, error) in
        [(4, NotLeaderOrFollower), (5, NotLeaderOrFollower), (6, KafkaStorageError)]
    {
        let mut consumer = cluster.proxy().consumer();
        consumer.version = version;
        assert_eq!(consumer.fetch(Offset(100)).await.unwrap_err(), error);
    }
}

/// `a` is set at offset 0 and deleted at 3. The broker has expired the value, and cleaned the
/// tombstone away. The archive has the first `archived` batches.
async fn with_a_cleaned_tombstone(policy: Option<&'static str>, archived: usize) -> TestCluster {
    let log = ["a=1", "b=1", "c=1", "a", "d=1", "e=1"];
    let log: Vec<_> = log.into_iter().zip(0..).map(|(text, at)| keyed(0, at, text)).collect();
    let cluster = TestCluster::new(&log, 2);
    cluster.broker.log().policy = policy;
    cluster.broker.log().batches.retain(|batch| batch.header.base_offset.0 != 3);
    cluster.fixture.add(&log[..archived]).await;
    cluster
}

#[tokio::test(start_paused = true)]
async fn a_tombstone_that_only_the_archive_still_has_is_served() {
    for policy in [Some("compact,delete"), None] {
        let cluster = with_a_cleaned_tombstone(policy, 5).await;
        assert_eq!(cluster.table(&cluster.proxy()).await, (0, "b=1 c=1 d=1 e=1".into()));
    }
}

#[tokio::test(start_paused = true)]
async fn an_archive_that_may_have_missed_a_tombstone_is_not_shown() {
    for policy in [Some("compact,delete"), None] {
        for archived in [2, 3] {
            let cluster = with_a_cleaned_tombstone(policy, archived).await;
            let proxy = cluster.proxy();
            assert_eq!(cluster.table(&proxy).await, (2, "c=1 d=1 e=1".into()));
            assert_eq!(
                cluster.read(&mut proxy.consumer(), 0, 60).await.error,
                Some(OffsetOutOfRange)
            );
            assert_reports(&proxy, "may have missed a tombstone");
        }
    }
    let cluster = with_a_cleaned_tombstone(Some("compact,delete"), 1).await;
    cluster.accept_gaps(2).await;
    assert_eq!(cluster.table(&cluster.proxy()).await, (2, "c=1 d=1 e=1".into()));
}

#[tokio::test(start_paused = true)]
async fn evicted_keys_are_never_hidden_when_their_topic_becomes_compacted() {
    let evict = [Change::Evict { before: Offset(2) }];
    for policy in [Some("compact,delete"), None] {
        // The cleaner has removed a tombstone past the archive's end, which a pin may still hold.
        let cluster = with_a_cleaned_tombstone(policy, 2).await;
        cluster.fixture.commit(&orders(0), &evict).await;
        let proxy = cluster.proxy();
        cluster.read(&mut proxy.consumer(), 0, 60).await.assert_waits_at(0);
        assert_reports(&proxy, "consumers of its evicted records wait");
        assert_eq!(proxy.consumer().list_offset(EARLIEST).await, Ok(Offset::ZERO));
        assert_eq!(cluster.read(&mut proxy.consumer(), 2, 60).await.offsets(), [2, 4, 5]);

        // No pin had it.
        let cleaned = cluster.broker.log().batches.clone();
        let mut uploaded = cluster.fixture.upload(&orders(0), &cleaned, 2..6).await;
        uploaded.segment.cleaned = true;
        cluster.fixture.commit(&orders(0), &[Change::BrokerCompacts, add(uploaded)]).await;
        cluster.read(&mut proxy.consumer(), 0, 60).await.assert_waits_at(0);
        assert_reports(&proxy, "accept-gap --before 2");
        cluster.accept_gaps(2).await;
        assert_eq!(cluster.table(&proxy).await, (0, "a=1 b=1 c=1 d=1 e=1".into()));
    }
    let cluster = with_a_cleaned_tombstone(Some("compact,delete"), 5).await;
    cluster.fixture.commit(&orders(0), &evict).await;
    assert_eq!(cluster.table(&cluster.proxy()).await, (0, "b=1 c=1 d=1 e=1".into()));
}

#[tokio::test(start_paused = true)]
async fn a_fetch_in_a_hole_gets_the_next_batch_that_exists() {
    let one = |offset| plain(offset..offset + 1, 0);
    let cluster = TestCluster::new(&Vec::from_iter((0..12).map(one)), 10);
    cluster.segment(&[one(0)], 0..3).await;
    cluster.segment(&[], 3..5).await;
    cluster.segment(&[header(5..6).fill(&[]).unwrap(), one(6)], 5..10).await;
    // Nothing shows that these holes hide no tombstone.
    cluster.accept_gaps(10).await;
    let mut consumer = cluster.proxy().consumer();
    for (offset, next) in [(1, 6), (3, 6), (5, 6), (7, 10), (9, 10)] {
        let fetched = consumer.fetch(Offset(offset)).await.unwrap();
        assert_eq!(fetched.batches().unwrap()[0], one(next), "from {offset}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_the_filters_leave_out_never_waits_for_the_store() {
    let globs = |pattern: &str| vec![pattern.to_owned()].try_into().unwrap();
    let filters = [
        ("orders", TopicFilter { exclude: globs("ord*"), ..TopicFilter::default() }),
        ("orders", TopicFilter { include: Some(globs("audit")), ..TopicFilter::default() }),
        ("__consumer_offsets", TopicFilter::default()),
        ("counts-by-key-repartition", TopicFilter::default()),
    ];
    for ((name, topics), version) in filters.iter().flat_map(|it| [(it, 12), (it, 13)]) {
        let cluster = TestCluster::new(&tens(0..30, 0), 20);
        let reads = ReadSettings::default();
        let archive = cluster.archive(|_| Fault::Silence);
        let mut consumer =
            TestProxy::with(&cluster.broker, archive, reads, topics.clone()).consumer();
        consumer.id.topic = name.parse().unwrap();
        consumer.version = version;
        cluster.broker.log().id = consumer.id.clone();
        assert_eq!(consumer.list_offset(EARLIEST).await, Ok(Offset(20)));
        assert_eq!(consumer.list_offset(0).await, Ok(Offset(20)));
        assert_eq!(consumer.fetch(Offset(0)).await.unwrap_err(), OffsetOutOfRange);
        assert_eq!(cluster.read(&mut consumer, 20, 1).await.position, 30);
        assert_eq!(cluster.fixture.bucket.take_calls().len(), 0, "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_consumer_that_idles_at_the_brokers_end_costs_few_store_requests() {
    let cluster = TestCluster::new(&tens(0..30, 0), 20);
    cluster.fixture.add(&tens(0..30, 0)).await;
    let mut consumer = cluster.proxy().consumer();
    cluster.read(&mut consumer, 0, 5).await;
    cluster.fixture.bucket.take_calls();
    let began = Instant::now();
    while began.elapsed() < Duration::from_secs(600) {
        consumer.fetch(Offset(30)).await.unwrap();
    }
    let calls = cluster.fixture.bucket.take_calls().len();
    assert!(calls < 600 / 20, "{calls}");
}

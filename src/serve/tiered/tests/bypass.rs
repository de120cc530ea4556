//! Which tier answers a replay of offsets that both have.

use kafka_protocol::messages::MetadataRequest;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;

use super::*;
use crate::base::Timestamp;
use crate::base::globs::Rules;
use crate::format::Codec;
use crate::testing::batches::{build, record};

const HOUR: Duration = Duration::from_secs(3600);

impl TestCluster {
    /// Archives the first `archived` batches of `log`, all of which the broker has.
    async fn with_both(log: &[Batch], archived: usize) -> Self {
        let cluster = Self::new(log, 0);
        cluster.fixture.add(&log[..archived]).await;
        cluster
    }

    /// A consumer that gets one batch with each fetch.
    async fn bypassing(&self, archive: Archive, reads: ReadSettings) -> Consumer {
        let proxy = TestProxy::build(&self.broker, archive, reads, |settings| {
            settings.bypass_after = Rules::always(Some(HOUR));
        });
        let mut consumer = proxy.consumer();
        let topics = Some(vec![MetadataRequestTopic::default()]);
        consumer.connection.ask(&MetadataRequest::default().with_topics(topics), 12).await.unwrap();
        Consumer { max_bytes: 1, ..consumer }
    }

    /// Checks that `consumer` gets what it would without an archive. Returns the offsets at which
    /// the broker sent records.
    async fn served_by_broker(&self, consumer: &mut Consumer) -> Vec<i64> {
        let mut direct = TestProxy::new(&self.broker, ArchiveFixture::new().archive).consumer();
        direct.isolation = consumer.isolation;
        let expected = self.read(&mut direct, 0, 60).await;
        self.broker.log().served.clear();
        let consumed = self.read(consumer, 0, 60).await;
        assert_eq!((consumed.position, consumed.error), (self.broker.log().end().0, None));
        assert_eq!(consumed.records, expected.records);
        std::mem::take(&mut self.broker.log().served)
    }

    async fn replay(&self, isolation: Isolation) -> Vec<i64> {
        let consumer = self.bypassing(self.archive(|_| Fault::None), ReadSettings::default()).await;
        self.served_by_broker(&mut Consumer { isolation, ..consumer }).await
    }
}

#[tokio::test(start_paused = true)]
async fn the_broker_sends_only_what_is_not_archived_in_any_version() {
    let cluster = TestCluster::with_both(&[tens(0..30, 0), tens(30..70, 2)].concat(), 5).await;
    for version in [4, 11, 12, 13, 18] {
        let slow = cluster.archive(|_| Fault::Delay(Duration::from_millis(200)));
        let consumer = cluster.bypassing(slow, ReadSettings::default()).await;
        let served = cluster.served_by_broker(&mut Consumer { version, ..consumer }).await;
        assert_eq!(served, [50, 60], "version {version}");
    }
}

#[tokio::test(start_paused = true)]
async fn young_records_come_from_the_broker_until_they_are_old() {
    let Timestamp(now) = system(Instant::now(), 1).now();
    let chunk = |offset, time| {
        build(header(offset..offset + 1), Codec::None, &[record(offset, time, vec![0; 600_000])])
    };
    let log = [chunk(0, 1000), chunk(1, now), chunk(2, -1), chunk(3, 1000), chunk(4, i64::MAX)];
    let cluster = TestCluster::with_both(&log, 5).await;
    assert_eq!(cluster.replay(Isolation::ReadUncommitted).await, [1, 2, 4]);
    sleep(HOUR).await;
    assert_eq!(cluster.replay(Isolation::ReadUncommitted).await, [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn the_broker_answers_for_a_gap_and_for_transactions_that_only_it_can_decide() {
    let log = [
        transactional(1, 0..2),
        marker(1, 2, MarkerType::Abort),
        transactional(2, 3..5),
        marker(2, 5, MarkerType::Commit),
        plain(6..8, 0),
        transactional(3, 8..10),
        marker(3, 10, MarkerType::Abort),
    ];
    let cluster = TestCluster::with_both(&log, 3).await;
    cluster.fixture.gap(5..6).await;
    cluster.fixture.add(&log[4..6]).await;
    cluster.accept_gaps(6).await;
    // After the gap, the broker also answers while the next index loads.
    assert_eq!(cluster.replay(Isolation::ReadUncommitted).await, [5, 6, 10]);
    assert_eq!(cluster.replay(Isolation::ReadCommitted).await, [3, 5, 6, 8, 10]);
}

#[tokio::test(start_paused = true)]
async fn the_broker_answers_from_where_its_epochs_differ() {
    let other_leader = [tens(0..20, 1), tens(20..40, 3)].concat();
    for (archived, expected) in [
        (tens(0..40, 1), &[20, 30][..]),
        ([tens(0..20, 1), tens(20..40, 2)].concat(), &[20, 30]),
        (tens(0..40, 4), &[0, 10, 20, 30]),
    ] {
        let cluster = TestCluster::new(&other_leader, 0);
        cluster.fixture.add(&archived).await;
        assert_eq!(cluster.replay(Isolation::ReadUncommitted).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_past_the_brokers_high_watermark_is_served() {
    let cluster = TestCluster::with_both(&tens(0..40, 0), 4).await;
    cluster.broker.log().high_watermark = Offset(20);
    let consumer =
        cluster.bypassing(cluster.archive(|_| Fault::None), ReadSettings::default()).await;
    let consumed = cluster.read(&mut Consumer { max_bytes: 1 << 20, ..consumer }, 0, 5).await;
    assert_eq!((consumed.position, cluster.broker.log().served.len()), (20, 0));
}

#[tokio::test(start_paused = true)]
async fn the_broker_answers_unless_the_topic_is_known_not_to_be_compacted() {
    let cluster = TestCluster::with_both(&tens(0..20, 0), 2).await;
    for policy in [Some("compact"), Some("compact,delete"), None] {
        cluster.broker.log().policy = policy;
        assert_eq!(cluster.replay(Isolation::ReadUncommitted).await, [0, 10], "{policy:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_broker_answers_within_seconds_whatever_fails_in_the_store() {
    let cluster = TestCluster::with_both(&tens(0..30, 0), 3).await;
    for is_silent in [false, true] {
        // The manifest, its copy, the listing, the index and the records.
        for first_failure in 0..5 {
            let calls = std::sync::atomic::AtomicUsize::new(0);
            let archive = cluster.archive(move |_| match calls.fetch_add(1, Relaxed) {
                nth if nth < first_failure => Fault::None,
                _ if is_silent => Fault::Silence,
                _ => Fault::Fail(ErrorKind::Unavailable),
            });
            let mut consumer = cluster.bypassing(archive, ReadSettings::default()).await;
            let began = Instant::now();
            assert_eq!(cluster.served_by_broker(&mut consumer).await, [0, 10, 20]);
            assert!(
                began.elapsed() < Duration::from_secs(3),
                "{:?} after {first_failure} calls, {is_silent}",
                began.elapsed()
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_quota_slows_a_bypass_and_does_not_end_it() {
    let cluster = TestCluster::with_both(&tens(0..30, 0), 3).await;
    let reads = ReadSettings { quota: Some(20), ..ReadSettings::default() };
    let mut consumer = cluster.bypassing(cluster.archive(|_| Fault::None), reads).await;
    let began = Instant::now();
    assert_eq!(cluster.served_by_broker(&mut consumer).await, [0; 0]);
    assert!(began.elapsed() > Duration::from_secs(10));
}

#[tokio::test(start_paused = true)]
async fn a_replay_goes_from_deleted_offsets_through_bypassed_ones_to_live_ones() {
    let cluster = TestCluster::with_both(&tens(0..60, 0), 5).await;
    cluster.broker.log().delete_before(20);
    let mut consumer =
        cluster.bypassing(cluster.archive(|_| Fault::None), ReadSettings::default()).await;
    assert_eq!(cluster.read(&mut consumer, 0, 5).await.offsets(), Vec::from_iter(0..60));
    assert_eq!(cluster.broker.log().served, [50]);
}

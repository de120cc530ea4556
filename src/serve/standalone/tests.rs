//! What the bucket-only listener asks of the store, under paused time.

use std::time::Duration;

use kafka_protocol::ResponseError::{KafkaStorageError, LeaderNotAvailable};
use kafka_protocol::messages::MetadataRequest;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use tokio::time::sleep;

use super::*;
use crate::archive::Archive;
use crate::format::Offset;
use crate::protocol::{ListenerLimits, text};
use crate::replay::Catalog;
use crate::serve::tiered::{EARLIEST, LATEST, ReadSettings};
use crate::testing::batches::tens;
use crate::testing::proxy::{Consumer, connect};
use crate::testing::store::Fault;
use crate::testing::{ArchiveFixture, orders, system, topic_id};

/// A client of a new listener, whose store takes 20 ms for each request.
fn serve(fixture: &ArchiveFixture) -> Consumer {
    let acceptor = Acceptor::new(ListenerLimits::default(), None);
    let store = fixture.bucket.store(|_| Fault::Delay(Duration::from_millis(20)));
    let system = system(fixture.began, 1);
    let archive = Archive::new(store, system.clone(), 1 << 20);
    let catalog = Catalog::new(archive, None, Duration::from_secs(1));
    let dir = tempfile::tempdir().unwrap();
    let server = StandaloneServer {
        tiers: TieredStorage::new(catalog, ReadSettings::default(), acceptor.fetch_memory.clone()),
        policies: Rules::always(Policy::default()),
        embedded: None,
        groups: Groups::open(dir.path(), system).unwrap(),
        users: None,
        advertise: None,
    };
    let (consumer, client) = connect(&acceptor);
    tokio::spawn(async move { (server.handle_connection(client).await, dir) });
    consumer
}

#[tokio::test(start_paused = true)]
async fn metadata_for_many_topics_is_quick_and_reads_no_manifest() {
    let fixture = ArchiveFixture::new();
    let names: Vec<_> = (0..1500).map(|nth| format!("topic-{nth}")).collect();
    for (name, number) in names.iter().zip(1..) {
        let topic = name.parse().unwrap();
        let topic_id = topic_id(number);
        fixture.commit(&PartitionId { topic, topic_id, ..orders(0) }, &[]).await;
    }
    let by_name = |name| MetadataRequestTopic::default().with_name(Some(text(name).into()));
    for asked in [None, Some(names.iter().map(by_name).collect())] {
        fixture.bucket.take_calls();
        let request = MetadataRequest::default().with_topics(asked);
        let began = Instant::now();
        let topics = serve(&fixture).connection.ask(&request, 12).await.unwrap().topics;
        assert_eq!(topics.iter().filter(|topic| topic.partitions.len() == 1).count(), 1500);
        println!("{:?}", began.elapsed());
        assert!(began.elapsed() < Duration::from_secs(5), "{:?}", began.elapsed());
        assert!(
            fixture.bucket.take_calls().iter().all(|call| !call.key.ends_with("manifest.json"))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_consumer_costs_few_requests_and_still_gets_new_records() {
    for version in [12, 13] {
        let fixture = ArchiveFixture::new();
        fixture.add(&tens(0..10, 0)).await;
        let mut consumer = serve(&fixture);
        consumer.version = version;
        let mut requests_in = async |seconds| {
            let began = Instant::now();
            while began.elapsed() < Duration::from_secs(seconds) {
                assert_eq!(consumer.fetch(Offset(10)).await.unwrap().next_offset, Offset(10));
            }
            fixture.bucket.take_calls().len()
        };
        requests_in(30).await;
        let at_first = requests_in(60).await;
        let later = requests_in(600).await;
        println!("{:.3} requests a second", later as f64 / 600.0);
        assert!(at_first < 60 / 20 && later < 600 / 20, "{at_first} and {later}");

        fixture.add(&tens(10..20, 0)).await;
        let added_at = Instant::now();
        while consumer.fetch(Offset(10)).await.unwrap().next_offset < Offset(20) {
            assert!(added_at.elapsed() < Duration::from_secs(42));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_that_has_vanished_is_not_an_empty_or_unknown_topic() {
    for file in ["manifest.json", "topic.json"] {
        let fixture = ArchiveFixture::new();
        fixture.add(&tens(0..20, 0)).await;
        let mut served = serve(&fixture);
        served.version = 12;
        assert_eq!(served.fetch(Offset(0)).await.unwrap().next_offset, Offset(20));
        let key = fixture.bucket.keys(file).remove(0);
        let bytes = fixture.bucket.contents().objects.remove(&key).unwrap();
        sleep(Duration::from_secs(5)).await;
        let mut new = serve(&fixture);
        for consumer in [&mut served, &mut new] {
            assert_eq!(consumer.fetch(Offset(10)).await.unwrap_err(), KafkaStorageError, "{file}");
            for time in [EARLIEST, LATEST, 0] {
                assert_eq!(consumer.list_offset(time).await, Err(KafkaStorageError));
            }
            let all = MetadataRequest::default().with_topics(None);
            let listed = consumer.connection.ask(&all, 12).await.unwrap().topics;
            let expected = if file == "topic.json" { LeaderNotAvailable.code() } else { 0 };
            assert_eq!(listed[0].error_code, expected);
        }
        fixture.bucket.contents().objects.insert(key, bytes);
        sleep(Duration::from_secs(5)).await;
        assert_eq!(served.fetch(Offset(10)).await.unwrap().next_offset, Offset(20));
    }
}

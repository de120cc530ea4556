//! The tier boundary between the archive and one real broker, seen through a bare client.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, Weak};

use kafka_protocol::ResponseError::{KafkaStorageError, OffsetOutOfRange};
use kafka_protocol::messages::DeleteTopicsRequest;

use crate::limits::{BUDGETS, assert_readable_among_bad_connections};
use crate::support::clients::{COMMITTED, kcat_read};
use crate::support::frostline::{Frostline, Service, UNCOMPRESSED};
use crate::support::kafka::Kafka;
use crate::support::logs::{batch, offsets_in, write_segment};
use crate::support::minio::Minio;
use crate::support::process::{wait_for, wait_until};
use crate::support::tap::Tap;
use crate::support::wire::{Client, EARLIEST, LATEST, fetch_request, len, produce_request, text};

/// One broker for the tests that overlap in time. Each has its own topics and its own archive.
pub fn broker() -> Arc<Kafka> {
    static SHARED: Mutex<Weak<Kafka>> = Mutex::new(Weak::new());
    let mut shared = SHARED.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let kafka = shared.upgrade().unwrap_or_else(|| Arc::new(Kafka::start(1)));
    *shared = Arc::downgrade(&kafka);
    kafka
}

/// A topic whose partitions each hold offsets `start..end` on the broker, and `archived` in the
/// bucket, there with records of `bytes`.
pub fn tiered(
    kafka: &Kafka,
    frostline: &Frostline,
    topic: &str,
    partitions: i32,
    archived: (std::ops::Range<i64>, usize),
    live: std::ops::Range<i64>,
) {
    kafka.create_topic(topic, partitions, &[("retention.ms", "-1")]);
    let mut client = kafka.client();
    let logs = frostline.path(&format!("logs-{}", kafka.topic_id(topic)));
    let first = write_segment(&logs.join(format!("{topic}-0")), archived.0, archived.1);
    for partition in 0..partitions {
        (0..live.end).for_each(|offset| client.produce(topic, partition, produced(offset)));
        assert_eq!(client.delete_records(topic, partition, live.start), 0);
        let dir = logs.join(format!("{topic}-{partition}"));
        std::fs::create_dir_all(&dir).unwrap();
        std::fs::write(
            dir.join("partition.metadata"),
            format!("version: 0\ntopic_id: {}", kafka.topic_id(topic)),
        )
        .unwrap();
        (partition > 0)
            .then(|| std::fs::hard_link(&first, dir.join(first.file_name().unwrap())).unwrap());
    }
    // Large records are for the tests that count bytes.
    let config = if archived.1 > 1000 { UNCOMPRESSED } else { "" };
    let import = format!("offload --log-dir {} --once --tail --assume-committed", logs.display());
    frostline.spawn(&import, config).finish();
}

/// The record for `offset` as a producer sends it, with a base offset of zero.
fn produced(offset: i64) -> Vec<u8> {
    [&[0; 8], &batch(offset, 20)[8..]].concat()
}

/// A connection to the proxy's port for broker 1.
pub fn proxy_client(proxy: &Service) -> Client {
    Client::new(proxy.port).metadata(None);
    Client::new(proxy.port + 2)
}

#[test]
fn both_tiers_look_like_one_log() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    tiered(&kafka, &frostline, "one", 2, (5..25, 20), 20..40);
    let proxy = frostline.proxy(kafka.port(1), "");
    let mut client = proxy_client(&proxy);
    let time = |offset: i64| 1_700_000_000_000 + offset;
    let found = [EARLIEST, LATEST, -3, 0, time(12), time(30), time(99)]
        .map(|query| client.list_offset("one", 0, query));
    assert_eq!(found, [5, 40, 39, 5, 12, 30, -1].map(Ok));
    let cold = client.fetch("one", 0, 7);
    assert_eq!(
        (
            offsets_in(&cold.records)[0],
            cold.log_start_offset,
            cold.last_stable_offset,
            cold.high_watermark
        ),
        (7, 5, 40, 40)
    );
    let mixed = wait_for("both in one reply", || {
        Some(client.fetch_all(&fetch_request("one", [(0, 7), (1, 38)]))).filter(|both| {
            both.iter().all(|answer| len(answer) > 0 && answer.log_start_offset == 5)
        })
    });
    assert_eq!(offsets_in(&mixed[1].records), [38, 39]);
    assert_eq!(
        [4, 41].map(|offset| client.fetch("one", 0, offset).error_code),
        [OffsetOutOfRange.code(); 2]
    );
    let as_follower =
        client.fetch_all(&fetch_request("one", [(0, 7)]).with_replica_id((-2).into()));
    assert_eq!(as_follower[0].error_code, OffsetOutOfRange.code());

    client.send(&produce_request("one", 0, produced(40)).with_acks(0), 9).unwrap();
    assert_eq!(offsets_in(&client.fetch("one", 0, 40).records), [40]);
    client.send(&produce_request("absent", 0, batch(0, 20)).with_acks(0), 9).unwrap();
    assert!(client.is_closed());
}

#[test]
fn a_stalled_store_delays_no_live_partition_and_readers_share_one_download() {
    let kafka = broker();
    let minio = Minio::start();
    let mut frostline = Frostline::on(&minio);
    let (tap, url) = Tap::start(minio.port);
    tiered(&kafka, &frostline, "stalled", 2, (0..10, 100_000), 10..12);
    frostline.set("AWS_ENDPOINT_URL", &url);
    let proxy = frostline.proxy(kafka.port(1), "[storage]\ntimeout = '10m'");
    let mut readers: Vec<_> = (0..20).map(|_| proxy_client(&proxy)).collect();
    tap.hold(true);
    for reader in &mut readers {
        let answers = reader
            .fetch_all(&fetch_request("stalled", [(0, 0), (1, 10)]).with_max_wait_ms(600_000));
        assert_eq!(
            (answers[0].error_code, len(&answers[0]), offsets_in(&answers[1].records)),
            (0, 0, vec![10, 11])
        );
    }
    // A live record that arrives while the fetch waits for the store ends the wait.
    readers[0]
        .send(&fetch_request("stalled", [(0, 0), (1, 12)]).with_max_wait_ms(600_000), 12)
        .unwrap();
    kafka.client().produce("stalled", 1, produced(12));
    let reply: kafka_protocol::messages::FetchResponse = readers[0].receive(12).unwrap();
    assert_eq!(offsets_in(&reply.responses[0].partitions[1].records), [12]);
    tap.hold(false);
    std::thread::scope(|scope| {
        for reader in &mut readers {
            scope.spawn(|| {
                assert_eq!(
                    offsets_in(&reader.fetch("stalled", 0, 0).records),
                    Vec::from_iter(0..10)
                )
            });
        }
    });
    assert!(tap.received.load(std::sync::atomic::Ordering::Relaxed) < 1_500_000);
}

#[test]
fn a_store_failure_is_retriable_and_never_out_of_range() {
    let kafka = broker();
    let mut minio = Minio::start();
    let frostline = Frostline::on(&minio);
    tiered(&kafka, &frostline, "outage", 1, (0..10, 20), 10..12);
    minio.kill();
    let proxy = frostline.proxy(kafka.port(1), "");
    let mut client = proxy_client(&proxy);
    assert_eq!(client.fetch("outage", 0, 0).error_code, KafkaStorageError.code());
    assert_eq!(client.list_offset("outage", 0, EARLIEST), Err(KafkaStorageError.code()));
    assert_eq!(offsets_in(&client.fetch("outage", 0, 10).records), [10, 11]);
    minio.resume();
    wait_until("the archive to be back", || len(&client.fetch("outage", 0, 0)) > 0);
}

#[test]
fn large_batches_take_turns_within_the_memory_budget() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    tiered(&kafka, &frostline, "large", 50, (0..1, 30 << 20), 1..2);
    let proxy = frostline.proxy(kafka.port(1), "cache_size = '64MiB'\nfetch_memory = '128MiB'");
    let request =
        fetch_request("large", (0..50).map(|partition| (partition, i64::from(partition == 49))));
    let stalled: Vec<_> = (0..6).map(|_| proxy_client(&proxy)).collect();
    let cold_only = fetch_request("large", [(0, 0)]).with_max_wait_ms(60_000);
    let _stalled: Vec<_> = stalled
        .into_iter()
        .map(|mut client| (client.send(&cold_only, 12).unwrap(), client))
        .collect();
    let mut client = proxy_client(&proxy);
    let mut served = BTreeSet::new();
    wait_until("every partition's turn", || {
        // The client never reorders or advances its partitions, so any fairness is the proxy's.
        (0..20).any(|_| {
            let answers = client.fetch_all(&request);
            assert!(answers.iter().all(|answer| answer.error_code == 0));
            assert!(answers.iter().filter(|answer| len(answer) > 1 << 20).count() <= 1);
            served.extend(
                answers
                    .iter()
                    .filter(|answer| len(answer) > 0)
                    .map(|answer| answer.partition_index),
            );
            served.len() == 50
        })
    });
    let peak = proxy.process.peak_mebibytes();
    println!("peak {peak} MiB");
    // The cache, the fetch budget, downloads in flight, and the process itself.
    assert!(peak < 64 + 128 + 64 + 32, "{peak} MiB");
}

#[test]
fn a_recreated_topic_never_gets_the_old_ones_archive() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    tiered(&kafka, &frostline, "reborn", 1, (0..10, 20), 10..12);
    let proxy = frostline.proxy(kafka.port(1), "");
    let mut client = proxy_client(&proxy);
    assert_eq!(offsets_in(&client.fetch("reborn", 0, 0).records).len(), 10);
    kafka.client().call(
        &DeleteTopicsRequest::default()
            .with_topic_names(vec![text("reborn").into()])
            .with_timeout_ms(60_000),
        5,
    );
    wait_until("the deletion", || kafka.leader("reborn", 0).is_none());
    tiered(&kafka, &Frostline::on_disk(), "reborn", 1, (0..1, 20), 10..12);
    assert_eq!(client.fetch("reborn", 0, 0).error_code, OffsetOutOfRange.code());
    assert_eq!(client.list_offset("reborn", 0, EARLIEST), Ok(10));
}

#[test]
fn a_topic_that_is_not_archived_does_not_depend_on_the_store() {
    let kafka = broker();
    let mut minio = Minio::start();
    let frostline = Frostline::on(&minio);
    tiered(&kafka, &Frostline::on_disk(), "scratch", 1, (0..1, 20), 10..12);
    minio.kill();
    for filter in ["exclude_topics = ['scr*']", "topics = ['orders']", "[offload]\ntopics = ['a']"]
    {
        let proxy = frostline.proxy(kafka.port(1), filter);
        assert_eq!(kcat_read(proxy.port, "scratch", COMMITTED, "-o beginning").len(), 2);
        assert_eq!(proxy_client(&proxy).delete_records("scratch", 0, 10), 0);
    }
}

#[test]
fn a_thousand_bad_connections_leave_a_good_consumer_of_the_proxy_unharmed() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    tiered(&kafka, &frostline, "orders", 1, (0..300, 100_000), 300..310);
    let proxy = frostline.proxy(kafka.port(1), BUDGETS);
    drop(proxy_client(&proxy));
    assert_readable_among_bad_connections(&proxy, proxy.port + 2, 310);
}

//! Three brokers and three sidecars, under SIGKILL and a store outage.

use std::sync::atomic::Ordering::Relaxed;

use crate::support::assert_same;
use crate::support::clients::{Java, UNCOMMITTED, brief, kcat_read};
use crate::support::frostline::{Frostline, Service, UNCOMPRESSED};
use crate::support::kafka::Kafka;
use crate::support::minio::Minio;
use crate::support::process::wait_until;
use crate::support::tap::Tap;
use crate::support::wire::{EARLIEST, LATEST};

const BURST: &str = "send none 2 1500 4000";

#[test]
fn every_acknowledged_record_survives_kills_and_an_outage_longer_than_retention() {
    let mut minio = Minio::start();
    let mut kafka = Kafka::start(3);
    let mut frostline = Frostline::on(&minio);
    let (tap, url) = Tap::start(minio.port);
    frostline.set("AWS_ENDPOINT_URL", &url);
    kafka.create_topic("ledger", 2, &[("retention.ms", "5000"), ("min.insync.replicas", "2")]);
    let log_dirs: Vec<_> = kafka.ids().map(|id| kafka.log_dir(id)).collect();
    let start = |id: i32| {
        let config = format!("max_lag = '2s'\ntakeover_after = '4s'\n{UNCOMPRESSED}");
        Some(frostline.sidecar(&log_dirs[id as usize - 1], &config))
    };
    let mut sidecars: Vec<Option<Service>> = kafka.ids().map(start).collect();
    let mut producer =
        Java::start("Produce", kafka.port(1), "ledger", &["delivery.timeout.ms=200000"]);
    let ends = |kafka: &Kafka| kafka.offsets("ledger", 2, LATEST);

    (0..5).for_each(|_| drop(producer.ask(BURST)));
    frostline.wait_for_archive("ledger", &ends(&kafka));
    let log: u64 =
        frostline.listed("ledger", "bytes").iter().map(|bytes| bytes.as_u64().unwrap()).sum();
    let ratio = tap.sent.load(Relaxed) as f64 / log as f64;
    println!("a calm run sent {ratio:.3} times the log");
    assert!(log > 30_000_000 && ratio <= 1.1, "{ratio} times {log} bytes");

    // Each sidecar dies once under load, so every partition loses its writer at some point.
    for id in kafka.ids() {
        producer.tell(BURST);
        sidecars[id as usize - 1] = None;
        producer.answer();
        frostline.wait_for_archive("ledger", &ends(&kafka));
        sidecars[id as usize - 1] = start(id);
    }

    let leader = kafka.leader("ledger", 0).unwrap();
    (0..3).for_each(|_| producer.tell(BURST));
    kafka.kill(leader);
    producer.answer();
    minio.kill();
    (0..3).for_each(|_| drop(producer.ask(BURST)));
    let written = ends(&kafka);
    wait_until("retention to delete what is not archived", || {
        kafka.offsets("ledger", 2, EARLIEST) == written
    });
    let pinning_broker = leader % 3 + 1;
    let pinned = |sidecar: &Service| {
        sidecar.metric("frostline_pinned_bytes") > 15e6
            && sidecar.metric("frostline_unarchived_bytes") > 0.0
    };
    wait_until("the pins to show", || {
        pinned(sidecars[pinning_broker as usize - 1].as_ref().unwrap())
    });

    // Now pins are the only copy. Their sidecars die too, and the dead broker returns without them.
    sidecars.clear();
    sidecars = kafka.ids().map(start).collect();
    kafka.restart(leader);
    producer.tell(BURST);
    kafka.kill(pinning_broker);
    producer.answer();
    minio.resume();
    frostline.wait_for_archive("ledger", &ends(&kafka));
    wait_until("any gap to be filled", || {
        frostline.listed("ledger", "gaps").iter().all(|gaps| gaps == &serde_json::json!([]))
    });
    drop((sidecars, kafka));

    let replayed = kcat_read(frostline.serve("").port, "ledger", UNCOMMITTED, "-o beginning");
    assert_same("the replay", &brief(&replayed), &producer.all());
    assert!(!frostline.ok("verify --deep").contains("superseded"));
}

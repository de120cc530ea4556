//! The embedded log under kills, a full disk, an outage and the loss of its disk.

use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};

use kafka_protocol::ResponseError::KafkaStorageError;
use kafka_protocol::records::Record;

use crate::support::assert_same;
use crate::support::clients::{COMMITTED, brief, kcat_read};
use crate::support::frostline::Frostline;
use crate::support::logs::{batch, encode, files, record};
use crate::support::minio::Minio;
use crate::support::process::{Process, free_ports, wait_until};
use crate::support::wire::{Client, EARLIEST, LATEST, produce_request};

/// The records are dated 2023, so the limit by age is off.
pub const SMALL: &str =
    "segment.bytes = 20000\nlocal.retention.bytes = 40000\nlocal.retention.ms = -1";

#[track_caller]
pub fn assert_holds(port: u16, offsets: std::ops::Range<i64>) {
    let expected: Vec<_> = offsets.map(|offset| format!("0 {offset} {offset:020}")).collect();
    assert_same(
        "the log",
        &brief(&kcat_read(port, "orders", COMMITTED, "-o beginning")),
        &expected,
    );
}

pub fn fill(port: u16, offsets: std::ops::Range<i64>) {
    let mut client = Client::new(port);
    client.metadata(Some("orders"));
    offsets.for_each(|offset| client.produce("orders", 0, batch(offset, 4000)));
}

#[test]
fn a_hundred_kills_under_load_lose_and_repeat_nothing() {
    let frostline = Frostline::on_disk();
    let port = free_ports(2) + 1;
    let acknowledged = AtomicI64::new(0);
    let done = AtomicBool::new(false);
    // An idempotent producer, which sends each record again until it is acknowledged.
    let produce = || {
        while !done.load(Relaxed) {
            let Ok(mut client) = TcpStream::connect(("127.0.0.1", port)).map(Client) else {
                std::thread::yield_now();
                continue;
            };
            while !done.load(Relaxed) {
                let number = acknowledged.load(Relaxed);
                let record = Record {
                    producer_id: 7,
                    producer_epoch: 0,
                    sequence: number as i32,
                    ..record(number, 1000)
                };
                let Some(reply) =
                    client.try_call(&produce_request("orders", 0, encode(&[record])), 9)
                else {
                    break;
                };
                let answer = &reply.responses[0].partition_responses[0];
                assert_eq!((answer.error_code, answer.base_offset), (0, number));
                acknowledged.store(number + 1, Relaxed);
            }
        }
    };
    let mut node = frostline.embedded(port, SMALL);
    fill(port, 0..0);
    std::thread::scope(|scope| {
        let producer = scope.spawn(produce);
        for kill in 0..=100 {
            // Before every tenth kill, the process runs long enough to upload and evict.
            let target = acknowledged.load(Relaxed) + 1 + kill % 23;
            let segments = frostline.listed("orders", "segments");
            let archived = || kill % 10 != 0 || frostline.listed("orders", "segments") != segments;
            wait_until("more records", || {
                producer.is_finished() || (acknowledged.load(Relaxed) >= target && archived())
            });
            if kill < 100 {
                node.process.kill();
                node = frostline.embedded(port, SMALL);
            }
        }
        done.store(true, Relaxed);
    });
    wait_until("eviction", || {
        !frostline.path("data/log/orders-0/00000000000000000000.log").exists()
    });
    assert_holds(port, 0..acknowledged.load(Relaxed));
    frostline.ok("verify --deep");
}

#[test]
fn a_full_disk_is_an_error_and_loses_nothing_acknowledged() {
    let frostline = Frostline::on_disk();
    let port = free_ports(2) + 1;
    let mut node = frostline.embedded(port, "");
    fill(port, 0..10);
    node.process.limit_file_size(Some(42_000));
    let refused = Client::new(port)
        .call(&produce_request("orders", 0, batch(10, 4000)), 9)
        .responses
        .remove(0)
        .partition_responses
        .remove(0);
    assert!(
        refused.error_code == KafkaStorageError.code()
            && refused.error_message.unwrap().contains("free space")
    );
    node.process.limit_file_size(None);
    fill(port, 10..12);
    node.process.kill();
    let _again = frostline.embedded(port, "");
    assert_holds(port, 0..12);
}

#[test]
fn nothing_is_evicted_during_an_outage_and_an_empty_disk_continues_from_the_bucket() {
    let mut minio = Minio::start();
    let frostline = Frostline::on(&minio);
    let port = free_ports(2) + 1;
    let on_disk = || files(&frostline.path("data/log"), "log").len();
    let mut node = frostline.embedded(port, SMALL);
    fill(port, 0..1);
    frostline.wait_for_archive("orders", &[0]);
    minio.kill();
    fill(port, 1..42);
    node.process.wait_for_log("cannot evict");
    node.process.kill();
    node = frostline.embedded(port, SMALL);
    node.process.wait_for_log("keeping everything locally");
    assert_holds(port, 0..42);
    assert_eq!(on_disk(), 11);
    Process::spawn(
        std::process::Command::new("cp")
            .arg("-r")
            .arg(frostline.path("data"))
            .arg(frostline.path("backup")),
    )
    .finish();
    minio.resume();
    wait_until("the local tier to shrink", || on_disk() == 3);
    assert_holds(port, 0..42);

    frostline.wait_for_archive("orders", &[40]);
    node.process.kill();
    std::fs::remove_dir_all(frostline.path("data")).unwrap();
    node = frostline.embedded(port, SMALL);
    node.process.wait_for_log("continuing where the archive ends partition=orders-0 offset=40");
    assert_eq!(
        [EARLIEST, LATEST].map(|query| Client::new(port).list_offset("orders", 0, query)),
        [Ok(0), Ok(40)]
    );
    fill(port, 40..50);
    frostline.wait_for_archive("orders", &[48]);
    assert_holds(port, 0..50);
    assert!(!frostline.ok("verify --deep").contains("superseded"));

    let stale = frostline.run("run --listen 127.0.0.1:0 --data-dir backup");
    assert!(stale.code == 1 && stale.err.contains("knows nothing of"), "{}", stale.err);
}

#[test]
fn retention_reaches_the_archive() {
    let frostline = Frostline::on_disk();
    let port = free_ports(2) + 1;
    let _node = frostline.embedded(port, &format!("{SMALL}\nretention.bytes = 100000"));
    fill(port, 0..20);
    wait_until("eviction", || files(&frostline.path("data/log"), "log").len() == 3);
    fill(port, 20..38);
    wait_until("the archive to be trimmed", || frostline.listed("orders", "start_offset") == [12]);
    assert_holds(port, 12..38);
}

#[test]
fn a_backfill_of_old_records_does_not_expire_the_younger_archive_before_it() {
    let frostline = Frostline::on_disk();
    let port = free_ports(2) + 1;
    let defaults = "segment.ms = 100\nlocal.retention.bytes = 0\nretention.ms = 86400000";
    let _node = frostline.embedded(port, defaults);
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    let evicted_to = |base: i64| {
        wait_until("eviction", || {
            !frostline.path(&format!("data/log/orders-0/{:020}.log", base - 1)).exists()
        })
    };
    fill(port, 0..0);
    Client::new(port).produce("orders", 0, encode(&[Record { timestamp: now, ..record(0, 20) }]));
    evicted_to(1);
    fill(port, 1..2);
    evicted_to(2);
    assert_holds(port, 0..2);
}

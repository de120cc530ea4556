//! The embedded log and its prefix: who owns it, and what it must hold.

use std::collections::BTreeSet;
use std::process::Command;

use kafka_protocol::messages::DeleteTopicsRequest;
use kafka_protocol::records::Record;
use rustix::process::Signal;

use crate::embedded_faults::{SMALL, assert_holds, fill};
use crate::support::frostline::{Frostline, assert_fails};
use crate::support::kafka::tool;
use crate::support::logs::{batch, encode, files, offsets_in, record};
use crate::support::minio::Minio;
use crate::support::process::{Process, free_ports, wait_until};
use crate::support::wire::{Client, EARLIEST, produce_request, text};

fn on_disk(frostline: &Frostline) -> usize {
    files(&frostline.path("data/log"), "log").len()
}

#[test]
fn of_two_logs_on_one_prefix_only_one_takes_writes_and_evicts() {
    let first = Frostline::on_disk();
    let port = free_ports(4) + 1;
    let second = Frostline { store: first.store.clone(), ..Frostline::on_disk() };
    let owner = first.embedded(port, SMALL);
    fill(port, 0..10);
    first.wait_for_archive("orders", &[8]);
    assert_fails(second.run("run --listen 127.0.0.1:0"), 1, "another embedded log is running");
    fill(port, 10..11);

    owner.process.signal(Signal::STOP);
    let _successor = second.embedded(port + 2, SMALL);
    fill(port + 2, 8..30);
    owner.process.signal(Signal::CONT);
    owner.wait_for_status("has taken this prefix over");
    let before = on_disk(&first);
    let refusal = Client::new(port).call(&produce_request("orders", 0, batch(11, 4000)), 9);
    assert_ne!(refusal.responses[0].partition_responses[0].error_code, 0);

    second.wait_for_archive("orders", &[28]);
    assert_holds(port + 2, 0..30);
    assert!(!second.ok("verify --deep").contains("superseded"));
    let unarchived = Client::new(port).fetch("orders", 0, 8);
    assert_eq!(offsets_in(&unarchived.records), [8, 9, 10]);
    assert_eq!(on_disk(&first), before);
}

#[test]
fn a_mistyped_store_is_refused_by_the_log_and_by_a_server() {
    let mut frostline = Frostline::on_disk();
    let port = free_ports(2) + 1;
    let mut node = frostline.embedded(port, SMALL);
    fill(port, 0..22);
    wait_until("eviction", || on_disk(&frostline) == 3);
    assert!(node.process.terminate().success());

    let right = frostline.store.clone();
    frostline.store = format!("{right}e");
    assert_fails(frostline.run(RUN), 1, "it lacks offsets 0 to 11 of orders-0");
    assert_fails(frostline.run("serve --listen 127.0.0.1:0"), 1, "no Frostline archive");
    assert!(!frostline.path("storee").exists());

    let typo = std::mem::replace(&mut frostline.store, right);
    node = frostline.embedded(port, SMALL);
    assert_holds(port, 0..22);
    assert!(node.process.terminate().success());

    frostline.store = typo;
    let lost = format!("run --listen 127.0.0.1:{port} --data-dir data --archive-is-lost");
    let mut node = frostline.spawn(&lost, "");
    node.wait_for_log("listening");
    frostline.wait_for_archive("orders", &[20]);
    assert_holds(port, 12..22);
}

fn copy(frostline: &Frostline, from: &str, to: &str) {
    Process::spawn(Command::new("cp").current_dir(&frostline.dir).args(["-a", from, to])).finish();
}

fn swap(frostline: &Frostline, left: &str, right: &str) {
    for (from, to) in [(left, "swapping"), (right, left), ("swapping", right)] {
        std::fs::rename(frostline.path(from), frostline.path(to)).unwrap();
    }
}

const RUN: &str = "run --listen 127.0.0.1:0 --data-dir data";

#[test]
fn a_backup_that_has_outgrown_the_archive_or_a_running_logs_copy_is_refused() {
    let mut minio = Minio::start();
    let frostline = Frostline::on(&minio);
    let port = free_ports(2) + 1;
    let tail = "[offload]\nmax_lag = '0s'";
    let mut node = frostline.embedded(port, tail);
    fill(port, 0..5);
    frostline.wait_for_archive("orders", &[5]);
    copy(&frostline, "data", "backup");
    assert_fails(frostline.run("run --listen 127.0.0.1:0 --data-dir backup"), 1, "is running");
    fill(port, 5..10);
    frostline.wait_for_archive("orders", &[10]);
    assert!(node.process.terminate().success());

    // During an outage, a log that starts from the backup cannot see that the archive is ahead.
    swap(&frostline, "data", "backup");
    minio.kill();
    node = frostline.embedded(port, tail);
    fill(port, 105..120);
    assert!(node.process.terminate().success());
    minio.resume();
    assert_fails(frostline.run(RUN), 1, "knows nothing of");
    assert_eq!(frostline.listed("orders", "next_offset"), [10]);
}

#[test]
fn a_start_with_wrong_settings_loses_no_unarchived_record() {
    let mut frostline = Frostline::on_disk();
    let port = free_ports(4) + 1;
    let mut node = frostline.embedded(port, "");
    fill(port, 0..5);
    frostline.wait_for_archive("orders", &[0]);
    let elsewhere = Frostline { store: frostline.store.clone(), ..Frostline::on_disk() };
    assert_fails(elsewhere.run(&format!("run --listen 127.0.0.1:{port}")), 1, "in use");
    assert!(node.process.terminate().success());

    let mut wrong_directory = elsewhere.embedded(port + 2, "");
    wrong_directory.client().metadata(Some("made-meanwhile"));
    assert!(wrong_directory.process.terminate().success());
    let right = std::mem::replace(&mut frostline.store, elsewhere.store.clone() + "e");
    assert_fails(frostline.run(RUN), 1, "archived to another store");
    let check = frostline.run("check --data-dir data");
    assert!(check.code == 1 && check.out.contains("archived to another store"), "{}", check.out);
    frostline.store = right;
    assert_fails(frostline.run_with(RUN, "[offload]\nexclude_topics = ['x']"), 2, "every topic");

    frostline.ok("trim --topic orders --partition 0 --before 100 --yes");
    let node = frostline.embedded(port, "");
    assert_holds(port, 0..5);
    wait_until("both topics", || node.client().metadata(None).topics.len() == 2);
}

#[test]
fn giving_up_what_an_older_archive_lacks_keeps_what_it_has() {
    let frostline = Frostline::on_disk();
    let port = free_ports(2) + 1;
    for (offsets, archived) in [(0..10, 8), (10..30, 28)] {
        let mut node = frostline.embedded(port, SMALL);
        fill(port, offsets.clone());
        frostline.wait_for_archive("orders", &[archived]);
        wait_until("eviction", || on_disk(&frostline) == 3);
        assert!(node.process.terminate().success());
        if offsets.start == 0 {
            copy(&frostline, "store", "older");
        }
    }
    swap(&frostline, "store", "older");
    assert_fails(frostline.run(RUN), 1, "it lacks offsets 8 to 19");
    let mut node = frostline.spawn(&format!("{RUN} --archive-is-lost"), "");
    node.wait_for_log("listening");
    frostline.wait_for_archive("orders", &[28]);
    assert_eq!(frostline.listed("orders", "start_offset"), [0]);
    assert_eq!(frostline.listed("orders", "accepted_gaps"), [serde_json::json!([[8, 20]])]);
}

#[test]
fn retention_reaches_a_quiet_topics_only_segment_and_a_deleted_topics_archive() {
    let frostline = Frostline::on_disk();
    let port = free_ports(2) + 1;
    let node = frostline.embedded(port, "retention.ms = 5000\n[offload]\nmax_lag = '0s'");
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    for topic in ["quiet", "deleted"] {
        node.client().metadata(Some(topic));
        node.client().produce(topic, 0, encode(&[Record { timestamp: now, ..record(0, 20) }]));
    }
    frostline.wait_for_archive("deleted", &[1]);
    let delete = DeleteTopicsRequest::default().with_topic_names(vec![text("deleted").into()]);
    assert_eq!(node.client().call(&delete, 4).responses[0].error_code, 0);
    for topic in ["quiet", "deleted"] {
        wait_until("retention", || frostline.listed(topic, "start_offset") == [1]);
    }
    assert_eq!(node.client().list_offset("quiet", 0, EARLIEST), Ok(1));
}

#[test]
fn below_the_free_space_floor_it_evicts_what_is_archived_at_once() {
    let frostline = Frostline::on_disk();
    let port = free_ports(2) + 1;
    let keeps =
        "segment.bytes = 20000\nlocal.retention.ms = -1\n[offload]\nmin_free_space = '900TB'";
    let _node = frostline.embedded(port, keeps);
    fill(port, 0..14);
    wait_until("eviction", || on_disk(&frostline) == 1);
    assert_holds(port, 0..14);
}

#[test]
fn an_empty_data_directory_gets_topics_and_configs_as_they_were() {
    let frostline = Frostline::on_disk();
    let port = free_ports(2) + 1;
    let mut node = frostline.embedded(port, SMALL);
    let topics = |arguments: &str| {
        tool("TopicCommand", &format!("--bootstrap-server 127.0.0.1:{port} {arguments}"))
    };
    topics("--create --topic empty --partitions 3 --config retention.ms=5000");
    fill(port, 0..10);
    frostline.wait_for_archive("orders", &[8]);
    topics("--delete --topic orders");
    assert!(node.process.terminate().success());

    std::fs::remove_dir_all(frostline.path("data")).unwrap();
    std::fs::write(frostline.path("store/=embedded.json"), "damaged").unwrap();
    let _node = frostline.embedded(port, SMALL);
    let described = topics("--describe");
    assert!(
        described.contains("PartitionCount: 3")
            && described.contains("retention.ms=5000")
            && !described.contains("orders"),
        "{described}"
    );
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn long_what_retention_expired_leaves_the_bucket_without_a_maintain_table() {
    let frostline = Frostline::on_disk();
    let port = free_ports(2) + 1;
    let _node = frostline.embedded(port, &format!("{SMALL}\nretention.bytes = 100000"));
    let objects = || BTreeSet::from_iter(files(&frostline.path("store"), "zst"));
    fill(port, 0..10);
    frostline.wait_for_archive("orders", &[8]);
    let expired = objects();
    fill(port, 10..38);
    wait_until("retention", || Client::new(port).list_offset("orders", 0, EARLIEST) == Ok(12));
    wait_until("the objects to go", || objects().is_disjoint(&expired));
    assert_holds(port, 12..38);
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn long_on_a_full_disk_it_starts_uploads_and_evicts() {
    let mut minio = Minio::start();
    let frostline = Frostline::on(&minio);
    let port = free_ports(2) + 1;
    let mut node = frostline.embedded(port, SMALL);
    fill(port, 0..1);
    frostline.wait_for_archive("orders", &[0]);
    minio.kill();
    fill(port, 1..42);
    node.process.kill();

    // The same files, on a small filesystem that only this process sees, with no byte to spare.
    let script = "mv data copy && mkdir data && mount -t tmpfs -o size=1m tmpfs data && \
                  cp -a copy/. data && ! cat /dev/zero >data/ballast && exec \"$@\"";
    let mut node = frostline.spawn_under(
        &["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"],
        &format!("run --listen 127.0.0.1:{port} --data-dir data"),
        &format!("[embedded.topic_defaults]\n{SMALL}"),
    );
    node.wait_for_log("listening");
    assert_holds(port, 0..42);
    let produce = || {
        let reply = Client::new(port).call(&produce_request("orders", 0, batch(42, 19_000)), 9);
        reply.responses[0].partition_responses[0].error_code
    };
    assert_ne!(produce(), 0);
    minio.resume();
    wait_until("eviction to make room", || produce() == 0);
    assert_holds(port, 0..43);
}

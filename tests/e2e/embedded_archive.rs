//! The embedded log and its prefix: who owns it, and what it must hold.

use std::collections::BTreeSet;

use rustix::process::Signal;

use crate::embedded_faults::{SMALL, assert_holds, fill};
use crate::support::frostline::{Frostline, assert_fails};
use crate::support::kafka::tool;
use crate::support::logs::{batch, files};
use crate::support::minio::Minio;
use crate::support::process::{free_ports, wait_until};
use crate::support::wire::{Client, EARLIEST, produce_request};

fn on_disk(frostline: &Frostline) -> usize {
    files(&frostline.path("data/log"), "log").len()
}

#[test]
fn of_two_logs_on_one_prefix_only_one_takes_writes_and_evicts() {
    let (first, port) = (Frostline::on_disk(), free_ports(4) + 1);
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
    assert_eq!(crate::support::logs::offsets_in(&unarchived.records), [8, 9, 10]);
    assert_eq!(on_disk(&first), before);
}

#[test]
fn a_mistyped_store_is_refused_by_the_log_and_by_a_server() {
    let (mut frostline, port) = (Frostline::on_disk(), free_ports(2) + 1);
    let mut node = frostline.embedded(port, SMALL);
    fill(port, 0..22);
    wait_until("eviction", || on_disk(&frostline) == 3);
    assert!(node.process.terminate().success());

    let right = frostline.store.clone();
    frostline.store = format!("{right}e");
    let run = "run --listen 127.0.0.1:0 --data-dir data";
    assert_fails(frostline.run(run), 1, "it lacks offsets 0 to 11 of orders-0");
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

#[test]
fn an_empty_data_directory_gets_topics_and_configs_as_they_were() {
    let (frostline, port) = (Frostline::on_disk(), free_ports(2) + 1);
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
    let (frostline, port) = (Frostline::on_disk(), free_ports(2) + 1);
    let _node = frostline.embedded(port, &format!("{SMALL}\nretention.bytes = 100000"));
    let objects = || BTreeSet::from_iter(files(&frostline.path("store"), "log"));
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
    let (frostline, port) = (Frostline::on(&minio), free_ports(2) + 1);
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

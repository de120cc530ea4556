//! Consumers that take their replies slowly hold nobody else up.

use std::io::Read;

use crate::proxy::{broker, proxy_client, tiered};
use crate::support::frostline::{Frostline, Service};
use crate::support::logs::batch;
use crate::support::process::{free_ports, wait_until};
use crate::support::wire::{Client, fetch_request, len};

const PARTITIONS: i32 = 60;
/// Without this the server would end the slow consumers, which also frees their memory.
const NO_STALL_TIMEOUT: &str = "stall_timeout = '1h'\n";

/// Eight consumers ask for Java's default sizes, which add up to 400 MiB, and barely read.
fn assert_served_beside_slow_consumers(topic: &str, offset: i64, connect: impl Fn() -> Client) {
    let everything = fetch_request(topic, (0..PARTITIONS).map(|partition| (partition, offset)));
    let mut eager = connect();
    // Once all is cached, each reply is as large as it can be.
    wait_until("a large reply", || {
        eager.fetch_all(&everything).iter().map(len).sum::<usize>() > 15 << 20
    });
    let slow = Vec::from_iter((0..8).map(|_| {
        let mut client = connect();
        client.send(&everything.clone().with_max_wait_ms(60_000), 12).unwrap();
        let mut length = [0; 4];
        client.0.read_exact(&mut length).unwrap();
        (client, u32::from_be_bytes(length) as usize)
    }));
    let answers = connect().fetch_all(&everything.with_max_wait_ms(60_000));
    assert!(answers.iter().map(len).sum::<usize>() > 1 << 20);
    // The server did not free memory by closing any slow consumer.
    for (mut client, length) in slow {
        assert!(length > 1 << 20);
        client.0.read_exact(&mut vec![0; length]).unwrap();
    }
}

#[test]
fn slow_consumers_delay_nobody_in_the_proxy_or_over_the_bucket() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    tiered(&kafka, &frostline, "sluggish", PARTITIONS, (0..10, 100_000), 10..10);
    for partition in 0..PARTITIONS {
        kafka.client().produce("sluggish", partition, batch(0, 900_000));
    }
    let server = frostline.serve(NO_STALL_TIMEOUT);
    assert_served_beside_slow_consumers("sluggish", 0, || server.client());
    let proxy = frostline.proxy(kafka.port(1), NO_STALL_TIMEOUT);
    for offset in [0, 10] {
        assert_served_beside_slow_consumers("sluggish", offset, || proxy_client(&proxy));
    }
}

#[test]
fn slow_consumers_delay_nobody_in_the_embedded_log() {
    let frostline = Frostline::on_disk();
    let config = format!("[embedded]\npartitions = {PARTITIONS}\n[serve]\n{NO_STALL_TIMEOUT}");
    let port = free_ports(1);
    let mut process =
        frostline.spawn(&format!("run --data-dir data --listen 127.0.0.1:{port}"), &config);
    process.wait_for_log("listening");
    let node = Service { process, port };
    node.client().metadata(Some("orders"));
    for partition in 0..PARTITIONS {
        node.client().produce("orders", partition, batch(0, 900_000));
    }
    assert_served_beside_slow_consumers("orders", 0, || node.client());
}

//! What a sidecar costs when it has nothing to do.

use std::time::{Duration, Instant};

use crate::data::{TOPIC, random_body};
use crate::kafka::Kafka;
use crate::minio::Store;
use crate::producer::Producer;
use crate::product::{REQUESTS, Server};
use crate::report::{Bound, Target, figure};
use crate::settings::scaled;
use crate::support::process::wait_until;
use crate::topics;

pub fn run() -> Vec<Target> {
    // A full window holds two rescans and twelve checkpoints.
    let partitions = scaled(4000) as i32;
    let window = Duration::from_secs(scaled(60));
    let kafka = Kafka::start("");
    let store = Store::start();
    let body = random_body(1);
    topics::create(kafka.port, TOPIC, partitions, &[]);
    let mut producer = Producer::new(kafka.port, TOPIC);
    (0..partitions).for_each(|partition| producer.send(partition, 0, &body));
    producer.flush();

    let frostline = store.frostline();
    let sidecar = Server::sidecar(&frostline, &kafka.log_dir(), TOPIC);
    wait_until("the sidecar to catch up", || {
        sidecar.metric("frostline_uploaded_segments_total") == f64::from(partitions)
            && sidecar.metric("frostline_unarchived_bytes") == 0.0
    });
    let peak = || sidecar.measured.peak_mebibytes().expect("a running sidecar");
    let busy_peak = peak();
    let requests = sidecar.metric(REQUESTS);
    assert!(requests >= f64::from(partitions), "the metrics missed some requests");
    sidecar.measured.forget_peak();
    let cpu = sidecar.measured.cpu_seconds();
    let started = Instant::now();
    std::thread::sleep(window);
    let share = (sidecar.measured.cpu_seconds() - cpu) / started.elapsed().as_secs_f64() * 100.0;
    let memory = peak();
    let requests = sidecar.metric(REQUESTS) - requests;
    assert_eq!(sidecar.metric("frostline_partitions"), f64::from(partitions));
    println!(
        "A real broker has {partitions} partitions of one record each. The sidecar uploads them \
         to MinIO, with a peak RSS of {} MiB, and is then watched once, for {window:?}.\n",
        figure(busy_peak)
    );
    vec![
        Target::new("An idle sidecar's share of a core", share, "%", Bound::Under(1.0)),
        Target::new("An idle sidecar's peak RSS", memory, " MiB", Bound::Under(128.0)),
        Target::new("An idle sidecar's store requests", requests, "", Bound::AtMost(0.0)),
    ]
}

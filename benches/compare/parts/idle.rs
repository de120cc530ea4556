//! What a sidecar and a cluster's offloader cost when they have nothing to do.

use std::time::{Duration, Instant};

use crate::data::{TOPIC, random_body};
use crate::kafka::Kafka;
use crate::minio::Store;
use crate::producer::Producer;
use crate::product::{REQUESTS, Server};
use crate::report::{Bound, Target, figure};
use crate::settings::scaled;
use crate::support::frostline::Frostline;
use crate::support::process::wait_until;
use crate::topics;

pub fn run() -> Vec<Target> {
    let partitions = scaled(4000) as i32;
    let kafka = Kafka::start("");
    let body = random_body(1);
    topics::create(kafka.port, TOPIC, partitions, &[]);
    let mut producer = Producer::new(kafka.port, TOPIC);
    (0..partitions).for_each(|partition| producer.send(partition, 0, &body));
    producer.flush();

    println!(
        "A real broker has {partitions} partitions of one record each. Each contestant uploads \
         them to a new MinIO, and is then watched once.\n"
    );
    let sidecar = |frostline: &Frostline| Server::sidecar(frostline, &kafka.log_dir(), TOPIC);
    let offloader = |frostline: &Frostline| Server::offloader(frostline, kafka.port);
    let mut targets = watch(&kafka, partitions, "sidecar", sidecar, (1.0, 128.0));
    targets.extend(watch(&kafka, partitions, "cluster offloader", offloader, (2.0, 160.0)));
    targets
}

/// The limits are a percentage of a core, and mebibytes.
fn watch(
    kafka: &Kafka,
    partitions: i32,
    name: &str,
    start: impl Fn(&Frostline) -> Server,
    (max_share, max_memory): (f64, f64),
) -> Vec<Target> {
    // A full window holds two rescans and twelve checkpoints.
    let window = Duration::from_secs(scaled(60));
    let store = Store::start();
    let frostline = store.frostline();
    let server = start(&frostline);
    wait_until("it to catch up", || {
        server.metric("frostline_uploaded_segments_total") == f64::from(partitions)
            && server.metric("frostline_unarchived_bytes") == 0.0
    });
    let peak = || server.measured.peak_mebibytes().expect("a running process");
    let busy_peak = peak();
    // A cluster's offloader signs the list of its peers once more after its last upload.
    std::thread::sleep(Duration::from_secs(35));
    let requests = server.metric(REQUESTS);
    assert!(requests >= f64::from(partitions), "the metrics missed some requests");
    server.measured.forget_peak();
    let cpu_seconds = || [server.measured, kafka.measured].map(|it| it.cpu_seconds());
    let before = cpu_seconds();
    let started = Instant::now();
    std::thread::sleep(window);
    let after = cpu_seconds();
    let [share, brokers_share] =
        [0, 1].map(|nth| (after[nth] - before[nth]) / started.elapsed().as_secs_f64() * 100.0);
    let memory = peak();
    let requests = server.metric(REQUESTS) - requests;
    assert_eq!(server.metric("frostline_partitions"), f64::from(partitions));
    println!(
        "The {name} had a peak RSS of {} MiB while it uploaded. In its {window:?}, the broker took \
         {}% of a core.\n",
        figure(busy_peak),
        figure(brokers_share)
    );
    vec![
        Target::new(
            format!("An idle {name}'s share of a core"),
            share,
            "%",
            Bound::Under(max_share),
        ),
        Target::new(format!("An idle {name}'s peak RSS"), memory, " MiB", Bound::Under(max_memory)),
        Target::new(format!("An idle {name}'s store requests"), requests, "", Bound::AtMost(0.0)),
    ]
}

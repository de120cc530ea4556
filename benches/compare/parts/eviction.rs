//! What one round of eviction costs, over thousands of partitions.

use std::time::Instant;

use crate::data::{TOPIC, random_body};
use crate::kafka::Kafka;
use crate::minio::Store;
use crate::producer::Producer;
use crate::product::{REQUESTS, Server};
use crate::report::{Bound, Target, figure, table};
use crate::settings::scaled;
use crate::support::process::wait_until;
use crate::support::wire::{Client, EARLIEST};
use crate::topics;

pub fn run() -> Vec<Target> {
    let partitions = scaled(4000) as i32;
    let kafka = Kafka::start("log.retention.ms=-1");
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
    drop(sidecar);

    let config = format!(
        "[cluster]\nbootstrap = ['127.0.0.1:{}']\n[maintain]\ninterval = '1d'\nmetadata_interval = '1d'\n\
         [[topics]]\nmatch = '{TOPIC}'\nlocal_retention = '0s'",
        kafka.port
    );
    let started = Instant::now();
    let maintainer = Server::maintainer(&frostline, &config);
    wait_until("the round", || maintainer.logged("evict offsets") == partitions as usize);
    let seconds = started.elapsed().as_secs_f64();
    let to_broker = maintainer.metric("frostline_cluster_requests_total");
    let to_store = maintainer.metric(REQUESTS) / f64::from(partitions);
    let memory = maintainer.measured.peak_mebibytes().expect("a running maintainer");
    let mut client = Client::new(kafka.port);
    assert!((0..partitions).all(|index| client.list_offset(TOPIC, index, EARLIEST) == Ok(1)));
    println!(
        "A real broker leads {partitions} partitions of one record each, all archived in MinIO. A \
         new maintainer runs once, until it has evicted them all. Meanwhile it also saves the \
         cluster's metadata and does its first round on the bucket, which the figures include.\n"
    );
    table(
        ["Seconds", "Peak RSS, MiB", "Requests to the broker", "Store requests for each partition"],
        [[seconds, memory, to_broker, to_store].map(figure)],
    );
    vec![Target::new("Requests to the broker in one round", to_broker, "", Bound::Under(50.0))]
}

//! Archiving a broker's log over the protocol, beside a sidecar on the same log.

use crate::consumer::replay;
use crate::data::{Data, TOPIC, segment_bytes};
use crate::kafka::Kafka;
use crate::measure::{Sample, alternate};
use crate::minio::Store;
use crate::producer::load;
use crate::product::{self, Server, offload_config};
use crate::report::{self, Bound, Target, speedup};
use crate::topics;

pub fn run() -> Vec<Target> {
    println!(
        "A real broker has the records in its page cache. `offload --once` sends them to a new MinIO \
         in each run, and they are read back and compared afterwards. The sidecar reads a copy of \
         the log with `--assume-committed`, so that it does not wait for two checkpoints.\n"
    );
    let data = Data::standard();
    let kafka = Kafka::start("");
    topics::create(kafka.port, TOPIC, data.partitions, &[]);
    load(kafka.port, TOPIC, &data);
    let log_dir = data.log_dir(segment_bytes());
    let fetching = (format!("offload --once --cluster 127.0.0.1:{}", kafka.port), String::new());
    let reading = (product::IMPORT.to_owned(), offload_config(log_dir.path()));
    let [fetched, read] = alternate([fetching, reading], |(arguments, config), _| {
        let store = Store::start();
        let frostline = store.frostline();
        let servers = [store.measured, kafka.measured];
        let sample = Sample::of_command(product::NAME, &servers, data.bytes(), || {
            frostline.spawn(arguments, config)
        });
        replay(Server::serve(&frostline, "").port, TOPIC, &data);
        sample
    });
    report::contestants(&[("`offload --cluster`", &fetched), ("`offload --log-dir`", &read)]);
    vec![Target::new(
        "Offload over the protocol, to the sidecar",
        speedup(&fetched, &read),
        "x",
        Bound::AtLeast(0.7),
    )]
}

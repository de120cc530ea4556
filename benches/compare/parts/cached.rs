//! Replay from the product's cache, beside a broker's page cache.

use crate::consumer::{replay, warm_up};
use crate::data::{Data, TOPIC, segment_bytes};
use crate::kafka::{self, Kafka};
use crate::measure::{Sample, alternate};
use crate::minio::Store;
use crate::producer::load;
use crate::product::{self, Server, UNWRITTEN_BYTES, import};
use crate::relay::{Limits, Relay};
use crate::report::{self, Bound, Target, cpu_per_gibibyte, peak, speedup};
use crate::support::process::wait_until;
use crate::topics;

/// One replay is over too soon for the kernel's count of CPU time.
const PASSES: usize = 4;

pub fn run() -> Vec<Target> {
    println!(
        "A run is {PASSES} replays. `frostline serve` has replayed the topic from MinIO twice, and \
         a relay shows that it never asks for a segment again. Both are restarted after \
         loading, so that their memory is that of serving alone. Both are warmed with small \
         fetches, and their peaks are since they started.\n"
    );
    let data = Data::standard();
    let kafka = Kafka::start("");
    topics::create(kafka.port, TOPIC, data.partitions, &[]);
    load(kafka.port, TOPIC, &data);
    let kafka = kafka.restart();
    topics::wait_for_leaders(kafka.port, TOPIC, data.partitions);

    let store = Store::start();
    import(&store.frostline(), data.log_dir(segment_bytes()).path());
    let relay = Relay::start(store.minio.port, Limits::NONE);
    let frostline = store.frostline_through(relay.port);
    let config = format!("[serve]\ncache_size = {}", 2 * data.bytes());
    let server = Server::serve(&frostline, &config);
    (0..2).for_each(|_| _ = replay(server.port, TOPIC, &data));
    wait_until("the cache to be written", || server.metric(UNWRITTEN_BYTES) == 0.0);
    let server = server.restart(&frostline, &config);

    let servers = [(server.port, server.measured), (kafka.port, kafka.measured)];
    servers.iter().for_each(|&(port, _)| warm_up(port, TOPIC, &data));
    // The warm-up has read the indexes, which lie in the segments' objects.
    let downloads = relay.segment_requests();
    assert!(downloads > 0, "the relay did not see the first replay");
    let [ours, theirs] = alternate(servers, |&(port, measured), _| {
        Sample::of(&[measured], || (0..PASSES).map(|_| replay(port, TOPIC, &data)).sum())
    });
    assert_eq!(relay.segment_requests(), downloads, "a cached replay read from the store");
    report::contestants(&[("`frostline serve`", &ours), ("Kafka", &theirs)]);
    let cpu = cpu_per_gibibyte(&ours, product::NAME) / cpu_per_gibibyte(&theirs, kafka::NAME);
    let memory = peak(&ours, product::NAME) / peak(&theirs, kafka::NAME);
    vec![
        Target::new("Cached replay, to Kafka", speedup(&ours, &theirs), "x", Bound::AtLeast(1.0)),
        Target::new("Cached replay's CPU per GiB, to Kafka's", cpu, "x", Bound::AtMost(1.0)),
        Target::new("Cached replay's peak RSS, to Kafka's", memory, "x", Bound::AtMost(0.25)),
    ]
}

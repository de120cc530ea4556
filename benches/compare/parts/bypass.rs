//! How much of a replay comes from the broker, if the archive has the same records.

use crate::consumer::replay;
use crate::data::{Data, TOPIC};
use crate::kafka::Kafka;
use crate::measure::{Sample, alternate};
use crate::minio::Store;
use crate::producer::load;
use crate::product::{Server, import};
use crate::report::{self, Bound, Spread, Target};
use crate::topics;

pub fn run() -> Vec<Target> {
    println!(
        "The broker and MinIO both have the whole topic. Each replay is through a new proxy. The \
         broker's bytes are all that its process writes meanwhile, to sockets and to files.\n"
    );
    let data = Data::standard();
    let kafka = Kafka::start("");
    topics::create(kafka.port, TOPIC, data.partitions, &[]);
    load(kafka.port, TOPIC, &data);
    let store = Store::start();
    let frostline = store.frostline();
    let kafka = kafka.restart_after(|log_dir| import(&frostline, log_dir));
    topics::wait_for_leaders(kafka.port, TOPIC, data.partitions);
    let rules = ["[[topics]]\nmatch = '*'\nbypass_broker_after = '0s'", ""];
    let [(bypassing, shares), (ordinary, whole)] = alternate(rules, |rule, _| {
        let config =
            format!("[serve]\nupstream = ['127.0.0.1:{}']\nbroker_ids = [1]\n{rule}", kafka.port);
        let proxy = Server::serve(&frostline, &config);
        let before = kafka.measured.written_bytes();
        let servers = [proxy.measured, kafka.measured, store.measured];
        let sample = Sample::of(&servers, || replay(proxy.port, TOPIC, &data));
        let share = (kafka.measured.written_bytes() - before) as f64 / sample.bytes as f64;
        (sample, share * 100.0)
    })
    .map(|runs| runs.into_iter().unzip::<_, _, Vec<_>, Vec<_>>());
    assert!(
        whole.iter().all(|&share| share >= 100.0),
        "the count missed some of the broker's bytes"
    );
    report::contestants(&[("With the bypass", &bypassing), ("Without it", &ordinary)]);
    let share = Spread::from_iter(shares).max();
    vec![Target::new(
        "A bypassing replay's bytes from the broker, at worst",
        share,
        "%",
        Bound::Under(2.0),
    )]
}

//! Cold replay from a directory, beside Kafka's own tiered storage.

use std::path::Path;

use crate::consumer::{replay, warm_up};
use crate::data::{Data, TOPIC, scratch, segment_bytes};
use crate::kafka::Kafka;
use crate::measure::{Sample, alternate};
use crate::producer::load;
use crate::product::{Server, import};
use crate::report::{self, Bound, Target, speedup};
use crate::support::frostline::Frostline;
use crate::support::logs::files;
use crate::topics;

pub fn run() -> Vec<Target> {
    println!(
        "Both read a directory that is in the page cache. The broker has LocalTieredStorage and \
         has deleted every local record. It keeps running, with its JIT compiler and its cache of \
         remote indexes warm, while each `frostline serve` is new and has an empty data directory.\n"
    );
    let data = Data::standard();
    let remote = scratch();
    let kafka = tiered_broker(&data, remote.path());
    warm_up(kafka.port, TOPIC, &data);
    let frostline = Frostline::on_disk();
    import(&frostline, data.log_dir(segment_bytes()).path());
    let [ours, theirs] = alternate([None, Some(&kafka)], |kafka, _| match kafka {
        None => Server::serve(&frostline, "").replay(&data, &[]),
        Some(kafka) => Sample::of(&[kafka.measured], || replay(kafka.port, TOPIC, &data)),
    });
    report::contestants(&[("`frostline serve`", &ours), ("Kafka's tiered storage", &theirs)]);
    let ratio = speedup(&ours, &theirs);
    vec![Target::new("Cold replay, to Kafka's tiered storage", ratio, "x", Bound::AtLeast(2.0))]
}

fn tiered_broker(data: &Data, remote: &Path) -> Kafka {
    let mut kafka = Kafka::start(&format!(
        "remote.log.storage.system.enable=true\n\
         remote.log.storage.manager.class.name=\
         org.apache.kafka.server.log.remote.storage.LocalTieredStorage\n\
         rsm.config.dir={}\nremote.log.metadata.manager.listener.name=PLAINTEXT\n\
         rlmm.config.remote.log.metadata.topic.replication.factor=1\n\
         rlmm.config.remote.log.metadata.topic.min.isr=1\n\
         rlmm.config.remote.log.metadata.topic.num.partitions=1\n\
         remote.log.manager.task.interval.ms=500\nlog.retention.check.interval.ms=500",
        remote.display()
    ));
    // Kafka rolls before its limit and `LogWriter` after, so this gives both as many segments.
    let segment = (segment_bytes() + segment_bytes() / 32).to_string();
    let configs = [("remote.storage.enable", "true"), ("segment.bytes", &segment)];
    topics::create(kafka.port, TOPIC, data.partitions, &configs);
    load(kafka.port, TOPIC, data);
    // Any sooner, and retention would roll the active segment at each check.
    topics::set(kafka.port, TOPIC, "local.retention.ms", "1000");
    kafka.wait_until("the broker to tier and delete its segments", |log_dir| {
        (0..data.partitions).all(|partition| {
            let dir = log_dir.join(format!("{TOPIC}-{partition}"));
            let empty_tail = dir.join(format!("{:020}.log", data.end()));
            files(&dir, "log") == [empty_tail] && files(&dir, "deleted").is_empty()
        })
    });
    let sizes = files(remote, "log").into_iter().map(|file| file.metadata().expect("a file").len());
    assert_eq!(sizes.sum::<u64>(), data.bytes(), "the remote tier must hold each batch once");
    kafka
}

//! The two ways to recover a cluster.

use std::process::Command;

use crate::data::{Data, TOPIC, VALUE, scratch, segment_bytes};
use crate::kafka::{self, Kafka};
use crate::measure::{Sample, alternate};
use crate::minio::Store;
use crate::product::{NAME, import};
use crate::report::{self, Bound, Spread, Target, peak, seconds, table};
use crate::settings::{MIB, size};
use crate::support::process::Process;
use crate::support::wire::{Client, LATEST};
use crate::topics;

pub fn run() -> Vec<Target> {
    adopt().into_iter().chain(copy()).collect()
}

fn adopt() -> [Target; 1] {
    println!(
        "**Adopt.** The archive is in MinIO, and has 4 partitions with segments of 1 MiB. Each run \
         adopts a new copy of it into a copy of one stopped broker's log dir, with no tail. The watch \
         for the old cluster is off, since its length depends only on when that last wrote.\n"
    );
    let store = Store::start();
    let kafka = Kafka::start("");
    topics::create(kafka.port, TOPIC, 4, &[]);
    let broker = kafka.stop();
    let histories =
        [size() / 10, size()].map(|bytes| Data::new(4, bytes)).map(|it| (it.log_dir(MIB), it));
    let mut prefixes = 0..;
    let [short, long] = alternate(histories, |(log_dir, data), _| {
        let mut frostline = store.frostline();
        frostline.store += &format!("-{}", prefixes.next().expect("a number"));
        import(&frostline, log_dir.path());
        let copy = scratch();
        Process::spawn(
            Command::new("cp").arg("-r").arg(broker.path().join("logs")).arg(copy.path()),
        )
        .finish();
        rustix::fs::sync();
        let adopt =
            format!("restore --adopt --yes --watch 0s --into {}/logs", copy.path().display());
        let sample = Sample::of_command(NAME, &[], data.bytes(), || frostline.spawn(&adopt, ""));
        assert!(copy.path().join(format!("logs/{TOPIC}-3/{:020}.log", data.end())).exists());
        sample
    });
    let row =
        |bytes: u64, samples: &[Sample]| [(bytes / MIB).to_string(), seconds(samples).to_string()];
    table(["History, MiB", "Seconds"], [row(size() / 10, &short), row(size(), &long)]);
    let growth = seconds(&long).median() / seconds(&short).median();
    [Target::new("Adoption time at 10x the history", growth, "x", Bound::Under(1.5))]
}

#[derive(PartialEq)]
enum Writer {
    Restore,
    PerfTest,
}

fn copy() -> [Target; 2] {
    println!(
        "**Copy.** Both write the same number of 1 KiB records to a new topic of one broker, with \
         idempotence and `acks=all`. `restore` also reads them from MinIO, and its time is that of the \
         whole process. `kafka-producer-perf-test` has batches of 512 KiB, and its rate is its own \
         figure, which leaves out the start of its JVM. It picks its values from a file, since making \
         random ones would slow it. The records a second are compared.\n"
    );
    let store = Store::start();
    let mut kafka = Kafka::start("log.retention.ms=-1");
    let frostline = store.frostline();
    let data = Data::standard();
    import(&frostline, data.log_dir(segment_bytes()).path());
    let records = data.end() * i64::from(data.partitions);
    let values =
        (0..1000).map(|_| String::from_iter((0..VALUE).map(|_| rand::random_range('a'..='z'))));
    std::fs::write(frostline.path("values"), Vec::from_iter(values).join("\n"))
        .expect("room on the disk");

    let address = format!("127.0.0.1:{}", kafka.port);
    let [ours, theirs] = alternate([Writer::Restore, Writer::PerfTest], |writer, _| {
        topics::create(kafka.port, TOPIC, data.partitions, &[]);
        let (rate, sample) = if *writer == Writer::Restore {
            let restore = format!("restore --only records --cluster {address}");
            let servers = [store.measured, kafka.measured];
            let sample =
                Sample::of_command(NAME, &servers, data.bytes(), || frostline.spawn(&restore, ""));
            (records as f64 / sample.seconds, Some(sample))
        } else {
            let arguments = format!(
                "--topic {TOPIC} --num-records {records} --throughput -1 --bootstrap-server {address} \
                 --command-property acks=all batch.size=524288 linger.ms=10 --payload-file"
            );
            let mut tool = kafka::java("org.apache.kafka.tools.ProducerPerformance");
            let printed =
                Process::spawn(tool.args(arguments.split(' ')).arg(frostline.path("values")))
                    .finish();
            let summary = printed.lines().last().and_then(|line| line.split(' ').nth(3));
            (summary.and_then(|rate| rate.parse().ok()).expect("a rate"), None)
        };
        let ends =
            (0..data.partitions).map(|it| Client::new(kafka.port).list_offset(TOPIC, it, LATEST));
        assert_eq!(ends.sum::<Result<i64, _>>(), Ok(records));
        kafka.delete(TOPIC);
        (rate, sample)
    });
    let [our_rate, their_rate] =
        [&ours, &theirs].map(|runs| Spread::from_iter(runs.iter().map(|it| it.0)));
    let rows = [("`frostline restore`", &our_rate), ("`kafka-producer-perf-test`", &their_rate)];
    table(
        ["Contestant", "Records a second"],
        rows.map(|(name, rate)| [name.to_owned(), rate.to_string()]),
    );
    let samples = Vec::from_iter(ours.into_iter().filter_map(|(_, sample)| sample));
    report::contestants(&[("`frostline restore`", &samples)]);
    [
        Target::new(
            "Copy, to `kafka-producer-perf-test`",
            our_rate.median() / their_rate.median(),
            "x",
            Bound::AtLeast(0.8),
        ),
        Target::new("Copy, peak RSS", peak(&samples, NAME), " MiB", Bound::Under(512.0)),
    ]
}

//! Durable produce to the embedded log, beside one broker.

use crate::consumer::replay;
use crate::data::{Data, TOPIC};
use crate::kafka::Kafka;
use crate::measure::{MeasuredProcess, Round, Sample, alternate};
use crate::producer::load;
use crate::product::Server;
use crate::report::{self, Bound, Target, speedup};
use crate::settings::size;
use crate::support::frostline::Frostline;
use crate::topics;

/// Kafka's default. The embedded log's is smaller, and it alone would then upload during the run.
const SEGMENT: (&str, &str) = ("segment.bytes", "1073741824");

enum Log {
    Embedded,
    Kafka,
}

pub fn run() -> Vec<Target> {
    println!(
        "Each run fills a new topic with `acks=all` and 5 requests in flight on each connection, \
         and is read back afterwards. Kafka has `flush.messages=1`, so both sync before they \
         answer. Both have segments of 1 GiB. The warm-up is an eighth of the size.\n"
    );
    let small = Data::new(4, size() / 8);
    let full = Data::standard();
    let mut kafka = Kafka::start("");
    // Warms up the broker's JIT compiler, on a topic without syncs because that is far quicker.
    topics::create(kafka.port, "warm", full.partitions, &[]);
    load(kafka.port, "warm", &full);
    kafka.delete("warm");
    let mut names = (0..).map(|nth| format!("{TOPIC}{nth}"));
    let [ours, theirs] = alternate([Log::Embedded, Log::Kafka], |log, round| {
        let data = if round == Round::WarmUp { &small } else { &full };
        let topic = names.next().expect("a name");
        let fill = |port: u16, measured: MeasuredProcess, configs: &[(&str, &str)]| {
            topics::create(port, &topic, data.partitions, configs);
            let sample = Sample::of(&[measured], || load(port, &topic, data));
            replay(port, &topic, data);
            sample
        };
        match log {
            Log::Embedded => {
                let frostline = Frostline::on_disk();
                let server = Server::embedded(&frostline);
                fill(server.port, server.measured, &[SEGMENT])
            }
            Log::Kafka => {
                let sample = fill(kafka.port, kafka.measured, &[SEGMENT, ("flush.messages", "1")]);
                kafka.delete(&topic);
                sample
            }
        }
    });
    report::contestants(&[("`frostline run`", &ours), ("Kafka", &theirs)]);
    vec![Target::new(
        "Durable produce, to Kafka",
        speedup(&ours, &theirs),
        "x",
        Bound::AtLeast(1.0),
    )]
}

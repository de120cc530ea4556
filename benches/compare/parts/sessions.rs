//! What an idle consumer of many partitions costs the broker, through the proxy and directly.

use std::time::{Duration, Instant};

use crate::data::{TOPIC, random_body, scratch};
use crate::kafka::Kafka;
use crate::measure::alternate;
use crate::producer::Producer;
use crate::product::{Server, import};
use crate::report::{self, Bound, Spread, Target};
use crate::settings::scaled;
use crate::support::clients::Java;
use crate::support::frostline::Frostline;
use crate::topics;

const WINDOW: Duration = Duration::from_secs(10);

pub fn run() -> Vec<Target> {
    let partitions = scaled(4000) as usize;
    println!(
        "A Java consumer with default settings reads {partitions} partitions of one record each. \
         The broker is then watched for {WINDOW:?}, while that consumer waits for more.\n"
    );
    let kafka = Kafka::start("group.initial.rebalance.delay.ms=0\noffsets.topic.num.partitions=1");
    topics::create(kafka.port, TOPIC, partitions as i32, &[]);
    let mut producer = Producer::new(kafka.port, TOPIC);
    (0..partitions).for_each(|partition| producer.send(partition as i32, 0, &random_body(1)));
    producer.flush();
    let frostline = Frostline::on_disk();
    import(&frostline, scratch().path());
    let config = format!("[serve]\nupstream = ['127.0.0.1:{}']\nbroker_ids = [1]", kafka.port);
    let proxy = Server::serve(&frostline, &config);
    let mut groups = (0..).map(|nth| format!("group.id=idle-{nth}"));
    let [proxied, direct] = alternate([proxy.port, kafka.port], |&port, _| {
        let group = groups.next().expect("a name");
        let mut consumer = Java::start("Consume", port, TOPIC, &[&group]);
        consumer.tell(&format!("follow read_committed {}", partitions + 1));
        consumer
            .process
            .wait_while_alive("every record", |it| it.stdout().lines().count() >= partitions);
        let cpu_seconds = || [kafka.measured, proxy.measured].map(|it| it.cpu_seconds());
        let (before, started) = (cpu_seconds(), Instant::now());
        std::thread::sleep(WINDOW);
        let after = cpu_seconds();
        [0, 1].map(|nth| (after[nth] - before[nth]) / started.elapsed().as_secs_f64() * 100.0)
    })
    .map(|runs| [0, 1].map(|nth| runs.iter().map(|run| run[nth]).collect::<Spread>()));
    report::table(
        ["Consumer", "The broker's share of a core, %", "The proxy's"],
        [("Through the proxy", &proxied), ("Direct", &direct)].into_iter().map(
            |(name, [broker, proxy])| [name.to_owned(), broker.to_string(), proxy.to_string()],
        ),
    );
    let ratio = proxied[0].median() / direct[0].median();
    vec![Target::new(
        "The broker's CPU for an idle consumer, to direct",
        ratio,
        "x",
        Bound::AtMost(1.2),
    )]
}

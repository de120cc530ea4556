//! Live traffic through the proxy, beside the same traffic straight to the broker.

use std::time::Instant;

use crate::consumer::{Consumer, replay, warm_up};
use crate::data::{Data, TOPIC, random_body, scratch};
use crate::kafka::Kafka;
use crate::measure::{Round, Sample, alternate};
use crate::producer::{Producer, load};
use crate::product::{Server, import};
use crate::report::{self, Bound, Spread, Target, speedup};
use crate::support::frostline::Frostline;
use crate::topics;

pub fn run() -> Vec<Target> {
    println!(
        "Each run fills a new topic with `acks=all` and 5 requests in flight on each connection, \
         and then reads it from the broker's page cache.\n"
    );
    let data = Data::standard();
    let mut kafka = Kafka::start("");
    let frostline = Frostline::on_disk();
    // A proxy refuses to start on a store that holds no archive.
    import(&frostline, scratch().path());
    let config = format!("[serve]\nupstream = ['127.0.0.1:{}']\nbroker_ids = [1]", kafka.port);
    let proxy = Server::serve(&frostline, &config);
    let routes =
        [(proxy.port, vec![proxy.measured, kafka.measured]), (kafka.port, vec![kafka.measured])];
    let mut names = (0..).map(|nth| format!("{TOPIC}{nth}"));
    let [(produce, fetch), (produce_direct, fetch_direct)] =
        alternate(routes, |(port, servers), round| {
            let topic = names.next().expect("a name");
            topics::create(kafka.port, &topic, data.partitions, &[]);
            let produced = Sample::of(servers, || load(*port, &topic, &data));
            if round == Round::WarmUp {
                warm_up(*port, &topic, &data);
            }
            let fetched = Sample::of(servers, || replay(*port, &topic, &data));
            kafka.delete(&topic);
            (produced, fetched)
        })
        .map(|runs| runs.into_iter().unzip::<_, _, Vec<_>, Vec<_>>());
    report::contestants(&[
        ("Produce through the proxy", &produce),
        ("Produce to the broker", &produce_direct),
        ("Fetch through the proxy", &fetch),
        ("Fetch from the broker", &fetch_direct),
    ]);
    let bound = Bound::AtLeast(0.85);
    let mut targets = vec![
        Target::new("Proxied produce, to direct", speedup(&produce, &produce_direct), "x", bound),
        Target::new("Proxied fetch, to direct", speedup(&fetch, &fetch_direct), "x", bound),
    ];
    targets.extend(latency(proxy.port, kafka.port));
    targets
}

fn latency(proxy: u16, broker: u16) -> [Target; 2] {
    let body = random_body(1);
    let requests = 2000;
    let mut offsets = 0..;
    topics::create(broker, "small", 1, &[]);
    let [proxied, direct] = alternate([proxy, broker], |&port, _| {
        let mut producer = Producer::new(port, "small");
        let mut consumer = Consumer::new(port, "small");
        let pairs = offsets.by_ref().take(requests).map(|offset| {
            let crc = body.header(offset).crc();
            let started = Instant::now();
            producer.send(0, offset, &body);
            producer.flush();
            let produced = started.elapsed();
            consumer.read(0, offset..offset + 1, |batch| {
                assert_eq!((batch.offsets.start, batch.crc), (offset, crc));
            });
            [produced, started.elapsed() - produced].map(|time| time.as_secs_f64() * 1000.0)
        });
        let pairs: Vec<_> = pairs.collect();
        [0, 1].map(|nth| pairs.iter().map(|pair| pair[nth]).collect::<Spread>().median())
    });
    println!("A run of small requests produces one record and fetches it, {requests} times.\n");
    let rows = [(0, "produce"), (1, "fetch")].map(|(nth, name)| {
        let of = |runs: &[[f64; 2]]| runs.iter().map(|run| run[nth]).collect::<Spread>();
        (name, of(&proxied), of(&direct))
    });
    report::table(
        ["Request", "Median through the proxy, ms", "Median to the broker, ms"],
        rows.iter()
            .map(|(name, ours, theirs)| [name.to_string(), ours.to_string(), theirs.to_string()]),
    );
    rows.map(|(name, ours, theirs)| {
        let added = ours.median() - theirs.median();
        Target::new(format!("Added to a small {name}"), added, " ms", Bound::Under(1.0))
    })
}

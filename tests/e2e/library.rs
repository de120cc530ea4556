//! The crate's public items, as a program that embeds Frostline uses them.

use frostline::{Config, ErrorKind, Offloader, Offset, Reader, UpTo};
use futures::{StreamExt, TryStreamExt};
use tokio::runtime::Runtime;

use crate::support::assert_same;
use crate::support::clients::{COMMITTED, Java, brief, kcat_read};
use crate::support::frostline::Frostline;
use crate::support::kafka::Kafka;
use crate::support::logs::commit;
use crate::support::process::wait_until;

fn config(frostline: &Frostline, log_dir: &std::path::Path) -> Config {
    let data_dir = frostline.path("data");
    let store = &frostline.store;
    let text =
        format!("store = '{store}'\ndata_dir = {data_dir:?}\n[offload]\nlog_dirs = [{log_dir:?}]");
    Config::parse(&text).unwrap()
}

#[test]
fn the_library_offloads_and_reads_back_and_tells_of_a_gap() {
    let frostline = Frostline::on_disk();
    commit(&frostline.path("logs"), &[("orders", 0, &[0, 2000])]);
    let config = config(&frostline, &frostline.path("logs"));
    let runtime = Runtime::new().unwrap();
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let running =
        runtime.spawn(Offloader::new(&config).unwrap().run(async { stopped.await.unwrap() }));
    frostline.wait_for_archive("orders", &[3000]);
    stop.send(()).unwrap();
    runtime.block_on(async {
        running.await.unwrap().unwrap();
        let reader = Reader::open(&config).await.unwrap();
        assert_eq!(reader.topics().await.unwrap(), [("orders".to_owned(), 1)]);
        let (mut offsets, mut seen) = (reader.offsets("orders", 0).await.unwrap(), Vec::new());
        while !offsets.is_empty() {
            let found = reader.read("orders", 0, offsets.start, 1 << 20).await.unwrap();
            seen.push((
                found.records.first().map(|first| first.offset.0),
                found.records.len(),
                found.gap,
            ));
            offsets.start = found.next_offset;
        }
        assert_eq!(seen, [(Some(0), 1000, false), (None, 0, true), (Some(2000), 1000, false)]);
    });
}

#[test]
fn a_monitor_tells_a_running_offloaders_status_and_that_it_has_stopped() {
    let frostline = Frostline::on_disk();
    commit(&frostline.path("logs"), &[("orders", 0, &[0, 2000]), ("users", 0, &[0])]);
    let offloader = Offloader::new(&config(&frostline, &frostline.path("logs"))).unwrap();
    let monitor = offloader.monitor();
    assert!(!monitor.status().healthy);
    let runtime = Runtime::new().unwrap();
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let running = runtime.spawn(offloader.run(async { stopped.await.unwrap() }));
    wait_until("the status to show both archives", || {
        let ends = monitor.status().partitions.into_iter().map(|it| it.archived.map(|it| it.end));
        ends.eq([Some(Offset(3000)), Some(Offset(1000))])
    });
    let status = monitor.status();
    let [orders, users] = &status.partitions[..] else { panic!("{status:?}") };
    assert_eq!(
        (orders.topic.as_str(), &orders.gaps[..]),
        ("orders", &[Offset(1000)..Offset(2000)][..])
    );
    assert!(!status.healthy && status.problems.is_empty(), "{status:?}");
    assert!(orders.problems[0].contains("accept-gap") && users.problems.is_empty(), "{status:?}");

    stop.send(()).unwrap();
    runtime.block_on(running).unwrap().unwrap();
    assert_eq!(monitor.status().problems, ["the offloader has stopped"]);
}

#[test]
fn one_run_does_what_it_can_and_then_reports_a_gap() {
    let frostline = Frostline::on_disk();
    commit(&frostline.path("logs"), &[("orders", 0, &[0, 2000])]);
    let config = config(&frostline, &frostline.path("logs"));
    Runtime::new().unwrap().block_on(async {
        let run = async || Offloader::new(&config).unwrap().run_once(UpTo::ClosedSegments).await;
        let error = run().await.unwrap_err().to_string();
        assert!(error.contains("1000 to 1999"), "{error}");
        let reader = Reader::open(&config).await.unwrap();
        let records = reader.records("orders", 0, Offset::ZERO..Offset::MAX).await.unwrap();
        let mut items: Vec<_> = records.collect().await;
        assert_eq!(items.pop().unwrap().unwrap_err().kind(), ErrorKind::Refused);
        assert!(items.into_iter().map(|record| record.unwrap().offset.0).eq(0..1000));
    });
}

#[test]
fn the_stream_of_one_run_gives_what_a_read_committed_consumer_gets_from_the_broker() {
    let frostline = Frostline::on_disk();
    let mut kafka = Kafka::start(1);
    kafka.create_topic("orders", 1, &[]);
    let mut producer = Java::start("Produce", kafka.port(1), "orders", &[]);
    let script = "send zstd 1 500 100;begin lz4/a;send lz4/a 1 300 100;begin none/b;send none/b 1 30 100;\
                  abort lz4/a;send gzip 1 70 100;commit none/b;begin lz4/a;send lz4/a 1 5 100;send none 1 5 100";
    script.split(';').for_each(|command| producer.tell(command));
    producer.answer();
    let mut expected = Vec::new();
    wait_until("the markers to be written", || {
        expected = brief(&kcat_read(kafka.port(1), "orders", COMMITTED, "-o beginning"));
        expected.len() == 600
    });
    kafka.stop(1);

    let config = config(&frostline, &kafka.log_dir(1));
    let records: Vec<_> = Runtime::new().unwrap().block_on(async {
        let run = async |up_to| Offloader::new(&config).unwrap().run_once(up_to).await.unwrap();
        assert_eq!(run(UpTo::ClosedSegments).await.segments, 0);
        assert_eq!(run(UpTo::HighWatermark).await.segments, 1);
        let reader = Reader::open(&config).await.unwrap();
        let records = reader.records("orders", 0, Offset::ZERO..Offset::MAX).await.unwrap();
        records.try_collect().await.unwrap()
    });
    let lines = records.iter().map(|record| {
        format!("0 {} {}", record.offset, String::from_utf8_lossy(record.value.as_ref().unwrap()))
    });
    assert_same("the stream", &brief(&lines.collect::<Vec<_>>()), &expected);
}

//! A real broker's log, through MinIO, back into stock clients.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use crate::support::clients::{COMMITTED, Java, UNCOMMITTED, kcat_read};
use crate::support::frostline::{Frostline, UNCOMPRESSED};
use crate::support::kafka::{Kafka, tool};
use crate::support::logs::{decompress, files, offsets_in, write_segment};
use crate::support::minio::Minio;
use crate::support::process::Process;
use crate::support::tap::Tap;
use crate::support::wire::{Client, LATEST};
use crate::support::{assert_same, clients};

/// What each client reads at each isolation level: from the start, from the middle, and by time.
fn read_every_way(port: u16, time: &str) -> Vec<(String, Vec<String>)> {
    let mut consumer = Java::start("Consume", port, "events", &[]);
    let mut results = Vec::new();
    for isolation in [COMMITTED, UNCOMMITTED] {
        let starts = [
            ("earliest".into(), "beginning".into()),
            ("offset=7777".into(), "7777".into()),
            (format!("time={time}"), format!("s@{time}")),
        ];
        for (java, kcat) in starts {
            consumer.tell(&format!("read {isolation} {java}"));
            results.push((
                format!("kcat {isolation} {kcat}"),
                kcat_read(port, "events", isolation, &format!("-o {kcat}")),
            ));
            results.push((format!("Java {isolation} {java}"), consumer.answer()));
        }
    }
    results
}

#[test]
fn with_the_broker_gone_stock_clients_read_what_they_read_from_it() {
    let minio = Minio::start();
    let mut kafka = Kafka::start(1);
    let frostline = Frostline::on(&minio);
    kafka.create_topic("events", 3, &[("segment.bytes", "12000000")]);
    let mut sidecar = frostline.sidecar(&kafka.log_dir(1), "max_lag = '10s'");
    let mut producer = Java::start("Produce", kafka.port(1), "events", &[]);
    for (round, codec) in ["none", "gzip", "snappy", "lz4", "zstd"].into_iter().enumerate() {
        let ends = ["abort", "commit"][round % 2];
        let other = ["commit", "abort"][round % 2];
        let script = format!(
            "begin {codec}/a{round};send {codec}/a{round} 3 300 500;begin none/b;send none/b 3 30 100;\
             send {codec} 3 6000 8000;{other} none/b;send {codec}/a{round} 3 300 500;{ends} {codec}/a{round}"
        );
        script.split(';').for_each(|command| producer.tell(command));
    }
    // This one stays open, and holds read_committed back.
    ["begin none/b", "send none/b 3 30 100", "send lz4 3 30 100"]
        .into_iter()
        .for_each(|command| producer.tell(command));
    producer.answer();
    let logs = (0..3)
        .flat_map(|partition| files(&kafka.log_dir(1).join(format!("events-{partition}")), "log"));
    assert!(logs.map(|file| file.metadata().unwrap().len()).sum::<u64>() >= 200 << 20);

    let sample = kcat_read_time(kafka.port(1));
    let expected = read_every_way(kafka.port(1), &sample);
    assert_eq!((expected[1].1.len(), expected[7].1.len()), (31_290, 33_210));
    let latest_in_time = Client::new(kafka.port(1)).list_offset("events", 0, -3);
    frostline.wait_for_archive("events", &kafka.offsets("events", 3, LATEST));
    assert!(sidecar.process.terminate().success());
    kafka.kill(1);
    drop(kafka);
    std::fs::remove_dir_all(frostline.path("sidecar-broker-1")).unwrap();

    let server = frostline.serve("");
    for ((how, got), (_, expected)) in read_every_way(server.port, &sample).iter().zip(&expected) {
        assert_same(how, got, expected);
    }
    assert_eq!(Client::new(server.port).list_offset("events", 0, -3), latest_in_time);
    assert_eq!(frostline.listed("__transaction_state", "partition").len(), 0);
    assert!(frostline.ok("verify --deep").contains("in 3 partitions"));
    dump_agrees_with_kafkas(&minio, &frostline);
}

/// The time of a record in the middle of the log.
fn kcat_read_time(port: u16) -> String {
    Process::spawn(&mut clients::kcat(port, "-C -q -t events -p 0 -o 5555 -c 1 -f %T")).finish()
}

/// Downloads a partition's objects with a plain S3 client and `zstd`, and compares the two dumps.
fn dump_agrees_with_kafkas(minio: &Minio, frostline: &Frostline) {
    let mut ours = String::new();
    let mut paths = Vec::new();
    for (key, bytes) in minio
        .objects("archive")
        .iter()
        .filter(|(key, _)| key.contains("/1/") && key.ends_with(".log.zst"))
    {
        // The tool takes the base offset from the name, and allows nothing after it.
        let path = frostline.path(&format!("{:.20}.log", key.rsplit('/').next().unwrap()));
        std::fs::write(frostline.path("object.zst"), bytes).unwrap();
        std::fs::write(&path, decompress(&frostline.path("object.zst"))).unwrap();
        paths.push(path.display().to_string());
        ours += &frostline.ok(&format!("dump --records s3://archive/{key}"));
    }
    let theirs = tool("DumpLogSegments", &format!("--print-data-log --files {}", paths.join(",")));
    let lines = |text: &str| {
        let data =
            text.lines().filter(|line| line.starts_with("baseOffset") || line.starts_with('|'));
        data.map(|line| line.replace(" deleteHorizonMs: OptionalLong.empty", ""))
            .collect::<Vec<_>>()
    };
    assert_same("dump", &lines(&ours), &lines(&theirs));
    for word in ["gzip", "snappy", "lz4", "zstd", "ABORT", "COMMIT"] {
        assert!(ours.contains(&format!(": {word} ")), "{word}");
    }
}

#[test]
#[ignore = "needs FROSTLINE_SEGMENTS; see docs/testing.md"]
fn segments_from_other_brokers_round_trip() {
    let source =
        std::env::var_os("FROSTLINE_SEGMENTS").expect("FROSTLINE_SEGMENTS names a directory");
    let source = std::path::PathBuf::from(source);
    let frostline = Frostline::on_disk();
    assert!(frostline.import(&source).starts_with("Uploaded 80 segments"));
    frostline.ok("restore --into restored --keep-epochs");
    let server = frostline.serve("");
    for (topic, partition, records) in
        [("indexed", 0, 30_565), ("test_topic_a", 0, 10_995), ("test_topic_a", 1, 10_019)]
    {
        let name = format!("{topic}-{partition}");
        let bytes = |dir: &Path| {
            files(&dir.join(&name), "log")
                .iter()
                .flat_map(|file| std::fs::read(file).unwrap())
                .collect::<Vec<_>>()
        };
        assert!(bytes(&source) == bytes(&frostline.path("restored")), "{name} differs");
        let read = Process::spawn(&mut clients::kcat(
            server.port,
            &format!("-C -e -q -t {topic} -p {partition} -X check.crcs=true -f %o\\n"),
        ))
        .finish();
        assert_same(
            &name,
            &read.lines().map(|line| line.parse().unwrap()).collect::<Vec<i64>>(),
            &Vec::from_iter(0..records),
        );
    }
}

#[test]
fn a_gibibyte_goes_up_in_little_memory_and_a_seek_downloads_little_of_it() {
    let minio = Minio::start();
    let mut frostline = Frostline::on(&minio);
    let log_dir = frostline.path("logs");
    let records = 10_800;
    let len = write_segment(&log_dir.join("huge-0"), 0..records, 100_000).metadata().unwrap().len();
    assert!(len >= 1 << 30);
    std::fs::write(
        log_dir.join("replication-offset-checkpoint"),
        format!("0\n1\nhuge 0 {records}\n"),
    )
    .unwrap();
    let sidecar = frostline.sidecar(&log_dir, &format!("max_lag = '0s'\n{UNCOMPRESSED}"));
    frostline.wait_for_archive("huge", &[records]);
    let peak = sidecar.process.peak_mebibytes();
    assert_eq!(frostline.listed("huge", "segments"), [1]);

    let (tap, url) = Tap::start(minio.port);
    frostline.set("AWS_ENDPOINT_URL", &url);
    let answer = Client::new(frostline.serve("").port).fetch("huge", 0, 5432);
    let downloaded = tap.received.load(Relaxed);
    println!("peak {peak} MiB; downloaded {downloaded} of {len} bytes");
    assert_eq!(offsets_in(&answer.records)[0], 5432);
    assert!(peak < 200 && downloaded < len / 50, "{peak} MiB, {downloaded} bytes");
}

#[test]
fn the_store_rejects_a_byte_that_changed_on_the_way() {
    let minio = Minio::start();
    let mut frostline = Frostline::on(&minio);
    let (tap, url) = Tap::start(minio.port);
    frostline.set("AWS_ENDPOINT_URL", &url);
    let len =
        write_segment(&frostline.path("logs/orders-0"), 0..200, 100_000).metadata().unwrap().len();
    tap.corrupt_at.store(4 << 20, Relaxed);
    frostline
        .spawn("offload --log-dir logs --once --tail --assume-committed", UNCOMPRESSED)
        .finish();
    assert!(tap.sent.load(Relaxed) > len + (3 << 20), "no part was sent again");
    assert!(frostline.ok("verify --deep").starts_with("Read 1 segment"));
}

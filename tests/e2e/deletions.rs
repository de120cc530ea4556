//! What was deleted on purpose does not come back from the archive.

use std::io::Write;

use kafka_protocol::ResponseError::{KafkaStorageError, OffsetOutOfRange};
use kafka_protocol::records::Record;

use crate::proxy::{broker, proxy_client, tiered};
use crate::support::clients::{COMMITTED, Java, kcat, kcat_read};
use crate::support::frostline::Frostline;
use crate::support::kafka::{Kafka, tool};
use crate::support::logs::{encode, files, offsets_in, record, wait_for_cleaned_files};
use crate::support::minio::Minio;
use crate::support::process::{Process, wait_until};
use crate::support::wire::{EARLIEST, LATEST};

fn read(port: u16, topic: &str) -> String {
    Process::spawn(kcat(port, &format!("-C -q -e -Z -t {topic}")).args(["-f", "%k=%s "])).finish()
}

#[test]
fn delete_records_trims_the_archive_as_far_as_the_broker_accepts() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    for topic in ["kept", "erased"] {
        tiered(&kafka, &frostline, topic, 1, (0..20, 20), 10..30);
    }
    let proxy =
        frostline.proxy(kafka.port(1), "[[topics]]\nmatch = 'kept'\ndelete_records_trims = false");
    let mut client = proxy_client(&proxy);
    assert_eq!(
        (client.delete_records("kept", 0, 15), client.list_offset("kept", 0, EARLIEST)),
        (0, Ok(0))
    );
    // Refused by the broker, below its start, inside the archive, and past the archive's end.
    for (before, error, start) in
        [(99, OffsetOutOfRange.code(), 0), (4, 0, 4), (15, 0, 15), (-1, 0, 30)]
    {
        client.fetch("erased", 0, 0);
        assert_eq!(
            (client.delete_records("erased", 0, before), client.list_offset("erased", 0, EARLIEST)),
            (error, Ok(start))
        );
        assert_eq!(frostline.listed("erased", "start_offset"), [start]);
        assert_eq!(client.fetch("erased", 0, start - 1).error_code, OffsetOutOfRange.code());
    }
}

#[test]
fn delete_records_fails_while_the_archive_cannot_be_trimmed() {
    let kafka = broker();
    let mut minio = Minio::start();
    let frostline = Frostline::on(&minio);
    tiered(&kafka, &frostline, "stubborn", 1, (0..20, 20), 10..30);
    let proxy = frostline.proxy(kafka.port(1), "");
    let mut client = proxy_client(&proxy);
    minio.kill();
    assert_eq!(client.delete_records("stubborn", 0, 15), KafkaStorageError.code());
    proxy.wait_for_status("the archive still has its records below 15");
    let wrong_store = Frostline::on_disk();
    wrong_store.start_archive();
    let on_the_wrong_store = wrong_store.proxy(kafka.port(1), "");
    std::fs::remove_dir_all(wrong_store.path("store")).unwrap();
    let refused = proxy_client(&on_the_wrong_store).delete_records("stubborn", 0, 15);
    assert_eq!(refused, KafkaStorageError.code());
    assert!(files(&wrong_store.path("store"), "json").is_empty());
    minio.resume();
    wait_until("a repeat to succeed", || client.delete_records("stubborn", 0, 15) == 0);
    assert_eq!(frostline.listed("stubborn", "start_offset"), [15]);
}

#[test]
fn an_archive_starts_at_the_log_start_even_inside_a_batch() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    kafka.create_topic("purged", 2, &[("retention.ms", "-1")]);
    let mut client = kafka.client();
    let in_one_batch = |offset| Record { sequence: offset as i32 - 1, ..record(offset, 20) };
    let twenty = encode(&Vec::from_iter((0..20).map(in_one_batch)));
    for (partition, start) in [(0, 40), (1, 50)] {
        (0..5).for_each(|_| client.produce("purged", partition, twenty.clone()));
        assert_eq!(client.delete_records("purged", partition, start), 0);
    }
    let _sidecar = frostline.sidecar(&kafka.log_dir(1), "max_lag = '0s'\ntopics = ['purged']");
    frostline.wait_for_archive("purged", &[100, 100]);
    assert_eq!(frostline.listed("purged", "start_offset"), [40, 50]);
    let server = frostline.serve("");
    let proxy = frostline.proxy(kafka.port(1), "");
    let expected = kcat_read(kafka.port(1), "purged", COMMITTED, "-o beginning");
    assert_eq!(expected.len(), 60 + 50);
    for port in [server.port, proxy.port] {
        assert_eq!(kcat_read(port, "purged", COMMITTED, "-o beginning"), expected);
    }
    assert_eq!(offsets_in(&server.client().fetch("purged", 1, 50).records)[0], 50);
    assert_eq!(proxy_client(&proxy).fetch("purged", 1, 49).error_code, OffsetOutOfRange.code());
    frostline.ok("verify --deep");
}

#[test]
fn a_tombstone_that_the_broker_cleans_away_still_deletes_its_key() {
    let kafka = Kafka::start_with(1, |_| "log.cleaner.backoff.ms=100".to_owned());
    let configs = [
        ("cleanup.policy", "compact,delete"),
        ("retention.ms", "-1"),
        ("segment.ms", "60000"),
        ("min.cleanable.dirty.ratio", "0"),
        ("delete.retention.ms", "0"),
    ];
    kafka.create_topic("table", 1, &configs);
    let mut hour = 0;
    // Each record starts a segment, because its time is an hour later.
    let mut put = |key: &'static str, value: Option<&'static str>| {
        hour += 1;
        let key = Some(key.into());
        let value = value.map(Into::into);
        let record = Record { key, value, timestamp: hour * 3_600_000, ..record(0, 20) };
        kafka.client().produce("table", 0, encode(&[record]));
    };
    // One archive is kept up throughout. The other's sidecar is away while the tombstone exists.
    let steady = Frostline::on_disk();
    let absent = Frostline::on_disk();
    let eager = "max_lag = '0s'\ntakeover_after = '1s'";
    let start = |frostline: &Frostline| frostline.sidecar(&kafka.log_dir(1), eager);
    let _steady_sidecar = start(&steady);
    let absent_sidecar = start(&absent);
    put("a", Some("1"));
    put("b", Some("1"));
    [&steady, &absent].iter().for_each(|frostline| frostline.wait_for_archive("table", &[2]));
    drop(absent_sidecar);
    std::fs::remove_dir_all(absent.path("sidecar-broker-1")).unwrap();
    assert_eq!(kafka.client().delete_records("table", 0, 2), 0);
    put("c", Some("1"));
    wait_until("the values to expire", || {
        files(&kafka.log_dir(1).join("table-0"), "log").len() == 1
    });
    put("a", None);
    steady.wait_for_archive("table", &[4]);
    put("d", Some("1"));
    // The cleaner's first pass dates the tombstone, and its second removes it.
    let checkpoint = kafka.log_dir(1).join("cleaner-offset-checkpoint");
    wait_until("a first pass", || {
        std::fs::read_to_string(&checkpoint).is_ok_and(|text| text.contains("table 0 4"))
    });
    put("e", Some("1"));
    wait_until("the cleaner", || read(kafka.port(1), "table") == "c=1 d=1 e=1 ");
    wait_for_cleaned_files(&kafka.log_dir(1).join("table-0"), 2);

    steady.wait_for_archive("table", &[6]);
    let proxy = steady.proxy(kafka.port(1), "");
    assert_eq!(read(proxy.port, "table"), "a=1 b=1 c=1 a=NULL d=1 e=1 ");
    let _absent_sidecar = start(&absent);
    absent.wait_for_archive("table", &[6]);
    let proxy = absent.proxy(kafka.port(1), "");
    assert_eq!(read(proxy.port, "table"), "c=1 d=1 e=1 ");
    proxy.wait_for_status("may have missed a tombstone");
}

#[test]
fn repartition_topics_are_left_alone_unless_a_rule_names_them() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    let old = "app-old-repartition";
    let new = "app-new-repartition";
    let put = |topic| kafka.client().produce(topic, 0, encode(&[record(0, 20)]));
    let only = "max_lag = '0s'\ntopics = ['app-*']\n";
    let rule = |topic| format!("[[topics]]\nmatch = '{topic}'\n");
    for topic in [old, new] {
        kafka.create_topic(topic, 1, &[("retention.ms", "-1")]);
        put(topic);
    }
    let sidecar = frostline.sidecar(&kafka.log_dir(1), &format!("{only}{}", rule(old)));
    frostline.wait_for_archive(old, &[1]);
    drop(sidecar);

    // A rule that matches every topic does not count as naming a repartition topic.
    let sidecar = frostline.sidecar(&kafka.log_dir(1), &format!("{only}{}", rule("*")));
    put(old);
    frostline.wait_for_archive(old, &[2]);
    sidecar.wait_for_status(new);
    assert!(frostline.listed(new, "next_offset").is_empty());
    let checked = frostline.run(&format!("check --log-dir {}", kafka.log_dir(1).display())).out;
    assert!(checked.contains(&format!("{new}, {old}")), "{checked}");

    assert_eq!(kafka.client().delete_records(old, 0, 2), 0);
    for (config, start) in [(String::new(), 2), (rule("*-repartition"), 0)] {
        let proxy = frostline.proxy(kafka.port(1), &config);
        assert_eq!(proxy_client(&proxy).list_offset(old, 0, EARLIEST), Ok(start));
        assert_eq!(kcat_read(proxy.port, old, COMMITTED, "-o beginning").len() as i64, 2 - start);
        if start > 0 {
            proxy.wait_for_status(old);
        }
    }
}

#[test]
#[ignore = "starts Kafka Streams twice; scripts/test --long runs it"]
fn long_kafka_streams_counts_nothing_twice_after_it_loses_its_offsets() {
    let kafka = Kafka::start(1);
    let frostline = Frostline::on_disk();
    let port = kafka.port(1);
    let repartition = "counter-all-repartition";
    kafka.create_topic("events", 1, &[]);
    let _sidecar = frostline.sidecar(&kafka.log_dir(1), "max_lag = '0s'");
    let count_after = |port, new: usize, last: &str| {
        let mut producer = Process::spawn(&mut kcat(port, "-P -t events"));
        producer.stdin().write_all("event\n".repeat(new).as_bytes()).unwrap();
        writeln!(producer.stdin(), "{last}").unwrap();
        producer.finish();
        let state = format!("state.dir={}", frostline.path("state").display());
        let mut app = Java::start("Count", port, "events", &[&state]);
        app.process.wait_while_alive("the last event", |app| app.stdout().contains(last));
        // Kafka Streams deletes the repartition records that it has committed.
        wait_until("the purge", || kafka.offsets(repartition, 1, EARLIEST)[0] >= 9000);
        app.process.terminate();
        app.process.stdout().lines().last().unwrap().to_owned()
    };
    assert_eq!(count_after(port, 8999, "first"), "first 9000");
    assert!(kafka.offsets(repartition, 1, LATEST)[0] > 9000);
    let forget = format!("--delete-offsets --group counter --topic {repartition}");
    wait_until("the group to be empty", || {
        let arguments = format!("--bootstrap-server 127.0.0.1:{port} {forget}");
        tool("consumer.group.ConsumerGroupCommand", &arguments).contains("Successful")
    });
    let proxy = frostline.proxy(port, "");
    assert_eq!(count_after(proxy.port, 0, "second"), "second 9001");
}

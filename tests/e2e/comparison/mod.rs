//! The comparison with Kafka. A seeded workload goes to topics that the brokers keep, and to twins
//! that are archived and then deleted from. Six clients must read the same from both: through the
//! proxy, from the bucket alone, and after a restore.
//!
//! `FROSTLINE_COMPARISON_SEEDS=3..4 scripts/test comparison` replays one seed.

mod answers;
mod events;
mod profiles;
mod writer;

use std::ops::Range;

use self::answers::{Answers, table, without_marker_times};
use self::events::{ARCHIVED, KEPT};
use self::profiles::{COMPACTED, WHOLE};
use self::writer::Writer;
use crate::support::frostline::{Frostline, Service};
use crate::support::kafka::Kafka;
use crate::support::logs::is_replacing_files;
use crate::support::process::wait_until;
use crate::support::readers::Reader;
use crate::support::wire::LATEST;

/// The archived topics, and how many partitions each has.
const ARCHIVED_TOPICS: [(&str, i32); 2] = [(ARCHIVED, events::PARTITIONS), (COMPACTED, 1)];

#[test]
fn six_clients_read_from_every_tier_what_they_read_from_kafka() {
    let mut readers = Reader::all();
    for seed in seeds() {
        println!("seed {seed}");
        let failures = compare(seed, &mut readers);
        assert!(failures.is_empty(), "seed {seed}:\n{}", failures.join("\n"));
    }
}

fn seeds() -> Range<u64> {
    let range = std::env::var("FROSTLINE_COMPARISON_SEEDS").unwrap_or("0..1".to_owned());
    let (first, end) = range.split_once("..").expect("seeds are a range, such as 3..4");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Returns every difference, so that one does not hide the others.
fn compare(seed: u64, readers: &mut [Reader]) -> Vec<String> {
    let frostline = Frostline::on_disk();
    let kafka = Kafka::start_with(2, |_| "log.cleaner.backoff.ms=100".to_owned());
    let mut writer = Writer::start(kafka.port(1), profiles::TOPICS);
    let mut events = events::Workload::create(&kafka, seed);
    let mut profiles = profiles::Workload::create(&kafka, seed);
    let mut new_kafka = std::thread::scope(|scope| {
        let new_kafka = scope.spawn(prepare_new_broker);
        write(&frostline, &kafka, &mut writer, &mut events, &mut profiles);
        new_kafka.join().unwrap()
    });
    drop(writer);

    profiles.assert_broker_lost_prefix_and_tombstones(readers);
    let records =
        Answers::read(readers, kafka.port(1), KEPT, events.choose_queries(), without_marker_times);
    records.assert_aborted_records_were_hidden();
    let tables = Answers::read(readers, kafka.port(1), WHOLE, profiles.choose_queries(), table);
    let mut failures = Vec::new();
    let mut compare_at = |place: &str, port: u16| {
        failures.extend(records.compare(readers, place, port, ARCHIVED));
        failures.extend(tables.compare(readers, place, port, COMPACTED));
    };

    let proxy = frostline.serve(&format!("upstream = ['127.0.0.1:{}']", kafka.port(1)));
    compare_at("through the proxy", proxy.port);
    assert!(proxy.metric("frostline_archive_served_bytes_total") > 0.0);
    assert_archive_ends_before(&frostline, ARCHIVED, &events.ends());
    assert_archive_ends_before(&frostline, COMPACTED, &profiles.ends());
    drop(proxy);

    let sidecars = [1, 2].map(|broker| start_sidecar(&frostline, &kafka, broker));
    frostline.wait_for_archive(ARCHIVED, &events.ends());
    frostline.wait_for_archive(COMPACTED, &profiles.ends());
    let server = frostline.serve("");
    events.assert_epochs_rose_in_both_tiers(server.port);
    drop(sidecars);
    drop(kafka);

    std::thread::scope(|scope| {
        scope.spawn(|| restore(&frostline, &mut new_kafka));
        compare_at("from the bucket", server.port);
    });
    compare_at("after a restore", new_kafka.port(1));
    failures
}

/// Leaves each archived topic with a prefix that only the bucket has, a tail that only the brokers
/// have, and no sidecar running.
fn write(
    frostline: &Frostline,
    kafka: &Kafka,
    writer: &mut Writer,
    events: &mut events::Workload,
    profiles: &mut profiles::Workload,
) {
    // The broker cleans these before a sidecar sees them, so the archive has holes too.
    (0..4).for_each(|_| profiles.write_segment(writer));
    // The first upload of a cleaned log is known to miss no tombstone only if one sidecar makes it
    // while the log does not change.
    let cleaned = kafka.log_dir(1).join(format!("{COMPACTED}-0"));
    wait_until("the cleaner's originals to go", || !is_replacing_files(&cleaned));
    let first = start_sidecar(frostline, kafka, 1);
    frostline.wait_for_archive(COMPACTED, &profiles.ends());
    let sidecars = [first, start_sidecar(frostline, kafka, 2)];

    events.write_round(writer);
    frostline.wait_for_archive(COMPACTED, &profiles.ends());
    profiles.delete_prefix_and_some_of_its_keys(writer);

    // The cleaner's first pass over those tombstones dates them, and its second removes them.
    events.write_round(writer);
    frostline.wait_for_archive(COMPACTED, &profiles.ends());
    profiles.write_segment(writer);

    events.begin_long_transactions(writer);
    events.write_round(writer);
    frostline.wait_for_archive(COMPACTED, &profiles.ends());
    profiles.write_segment(writer);

    frostline.wait_for_archive(COMPACTED, &profiles.ends());
    frostline.wait_for_archive(ARCHIVED, &events.ends());
    for mut sidecar in sidecars {
        assert!(sidecar.process.terminate().success());
    }
    profiles.write_changes(writer);
    events.write_past_archive(writer);
    events.delete_prefix();
}

fn start_sidecar(frostline: &Frostline, kafka: &Kafka, broker: i32) -> Service {
    let settings =
        format!("topics = ['{ARCHIVED}', '{COMPACTED}']\nmax_lag = '0s'\ntakeover_after = '2s'");
    frostline.sidecar(&kafka.log_dir(broker), &settings)
}

fn assert_archive_ends_before(frostline: &Frostline, topic: &str, log_ends: &[i64]) {
    let archive_ends = frostline.listed(topic, "next_offset");
    assert_eq!(archive_ends.len(), log_ends.len());
    for (archive_end, log_end) in archive_ends.iter().zip(log_ends) {
        assert!(archive_end.as_i64().unwrap() < *log_end, "{topic} was all archived");
    }
}

/// A stopped broker of another cluster, which knows the topics.
fn prepare_new_broker() -> Kafka {
    let mut kafka = Kafka::start(1);
    for (topic, partitions) in ARCHIVED_TOPICS {
        kafka.create_topic(topic, partitions, &[("retention.ms", "-1")]);
    }
    kafka.stop(1);
    kafka
}

fn restore(frostline: &Frostline, kafka: &mut Kafka) {
    let log_dir = kafka.log_dir(1);
    for (topic, partitions) in ARCHIVED_TOPICS {
        let id = kafka.topic_id(topic);
        for partition in 0..partitions {
            std::fs::remove_dir_all(log_dir.join(format!("{topic}-{partition}"))).unwrap();
        }
        frostline.ok(&format!(
            "restore --topic {topic} --topic-id={id} --segment-bytes 32KiB --into {}",
            log_dir.display()
        ));
    }
    kafka.restart(1);
    for (topic, partitions) in ARCHIVED_TOPICS {
        kafka.offsets(topic, partitions, LATEST);
    }
}

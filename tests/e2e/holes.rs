//! Offsets whose records were compacted or erased, as six clients meet them.

use kafka_protocol::records::Record;

use crate::proxy::broker;
use crate::support::clients::{COMMITTED, UNCOMMITTED};
use crate::support::frostline::Frostline;
use crate::support::kafka::Kafka;
use crate::support::logs::{encode, files, is_replacing_files, offsets_in, record};
use crate::support::process::wait_until;
use crate::support::readers::{Reader, Start, in_parallel, offsets_of};
use crate::support::wire::LATEST;

const SHRED: &str = "[shred]\nkey_store = 'file://keys'\nmaster_key_file = 'master.key'\n\
                     [[topics]]\nmatch = '*'\nshred_by = 'key'\n";

/// One batch for each key. The broker starts a segment at each `|`, where time leaps by an hour.
fn produce(kafka: &Kafka, topic: &str, keys: &str) {
    let mut client = kafka.client();
    for (hour, segment) in keys.split(" | ").enumerate() {
        for key in segment.split(' ') {
            let key = Some(key.to_owned().into());
            let timestamp = 3_600_000 * (hour as i64 + 1);
            client.produce(topic, 0, encode(&[Record { key, timestamp, ..record(0, 20) }]));
        }
    }
}

/// Every client reads `expected` from the start, and the rest of it from every offset.
#[track_caller]
fn assert_reads(readers: &mut [Reader], port: u16, topic: &str, expected: &[i64]) {
    let last = *expected.last().unwrap();
    in_parallel(readers, |reader| {
        let from_start = reader.read(port, topic, 0, UNCOMMITTED, Start::Earliest, last);
        assert_eq!(offsets_of(&from_start), expected, "{topic}");
        for from in (0..last).filter(|offset| !expected.contains(offset)) {
            let rest = reader.read(port, topic, 0, COMMITTED, Start::Offset(from), last);
            assert_eq!(offsets_of(&rest), expected[expected.partition_point(|&it| it < from)..]);
        }
    });
}

#[test]
fn what_kafka_has_cleaned_reads_the_same_from_the_bucket() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    let mut readers = Reader::all();
    let configs = [
        ("cleanup.policy", "compact"),
        ("segment.ms", "60000"),
        ("min.cleanable.dirty.ratio", "0"),
        // Too small for the cleaner to merge two segments.
        ("internal.segment.bytes", "500"),
    ];
    kafka.create_topic("cleaned", 1, &configs);
    produce(&kafka, "cleaned", "a b c d h | h e f g i | z");
    wait_until("the cleaner", || {
        offsets_in(&kafka.client().fetch("cleaned", 0, 4).records)[0] == 5
    });
    let dir = kafka.log_dir(1).join("cleaned-0");
    wait_until("the original files to go", || !is_replacing_files(&dir));
    assert_eq!(files(&dir, "log").len(), 3);
    let _sidecar = frostline.sidecar(&kafka.log_dir(1), "max_lag = '0s'\ntopics = ['cleaned']");
    frostline.wait_for_archive("cleaned", &[11]);
    let server = frostline.serve("");
    for port in [kafka.port(1), server.port] {
        assert_reads(&mut readers, port, "cleaned", &[0, 1, 2, 3, 5, 6, 7, 8, 9, 10]);
    }
}

#[test]
fn erased_records_are_passed_in_the_middle_at_either_end_and_after_a_restore() {
    let mut kafka = Kafka::start(1);
    let frostline = Frostline::on_disk();
    let mut readers = Reader::all();
    std::fs::write(frostline.path("master.key"), "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=\n")
        .unwrap();
    let topics: [(_, _, &[i64]); 4] = [
        ("middle", "a x x a", &[0, 3]),
        ("across", "x a | x | x a", &[1, 4]),
        ("last", "a x x", &[0]),
        ("all", "x x", &[]),
    ];
    for (topic, keys, _) in topics {
        kafka.create_topic(topic, 1, &[("retention.ms", "-1"), ("segment.ms", "60000")]);
        produce(&kafka, topic, keys);
    }
    let sidecar = format!("max_lag = '0s'\ntopics = ['middle', 'across', 'last', 'all']\n{SHRED}");
    let first_sidecar = frostline.sidecar(&kafka.log_dir(1), &sidecar);
    let ends = topics.map(|(topic, ..)| kafka.offsets(topic, 1, LATEST)[0]);
    for ((topic, ..), end) in topics.iter().zip(ends) {
        frostline.wait_for_archive(topic, &[end]);
        assert_eq!(kafka.client().delete_records(topic, 0, end), 0);
    }
    drop(first_sidecar);
    frostline.spawn("erase --subject x --yes", SHRED).finish();
    frostline.spawn("restore --keep-epochs --into restored", SHRED).finish();
    let server = frostline.serve(SHRED);
    let proxy = frostline.proxy(kafka.port(1), SHRED);
    for (topic, _, expected) in &topics[..2] {
        assert_reads(&mut readers, server.port, topic, expected);
    }

    // No later batch exists. Clients must reach the end, stay there, and get the next record.
    let _sidecar = frostline.sidecar(&kafka.log_dir(1), &sidecar);
    for (topic, port, expected) in [("last", server.port, &[0, 3][..]), ("all", proxy.port, &[2])] {
        let last = *expected.last().unwrap();
        let service = if port == server.port { &server } else { &proxy };
        for reader in &mut readers {
            let moved = service.metric("frostline_holes_passed_total");
            reader.begin(port, topic, 0, COMMITTED, Start::Earliest, last);
            wait_until("the client to pass the hole", || {
                service.metric("frostline_holes_passed_total") > moved
            });
        }
        produce(&kafka, topic, "b");
        in_parallel(&mut readers, |reader| assert_eq!(offsets_of(&reader.finish()), expected));
    }
    // The next batch is now in the other tier.
    assert_reads(&mut readers, proxy.port, "last", &[0, 3]);

    kafka.stop(1);
    for (topic, ..) in topics {
        let dir = kafka.log_dir(1).join(format!("{topic}-0"));
        std::fs::remove_dir_all(&dir).unwrap();
        std::fs::rename(frostline.path(&format!("restored/{topic}-0")), dir).unwrap();
    }
    std::fs::remove_file(kafka.log_dir(1).join("log-start-offset-checkpoint")).unwrap();
    kafka.restart(1);
    for ((topic, _, expected), end) in topics.into_iter().zip(ends) {
        assert_eq!(kafka.offsets(topic, 1, LATEST), [end], "{topic}");
        produce(&kafka, topic, "c");
        let expected = [expected, &[end]].concat();
        in_parallel(&mut readers, |reader| {
            let read = reader.read(kafka.port(1), topic, 0, COMMITTED, Start::Earliest, end);
            assert_eq!(offsets_of(&read), expected, "{topic}");
        });
    }
}

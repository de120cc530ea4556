//! `restore --cluster`, into the cluster that the archive came from and under other names.
//! tests/e2e/drill.rs has a whole recovery.

use serde_json::{Value, json};

use crate::support::assert_same;
use crate::support::clients::{COMMITTED, Java, UNCOMMITTED, kcat, kcat_read};
use crate::support::frostline::{Frostline, assert_fails};
use crate::support::kafka::{Kafka, Release};
use crate::support::logs::{to_produce, write_master_key};
use crate::support::process::{Process, wait_until};
use crate::support::wire::LATEST;

/// Each record's partition and every field but its offset.
fn contents(kafka: &Kafka, topic: &str, isolation: &str) -> Vec<String> {
    let mut command = kcat(
        kafka.port(1),
        &format!("-C -e -q -Z -t {topic} -o beginning -X isolation.level={isolation}"),
    );
    crate::support::clients::by_partition(
        &Process::spawn(command.args(["-f", "%p %T %k %h %s\n"])).finish(),
    )
}

fn archive(frostline: &Frostline, kafka: &Kafka, config: &str, topics: &[(&str, i32)]) {
    let _sidecar = frostline.sidecar(&kafka.log_dir(1), &format!("max_lag = '0s'\n{config}"));
    for &(topic, partitions) in topics {
        frostline.wait_for_archive(topic, &kafka.offsets(topic, partitions, LATEST));
    }
    frostline.ok(&format!("maintain --once --cluster 127.0.0.1:{}", kafka.port(1)));
}

fn kill_again_and_again(release: Release) {
    let frostline = Frostline::on_disk();
    let mut kafka = Kafka::start_release(release, 1, |_| String::new());
    kafka.create_topic("orders", 2, &[]);
    let mut producer = Java::start("Produce", kafka.port(1), "orders", &[]);
    let script = "send snappy 2 2000 300;begin lz4/a;send lz4/a 2 500 300;abort lz4/a;begin lz4/a;send lz4/a 2 2000 300;commit lz4/a;send zstd 2 2000 300";
    script.split(';').for_each(|command| drop(producer.ask(command)));
    let mut group =
        Java::start("Consume", kafka.port(1), "orders", &["group.id=g", "max.poll.records=100"]);
    let read = group.ask("follow read_committed 4000");
    archive(&frostline, &kafka, "", &[("orders", 2)]);

    let restore = format!("restore --cluster 127.0.0.1:{} --rename orders=copy", kafka.port(1));
    frostline.ok(&format!("{restore} --only topics"));
    let copied = |kafka: &Kafka| kafka.offsets("copy", 2, LATEST).iter().sum::<i64>();
    for kills_broker in [false, false, true, false, false] {
        let before = copied(&kafka);
        let _run = frostline.spawn(&format!("{restore} --rate 200KiB"), "");
        wait_until("more records", || copied(&kafka) > before);
        if kills_broker {
            kafka.stop(1);
            kafka.restart(1);
            let before = copied(&kafka);
            wait_until("the same run to go on", || copied(&kafka) > before);
        }
    }
    assert!(copied(&kafka) < 6000);
    let summary: Value = serde_json::from_str(&frostline.ok(&format!("{restore} --json"))).unwrap();
    assert_eq!([&summary["records"], &summary["in_cluster"]], [&json!(6000); 2], "{summary}");
    assert!(summary["partitions"][0]["written_now"].as_i64() < Some(3000), "{summary}");
    assert_same(
        "the copy",
        &contents(&kafka, "copy", UNCOMMITTED),
        &contents(&kafka, "orders", COMMITTED),
    );
    assert!(frostline.ok(&restore).contains("3000 of them by an earlier run"));

    let ids = |lines: &[String]| {
        Vec::from_iter(lines.iter().map(|it| it.split(' ').nth(2).unwrap().to_owned()))
    };
    let rest = format!("follow read_committed {}", 6000 - read.len());
    let mut moved =
        Java::start("Consume", kafka.port(1), "copy", &["group.id=g", "auto.offset.reset=none"]);
    assert_same("the group", &ids(&moved.ask(&rest)), &ids(&group.ask(&rest)));
}

#[test]
fn a_copy_that_is_killed_again_and_again_writes_each_record_once() {
    kill_again_and_again(Release::Current);
}

#[test]
#[ignore = "needs an older Kafka; scripts/test --long installs it"]
fn long_a_killed_copy_writes_each_record_once_on_older_brokers() {
    [Release::Kraft("3.6.2"), Release::ZooKeeper("3.9.1")]
        .into_iter()
        .for_each(kill_again_and_again);
}

#[test]
fn a_copy_says_first_what_would_stop_it_and_its_remedies_work() {
    let frostline = Frostline::on_disk();
    let kafka = Kafka::start(1);
    kafka.create_topic(
        "old",
        1,
        &[("retention.ms", "-1"), ("max.message.bytes", "3000000"), ("segment.bytes", "8000000")],
    );
    kafka.create_topic("users", 1, &[]);
    // These records are from 2023.
    (0..30).for_each(|offset| {
        kafka.client().produce(
            "old",
            0,
            to_produce(offset, if offset == 20 { 2_000_000 } else { 20 }),
        )
    });
    Java::start("Produce", kafka.port(1), "users", &[]).ask("put gzip 0 20 10");
    let mut group =
        Java::start("Consume", kafka.port(1), "old", &["group.id=g", "max.poll.records=1"]);
    group.ask("follow read_committed 12");
    write_master_key(&frostline.path("master.key"), 1);
    let shred = format!(
        "[shred]\nkey_store = 'file://{}'\nerase_delay = '1s'\nmaster_key_file = 'master.key'\n[[topics]]\nmatch = 'users'\nshred_by = 'key'",
        frostline.path("keys").display()
    );
    archive(&frostline, &kafka, &shred, &[("old", 1), ("users", 1)]);
    let restore = format!("restore --cluster 127.0.0.1:{}", kafka.port(1));
    let to_new = format!("{restore} --topic old --rename old=new");
    let topics = || kafka.client().metadata(None).topics.len();
    let topics_before = topics();

    for (config, remedy) in [
        ("retention.ms=", "retention.ms=-1"),
        ("retention.bytes=1000", "retention.bytes=-1"),
        ("max.message.bytes=", "max.message.bytes=2097152"),
        ("message.timestamp.type=LogAppendTime", "message.timestamp.type=CreateTime"),
        (
            "message.timestamp.before.max.ms=60000",
            "message.timestamp.before.max.ms=9223372036854775807",
        ),
    ] {
        assert_fails(
            frostline.run(&format!("{to_new} --topic-config {config}")),
            1,
            &format!("add --topic-config {remedy}"),
        );
        frostline.ok(&format!("{to_new} --dry-run --topic-config {remedy}"));
    }
    assert_fails(
        frostline.run(&format!("{to_new} --replication-factor 2")),
        1,
        "--replication-factor",
    );
    assert_fails(
        frostline.run(&format!("{to_new} --topic-config retention.mss=1")),
        1,
        "retention.mss",
    );
    assert_fails(
        frostline.run(&format!("{restore} --topic old")),
        1,
        "the topic that the archive belongs to",
    );
    assert_fails(
        frostline.run(&format!("{restore} --topic old --rename old=users")),
        1,
        "did not write",
    );
    assert_fails(frostline.run(&format!("{restore} --topic olde")), 1, "has no topic olde");
    assert_fails(
        frostline.run(&format!("{restore} --topic old --rename olde=new")),
        2,
        "no chosen topic",
    );
    assert_fails(
        frostline.run(&format!("{restore} --topic users --rename *=new.*")),
        1,
        "is shredded",
    );
    assert_fails(frostline.run(&format!("{to_new} --group gg")), 2, "no group that matches");
    assert_fails(
        frostline.run(&format!("{to_new} --from-time 2099-01-01")),
        1,
        "no record from 2099-01-01",
    );
    let mut live = Java::start(
        "Consume",
        kafka.port(1),
        "users",
        &["group.id=g", "session.timeout.ms=6000", "heartbeat.interval.ms=1000"],
    );
    live.tell("follow read_committed 21");
    live.process.wait_while_alive("the member to read", |it| it.stdout().lines().count() == 20);
    assert_fails(frostline.run(&to_new), 1, "the group \"g\" has live members");
    assert_eq!(topics(), topics_before);
    kafka.client().produce("users", 0, to_produce(0, 20));
    live.answer();

    // A time range, in two steps.
    let range = format!(
        "{to_new} --from-time 1700000000010 --to-time 1700000000025 --topic-config max.message.bytes=2097152"
    );
    frostline.ok(&format!("{range} --only topics"));
    assert_fails(frostline.run(&format!("{range} --only groups")), 1, "no records to go back to");
    frostline.ok(&format!("{range} --only records"));
    assert_same(
        "the range",
        &contents(&kafka, "new", UNCOMMITTED),
        &contents(&kafka, "old", COMMITTED)[10..25],
    );
    let moved = frostline.ok(&format!("{to_new} --only groups"));
    assert!(moved.contains("new-0 resumes at 2, and was at 12"), "{moved}");
    assert_fails(frostline.run(&to_new), 1, "another --from-time");

    frostline.spawn("erase --subject user-00007 --yes", &shred).finish();
    frostline.spawn(&format!("{restore} --topic u* --rename *=new.*"), &shred).finish();
    let mut expected = contents(&kafka, "users", COMMITTED)[..20].to_vec();
    expected.remove(7);
    assert_same("the subjects", &contents(&kafka, "new.users", UNCOMMITTED), &expected);
    assert_eq!(kcat_read(kafka.port(1), "old", COMMITTED, "-o beginning").len(), 30);
}

//! What real brokers do to a partition's history: lost disks, upgrades, and their own tiering.

use std::io::Write;

use serde_json::{Value, json};

use crate::support::assert_same;
use crate::support::clients::{COMMITTED, Java, brief, kcat, kcat_read};
use crate::support::frostline::{Frostline, assert_fails};
use crate::support::kafka::{Kafka, tool};
use crate::support::logs::{batch, files};
use crate::support::process::{Process, wait_until};
use crate::support::wire::EARLIEST;
use crate::support::zookeeper::OldKafka;

fn read(port: u16, topic: &str) -> Vec<String> {
    kcat_read(port, topic, COMMITTED, "-o beginning")
}

fn topics(frostline: &Frostline) -> Vec<String> {
    let rows: Vec<Value> = serde_json::from_str(&frostline.ok("ls --json")).unwrap();
    rows.iter().map(|row| row["topic"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_partition_whose_only_disk_is_replaced_keeps_both_histories() {
    let frostline = Frostline::on_disk();
    let mut kafka = Kafka::start(1);
    let broker = kafka.port(1);
    let log_dir = kafka.log_dir(1);
    kafka.create_topic("orders", 3, &[]);
    Java::start("Produce", broker, "orders", &[]).ask("send lz4 3 3000 100");
    let _sidecar = frostline.sidecar(&log_dir, "max_lag = '0s'");
    frostline.wait_for_archive("orders", &[1000; 3]);
    frostline.ok("trim --topic orders --partition 1 --before 500 --yes");
    let first_life = read(broker, "orders");

    kafka.stop(1);
    (0..2).for_each(|nth| std::fs::remove_dir_all(log_dir.join(format!("orders-{nth}"))).unwrap());
    kafka.restart(1);
    Java::start("Produce", broker, "orders", &[]).ask("send none 3 9 100");
    frostline.wait_for_archive("orders", &[3, 3, 1003]);
    let server = frostline.serve("");
    assert_same("the current history", &read(server.port, "orders"), &read(broker, "orders"));
    assert!(frostline.ok("verify --deep").contains("read as topic orders."));

    let earlier = Vec::from_iter(topics(&frostline).into_iter().filter(|name| name != "orders"));
    assert_eq!(earlier.len(), 2, "{earlier:?}");
    for (name, expected) in earlier.iter().zip([&first_life[..1000], &first_life[1500..2000]]) {
        assert_same("an earlier history", &read(server.port, name), expected);
    }

    kafka.create_topic("recovered", 2, &[]);
    let id = kafka.topic_id("recovered");
    kafka.stop(1);
    for (nth, name) in earlier.iter().enumerate() {
        frostline.ok(&format!("restore --topic {name} --topic-id {id} --into restored"));
        let target = log_dir.join(format!("recovered-{nth}"));
        std::fs::remove_dir_all(&target).unwrap();
        std::fs::rename(frostline.path(&format!("restored/orders-{nth}")), target).unwrap();
    }
    kafka.restart(1);
    let expected = [&first_life[..1000], &first_life[1500..2000]].concat();
    assert_same("restored", &read(broker, "recovered"), &expected);
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn long_an_archive_continues_from_old_message_formats_and_no_topic_id_to_kafka_3_9() {
    let frostline = Frostline::on_disk();
    let mut kafka = OldKafka::new();
    let broker = kafka.port;
    let log_dir = kafka.log_dir();
    let produce = |numbers: std::ops::Range<i32>| {
        let mut producer = Process::spawn(&mut kcat(broker, "-P -t orders -p 0"));
        numbers.for_each(|number| writeln!(producer.stdin(), "{number}").unwrap());
        producer.finish();
    };
    let protocol = "inter.broker.protocol.version=2.7";
    kafka.restart_as("2.8.2", &format!("{protocol}\nlog.message.format.version=0.10.2"));
    produce(0..204);
    kafka.restart_as("2.8.2", protocol);
    produce(204..224);
    let metadata = log_dir.join("orders-0/partition.metadata");
    assert!(!metadata.exists() && files(&log_dir.join("orders-0"), "log").len() == 1);

    let check = frostline.run(&format!("check --log-dir {}", log_dir.display()));
    assert!(
        check.code == 1 && check.out.contains("0 to 203 have a message format"),
        "{}",
        check.out
    );
    let mut sidecar = frostline.sidecar(&log_dir, "max_lag = '0s'");
    frostline.wait_for_archive("orders", &[224]);
    assert_eq!(frostline.listed("orders", "gaps"), [json!([[0, 204]])]);
    assert!(frostline.run("verify").out.contains("0 to 203 have a message format"));
    let check = frostline.run(&format!("check --upstream 127.0.0.1:{broker}"));
    assert!(check.code == 1 && check.out.contains("Kafka 3.1 or later"), "{}", check.out);
    frostline.ok("accept-gap --topic orders --partition 0 --before 204 --yes");

    kafka.restart_as("3.9.1", protocol);
    kafka.restart_as("3.9.1", "");
    produce(224..234);
    wait_until("the topic to get an id", || metadata.exists());
    sidecar.process.wait_for_log("its archive continues");
    frostline.wait_for_archive("orders", &[234]);
    assert_eq!(topics(&frostline), ["orders"]);
    assert_eq!(crate::support::wire::Client::new(broker).delete_records("orders", 0, 230), 0);
    let expected = Vec::from_iter((204..234).map(|offset| format!("0 {offset} {offset}")));
    assert_same("the replay", &brief(&read(frostline.proxy(broker, "").port, "orders")), &expected);
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn long_what_only_kafkas_own_tiering_holds_is_a_gap_until_it_is_fetched() {
    let kafka = Kafka::start_with(1, |_| {
        "remote.log.storage.system.enable=true\nremote.log.storage.manager.class.name=MemoryTier\n\
         remote.log.metadata.manager.listener.name=PLAINTEXT\nremote.log.manager.task.interval.ms=200\n\
         rlmm.config.remote.log.metadata.topic.replication.factor=1\n\
         rlmm.config.remote.log.metadata.topic.min.isr=1\n\
         rlmm.config.remote.log.metadata.topic.num.partitions=1"
            .into()
    });
    let frostline = Frostline::on_disk();
    let log_dir = kafka.log_dir(1);
    let tiered =
        [("remote.storage.enable", "true"), ("retention.ms", "-1"), ("local.retention.bytes", "1")];
    kafka.create_topic("orders", 1, &tiered);
    (0..5).for_each(|_| kafka.client().produce("orders", 0, batch(0, 400_000)));
    let dir = log_dir.join("orders-0");
    wait_until("the broker to tier", || {
        files(&dir, "log").len() == 1 && files(&dir, "deleted").is_empty()
    });

    let check = frostline.run(&format!("check --log-dir {}", log_dir.display()));
    assert!(check.code == 1 && check.out.contains("own tiered storage"), "{}", check.out);
    let sidecar = frostline.sidecar(&log_dir, "max_lag = '0s'");
    frostline.wait_for_archive("orders", &[5]);
    sidecar.wait_for_status("own tiered storage");
    assert_eq!(frostline.listed("orders", "gaps"), [json!([[0, 4]])]);
    assert_fails(frostline.run("verify"), 1, "1 problem");

    // An eviction would delete Kafka's remote copy, whose loss nobody has meant to accept.
    frostline.ok("accept-gap --topic orders --partition 0 --before 4 --yes");
    let evict = format!("maintain --once --cluster 127.0.0.1:{}", kafka.port(1));
    let report =
        frostline.spawn(&evict, "[[topics]]\nmatch = 'orders'\nlocal_retention_bytes = 0").finish();
    assert!(report.contains("not evicted: the archive lacks offsets 0 to 3"), "{report}");
    assert_eq!(kafka.offsets("orders", 1, EARLIEST), [0]);

    let _offloader = frostline
        .offloader(&format!("--cluster 127.0.0.1:{}", kafka.port(1)), "takeover_after = '4s'");
    wait_until("the gap to be filled", || frostline.listed("orders", "gaps") == [json!([])]);
    let expected = read(kafka.port(1), "orders");
    assert_same("the replay", &read(frostline.serve("").port, "orders"), &expected);
    frostline.ok("verify --deep");

    let turn_off = "--add-config remote.storage.enable=false,remote.log.delete.on.disable=true";
    let topic = "--alter --entity-type topics --entity-name orders";
    tool(
        "ConfigCommand",
        &format!("--bootstrap-server 127.0.0.1:{} {topic} {turn_off}", kafka.port(1)),
    );
    wait_until("the remote part to go", || kafka.offsets("orders", 1, EARLIEST) == [4]);
    assert_same("the proxy", &read(frostline.proxy(kafka.port(1), "").port, "orders"), &expected);
}

//! Stock clients and tools through the proxy, in front of three brokers.

use std::process::Command;

use kafka_protocol::ResponseError::NotLeaderOrFollower;
use kafka_protocol::messages::{DescribeClusterRequest, FindCoordinatorRequest};

use crate::proxy_apis::leaders_named_to_a_share_consumer;
use crate::support::assert_same;
use crate::support::clients::{COMMITTED, Java, UNCOMMITTED, brief, by_partition, kcat};
use crate::support::frostline::Frostline;
use crate::support::kafka::{Kafka, tool};
use crate::support::logs::batch;
use crate::support::process::{Process, wait_until};
use crate::support::wire::{Client, EARLIEST, LATEST, fetch_request, produce_request, text};

/// Four clients, each in a group of its own.
fn consumers(port: u16, isolation: &'static str) -> Vec<(String, Process)> {
    let mut all = Vec::new();
    for protocol in ["classic", "consumer"] {
        let settings = [
            format!("group.id={protocol}-{isolation}"),
            format!("group.protocol={protocol}"),
            "auto.commit.interval.ms=200".into(),
        ];
        let mut java =
            Java::start("Consume", port, "events", &settings.each_ref().map(String::as_str));
        java.tell(&format!("follow {isolation} 1000000"));
        all.push((format!("Java {protocol} {isolation}"), java.process));
    }
    let mut librdkafka = kcat(
        port,
        &format!(
            "-q -u -E -X isolation.level={isolation} -X auto.offset.reset=earliest -X client.id={isolation} -G kcat-{isolation}"
        ),
    );
    all.push((
        format!("librdkafka {isolation}"),
        Process::spawn(librdkafka.args(["-f", "%p %o %s\n", "events"])),
    ));
    let franz = Process::spawn(Command::new("franz").args([
        &format!("127.0.0.1:{port}"),
        "events",
        &format!("franz-{isolation}"),
        isolation,
    ]));
    all.push((format!("franz-go {isolation}"), franz));
    all
}

fn in_order(mut lines: Vec<String>) -> Vec<String> {
    lines.sort_by_key(|line| {
        line.split(' ').map(|number| number.parse::<i64>().unwrap()).collect::<Vec<_>>()
    });
    lines
}

#[test]
fn every_client_reads_from_offset_zero_into_live_traffic() {
    let frostline = Frostline::on_disk();
    let mut kafka = Kafka::start(3);
    let upstream = format!(
        "upstream = [{}]\n",
        kafka.ids().map(|id| format!("'127.0.0.1:{}',", kafka.port(id))).collect::<String>()
    );
    frostline.start_archive();
    // Slow enough that the leader moves and the proxy restarts while clients are in the archive.
    let mut proxy = frostline.serve(&format!("{upstream}archive_read_quota = '1KiB'"));
    let port = proxy.port;
    let server = format!("--bootstrap-server 127.0.0.1:{}", proxy.port);
    tool(
        "TopicCommand",
        &format!(
            "{server} --create --topic events --partitions 2 --replication-factor 3 --config segment.bytes=1048576"
        ),
    );
    let _sidecars: Vec<_> = kafka
        .ids()
        .map(|id| frostline.sidecar(&kafka.log_dir(id), "max_lag = '1h'\ntakeover_after = '2s'"))
        .collect();

    let mut producer = Java::start("Produce", port, "events", &["delivery.timeout.ms=200000"]);
    let mut committed = producer.ask("send none 2 3000 2000");
    let mut aborted = Vec::new();
    let date = std::time::SystemTime::now();
    let after_date = producer.ask("send none 2 3000 2000");
    for (name, records) in [("none/commits", &mut committed), ("none/aborts", &mut aborted)] {
        producer.ask(&format!("begin {name}"));
        records.extend(producer.ask(&format!("send {name} 2 100 100")));
    }
    committed.extend([after_date.clone(), producer.ask("send none 2 3000 2000")].concat());
    // Retention deletes the closed segments. Both transactions begin there, and end on the broker.
    tool(
        "ConfigCommand",
        &format!("{server} --alter --topic events --add-config retention.bytes=1"),
    );
    wait_until("retention", || {
        kafka.offsets("events", 2, EARLIEST).iter().all(|&start| start > 3100)
    });
    ["commit none/commits", "abort none/aborts"]
        .into_iter()
        .for_each(|command| drop(producer.ask(command)));
    let archived = || {
        frostline
            .listed("events", "next_offset")
            .iter()
            .map(|end| end.as_i64().unwrap())
            .collect::<Vec<_>>()
    };
    wait_until("the seam to close", || archived() == kafka.offsets("events", 2, EARLIEST));
    assert_eq!(frostline.listed("events", "last_stable_offset"), [3000, 3000]);

    let mut readers = [COMMITTED, UNCOMMITTED].map(|isolation| consumers(port, isolation));
    for (name, reader) in readers.iter_mut().flatten() {
        reader.wait_while_alive(&format!("{name} to start"), |reader| !reader.stdout().is_empty());
    }
    let leader = kafka.leader("events", 0).unwrap();
    producer.tell("send none 2 100 100");
    kafka.stop(leader);
    committed.extend(producer.answer());
    assert!(proxy.process.terminate().success());
    proxy = frostline.serve_on(port, &upstream);
    committed.extend(producer.ask("send none 2 100 100"));

    let expected = [in_order(committed.clone()), in_order([committed, aborted].concat())];
    for (readers, expected) in readers.iter_mut().zip(&expected) {
        for (name, reader) in readers {
            let ends: Vec<_> =
                expected.chunk_by(|a, b| a[..1] == b[..1]).map(|run| run.last().unwrap()).collect();
            reader.wait_while_alive(&format!("{name} to finish"), |reader| {
                let output = reader.stdout();
                output.ends_with('\n') && ends.iter().all(|last| output.contains(*last))
            });
            assert_same(name, &brief(&by_partition(&reader.stdout())), expected);
        }
    }
    drop(readers);

    let date = jiff::Timestamp::try_from(date).unwrap().strftime("%Y-%m-%dT%H:%M:%S%.3fZ");
    tool(
        "consumer.group.ConsumerGroupCommand",
        &format!(
            "{server} --group late --topic events --reset-offsets --to-datetime {date} --execute"
        ),
    );
    let resumed = Java::start("Consume", port, "events", &["group.id=late"])
        .ask("follow read_committed 5000");
    assert!(after_date.iter().step_by(1500).all(|first| resumed.contains(first)));
    assert!(
        resumed.iter().all(|line| line.split(' ').nth(1).unwrap().parse::<i64>().unwrap() >= 1500)
    );
    assert!(
        tool("consumer.group.ConsumerGroupCommand", &format!("{server} --group late --describe"))
            .contains("events")
    );
    assert!(
        tool("TopicCommand", &format!("{server} --describe --topic events"))
            .contains("PartitionCount: 2")
    );
    every_address_is_the_proxys(&kafka, proxy.port);
}

fn every_address_is_the_proxys(kafka: &Kafka, port: u16) {
    let mut client = Client::new(port);
    let own = |node: i32| i32::from(port) + 1 + node;
    let metadata = client.metadata(Some("events"));
    let leader = kafka.leader("events", 0).unwrap();
    let mut named: Vec<_> =
        metadata.brokers.iter().map(|broker| (broker.node_id.0, broker.port)).collect();
    let mut follower =
        Client::new(named.iter().find(|(node, _)| *node != leader).unwrap().1 as u16);
    named.extend(
        client
            .call(&DescribeClusterRequest::default(), 1)
            .brokers
            .iter()
            .map(|broker| (broker.broker_id.0, broker.port)),
    );
    let single = client.call(&FindCoordinatorRequest::default().with_key(text("late")), 3);
    let batched = client
        .call(&FindCoordinatorRequest::default().with_coordinator_keys(vec![text("late")]), 6)
        .coordinators
        .remove(0);
    named.extend([(single.node_id.0, single.port), (batched.node_id.0, batched.port)]);

    // A broker that is not the leader says where the leader is.
    let produced = follower.call(&produce_request("events", 0, batch(0, 20)), 12);
    assert_eq!(produced.responses[0].partition_responses[0].error_code, NotLeaderOrFollower.code());
    let mut fetch = fetch_request("events", [(0, kafka.offsets("events", 1, LATEST)[0])]);
    fetch.topics[0].topic_id = metadata.topics[0].topic_id;
    fetch.topics[0].partitions[0].current_leader_epoch = 0;
    let fetched = follower.call(&fetch, 17);
    named.extend([
        (produced.node_endpoints[0].node_id.0, produced.node_endpoints[0].port),
        (fetched.node_endpoints[0].node_id.0, fetched.node_endpoints[0].port),
    ]);
    named.extend(leaders_named_to_a_share_consumer(&mut follower, metadata.topics[0].topic_id));
    assert!(named.len() >= 9 && named.iter().all(|&(node, port)| port == own(node)), "{named:?}");
}

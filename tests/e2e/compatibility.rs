//! Tools, old clients, names and ids that work with Kafka work here too.

use std::process::Command;

use kafka_protocol::messages::BrokerId;
use kafka_protocol::messages::CreateTopicsRequest;
use kafka_protocol::messages::create_topics_request::{CreatableReplicaAssignment, CreatableTopic};

use crate::proxy::{broker, tiered};
use crate::support::clients::{COMMITTED, kcat_read, python_read};
use crate::support::frostline::{Frostline, assert_fails};
use crate::support::kafka::{Kafka, tool, tools_dir};
use crate::support::logs::{batch, offsets_in, write_segment};
use crate::support::process::{Process, free_ports};
use crate::support::wire::{Client, LATEST, text};

fn archive_of_orders() -> Frostline {
    let frostline = Frostline::on_disk();
    for partition in 0..2 {
        write_segment(&frostline.path(&format!("logs/orders-{partition}")), 0..50, 20);
    }
    frostline.import(&frostline.path("logs"));
    frostline
}

#[test]
fn kafkas_tools_describe_an_archived_topic() {
    let frostline = archive_of_orders();
    let server = frostline.serve("[[topics]]\nmatch = 'orders'\nretention = '1d'");
    let bootstrap = format!("--bootstrap-server 127.0.0.1:{}", server.port);
    let described = tool("TopicCommand", &format!("{bootstrap} --describe"));
    let expected = ["Topic: orders", "PartitionCount: 2", "retention.ms=86400000", "Partition: 1"];
    assert!(expected.iter().all(|words| described.contains(words)), "{described}");
    let configs = tool("ConfigCommand", &format!("{bootstrap} --describe --topic orders --all"));
    assert!(configs.contains("cleanup.policy=delete"), "{configs}");
}

#[test]
#[ignore = "needs MirrorMaker's own jars; scripts/test --long installs them and runs it"]
fn long_mirror_maker_copies_an_archive_to_a_broker() {
    let kafka = Kafka::start_with(1, |_| "log.retention.ms=-1".to_owned());
    let frostline = archive_of_orders();
    let server = frostline.serve("");
    // As in docs/serve.md, with what a cluster of one broker needs.
    let settings = format!(
        "clusters = archive, target\narchive.bootstrap.servers = 127.0.0.1:{}\n\
         target.bootstrap.servers = 127.0.0.1:{}\narchive->target.enabled = true\n\
         archive->target.offset-syncs.topic.location = target\n\
         target->archive.emit.heartbeats.enabled = false\n",
        server.port,
        kafka.port(1)
    );
    let topics = ["", "checkpoints.topic.", "heartbeats.topic.", "offset-syncs.topic."];
    let storage = ["offset.storage.", "status.storage.", "config.storage."];
    let single = topics.iter().chain(&storage).map(|it| format!("{it}replication.factor = 1\n"));
    std::fs::write(frostline.path("mirror.properties"), settings + &single.collect::<String>())
        .unwrap();
    let mut mirror = Process::spawn(
        Command::new("java")
            .args(["-cp", &format!("{}/mirror/*", tools_dir().display())])
            .arg("org.apache.kafka.connect.mirror.MirrorMaker")
            .arg(frostline.path("mirror.properties")),
    );
    mirror.wait_while_alive("the copy", |_| {
        (0..2).all(|nth| kafka.client().list_offset("archive.orders", nth, LATEST) == Ok(50))
    });
    assert_eq!(
        kcat_read(kafka.port(1), "archive.orders", COMMITTED, "-o beginning"),
        kcat_read(server.port, "orders", COMMITTED, "-o beginning")
    );
}

#[test]
fn kafka_python_logs_in_with_the_first_handshake() {
    let kafka = Kafka::start_with(1, |spare| {
        format!(
            "listeners=PLAINTEXT://127.0.0.1:{},CONTROLLER://127.0.0.1:{},LOGIN://127.0.0.1:{spare}\n\
             listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,LOGIN:SASL_PLAINTEXT\n\
             sasl.enabled.mechanisms=PLAIN\nlistener.name.login.plain.sasl.jaas.config=\
             org.apache.kafka.common.security.plain.PlainLoginModule required user_ana=\"sesame\";",
            spare - 2,
            spare - 1,
        )
    });
    let frostline = Frostline::on_disk();
    tiered(&kafka, &frostline, "orders", 1, (0..10, 20), 10..12);
    let mut server =
        frostline.serve("[[serve.users]]\nname = 'ana'\npassword = 'sesame'\nread = ['orders']");
    for mechanism in ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] {
        let read = python_read(server.port, &format!("orders 9 {mechanism} ana sesame")).finish();
        assert_eq!(read.lines().count(), 10, "{mechanism}");
    }
    let denied = python_read(server.port, "orders 9 PLAIN ana barley");
    server.process.wait_for_log("wrong user name or password");
    assert_eq!(denied.stdout(), "");

    let proxy = frostline.proxy(kafka.port(1) + 2, "");
    let read = python_read(proxy.port, "orders 11 PLAIN ana sesame").finish();
    assert_eq!(read.lines().count(), 12);
}

#[test]
fn a_follower_with_a_large_id_serves_the_archive_to_its_rack() {
    let selector =
        "replica.selector.class=org.apache.kafka.common.replica.RackAwareReplicaSelector";
    let kafka = Kafka::start_with(1, |_| format!("{selector}\nlog.retention.ms=-1"));
    let frostline = Frostline::on_disk();
    frostline.start_archive();
    // The follower's port may be any, so this proxy has a loopback address to itself.
    let listen = format!("127.0.0.2:{}", free_ports(3));
    let upstream = format!("--upstream 127.0.0.1:{}", kafka.port(1));
    let mut proxy = frostline.spawn(&format!("serve --listen {listen} {upstream}"), "");
    proxy.wait_for_log("listening");
    let _follower = kafka.join(100_001, "broker.rack=far\nlog.retention.ms=-1");

    let replicas =
        CreatableReplicaAssignment::default().with_broker_ids(vec![BrokerId(1), BrokerId(100_001)]);
    let topic = CreatableTopic::default()
        .with_name(text("racked").into())
        .with_num_partitions(-1)
        .with_replication_factor(-1)
        .with_assignments(vec![replicas]);
    let create = CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(60_000);
    assert_eq!(kafka.client().call(&create, 7).topics[0].error_code, 0);
    kafka.offsets("racked", 1, LATEST);
    (0..20).for_each(|_| kafka.client().produce("racked", 0, batch(0, 20)));
    let _sidecar = frostline.sidecar(&kafka.log_dir(1), "max_lag = '0s'");
    frostline.wait_for_archive("racked", &[20]);
    assert_eq!(kafka.client().delete_records("racked", 0, 15), 0);

    let read = |bootstrap: &str| {
        let mut kcat = Command::new("kcat");
        kcat.args(["-b", bootstrap, "-C", "-u", "-t", "racked", "-f", "%o\n", "-d", "fetch"]);
        // One batch at a time, so that most come after the move to the follower.
        kcat.args(["-X", "client.rack=far", "-X", "fetch.message.max.bytes=1", "-c", "20"]);
        let mut kcat = Process::spawn(kcat.args(["-o", "beginning"]));
        assert!(kcat.wait().success());
        assert_eq!(kcat.stdout(), String::from_iter((0..20).map(|offset| format!("{offset}\n"))));
        assert!(kcat.stderr().contains("/100001: Fetch topic racked [0] at offset 19"));
    };
    read(&listen);

    let port = free_ports(4) + 1;
    let follower_port = free_ports(1);
    let clash = format!("upstream = ['127.0.0.1:{}']\n[serve.broker_ports]\n", kafka.port(1));
    let both = format!("[serve]\n{clash}1 = {follower_port}\n100001 = {follower_port}");
    assert_fails(frostline.run_with(&format!("serve --listen 127.0.0.1:{port}"), &both), 2, "port");
    let mapped = frostline.serve_on(port, &format!("{clash}100001 = {follower_port}"));
    let brokers = Client::new(mapped.port).metadata(None).brokers;
    let mut ports: Vec<_> = brokers.iter().map(|it| (it.node_id.0, it.port as u16)).collect();
    ports.sort();
    assert_eq!(ports, [(1, port + 2), (100_001, follower_port)]);
    read(&format!("127.0.0.1:{port}"));
    // A consumer that seeks back, or is overtaken, stays with the follower.
    let mut at_follower = Client::new(follower_port);
    assert_eq!(offsets_in(&at_follower.fetch("racked", 0, 5).records), Vec::from_iter(5..15));
}

#[test]
fn every_name_that_kafka_allows_works_in_every_command() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    let longest = "n".repeat(249);
    let names =
        [&longest, "-n", "--yes", "...", "n-0", "n.AAAAAAAAAAAAAAAAAAAAAQ", "frostline.json"];
    for name in names {
        kafka.create_topic(name, 1, &[("retention.ms", "-1")]);
        (0..3).for_each(|_| kafka.client().produce(name, 0, batch(0, 20)));
    }
    let only = format!("max_lag = '0s'\ntopics = {names:?}");
    let sidecar = frostline.sidecar(&kafka.log_dir(1), &only);
    names.iter().for_each(|name| frostline.wait_for_archive(name, &[3]));
    drop(sidecar);
    let server = frostline.serve("");
    let proxy = frostline.proxy(kafka.port(1), "");
    for name in names {
        assert_eq!(kafka.client().delete_records(name, 0, 3), 0);
        for port in [server.port, proxy.port] {
            assert_eq!(kcat_read(port, name, COMMITTED, "-o beginning").len(), 3, "{name}");
        }
        for command in [
            "ls",
            "verify --deep",
            "restore --into restored",
            "accept-gap --partition 0 --before 4 --yes",
            "trim --partition 0 --before 2 --yes",
        ] {
            frostline.ok(&format!("{command} --topic {name}"));
        }
        assert!(frostline.path(&format!("restored/{name}-0")).is_dir());
        assert_eq!(frostline.listed(name, "start_offset"), [2]);
    }
    frostline.ok("status");
    frostline.ok("maintain --once");
    for name in names {
        frostline.ok(&format!("remove --yes --topic {name}"));
        assert_eq!(frostline.listed(name, "segments"), [0]);
    }
}

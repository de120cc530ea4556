//! `frostline run` and consumer groups, under Kafka's own tools and beside a real broker.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::Command;

use kafka_protocol::ResponseError::{CorruptMessage, InvalidRecord, MessageTooLarge};
use kafka_protocol::records::Record;
use rand::{RngExt, SeedableRng};

use crate::support::assert_same;
use crate::support::clients::{COMMITTED, Java, UNCOMMITTED, brief, kcat, kcat_read};
use crate::support::frostline::{Frostline, Service};
use crate::support::kafka::{Kafka, java, tool};
use crate::support::logs::{batch, encode, files, record, write_segment};
use crate::support::process::{Process, free_ports, wait_until};
use crate::support::wire::{Client, EARLIEST, LATEST, produce_request};

fn piped(command: &mut Command, input: &str) -> String {
    let mut process = Process::spawn(command);
    process.stdin().write_all(input.as_bytes()).unwrap();
    process.finish()
}

fn tool_command(class: &str, arguments: &str) -> Command {
    let mut command = java(&format!("org.apache.kafka.tools.{class}"));
    command.args(arguments.split(' '));
    command
}

#[track_caller]
fn assert_refused(command: &mut Command, reason: &str) {
    let mut process = Process::spawn(command);
    assert!(
        !process.wait().success() && (process.stdout() + &process.stderr()).contains(reason),
        "{}",
        process.stdout()
    );
}

#[test]
fn the_demo_needs_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let output = Process::spawn(
        Command::new(env!("CARGO_BIN_EXE_frostline")).arg("demo").env_clear().current_dir(&dir),
    )
    .finish();
    assert!(
        output.contains("All 50000 records match") && !output.contains(" 0 of them"),
        "{output}"
    );
    assert_eq!(std::fs::read_dir(&dir).unwrap().count(), 0);
}

#[test]
#[ignore = "starts many JVMs; scripts/test --long runs it"]
fn long_kafkas_tools_work_with_their_default_settings() {
    let frostline = Frostline::on_disk();
    let mut node = frostline.embedded(free_ports(2) + 1, "");
    let port = node.port;
    let server = format!("--bootstrap-server 127.0.0.1:{}", node.port);
    let topics = |arguments: &str| tool("TopicCommand", &format!("{server} {arguments}"));
    topics("--create --topic orders --partitions 2 --config segment.bytes=1048576");
    topics("--alter --topic orders --partitions 3");
    tool(
        "ConfigCommand",
        &format!("{server} --alter --topic orders --add-config local.retention.bytes=400000"),
    );
    let described = topics("--describe --topic orders");
    assert!(
        ["PartitionCount: 3", "local.retention.bytes=400000", "segment.bytes=1048576"]
            .iter()
            .all(|part| described.contains(part)),
        "{described}"
    );
    assert_refused(
        &mut tool_command(
            "TopicCommand",
            &format!("{server} --create --topic r --replication-factor 3"),
        ),
        "does not replicate",
    );
    assert_refused(
        &mut tool_command(
            "TopicCommand",
            &format!("{server} --create --topic r --config min.insync.replicas=2"),
        ),
        "min.insync.replicas is \"2\", and must be 1, because",
    );

    piped(&mut tool_command("ConsoleProducer", &format!("{server} --topic fresh")), "one\ntwo\n");
    piped(&mut kcat(port, "-P -t fresh -z zstd"), "three\n");
    assert_eq!(
        tool(
            "consumer.ConsoleConsumer",
            &format!("{server} --topic fresh --from-beginning --max-messages 3 --group g")
        )
        .lines()
        .rev()
        .take(3)
        .collect::<Vec<_>>(),
        ["three", "two", "one"]
    );
    piped(&mut kcat(port, "-P -t fresh"), "four\n");
    let groups = |arguments: &str| {
        tool("consumer.group.ConsumerGroupCommand", &format!("{server} {arguments}"))
    };
    let lag = groups("--describe --group g").split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(lag.contains("g fresh 0 3 4 1"), "{lag}");
    assert_eq!(groups("--list").trim(), "g");
    assert!(groups("--delete --group g").contains("was successful"));
    assert_eq!(groups("--list").trim(), "");

    let report = tool(
        "ProducerPerformance",
        &format!("{server} --topic orders --num-records 9000 --record-size 1000 --throughput -1"),
    );
    assert!(report.contains("9000 records sent"), "{report}");
    let first = frostline.path("data/log/orders-0/00000000000000000000.log");
    let acknowledged = Java::start("Produce", port, "orders", &[]).ask("send snappy 1 1000 3000");
    wait_until("eviction", || !first.exists());
    let replayed = brief(&kcat_read(port, "orders", COMMITTED, "-o beginning"));
    assert!(replayed.len() == 10_000 && acknowledged.iter().all(|line| replayed.contains(line)));
    let mut client = Client::new(port);
    assert_eq!([EARLIEST, 0].map(|query| client.list_offset("orders", 0, query)), [Ok(0); 2]);
    assert_eq!(
        (client.delete_records("orders", 0, 7), client.list_offset("orders", 0, EARLIEST)),
        (0, Ok(7))
    );
    wait_until("the archive to be trimmed", || frostline.listed("orders", "start_offset")[0] == 7);

    let mut transactional = Java::start("Produce", port, "orders", &[]);
    transactional.tell("begin none/t");
    assert!(
        !transactional.process.wait().success()
            && transactional.process.stderr().contains("no transactions")
    );
    topics("--delete --topic fresh");
    assert!(node.process.terminate().success());
    let _again = frostline.embedded(port, "");
    assert_eq!(topics("--list").trim(), "orders");

    // Kafka's own checks of what the engine wrote.
    let dir = frostline.path("data/log/orders-0");
    let all: Vec<_> = ["log", "index", "timeindex"]
        .iter()
        .flat_map(|kind| files(&dir, kind))
        .map(|path| path.display().to_string())
        .collect();
    for (option, approval) in
        [("--deep-iteration", "isvalid: true"), ("--index-sanity-check", "passed sanity check")]
    {
        let mut checker = Process::spawn(&mut tool_command(
            "DumpLogSegments",
            &format!("{option} --files {}", all.join(",")),
        ));
        assert!(
            checker.wait().success()
                && checker.stdout().contains(approval)
                && !checker.stdout().contains("isvalid: false")
        );
        // The tool says this of a broker's own segments too, whenever one does not start at 0.
        let benign = |line: &&str| {
            line.starts_with("Non-consecutive") || line.starts_with("  -1 is followed by")
        };
        assert_eq!(checker.stderr().lines().find(|line| !benign(line)), None);
    }
}

#[test]
fn log_append_time_replaces_the_producers() {
    let frostline = Frostline::on_disk();
    let node = frostline.embedded(free_ports(2) + 1, "");
    let topic = "--create --topic stamped --config message.timestamp.type=LogAppendTime";
    tool("TopicCommand", &format!("--bootstrap-server 127.0.0.1:{} {topic}", node.port));
    let now = || jiff::Timestamp::now().as_millisecond();
    let before = now();
    let request = produce_request("stamped", 0, batch(0, 20));
    let reply = Client::new(node.port).call(&request, 9);
    let stamp = reply.responses[0].partition_responses[0].log_append_time_ms;
    assert!((before..=now()).contains(&stamp), "{reply:?}");
    let read = piped(&mut kcat(node.port, "-C -t stamped -c 1 -X check.crcs=true -f %T"), "");
    assert_eq!(read, stamp.to_string());
}

#[test]
fn bad_batches_get_kafkas_error_codes() {
    let frostline = Frostline::on_disk();
    let node = frostline
        .embedded(free_ports(2) + 1, "cleanup.policy = 'compact'\n'max.message.bytes' = 500");
    let mut client = Client::new(node.port);
    client.metadata(Some("table"));
    let mut flipped = batch(0, 20);
    flipped[70] ^= 1;
    for (bytes, error) in [
        (batch(0, 20), InvalidRecord),
        (batch(0, 900), MessageTooLarge),
        (flipped, CorruptMessage),
        (vec![1; 9], InvalidRecord),
    ] {
        assert_eq!(
            client.call(&produce_request("table", 0, bytes), 9).responses[0].partition_responses[0]
                .error_code,
            error.code()
        );
    }
    assert_eq!(client.list_offset("table", 0, LATEST), Ok(0));
}

/// Two members share four partitions, one takes over when the other leaves, and the group
/// resumes after the server restarts. `add` puts ten more records in each partition.
fn share_rebalance_and_resume(start: impl Fn() -> Service, add: impl Fn(u16, i64)) {
    let mut server = start();
    let port = server.port;
    add(port, 0);
    let member = || {
        let settings = "-u -X auto.offset.reset=earliest -X heartbeat.interval.ms=200 -X auto.commit.interval.ms=100 -G shared";
        Process::spawn(kcat(port, settings).args(["-f", "%p %o\n", "orders"]))
    };
    let holds = |member: &Process| {
        member
            .stderr()
            .lines()
            .rfind(|line| line.contains("rebalanced"))
            .filter(|line| line.contains("assigned"))
            .map(|line| line.matches("orders [").count())
    };
    let mut members = [member(), member()];
    wait_until("two partitions each", || members.iter().all(|member| holds(member) == Some(2)));
    add(port, 10);
    let seen = |member: &Process, from: i64| {
        let pairs = member
            .stdout()
            .lines()
            .filter_map(|line| {
                line.split_once(' ').map(|(p, o)| (p.to_owned(), o.parse::<i64>().unwrap_or(0)))
            })
            .collect::<Vec<_>>();
        pairs.into_iter().filter(|&(_, offset)| offset >= from).collect::<BTreeSet<_>>()
    };
    wait_until("each member's share", || members.iter().all(|member| seen(member, 10).len() == 20));
    assert!(seen(&members[0], 10).is_disjoint(&seen(&members[1], 10)));
    members[0].terminate();
    add(port, 20);
    wait_until("the survivor to read all four", || seen(&members[1], 20).len() == 40);
    members[1].terminate();

    drop(server);
    server = start();
    add(server.port, 30);
    let resumed = Java::start("Consume", port, "orders", &["group.id=shared"])
        .ask("follow read_committed 40");
    let expected = (0..4).flat_map(|partition| {
        (30..40).map(move |offset| format!("{partition} {offset} {offset:020}"))
    });
    assert_same("after the restart", &resumed, &expected.collect::<Vec<_>>());
}

#[test]
fn a_group_works_on_the_embedded_log() {
    let frostline = Frostline::on_disk();
    let port = free_ports(2) + 1;
    share_rebalance_and_resume(
        || frostline.embedded(port, "[embedded]\npartitions = 4"),
        |port, base| {
            let mut client = Client::new(port);
            client.metadata(Some("orders"));
            (0..40).for_each(|nth| {
                client.produce("orders", nth % 4, batch(base + i64::from(nth / 4), 20))
            });
        },
    );
}

#[test]
fn a_group_works_on_the_bucket_alone() {
    let frostline = Frostline::on_disk();
    let port = free_ports(1);
    frostline.start_archive();
    let start = || {
        let mut process =
            frostline.spawn(&format!("serve --listen 127.0.0.1:{port} --data-dir reader"), "");
        process.wait_for_log("listening");
        Service { process, port }
    };
    share_rebalance_and_resume(start, |_, base| {
        (0..4).for_each(|partition| {
            drop(write_segment(
                &frostline.path(&format!("logs/orders-{partition}")),
                base..base + 10,
                20,
            ))
        });
        frostline.import(&frostline.path("logs"));
    });
}

#[test]
fn the_engine_compacts_as_a_broker_does_and_opens_its_partitions() {
    let frostline = Frostline::on_disk();
    let mut kafka = Kafka::start_with(1, |_| "log.cleaner.backoff.ms=200".into());
    let configs = [
        ("cleanup.policy", "compact"),
        ("min.cleanable.dirty.ratio", "0"),
        ("delete.retention.ms", "500"),
        ("segment.ms", "500"),
    ];
    kafka.create_topic("table", 1, &configs);
    let defaults: String =
        configs.iter().map(|(key, value)| format!("{key} = '{value}'\n")).collect();
    let node = frostline.embedded(free_ports(2) + 1, &format!("{defaults}segment.bytes = 5000"));
    let mut clients = [kafka.client(), Client::new(node.port)];
    let mut random = rand::rngs::StdRng::seed_from_u64(5);
    clients[1].metadata(Some("table"));
    let mut send = |entries: Vec<(String, bool)>, timestamp| {
        let records = entries.into_iter().zip(0..).map(|((key, deletes), nth)| {
            let value = (!deletes).then(|| format!("{key:>20}").replace(' ', "0").into());
            Record {
                key: Some(key.into()),
                value,
                timestamp,
                sequence: nth as i32 - 1,
                ..record(nth, 20)
            }
        });
        let bytes = encode(&records.collect::<Vec<_>>());
        clients.iter_mut().for_each(|client| client.produce("table", 0, bytes.clone()));
    };
    let mut live = BTreeSet::new();
    for _ in 0..300 {
        let entries: Vec<_> = (0..random.random_range(1..6))
            .map(|_| (random.random_range(0..150).to_string(), random.random_ratio(1, 4)))
            .collect();
        for (key, deletes) in &entries {
            live.remove(key);
            live.extend((!deletes).then(|| key.clone()));
        }
        send(entries, 1_700_000_000_000);
    }
    // A broker rolls only on an append, and cleans again only when there is something new.
    let read = |port| kcat_read(port, "table", UNCOMMITTED, "-o beginning");
    let mut time = 1_700_000_000_000;
    let table =
        |port| read(port).into_iter().filter(|line| !line.contains("tick")).collect::<Vec<_>>();
    wait_until("both cleaners to settle", || {
        time += 1000;
        send(vec![("tick".into(), false)], time);
        [kafka.port(1), node.port].iter().all(|&port| table(port).len() == live.len())
    });
    assert_same("the compacted log", &table(node.port), &table(kafka.port(1)));

    kafka.create_topic("copied", 1, &[]);
    let mut producer = Java::start("Produce", kafka.port(1), "copied", &[]);
    "send lz4 1 900 3000;begin gzip/t;send gzip/t 1 50 30;abort gzip/t;send none 1 9 9"
        .split(';')
        .for_each(|command| drop(producer.ask(command)));
    let expected = [COMMITTED, UNCOMMITTED]
        .map(|level| kcat_read(kafka.port(1), "copied", level, "-o beginning"));
    kafka.kill(1);
    let port = node.port;
    drop(node);
    Process::spawn(
        Command::new("cp")
            .arg("-r")
            .arg(kafka.log_dir(1).join("copied-0"))
            .arg(frostline.path("data/log")),
    )
    .finish();
    let _node = frostline.embedded(port, "");
    for (level, expected) in [COMMITTED, UNCOMMITTED].into_iter().zip(&expected) {
        assert_same(level, &kcat_read(port, "copied", level, "-o beginning"), expected);
    }
    assert_eq!(
        Java::start("Produce", port, "copied", &[]).ask("send none 1 1 1"),
        [format!("0 960 {:020}", 0)]
    );
}

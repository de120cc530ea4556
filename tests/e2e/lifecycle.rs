//! Retention, compaction and erasure, from a real broker through MinIO to stock clients.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError::KafkaStorageError;
use serde_json::{Value, json};

use crate::support::assert_same;
use crate::support::clients::{COMMITTED, Java, kcat};
use crate::support::frostline::{Frostline, assert_fails};
use crate::support::kafka::{Kafka, tool};
use crate::support::logs::{files, holds, write_segment};
use crate::support::minio::Minio;
use crate::support::process::{Process, free_ports, wait_until};
use crate::support::wire::{Client, EARLIEST, LATEST};

/// Each committed record as partition, offset, key and the start of its value.
fn read(port: u16, topic: &str) -> Vec<String> {
    let mut command = kcat(port, &format!("-C -e -q -Z -t {topic} -X check.crcs=true"));
    let output = Process::spawn(command.args(["-f", "%p %o %k %s\n"])).finish();
    let mut lines: Vec<_> =
        output.lines().map(|line| line.trim_end_matches('.').to_owned()).collect();
    lines.sort_by_key(|line| line[..1].to_owned());
    lines
}

pub fn table(port: u16, topic: &str) -> Vec<(String, String)> {
    let lines = read(port, topic);
    let latest: BTreeMap<_, _> = lines
        .iter()
        .map(|line| (line.split(' ').nth(2).unwrap().to_owned(), line.clone()))
        .collect();
    latest.into_iter().filter(|(_, line)| !line.ends_with(" NULL")).collect()
}

fn run_commands(producer: &mut Java, commands: &str) {
    commands.split(';').for_each(|command| producer.tell(command));
    producer.answer();
}

#[test]
fn a_compacted_topic_builds_the_same_table_from_the_bucket_and_forgets_deleted_keys() {
    const POLICY: &str = "[maintain]\ndelete_grace = '1s'\n[[topics]]\nmatch = 'profiles'\ncleanup = 'compact'\ndelete_retention = '1s'";
    let minio = Minio::start();
    let kafka = Kafka::start_with(1, |_| "log.cleaner.backoff.ms=100".into());
    let frostline = Frostline::on(&minio);
    let broker = kafka.port(1);
    let configs = [
        ("cleanup.policy", "compact"),
        ("min.cleanable.dirty.ratio", "0"),
        ("delete.retention.ms", "1"),
        ("segment.ms", "200"),
    ];
    kafka.create_topic("profiles", 2, &configs);
    let sidecar = || frostline.sidecar(&kafka.log_dir(1), &format!("max_lag = '1s'\n{POLICY}"));
    let archived = || frostline.wait_for_archive("profiles", &kafka.offsets("profiles", 2, LATEST));
    let mut first = sidecar();
    let mut producer = Java::start("Produce", broker, "profiles", &[]);
    run_commands(
        &mut producer,
        "put none 0 600 2000;put zstd 100 500 2000;begin lz4/t;put lz4/t 200 300 2000;commit lz4/t",
    );
    run_commands(
        &mut producer,
        "begin none/a;put none/a 900 50 2000;put none/a 300 50 0;abort none/a;put gzip 0 10 0",
    );
    archived();
    assert!(first.process.terminate().success());

    // With no sidecar running, the broker's cleaner removes these tombstones altogether.
    run_commands(&mut producer, "put none 10 10 0");
    wait_until("the broker to forget the keys", || {
        run_commands(&mut producer, "put none 590 10 10");
        !read(broker, "profiles").iter().any(|line| line.contains("user-0001"))
    });
    let _second = sidecar();
    archived();
    // These tombstones are archived, so the bucket's own compaction must apply them.
    run_commands(&mut producer, "put none 20 10 0;put snappy 400 100 2000");
    archived();
    let server = frostline.serve("refresh_interval = '0s'");
    let expected = table(broker, "profiles");
    assert_eq!(expected.len(), 570);
    assert_same("before compaction", &table(server.port, "profiles"), &expected);

    wait_until("no object to hold a deleted key", || {
        frostline.spawn("maintain --once", POLICY).finish();
        let forgotten = ["user-0000", "user-0001", "user-0002", "user-009"];
        !minio
            .objects("archive")
            .values()
            .any(|bytes| forgotten.iter().any(|key| holds(bytes, key)))
            && !read(server.port, "profiles").iter().any(|line| line.ends_with("NULL"))
    });
    assert_same("after compaction", &table(server.port, "profiles"), &expected);
    let by_java = Java::start("Consume", server.port, "profiles", &[])
        .ask(&format!("read {COMMITTED} earliest"));
    assert_eq!(by_java.len(), read(server.port, "profiles").len());
    frostline.ok("verify --deep");
}

#[test]
fn with_no_rule_the_bucket_follows_the_brokers_cleaner_but_spares_older_history() {
    const EAGER: &str = "[maintain]\ndelete_grace = '0s'";
    let kafka = Kafka::start_with(1, |_| "log.cleaner.backoff.ms=100".into());
    let frostline = Frostline::on_disk();
    let broker = kafka.port(1);
    let eager =
        [("min.cleanable.dirty.ratio", "0"), ("delete.retention.ms", "1"), ("segment.ms", "200")];
    kafka.create_topic("profiles", 1, &[&eager[..], &[("cleanup.policy", "compact")]].concat());
    kafka.create_topic("ledger", 1, &eager);
    let mut sidecar = frostline.sidecar(&kafka.log_dir(1), "max_lag = '0s'");
    let archived = |topic| frostline.wait_for_archive(topic, &kafka.offsets(topic, 1, LATEST));
    let has_value = |topic: &str, key: &str| {
        let objects = files(&frostline.path(&format!("store/{topic}")), "zst");
        objects.iter().any(|path| holds(&std::fs::read(path).unwrap(), &format!("{key}=")))
    };
    let forget = |producer: &mut Java, topic, key: &str| {
        wait_until("the broker to forget the key", || {
            run_commands(producer, "put none 100 20 10");
            !read(broker, topic).iter().any(|line| line.contains(key))
        })
    };
    let [mut profiles, mut ledger] = ["profiles", "ledger"].map(|topic| {
        let mut producer = Java::start("Produce", broker, topic, &[]);
        run_commands(&mut producer, "put none 0 10 10");
        archived(topic);
        producer
    });

    run_commands(&mut profiles, "put none 3 1 0");
    forget(&mut profiles, "profiles", "user-00003");
    wait_until("the bucket to forget it too", || {
        run_commands(&mut profiles, "put none 100 20 10");
        frostline.spawn("maintain --once", EAGER).finish();
        !has_value("profiles", "user-00003")
    });
    assert!(has_value("profiles", "user-00004"));

    // A policy that is set by mistake, and a tombstone that no sidecar sees.
    assert!(sidecar.process.terminate().success());
    let alter = "--alter --topic ledger --add-config cleanup.policy=compact";
    tool("ConfigCommand", &format!("--bootstrap-server 127.0.0.1:{broker} {alter}"));
    run_commands(&mut ledger, "put none 3 1 0");
    forget(&mut ledger, "ledger", "user-00003");
    let sidecar = frostline.sidecar(&kafka.log_dir(1), "max_lag = '0s'");
    archived("ledger");
    sidecar.wait_for_status("give the topic a rule");
    frostline.spawn("maintain --once", EAGER).finish();
    assert!(has_value("ledger", "user-00003"));
    let verified = frostline.run("verify");
    assert!(
        verified.code == 1 && verified.out.contains("TOMBSTONES  ledger-0"),
        "{}",
        verified.out
    );
    let server = frostline.serve("refresh_interval = '0s'");
    assert_eq!(server.client().fetch("ledger", 0, 0).error_code, KafkaStorageError.code());

    drop(sidecar);
    let rule = "[[topics]]\nmatch = 'ledger'\ncleanup = 'compact'";
    let _sidecar = frostline.sidecar(&kafka.log_dir(1), &format!("max_lag = '0s'\n{rule}"));
    wait_until("the mirror", || frostline.run("verify").code == 0);
    assert_same("the table", &table(server.port, "ledger"), &table(broker, "ledger"));
}

#[test]
fn an_erased_subject_is_gone_from_warm_servers_and_restores_and_no_object_changes() {
    let minio = Minio::start();
    let mut kafka = Kafka::start(1);
    let frostline = Frostline::on(&minio);
    let broker = kafka.port(1);
    std::fs::write(frostline.path("old.key"), "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=\n")
        .unwrap();
    std::fs::write(frostline.path("new.key"), "HyAhIiMkJSYnKCkqKywtLi8wMTIzNDU2Nzg5Ojs8PT4=\r\n")
        .unwrap();
    let shred = |store: &str, masters: &str| {
        format!(
            "[shred]\nkey_store = '{store}'\nerase_delay = '2s'\nmaster_key_file = {masters}\n[[topics]]\nmatch = 'users'\nshred_by = 'key'"
        )
    };
    let config = shred(&minio.create_bucket("keys", false), "'old.key'");
    kafka.create_topic("users", 2, &[]);
    let mut producer = Java::start("Produce", broker, "users", &[]);
    for codec in ["none", "gzip", "snappy", "lz4", "zstd"] {
        run_commands(
            &mut producer,
            &format!("put {codec} 0 300 500;put {codec} 7 1 500;send {codec} 2 50 100"),
        );
    }
    run_commands(
        &mut producer,
        "begin lz4/t;put lz4/t 7 1 9;commit lz4/t;begin lz4/t;put lz4/t 0 20 9;abort lz4/t;put none 0 20 0",
    );
    let offload = format!("offload --once --tail --log-dir {}", kafka.log_dir(1).display());
    let versioned = shred(&minio.create_bucket("versioned", true), "'old.key'");
    assert_fails(frostline.run_with(&offload, &versioned), 1, "keeps old versions");
    let mut sidecar = frostline.sidecar(&kafka.log_dir(1), &format!("max_lag = '0s'\n{config}"));
    let ends = kafka.offsets("users", 2, LATEST);
    frostline.wait_for_archive("users", &ends);
    assert!(sidecar.process.terminate().success());
    assert_fails(frostline.run(&offload), 1, "the topic is shredded");

    let server = frostline.serve_with("--data-dir server", &config);
    let by_java = |port| {
        Java::start("Consume", port, "users", &[]).ask(&format!("read {COMMITTED} earliest"))
    };
    let mut expected = read(broker, "users");
    let mut expected_by_java = by_java(broker);
    let objects = minio.objects("archive");
    assert_same("kcat", &read(server.port, "users"), &expected);
    assert_same("Java", &by_java(server.port), &expected_by_java);

    let erase = "erase --subject user-00007";
    assert_fails(frostline.run_with(erase, &config), 2, "add --yes");
    assert_fails(
        frostline.run_with(&format!("{erase} --yes"), &shred("s3://keys/typo", "'old.key'")),
        1,
        "correct shred.key_store",
    );
    let receipt = frostline.spawn(&format!("{erase} --yes --json"), &config).finish();
    let fields: Value = serde_json::from_str(&receipt).unwrap();
    assert!(
        fields["key_destroyed"] == true
            && fields["topics"] == json!(["users"])
            && !receipt.contains("user-0"),
        "{receipt}"
    );
    let erased: Vec<_> = expected.extract_if(.., |line| line.contains("user-00007")).collect();
    expected_by_java.retain(|line| {
        !erased.iter().any(|gone| gone.split(' ').take(2).eq(line.split(' ').take(2)))
    });
    assert_eq!(erased.len(), 12);
    wait_until("the running server to forget", || read(server.port, "users") == expected);
    assert_same("Java", &by_java(server.port), &expected_by_java);
    assert!(minio.objects("archive") == objects);
    let cached = files(&frostline.path("server"), "chunk");
    assert!(!cached.is_empty(), "the server has cached nothing");
    let cached = cached.into_iter().map(|path| std::fs::read(path).unwrap().into());
    assert!(
        !objects
            .into_values()
            .chain(minio.objects("keys").into_values())
            .chain(cached)
            .any(|bytes| holds(&bytes, "user-0"))
    );

    frostline
        .spawn(
            "rotate-key",
            &shred("s3://keys", "'new.key'\nprevious_master_key_files = ['old.key']"),
        )
        .finish();
    let restore = format!("restore --keep-epochs --into {}", kafka.log_dir(1).display());
    kafka.stop(1);
    (0..2).for_each(|partition| {
        std::fs::remove_dir_all(kafka.log_dir(1).join(format!("users-{partition}"))).unwrap()
    });
    assert_fails(frostline.run(&restore), 1, "users is shredded");
    assert_fails(frostline.run_with(&restore, &config), 1, "no master key opens it");
    frostline.spawn(&restore, &shred("s3://keys", "'new.key'")).finish();
    kafka.restart(1);
    assert_eq!(kafka.offsets("users", 2, LATEST), ends);
    assert_same("restored", &read(broker, "users"), &expected);

    // A dry run asks the cluster about its groups.
    tool(
        "consumer.group.ConsumerGroupCommand",
        &format!(
            "--bootstrap-server 127.0.0.1:{broker} --group billing --topic users --reset-offsets --to-offset 5 --execute"
        ),
    );
    let asking = format!(
        "[serve]\nupstream = ['127.0.0.1:{broker}']\n[[topics]]\nmatch = '*'\nretention = '1ms'"
    );
    let plan = frostline.spawn("maintain --dry-run", &asking).finish();
    assert!(
        plan.contains(&format!(
            "users-1:   group \"billing\" has not read offsets 5 to {}",
            ends[1] - 1
        )),
        "{plan}"
    );
}

#[test]
fn retention_is_previewed_applied_as_a_role_of_run_and_never_undone() {
    const POLICY: &str =
        "[[topics]]\nmatch = 'ord*'\nretention_bytes = '20KiB'\n[maintain]\nmerge_below = 0\n";
    let frostline = Frostline::on_disk();
    let port = free_ports(2) + 1;
    for (topic, base) in
        [("orders", 0), ("orders", 100), ("orders", 200), ("orders", 300), ("retired", 0)]
    {
        write_segment(&frostline.path(&format!("logs/{topic}-0")), base..base + 100, 100);
    }
    frostline.import(&frostline.path("logs"));
    let mut server =
        frostline.spawn(&format!("serve --data-dir data --listen 127.0.0.1:{port}"), "");
    server.wait_for_log("listening");
    Process::spawn(&mut kcat(port, "-q -G billing -X auto.offset.reset=earliest -c 150 orders"))
        .finish();
    assert_eq!(
        frostline.spawn("maintain --dry-run --data-dir data", POLICY).finish(),
        "orders-0: would expire offsets 0 to 199 (2 segments, 33.2 KiB): the rest reaches retention_bytes, 20.0 KiB\n\
         orders-0:   group \"billing\" has not read offsets 150 to 199\nWould change 1 of 2 partitions.\n"
    );
    assert_eq!(frostline.listed("orders", "start_offset"), [0]);

    let role = format!(
        "{POLICY}interval = '100ms'\ndelete_grace = '200ms'\n[offload]\nlog_dirs = ['logs']\nmin_free_space = 0"
    );
    let _node = frostline.spawn("run --data-dir node", &role);
    wait_until("the objects to go", || files(&frostline.path("store/orders"), "zst").len() == 2);
    wait_until("the new start to show", || {
        Client::new(port).list_offset("orders", 0, EARLIEST) == Ok(200)
    });
    assert!(frostline.import(&frostline.path("logs")).starts_with("Uploaded 0 segments"));

    assert_fails(
        frostline.run("remove --topic retired"),
        2,
        "16.6 KiB in 1 partition of retired, last written 20",
    );
    assert_eq!(
        frostline.ok("remove --topic retired --yes"),
        "Deleted 16.6 KiB in 1 partition of retired.\n"
    );
    assert_eq!(files(&frostline.path("store/retired"), "zst").len(), 0);
    assert_eq!(read(port, "orders").len(), 200);
}

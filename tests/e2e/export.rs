//! `frostline export`, judged by Kafka's Java consumer, DuckDB, pyarrow, Spark and Confluent's
//! serializers.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;

use kafka_protocol::records::Record;
use serde_json::{Value, json};

use crate::support::clients::{COMMITTED, Java, by_partition};
use crate::support::frostline::{Frostline, assert_fails};
use crate::support::kafka::{Kafka, tools_dir};
use crate::support::logs::{commit, encode, files, record, write_master_key};
use crate::support::minio::Minio;
use crate::support::process::{Process, wait_until};
use crate::support::tap::Tap;
use crate::support::{assert_same, http};

const DAY: i64 = 86_400_000;
const NEW_YEAR_2026: i64 = 20_454 * DAY;

#[track_caller]
fn python(frostline: &Frostline, script: &str, arguments: &[&str]) -> String {
    let mut python = Command::new("python3");
    python.env("PYTHONPATH", tools_dir().join("engines")).current_dir(&frostline.dir);
    python.arg(format!("{}/tests/clients/python/{script}", env!("CARGO_MANIFEST_DIR")));
    Process::spawn(python.args(arguments)).finish()
}

#[track_caller]
fn sql(frostline: &Frostline, query: &str) -> Value {
    serde_json::from_str(&python(frostline, "query.py", &["sql", query])).unwrap()
}

fn parse(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Turns exported records into the lines that `Consume.java` prints.
fn as_java_prints(lines: &str) -> Vec<String> {
    let bytes = |field: &Value| match field {
        Value::String(text) => Some(text.clone().into_bytes()),
        other => serde_json::from_value::<Option<Vec<u8>>>(other.clone()).unwrap(),
    };
    let digest =
        |field: &Value| bytes(field).map_or(-1, |it| i64::from(crc_fast::crc32_iscsi(&it)));
    let line = |row: Value| {
        assert_eq!((row["topic"].as_str(), row.as_object().unwrap().len()), (Some("orders"), 7));
        let start = bytes(&row["value"])
            .map_or("null".into(), |it| String::from_utf8(it[..20].into()).unwrap());
        let headers = row["headers"].as_array().unwrap().iter();
        let headers = headers.map(|it| format!(" {}={}", it[0].as_str().unwrap(), digest(&it[1])));
        let [partition, offset, time] = ["partition", "offset", "timestamp"].map(|it| &row[it]);
        let (key, value) = (digest(&row["key"]), digest(&row["value"]));
        format!("{partition} {offset} {start} {time} {key} {value}{}\n", String::from_iter(headers))
    };
    by_partition(&String::from_iter(parse(lines).into_iter().map(line)))
}

/// A log with aborts, null keys, tombstones, repeated headers and every codec.
fn produce(producer: &mut Java, partitions: i32) {
    for (codec, end) in
        [("none", "abort"), ("gzip", "commit"), ("lz4", "abort"), ("zstd", "commit")]
    {
        producer.tell(&format!("begin {codec}/{codec}"));
        producer.tell(&format!("send {codec}/{codec} {partitions} 200 100"));
        producer.tell(&format!("send snappy {partitions} 50 100"));
        producer.tell(&format!("{end} {codec}/{codec}"));
    }
    producer.tell("put none 0 30 20");
    producer.ask("put none 10 10 0");
}

fn archive(frostline: &Frostline, kafka: &Kafka) {
    frostline.ok(&format!("offload --once --cluster 127.0.0.1:{}", kafka.port(1)));
}

/// Markers are written after a commit has returned.
fn wait_for_markers(kafka: &Kafka, partitions: i32, end: i64) {
    wait_until("the markers", || {
        kafka.offsets("orders", partitions, -1).iter().sum::<i64>() == end
    });
}

#[test]
fn every_format_agrees_with_a_java_consumer_and_with_confluents_serializers() {
    let kafka = Kafka::start(1);
    // One broker for both, since starting it takes longer than either.
    compare_with_java(&kafka);
    compare_with_serializers(&kafka);
}

fn compare_with_java(kafka: &Kafka) {
    let frostline = Frostline::on_disk();
    kafka.create_topic("orders", 3, &[]);
    let mistyped = format!("offload --once --topic oders --cluster 127.0.0.1:{}", kafka.port(1));
    assert_fails(frostline.run(&mistyped), 1, "no topic to archive matches oders");
    let mut producer = Java::start("Produce", kafka.port(1), "orders", &[]);
    let mut consumer = Java::start("Consume", kafka.port(1), "orders", &[]);
    let to_directory = "export --topic orders --format parquet --output lake";
    produce(&mut producer, 3);
    archive(&frostline, kafka);
    frostline.ok(to_directory);
    let first_files = files(&frostline.path("lake"), "parquet");
    produce(&mut producer, 3);
    wait_for_markers(kafka, 3, 2 * 1052);
    producer.tell("begin none/open");
    producer.tell("send none/open 3 9 100");
    producer.ask("send none 3 9 100");
    archive(&frostline, kafka);
    let expected = consumer.ask(&format!("read {COMMITTED} earliest"));
    assert_eq!(expected.len(), 2 * 640);

    let ran = frostline.run("export --topic orders");
    assert_same("JSON Lines", &as_java_prints(&ran.out), &expected);
    assert!(ran.err.contains("where a transaction is open") && ran.err.contains("1280 records"));
    frostline.ok("export --topic orders --output all.parquet");
    frostline.ok(to_directory);
    assert!(first_files.len() >= 3 && first_files.iter().all(|file| file.exists()));
    for engine in ["duckdb", "pyarrow"] {
        for path in ["all.parquet", "lake"] {
            assert_same(
                &format!("{engine} on {path}"),
                &as_java_prints(&python(&frostline, "query.py", &[engine, path])),
                &expected,
            );
        }
    }

    let where_word = |keep: &dyn Fn(&[&str]) -> bool| {
        let kept = expected.iter().filter(|line| keep(&Vec::from_iter(line.split(' '))));
        let kept = Vec::from_iter(kept.cloned());
        assert!(!kept.is_empty() && kept.len() < expected.len());
        kept
    };
    let select =
        |flags: &str| as_java_prints(&frostline.ok(&format!("export --topic orders {flags}")));
    let k5 = crc_fast::crc32_iscsi(b"k5").to_string();
    assert_same("--key", &select("--key k5"), &where_word(&|words| words[4] == k5));
    assert_same(
        "--header",
        &select("--header trace=k5"),
        &where_word(&|it| it.contains(&&*format!("trace={k5}"))),
    );
    let middle = expected[200].split(' ').nth(3).unwrap();
    assert_same(
        "--to-time",
        &select(&format!("--to-time {middle}")),
        &where_word(&|words| words[3] < middle),
    );
    let mut last = BTreeMap::new();
    for words in expected.iter().map(|line| Vec::from_iter(line.split(' '))) {
        last.insert((words[0], words[4]), words[1]);
    }
    let is_current = |it: &[&str]| it[4] != "-1" && it[5] != "-1" && last[&(it[0], it[4])] == it[1];
    assert_same("--latest", &select("--latest"), &where_word(&is_current));
}

fn compare_with_serializers(kafka: &Kafka) {
    let mut frostline = Frostline::on_disk();
    let mut registry = Process::spawn(&mut Command::new(tools_dir().join("bin/schema-registry")));
    registry.wait_while_alive("its URL", |it| it.stdout().ends_with('\n'));
    let url = registry.stdout().trim().to_owned();
    frostline.set("FROSTLINE_SCHEMA_REGISTRY", &url.replace("//", "//analyst:secret@"));
    let port = kafka.port(1).to_string();
    let kinds = ["avro", "protobuf"];
    kinds.iter().for_each(|kind| kafka.create_topic(kind, 1, &[]));
    let export = |kind: &str, flags: &str| {
        frostline.run(&format!("export --topic {kind} --value-format {kind} {flags}"))
    };
    let check = |kind: &str, flags: &str, path: &str, version: &str| {
        let ran = export(kind, &format!("{flags}--format parquet --output {path}"));
        assert!(ran.code == 0 && ran.err.contains("values not decoded"), "{}", ran.err);
        python(&frostline, "typed.py", &["check", path, kind, version]);
    };
    let mut ids = Vec::new();
    for version in ["1", "2"] {
        let produce =
            |kind| python(&frostline, "typed.py", &["produce", &port, &url, kind, version]);
        ids.push(kinds.map(produce)[0].trim().to_owned());
        archive(&frostline, kafka);
        kinds.iter().for_each(|kind| check(kind, "", &format!("lake-{kind}"), version));
    }
    let by_id =
        format!("--value-schema {}=order-1.avsc --value-schema {}=order-2.avsc ", ids[0], ids[1]);
    check("avro", &by_id, "avro.parquet", "2");
    check("protobuf", "--value-schema order.proto ", "protobuf.parquet", "2");
    let query = "select value.currency, sum(value.total), count(value_error) from 'lake-avro/**/*.parquet' group by 1 order by 1";
    assert_eq!(
        sql(&frostline, query),
        json!([["CHF", "-0.02", 0], ["EUR", "-0.02", 0], [null, null, 6]])
    );

    let lines = parse(&export("avro", "--to-offset 6").out);
    let value = json!({
        "id": 1, "state": "PAID", "total": -1.67, "lines": [{"sku": "é0"}], "gift": {"sku": "box"},
        "notes": {"a": 1.0 / 7.0}, "placed": "2026-03-01T09:30:00.123Z", "due": "1969-12-02",
        "uuid": "00000000-0000-0000-0000-000000000001", "token": {"base64": "/wE="}, "urgent": false,
        "weight": 0.25,
    });
    assert_eq!(lines[1]["value"], value);
    assert_eq!(lines[5]["value_raw"], json!({"base64": "/3BsYWlu"}));
    let wrong = format!("--schema-registry {}", url.replace("//", "//analyst:hunter2@"));
    let refused = export("avro", &wrong);
    assert!(!refused.err.contains("hunter2"));
    assert_fails(refused, 1, "check the address, user and password");
    registry.kill();
    assert_fails(export("avro", "--output never.parquet"), 1, "check --schema-registry");
    assert!(!frostline.path("never.parquet").exists());
}

/// Writes `orders` with batches of these records. A segment ends after `per_segment` batches.
fn write_log(
    frostline: &Frostline,
    partition: i32,
    batches: impl Iterator<Item = Vec<Record>>,
    per_segment: usize,
) {
    let dir = frostline.path(&format!("logs/orders-{partition}"));
    std::fs::create_dir_all(&dir).unwrap();
    let mut file = None;
    for (nth, records) in batches.enumerate() {
        if nth % per_segment == 0 {
            file = std::fs::File::create(dir.join(format!("{:020}.log", records[0].offset))).ok();
        }
        file.as_mut().unwrap().write_all(&encode(&records)).unwrap();
    }
}

#[test]
fn a_day_of_a_year_costs_little_more_than_its_bytes_and_goes_to_a_store() {
    const PER_DAY: i64 = 8;
    const VALUE: usize = 32 << 10;
    let minio = Minio::start();
    let mut frostline = Frostline::on(&minio);
    let day = |day: i64| {
        let each = (day * PER_DAY..(day + 1) * PER_DAY).map(move |offset| {
            let mut value = vec![0; VALUE];
            rand::fill(&mut value[..]);
            // One record of the 1st of March arrives in December, in the middle of a batch.
            let timestamp = NEW_YEAR_2026
                + if offset == 350 * PER_DAY + 3 { 59 * DAY } else { offset * DAY / PER_DAY };
            Record {
                timestamp,
                value: Some(value.into()),
                sequence: offset as i32,
                ..record(offset, 0)
            }
        });
        Vec::from_iter(each)
    };
    write_log(&frostline, 0, (0..365).map(day), 30);
    frostline.import(&frostline.path("logs"));
    let endpoint = frostline.variables.iter().find(|it| it.0.contains("ENDPOINT")).unwrap().clone();
    let (tap, url) = Tap::start(endpoint.1.rsplit(':').next().unwrap().parse().unwrap());
    frostline.set(&endpoint.0, &url);
    let offsets_and_bytes = |from: &str, to: &str| {
        tap.received.store(0, Relaxed);
        let lines =
            frostline.ok(&format!("export --topic orders --from-time {from} --to-time {to}"));
        (
            Vec::from_iter(parse(&lines).iter().map(|it| it["offset"].as_i64().unwrap())),
            tap.received.load(Relaxed),
        )
    };
    let limit = |days: f64, chunks: u64| {
        (1.2 * days * (PER_DAY as usize * VALUE) as f64) as u64 + (chunks << 20)
    };
    let (offsets, bytes) = offsets_and_bytes("2026-02-01", "2026-02-02");
    assert!(
        offsets == Vec::from_iter(31 * PER_DAY..32 * PER_DAY) && bytes <= limit(1.0, 1),
        "{bytes}"
    );
    // Long enough for read-ahead, which must stop at the range's end.
    let (offsets, bytes) = offsets_and_bytes("2026-01-01", "2026-02-10");
    assert!(offsets == Vec::from_iter(0..40 * PER_DAY) && bytes <= limit(40.0, 1), "{bytes}");
    let (offsets, bytes) = offsets_and_bytes("2026-03-01", "2026-03-02");
    let expected = Vec::from_iter((59 * PER_DAY..60 * PER_DAY).chain([350 * PER_DAY + 3]));
    assert!(offsets == expected && bytes <= limit(1.0, 2), "{bytes}");

    let unfinished = || {
        let names = std::fs::read_dir(&frostline.dir).unwrap().map(|it| it.unwrap().file_name());
        names.filter(|name| name.to_str().unwrap().contains("export")).count()
    };
    let mut stopped = frostline.spawn("export --topic orders --output export.jsonl", "");
    wait_until("the file to be begun", || unfinished() == 1);
    tap.hold(true);
    assert!(stopped.terminate().code() == Some(1) && unfinished() == 0);
    tap.hold(false);

    let lake = minio.create_bucket("lake", false);
    let export = |flags: &str| {
        frostline.run(&format!("export --topic orders --to-time 2026-03-10 {flags}")).err
    };
    // One for each date, and one for the late record, which is in the second slice.
    assert!(export(&format!("--format parquet --output {lake}/days")).contains("69 files written"));
    assert!(
        export(&format!("--format parquet --output {lake}/days"))
            .contains("0 records exported, 0 B read")
    );
    export(&format!("--output {lake}/one.parquet"));
    for (key, bytes) in minio.objects("lake") {
        let path = frostline.path(&key);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }
    assert!(frostline.path("one.parquet").metadata().unwrap().len() > 16 << 20);
    let query = "select count(*), count(*) filter (date = '2026-03-01') \
                 from 'days/**/*.parquet' join 'one.parquet' using (\"offset\", value)";
    assert_eq!(sql(&frostline, query), json!([[68 * PER_DAY + 1, PER_DAY + 1]]));
}

#[test]
fn an_encrypted_and_shredded_export_follows_an_erasure_and_survives_kills() {
    let frostline = Frostline::on_disk();
    let event = |offset: i64| {
        let name = if offset == 60 { "only_user_2" } else { "tags" };
        Record {
            timestamp: NEW_YEAR_2026 + offset / 10 * DAY,
            key: Some(format!("user-{}", offset / 25).into()),
            value: Some(format!(r#"{{"n": {offset}, "{name}": ["a"]}}"#).into()),
            ..record(offset, 0)
        }
    };
    write_log(&frostline, 0, (0..1000).map(|offset| vec![event(offset)]), 400);
    write_master_key(&frostline.path("master.key"), 1);
    let config = format!(
        "[encryption]\nmaster_key_file = 'master.key'\n[shred]\nkey_store = 'file://{}'\n\
         master_key_file = 'master.key'\n[[topics]]\nmatch = '*'\nshred_by = 'key'",
        frostline.path("keys").display()
    );
    frostline.spawn("offload --log-dir logs --once --tail --assume-committed", &config).finish();
    let export = "export --topic orders --value-format json --key-format text --format parquet --output lake";
    for written in [1, 30] {
        let mut process = frostline.spawn(export, &config);
        wait_until("some files", || files(&frostline.path("lake"), "parquet").len() >= written);
        process.kill();
    }
    frostline.spawn(export, &config).finish();
    let query =
        "select count(*), sum(value.n), count(*) filter (key = 'user-1') from 'lake/**/*.parquet'";
    assert_eq!(sql(&frostline, query), json!([[1000, 499_500, 25]]));

    let receipt = frostline.spawn("erase --subject user-1 --yes", &config).finish();
    assert!(receipt.contains("exports are copies"), "{receipt}");
    let ran = frostline.run_with(export, &config);
    assert!(ran.err.contains("1 file written; 3 files removed"), "{}", ran.err);
    assert_eq!(sql(&frostline, query), json!([[975, 499_500 - 925, 0]]));
    assert_eq!(frostline.spawn("export --topic orders --key user-1", &config).finish(), "");
    assert_fails(frostline.run("export --topic orders"), 1, "encryption.master_key_file");

    let fields = "select distinct json_keys(to_json(value)) from 'lake/**/*.parquet'";
    assert_eq!(sql(&frostline, fields), json!([[["n", "tags", "only_user_2"]]]));
    // A gap fails the run, and must not keep an erased subject in the files.
    std::fs::remove_dir_all(frostline.path("logs/orders-0")).unwrap();
    write_log(&frostline, 0, (1100..1110).map(|offset| vec![event(offset)]), 400);
    frostline.run_with("offload --log-dir logs --once --tail --assume-committed", &config);
    frostline.spawn("erase --subject user-2 --yes", &config).finish();
    assert_fails(frostline.run_with(export, &config), 1, "offsets 1000 to 1099 are a gap");
    assert_eq!(sql(&frostline, query)[0][0], 950);
    assert_eq!(sql(&frostline, fields), json!([[["n", "tags"]]]));
}

#[test]
fn records_are_decoded_once_the_registry_has_their_schema() {
    let frostline = Frostline::on_disk();
    let framed =
        |offset| Record { value: Some(vec![0, 0, 0, 0, 7, 84].into()), ..record(offset, 0) };
    write_log(&frostline, 0, (0..2).map(|offset| vec![framed(offset)]), 1);
    frostline.import(&frostline.path("logs"));
    let mut replies = [
        (404, "a gateway's page"),
        (404, r#"{"error_code": 40403}"#),
        (200, r#"{"schema": "\"long\""}"#),
    ]
    .into_iter();
    let registry = http::Server::start(move |_| {
        let (status, body) = replies.next().unwrap();
        http::reply(status, &[], body)
    });
    let export = format!(
        "export --topic orders --value-format avro --format parquet --output lake --schema-registry {}",
        registry.url
    );
    assert_fails(frostline.run(&export), 1, "it answers 404");
    let query = "select distinct value, value_error from 'lake/**/*.parquet'";
    for expected in [json!([[null, "the registry has no schema 7"]]), json!([[42, null]])] {
        frostline.ok(&export);
        assert_eq!(sql(&frostline, query), expected);
    }
    assert!(frostline.run(&export).err.contains("0 B read"));
}

#[test]
fn mistakes_are_named_and_a_closed_pipe_is_quiet() {
    let frostline = Frostline::on_disk();
    commit(&frostline.path("logs"), &[("orders", 0, &[0, 1000, 2000]), ("orders", 1, &[0, 2000])]);
    frostline.run("offload --log-dir logs --once --tail --assume-committed");
    std::fs::write(frostline.path("bad.proto"), "syntax = \"proto3\";\nmessage A { nope }")
        .unwrap();
    std::fs::create_dir_all(frostline.path("full/orders/mine")).unwrap();
    frostline.ok("export --topic orders --partition 0 --format parquet --output lake");
    for (flags, code, cause) in [
        ("--output out.jsonl", 1, "orders-1: offsets 1000 to 1999 are a gap"),
        ("--format parquet --output lake", 1, "accept-gap --before 2000"),
        ("--partition 2", 1, "has no partition 2"),
        ("--header trace", 2, "NAME=VALUE"),
        ("--from-time 2026-03-01 --to-time 2026-03-01", 2, "excludes its end"),
        ("--from-time March", 2, "write a time as"),
        ("--output lake", 2, "--format parquet"),
        ("--output store/frostline.json", 2, "would write inside"),
        ("--format parquet --output store", 2, "would write inside"),
        ("--format parquet --output full", 1, "no record of an export"),
        ("--format parquet --output lake --key k", 2, "other filters"),
        ("--format parquet --output lake --latest", 2, "one file"),
        ("--output nowhere/out.jsonl", 1, "check the path"),
        ("--partition 0 --output /dev/full", 1, "free space"),
        ("--value-format avro", 2, "--schema-registry or --value-schema"),
        (
            "--value-format protobuf --value-schema bad.proto",
            2,
            "bad.proto: it is not a usable Protobuf schema: 2:",
        ),
        ("--value-format avro --value-schema /dev/zero", 2, "longer than"),
    ] {
        let ran = frostline.run(&format!("export --topic orders {flags}"));
        assert_eq!(ran.out, "", "{flags}");
        assert_fails(ran, code, cause);
    }
    assert!(!frostline.path("out.jsonl").exists());
    frostline.ok("accept-gap --topic orders --partition 1 --before 2000 --yes");
    let ran = frostline.run("export --topic orders");
    assert!(ran.out.lines().count() == 5000 && ran.err.contains("accepted gap"), "{}", ran.err);

    std::fs::write(frostline.path("piped"), r#""$@" | head -n 1"#).unwrap();
    let mut piped = frostline.spawn_under(&["/bin/sh", "piped"], "export --topic orders", "");
    assert!(piped.wait().success());
    assert_eq!((piped.stdout().lines().count(), piped.stderr().as_str()), (1, ""));
}

#[test]
#[ignore = "installs Spark; scripts/test --long runs it"]
fn long_spark_reads_from_several_servers_by_the_recipe() {
    let frostline = Frostline::on_disk();
    let kafka = Kafka::start(1);
    kafka.create_topic("orders", 24, &[]);
    produce(&mut Java::start("Produce", kafka.port(1), "orders", &[]), 24);
    wait_for_markers(&kafka, 24, 1040 + 4 * 24);
    archive(&frostline, &kafka);
    let expected = Java::start("Consume", kafka.port(1), "orders", &[])
        .ask(&format!("read {COMMITTED} earliest"));
    drop(kafka);
    let servers = [frostline.serve(""), frostline.serve("")];
    frostline.ok("export --topic orders --format parquet --output lake");

    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/export.md")).unwrap();
    let recipe = manual.split("```python\n").find(|it| it.contains("SparkSession")).unwrap();
    // Spark's Kafka source gives null for a record without headers.
    let same_as_export = "
columns = ['partition', 'offset', 'timestamp', 'key', 'value', 'coalesce(headers, array())']
exported = spark.read.parquet('lake/orders').selectExpr(columns)
assert exported.count() == 640 and exported.exceptAll(records.selectExpr(columns)).isEmpty()";
    let recipe = format!("{}{same_as_export}\n", recipe.split("```").next().unwrap());
    std::fs::write(frostline.path("history.py"), recipe).unwrap();
    let mut spark = Command::new("python3");
    spark.current_dir(&frostline.dir).env("PYTHONPATH", tools_dir().join("spark"));
    spark.env("SPARK_LOCAL_IP", "127.0.0.1");
    spark.env(
        "PYSPARK_SUBMIT_ARGS",
        "--master local[2] --conf spark.ui.enabled=false pyspark-shell",
    );
    let addresses = servers.each_ref().map(|it| format!("127.0.0.1:{}", it.port)).join(",");
    Process::spawn(spark.args(["history.py", &addresses, "from-spark"])).finish();
    assert_same(
        "Spark",
        &as_java_prints(&python(&frostline, "query.py", &["duckdb", "from-spark"])),
        &expected,
    );
    for server in servers {
        assert!(server.metric("frostline_archive_served_bytes_total") > 0.0);
    }
}

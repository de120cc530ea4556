//! Eviction, and the status of the whole cluster, on one real broker.

use kafka_protocol::ResponseError::PolicyViolation;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{DeleteTopicsRequest, IncrementalAlterConfigsRequest};
use kafka_protocol::records::Record;
use serde_json::{Value, json};

use crate::proxy::{broker, proxy_client};
use crate::support::clients::{COMMITTED, kcat, kcat_read};
use crate::support::frostline::{Frostline, assert_fails};
use crate::support::kafka::Kafka;
use crate::support::logs::{
    batch, encode, files, record, wait_for_cleaned_files, write_master_key,
};
use crate::support::minio::http_get;
use crate::support::process::{Process, free_ports, wait_until};
use crate::support::wire::{EARLIEST, text};

/// The broker is shared, so each test chooses its own topics.
fn config(topics: &str, rule: &str) -> String {
    format!("[offload]\ntopics = ['{topics}']\n[[topics]]\nmatch = '{topics}'\n{rule}\n")
}

fn produce(kafka: &Kafka, topic: &str, count: usize) {
    (0..count).for_each(|_| kafka.client().produce(topic, 0, batch(0, 20)));
}

fn archive(kafka: &Kafka, frostline: &Frostline, topic: &str, end: i64) {
    let _sidecar =
        frostline.sidecar(&kafka.log_dir(1), &format!("max_lag = '0s'\ntopics = ['{topic}']"));
    frostline.wait_for_archive(topic, &[end]);
}

fn start_of(kafka: &Kafka, topic: &str) -> i64 {
    kafka.offsets(topic, 1, EARLIEST)[0]
}

#[test]
fn only_what_the_bucket_holds_is_evicted_and_the_rest_is_explained() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    let topics = [
        ("ev.plain", "delete"),
        ("ev.table", "compact,delete"),
        ("ev.again", "delete"),
        ("ev.alone", "delete"),
    ];
    for (topic, policy) in topics {
        kafka.create_topic(topic, 1, &[("retention.ms", "-1"), ("cleanup.policy", policy)]);
        let keyed = Record { key: Some("key".into()), ..record(0, 20) };
        (0..5).for_each(|_| kafka.client().produce(topic, 0, encode(std::slice::from_ref(&keyed))));
    }
    topics[..3].iter().for_each(|(topic, _)| archive(&kafka, &frostline, topic, 5));
    produce(&kafka, "ev.plain", 2);
    let delete = DeleteTopicsRequest::default().with_topic_names(vec![text("ev.again").into()]);
    assert_eq!(kafka.client().call(&delete.with_timeout_ms(60_000), 5).responses[0].error_code, 0);
    kafka.create_topic("ev.again", 1, &[("retention.ms", "-1")]);
    produce(&kafka, "ev.again", 9);

    let cluster = format!("--cluster 127.0.0.1:{}", kafka.port(1));
    let rule = config("ev.*", "local_retention = '1h'");
    let starts = || topics.map(|(topic, _)| start_of(&kafka, topic));
    frostline.spawn(&format!("maintain --once {cluster}"), &config("ev.*", "")).finish();
    assert!(frostline.run_with("maintain --once", &rule).err.contains("nothing is evicted"));
    let dry_run = frostline.spawn(&format!("maintain --dry-run {cluster}"), &rule).finish();
    for line in [
        "ev.plain-0: would evict offsets 0 to 4 from the brokers",
        "ev.plain-0: not evicted further: offset 5 is not archived yet",
        "ev.table-0: not evicted: its cleanup.policy includes compact",
        "ev.again-0: not evicted: no sidecar has archived this topic",
        "ev.alone-0: not evicted: no sidecar has archived this topic",
    ] {
        assert!(dry_run.contains(line), "{line}: {dry_run}");
    }
    let object = files(&frostline.path("store/ev.plain"), "zst").remove(0);
    let bytes = std::fs::read(&object).unwrap();
    let mut damaged = bytes.clone();
    damaged[70] ^= 1;
    std::fs::write(&object, damaged).unwrap();
    assert_fails(frostline.run_with(&format!("maintain --once {cluster}"), &rule), 1, "checksum");
    assert_eq!(starts(), [0; 4]);
    std::fs::write(&object, bytes).unwrap();

    let before = kcat_read(kafka.port(1), "ev.plain", COMMITTED, "-o beginning");
    let maintainer = frostline.maintainer(&format!(
        "[cluster]\nbootstrap = ['127.0.0.1:{}']\n[admin]\npartition_metrics = true\n{rule}",
        kafka.port(1)
    ));
    wait_until("a round", || maintainer.metric("frostline_eviction_stalled_partitions") == 2.0);
    assert_eq!(starts(), [5, 0, 0, 0]);
    let proxy = frostline.proxy(kafka.port(1), "");
    assert_eq!(kcat_read(proxy.port, "ev.plain", COMMITTED, "-o beginning"), before);

    assert_eq!(maintainer.metric("frostline_cluster_partitions_without_sidecar"), 2.0);
    assert!(maintainer.metric("frostline_broker_disk_free_bytes{broker=\"1\"") > 0.0);
    wait_until("status", || {
        maintainer.metric("frostline_partition_broker_start_offset{topic=\"ev.plain\"") == 5.0
    });
    assert!(http_get(maintainer.port - 1, "/").unwrap().contains("no sidecar is archiving it"));
    let status = frostline.run_with(&format!("status --json {cluster}"), &rule);
    let rows = serde_json::from_str::<Value>(&status.out).unwrap()["partitions"].take();
    let row =
        |topic: &str| rows.as_array().unwrap().iter().find(|row| row["topic"] == topic).unwrap();
    let fields = ["local", "archived", "pending", "unarchived_bytes", "without_sidecar"];
    let size = batch(0, 20).len();
    assert_eq!(
        json!(fields.map(|it| &row("ev.alone")[it])),
        json!([[0, 5], null, [[0, 5]], 5 * (size + 3), true])
    );
    assert_eq!(
        json!(fields[..3].iter().map(|it| &row("ev.plain")[it]).collect::<Vec<_>>()),
        json!([[5, 7], [0, 5], [[5, 7]]])
    );
    assert_eq!(status.code, 1);
}

#[test]
fn a_shredded_topic_is_evicted_only_if_the_maintainer_can_open_it() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    kafka.create_topic("sealed", 1, &[("retention.ms", "-1")]);
    for subject in ["ana", "bo"] {
        let keyed = Record { key: Some(subject.into()), ..record(0, 20) };
        kafka.client().produce("sealed", 0, encode(&[keyed]));
    }
    write_master_key(&frostline.path("master.key"), 1);
    let rule = config("sealed", "local_retention = '1h'");
    let shred =
        "shred_by = 'key'\n[shred]\nkey_store = 'file://keys'\nmaster_key_file = 'master.key'";
    let with_keys = format!("{rule}{shred}");
    let offload = format!("offload --log-dir {}", kafka.log_dir(1).display());
    let sidecar = frostline.spawn(&offload, &with_keys.replacen('\n', "\nmax_lag = '0s'\n", 1));
    frostline.wait_for_archive("sealed", &[2]);
    drop(sidecar);
    // An erased subject has no key, and must not hold the eviction up.
    frostline.spawn("erase --subject bo --yes", &with_keys).finish();

    let maintain = format!("maintain --once --cluster 127.0.0.1:{}", kafka.port(1));
    assert_fails(frostline.run_with(&maintain, &rule), 1, "[shred]");
    std::fs::rename(frostline.path("keys"), frostline.path("lost")).unwrap();
    assert_fails(frostline.run_with(&maintain, &with_keys), 1, "shred.key_store");
    assert_eq!(start_of(&kafka, "sealed"), 0);
    frostline.spawn(&maintain, &with_keys.replace("file://keys", "file://lost")).finish();
    assert_eq!(start_of(&kafka, "sealed"), 2);
}

#[test]
fn a_round_costs_a_broker_the_same_few_requests_however_many_partitions_it_leads() {
    let kafka = broker();
    let requests = [("narrow", 1), ("wide", 60)].map(|(topic, partitions)| {
        let frostline = Frostline::on_disk();
        kafka.create_topic(topic, partitions, &[("retention.ms", "-1")]);
        (0..partitions).for_each(|index| kafka.client().produce(topic, index, batch(0, 20)));
        let _sidecar =
            frostline.sidecar(&kafka.log_dir(1), &format!("max_lag = '0s'\ntopics = ['{topic}']"));
        let ends = vec![1; partitions as usize];
        frostline.wait_for_archive(topic, &ends);
        let rule = config(topic, "local_retention = '1h'");
        let mut maintainer = frostline
            .maintainer(&format!("[cluster]\nbootstrap = ['127.0.0.1:{}']\n{rule}", kafka.port(1)));
        maintainer.process.wait_for_log("evict offsets");
        assert_eq!(kafka.offsets(topic, partitions, EARLIEST), ends);
        maintainer.metric("frostline_cluster_requests_total")
    });
    // Saving metadata, and the lag of other tests' groups, add some.
    assert!(requests.iter().all(|count| (12.0..30.0).contains(count)), "{requests:?}");
}

#[test]
fn eviction_and_the_proxy_refuse_each_other() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    kafka.create_topic("both-copies", 1, &[("retention.ms", "-1")]);
    produce(&kafka, "both-copies", 5);
    archive(&kafka, &frostline, "both-copies", 5);
    let proxy = frostline.proxy(kafka.port(1), "");
    let chained = frostline.proxy(proxy.port, "");
    let elsewhere = Frostline::on_disk();
    let embedded = elsewhere.embedded(free_ports(2) + 1, "");
    let rule = config("both-copies", "local_retention = '1h'");
    for port in [proxy.port, proxy.port + 2, chained.port, embedded.port] {
        for command in ["maintain --once", "maintain"] {
            let refused =
                frostline.run_with(&format!("{command} --cluster 127.0.0.1:{port}"), &rule);
            assert_fails(refused, 2, "it is a Frostline proxy");
        }
    }
    for mut client in [proxy_client(&proxy), embedded.client()] {
        assert_eq!(
            client.delete_records_as("frostline", "both-copies", 0, 5),
            PolicyViolation.code()
        );
    }
    assert_eq!(start_of(&kafka, "both-copies"), 0);
    assert_eq!(frostline.listed("both-copies", "start_offset"), [0]);
}

#[test]
fn evicted_keys_are_still_read_after_their_topic_becomes_compacted() {
    let kafka = Kafka::start_with(1, |_| "log.cleaner.backoff.ms=100".to_owned());
    let configs = [
        ("retention.ms", "-1"),
        ("segment.ms", "60000"),
        ("min.cleanable.dirty.ratio", "0"),
        ("delete.retention.ms", "0"),
    ];
    kafka.create_topic("table", 1, &configs);
    let frostline = Frostline::on_disk();
    let mut hour = 0;
    // Each record starts a segment, because its time is an hour later.
    let mut put = |key: &'static str, value: Option<&'static str>| {
        hour += 1;
        let record = Record {
            key: Some(key.into()),
            value: value.map(Into::into),
            timestamp: hour * 3_600_000,
            ..record(0, 20)
        };
        kafka.client().produce("table", 0, encode(&[record]));
    };
    let reader = |port| Process::spawn(kcat(port, "-C -q -e -Z -t table").args(["-f", "%k=%s "]));
    put("a", Some("1"));
    put("b", Some("1"));
    archive(&kafka, &frostline, "table", 2);
    let evict = format!("maintain --once --cluster 127.0.0.1:{}", kafka.port(1));
    frostline.spawn(&evict, &config("table", "local_retention = '1h'")).finish();
    put("c", Some("1"));
    wait_until("the values to go", || files(&kafka.log_dir(1).join("table-0"), "log").len() == 1);

    // With no sidecar running, the cleaner removes a tombstone of an evicted key.
    let policy = AlterableConfig::default()
        .with_name(text("cleanup.policy"))
        .with_value(Some(text("compact")));
    let topic =
        AlterConfigsResource::default().with_resource_type(2).with_resource_name(text("table"));
    let alter = IncrementalAlterConfigsRequest::default()
        .with_resources(vec![topic.with_configs(vec![policy])]);
    assert_eq!(kafka.client().call(&alter, 1).responses[0].error_code, 0);
    put("a", None);
    put("d", Some("1"));
    let checkpoint = kafka.log_dir(1).join("cleaner-offset-checkpoint");
    wait_until("a first pass", || {
        std::fs::read_to_string(&checkpoint).is_ok_and(|text| text.contains("table 0 4"))
    });
    put("e", Some("1"));
    wait_until("the cleaner", || reader(kafka.port(1)).finish() == "c=1 d=1 e=1 ");
    wait_for_cleaned_files(&kafka.log_dir(1).join("table-0"), 2);

    archive(&kafka, &frostline, "table", 6);
    let proxy = frostline.proxy(kafka.port(1), "");
    assert_eq!(proxy_client(&proxy).list_offset("table", 0, EARLIEST), Ok(0));
    let waiting = reader(proxy.port);
    proxy.wait_for_status("consumers are stopped");
    assert_eq!(waiting.stdout(), "");
    frostline.ok("accept-gap --topic table --partition 0 --before 6 --yes");
    assert_eq!(waiting.finish(), "a=1 b=1 c=1 d=1 e=1 ");
}

//! Topic configs and old Produce versions on the embedded log, beside a real broker.

use std::collections::BTreeMap;
use std::io::Write;

use kafka_protocol::ResponseError::{
    InvalidConfig, InvalidRecord, InvalidTimestamp, KafkaStorageError, MessageTooLarge,
    NotLeaderOrFollower,
};
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::*;
use kafka_protocol::records::Record;

use crate::support::clients::{Java, kcat};
use crate::support::frostline::Frostline;
use crate::support::kafka::Kafka;
use crate::support::logs::{batch, encode, files, record, with_body};
use crate::support::process::{Process, free_ports};
use crate::support::wire::{Client, produce_request, text};

const CODECS: [&str; 5] = ["uncompressed", "gzip", "snappy", "lz4", "zstd"];

/// The error is the reason for a refusal.
fn create(port: u16, topic: &str, configs: &[(&str, &str)]) -> Result<(), String> {
    let configs = configs.iter().map(|(key, value)| {
        CreatableTopicConfig::default().with_name(text(key)).with_value(Some(text(value)))
    });
    let topic = CreatableTopic::default()
        .with_name(text(topic).into())
        .with_num_partitions(1)
        .with_replication_factor(1)
        .with_configs(configs.collect());
    let request = CreateTopicsRequest::default().with_topics(vec![topic]);
    let answer = Client::new(port).call(&request, 4).topics.remove(0);
    if answer.error_code == 0 {
        return Ok(());
    }
    assert_eq!(answer.error_code, InvalidConfig.code());
    Err(answer.error_message.unwrap().to_string())
}

fn describe(port: u16, topic: &str) -> BTreeMap<String, String> {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(2)
        .with_resource_name(text(topic))
        .with_configuration_keys(None);
    let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
    let configs = Client::new(port).call(&request, 4).results.remove(0).configs;
    configs.into_iter().map(|c| (c.name.to_string(), c.value.unwrap().to_string())).collect()
}

fn produce(port: u16, topic: &str, batch: Vec<u8>, version: i16) -> i16 {
    let reply = Client::after_api_versions(port).call(&produce_request(topic, 0, batch), version);
    reply.responses[0].partition_responses[0].error_code
}

/// The codec of the first batch in the topic's first segment.
fn stored_codec(frostline: &Frostline, topic: &str) -> &'static str {
    let segments = files(&frostline.path(&format!("data/log/{topic}-0")), "log");
    CODECS[usize::from(std::fs::read(&segments[0]).unwrap()[22] & 7)]
}

fn closes_on_produce_before_version_3(port: u16) -> [bool; 3] {
    [0, 1, 2].map(|version| {
        let mut client = Client::after_api_versions(port);
        // A header with a null client id, then acks, a timeout and no topics.
        let frame =
            [0, 0, 0, 20, 0, 0, 0, version, 0, 0, 0, 1, 255, 255, 0, 1, 0, 0, 0, 9, 0, 0, 0, 0];
        client.0.write_all(&frame).unwrap();
        std::io::Read::read(&mut client.0, &mut [0]).unwrap_or(0) == 0
    })
}

#[test]
fn a_brokers_topic_configs_work_alike_or_are_refused_with_a_reason() {
    let frostline = Frostline::on_disk();
    let node = frostline.embedded(free_ports(2) + 1, "");
    let kafka = Kafka::start(1);
    kafka.create_topic("plain", 1, &[]);
    create(node.port, "plain", &[]).unwrap();
    let theirs = describe(kafka.port(1), "plain");
    assert_eq!(Vec::from_iter(describe(node.port, "plain").keys()), Vec::from_iter(theirs.keys()));

    let changed = "cleanup.policy= compression.gzip.level=9 compression.lz4.level=17 \
        compression.type=lz4 compression.zstd.level=22 errors.deadletterqueue.group.enable=true \
        file.delete.delay.ms=0 flush.messages=1 flush.ms=0 index.interval.bytes=0 \
        follower.replication.throttled.replicas=0:1,1:1 leader.replication.throttled.replicas=* \
        max.message.bytes=2147483647 message.downconversion.enable=false \
        message.format.version=2.8-IV1 message.format.version=0.10.2 \
        message.timestamp.difference.max.ms=5 min.insync.replicas=2 preallocate=TRUE \
        remote.copy.lag.bytes=5 remote.copy.lag.ms=5 remote.log.copy.disable=true \
        remote.log.delete.on.disable=true segment.index.bytes=4 segment.jitter.ms=5 \
        unclean.leader.election.enable=true";
    let settings = (theirs.iter().map(|(key, value)| (key.as_str(), value.as_str())))
        .chain(changed.split(' ').map(|setting| setting.split_once('=').unwrap()));
    let mut refused = Vec::new();
    for (nth, (key, value)) in settings.enumerate() {
        let topic = format!("t{nth}");
        match create(node.port, &topic, &[(key, value)]) {
            Ok(()) => assert_eq!(describe(node.port, &topic)[key], value),
            Err(reason) => {
                refused.push(format!("{key}: {}", reason.split_once("because ").unwrap().1))
            }
        }
    }
    assert_eq!(
        refused,
        [
            "remote.storage.enable: the embedded log archives every topic",
            "compression.lz4.level: the embedded log has only lz4's default compressor",
            "errors.deadletterqueue.group.enable: the embedded log has no share groups",
            "max.message.bytes: Frostline reads no larger batch",
            "message.format.version: Frostline stores no older message format",
            "min.insync.replicas: the embedded log is one node and does not replicate",
            "remote.copy.lag.ms: the embedded log uploads each segment once it closes",
            "remote.log.copy.disable: the embedded log archives every topic",
        ]
    );

    assert_eq!(
        create(node.port, "typo", &[("flush.mss", "1")]).unwrap_err(),
        "unknown topic config `flush.mss`; the nearest is `flush.ms`"
    );

    let strict = [
        ("compression.type", "uncompressed"),
        ("max.message.bytes", "2000"),
        ("max.decompressed.message.bytes", "5000"),
        ("message.timestamp.before.max.ms", "3600000"),
        ("message.timestamp.after.max.ms", "3600000"),
    ];
    kafka.create_topic("strict", 1, &strict);
    create(node.port, "strict", &strict).unwrap();
    let now = jiff::Timestamp::now().as_millisecond();
    let zstd_batch = |timestamp, bytes| {
        let plain = encode(&[Record { timestamp, ..record(0, bytes) }]);
        with_body(&plain, 4, &zstd::encode_all(&plain[61..], 3).unwrap())
    };
    for port in [kafka.port(1), node.port] {
        let sent = [(now, 20), (-1, 20), (0, 20), (2 * now, 20), (now, 3000), (now, 6000)];
        let [late, large, record] =
            [InvalidTimestamp, MessageTooLarge, InvalidRecord].map(|e| e.code());
        assert_eq!(
            sent.map(|(time, bytes)| produce(port, "strict", zstd_batch(time, bytes), 9)),
            [0, 0, late, late, large, record]
        );
        let apis = Client::new(port).call(&ApiVersionsRequest::default(), 0).api_keys;
        assert_eq!(apis.iter().find(|api| api.api_key == 0).unwrap().min_version, 0);
        assert_eq!(closes_on_produce_before_version_3(port), [true; 3]);
    }
}

#[test]
fn librdkafka_compresses_with_every_codec() {
    let frostline = Frostline::on_disk();
    let node = frostline.embedded(free_ports(2) + 1, "");
    for codec in &CODECS[1..] {
        let mut producer =
            Process::spawn(&mut kcat(node.port, &format!("-P -t {codec} -z {codec}")));
        writeln!(producer.stdin(), "{}", "a".repeat(5000)).unwrap();
        producer.finish();
        assert_eq!(stored_codec(&frostline, codec), *codec);
    }
}

#[test]
fn stock_clients_read_what_compression_type_recompressed() {
    let frostline = Frostline::on_disk();
    let node = frostline.embedded(free_ports(2) + 1, "");
    for codec in CODECS {
        create(node.port, codec, &[("compression.type", codec)]).unwrap();
        assert_eq!(produce(node.port, codec, batch(0, 200_000), 9), 0);
        assert_eq!(stored_codec(&frostline, codec), codec);
        let read = format!("-C -t {codec} -c 1 -X check.crcs=true -f %S");
        assert_eq!(Process::spawn(&mut kcat(node.port, &read)).finish(), "200000");
    }
    // Java is strict about the framing of these two.
    for codec in ["snappy", "lz4"] {
        let read = Java::start("Consume", node.port, codec, &["group.id=g"])
            .ask("follow read_committed 1");
        assert_eq!(read, [format!("0 0 {:020}", 0)]);
    }
}

#[test]
fn an_old_producer_gets_an_error_that_it_retries_when_the_disk_is_full() {
    let frostline = Frostline::on_disk();
    let node = frostline.embedded(free_ports(2) + 1, "");
    create(node.port, "orders", &[]).unwrap();
    node.process.limit_file_size(Some(100_000));
    assert_eq!(
        [3, 4].map(|version| produce(node.port, "orders", batch(0, 200_000), version)),
        [NotLeaderOrFollower.code(), KafkaStorageError.code()]
    );
}

//! `frostline demo`: the embedded log in a temporary directory, driven over Kafka's protocol.

use std::time::{Duration, Instant};

use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{FetchRequest, ProduceRequest};
use tokio_util::sync::CancellationToken;

use super::run::Node;
use super::{SMALL_CACHE, count, open_archive, say};
use crate::archive::store::StoreUrl;
use crate::config::{Config, Size};
use crate::error::{Error, Result};
use crate::format::{BatchHeader, Offset, Record, Timestamp, batches};
use crate::relay::Upstream;
use crate::wire::{check_code, text};

const TOPIC: &str = "orders";
const RECORDS: i64 = 50_000;
const BATCH: usize = 500;
const CONFIG: &str = "[serve]\nlisten = '127.0.0.1:0'\n[embedded.topic_defaults]\n\
                      segment.bytes = 524288\nlocal.retention.bytes = 524288";

fn order(number: i64, time: Timestamp) -> Record {
    let value = format!(
        r#"{{"order":{number},"item":"sku-{:04}","cents":{}}}"#,
        number * 37 % 5000,
        199 + number % 9000
    );
    let key = Some(format!("customer-{}", number % 250).into());
    Record {
        offset: Offset(number),
        timestamp: time,
        key,
        value: Some(value.into()),
        headers: Vec::new(),
    }
}

pub async fn run() -> Result<()> {
    let (dir, stop) = (tempfile::tempdir().map_err(Error::unavailable)?, CancellationToken::new());
    let (data_dir, store) =
        (Some(dir.path().join("data")), Some(StoreUrl::File(dir.path().join("bucket"))));
    let config = Config { data_dir, store, ..Config::parse(CONFIG)? };
    let archive = open_archive(&config, SMALL_CACHE)?;
    let node = Node::start(config, &crate::admin::Board::new(stop.clone(), false), false).await?;
    let (embedded, address) = node
        .embedded
        .clone()
        .zip(node.address)
        .ok_or_else(|| Error::refused("the log did not start"))?;
    embedded.create(&TOPIC.parse().map_err(Error::usage)?, 1, Default::default())?;
    let local = embedded.all_partitions().remove(0);
    let mut client = Upstream::new(Box::new(
        tokio::net::TcpStream::connect(address).await.map_err(Error::unavailable)?,
    ));

    let written: Vec<Record> =
        (0..RECORDS).map(|number| order(number, archive.ambient.now())).collect();
    for records in written.chunks(BATCH) {
        produce(&mut client, records).await?;
    }
    say(format_args!("1. Produced {RECORDS} records to `{TOPIC}`, in segments of 512 KiB."))?;

    let started = Instant::now();
    while local.log.expired_to(local.log.config().local_retention, archive.ambient.now()).is_some()
    {
        if started.elapsed() > Duration::from_secs(60) {
            return Err(Error::unavailable(
                "the closed segments were not archived within a minute",
            ));
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let (manifest, on_disk) =
        (archive.partition(local.id.clone()).manifest().await?, local.log.offsets());
    let (closed, active_bytes) = local.log.facts();
    let local_size = (
        closed.len() as u64 + 1,
        active_bytes + closed.iter().map(|segment| segment.bytes).sum::<u64>(),
    );
    say("2. Offloaded the closed segments, and evicted the oldest from the local disk:\n")?;
    for (tier, offsets, (segments, bytes)) in
        [("bucket", manifest.offsets(), manifest.size()), ("local", on_disk.clone(), local_size)]
    {
        let bar: String = (0..40)
            .map(|cell| if offsets.contains(&Offset(cell * RECORDS / 40)) { '#' } else { '.' })
            .collect();
        let (first, last) = (offsets.start, offsets.end + -1);
        say(format_args!(
            "   {tier:6}  {bar}  offsets {first} to {last}, {}, {}",
            count(segments, "segment"),
            Size(bytes)
        ))?;
    }

    let mut read = Vec::new();
    while read.len() < written.len() && started.elapsed() < Duration::from_secs(120) {
        read.extend(fetch(&mut client, Offset(read.len() as i64)).await?);
    }
    if read != written {
        return Err(Error::damaged("the replay differs from what was produced"));
    }
    say(format_args!(
        "\n3. Replayed from offset 0 over Kafka's protocol. All {RECORDS} records match, {} of them from the bucket.",
        on_disk.start
    ))?;
    say("\nFor a log of your own on 127.0.0.1:9092, run `frostline run`.")?;
    stop.cancel();
    node.finish().await
}

async fn produce(client: &mut Upstream, records: &[Record]) -> Result<()> {
    let header = BatchHeader {
        last_offset_delta: records.len() as i32 - 1,
        ..BatchHeader::blank(records[0].offset)
    };
    let partition = PartitionProduceData::default()
        .with_records(Some(header.fill(records).map_err(Error::usage)?.bytes));
    let topic = TopicProduceData::default()
        .with_name(text(TOPIC).into())
        .with_partition_data(vec![partition]);
    let response = client
        .ask(&ProduceRequest::default().with_acks(-1).with_topic_data(vec![topic]), 9)
        .await?;
    response
        .responses
        .iter()
        .flat_map(|topic| &topic.partition_responses)
        .try_for_each(|answer| check_code(answer.error_code))
}

async fn fetch(client: &mut Upstream, offset: Offset) -> Result<Vec<Record>> {
    let partition =
        FetchPartition::default().with_fetch_offset(offset.0).with_partition_max_bytes(1 << 20);
    let topic =
        FetchTopic::default().with_topic(text(TOPIC).into()).with_partitions(vec![partition]);
    let request =
        FetchRequest::default().with_topics(vec![topic]).with_min_bytes(1).with_max_wait_ms(500);
    let mut records = Vec::new();
    for answer in
        client.ask(&request, 12).await?.responses.into_iter().flat_map(|topic| topic.partitions)
    {
        check_code(answer.error_code)?;
        for batch in batches(answer.records.unwrap_or_default()) {
            let parsed = batch.and_then(|batch| {
                batch.check_crc().and(batch.records())?.collect::<Result<Vec<_>, _>>()
            });
            records.extend(parsed.map_err(Error::damaged)?);
        }
    }
    Ok(records)
}

//! The demo's steps: an embedded log in a temporary directory, driven over Kafka's protocol.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{FetchRequest, ProduceRequest};
use tempfile::TempDir;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::{Node, SMALL_CACHE, open_archive};
use crate::admin::AdminState;
use crate::archive::Archive;
use crate::base::{Error, Result, Timestamp, blocking};
use crate::client::{BrokerConnection, Cluster, Tcp};
use crate::config::Config;
use crate::embedded::LocalPartition;
use crate::format::{BatchHeader, Offset, Record, batches};
use crate::protocol::{check_code, text};
use crate::store::StoreUrl;

pub const TOPIC: &str = "orders";
pub const RECORDS: i64 = 50_000;
const STEP_TIMEOUT: Duration = Duration::from_secs(60);
const RECORDS_PER_BATCH: usize = 500;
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

/// What one tier holds.
pub struct TierContents {
    pub offsets: Range<Offset>,
    pub segments: u64,
    pub bytes: u64,
}

pub struct Demo {
    node: Node,
    stop: CancellationToken,
    archive: Archive,
    local: Arc<LocalPartition>,
    client: BrokerConnection,
    written: Vec<Record>,
    _dir: TempDir,
}

impl Demo {
    pub async fn start() -> Result<Self> {
        let dir = blocking(tempfile::tempdir).map_err(Error::unavailable)?;
        let config = Config {
            data_dir: Some(dir.path().join("data")),
            store: Some(StoreUrl::File(dir.path().join("bucket"))),
            ..Config::parse(CONFIG)?
        };
        let archive = open_archive(&config, SMALL_CACHE)?;
        let stop = CancellationToken::new();
        let node = Node::start(config, &AdminState::new(stop.clone(), false), false).await?;
        let started = node.embedded.clone().zip(node.address);
        let (embedded, address) =
            started.ok_or_else(|| Error::internal("the log did not start"))?;
        let topic = TOPIC.parse().map_err(Error::usage)?;
        blocking(|| embedded.create(&topic, 1, Default::default()))?;
        let local = embedded.all_partitions().remove(0);
        let cluster = Cluster::new(vec![address.into()], Arc::new(Tcp::new(None)));
        let (client, _) = cluster.connect(None).await?;
        Ok(Self { node, stop, archive, local, client, written: Vec::new(), _dir: dir })
    }

    pub async fn produce(&mut self) -> Result<()> {
        self.written =
            (0..RECORDS).map(|number| order(number, self.archive.system.now())).collect();
        for records in self.written.chunks(RECORDS_PER_BATCH) {
            produce(&mut self.client, records).await?;
        }
        Ok(())
    }

    /// Waits until local retention has nothing left to evict. Returns the bucket's contents, and
    /// then the local disk's.
    pub async fn wait_for_eviction(&mut self) -> Result<(TierContents, TierContents)> {
        let log = &self.local.log;
        let started = Instant::now();
        let has_expired_segments =
            || log.expired_to(log.config().local_retention, self.archive.system.now()).is_some();
        while blocking(has_expired_segments) {
            if started.elapsed() > STEP_TIMEOUT {
                return Err(Error::unavailable(
                    "the closed segments were not archived within a minute",
                ));
            }
            sleep(Duration::from_millis(20)).await;
        }
        let manifest = self.archive.partition(self.local.id.clone()).manifest().await?;
        let (segments, bytes) = manifest.size();
        let (closed, active_bytes) = blocking(|| log.metadata());
        let local = TierContents {
            offsets: blocking(|| log.offsets()),
            segments: closed.len() as u64 + 1,
            bytes: active_bytes + closed.iter().map(|segment| segment.bytes).sum::<u64>(),
        };
        Ok((TierContents { offsets: manifest.offsets(), segments, bytes }, local))
    }

    /// Reads from offset 0, and fails unless the records equal those produced.
    pub async fn replay(&mut self) -> Result<()> {
        let started = Instant::now();
        let mut read = Vec::new();
        while read.len() < self.written.len() && started.elapsed() < STEP_TIMEOUT {
            read.extend(fetch(&mut self.client, Offset(read.len() as i64)).await?);
        }
        if read != self.written {
            return Err(Error::damaged("the replay differs from what was produced"));
        }
        Ok(())
    }

    pub async fn finish(self) -> Result<()> {
        self.stop.cancel();
        self.node.finish().await
    }
}

async fn produce(client: &mut BrokerConnection, records: &[Record]) -> Result<()> {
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
        .try_for_each(|partition_response| check_code(partition_response.error_code))
}

async fn fetch(client: &mut BrokerConnection, offset: Offset) -> Result<Vec<Record>> {
    let partition =
        FetchPartition::default().with_fetch_offset(offset.0).with_partition_max_bytes(1 << 20);
    let topic =
        FetchTopic::default().with_topic(text(TOPIC).into()).with_partitions(vec![partition]);
    let request =
        FetchRequest::default().with_topics(vec![topic]).with_min_bytes(1).with_max_wait_ms(500);
    let mut records = Vec::new();
    for partition_response in
        client.ask(&request, 12).await?.responses.into_iter().flat_map(|topic| topic.partitions)
    {
        check_code(partition_response.error_code)?;
        for batch in batches(partition_response.records.unwrap_or_default()) {
            let parsed = batch.and_then(|batch| {
                batch.check_crc().and(batch.records())?.collect::<Result<Vec<_>, _>>()
            });
            records.extend(parsed.map_err(Error::damaged)?);
        }
    }
    Ok(records)
}

//! A broker with one partition, on a network in memory. It answers what a consumer and the proxy ask.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use async_trait::async_trait;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult,
};
use kafka_protocol::messages::fetch_response::{
    AbortedTransaction, EpochEndOffset, FetchableTopicResponse, PartitionData,
};
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::metadata_response::{MetadataResponseBroker, MetadataResponseTopic};
use kafka_protocol::messages::{
    ApiKey, DescribeConfigsResponse, FetchRequest, FetchResponse, ListOffsetsRequest,
    ListOffsetsResponse, MetadataRequest, MetadataResponse, SaslHandshakeResponse,
};
use tokio::time::sleep;

use super::batches::header;
use super::orders;
use crate::archive::PartitionId;
use crate::base::{MemoryBudget, Result, lock};
use crate::client::Network;
use crate::format::{Batch, EpochRuns, LeaderEpoch, MarkerType, Offset, ProducerId};
use crate::protocol::{Address, ByteStream, Connection, Request, text};
use crate::serve::tiered::{EARLIEST, LATEST};

/// The model broker's one partition, which a test changes directly.
#[derive(Clone)]
pub struct ModelBrokerLog {
    pub id: PartitionId,
    pub start: Offset,
    pub high_watermark: Offset,
    /// What the broker still has.
    pub batches: Vec<Batch>,
    /// Every batch that was ever written, deleted or not. Transactions are worked out from these.
    pub written: Vec<Batch>,
    /// `cleanup.policy`, or `None` if the client may not read the topic's configs.
    pub policy: Option<&'static str>,
    /// The offset of each fetch that got records.
    pub served: Vec<i64>,
}

#[derive(Clone)]
pub struct ModelBroker(Arc<Mutex<ModelBrokerLog>>);

/// An aborted transaction, with the offsets of its first batch and of its marker.
struct Abort {
    producer: ProducerId,
    first: Offset,
    marker: Offset,
}

impl ModelBrokerLog {
    pub fn append(&mut self, batches: &[Batch]) {
        self.batches.extend_from_slice(batches);
        self.written.extend_from_slice(batches);
        self.high_watermark = self.end();
    }

    pub fn delete_before(&mut self, offset: i64) {
        self.start = Offset(offset);
        self.batches.retain(|batch| batch.header.next_offset() > Offset(offset));
    }

    pub fn end(&self) -> Offset {
        self.written.last().map_or(self.start, |last| last.header.next_offset())
    }

    /// Returns the last stable offset, and the aborted transactions by first offset.
    fn transactions(&self) -> (Offset, Vec<Abort>) {
        let mut open = BTreeMap::new();
        let mut aborted = Vec::new();
        let replicated = |batch: &&Batch| batch.header.base_offset < self.high_watermark;
        for batch in self.written.iter().take_while(replicated) {
            let producer = batch.header.producer_id;
            let offset = batch.header.base_offset;
            if batch.header.awaits_marker() {
                open.entry(producer).or_insert(offset);
            } else if let Some(outcome) = batch.marker().unwrap() {
                let first = open.remove(&producer).filter(|_| outcome == MarkerType::Abort);
                aborted.extend(first.map(|first| Abort { producer, first, marker: offset }));
            }
        }
        aborted.sort_by_key(|abort| abort.first);
        let last_stable = open.into_values().min().unwrap_or(self.high_watermark).max(self.start);
        (last_stable, aborted)
    }

    pub fn last_stable_offset(&self) -> Offset {
        self.transactions().0
    }

    pub fn fetch(&self, request: &FetchRequest) -> PartitionData {
        let topic = &request.topics[0];
        let requested = &request.topics[0].partitions[0];
        let offset = Offset(requested.fetch_offset);
        let refuse = |error: ResponseError| {
            PartitionData::default().with_error_code(error.code()).with_high_watermark(-1)
        };
        if topic.topic.is_empty() && topic.topic_id != self.id.topic_id.0 {
            return refuse(ResponseError::UnknownTopicId);
        }
        let (last_stable, aborted) = self.transactions();
        let answer = PartitionData::default()
            .with_log_start_offset(self.start.0)
            .with_last_stable_offset(last_stable.0)
            .with_high_watermark(self.high_watermark.0);
        if requested.last_fetched_epoch >= 0 {
            let mut epochs = EpochRuns::default();
            self.written
                .iter()
                .for_each(|it| epochs.add(it.header.leader_epoch, it.header.offsets()));
            let asked = LeaderEpoch(requested.last_fetched_epoch);
            let (epoch, end) = epochs.end_of(asked, self.end());
            if epochs.latest() < Some(asked) {
                return refuse(ResponseError::OffsetOutOfRange);
            } else if epoch < asked || end < offset {
                let diverging =
                    EpochEndOffset::default().with_epoch(epoch.0).with_end_offset(end.0);
                return answer.with_diverging_epoch(diverging);
            }
        }
        if offset < self.start || offset > self.end() {
            return refuse(ResponseError::OffsetOutOfRange);
        }
        let end = if request.isolation_level == 1 { last_stable } else { self.high_watermark };
        let mut records = Vec::new();
        let limit = requested.partition_max_bytes.min(request.max_bytes) as usize;
        let later = self.batches.iter().filter(|batch| batch.header.next_offset() > offset);
        for batch in later.take_while(|batch| batch.header.base_offset < end && limit > 0) {
            if !records.is_empty() && records.len() + batch.bytes.len() > limit {
                break;
            }
            records.extend_from_slice(&batch.bytes);
        }
        // Kafka's cleaner leaves the last batch behind, without its records.
        if records.is_empty() && offset < end && limit > 0 {
            records.extend_from_slice(&header(end.0 - 1..end.0).fill(&[]).unwrap().bytes);
        }
        let aborted = aborted.into_iter().filter(|abort| abort.marker >= offset);
        let aborted = aborted.map(|Abort { producer, first, .. }| {
            AbortedTransaction::default()
                .with_producer_id(producer.0.into())
                .with_first_offset(first.0)
        });
        answer
            .with_aborted_transactions((request.isolation_level == 1).then(|| aborted.collect()))
            .with_records(Some(records.into()))
    }

    fn list_offsets(&self, request: &ListOffsetsRequest) -> ListOffsetsResponse {
        let records = self.batches.iter().flat_map(|batch| batch.records().unwrap());
        let mut records = records.map(Result::unwrap).filter(|record| record.offset >= self.start);
        let offset = match request.topics[0].partitions[0].timestamp {
            EARLIEST => self.start.0,
            LATEST if request.replica_id.0 == -2 => self.end().0,
            LATEST => self.high_watermark.0,
            time => records.find(|it| it.timestamp.0 >= time).map_or(-1, |it| it.offset.0),
        };
        let topic = ListOffsetsTopicResponse::default()
            .with_name(request.topics[0].name.clone())
            .with_partitions(vec![ListOffsetsPartitionResponse::default().with_offset(offset)]);
        ListOffsetsResponse::default().with_topics(vec![topic])
    }

    fn metadata(&self, request: &MetadataRequest) -> MetadataResponse {
        let topics = request.topics.iter().flatten().map(|_| {
            MetadataResponseTopic::default()
                .with_name(Some(text(&self.id.topic).into()))
                .with_topic_id(self.id.topic_id.0)
        });
        let broker = MetadataResponseBroker::default().with_host(text("model")).with_port(9092);
        MetadataResponse::default().with_brokers(vec![broker]).with_topics(topics.collect())
    }

    fn configs(&self) -> DescribeConfigsResponse {
        let policy = self.policy.map(|policy| {
            DescribeConfigsResourceResult::default()
                .with_name(text("cleanup.policy"))
                .with_value(Some(text(policy)))
        });
        let result = DescribeConfigsResult::default().with_configs(Vec::from_iter(policy));
        DescribeConfigsResponse::default().with_results(vec![result])
    }
}

impl ModelBroker {
    /// Partition 0 of `orders`, empty.
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(ModelBrokerLog {
            id: orders(0),
            start: Offset::ZERO,
            high_watermark: Offset::ZERO,
            batches: Vec::new(),
            written: Vec::new(),
            policy: Some("delete"),
            served: Vec::new(),
        })))
    }

    pub fn log(&self) -> MutexGuard<'_, ModelBrokerLog> {
        lock(&self.0)
    }

    async fn fetch(&self, request: FetchRequest) -> FetchResponse {
        let mut answer = self.log().fetch(&request);
        let is_final = answer.error_code != 0 || answer.diverging_epoch.epoch >= 0;
        if request.max_wait_ms > 0 && !is_final && answer.records == Some("".into()) {
            sleep(Duration::from_millis(request.max_wait_ms as u64)).await;
            answer = self.log().fetch(&request);
        }
        if answer.records.as_ref().is_some_and(|records| !records.is_empty()) {
            self.log().served.push(request.topics[0].partitions[0].fetch_offset);
        }
        let topic = FetchableTopicResponse::default()
            .with_topic(request.topics[0].topic.clone())
            .with_topic_id(request.topics[0].topic_id)
            .with_partitions(vec![answer]);
        FetchResponse::default().with_responses(vec![topic])
    }

    async fn serve(self, mut connection: Connection) -> Result<()> {
        let memory = MemoryBudget::new(1 << 20);
        while connection.has_more().await {
            let len = connection.read_length().await?;
            let request = Request::parse(connection.read_body(len, len, &memory).await?.bytes)?;
            let reply = match request.api {
                ApiKey::Fetch => request.reply(&self.fetch(request.body()?).await),
                ApiKey::ListOffsets => request.reply(&self.log().list_offsets(&request.body()?)),
                ApiKey::Metadata => request.reply(&self.log().metadata(&request.body()?)),
                ApiKey::DescribeConfigs => request.reply(&self.log().configs()),
                ApiKey::SaslHandshake => request.reply(&SaslHandshakeResponse::default()),
                other => panic!("the model does not answer {other:?}"),
            };
            connection.write(reply.unwrap().pieces, None).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Network for ModelBroker {
    async fn connect(&self, _: &Address) -> io::Result<Box<dyn ByteStream>> {
        let (client_end, broker_end) = tokio::io::duplex(1 << 16);
        tokio::spawn(
            self.clone().serve(Connection::new(Box::new(broker_end), Duration::from_secs(30))),
        );
        Ok(Box::new(client_end))
    }
}

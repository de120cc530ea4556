//! The real proxy in front of a model broker, and a client that speaks to it through memory.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{FetchRequest, ListOffsetsRequest};

use super::orders;
use super::upstream::ModelBroker;
use crate::archive::{Archive, PartitionId};
use crate::base::globs::{Rules, TopicFilter};
use crate::client::BrokerConnection;
use crate::format::{Offset, ProducerId};
use crate::protocol::{Acceptor, ClientConnection, ListenerLimits, text};
use crate::replay::{Catalog, FetchedBatches, Isolation};
use crate::serve::proxy::{self, Proxy};
use crate::serve::tiered::{ReadSettings, ReaderProblems, TieredStorage};

pub const REFRESH_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct TestProxy {
    proxy: Arc<Proxy>,
    acceptor: Arc<Acceptor>,
    pub problems: Arc<ReaderProblems>,
}

/// A minimal consumer of one partition.
pub struct Consumer {
    pub connection: BrokerConnection,
    pub id: PartitionId,
    pub isolation: Isolation,
    pub max_bytes: i32,
    /// The version of Fetch to send. Below 13 a request has the topic's name, and not its id.
    pub version: i16,
}

fn address() -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], 9092))
}

impl TestProxy {
    pub fn new(broker: &ModelBroker, archive: Archive) -> Self {
        Self::with(broker, archive, ReadSettings::default(), TopicFilter::default())
    }

    pub fn with(
        broker: &ModelBroker,
        archive: Archive,
        reads: ReadSettings,
        topics: TopicFilter,
    ) -> Self {
        Self::build(broker, archive, reads, |settings| settings.topics = topics)
    }

    pub fn build(
        broker: &ModelBroker,
        archive: Archive,
        reads: ReadSettings,
        adjust: impl FnOnce(&mut proxy::Settings),
    ) -> Self {
        let acceptor = Acceptor::new(ListenerLimits::default(), None);
        let catalog = Catalog::new(archive, None, REFRESH_INTERVAL);
        let tiers = TieredStorage::new(catalog, reads, acceptor.fetch_memory.clone());
        let mut settings = proxy::Settings {
            upstream: vec![address().into()],
            network: Arc::new(broker.clone()),
            certificates: None,
            advertise: None,
            broker_host: None,
            broker_port_base: None,
            broker_ports: BTreeMap::new(),
            broker_ids: Vec::new(),
            exposure: proxy::Exposure::default(),
            shutdown: proxy::Shutdown::default(),
            topics: TopicFilter::default(),
            delete_records_trims: Rules::always(None),
            bypass_after: Rules::always(None),
        };
        adjust(&mut settings);
        let problems = tiers.problems.clone();
        Self { proxy: Arc::new(Proxy::new(settings, tiers, address())), acceptor, problems }
    }

    pub fn consumer(&self) -> Consumer {
        let (consumer, client) = connect(&self.acceptor);
        tokio::spawn(proxy::handle_connection(self.proxy.clone(), client, None));
        consumer
    }
}

/// Both ends of a connection, for a consumer of partition 0 of `orders`.
pub fn connect(acceptor: &Arc<Acceptor>) -> (Consumer, ClientConnection) {
    let (consumer_end, server_end) = tokio::io::duplex(1 << 16);
    let consumer = Consumer {
        connection: BrokerConnection::new(Box::new(consumer_end)),
        id: orders(0),
        isolation: Isolation::ReadUncommitted,
        max_bytes: 1 << 20,
        version: 13,
    };
    (consumer, acceptor.clone().client(Box::new(server_end), address(), address()))
}

fn error_code_to_result(error_code: i16) -> Result<(), ResponseError> {
    ResponseError::try_from_code(error_code).map_or(Ok(()), Err)
}

impl Consumer {
    pub async fn fetch(&mut self, offset: Offset) -> Result<FetchedBatches, ResponseError> {
        let partition = FetchPartition::default()
            .with_fetch_offset(offset.0)
            .with_partition_max_bytes(self.max_bytes);
        let topic = match self.version {
            13.. => FetchTopic::default().with_topic_id(self.id.topic_id.0),
            _ => FetchTopic::default().with_topic(text(&self.id.topic).into()),
        };
        let request = FetchRequest::default()
            .with_max_wait_ms(500)
            .with_min_bytes(1)
            .with_isolation_level((self.isolation == Isolation::ReadCommitted).into())
            .with_topics(vec![topic.with_partitions(vec![partition])]);
        let mut response = self.connection.ask(&request, self.version).await.unwrap();
        let partition = response.responses.remove(0).partitions.remove(0);
        error_code_to_result(partition.error_code)?;
        // A filler is a batch that only moves the consumer forward. Stock clients accept one with
        // the base offset -1, but the parser of stored batches does not.
        if let Some(filler) = partition.records.as_ref().filter(|it| it.starts_with(&[0xff; 8])) {
            let last_offset_delta = i32::from_be_bytes(filler[23..27].try_into().unwrap());
            return Ok(FetchedBatches::skipping(offset..Offset(last_offset_delta.into())));
        }
        let aborted = partition.aborted_transactions.into_iter().flatten();
        let mut fetched = FetchedBatches {
            aborted: aborted
                .map(|it| (ProducerId(it.producer_id.0), Offset(it.first_offset)))
                .collect(),
            records: partition.records.into_iter().map(Into::into).collect(),
            ..FetchedBatches::default()
        };
        let last = fetched.batches().unwrap().pop();
        fetched.next_offset = last.map_or(offset, |last| last.header.next_offset());
        Ok(fetched)
    }

    pub async fn list_offset(&mut self, time: i64) -> Result<Offset, ResponseError> {
        let topic = ListOffsetsTopic::default()
            .with_name(text(&self.id.topic).into())
            .with_partitions(vec![ListOffsetsPartition::default().with_timestamp(time)]);
        let request =
            ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]);
        let partition = &self.connection.ask(&request, 5).await.unwrap().topics[0].partitions[0];
        error_code_to_result(partition.error_code).map(|()| Offset(partition.offset))
    }
}

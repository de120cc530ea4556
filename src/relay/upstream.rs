//! One client's connection to a broker, and the questions that the proxy asks over it.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    ListOffsetsRequest, MetadataRequest, MetadataResponse, RequestHeader, ResponseHeader,
};
use kafka_protocol::protocol::{self, Decodable, HeaderVersion};
use tokio::time::{Instant, timeout};

use super::NodeId;
use crate::archive::PartitionId;
use crate::broker::{EARLIEST, LATEST};
use crate::error::{Error, Result};
use crate::format::{Offset, TopicId, TopicName};
use crate::runtime::Budget;
use crate::wire::{
    Address, Connection, Frame, SMALL_FRAME, Stream, Trust, decode, encode_request, text,
};

/// A JoinGroup waits for the slowest member, which by default has five minutes.
const REPLY_TIMEOUT: Duration = Duration::from_secs(3600);
const QUESTION_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPLY_LEN: usize = 256 << 20;
/// The first with topic ids in both directions, from Kafka 3.1.
const METADATA_VERSION: i16 = 12;
const MAX_REMEMBERED: usize = 100_000;

/// A partition's offsets on the broker.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    pub start: Offset,
    pub last_stable: Offset,
    pub high_watermark: Offset,
    pub asked_at: Instant,
}

pub struct Upstream {
    pub connection: Connection,
    memory: Budget,
    header: RequestHeader,
    /// What the broker last said on this connection.
    pub ids: HashMap<TopicName, TopicId>,
    pub names: HashMap<TopicId, TopicName>,
    pub bounds: HashMap<PartitionId, Bounds>,
}

impl Upstream {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        Self {
            connection: Connection::new(stream, QUESTION_TIMEOUT),
            memory: Budget::new(MAX_REPLY_LEN as u64),
            header: RequestHeader::default().with_client_id(Some(text("frostline"))),
            ids: HashMap::new(),
            names: HashMap::new(),
            bounds: HashMap::new(),
        }
    }

    pub fn leasing_from(self, memory: &Budget) -> Self {
        Self { memory: memory.clone(), ..self }
    }

    /// The broker's quotas and logs then put our questions down to that client.
    pub fn speak_as(&mut self, header: &RequestHeader) {
        // Copied, because a slice would keep the whole request in memory.
        let client_id = header.client_id.as_deref().map(text);
        self.header = RequestHeader::default()
            .with_client_id(client_id)
            .with_correlation_id(header.correlation_id);
    }

    /// Waits for a reply to begin, or for the broker to close.
    pub async fn stirs(&mut self) {
        self.connection.has_more().await;
    }

    pub async fn send(&mut self, frame: &Bytes) -> Result<()> {
        self.connection.write(&[frame.clone().into()], None).await
    }

    /// For a frame that may hold memory from `budget`, which a stalled broker must not keep.
    pub async fn send_borrowed(&mut self, frame: &Bytes, budget: &Budget) -> Result<()> {
        self.connection
            .write(&[frame.clone().into()], Some(budget).filter(|_| frame.len() > SMALL_FRAME))
            .await
    }

    pub async fn exchange(&mut self, frame: &Bytes) -> Result<Frame> {
        self.send(frame).await?;
        self.receive().await
    }

    pub async fn receive(&mut self) -> Result<Frame> {
        let len = self.await_reply().await?;
        self.read_reply(len).await
    }

    /// Returns its length.
    pub async fn await_reply(&mut self) -> Result<usize> {
        if timeout(REPLY_TIMEOUT, self.connection.has_more()).await != Ok(true) {
            return Err(Error::unavailable("the broker closed the connection"));
        }
        self.connection.read_length().await
    }

    pub async fn read_reply(&mut self, len: usize) -> Result<Frame> {
        self.connection.read_body(len, MAX_REPLY_LEN, &self.memory).await
    }

    pub async fn request<T: protocol::Request>(&mut self, request: &T, version: i16) -> Result<()> {
        self.send(&encode_request(&self.header, request, version)?).await
    }

    pub fn parse<T: Decodable + HeaderVersion>(&self, frame: &Frame, version: i16) -> Result<T> {
        let mut bytes = frame.bytes.clone();
        let header: ResponseHeader = decode(&mut bytes, T::header_version(version), Trust::Broker)?;
        if header.correlation_id != self.header.correlation_id {
            return Err(Error::damaged("the broker answered another request"));
        }
        decode(&mut bytes, version, Trust::Broker)
    }

    pub async fn ask<T: protocol::Request>(
        &mut self,
        request: &T,
        version: i16,
    ) -> Result<T::Response> {
        self.request(request, version).await?;
        let answer = timeout(QUESTION_TIMEOUT, self.receive()).await;
        self.parse(&answer.map_err(|_| Error::unavailable("the broker does not answer"))??, version)
    }

    async fn metadata(&mut self, topics: Vec<MetadataRequestTopic>) -> Result<MetadataResponse> {
        let request = MetadataRequest::default()
            .with_topics(Some(topics))
            .with_allow_auto_topic_creation(false);
        self.ask(&request, METADATA_VERSION).await
    }

    /// Fails unless the client is logged in or need not be. In the middle of a login, a broker
    /// answers with an empty list before it closes.
    pub async fn brokers(&mut self) -> Result<Vec<(NodeId, Address)>> {
        let brokers = self.metadata(Vec::new()).await?.brokers;
        let found = brokers.iter().filter_map(|b| endpoint(b.node_id.0, &b.host, b.port));
        let found: Vec<_> = found.collect();
        if found.is_empty() {
            Err(Error::refused("the broker names no brokers"))
        } else {
            Ok(found)
        }
    }

    /// Asks which ids these names have now.
    pub async fn identify(&mut self, names: impl IntoIterator<Item = TopicName>) -> Result<()> {
        let asked = names.into_iter().map(|name| {
            self.ids.remove(&name);
            MetadataRequestTopic::default().with_name(Some(text(name).into()))
        });
        let asked = asked.collect();
        self.resolve(asked).await
    }

    /// Asks for the names of those ids that are not known yet. An id never changes its name.
    pub async fn name(&mut self, ids: impl IntoIterator<Item = TopicId>) -> Result<()> {
        let unknown = ids.into_iter().filter(|id| !self.names.contains_key(id));
        let asked =
            unknown.map(|id| MetadataRequestTopic::default().with_topic_id(id.0).with_name(None));
        self.resolve(asked.collect()).await
    }

    async fn resolve(&mut self, topics: Vec<MetadataRequestTopic>) -> Result<()> {
        if topics.is_empty() {
            return Ok(());
        }
        if self.names.len() > MAX_REMEMBERED {
            (self.ids, self.names) = Default::default();
        }
        for topic in self.metadata(topics).await?.topics {
            let name = topic.name.and_then(|name| name.parse::<TopicName>().ok());
            if let Some(name) = name.filter(|_| topic.error_code == 0) {
                let id = if topic.topic_id.is_nil() {
                    TopicId::stand_in(&name)
                } else {
                    TopicId(topic.topic_id)
                };
                self.ids.insert(name.clone(), id);
                self.names.insert(id, name);
            }
        }
        Ok(())
    }

    /// Updates `bounds`. Returns the broker's error for each partition that it has none for.
    pub async fn measure(
        &mut self,
        partitions: &[PartitionId],
    ) -> Result<HashMap<PartitionId, ResponseError>> {
        let (asked_at, mut errors) = (Instant::now(), HashMap::new());
        if partitions.is_empty() {
            return Ok(errors);
        }
        if self.bounds.len() > MAX_REMEMBERED {
            self.bounds.clear();
        }
        // In this order, each is at most the next even if the log moves meanwhile.
        let starts = self.list_offsets(partitions, EARLIEST, 0).await?;
        let stable = self.list_offsets(partitions, LATEST, 1).await?;
        let latest = self.list_offsets(partitions, LATEST, 0).await?;
        for (id, ((start, last_stable), high_watermark)) in
            partitions.iter().zip(starts.into_iter().zip(stable).zip(latest))
        {
            match (start, last_stable, high_watermark) {
                (Ok(start), Ok(last_stable), Ok(high_watermark)) => {
                    self.bounds.insert(
                        id.clone(),
                        Bounds { start, last_stable, high_watermark, asked_at },
                    );
                }
                (Err(error), ..) | (_, Err(error), _) | (.., Err(error)) => {
                    self.bounds.remove(id);
                    errors.insert(id.clone(), error);
                }
            }
        }
        Ok(errors)
    }

    async fn list_offsets(
        &mut self,
        partitions: &[PartitionId],
        query: i64,
        isolation_level: i8,
    ) -> Result<Vec<Result<Offset, ResponseError>>> {
        let topics = partitions.chunk_by(|left, right| left.topic == right.topic).map(|run| {
            let each = run.iter().map(|id| {
                ListOffsetsPartition::default()
                    .with_partition_index(id.index.0)
                    .with_timestamp(query)
            });
            ListOffsetsTopic::default()
                .with_name(text(&run[0].topic).into())
                .with_partitions(each.collect())
        });
        let request = ListOffsetsRequest::default()
            .with_replica_id((-1).into())
            .with_isolation_level(isolation_level)
            .with_topics(topics.collect());
        let response = self.ask(&request, 5).await?;
        let answers: HashMap<_, _> = (response.topics.iter())
            .flat_map(|topic| {
                topic.partitions.iter().map(|p| ((topic.name.as_str(), p.partition_index), p))
            })
            .collect();
        let offsets =
            partitions.iter().map(|id| match answers.get(&(id.topic.as_str(), id.index.0)) {
                Some(answer) if answer.error_code == 0 => Ok(Offset(answer.offset)),
                Some(answer)
                    if answer.error_code == ResponseError::TopicAuthorizationFailed.code() =>
                {
                    Err(ResponseError::TopicAuthorizationFailed)
                }
                // Every client takes this as a reason to find the leader and try again.
                _ => Err(ResponseError::NotLeaderOrFollower),
            });
        Ok(offsets.collect())
    }
}

/// `None` for the placeholder in an answer that has no broker to name.
pub fn endpoint(node: i32, host: &str, port: i32) -> Option<(NodeId, Address)> {
    let address = Address { host: host.to_owned(), port: port.try_into().ok()? };
    (node >= 0 && !host.is_empty()).then_some((NodeId(node), address))
}

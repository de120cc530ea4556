//! One client's connection to a broker, and the questions that the proxy asks over it.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{MetadataRequest, MetadataResponse, RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{self, Decodable, HeaderVersion};
use tokio::time::{Instant, timeout};

use super::NodeId;
use super::hot_tier::Bounds;
use crate::archive::PartitionId;
use crate::error::{Error, Result};
use crate::format::{TopicId, TopicName};
use crate::runtime::Budget;
use crate::serve::tiered::Cleaner;
use crate::wire::{
    Address, Connection, Frame, SMALL_FRAME, Stream, Trust, decode, encode_request, text,
};

/// A JoinGroup waits for the slowest member, which by default has five minutes.
const REPLY_TIMEOUT: Duration = Duration::from_secs(3600);
const QUESTION_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPLY_LEN: usize = 256 << 20;
/// The first with topic ids in both directions, from Kafka 3.1.
const METADATA_VERSION: i16 = 12;
pub const MAX_REMEMBERED: usize = 100_000;

pub struct Upstream {
    pub connection: Connection,
    pub memory: Budget,
    header: RequestHeader,
    /// What the broker last said on this connection.
    pub ids: HashMap<TopicName, TopicId>,
    pub names: HashMap<TopicId, TopicName>,
    pub bounds: HashMap<PartitionId, Bounds>,
    pub cleaners: HashMap<TopicId, (Cleaner, Instant)>,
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
            cleaners: HashMap::new(),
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
        self.connection.write(vec![frame.clone().into()], None).await
    }

    /// For a frame that may hold memory from `budget`, which a stalled broker must not keep.
    pub async fn send_borrowed(&mut self, frame: &Bytes, budget: &Budget) -> Result<()> {
        self.connection
            .write(vec![frame.clone().into()], Some(budget).filter(|_| frame.len() > SMALL_FRAME))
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

    pub fn parse<T: Decodable + HeaderVersion>(&self, mut bytes: Bytes, version: i16) -> Result<T> {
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
        let frame = answer.map_err(|_| Error::unavailable("the broker does not answer"))??;
        self.parse(frame.into_bytes(), version)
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
            (self.ids, self.names, self.cleaners) = Default::default();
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
}

/// `None` for the placeholder in an answer that has no broker to name.
pub fn endpoint(node: i32, host: &str, port: i32) -> Option<(NodeId, Address)> {
    let address = Address { host: host.to_owned(), port: port.try_into().ok()? };
    (node >= 0 && !host.is_empty()).then_some((NodeId(node), address))
}

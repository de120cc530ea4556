//! One connection to one broker.

use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{self, Decodable, HeaderVersion};
use tokio::time::timeout;

use super::metadata::TopicIds;
use crate::base::{Error, MemoryBudget, Result};
use crate::protocol::{
    ByteStream, Connection, Frame, OWN_CLIENT_ID, Peer, SMALL_FRAME, decode, encode_request, text,
};

/// A JoinGroup waits for the slowest member, which by default has five minutes.
const REPLY_TIMEOUT: Duration = Duration::from_secs(3600);
/// For the reply to a request of Frostline's own, and for a stall in the middle of a frame.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPLY_LEN: usize = 256 << 20;

/// Carries both the frames that a proxy forwards and Frostline's own requests.
pub struct BrokerConnection {
    pub connection: Connection,
    /// Replies are read into memory from this budget.
    pub memory: MemoryBudget,
    pub topics: TopicIds,
    /// Known once `brokers` has succeeded.
    pub cluster_id: Option<String>,
    /// Sent with each request that is built here.
    header: RequestHeader,
}

impl BrokerConnection {
    pub fn new(stream: Box<dyn ByteStream>) -> Self {
        Self {
            connection: Connection::new(stream, REQUEST_TIMEOUT),
            memory: MemoryBudget::new(MAX_REPLY_LEN as u64),
            header: RequestHeader::default().with_client_id(Some(text(OWN_CLIENT_ID))),
            topics: TopicIds::default(),
            cluster_id: None,
        }
    }

    /// Makes replies count against `memory`.
    pub fn leasing_from(self, memory: &MemoryBudget) -> Self {
        Self { memory: memory.clone(), ..self }
    }

    /// Uses this header's client id and correlation id from now on, so that the broker's quotas and
    /// logs attribute Frostline's requests to that client.
    pub fn send_as(&mut self, header: &RequestHeader) {
        // Copied, because a slice would keep the whole request in memory.
        let client_id = header.client_id.as_deref().map(text);
        self.header = RequestHeader::default()
            .with_client_id(client_id)
            .with_correlation_id(header.correlation_id);
    }

    /// Waits for a reply to begin, or for the broker to close.
    pub async fn wait_readable(&mut self) {
        self.connection.has_more().await;
    }

    pub async fn send(&mut self, frame: &Bytes) -> Result<()> {
        self.connection.write(vec![frame.clone().into()], None).await
    }

    /// Like `send`, for a frame that may hold memory from `budget`. Fails if the broker stalls
    /// while others wait for that memory.
    pub async fn send_borrowed(&mut self, frame: &Bytes, budget: &MemoryBudget) -> Result<()> {
        self.connection
            .write(vec![frame.clone().into()], Some(budget).filter(|_| frame.len() > SMALL_FRAME))
            .await
    }

    /// Sends a frame, and returns the next reply.
    pub async fn exchange(&mut self, frame: &Bytes) -> Result<Frame> {
        self.send(frame).await?;
        self.receive().await
    }

    pub async fn receive(&mut self) -> Result<Frame> {
        let len = self.await_reply().await?;
        self.read_reply(len).await
    }

    /// Waits for the next reply, and returns its length. `read_reply` reads the rest.
    pub async fn await_reply(&mut self) -> Result<usize> {
        if timeout(REPLY_TIMEOUT, self.connection.has_more()).await != Ok(true) {
            return Err(Error::unavailable("the broker closed the connection"));
        }
        self.connection.read_length().await
    }

    pub async fn read_reply(&mut self, len: usize) -> Result<Frame> {
        self.connection.read_body(len, MAX_REPLY_LEN, &self.memory).await
    }

    /// Sends a request without waiting for its reply.
    pub async fn request<T: protocol::Request>(&mut self, request: &T, version: i16) -> Result<()> {
        self.send(&encode_request(&self.header, request, version)?).await
    }

    /// Decodes a reply, and checks its correlation id.
    pub fn parse<T: Decodable + HeaderVersion>(&self, mut bytes: Bytes, version: i16) -> Result<T> {
        let header: ResponseHeader = decode(&mut bytes, T::header_version(version), Peer::Broker)?;
        if header.correlation_id != self.header.correlation_id {
            return Err(Error::damaged("the broker answered another request"));
        }
        decode(&mut bytes, version, Peer::Broker)
    }

    /// Sends a request, and returns its response.
    pub async fn ask<T: protocol::Request>(
        &mut self,
        request: &T,
        version: i16,
    ) -> Result<T::Response> {
        self.request(request, version).await?;
        let answer = timeout(REQUEST_TIMEOUT, self.receive()).await;
        let frame = answer.map_err(|_| Error::unavailable("the broker does not answer"))??;
        self.parse(frame.into_bytes(), version)
    }
}

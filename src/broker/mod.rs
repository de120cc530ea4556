//! Answers as a read-only, one-node Kafka cluster over the bucket.

mod access;
mod archived;
mod fetch;
mod metadata;
mod offsets;
mod produce;

use std::net::SocketAddr;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ApiKey, ApiVersionsResponse};
use tokio::net::TcpListener;
use tokio::time::{Instant, timeout_at};

use access::Access;
pub use archived::{Archived, Ask, OnGap, Outcome, ReadSettings, Reader, Round, failure};
pub use fetch::{fill, isolation, wait_of};
pub use offsets::{EARLIEST, LATEST, MAX_TIMESTAMP, find, with_found};

use crate::archive::{Freshness, PartitionId, Topic};
use crate::error::{Error, Result};
use crate::format::{LeaderEpoch, PartitionIndex, TopicId};
use crate::replay::History;
use crate::wire::{
    Address, Authenticator, Client, Gate, Reply, Request, SMALL_FRAME, Versions,
    unsupported_api_versions,
};

const VERSIONS: Versions = Versions(&[
    // Refused, but librdkafka reads modern batches only from a broker that offers it.
    (ApiKey::Produce, 3, 12),
    (ApiKey::Fetch, 4, 18),
    (ApiKey::ListOffsets, 1, 7),
    (ApiKey::Metadata, 0, 13),
    // Version 0 is refused too, but librdkafka looks for it before it uses version 1.
    (ApiKey::SaslHandshake, 0, 1),
    (ApiKey::ApiVersions, 0, 4),
    (ApiKey::InitProducerId, 0, 5),
    (ApiKey::OffsetForLeaderEpoch, 2, 4),
    (ApiKey::SaslAuthenticate, 0, 2),
]);

pub struct Broker {
    pub archived: Archived,
    /// `None` lets anyone read everything.
    pub authenticator: Option<Authenticator>,
    /// By default, the address that each client connected to.
    pub advertise: Option<Address>,
}

struct Session<'a> {
    broker: &'a Broker,
    access: Access<'a>,
    reader: Reader,
    local: SocketAddr,
}

/// A topic as a request names it.
#[derive(Clone, Copy)]
enum Named<'a> {
    Name(&'a str),
    Id(TopicId),
}

impl Broker {
    pub async fn serve(self, gate: Arc<Gate>, listener: TcpListener) {
        let broker = Arc::new(self);
        let converse = move |client| {
            let broker = broker.clone();
            async move { broker.converse(client).await }
        };
        gate.accept(listener, converse).await;
    }

    async fn converse(&self, mut client: Client) -> Result<()> {
        let access = Access::new(self.authenticator.as_ref());
        let reader = Reader::new(client.peer.ip());
        let mut session = Session { broker: self, access, reader, local: client.local };
        // A client that never says anything gets no more time than one that never logs in.
        let mut greeted = false;
        loop {
            let (gate, admitted) = (client.gate.clone(), greeted && session.access.is_granted());
            let (deadline, limit, setting) = match admitted {
                true => (
                    Instant::now() + gate.limits.idle_timeout,
                    gate.limits.max_request_size,
                    "idle",
                ),
                false => (client.handshake_deadline, SMALL_FRAME, "handshake"),
            };
            let receive = async {
                if !client.connection.has_more().await {
                    return Ok(None);
                }
                let len = client.connection.read_length().await?;
                client.connection.read_body(len, limit, &gate.request_memory).await.map(Some)
            };
            let late = |_| Error::refused(format_args!("serve.{setting}_timeout has passed"));
            let Some(frame) = timeout_at(deadline, receive).await.map_err(late)?? else {
                return Ok(());
            };
            let reply = session.answer(&Request::parse(frame.bytes)?).await?;
            drop(frame.lease);
            client.send(reply).await?;
            session.access.check_not_refused()?;
            greeted = true;
        }
    }
}

impl Session<'_> {
    async fn answer(&mut self, request: &Request) -> Result<Reply> {
        if let Some(reply) = unsupported_api_versions(request, &VERSIONS)? {
            return Ok(reply);
        }
        VERSIONS.check(request)?;
        match request.api {
            ApiKey::ApiVersions => {
                request.reply(&ApiVersionsResponse::default().with_api_keys(VERSIONS.advertised()))
            }
            ApiKey::SaslHandshake => self.access.handshake(request),
            ApiKey::SaslAuthenticate => self.access.authenticate(request),
            _ if !self.access.is_granted() => {
                Err(Error::refused("this listener needs SASL; set the client's security.protocol"))
            }
            ApiKey::Metadata => self.metadata(request).await,
            ApiKey::Fetch => self.fetch(request).await,
            ApiKey::ListOffsets => self.list_offsets(request).await,
            ApiKey::OffsetForLeaderEpoch => self.epoch_ends(request).await,
            ApiKey::InitProducerId => produce::init_producer_id(request),
            _ => self.refuse_produce(request),
        }
    }

    /// A topic that this client may read. It is not told whether any other exists.
    async fn topic(&self, named: Named<'_>, freshness: Freshness) -> Result<Topic, ResponseError> {
        let catalog = &self.broker.archived.catalog;
        let found = match named {
            Named::Name(name) if name.len() > 300 => Ok(None),
            Named::Name(name) => catalog.topic(name, freshness).await,
            Named::Id(id) => catalog.topic_by_id(id, freshness).await,
        };
        match (found.map_err(|error| failure(&error))?, named) {
            (Some(topic), _) if self.access.may_read(topic.name.as_str()) => Ok(topic),
            (None, Named::Id(_)) => Err(ResponseError::UnknownTopicId),
            (None, Named::Name(name)) if self.access.may_read(name) => {
                Err(ResponseError::UnknownTopicOrPartition)
            }
            _ => Err(ResponseError::TopicAuthorizationFailed),
        }
    }

    async fn partition(&self, named: Named<'_>, index: i32) -> Result<PartitionId, ResponseError> {
        let topic = self.topic(named, self.broker.archived.catalog.relaxed()).await?;
        topic.partition(PartitionIndex(index)).ok_or(ResponseError::UnknownTopicOrPartition)
    }

    /// The partition's history, if the client's leader epoch is the current one or unknown.
    async fn history(
        &self,
        id: &PartitionId,
        client_epoch: LeaderEpoch,
        freshness: Freshness,
    ) -> Result<History, ResponseError> {
        let history = self.broker.archived.history(id, freshness).await?;
        match history.manifest.leader_epoch {
            _ if client_epoch == LeaderEpoch::NONE => Ok(history),
            ours if client_epoch < ours => Err(ResponseError::FencedLeaderEpoch),
            ours if client_epoch > ours => Err(ResponseError::UnknownLeaderEpoch),
            _ => Ok(history),
        }
    }
}

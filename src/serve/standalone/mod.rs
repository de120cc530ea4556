//! Answers as a one-node Kafka cluster: over the bucket alone, or with the embedded log in front.

mod access;
mod configs;
mod epochs;
mod fetch;
mod groups;
mod local;
mod metadata;
mod offsets;
mod produce;
mod topics;

use std::net::SocketAddr;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ApiKey, ApiVersionsResponse};
use tokio::net::TcpListener;
use tokio::time::{Instant, timeout_at};

use access::{Access, TopicRight};

use super::groups::Groups;
use super::tiered::{ReaderState, TieredStorage};
use crate::archive::{PartitionId, Topic};
use crate::base::globs::Rules;
use crate::base::{Error, Freshness, Reloading, Result};
use crate::cleanup::Policy;
use crate::embedded::Embedded;
use crate::format::{PartitionIndex, TopicId};
use crate::protocol::{
    Acceptor, Address, Authenticator, ClientConnection, Reply, Request, SMALL_FRAME, Versions,
    unsupported_api_versions,
};

/// The APIs that only the embedded log adds to `APIS`.
const EMBEDDED_APIS: &[(ApiKey, i16, i16)] = &[
    (ApiKey::CreateTopics, 2, 4),
    (ApiKey::DeleteTopics, 1, 5),
    (ApiKey::DeleteRecords, 0, 2),
    (ApiKey::CreatePartitions, 0, 3),
    (ApiKey::IncrementalAlterConfigs, 0, 1),
];

/// Each API, with its lowest and highest version.
const APIS: &[(ApiKey, i16, i16)] = &[
    // Advertised even by a read-only listener, or librdkafka would not read modern batches.
    (ApiKey::Produce, 0, 12),
    (ApiKey::Fetch, 4, 18),
    (ApiKey::ListOffsets, 1, 7),
    (ApiKey::Metadata, 0, 13),
    (ApiKey::SaslHandshake, 0, 1),
    (ApiKey::ApiVersions, 0, 4),
    (ApiKey::InitProducerId, 0, 5),
    (ApiKey::OffsetForLeaderEpoch, 2, 4),
    (ApiKey::SaslAuthenticate, 0, 2),
    (ApiKey::FindCoordinator, 0, 3),
    (ApiKey::JoinGroup, 0, 6),
    (ApiKey::SyncGroup, 0, 4),
    (ApiKey::Heartbeat, 0, 4),
    (ApiKey::LeaveGroup, 0, 4),
    (ApiKey::OffsetCommit, 2, 9),
    (ApiKey::OffsetFetch, 1, 9),
    (ApiKey::DescribeGroups, 0, 5),
    (ApiKey::ListGroups, 0, 5),
    (ApiKey::ConsumerGroupHeartbeat, 0, 1),
    (ApiKey::ConsumerGroupDescribe, 0, 1),
    (ApiKey::DeleteGroups, 0, 2),
    (ApiKey::DescribeConfigs, 1, 4),
    (ApiKey::DescribeAcls, 1, 3),
];

/// What all connections of a standalone listener share.
pub struct StandaloneServer {
    pub tiers: TieredStorage,
    /// The archive's cleanup policies. They are used here only to answer DescribeConfigs.
    pub policies: Rules<Policy>,
    /// `None` on a bucket-only listener, which is read-only.
    pub embedded: Option<Arc<Embedded>>,
    pub groups: Arc<Groups>,
    /// `None` lets anyone read everything.
    pub users: Option<Arc<Reloading<Authenticator>>>,
    /// By default, the address that each client connected to.
    pub advertise: Option<Address>,
}

/// The state of one client connection.
struct StandaloneSession<'a> {
    server: &'a StandaloneServer,
    access: Access,
    /// Of the client's certificate.
    subject: Option<String>,
    reader: ReaderState,
    local_address: SocketAddr,
    peer: SocketAddr,
}

/// A topic as a request names it.
#[derive(Clone, Copy)]
enum TopicRef<'a> {
    Name(&'a str),
    Id(TopicId),
}

impl StandaloneServer {
    pub async fn serve(self, acceptor: Arc<Acceptor>, listener: TcpListener) {
        let groups = self.groups.clone();
        let server = Arc::new(self);
        let handle_connection = move |client| {
            let server = server.clone();
            async move { server.handle_connection(client).await }
        };
        tokio::join!(acceptor.accept(listener, handle_connection), groups.run_maintenance());
    }

    async fn handle_connection(&self, mut client: ClientConnection) -> Result<()> {
        let access = Access::new(self.users.as_ref().map(|it| it.get()), client.certificate());
        let reader = ReaderState::new(client.peer.ip());
        let mut session = StandaloneSession {
            server: self,
            access,
            subject: client.certificate().map(|it| it.subject.to_string()),
            reader,
            local_address: client.local,
            peer: client.peer,
        };
        // The handshake timeout applies until the client has sent a request and has logged in.
        let mut has_sent_request = false;
        loop {
            let acceptor = client.acceptor.clone();
            let granted = session.access.is_granted();
            let (deadline, setting) = match has_sent_request && granted {
                true => (Instant::now() + acceptor.limits.idle_timeout, "idle"),
                false => (client.handshake_deadline, "handshake"),
            };
            // Where no login is needed, some clients begin with a large Produce.
            let limit = if granted { acceptor.limits.max_request_size } else { SMALL_FRAME };
            let receive = async {
                if !client.connection.has_more().await {
                    return Ok(None);
                }
                let len = client.connection.read_length().await?;
                client.connection.read_body(len, limit, &acceptor.request_memory).await.map(Some)
            };
            let timed_out = |_| Error::refused(format_args!("serve.{setting}_timeout has passed"));
            let Some(frame) = timeout_at(deadline, receive).await.map_err(timed_out)?? else {
                return Ok(());
            };
            client.check_certificate()?;
            if let Some(users) = &self.users {
                session.access.follow(users.get(), client.certificate());
            }
            let reply = match session.access.expects_bare_token() {
                true => Some(session.access.bare_token(&frame.bytes)?),
                false => session.handle_request(&Request::parse(frame.bytes)?).await?,
            };
            drop(frame.lease);
            if let Some(reply) = reply {
                client.send(reply).await?;
            }
            session.access.check_not_refused()?;
            has_sent_request = true;
        }
    }
}

/// The error code of a response. Zero means success.
fn code<T>(result: &Result<T, ResponseError>) -> i16 {
    result.as_ref().err().map_or(0, ResponseError::code)
}

impl StandaloneSession<'_> {
    /// Returns `None` for a Produce with `acks=0`, which has no reply.
    async fn handle_request(&mut self, request: &Request) -> Result<Option<Reply>> {
        let versions =
            Versions(if self.server.embedded.is_some() { &[EMBEDDED_APIS, APIS] } else { &[APIS] });
        if let Some(reply) = unsupported_api_versions(request, &versions)? {
            return Ok(Some(reply));
        }
        versions.check(request)?;
        let reply = match request.api {
            ApiKey::ApiVersions => {
                let offered = ApiVersionsResponse::default().with_api_keys(versions.advertised());
                request.api_versions_reply(offered)
            }
            ApiKey::SaslHandshake => self.access.handshake(request),
            ApiKey::SaslAuthenticate => self.access.authenticate(request),
            _ if !self.access.is_granted() => Err(match &self.subject {
                Some(subject) => Error::refused(format_args!("no user has the subject {subject}")),
                None => {
                    Error::refused("this listener needs SASL; set the client's security.protocol")
                }
            }),
            ApiKey::Metadata => self.metadata(request).await,
            ApiKey::Fetch => self.fetch(request).await,
            ApiKey::ListOffsets => self.list_offsets(request).await,
            ApiKey::OffsetForLeaderEpoch => self.offsets_for_leader_epochs(request).await,
            ApiKey::InitProducerId => produce::init_producer_id(request),
            ApiKey::Produce => return self.produce(request).await,
            ApiKey::FindCoordinator => self.find_coordinator(request),
            ApiKey::JoinGroup => self.join_group(request).await,
            ApiKey::SyncGroup => self.sync_group(request).await,
            ApiKey::Heartbeat => self.heartbeat(request),
            ApiKey::LeaveGroup => self.leave_group(request),
            ApiKey::ConsumerGroupHeartbeat => self.consumer_heartbeat(request).await,
            ApiKey::ConsumerGroupDescribe => self.describe_consumer_groups(request).await,
            ApiKey::OffsetCommit => self.commit_offsets(request).await,
            ApiKey::OffsetFetch => self.fetch_offsets(request).await,
            ApiKey::ListGroups => self.list_groups(request).await,
            ApiKey::DescribeGroups => self.describe_groups(request).await,
            ApiKey::DeleteGroups => self.delete_groups(request),
            ApiKey::DescribeConfigs => self.describe_configs(request).await,
            ApiKey::DescribeAcls => configs::describe_acls(request),
            _ => match &self.server.embedded {
                Some(embedded) => {
                    let reply = crate::base::blocking(|| self.administer(embedded, request));
                    embedded.wait_until_topics_saved().await;
                    reply
                }
                None => Err(Error::refused("this listener is read-only")),
            },
        };
        reply.map(Some)
    }

    /// The address that clients are told to connect to.
    fn address(&self) -> Address {
        self.server.advertise.clone().unwrap_or(self.local_address.into())
    }

    /// Looks up a topic that this client may read. A client without the right is not told whether
    /// the topic exists.
    async fn topic(
        &self,
        topic_ref: TopicRef<'_>,
        freshness: Freshness,
    ) -> Result<Topic, ResponseError> {
        self.topic_for(TopicRight::Read, topic_ref, freshness).await
    }

    async fn topic_for(
        &self,
        right: TopicRight,
        topic_ref: TopicRef<'_>,
        freshness: Freshness,
    ) -> Result<Topic, ResponseError> {
        let TieredStorage { catalog, problems, .. } = &self.server.tiers;
        let found = match (&self.server.embedded, topic_ref) {
            (Some(embedded), TopicRef::Name(name)) => Ok(embedded.topic(name)),
            (Some(embedded), TopicRef::Id(id)) => Ok(embedded.topic_by_id(id)),
            (None, TopicRef::Name(name)) if name.len() > 300 => Ok(None),
            (None, TopicRef::Name(name)) => catalog.topic(name, freshness).await,
            (None, TopicRef::Id(id)) => catalog.topic_by_id(id, freshness).await,
        };
        match (found, topic_ref) {
            (Ok(Some(topic)), _) if self.access.has_on_topic(right, &topic) => Ok(topic),
            (Ok(None), TopicRef::Id(_)) => Err(ResponseError::UnknownTopicId),
            (Ok(None), TopicRef::Name(name)) if self.access.has(right, name) => {
                Err(ResponseError::UnknownTopicOrPartition)
            }
            (Err(error), TopicRef::Id(id)) => Err(problems.failure(id, None, &error)),
            (Err(error), TopicRef::Name(name)) if self.access.has(right, name) => {
                Err(problems.failure(name, None, &error))
            }
            _ => Err(ResponseError::TopicAuthorizationFailed),
        }
    }

    async fn partition(
        &self,
        topic_ref: TopicRef<'_>,
        index: i32,
    ) -> Result<PartitionId, ResponseError> {
        let topic = self.topic(topic_ref, self.server.tiers.catalog.read_freshness()).await?;
        topic.partition(PartitionIndex(index)).ok_or(ResponseError::UnknownTopicOrPartition)
    }
}

#[cfg(test)]
mod tests;

//! One client's connection: its login, the order of its replies, and where each request goes.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::messages::{ApiKey, MetadataResponse, ProduceRequest};
use tokio::time::{Instant, sleep_until};

use super::Proxy;
use super::addresses::AddressRewriter;
use super::delete_records::delete_records;
use super::fetch::{FetchHandler, FetchState};
use super::list_offsets::list_offsets;
use super::upstream::Upstream;
use super::versions::{VERSIONS, narrow_offer};
use crate::base::{Error, Result};
use crate::client::NodeId;
use crate::protocol::{
    ClientConnection, Frame, Reply, Request, SMALL_FRAME, unsupported_api_versions,
};

/// Produce requests go on to the broker without waiting for replies, for up to this many
/// partitions. Those replies fit in the sockets' buffers, so neither side can block the other.
const MAX_UNANSWERED: usize = 256;

/// After version 0 of the SASL handshake, tokens travel in frames without Kafka's headers.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BareTokens {
    None,
    Expected,
    /// Only the mechanism knows how many there are, so they last until a frame is a request.
    Possible,
}

struct Session {
    proxy: Arc<Proxy>,
    upstream: Upstream,
    fetches: FetchState,
    local: SocketAddr,
    /// Whether the broker has shown that it accepts this client.
    accepted: bool,
    has_begun_login: bool,
    bare_tokens: BareTokens,
    /// Produce requests that the broker has, each with its number of partitions.
    unanswered: VecDeque<(Request, usize)>,
}

/// Serves one client until either side closes. `node` is the broker that it came for.
pub async fn handle_connection(
    proxy: Arc<Proxy>,
    mut client: ClientConnection,
    node: Option<NodeId>,
) -> Result<()> {
    let acceptor = client.acceptor.clone();
    // A silent client costs the broker nothing.
    match tokio::time::timeout_at(client.handshake_deadline, client.connection.has_more()).await {
        Ok(true) => {}
        Ok(false) => return Ok(()),
        Err(_) => return Err(Error::refused("serve.handshake_timeout has passed")),
    }
    let (broker, reached) = proxy.cluster.connect(node).await?;
    let mut session = Session {
        proxy,
        upstream: Upstream::new(broker.leasing_from(&acceptor.fetch_memory)),
        fetches: FetchState::new(client.peer.ip()),
        local: client.local,
        accepted: false,
        has_begun_login: false,
        bare_tokens: BareTokens::None,
        unanswered: VecDeque::new(),
    };
    loop {
        let deadline = match session.accepted {
            true => Instant::now() + acceptor.limits.idle_timeout,
            false => client.handshake_deadline,
        };
        tokio::select! {
            biased;
            () = sleep_until(deadline), if !session.accepted => {
                session.require_acceptance().await?;
                continue;
            }
            // With nothing unanswered, the broker has closed. That is how it reports a failed
            // acks=0 produce, and so must we.
            () = session.upstream.broker.wait_readable() => {
                if session.bare_tokens == BareTokens::Possible {
                    client.send(Reply::of(session.upstream.broker.receive().await?.bytes)).await?;
                } else if !session.answer_oldest(&mut client).await? {
                    return Ok(());
                }
                continue;
            }
            more = client.connection.has_more() => if !more { return session.answer_all(&mut client).await },
            () = sleep_until(deadline) => return Err(Error::unavailable("serve.idle_timeout has passed")),
        }
        let len = client.connection.read_length().await?;
        if (SMALL_FRAME + 1..=acceptor.limits.max_request_size).contains(&len) && !session.accepted
        {
            session.require_acceptance().await?;
        }
        let frame = client
            .connection
            .read_body(len, acceptor.limits.max_request_size, &acceptor.request_memory)
            .await?;
        if session.is_bare_token(&frame.bytes) {
            session.upstream.broker.send(&frame.bytes).await?;
            continue;
        }
        let request = Request::parse(frame.bytes)?;
        session.proxy.settings.exposure.check(&request, session.has_begun_login)?;
        if !reached && !is_greeting(request.api) {
            // The client has logged in, so the broker will now say where its broker is.
            session.require_acceptance().await?;
            return Err(Error::unavailable("the client must reconnect to reach its broker"));
        }
        let reply = session.answer(request, &mut client).await?;
        drop(frame.lease);
        if let Some(reply) = reply {
            client.send(reply).await?;
        }
    }
}

/// Requests that a broker answers before a login.
pub(super) fn is_greeting(api: ApiKey) -> bool {
    matches!(api, ApiKey::ApiVersions | ApiKey::SaslHandshake | ApiKey::SaslAuthenticate)
}

impl Session {
    fn is_bare_token(&mut self, frame: &Bytes) -> bool {
        let is_request =
            || Request::parse(frame.clone()).is_ok_and(|it| VERSIONS.check(&it).is_ok());
        self.bare_tokens = match self.bare_tokens {
            BareTokens::Expected => BareTokens::Possible,
            BareTokens::Possible if !is_request() => BareTokens::Possible,
            _ => BareTokens::None,
        };
        self.bare_tokens == BareTokens::Possible
    }

    /// Only the broker knows whether a login is needed or complete, so it is asked something.
    async fn require_acceptance(&mut self) -> Result<()> {
        let refused = |_| Error::refused("the broker has not accepted this client's login");
        self.proxy.cluster.learn(self.upstream.broker.brokers().await.map_err(refused)?);
        self.accepted = true;
        Ok(())
    }

    /// False if no request is waiting.
    async fn answer_oldest(&mut self, client: &mut ClientConnection) -> Result<bool> {
        let Some((request, _)) = self.unanswered.pop_front() else { return Ok(false) };
        let reply = self.forward_reply(&request).await?;
        client.send(reply).await.map(|()| true)
    }

    async fn answer_all(&mut self, client: &mut ClientConnection) -> Result<()> {
        while self.answer_oldest(client).await? {}
        Ok(())
    }

    async fn produce(&mut self, request: Request, client: &mut ClientConnection) -> Result<()> {
        let produce: ProduceRequest = request.body()?;
        self.upstream.broker.send_borrowed(&request.frame, &client.acceptor.request_memory).await?;
        if produce.acks != 0 {
            let partitions = produce
                .topic_data
                .iter()
                .map(|topic| topic.partition_data.len().max(1))
                .sum::<usize>();
            self.unanswered.push_back((request.emptied(), partitions.max(1)));
        }
        drop(produce);
        // Until then the proxy may have a question of its own for the broker.
        if !self.accepted
            || self.unanswered.iter().map(|(_, partitions)| partitions).sum::<usize>()
                >= MAX_UNANSWERED
        {
            self.answer_all(client).await?;
        }
        Ok(())
    }

    /// `None` where there is no reply, or it goes out by another way.
    async fn answer(
        &mut self,
        request: Request,
        client: &mut ClientConnection,
    ) -> Result<Option<Reply>> {
        if request.api == ApiKey::Produce {
            VERSIONS.check(&request)?;
            return self.produce(request, client).await.map(|()| None);
        }
        self.answer_all(client).await?;
        let request = &request;
        if let Some(reply) = unsupported_api_versions(request, &VERSIONS)? {
            return Ok(Some(reply));
        }
        VERSIONS.check(request)?;
        self.upstream.broker.speak_as(&request.header);
        let reply = match request.api {
            ApiKey::Fetch => {
                let Self { proxy, upstream, fetches, .. } = self;
                return FetchHandler { proxy, upstream, state: fetches }
                    .fetch(request, client)
                    .await;
            }
            ApiKey::ListOffsets => list_offsets(&self.proxy, &mut self.upstream, request).await?,
            ApiKey::DeleteRecords => {
                delete_records(&self.proxy, &mut self.upstream.broker, request).await?
            }
            _ => {
                self.upstream.broker.send(&request.frame).await?;
                self.forward_reply(request).await?
            }
        };
        Ok(Some(reply))
    }

    /// Passes on the broker's next reply, which is decoded only if it can hold an address.
    async fn forward_reply(&mut self, request: &Request) -> Result<Reply> {
        let broker = &mut self.upstream.broker;
        broker.speak_as(&request.header);
        let Frame { bytes: frame, lease } = broker.receive().await?;
        let version = request.version;
        let addresses = AddressRewriter { proxy: &self.proxy, local: self.local };
        // In these two replies the error code comes first, after the correlation id.
        let succeeded = frame.get(4..6) == Some(&[0, 0]);
        let reply = match request.api {
            // A refusal is always in version 0, and passes unchanged.
            ApiKey::ApiVersions if succeeded => {
                request.reply(&narrow_offer(broker.parse(frame, version)?))?
            }
            ApiKey::SaslHandshake if succeeded => {
                self.has_begun_login = true;
                if version == 0 {
                    self.bare_tokens = BareTokens::Expected;
                }
                Reply::of(frame)
            }
            ApiKey::Metadata => {
                let response: MetadataResponse = broker.parse(frame, version)?;
                self.accepted |= !response.brokers.is_empty();
                self.proxy.learn_topics(&response);
                request.reply(&addresses.metadata(response))?
            }
            ApiKey::DescribeCluster => {
                request.reply(&addresses.describe_cluster(broker.parse(frame, version)?))?
            }
            ApiKey::FindCoordinator => {
                request.reply(&addresses.find_coordinator(broker.parse(frame, version)?))?
            }
            ApiKey::Produce if version >= 10 => {
                request.reply(&addresses.produce(broker.parse(frame, version)?))?
            }
            _ => Reply::of(frame),
        };
        Ok(reply.holding(lease))
    }
}

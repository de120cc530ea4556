//! One client's connection: its login, the order of its replies, and where each request goes.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, MetadataResponse, ProduceRequest, ShareFetchResponse,
};
use tokio::time::{Instant, sleep_until};

use super::addresses::AddressRewriter;
use super::delete_records::delete_records;
use super::fetch::{FetchHandler, FetchState};
use super::list_offsets::list_offsets;
use super::shutdown::{ClosingTime, close};
use super::upstream::Upstream;
use super::versions::{VERSIONS, narrow_versions};
use super::{Proxy, TRUST_REMEDY};
use crate::base::{Error, Result};
use crate::client::NodeId;
use crate::protocol::{
    ClientConnection, Frame, Reply, Request, SMALL_FRAME, encode_request, unsupported_api_versions,
};

/// Produce requests are forwarded without waiting for replies, for up to this many partitions. That
/// many replies fit in the sockets' buffers, so neither side can block the other.
const MAX_UNANSWERED_PARTITIONS: usize = 256;

/// After version 0 of the SASL handshake, tokens travel in frames without Kafka's headers.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BareTokens {
    None,
    /// The handshake has succeeded, so the next frame is a token.
    Expected,
    /// The number of tokens depends on the mechanism, so every frame counts as a token until one
    /// parses as a request.
    Possible,
}

/// The state of one client's connection.
struct ProxySession {
    proxy: Arc<Proxy>,
    upstream: Upstream,
    fetches: FetchState,
    /// The address that the client connected to.
    local: SocketAddr,
    /// Whether the broker has shown that it accepts this client.
    accepted: bool,
    has_begun_login: bool,
    has_had_reply: bool,
    bare_tokens: BareTokens,
    /// Produce requests that the broker has not answered yet, each with its number of partitions.
    unanswered: VecDeque<(Request, usize)>,
}

/// Serves one client until either side closes. `node` is the broker whose port the client connected
/// to, or `None` for the bootstrap port.
pub async fn handle_connection(
    proxy: Arc<Proxy>,
    mut client: ClientConnection,
    node: Option<NodeId>,
) -> Result<()> {
    let acceptor = client.acceptor.clone();
    // Connect to the broker only once the client has sent something.
    let mut closing_time = ClosingTime::new(&acceptor);
    tokio::select! {
        more = client.connection.has_more() => if !more { return Ok(()) },
        () = closing_time.wait(true) => return close(&mut client, None).await,
        () = sleep_until(client.handshake_deadline) => {
            return Err(Error::refused("serve.handshake_timeout has passed"));
        }
    }
    let (broker, is_wanted_broker) = proxy.connect_for(client.certificate(), node).await?;
    let mut session = ProxySession {
        proxy,
        upstream: Upstream::new(broker.leasing_from(&acceptor.fetch_memory)),
        fetches: FetchState::new(&client),
        local: client.local,
        accepted: false,
        has_begun_login: false,
        has_had_reply: false,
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
            // If no reply is due, the broker has closed. That is how a broker reports a failed
            // acks=0 produce, so the client's connection is closed too.
            () = session.upstream.broker.wait_readable() => {
                if session.bare_tokens == BareTokens::Possible {
                    client.send(Reply::of(session.upstream.broker.receive().await?.bytes)).await?;
                } else if !session.answer_oldest(&mut client).await? {
                    session.note_close(&Error::unavailable("the broker closed the connection"));
                    return Ok(());
                }
                continue;
            }
            () = closing_time.wait(session.unanswered.is_empty()) => {
                session.answer_all(&mut client).await?;
                let may_produce = is_wanted_broker && session.proxy.settings.exposure.admits(session.has_begun_login);
                return close(&mut client, may_produce.then_some(&mut session.upstream.broker)).await;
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
        client.check_certificate()?;
        if session.is_bare_token(&frame.bytes) {
            session.upstream.broker.send(&frame.bytes).await?;
            continue;
        }
        let mut request = Request::parse(frame.bytes)?;
        if !is_wanted_broker {
            request = without_node_check(request)?;
        }
        session.proxy.settings.exposure.check(&request, session.has_begun_login)?;
        if !is_wanted_broker && !is_allowed_before_login(request.api) {
            // This connection went to another broker, because the address of `node` was unknown.
            // The client has now logged in, so the proxy can learn that address for the next
            // attempt.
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

/// From version 5, ApiVersions names the broker that the client wants. Any other would refuse it, and
/// the client would never get to the login that lets the proxy find that broker.
fn without_node_check(request: Request) -> Result<Request> {
    if request.api != ApiKey::ApiVersions
        || request.version < 5
        || VERSIONS.check(&request).is_err()
    {
        return Ok(request);
    }
    let body = request.body::<ApiVersionsRequest>()?.with_cluster_id(None).with_node_id(-1);
    Request::parse(encode_request(&request.header, &body, request.version)?)
}

/// Whether a broker answers this API before a login.
pub(super) fn is_allowed_before_login(api: ApiKey) -> bool {
    matches!(api, ApiKey::ApiVersions | ApiKey::SaslHandshake | ApiKey::SaslAuthenticate)
}

impl ProxySession {
    /// Whether `frame` is a SASL token and not a request. Updates `bare_tokens`.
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

    /// Fails unless the broker accepts this client. Only the broker knows whether a login is needed
    /// or complete, so this sends it a Metadata request.
    async fn require_acceptance(&mut self) -> Result<()> {
        let refused = |cause: Error| {
            Error::refused("the broker has not accepted this client's login").caused_by(cause)
        };
        self.proxy.cluster.learn(self.upstream.broker.brokers().await.map_err(refused)?);
        self.accepted = true;
        Ok(())
    }

    /// In TLS 1.3, a close before any reply is the only sign that the broker refused a certificate.
    fn note_close(&self, cause: &Error) {
        if !self.has_had_reply && self.proxy.settings.certificates.is_some() {
            self.proxy.tiers.problems.report(
                "the brokers",
                None,
                cause.clone().remedy(TRUST_REMEDY),
            );
        }
    }

    /// Forwards the reply to the oldest unanswered Produce. Returns false if there is none.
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
            self.unanswered.push_back((request.without_frame(), partitions.max(1)));
        }
        drop(produce);
        let unanswered: usize = self.unanswered.iter().map(|(_, partitions)| partitions).sum();
        // Until the client is accepted, no reply may be outstanding, because `require_acceptance`
        // may need the connection for a request of its own.
        if !self.accepted || unanswered >= MAX_UNANSWERED_PARTITIONS {
            self.answer_all(client).await?;
        }
        Ok(())
    }

    /// Handles one request. Returns `None` if it has no reply, or the reply is sent separately, as
    /// for Produce and a streamed Fetch.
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
        self.upstream.broker.send_as(&request.header);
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
        broker.send_as(&request.header);
        let received = broker.receive().await;
        let Frame { bytes: frame, lease } = received.inspect_err(|error| self.note_close(error))?;
        self.has_had_reply = true;
        let broker = &self.upstream.broker;
        let version = request.version;
        let addresses = AddressRewriter { proxy: &self.proxy, local: self.local };
        // In ApiVersions and SaslHandshake replies, the error code directly follows the correlation
        // id.
        let succeeded = frame.get(4..6) == Some(&[0, 0]);
        let reply = match request.api {
            // A refusal is always in version 0, and passes unchanged.
            ApiKey::ApiVersions if succeeded => {
                request.api_versions_reply(narrow_versions(broker.parse(frame, version)?))?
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
                self.proxy.learn_cluster_id(response.cluster_id.as_deref());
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
            ApiKey::ShareAcknowledge => {
                request.reply(&addresses.share_acknowledge(broker.parse(frame, version)?))?
            }
            ApiKey::ShareFetch => {
                let response: ShareFetchResponse = broker.parse(frame.clone(), version)?;
                // Encoding copies the records, and only a change of leader brings an address.
                match response.node_endpoints.is_empty() {
                    true => Reply::of(frame),
                    false => request.reply(&addresses.share_fetch(response))?,
                }
            }
            _ => Reply::of(frame),
        };
        Ok(reply.holding(lease))
    }
}

//! Stands in front of a real cluster. Each client gets a broker connection of its own, on which
//! it authenticates itself. Whatever the proxy asks the broker, it asks as that client.

mod cluster;
mod delete_records;
mod draft;
mod exposure;
mod fetch;
mod groups;
mod hot_tier;
mod listeners;
mod live;
mod offsets;
mod ports;
mod rewrite;
mod skim;
mod triage;
mod upstream;

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::messages::{ApiKey, ProduceRequest};
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep_until};

use cluster::Cluster;
pub use cluster::{Network, NodeId, Tcp};
pub use exposure::{Exposure, NEEDS_CONSENT, greet};
pub use groups::committed_offsets;
use ports::Ports;
pub use upstream::Upstream;

use crate::error::{Error, Result};
use crate::globs::{Rules, TopicFilter};
use crate::serve::tiered::{Reader, Tiers};
use crate::wire::{Address, Client, Reply, Request, SMALL_FRAME, unsupported_api_versions};

/// Produce requests go on to the broker without waiting for replies, for up to this many
/// partitions. Those replies fit in the sockets' buffers, so neither side can block the other.
const MAX_UNANSWERED: usize = 256;

pub struct Settings {
    pub upstream: Vec<Address>,
    pub network: Arc<dyn Network>,
    /// By default, the address that each client connected to.
    pub advertise: Option<Address>,
    /// Broker N is served on this port plus N. By default it is the port after the listener's.
    pub broker_port_base: Option<u16>,
    /// Brokers that are served on other ports.
    pub broker_ports: BTreeMap<NodeId, u16>,
    /// Brokers whose ports open at once, before any reply has named them.
    pub broker_ids: Vec<NodeId>,
    pub exposure: Exposure,
    /// The others pass straight through, whatever the store is doing.
    pub topics: TopicFilter,
    pub delete_records_trims: Rules<Option<bool>>,
}

pub struct Relay {
    settings: Settings,
    tiers: Tiers,
    cluster: Cluster,
    topics: live::KnownTopics,
    listen: SocketAddr,
    ports: Ports,
    store_is_writable: OnceCell<()>,
}

/// After version 0 of the SASL handshake, tokens travel in frames without Kafka's headers.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BareTokens {
    None,
    Expected,
    /// Only the mechanism knows how many there are, so they last until a frame is a request.
    Possible,
}

struct Session {
    relay: Arc<Relay>,
    upstream: Upstream,
    reader: Reader,
    local: SocketAddr,
    /// Whether the broker has shown that it accepts this client.
    accepted: bool,
    has_begun_login: bool,
    bare_tokens: BareTokens,
    /// Whether its last fetch needed the archive.
    reads_archive: bool,
    unwatched: live::Unwatched,
    /// Produce requests that the broker has, each with its number of partitions.
    unanswered: VecDeque<(Request, usize)>,
}

impl Relay {
    pub fn new(settings: Settings, tiers: Tiers, listen: SocketAddr) -> Self {
        let base = settings.broker_port_base.unwrap_or(listen.port().saturating_add(1));
        Self {
            cluster: Cluster::new(settings.upstream.clone(), settings.network.clone()),
            ports: Ports { base, chosen: settings.broker_ports.clone() },
            settings,
            tiers,
            topics: live::KnownTopics::default(),
            listen,
            store_is_writable: OnceCell::new(),
        }
    }
}

/// Serves one client until either side closes. `node` is the broker that it came for.
pub async fn converse(relay: Arc<Relay>, mut client: Client, node: Option<NodeId>) -> Result<()> {
    let gate = client.gate.clone();
    // A silent client costs the broker nothing.
    match tokio::time::timeout_at(client.handshake_deadline, client.connection.has_more()).await {
        Ok(true) => {}
        Ok(false) => return Ok(()),
        Err(_) => return Err(Error::refused("serve.handshake_timeout has passed")),
    }
    let (upstream, reached) = relay.cluster.connect(node).await?;
    let (upstream, reader) =
        (upstream.leasing_from(&gate.fetch_memory), Reader::new(client.peer.ip()));
    let mut session = Session {
        relay,
        upstream,
        reader,
        local: client.local,
        accepted: false,
        has_begun_login: false,
        bare_tokens: BareTokens::None,
        reads_archive: false,
        unwatched: live::Unwatched::default(),
        unanswered: VecDeque::new(),
    };
    loop {
        let deadline = match session.accepted {
            true => Instant::now() + gate.limits.idle_timeout,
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
            () = session.upstream.stirs() => {
                if session.bare_tokens == BareTokens::Possible {
                    client.send(Reply::of(session.upstream.receive().await?.bytes)).await?;
                } else if !session.answer_oldest(&mut client).await? {
                    return Ok(());
                }
                continue;
            }
            more = client.connection.has_more() => if !more { return session.answer_all(&mut client).await },
            () = sleep_until(deadline) => return Err(Error::unavailable("serve.idle_timeout has passed")),
        }
        let len = client.connection.read_length().await?;
        if (SMALL_FRAME + 1..=gate.limits.max_request_size).contains(&len) && !session.accepted {
            session.require_acceptance().await?;
        }
        let frame = client
            .connection
            .read_body(len, gate.limits.max_request_size, &gate.request_memory)
            .await?;
        if session.is_bare_token(&frame.bytes) {
            session.upstream.send(&frame.bytes).await?;
            continue;
        }
        let request = Request::parse(frame.bytes)?;
        session.relay.settings.exposure.check(&request, session.has_begun_login)?;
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

fn is_greeting(api: ApiKey) -> bool {
    matches!(api, ApiKey::ApiVersions | ApiKey::SaslHandshake | ApiKey::SaslAuthenticate)
}

impl Session {
    fn is_bare_token(&mut self, frame: &Bytes) -> bool {
        let is_request =
            || Request::parse(frame.clone()).is_ok_and(|it| rewrite::VERSIONS.check(&it).is_ok());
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
        self.relay.cluster.learn(self.upstream.brokers().await.map_err(refused)?);
        self.accepted = true;
        Ok(())
    }

    /// False if no request is waiting.
    async fn answer_oldest(&mut self, client: &mut Client) -> Result<bool> {
        let Some((request, _)) = self.unanswered.pop_front() else { return Ok(false) };
        let reply = self.relay_reply(&request).await?;
        client.send(reply).await.map(|()| true)
    }

    async fn answer_all(&mut self, client: &mut Client) -> Result<()> {
        while self.answer_oldest(client).await? {}
        Ok(())
    }

    async fn produce(&mut self, request: Request, client: &mut Client) -> Result<()> {
        let produce: ProduceRequest = request.body()?;
        self.upstream.send_borrowed(&request.frame, &client.gate.request_memory).await?;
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
    async fn answer(&mut self, request: Request, client: &mut Client) -> Result<Option<Reply>> {
        if request.api == ApiKey::Produce {
            rewrite::VERSIONS.check(&request)?;
            return self.produce(request, client).await.map(|()| None);
        }
        self.answer_all(client).await?;
        let request = &request;
        if let Some(reply) = unsupported_api_versions(request, &rewrite::VERSIONS)? {
            return Ok(Some(reply));
        }
        rewrite::VERSIONS.check(request)?;
        self.upstream.speak_as(&request.header);
        let reply = match request.api {
            ApiKey::Fetch => return self.fetch(request, client).await,
            ApiKey::ListOffsets => self.list_offsets(request).await?,
            ApiKey::DeleteRecords => self.delete_records(request).await?,
            _ => {
                self.upstream.send(&request.frame).await?;
                self.relay_reply(request).await?
            }
        };
        Ok(Some(reply))
    }
}

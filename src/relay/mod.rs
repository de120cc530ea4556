//! Stands in front of a real cluster. Each client gets a broker connection of its own, on which
//! it authenticates itself. Whatever the proxy asks the broker, it asks as that client.

mod cluster;
mod delete_records;
mod fetch;
mod groups;
mod offsets;
mod rewrite;
mod seam;
mod skim;
mod upstream;

use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ApiKey, ProduceRequest, SaslHandshakeResponse};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_rustls::TlsConnector;

use cluster::{Cluster, NodeId};
pub use groups::committed_offsets;
pub use upstream::Upstream;

use crate::broker::{Archived, Reader};
use crate::error::{Error, Result};
use crate::globs::Rules;
use crate::wire::{
    Address, Client, Gate, Reply, Request, SMALL_FRAME, bind, unsupported_api_versions,
};

/// Produce requests go on to the broker without waiting for replies, for up to this many
/// partitions. Those replies fit in the sockets' buffers, so neither side can block the other.
const MAX_UNANSWERED: usize = 256;

pub struct Settings {
    pub upstream: Vec<Address>,
    pub tls: Option<TlsConnector>,
    /// By default, the address that each client connected to.
    pub advertise: Option<Address>,
    /// Broker N is served on this port plus N. By default it is the port after the listener's.
    pub broker_port_base: Option<u16>,
    /// Brokers whose ports open at once, before any reply has named them.
    pub broker_ids: Vec<i32>,
    /// How long an offset may be in neither tier before it counts as a gap.
    pub gap_wait: Duration,
    pub delete_records_trims: Rules<bool>,
}

pub struct Relay {
    settings: Settings,
    archived: Archived,
    cluster: Cluster,
    seams: seam::Seams,
    listen: SocketAddr,
}

struct Session {
    relay: Arc<Relay>,
    upstream: Upstream,
    reader: Reader,
    local: SocketAddr,
    /// Whether the broker has shown that it accepts this client.
    accepted: bool,
    /// Whether its last fetch needed the archive.
    reads_cold: bool,
    /// Produce requests that the broker has, each with its number of partitions.
    unanswered: VecDeque<(Request, usize)>,
}

impl Relay {
    pub fn new(settings: Settings, archived: Archived, listen: SocketAddr) -> Self {
        let cluster = Cluster::new(settings.upstream.clone(), settings.tls.clone());
        Self { settings, archived, cluster, seams: seam::Seams::default(), listen }
    }

    fn port_of(&self, node: NodeId) -> Result<u16> {
        let base =
            self.settings.broker_port_base.map_or(i32::from(self.listen.port()) + 1, i32::from);
        u16::try_from(base.saturating_add(node.0)).map_err(|_| {
            Error::usage(format_args!(
                "broker {node} would be past port 65535; lower serve.broker_port_base"
            ))
        })
    }

    /// Returns only if a port that the settings name cannot be opened.
    pub async fn serve(self, gate: Arc<Gate>, bootstrap: TcpListener) -> Result<()> {
        let (relay, mut listeners) = (Arc::new(self), JoinSet::new());
        let mut open = |listener, node| {
            let relay = relay.clone();
            let converse = move |client| converse(relay.clone(), client, node);
            listeners.spawn(gate.clone().accept(listener, converse));
        };
        let listen = |node| bind(SocketAddr::new(relay.listen.ip(), relay.port_of(node)?));
        let mut listening: BTreeSet<NodeId> =
            relay.settings.broker_ids.iter().map(|&id| NodeId(id)).collect();
        for &node in &listening {
            open(listen(node)?, Some(node));
        }
        open(bootstrap, None);
        let follow = async {
            let mut changes = relay.cluster.nodes.subscribe();
            loop {
                let nodes: Vec<NodeId> = changes.borrow_and_update().keys().copied().collect();
                for node in nodes {
                    match (!listening.contains(&node)).then(|| listen(node)) {
                        Some(Ok(listener)) => {
                            tracing::info!(
                                broker = node.0,
                                port = relay.port_of(node).ok(),
                                "relaying to a broker"
                            );
                            listening.insert(node);
                            open(listener, Some(node));
                        }
                        Some(Err(error)) => {
                            tracing::error!(broker = node.0, %error, "cannot relay to a broker")
                        }
                        None => {}
                    }
                }
                let _ = tokio::time::timeout(Duration::from_secs(10), changes.changed()).await;
            }
        };
        tokio::join!(follow, relay.discover()).0
    }

    /// Finds brokers before a client names them, which another proxy may already have done.
    /// It has no credentials, so under SASL it fails, and then it seldom tries again.
    async fn discover(&self) {
        loop {
            let pause = match self.cluster.connect(None).await {
                Err(_) => 1,
                Ok((mut upstream, _)) => match upstream.brokers().await {
                    Ok(brokers) => {
                        self.cluster.learn(brokers);
                        10
                    }
                    Err(_) => 300,
                },
            };
            sleep(Duration::from_secs(pause)).await;
        }
    }
}

async fn converse(relay: Arc<Relay>, mut client: Client, node: Option<NodeId>) -> Result<()> {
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
        reads_cold: false,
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
                if !session.answer_oldest(&mut client).await? {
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
        let request = Request::parse(frame.bytes)?;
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
            // Tokens would follow without Kafka's headers.
            ApiKey::SaslHandshake if request.version == 0 => {
                let code = ResponseError::UnsupportedVersion.code();
                request.reply(&SaslHandshakeResponse::default().with_error_code(code))?
            }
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

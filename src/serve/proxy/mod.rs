//! The proxy, which stands in front of a real cluster. Each client gets a broker connection of its
//! own, and logs in on it. The proxy sends its own requests on that same connection, with that
//! client's permissions.
//!
//! `session` runs one client's connection. It forwards most requests unchanged, and hands the three
//! that involve the archive to `fetch`, `list_offsets` and `delete_records`.

mod addresses;
mod adoption;
mod delete_records;
mod dial;
mod exposure;
mod fetch;
mod hosts;
mod list_offsets;
mod listeners;
mod live;
mod ports;
mod session;
mod shutdown;
mod upstream;
mod versions;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use dial::{CertificateRelay, TRUST_REMEDY};
pub use exposure::{ANONYMOUS_ACCESS_MESSAGE, Exposure};
pub use hosts::BrokerHost;
use ports::Ports;
pub use session::handle_connection;
pub use shutdown::Shutdown;
use tokio::sync::watch;

use super::tiered::TieredStorage;
use crate::base::globs::{Rules, TopicFilter};
use crate::client::{Cluster, Network, NodeId};
use crate::protocol::Address;

/// Where the cluster is, and how the proxy presents it to clients.
pub struct Settings {
    /// The cluster's bootstrap addresses.
    pub upstream: Vec<Address>,
    pub network: Arc<dyn Network>,
    /// Present if clients have certificates. `network` then carries none of their requests.
    pub certificates: Option<CertificateRelay>,
    /// The address whose host clients are told to use. By default, the one that each client
    /// connected to.
    pub advertise: Option<Address>,
    /// If set, clients are told to reach each broker by its name, at the bootstrap port.
    pub broker_host: Option<BrokerHost>,
    /// Broker N is served on this port plus N. By default it is the port after the listener's.
    pub broker_port_base: Option<u16>,
    /// Brokers that are served on other ports.
    pub broker_ports: BTreeMap<NodeId, u16>,
    /// Brokers whose ports open at once, before any reply has named them.
    pub broker_ids: Vec<NodeId>,
    pub exposure: Exposure,
    pub shutdown: Shutdown,
    /// The topics that are served from the archive. Others pass straight through, whatever the
    /// store is doing.
    pub topics: TopicFilter,
    /// For each topic, whether DeleteRecords also trims the archive. By default it does.
    pub delete_records_trims: Rules<Option<bool>>,
    /// For each topic, the age from which archived records are served although the broker has them.
    pub bypass_after: Rules<Option<Duration>>,
}

/// What all connections of one proxy share.
pub struct Proxy {
    settings: Settings,
    tiers: TieredStorage,
    cluster: Cluster,
    /// As the brokers last gave it.
    cluster_id: watch::Sender<Option<String>>,
    topics: live::KnownTopics,
    session_memory: fetch::SessionMemory,
    listen: SocketAddr,
    ports: Ports,
}

impl Proxy {
    pub fn new(settings: Settings, tiers: TieredStorage, listen: SocketAddr) -> Self {
        let base = settings.broker_port_base.unwrap_or(listen.port().saturating_add(1));
        Self {
            cluster: Cluster::new(settings.upstream.clone(), settings.network.clone()),
            cluster_id: watch::Sender::default(),
            ports: Ports { base, configured: settings.broker_ports.clone() },
            settings,
            tiers,
            topics: live::KnownTopics::default(),
            session_memory: fetch::SessionMemory::default(),
            listen,
        }
    }
}

//! Frostline as a Kafka client: dialling brokers, sending requests, and the queries that several
//! roles share. It knows nothing of the proxy or the archive.

mod cluster;
mod connection;
mod greeting;
mod group_offsets;
mod metadata;
mod network;

pub use cluster::{Cluster, NodeId};
pub use connection::BrokerConnection;
pub use greeting::greet;
pub use group_offsets::{GroupOffset, committed_offsets};
pub use metadata::{MAX_REMEMBERED, endpoint};
pub use network::{Network, Tcp};

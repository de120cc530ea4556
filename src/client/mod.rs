//! Frostline as a Kafka client. It knows nothing of the proxy or the archive.
//!
//! The proxy uses only the lowest level: `Cluster` dials a `BrokerConnection`, on which the proxy's
//! client logs in. Frostline's own requests go through a `Client`, which has a login of its own and
//! keeps a `Session` with each broker.

mod acls;
mod cluster;
mod configs;
mod connection;
mod create;
mod describe;
mod epochs;
mod fetch;
mod greeting;
mod groups;
mod log_dirs;
mod login;
mod metadata;
mod msk;
mod network;
mod oauth;
mod offsets;
mod own_client;
mod permissions;
mod records;
mod session;

pub use acls::Acl;
pub use cluster::{Cluster, NodeId};
pub use configs::{BrokerCleanup, ProduceLimits};
pub use connection::BrokerConnection;
pub use create::NewTopic;
pub use describe::{ClusterDescription, Leader, TopicDescription, TopicPartition};
pub use epochs::EpochSearch;
pub use fetch::{BrokerReplica, Fetched};
pub use greeting::{Greeting, greet};
pub use groups::{GroupOffsets, GroupPosition, TopicPositions};
pub use login::{Credentials, SecretSource};
pub use metadata::{MAX_REMEMBERED, endpoint};
pub use msk::MskSigner;
pub use network::{Network, Tcp};
pub use oauth::TokenEndpoint;
#[cfg(feature = "parquet")]
pub use oauth::describe_http_error;
pub use offsets::{EpochEnd, OffsetQuery};
pub use own_client::{Client, Settings};
pub use permissions::Permission;
pub use records::Producer;
pub use session::Session;

//! Where the brokers are, as learned from the replies that pass through.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use super::{BrokerConnection, Network};
use crate::base::{Error, Result, number};
use crate::protocol::Address;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

number! {
    /// A broker's id.
    NodeId(i32)
}

/// The addresses of one cluster's brokers, and the means to connect to them.
pub struct Cluster {
    bootstrap: Vec<Address>,
    network: Arc<dyn Network>,
    /// Each known broker's address. Subscribers are woken only when a broker is added.
    pub nodes: watch::Sender<BTreeMap<NodeId, Address>>,
    /// Picks the bootstrap address to try first.
    rotation: AtomicUsize,
}

impl Cluster {
    pub fn new(bootstrap: Vec<Address>, network: Arc<dyn Network>) -> Self {
        Self { bootstrap, network, nodes: watch::Sender::default(), rotation: AtomicUsize::new(0) }
    }

    /// Notes these brokers' addresses.
    pub fn learn(&self, found: impl IntoIterator<Item = (NodeId, Address)>) {
        self.nodes.send_if_modified(|nodes| {
            let before = nodes.len();
            nodes.extend(found);
            nodes.len() != before
        });
    }

    /// The address of `node`, if a reply has named it.
    pub fn address_of(&self, node: NodeId) -> Option<Address> {
        self.nodes.borrow().get(&node).cloned()
    }

    /// Every known address, in the order to try them. Each call starts at another one.
    pub fn any_addresses(&self) -> Vec<Address> {
        let mut candidates = self.bootstrap.clone();
        let first = self.rotation.fetch_add(1, Ordering::Relaxed) % candidates.len().max(1);
        candidates.rotate_left(first);
        candidates
            .extend(self.nodes.borrow().values().filter(|a| !self.bootstrap.contains(a)).cloned());
        candidates
    }

    /// Connects to `node`, or to any broker if that is `None`. The flag is false if `node`'s
    /// address is not known yet, so that the connection is to an arbitrary broker.
    pub async fn connect(&self, node: Option<NodeId>) -> Result<(BrokerConnection, bool)> {
        self.connect_over(&*self.network, node).await
    }

    /// Like `connect`, for a network with another identity.
    pub async fn connect_over(
        &self,
        network: &dyn Network,
        node: Option<NodeId>,
    ) -> Result<(BrokerConnection, bool)> {
        if let Some(address) = node.and_then(|node| self.address_of(node)) {
            // If the broker has moved, the client's next Metadata request will reveal that.
            return Ok((Self::dial_over(network, &address).await?, true));
        }
        let mut failure = Error::usage("serve.upstream names no broker");
        for address in self.any_addresses() {
            match Self::dial_over(network, &address).await {
                Ok(broker) => return Ok((broker, node.is_none())),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    pub async fn dial(&self, address: &Address) -> Result<BrokerConnection> {
        Self::dial_over(&*self.network, address).await
    }

    async fn dial_over(network: &dyn Network, address: &Address) -> Result<BrokerConnection> {
        let connecting = network.connect(address);
        let connected =
            timeout(CONNECT_TIMEOUT, connecting).await.unwrap_or_else(|late| Err(late.into()));
        connected.map(BrokerConnection::new).map_err(|cause| {
            metrics::counter!("frostline_upstream_errors_total").increment(1);
            Error::refused(format_args!("cannot reach the broker at {address}: {cause}"))
                .caused_by(cause)
        })
    }
}

//! Where the brokers are, as learned from the replies that pass through.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use super::{BrokerConnection, Network};
use crate::base::{Error, Result};
use crate::protocol::Address;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeId(pub i32);

impl fmt::Display for NodeId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

pub struct Cluster {
    bootstrap: Vec<Address>,
    network: Arc<dyn Network>,
    pub nodes: watch::Sender<BTreeMap<NodeId, Address>>,
    rotation: AtomicUsize,
}

impl Cluster {
    pub fn new(bootstrap: Vec<Address>, network: Arc<dyn Network>) -> Self {
        Self { bootstrap, network, nodes: watch::Sender::default(), rotation: AtomicUsize::new(0) }
    }

    pub fn learn(&self, found: impl IntoIterator<Item = (NodeId, Address)>) {
        self.nodes.send_if_modified(|nodes| {
            let before = nodes.len();
            nodes.extend(found);
            nodes.len() != before
        });
    }

    /// Connects to `node`, or to any broker. The flag is false if `node`'s address is not known
    /// yet, and another broker stands in until it is.
    pub async fn connect(&self, node: Option<NodeId>) -> Result<(BrokerConnection, bool)> {
        let known = node.and_then(|node| self.nodes.borrow().get(&node).cloned());
        if let Some(address) = known {
            // If it has moved, the client's next metadata request will tell us.
            return Ok((self.dial(&address).await?, true));
        }
        let mut candidates = self.bootstrap.clone();
        let first = self.rotation.fetch_add(1, Ordering::Relaxed) % candidates.len().max(1);
        candidates.rotate_left(first);
        candidates
            .extend(self.nodes.borrow().values().filter(|a| !self.bootstrap.contains(a)).cloned());
        let mut failure = Error::usage("serve.upstream names no broker");
        for address in candidates {
            match self.dial(&address).await {
                Ok(broker) => return Ok((broker, node.is_none())),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    async fn dial(&self, address: &Address) -> Result<BrokerConnection> {
        let open = self.network.connect(address);
        let opened = timeout(CONNECT_TIMEOUT, open).await.unwrap_or_else(|late| Err(late.into()));
        opened.map(BrokerConnection::new).map_err(|cause| {
            metrics::counter!("frostline_upstream_errors_total").increment(1);
            Error::refused(format_args!("cannot reach the broker at {address}: {cause}"))
        })
    }
}

//! Opens a port for each broker as it becomes known.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{NodeId, Relay, converse};
use crate::error::{Error, Result};
use crate::wire::{Gate, bind};

impl Relay {
    /// Those that the settings name, and those that replies have named.
    fn known_nodes(&self) -> BTreeSet<NodeId> {
        let listed = self.settings.broker_ids.iter().chain(self.ports.chosen.keys());
        listed.chain(self.cluster.nodes.borrow().keys()).copied().collect()
    }

    /// Returns only if a port that the settings name cannot be opened.
    pub async fn serve(self, gate: Arc<Gate>, bootstrap: TcpListener) -> Result<()> {
        let relay = Arc::new(self);
        let mut listeners = JoinSet::new();
        let mut accept = |listener, port: Option<u16>| {
            let relay = relay.clone();
            let converse = move |client| {
                let node = port.and_then(|port| relay.ports.owner(port, relay.known_nodes()));
                converse(relay.clone(), client, node)
            };
            listeners.spawn(gate.clone().accept(listener, converse));
        };
        accept(bootstrap, None);
        let mut listening = BTreeSet::new();
        let mut open = |node: NodeId| {
            let port = relay.ports.of(node);
            if !listening.contains(&port) {
                accept(bind(SocketAddr::new(relay.listen.ip(), port))?, Some(port));
                listening.insert(port);
                tracing::info!(broker = node.0, port, "relaying to a broker");
            }
            match relay.ports.owner(port, relay.known_nodes()).filter(|&owner| owner != node) {
                Some(owner) => {
                    Err(Error::usage(format_args!("broker {owner} has its port, {port}")))
                }
                None => Ok(()),
            }
        };
        let remedy = |error: Error| error.remedy("give it a free one under [serve.broker_ports]");
        for node in relay.known_nodes() {
            open(node).map_err(|error| remedy(error).at(format_args!("broker {node}")))?;
        }
        let follow = async {
            let mut changes = relay.cluster.nodes.subscribe();
            loop {
                for node in relay.known_nodes() {
                    if let Err(error) = open(node) {
                        relay.tiers.problems.report(
                            format_args!("broker {node}"),
                            None,
                            remedy(error),
                        );
                    }
                }
                let _ = timeout(Duration::from_secs(10), changes.changed()).await;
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

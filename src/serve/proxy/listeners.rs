//! Opens a port for each broker as it becomes known.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Proxy, Shutdown, handle_connection};
use crate::base::{Error, Result};
use crate::client::NodeId;
use crate::protocol::{Acceptor, ClientConnection, bind};

impl Proxy {
    /// The brokers that get a port: those that the settings name, and unless brokers have host names,
    /// those that any reply has named.
    fn nodes_with_ports(&self) -> BTreeSet<NodeId> {
        let listed = self.settings.broker_ids.iter().chain(self.ports.configured.keys());
        let known = self.cluster.nodes.borrow();
        listed
            .chain(known.keys().filter(|_| self.settings.broker_host.is_none()))
            .copied()
            .collect()
    }

    /// The broker that a client wants, by the `port` that it came to, or else by the name it gave.
    fn wanted_node(&self, port: Option<u16>, client: &ClientConnection) -> Option<NodeId> {
        match port {
            Some(port) => self.ports.owner(port, self.nodes_with_ports()),
            None => self.settings.broker_host.as_ref()?.owner(client.server_name.as_ref()?),
        }
    }

    /// Serves the bootstrap port and every broker's port. After `stop`, returns once the connections
    /// have finished. Fails if a port that the settings name cannot be opened.
    pub async fn serve(
        self,
        acceptor: Arc<Acceptor>,
        bootstrap: TcpListener,
        stop: CancellationToken,
    ) -> Result<()> {
        let proxy = Arc::new(self);
        let mut listeners = JoinSet::new();
        let mut accept = |listener, port: Option<u16>| {
            let proxy = proxy.clone();
            let handle_connection = move |client| {
                let node = proxy.wanted_node(port, &client);
                handle_connection(proxy.clone(), client, node)
            };
            listeners.spawn(acceptor.clone().accept(listener, handle_connection));
        };
        let mut listening = BTreeSet::new();
        let mut open = |node: NodeId, accept: &mut dyn FnMut(TcpListener, Option<u16>)| {
            let port = proxy.ports.of(node);
            if !listening.contains(&port) {
                accept(bind(SocketAddr::new(proxy.listen.ip(), port))?, Some(port));
                listening.insert(port);
                tracing::info!(broker = node.0, port, "relaying to a broker");
            }
            match proxy.ports.owner(port, proxy.nodes_with_ports()).filter(|&owner| owner != node) {
                Some(owner) => {
                    Err(Error::usage(format_args!("broker {owner} has its port, {port}")))
                }
                None => Ok(()),
            }
        };
        let remedy = |error: Error| error.remedy("give it a free one under [serve.broker_ports]");
        for node in proxy.nodes_with_ports() {
            open(node, &mut accept)
                .map_err(|error| remedy(error).at(format_args!("broker {node}")))?;
        }
        // Only now, so that no client is told of a port that is not open yet.
        accept(bootstrap, None);
        let open_new_ports = async {
            let mut changes = proxy.cluster.nodes.subscribe();
            loop {
                for node in proxy.nodes_with_ports() {
                    if let Err(error) = open(node, &mut accept) {
                        proxy.tiers.problems.report(
                            format_args!("broker {node}"),
                            None,
                            remedy(error),
                        );
                    }
                }
                let _ = timeout(Duration::from_secs(10), changes.changed()).await;
            }
        };
        let upkeep = async {
            tokio::join!(open_new_ports, proxy.discover_brokers(), proxy.watch_adoption())
        };
        let Shutdown { delay, timeout: patience } = proxy.settings.shutdown;
        tokio::select! {
            (never, ..) = upkeep => never,
            () = stop.cancelled().then(|()| sleep(delay)) => acceptor.closing.cancel(),
        }
        if timeout(patience, listeners.join_all()).await.is_err() {
            tracing::warn!("serve.shutdown_timeout has passed; closing the remaining connections");
        }
        Ok(())
    }

    /// Polls the cluster for its brokers, since a client may come to a port that it learned from
    /// another proxy. The poll has no credentials, so under SASL it fails and is then seldom
    /// repeated. With certificates there is none.
    async fn discover_brokers(&self) {
        while self.settings.certificates.is_none() {
            let pause_seconds = match self.cluster.connect(None).await {
                Err(_) => 1,
                Ok((mut upstream, _)) => match upstream.brokers().await {
                    Ok(brokers) => {
                        self.cluster.learn(brokers);
                        self.learn_cluster_id(upstream.cluster_id.as_deref());
                        10
                    }
                    Err(_) => 300,
                },
            };
            sleep(Duration::from_secs(pause_seconds)).await;
        }
    }
}

//! Puts the proxy's address in place of each broker's, so that clients never go round the proxy.

use std::net::SocketAddr;

use kafka_protocol::messages::{
    BrokerId, DescribeClusterResponse, FetchResponse, FindCoordinatorResponse, MetadataResponse,
    ProduceResponse, ShareAcknowledgeResponse, ShareFetchResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::Proxy;
use crate::client::endpoint;
use crate::protocol::{Address, text};

/// Rewrites the broker addresses in one client's responses.
pub struct AddressRewriter<'a> {
    pub proxy: &'a Proxy,
    /// The address that this client connected to.
    pub local: SocketAddr,
}

impl AddressRewriter<'_> {
    /// Also notes the real address, which is how the proxy learns where brokers are.
    fn rewrite_broker_address(&self, node: BrokerId, host: &mut StrBytes, port: &mut i32) {
        let Some((node, real)) = endpoint(node.0, host, *port) else { return };
        self.proxy.cluster.learn([(node, real)]);
        let own = self.proxy.settings.advertise.clone().unwrap_or(Address::from(self.local));
        (*host, *port) = match &self.proxy.settings.broker_host {
            Some(broker_host) => (text(broker_host.of(node)), own.port.into()),
            None => (text(own.host), self.proxy.ports.of(node).into()),
        };
    }

    pub fn metadata(&self, mut response: MetadataResponse) -> MetadataResponse {
        for broker in &mut response.brokers {
            self.rewrite_broker_address(broker.node_id, &mut broker.host, &mut broker.port);
        }
        response
    }

    pub fn describe_cluster(
        &self,
        mut response: DescribeClusterResponse,
    ) -> DescribeClusterResponse {
        for broker in &mut response.brokers {
            self.rewrite_broker_address(broker.broker_id, &mut broker.host, &mut broker.port);
        }
        response
    }

    pub fn find_coordinator(
        &self,
        mut response: FindCoordinatorResponse,
    ) -> FindCoordinatorResponse {
        self.rewrite_broker_address(response.node_id, &mut response.host, &mut response.port);
        for broker in &mut response.coordinators {
            self.rewrite_broker_address(broker.node_id, &mut broker.host, &mut broker.port);
        }
        response
    }

    pub fn produce(&self, mut response: ProduceResponse) -> ProduceResponse {
        for broker in &mut response.node_endpoints {
            self.rewrite_broker_address(broker.node_id, &mut broker.host, &mut broker.port);
        }
        response
    }

    pub fn fetch(&self, mut response: FetchResponse) -> FetchResponse {
        for broker in &mut response.node_endpoints {
            self.rewrite_broker_address(broker.node_id, &mut broker.host, &mut broker.port);
        }
        response
    }

    pub fn share_fetch(&self, mut response: ShareFetchResponse) -> ShareFetchResponse {
        for broker in &mut response.node_endpoints {
            self.rewrite_broker_address(broker.node_id, &mut broker.host, &mut broker.port);
        }
        response
    }

    pub fn share_acknowledge(
        &self,
        mut response: ShareAcknowledgeResponse,
    ) -> ShareAcknowledgeResponse {
        for broker in &mut response.node_endpoints {
            self.rewrite_broker_address(broker.node_id, &mut broker.host, &mut broker.port);
        }
        response
    }
}

//! Opens a client's connection to a broker, under that client's identity.

use std::sync::Arc;

use super::Proxy;
use crate::base::{Error, Reloading, Result};
use crate::client::{BrokerConnection, NodeId, Tcp};
use crate::protocol::tls::{Certificate, Issuer};

pub const TRUST_REMEDY: &str = "check that the brokers' truststore has issuer_cert_file, that \
                                their clocks are right, and see their log";

/// How clients with certificates reach the brokers.
pub struct CertificateRelay {
    pub issuer: Arc<Reloading<Issuer>>,
    pub tcp: Tcp,
}

impl Proxy {
    /// The flag is false if the connection is to another broker than `node`, whose address is unknown.
    pub(super) async fn connect_for(
        &self,
        certificate: Option<&Certificate>,
        node: Option<NodeId>,
    ) -> Result<(BrokerConnection, bool)> {
        let Some(CertificateRelay { issuer, tcp }) = &self.settings.certificates else {
            return self.cluster.connect(node).await;
        };
        let certificate =
            certificate.ok_or_else(|| Error::refused("the client has no certificate"))?;
        let now = self.tiers.catalog.archive.system.now();
        let network = tcp.presenting(issuer.get().issue(certificate, now)?);
        let connect = async || {
            let connected = self.cluster.connect_over(&network, node).await;
            connected.inspect_err(|error| self.tiers.problems.report("the brokers", None, error))
        };
        let (mut broker, is_wanted_broker) = connect().await?;
        if is_wanted_broker {
            return Ok((broker, true));
        }
        // The certificate is usually the whole login, so the address can be asked for at once.
        self.cluster.learn(broker.brokers().await.unwrap_or_default());
        connect().await
    }
}

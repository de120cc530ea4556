//! How a broker is dialled. Tests and the simulation put an in-memory network in its place.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::{ResolvesClientCert, Resumption};
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{ClientConfig, SignatureScheme};

use crate::base::Reloading;
use crate::protocol::{Address, ByteStream};

/// Opens connections to brokers.
#[async_trait]
pub trait Network: Send + Sync {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn ByteStream>>;
}

/// Real sockets, with or without TLS.
#[derive(Clone)]
pub struct Tcp {
    tls: Option<Arc<Reloading<ClientConfig>>>,
    identity: Option<Arc<CertifiedKey>>,
}

impl Tcp {
    pub fn new(tls: Option<Arc<Reloading<ClientConfig>>>) -> Self {
        Self { tls, identity: None }
    }

    /// The same network, where a connection fails unless the broker takes this certificate.
    pub fn presenting(&self, identity: Arc<CertifiedKey>) -> Self {
        Self { identity: Some(identity), ..self.clone() }
    }
}

/// A certificate for one handshake.
#[derive(Debug)]
struct Presented {
    identity: Arc<CertifiedKey>,
    was_requested: AtomicBool,
}

impl ResolvesClientCert for Presented {
    fn resolve(&self, _: &[&[u8]], schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.identity.key.choose_scheme(schemes)?;
        self.was_requested.store(true, Relaxed);
        Some(self.identity.clone())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

#[async_trait]
impl Network for Tcp {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn ByteStream>> {
        let socket = TcpStream::connect((address.host.as_str(), address.port)).await?;
        crate::protocol::set_socket_options(&socket)?;
        let Some(tls) = &self.tls else { return Ok(Box::new(socket)) };
        if let Err(error) = tls.refresh() {
            tracing::error!(%error, "cannot reload a file for TLS to the brokers; the old one stays in use");
        }
        let mut config = tls.get();
        let presented = self.identity.clone().map(|identity| {
            let presented = Arc::new(Presented { identity, was_requested: false.into() });
            let config = Arc::make_mut(&mut config);
            config.client_auth_cert_resolver = presented.clone();
            // A resumed session would have the identity of an earlier client.
            config.resumption = Resumption::disabled();
            presented
        });
        let name = ServerName::try_from(address.host.clone()).map_err(io::Error::other)?;
        let stream = TlsConnector::from(config).connect(name, socket).await?;
        if presented.is_some_and(|presented| !presented.was_requested.load(Relaxed)) {
            return Err(io::Error::other(
                "it asks for no client certificate, so all clients would be one user; set \
                 ssl.client.auth=required for its listener",
            ));
        }
        Ok(Box::new(stream))
    }
}

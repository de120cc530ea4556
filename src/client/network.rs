//! How a broker is dialled. Tests and the simulation put an in-memory network in its place.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::ClientConfig;
use tokio_rustls::rustls::pki_types::ServerName;

use crate::protocol::{Address, ByteStream};

/// Opens connections to brokers.
#[async_trait]
pub trait Network: Send + Sync {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn ByteStream>>;
}

/// Real sockets, with TLS if there is a connector.
pub struct Tcp(Option<TlsConnector>);

impl Tcp {
    pub fn new(tls: Option<ClientConfig>) -> Self {
        Self(tls.map(|config| Arc::new(config).into()))
    }
}

#[async_trait]
impl Network for Tcp {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn ByteStream>> {
        let socket = TcpStream::connect((address.host.as_str(), address.port)).await?;
        crate::protocol::set_socket_options(&socket)?;
        let Some(tls) = &self.0 else { return Ok(Box::new(socket)) };
        let name = ServerName::try_from(address.host.clone()).map_err(io::Error::other)?;
        Ok(Box::new(tls.connect(name, socket).await?))
    }
}

//! Accepts clients, within limits that all of a server's ports share.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use metrics::{counter, gauge};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;

use super::tls::{Certificate, ServerTls, VerifiedClient};
use super::{ByteStream, Connection, Reply};
use crate::base::{Error, ErrorKind, MemoryBudget, Reloading, Result, System};

pub fn bind(address: SocketAddr) -> Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(4096)
    };
    listen().map_err(|cause| {
        Error::refused(format_args!("cannot listen on {address}: {cause}; choose another address"))
            .caused_by(cause)
    })
}

/// Limits on a server's connections, memory and waits.
#[derive(Clone, Debug)]
pub struct ListenerLimits {
    pub max_connections: usize,
    pub max_request_size: usize,
    /// For requests being received.
    pub request_memory: u64,
    /// For fetch responses being built or sent.
    pub fetch_memory: u64,
    /// How long a client has to finish TLS and authenticate.
    pub handshake_timeout: Duration,
    pub idle_timeout: Duration,
    /// How long a peer may make no progress in the middle of a frame.
    pub stall_timeout: Duration,
}

impl Default for ListenerLimits {
    fn default() -> Self {
        Self {
            max_connections: 4096,
            max_request_size: 100 << 20,
            request_memory: 128 << 20,
            fetch_memory: 256 << 20,
            handshake_timeout: Duration::from_secs(10),
            idle_timeout: Duration::from_secs(600),
            stall_timeout: Duration::from_secs(30),
        }
    }
}

/// Accepts connections, and holds the budgets that they share.
pub struct Acceptor {
    pub limits: ListenerLimits,
    pub request_memory: MemoryBudget,
    pub fetch_memory: MemoryBudget,
    /// Cancelled when the ports are to close, and the connections to finish.
    pub closing: CancellationToken,
    tls: Option<Arc<Reloading<ServerTls>>>,
    system: System,
    connections: Arc<Semaphore>,
}

/// An accepted connection, after any TLS handshake.
pub struct ClientConnection {
    pub connection: Connection,
    pub peer: SocketAddr,
    /// The address that the client connected to.
    pub local: SocketAddr,
    pub handshake_deadline: Instant,
    pub acceptor: Arc<Acceptor>,
    /// The host name that the client gave in its TLS handshake.
    pub server_name: Option<String>,
    verified: Option<VerifiedClient>,
}

impl ClientConnection {
    pub fn certificate(&self) -> Option<&Certificate> {
        self.verified.as_ref().map(|verified| &verified.certificate)
    }

    /// For each request: fails if the client's certificate has expired or was revoked meanwhile.
    pub fn check_certificate(&mut self) -> Result<()> {
        let Acceptor { tls, system, .. } = &*self.acceptor;
        let verified = self.verified.as_mut().zip(tls.as_ref());
        verified.map_or(Ok(()), |(verified, tls)| verified.check_again(tls.get(), system.now()))
    }

    pub async fn send(&mut self, reply: Reply) -> Result<()> {
        let borrowed = reply.holds_memory.then_some(&self.acceptor.fetch_memory);
        self.connection.write(reply.pieces, borrowed).await
    }
}

impl Acceptor {
    pub fn new(limits: ListenerLimits, tls: Option<Arc<Reloading<ServerTls>>>) -> Arc<Self> {
        Arc::new(Self {
            request_memory: MemoryBudget::new(limits.request_memory),
            fetch_memory: MemoryBudget::new(limits.fetch_memory),
            connections: Arc::new(Semaphore::new(
                limits.max_connections.min(Semaphore::MAX_PERMITS),
            )),
            limits,
            closing: CancellationToken::new(),
            tls,
            system: System::real(),
        })
    }

    /// Runs `handle_connection` for each client, until `closing` and the last connection has ended.
    /// Dropping the future closes them all.
    pub async fn accept<F>(
        self: Arc<Self>,
        listener: TcpListener,
        handle_connection: impl Fn(ClientConnection) -> F + Clone + Send + 'static,
    ) where
        F: Future<Output = Result<()>> + Send,
    {
        let mut clients = JoinSet::new();
        while let Some(accepted) = self.closing.run_until_cancelled(listener.accept()).await {
            while clients.try_join_next().is_some() {}
            let (socket, peer) = match accepted {
                Ok(accepted) => accepted,
                Err(cause) => {
                    tracing::warn!(%cause, "cannot accept a connection; check the open-file limit");
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            let Ok(permit) = self.connections.clone().try_acquire_owned() else {
                log_close(peer, &Error::refused("serve.max_connections is reached"));
                continue;
            };
            let acceptor = self.clone();
            let handle_connection = handle_connection.clone();
            clients.spawn(async move {
                gauge!("frostline_connections").increment(1);
                let result = match acceptor.handshake(socket, peer).await {
                    Ok(client) => handle_connection(client).await,
                    Err(error) => Err(error),
                };
                gauge!("frostline_connections").decrement(1);
                drop(permit);
                if let Err(error) = result {
                    log_close(peer, &error);
                }
            });
        }
        drop(listener);
        while clients.join_next().await.is_some() {}
    }

    /// Sets the socket options, and does the TLS handshake if there is one.
    async fn handshake(
        self: Arc<Self>,
        socket: TcpStream,
        peer: SocketAddr,
    ) -> Result<ClientConnection> {
        let handshake_deadline = Instant::now() + self.limits.handshake_timeout;
        super::set_socket_options(&socket).map_err(Error::unavailable)?;
        let local = socket.local_addr().map_err(Error::unavailable)?;
        let Some(tls) = &self.tls else { return Ok(self.client(Box::new(socket), peer, local)) };
        let (stream, verified) =
            timeout_at(handshake_deadline, tls.get().accept(socket))
                .await
                .map_err(|_| Error::refused("TLS took longer than serve.handshake_timeout"))??;
        let server_name = stream.get_ref().1.server_name().map(str::to_owned);
        let client = self.client(Box::new(stream), peer, local);
        Ok(ClientConnection { handshake_deadline, server_name, verified, ..client })
    }

    /// Wraps a stream that is ready to carry requests.
    pub fn client(
        self: Arc<Self>,
        stream: Box<dyn ByteStream>,
        peer: SocketAddr,
        local: SocketAddr,
    ) -> ClientConnection {
        let connection = Connection::new(stream, self.limits.stall_timeout);
        let handshake_deadline = Instant::now() + self.limits.handshake_timeout;
        ClientConnection {
            connection,
            peer,
            local,
            handshake_deadline,
            acceptor: self,
            server_name: None,
            verified: None,
        }
    }
}

fn log_close(peer: SocketAddr, error: &Error) {
    if error.kind() == ErrorKind::Unavailable {
        tracing::debug!(%peer, %error, "a connection ended");
    } else {
        counter!("frostline_connections_refused_total").increment(1);
        tracing::warn!(%peer, %error, "closed a connection");
    }
}

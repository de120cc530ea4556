//! How the proxy stops. Every request is either answered or never reaches a broker, so a client can
//! repeat the rest elsewhere, and no record is written twice.
//!
//! Kafka's protocol cannot announce a close. So a connection is closed at a quiet moment if one comes.

use std::time::Duration;

use kafka_protocol::messages::{ApiKey, ProduceRequest};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use crate::base::Result;
use crate::client::BrokerConnection;
use crate::protocol::{Acceptor, ClientConnection, Request, SMALL_FRAME};

/// A connection is closed once it has had no request in flight for this long.
const QUIET: Duration = Duration::from_millis(100);
/// One that is never quiet takes no more requests after this long.
const BUSY_FOR: Duration = Duration::from_secs(1);
/// How long the client then has to notice, and close its side.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default)]
pub struct Shutdown {
    /// How long the proxy goes on as before, so that load balancers see that it is not ready.
    pub delay: Duration,
    /// How long it then waits for the requests in flight.
    pub timeout: Duration,
}

/// When one connection is to take no more requests.
pub struct ClosingTime {
    closing: CancellationToken,
    at_the_latest: Option<Instant>,
}

impl ClosingTime {
    pub fn new(acceptor: &Acceptor) -> Self {
        // A token of its own, so that connections do not contend for one lock with each request.
        Self { closing: acceptor.closing.child_token(), at_the_latest: None }
    }

    /// Safe to cancel.
    pub async fn wait(&mut self, is_idle: bool) {
        self.closing.cancelled().await;
        let latest = *self.at_the_latest.get_or_insert_with(|| Instant::now() + BUSY_FOR);
        if Instant::now() < latest {
            sleep_until(if is_idle { latest.min(Instant::now() + QUIET) } else { latest }).await;
        }
    }
}

/// Ends a connection whose replies have all been sent. It reads on until the client has closed too,
/// because closing with unread bytes resets the connection, which can destroy those replies.
///
/// `broker` still gets the records that were produced with `acks=0`, which no client would repeat.
pub async fn close(
    client: &mut ClientConnection,
    mut broker: Option<&mut BrokerConnection>,
) -> Result<()> {
    let ClientConnection { connection, acceptor, .. } = client;
    let linger = async {
        connection.finish_writing().await?;
        while connection.has_more().await {
            let len = connection.read_length().await?;
            let limit =
                if broker.is_some() { acceptor.limits.max_request_size } else { SMALL_FRAME };
            let frame = connection.read_body(len, limit, &acceptor.request_memory).await?;
            let Some(broker) = &mut broker else { continue };
            let request = Request::parse(frame.bytes)?;
            if request.api == ApiKey::Produce && request.body::<ProduceRequest>()?.acks == 0 {
                broker.send(&request.frame).await?;
            }
        }
        Ok(())
    };
    timeout(LINGER, linger).await.unwrap_or(Ok(()))
}

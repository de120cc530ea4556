//! Frostline's own client: one session for each broker, and bounded retries.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::Request;
use tokio::time::{Instant, sleep};

use super::{Cluster, Credentials, Network, NodeId, Session};
use crate::base::{Error, ErrorKind, Result, System, lock};
use crate::protocol::Address;

/// Each caller works in rounds, so a request that keeps failing is left to the next round.
pub(super) const ATTEMPTS: u32 = 3;
/// No further attempt begins after this long, so that a silent broker costs one timeout.
const RETRY_WINDOW: Duration = Duration::from_secs(10);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

/// Where a cluster is, and how Frostline logs in to it.
#[derive(Clone)]
pub struct Settings {
    pub bootstrap: Vec<Address>,
    pub network: Arc<dyn Network>,
    pub credentials: Option<Arc<Credentials>>,
    /// Set without TLS, unless the config allows secrets to cross the network in clear. Brokers
    /// name each other's addresses, so this is checked for each connection.
    pub logs_in_only_on_loopback: bool,
}

/// Sends requests under Frostline's own identity. The files beside this one add the requests.
pub struct Client {
    pub(super) cluster: Cluster,
    pub(super) settings: Settings,
    system: System,
    /// The sessions that are not in use. The one under `None` is with any broker.
    idle: Mutex<BTreeMap<Option<NodeId>, Session>>,
}

impl Client {
    pub fn new(settings: Settings, system: System) -> Self {
        let cluster = Cluster::new(settings.bootstrap.clone(), settings.network.clone());
        Self { cluster, settings, system, idle: Mutex::default() }
    }

    /// Sends a request that is safe to repeat, to `node` or else to any broker.
    pub(super) async fn ask<T: Request>(
        &self,
        node: Option<NodeId>,
        request: &T,
    ) -> Result<T::Response> {
        let began = Instant::now();
        let mut failures = 0;
        loop {
            let error = match self.ask_once(node, request).await {
                Err(error) if error.kind() == ErrorKind::Unavailable => error,
                other => return other,
            };
            failures += 1;
            if failures == ATTEMPTS || began.elapsed() > RETRY_WINDOW {
                return Err(error);
            }
            self.back_off(failures).await;
        }
    }

    async fn ask_once<T: Request>(&self, node: Option<NodeId>, request: &T) -> Result<T::Response> {
        let mut session = self.session(node).await?;
        let response = session.ask(request).await?;
        self.release(node, session);
        Ok(response)
    }

    /// Pauses before the attempt that follows this many failures.
    pub async fn back_off(&self, failures: u32) {
        sleep(self.system.backoff(failures, MAX_BACKOFF)).await;
    }

    /// Takes the idle session with `node`, or opens one. A session that is dropped, as after a
    /// failure, is never used again, so no reply can be taken for that of a later request.
    pub async fn session(&self, node: Option<NodeId>) -> Result<Session> {
        if let Some(session) = lock(&self.idle).remove(&node) {
            return Ok(session);
        }
        let addresses = match node {
            Some(node) => Vec::from_iter(self.cluster.address_of(node)),
            None => self.cluster.any_addresses(),
        };
        let mut failure = Error::unavailable("the cluster does not say where its broker is");
        for address in addresses {
            match Session::open(self, address).await {
                Err(error) if error.kind() == ErrorKind::Unavailable => failure = error,
                other => return other,
            }
        }
        Err(failure)
    }

    /// Keeps a session for later requests.
    pub fn release(&self, node: Option<NodeId>, session: Session) {
        lock(&self.idle).insert(node, session);
    }
}

/// Fails unless `code`, from the response to `request`, is zero.
pub(super) fn check_code(request: &str, code: i16) -> Result<()> {
    ResponseError::try_from_code(code).map_or(Ok(()), |cause| Err(broker_error(request, cause)))
}

/// The error is `Unavailable` where a client of Kafka would retry.
pub(super) fn broker_error(request: &str, cause: ResponseError) -> Error {
    use ResponseError::{
        ClusterAuthorizationFailed, GroupAuthorizationFailed, TopicAuthorizationFailed,
    };
    let kind = if cause.is_retriable() { ErrorKind::Unavailable } else { ErrorKind::Refused };
    let error = Error::new(kind, format_args!("the broker answers {request} with {cause:?}"));
    let error = match cause {
        ClusterAuthorizationFailed | GroupAuthorizationFailed | TopicAuthorizationFailed => {
            error.remedy("`frostline check` prints the ACLs that Frostline's login needs")
        }
        _ => error,
    };
    error.caused_by(cause)
}

/// For a topic, partition or group that a response leaves out.
pub(super) fn unanswered(request: &str) -> Error {
    Error::unavailable(format_args!("the broker leaves it out of its answer to {request}"))
}

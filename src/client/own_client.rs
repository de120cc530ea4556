//! Frostline's own client: a few sessions for each broker, and bounded retries.

use std::collections::BTreeMap;
use std::fmt;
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
/// As long as a Kafka producer keeps trying by default.
const PERSISTENCE: Duration = Duration::from_secs(120);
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

impl fmt::Debug for Settings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Settings").field("bootstrap", &self.bootstrap).finish_non_exhaustive()
    }
}

/// Sends requests under Frostline's own identity. The files beside this one add the requests.
pub struct Client {
    pub(super) cluster: Cluster,
    pub(super) settings: Settings,
    system: System,
    /// The sessions that are not in use. Those under `None` are with any broker.
    idle: Mutex<BTreeMap<Option<NodeId>, Vec<Session>>>,
    /// A quota counts for a whole broker, so no session fetches from it before this time.
    pub(super) throttled_until: Mutex<BTreeMap<NodeId, Instant>>,
}

impl Client {
    pub fn new(settings: Settings, system: System) -> Self {
        let cluster = Cluster::new(settings.bootstrap.clone(), settings.network.clone());
        Self {
            cluster,
            settings,
            system,
            idle: Mutex::default(),
            throttled_until: Mutex::default(),
        }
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

    pub(super) async fn ask_once<T: Request>(
        &self,
        node: Option<NodeId>,
        request: &T,
    ) -> Result<T::Response> {
        let mut session = self.session(node).await?;
        // The other idle sessions have probably been closed too.
        let response =
            session.ask(request).await.inspect_err(|_| drop(lock(&self.idle).remove(&node)))?;
        self.release(node, session);
        Ok(response)
    }

    /// Repeats `attempt` for as long as an election or a restart can take. For work that has no next
    /// round.
    pub async fn persist<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let began = Instant::now();
        let mut failures = 0;
        loop {
            match attempt().await {
                Err(error)
                    if error.kind() == ErrorKind::Unavailable && began.elapsed() < PERSISTENCE =>
                {
                    tracing::debug!(%error, "will try again");
                }
                other => return other,
            }
            failures += 1;
            self.back_off(failures).await;
        }
    }

    /// Pauses before the attempt that follows this many failures.
    pub async fn back_off(&self, failures: u32) {
        sleep(self.system.backoff(failures, MAX_BACKOFF)).await;
    }

    /// Takes an idle session with `node`, or opens one. A session that is dropped, as after a
    /// failure, is never used again, so no reply can be taken for that of a later request.
    pub async fn session(&self, node: Option<NodeId>) -> Result<Session> {
        if let Some(session) = lock(&self.idle).get_mut(&node).and_then(Vec::pop) {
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
        lock(&self.idle).entry(node).or_default().push(session);
    }
}

/// Fails unless `code`, from the response to `request`, is zero.
pub(super) fn check_code(request: &str, code: i16) -> Result<()> {
    ResponseError::try_from_code(code).map_or(Ok(()), |cause| Err(broker_error(request, cause)))
}

/// The error is `Unavailable` where a client of Kafka would retry.
pub(super) fn broker_error(request: &str, cause: ResponseError) -> Error {
    let kind = if cause.is_retriable() { ErrorKind::Unavailable } else { ErrorKind::Refused };
    let error = Error::new(kind, format_args!("the broker answers {request} with {cause:?}"));
    let error = match is_denial(cause) {
        true => error.remedy("`frostline check` prints the ACLs that Frostline's login needs"),
        false => error,
    };
    error.caused_by(cause)
}

/// Like `check_code`, for the requests that only `restore` sends. `message` is the broker's own.
pub(super) fn check_write(request: &str, code: i16, message: Option<&str>) -> Result<()> {
    let Some(cause) = ResponseError::try_from_code(code) else { return Ok(()) };
    let kind = if cause.is_retriable() { ErrorKind::Unavailable } else { ErrorKind::Refused };
    let message =
        message.filter(|it| !it.is_empty()).map(|it| it.chars().take(300).collect::<String>());
    let message = message.map(|it| format!(" ({it:?})")).unwrap_or_default();
    let error =
        Error::new(kind, format_args!("the broker answers {request} with {cause:?}{message}"));
    let error = match is_denial(cause) {
        true => error.remedy("give the login the permissions that docs/restore.md lists"),
        false => error,
    };
    Err(error.caused_by(cause))
}

fn is_denial(cause: ResponseError) -> bool {
    use ResponseError::{
        ClusterAuthorizationFailed, GroupAuthorizationFailed, TopicAuthorizationFailed,
    };
    matches!(
        cause,
        ClusterAuthorizationFailed | GroupAuthorizationFailed | TopicAuthorizationFailed
    )
}

/// For a topic, partition or group that a response leaves out.
pub(super) fn unanswered(request: &str) -> Error {
    Error::unavailable(format_args!("the broker leaves it out of its answer to {request}"))
}

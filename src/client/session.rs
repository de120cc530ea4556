//! A connection on which versions are negotiated, and Frostline is logged in.

use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};
use kafka_protocol::protocol::Request;
use std::sync::Arc;
use tokio::time::Instant;

use super::{BrokerConnection, Client, Credentials};
use crate::base::{Error, MemoryBudget, Result};
use crate::protocol::{Address, OWN_CLIENT_ID, Versions, is_own_listener, text};

/// The versions whose fields this client relies on. Kafka 3.1 has the lowest of each.
const VERSIONS: Versions = Versions(&[&[
    (ApiKey::Produce, 7, 11),
    (ApiKey::Fetch, 13, 17),
    (ApiKey::ListOffsets, 4, 9),
    (ApiKey::Metadata, 12, 13),
    (ApiKey::OffsetCommit, 6, 8),
    (ApiKey::OffsetFetch, 8, 9),
    (ApiKey::FindCoordinator, 4, 6),
    (ApiKey::ListGroups, 4, 5),
    (ApiKey::SaslHandshake, 1, 1),
    (ApiKey::CreateTopics, 5, 7),
    (ApiKey::DeleteRecords, 0, 2),
    (ApiKey::InitProducerId, 0, 4),
    (ApiKey::OffsetForLeaderEpoch, 3, 4),
    (ApiKey::DescribeAcls, 1, 3),
    (ApiKey::CreateAcls, 1, 3),
    (ApiKey::DescribeConfigs, 1, 4),
    (ApiKey::DescribeLogDirs, 1, 4),
    (ApiKey::SaslAuthenticate, 1, 2),
]]);

/// Frostline's own connection to one broker. Its errors name the broker's address.
pub struct Session {
    broker: BrokerConnection,
    address: Address,
    offered: Vec<ApiVersion>,
    credentials: Option<Arc<Credentials>>,
    /// When to log in next. `None` if the login does not expire, or there is none.
    login_due_at: Option<Instant>,
    /// Whether the broker has answered a request that needs a login, where it has logins.
    is_accepted: bool,
}

impl Session {
    pub(super) async fn open(client: &Client, address: Address) -> Result<Self> {
        let settings = &client.settings;
        let mut broker = client.cluster.dial(&address).await.map_err(Error::unavailable)?;
        // Fetched records live on until they are uploaded, which has a budget of its own.
        broker.memory = MemoryBudget::new(u64::MAX);
        let offered = offered_versions(&mut broker).await.map_err(|error| error.at(&address))?;
        if settings.credentials.is_some()
            && settings.logs_in_only_on_loopback
            && !address.resolve().await.map_err(Error::unavailable)?.ip().is_loopback()
        {
            return Err(Error::usage("the login would cross the network in clear")
                .at(address)
                .remedy("add [cluster.tls], or set cluster.allow_plaintext_passwords = true"));
        }
        let credentials = settings.credentials.clone();
        let login_due_at = credentials.as_ref().map(|_| Instant::now());
        Ok(Self { broker, address, offered, credentials, login_due_at, is_accepted: false })
    }

    /// Sends a request once, and returns its response.
    pub(super) async fn ask<T: Request>(&mut self, request: &T) -> Result<T::Response> {
        self.ask_by(None, request).await
    }

    /// Like `ask`, but sends nothing once `deadline` has passed.
    pub(super) async fn ask_by<T: Request>(
        &mut self,
        deadline: Option<Instant>,
        request: &T,
    ) -> Result<T::Response> {
        self.log_in_if_due().await.map_err(|error| error.at(&self.address))?;
        if deadline.is_some_and(|deadline| Instant::now() > deadline) {
            let error = Error::unavailable("the checks before the request took too long");
            return Err(error.at(&self.address));
        }
        let version = self.version_of::<T>().map_err(|error| error.at(&self.address))?;
        metrics::counter!("frostline_cluster_requests_total").increment(1);
        let response = self.broker.ask(request, version).await.map_err(|error| {
            // A SASL listener closes the connection of a client that has not logged in.
            match self.is_accepted || self.credentials.is_some() {
                true => error.at(&self.address),
                false => error.at(&self.address).remedy("if it needs a login, set cluster.sasl"),
            }
        })?;
        self.is_accepted = true;
        Ok(response)
    }

    /// Sends a request of the login itself.
    pub(super) async fn ask_to_log_in<T: Request>(&mut self, request: &T) -> Result<T::Response> {
        self.broker.ask(request, self.version_of::<T>()?).await
    }

    async fn log_in_if_due(&mut self) -> Result<()> {
        let began = Instant::now();
        let is_due = self.login_due_at.is_some_and(|at| at <= began);
        if let Some(credentials) = self.credentials.clone().filter(|_| is_due) {
            let lifetime = credentials.log_in(self).await?;
            if self.is_accepted {
                tracing::debug!(broker = %self.address, "logged in again");
            }
            // The broker closes the connection at the first request after the lifetime.
            self.login_due_at = lifetime.and_then(|lifetime| began.checked_add(lifetime / 4 * 3));
        }
        Ok(())
    }

    fn version_of<T: Request>(&self) -> Result<i16> {
        negotiate(T::KEY, &self.offered).ok_or_else(|| {
            let api = ApiKey::try_from(T::KEY).map(|api| format!("{api:?}")).unwrap_or_default();
            Error::refused(format_args!("it offers no version of {api} that Frostline speaks"))
                .remedy("name a broker's listener, of Kafka 3.1 or later")
        })
    }
}

/// The highest version of an API that both sides speak.
fn negotiate(key: i16, offered: &[ApiVersion]) -> Option<i16> {
    let (lowest, highest) = VERSIONS.range(key)?;
    let theirs = offered.iter().find(|api| api.api_key == key)?;
    Some(highest.min(theirs.max_version)).filter(|&it| it >= lowest.max(theirs.min_version))
}

async fn offered_versions(broker: &mut BrokerConnection) -> Result<Vec<ApiVersion>> {
    let request = ApiVersionsRequest::default()
        .with_client_software_name(text(OWN_CLIENT_ID))
        .with_client_software_version(text(env!("CARGO_PKG_VERSION")));
    let response = broker.ask(&request, 3).await.map_err(|error| {
        Error::unavailable(error).remedy(
            "check that it is a broker's listener, of Kafka 3.1 or later, and [cluster.tls]",
        )
    })?;
    if is_own_listener(&response) {
        return Err(Error::usage(
            "it is a Frostline proxy or listener, where an eviction would delete the archive's copy \
             too; give --cluster or cluster.bootstrap the address of a broker",
        ));
    }
    Ok(response.api_keys)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_common_version_is_chosen() {
        let key = ApiKey::ListOffsets as i16;
        let choose = |min, max| {
            let api = ApiVersion::default().with_api_key(key);
            negotiate(key, &[api.with_min_version(min).with_max_version(max)])
        };
        let chosen = [(0, 7), (1, 20), (0, 3), (10, 20)].map(|(min, max)| choose(min, max));
        assert_eq!(chosen, [Some(7), Some(9), None, None]);
        assert_eq!(negotiate(key, &[]), None);
    }
}

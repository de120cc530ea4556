//! What the proxy lets through from beyond this machine, and what its brokers are like.

use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, MetadataRequest, SaslHandshakeRequest};

use super::{Cluster, Settings, is_greeting};
use crate::error::{Error, Result};
use crate::wire::{Address, Request};

/// Fetch names topics by id from this version on, which came with Kafka 3.1.
const OLDEST_FETCH: i16 = 13;

pub const NEEDS_CONSENT: &str = "the brokers need no login, so anyone who reaches this address could \
    do what they allow this host; use a SASL listener, or set serve.allow_anonymous = true if that is meant";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Exposure {
    pub requires_login: bool,
    /// One of the two connections would carry them over the network without TLS.
    pub refuses_passwords: bool,
}

impl Exposure {
    /// `has_begun_login` says that the broker took a SASL handshake. It sees to the rest of the login.
    pub(super) fn check(self, request: &Request, has_begun_login: bool) -> Result<()> {
        if self.requires_login && !has_begun_login && !is_greeting(request.api) {
            return Err(Error::refused(
                "the client has not logged in, and serve.allow_anonymous is not set",
            ));
        }
        let sends_password = |it: SaslHandshakeRequest| it.mechanism.as_str() != "GSSAPI";
        if self.refuses_passwords
            && request.api == ApiKey::SaslHandshake
            && sends_password(request.body()?)
        {
            return Err(Error::refused(
                "the client's password would cross the network in clear; add [serve.tls] and \
                 [serve.upstream_tls], or set serve.allow_plaintext_passwords = true",
            ));
        }
        Ok(())
    }
}

/// What a broker tells a client that has not logged in.
pub struct Greeting {
    pub needs_login: bool,
    pub cluster_id: Option<String>,
}

/// Fails unless a broker that the proxy can work with answers at `address`.
pub async fn greet(settings: &Settings, address: &Address) -> Result<Greeting> {
    let cluster = Cluster::new(vec![address.clone()], settings.network.clone());
    let (mut upstream, _) = cluster.connect(None).await?;
    let offer = upstream.ask(&ApiVersionsRequest::default(), 0).await.map_err(|error| {
        error.at(address).remedy("check that it is a broker's listener, and [serve.upstream_tls]")
    })?;
    if offer.api_keys.iter().all(|api| api.api_key != ApiKey::Metadata as i16) {
        return Err(Error::refused("it is a controller's listener; name a broker's").at(address));
    }
    let fetch = offer.api_keys.iter().find(|api| api.api_key == ApiKey::Fetch as i16);
    if fetch.is_none_or(|fetch| fetch.max_version < OLDEST_FETCH) {
        return Err(
            Error::refused("the proxy needs brokers of Kafka 3.1 or later; upgrade it").at(address)
        );
    }
    let request = MetadataRequest::default().with_topics(Some(Vec::new()));
    let metadata = upstream.ask(&request, 4).await.ok().filter(|it| !it.brokers.is_empty());
    let needs_login = metadata.is_none();
    Ok(Greeting {
        needs_login,
        cluster_id: metadata.and_then(|it| Some(it.cluster_id?.to_string())),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Shelf;
    use crate::testing::proxy::Proxy;
    use crate::testing::upstream::ModelBroker;
    use crate::wire::text;

    #[tokio::test(start_paused = true)]
    async fn each_connection_is_held_to_it_whatever_the_broker_allows() {
        for (requires_login, refuses_passwords, mechanism, is_served) in [
            (false, true, None, true),
            (true, false, None, false),
            (true, false, Some("PLAIN"), true),
            (false, true, Some("PLAIN"), false),
            (false, true, Some("OAUTHBEARER"), false),
            (true, true, Some("GSSAPI"), true),
        ] {
            let (broker, shelf) = (ModelBroker::new(), Shelf::new());
            let exposure = Exposure { requires_login, refuses_passwords };
            let mut client = Proxy::exposed(&broker, shelf.archive, exposure).consumer().connection;
            if let Some(mechanism) = mechanism {
                let handshake = SaslHandshakeRequest::default().with_mechanism(text(mechanism));
                assert_eq!(client.ask(&handshake, 1).await.is_ok(), is_served);
            }
            let request = MetadataRequest::default().with_topics(Some(Vec::new()));
            assert_eq!(client.ask(&request, 4).await.is_ok(), is_served, "{exposure:?}");
        }
    }
}

//! What can be learned about a broker without logging in.

use std::sync::Arc;

use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, MetadataRequest};

use super::{Cluster, Network};
use crate::base::{Error, Result};
use crate::protocol::Address;

/// Fetch names topics by id from this version on, which came with Kafka 3.1.
const MIN_FETCH_VERSION: i16 = 13;

/// What a broker tells a client that has not logged in.
pub struct Greeting {
    pub needs_login: bool,
    pub cluster_id: Option<String>,
}

/// Fails unless a broker that the proxy can work with answers at `address`.
pub async fn greet(network: &Arc<dyn Network>, address: &Address) -> Result<Greeting> {
    let cluster = Cluster::new(vec![address.clone()], network.clone());
    let (mut broker, _) = cluster.connect(None).await?;
    let versions = broker.ask(&ApiVersionsRequest::default(), 0).await.map_err(|error| {
        error.at(address).remedy("check that it is a broker's listener, and [serve.upstream_tls]")
    })?;
    if versions.api_keys.iter().all(|api| api.api_key != ApiKey::Metadata as i16) {
        return Err(Error::refused("it is a controller's listener; name a broker's").at(address));
    }
    let fetch = versions.api_keys.iter().find(|api| api.api_key == ApiKey::Fetch as i16);
    if fetch.is_none_or(|fetch| fetch.max_version < MIN_FETCH_VERSION) {
        return Err(
            Error::refused("the proxy needs brokers of Kafka 3.1 or later; upgrade it").at(address)
        );
    }
    let request = MetadataRequest::default().with_topics(Some(Vec::new()));
    let metadata = broker.ask(&request, 4).await.ok().filter(|it| !it.brokers.is_empty());
    let needs_login = metadata.is_none();
    Ok(Greeting {
        needs_login,
        cluster_id: metadata.and_then(|it| Some(it.cluster_id?.to_string())),
    })
}

//! Connects to the proxy's brokers, and compares their cluster id, the log dirs' and the login's with
//! the archive's.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Report, Verdict};
use crate::app::open_archive;
use crate::archive::{Topic, other_cluster};
use crate::base::{ErrorKind, OsDisk, Result, System, blocking};
use crate::config::Config;
use crate::log::LogDir;
use crate::protocol::Address;
use crate::serve::proxy;
use crate::{client, offload};

/// Every container of the `apache/kafka` image has this cluster id, unless `CLUSTER_ID` is set.
const DOCKER_IMAGE_CLUSTER_ID: &str = "5L6g3nShT-eMCtK--X86sw";

pub async fn check(
    config: &Config,
    offload: Option<&offload::Settings>,
    login_cluster_id: Option<String>,
    archived: &[Topic],
    report: &mut Report,
) {
    let mut ids = BTreeSet::from_iter(login_cluster_id);
    // Another check reports a log dir that is missing.
    let found = offload.iter().flat_map(|settings| {
        (0..settings.log_dirs.len())
            .flat_map(|nth| blocking(|| settings.find_log_dirs(&OsDisk, nth)))
            .flatten()
    });
    for found in Vec::from_iter(found) {
        let log_dir = LogDir::new(Arc::new(OsDisk), found.path);
        ids.extend(blocking(|| log_dir.cluster_id()).ok().flatten());
    }
    for settings in config.proxy().ok().flatten().iter() {
        for address in &settings.upstream {
            let greeting = greet(settings, address).await.map(|greeting| {
                ids.extend(greeting.cluster_id);
                let login = match (&settings.certificates, greeting.needs_login) {
                    (Some(_), _) => "trusts the issuer",
                    (None, true) => "needs a login",
                    (None, false) => "needs no login",
                };
                format!("the broker at {address} answers, and {login}")
            });
            report.add_result("upstream", Verdict::Fail, greeting);
        }
    }
    let Some(id) = ids.first() else { return };
    let foreign =
        archived.iter().find(|topic| topic.cluster_id.as_ref().is_some_and(|it| it != id));
    // Another check has reported a store that cannot be opened or read.
    let adoption = async { open_archive(config, 0)?.check_adopted(id).await }.await;
    let refusal =
        adoption.err().filter(|error| error.kind() == ErrorKind::Refused && !archived.is_empty());
    let (verdict, message) = match (foreign, refusal) {
        _ if ids.len() > 1 => (Verdict::Fail, format!("the log dirs and brokers belong to several clusters: {ids:?}")),
        (Some(Topic { name, cluster_id: Some(other), .. }), _) => {
            (Verdict::Fail, other_cluster(other, id).at(name).to_string())
        }
        (_, Some(refusal)) => (Verdict::Fail, refusal.to_string()),
        _ if id == DOCKER_IMAGE_CLUSTER_ID => (
            Verdict::Warn,
            "it has the Kafka image's default id, so nothing can tell it from another such cluster; never let two share a prefix".to_owned(),
        ),
        _ => (Verdict::Ok, format!("the prefix holds no topic of another cluster than {id:?}")),
    };
    report.add("cluster", verdict, message);
}

async fn greet(settings: &proxy::Settings, address: &Address) -> Result<client::Greeting> {
    let Some(relay) = &settings.certificates else {
        return client::greet(&settings.network, address).await;
    };
    let identity = relay.issuer.get().issue_for_check(System::real().now())?;
    let network: Arc<dyn client::Network> = Arc::new(relay.tcp.presenting(identity));
    client::greet(&network, address).await.map_err(|error| match error.kind() {
        // The handshake passed, and then the broker closed.
        ErrorKind::Unavailable => error.remedy(proxy::TRUST_REMEDY),
        _ => error,
    })
}

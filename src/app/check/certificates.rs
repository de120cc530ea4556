//! Looks for certificates that load, but do not suit the proxy.

use super::{Report, Verdict};
use crate::client::NodeId;
use crate::config::Config;

/// Another check has reported the files that do not load.
pub fn check(config: &Config, report: &mut Report) {
    let keys = &config.serve;
    let issuer = config.issuer().ok().flatten().and_then(|it| it.open().ok());
    if issuer
        .zip(keys.client_certificates.as_ref())
        .is_some_and(|(it, keys)| it.get().is_in(&keys.ca_file))
    {
        let message = "the issuer is one of the clients' CAs, so a stolen proxy would be that CA; give the \
                       proxy a key of its own, as docs/security.md says";
        report.add("certificates", Verdict::Warn, message);
    }
    let tls = config.tls().ok().flatten().and_then(|it| it.open().ok());
    if let Some((tls, host)) = tls.zip(keys.broker_host.as_ref()) {
        let name = host.of(NodeId(keys.broker_ids.first().map_or(1, |id| id.0)));
        if !tls.get().is_valid_for(&name) {
            let message = format_args!(
                "the certificate in [serve.tls] is not for {name}, which broker_host gives; add a wildcard name"
            );
            report.add("certificates", Verdict::Warn, message);
        }
    }
}

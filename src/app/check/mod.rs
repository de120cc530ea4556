//! Tries what the config's roles will need, and leaves nothing behind.

mod cluster;
mod disks;
mod secrets;
mod stores;

use serde::Serialize;
use tokio::net::TcpSocket;

use super::server::proxy_settings;
use crate::base::{Result, blocking};
use crate::config::{Config, Span};
use crate::embedded::LogConfig;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub verdict: Verdict,
    pub message: String,
}

#[derive(Default)]
struct Report(Vec<Finding>);

impl Report {
    fn note(&mut self, check: &'static str, verdict: Verdict, message: impl ToString) {
        self.0.push(Finding { check, verdict, message: message.to_string() });
    }

    /// `otherwise` is the verdict on an error. Returns whether there was none.
    fn judge(
        &mut self,
        check: &'static str,
        otherwise: Verdict,
        result: Result<impl ToString>,
    ) -> bool {
        match &result {
            Ok(message) => self.note(check, Verdict::Ok, message.to_string()),
            Err(error) => self.note(check, otherwise, error),
        }
        result.is_ok()
    }
}

/// `local_retention` is the broker's shortest, if the user has given it. An error means that the
/// config is too wrong to try anything.
pub async fn check(config: &Config, local_retention: Option<Span>) -> Result<Vec<Finding>> {
    let offload = (!config.offload.log_dirs.is_empty()).then(|| config.offload()).transpose()?;
    let mut report = Report::default();
    config.store().and(config.maintain()).and(config.keys())?;
    report.judge(
        "config",
        Verdict::Fail,
        listener(config).await.map(|()| "its keys agree with each other"),
    );
    ports(config, &mut report).await;
    dedup_windows(config, &mut report);
    blocking(|| secrets::check(config, &mut report));
    let topics = stores::check(config, &mut report).await?;
    cluster::check(config, offload.as_ref(), &topics, &mut report).await;
    match &offload {
        Some(settings) => blocking(|| disks::check(settings, local_retention, &mut report)),
        None => report.note(
            "log dir",
            Verdict::Warn,
            "none was checked; for a sidecar, give --log-dir or offload.log_dirs",
        ),
    }
    Ok(report.0)
}

async fn listener(config: &Config) -> Result<()> {
    config.limits().and(config.reads()).and(config.tls())?;
    let defaults = config.embedded().topic_defaults;
    LogConfig::parse(defaults.iter().map(|(key, value)| (key.as_str(), value.as_str())))
        .map_err(|error| error.at("embedded.topic_defaults"))?;
    let address = config.listen().resolve().await?;
    if proxy_settings(config, address).await?.is_none() {
        config.authenticator(address)?;
    }
    Ok(())
}

/// Only a warning, because the service that is being checked may be what holds the port.
async fn ports(config: &Config, report: &mut Report) {
    for address in config.serve.listen.iter().chain(&config.admin.listen) {
        let Ok(address) = address.resolve().await else { continue };
        // Bound without listening, so that nobody can connect.
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
        if let Err(cause) =
            socket.and_then(|it| it.set_reuseaddr(true).and_then(|()| it.bind(address)))
        {
            report.note(
                "ports",
                Verdict::Warn,
                format_args!("cannot listen on {address}: {cause}"),
            );
        }
    }
}

fn dedup_windows(config: &Config, report: &mut Report) {
    let show = |span: Option<Span>| span.map_or("forever".to_owned(), |span| span.to_string());
    for (pattern, window, reach) in config.dedup_windows() {
        let facts = format!(
            "{pattern}: consumers remember events for {}, and a replay can reach back {}",
            show(window),
            show(reach)
        );
        if window.is_none_or(|window| reach.is_some_and(|reach| reach.0 <= window.0)) {
            report.note("dedup window", Verdict::Ok, facts);
        } else {
            let message = format!(
                "{facts}, so it would apply some twice; raise dedup_window, or lower retention"
            );
            report.note("dedup window", Verdict::Fail, message);
        }
    }
}

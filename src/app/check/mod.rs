//! `frostline check`: tests what the config's roles will need, and leaves nothing behind.

mod certificates;
mod cluster;
mod disks;
mod kafka_commands;
mod login;
mod secrets;
mod stores;

use serde::Serialize;
use tokio::net::TcpSocket;

use super::reload::ListenerAccess;
use super::server::proxy_settings;
use crate::base::{Result, blocking};
use crate::config::{Config, DedupWindow, Span};
use crate::embedded::LogConfig;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    Warn,
    Fail,
}

/// One line of the report.
#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub verdict: Verdict,
    pub message: String,
    /// Commands for Kafka's own tools that put it right.
    pub commands: Vec<String>,
}

#[derive(Default)]
struct Report(Vec<Finding>);

impl Report {
    fn add(&mut self, check: &'static str, verdict: Verdict, message: impl ToString) {
        self.add_with_commands(check, verdict, message, Vec::new());
    }

    fn add_with_commands(
        &mut self,
        check: &'static str,
        verdict: Verdict,
        message: impl ToString,
        commands: Vec<String>,
    ) {
        self.0.push(Finding { check, verdict, message: message.to_string(), commands });
    }

    /// Adds a finding with the verdict `Ok`, or with `on_error` if `result` is an error. Returns
    /// whether `result` was `Ok`.
    fn add_result(
        &mut self,
        check: &'static str,
        on_error: Verdict,
        result: Result<impl ToString>,
    ) -> bool {
        match &result {
            Ok(message) => self.add(check, Verdict::Ok, message.to_string()),
            Err(error) => self.add(check, on_error, error),
        }
        result.is_ok()
    }
}

/// `local_retention` is the broker's shortest retention, if the user has given it. An error means
/// that the config is too wrong to test anything.
pub async fn check(config: &Config, local_retention: Option<Span>) -> Result<Vec<Finding>> {
    let offload = config.offloads().then(|| config.offload()).transpose()?;
    let offload = offload.filter(|settings| settings.cluster.is_none());
    let mut report = Report::default();
    config.store().and(config.cluster_maintenance()).and(config.client()).and(config.keys())?;
    config.background_nice()?;
    report.add_result(
        "config",
        Verdict::Fail,
        check_listener_settings(config).await.map(|()| "its keys agree with each other"),
    );
    check_ports(config, &mut report).await;
    check_dedup_windows(config, &mut report);
    certificates::check(config, &mut report);
    blocking(|| secrets::check(config, &mut report));
    let topics = stores::check(config, &mut report).await?;
    let cluster_id = login::check(config, &topics, &mut report).await?;
    cluster::check(config, offload.as_ref(), cluster_id, &topics, &mut report).await;
    match &offload {
        Some(settings) => blocking(|| disks::check(settings, local_retention, &mut report)),
        None if config.cluster.is_some() => {}
        None => report.add(
            "log dir",
            Verdict::Warn,
            "none was checked; for a sidecar, give --log-dir or offload.log_dirs",
        ),
    }
    Ok(report.0)
}

async fn check_listener_settings(config: &Config) -> Result<()> {
    config.limits().and(config.reads())?;
    let defaults = config.embedded().topic_defaults;
    LogConfig::parse(defaults.iter().map(|(key, value)| (key.as_str(), value.as_str())))
        .map_err(|error| error.at("embedded.topic_defaults"))?;
    let address = config.listen().resolve().await?;
    let proxy = proxy_settings(config, address).await?;
    ListenerAccess::open(config, address, proxy.as_ref()).map(drop)
}

/// A port in use is only a warning, because the service that is being checked may be running.
async fn check_ports(config: &Config, report: &mut Report) {
    for address in config.serve.listen.iter().chain(&config.admin.listen) {
        let Ok(address) = address.resolve().await else { continue };
        // Bound without listening, so that nobody can connect.
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
        if let Err(cause) =
            socket.and_then(|it| it.set_reuseaddr(true).and_then(|()| it.bind(address)))
        {
            report.add("ports", Verdict::Warn, format_args!("cannot listen on {address}: {cause}"));
        }
    }
}

fn check_dedup_windows(config: &Config, report: &mut Report) {
    let show = |span: Option<Span>| span.map_or("forever".to_owned(), |span| span.to_string());
    for DedupWindow { pattern, window, retention } in config.dedup_windows() {
        let summary = format!(
            "{pattern}: consumers remember events for {}, and a replay can reach back {}",
            show(window),
            show(retention)
        );
        if window.is_none_or(|window| retention.is_some_and(|retention| retention.0 <= window.0)) {
            report.add("dedup window", Verdict::Ok, summary);
        } else {
            let message = format!(
                "{summary}, so it would apply some twice; raise dedup_window, or lower retention"
            );
            report.add("dedup window", Verdict::Fail, message);
        }
    }
}

//! `frostline check`: tries what the config's roles will need, and leaves nothing behind.

mod cluster;
mod disks;
mod secrets;
mod stores;

use std::path::PathBuf;

use serde::Serialize;
use tokio::net::TcpSocket;

use super::{count, say, say_json};
use crate::config::{Config, Span};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::blocking;
use crate::wire::Address;

#[derive(clap::Args)]
pub struct Arguments {
    /// One of the broker's log.dirs; repeat it for each
    #[arg(long = "log-dir", value_name = "DIR")]
    log_dirs: Vec<PathBuf>,
    /// Brokers that a proxy is to stand in front of, separated by commas
    #[arg(long, value_name = "ADDR", value_delimiter = ',')]
    upstream: Vec<Address>,
    /// The broker's shortest retention, now or planned [default: as its files show]
    #[arg(long, value_name = "DURATION")]
    local_retention: Option<Span>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    message: String,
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

impl Arguments {
    pub async fn run(self, mut config: Config) -> Result<()> {
        if !self.log_dirs.is_empty() {
            config.offload.log_dirs = self.log_dirs;
        }
        if !self.upstream.is_empty() {
            config.serve.upstream = self.upstream;
        }
        let offload =
            (!config.offload.log_dirs.is_empty()).then(|| config.offload()).transpose()?;
        let mut report = Report::default();
        config.store().and(config.maintain()).and(config.keys())?;
        report.judge(
            "config",
            Verdict::Fail,
            listener(&config).await.map(|()| "its keys agree with each other"),
        );
        ports(&config, &mut report).await;
        dedup_windows(&config, &mut report);
        secrets::check(&config, &mut report);
        let topics = stores::check(&config, &mut report).await?;
        cluster::check(&config, offload.as_ref(), &topics, &mut report).await;
        match &offload {
            Some(settings) => {
                blocking(|| disks::check(settings, self.local_retention, &mut report))
            }
            None => report.note(
                "log dir",
                Verdict::Warn,
                "none was checked; for a sidecar, give --log-dir or offload.log_dirs",
            ),
        }
        if self.json {
            say_json(&report.0)?;
        }
        for Finding { check, verdict, message } in report.0.iter().filter(|_| !self.json) {
            say(format_args!(
                "{:4}  {check:18}  {message}",
                ["ok", "warn", "FAIL"][*verdict as usize]
            ))?;
        }
        match report.0.iter().filter(|finding| finding.verdict == Verdict::Fail).count() {
            0 => Ok(()),
            failed => Err(Error::new(
                ErrorKind::Refused,
                format_args!("{} failed", count(failed as u64, "check")),
            )),
        }
    }
}

async fn listener(config: &Config) -> Result<()> {
    config.limits().and(config.reads()).and(config.tls())?;
    let defaults = config.embedded().topic_defaults;
    crate::LogConfig::parse(defaults.iter().map(|(key, value)| (key.as_str(), value.as_str())))
        .map_err(|error| error.at("embedded.topic_defaults"))?;
    let address = config.listen().resolve().await?;
    if super::serve::relay_at(config, address).await?.is_none() {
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

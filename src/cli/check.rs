//! `frostline check`

use std::path::PathBuf;

use super::ClusterFlag;
use super::output::{Column, print_json, print_line, printable, table};
use crate::app::check::{Finding, Verdict, check};
use crate::base::words::count;
use crate::base::{Error, Result};
use crate::config::{Config, Span};
use crate::protocol::Address;

#[derive(clap::Args)]
pub struct Arguments {
    /// One of the broker's log.dirs; repeat it for each
    #[arg(long = "log-dir", value_name = "DIR")]
    log_dirs: Vec<PathBuf>,
    /// Brokers that a proxy is to stand in front of, separated by commas
    #[arg(long, value_name = "ADDR", value_delimiter = ',')]
    upstream: Vec<Address>,
    #[command(flatten)]
    login: ClusterFlag,
    /// The broker's shortest retention, now or planned [default: as its files show]
    #[arg(long, value_name = "DURATION")]
    local_retention: Option<Span>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

impl Arguments {
    pub async fn run(self, mut config: Config) -> Result<()> {
        if !self.log_dirs.is_empty() {
            config.offload.log_dirs = self.log_dirs;
        }
        if !self.upstream.is_empty() {
            config.serve.upstream = self.upstream;
        }
        config.set_bootstrap(self.login.cluster);
        let findings = check(&config, self.local_retention).await?;
        if self.json { print_json(&findings) } else { print(&findings) }?;
        match findings.iter().filter(|finding| finding.verdict == Verdict::Fail).count() {
            0 => Ok(()),
            failed => Err(Error::refused(format_args!("{} failed", count(failed as u64, "check")))),
        }
    }
}

fn print(findings: &[Finding]) -> Result<()> {
    let rows = findings.iter().map(|Finding { check, verdict, message, .. }| {
        let verdict = match verdict {
            Verdict::Ok => "ok",
            Verdict::Warn => "warn",
            Verdict::Fail => "FAIL",
        };
        [verdict, check, message]
    });
    table([Column::Left(4), Column::Left(18), Column::Left(0)], rows)
        .iter()
        .try_for_each(print_line)?;
    let commands = Vec::from_iter(findings.iter().flat_map(|finding| &finding.commands));
    if !commands.is_empty() {
        print_line(
            "\nRun these as an administrator, adding --command-config with your own login:\n",
        )?;
    }
    commands.into_iter().try_for_each(|command| print_line(printable(command.as_bytes())))
}

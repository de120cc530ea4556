//! `frostline offload`

use std::path::PathBuf;
use std::time::Duration;

use tokio::time::Instant;

use super::output::{fail_if_any, print_line, progress_bar};
use crate::app::OffloadProcess;
use crate::base::words::count;
use crate::base::{Error, Result};
use crate::config::{Config, Size, Span};
use crate::offload::{Offloader, Settings};
use crate::protocol::Address;

#[derive(clap::Args)]
pub struct Arguments {
    /// One of the broker's log.dirs, or a glob for them; may be repeated
    #[arg(long = "log-dir", value_name = "DIR")]
    log_dirs: Vec<PathBuf>,
    /// Without a log dir, fetch from these brokers; the login is under [cluster] in the config
    #[arg(long, value_name = "ADDR", value_delimiter = ',', conflicts_with_all = ["log_dirs", "assume_committed"])]
    cluster: Vec<Address>,
    /// Only topics that match this glob; may be repeated
    #[arg(long = "topic", value_name = "GLOB", allow_hyphen_values = true)]
    topics: Vec<String>,
    /// Catch up without standing by for other offloaders, then exit
    #[arg(long)]
    once: bool,
    /// Include the committed part of each active segment now
    #[arg(long)]
    tail: bool,
    /// Take every record as committed; for copied directories that have no checkpoint
    #[arg(long)]
    assume_committed: bool,
    /// How long a committed record may wait for its segment to fill [default: 10m]
    #[arg(long, value_name = "DURATION")]
    max_lag: Option<Span>,
}

impl Arguments {
    pub async fn run(self, mut config: Config) -> Result<()> {
        let Self { log_dirs, cluster, topics, once, tail, assume_committed, max_lag } = self;
        if !log_dirs.is_empty() {
            config.offload.log_dirs = log_dirs;
        }
        config.offload.from_cluster |=
            !cluster.is_empty() || (config.cluster.is_some() && !config.offloads());
        config.set_bootstrap(cluster);
        if !topics.is_empty() {
            config.offload.topics = Some(topics.try_into()?);
        }
        config.offload.max_lag = max_lag.or(config.offload.max_lag);
        let settings = Settings { once, tail, assume_committed, ..config.offload()? };
        let started = Instant::now();
        let process = OffloadProcess::open(&config, settings).await?;
        if !once {
            tracing::info!(store = %config.store()?, "offloading");
            return process.run().await;
        }
        tokio::select! {
            result = process.run() => result?,
            () = draw_progress(&process.offloader) => {}
        }
        let done = process.offloader.progress();
        print_line(format_args!(
            "Uploaded {} ({}) from {} in {:.1} s.",
            count(done.segments, "segment"),
            Size(done.bytes),
            count(done.partitions, "partition"),
            started.elapsed().as_secs_f64(),
        ))?;
        if process.stop.is_cancelled() {
            return Err(Error::unavailable("stopped early; run it again to carry on"));
        }
        fail_if_any(done.problems)
    }
}

async fn draw_progress(offloader: &Offloader) {
    let bar = progress_bar("{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left");
    let mut total = 0;
    loop {
        let now = offloader.progress();
        // The backlog is an estimate that lags behind the uploads, so its peak is used as the
        // total.
        total = now.backlog.values().sum::<u64>().max(now.read_bytes).max(total);
        bar.set_length(total);
        bar.set_position(now.read_bytes);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

//! What the long-running commands share: signals, limits and the admin address.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::FutureExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::admin::Board;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::groups::{Offsets, Table};
use crate::relay::committed_offsets;
use crate::runtime::{blocking, lock};
use crate::wire::bind;

/// A cluster that needs a login refuses every time, and logs it.
const AFTER_REFUSAL: Duration = Duration::from_secs(600);

/// Returns the board, whose `stop` SIGTERM or SIGINT cancels.
pub async fn become_service(config: &Config) -> Result<Arc<Board>> {
    // Connections and pins each take a descriptor, and the usual soft limit is only 1,024.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    // With a handler in place, a write past `ulimit -f` is an error and not the end of the process.
    drop(
        signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))
            .map_err(Error::unavailable)?,
    );
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::unavailable)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::unavailable)?;
    let board = Board::new(CancellationToken::new(), config.admin.partition_metrics);
    if let Some(address) = &config.admin.listen {
        let listener = bind(address.resolve().await?)?;
        let address = listener.local_addr().map_err(Error::unavailable)?;
        crate::admin::start(listener, board.clone())?;
        tracing::info!(%address, "serving metrics and the status page");
    }
    let guard = board.stop.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        tracing::info!("stopping");
        drop(guard);
    });
    Ok(board)
}

/// The consumer groups in the data directory, and those of the upstream cluster.
pub struct KnownGroups {
    dir: std::path::PathBuf,
    upstream: Option<crate::relay::Settings>,
    /// The cluster's last answer, which stands while it gives none, and when it last failed.
    last: Mutex<(Table, Option<Instant>)>,
}

impl KnownGroups {
    pub fn new(config: &Config) -> Result<Self> {
        Ok(Self {
            dir: config.data_dir().join("groups"),
            upstream: config.relay()?,
            last: Mutex::default(),
        })
    }

    pub fn in_dir(self, dir: std::path::PathBuf) -> Self {
        Self { dir, ..self }
    }

    pub async fn read(&self) -> Vec<Table> {
        let warn = |error: &Error| tracing::warn!(%error, "cannot read consumer groups' offsets");
        let own = blocking(|| Offsets::peek(&self.dir)).inspect_err(warn).unwrap_or_default();
        let rested = lock(&self.last).1.is_none_or(|failed_at| failed_at.elapsed() > AFTER_REFUSAL);
        if let Some(settings) = self.upstream.as_ref().filter(|_| rested) {
            match committed_offsets(settings)
                .await
                .map_err(|error| error.at("serve.upstream"))
                .inspect_err(warn)
            {
                Ok(table) => *lock(&self.last) = (table, None),
                Err(_) => lock(&self.last).1 = Some(Instant::now()),
            }
        }
        [own, lock(&self.last).0.clone()].into_iter().filter(|table| !table.is_empty()).collect()
    }

    pub fn show(self, board: &Board, config: &Config) -> Result<()> {
        let known = Arc::new(self);
        let source = move || {
            let known = known.clone();
            async move { known.read().await }.boxed()
        };
        config.policies().map(|policies| board.show_groups(Box::new(source), policies))
    }
}

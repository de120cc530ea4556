//! What every long-running process needs: signals, file limits and the admin address.

use std::sync::Arc;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::admin::AdminState;
use crate::base::{Error, Result};
use crate::config::Config;
use crate::protocol::bind;

/// As a shell reports an end by SIGINT.
const INTERRUPTED: i32 = 130;

/// Raises the open file limit, handles signals, and starts the admin address if there is one.
/// SIGTERM or SIGINT cancels the `stop` token of the returned state.
pub async fn start_service(config: &Config) -> Result<Arc<AdminState>> {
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
    let admin = AdminState::new(CancellationToken::new(), config.admin.partition_metrics);
    if let Some(address) = &config.admin.listen {
        let listener = bind(address.resolve().await?)?;
        let address = listener.local_addr().map_err(Error::unavailable)?;
        crate::admin::start(listener, admin.clone())?;
        tracing::info!(%address, "serving metrics and the status page");
    }
    let guard = admin.stop.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        tracing::info!("stopping");
        drop(guard);
        // Whoever presses Ctrl-C again does not want to wait, and a process may die at any instant.
        interrupt.recv().await;
        std::process::exit(INTERRUPTED);
    });
    Ok(admin)
}

//! Threads of lower priority, so that uploads, upkeep and downloads give way to the broker beside
//! them, and to this process's own live traffic.
//!
//! A thread cannot raise its priority again, so this work has a runtime of its own.

use std::sync::OnceLock;

use tokio::runtime::{Handle, Runtime};
use tokio_util::task::AbortOnDropHandle;

static BACKGROUND: OnceLock<Runtime> = OnceLock::new();

/// Starts the threads, with a niceness that is `nice` above the process's own.
#[cfg(feature = "cli")]
pub fn start_background_threads(
    mut builder: tokio::runtime::Builder,
    nice: u8,
) -> super::Result<()> {
    builder.thread_name("background").on_thread_start(move || {
        // On Linux this concerns one thread. A thread that another background thread has started
        // inherits its niceness, so the process's own is the base.
        let base = rustix::process::getpriority_process(Some(rustix::process::getpid()));
        let lowered = base
            .and_then(|base| rustix::process::setpriority_process(None, base + i32::from(nice)));
        if let Err(cause) = lowered {
            tracing::debug!(%cause, "a background thread keeps its priority");
        }
    });
    let runtime = builder.enable_all().build().map_err(super::Error::unavailable)?;
    BACKGROUND.get_or_init(|| runtime);
    Ok(())
}

/// Where to spawn background work. A program that uses the library keeps it on its own runtime.
pub fn background() -> Handle {
    BACKGROUND.get().map_or_else(Handle::current, |runtime| runtime.handle().clone())
}

/// Spawns `work` there. It stops when the handle is dropped.
pub fn in_background<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> AbortOnDropHandle<T> {
    AbortOnDropHandle::new(background().spawn(work))
}

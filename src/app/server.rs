//! Assembles a server from a config: the proxy if the config names brokers, and otherwise the
//! standalone server over the bucket or the embedded log.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::reload::ListenerAccess;
use super::{KnownGroups, open_archive_at, open_keys};
use crate::admin::AdminState;
use crate::archive::{Archive, ChunkCache};
use crate::base::{Error, ErrorKind, Result, System, blocking, in_background};
use crate::client;
use crate::config::Config;
use crate::embedded::Embedded;
use crate::protocol::{Acceptor, bind};
use crate::replay::Catalog;
use crate::serve::groups::Groups;
use crate::serve::proxy::{self, Proxy};
use crate::serve::standalone::StandaloneServer;
use crate::serve::tiered::TieredStorage;

/// Long enough for a sidecar that starts together with this server to create the archive.
const SIDECAR_START_TIMEOUT: Duration = Duration::from_secs(5);
const PURGE_INTERVAL: Duration = Duration::from_secs(30);

/// A listener whose settings are valid and whose port is bound, but which accepts no connections
/// yet.
pub struct BoundListener {
    listener: TcpListener,
    proxy: Option<proxy::Settings>,
    access: ListenerAccess,
    acceptor: Arc<Acceptor>,
}

impl BoundListener {
    pub async fn new(config: &Config) -> Result<Self> {
        let address = config.listen().resolve().await?;
        let proxy = proxy_settings(config, address).await?;
        let access = ListenerAccess::open(config, address, proxy.as_ref())?;
        let acceptor = Acceptor::new(config.limits()?, access.tls.clone());
        if config.serve.tls.is_none() && !address.ip().is_loopback() {
            tracing::warn!("without [serve.tls], records cross the network in clear");
        }
        Ok(Self { listener: bind(address)?, proxy, access, acceptor })
    }

    /// Opens the archive. Returns the listener's address, and the future that serves it until the
    /// process is told to stop.
    pub async fn start(
        self,
        config: &Config,
        admin: &AdminState,
        embedded: Option<Arc<Embedded>>,
    ) -> Result<(SocketAddr, BoxFuture<'static, Result<()>>)> {
        let Self { listener, proxy, access, acceptor } = self;
        let archive = open_for_serving(config, embedded.as_deref(), proxy.is_some()).await?;
        admin.register_archive(&archive);
        let purge = AbortOnDropHandle::new(tokio::spawn(purge_cache(archive.clone())));
        let catalog = Catalog::new(archive, open_keys(config)?, config.refresh_interval());
        let tiers = TieredStorage::new(catalog, config.reads()?, acceptor.fetch_memory.clone());
        admin.register_reader_problems(&tiers.problems);
        let users = access.users.clone();
        let reload =
            AbortOnDropHandle::new(tokio::spawn(access.keep_current(tiers.problems.clone())));
        let address = listener.local_addr().map_err(Error::unavailable)?;
        let stop = admin.stop.clone();
        let serve = match proxy {
            Some(settings) => {
                KnownGroups::new(config)?.register_with(admin, config)?;
                Proxy::new(settings, tiers, address).serve(acceptor, listener, stop).boxed()
            }
            None => {
                let (groups, scratch) = blocking(|| open_groups(config, admin))?;
                let policies = config.policies()?;
                let advertise = config.serve.advertise.clone();
                let has_live_traffic = embedded.is_some();
                let server =
                    StandaloneServer { tiers, policies, embedded, groups, users, advertise };
                let serve = async move {
                    let _scratch = scratch;
                    stop.run_until_cancelled(server.serve(acceptor, listener)).await;
                    Ok(())
                };
                // A server of history alone gives way as a whole. That also keeps each chunk on one
                // runtime, which saves a third of a replay's CPU time.
                if has_live_traffic {
                    serve.boxed()
                } else {
                    async { in_background(serve).await? }.boxed()
                }
            }
        };
        admin.set_serving();
        tracing::info!(%address, "listening");
        Ok((address, serve.inspect(move |_| drop((purge, reload))).boxed()))
    }
}

async fn open_for_serving(
    config: &Config,
    embedded: Option<&Embedded>,
    is_proxy: bool,
) -> Result<Archive> {
    let url = config.store()?;
    let cache = match config.data_dir {
        Some(_) => {
            blocking(|| ChunkCache::on_disk(&config.data_dir().join("cache"), config.cache_size()))?
        }
        None => ChunkCache::in_memory(config.cache_size()),
    };
    let archive = open_archive_at(url, config, cache)?;
    if let Some(embedded) = embedded {
        return Ok(archive.sharing_seen_objects_with(&embedded.archive));
    }
    match await_archive(&archive, config.offloads()).await {
        // Live traffic must not depend on the store.
        Err(error) if is_proxy && error.kind() == ErrorKind::Unavailable => {
            tracing::warn!(%error, "cannot read the archive yet");
        }
        other => other?,
    }
    Ok(archive)
}

/// Opens the consumer groups. Without a data directory, their offsets go to a temporary directory,
/// which the caller must keep.
fn open_groups(config: &Config, admin: &AdminState) -> Result<(Arc<Groups>, Option<TempDir>)> {
    let scratch = config
        .data_dir
        .is_none()
        .then(tempfile::tempdir)
        .transpose()
        .map_err(Error::unavailable)?;
    if scratch.is_some() {
        tracing::warn!(
            "without --data-dir, consumer groups lose their offsets when this process stops"
        );
    }
    let dir =
        scratch.as_ref().map_or(config.data_dir(), |dir| dir.path().to_owned()).join("groups");
    let groups = Groups::open(&dir, System::real())?;
    KnownGroups::new(config)?.in_dir(dir).register_with(admin, config)?;
    Ok((groups, scratch))
}

/// The proxy's settings, or `None` without an upstream. Fails if listening at `address` would
/// expose more than the config allows.
pub async fn proxy_settings(
    config: &Config,
    address: SocketAddr,
) -> Result<Option<proxy::Settings>> {
    let Some(settings) = config.proxy()? else { return Ok(None) };
    let exposure = config.exposure(address).await?;
    let settings = proxy::Settings { exposure, shutdown: config.shutdown(address), ..settings };
    if settings.exposure.requires_login {
        // The proxy repeats this check for each connection, in case no broker answers now.
        let greetings =
            settings.upstream.iter().map(|server| client::greet(&settings.network, server));
        if join_all(greetings).await.iter().flatten().any(|greeting| !greeting.needs_login) {
            return Err(Error::usage(proxy::ANONYMOUS_ACCESS_MESSAGE));
        }
    }
    Ok(Some(settings))
}

/// Waits briefly for the archive to exist, so that a mistyped prefix is an error and not an empty
/// archive. If this config has a sidecar, which will create the archive, it only warns. Fails if the
/// archive is encrypted, and the config lacks its key.
async fn await_archive(archive: &Archive, config_has_sidecar: bool) -> Result<()> {
    let deadline = Instant::now() + SIDECAR_START_TIMEOUT;
    while !archive.exists().await? {
        if config_has_sidecar {
            tracing::warn!("there is no archive here yet, until this config's sidecar has started");
            break;
        } else if Instant::now() >= deadline {
            return archive.require_seen();
        }
        sleep(SIDECAR_START_TIMEOUT / 20).await;
    }
    archive.require_master_key().await
}

async fn purge_cache(archive: Archive) {
    loop {
        archive.purge_cache().await;
        sleep(PURGE_INTERVAL).await;
    }
}

//! `frostline serve`

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{KnownGroups, become_service, open_keys, open_store};
use crate::admin::Board;
use crate::archive::{Archive, ChunkCache};
use crate::broker::Broker;
use crate::config::Config;
use crate::embedded::Embedded;
use crate::error::{Error, ErrorKind, Result};
use crate::groups::Groups;
use crate::relay::{self, Relay};
use crate::replay::Catalog;
use crate::runtime::{Ambient, blocking};
use crate::serve::tiered::Tiers;
use crate::wire::{Address, Authenticator, Gate, bind};

/// A sidecar that was started at the same moment has marked the prefix by then.
const SIDECAR_START: Duration = Duration::from_secs(5);
const PURGE_INTERVAL: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Arguments {
    /// Where clients connect [default: 127.0.0.1:9092]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Address>,
    /// The address that clients are told to use, if they reach this process by another
    #[arg(long, value_name = "ADDR")]
    advertise: Option<Address>,
    /// Brokers of the cluster to stand in front of, separated by commas
    #[arg(long, value_name = "ADDR", value_delimiter = ',')]
    upstream: Vec<Address>,
    /// With --upstream, fill in only topics that match this glob; may be repeated
    #[arg(long = "topic", value_name = "GLOB", allow_hyphen_values = true)]
    topics: Vec<String>,
}

impl Arguments {
    pub fn apply(self, config: &mut Config) -> Result<()> {
        config.serve.listen = self.listen.or(config.serve.listen.take());
        config.serve.advertise = self.advertise.or(config.serve.advertise.take());
        if !self.upstream.is_empty() {
            config.serve.upstream = self.upstream;
        }
        if !self.topics.is_empty() {
            config.serve.topics = Some(self.topics.try_into()?);
        }
        Ok(())
    }

    pub async fn run(self, mut config: Config) -> Result<()> {
        self.apply(&mut config)?;
        let board = become_service(&config).await?;
        board
            .stop
            .run_until_cancelled(listen(&config, &board, Bound::new(&config).await?, None).await?.1)
            .await
            .unwrap_or(Ok(()))
    }
}

/// A listener whose settings have passed and whose port is taken, but which accepts nobody yet.
pub struct Bound {
    listener: TcpListener,
    relay: Option<relay::Settings>,
    authenticator: Option<Authenticator>,
    gate: Arc<Gate>,
}

impl Bound {
    pub async fn new(config: &Config) -> Result<Self> {
        let address = config.listen().resolve().await?;
        let relay = relay_at(config, address).await?;
        let authenticator = if relay.is_none() { config.authenticator(address)? } else { None };
        let gate = Gate::new(config.limits()?, config.tls()?);
        if config.serve.tls.is_none() && !address.ip().is_loopback() {
            tracing::warn!("without [serve.tls], records cross the network in clear");
        }
        Ok(Self { listener: bind(address)?, relay, authenticator, gate })
    }
}

/// Returns the listener's address, and the future that serves it.
pub async fn listen(
    config: &Config,
    board: &Board,
    Bound { listener, relay, authenticator, gate }: Bound,
    embedded: Option<Arc<Embedded>>,
) -> Result<(SocketAddr, BoxFuture<'static, Result<()>>)> {
    let store = open_store(config.store()?, &config.storage()?)?;
    let cache = match config.data_dir {
        Some(_) => {
            blocking(|| ChunkCache::on_disk(&config.data_dir().join("cache"), config.cache_size()))?
        }
        None => ChunkCache::in_memory(config.cache_size()),
    };
    let mut archive = Archive::with_cache(store, Ambient::system(), cache);
    if let Some(embedded) = &embedded {
        archive = archive.remembering_with(&embedded.archive);
    } else {
        match await_archive(&archive, !config.offload.log_dirs.is_empty()).await {
            Ok(()) => {}
            // Live traffic must not depend on the store.
            Err(error) if relay.is_some() && error.kind() == ErrorKind::Unavailable => {
                tracing::warn!(%error, "cannot read the archive yet");
            }
            Err(error) => return Err(error),
        }
    }
    board.show_archive(&archive);
    let purge = AbortOnDropHandle::new(tokio::spawn(purge_cache(archive.clone())));
    let catalog = Catalog::new(archive, open_keys(config)?, config.refresh_interval());
    let tiers = Tiers::new(catalog, config.reads()?, gate.fetch_memory.clone());
    board.show_readers(&tiers.problems);
    let address = listener.local_addr().map_err(Error::unavailable)?;
    let serve = match relay {
        Some(settings) => {
            KnownGroups::new(config)?.show(board, config)?;
            Relay::new(settings, tiers, address).serve(gate, listener).boxed()
        }
        None => {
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
            let dir = scratch
                .as_ref()
                .map_or(config.data_dir(), |dir| dir.path().to_owned())
                .join("groups");
            let (groups, advertise) = (
                blocking(|| Groups::open(&dir, Ambient::system()))?,
                config.serve.advertise.clone(),
            );
            KnownGroups::new(config)?.in_dir(dir).show(board, config)?;
            let policies = config.policies()?;
            let broker = Broker { tiers, policies, embedded, groups, authenticator, advertise };
            let serve = async move {
                let _kept = scratch;
                broker.serve(gate, listener).await;
                Ok(())
            };
            serve.boxed()
        }
    };
    board.set_serving();
    tracing::info!(%address, "listening");
    Ok((address, serve.inspect(move |_| drop(purge)).boxed()))
}

/// The proxy's settings, if it has an upstream and may listen at `address`.
pub async fn relay_at(config: &Config, address: SocketAddr) -> Result<Option<relay::Settings>> {
    let Some(settings) = config.relay()? else { return Ok(None) };
    let settings = relay::Settings { exposure: config.exposure(address).await?, ..settings };
    if settings.exposure.requires_login {
        // Each connection is held to this too, in case no broker answers now.
        let greetings = settings.upstream.iter().map(|broker| relay::greet(&settings, broker));
        if join_all(greetings).await.iter().flatten().any(|greeting| !greeting.needs_login) {
            return Err(Error::usage(relay::NEEDS_CONSENT));
        }
    }
    Ok(Some(settings))
}

/// A mistyped prefix must not pass for an archive that has no topics yet.
async fn await_archive(archive: &Archive, config_has_sidecar: bool) -> Result<()> {
    let deadline = Instant::now() + SIDECAR_START;
    while !archive.exists().await? {
        if config_has_sidecar {
            tracing::warn!("there is no archive here yet, until this config's sidecar has started");
            break;
        } else if Instant::now() >= deadline {
            return archive.require_seen();
        }
        sleep(SIDECAR_START / 20).await;
    }
    Ok(())
}

async fn purge_cache(archive: Archive) {
    loop {
        archive.purge_cache().await;
        sleep(PURGE_INTERVAL).await;
    }
}

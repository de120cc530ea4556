//! `frostline run`

use std::net::SocketAddr;
use std::sync::Arc;

use futures::FutureExt;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::{SMALL_CACHE, become_service, maintain, open_archive, open_keys, serve};
use crate::admin::Board;
use crate::archive::store::StoreUrl;
use crate::config::Config;
use crate::embedded::Embedded;
use crate::error::{Error, Result};
use crate::globs::TopicFilter;
use crate::log::{OsDisk, lock_dir};
use crate::offload::{Offloader, Settings};
use crate::runtime::blocking;

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    #[command(flatten)]
    serve: serve::Arguments,
}

impl Arguments {
    pub async fn run(self, mut config: Config) -> Result<()> {
        self.serve.apply(&mut config)?;
        let board = become_service(&config).await?;
        Node::start(config, &board).await?.finish().await
    }
}

/// The roles that one process has taken on.
pub struct Node {
    pub embedded: Option<Arc<Embedded>>,
    pub address: Option<SocketAddr>,
    roles: JoinSet<Result<()>>,
    stop: CancellationToken,
    _lock: Option<std::fs::File>,
}

impl Node {
    pub async fn start(mut config: Config, board: &Board) -> Result<Self> {
        let stop = board.stop.clone();
        let (offloads, relays) =
            (!config.offload.log_dirs.is_empty(), !config.serve.upstream.is_empty());
        let _lock = (offloads || !relays).then(|| lock_dir(&config.data_dir())).transpose()?;
        let mut node = Self { embedded: None, address: None, roles: JoinSet::new(), stop, _lock };
        config.data_dir = Some(config.data_dir());
        if offloads {
            let archive = open_archive(&config, SMALL_CACHE)?;
            let offloader = Offloader::new(
                archive.clone(),
                open_keys(&config)?,
                Arc::new(OsDisk),
                config.offload()?,
            )?;
            board.show_offloader(&offloader);
            board.show_archive(&archive);
            let stop = node.stop.clone();
            node.roles.spawn(async move { offloader.run(stop).await });
        } else if !relays {
            node.embed(&mut config, board).await?;
        }
        if config.maintain.is_some() {
            let (maintainer, journal) = maintain::open(&config, false)?;
            node.spawn(async move { maintainer.run().await.map(|()| drop(journal)) });
        } else if config.policies()?.0.iter().any(|(_, policy)| {
            policy.retention != Default::default() || policy.compaction.is_some()
        }) {
            tracing::warn!(
                "retention and cleanup need a maintainer; add a [maintain] table, or run `frostline maintain`"
            );
        }
        if !offloads || relays || config.serve.listen.is_some() {
            let (address, serve) = serve::listen(&config, board, node.embedded.clone()).await?;
            node.address = Some(address);
            node.spawn(serve);
        }
        Ok(node)
    }

    fn spawn(&mut self, role: impl Future<Output = Result<()>> + Send + 'static) {
        self.roles.spawn(
            self.stop.clone().run_until_cancelled_owned(role).map(|ended| ended.unwrap_or(Ok(()))),
        );
    }

    async fn embed(&mut self, config: &mut Config, board: &Board) -> Result<()> {
        let (settings, default_store) =
            (config.embedded(), StoreUrl::File(config.data_dir().join("archive")));
        config.store.get_or_insert(default_store);
        config.offload.log_dirs = vec![settings.dir.clone()];
        let offload = config.offload()?;
        let offload = Settings {
            // This is the only copy of every topic, and DeleteRecords reaches both of its tiers.
            topics: TopicFilter {
                internal: true,
                rules: vec!["*-repartition".to_owned()].try_into()?,
                ..offload.topics
            },
            // There is no other replica to stand by for.
            takeover_after: Default::default(),
            ..offload
        };
        let archive = open_archive(config, SMALL_CACHE)?;
        let embedded = Embedded::open(settings, archive.clone()).await?;
        let (offloader, stop) = (
            Offloader::new(archive, open_keys(config)?, Arc::new(OsDisk), offload)?,
            self.stop.clone(),
        );
        board.show_offloader(&offloader);
        let [local, tiers, checked] = [(); 3].map(|()| embedded.clone());
        let sound = CancellationToken::new();
        let released = sound.clone();
        self.spawn(async move { local.tend_locally().map(Ok).await });
        self.spawn(async move { released.cancelled().then(|()| tiers.tend_tiers()).map(Ok).await });
        self.roles.spawn(async move {
            let Some(verdict) = stop.run_until_cancelled(checked.check_archive()).await else {
                return Ok(());
            };
            verdict.map(|()| sound.cancel())?;
            offloader.run(stop).await
        });
        self.embedded = Some(embedded);
        Ok(())
    }

    /// Waits for a stop. If one role fails, the others stop too.
    pub async fn finish(mut self) -> Result<()> {
        let mut result = Ok(());
        while let Some(ended) = self.roles.join_next().await {
            self.stop.cancel();
            result = result.and(ended.map_err(Error::unavailable).and_then(|role| role));
        }
        result.and(self.embedded.map_or(Ok(()), |embedded| blocking(|| embedded.close())))
    }
}

//! `frostline run`

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::{SMALL_CACHE, become_service, maintain, open_archive, open_keys, serve};
use crate::admin::Board;
use crate::archive::store::StoreUrl;
use crate::config::Config;
use crate::embedded::{self, Embedded};
use crate::error::{Error, IoContext, Result};
use crate::globs::TopicFilter;
use crate::log::{Disk, OsDisk, lock_dir};
use crate::offload::{Offloader, Settings};
use crate::runtime::blocking;

/// How long the embedded log's start and stop wait for the store.
const STORE_PATIENCE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    #[command(flatten)]
    serve: serve::Arguments,
    /// Let the embedded log start on a store that lacks its archive, and give up what it evicted
    #[arg(long)]
    archive_is_lost: bool,
}

impl Arguments {
    pub async fn run(self, mut config: Config) -> Result<()> {
        self.serve.apply(&mut config)?;
        let board = become_service(&config).await?;
        Node::start(config, &board, self.archive_is_lost).await?.finish().await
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
    pub async fn start(mut config: Config, board: &Board, archive_is_lost: bool) -> Result<Self> {
        let stop = board.stop.clone();
        let (offloads, relays) =
            (!config.offload.log_dirs.is_empty(), !config.serve.upstream.is_empty());
        let _lock = (offloads || !relays).then(|| lock_dir(&config.data_dir())).transpose()?;
        let mut node = Self { embedded: None, address: None, roles: JoinSet::new(), stop, _lock };
        config.data_dir = Some(config.data_dir());
        // First, so that a start which fails here has not taken a prefix from another log.
        let listens = !offloads || relays || config.serve.listen.is_some();
        let bound = if listens { Some(serve::Bound::new(&config).await?) } else { None };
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
            node.embed(&mut config, board, archive_is_lost).await?;
        }
        if node.embedded.is_some() {
            // It has started its own maintainer.
        } else if config.maintain.is_some() {
            let (maintainer, journal) = maintain::open(&config, config.maintain()?)?;
            node.spawn(async move { Arc::new(maintainer).run().await.map(|()| drop(journal)) });
        } else if config.policies()?.0.iter().any(|(_, policy)| {
            policy.retention != Default::default() || policy.compaction.is_some()
        }) {
            tracing::warn!(
                "retention and cleanup need a maintainer; add a [maintain] table, or run `frostline maintain`"
            );
        }
        if let Some(bound) = bound {
            let (address, serve) =
                serve::listen(&config, board, bound, node.embedded.clone()).await?;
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

    async fn embed(
        &mut self,
        config: &mut Config,
        board: &Board,
        archive_is_lost: bool,
    ) -> Result<()> {
        let settings = embedded::Settings { archive_is_lost, ..config.embedded() };
        if config.store.is_none() {
            let dir = config.data_dir().join("archive");
            OsDisk.create_dir(&dir).doing("create", &dir)?;
            config.store = Some(StoreUrl::File(dir));
        }
        config.offload.log_dirs = vec![settings.dir.clone()];
        let offload = config.offload()?;
        if config.offload.topics.is_some() || !config.offload.exclude_topics.is_empty() {
            return Err(Error::usage(
                "the embedded log archives every topic; remove offload.topics and offload.exclude_topics",
            ));
        }
        let upkeep = match config.maintain {
            Some(_) => config.maintain()?,
            // It is the only writer, so what it lets go of need not wait for others' uploads.
            None => crate::maintain::Settings {
                interval: Duration::from_secs(30),
                delete_grace: Duration::from_secs(60),
                ..config.maintain()?
            },
        };
        let archive = open_archive(config, SMALL_CACHE)?;
        let embedded = Embedded::open(settings, archive.clone()).await?;
        let offload = Settings {
            // This is the only copy of every topic, and DeleteRecords reaches both of its tiers.
            topics: TopicFilter {
                internal: true,
                rules: vec!["*-repartition".to_owned()].try_into()?,
                ..offload.topics
            },
            only_writer: Some(embedded.writer()),
            ..offload
        };
        let offloader = Offloader::new(archive, open_keys(config)?, Arc::new(OsDisk), offload)?;
        board.show_offloader(&offloader);
        let (maintainer, journal) = maintain::open(config, upkeep)?;
        // A wrong store is refused before any client can write, unless it is slow to answer.
        let claimer = embedded.clone();
        let claim = async move { claimer.claim_archive().await }.boxed().shared();
        timeout(STORE_PATIENCE, claim.clone()).await.unwrap_or(Ok(()))?;

        let (local, log, stop) = (embedded.clone(), embedded.clone(), self.stop.clone());
        self.spawn(async move { local.tend_locally().map(Ok).await });
        self.roles.spawn(async move {
            let _journal = journal;
            let Some(claimed) = stop.run_until_cancelled(claim).await else { return Ok(()) };
            claimed?;
            let maintain = AbortOnDropHandle::new(tokio::spawn(Arc::new(maintainer).run()));
            let tiers = log.clone();
            let tier =
                AbortOnDropHandle::new(tokio::spawn(async move { tiers.tend_tiers().await }));
            let lost = tokio::select! {
                result = offloader.run(stop.clone()) => return result,
                ended = maintain => return ended.map_err(Error::unavailable)?,
                ended = tier => return ended.map_err(Error::unavailable),
                lost = log.lose_archive() => lost,
            };
            tracing::error!("{lost}");
            offloader.note_trouble(&lost);
            stop.cancelled().await;
            Err(lost)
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
        let Some(embedded) = self.embedded else { return result };
        let closed = blocking(|| embedded.close());
        let _ = timeout(STORE_PATIENCE, embedded.release_archive()).await;
        result.and(closed)
    }
}

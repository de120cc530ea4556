//! Runs every role that a config asks for in one process, and stops them together.

use std::fs::File;
use std::net::SocketAddr;
use std::sync::Arc;

use futures::FutureExt;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::roles::start_maintainer;
use super::server::BoundListener;
use super::{SMALL_CACHE, embedded_roles, open_archive, open_offloader};
use crate::admin::AdminState;
use crate::base::{Error, Result, blocking, lock_dir};
use crate::cleanup::Policy;
use crate::config::Config;
use crate::embedded::Embedded;

/// Tasks that end together. If one fails, the others are stopped.
pub(super) struct Roles {
    tasks: JoinSet<Result<()>>,
    pub stop: CancellationToken,
}

impl Roles {
    /// Spawns a role that watches `stop` itself, because it has work to finish first.
    pub fn spawn(&mut self, role: impl Future<Output = Result<()>> + Send + 'static) {
        self.tasks.spawn(role);
    }

    /// Spawns a role that is safe to drop at any instant, and drops it at `stop`.
    pub fn spawn_until_stop(&mut self, role: impl Future<Output = Result<()>> + Send + 'static) {
        let role = self.stop.clone().run_until_cancelled_owned(role);
        self.spawn(role.map(|ended| ended.unwrap_or(Ok(()))));
    }

    /// Waits for every role, and returns the first failure.
    async fn join(mut self) -> Result<()> {
        let mut result = Ok(());
        while let Some(ended) = self.tasks.join_next().await {
            self.stop.cancel();
            result = result.and(ended.map_err(Error::from).flatten());
        }
        result
    }
}

/// The running roles of one `frostline run` process.
pub struct Node {
    pub embedded: Option<Arc<Embedded>>,
    /// Where clients connect, if it has a listener.
    pub address: Option<SocketAddr>,
    roles: Roles,
    _data_dir_lock: Option<File>,
}

impl Node {
    /// A config with neither log dirs nor upstream brokers gets the embedded log.
    pub async fn start(
        mut config: Config,
        admin: &AdminState,
        archive_is_lost: bool,
    ) -> Result<Self> {
        let offloads = config.offloads();
        let is_proxy = !config.serve.upstream.is_empty();
        let is_embedded = !offloads && !is_proxy;
        if is_embedded && config.cluster.is_some() {
            return Err(Error::usage(
                "without offload.log_dirs or serve.upstream, `run` starts the embedded log, which \
                 has no use for [cluster]; to archive that cluster, set offload.from_cluster = true, \
                 and for a maintainer alone, run `frostline maintain`",
            ));
        }
        let lock = (offloads || is_embedded)
            .then(|| blocking(|| lock_dir(&config.data_dir())))
            .transpose()?;
        config.data_dir = Some(config.data_dir());
        // Bind the port first. If that fails, this process has not yet taken the store's prefix
        // from another embedded log.
        let listens = is_embedded || is_proxy || config.serve.listen.is_some();
        let listener = if listens { Some(BoundListener::new(&config).await?) } else { None };

        let mut roles = Roles { tasks: JoinSet::new(), stop: admin.stop.clone() };
        let mut embedded = None;
        if is_embedded {
            embedded =
                Some(embedded_roles::start(&mut roles, &mut config, admin, archive_is_lost).await?);
        } else {
            if offloads {
                start_offloader(&mut roles, &config, admin)?;
            }
            start_maintainer_if_configured(&mut roles, &config, admin)?;
        }
        let mut address = None;
        if let Some(listener) = listener {
            let (bound_to, serve) = listener.start(&config, admin, embedded.clone()).await?;
            address = Some(bound_to);
            roles.spawn(serve);
        }
        Ok(Self { embedded, address, roles, _data_dir_lock: lock })
    }

    /// Waits until the process is told to stop, or a role fails.
    pub async fn finish(self) -> Result<()> {
        let result = self.roles.join().await;
        match self.embedded {
            Some(embedded) => result.and(embedded_roles::close(&embedded).await),
            None => result,
        }
    }
}

fn start_offloader(roles: &mut Roles, config: &Config, admin: &AdminState) -> Result<()> {
    let archive = open_archive(config, SMALL_CACHE)?;
    let offloader = open_offloader(config, &archive, config.offload()?)?;
    admin.register_offloader(&offloader);
    admin.register_archive(&archive);
    let stop = roles.stop.clone();
    roles.spawn(async move { offloader.run(stop).await });
    Ok(())
}

fn start_maintainer_if_configured(
    roles: &mut Roles,
    config: &Config,
    admin: &AdminState,
) -> Result<()> {
    let needs_maintainer = |policy: &Policy| {
        !policy.retention.or(policy.local_retention).is_unlimited() || policy.compaction.is_some()
    };
    if config.maintain.is_some() {
        roles.spawn_until_stop(start_maintainer(config, admin)?);
    } else if config.policies()?.0.iter().any(|(_, policy)| needs_maintainer(policy)) {
        tracing::warn!(
            "retention and cleanup need a maintainer; add a [maintain] table, or run `frostline maintain`"
        );
    }
    Ok(())
}

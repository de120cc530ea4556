//! Processes that have one role. `node` runs several in one.

use std::fs::File;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::server::BoundListener;
use super::{
    KnownGroups, SMALL_CACHE, lock_data_dir, missing_login_warning, open_archive,
    open_cluster_to_evict, open_maintainer, open_offloader, start_service,
};
use crate::admin::AdminState;
use crate::archive::Archive;
use crate::base::{ErrorKind, Result, in_background};
use crate::config::Config;
use crate::offload::{Offloader, Settings};

/// Serves Kafka clients until the process is told to stop.
pub async fn run_server(config: &Config) -> Result<()> {
    let admin = start_service(config).await?;
    let (_, serve) = BoundListener::new(config).await?.start(config, &admin, None).await?;
    serve.await
}

/// Maintains the bucket until the process is told to stop.
pub async fn run_maintainer(config: &Config) -> Result<()> {
    let admin = start_service(config).await?;
    let maintain = start_maintainer(config, &admin)?;
    KnownGroups::new(config)?.register_with(&admin, config)?;
    admin.set_serving();
    tracing::info!(store = %config.store()?, "maintaining");
    admin.stop.run_until_cancelled(maintain).await.unwrap_or(Ok(()))
}

/// Returns the future that maintains the bucket and, given a login, evicts and saves metadata.
pub(super) fn start_maintainer(
    config: &Config,
    admin: &AdminState,
) -> Result<impl Future<Output = Result<()>> + Send + use<>> {
    let (maintainer, journal) = open_maintainer(config, config.maintain()?)?;
    let cluster = open_cluster_to_evict(config, &maintainer.archive)?.map(Arc::new);
    missing_login_warning(config)?.inspect(|warning| tracing::warn!("{warning}"));
    admin.register_archive(&maintainer.archive);
    cluster.iter().for_each(|cluster| admin.register_cluster(cluster));
    Ok(async move {
        let _journal = journal;
        refuse_wrong_master_key(&maintainer.archive).await?;
        let with_login = async move {
            let Some(cluster) = cluster else { return Ok(()) };
            in_background(async move { cluster.run().await }).await?
        };
        let upkeep = async { in_background(Arc::new(maintainer).run()).await? };
        tokio::try_join!(upkeep, with_login).map(drop)
    })
}

/// Ends a role at its start if it lacks the archive's key. The role itself reports any other trouble
/// with the store, and waits for it to pass.
pub(super) async fn refuse_wrong_master_key(archive: &Archive) -> Result<()> {
    let checked = archive.require_master_key().await;
    checked.or_else(|error| if error.kind() == ErrorKind::Refused { Err(error) } else { Ok(()) })
}

/// An offloader that is ready to run, in a process of its own.
pub struct OffloadProcess {
    pub offloader: Offloader,
    /// Cancelled when the process is told to stop.
    pub stop: CancellationToken,
    _data_dir_lock: Option<File>,
}

impl OffloadProcess {
    pub async fn open(config: &Config, settings: Settings) -> Result<Self> {
        let archive = open_archive(config, SMALL_CACHE)?;
        let lock = lock_data_dir(&settings)?;
        let admin = start_service(config).await?;
        let offloader = open_offloader(config, &archive, settings)?;
        admin.register_offloader(&offloader);
        admin.register_archive(&archive);
        Ok(Self { offloader, stop: admin.stop.clone(), _data_dir_lock: lock })
    }

    pub async fn run(&self) -> Result<()> {
        self.offloader.run(self.stop.clone()).await
    }
}

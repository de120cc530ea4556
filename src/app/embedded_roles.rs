//! The embedded log, with the offloader and maintainer that tier it.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::node::Roles;
use super::roles::refuse_wrong_master_key;
use super::{SMALL_CACHE, open_archive, open_maintainer, open_offloader};
use crate::admin::AdminState;
use crate::base::globs::TopicFilter;
use crate::base::{Disk, Error, IoContext, OsDisk, Result, blocking, in_background};
use crate::config::Config;
use crate::embedded::{self, Embedded};
use crate::store::StoreUrl;
use crate::{maintain, offload};

/// How long the embedded log's start and stop wait for the store.
const STORE_TIMEOUT: Duration = Duration::from_secs(2);

/// Opens the embedded log and spawns its roles. Also sets the log dir in `config`, and the store if
/// it has none.
pub async fn start(
    roles: &mut Roles,
    config: &mut Config,
    admin: &AdminState,
    archive_is_lost: bool,
) -> Result<Arc<Embedded>> {
    let settings = embedded::Settings { archive_is_lost, ..config.embedded() };
    if config.store.is_none() {
        let dir = config.data_dir().join("archive");
        blocking(|| OsDisk.create_dir(&dir)).doing("create", &dir)?;
        config.store = Some(StoreUrl::File(dir));
    }
    config.offload.log_dirs = vec![settings.dir.clone()];
    let offload = offload_settings(config)?;
    let maintenance = maintain_settings(config)?;
    let archive = open_archive(config, SMALL_CACHE)?;
    let embedded = Embedded::open(settings, archive.clone()).await?;
    let offload = offload::Settings { only_writer: Some(embedded.writer()), ..offload };
    let offloader = open_offloader(config, &archive, offload)?;
    admin.register_offloader(&offloader);
    let (maintainer, journal) = open_maintainer(config, maintenance)?;

    // A wrong store or key is refused before any client can write, unless the store is slow to answer.
    let log = embedded.clone();
    let claim = async move {
        refuse_wrong_master_key(&log.archive).await?;
        log.claim_archive().await
    };
    let claim = claim.boxed().shared();
    timeout(STORE_TIMEOUT, claim.clone()).await.unwrap_or(Ok(()))?;

    let log = embedded.clone();
    roles.spawn_until_stop(async move { log.run_local_maintenance().map(Ok).await });
    let log = embedded.clone();
    let stop = roles.stop.clone();
    // Nothing writes to the bucket before this log has claimed the prefix, or after another log has
    // taken it.
    roles.spawn(async move {
        let _journal = journal;
        let Some(claimed) = stop.run_until_cancelled(claim).await else { return Ok(()) };
        claimed?;
        let maintain = in_background(Arc::new(maintainer).run());
        let tiering_log = log.clone();
        let tiering =
            AbortOnDropHandle::new(tokio::spawn(async move { tiering_log.run_tiering().await }));
        let lost = tokio::select! {
            result = offloader.run(stop.clone()) => return result,
            ended = maintain => return ended?,
            ended = tiering => return ended.map_err(Error::from),
            lost = log.wait_until_prefix_lost() => lost,
        };
        tracing::error!("{lost}");
        offloader.show_error_in_status(&lost);
        stop.cancelled().await;
        Err(lost)
    });
    Ok(embedded)
}

pub async fn close(embedded: &Embedded) -> Result<()> {
    let closed = blocking(|| embedded.close());
    let _ = timeout(STORE_TIMEOUT, embedded.release_archive()).await;
    closed
}

fn offload_settings(config: &Config) -> Result<offload::Settings> {
    let settings = config.offload()?;
    if config.offload.topics.is_some() || !config.offload.exclude_topics.is_empty() {
        return Err(Error::usage(
            "the embedded log archives every topic; remove offload.topics and offload.exclude_topics",
        ));
    }
    // Internal and repartition topics are archived too. This log is their only copy, and
    // DeleteRecords reaches both of its tiers.
    let rules = vec!["*-repartition".to_owned()].try_into()?;
    let topics = TopicFilter { internal: true, rules, ..settings.topics };
    Ok(offload::Settings { topics, ..settings })
}

fn maintain_settings(config: &Config) -> Result<maintain::Settings> {
    let settings = config.maintain()?;
    if !config.evicting_rules()?.is_empty() {
        return Err(Error::usage(
            "local_retention is for a cluster's brokers; give the embedded log local.retention.ms \
             under [embedded.topic_defaults]",
        ));
    }
    if config.maintain.is_some() {
        return Ok(settings);
    }
    // The log is the prefix's only writer, so collection need not allow for other processes'
    // uploads.
    Ok(maintain::Settings {
        interval: Duration::from_secs(30),
        delete_grace: Duration::from_secs(60),
        ..settings
    })
}

//! Opens what an adoption needs.

use std::sync::Arc;

use super::{SMALL_CACHE, open_archive, open_keys};
use crate::archive::{UploadSettings, Uploads};
use crate::base::{Error, OsDisk, Result, blocking};
use crate::config::Config;
use crate::embedded;
use crate::restore::adopt::{AdoptionPlan, Settings};

pub async fn plan_adoption(config: &Config, settings: Settings) -> Result<AdoptionPlan> {
    let archive = open_archive(config, SMALL_CACHE)?;
    // A missing key must show before the old cluster is fenced.
    archive.require_master_key().await?;
    let plan = AdoptionPlan::new(archive, open_keys(config)?, settings).await?;
    // An embedded log has its own way of owning a prefix, which the fence does not cover.
    if plan.archived.iter().any(|it| it.cluster_id.as_deref() == Some(embedded::CLUSTER_ID)) {
        return Err(Error::refused("a cluster cannot adopt an embedded log's archive")
            .remedy("copy it with `frostline restore --cluster ADDR`"));
    }
    Ok(plan)
}

pub async fn fence(plan: &AdoptionPlan) -> Result<()> {
    // The journal stays empty, since markers never need a multipart upload.
    let journal = blocking(tempfile::tempdir).map_err(Error::unavailable)?;
    let settings = UploadSettings::default();
    let open = || {
        Uploads::open(plan.archive.clone(), &settings, Arc::new(OsDisk), journal.path().to_owned())
    };
    plan.fence(&blocking(open)?).await
}

//! When a worker makes a mirror, and how long it goes on without one that keeps failing.

use std::time::Duration;

use tokio::time::Instant;

use super::Worker;
use crate::archive::Manifest;
use crate::error::{Error, ErrorKind, Result};
use crate::offload::mirror;
use crate::offload::plan::View;

/// After this many mirrors in a row have failed, uploads go on without one for a while.
const MIRROR_ATTEMPTS: u32 = 3;
const MIRROR_PAUSE: Duration = Duration::from_secs(600);

impl Worker {
    pub(super) fn compacts(&self, manifest: &Manifest) -> bool {
        manifest.is_compacted_under(&self.context.settings.policies.of(&self.replica.id.topic))
    }

    pub(super) async fn mirror(&mut self, view: &View) -> Result<()> {
        let (manifest, context) = (self.refresh().await?, self.context.clone());
        let slot = context.slots.acquire().await;
        let staged = mirror::stage(&context, &self.replica, view, &self.partition, &manifest).await;
        drop(slot);
        self.met_holes = false;
        let failure = match staged {
            Ok(change) => {
                self.pending.push(change);
                if self.commit().await? {
                    self.mirror_failures = 0;
                    return Ok(());
                }
                Error::unavailable("the archive changed meanwhile")
            }
            Err(error) if matches!(error.kind(), ErrorKind::Refused | ErrorKind::Damaged) => error,
            Err(error) => return Err(error),
        };
        self.mirror_failures += 1;
        if self.mirror_failures >= MIRROR_ATTEMPTS || failure.kind() != ErrorKind::Unavailable {
            (self.mirror_failures, self.may_mirror_at) = (0, Instant::now() + MIRROR_PAUSE);
            let error = failure.at(format_args!(
                "{}: cannot mirror the broker's cleaned log, so a deleted key may show until a sidecar can",
                self.replica.id
            ));
            tracing::error!("{error}");
            context.report(error);
        }
        Ok(())
    }
}

//! Lets one sidecar upload while the others stand by, and take over if it stalls. This only saves
//! work: conditional writes keep any race safe.

use std::time::Duration;

use tokio::time::Instant;

use super::{AfterRound, Uploader};
use crate::archive::{Change, Manifest};
use crate::base::Result;
use crate::format::Offset;

/// The takeover timer. It runs while this sidecar has records to upload and is not the writer.
#[derive(Debug, Default)]
pub struct Standby(Option<WatchedWriter>);

#[derive(Debug)]
struct WatchedWriter {
    name: String,
    /// The archive's end when the timer started.
    next_offset: Offset,
    deadline: Instant,
}

impl Standby {
    /// When to take over. Any progress, and any new writer, starts the wait again.
    fn deadline(&mut self, manifest: &Manifest, now: Instant, timeout: Duration) -> Instant {
        self.0.take_if(|watched| {
            watched.name != manifest.writer || watched.next_offset != manifest.next_offset
        });
        let watched = self.0.get_or_insert_with(|| WatchedWriter {
            name: manifest.writer.clone(),
            next_offset: manifest.next_offset,
            deadline: now + timeout,
        });
        watched.deadline
    }

    /// Stops the timer, because nothing is due.
    pub fn reset(&mut self) {
        self.0 = None;
    }
}

impl Uploader {
    /// Waits for the writer to make progress, and claims the manifest once the deadline has passed.
    pub(super) async fn stand_by(&mut self, manifest: &Manifest) -> Result<AfterRound> {
        // A manifest that a trim created has no writer to wait for.
        let timeout = self.context.settings.takeover_after * u32::from(!manifest.writer.is_empty());
        let timeout = timeout + self.context.archive.system.jitter(timeout / 4);
        let left = self.standby.deadline(manifest, Instant::now(), timeout) - Instant::now();
        if !left.is_zero() {
            return Ok(AfterRound::StandBy(left.min(self.poll_interval())));
        }
        tracing::info!(partition = %self.replica.id, from = manifest.writer, "taking over");
        // Claimed before uploading, so that the other standbys start their wait again.
        self.queued
            .push(Change::Claim { from: manifest.writer.clone(), to: self.writer_name.clone() });
        self.commit().await.map(|_| AfterRound::Continue)
    }
}

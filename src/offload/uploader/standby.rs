//! Which sidecar uploads. This only saves work: conditional writes keep any race safe.

use std::time::Duration;

use tokio::time::Instant;

use crate::archive::Manifest;
use crate::format::Offset;

/// Watches another sidecar while this one has records that are due.
#[derive(Debug, Default)]
pub struct Standby(Option<(String, Offset, Instant)>);

impl Standby {
    /// When to take over. Any progress, and any new writer, starts the wait again.
    pub fn deadline(&mut self, manifest: &Manifest, now: Instant, patience: Duration) -> Instant {
        let (writer, end) = (&manifest.writer, manifest.next_offset);
        self.0.take_if(|watched| (&watched.0, watched.1) != (writer, end));
        self.0.get_or_insert_with(|| (writer.clone(), end, now + patience)).2
    }

    pub fn relax(&mut self) {
        self.0 = None;
    }
}

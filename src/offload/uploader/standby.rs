//! Lets one offloader upload a partition while the others stand by, and take over if it stalls.
//! This only saves work: conditional writes keep any race safe.

use std::time::Duration;

use tokio::time::Instant;

use super::{AfterRound, Uploader};
use crate::archive::{Change, Manifest, reads_cluster};
use crate::base::Result;
use crate::format::Offset;
use crate::offload::cluster::PeerState;
use crate::offload::plan::{NextAction, View};

/// A partition is not handed back to an offloader that stalled, for this many times `takeover_after`.
const DISTRUST_FACTOR: u32 = 10;

#[derive(Debug, Default)]
pub struct Standby {
    /// The takeover timer. It runs while records are due that another offloader should upload.
    watched: Option<WatchedWriter>,
    /// The writer that this one last took over from, and when.
    stalled: Option<(String, Instant)>,
}

#[derive(Debug)]
struct WatchedWriter {
    name: String,
    /// The first offset that was due when the timer started.
    due_from: Offset,
    deadline: Instant,
}

impl Standby {
    /// The time until the takeover. Any progress, and any new writer, starts the wait again.
    fn time_left(&mut self, name: &str, due_from: Offset, timeout: Duration) -> Duration {
        let now = Instant::now();
        self.watched.take_if(|watched| watched.name != name || watched.due_from != due_from);
        let watched = self.watched.get_or_insert_with(|| WatchedWriter {
            name: name.to_owned(),
            due_from,
            deadline: now + timeout,
        });
        watched.deadline - now
    }

    /// Stops the timer.
    pub fn reset(&mut self) {
        self.watched = None;
    }
}

impl Uploader {
    fn time_left(&mut self, name: &str, due_from: Offset) -> Duration {
        // A manifest that a trim created has no writer to wait for.
        let timeout = self.context.settings.takeover_after * u32::from(!name.is_empty());
        let timeout = timeout + self.context.archive.system.jitter(timeout / 4);
        self.standby.time_left(name, due_from, timeout)
    }

    /// Waits for the writer to archive `due_from`, and claims the manifest once it has stalled.
    pub(super) async fn stand_by(
        &mut self,
        manifest: &Manifest,
        due_from: Offset,
    ) -> Result<AfterRound> {
        let writer = &manifest.writer;
        let mut left = self.time_left(writer, due_from);
        match &self.context.clone().peers {
            _ if !reads_cluster(writer) => {}
            // A sidecar costs the broker nothing, so it comes first if its replica has the records.
            None if matches!(self.next_action(manifest), NextAction::Upload { .. }) => {
                left = Duration::ZERO
            }
            None => {}
            Some(peers) => match peers.state_of(writer, self.read_at).await {
                PeerState::Left => left = Duration::ZERO,
                PeerState::Working => {
                    self.standby.reset();
                    left = self.time_left(writer, due_from);
                }
                PeerState::Unknown => {}
            },
        }
        if !left.is_zero() {
            return Ok(AfterRound::StandBy(left.min(self.poll_interval())));
        }
        tracing::info!(partition = %self.replica.id(), from = writer, "taking over");
        self.standby.stalled = Some((writer.clone(), Instant::now()));
        // Claimed before uploading, so that the other standbys start their wait again.
        self.queued.push(Change::Claim { from: writer.clone(), to: self.writer_name.clone() });
        self.commit().await.map(|_| AfterRound::Continue)
    }

    /// For records below the archive's end, if this is not the writer. Each sidecar uploads what its
    /// own replica has. A cluster's offloaders all have the same, so all but one wait.
    pub(super) async fn leave_to_peer(
        &mut self,
        manifest: &Manifest,
        due_from: Offset,
    ) -> Result<Option<AfterRound>> {
        let context = self.context.clone();
        let Some(peers) = &context.peers else { return Ok(None) };
        if reads_cluster(&manifest.writer) {
            return self.stand_by(manifest, due_from).await.map(Some);
        }
        let settling_time = peers.settling_time();
        if !settling_time.is_zero() {
            return Ok(Some(AfterRound::StandBy(settling_time)));
        }
        let Some(assignee) = peers.other_assignee(self.replica.id()).await else { return Ok(None) };
        if peers.state_of(&assignee, self.read_at).await == PeerState::Working {
            self.standby.reset();
        }
        let left = self.time_left(&assignee, due_from);
        Ok((!left.is_zero()).then(|| AfterRound::StandBy(left.min(self.poll_interval()))))
    }

    /// Passes the partition to the offloader that it is assigned to, in the commit of this writer's
    /// uploads. So no upload is under way, and none is made twice.
    pub(super) async fn queue_handover(&mut self, view: &View, manifest: &Manifest) {
        let context = self.context.clone();
        let Some(peers) = context.peers.as_ref().filter(|_| !context.settings.once) else { return };
        // Another offloader could not vouch for the tombstones in the middle of a first copy.
        let is_copying = view.safe_read_time.is_some()
            && matches!(self.next_action(manifest), NextAction::Upload { .. });
        if self.queued.is_empty() || self.must_mirror || is_copying {
            return;
        }
        let distrust = context.settings.takeover_after.saturating_mul(DISTRUST_FACTOR);
        let stalled = self.standby.stalled.as_ref().filter(|(_, at)| at.elapsed() < distrust);
        let assignee = peers.other_assignee(self.replica.id()).await;
        if let Some(to) = assignee.filter(|to| stalled.is_none_or(|(name, _)| name != to)) {
            tracing::debug!(partition = %self.replica.id(), to, "handing over");
            self.queued.push(Change::Claim { from: self.writer_name.clone(), to });
        }
    }
}

//! The leader epoch that a listener reports. A client validates its position whenever the epoch
//! changes, and ignores metadata whose epoch is below that of a record that it has read.
//!
//! Over the bucket alone, reporting the real epoch would cost a manifest read for each partition in
//! each Metadata request. So the listener reports an epoch above any real one. That epoch rises
//! only when an unclean election has reused archived offsets. A fetch then fences the client.

use kafka_protocol::ResponseError;

use crate::archive::Manifest;
use crate::format::LeaderEpoch;

const ABOVE_ANY_REAL_EPOCH: i32 = 1 << 30;

/// The epoch to report for an archived partition. `manifest` is `None` if it is not cached.
pub fn of_archive(manifest: Option<&Manifest>) -> LeaderEpoch {
    let divergences = manifest.iter().flat_map(|manifest| &manifest.divergences);
    let latest = divergences.map(|divergence| divergence.leader_epoch.0).max();
    LeaderEpoch(ABOVE_ANY_REAL_EPOCH.saturating_add(latest.unwrap_or(0)))
}

/// Fences a client whose epoch predates the latest divergence. A higher epoch is accepted: the
/// client got it from an earlier process, or before a trim dropped a divergence.
pub fn check_archive(client: LeaderEpoch, manifest: &Manifest) -> Result<(), ResponseError> {
    if manifest.divergences.is_empty() {
        return Ok(());
    }
    let ours = of_archive(Some(manifest));
    check(client.min(ours), ours)
}

pub fn check(client: LeaderEpoch, ours: LeaderEpoch) -> Result<(), ResponseError> {
    match client {
        LeaderEpoch::NONE => Ok(()),
        _ if client < ours => Err(ResponseError::FencedLeaderEpoch),
        _ if client > ours => Err(ResponseError::UnknownLeaderEpoch),
        _ => Ok(()),
    }
}

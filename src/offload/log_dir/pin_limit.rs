//! Keeps a log dir's pins from filling the broker's disk.

use std::path::Path;
use std::sync::Arc;

use super::replica::LocalReplica;
use crate::base::{IoContext, Result};
use crate::offload::OffloadContext;
use crate::offload::replica::Replica;

/// Appends fail on a disk with fewer free bytes than this.
const FULL_BELOW: u64 = 64 << 10;

/// Drops the oldest pin of whichever replica has most pinned, until the pins of the log dir at
/// `path` are within their budget. Returns that budget, in bytes.
pub fn limit_pins(
    context: &OffloadContext,
    path: &Path,
    mut replicas: Vec<&Arc<LocalReplica>>,
) -> Result<u64> {
    let pinned: u64 = replicas.iter().map(|replica| replica.gauges().pinned_bytes).sum();

    let disk = context.disk.space(path).doing("measure", path)?;
    let is_full = disk.free < disk.total.min(FULL_BELOW);
    let warning = is_full.then(|| format!("the disk of {} is full", path.display()));
    context.set_warning(format!("space {}", path.display()), warning);
    let budget = context.settings.pin_budget(disk, pinned);
    let mut excess = pinned.saturating_sub(budget);
    while excess > 0 {
        replicas.sort_by_cached_key(|replica| replica.gauges().pinned_bytes);
        let Some(largest) = replicas.last() else { break };
        match largest.drop_oldest_pin()? {
            Some(freed) => excess = excess.saturating_sub(freed),
            None => drop(replicas.pop()),
        }
    }
    Ok(budget)
}

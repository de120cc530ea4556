//! Sums up a log dir's replicas for the metrics, the status page and the progress bar.

use std::time::Duration;

use metrics::gauge;

use super::replica::ReplicaGauges;
use crate::base::lock;
use crate::offload::SidecarContext;

/// Publishes the totals of log dir `number`, whose pins may take `limit` bytes.
pub fn publish(context: &SidecarContext, number: usize, replicas: &[ReplicaGauges], limit: u64) {
    let sum = |field: fn(&ReplicaGauges) -> u64| replicas.iter().map(field).sum::<u64>();
    let oldest = replicas.iter().filter_map(|gauges| gauges.waiting_since).min();
    let waited = oldest.map_or(Duration::ZERO, |since| context.archive.system.now().since(since));
    lock(&context.progress).backlog[number] = sum(|replica| replica.backlog_bytes);
    let pinned = sum(|replica| replica.pinned_bytes);
    let place = context.settings.log_dirs[number].display();
    let near_limit = (pinned > limit / 2).then(|| {
        format!(
            "{place}: pins take {}% of what offload.min_free_space and offload.pin_limit allow, beyond which records are lost",
            pinned * 100 / limit.max(1)
        )
    });
    context.set_warning(format!("pins {number}"), near_limit);
    let unlinked = (sum(|replica| replica.held_open) > 0).then(|| {
        format!("{place}: pins are not hard links, so a restart loses them; run `frostline check`")
    });
    context.set_warning(format!("links {number}"), unlinked);
    let labels = [("log_dir", place.to_string())];
    for (name, value) in [
        ("frostline_partitions", replicas.len() as u64),
        ("frostline_unarchived_bytes", sum(|replica| replica.backlog_bytes)),
        ("frostline_oldest_unarchived_seconds", waited.as_secs()),
        ("frostline_max_lag_seconds", context.settings.max_lag.as_secs()),
        ("frostline_pinned_bytes", sum(|replica| replica.pinned_bytes)),
        ("frostline_pin_limit_bytes", limit),
        ("frostline_pins_held_open", sum(|replica| replica.held_open)),
        ("frostline_gap_offsets", sum(|replica| replica.gap_offsets)),
        ("frostline_divergences", sum(|replica| replica.divergences)),
    ] {
        gauge!(name, &labels).set(value as f64);
    }
}

//! Sums up a log dir's replicas for the metrics, the status page and the progress bar.

use std::time::Duration;

use metrics::gauge;

use super::replica::Standing;
use crate::base::lock;
use crate::offload::Context;

/// `all` are the replicas of the log dir with this number, whose pins may take `limit` bytes.
pub fn publish(context: &Context, number: usize, all: &[Standing], limit: u64) {
    let sum = |field: fn(&Standing) -> u64| all.iter().map(field).sum::<u64>();
    let oldest = all.iter().filter_map(|standing| standing.waiting_since).min();
    let waited = oldest.map_or(Duration::ZERO, |since| context.archive.system.now().since(since));
    lock(&context.progress).backlog[number] = sum(|s| s.backlog_bytes);
    let pinned = sum(|s| s.pinned_bytes);
    let place = context.settings.log_dirs[number].display();
    let near_limit = (pinned > limit / 2).then(|| {
        format!(
            "{place}: pins take {}% of what offload.min_free_space and offload.pin_limit allow, beyond which records are lost",
            pinned * 100 / limit.max(1)
        )
    });
    context.set_trouble(format!("pins {number}"), near_limit);
    let unlinked = (sum(|s| s.held_open) > 0).then(|| {
        format!("{place}: pins are not hard links, so a restart loses them; run `frostline check`")
    });
    context.set_trouble(format!("links {number}"), unlinked);
    let labels = [("log_dir", place.to_string())];
    for (name, value) in [
        ("frostline_partitions", all.len() as u64),
        ("frostline_unarchived_bytes", sum(|s| s.backlog_bytes)),
        ("frostline_oldest_unarchived_seconds", waited.as_secs()),
        ("frostline_max_lag_seconds", context.settings.max_lag.as_secs()),
        ("frostline_pinned_bytes", sum(|s| s.pinned_bytes)),
        ("frostline_pin_limit_bytes", limit),
        ("frostline_pins_held_open", sum(|s| s.held_open)),
        ("frostline_gap_offsets", sum(|s| s.gap_offsets)),
        ("frostline_divergences", sum(|s| s.divergences)),
    ] {
        gauge!(name, &labels).set(value as f64);
    }
}

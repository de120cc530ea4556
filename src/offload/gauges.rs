//! Sums up a source's replicas for the metrics, the status page and the progress bar.

use std::time::Duration;

use metrics::gauge;

use super::OffloadContext;
use super::plan::View;
use crate::archive::Manifest;
use crate::base::{Timestamp, lock};

/// A replica's share of the gauges.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplicaGauges {
    pub backlog_bytes: u64,
    /// When the oldest pending record was first known to be committed.
    pub waiting_since: Option<Timestamp>,
    /// The disk space of pins whose files have left the broker's log.
    pub pinned_bytes: u64,
    /// How many pins are open files instead of hard links.
    pub held_open: u64,
    pub gap_offsets: u64,
    pub divergences: u64,
}

impl ReplicaGauges {
    pub fn note_backlog(&mut self, view: &View, manifest: &Manifest) {
        self.backlog_bytes = view.backlog_bytes(&view.pending_offsets(manifest));
        self.waiting_since =
            view.committed.committed_since(manifest.next_offset.max(view.first_offset()));
    }

    pub fn count_losses(&mut self, manifest: &Manifest) {
        let missing =
            manifest.unaccepted_gaps().into_iter().map(|gap| (gap.end - gap.start) as u64);
        self.gap_offsets = missing.sum();
        self.divergences = manifest.divergences.iter().filter(|it| !it.detached).count() as u64;
    }
}

/// Publishes the totals of the source at `place`.
pub fn publish(context: &OffloadContext, place: &str, replicas: &[ReplicaGauges]) {
    let sum = |field: fn(&ReplicaGauges) -> u64| replicas.iter().map(field).sum::<u64>();
    let oldest = replicas.iter().filter_map(|gauges| gauges.waiting_since).min();
    let waited = oldest.map_or(Duration::ZERO, |since| context.archive.system.now().since(since));
    let backlog = sum(|replica| replica.backlog_bytes);
    lock(&context.progress).backlog.insert(place.to_owned(), backlog);
    set_gauges(
        place,
        &[
            ("frostline_partitions", replicas.len() as u64),
            ("frostline_unarchived_bytes", backlog),
            ("frostline_oldest_unarchived_seconds", waited.as_secs()),
            ("frostline_max_lag_seconds", context.settings.max_lag.as_secs()),
            ("frostline_gap_offsets", sum(|replica| replica.gap_offsets)),
            ("frostline_divergences", sum(|replica| replica.divergences)),
        ],
    );
}

/// Publishes the totals of the pins of the log dir at `place`, which may take `limit` bytes.
pub fn publish_pins(context: &OffloadContext, place: &str, replicas: &[ReplicaGauges], limit: u64) {
    let pinned: u64 = replicas.iter().map(|replica| replica.pinned_bytes).sum();
    let held_open: u64 = replicas.iter().map(|replica| replica.held_open).sum();
    let near_limit = (pinned > limit / 2).then(|| {
        format!(
            "{place}: pins take {}% of what offload.min_free_space and offload.pin_limit allow, beyond which records are lost",
            pinned * 100 / limit.max(1)
        )
    });
    context.set_warning(format!("pins {place}"), near_limit);
    let unlinked = (held_open > 0).then(|| {
        format!("{place}: pins are not hard links, so a restart loses them; run `frostline check`")
    });
    context.set_warning(format!("links {place}"), unlinked);
    set_gauges(
        place,
        &[
            ("frostline_pinned_bytes", pinned),
            ("frostline_pin_limit_bytes", limit),
            ("frostline_pins_held_open", held_open),
        ],
    );
}

fn set_gauges(place: &str, values: &[(&'static str, u64)]) {
    let labels = [("log_dir", place.to_owned())];
    values.iter().for_each(|&(name, value)| gauge!(name, &labels).set(value as f64));
}

//! What `/metrics` holds, in Prometheus's text format.

use std::fmt::Write;

use metrics::{counter, describe_counter, describe_gauge, describe_histogram};

use super::lag::GroupLag;
use super::status::{Status, StatusRow};
use crate::archive::cluster_metadata::{Acls, Contents, Groups, Topics};
use crate::base::{Space, Timestamp};
use crate::maintain::cluster::ClusterProgress;

/// Each counter starts at zero, because `rate()` misses the increment that creates a series.
const COUNTERS: &[(&str, &str)] = &[
    ("frostline_uploaded_bytes_total", "Bytes of segments uploaded."),
    ("frostline_uploaded_segments_total", "Segments uploaded."),
    ("frostline_offload_errors_total", "Failed attempts to read or upload a partition."),
    ("frostline_damaged_batches_total", "Brokers' batches that failed their checks."),
    ("frostline_pins_dropped_bytes_total", "Bytes of pins given up to protect the disk."),
    ("frostline_store_read_bytes_total", "Bytes read from stores."),
    ("frostline_store_written_bytes_total", "Bytes written to stores."),
    ("frostline_archive_served_bytes_total", "Archived bytes sent to consumers."),
    ("frostline_bypassed_bytes_total", "Archived bytes served although the broker had them."),
    ("frostline_throttled_fetches_total", "Fetches that a quota held back."),
    ("frostline_gap_reads_total", "Fetches that met a gap."),
    ("frostline_holes_passed_total", "Fetches moved over offsets that have no later batch."),
    ("frostline_seam_waits_total", "Fetches that waited for offsets in neither tier."),
    (
        "frostline_withheld_records_total",
        "Records withheld because their transaction's outcome was lost.",
    ),
    ("frostline_cache_hits_total", "Chunks that were in the cache when a fetch wanted them."),
    ("frostline_cache_misses_total", "Chunks that a fetch had to wait for."),
    ("frostline_cache_damaged_total", "Cache files that failed their check."),
    ("frostline_connections_refused_total", "Connections closed for cause."),
    ("frostline_upstream_errors_total", "Failures to reach a broker."),
    ("frostline_maintain_errors_total", "Failed steps of maintenance."),
    ("frostline_expired_bytes_total", "Bytes that retention let go."),
    ("frostline_cluster_requests_total", "Requests of Frostline's own client, other than logins."),
    ("frostline_cluster_throttled_fetches_total", "Its fetches that a broker's quota held back."),
    ("frostline_evicted_bytes_total", "Bytes evicted from the brokers, estimated for one replica."),
    ("frostline_compacted_bytes_total", "Bytes that compaction saved."),
    ("frostline_merged_segments_total", "Segments that went into larger ones."),
    ("frostline_collected_bytes_total", "Bytes of unlisted objects deleted."),
];

const GAUGES: &[(&str, &str)] = &[
    ("frostline_partitions", "Replicas being followed."),
    ("frostline_unarchived_bytes", "Committed bytes that the archive lacks, estimated."),
    ("frostline_oldest_unarchived_seconds", "How long the oldest of them has waited."),
    ("frostline_max_lag_seconds", "The setting offload.max_lag."),
    ("frostline_pinned_bytes", "Bytes that only pins keep on disk."),
    (
        "frostline_pin_limit_bytes",
        "How much pins may take, under offload.min_free_space and offload.pin_limit.",
    ),
    ("frostline_pins_held_open", "Pins that are not hard links."),
    ("frostline_gap_offsets", "Offsets in gaps that nobody has accepted."),
    ("frostline_divergences", "Unclean elections that reused archived offsets."),
    (
        "frostline_short_retention_partitions",
        "Partitions that the brokers may clean up before they are fetched.",
    ),
    ("frostline_cache_bytes", "The size of the chunk cache."),
    ("frostline_cache_unwritten_bytes", "Read-ahead that has yet to reach the cache's disk."),
    ("frostline_reload_failures", "Changed certificates, users or configs that cannot be loaded."),
    ("frostline_certificate_expiry_timestamp_seconds", "When a listener's certificate expires."),
    ("frostline_connections", "Clients connected."),
    ("frostline_unreconciled_partitions", "Compacted partitions that may have missed a tombstone."),
    (
        "frostline_maintain_last_round_timestamp_seconds",
        "When maintenance last finished a round, or started.",
    ),
];

/// Registers the metrics' help texts, and starts the counters at zero.
pub fn declare() {
    for &(name, help) in COUNTERS {
        describe_counter!(name, help);
        counter!(name).increment(0);
    }
    GAUGES.iter().for_each(|&(name, help)| describe_gauge!(name, help));
    describe_histogram!("frostline_store_request_seconds", "The time that a store request took.");
    describe_histogram!(
        "frostline_fetch_seconds",
        "The time until a fetch had a partition's archived records."
    );
    describe_counter!("frostline_read_errors_total", "Archived reads that failed.");
    describe_counter!("frostline_store_requests_total", "Requests to stores.");
    for kind in ["store", "damage"] {
        counter!("frostline_read_errors_total", "kind" => kind).increment(0);
    }
    describe_counter!("frostline_bypass_fallbacks_total", "Replays left to the broker after all.");
    for reason in ["store", "epoch", "policy"] {
        counter!("frostline_bypass_fallbacks_total", "reason" => reason).increment(0);
    }
    describe_counter!(
        "frostline_fetched_bytes_total",
        "Bytes of records fetched from brokers, to archive them."
    );
    for replica in ["leader", "follower"] {
        counter!("frostline_fetched_bytes_total", "replica" => replica).increment(0);
    }
    for operation in [
        "get",
        "put",
        "list",
        "delete",
        "begin_upload",
        "put_part",
        "complete_upload",
        "abort_upload",
    ] {
        counter!("frostline_store_requests_total", "operation" => operation, "outcome" => "error")
            .increment(0);
    }
}

fn quoted(value: &str) -> String {
    format!("\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

/// Appends one gauge, from pairs of labels and value. It bypasses the recorder, so that a series
/// disappears when its group or partition does.
fn write_gauge(
    out: &mut String,
    name: &str,
    help: &str,
    series: impl IntoIterator<Item = (String, u64)>,
) {
    let _ = writeln!(out, "# HELP {name} {help}\n# TYPE {name} gauge");
    for (labels, value) in series {
        let _ = match labels.is_empty() {
            true => writeln!(out, "{name} {value}"),
            false => writeln!(out, "{name}{{{labels}}} {value}"),
        };
    }
}

pub fn write_group_lags(out: &mut String, lags: &[GroupLag]) {
    let labels = |lag: &GroupLag| {
        format!("group={},topic={}", quoted(&lag.group), quoted(lag.topic.as_str()))
    };
    let offsets = lags.iter().map(|lag| (labels(lag), lag.offsets));
    write_gauge(
        out,
        "frostline_group_lag_offsets",
        "Archived offsets that a group has not read.",
        offsets,
    );
    let margins =
        lags.iter().filter_map(|lag| Some((labels(lag), lag.retention_margin?.as_secs())));
    write_gauge(
        out,
        "frostline_group_retention_margin_seconds",
        "The time until the first of them expires by age.",
        margins,
    );
}

/// What a maintainer with a login found in its latest rounds. A figure that is unknown has no series.
pub fn write_cluster(out: &mut String, progress: &ClusterProgress) {
    let seconds = |time: Option<Timestamp>| Some(time.or(progress.started_at)?.0 as u64 / 1000);
    let totals = progress.totals;
    let saved_at =
        [Topics::NAME, Acls::NAME, Groups::NAME].map(|kind| progress.saved_at.get(kind).copied());
    for (name, help, value) in [
        (
            "frostline_cluster_unarchived_bytes",
            "Committed bytes on all leaders that the archive lacks, estimated.",
            totals.map(|it| it.unarchived_bytes),
        ),
        (
            "frostline_cluster_partitions_without_sidecar",
            "Partitions whose records no sidecar is archiving.",
            totals.map(|it| it.partitions_without_sidecar),
        ),
        (
            "frostline_cluster_deletion_margin_seconds",
            "The time until a broker's own retention deletes a record that is not archived.",
            totals.and_then(|it| Some(it.deletion_margin?.as_secs())),
        ),
        (
            "frostline_cluster_metadata_saved_timestamp_seconds",
            "When all saved metadata was last known to be current, or the maintainer started.",
            seconds(saved_at.into_iter().min().flatten()),
        ),
        (
            "frostline_eviction_stalled_partitions",
            "Partitions that keep records past their local retention, and need an operator.",
            Some(progress.stalled.len() as u64),
        ),
        (
            "frostline_eviction_last_round_timestamp_seconds",
            "When eviction last finished a round, or started.",
            seconds(progress.evicted_at),
        ),
    ] {
        write_gauge(out, name, help, value.map(|value| (String::new(), value)));
    }
    let disks = |value: fn(Space) -> u64| {
        progress.disks.iter().map(move |disk| {
            (
                format!("broker=\"{}\",log_dir={}", disk.node, quoted(&disk.log_dir)),
                value(disk.space),
            )
        })
    };
    write_gauge(
        out,
        "frostline_broker_disk_bytes",
        "The size of a log dir's filesystem.",
        disks(|it| it.total),
    );
    write_gauge(
        out,
        "frostline_broker_disk_free_bytes",
        "How much of it is free.",
        disks(|it| it.free),
    );
}

pub fn write_partitions(out: &mut String, status: &Status) {
    let labels = |row: &StatusRow| {
        let dir = quoted(row.log_dir.as_deref().unwrap_or_default());
        format!(
            "topic={},topic_id=\"{}\",partition=\"{}\",log_dir={dir}",
            quoted(&row.topic),
            row.topic_id,
            row.partition
        )
    };
    let mut write = |name: &str, help: &str, value: fn(&StatusRow) -> Option<u64>| {
        let series = status.partitions.iter().filter_map(|row| Some((labels(row), value(row)?)));
        write_gauge(out, &format!("frostline_partition_{name}"), help, series);
    };
    write("next_offset", "Where the archive ends.", |row| {
        Some(row.archived.map_or(0, |(_, next)| next.0 as u64))
    });
    write("archived_bytes", "The archived records' size in Kafka.", |row| Some(row.archived_bytes));
    write("stored_bytes", "What the archived records take in the store.", |row| {
        Some(row.stored_bytes)
    });
    write("gap_offsets", "Offsets that are listed as gaps.", |row| {
        Some(row.gaps.iter().map(|&(first, next)| (next - first) as u64).sum())
    });
    if !status.sees_broker {
        return;
    }
    write("unarchived_bytes", "Committed bytes that the archive lacks, estimated.", |row| {
        Some(row.unarchived_bytes)
    });
    write("oldest_unarchived_seconds", "How long the oldest of them has waited.", |row| {
        Some(row.oldest_unarchived_seconds)
    });
    if status.cluster.is_none() {
        return write("pinned_bytes", "Bytes that only pins keep on disk.", |row| {
            Some(row.pinned_bytes)
        });
    }
    write("start_offset", "Where the archive starts.", |row| Some(row.archived?.0.0 as u64));
    write("broker_start_offset", "The leader's log start.", |row| Some(row.local?.0.0 as u64));
    write("broker_next_offset", "The leader's high watermark.", |row| Some(row.local?.1.0 as u64));
    write(
        "deletion_margin_seconds",
        "The time until the broker deletes what is not archived.",
        |row| row.deletion_margin_seconds,
    );
    write("without_sidecar", "1 if no sidecar is archiving it.", |row| {
        Some(row.without_sidecar.into())
    });
}

//! What a maintainer did to a partition, or in a dry run would do.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use metrics::counter;

use crate::base::words::{count, size};
use crate::cleanup::{Expiry, Retention};
use crate::format::{Offset, TopicId, describe_offsets};

/// One line of a `PartitionReport`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Expire {
        offsets: Range<Offset>,
        /// The id of the earlier history that held the offsets. `None` for the current history.
        set_aside: Option<TopicId>,
        segments: u64,
        bytes: u64,
        reason: Expiry,
        retention: Retention,
    },
    /// Only in a dry run, which does not read the records.
    CompactionDue { offsets: Range<Offset> },
    Compact {
        offsets: Range<Offset>,
        /// The number of segments that were rewritten.
        rewritten: u64,
        saved_bytes: u64,
    },
    Merge {
        segments: u64,
        /// The number of segments that resulted.
        into: u64,
        bytes: u64,
    },
    /// Objects that no manifest lists were deleted.
    Collect { objects: u64, bytes: u64 },
    /// Objects that no manifest lists, and whose grace period has begun.
    Note { objects: u64, bytes: u64 },
}

impl Action {
    /// Adds the action to the metrics.
    pub(super) fn record_metrics(&self) {
        match *self {
            Self::Expire { bytes, .. } => {
                counter!("frostline_expired_bytes_total").increment(bytes)
            }
            Self::Compact { saved_bytes, .. } => {
                counter!("frostline_compacted_bytes_total").increment(saved_bytes)
            }
            Self::Merge { segments, .. } => {
                counter!("frostline_merged_segments_total").increment(segments)
            }
            Self::Collect { bytes, .. } => {
                counter!("frostline_collected_bytes_total").increment(bytes)
            }
            Self::CompactionDue { .. } | Self::Note { .. } => {}
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Expire { offsets, set_aside, segments, bytes, reason, retention } => {
                write!(
                    out,
                    "expire {}{} ({}, {}): ",
                    describe_offsets(offsets),
                    set_aside.map(|id| format!(" of the earlier history {id}")).unwrap_or_default(),
                    count(*segments, "segment"),
                    size(*bytes)
                )?;
                let age = humantime::format_duration(retention.age.unwrap_or(Duration::ZERO));
                match reason {
                    Expiry::Size => write!(
                        out,
                        "the rest reaches retention_bytes, {}",
                        size(retention.bytes.unwrap_or(0))
                    ),
                    Expiry::Age => write!(out, "the newest record is older than retention, {age}"),
                    Expiry::Undated => write!(
                        out,
                        "the records have no time, and their upload is older than retention, {age}"
                    ),
                    Expiry::Postdated => write!(
                        out,
                        "a record is dated after its upload, which is older than retention, {age}"
                    ),
                }
            }
            Self::CompactionDue { offsets } => write!(out, "compact {}", describe_offsets(offsets)),
            Self::Compact { offsets, rewritten, saved_bytes } => {
                write!(
                    out,
                    "compact {}: rewrote {}, saving {}",
                    describe_offsets(offsets),
                    count(*rewritten, "segment"),
                    size(*saved_bytes)
                )
            }
            Self::Merge { segments, into, bytes } => {
                write!(out, "merge {segments} segments into {into} ({})", size(*bytes))
            }
            Self::Collect { objects, bytes } => {
                write!(out, "delete {} ({})", count(*objects, "unlisted object"), size(*bytes))
            }
            Self::Note { objects, bytes } => {
                write!(
                    out,
                    "start the grace period of {} ({})",
                    count(*objects, "unlisted object"),
                    size(*bytes)
                )
            }
        }
    }
}

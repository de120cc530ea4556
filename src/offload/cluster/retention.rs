//! Whether a topic's own cleanup leaves an offloader without pins enough time. No I/O.

use std::fmt;
use std::time::Duration;

use humantime::format_duration;

use crate::base::words::size;
use crate::cleanup::Policy;
use crate::client::BrokerCleanup;

/// The brokers must keep records through an outage of the offloaders, or of the store, this long.
const ROOM: Duration = Duration::from_secs(86_400);
/// A partition's size limit must hold this many archived segments.
const ROOM_IN_SEGMENTS: u64 = 8;

/// How the brokers could remove records before they are fetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetentionRisk {
    Age {
        is: Duration,
        needs: Duration,
    },
    Size {
        is: u64,
        needs: u64,
    },
    Tombstones {
        is: Duration,
        needs: Duration,
    },
    /// A rule asks the archive to keep every record of a compacted topic.
    Compaction {
        is: Duration,
        needs: Duration,
    },
}

/// What the risk depends on, beside the topic's configs.
#[derive(Clone, Copy)]
pub struct OffloadPace {
    /// How long a record can wait for its upload in a healthy system.
    pub longest_wait: Duration,
    pub segment_size: u64,
    /// How fast the partition grows, or zero if that is not known.
    pub bytes_per_second: f64,
}

impl RetentionRisk {
    pub fn of(cleanup: &BrokerCleanup, policy: &Policy, pace: OffloadPace) -> Option<Self> {
        let two_waits = pace.longest_wait.saturating_mul(2);
        let room = ROOM.max(two_waits);
        let room_bytes = (pace.bytes_per_second * room.as_secs_f64()) as u64;
        let room_bytes = room_bytes.max(pace.segment_size.saturating_mul(ROOM_IN_SEGMENTS));
        Some(match (cleanup.retention.age, cleanup.retention.bytes) {
            (Some(is), _) if is < room => Self::Age { is, needs: room },
            // Rounded, so that the message stays the same while the rate wavers.
            (_, Some(is)) if is < room_bytes => {
                Self::Size { is, needs: room_bytes.checked_next_power_of_two().unwrap_or(u64::MAX) }
            }
            _ if !cleanup.compacts => return None,
            _ if cleanup.delete_retention < two_waits => {
                Self::Tombstones { is: cleanup.delete_retention, needs: two_waits }
            }
            _ if policy.never_compacts && cleanup.min_compaction_lag < room => {
                Self::Compaction { is: cleanup.min_compaction_lag, needs: room }
            }
            _ => return None,
        })
    }

    /// The topic config that ends the risk, as `name=value`.
    pub fn remedy(self) -> String {
        match self {
            Self::Age { needs, .. } => format!("retention.ms={}", needs.as_millis()),
            Self::Size { needs, .. } => format!("retention.bytes={needs}"),
            Self::Tombstones { needs, .. } => {
                format!("delete.retention.ms={}", needs.max(ROOM).as_millis())
            }
            Self::Compaction { needs, .. } => {
                format!("min.compaction.lag.ms={}", needs.as_millis())
            }
        }
    }
}

impl fmt::Display for RetentionRisk {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = format_duration;
        let (config, is, needs) = match *self {
            Self::Age { is, needs } => {
                ("retention.ms", time(is).to_string(), time(needs).to_string())
            }
            Self::Size { is, needs } => ("retention.bytes", size(is), size(needs)),
            Self::Tombstones { is, needs } => {
                ("delete.retention.ms", time(is).to_string(), time(needs).to_string())
            }
            Self::Compaction { is, needs } => {
                ("min.compaction.lag.ms", time(is).to_string(), time(needs).to_string())
            }
        };
        write!(
            out,
            "its {config} is {is}, so the brokers could remove records before they are \
             fetched; raise it to {needs} or more"
        )?;
        match self {
            Self::Age { .. } | Self::Size { .. } => out.write_str(
                ", and use local_retention in its place, which deletes only what is archived",
            ),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cleanup::Retention;

    #[test]
    fn the_brokers_must_keep_a_days_records() {
        let hours = |count: u64| Duration::from_secs(count * 3600);
        let remedy = |cleanup, never_compacts, bytes_per_second| {
            let pace =
                OffloadPace { longest_wait: hours(1), segment_size: 1 << 20, bytes_per_second };
            let risk =
                RetentionRisk::of(&cleanup, &Policy { never_compacts, ..Policy::default() }, pace);
            risk.map(RetentionRisk::remedy).unwrap_or_default()
        };
        let keeping = |age, bytes| BrokerCleanup {
            retention: Retention { age, bytes },
            ..Default::default()
        };
        assert_eq!(remedy(keeping(None, None), false, 1e9), "");
        assert_eq!(remedy(keeping(Some(hours(24)), None), false, 0.0), "");
        assert_eq!(remedy(keeping(Some(hours(23)), None), false, 0.0), "retention.ms=86400000");
        assert_eq!(remedy(keeping(None, Some(7 << 20)), false, 0.0), "retention.bytes=8388608");
        assert_eq!(remedy(keeping(None, Some(1 << 30)), false, 1e4), "");
        assert_eq!(remedy(keeping(None, Some(1 << 30)), false, 2e4), "retention.bytes=2147483648");
        // Fetches reach what Kafka's own tiering has moved off the disks.
        let tiered_after = Some(Retention { age: Some(hours(1)), bytes: None });
        assert_eq!(remedy(BrokerCleanup { tiered_after, ..Default::default() }, false, 0.0), "");

        let compacting = |delete_retention| BrokerCleanup {
            compacts: true,
            delete_retention,
            ..Default::default()
        };
        assert_eq!(remedy(compacting(hours(2)), false, 0.0), "");
        assert_eq!(remedy(compacting(hours(1)), false, 0.0), "delete.retention.ms=86400000");
        assert_eq!(remedy(compacting(hours(2)), true, 0.0), "min.compaction.lag.ms=86400000");
    }
}

//! Estimates what the archive lacks of a broker's log, and how long the broker will keep that. No I/O.

use std::ops::Range;
use std::time::Duration;

use super::plan::Tiers;
use crate::archive::Segment;
use crate::base::Timestamp;
use crate::cleanup::Retention;
use crate::format::Offset;

/// The committed records past the archive's end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Backlog {
    pub offsets: Range<Offset>,
    pub bytes: u64,
    /// The newest timestamp in the archive's last segment, and when that segment was uploaded.
    pub last_archived: Option<(Timestamp, Timestamp)>,
    /// How long the first of the records has waited.
    pub waited: Duration,
    /// The time until the broker's own retention deletes the first of them, if it ever does.
    pub deletion_margin: Option<Duration>,
}

/// A segment's bytes at `offsets`, as if they were spread evenly over its own.
pub fn bytes_within(segment: &Segment, offsets: &Range<Offset>) -> u64 {
    let own = &segment.offsets;
    let shared = (own.end.min(offsets.end) - own.start.max(offsets.start)).max(0);
    (segment.bytes as f64 * shared as f64 / (own.end - own.start).max(1) as f64) as u64
}

impl Backlog {
    /// `last` is the archive's last segment. `with_times` adds the rest.
    pub fn of(tiers: &Tiers, last: Option<&Segment>) -> Self {
        let log = tiers.log;
        let offsets = tiers.manifest.next_offset.max(log.start)..log.high_watermark;
        let last_archived = last.map(|it| (it.max_timestamp, it.uploaded_at));
        if offsets.is_empty() {
            return Self { last_archived, ..Self::default() };
        }
        let at_rate = |bytes: u64, over: i64| {
            (bytes as f64 * (offsets.end - offsets.start) as f64 / over.max(1) as f64) as u64
        };
        let like_last = last.map(|it| at_rate(it.bytes, it.offsets.end - it.offsets.start));
        let bytes = match log.bytes {
            None => like_last.unwrap_or(0),
            Some(size) => {
                let on_broker = log.start..log.high_watermark;
                let archived = tiers.segments.iter().map(|it| bytes_within(it, &on_broker)).sum();
                // The broker's first file may begin with records that are below its log start.
                let most = size.saturating_sub(archived);
                let least = most.saturating_sub(if log.start == Offset::ZERO {
                    0
                } else {
                    log.cleanup.segment_bytes
                });
                let like_log = at_rate(size, on_broker.end - on_broker.start);
                like_last.unwrap_or(like_log).clamp(least, most)
            }
        };
        Self { offsets, bytes, last_archived, ..Self::default() }
    }

    /// `first_written` is the timestamp of the first record that is newer than the archive's, and
    /// `retention` the broker's own.
    pub fn with_times(
        self,
        first_written: Option<Timestamp>,
        retention: Retention,
        now: Timestamp,
    ) -> Self {
        let (newest_archived, uploaded_at) = self.last_archived.unzip();
        // A producer chooses its timestamps, so a record may be dated before it was written, or after.
        let since = first_written.filter(|&time| time <= now).max(uploaded_at);
        let waited = since.map_or(Duration::ZERO, |since| now.since(since));
        let dated =
            first_written.or(newest_archived).filter(|&time| time >= Timestamp(0)).or(since);
        let by_age = retention.age.map(|age| (dated.unwrap_or(now) + age).since(now));
        let by_size = retention.bytes.and_then(|limit| match limit.saturating_sub(self.bytes) {
            0 => Some(Duration::ZERO),
            _ if waited.is_zero() => None,
            room => {
                Duration::try_from_secs_f64(waited.as_secs_f64() * room as f64 / self.bytes as f64)
                    .ok()
            }
        });
        Self { waited, deletion_margin: by_age.into_iter().chain(by_size).min(), ..self }
    }
}

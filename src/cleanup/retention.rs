//! Which segments have expired: whole ones, oldest first, by whichever limit comes first.

use std::time::Duration;

use super::SegmentMetadata;
use crate::base::Timestamp;
use crate::format::Offset;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    pub age: Option<Duration>,
    pub bytes: Option<u64>,
}

/// Why a segment has expired.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expiry {
    /// The later segments reach the size limit without it.
    Size,
    /// Its newest record is too old.
    Age,
    /// It was written too long ago, and its records have no timestamps.
    Undated,
    /// It was written too long ago, and has a timestamp that is later than when it was written.
    Postdated,
}

impl Retention {
    pub fn is_unlimited(&self) -> bool {
        *self == Self::default()
    }

    /// These limits, with those of `fallback` where one is not set.
    pub fn or(self, fallback: Self) -> Self {
        Self { age: self.age.or(fallback.age), bytes: self.bytes.or(fallback.bytes) }
    }

    /// A reason for each expired segment at the start of `closed`. As on a broker, the size limit
    /// never shrinks a log to less than that limit.
    pub fn expiries(
        &self,
        closed: &[SegmentMetadata],
        active_bytes: u64,
        now: Timestamp,
    ) -> Vec<Expiry> {
        let mut remaining = active_bytes + closed.iter().map(|segment| segment.bytes).sum::<u64>();
        let reasons = closed.iter().map_while(|segment| {
            remaining -= segment.bytes;
            if self.age.is_none_or(|limit| now.since(segment.newest()) <= limit) {
                return self.bytes.filter(|&limit| remaining >= limit).map(|_| Expiry::Size);
            }
            Some(match segment.max_timestamp {
                Timestamp(..0) => Expiry::Undated,
                time if time > segment.written_at => Expiry::Postdated,
                _ => Expiry::Age,
            })
        });
        reasons.collect()
    }

    /// The end of the last expired segment.
    pub fn expired_to(
        &self,
        closed: &[SegmentMetadata],
        active_bytes: u64,
        now: Timestamp,
    ) -> Option<Offset> {
        let expired = &closed[..self.expiries(closed, active_bytes, now).len()];
        expired.last().map(|segment| segment.offsets.end)
    }
}

//! Which segments have expired: whole ones, oldest first, by whichever limit comes first.

use std::time::Duration;

use super::Facts;
use crate::format::{Offset, Timestamp};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    pub age: Option<Duration>,
    pub bytes: Option<u64>,
}

impl Retention {
    /// The end of the last expired segment. Like a broker, it never goes below the size limit.
    pub fn expired_to(
        &self,
        closed: &[Facts],
        active_bytes: u64,
        now: Timestamp,
    ) -> Option<Offset> {
        let mut remaining = active_bytes + closed.iter().map(|segment| segment.bytes).sum::<u64>();
        let expired = closed.iter().take_while(|segment| {
            remaining -= segment.bytes;
            self.bytes.is_some_and(|limit| remaining >= limit)
                || self.age.is_some_and(|limit| now.since(segment.newest()) > limit)
        });
        expired.last().map(|segment| segment.offsets.end)
    }
}

//! Which records an export asks for.

use std::ops::Range;

use crate::archive::TimeSpan;
use crate::base::Timestamp;
use crate::format::{Offset, Record};

/// A record is selected if it meets every condition. Ranges exclude their end.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Any one of these, unless there are none.
    pub keys: Vec<Vec<u8>>,
    /// All of these names and values.
    pub headers: Vec<(Vec<u8>, Vec<u8>)>,
    pub from_time: Option<Timestamp>,
    pub to_time: Option<Timestamp>,
    pub from_offset: Option<Offset>,
    pub to_offset: Option<Offset>,
    /// Only each key's last record within the ranges, unless that is a tombstone. `headers` is
    /// tested afterwards, so that it cannot bring back an older value.
    pub latest: bool,
}

impl Selection {
    pub(super) fn offsets_within(&self, readable: &Range<Offset>) -> Range<Offset> {
        let start = self.from_offset.unwrap_or(readable.start).max(readable.start);
        start..self.to_offset.unwrap_or(readable.end).min(readable.end).max(start)
    }

    /// `None` if time plays no part. A record without a timestamp is in no range.
    pub(super) fn times(&self) -> Option<Range<Timestamp>> {
        self.from_time.or(self.to_time)?;
        Some(self.from_time.unwrap_or(Timestamp(0))..self.to_time.unwrap_or(Timestamp(i64::MAX)))
    }

    pub(super) fn may_match(&self, span: TimeSpan) -> bool {
        self.times().is_none_or(|times| span.earliest < times.end && times.start <= span.latest)
    }

    pub(super) fn matches_all_of(&self, span: TimeSpan) -> bool {
        self.times().is_none_or(|it| it.contains(&span.earliest) && it.contains(&span.latest))
    }

    pub(super) fn matches_time_and_key(&self, record: &Record) -> bool {
        let is_key = |wanted: &Vec<u8>| record.key.as_deref() == Some(wanted);
        self.times().is_none_or(|times| times.contains(&record.timestamp))
            && (self.keys.is_empty() || self.keys.iter().any(is_key))
    }

    pub(super) fn matches_headers(&self, record: &Record) -> bool {
        self.headers.iter().all(|(name, value)| {
            record.headers.iter().any(|it| it.0 == name && it.1.as_deref() == Some(value))
        })
    }
}

//! Kafka's numbers and ids, each with a type of its own.

use std::fmt;
use std::ops::{Add, Range, Sub};
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Malformed;
use crate::base::{TopicName, number};

number! {
    /// A record's place in its partition.
    Offset(i64)
}
number! {
    /// Counts a partition's leader changes.
    LeaderEpoch(i32)
}
number! {
    /// Identifies an idempotent or transactional producer.
    ProducerId(i64)
}
number! {
    /// A partition's number within its topic.
    PartitionIndex(i32)
}

impl Offset {
    /// The first offset of every partition.
    pub const ZERO: Self = Self(0);
    /// Beyond every record.
    pub const MAX: Self = Self(i64::MAX);
}

impl Add<i64> for Offset {
    type Output = Self;
    fn add(self, records: i64) -> Self {
        Self(self.0.saturating_add(records))
    }
}

impl Sub for Offset {
    type Output = i64;
    fn sub(self, earlier: Self) -> i64 {
        self.0.saturating_sub(earlier.0)
    }
}

/// For messages: "offsets 5 to 9". The range must not be empty.
pub fn describe_offsets(offsets: &Range<Offset>) -> String {
    format!("offsets {} to {}", offsets.start, offsets.end + -1)
}

impl ProducerId {
    /// What a restore adds to each id. A cluster counts ids up from 0, and never gets this far.
    const RESTORE_STEP: i64 = 1 << 52;

    /// This id after `restores` restores, each of which moves it out of a new cluster's way. Distinct
    /// ids stay distinct. A negative number undoes that many.
    pub fn moved(self, restores: i64) -> Self {
        let step = Self::RESTORE_STEP.wrapping_mul(restores);
        if self.0 < 0 { self } else { Self(self.0.wrapping_add(step) & i64::MAX) }
    }
}

impl LeaderEpoch {
    /// Kafka's value for an unknown epoch.
    pub const NONE: Self = Self(-1);
}

/// Tells one topic from a later one of the same name. Written as Kafka does, in base64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct TopicId(pub(crate) Uuid);

impl TopicId {
    /// The stand-in id, for a log that has no topic id. It is derived from the topic's name, so all
    /// sidecars agree on it.
    pub(crate) fn stand_in(topic: &TopicName) -> Self {
        let hash = crc_fast::crc64_nvme(topic.as_str().as_bytes());
        Self(Uuid::from_u64_pair(u64::from_be_bytes(*b"stand-in"), hash))
    }

    pub(crate) fn is_stand_in(self) -> bool {
        self.0.as_bytes().starts_with(b"stand-in")
    }
}

impl FromStr for TopicId {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let bytes = URL_SAFE_NO_PAD.decode(text).unwrap_or_default();
        Uuid::from_slice(&bytes)
            .map(Self)
            .map_err(|_| Malformed::invalid(format_args!("{text:.40?} is not a topic id")))
    }
}

impl TryFrom<String> for TopicId {
    type Error = Malformed;
    fn try_from(text: String) -> Result<Self, Malformed> {
        text.parse()
    }
}

impl From<TopicId> for String {
    fn from(id: TopicId) -> Self {
        URL_SAFE_NO_PAD.encode(id.0.as_bytes())
    }
}

impl fmt::Display for TopicId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&String::from(*self))
    }
}

//! Kafka's numbers and names, each with a type of its own.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Malformed;

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($raw:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $raw);

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

number! {
    /// A record's place in its partition.
    Offset(i64)
}
number! {
    /// A byte's place in a segment.
    Position(u64)
}
number! {
    /// Counts a partition's leader changes.
    LeaderEpoch(i32)
}
number! {
    /// Milliseconds since 1970.
    Timestamp(i64)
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

impl Add<u64> for Position {
    type Output = Self;
    fn add(self, bytes: u64) -> Self {
        Self(self.0.saturating_add(bytes))
    }
}

impl Sub for Position {
    type Output = u64;
    fn sub(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl ProducerId {
    /// A cluster counts ids up from 0, and never gets this far.
    const RESTORE_STEP: i64 = 1 << 52;

    /// The id that a restore writes in its place. No two share one, however often that is repeated.
    pub fn restored(self) -> Self {
        self.moved_by(Self::RESTORE_STEP)
    }

    pub fn before_restore(self) -> Self {
        self.moved_by(-Self::RESTORE_STEP)
    }

    fn moved_by(self, step: i64) -> Self {
        if self.0 < 0 { self } else { Self(self.0.wrapping_add(step) & i64::MAX) }
    }
}

impl LeaderEpoch {
    /// Kafka's mark for an unknown epoch.
    pub const NONE: Self = Self(-1);
}

impl Timestamp {
    /// Kafka's mark for a record without a time.
    pub const NONE: Self = Self(-1);

    /// How long after `earlier` this is, or zero if it is before.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(u64::try_from(self.0.saturating_sub(earlier.0)).unwrap_or(0))
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;
    fn add(self, later: Duration) -> Self {
        Self(self.0.saturating_add(i64::try_from(later.as_millis()).unwrap_or(i64::MAX)))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let millis = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        Self(i64::try_from(millis).unwrap_or(i64::MAX))
    }
}

/// A legal topic name, which is also safe as one step of a path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct TopicName(String);

impl TopicName {
    pub(crate) fn allows(byte: u8) -> bool {
        byte.is_ascii_alphanumeric() || b"._-".contains(&byte)
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for TopicName {
    type Err = Malformed;

    fn from_str(name: &str) -> Result<Self, Malformed> {
        if matches!(name, "" | "." | "..") || name.len() > 249 || !name.bytes().all(Self::allows) {
            return Err(Malformed::invalid(format_args!(
                "{name:.300?} is not a topic name: use up to 249 letters, digits, '.', '_' and '-'"
            )));
        }
        Ok(Self(name.to_owned()))
    }
}

impl TryFrom<String> for TopicName {
    type Error = Malformed;
    fn try_from(name: String) -> Result<Self, Malformed> {
        name.parse()
    }
}

impl fmt::Display for TopicName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

/// Tells one topic from a later one of the same name. Written as Kafka does, in base64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct TopicId(pub(crate) Uuid);

impl TopicId {
    /// The id for a directory that has none. It follows from the name, so all sidecars agree.
    pub(crate) fn stand_in(topic: &TopicName) -> Self {
        let hash = crc_fast::crc64_nvme(topic.0.as_bytes());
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

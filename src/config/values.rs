//! Sizes, durations and times, as people write them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::de::{self, Deserialize, Deserializer};

use crate::base::globs::Globs;
use crate::base::{Error, Result, Timestamp};
use crate::offload::FreeSpace;
use crate::shred::ShredBy;

/// A number of bytes: `512`, `"64MiB"`, `"1.5 GB"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

/// A length of time: `"500ms"`, `"10m"`, `"1h 30m"`, `"7y"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span(pub Duration);

/// A limit, or none: `"forever"`, `"unlimited"` or Kafka's -1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit<T>(pub Option<T>);

/// `"delete"`, `"compact"` or `"compact,delete"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cleanup {
    pub compacts: bool,
    pub deletes: bool,
}

/// One glob, with its text for messages.
#[derive(Clone, Debug)]
pub struct Pattern {
    pub text: String,
    pub globs: Globs,
}

/// A broker's `node.id`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BrokerId(pub i32);

impl FromStr for BrokerId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let id = text.trim().parse().ok().filter(|&id| id >= 0);
        id.map(Self).ok_or_else(|| {
            Error::usage(format_args!("{text:?} is not a broker id from 0 to {}", i32::MAX))
        })
    }
}

/// Small enough that adding it to the current time cannot overflow.
const MAX_DURATION: Duration = Duration::from_secs(1000 * 366 * 86_400);

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (number, unit) = text
            .trim()
            .split_at(text.trim().find(char::is_alphabetic).unwrap_or(text.trim().len()));
        let ambiguity = match unit.as_bytes() {
            _ if number.contains(',') => "write it without commas",
            [b'K' | b'M' | b'G' | b'T' | b'k' | b'm' | b'g' | b't'] => {
                "its unit is binary to Java and decimal to Kubernetes"
            }
            [b'K' | b'M' | b'G' | b'T', b'b'] => "its unit could be bits",
            _ => "",
        };
        let unit =
            if ["byte", "bytes"].contains(&unit.to_lowercase().as_str()) { "" } else { unit };
        let size = format!("{}{unit}", number.trim()).parse::<bytesize::ByteSize>().ok();
        size.filter(|size| ambiguity.is_empty() && size.0 < 1 << 62)
            .map(|size| Self(size.0))
            .ok_or_else(|| {
                let ambiguity =
                    if ambiguity.is_empty() { String::new() } else { format!(": {ambiguity}") };
                Error::usage(format_args!(
                    "{text:?} is not a size such as \"64MiB\" or \"1.5GB\"{ambiguity}"
                ))
            })
    }
}

impl fmt::Display for Span {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&humantime::format_duration(self.0).to_string())
    }
}

impl fmt::Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&crate::base::words::size(self.0))
    }
}

impl FromStr for Span {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let ambiguity = if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
            ": M could be minutes or months"
        } else if text.trim().parse::<f64>().is_ok_and(|number| number > 0.0) {
            ": it has no unit"
        } else {
            ""
        };
        let span = humantime::parse_duration(&text.trim().to_lowercase())
            .ok()
            .filter(|span| ambiguity.is_empty() && *span <= MAX_DURATION);
        span.map(Self).ok_or_else(|| {
            Error::usage(format_args!(
                "{text:?} is not a duration such as \"500ms\", \"10m\" or \"7d\"{ambiguity}"
            ))
        })
    }
}

impl<T: FromStr<Err = Error>> FromStr for Limit<T> {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_unlimited = ["forever", "unlimited", "-1"]
            .iter()
            .any(|word| text.trim().eq_ignore_ascii_case(word));
        (!is_unlimited).then(|| text.parse()).transpose().map(Self)
    }
}

impl FromStr for Cleanup {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let words: Vec<String> = text.split(',').map(|word| word.trim().to_lowercase()).collect();
        let [compacts, deletes] =
            ["compact", "delete"].map(|policy| words.iter().any(|word| word == policy));
        if words.len() != usize::from(compacts) + usize::from(deletes) {
            return Err(Error::usage(format_args!(
                "{text:?} is not \"delete\", \"compact\" or \"compact,delete\""
            )));
        }
        Ok(Self { compacts, deletes })
    }
}

impl FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim().to_owned();
        let globs = vec![text.clone()].try_into()?;
        Ok(Self { text, globs })
    }
}

/// A size, or a share of the disk: `"5%"`.
impl FromStr for FreeSpace {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some(number) = text.trim().strip_suffix('%') else {
            return text.parse().map(|Size(bytes)| Self::Bytes(bytes));
        };
        let percent = number.trim().parse().ok().filter(|it| (0.0..100.0).contains(it));
        percent
            .map(Self::Percent)
            .ok_or_else(|| Error::usage("write a share below 100%, such as \"5%\""))
    }
}

/// The value of `shred_by`. `None` for `"none"`.
#[derive(Clone, Debug)]
pub struct ShredBySetting(pub Option<ShredBy>);

impl FromStr for ShredBySetting {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        (text != "none").then(|| text.parse()).transpose().map(Self)
    }
}

/// Deserializes any TOML value through `FromStr`, so that a bare number is accepted, or refused
/// with advice, like a string.
fn parse_via_text<'de, T: FromStr<Err = Error>, D: Deserializer<'de>>(
    input: D,
) -> Result<T, D::Error> {
    match toml::Value::deserialize(input)? {
        toml::Value::String(text) => text.parse(),
        other => other.to_string().parse(),
    }
    .map_err(de::Error::custom)
}

macro_rules! deserialize_via_text {
    ($($name:ty),*) => {$(
        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                parse_via_text(input)
            }
        }
    )*};
}

deserialize_via_text!(
    Size,
    Span,
    Limit<Size>,
    Limit<Span>,
    Cleanup,
    Pattern,
    BrokerId,
    FreeSpace,
    ShredBySetting
);

/// Milliseconds since 1970, a date in UTC, or an RFC 3339 time with its offset.
pub fn parse_time(text: &str) -> Result<Timestamp> {
    let instant = if text.len() == 10 { format!("{text}T00:00:00Z") } else { text.to_owned() };
    let millis = text.parse().ok().or(instant.parse().ok().map(jiff::Timestamp::as_millisecond));
    millis.filter(|&millis| millis >= 0).map(Timestamp).ok_or_else(|| {
        Error::usage(
            "write a time as 2026-03-01, as 2026-03-01T09:30:00Z, or in milliseconds since 1970",
        )
    })
}

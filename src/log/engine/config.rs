//! A log's settings, under Kafka's topic config names.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::cleanup::{Compaction, Retention};
use crate::error::{Error, Result};
use crate::format::MAX_BATCH_LEN;

/// Every key, with its default. Unlike a broker's, the default is to keep records for ever.
const DEFAULTS: [(&str, &str); 16] = [
    ("cleanup.policy", "delete"),
    ("compression.type", "producer"),
    ("delete.retention.ms", "86400000"),
    ("local.retention.bytes", "-1"),
    ("local.retention.ms", "86400000"),
    ("max.compaction.lag.ms", "9223372036854775807"),
    ("max.message.bytes", "1048588"),
    ("message.timestamp.type", "CreateTime"),
    ("min.cleanable.dirty.ratio", "0.5"),
    ("min.compaction.lag.ms", "0"),
    ("min.insync.replicas", "1"),
    ("remote.storage.enable", "true"),
    ("retention.bytes", "-1"),
    ("retention.ms", "-1"),
    ("segment.bytes", "134217728"),
    ("segment.ms", "604800000"),
];

/// How a [`Log`](super::Log) rolls, expires and compacts.
#[derive(Clone, Debug, PartialEq)]
pub struct LogConfig {
    pub(crate) segment_bytes: u64,
    pub(crate) segment_age: Duration,
    pub(crate) max_batch_bytes: usize,
    pub(crate) log_append_time: bool,
    pub(crate) retention: Retention,
    pub(crate) local_retention: Retention,
    pub(crate) compaction: Option<Compaction>,
    /// For the keys of one compaction pass.
    pub(crate) cleaner_memory: u64,
    /// Every key's value, as text.
    pub(crate) values: BTreeMap<&'static str, String>,
}

impl LogConfig {
    /// Takes Kafka's topic configs, such as `("segment.bytes", "1048576")`, over the defaults.
    pub fn parse<'a>(settings: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let mut values: BTreeMap<_, _> =
            DEFAULTS.map(|(key, value)| (key, value.to_owned())).into();
        for (key, value) in settings {
            *values.get_mut(key).ok_or_else(|| unknown(key))? = value.trim().to_owned();
        }
        let wrong = |key: &str, wanted: &str| {
            Error::usage(format_args!("{key} is {:.40?}, and must be {wanted}", values[key]))
        };
        let number = |key: &str, min: i64, max: i64| {
            let parsed = values[key].parse().ok().filter(|number| (min..=max).contains(number));
            parsed.ok_or_else(|| wrong(key, &format!("a whole number from {min} to {max}")))
        };
        let one_of = |key: &str, choices: &[&str]| {
            choices
                .iter()
                .position(|&choice| choice == values[key])
                .ok_or_else(|| wrong(key, &choices.join(" or ")))
        };
        let time = |key, min| {
            number(key, min, i64::MAX).map(|millis| Duration::from_millis(millis as u64))
        };
        // -1 is no limit. For the local keys -2 means the topic's own retention, which applies anyway.
        let retention = |age, bytes, min| -> Result<Retention> {
            let limit = |key| number(key, min, i64::MAX).map(|limit| u64::try_from(limit).ok());
            Ok(Retention { age: limit(age)?.map(Duration::from_millis), bytes: limit(bytes)? })
        };
        for fixed in [
            ("compression.type", "producer"),
            ("min.insync.replicas", "1"),
            ("remote.storage.enable", "true"),
        ] {
            one_of(fixed.0, &[fixed.1])?;
        }
        let policies: Vec<&str> = values["cleanup.policy"].split(',').map(str::trim).collect();
        if policies.iter().any(|policy| !["delete", "compact"].contains(policy)) {
            return Err(wrong("cleanup.policy", "delete, compact or compact,delete"));
        }
        let ratio = values["min.cleanable.dirty.ratio"]
            .parse()
            .ok()
            .filter(|ratio| (0.0..=1.0).contains(ratio));
        let (max_lag, segment_age) = (time("max.compaction.lag.ms", 1)?, time("segment.ms", 1)?);
        let compaction = Compaction {
            min_dirty_ratio: ratio
                .ok_or_else(|| wrong("min.cleanable.dirty.ratio", "from 0 to 1"))?,
            min_lag: time("min.compaction.lag.ms", 0)?,
            max_lag: Some(max_lag),
            delete_retention: Some(time("delete.retention.ms", 0)?),
        };
        let (compacts, deletes) = (policies.contains(&"compact"), policies.contains(&"delete"));
        let (total, local) = (
            retention("retention.ms", "retention.bytes", -1)?,
            retention("local.retention.ms", "local.retention.bytes", -2)?,
        );
        Ok(Self {
            segment_bytes: number("segment.bytes", 14, i32::MAX.into())? as u64,
            segment_age: if compacts { segment_age.min(max_lag) } else { segment_age },
            max_batch_bytes: number("max.message.bytes", 0, MAX_BATCH_LEN as i64)? as usize,
            log_append_time: one_of("message.timestamp.type", &["CreateTime", "LogAppendTime"])?
                == 1,
            retention: if deletes { total } else { Retention::default() },
            // The cleaner must see every older value before it can drop a tombstone.
            local_retention: if compacts { Retention::default() } else { local },
            compaction: compacts.then_some(compaction),
            cleaner_memory: 128 << 20,
            values,
        })
    }
}

fn unknown(key: &str) -> Error {
    let nearest = DEFAULTS
        .iter()
        .map(|(known, _)| known)
        .min_by_key(|known| strsim::levenshtein(known, &format!("{key:.80}")));
    Error::usage(format_args!(
        "unknown topic config `{key:.80}`; the nearest is `{}`",
        nearest.unwrap_or(&"")
    ))
}

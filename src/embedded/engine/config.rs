//! A log's settings, under Kafka's topic config names.

use std::collections::BTreeMap;
use std::time::Duration;

use super::config_keys::ConfigValues;
use crate::base::Result;
use crate::cleanup::{Compaction, Retention};
use crate::format::{Codec, Compression};

/// How a [`Log`](super::Log) rolls, expires and compacts.
#[derive(Clone, Debug, PartialEq)]
pub struct LogConfig {
    pub(crate) segment_bytes: u64,
    pub(crate) segment_age: Duration,
    pub(crate) segment_jitter: Duration,
    pub(crate) index_bytes: usize,
    pub(crate) max_batch_bytes: usize,
    pub(crate) max_inflated_record_bytes: usize,
    /// `None` keeps each producer's compression.
    pub(crate) compression: Option<Compression>,
    pub(crate) flush_messages: i64,
    pub(crate) flushes_by_time: bool,
    pub(crate) log_append_time: bool,
    /// How far a record's timestamp may lie before and after the present.
    pub(crate) max_millis_before: i64,
    pub(crate) max_millis_after: i64,
    pub(crate) retention: Retention,
    pub(crate) local_retention: Retention,
    pub(crate) compaction: Option<Compaction>,
    /// Bytes for the key map of one compaction pass.
    pub(crate) cleaner_memory: u64,
    /// Every key's value, as text.
    pub(crate) values: BTreeMap<&'static str, String>,
}

impl LogConfig {
    /// Takes Kafka's topic configs, such as `("segment.bytes", "1048576")`, over the defaults.
    pub fn parse<'a>(settings: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let values = ConfigValues::check(settings)?;
        let number = |key| values.get::<i64>(key);
        let size = |key| number(key).map(|bytes| bytes as usize);
        let time = |key| number(key).map(|millis| Duration::from_millis(millis as u64));
        // A negative value means no limit. For the `local.` keys, -2 means the topic's overall
        // retention, which applies anyway.
        let retention = |age, bytes| -> Result<Retention> {
            let limit = |key| number(key).map(|limit| u64::try_from(limit).ok());
            Ok(Retention { age: limit(age)?.map(Duration::from_millis), bytes: limit(bytes)? })
        };
        // As in Kafka 3, `difference.max.ms` is the fallback for `before.max.ms` and
        // `after.max.ms`.
        let tolerance = |key| -> Result<i64> {
            Ok(match number(key)? {
                i64::MAX => number("message.timestamp.difference.max.ms").unwrap_or(i64::MAX),
                millis => millis,
            })
        };
        let has_policy = |name| values.list("cleanup.policy").any(|policy| policy == name);
        let compacts = has_policy("compact");
        let max_lag = time("max.compaction.lag.ms")?;
        let segment_age = time("segment.ms")?;
        let compaction = Compaction {
            min_dirty_ratio: values.get("min.cleanable.dirty.ratio")?,
            min_lag: time("min.compaction.lag.ms")?,
            max_lag: Some(max_lag),
            delete_retention: Some(time("delete.retention.ms")?),
        };
        let total = retention("retention.ms", "retention.bytes")?;
        let local = retention("local.retention.ms", "local.retention.bytes")?;
        Ok(Self {
            segment_bytes: size("segment.bytes")? as u64,
            segment_age: if compacts { segment_age.min(max_lag) } else { segment_age },
            segment_jitter: time("segment.jitter.ms")?,
            index_bytes: size("segment.index.bytes")?,
            max_batch_bytes: size("max.message.bytes")?,
            max_inflated_record_bytes: size("max.decompressed.message.bytes")?,
            compression: compression(&values)?,
            flush_messages: number("flush.messages")?,
            flushes_by_time: number("flush.ms")? < i64::MAX,
            log_append_time: values.text("message.timestamp.type") == "LogAppendTime",
            max_millis_before: tolerance("message.timestamp.before.max.ms")?,
            max_millis_after: tolerance("message.timestamp.after.max.ms")?,
            retention: if has_policy("delete") { total } else { Retention::default() },
            // The cleaner must see every older value before it can drop a tombstone.
            local_retention: if compacts { Retention::default() } else { local },
            compaction: compacts.then_some(compaction),
            cleaner_memory: 128 << 20,
            values: values.0,
        })
    }
}

fn compression(values: &ConfigValues) -> Result<Option<Compression>> {
    let at = |codec, level| Compression { codec, level: Some(level) };
    Ok(Some(match values.text("compression.type") {
        "uncompressed" => Codec::None.into(),
        "gzip" => at(Codec::Gzip, values.get("compression.gzip.level")?),
        "snappy" => Codec::Snappy.into(),
        "lz4" => Codec::Lz4.into(),
        "zstd" => at(Codec::Zstd, values.get("compression.zstd.level")?),
        _ => return Ok(None),
    }))
}

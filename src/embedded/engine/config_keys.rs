//! Kafka's topic configs: the values that the embedded log takes, and why it takes no others.

use std::collections::BTreeMap;
use std::str::FromStr;

use crate::base::{Error, Result};
use crate::format::MAX_BATCH_LEN;

const NEVER: &str = "9223372036854775807";
const INT_MAX: i64 = i32::MAX as i64;
const LONG_MAX: i64 = i64::MAX;
/// The longest string that every version of DescribeConfigs can carry.
const MAX_VALUE_LEN: usize = i16::MAX as usize;

/// The values that a config key accepts.
#[derive(Clone, Copy)]
enum ValueRule {
    Number(i64, i64),
    Ratio,
    Boolean,
    OneOf(&'static [&'static str]),
    CleanupPolicies,
    ThrottledReplicas,
    BatchSize,
    FormatVersion,
    /// Only the default value, for the given reason.
    DefaultOnly(&'static str),
}

use ValueRule::*;

/// The keys of Kafka 4.4, each with its default here. Unlike a broker's defaults, these keep
/// records for ever and accept any timestamp.
const KEYS: &[(&str, &str, ValueRule)] = &[
    ("cleanup.policy", "delete", CleanupPolicies),
    ("compression.gzip.level", "-1", OneOf(&["-1", "1", "2", "3", "4", "5", "6", "7", "8", "9"])),
    (
        "compression.lz4.level",
        "9",
        DefaultOnly("the embedded log has only lz4's default compressor"),
    ),
    (
        "compression.type",
        "producer",
        OneOf(&["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"]),
    ),
    ("compression.zstd.level", "3", Number(-131_072, 22)),
    ("delete.retention.ms", "86400000", Number(0, LONG_MAX)),
    (
        "errors.deadletterqueue.group.enable",
        "false",
        DefaultOnly("the embedded log has no share groups"),
    ),
    ("file.delete.delay.ms", "60000", Number(0, LONG_MAX)),
    ("flush.messages", NEVER, Number(1, LONG_MAX)),
    ("flush.ms", NEVER, Number(0, LONG_MAX)),
    ("follower.replication.throttled.replicas", "", ThrottledReplicas),
    ("index.interval.bytes", "4096", Number(0, INT_MAX)),
    ("leader.replication.throttled.replicas", "", ThrottledReplicas),
    ("local.retention.bytes", "-1", Number(-2, LONG_MAX)),
    ("local.retention.ms", "86400000", Number(-2, LONG_MAX)),
    ("max.compaction.lag.ms", NEVER, Number(1, LONG_MAX)),
    ("max.decompressed.message.bytes", "2147483639", Number(1, 2_147_483_639)),
    ("max.message.bytes", "1048588", BatchSize),
    ("message.timestamp.after.max.ms", NEVER, Number(0, LONG_MAX)),
    ("message.timestamp.before.max.ms", NEVER, Number(0, LONG_MAX)),
    ("message.timestamp.type", "CreateTime", OneOf(&["CreateTime", "LogAppendTime"])),
    ("min.cleanable.dirty.ratio", "0.5", Ratio),
    ("min.compaction.lag.ms", "0", Number(0, LONG_MAX)),
    (
        "min.insync.replicas",
        "1",
        DefaultOnly("the embedded log is one node and does not replicate"),
    ),
    ("preallocate", "false", Boolean),
    // Any value is harmless: an upload needs only one of the two lags, and the time lag is always
    // 0.
    ("remote.copy.lag.bytes", "-1", Number(-1, LONG_MAX)),
    (
        "remote.copy.lag.ms",
        "0",
        DefaultOnly("the embedded log uploads each segment once it closes"),
    ),
    ("remote.log.copy.disable", "false", DefaultOnly("the embedded log archives every topic")),
    ("remote.log.delete.on.disable", "false", Boolean),
    ("remote.storage.enable", "true", DefaultOnly("the embedded log archives every topic")),
    ("retention.bytes", "-1", Number(i64::MIN, LONG_MAX)),
    ("retention.ms", "-1", Number(-1, LONG_MAX)),
    ("segment.bytes", "134217728", Number(14, INT_MAX)),
    ("segment.index.bytes", "10485760", Number(4, INT_MAX)),
    ("segment.jitter.ms", "0", Number(0, LONG_MAX)),
    ("segment.ms", "604800000", Number(1, LONG_MAX)),
    ("unclean.leader.election.enable", "false", Boolean),
];

/// Kafka 4 dropped these. They have no default, so they show only where they are set.
const KAFKA_3_KEYS: &[(&str, ValueRule)] = &[
    ("message.downconversion.enable", Boolean),
    ("message.format.version", FormatVersion),
    ("message.timestamp.difference.max.ms", Number(0, LONG_MAX)),
];

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

fn is_replica(item: &str) -> bool {
    let is_number = |text: &str| text.parse::<u32>().is_ok();
    item.split_once(':').is_some_and(|(partition, node)| is_number(partition) && is_number(node))
}

/// Whether a Kafka version such as `2.8-IV1` writes record batches of magic 2.
fn has_magic_2(version: &str) -> bool {
    let mut numbers = version.split(['.', '-']).map(|part| part.parse::<u32>().ok());
    numbers.next().flatten().zip(numbers.next().flatten()).is_some_and(|found| found >= (0, 11))
}

impl ValueRule {
    /// If `value` is not acceptable, returns a description of the values that are.
    fn unmet_requirement(self, value: &str, default: &str) -> Option<String> {
        let within =
            |min, max| value.parse().is_ok_and(|number: i64| (min..=max).contains(&number));
        let (is_valid, wanted) = match self {
            _ if value.len() > MAX_VALUE_LEN => (false, format!("at most {MAX_VALUE_LEN} bytes")),
            Number(min, max) => (within(min, max), format!("a whole number from {min} to {max}")),
            Ratio => (
                value.parse().is_ok_and(|ratio: f64| (0.0..=1.0).contains(&ratio)),
                "from 0 to 1".into(),
            ),
            Boolean => (value.to_ascii_lowercase().parse::<bool>().is_ok(), "true or false".into()),
            OneOf(choices) => (choices.contains(&value), choices.join(" or ")),
            CleanupPolicies => (
                items(value).all(|policy| ["delete", "compact"].contains(&policy)),
                "delete, compact or compact,delete".into(),
            ),
            ThrottledReplicas => (
                value == "*" || items(value).all(is_replica),
                "* or a list of PARTITION:BROKER".into(),
            ),
            BatchSize => (
                within(0, MAX_BATCH_LEN as i64),
                format!(
                    "a whole number from 0 to {MAX_BATCH_LEN}, because Frostline reads no larger \
                     batch"
                ),
            ),
            FormatVersion => (
                has_magic_2(value),
                "0.11.0 or later, because Frostline stores no older message format".into(),
            ),
            DefaultOnly(reason) => {
                (value.eq_ignore_ascii_case(default), format!("{default}, because {reason}"))
            }
        };
        (!is_valid).then_some(wanted)
    }
}

/// Every key's value, as text.
pub struct ConfigValues(pub BTreeMap<&'static str, String>);

impl ConfigValues {
    /// Validates `settings`, and applies them over the defaults. A later setting of a key replaces
    /// an earlier one.
    pub fn check<'a>(settings: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let known =
            || KEYS.iter().copied().chain(KAFKA_3_KEYS.iter().map(|&(key, rule)| (key, "", rule)));
        let mut values: BTreeMap<_, _> =
            KEYS.iter().map(|&(key, default, _)| (key, default.to_owned())).collect();
        for (name, value) in settings.into_iter().collect::<BTreeMap<_, _>>() {
            let (key, default, rule) =
                known().find(|&(key, ..)| key == name).ok_or_else(|| unknown_key_error(name))?;
            let value = value.trim();
            if let Some(wanted) = rule.unmet_requirement(value, default) {
                return Err(Error::usage(format_args!(
                    "{key} is {:?}, and must be {wanted}",
                    format!("{value:.40}")
                )));
            }
            values.insert(key, value.to_owned());
        }
        Ok(Self(values))
    }

    pub fn text(&self, key: &str) -> &str {
        self.0.get(key).map_or("", String::as_str)
    }

    pub fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        items(self.text(key))
    }

    pub fn get<T: FromStr>(&self, key: &str) -> Result<T> {
        self.text(key).parse().map_err(|_| Error::usage(format_args!("{key} is not a number")))
    }
}

fn unknown_key_error(key: &str) -> Error {
    if key == "internal.segment.bytes" {
        return Error::usage("internal.segment.bytes is for Kafka's own tests; set segment.bytes");
    }
    let key = format!("{key:.80}");
    let nearest =
        KEYS.iter().map(|&(known, ..)| known).min_by_key(|known| strsim::levenshtein(known, &key));
    Error::usage(format_args!(
        "unknown topic config `{key}`; the nearest is `{}`",
        nearest.unwrap_or_default()
    ))
}

//! Chooses the configs that a restored topic is created with. No I/O.

use std::collections::BTreeMap;
use std::str::FromStr;

use crate::archive::cluster_metadata::SavedConfigs;
use crate::base::{Error, Result};

/// These decide what a topic accepts and keeps. If the old brokers set one for all topics, and the
/// new ones differ, it is set on the topic.
const KEPT_FROM_BROKERS: [&str; 7] = [
    "cleanup.policy",
    "retention.",
    "delete.retention.ms",
    "min.compaction.lag.ms",
    "max.compaction.lag.ms",
    "max.message.bytes",
    "message.timestamp.",
];
const MIN_INSYNC: &str = "min.insync.replicas";

/// `--topic-config KEY=VALUE`. Without a value, the cluster's default applies.
#[derive(Clone, Debug)]
pub struct ConfigOverride {
    name: String,
    value: String,
}

impl FromStr for ConfigOverride {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, value) = text
            .split_once('=')
            .filter(|(name, _)| !name.trim().is_empty())
            .ok_or_else(|| Error::usage("write KEY=VALUE, or KEY= for the cluster's default"))?;
        Ok(Self { name: name.trim().to_owned(), value: value.trim().to_owned() })
    }
}

/// Returns the configs, and a note on each saved one that could not be kept. `defaults` has every
/// config that the new cluster knows.
pub(super) fn choose(
    saved: &SavedConfigs,
    defaults: &BTreeMap<String, String>,
    replication_factor: i16,
    overrides: &[ConfigOverride],
) -> (BTreeMap<String, String>, Vec<String>) {
    let mut configs = saved.inherited.clone();
    configs.retain(|name, value| {
        KEPT_FROM_BROKERS.iter().any(|it| name.starts_with(it))
            && defaults.get(name).is_some_and(|default| default != value)
    });
    configs.extend(saved.own.clone());
    let is_overridden = |name: &str| overrides.iter().any(|it| it.name == name);
    // The throttles name the old brokers.
    configs.retain(|name, _| !name.ends_with(".throttled.replicas") && !is_overridden(name));

    let unknown = configs.extract_if(.., |name, _| !defaults.contains_key(name));
    let mut notes = Vec::from_iter(
        unknown
            .map(|(name, _)| format!("{name:?} is left out, since this cluster does not know it")),
    );
    if let Some(value) = configs.get_mut(MIN_INSYNC)
        && value.parse().is_ok_and(|wanted: i16| wanted > replication_factor)
    {
        *value = replication_factor.to_string();
        notes.push(format!("{MIN_INSYNC} is lowered to the replication factor, {value}"));
    }
    let given = overrides.iter().filter(|it| !it.value.is_empty());
    configs.extend(given.map(|it| (it.name.clone(), it.value.clone())));
    (configs, notes)
}

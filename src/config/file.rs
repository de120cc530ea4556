//! The config's file as it was when it was read, for noticing what has changed since.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;

use crate::base::FileStamps;

/// What a running server takes from a changed file.
const RELOADED_KEYS: [&str; 3] = ["serve.tls", "serve.client_certificates", "serve.users"];

#[derive(Clone, Debug)]
pub struct ConfigFile {
    pub path: PathBuf,
    pub stamps: FileStamps,
    /// A hash for each top-level key and each key of `[serve]`. The values may be passwords.
    hashes: BTreeMap<String, u64>,
}

impl ConfigFile {
    pub(super) fn new(path: PathBuf, stamps: FileStamps, text: &str) -> Self {
        let mut table: toml::Table = text.parse().unwrap_or_default();
        if let Some(toml::Value::Table(serve)) = table.remove("serve") {
            table.extend(serve.into_iter().map(|(key, value)| (format!("serve.{key}"), value)));
        }
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let hashes =
            table.into_iter().map(|(key, value)| (key, hasher.hash_one(value.to_string())));
        Self { path, stamps, hashes: hashes.collect() }
    }

    /// The keys that differ in `newer`, and that only a restart applies.
    pub fn keys_awaiting_restart<'a>(&'a self, newer: &'a Self) -> BTreeSet<&'a str> {
        let keys = self.hashes.keys().chain(newer.hashes.keys()).map(String::as_str);
        keys.filter(|key| {
            !RELOADED_KEYS.contains(key) && self.hashes.get(*key) != newer.hashes.get(*key)
        })
        .collect()
    }
}

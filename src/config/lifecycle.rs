//! The keys that govern the bucket: `[[topics]]`, `[maintain]` and `[shred]`.

use std::time::Duration;

use super::settings::{bytes_or, duration_or, require};
use super::{Config, Span, keys};
use crate::archive::MasterKeys;
use crate::base::globs::{Rules, first_unreachable};
use crate::base::{Error, Result, resolve_path};
use crate::cleanup::{Compaction, Merging, Policy, Retention};
use crate::maintain;
use crate::shred;
use crate::store::StoreUrl;

impl keys::Topic {
    fn shredding_subject(&self) -> Option<shred::ShredBy> {
        self.shred_by.clone()?.0
    }

    /// As in Kafka, a limit that is not set for the brokers is that of the whole topic. Otherwise
    /// they would keep records that the archive has let go.
    fn local_retention(&self, archived: Retention) -> Result<Retention> {
        let local = Retention {
            age: self.local_retention.and_then(|limit| limit.0).map(|span| span.0),
            bytes: self.local_retention_bytes.and_then(|limit| limit.0).map(|size| size.0),
        };
        require(
            local.age.zip(archived.age).is_none_or(|(local, archived)| local <= archived),
            "local_retention must not be longer than retention",
        )?;
        require(
            local.bytes.zip(archived.bytes).is_none_or(|(local, archived)| local <= archived),
            "local_retention_bytes must not be larger than retention_bytes",
        )?;
        Ok(if local.is_unlimited() { local } else { local.or(archived) })
    }

    fn policy(&self) -> Result<Policy> {
        let retention = Retention {
            age: self.retention.and_then(|limit| limit.0).map(|span| span.0),
            bytes: self.retention_bytes.and_then(|limit| limit.0).map(|size| size.0),
        };
        let default = Compaction::default();
        let compaction = Compaction {
            min_dirty_ratio: self.min_cleanable_dirty_ratio.unwrap_or(default.min_dirty_ratio),
            min_lag: duration_or(self.min_compaction_lag, default.min_lag),
            max_lag: self
                .max_compaction_lag
                .map_or(default.max_lag, |limit| limit.0.map(|span| span.0)),
            delete_retention: self.delete_retention.map(|span| span.0).or(default.delete_retention),
        };
        let (compacts, deletes) =
            self.cleanup.map_or((false, true), |cleanup| (cleanup.compacts, cleanup.deletes));
        let has_compaction_settings = self.delete_retention.or(self.min_compaction_lag).is_some()
            || self.min_cleanable_dirty_ratio.is_some()
            || self.max_compaction_lag.is_some();
        require(
            compacts || !has_compaction_settings,
            "its compaction settings have no effect without cleanup = \"compact\"",
        )?;
        require(
            deletes || retention.is_unlimited(),
            "its retention has no effect without cleanup = \"compact,delete\"",
        )?;
        require(
            (0.0..=1.0).contains(&compaction.min_dirty_ratio),
            "min_cleanable_dirty_ratio must be from 0 to 1",
        )?;
        require(
            self.max_compaction_lag.is_none()
                || compaction.max_lag.is_none_or(|max| max >= compaction.min_lag),
            "max_compaction_lag must be at least min_compaction_lag",
        )?;
        require(
            !compacts || self.shredding_subject().is_none(),
            "shred_by cannot go together with compaction, which must read the keys; choose one",
        )?;
        require(
            !compacts || self.bypass_broker_after.is_none(),
            "bypass_broker_after has no effect with compaction, where the broker always answers",
        )?;
        Ok(Policy {
            retention,
            local_retention: self.local_retention(retention)?,
            compaction: compacts.then_some(compaction),
            never_compacts: self.cleanup.is_some() && !compacts,
        })
    }
}

/// A `[[topics]]` rule that sets `dedup_window`.
pub struct DedupWindow<'a> {
    pub pattern: &'a str,
    /// How long consumers remember events. `None` is for ever.
    pub window: Option<Span>,
    /// How far back a replay can reach. `None` is for ever.
    pub retention: Option<Span>,
}

/// The `[shred]` table, with its master keys read from their files.
pub struct KeySettings {
    pub store: StoreUrl,
    pub masters: MasterKeys,
    pub erase_delay: Duration,
}

impl Config {
    /// Builds one value for each `[[topics]]` rule. An error names the rule.
    pub(super) fn rules<T>(&self, rule: impl Fn(&keys::Topic) -> Result<T>) -> Result<Rules<T>> {
        let each = self.topics.iter().map(|topic| {
            let found = rule(topic).map_err(|error| {
                error.at(format_args!("[[topics]] with match = {:?}", topic.pattern.text))
            });
            Ok((topic.pattern.globs.clone(), found?))
        });
        each.collect::<Result<_>>().map(Rules)
    }

    /// Fails on an invalid rule, or on a rule that can never apply. Ignoring such a rule could
    /// leave in clear a topic that it was meant to seal.
    pub(super) fn check_rules(&self) -> Result<()> {
        let patterns: Vec<&str> =
            self.topics.iter().map(|topic| topic.pattern.text.as_str()).collect();
        if let Some(nth) = first_unreachable(&patterns) {
            let cause = match first_unreachable(&patterns[nth..=nth]) {
                Some(_) => {
                    "it matches no legal topic name; write one pattern, such as \"orders.*\" or \"{a,b}\""
                }
                None => {
                    "an earlier rule matches every topic that it does, and the first match wins; move it up"
                }
            };
            return Err(
                Error::usage(cause).at(format_args!("[[topics]] with match = {:?}", patterns[nth]))
            );
        }
        self.policies().and(self.shredding()).map(drop)
    }

    pub fn policies(&self) -> Result<Rules<Policy>> {
        self.rules(keys::Topic::policy)
    }

    /// The rules that set `dedup_window`.
    pub fn dedup_windows(&self) -> Vec<DedupWindow<'_>> {
        let each = self.topics.iter().filter_map(|topic| {
            Some(DedupWindow {
                pattern: &topic.pattern.text,
                window: topic.dedup_window?.0,
                retention: topic.retention.and_then(|limit| limit.0),
            })
        });
        each.collect()
    }

    pub fn shredding(&self) -> Result<Rules<shred::ShredChoice>> {
        self.rules(|topic| {
            require(
                topic.shredding_subject().is_some() || topic.without_subject.is_none(),
                "without_subject has no effect without shred_by",
            )?;
            require(
                topic.shredding_subject().is_none() || self.shred.is_some(),
                "shred_by needs a [shred] table with key_store and master_key_file",
            )?;
            let without_subject = topic.without_subject.unwrap_or_default();
            Ok(match topic.shredding_subject() {
                Some(by) => shred::ShredChoice::Sealed(shred::ShredRule { by, without_subject }),
                None if topic.shred_by.is_some() => shred::ShredChoice::Clear,
                None => shred::ShredChoice::Unspecified,
            })
        })
    }

    pub fn maintain(&self) -> Result<maintain::Settings> {
        let default = maintain::Settings::default();
        let empty_table = keys::Maintain::default();
        let keys = self.maintain.as_ref().unwrap_or(&empty_table);
        let settings = maintain::Settings {
            policies: self.policies()?,
            interval: duration_or(keys.interval, default.interval),
            delete_grace: duration_or(keys.delete_grace, default.delete_grace),
            sweep_interval: duration_or(keys.delete_grace, default.sweep_interval),
            merging: Merging {
                below: bytes_or(keys.merge_below, default.merging.below),
                up_to: bytes_or(keys.merge_up_to, default.merging.up_to),
            },
            cleaner_memory: bytes_or(keys.cleaner_memory, default.cleaner_memory),
            ..default
        };
        require(!settings.interval.is_zero(), "maintain.interval must be above zero")?;
        require(
            settings.cleaner_memory >= 1 << 20,
            "maintain.cleaner_memory must be at least 1MiB",
        )?;
        require(
            settings.merging.below <= 256 << 20,
            "maintain.merge_below may be at most 256MiB, since sources are held in memory",
        )?;
        require(settings.merging.up_to <= 4 << 30, "maintain.merge_up_to may be at most 4GiB")
            .map(|()| settings)
    }

    /// `None` without a `[shred]` table.
    pub fn keys(&self) -> Result<Option<KeySettings>> {
        let Some(keys) = &self.shred else { return Ok(None) };
        let directory_url = |url: &StoreUrl| match url {
            StoreUrl::File(path) => format!("{}/", resolve_path(path).display()),
            other => format!("{other}/"),
        };
        let key_store = directory_url(&keys.key_store);
        let archive = directory_url(self.store()?);
        require(
            !key_store.starts_with(&archive) && !archive.starts_with(&key_store),
            "shred.key_store must lie apart from the store, or every copy of the archive would hold the keys",
        )?;
        let erase_delay = duration_or(keys.erase_delay, Duration::from_secs(60));
        require(
            erase_delay >= Duration::from_millis(100),
            "shred.erase_delay must be at least 100ms",
        )?;
        let masters =
            MasterKeys::read("shred", &keys.master_key_file, &keys.previous_master_key_files)?;
        Ok(Some(KeySettings { store: keys.key_store.clone(), masters, erase_delay }))
    }
}

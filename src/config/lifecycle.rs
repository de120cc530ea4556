//! The keys that govern the bucket: `[[topics]]`, `[maintain]` and `[shred]`.

use std::time::Duration;

use super::settings::{bytes, require, resolved, time};
use super::{Config, Span, keys};
use crate::base::globs::{Rules, first_unreachable};
use crate::base::{Error, Result};
use crate::cleanup::{Compaction, Merging, Policy, Retention};
use crate::maintain;
use crate::shred::{self, Masters};
use crate::store::StoreUrl;

impl keys::Topic {
    fn subject(&self) -> Option<shred::ShredBy> {
        self.shred_by.clone()?.0
    }

    fn policy(&self) -> Result<Policy> {
        let retention = Retention {
            age: self.retention.and_then(|limit| limit.0).map(|span| span.0),
            bytes: self.retention_bytes.and_then(|limit| limit.0).map(|size| size.0),
        };
        let default = Compaction::default();
        let compaction = Compaction {
            min_dirty_ratio: self.min_cleanable_dirty_ratio.unwrap_or(default.min_dirty_ratio),
            min_lag: time(self.min_compaction_lag, default.min_lag),
            max_lag: self
                .max_compaction_lag
                .map_or(default.max_lag, |limit| limit.0.map(|span| span.0)),
            delete_retention: self.delete_retention.map(|span| span.0).or(default.delete_retention),
        };
        let (compacts, deletes) =
            self.cleanup.map_or((false, true), |cleanup| (cleanup.compacts, cleanup.deletes));
        let tuned = self.delete_retention.or(self.min_compaction_lag).is_some()
            || self.min_cleanable_dirty_ratio.is_some()
            || self.max_compaction_lag.is_some();
        require(
            compacts || !tuned,
            "its compaction settings have no effect without cleanup = \"compact\"",
        )?;
        require(
            deletes || retention == Retention::default(),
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
            !compacts || self.subject().is_none(),
            "shred_by cannot go together with compaction, which must read the keys; choose one",
        )?;
        Ok(Policy {
            retention,
            compaction: compacts.then_some(compaction),
            never_compacts: self.cleanup.is_some() && !compacts,
        })
    }
}

pub struct KeySettings {
    pub store: StoreUrl,
    pub masters: Masters,
    pub erase_delay: Duration,
}

impl Config {
    pub(super) fn rules<T>(&self, rule: impl Fn(&keys::Topic) -> Result<T>) -> Result<Rules<T>> {
        let each = self.topics.iter().map(|topic| {
            let found = rule(topic).map_err(|error| {
                error.at(format_args!("[[topics]] with match = {:?}", topic.pattern.0))
            });
            Ok((topic.pattern.1.clone(), found?))
        });
        each.collect::<Result<_>>().map(Rules)
    }

    /// A rule that never applies was meant to do something, perhaps to seal a topic.
    pub(super) fn check_rules(&self) -> Result<()> {
        let patterns: Vec<&str> =
            self.topics.iter().map(|topic| topic.pattern.0.as_str()).collect();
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

    /// For each rule with a `dedup_window`: its pattern, that window, and how far back a replay can
    /// reach. `None` is for ever.
    pub fn dedup_windows(&self) -> Vec<(&str, Option<Span>, Option<Span>)> {
        let each = self.topics.iter().filter_map(|topic| {
            Some((
                &*topic.pattern.0,
                topic.dedup_window?.0,
                topic.retention.and_then(|limit| limit.0),
            ))
        });
        each.collect()
    }

    pub fn shredding(&self) -> Result<Rules<shred::ShredChoice>> {
        self.rules(|topic| {
            require(
                topic.subject().is_some() || topic.without_subject.is_none(),
                "without_subject has no effect without shred_by",
            )?;
            require(
                topic.subject().is_none() || self.shred.is_some(),
                "shred_by needs a [shred] table with key_store and master_key_file",
            )?;
            let without_subject = topic.without_subject.unwrap_or_default();
            Ok(match topic.subject() {
                Some(by) => shred::ShredChoice::Sealed(shred::Rule { by, without_subject }),
                None if topic.shred_by.is_some() => shred::ShredChoice::Clear,
                None => shred::ShredChoice::Unsaid,
            })
        })
    }

    pub fn maintain(&self) -> Result<maintain::Settings> {
        let (default, blank) = (maintain::Settings::default(), keys::Maintain::default());
        let keys = self.maintain.as_ref().unwrap_or(&blank);
        let settings = maintain::Settings {
            policies: self.policies()?,
            interval: time(keys.interval, default.interval),
            delete_grace: time(keys.delete_grace, default.delete_grace),
            sweep_interval: time(keys.delete_grace, default.sweep_interval),
            merging: Merging {
                below: bytes(keys.merge_below, default.merging.below),
                up_to: bytes(keys.merge_up_to, default.merging.up_to),
            },
            cleaner_memory: bytes(keys.cleaner_memory, default.cleaner_memory),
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
        let place = |url: &StoreUrl| match url {
            StoreUrl::File(path) => format!("{}/", resolved(path).display()),
            other => format!("{other}/"),
        };
        let (own, archive) = (place(&keys.key_store), place(self.store()?));
        require(
            !own.starts_with(&archive) && !archive.starts_with(&own),
            "shred.key_store must lie apart from the store, or every copy of the archive would hold the keys",
        )?;
        let erase_delay = time(keys.erase_delay, Duration::from_secs(60));
        require(
            erase_delay >= Duration::from_millis(100),
            "shred.erase_delay must be at least 100ms",
        )?;
        let masters = Masters::read(
            std::iter::once(&keys.master_key_file).chain(&keys.previous_master_key_files),
        )?;
        Ok(Some(KeySettings { store: keys.key_store.clone(), masters, erase_delay }))
    }
}

//! Checks the keys against each other, and builds each module's settings.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Config, Size, Span, keys};
use crate::archive::{MasterKeys, UploadSettings};
use crate::base::globs::TopicFilter;
use crate::base::{Error, Result, resolve_path};
use crate::offload;
use crate::protocol::{Address, ListenerLimits};
use crate::serve::tiered::ReadSettings;
use crate::store::{self, Deadlines, StoreUrl};

pub(super) fn bytes_or(value: Option<Size>, default: u64) -> u64 {
    value.map_or(default, |size| size.0)
}

pub(super) fn duration_or(value: Option<Span>, default: Duration) -> Duration {
    value.map_or(default, |span| span.0)
}

/// Fails with a usage error unless the condition holds.
pub(super) fn require(holds: bool, message: &str) -> Result<()> {
    holds.then_some(()).ok_or_else(|| Error::usage(message))
}

fn resolve_pin_dir(dir: &Path) -> PathBuf {
    if dir.starts_with(offload::PARENT) { dir.to_owned() } else { resolve_path(dir) }
}

impl Config {
    /// Whether it has a source for an offloader.
    pub fn offloads(&self) -> bool {
        !self.offload.log_dirs.is_empty() || self.offload.from_cluster
    }

    pub fn store(&self) -> Result<&StoreUrl> {
        self.store
            .as_ref()
            .ok_or_else(|| Error::usage("name a store with --store, or `store` in the config"))
    }

    pub fn storage(&self) -> Result<store::Options> {
        let default = Deadlines::default();
        let deadlines = Deadlines {
            base: duration_or(self.storage.timeout, default.base),
            min_bytes_per_second: bytes_or(self.storage.min_rate, default.min_bytes_per_second),
        };
        let positive = !deadlines.base.is_zero() && deadlines.min_bytes_per_second > 0;
        require(positive, "storage.timeout and storage.min_rate must be above zero")?;
        let keys::Storage { class, encryption_key, .. } = &self.storage;
        Ok(store::Options {
            deadlines,
            storage_class: class.clone(),
            encryption_key: encryption_key.clone(),
            unquoted_etags: self.storage.unquoted_etags,
        })
    }

    /// The archive's master keys. `None` without an `[encryption]` table.
    pub fn master_keys(&self) -> Result<Option<MasterKeys>> {
        let read = |keys: &keys::Encryption| {
            MasterKeys::read("encryption", &keys.master_key_file, &keys.previous_master_key_files)
        };
        self.encryption.as_ref().map(read).transpose()
    }

    /// The default leaves background work a tenth of a contended core. With the lowest priority, a
    /// broker that is busy for hours would stop its own uploads.
    pub fn background_nice(&self) -> Result<u8> {
        let nice = u8::try_from(self.background_nice.unwrap_or(10)).ok().filter(|&nice| nice <= 19);
        nice.ok_or_else(|| Error::usage("background_nice must be from 0 to 19"))
    }

    pub fn data_dir(&self) -> PathBuf {
        resolve_path(self.data_dir.as_deref().unwrap_or(Path::new("frostline-data")))
    }

    pub fn embedded(&self) -> crate::embedded::Settings {
        let keys = &self.embedded;
        let mut topic_defaults = Default::default();
        flatten("", &keys.topic_defaults, &mut topic_defaults);
        crate::embedded::Settings {
            dir: self.data_dir().join("log"),
            auto_create_topics: keys.auto_create_topics.unwrap_or(true),
            partitions: keys.partitions.map_or(1, |count| count.get().into()),
            topic_defaults,
            min_free_space: self.offload.min_free_space.unwrap_or(offload::FreeSpace::DEFAULT),
            archive_is_lost: false,
        }
    }

    pub fn offload(&self) -> Result<offload::Settings> {
        let keys = &self.offload;
        let log_dirs: Vec<PathBuf> = keys.log_dirs.iter().map(|dir| resolve_path(dir)).collect();
        let default = offload::Settings::new(log_dirs, self.data_dir());
        let settings = offload::Settings {
            cluster: self.cluster_source()?,
            uses_data_dir: !keys.from_cluster || self.data_dir.is_some(),
            pin_dirs: keys.pin_dirs.iter().map(|dir| resolve_pin_dir(dir)).collect(),
            topics: self.offloaded_topics()?,
            policies: self.policies()?,
            shredding: self.shredding()?,
            max_lag: duration_or(keys.max_lag, default.max_lag),
            takeover_after: duration_or(keys.takeover_after, default.takeover_after),
            rescan_interval: duration_or(keys.rescan_interval, default.rescan_interval),
            pin_limit: keys.pin_limit.and_then(|limit| limit.0).map(|size| size.0),
            min_free_space: keys.min_free_space.unwrap_or(default.min_free_space),
            parallel_partitions: keys
                .parallel_partitions
                .map_or(default.parallel_partitions, |n| n.get().min(1024)),
            uploads: UploadSettings {
                part_size: bytes_or(keys.part_size, default.uploads.part_size),
                memory: bytes_or(keys.upload_memory, default.uploads.memory),
                bytes_per_second: keys.upload_rate.map(|size| size.0),
            },
            ..default
        };
        self.check_offload(&settings).map(|()| settings)
    }

    pub fn offloaded_topics(&self) -> Result<TopicFilter> {
        let rules: Vec<_> = self.topics.iter().map(|topic| topic.pattern.text.clone()).collect();
        Ok(TopicFilter {
            include: self.offload.topics.clone(),
            exclude: self.offload.exclude_topics.clone(),
            internal: self.offload.internal_topics,
            rules: rules.try_into()?,
        })
    }

    fn check_offload(&self, settings: &offload::Settings) -> Result<()> {
        let offload::Settings { log_dirs, uploads, .. } = settings;
        require(
            self.offloads(),
            "name the broker's log dir with --log-dir, or offload.log_dirs; without access to its \
             disk, name the broker with --cluster",
        )?;
        let distinct = log_dirs.iter().enumerate().all(|(nth, dir)| !log_dirs[..nth].contains(dir));
        require(distinct, "a log dir is named twice")?;
        let paired = settings.pin_dirs.is_empty() || settings.pin_dirs.len() == log_dirs.len();
        require(paired, "offload.pin_dirs needs one entry for each of offload.log_dirs, in order")?;
        require(
            (5 << 20..=1 << 30).contains(&uploads.part_size),
            "offload.part_size must be from 5MiB to 1GiB",
        )?;
        require(
            uploads.bytes_per_second != Some(0),
            "offload.upload_rate must be above zero, or left out",
        )?;
        let store =
            if let StoreUrl::File(path) = self.store()? { Some(resolve_path(path)) } else { None };
        for frostline_dir in settings.pin_dirs.iter().chain([&settings.data_dir]).chain(&store) {
            log_dirs.iter().try_for_each(|entry| offload::check_outside(frostline_dir, entry))?;
        }
        Ok(())
    }

    pub fn listen(&self) -> Address {
        self.serve.listen.clone().unwrap_or(Address { host: "127.0.0.1".into(), port: 9092 })
    }

    pub fn cache_size(&self) -> u64 {
        bytes_or(self.serve.cache_size, if self.data_dir.is_some() { 2 << 30 } else { 256 << 20 })
    }

    pub fn refresh_interval(&self) -> Duration {
        duration_or(self.serve.refresh_interval, Duration::from_secs(1))
    }

    pub fn reads(&self) -> Result<ReadSettings> {
        let quota = self.serve.archive_read_quota.map(|size| size.0);
        require(quota != Some(0), "serve.archive_read_quota must be above zero, or left out")?;
        Ok(ReadSettings {
            on_gap: self.serve.on_gap,
            quota,
            read_ahead: bytes_or(self.serve.read_ahead, 128 << 20),
        })
    }

    pub fn limits(&self) -> Result<ListenerLimits> {
        let keys = &self.serve;
        let default = ListenerLimits::default();
        let limits = ListenerLimits {
            max_connections: keys.max_connections.map_or(default.max_connections, Into::into),
            max_request_size: bytes_or(keys.max_request_size, default.max_request_size as u64)
                as usize,
            request_memory: bytes_or(keys.request_memory, default.request_memory),
            fetch_memory: bytes_or(keys.fetch_memory, default.fetch_memory),
            handshake_timeout: duration_or(keys.handshake_timeout, default.handshake_timeout),
            idle_timeout: duration_or(keys.idle_timeout, default.idle_timeout),
            stall_timeout: duration_or(keys.stall_timeout, default.stall_timeout),
        };
        let timeouts = [limits.handshake_timeout, limits.idle_timeout, limits.stall_timeout];
        require(
            !timeouts.contains(&Duration::ZERO),
            "the timeouts under [serve] must be above zero",
        )?;
        let fits = limits.max_request_size as u64 <= limits.request_memory;
        require(fits, "serve.request_memory must be at least serve.max_request_size")
            .map(|()| limits)
    }
}

/// Joins nested keys with dots, because TOML reads an unquoted `segment.bytes` as a table within a
/// table.
fn flatten(prefix: &str, table: &toml::Table, into: &mut crate::embedded::Configs) {
    for (key, value) in table {
        match value {
            toml::Value::Table(inner) => flatten(&format!("{prefix}{key}."), inner, into),
            other => drop(into.insert(
                format!("{prefix}{key}"),
                other.as_str().map_or(other.to_string(), str::to_owned),
            )),
        }
    }
}

//! Opens the stores, the offloader and the maintainer that a config describes, on the real disk,
//! clock and network.

use std::fs::File;
use std::sync::Arc;

use crate::archive::{Archive, ChunkCache};
use crate::base::{Error, OsDisk, Result, System, blocking, lock_dir};
use crate::client::Client;
use crate::config::Config;
use crate::maintain::cluster::ClusterMaintainer;
use crate::maintain::{self, Maintainer};
use crate::offload::{self, Offloader};
use crate::shred::KeyStore;
use crate::store::{Options, Store, StoreUrl, environment};

/// A chunk cache size that is enough for commands that read each chunk once, with a little
/// read-ahead.
pub const SMALL_CACHE: u64 = 128 << 20;

const KEY_STORE_ENV_PREFIX: &str = "FROSTLINE_KEY_STORE_";

pub fn open_store(url: &StoreUrl, options: &Options) -> Result<Store> {
    blocking(|| Store::open(url, &environment(), options))
}

pub fn open_archive(config: &Config, cache_bytes: u64) -> Result<Archive> {
    open_archive_at(config.store()?, config, ChunkCache::in_memory(cache_bytes))
}

pub fn open_archive_at(url: &StoreUrl, config: &Config, cache: ChunkCache) -> Result<Archive> {
    let mut archive =
        Archive::with_cache(open_store(url, &config.storage()?)?, System::real(), cache);
    archive.compression = config.storage.compression;
    archive.master_keys = config.master_keys()?;
    Ok(archive)
}

/// Opens a store that is not the archive's. If any variable begins with `env_prefix`, it sees only
/// those variables, so that its credentials never mix with the archive's.
pub fn open_other_store(url: &StoreUrl, env_prefix: &str, config: &Config) -> Result<Store> {
    // The archive's class and encryption key may not exist in this store's cloud.
    let options = Options { storage_class: None, encryption_key: None, ..config.storage()? };
    let own = environment()
        .into_iter()
        .filter_map(|(name, value)| Some((name.strip_prefix(env_prefix)?.to_owned(), value)));
    let own = Vec::from_iter(own);
    if own.is_empty() {
        return open_store(url, &options);
    }
    blocking(|| Store::open(url, &own, &options)).map_err(|error| {
        error.remedy(format_args!("for this store, each name begins with {env_prefix}"))
    })
}

/// `None` without a `[shred]` table.
pub fn open_keys(config: &Config) -> Result<Option<Arc<KeyStore>>> {
    let Some(settings) = config.keys()? else { return Ok(None) };
    let store = open_other_store(&settings.store, KEY_STORE_ENV_PREFIX, config)?;
    Ok(Some(KeyStore::new(store, System::real(), settings.masters, settings.erase_delay)))
}

pub fn require_keys(config: &Config) -> Result<Arc<KeyStore>> {
    open_keys(config)?.ok_or_else(|| {
        Error::usage(
            "this needs --config, with a [shred] table that names key_store and master_key_file",
        )
    })
}

/// Keeps other processes out of an offloader's data directory, if it uses one.
pub fn lock_data_dir(settings: &offload::Settings) -> Result<Option<File>> {
    settings.uses_data_dir.then(|| blocking(|| lock_dir(&settings.data_dir))).transpose()
}

pub fn open_offloader(
    config: &Config,
    archive: &Archive,
    settings: offload::Settings,
) -> Result<Offloader> {
    let keys = open_keys(config)?;
    blocking(|| Offloader::new(archive.clone(), keys, Arc::new(OsDisk), settings))
}

/// Frostline's own Kafka client. `None` without a `[cluster]` table.
pub fn open_client(config: &Config) -> Result<Option<Arc<Client>>> {
    Ok(config.client()?.map(|settings| Arc::new(Client::new(settings, System::real()))))
}

/// `None` without a `[cluster]` table.
pub fn open_cluster(config: &Config, archive: &Archive) -> Result<Option<ClusterMaintainer>> {
    let Some(client) = open_client(config)? else { return Ok(None) };
    Ok(Some(ClusterMaintainer::new(client, archive.clone(), config.cluster_maintenance()?)))
}

/// Like `open_cluster`, with the key store if a rule evicts. Other maintainers need no master key.
pub fn open_cluster_to_evict(
    config: &Config,
    archive: &Archive,
) -> Result<Option<ClusterMaintainer>> {
    let Some(cluster) = open_cluster(config, archive)? else { return Ok(None) };
    let keys = if config.evicting_rules()?.is_empty() { None } else { open_keys(config)? };
    Ok(Some(cluster.with_keys(keys)))
}

/// What to tell a maintainer whose rules ask for eviction, and which has no login.
pub fn missing_login_warning(config: &Config) -> Result<Option<&'static str>> {
    let is_ignored = config.cluster.is_none() && !config.evicting_rules()?.is_empty();
    Ok(is_ignored.then_some(
        "local retention has no effect, and nothing is evicted, unless a maintainer has --cluster or \
         a [cluster] table",
    ))
}

/// Also returns a guard, to be kept while the maintainer runs. It holds the lock on the upload
/// journal's directory, or the temporary directory that replaces it.
pub fn open_maintainer(
    config: &Config,
    settings: maintain::Settings,
) -> Result<(Maintainer, impl Send + use<>)> {
    let archive = open_archive(config, SMALL_CACHE)?;
    let dir = config.data_dir().join("maintain");
    let keeps_journal = config.data_dir.is_some() && !settings.dry_run;
    blocking(|| {
        // A second maintainer on one data directory uses a temporary journal.
        let lock = keeps_journal.then(|| lock_dir(&dir).ok()).flatten();
        let scratch =
            lock.is_none().then(tempfile::tempdir).transpose().map_err(Error::unavailable)?;
        let journal = scratch.as_ref().map_or(dir, |it| it.path().to_owned()).join("uploads");
        Ok((Maintainer::new(archive, Arc::new(OsDisk), journal, settings)?, (lock, scratch)))
    })
}

//! Reads and writes the key store, through a cache that shows every erasure within the erase delay.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};

use super::shard::{IdGenerator, KeyStoreObject, Root, Shard, ShardId, SubjectId};
use crate::archive::{Key, MasterKeys};
use crate::base::{Error, ErrorKind, Freshness, IfPresent, LoadingCache, Result, System};
use crate::store::{Condition, Store, Version};

pub(super) const ROOT: &str = "root";
pub(super) const PARALLEL_CALLS: usize = 32;
const MAX_OBJECT_LEN: u64 = 64 << 20;
/// Enough for four million subjects.
const CACHE_BYTES: u64 = 256 << 20;
const MAX_CONFLICT_RETRIES: u32 = 16;
/// Cached shards expire, so that readers see an erasure even if it was interrupted before it
/// updated the root.
const SHARD_FRESHNESS: Freshness =
    Freshness { refresh_after: Duration::from_secs(3600), usable_for: Duration::from_secs(7200) };
const UNCACHED: Freshness = Freshness::within(Duration::ZERO);

/// A key store object, as it was last read or written.
pub(super) struct LoadedObject<T> {
    pub contents: T,
    version: Version,
    /// Which master key wraps it. 0 is the current key.
    pub master_index: usize,
    /// When the request was sent. The contents are at least this recent.
    requested_at: Instant,
}

pub(super) type LoadedShards = HashMap<ShardId, Arc<LoadedObject<Shard>>>;

/// The key store, which holds every subject's key, and this process's cache of it.
pub struct KeyStore {
    pub(super) store: Store,
    pub(super) system: System,
    masters: MasterKeys,
    /// The longest time for which a reader may go on using an erased key.
    pub erase_delay: Duration,
    /// Set once the store has passed its checks.
    pub(super) id_generator: OnceCell<Arc<IdGenerator>>,
    root: LoadingCache<(), Arc<LoadedObject<Root>>>,
    pub(super) shards: LoadingCache<ShardId, Arc<LoadedObject<Shard>>>,
    /// Keys that this process has generated and not stored yet. All its partitions use the same key
    /// for a new subject.
    pub(super) unstored_keys: Mutex<HashMap<SubjectId, Key>>,
}

impl KeyStore {
    pub fn new(
        store: Store,
        system: System,
        masters: MasterKeys,
        erase_delay: Duration,
    ) -> Arc<Self> {
        Arc::new(Self {
            store,
            system,
            masters,
            erase_delay,
            id_generator: OnceCell::new(),
            root: LoadingCache::new(CACHE_BYTES, |_| 0),
            shards: LoadingCache::new(CACHE_BYTES, |shard| shard.contents.memory_bytes()),
            unstored_keys: Mutex::default(),
        })
    }

    /// The same key store, as a new process would see it.
    pub fn with_empty_caches(&self) -> Arc<Self> {
        Self::new(self.store.clone(), self.system.clone(), self.masters.clone(), self.erase_delay)
    }

    pub(super) async fn find<T: KeyStoreObject>(
        &self,
        name: &str,
    ) -> Result<Option<LoadedObject<T>>> {
        let requested_at = Instant::now();
        let Some((bytes, version)) = self.store.get(name, MAX_OBJECT_LEN).await.if_present()?
        else {
            return Ok(None);
        };
        let decode = |(plain, master_index): (Vec<u8>, _)| {
            Ok(Some(LoadedObject {
                contents: T::decode(&plain).map_err(Error::damaged)?,
                version,
                master_index,
                requested_at,
            }))
        };
        self.masters
            .unwrap(name, &bytes)
            .and_then(decode)
            .map_err(|error| self.error_at(name, error))
    }

    /// Like `find`, but a missing object is an error. Only an erasure mark means that a subject was
    /// erased.
    pub(super) async fn read<T: KeyStoreObject>(&self, name: &str) -> Result<LoadedObject<T>> {
        let absent = || {
            Error::refused("it does not exist; check shred.key_store, or put it back from a backup")
        };
        self.find(name).await?.ok_or_else(|| self.error_at(name, absent()))
    }

    /// Adds the object's URL to an error. `Damaged` becomes `Refused`, because the archive itself
    /// is intact, and consumers can go on once the key store is restored.
    pub(super) fn error_at(&self, name: &str, error: Error) -> Error {
        let error = error.at(self.store.url_of(name));
        if error.kind() == ErrorKind::Damaged {
            Error::refused(error).remedy("put it back from a backup")
        } else {
            error
        }
    }

    pub(super) async fn write(
        &self,
        name: &str,
        contents: &impl KeyStoreObject,
        master_index: usize,
        condition: Condition,
    ) -> Result<Version> {
        let bytes = self.masters.wrap(master_index, name, contents.encode())?;
        if bytes.len() as u64 > MAX_OBJECT_LEN {
            return Err(self.error_at(name, Error::refused("the key store is full")));
        }
        self.store.put(name, vec![bytes], condition).await
    }

    /// Applies `edit` with a conditional write, and repeats it after a conflict. `cached` saves the
    /// first read. Unless `rewrap` is set, the object keeps its master key, since other processes
    /// may not have the current key yet.
    pub(super) async fn update<T: KeyStoreObject>(
        &self,
        name: &str,
        mut cached: Option<Arc<LoadedObject<T>>>,
        rewrap: bool,
        edit: impl Fn(&mut T),
    ) -> Result<Arc<LoadedObject<T>>> {
        let mut failures = 0;
        loop {
            let before = match cached.take() {
                Some(cached) => cached,
                None => Arc::new(self.read(name).await?),
            };
            let mut contents = before.contents.clone();
            let master_index = if rewrap { 0 } else { before.master_index };
            edit(&mut contents);
            if contents == before.contents && master_index == before.master_index {
                return Ok(before);
            }
            let requested_at = Instant::now();
            match self
                .write(name, &contents, master_index, Condition::Unchanged(before.version.clone()))
                .await
            {
                Ok(version) => {
                    return Ok(Arc::new(LoadedObject {
                        contents,
                        version,
                        master_index,
                        requested_at,
                    }));
                }
                Err(error)
                    if error.kind() == ErrorKind::Conflict && failures < MAX_CONFLICT_RETRIES => {}
                Err(error) => return Err(error),
            }
            if failures > 0 {
                sleep(self.system.backoff(failures, Duration::from_secs(1))).await;
            }
            failures += 1;
        }
    }

    /// The root as it was less than `erase_delay` ago.
    async fn recent_root(self: &Arc<Self>) -> Result<Arc<LoadedObject<Root>>> {
        let usual =
            Freshness { refresh_after: self.erase_delay / 4, usable_for: self.erase_delay / 2 };
        for freshness in [usual, UNCACHED] {
            let keys = self.clone();
            let root = self
                .root
                .get((), freshness, || async move { keys.read(ROOT).await.map(Arc::new) })
                .await?;
            if root.requested_at.elapsed() < self.erase_delay {
                return Ok(root);
            }
        }
        Err(self
            .error_at(ROOT, Error::unavailable("reading it takes longer than shred.erase_delay")))
    }

    /// How many subjects have been erased. Whatever is opened after this call lacks them all.
    #[cfg(feature = "parquet")]
    pub async fn erasures(self: &Arc<Self>) -> Result<u64> {
        let root = self.recent_root().await?;
        Ok(ShardId::all().map(|id| u64::from(root.contents.erasures(id))).sum())
    }

    /// Returns the `wanted` shards, each with every erasure that is older than `erase_delay`. With
    /// `latest`, each is read from the store after this call began.
    pub(super) async fn load(
        self: &Arc<Self>,
        wanted: BTreeSet<ShardId>,
        latest: bool,
    ) -> Result<LoadedShards> {
        let started = Instant::now();
        let root = self.recent_root().await?;
        let root = &root.contents;
        let loads = wanted.into_iter().map(|id| async move {
            // An attempt may join a load that began too early to be recent enough. The load after
            // that cannot have, so three attempts suffice.
            for freshness in [if latest { UNCACHED } else { SHARD_FRESHNESS }, UNCACHED, UNCACHED] {
                let keys = self.clone();
                let shard = self
                    .shards
                    .get(id, freshness, || async move {
                        keys.read::<Shard>(&id.object_name()).await.map(Arc::new)
                    })
                    .await?;
                if shard.contents.erasures >= root.erasures(id)
                    && (!latest || shard.requested_at >= started)
                {
                    return Ok((id, shard));
                }
            }
            let error = Error::refused(
                "it lacks an erasure that was made; repeat the erasures since its backup",
            );
            Err(self.error_at(&id.object_name(), error))
        });
        futures::stream::iter(loads.collect::<Vec<_>>())
            .buffer_unordered(PARALLEL_CALLS)
            .try_collect()
            .await
    }
}

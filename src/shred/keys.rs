//! The key store, and a cache of it that is never older than the erase delay allows.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};

use super::master::{Key, Masters};
use super::shard::{Contents, Naming, Root, Shard, ShardId, SubjectId};
use crate::base::{Error, ErrorKind, Freshness, IfPresent, LoadingCache, Result, System};
use crate::store::{Condition, Store, Version};

pub(super) const ROOT: &str = "root";
pub(super) const PARALLEL_CALLS: usize = 32;
const MAX_OBJECT_LEN: u64 = 64 << 20;
/// Enough for four million subjects.
const CACHE_BYTES: u64 = 256 << 20;
const ATTEMPTS: u32 = 16;
/// Reaches readers even if an erase was interrupted before it announced itself.
const SHARD_AGE: Freshness =
    Freshness { refresh_after: Duration::from_secs(3600), usable_for: Duration::from_secs(7200) };
const NOW: Freshness = Freshness::within(Duration::ZERO);

/// An object as it was read.
pub(super) struct Stored<T> {
    pub contents: T,
    version: Version,
    pub master: usize,
    asked_at: Instant,
}

pub(super) type Shards = HashMap<ShardId, Arc<Stored<Shard>>>;

pub struct Keys {
    pub(super) store: Store,
    pub(super) system: System,
    masters: Masters,
    pub erase_delay: Duration,
    /// Set once the store has passed its checks.
    pub(super) naming: OnceCell<Arc<Naming>>,
    root: LoadingCache<(), Arc<Stored<Root>>>,
    pub(super) shards: LoadingCache<ShardId, Arc<Stored<Shard>>>,
    /// Keys that this process has made and not stored yet, so that its partitions agree on them.
    pub(super) provisional: Mutex<HashMap<SubjectId, Key>>,
}

impl Keys {
    pub fn new(store: Store, system: System, masters: Masters, erase_delay: Duration) -> Arc<Self> {
        Arc::new(Self {
            store,
            system,
            masters,
            erase_delay,
            naming: OnceCell::new(),
            root: LoadingCache::new(CACHE_BYTES, |_| 0),
            shards: LoadingCache::new(CACHE_BYTES, |shard| shard.contents.memory()),
            provisional: Mutex::default(),
        })
    }

    pub(super) async fn find<T: Contents>(&self, name: &str) -> Result<Option<Stored<T>>> {
        let asked_at = Instant::now();
        let Some((bytes, version)) = self.store.get(name, MAX_OBJECT_LEN).await.if_present()?
        else {
            return Ok(None);
        };
        let decode = |(plain, master): (Vec<u8>, _)| {
            Ok(Some(Stored {
                contents: T::decode(&plain).map_err(Error::damaged)?,
                version,
                master,
                asked_at,
            }))
        };
        self.masters
            .unwrap(name, &bytes)
            .and_then(decode)
            .map_err(|error| self.error_at(name, error))
    }

    /// Absence is an error, because only a mark means that a subject was erased.
    pub(super) async fn read<T: Contents>(&self, name: &str) -> Result<Stored<T>> {
        let absent = || {
            Error::refused("it does not exist; check shred.key_store, or put it back from a backup")
        };
        self.find(name).await?.ok_or_else(|| self.error_at(name, absent()))
    }

    /// Damage here is not the archive's, and mending it needs no consumer to stop for good.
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
        contents: &impl Contents,
        master: usize,
        condition: Condition,
    ) -> Result<Version> {
        let bytes = self.masters.wrap(master, name, contents.encode())?;
        if bytes.len() as u64 > MAX_OBJECT_LEN {
            return Err(self.error_at(name, Error::refused("the key store is full")));
        }
        self.store.put(name, vec![bytes], condition).await
    }

    /// Applies an edit that is safe to repeat. The object stays under the master key that it has,
    /// which every process knows, unless `rewrap` is set.
    pub(super) async fn update<T: Contents>(
        &self,
        name: &str,
        mut known: Option<Arc<Stored<T>>>,
        rewrap: bool,
        edit: impl Fn(&mut T),
    ) -> Result<Arc<Stored<T>>> {
        let mut failures = 0;
        loop {
            let before = match known.take() {
                Some(known) => known,
                None => Arc::new(self.read(name).await?),
            };
            let (mut contents, master) =
                (before.contents.clone(), if rewrap { 0 } else { before.master });
            edit(&mut contents);
            if (&contents, master) == (&before.contents, before.master) {
                return Ok(before);
            }
            let asked_at = Instant::now();
            match self
                .write(name, &contents, master, Condition::Unchanged(before.version.clone()))
                .await
            {
                Ok(version) => return Ok(Arc::new(Stored { contents, version, master, asked_at })),
                Err(error) if error.kind() == ErrorKind::Conflict && failures < ATTEMPTS => {}
                Err(error) => return Err(error),
            }
            if failures > 0 {
                sleep(self.system.backoff(failures, Duration::from_secs(1))).await;
            }
            failures += 1;
        }
    }

    /// The root as it was less than `erase_delay` ago.
    async fn recent_root(self: &Arc<Self>) -> Result<Arc<Stored<Root>>> {
        let usual =
            Freshness { refresh_after: self.erase_delay / 4, usable_for: self.erase_delay / 2 };
        for freshness in [usual, NOW] {
            let keys = self.clone();
            let root = self
                .root
                .get((), freshness, || async move { keys.read(ROOT).await.map(Arc::new) })
                .await?;
            if root.asked_at.elapsed() < self.erase_delay {
                return Ok(root);
            }
        }
        Err(self
            .error_at(ROOT, Error::unavailable("reading it takes longer than shred.erase_delay")))
    }

    /// Each shard with every erasure that is older than the delay. With `latest`, as it is now.
    pub(super) async fn load(
        self: &Arc<Self>,
        wanted: BTreeSet<ShardId>,
        latest: bool,
    ) -> Result<Shards> {
        let (began, root) = (Instant::now(), self.recent_root().await?);
        let root = &root.contents;
        let loads = wanted.into_iter().map(|id| async move {
            // A load that is already running may have begun too early, and the next cannot have.
            for freshness in [if latest { NOW } else { SHARD_AGE }, NOW, NOW] {
                let keys = self.clone();
                let shard = self
                    .shards
                    .get(id, freshness, || async move {
                        keys.read::<Shard>(&id.name()).await.map(Arc::new)
                    })
                    .await?;
                if shard.contents.erasures >= root.erasures(id)
                    && (!latest || shard.asked_at >= began)
                {
                    return Ok((id, shard));
                }
            }
            let error = Error::refused(
                "it lacks an erasure that was made; repeat the erasures since its backup",
            );
            Err(self.error_at(&id.name(), error))
        });
        futures::stream::iter(loads.collect::<Vec<_>>())
            .buffer_unordered(PARALLEL_CALLS)
            .try_collect()
            .await
    }
}

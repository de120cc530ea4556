//! A bounded cache whose loads are shared, and finish even if every caller has given up. So a
//! consumer whose timeout is shorter than a read from the store still makes progress by retrying.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use lru::LruCache;
use tokio::time::Instant;

use super::{Error, Result, catch_panic, lock};

const MAX_RUNNING_LOADS: usize = 4096;
/// Roughly what a key and the cache's bookkeeping cost.
const ENTRY_OVERHEAD: usize = 256;

/// How old a cached value may be.
#[derive(Clone, Copy, Debug)]
pub struct Freshness {
    /// From this age, a `get` also reloads the value in the background.
    pub refresh_after: Duration,
    /// From this age, a `get` waits for the reload.
    pub usable_for: Duration,
}

impl Freshness {
    pub const IMMUTABLE: Self = Self::within(Duration::MAX);

    pub const fn within(age: Duration) -> Self {
        Self { refresh_after: age, usable_for: age }
    }
}

/// How many loads a cache has begun. It serves as a logical clock, which tells exactly whether a
/// load began before or after some event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct LoadCount(u64);

struct CachedValue<V> {
    value: V,
    loaded_at: Instant,
    /// The cache's load count when this value's load began.
    begun: LoadCount,
}

type RunningLoad<V> = Shared<BoxFuture<'static, Result<V>>>;

pub struct LoadingCache<K, V>(Arc<Mutex<CacheState<K, V>>>);

/// A plain LRU cache. An admission filter could reject a loaded value before its caller retried,
/// and a lock-free cache frees evicted values too late to keep within a memory budget.
struct CacheState<K, V> {
    loaded: LruCache<K, CachedValue<V>>,
    /// Each load in progress, with the load count at which it began.
    running: HashMap<K, (LoadCount, RunningLoad<V>)>,
    begun: LoadCount,
    bytes: u64,
    capacity_bytes: u64,
    size_of: fn(&V) -> usize,
}

impl<K: Eq + Hash, V> CacheState<K, V> {
    fn weight(&self, value: &V) -> u64 {
        ((self.size_of)(value) + ENTRY_OVERHEAD) as u64
    }

    fn remove(&mut self, key: &K) {
        self.running.remove(key);
        if let Some(old) = self.loaded.pop(key) {
            self.bytes -= self.weight(&old.value);
        }
    }

    /// Keeps the new value even if it alone exceeds the capacity, so that a caller that retries
    /// finds it.
    fn insert(&mut self, key: K, value: V, begun: LoadCount) {
        self.remove(&key);
        self.bytes += self.weight(&value);
        while self.bytes > self.capacity_bytes
            && let Some((_, old)) = self.loaded.pop_lru()
        {
            self.bytes -= self.weight(&old.value);
        }
        self.loaded.put(key, CachedValue { value, loaded_at: Instant::now(), begun });
    }
}

impl<K, V> LoadingCache<K, V>
where
    K: Clone + Eq + Hash + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    pub fn new(capacity_bytes: u64, size_of: fn(&V) -> usize) -> Self {
        Self(Arc::new(Mutex::new(CacheState {
            loaded: LruCache::unbounded(),
            running: HashMap::new(),
            begun: LoadCount::default(),
            bytes: 0,
            capacity_bytes,
            size_of,
        })))
    }

    pub fn load_count(&self) -> LoadCount {
        lock(&self.0).begun
    }

    /// The cached value if it is fresh enough. Otherwise joins the running load for `key`, or
    /// starts `load`.
    pub async fn get<F>(&self, key: K, freshness: Freshness, load: impl FnOnce() -> F) -> Result<V>
    where
        F: Future<Output = Result<V>> + Send + 'static,
    {
        self.get_since(key, freshness, LoadCount::default(), load).await
    }

    /// Like `get`, but accepts only a value whose load began after `load_count` returned `since`.
    pub async fn get_since<F>(
        &self,
        key: K,
        freshness: Freshness,
        since: LoadCount,
        load: impl FnOnce() -> F,
    ) -> Result<V>
    where
        F: Future<Output = Result<V>> + Send + 'static,
    {
        let outdated_load =
            lock(&self.0).running.get(&key).filter(|(begun, _)| *begun < since).cloned();
        if let Some((_, earlier)) = outdated_load {
            // Other callers are waiting for that load, so let it finish and use the next one.
            let _ = earlier.await;
        }
        let (running, usable) = {
            let CacheState { loaded, running, begun, .. } = &mut *lock(&self.0);
            let cached = loaded.get(&key).filter(|cached| cached.begun >= since);
            let usable =
                match cached.map(|cached| (cached.value.clone(), cached.loaded_at.elapsed())) {
                    Some((value, age)) if age < freshness.refresh_after => return Ok(value),
                    other => other.filter(|(_, age)| *age < freshness.usable_for),
                };
            if !running.contains_key(&key) && running.len() < MAX_RUNNING_LOADS {
                running.insert(key.clone(), (*begun, self.start(key.clone(), load())));
                begun.0 += 1;
            }
            (running.get(&key).cloned(), usable)
        };
        match (usable, running) {
            (Some((value, _)), _) => Ok(value),
            (None, Some((_, running))) => running.await,
            (None, None) => Err(Error::unavailable("too many reads are waiting for the store")),
        }
    }

    /// The cached value, however old. Starts no load.
    pub fn peek(&self, key: &K) -> Option<V> {
        lock(&self.0).loaded.peek(key).map(|cached| cached.value.clone())
    }

    /// Caches a value that this process has just written to the store.
    pub fn put(&self, key: K, value: V) {
        let state = &mut *lock(&self.0);
        state.insert(key, value, state.begun);
    }

    /// Drops the value, and the result of any load that began before now.
    pub fn forget(&self, key: &K) {
        lock(&self.0).remove(key);
    }

    /// Spawns `load`, and caches its value unless `put` or `forget` was called for `key` meanwhile.
    fn start(
        &self,
        key: K,
        load: impl Future<Output = Result<V>> + Send + 'static,
    ) -> RunningLoad<V> {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        let shared = receiver
            .map(|sent| sent.map_err(|_| Error::unavailable("the process is stopping"))?)
            .boxed()
            .shared();
        let state = self.0.clone();
        let this_load = shared.clone();
        tokio::spawn(async move {
            let result = catch_panic(load).await;
            let mut state = lock(&state);
            let current = state.running.get(&key).filter(|(_, current)| current.ptr_eq(&this_load));
            if let Some(&(begun, _)) = current {
                match &result {
                    Ok(value) => state.insert(key, value.clone(), begun),
                    Err(_) => drop(state.running.remove(&key)),
                }
            }
            let _ = sender.send(result);
        });
        shared
    }
}

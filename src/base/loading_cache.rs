//! A bounded cache whose loads are shared, and finish even if every caller has given up.
//! A consumer that waits less than the store takes still makes progress by asking again.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use lru::LruCache;
use tokio::time::Instant;

use super::{Error, Result, catch_panic, lock};

const MAX_RUNNING: usize = 4096;
/// Roughly what a key and the cache's bookkeeping cost.
const ENTRY_OVERHEAD: usize = 256;

/// How old a cached value may be.
#[derive(Clone, Copy, Debug)]
pub struct Freshness {
    /// From this age it is loaded again, in the background.
    pub refresh_after: Duration,
    /// From this age the caller waits for that load.
    pub usable_for: Duration,
}

impl Freshness {
    pub const IMMUTABLE: Self = Self::within(Duration::MAX);

    pub const fn within(age: Duration) -> Self {
        Self { refresh_after: age, usable_for: age }
    }
}

/// How many loads a cache has begun. It names a moment more exactly than a clock can.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct LoadCount(u64);

struct Loaded<V> {
    value: V,
    at: Instant,
    begun: LoadCount,
}

type Running<V> = Shared<BoxFuture<'static, Result<V>>>;

pub struct LoadingCache<K, V>(Arc<Mutex<State<K, V>>>);

/// Plain LRU: an admission filter could turn away a load before its caller came back for it, and
/// a lock-free cache frees evicted values too late to keep within a budget.
struct State<K, V> {
    loaded: LruCache<K, Loaded<V>>,
    running: HashMap<K, (LoadCount, Running<V>)>,
    begun: LoadCount,
    bytes: u64,
    capacity_bytes: u64,
    size_of: fn(&V) -> usize,
}

impl<K: Eq + Hash, V> State<K, V> {
    fn weight(&self, value: &V) -> u64 {
        ((self.size_of)(value) + ENTRY_OVERHEAD) as u64
    }

    fn remove(&mut self, key: &K) {
        self.running.remove(key);
        if let Some(old) = self.loaded.pop(key) {
            self.bytes -= self.weight(&old.value);
        }
    }

    /// The newest value stays even if it is too large, or nobody could ever collect it.
    fn insert(&mut self, key: K, value: V, begun: LoadCount) {
        self.remove(&key);
        self.bytes += self.weight(&value);
        while self.bytes > self.capacity_bytes
            && let Some((_, old)) = self.loaded.pop_lru()
        {
            self.bytes -= self.weight(&old.value);
        }
        self.loaded.put(key, Loaded { value, at: Instant::now(), begun });
    }
}

impl<K, V> LoadingCache<K, V>
where
    K: Clone + Eq + Hash + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    pub fn new(capacity_bytes: u64, size_of: fn(&V) -> usize) -> Self {
        Self(Arc::new(Mutex::new(State {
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

    pub async fn get<F>(&self, key: K, freshness: Freshness, load: impl FnOnce() -> F) -> Result<V>
    where
        F: Future<Output = Result<V>> + Send + 'static,
    {
        self.get_since(key, freshness, LoadCount::default(), load).await
    }

    /// Takes no value whose load was already among the first `since`.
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
        let too_early =
            lock(&self.0).running.get(&key).filter(|(begun, _)| *begun < since).cloned();
        if let Some((_, earlier)) = too_early {
            // Others are waiting for it, and its successor will do.
            let _ = earlier.await;
        }
        let (running, usable) = {
            let State { loaded, running, begun, .. } = &mut *lock(&self.0);
            let cached = loaded.get(&key).filter(|cached| cached.begun >= since);
            let usable = match cached.map(|cached| (cached.value.clone(), cached.at.elapsed())) {
                Some((value, age)) if age < freshness.refresh_after => return Ok(value),
                other => other.filter(|(_, age)| *age < freshness.usable_for),
            };
            if !running.contains_key(&key) && running.len() < MAX_RUNNING {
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

    /// Whatever is cached, however old. It starts no load.
    pub fn peek(&self, key: &K) -> Option<V> {
        lock(&self.0).loaded.peek(key).map(|cached| cached.value.clone())
    }

    /// For a process that has just written the value itself.
    pub fn put(&self, key: K, value: V) {
        let state = &mut *lock(&self.0);
        state.insert(key, value, state.begun);
    }

    /// Drops the value, and the result of any load that began before now.
    pub fn forget(&self, key: &K) {
        lock(&self.0).remove(key);
    }

    fn start(&self, key: K, load: impl Future<Output = Result<V>> + Send + 'static) -> Running<V> {
        let (finish, finished) = tokio::sync::oneshot::channel();
        let shared = finished
            .map(|sent| sent.map_err(|_| Error::unavailable("the process is stopping"))?)
            .boxed()
            .shared();
        let (state, own) = (self.0.clone(), shared.clone());
        tokio::spawn(async move {
            let result = catch_panic(load).await;
            let mut state = lock(&state);
            let current = state.running.get(&key).filter(|(_, current)| current.ptr_eq(&own));
            if let Some(&(begun, _)) = current {
                match &result {
                    Ok(value) => state.insert(key, value.clone(), begun),
                    Err(_) => drop(state.running.remove(&key)),
                }
            }
            let _ = finish.send(result);
        });
        shared
    }
}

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

use crate::error::{Error, Result};
use crate::runtime::lock;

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

type Running<V> = Shared<BoxFuture<'static, Result<V>>>;

pub struct Loads<K, V>(Arc<Mutex<State<K, V>>>);

/// Plain LRU: an admission filter could turn away a load before its caller came back for it, and
/// a lock-free cache frees evicted values too late to keep within a budget.
struct State<K, V> {
    loaded: LruCache<K, (V, Instant)>,
    running: HashMap<K, Running<V>>,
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
        if let Some((old, _)) = self.loaded.pop(key) {
            self.bytes -= self.weight(&old);
        }
    }

    /// The newest value stays even if it is too large, or nobody could ever collect it.
    fn insert(&mut self, key: K, value: V) {
        self.remove(&key);
        self.bytes += self.weight(&value);
        while self.bytes > self.capacity_bytes
            && let Some((_, (old, _))) = self.loaded.pop_lru()
        {
            self.bytes -= self.weight(&old);
        }
        self.loaded.put(key, (value, Instant::now()));
    }
}

impl<K, V> Loads<K, V>
where
    K: Clone + Eq + Hash + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    pub fn new(capacity_bytes: u64, size_of: fn(&V) -> usize) -> Self {
        let (loaded, running) = (LruCache::unbounded(), HashMap::new());
        Self(Arc::new(Mutex::new(State { loaded, running, bytes: 0, capacity_bytes, size_of })))
    }

    pub async fn get<F>(&self, key: K, freshness: Freshness, load: impl FnOnce() -> F) -> Result<V>
    where
        F: Future<Output = Result<V>> + Send + 'static,
    {
        let (running, usable) = {
            let State { loaded, running, .. } = &mut *lock(&self.0);
            let usable = match loaded.get(&key).map(|(value, at)| (value.clone(), at.elapsed())) {
                Some((value, age)) if age < freshness.refresh_after => return Ok(value),
                other => other.filter(|(_, age)| *age < freshness.usable_for),
            };
            if !running.contains_key(&key) && running.len() < MAX_RUNNING {
                running.insert(key.clone(), self.start(key.clone(), load()));
            }
            (running.get(&key).cloned(), usable)
        };
        match (usable, running) {
            (Some((value, _)), _) => Ok(value),
            (None, Some(running)) => running.await,
            (None, None) => Err(Error::unavailable("too many reads are waiting for the store")),
        }
    }

    /// For a process that has just written the value itself.
    pub fn put(&self, key: K, value: V) {
        lock(&self.0).insert(key, value);
    }

    /// Drops the value, and the result of any load that began before now.
    pub fn forget(&self, key: &K) {
        lock(&self.0).remove(key);
    }

    fn start(&self, key: K, load: impl Future<Output = Result<V>> + Send + 'static) -> Running<V> {
        let (finish, finished) = tokio::sync::oneshot::channel();
        let shared = finished.map(|sent| sent.map_err(Error::unavailable)?).boxed().shared();
        let (state, own) = (self.0.clone(), shared.clone());
        tokio::spawn(async move {
            let result = load.await;
            let mut state = lock(&state);
            if state.running.get(&key).is_some_and(|current| current.ptr_eq(&own)) {
                match &result {
                    Ok(value) => state.insert(key, value.clone()),
                    Err(_) => drop(state.running.remove(&key)),
                }
            }
            let _ = finish.send(result);
        });
        shared
    }
}

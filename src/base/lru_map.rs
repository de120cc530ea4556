//! A shared map that forgets its least recently used entry when it is full.

use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::Mutex;

use lru::LruCache;

use super::lock;

pub struct LruMap<K, V>(Mutex<LruCache<K, V>>);

impl<K: Eq + Hash, V: Clone> LruMap<K, V> {
    /// Takes memory as entries arrive, and not for all `capacity` of them at once.
    pub fn new(capacity: usize) -> Self {
        Self(Mutex::new(LruCache::sparse(NonZeroUsize::new(capacity).unwrap_or(NonZeroUsize::MIN))))
    }

    pub fn get(&self, key: &K) -> Option<V> {
        lock(&self.0).get(key).cloned()
    }

    pub fn get_or_insert_with(&self, key: K, create: impl FnOnce() -> V) -> V {
        lock(&self.0).get_or_insert(key, create).clone()
    }

    pub fn contains_key(&self, key: &K) -> bool {
        lock(&self.0).contains(key)
    }

    pub fn insert(&self, key: K, value: V) {
        lock(&self.0).put(key, value);
    }
}

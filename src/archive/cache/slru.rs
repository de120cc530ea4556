//! A segmented LRU, which decides what a cache keeps. New entries are on probation, and an entry is
//! protected once it is used again. So a scan evicts only other entries on probation.

use std::hash::Hash;

use lru::LruCache;

/// Each value is stored with its weight in bytes.
pub struct Slru<K, V> {
    probation: LruCache<K, (V, u64)>,
    protected: LruCache<K, (V, u64)>,
    protected_bytes: u64,
    pub bytes: u64,
    capacity: u64,
}

impl<K: Copy + Eq + Hash, V> Slru<K, V> {
    pub fn new(capacity: u64) -> Self {
        Self {
            probation: LruCache::unbounded(),
            protected: LruCache::unbounded(),
            protected_bytes: 0,
            bytes: 0,
            capacity,
        }
    }

    /// The capacity that protected entries do not use.
    pub fn probation_capacity(&self) -> u64 {
        self.capacity - self.protected_bytes
    }

    pub fn keys(&self) -> impl Iterator<Item = K> {
        self.probation.iter().chain(&self.protected).map(|(&key, _)| key)
    }

    pub fn contains(&self, key: &K) -> bool {
        self.probation.contains(key) || self.protected.contains(key)
    }

    /// Does not refresh an entry on probation, so that a chunk that has been read is evicted before
    /// newer chunks that were read ahead.
    pub fn get(&mut self, key: &K) -> Option<&mut V> {
        self.protected.get_mut(key).or_else(|| self.probation.peek_mut(key)).map(|(value, _)| value)
    }

    pub fn protect(&mut self, key: &K) {
        let Some(entry) = self.probation.pop(key) else { return };
        self.protected_bytes += entry.1;
        self.protected.put(*key, entry);
        self.limit_protected();
    }

    /// Moves entries back to probation until the protected ones use at most 3/4 of the capacity.
    fn limit_protected(&mut self) {
        while self.protected_bytes > self.capacity / 4 * 3
            && let Some((key, entry)) = self.protected.pop_lru()
        {
            self.protected_bytes -= entry.1;
            self.probation.put(key, entry);
        }
    }

    pub fn remove(&mut self, key: &K) {
        let protected =
            self.protected.pop(key).inspect(|(_, weight)| self.protected_bytes -= weight);
        self.bytes -= protected.or_else(|| self.probation.pop(key)).map_or(0, |(_, weight)| weight);
    }

    fn evict_to_fit(&mut self, weight: u64) -> Vec<K> {
        let mut evicted = Vec::new();
        while self.bytes + weight > self.capacity
            && let Some((&oldest, _)) = self.probation.peek_lru().or(self.protected.peek_lru())
        {
            self.remove(&oldest);
            evicted.push(oldest);
        }
        evicted
    }

    /// Returns the evicted keys.
    pub fn resize(&mut self, capacity: u64) -> Vec<K> {
        self.capacity = capacity;
        self.limit_protected();
        self.evict_to_fit(0)
    }

    /// Returns the evicted keys. The new entry is kept even if it exceeds the capacity, because its
    /// reader could otherwise never get it.
    pub fn insert(&mut self, key: K, value: V, weight: u64) -> Vec<K> {
        self.remove(&key);
        let evicted = self.evict_to_fit(weight);
        self.bytes += weight;
        self.probation.put(key, (value, weight));
        evicted
    }
}

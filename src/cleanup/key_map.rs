//! The latest offset of each key in a run of batches, in a fixed 21 bytes for each slot.

use std::ops::Range;

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use siphasher::sip128::SipHasher13;

use crate::base::unpredictable;
use crate::format::{Batch, Malformed, Offset, Record};

/// The map is split into tables that grow one at a time, so that growing never copies the whole
/// map.
const TABLES: usize = 64;
/// A flag in `Slot::latest`.
const DELETED: u32 = 1 << 31;

/// A key's 128-bit hash. Each map has a random hash key, so no producer can arrange a collision.
type Digest = [u32; 4];

struct Slot {
    digest: Digest,
    /// The offset, relative to `base`, and `DELETED` if any of the key's records was a tombstone.
    latest: u32,
}

/// Whether a later record in the map has the same key as a given record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyStatus {
    Latest,
    Outdated,
    /// Outdated, and its key has a tombstone.
    Deleted,
}

/// Like the offset map of Kafka's cleaner. When it is full, the compaction pass ends early, and the
/// next pass continues from `end`.
pub struct KeyMap {
    tables: Vec<HashTable<Slot>>,
    hasher: SipHasher13,
    max_bytes: u64,
    /// The base offset of the first batch that was added.
    base: Option<Offset>,
    /// The offset after the last batch that was added.
    pub end: Offset,
    /// The offsets from the first tombstone in the map to the last.
    pub tombstones: Option<Range<Offset>>,
}

fn table_hash(digest: &Digest) -> u64 {
    u64::from(digest[0]) << 32 | u64::from(digest[1])
}

impl KeyMap {
    pub fn new(start: Offset, max_bytes: u64) -> Self {
        let tables = (0..TABLES).map(|_| HashTable::new()).collect();
        // A simulation must replay exactly, down to where a map fills up.
        let hasher = SipHasher13::new_with_key(&if cfg!(test) { [0; 16] } else { unpredictable() });
        Self { tables, hasher, max_bytes, base: None, end: start, tombstones: None }
    }

    /// Each record's table and digest, or `None` if it has no key. Also prefetches their slots: in
    /// a large map nearly every slot misses the CPU's caches, and a tight loop lets the misses
    /// overlap.
    fn locate(&self, records: &[Record]) -> Vec<Option<(usize, Digest)>> {
        let digest = |key: &[u8]| {
            let hash = self.hasher.hash(key).as_u128();
            ((hash >> 96) as usize % TABLES, [0, 32, 64, 96].map(|shift| (hash >> shift) as u32))
        };
        let locations: Vec<_> =
            records.iter().map(|record| record.key.as_deref().map(digest)).collect();
        let slots = locations
            .iter()
            .flatten()
            .filter_map(|(table, digest)| self.tables[*table].iter_hash(table_hash(digest)).next());
        std::hint::black_box(slots.fold(0, |all, slot| all ^ slot.digest[0] ^ slot.latest));
        locations
    }

    /// Adds the next batch, unless its offsets are too far from `base`. Returns whether the map can
    /// take another batch.
    pub fn add(&mut self, batch: &Batch) -> Result<bool, Malformed> {
        let base = *self.base.get_or_insert(batch.header.base_offset);
        if batch.header.last_offset() - base >= DELETED.into() {
            return Ok(false);
        }
        let (mut records, _lease) = batch.records_within_budget()?;
        while let run = records.next_run()?
            && !run.is_empty()
        {
            self.add_records(&run, base);
        }
        self.end = batch.header.next_offset();
        let allocated: usize = self.tables.iter().map(HashTable::allocation_size).sum();
        Ok((allocated as u64) < self.max_bytes)
    }

    fn add_records(&mut self, records: &[Record], base: Offset) {
        for (location, &Record { offset, ref value, .. }) in
            self.locate(records).into_iter().zip(records)
        {
            let Some((table, digest)) = location else { continue };
            let latest = (offset - base) as u32 | if value.is_none() { DELETED } else { 0 };
            let same = |slot: &Slot| slot.digest == digest;
            let rehash = |slot: &Slot| table_hash(&slot.digest);
            match self.tables[table].entry(table_hash(&digest), same, rehash) {
                Entry::Occupied(mut slot) => {
                    slot.get_mut().latest = latest | slot.get().latest & DELETED
                }
                Entry::Vacant(free) => drop(free.insert(Slot { digest, latest })),
            }
            if value.is_none() {
                self.tombstones.get_or_insert(offset..offset).end = offset + 1;
            }
        }
    }

    /// The status of each record. A record without a key is always `Latest`.
    pub fn statuses(&self, records: &[Record]) -> Vec<KeyStatus> {
        self.locate(records)
            .into_iter()
            .zip(records)
            .map(|(location, record)| self.status(location, record))
            .collect()
    }

    fn status(&self, location: Option<(usize, Digest)>, record: &Record) -> KeyStatus {
        let Some(((table, digest), base)) = location.zip(self.base) else {
            return KeyStatus::Latest;
        };
        let slot = self.tables[table].find(table_hash(&digest), |slot| slot.digest == digest);
        let later = slot.filter(|slot| base + (slot.latest & !DELETED).into() > record.offset);
        match later {
            None => KeyStatus::Latest,
            Some(slot) if slot.latest & DELETED == 0 => KeyStatus::Outdated,
            Some(_) => KeyStatus::Deleted,
        }
    }
}

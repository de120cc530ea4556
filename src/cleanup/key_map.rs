//! The latest offset of each key in a run of batches, in a fixed 21 bytes for each slot.

use std::ops::Range;

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use siphasher::sip128::SipHasher13;

use crate::base::unpredictable;
use crate::format::{Batch, Malformed, Offset, Record};

/// Tables grow one at a time, so that the old and new copy of the whole never exist together.
const TABLES: usize = 64;
const DELETED: u32 = 1 << 31;

/// A key's 128-bit hash. Each map has a random hash key, so no producer can arrange a collision.
type Digest = [u32; 4];

struct Slot {
    digest: Digest,
    /// The offset, relative to `base`, and `DELETED` if any of the key's records was a tombstone.
    latest: u32,
}

/// What the map says of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Latest,
    Outdated,
    /// Outdated, and its key has a tombstone.
    Deleted,
}

/// When it is full, the pass ends early and the next goes on.
pub struct KeyMap {
    tables: Vec<HashTable<Slot>>,
    hasher: SipHasher13,
    memory: u64,
    base: Option<Offset>,
    /// Batches below this are mapped.
    pub end: Offset,
    /// From the first tombstone to the last.
    pub tombstones: Option<Range<Offset>>,
}

fn table_hash(digest: &Digest) -> u64 {
    u64::from(digest[0]) << 32 | u64::from(digest[1])
}

impl KeyMap {
    pub fn new(start: Offset, memory: u64) -> Self {
        let tables = (0..TABLES).map(|_| HashTable::new()).collect();
        // A simulation must replay exactly, down to where a map fills up.
        let hasher = SipHasher13::new_with_key(&if cfg!(test) { [0; 16] } else { unpredictable() });
        Self { tables, hasher, memory, base: None, end: start, tombstones: None }
    }

    /// Each record's table and digest. Their slots are touched in a loop of their own, where the
    /// processor can wait for many at once; in a large map nearly every one misses its caches.
    fn locate(&self, records: &[Record]) -> Vec<Option<(usize, Digest)>> {
        let digest = |key: &[u8]| {
            let hash = self.hasher.hash(key).as_u128();
            ((hash >> 96) as usize % TABLES, [0, 32, 64, 96].map(|shift| (hash >> shift) as u32))
        };
        let places: Vec<_> =
            records.iter().map(|record| record.key.as_deref().map(digest)).collect();
        let slots = places
            .iter()
            .flatten()
            .filter_map(|(table, digest)| self.tables[*table].iter_hash(table_hash(digest)).next());
        std::hint::black_box(slots.fold(0, |all, slot| all ^ slot.digest[0] ^ slot.latest));
        places
    }

    /// Maps the next batch if it can, and returns whether there is room for another.
    pub fn add(&mut self, batch: &Batch) -> Result<bool, Malformed> {
        let base = *self.base.get_or_insert(batch.header.base_offset);
        if batch.header.last_offset() - base >= DELETED.into() {
            return Ok(false);
        }
        let (mut records, _lease) = batch.records_in_turn()?;
        while let run = records.next_run()?
            && !run.is_empty()
        {
            self.add_records(&run, base);
        }
        self.end = batch.header.next_offset();
        Ok((self.tables.iter().map(HashTable::allocation_size).sum::<usize>() as u64) < self.memory)
    }

    fn add_records(&mut self, records: &[Record], base: Offset) {
        for (place, &Record { offset, ref value, .. }) in
            self.locate(records).into_iter().zip(records)
        {
            let Some((table, digest)) = place else { continue };
            let latest = (offset - base) as u32 | if value.is_none() { DELETED } else { 0 };
            let (same, rehash) =
                (|slot: &Slot| slot.digest == digest, |slot: &Slot| table_hash(&slot.digest));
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

    /// A record without a key has nothing to outdate it.
    pub fn standings(&self, records: &[Record]) -> Vec<Standing> {
        self.locate(records)
            .into_iter()
            .zip(records)
            .map(|(place, record)| self.standing(place, record))
            .collect()
    }

    fn standing(&self, place: Option<(usize, Digest)>, record: &Record) -> Standing {
        let found = place.zip(self.base).and_then(|((table, digest), base)| {
            let slot =
                self.tables[table].find(table_hash(&digest), |slot| slot.digest == digest)?;
            (base + (slot.latest & !DELETED).into() > record.offset)
                .then_some(slot.latest & DELETED)
        });
        match found {
            None => Standing::Latest,
            Some(0) => Standing::Outdated,
            Some(_) => Standing::Deleted,
        }
    }
}

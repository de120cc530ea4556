//! The offset of each key's current value. Keys that do not fit in memory go to a temporary file,
//! as hashes.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use roaring::RoaringTreemap;
use siphasher::sip128::SipHasher13;

use crate::base::{IoContext, Result, unpredictable};
use crate::format::Offset;

/// Fills a table of 2^20 slots, which takes 25 MiB.
const MAX_KEYS: usize = 900_000;
/// The file is read back in this many parts, each with a share of the keys.
const PARTS: usize = 1024;
/// Stands for the offset of a tombstone.
const DELETED: u64 = u64::MAX;

/// A key's hash. The hash key is random, so no producer can arrange a collision.
type Digest = [u8; 16];
/// A digest and an offset, as the file holds them.
const ENTRY_LEN: usize = 24;

pub struct LatestOffsets {
    hasher: SipHasher13,
    max_keys: usize,
    in_memory: HashMap<Digest, u64>,
    file: Option<File>,
    file_len: u64,
    /// For each part, where its entries are in the file, oldest first.
    parts: Vec<Vec<Range<u64>>>,
}

impl Default for LatestOffsets {
    fn default() -> Self {
        Self::holding(MAX_KEYS)
    }
}

fn part_of(digest: &Digest) -> usize {
    usize::from(u16::from_be_bytes([digest[0], digest[1]])) * PARTS / (1 << 16)
}

fn insert_values(offsets: &mut RoaringTreemap, latest: HashMap<Digest, u64>) {
    let mut values = Vec::from_iter(latest.into_values().filter(|&offset| offset != DELETED));
    values.sort_unstable();
    offsets.extend(values);
}

impl LatestOffsets {
    pub fn holding(max_keys: usize) -> Self {
        Self {
            hasher: SipHasher13::new_with_key(&unpredictable()),
            max_keys,
            in_memory: HashMap::new(),
            file: None,
            file_len: 0,
            parts: vec![Vec::new(); PARTS],
        }
    }

    /// Call it in offset order. `None` is a tombstone.
    pub fn set(&mut self, key: &[u8], offset: Option<Offset>) -> Result<()> {
        let offset = offset.map_or(DELETED, |offset| offset.0 as u64);
        self.in_memory.insert(self.hasher.hash(key).as_bytes(), offset);
        if self.in_memory.len() < self.max_keys { Ok(()) } else { self.move_to_file() }
    }

    fn move_to_file(&mut self) -> Result<()> {
        let dir = std::env::temp_dir();
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(tempfile::tempfile().doing("create a file in", &dir)?),
        };
        let mut parts = vec![Vec::new(); PARTS];
        for (digest, offset) in self.in_memory.drain() {
            parts[part_of(&digest)].extend(digest.into_iter().chain(offset.to_be_bytes()));
        }
        for (entries, places) in parts.iter().zip(&mut self.parts) {
            file.write_all(entries).doing("write a file in", &dir)?;
            places.push(self.file_len..self.file_len + entries.len() as u64);
            self.file_len += entries.len() as u64;
        }
        Ok(())
    }

    pub fn into_offsets(mut self) -> Result<RoaringTreemap> {
        let mut offsets = RoaringTreemap::new();
        if self.file.is_some() {
            self.move_to_file()?;
        }
        insert_values(&mut offsets, self.in_memory);
        let Some(file) = self.file else { return Ok(offsets) };
        for places in self.parts {
            let mut latest = HashMap::new();
            for place in places {
                let mut entries = vec![0; (place.end - place.start) as usize];
                file.read_exact_at(&mut entries, place.start)
                    .doing("read a file in", &std::env::temp_dir())?;
                latest.extend(entries.chunks_exact(ENTRY_LEN).filter_map(|entry| {
                    Some((*entry.first_chunk()?, u64::from_be_bytes(*entry.last_chunk()?)))
                }));
            }
            insert_values(&mut offsets, latest);
        }
        Ok(offsets)
    }
}

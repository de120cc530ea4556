//! The key store's contents, before they are wrapped.
//!
//! ```text
//! root       32-byte naming key, then for each of the 256 shards a u32 count of erasures
//! shard-XX   in order: 16-byte subject id, then 0 and a 32-byte key, or 1 and an i64 time of erasure
//! ```

use std::fmt;

use aws_lc_rs::hmac;
use bytes::{Buf, BufMut};

use crate::archive::Key;
use crate::base::Timestamp;
use crate::format::Malformed;

/// Identifies a subject in the archive and in the key store. It is an HMAC, so it cannot be traced
/// to the subject without the naming key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SubjectId(pub [u8; 16]);

/// One of the key store's 256 shards. The first byte of a subject's id picks its shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShardId(u8);

impl SubjectId {
    pub fn shard(self) -> ShardId {
        ShardId(self.0[0])
    }
}

impl fmt::Display for SubjectId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl ShardId {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..=u8::MAX).map(Self)
    }

    pub fn object_name(self) -> String {
        format!("shard-{:02x}", self.0)
    }
}

/// An object of the key store.
pub trait KeyStoreObject: Clone + PartialEq {
    fn encode(&self) -> Vec<u8>;
    fn decode(bytes: &[u8]) -> Result<Self, Malformed>;
}

fn take_array<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Malformed> {
    let mut out = [0; N];
    Ok(bytes.try_copy_to_slice(&mut out).map(|()| out)?)
}

/// The key store's root object. Readers poll it, and reload a shard when its count of erasures here
/// has risen.
#[derive(Clone, PartialEq)]
pub struct Root {
    naming_key: Key,
    erasures: [u32; 256],
}

/// Derives subjects' ids and the key store's id from the root's naming key.
pub struct IdGenerator(hmac::Key);

impl Root {
    pub fn new(naming_key: Key) -> Self {
        Self { naming_key, erasures: [0; 256] }
    }

    pub fn id_generator(&self) -> IdGenerator {
        IdGenerator(hmac::Key::new(hmac::HMAC_SHA256, &self.naming_key.0))
    }

    pub fn erasures(&self, shard: ShardId) -> u32 {
        self.erasures[usize::from(shard.0)]
    }

    pub fn record_erasures(&mut self, shard: ShardId, erasures: u32) {
        self.erasures[usize::from(shard.0)] = erasures.max(self.erasures(shard));
    }
}

impl KeyStoreObject for Root {
    fn encode(&self) -> Vec<u8> {
        self.naming_key
            .0
            .into_iter()
            .chain(self.erasures.iter().flat_map(|count| count.to_be_bytes()))
            .collect()
    }

    fn decode(mut bytes: &[u8]) -> Result<Self, Malformed> {
        let mut root = Self::new(Key(take_array(&mut bytes)?));
        for count in &mut root.erasures {
            *count = bytes.try_get_u32()?;
        }
        Ok(root)
    }
}

impl IdGenerator {
    fn id(&self, kind: u8, name: &[u8]) -> SubjectId {
        let mut context = hmac::Context::with_key(&self.0);
        let mut id = [0; 16];
        context.update(&[kind]);
        context.update(name);
        id.copy_from_slice(&context.sign().as_ref()[..16]);
        SubjectId(id)
    }

    /// Records without a subject share an id that no subject has.
    pub fn subject_id(&self, subject: Option<&[u8]>) -> SubjectId {
        subject.map_or_else(|| self.id(0, &[]), |name| self.id(1, name))
    }

    /// Distinguishes this key store from any other.
    pub fn store_id(&self) -> String {
        self.id(2, &[]).to_string()
    }
}

/// What a shard holds for a subject: a key, or the erasure mark that replaced its keys.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SubjectEntry {
    Key(Key),
    Erased(Timestamp),
}

/// The keys of the subjects in one shard. A subject has several keys if several sidecars first saw
/// it at the same moment. An erased subject has only its erasure mark.
#[derive(Clone, Default, PartialEq)]
pub struct Shard {
    entries: Vec<(SubjectId, SubjectEntry)>,
    pub erasures: u32,
}

impl Shard {
    pub fn memory_bytes(&self) -> usize {
        size_of_val(&self.entries[..])
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn entries(&self, subject: SubjectId) -> impl Iterator<Item = SubjectEntry> {
        let from = &self.entries[self.entries.partition_point(|(id, _)| *id < subject)..];
        from.iter().take_while(move |(id, _)| *id == subject).map(|&(_, entry)| entry)
    }

    pub fn erased_at(&self, subject: SubjectId) -> Option<Timestamp> {
        self.entries(subject)
            .find_map(|entry| if let SubjectEntry::Erased(at) = entry { Some(at) } else { None })
    }

    /// Adds new keys, except for subjects that have been erased in the meantime.
    pub fn add(&mut self, keys: &[(SubjectId, Key)]) {
        let not_erased = keys.iter().filter(|(id, _)| self.erased_at(*id).is_none());
        let not_erased: Vec<_> =
            not_erased.map(|&(id, key)| (id, SubjectEntry::Key(key))).collect();
        self.entries.extend(not_erased);
        self.entries.sort();
        self.entries.dedup();
        self.entries.shrink_to_fit();
    }

    pub fn erase(&mut self, subject: SubjectId, now: Timestamp) {
        if self.erased_at(subject).is_none() {
            self.entries.retain(|(id, _)| *id != subject);
            self.entries.insert(
                self.entries.partition_point(|(id, _)| *id < subject),
                (subject, SubjectEntry::Erased(now)),
            );
            self.erasures += 1;
        }
    }
}

impl KeyStoreObject for Shard {
    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.memory_bytes());
        for (id, entry) in &self.entries {
            out.put_slice(&id.0);
            out.put_u8(matches!(entry, SubjectEntry::Erased(_)).into());
            match entry {
                SubjectEntry::Key(key) => out.put_slice(&key.0),
                SubjectEntry::Erased(at) => out.put_i64(at.0),
            }
        }
        out
    }

    fn decode(mut bytes: &[u8]) -> Result<Self, Malformed> {
        let mut shard = Self::default();
        while !bytes.is_empty() {
            let id = SubjectId(take_array(&mut bytes)?);
            let erased = bytes.try_get_u8()? == 1;
            let entry = if erased {
                SubjectEntry::Erased(Timestamp(bytes.try_get_i64()?))
            } else {
                SubjectEntry::Key(Key(take_array(&mut bytes)?))
            };
            shard.entries.push((id, entry));
            shard.erasures += u32::from(erased);
        }
        shard.entries.shrink_to_fit();
        Ok(shard)
    }
}

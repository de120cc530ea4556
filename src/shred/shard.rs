//! The key store's contents, before they are wrapped.
//!
//! ```text
//! root       32-byte naming key, then for each of the 256 shards a u32 count of erasures
//! shard-XX   in order: 16-byte subject id, then 0 and a 32-byte key, or 1 and an i64 time of erasure
//! ```

use std::fmt;

use aws_lc_rs::hmac;
use bytes::{Buf, BufMut};

use super::master::Key;
use crate::base::Timestamp;
use crate::format::Malformed;

/// Stands for a subject in both stores. Without the naming key it cannot be traced to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SubjectId(pub [u8; 16]);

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

    pub fn name(self) -> String {
        format!("shard-{:02x}", self.0)
    }
}

/// An object of the key store.
pub trait Contents: Clone + PartialEq {
    fn encode(&self) -> Vec<u8>;
    fn decode(bytes: &[u8]) -> Result<Self, Malformed>;
}

fn array<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Malformed> {
    let mut out = [0; N];
    Ok(bytes.try_copy_to_slice(&mut out).map(|()| out)?)
}

/// Readers poll this one small object, and load a shard again when its count has risen.
#[derive(Clone, PartialEq)]
pub struct Root {
    naming: Key,
    erasures: [u32; 256],
}

pub struct Naming(hmac::Key);

impl Root {
    pub fn new(naming: Key) -> Self {
        Self { naming, erasures: [0; 256] }
    }

    pub fn naming(&self) -> Naming {
        Naming(hmac::Key::new(hmac::HMAC_SHA256, &self.naming.0))
    }

    pub fn erasures(&self, shard: ShardId) -> u32 {
        self.erasures[usize::from(shard.0)]
    }

    pub fn announce(&mut self, shard: ShardId, erasures: u32) {
        self.erasures[usize::from(shard.0)] = erasures.max(self.erasures(shard));
    }
}

impl Contents for Root {
    fn encode(&self) -> Vec<u8> {
        self.naming
            .0
            .into_iter()
            .chain(self.erasures.iter().flat_map(|count| count.to_be_bytes()))
            .collect()
    }

    fn decode(mut bytes: &[u8]) -> Result<Self, Malformed> {
        let mut root = Self::new(Key(array(&mut bytes)?));
        for count in &mut root.erasures {
            *count = bytes.try_get_u32()?;
        }
        Ok(root)
    }
}

impl Naming {
    fn id(&self, kind: u8, name: &[u8]) -> SubjectId {
        let (mut context, mut id) = (hmac::Context::with_key(&self.0), [0; 16]);
        context.update(&[kind]);
        context.update(name);
        id.copy_from_slice(&context.sign().as_ref()[..16]);
        SubjectId(id)
    }

    /// Records without a subject share an id that no subject has.
    pub fn subject(&self, subject: Option<&[u8]>) -> SubjectId {
        subject.map_or_else(|| self.id(0, &[]), |name| self.id(1, name))
    }

    /// Tells this key store from any other.
    pub fn store(&self) -> String {
        self.id(2, &[]).to_string()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Entry {
    Key(Key),
    Erased(Timestamp),
}

/// A subject has several keys if sidecars first met it at the same moment, or else one mark.
#[derive(Clone, Default, PartialEq)]
pub struct Shard {
    entries: Vec<(SubjectId, Entry)>,
    pub erasures: u32,
}

impl Shard {
    pub fn memory(&self) -> usize {
        size_of_val(&self.entries[..])
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn entries(&self, subject: SubjectId) -> impl Iterator<Item = Entry> {
        let from = &self.entries[self.entries.partition_point(|(id, _)| *id < subject)..];
        from.iter().take_while(move |(id, _)| *id == subject).map(|&(_, entry)| entry)
    }

    pub fn erased_at(&self, subject: SubjectId) -> Option<Timestamp> {
        self.entries(subject)
            .find_map(|entry| if let Entry::Erased(at) = entry { Some(at) } else { None })
    }

    /// The key of a subject that has been erased meanwhile is never stored.
    pub fn add(&mut self, keys: &[(SubjectId, Key)]) {
        let living = keys.iter().filter(|(id, _)| self.erased_at(*id).is_none());
        let living: Vec<_> = living.map(|&(id, key)| (id, Entry::Key(key))).collect();
        self.entries.extend(living);
        self.entries.sort();
        self.entries.dedup();
        self.entries.shrink_to_fit();
    }

    pub fn erase(&mut self, subject: SubjectId, now: Timestamp) {
        if self.erased_at(subject).is_none() {
            self.entries.retain(|(id, _)| *id != subject);
            self.entries.insert(
                self.entries.partition_point(|(id, _)| *id < subject),
                (subject, Entry::Erased(now)),
            );
            self.erasures += 1;
        }
    }
}

impl Contents for Shard {
    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.memory());
        for (id, entry) in &self.entries {
            out.put_slice(&id.0);
            out.put_u8(matches!(entry, Entry::Erased(_)).into());
            match entry {
                Entry::Key(key) => out.put_slice(&key.0),
                Entry::Erased(at) => out.put_i64(at.0),
            }
        }
        out
    }

    fn decode(mut bytes: &[u8]) -> Result<Self, Malformed> {
        let mut shard = Self::default();
        while !bytes.is_empty() {
            let (id, erased) = (SubjectId(array(&mut bytes)?), bytes.try_get_u8()? == 1);
            let entry = if erased {
                Entry::Erased(Timestamp(bytes.try_get_i64()?))
            } else {
                Entry::Key(Key(array(&mut bytes)?))
            };
            shard.entries.push((id, entry));
            shard.erasures += u32::from(erased);
        }
        shard.entries.shrink_to_fit();
        Ok(shard)
    }
}

//! An archive's data keys. Each is stored as a u64 id and 32 bytes, in the order of the ids.

use std::collections::BTreeMap;

use super::master::{Key, random};
use crate::base::{Error, Result, number};

const ENTRY_LEN: usize = 8 + 32;

number! {
    /// Names a data key. The upper half counts the keys, so that the newest has the highest id. The
    /// lower half is random, so that a key of another archive is never taken for damage.
    KeyId(u64)
}

/// No key is ever removed, so any two states of the set merge into their union.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct DataKeys(BTreeMap<KeyId, Key>);

impl DataKeys {
    pub fn get(&self, id: KeyId) -> Option<&Key> {
        self.0.get(&id)
    }

    pub fn newest(&self) -> Option<KeyId> {
        self.0.keys().next_back().copied()
    }

    pub fn merge(&mut self, other: &Self) {
        self.0.extend(&other.0);
    }

    pub fn add_new(&mut self) -> Result<()> {
        let count = self.newest().map_or(0, |id| id.0 >> 32) + 1;
        let id = KeyId(count << 32 | u64::from(u32::from_be_bytes(random()?)));
        self.0.insert(id, Key::generate()?);
        Ok(())
    }

    pub fn encode(&self) -> Vec<u8> {
        self.0.iter().flat_map(|(id, key)| id.0.to_be_bytes().into_iter().chain(key.0)).collect()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let entries = bytes.chunks(ENTRY_LEN).map(|entry| {
            let (id, key) = entry.split_first_chunk()?;
            Some((KeyId(u64::from_be_bytes(*id)), Key(key.try_into().ok()?)))
        });
        let keys = entries.collect::<Option<_>>().map(Self).filter(|keys| !keys.0.is_empty());
        keys.ok_or_else(|| Error::damaged("it does not hold data keys"))
    }
}

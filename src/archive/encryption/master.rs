//! An archive's key files, and every object in shredding's key store, are wrapped by a master key:
//!
//! ```text
//! "FLKS", u32 version, 12-byte nonce, AES-256-GCM-SIV of the contents, u32 CRC-32C of all that
//! ```
//!
//! The object's name is the associated data. The CRC tells damage from a wrong master key.

use std::path::PathBuf;

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use base64::Engine;
use bytes::Bytes;

use crate::base::{Error, Result};
use crate::format::{FileKind, Malformed, crc32c};
use crate::protocol::Secret;

const MAGIC: &[u8] = b"FLKS";

/// A 256-bit key. It has no `Debug`, so that it cannot be printed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(pub [u8; 32]);

pub(super) fn cipher_failed(_: aws_lc_rs::error::Unspecified) -> Error {
    Error::internal("the cryptography library failed")
}

pub(super) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map(|()| bytes).map_err(cipher_failed)
}

impl Key {
    pub fn generate() -> Result<Self> {
        random().map(Self)
    }

    fn cipher(&self) -> Result<LessSafeKey> {
        UnboundKey::new(&AES_256_GCM_SIV, &self.0).map(LessSafeKey::new).map_err(cipher_failed)
    }

    pub fn encrypt(
        &self,
        nonce: [u8; NONCE_LEN],
        context: &[u8],
        data: &mut Vec<u8>,
    ) -> Result<()> {
        let nonce = Nonce::assume_unique_for_key(nonce);
        self.cipher()?
            .seal_in_place_append_tag(nonce, Aad::from(context), data)
            .map_err(cipher_failed)
    }

    /// `None` unless `data` was encrypted with this key, nonce and context.
    pub fn decrypt(&self, nonce: [u8; NONCE_LEN], context: &[u8], data: &[u8]) -> Option<Vec<u8>> {
        let nonce = Nonce::assume_unique_for_key(nonce);
        let mut data = data.to_vec();
        let len =
            self.cipher().ok()?.open_in_place(nonce, Aad::from(context), &mut data).ok()?.len();
        data.truncate(len);
        Some(data)
    }
}

/// The current master key, followed by the previous master keys that it replaces.
#[derive(Clone)]
pub struct MasterKeys {
    keys: Vec<Key>,
    /// The table of the config that names them.
    table: &'static str,
}

impl MasterKeys {
    pub fn read(table: &'static str, current: &PathBuf, previous: &[PathBuf]) -> Result<Self> {
        let read = |path: &PathBuf| {
            let remedy = format_args!(
                "{table}.master_key_file needs 32 random bytes in base64, as from `openssl rand \
                 -base64 32`"
            );
            let line = Secret::read(path).map_err(|error| Error::usage(error).remedy(remedy))?;
            let bytes = base64::engine::general_purpose::STANDARD.decode(line.0.trim());
            let key = bytes.ok().and_then(|bytes| bytes.try_into().ok()).map(Key);
            key.ok_or_else(|| Error::usage("it is no master key").at(path.display()).remedy(remedy))
        };
        let keys = std::iter::once(current).chain(previous).map(read).collect::<Result<_>>()?;
        Ok(Self { keys, table })
    }

    #[cfg(test)]
    pub fn of(seeds: &[u8]) -> Self {
        Self { keys: seeds.iter().map(|&seed| Key([seed; 32])).collect(), table: "shred" }
    }

    /// Encrypts an object under the master key at `master_index`, where 0 is the current key.
    pub fn wrap(&self, master_index: usize, name: &str, mut contents: Vec<u8>) -> Result<Bytes> {
        let nonce = random()?;
        self.keys[master_index].encrypt(nonce, name.as_bytes(), &mut contents)?;
        let version = FileKind::KEYS.newest.to_be_bytes();
        let mut out = [MAGIC, &version, &nonce, &contents].concat();
        out.extend(crc32c(&out).to_be_bytes());
        Ok(out.into())
    }

    /// Returns the contents, and the index of the master key that decrypted them.
    pub fn unwrap(&self, name: &str, bytes: &[u8]) -> Result<(Vec<u8>, usize)> {
        let not_ours = || Error::damaged("it is not a Frostline key file");
        let (covered, crc) = bytes.split_last_chunk().ok_or_else(not_ours)?;
        let (version, rest) =
            covered.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk).ok_or_else(not_ours)?;
        if crc32c(covered) != u32::from_be_bytes(*crc) {
            return Err(Error::damaged(Malformed::Checksum));
        }
        FileKind::KEYS.check(u32::from_be_bytes(*version))?;
        let (nonce, wrapped) = rest.split_first_chunk().ok_or_else(not_ours)?;
        let opened = self
            .keys
            .iter()
            .zip(0..)
            .find_map(|(key, nth)| Some((key.decrypt(*nonce, name.as_bytes(), wrapped)?, nth)));
        let table = self.table;
        opened.ok_or_else(|| {
            Error::refused("no master key opens it").remedy(format_args!(
                "check {table}.master_key_file and {table}.previous_master_key_files"
            ))
        })
    }
}

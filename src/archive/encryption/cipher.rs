//! Encrypts one segment's pieces. Each becomes
//!
//! ```text
//! AES-256-GCM of the contents, with its 16-byte tag; then the random 12-byte nonce
//! ```
//!
//! The segment's key is the HMAC-SHA-256 of its object's key under a data key, and a piece's header
//! is the associated data. So a piece opens only at its own place in its own object.

use std::sync::Arc;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hmac;
use bytes::Bytes;

use super::KeyId;
use super::master::{Key, cipher_failed, random};
use crate::base::Result;
use crate::format::Malformed;
use crate::store::len_of;

/// How many bytes encryption adds to a piece.
pub const ENCRYPTION_OVERHEAD: u64 = 16 + NONCE_LEN as u64;

#[derive(Clone)]
pub struct SegmentCipher {
    key_id: KeyId,
    key: Arc<LessSafeKey>,
}

impl SegmentCipher {
    /// `object` is the segment's key in the store, without the archive's prefix.
    pub fn new(key_id: KeyId, data_key: &Key, object: &str) -> Result<Self> {
        let derived =
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &data_key.0), object.as_bytes());
        let key = UnboundKey::new(&AES_256_GCM, derived.as_ref()).map_err(cipher_failed)?;
        Ok(Self { key_id, key: Arc::new(LessSafeKey::new(key)) })
    }

    pub fn key_id(&self) -> KeyId {
        self.key_id
    }

    pub fn encrypt(&self, context: &[u8], contents: &[Bytes]) -> Result<Bytes> {
        let mut out = Vec::with_capacity((len_of(contents) + ENCRYPTION_OVERHEAD) as usize);
        contents.iter().for_each(|bytes| out.extend_from_slice(bytes));
        let nonce: [u8; NONCE_LEN] = random()?;
        self.key
            .seal_in_place_append_tag(Nonce::from(&nonce), Aad::from(context), &mut out)
            .map_err(cipher_failed)?;
        out.extend_from_slice(&nonce);
        Ok(out.into())
    }

    pub fn decrypt(&self, context: &[u8], mut bytes: Vec<u8>) -> Result<Bytes, Malformed> {
        let (encrypted, nonce) =
            bytes.split_last_chunk_mut::<NONCE_LEN>().ok_or(Malformed::Truncated)?;
        let contents = self.key.open_in_place(Nonce::from(&*nonce), Aad::from(context), encrypted);
        let len = contents.map_err(|_| Malformed::Checksum)?.len();
        bytes.truncate(len);
        Ok(bytes.into())
    }
}

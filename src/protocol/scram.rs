//! SCRAM (RFC 5802): the keys that both sides derive, and the client's side of the exchange.
//!
//! Passwords are not normalised, although the RFC says so, because Kafka does not normalise them.

use std::num::NonZeroU32;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::{digest, hmac, pbkdf2};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::Secret;

/// Kafka's least. Fewer would help a false server to guess the password.
pub(super) const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).unwrap();
/// Far above Kafka's most, and still quick.
const MAX_ITERATIONS: NonZeroU32 = NonZeroU32::new(200_000).unwrap();

/// The hash function of one SCRAM mechanism.
#[derive(Clone, Copy)]
pub struct ScramHash(hmac::Algorithm, pbkdf2::Algorithm);

/// RFC 5802's ClientKey, StoredKey and ServerKey.
#[derive(Clone, Default)]
pub(super) struct ScramKeys {
    client: Vec<u8>,
    pub stored: Vec<u8>,
    pub server: Vec<u8>,
}

impl ScramHash {
    pub const SHA_256: Self = Self(hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256);
    pub const SHA_512: Self = Self(hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512);

    pub(super) fn sign(self, key: &[u8], message: &[u8]) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(self.0, key), message).as_ref().to_vec()
    }

    pub(super) fn digest(self, message: &[u8]) -> Vec<u8> {
        digest::digest(self.0.digest_algorithm(), message).as_ref().to_vec()
    }

    pub(super) fn keys(self, password: &Secret, salt: &[u8], iterations: NonZeroU32) -> ScramKeys {
        let mut salted = vec![0; self.0.digest_algorithm().output_len()];
        pbkdf2::derive(self.1, iterations, salt, password.0.as_bytes(), &mut salted);
        let client = self.sign(&salted, b"Client Key");
        ScramKeys {
            stored: self.digest(&client),
            server: self.sign(&salted, b"Server Key"),
            client,
        }
    }
}

/// A client's exchange, before the server's challenge.
pub struct ScramClient {
    hash: ScramHash,
    nonce: String,
    /// The first message, without its header.
    greeting: String,
}

/// What a server must answer to show that it knows the password too.
pub struct ServerSignature(Vec<u8>);

impl ScramClient {
    pub fn new(hash: ScramHash, user: &str, nonce: String) -> Self {
        let user = user.replace('=', "=3D").replace(',', "=2C");
        Self { hash, greeting: format!("n={user},r={nonce}"), nonce }
    }

    pub fn first_message(&self) -> String {
        format!("n,,{}", self.greeting)
    }

    /// The answer to the server's challenge. `None` if the challenge is not a valid one.
    pub fn prove(&self, password: &Secret, challenge: &[u8]) -> Option<(String, ServerSignature)> {
        let challenge = str::from_utf8(challenge).ok()?;
        let nonce = attribute(challenge, "r=").filter(|it| it.starts_with(&self.nonce))?;
        let salt = BASE64.decode(attribute(challenge, "s=")?).ok()?;
        let iterations = attribute(challenge, "i=")?.parse().ok();
        let iterations = iterations.filter(|it| (ITERATIONS..=MAX_ITERATIONS).contains(it))?;
        let keys = self.hash.keys(password, &salt, iterations);
        let unsigned = format!("c={},r={nonce}", BASE64.encode("n,,"));
        let signed = format!("{},{challenge},{unsigned}", self.greeting);
        let proof = xor(&keys.client, &self.hash.sign(&keys.stored, signed.as_bytes()));
        let expected = ServerSignature(self.hash.sign(&keys.server, signed.as_bytes()));
        Some((format!("{unsigned},p={}", BASE64.encode(proof)), expected))
    }
}

impl ServerSignature {
    pub fn is_in(&self, message: &[u8]) -> bool {
        let given = str::from_utf8(message).ok().and_then(|message| attribute(message, "v="));
        let given = given.and_then(|it| BASE64.decode(it).ok()).unwrap_or_default();
        verify_slices_are_equal(&given, &self.0).is_ok()
    }
}

pub(super) fn attribute<'a>(message: &'a str, prefix: &str) -> Option<&'a str> {
    message.split(',').find_map(|field| field.strip_prefix(prefix))
}

pub(super) fn xor(left: &[u8], right: &[u8]) -> Vec<u8> {
    left.iter().zip(right).map(|(left, right)| left ^ right).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values are RFC 7677's example.
    #[test]
    fn a_client_gives_the_rfcs_proof_and_refuses_a_false_server() {
        let client = ScramClient::new(ScramHash::SHA_256, "user", "rOprNGfwEbeRWgbNEkqO".into());
        let prove = |challenge: &str| client.prove(&Secret("pencil".into()), challenge.as_bytes());
        let challenge = "r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096";
        let (proof, signature) = prove(challenge).unwrap();
        assert!(proof.ends_with(",p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="), "{proof}");
        assert!(signature.is_in(b"v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4="));
        assert!(!signature.is_in(b"v=7rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4="));
        assert!(!signature.is_in(b""));
        for (from, to) in [("r=r", "r=x"), ("i=4096", "i=1"), ("i=4096", "i=4000000000")] {
            assert!(prove(&challenge.replace(from, to)).is_none(), "{to}");
        }
    }
}

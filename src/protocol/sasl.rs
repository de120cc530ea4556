//! The server's side of SASL PLAIN (RFC 4616) and SCRAM (RFC 5802).

use std::collections::HashMap;
use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::{digest, hmac, pbkdf2};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::{Deserialize, Deserializer};

use crate::base::globs::Globs;
use crate::base::unpredictable;

const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).unwrap();

/// Text that never shows in a log or an error.
#[derive(Clone)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("(secret)")
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let unquoted = |_| serde::de::Error::custom("a password must be a quoted string");
        String::deserialize(input).map(Self).map_err(unquoted)
    }
}

/// An account, with the topics that it may read and write.
#[derive(Clone, Debug)]
pub struct User {
    pub name: String,
    pub password: Secret,
    pub read: Globs,
    pub write: Globs,
}

/// The hash function of one SCRAM mechanism.
#[derive(Clone, Copy)]
struct ScramHash(hmac::Algorithm, pbkdf2::Algorithm);

/// In the order of `Authenticator::MECHANISMS`.
const HASHES: [ScramHash; 2] = [
    ScramHash(hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
    ScramHash(hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
];

impl ScramHash {
    fn sign(self, key: &[u8], message: &[u8]) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(self.0, key), message).as_ref().to_vec()
    }

    fn digest(self, message: &[u8]) -> Vec<u8> {
        digest::digest(self.0.digest_algorithm(), message).as_ref().to_vec()
    }

    fn keys(self, password: &[u8], salt: &[u8]) -> ScramKeys {
        let mut salted = vec![0; self.0.digest_algorithm().output_len()];
        pbkdf2::derive(self.1, ITERATIONS, salt, password, &mut salted);
        let stored = self.digest(&self.sign(&salted, b"Client Key"));
        ScramKeys { stored, server: self.sign(&salted, b"Server Key") }
    }
}

/// RFC 5802's StoredKey and ServerKey.
#[derive(Clone, Default)]
struct ScramKeys {
    stored: Vec<u8>,
    server: Vec<u8>,
}

/// Checks logins against the configured users.
pub struct Authenticator {
    /// By name, with SCRAM keys for each of `HASHES`.
    users: HashMap<String, (Arc<User>, [ScramKeys; 2])>,
    /// The secret that salts are derived from. Unknown names get a stable salt too, so that a salt
    /// does not reveal who exists.
    pepper: [u8; 32],
}

/// A SASL exchange in progress.
pub struct Login(LoginStage);

/// Which client message comes next. The `usize` is an index into `HASHES`.
enum LoginStage {
    Plain,
    ScramFirst(usize),
    ScramFinal { hash: usize, name: String, binding: String, nonce: String, transcript: String },
}

impl Authenticator {
    pub const MECHANISMS: [&str; 3] = ["SCRAM-SHA-256", "SCRAM-SHA-512", "PLAIN"];

    pub fn new(users: Vec<User>) -> Self {
        let mut this = Self { users: HashMap::new(), pepper: unpredictable() };
        for user in users {
            let keys =
                HASHES.map(|hash| hash.keys(user.password.0.as_bytes(), &this.salt(&user.name)));
            this.users.insert(user.name.clone(), (Arc::new(user), keys));
        }
        this
    }

    fn salt(&self, name: &str) -> Vec<u8> {
        HASHES[0].sign(&self.pepper, name.as_bytes())
    }

    /// Starts a login. Returns `None` for an unknown mechanism.
    pub fn begin(mechanism: &str) -> Option<Login> {
        let chosen = Self::MECHANISMS.iter().position(|&known| known == mechanism)?;
        Some(Login(if chosen < HASHES.len() {
            LoginStage::ScramFirst(chosen)
        } else {
            LoginStage::Plain
        }))
    }

    /// Handles one client message. Returns the answer, and the user once the login is complete.
    /// `None` means that the login is refused.
    pub fn step(&self, login: &mut Login, message: &[u8]) -> Option<(String, Option<Arc<User>>)> {
        let message = str::from_utf8(message).ok()?;
        match &login.0 {
            LoginStage::Plain => Some((String::new(), Some(self.plain(message)?))),
            &LoginStage::ScramFirst(hash) => {
                // "n" and "y" both mean no channel binding, which Kafka's clients never use.
                let (acting_as, bare) =
                    message.strip_prefix(['n', 'y'])?.strip_prefix(',')?.split_once(',')?;
                let escaped = attribute(bare, "n=")?;
                if !acting_as.is_empty() && acting_as.strip_prefix("a=") != Some(escaped) {
                    return None;
                }
                let name = escaped.replace("=2C", ",").replace("=3D", "=");
                let nonce = format!("{}{:032x}", attribute(bare, "r=")?, unpredictable::<u128>());
                let challenge =
                    format!("r={nonce},s={},i={ITERATIONS}", BASE64.encode(self.salt(&name)));
                let binding = BASE64.encode(&message[..message.len() - bare.len()]);
                let transcript = format!("{bare},{challenge}");
                login.0 = LoginStage::ScramFinal { hash, name, binding, nonce, transcript };
                Some((challenge, None))
            }
            LoginStage::ScramFinal { hash, name, binding, nonce, transcript } => {
                let (unsigned, proof) = message.rsplit_once(",p=")?;
                // librdkafka before 2.6.1 puts its own nonce in front once more.
                if attribute(unsigned, "c=")? != binding
                    || !attribute(unsigned, "r=")?.ends_with(nonce)
                {
                    return None;
                }
                let found = self.users.get(name);
                let keys = found.map(|(_, keys)| keys[*hash].clone()).unwrap_or_default();
                let hash = HASHES[*hash];
                let signed = format!("{transcript},{unsigned}");
                let signature = hash.sign(&keys.stored, signed.as_bytes());
                let proof =
                    BASE64.decode(proof).ok().filter(|proof| proof.len() == signature.len())?;
                let client_key: Vec<u8> = proof.iter().zip(signature).map(|(a, b)| a ^ b).collect();
                verify_slices_are_equal(&hash.digest(&client_key), &keys.stored).ok()?;
                let verifier = BASE64.encode(hash.sign(&keys.server, signed.as_bytes()));
                Some((format!("v={verifier}"), Some(found?.0.clone())))
            }
        }
    }

    fn plain(&self, message: &str) -> Option<Arc<User>> {
        let (acting_as, rest) = message.split_once('\0')?;
        let (name, password) = rest.split_once('\0')?;
        let user = self.users.get(name).map(|(user, _)| user);
        let expected = user.map_or("", |user| &user.password.0);
        // Digests are all one length, so the comparison's time tells nothing.
        let [given, expected] = [password, expected].map(|text| HASHES[0].digest(text.as_bytes()));
        verify_slices_are_equal(&given, &expected).ok()?;
        user.filter(|_| acting_as.is_empty() || acting_as == name).cloned()
    }
}

fn attribute<'a>(message: &'a str, prefix: &str) -> Option<&'a str> {
    message.split(',').find_map(|field| field.strip_prefix(prefix))
}

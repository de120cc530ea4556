//! The server's side of SASL PLAIN (RFC 4616) and SCRAM (RFC 5802), and who a certificate is.

use std::collections::HashMap;
use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::Secret;
use super::scram::{ITERATIONS, ScramHash, ScramKeys, attribute, xor};
use super::tls::{Subject, SubjectPattern};
use crate::base::globs::Globs;
use crate::base::unpredictable;

/// An account, with the topics that it may read and write.
#[derive(Clone, Debug, Default)]
pub struct User {
    pub name: String,
    pub password: Option<Secret>,
    /// The certificates that count as this user.
    pub subject: Option<SubjectPattern>,
    pub read: Globs,
    pub write: Globs,
}

/// In the order of `Authenticator::MECHANISMS`.
const HASHES: [ScramHash; 2] = [ScramHash::SHA_256, ScramHash::SHA_512];

/// Checks logins against the configured users.
pub struct Authenticator {
    /// In the config's order.
    all: Vec<Arc<User>>,
    /// Those that have a password, by name, with SCRAM keys for each of `HASHES`.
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
        let all = Vec::from_iter(users.into_iter().map(Arc::new));
        let mut this = Self { all, users: HashMap::new(), pepper: unpredictable() };
        for user in &this.all {
            let Some(password) = &user.password else { continue };
            let keys = HASHES.map(|hash| hash.keys(password, &this.salt(&user.name), ITERATIONS));
            this.users.insert(user.name.clone(), (user.clone(), keys));
        }
        this
    }

    /// The first user that a certificate of this subject counts as.
    pub fn with_subject(&self, subject: &Subject) -> Option<Arc<User>> {
        let has_subject =
            |user: &&Arc<User>| user.subject.as_ref().is_some_and(|it| it.matches(subject));
        self.all.iter().find(has_subject).cloned()
    }

    /// The user of this name, if it has a password.
    pub fn with_password(&self, name: &str) -> Option<Arc<User>> {
        self.users.get(name).map(|(user, _)| user.clone())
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
                let client_key = xor(&proof, &signature);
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
        let expected = user.and_then(|user| user.password.as_ref()).map_or("", |it| &it.0);
        // Digests are all one length, so the comparison's time tells nothing.
        let [given, expected] = [password, expected].map(|text| HASHES[0].digest(text.as_bytes()));
        verify_slices_are_equal(&given, &expected).ok()?;
        user.filter(|_| acting_as.is_empty() || acting_as == name).cloned()
    }
}

//! Crypto-shredding: each subject's records are sealed under a key of its own, so that destroying
//! that key erases them from every copy of the bucket.

mod envelope;
mod keys;
mod master;
mod opener;
mod sealer;
mod shard;
mod upkeep;

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

pub use keys::Keys;
pub use master::Masters;
pub use sealer::{Sealed, Sealer};
pub use upkeep::Erasure;

use crate::error::{Error, Result};
use crate::format::Record;

/// Which part of a record names its subject.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum ShredBy {
    Key,
    /// The last header of this name, as Kafka's clients read it.
    Header(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WithoutSubject {
    /// Under one shared key, which no erase destroys.
    #[default]
    Seal,
    Drop,
    /// The partition's uploads stop there.
    Refuse,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub by: ShredBy,
    pub without_subject: WithoutSubject,
}

impl ShredBy {
    fn subject<'a>(&self, record: &'a Record) -> Option<&'a [u8]> {
        match self {
            Self::Key => record.key.as_deref(),
            Self::Header(wanted) => {
                record.headers.iter().rfind(|(name, _)| name == wanted)?.1.as_deref()
            }
        }
    }
}

impl FromStr for ShredBy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once(':') {
            None if text == "key" => Ok(Self::Key),
            Some(("header", name)) if !name.is_empty() && name.trim() == name => {
                Ok(Self::Header(name.into()))
            }
            _ => Err(Error::usage(
                "write \"key\" or \"header:NAME\", with no spaces around the name",
            )),
        }
    }
}

impl TryFrom<String> for ShredBy {
    type Error = Error;
    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for ShredBy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key => out.write_str("key"),
            Self::Header(name) => write!(out, "header:{name}"),
        }
    }
}

#[cfg(test)]
mod tests;

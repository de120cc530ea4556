//! Crypto-shredding: each subject's records are sealed under a key of its own, so that destroying
//! that key erases them from every copy of the bucket.

mod envelope;
mod keys;
mod opener;
mod sealer;
mod search;
mod shard;
mod upkeep;

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

pub use envelope::looks_sealed;
pub use keys::KeyStore;
pub use sealer::{Sealed, Sealer};
pub use search::SubjectSearch;
pub use upkeep::Erasure;

use crate::base::globs::Rules;
use crate::base::{Error, Result, TopicName};
use crate::format::Record;

/// Which part of a record names its subject.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum ShredBy {
    Key,
    /// The last header of this name, as Kafka's clients read it.
    Header(String),
}

/// What the sidecar does with a record that names no subject.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WithoutSubject {
    /// Seal it under one shared key, which no erase destroys.
    #[default]
    Seal,
    /// Archive only its offset and timestamp.
    Drop,
    /// Stop the partition's uploads at that record.
    Refuse,
}

/// How one topic is shredded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShredRule {
    pub by: ShredBy,
    pub without_subject: WithoutSubject,
}

/// What a `[[topics]]` rule says of shredding.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ShredChoice {
    /// No rule matches, or the rule has no `shred_by`.
    #[default]
    Unspecified,
    /// `shred_by = "none"`
    Clear,
    Sealed(ShredRule),
}

impl ShredChoice {
    /// The first rule that matches decides. It is an error if that rule omits `shred_by` while a
    /// later match sets it, because the topic would be archived in clear for good.
    pub fn of(topic: &TopicName, rules: &Rules<Self>) -> Result<Self> {
        let mut matching = rules.0.iter().filter(|(pattern, _)| pattern.matches(topic.as_str()));
        let Some((first, choice)) = matching.next() else { return Ok(Self::Unspecified) };
        match matching.find(|(_, later)| *later != Self::Unspecified) {
            Some((later, Self::Sealed(_))) if *choice == Self::Unspecified => {
                Err(Error::refused(format_args!(
                    "{topic} gets the rule with match = {first}, which has no shred_by, though the later \
                 one with match = {later} has; move that one up, or give the first a shred_by, \
                 which may be \"none\""
                )))
            }
            _ => Ok(choice.clone()),
        }
    }

    pub fn rule(self) -> Option<ShredRule> {
        if let Self::Sealed(rule) = self { Some(rule) } else { None }
    }
}

/// A warning for each shredding rule that matches none of `topics`. A typo in a pattern would leave
/// the intended topics in clear.
pub fn unmatched_rules(rules: &Rules<ShredChoice>, topics: &BTreeSet<TopicName>) -> Vec<String> {
    let sealing = rules.0.iter().filter(|(_, choice)| matches!(choice, ShredChoice::Sealed(_)));
    let unmatched =
        sealing.filter(|(pattern, _)| !topics.iter().any(|it| pattern.matches(it.as_str())));
    let note = |(pattern, _): &(_, _)| {
        format!(
            "the rule with match = {pattern} has shred_by, but matches no topic here; it is a glob, and case counts"
        )
    };
    unmatched.map(note).collect()
}

impl ShredBy {
    /// The record's subject. `None` if the key or header is absent or empty.
    fn subject<'a>(&self, record: &'a Record) -> Option<&'a [u8]> {
        let found = match self {
            Self::Key => record.key.as_deref(),
            Self::Header(wanted) => {
                record.headers.iter().rfind(|(name, _)| name == wanted)?.1.as_deref()
            }
        };
        found.filter(|subject| !subject.is_empty())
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
                "write \"key\", \"none\" or \"header:NAME\", with no spaces around the name",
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

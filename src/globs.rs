//! Patterns that choose topics.

use globset::{Glob, GlobSet};
use serde::Deserialize;

use crate::error::{Error, Result};

/// Any number of patterns with `*`, `?`, `[a-z]` and `{a,b}`. None at all matches nothing.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Globs(GlobSet);

impl TryFrom<Vec<String>> for Globs {
    type Error = Error;

    fn try_from(patterns: Vec<String>) -> Result<Self> {
        let globs: Result<Vec<Glob>, _> = patterns.iter().map(|text| Glob::new(text)).collect();
        globs.and_then(GlobSet::new).map(Self).map_err(Error::usage)
    }
}

impl Globs {
    pub fn deserialize_one<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        vec![String::deserialize(input)?].try_into().map_err(serde::de::Error::custom)
    }

    pub fn matches(&self, topic: &str) -> bool {
        self.0.is_match(topic)
    }
}

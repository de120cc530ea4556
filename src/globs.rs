//! Patterns that choose topics.

use globset::{Glob, GlobSet};
use serde::Deserialize;

use crate::error::{Error, Result};
use crate::format::TopicName;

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
    pub fn matches(&self, topic: &str) -> bool {
        self.0.is_match(topic)
    }
}

/// Settings by topic pattern. The first match wins.
#[derive(Clone, Debug)]
pub struct Rules<T>(pub Vec<(Globs, T)>);

impl<T> Default for Rules<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Clone + Default> Rules<T> {
    pub fn of(&self, topic: &TopicName) -> T {
        let first = self.0.iter().find(|(pattern, _)| pattern.matches(topic.as_str()));
        first.map(|(_, rule)| rule.clone()).unwrap_or_default()
    }

    #[cfg(test)]
    pub fn always(rule: T) -> Self {
        Self(vec![(vec!["*".to_owned()].try_into().unwrap(), rule)])
    }
}

//! Topic names, checked once where they enter the program.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:.300?} is not a topic name: use up to 249 letters, digits, '.', '_' and '-'")]
pub struct InvalidTopicName(String);

/// A legal topic name, which is also safe as one component of a path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct TopicName(String);

impl TopicName {
    /// Whether a topic name may contain `byte`.
    pub(crate) fn allows(byte: u8) -> bool {
        byte.is_ascii_alphanumeric() || b"._-".contains(&byte)
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for TopicName {
    type Err = InvalidTopicName;

    fn from_str(name: &str) -> Result<Self, InvalidTopicName> {
        if matches!(name, "" | "." | "..") || name.len() > 249 || !name.bytes().all(Self::allows) {
            return Err(InvalidTopicName(name.chars().take(300).collect()));
        }
        Ok(Self(name.to_owned()))
    }
}

impl TryFrom<String> for TopicName {
    type Error = InvalidTopicName;
    fn try_from(name: String) -> Result<Self, InvalidTopicName> {
        name.parse()
    }
}

impl fmt::Display for TopicName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

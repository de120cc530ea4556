//! The name that a client reads a topic by: `<topic>`, or `<topic>.<topic id>` for an earlier
//! incarnation.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::archive::Topic;
use crate::base::{InvalidTopicName, TopicName};
use crate::format::TopicId;

/// It can be 23 characters longer than a [`TopicName`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ServedName(String);

impl ServedName {
    /// Both names of a topic: while it is current, and after a later topic has taken its name.
    pub fn all(topic: &TopicName, id: TopicId) -> [Self; 2] {
        [Self(topic.to_string()), Self(format!("{topic}.{id}"))]
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The name that the topic with this id is archived under.
    pub fn topic(&self, id: TopicId) -> Option<TopicName> {
        match Topic::split_name(&self.0) {
            Some((topic, named)) if named == id => Some(topic),
            _ => self.0.parse().ok(),
        }
    }
}

impl FromStr for ServedName {
    type Err = InvalidTopicName;

    fn from_str(name: &str) -> Result<Self, InvalidTopicName> {
        if Topic::split_name(name).is_none() {
            name.parse::<TopicName>()?;
        }
        Ok(Self(name.to_owned()))
    }
}

impl TryFrom<String> for ServedName {
    type Error = InvalidTopicName;

    fn try_from(name: String) -> Result<Self, InvalidTopicName> {
        name.parse()
    }
}

impl From<TopicName> for ServedName {
    fn from(topic: TopicName) -> Self {
        Self(topic.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suffix_names_an_earlier_topic_only_if_it_is_that_topics_id() {
        let [id, other] = [1, 2].map(|number| TopicId(uuid::Uuid::from_u128(number)));
        let topic = |name: &str, id| name.parse::<ServedName>().unwrap().topic(id).unwrap();
        let longest = "t".repeat(249);
        assert_eq!(topic(&format!("{longest}.{id}"), id).as_str(), longest);
        assert_eq!(topic(&format!("t.{id}"), other).as_str(), format!("t.{id}"));
        assert!(format!("{longest}t").parse::<ServedName>().is_err());
    }
}

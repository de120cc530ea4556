//! What a member subscribes to, and which topics that was when they were last looked up.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError;
use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use tokio::time::Instant;

use super::assignors::TopicSizes;
use crate::archive::Topic;
use crate::format::TopicId;

const MAX_PATTERN_LEN: usize = 32 << 10;
const MAX_COMPILED_BYTES: usize = 1 << 20;
/// The bytes that a name or a topic takes beside its text.
const ENTRY_BYTES: usize = 96;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct SubscribedTopics {
    pub sizes: TopicSizes,
    pub names: BTreeMap<TopicId, String>,
}

impl SubscribedTopics {
    pub fn add(&mut self, topic: &Topic) {
        self.sizes.insert(topic.id, topic.partitions.max(0));
        self.names.insert(topic.id, topic.public_name());
    }

    /// Adds the topic of this name from an `earlier` look-up, if that has it.
    pub fn keep(&mut self, earlier: &Self, name: &str) {
        for (id, name) in earlier.names.iter().filter(|(_, known)| *known == name) {
            self.sizes.extend(earlier.sizes.get_key_value(id));
            self.names.insert(*id, name.clone());
        }
    }
}

#[derive(Clone, Default)]
pub struct Subscription {
    pub names: BTreeSet<String>,
    /// A regular expression, or empty.
    pub pattern: String,
    pub topics: SubscribedTopics,
    pub looked_up_at: Option<Instant>,
}

impl Subscription {
    /// Whether only the time of the look-up differs.
    pub fn is_like(&self, other: &Self) -> bool {
        (&self.names, &self.pattern, &self.topics) == (&other.names, &other.pattern, &other.topics)
    }

    pub fn bytes(&self) -> usize {
        let names = self.names.iter().chain(self.topics.names.values());
        self.pattern.len() + names.map(|name| ENTRY_BYTES + name.len()).sum::<usize>()
    }

    /// The pattern, which as on a broker must match a whole name. `None` if there is none.
    pub fn regex(&self) -> Result<Option<Regex>, ResponseError> {
        if self.pattern.is_empty() {
            return Ok(None);
        }
        // Topic names are ASCII.
        let dialect = syntax::Config::new().unicode(false).utf8(false);
        let compile = || {
            let pattern =
                (self.pattern.len() <= MAX_PATTERN_LEN).then(|| without_quoting(&self.pattern))?;
            // Parsed alone first, so that it cannot close the group around it.
            syntax::parse_with(&pattern, &dialect).ok()?;
            let limits = Regex::config().utf8_empty(false).nfa_size_limit(Some(MAX_COMPILED_BYTES));
            Regex::builder()
                .syntax(dialect)
                .configure(limits)
                .build(&format!("^(?:{pattern})$"))
                .ok()
        };
        compile().map(Some).ok_or(ResponseError::InvalidRegularExpression)
    }
}

/// Spells out each `\Q...\E`, which Java's `Pattern.quote` writes and Rust's dialect lacks.
fn without_quoting(pattern: &str) -> String {
    let mut spelled = String::new();
    let mut rest = pattern;
    while let Some((before, escape)) = rest.split_once('\\') {
        spelled += before;
        if let Some(quoted) = escape.strip_prefix('Q') {
            let (literal, after) = quoted.split_once("\\E").unwrap_or((quoted, ""));
            spelled.extend(literal.bytes().map(|byte| format!("\\x{byte:02x}")));
            rest = after;
        } else {
            let (escaped, after) = escape.split_at(escape.ceil_char_boundary(1));
            spelled.extend(["\\", escaped]);
            rest = after;
        }
    }
    spelled + rest
}

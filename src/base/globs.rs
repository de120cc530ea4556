//! Patterns that choose topics.

use std::collections::{BTreeSet, HashSet, VecDeque};

use globset::{Glob, GlobSet};
use regex_automata::hybrid::dfa::DFA;
use regex_automata::nfa::thompson;
use regex_automata::util::{start, syntax};
use regex_automata::{Anchored, MatchKind};
use serde::Deserialize;

use super::{Error, Result, TopicName};

/// Any number of patterns with `*`, `?`, `[a-z]` and `{a,b}`. None at all matches nothing.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Globs {
    patterns: Vec<String>,
    set: GlobSet,
}

impl TryFrom<Vec<String>> for Globs {
    type Error = Error;

    fn try_from(patterns: Vec<String>) -> Result<Self> {
        let globs: Result<Vec<Glob>, _> = patterns.iter().map(|text| Glob::new(text)).collect();
        let set = globs.and_then(GlobSet::new).map_err(Error::usage)?;
        Ok(Self { patterns, set })
    }
}

impl std::fmt::Display for Globs {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{:?}", self.patterns.join(","))
    }
}

/// Far more than patterns of the usual kinds need.
const MAX_STATES: usize = 20_000;

/// The first of `patterns` that is the first match of no topic name.
pub fn first_unreachable(patterns: &[&str]) -> Option<usize> {
    let is_hidden = |later: usize| {
        let hides =
            |earlier: &&str| unreached(&[earlier, patterns[later]]).is_ok_and(|it| it.contains(&1));
        patterns[..later].iter().any(hides)
    };
    match unreached(patterns) {
        Ok(unreached) => unreached.first().copied(),
        // Together they are too intricate, so each is held against the others one by one.
        Err(undecided) => undecided.into_iter().find(|&nth| is_hidden(nth)),
    }
}

/// Follows every name through one automaton of all the patterns. `Err` if it had to stop early.
fn unreached(patterns: &[&str]) -> Result<BTreeSet<usize>, BTreeSet<usize>> {
    let mut unreached = BTreeSet::from_iter(0..patterns.len());
    let search = |unreached: &mut BTreeSet<usize>| {
        let globs: Vec<Glob> =
            patterns.iter().map(|it| Glob::new(it).ok()).collect::<Option<_>>()?;
        let config = DFA::config()
            .match_kind(MatchKind::All)
            .cache_capacity(64 << 20)
            .minimum_cache_clear_count(Some(0));
        let automaton = (DFA::builder().configure(config))
            .syntax(syntax::Config::new().utf8(false))
            .thompson(thompson::Config::new().utf8(false))
            .build_many(&Vec::from_iter(globs.iter().map(Glob::regex)))
            .ok()?;
        let cache = &mut automaton.create_cache();
        let start =
            automaton.start_state(cache, &start::Config::new().anchored(Anchored::Yes)).ok()?;
        let (mut queue, mut seen) = (VecDeque::from([start]), HashSet::new());
        while let Some(state) = queue.pop_front().filter(|_| !unreached.is_empty()) {
            for byte in (0..=u8::MAX).filter(|&byte| TopicName::allows(byte)) {
                let next = automaton.next_state(cache, state, byte).ok()?;
                if next.is_dead() || !seen.insert(next) {
                    continue;
                }
                queue.push_back(next);
                let end = automaton.next_eoi_state(cache, next).ok()?;
                let matches = if end.is_match() { automaton.match_len(cache, end) } else { 0 };
                let first = (0..matches).map(|nth| automaton.match_pattern(cache, end, nth)).min();
                first.map(|pattern| unreached.remove(&pattern.as_usize()));
            }
            (seen.len() < MAX_STATES).then_some(())?;
        }
        Some(())
    };
    if search(&mut unreached).is_some() { Ok(unreached) } else { Err(unreached) }
}

impl Globs {
    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    pub fn matches(&self, topic: &str) -> bool {
        self.set.is_match(topic)
    }

    /// The patterns that match, as they were written.
    pub fn matching(&self, topic: &str) -> Vec<&str> {
        self.set.matches(topic).into_iter().map(|nth| self.patterns[nth].as_str()).collect()
    }
}

/// Which topics a sidecar archives, or a proxy fills in.
#[derive(Clone, Debug, Default)]
pub struct TopicFilter {
    /// `None` chooses every topic.
    pub include: Option<Globs>,
    pub exclude: Globs,
    /// Whether topics that start with `__` can be chosen.
    pub internal: bool,
    /// The patterns of the `[[topics]]` rules.
    pub rules: Globs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TopicChoice {
    Chosen,
    /// Left out for its name alone. Kafka Streams deletes a repartition topic's records once it has
    /// processed them, and would process them again if they came back.
    Repartition,
    Excluded,
}

impl TopicFilter {
    pub fn choice(&self, topic: &TopicName) -> TopicChoice {
        let name = topic.as_str();
        let names_it = |globs: &Globs| {
            globs.matching(name).iter().any(|pattern| pattern.contains("repartition"))
        };
        if (name.starts_with("__") && !self.internal)
            || self.include.as_ref().is_some_and(|globs| !globs.matches(name))
            || self.exclude.matches(name)
        {
            TopicChoice::Excluded
        } else if name.ends_with("-repartition")
            && !self.include.iter().chain([&self.rules]).any(names_it)
        {
            TopicChoice::Repartition
        } else {
            TopicChoice::Chosen
        }
    }

    pub fn chooses(&self, topic: &TopicName) -> bool {
        self.choice(topic) == TopicChoice::Chosen
    }
}

/// For `check` and status, about topics whose choice is `Repartition`.
pub fn repartition_note<'a>(topics: impl IntoIterator<Item = &'a TopicName>) -> Option<String> {
    let names: Vec<_> = topics.into_iter().map(TopicName::as_str).collect();
    (!names.is_empty()).then(|| {
        format!(
            "taken for Kafka Streams repartition topics, which get no new archive and are not \
             filled in by the proxy: {}; if one is not, name it in a [[topics]] rule",
            names.join(", ")
        )
    })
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

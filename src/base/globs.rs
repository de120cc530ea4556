//! Patterns that choose topics.

use std::collections::{BTreeSet, HashSet, VecDeque};

use globset::{Glob, GlobSet};
use regex_automata::hybrid::dfa::DFA;
use regex_automata::nfa::thompson;
use regex_automata::util::{start, syntax};
use regex_automata::{Anchored, MatchKind};
use serde::Deserialize;

use super::{Error, Result, TopicName};

/// Any number of patterns with `*`, `?`, `[a-z]` and `{a,b}`. An empty list matches nothing.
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

/// Bounds the search for unreachable patterns. Ordinary patterns need far fewer automaton states.
const MAX_STATES: usize = 20_000;

/// The index of the first pattern that can never apply: every topic name that it matches also
/// matches an earlier pattern.
pub fn first_unreachable(patterns: &[&str]) -> Option<usize> {
    let is_shadowed = |later: usize| {
        let shadows =
            |earlier: &&str| unreached(&[earlier, patterns[later]]).is_ok_and(|it| it.contains(&1));
        patterns[..later].iter().any(shadows)
    };
    match unreached(patterns) {
        Ok(unreached) => unreached.first().copied(),
        // The patterns are too complex to search together, so compare them in pairs.
        Err(undecided) => undecided.into_iter().find(|&nth| is_shadowed(nth)),
    }
}

/// Explores all topic names in one automaton, and returns the indexes of the patterns that are
/// never the first match. If the search stops early, `Err` holds those that are still undecided.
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
        let mut queue = VecDeque::from([start]);
        let mut seen = HashSet::new();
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

    pub fn patterns(&self) -> impl Iterator<Item = &str> {
        self.patterns.iter().map(String::as_str)
    }

    /// The patterns that match, as they were written.
    pub fn matching(&self, topic: &str) -> Vec<&str> {
        self.set.matches(topic).into_iter().map(|nth| self.patterns[nth].as_str()).collect()
    }
}

/// Which topics a sidecar archives, or a proxy serves from the archive.
#[derive(Clone, Debug, Default)]
pub struct TopicFilter {
    /// `None` chooses every topic.
    pub include: Option<Globs>,
    pub exclude: Globs,
    /// Whether topics that start with `__` can be chosen.
    pub internal: bool,
    /// The patterns of the `[[topics]]` rules. A pattern here or in `include` that contains
    /// "repartition" opts the repartition topics that it matches back in.
    pub rules: Globs,
}

/// Whether a `TopicFilter` includes a topic, and if not, why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TopicChoice {
    Chosen,
    /// Left out only because its name ends in `-repartition`. Kafka Streams deletes such a topic's
    /// records once it has processed them, and would process them again if they came back.
    Repartition,
    Excluded,
}

impl TopicFilter {
    pub fn choice(&self, topic: &TopicName) -> TopicChoice {
        let name = topic.as_str();
        let mentions_repartition = |globs: &Globs| {
            globs.matching(name).iter().any(|pattern| pattern.contains("repartition"))
        };
        if (name.starts_with("__") && !self.internal)
            || self.include.as_ref().is_some_and(|globs| !globs.matches(name))
            || self.exclude.matches(name)
        {
            TopicChoice::Excluded
        } else if name.ends_with("-repartition")
            && !self.include.iter().chain([&self.rules]).any(mentions_repartition)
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

/// The note that `check` and `status` show about topics whose choice is `Repartition`. `None` if
/// there are no such topics.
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
    /// The settings of the first rule that matches `topic`, or the default.
    pub fn of(&self, topic: &TopicName) -> T {
        let first = self.0.iter().find(|(pattern, _)| pattern.matches(topic.as_str()));
        first.map(|(_, rule)| rule.clone()).unwrap_or_default()
    }

    #[cfg(test)]
    pub fn always(rule: T) -> Self {
        Self(vec![(vec!["*".to_owned()].try_into().unwrap(), rule)])
    }
}

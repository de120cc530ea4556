//! Kafka's small text files. A checkpoint is a version, a count, and that many lines.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::{EpochHistory, LeaderEpoch, Malformed, Offset, PartitionIndex, TopicId};
use crate::base::TopicName;

pub type PartitionOffsets = BTreeMap<(TopicName, PartitionIndex), Offset>;

/// Parses a high-watermark, log-start, recovery-point or cleaner checkpoint.
pub fn parse_offsets(text: &str) -> Result<PartitionOffsets, Malformed> {
    let entries = parse_entries(text, |fields| {
        let [topic, partition, offset] = fields else { return None };
        let partition = (topic.parse().ok()?, PartitionIndex(partition.parse().ok()?));
        Some((partition, Offset(offset.parse().ok()?)))
    })?;
    Ok(entries.into_iter().collect())
}

pub fn write_offsets(offsets: &PartitionOffsets) -> String {
    let mut text = format!("0\n{}\n", offsets.len());
    for ((topic, partition), offset) in offsets {
        let _ = writeln!(text, "{topic} {partition} {offset}");
    }
    text
}

/// Parses a `leader-epoch-checkpoint`.
pub fn parse_epochs(text: &str) -> Result<EpochHistory, Malformed> {
    let entries = parse_entries(text, |fields| {
        let [epoch, start] = fields else { return None };
        Some((LeaderEpoch(epoch.parse().ok()?), Offset(start.parse().ok()?)))
    })?;
    EpochHistory::try_from(entries)
}

pub fn write_epochs(history: &EpochHistory) -> String {
    let mut text = format!("0\n{}\n", history.entries().len());
    for (epoch, start) in history.entries() {
        let _ = writeln!(text, "{epoch} {start}");
    }
    text
}

/// The topic id in `partition.metadata`.
pub fn parse_topic_id(text: &str) -> Result<TopicId, Malformed> {
    property(text, "topic_id", ':').ok_or_else(|| Malformed::invalid("it has no topic_id"))?.parse()
}

pub fn write_topic_id(id: TopicId) -> String {
    format!("version: 0\ntopic_id: {id}")
}

/// The cluster id in `meta.properties`.
pub fn parse_cluster_id(text: &str) -> Option<String> {
    property(text, "cluster.id", '=').map(str::to_owned)
}

/// The broker's id in `meta.properties`. Under ZooKeeper it has the second name.
pub fn parse_node_id(text: &str) -> Option<i32> {
    property(text, "node.id", '=').or(property(text, "broker.id", '='))?.parse().ok()
}

fn property<'a>(text: &'a str, name: &str, separator: char) -> Option<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.split_once(separator));
    pairs.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

fn parse_entries<T>(text: &str, parse: impl Fn(&[&str]) -> Option<T>) -> Result<Vec<T>, Malformed> {
    let mut lines = text.lines().map(str::trim);
    match lines.next() {
        // Kafka creates each checkpoint empty.
        None => return Ok(Vec::new()),
        Some("0") => {}
        Some(other) => {
            return Err(Malformed::invalid(format_args!("it has unknown version {other:.20?}")));
        }
    }
    let count: Option<usize> = lines.next().and_then(|count| count.parse().ok());
    let entries = lines.zip(3..).map(|(line, number): (&str, u64)| {
        parse(&line.split_whitespace().take(4).collect::<Vec<_>>())
            .ok_or_else(|| Malformed::invalid(format_args!("line {number} is not an entry")))
    });
    let entries = entries.collect::<Result<Vec<T>, _>>()?;
    if count != Some(entries.len()) {
        return Err(Malformed::invalid("the count on line 2 differs from the number of entries"));
    }
    Ok(entries)
}

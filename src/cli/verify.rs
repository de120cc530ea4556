//! `frostline verify`

use serde::Serialize;

use super::{SMALL_CACHE, choose_topics, count, open_archive, progress_bar, say, say_json};
use crate::archive::{Archive, Topic};
use crate::config::{Config, Size};
use crate::error::{Error, ErrorKind, Result};
use crate::format::{Offset, PartitionIndex};
use crate::maintain::{Finding, Report, verify};

#[derive(clap::Args)]
pub struct Arguments {
    /// Only this topic
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    topic: Option<String>,
    /// Download every byte and check it
    #[arg(long)]
    deep: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    topic: String,
    /// `None` for a finding about the whole topic.
    partition: Option<PartitionIndex>,
    #[serde(flatten)]
    report: Report,
}

impl Arguments {
    pub async fn run(self, config: &Config) -> Result<()> {
        let mut rows = Vec::new();
        let (archive, topics) = match &self.topic {
            Some(name) => choose_topics(config, Some(name)).await?,
            None => {
                let archive = open_archive(config, SMALL_CACHE)?;
                let topics = readable_topics(&archive, &mut rows).await?;
                (archive, topics)
            }
        };
        let bar = progress_bar("{wide_bar} {pos} of {len} partitions");
        bar.set_length(topics.iter().map(|topic| topic.partitions as u64).sum());
        for topic in &topics {
            for id in topic.partition_ids() {
                let (partition, report) =
                    (Some(id.index), verify(&archive.partition(id), self.deep).await?);
                rows.push(Row { topic: topic.public_name(), partition, report });
                bar.inc(1);
            }
        }
        drop(bar);
        let findings = rows.iter().flat_map(|row| &row.report.findings);
        let problems = findings.filter(|finding| finding.is_problem()).count() as u64;
        if self.json { say_json(&rows) } else { print(&rows, self.deep) }?;
        match problems {
            0 => Ok(()),
            _ => Err(Error::damaged(format_args!("found {}", count(problems, "problem")))),
        }
    }
}

/// A topic whose `topic.json` is damaged or lost is a finding, and the others are still checked.
async fn readable_topics(archive: &Archive, rows: &mut Vec<Row>) -> Result<Vec<Topic>> {
    archive.require().await?;
    let mut topics = Vec::new();
    for name in archive.topic_names().await? {
        let message = match archive.topics_named(&name).await {
            Ok(found) if !found.is_empty() => {
                topics.extend(found);
                continue;
            }
            Ok(_) if !archive.has_segments(&name).await? => continue,
            Ok(_) => format!(
                "{} has no topic.json, so none of it can be read",
                archive.store.url_of(name.as_str())
            ),
            Err(error) if error.kind() == ErrorKind::Damaged => error.to_string(),
            Err(error) => return Err(error),
        };
        let report = Report {
            findings: vec![Finding::Damage { offsets: None, message }],
            ..Report::default()
        };
        rows.push(Row { topic: name.to_string(), partition: None, report });
    }
    Ok(topics)
}

fn print(rows: &[Row], deep: bool) -> Result<()> {
    let range = |(first, next): (Offset, Offset)| format!("offsets {first} to {}", next + -1);
    for Row { topic, partition, report } in rows {
        let place = partition.map_or(topic.clone(), |index| format!("{topic}-{index}"));
        for finding in &report.findings {
            say(match finding {
                Finding::Damage { offsets: None, message } => {
                    format!("DAMAGE      {place}: {message}")
                }
                Finding::Damage { offsets: Some(offsets), message } => {
                    format!("DAMAGE      {place}, {}: {message}", range(*offsets))
                }
                Finding::Gap { offsets } => format!("GAP         {place}, {}", range(*offsets)),
                Finding::AcceptedGap { offsets } => {
                    format!("accepted    {place}, a gap at {}", range(*offsets))
                }
                Finding::Superseded { offsets, object } => {
                    format!("superseded  {place}, {}: {object}", range(*offsets))
                }
                Finding::Orphan { object, bytes } => {
                    format!("orphan      {place}: {object} ({})", Size(*bytes))
                }
                Finding::NoManifest => {
                    format!("unrecorded  {place}: no sidecar has reached this partition")
                }
            })?;
        }
    }
    say(format_args!(
        "{} {} ({}) in {}.",
        if deep { "Read" } else { "Checked" },
        count(rows.iter().map(|row| row.report.segments).sum(), "segment"),
        Size(rows.iter().map(|row| row.report.bytes).sum()),
        count(rows.iter().filter(|row| row.partition.is_some()).count() as u64, "partition"),
    ))
}

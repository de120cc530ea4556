//! `frostline verify`

use serde::Serialize;

use super::{SMALL_CACHE, choose_topics, count, open_archive, progress_bar, say, say_json};
use crate::archive::{Archive, Topic};
use crate::cleanup::missed_tombstones;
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
            Some(name) => {
                choose_topics(config, Some(name)).await.map(|(it, topics)| (it, topics.found))?
            }
            None => {
                let archive = open_archive(config, SMALL_CACHE)?;
                let topics = readable_topics(&archive, &mut rows).await?;
                (archive, topics)
            }
        };
        let bar = progress_bar("{wide_bar} {pos} of {len} partitions");
        bar.set_length(topics.iter().map(|topic| topic.partitions as u64).sum());
        for topic in &topics {
            for id in topic.archived_ids() {
                let partition = Some(id.index);
                let report = verify(&archive.partition(id), self.deep).await.or_else(unreadable)?;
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

fn damage(message: impl ToString) -> Report {
    let findings = vec![Finding::Damage { offsets: None, message: message.to_string() }];
    Report { findings, ..Report::default() }
}

/// An outage ends the run. Anything else concerns one file, and the rest is still checked.
fn unreadable(error: Error) -> Result<Report> {
    if error.kind() == ErrorKind::Unavailable { Err(error) } else { Ok(damage(error)) }
}

async fn readable_topics(archive: &Archive, rows: &mut Vec<Row>) -> Result<Vec<Topic>> {
    archive.require().await?;
    let mut topics = Vec::new();
    for name in archive.topic_names().await? {
        let place = archive.store.url_of(name.as_str());
        let found = match archive.topics_named(&name).await {
            Ok(found) if !found.is_empty() => archive.checked_topics(&name).await,
            other => other,
        };
        let report = match found {
            Ok(found) if found.is_empty() && !archive.has_traces(&name).await? => continue,
            Ok(found) if found.is_empty() => damage(format_args!(
                "{place} has no topic.json, so none of it can be read; run `frostline repair`"
            )),
            Ok(found) => {
                let unlisted = archive.unlisted_topic_ids(&name, &found).await?;
                topics.extend(found);
                let Some(id) = unlisted.first() else { continue };
                damage(format_args!(
                    "{place}/topic.json does not list {id}, which has records; run `frostline repair`"
                ))
            }
            Err(error) => unreadable(error)?,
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
                Finding::Gap { offsets, cause, read_as } => {
                    let index = partition.unwrap_or_default();
                    let place =
                        read_as.as_ref().map_or(place.clone(), |it| format!("{it}-{index}"));
                    format!("GAP         {place}, {} {cause}", range(*offsets))
                }
                Finding::MissedTombstones { offsets } => {
                    format!("TOMBSTONES  {place}: {}", missed_tombstones(offsets.1))
                }
                Finding::Recoverable { offsets, object, hidden } => format!(
                    "{} {place}, {}: `frostline repair` lists what is sound of {object}",
                    if *hidden { "RECOVERABLE" } else { "recoverable" },
                    range(*offsets)
                ),
                Finding::AcceptedGap { offsets } => {
                    format!("accepted    {place}, a gap at {}", range(*offsets))
                }
                Finding::Superseded { offsets, object, read_as } => {
                    format!(
                        "superseded  {place}, {}, read as topic {read_as}: {object}",
                        range(*offsets)
                    )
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

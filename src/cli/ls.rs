//! `frostline ls`

use futures::StreamExt;
use serde::Serialize;

use super::{choose_topics, fail_with, say, say_json};
use crate::archive::{Archive, Manifest, PartitionId, Topic};
use crate::config::{Config, Size};
use crate::error::Result;
use crate::format::{Offset, PartitionIndex, TopicId};

#[derive(clap::Args)]
pub struct Arguments {
    /// Only this topic
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    topic: Option<String>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    topic: String,
    topic_id: TopicId,
    partition: PartitionIndex,
    start_offset: Offset,
    next_offset: Offset,
    last_stable_offset: Offset,
    segments: u64,
    bytes: u64,
    gaps: Vec<(Offset, Offset)>,
    /// The parts of `gaps` that readers may pass, and any offsets past the archive's end.
    accepted_gaps: Vec<(Offset, Offset)>,
    /// Offsets that an unclean election reused.
    divergences: Vec<(Offset, Offset)>,
}

/// The partition, and then each history that it has set aside.
async fn rows_of(archive: &Archive, topic: &Topic, id: PartitionId) -> Result<Vec<Row>> {
    let partition = archive.partition(id.clone());
    let manifest = partition.checked_manifest().await?.unwrap_or_default();
    let mut rows = vec![row(topic, id.index, &manifest)];
    for divergence in &manifest.divergences {
        let history = partition.set_aside_in(&manifest, divergence.id()).await?;
        rows.push(row(&topic.displaced(divergence.place(&id)), id.index, &history));
    }
    Ok(rows)
}

fn row(topic: &Topic, partition: PartitionIndex, manifest: &Manifest) -> Row {
    let (segments, bytes) = manifest.size();
    Row {
        topic: topic.public_name(),
        topic_id: topic.id,
        partition,
        start_offset: manifest.start_offset,
        next_offset: manifest.next_offset,
        last_stable_offset: manifest.last_stable_offset(),
        segments,
        bytes,
        gaps: manifest.gaps.iter().map(|gap| (gap.offsets.start, gap.offsets.end)).collect(),
        accepted_gaps: manifest.accepted().map(|gap| (gap.start, gap.end)).collect(),
        divergences: manifest
            .divergences
            .iter()
            .map(|d| (d.offsets.start, d.offsets.end))
            .collect(),
    }
}

impl Arguments {
    pub async fn run(self, config: &Config) -> Result<()> {
        let (archive, topics) = choose_topics(config, self.topic.as_deref()).await?;
        let mut loads = Vec::new();
        for topic in &topics.found {
            loads.extend(topic.archived_ids().map(|id| rows_of(&archive, topic, id)));
        }
        let mut errors = Vec::from_iter(topics.unreadable.into_iter().map(|(_, error)| error));
        let mut rows = Vec::new();
        for found in futures::stream::iter(loads).buffered(16).collect::<Vec<_>>().await {
            rows.extend(found.map_err(|error| errors.push(error)).unwrap_or_default());
        }
        if self.json { say_json(&rows) } else { table(&rows) }?;
        fail_with(errors)
    }
}

fn spans(all: &[(Offset, Offset)]) -> String {
    let each: Vec<_> = all.iter().map(|&(first, next)| format!("{first}-{}", next + -1)).collect();
    if each.is_empty() { "none".to_owned() } else { each.join(", ") }
}

fn table(rows: &[Row]) -> Result<()> {
    let mut lines =
        vec![["TOPIC", "PARTITION", "START", "NEXT", "SEGMENTS", "SIZE", "GAPS"].map(String::from)];
    lines.extend(rows.iter().map(|row| {
        [
            row.topic.clone(),
            row.partition.to_string(),
            row.start_offset.to_string(),
            row.next_offset.to_string(),
            row.segments.to_string(),
            Size(row.bytes).to_string(),
            match (spans(&row.gaps), spans(&row.accepted_gaps)) {
                (gaps, _) if row.accepted_gaps.is_empty() => gaps,
                (gaps, accepted) if gaps == accepted => format!("{gaps}; all accepted"),
                (gaps, accepted) => format!("{gaps}; accepted: {accepted}"),
            },
        ]
    }));
    let width = |column: usize| lines.iter().map(|line| line[column].len()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..6).map(width).collect();
    lines.iter().try_for_each(|line| {
        let numbers: Vec<_> = (1..6).map(|at| format!("{:>1$}", line[at], widths[at])).collect();
        say(format_args!("{:3$}  {}  {}", line[0], numbers.join("  "), line[6], widths[0]))
    })
}

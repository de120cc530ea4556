//! `frostline ls`

use futures::{StreamExt, TryStreamExt};
use serde::Serialize;

use super::{choose_topics, say, say_json};
use crate::archive::{Archive, PartitionId, Topic};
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

async fn row(archive: &Archive, topic: &Topic, id: PartitionId) -> Result<Row> {
    let manifest = archive.partition(id.clone()).manifest().await?;
    let (segments, bytes) = manifest.size();
    Ok(Row {
        topic: topic.public_name(),
        topic_id: id.topic_id,
        partition: id.index,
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
    })
}

impl Arguments {
    pub async fn run(self, config: &Config) -> Result<()> {
        let (archive, topics) = choose_topics(config, self.topic.as_deref()).await?;
        let mut loads = Vec::new();
        for topic in &topics {
            loads.extend(topic.partition_ids().map(|id| row(&archive, topic, id)));
        }
        let rows: Vec<Row> = futures::stream::iter(loads).buffered(16).try_collect().await?;
        if self.json { say_json(&rows) } else { table(&rows) }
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

//! `frostline ls`

use super::output::{Column, fail_if_any, print_json, print_line, table};
use crate::app::list::{ListedPartition, list};
use crate::app::{SMALL_CACHE, open_archive};
use crate::base::Result;
use crate::config::{Config, Size};
use crate::format::Offset;

#[derive(clap::Args)]
pub struct Arguments {
    /// Only this topic
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    topic: Option<String>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

impl Arguments {
    pub async fn run(self, config: &Config) -> Result<()> {
        let (rows, errors) =
            list(&open_archive(config, SMALL_CACHE)?, self.topic.as_deref()).await?;
        if self.json { print_json(&rows) } else { print(&rows) }?;
        fail_if_any(errors)
    }
}

fn spans(all: &[(Offset, Offset)]) -> String {
    let each: Vec<_> = all.iter().map(|&(first, next)| format!("{first}-{}", next + -1)).collect();
    if each.is_empty() { "none".to_owned() } else { each.join(", ") }
}

fn print(rows: &[ListedPartition]) -> Result<()> {
    let mut lines = vec![
        ["TOPIC", "PARTITION", "START", "NEXT", "SEGMENTS", "SIZE", "STORED", "GAPS"]
            .map(String::from),
    ];
    lines.extend(rows.iter().map(|row| {
        [
            row.topic.clone(),
            row.partition.to_string(),
            row.start_offset.to_string(),
            row.next_offset.to_string(),
            row.segments.to_string(),
            Size(row.bytes).to_string(),
            Size(row.stored_bytes).to_string(),
            match (spans(&row.gaps), spans(&row.accepted_gaps)) {
                (gaps, _) if row.accepted_gaps.is_empty() => gaps,
                (gaps, accepted) if gaps == accepted => format!("{gaps}; all accepted"),
                (gaps, accepted) => format!("{gaps}; accepted: {accepted}"),
            },
        ]
    }));
    let text = Column::Left(0);
    let number = Column::Right(0);
    table([text, number, number, number, number, number, number, text], lines)
        .iter()
        .try_for_each(print_line)
}

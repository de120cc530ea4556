//! `frostline verify`

use super::output::{print_json, print_line, progress_bar, show_progress};
use crate::app::{SMALL_CACHE, open_archive};
use crate::base::words::count;
use crate::base::{Error, Result};
use crate::cleanup::missed_tombstones;
use crate::config::{Config, Size};
use crate::format::Offset;
use crate::maintain::{Finding, VerifyRow, verify_topics};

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

impl Arguments {
    pub async fn run(self, config: &Config) -> Result<()> {
        let archive = open_archive(config, SMALL_CACHE)?;
        let progress = show_progress(progress_bar("{wide_bar} {pos} of {len} partitions"));
        let rows = verify_topics(&archive, self.topic.as_deref(), self.deep, progress).await?;
        let findings = rows.iter().flat_map(|row| &row.report.findings);
        let problems = findings.filter(|finding| finding.is_problem()).count() as u64;
        if self.json { print_json(&rows) } else { print(&rows, self.deep) }?;
        match problems {
            0 => Ok(()),
            _ => Err(Error::damaged(format_args!("found {}", count(problems, "problem")))),
        }
    }
}

fn print(rows: &[VerifyRow], deep: bool) -> Result<()> {
    let range = |(first, next): (Offset, Offset)| format!("offsets {first} to {}", next + -1);
    for VerifyRow { topic, partition, report } in rows {
        let place = partition.map_or(topic.clone(), |index| format!("{topic}-{index}"));
        for finding in &report.findings {
            print_line(match finding {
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
    print_line(format_args!(
        "{} {} ({}) in {}.",
        if deep { "Read" } else { "Checked" },
        count(rows.iter().map(|row| row.report.segments).sum(), "segment"),
        Size(rows.iter().map(|row| row.report.bytes).sum()),
        count(rows.iter().filter(|row| row.partition.is_some()).count() as u64, "partition"),
    ))
}

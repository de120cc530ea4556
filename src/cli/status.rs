//! `frostline status`

use super::ClusterFlag;
use super::output::{Column, print_json, print_line, table};
use crate::admin::{OffsetLocation, Status, StatusRow, fetch_status};
use crate::app::{SMALL_CACHE, open_archive, open_cluster};
use crate::base::{Error, Result};
use crate::config::Config;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    login: ClusterFlag,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Arguments {
    pub async fn run(self, mut config: Config) -> Result<()> {
        let process = config.admin.listen.clone().filter(|_| self.login.cluster.is_empty());
        config.set_bootstrap(self.login.cluster);
        let status = match (&process, &config.store) {
            (Some(address), _) => {
                fetch_status(address).await.map_err(|error| match config.cluster {
                    Some(_) => error.remedy("or give --cluster, to ask the brokers themselves"),
                    None => error,
                })?
            }
            (None, Some(_)) => {
                let archive = open_archive(&config, SMALL_CACHE)?;
                match open_cluster(&config, &archive)? {
                    Some(cluster) => Status::of_cluster(&cluster).await?,
                    None => Status::of_bucket(&archive, &config.policies()?).await?,
                }
            }
            (None, None) => {
                return Err(Error::usage(
                    "name a running process with --admin, or a bucket with --store",
                ));
            }
        };
        if self.json { print_json(&status) } else { print(&status) }?;
        status.healthy.then_some(()).ok_or_else(|| Error::refused("there are problems"))
    }
}

const BAR_CELLS: u16 = 30;

fn print(status: &Status) -> Result<()> {
    let mut lines = vec![status.summary.clone()];
    lines.extend(status.problems.iter().map(|problem| format!("! {problem}")));
    lines.extend(status.notes.iter().map(|note| format!("Note: {note}")));
    lines.push(String::new());

    let headings = status.headings();
    let heading = std::array::from_fn(|nth| headings.get(nth).unwrap_or(&"").to_uppercase());
    let rows = status.partitions.iter().map(|row| {
        let mut cells =
            [row.name(), bar(row)].into_iter().chain(row.table_cells()).take(headings.len());
        std::array::from_fn(|_| cells.next().unwrap_or_default())
    });
    let columns = [
        Column::Left(0),
        Column::Left(BAR_CELLS),
        Column::Right(21),
        Column::Right(10),
        Column::Right(10),
        Column::Left(0),
        Column::Right(0),
        Column::Left(0),
    ];
    let mut table = table(columns, std::iter::once(heading).chain(rows)).into_iter();
    lines.extend(table.next());
    for (line, row) in table.zip(&status.partitions) {
        lines.push(line);
        lines.extend(row.problems.iter().map(|problem| format!("  ! {problem}")));
    }
    lines.push(String::new());
    lines.push("= archived   # archived and local   + pending   x gap".to_owned());
    // Messages quote names from a disk, which must not send escape sequences to the terminal.
    lines.iter().try_for_each(|line| print_line(line.replace(char::is_control, "\u{fffd}")))
}

/// Each run of offsets gets at least one cell, so that the smallest gap shows.
fn bar(row: &StatusRow) -> String {
    let runs = row.offset_runs();
    let total =
        runs.iter().map(|&(_, (first, next))| i128::from(next - first)).sum::<i128>().max(1);
    let spare = (i128::from(BAR_CELLS) - runs.len() as i128).max(0);
    let cells = runs.iter().take(BAR_CELLS.into()).map(|&(location, (first, next))| {
        let symbol = match location {
            OffsetLocation::Archived => "=",
            OffsetLocation::ArchivedAndLocal => "#",
            OffsetLocation::Pending => "+",
            OffsetLocation::Gap => "x",
            OffsetLocation::NotToBeArchived => ".",
        };
        symbol.repeat((1 + spare * i128::from(next - first) / total) as usize)
    });
    cells.collect()
}

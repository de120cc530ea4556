//! `frostline accept-gap`

use std::ops::Range;

use super::output::print_line;
use crate::app::{SMALL_CACHE, open_archive};
use crate::base::{Error, Result};
use crate::cleanup::missed_tombstones;
use crate::config::Config;
use crate::format::{Offset, PartitionIndex};
use crate::maintain::GapAcceptance;

#[derive(clap::Args)]
pub struct Arguments {
    /// The topic
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    topic: String,
    /// The partition
    #[arg(long, value_name = "N")]
    partition: i32,
    /// Readers may pass what is missing below this offset
    #[arg(long, value_name = "OFFSET", value_parser = clap::value_parser!(i64).range(0..i64::MAX))]
    before: i64,
    /// Do it; readers that have passed do not come back if the gap is filled later
    #[arg(long)]
    yes: bool,
}

fn list(gaps: &[Range<Offset>]) -> String {
    let each: Vec<_> =
        gaps.iter().map(|gap| format!("{} to {}", gap.start, gap.end + -1)).collect();
    each.join(", ")
}

impl Arguments {
    pub async fn run(self, config: &Config) -> Result<()> {
        let archive = open_archive(config, SMALL_CACHE)?;
        let partition =
            archive.choose_partition(&self.topic, PartitionIndex(self.partition)).await?;
        let id = &partition.id;
        let before = Offset(self.before);
        let plan = GapAcceptance::plan(&partition, before).await?;
        let missed_tombstones_below = plan.missed_tombstones_below;
        let mut effects = Vec::from_iter(
            (!plan.missing.is_empty())
                .then(|| format!("pass the missing offsets {}", list(&plan.missing))),
        );
        if plan.may_skip_tombstones {
            effects.push("see deleted keys whose tombstones were among those".to_owned());
        }
        effects.extend(
            missed_tombstones_below.filter(|&end| end <= before).map(|end| {
                format!("see records below offset {end} that may belong to deleted keys")
            }),
        );
        if effects.is_empty() {
            print_line(format_args!(
                "{id} has no gap below {before} that is not accepted already."
            ))?;
            return missed_tombstones_below
                .map_or(Ok(()), |end| Err(Error::refused(missed_tombstones(end))));
        }
        let effects = effects.join(", and ");
        if !self.yes {
            return Err(Error::usage(format_args!(
                "this would let readers of {id} {effects}{}; add --yes to go ahead",
                match before > plan.archive_end {
                    true => ", so make sure that no sidecar has pinned them",
                    false => "",
                }
            )));
        }
        plan.apply(&partition).await?;
        print_line(format_args!("Readers of {id} now {effects}."))?;
        if before > plan.archive_end {
            print_line(format_args!(
                "From {} on, that holds only for what the brokers lack too, and until a sidecar \
                 next adds to the archive.",
                plan.archive_end
            ))?;
        }
        Ok(())
    }
}

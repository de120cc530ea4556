//! `frostline repair`

use std::ops::Range;
use std::path::PathBuf;

use super::output::{fail_if_any, print_line, progress_bar};
use crate::app::repair::{RepairObserver, RepairOptions, RepairTotals, repair};
use crate::archive::PartitionId;
use crate::base::Result;
use crate::base::words::count;
use crate::config::Config;
use crate::format::{Offset, describe_offsets};
use crate::maintain::RepairStep;

#[derive(clap::Args)]
pub struct Arguments {
    /// Only this topic, with the earlier ones of its name
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    topic: Option<String>,
    /// A broker's log dir to replace damaged records from; may be repeated
    #[arg(long = "log-dir", value_name = "DIR")]
    log_dirs: Vec<PathBuf>,
    /// Take every record there as committed; for copied directories that have no checkpoint
    #[arg(long)]
    assume_committed: bool,
    /// Check only the sizes and indexes of listed segments, and not every byte
    #[arg(long)]
    quick: bool,
    /// Do it; without this, only say what would be done
    #[arg(long)]
    yes: bool,
}

impl Arguments {
    pub async fn run(self, mut config: Config) -> Result<()> {
        if !self.log_dirs.is_empty() {
            config.offload.log_dirs.clone_from(&self.log_dirs);
        }
        let options = RepairOptions {
            topic: self.topic.clone(),
            assume_committed: self.assume_committed,
            deep: !self.quick,
            dry_run: !self.yes,
        };
        fail_if_any(repair(&config, &options, &self).await?)
    }
}

impl RepairObserver for Arguments {
    fn begin_partition(&self, name: &str) -> impl Fn(u64, u64) + Send + Sync {
        let bar = progress_bar("{msg} {wide_bar} {bytes} of {total_bytes}, {eta} left")
            .with_message(name.to_owned());
        move |read, added_to_total| {
            bar.inc_length(added_to_total);
            bar.inc(read);
        }
    }

    fn steps(&self, location: &str, steps: &[RepairStep]) -> Result<()> {
        let would = if self.yes { "" } else { "would " };
        steps.iter().try_for_each(|step| print_line(format_args!("{location}: {would}{step}")))
    }

    fn all_topics_checked(&self, totals: &RepairTotals) -> Result<()> {
        let steps = count(totals.steps, "repair");
        let partitions = count(totals.partitions, "partition");
        let has_replica = !self.log_dirs.is_empty();
        for (partition, gaps) in totals.damaged.iter().filter(|_| has_replica && !self.yes) {
            for gap in gaps.iter().map(describe_offsets) {
                print_line(format_args!(
                    "{}: would replace {gap} from a replica, if it has them",
                    partition.id
                ))?;
            }
        }
        print_line(match (totals.steps, self.yes) {
            (0, _) if !totals.damaged.is_empty() => {
                format!("Found no new damage in {partitions}, but gaps from earlier damage.")
            }
            (0, _) => format!("Found nothing to repair in {partitions}."),
            (_, true) => format!("Made {steps}, having checked {partitions}."),
            (_, false) => {
                format!("Would make {steps}, having checked {partitions}. Add --yes to go ahead.")
            }
        })
    }

    fn replaced(&self, partition: &PartitionId, offsets: &Range<Offset>) -> Result<()> {
        print_line(format_args!(
            "{partition}: replaced {} from a replica",
            describe_offsets(offsets)
        ))
    }
}

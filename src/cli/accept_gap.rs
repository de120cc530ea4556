//! `frostline accept-gap`

use std::ops::Range;

use super::{choose_partition, say};
use crate::archive::Change;
use crate::cleanup::missed_tombstones;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::format::Offset;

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
        let partition = choose_partition(config, &self.topic, self.partition).await?;
        let id = &partition.id;
        let before = Offset(self.before);
        let manifest = partition.find_manifest().await?.ok_or_else(|| {
            Error::refused(format_args!("no sidecar has reached {id}, so it has no gap to accept"))
        })?;
        let missing = manifest.missing_before(before);
        let doubted = manifest.doubted_below();
        let mut effects = Vec::from_iter(
            (!missing.is_empty()).then(|| format!("pass the missing offsets {}", list(&missing))),
        );
        let is_compacted = manifest.broker_compacts || manifest.cleaning.is_some();
        if is_compacted && missing.iter().any(|gap| gap.start > manifest.start_offset) {
            effects.push("see deleted keys whose tombstones were among those".to_owned());
        }
        effects.extend(
            doubted.filter(|&end| end <= before).map(|end| {
                format!("see records below offset {end} that may belong to deleted keys")
            }),
        );
        if effects.is_empty() {
            say(format_args!("{id} has no gap below {before} that is not accepted already."))?;
            return doubted.map_or(Ok(()), |end| Err(Error::refused(missed_tombstones(end))));
        }
        let effects = effects.join(", and ");
        if !self.yes {
            return Err(Error::usage(format_args!(
                "this would let readers of {id} {effects}{}; add --yes to go ahead",
                match before > manifest.next_offset {
                    true => ", so make sure that no sidecar has pinned them",
                    false => "",
                }
            )));
        }
        partition.archive.prepare_for_writing().await?;
        partition.amend(Change::AcceptGaps { before }, before).await?;
        say(format_args!("Readers of {id} now {effects}."))?;
        if before > manifest.next_offset {
            say(format_args!(
                "From {} on, that holds only for what the brokers lack too, and until a sidecar \
                 next adds to the archive.",
                manifest.next_offset
            ))?;
        }
        Ok(())
    }
}

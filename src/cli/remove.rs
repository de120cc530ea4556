//! `frostline remove`

use super::output::print_line;
use crate::app::{SMALL_CACHE, open_archive};
use crate::base::words::{count, date};
use crate::base::{Error, Result};
use crate::config::{Config, Size};
use crate::maintain::Removal;

#[derive(clap::Args)]
pub struct Arguments {
    /// The topic, or TOPIC.ID for an earlier one of that name
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    topic: String,
    /// Do it; this cannot be undone
    #[arg(long)]
    yes: bool,
}

impl Arguments {
    pub async fn run(self, config: &Config) -> Result<()> {
        let removal = Removal::of(open_archive(config, SMALL_CACHE)?, &self.topic).await?;
        let target =
            format!("{} of {}", count(removal.partitions.len() as u64, "partition"), self.topic);
        if !self.yes {
            let (bytes, last_upload) = removal.preview().await?;
            let written =
                last_upload.map(|at| format!(", last written {}", date(at))).unwrap_or_default();
            return Err(Error::usage(format_args!(
                "this would delete {} in {target}{written}, for good; add --yes to go ahead",
                Size(bytes)
            )));
        }
        print_line(format_args!("Deleted {} in {target}.", Size(removal.apply().await?)))
    }
}

//! `frostline status`

use super::{SMALL_CACHE, open_archive, say, say_json};
use crate::admin::{Status, fetch_status};
use crate::config::Config;
use crate::error::{Error, Result};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Arguments {
    pub async fn run(self, config: &Config) -> Result<()> {
        let status = match (&config.admin.listen, &config.store) {
            (Some(address), _) => fetch_status(address).await?,
            (None, Some(_)) => {
                Status::of_bucket(&open_archive(config, SMALL_CACHE)?, &config.policies()?).await?
            }
            (None, None) => {
                return Err(Error::usage(
                    "name a running process with --admin, or a bucket with --store",
                ));
            }
        };
        if self.json { say_json(&status) } else { say(status.text()) }?;
        status.healthy.then_some(()).ok_or_else(|| Error::refused("there are problems"))
    }
}

//! `frostline rotate-key`

use super::output::print_line;
use crate::app::{open_archive, open_keys};
use crate::base::words::count;
use crate::base::{Error, Result};
use crate::config::Config;

pub async fn run(config: &Config) -> Result<()> {
    if config.encryption.is_none() && config.shred.is_none() {
        return Err(Error::usage("this needs --config, with an [encryption] or a [shred] table"));
    }
    // Both tables are checked before either is acted on.
    let key_store = open_keys(config)?;
    if config.encryption.is_some() {
        open_archive(config, 0)?.rotate_keys().await?;
        print_line(
            "Rewrapped the data keys, and added one. The archive now needs only \
             encryption.master_key_file. Back up the new =data-keys.",
        )?;
    }
    let Some(key_store) = key_store else { return Ok(()) };
    print_line(format_args!(
        "Rewrapped {}. The key store now needs only shred.master_key_file.",
        count(key_store.rotate().await?, "object")
    ))
}

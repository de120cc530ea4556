//! Refuses a log dir that is the wrong directory, or that does not suit the settings.

use crate::base::{Disk, Error, IoContext, Result};
use crate::format::names;
use crate::log::LogDir;
use crate::offload::Settings;

pub fn check_log_dir(settings: &Settings, disk: &dyn Disk, log_dir: &LogDir) -> Result<()> {
    let partitions = log_dir.partitions()?;
    let running = log_dir.broker_is_running()?;
    let listed = disk.list(&log_dir.path).doing("list", &log_dir.path)?;
    let refusal = if listed.iter().any(|name| names::parse_segment_file(name).is_some()) {
        "this is one partition's directory; name its parent, the broker's log.dirs"
    } else if settings.assume_committed && running {
        "a broker is running here, so its files may hold uncommitted records; leave out \
         --assume-committed"
    } else if settings.once
        && !settings.assume_committed
        && !running
        && !partitions.is_empty()
        && log_dir.watermarks()?.file.is_none()
    {
        "it has no replication-offset-checkpoint to tell what is committed; for a copied \
         directory, add --assume-committed"
    } else {
        return Ok(());
    };
    Err(Error::refused(refusal).at(log_dir.path.display()))
}

//! The embedded log's directories and small files, and how to change them atomically.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::{LocalPartition, Log, LogConfig};
use crate::archive::PartitionId;
use crate::base::{
    Disk, IoContext, OsDisk, Result, private_file, sync_dir, unpredictable_uuid, write_durably,
};
use crate::format::{EpochHistory, LeaderEpoch, Offset, checkpoint, names};
use crate::log::PartitionDir;

/// Skips the write if the file has these contents, so that a full disk does not prevent a start.
pub fn write_if_changed(path: &Path, contents: &[u8]) -> Result<()> {
    if fs::read(path).is_ok_and(|current| current == contents) {
        return Ok(());
    }
    write_durably(path, contents).doing("write", path)
}

/// Overwrites the file in place if an atomic write fails. A full disk has no space for a temporary
/// file, and the uploads that free space depend on this checkpoint.
pub fn write_checkpoint(path: &Path, contents: &[u8]) -> Result<()> {
    write_if_changed(path, contents).or_else(|error| {
        let in_place = private_file().open(path).and_then(|mut file| {
            file.write_all(contents)?;
            file.set_len(contents.len() as u64)
        });
        in_place.map_err(|_| error)
    })
}

/// Builds a partition's directory under a temporary name, so that it appears whole or not at all.
pub fn create_dir(
    log_dir: &Path,
    id: &PartitionId,
    epoch: LeaderEpoch,
    start: Offset,
) -> Result<()> {
    let staging = log_dir.join(format!("{}-future", unpredictable_uuid()));
    let path = log_dir.join(id.to_string());
    OsDisk.create_dir(&staging).doing("create", &staging)?;
    let mut epochs = EpochHistory::default();
    epochs.observe(epoch, start);
    write_if_changed(
        &staging.join(names::PARTITION_METADATA),
        checkpoint::write_topic_id(id.topic_id).as_bytes(),
    )?;
    write_if_changed(
        &staging.join(names::LEADER_EPOCHS),
        checkpoint::write_epochs(&epochs).as_bytes(),
    )?;
    write_if_changed(&staging.join(names::segment_file(start, "log")), &[])?;
    fs::rename(&staging, &path).and_then(|()| sync_dir(log_dir)).doing("create", &path)
}

/// Renames the directory first, so that a crash cannot leave half a partition.
pub fn remove_dir(log_dir: &Path, id: &PartitionId) -> Result<()> {
    let path = log_dir.join(id.to_string());
    let renamed = log_dir.join(format!("{}-delete", unpredictable_uuid()));
    fs::rename(&path, &renamed)
        .and_then(|()| sync_dir(log_dir))
        .and_then(|()| fs::remove_dir_all(&renamed))
        .doing("remove", &path)
}

/// Offsets below `durable` are known to have been synced.
pub fn open_partition(
    log_dir: &Path,
    id: PartitionId,
    config: LogConfig,
    durable: Offset,
) -> Result<Arc<LocalPartition>> {
    let path = log_dir.join(id.to_string());
    let epochs = PartitionDir::at(&path).identity()?.epochs;
    let log = Log::open_at(&path, config, epochs.latest().unwrap_or_default(), durable)?;
    Ok(Arc::new(LocalPartition {
        id,
        epochs,
        end_at_open: log.offsets().end,
        is_claimed: AtomicBool::new(false),
        log,
        background_flush: Default::default(),
    }))
}

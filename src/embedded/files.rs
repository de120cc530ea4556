//! The embedded log's directories and small files, each of which changes whole or not at all.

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

/// Leaves a file that is already right alone, so that a full disk does not prevent a start.
pub fn write(path: &Path, contents: &[u8]) -> Result<()> {
    if fs::read(path).is_ok_and(|current| current == contents) {
        return Ok(());
    }
    write_durably(path, contents).doing("write", path)
}

/// A full disk has no room for a second file, and only uploads that go by this one can make any.
pub fn write_checkpoint(path: &Path, contents: &[u8]) -> Result<()> {
    write(path, contents).or_else(|error| {
        let in_place = private_file().open(path).and_then(|mut file| {
            file.write_all(contents)?;
            file.set_len(contents.len() as u64)
        });
        in_place.map_err(|_| error)
    })
}

/// Built under a name that is no partition's, so that it appears whole or not at all.
pub fn create_dir(
    log_dir: &Path,
    id: &PartitionId,
    epoch: LeaderEpoch,
    start: Offset,
) -> Result<()> {
    let (staging, path) =
        (log_dir.join(format!("{}-future", unpredictable_uuid())), log_dir.join(id.to_string()));
    OsDisk.create_dir(&staging).doing("create", &staging)?;
    let mut epochs = EpochHistory::default();
    epochs.observe(epoch, start);
    write(
        &staging.join(names::PARTITION_METADATA),
        checkpoint::write_topic_id(id.topic_id).as_bytes(),
    )?;
    write(&staging.join(names::LEADER_EPOCHS), checkpoint::write_epochs(&epochs).as_bytes())?;
    write(&staging.join(names::segment_file(start, "log")), &[])?;
    fs::rename(&staging, &path).and_then(|()| sync_dir(log_dir)).doing("create", &path)
}

pub fn remove_dir(log_dir: &Path, id: &PartitionId) -> Result<()> {
    let (path, doomed) =
        (log_dir.join(id.to_string()), log_dir.join(format!("{}-delete", unpredictable_uuid())));
    fs::rename(&path, &doomed)
        .and_then(|()| sync_dir(log_dir))
        .and_then(|()| fs::remove_dir_all(&doomed))
        .doing("remove", &path)
}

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
        opened_at: log.offsets().end,
        is_claimed: AtomicBool::new(false),
        log,
        background_sync: Default::default(),
    }))
}

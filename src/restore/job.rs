//! Chooses the partitions to restore, and checks that the target directory can take them.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::Restored;
use crate::archive::{Archive, Partition, Topic, Topics};
use crate::base::words::count;
use crate::base::{Error, OsDisk, Result, blocking, lock_dir};
use crate::cleanup::missed_tombstones;
use crate::format::{Offset, PartitionIndex};
use crate::log::LogDir;
use crate::replay::History;
use crate::shred::KeyStore;

/// The partitions that one `frostline restore` will write. Holds a lock on the target directory.
pub struct RestoreJob {
    pub partitions: Vec<Partition>,
    /// An error for each topic that cannot be read.
    pub errors: Vec<Error>,
    keys: Option<Arc<KeyStore>>,
    _target_lock: File,
}

impl RestoreJob {
    /// Without a `topic`, chooses every current topic. With no `indexes`, chooses all partitions.
    pub async fn plan(
        archive: &Archive,
        keys: Option<Arc<KeyStore>>,
        topic: Option<&str>,
        indexes: &[PartitionIndex],
        into: &Path,
    ) -> Result<Self> {
        let Topics { found: mut topics, unreadable } = archive.choose_topics(topic).await?;
        topics.retain(|found| found.current || topic.is_some());
        let mut partitions = Vec::new();
        for topic in &topics {
            for id in
                topic.archived_ids().filter(|id| indexes.is_empty() || indexes.contains(&id.index))
            {
                let mut partition = archive.partition(id);
                // By default the restored directory gets the topic id that the brokers know.
                partition.id.topic_id = topic.id_on_brokers();
                partitions.push(partition);
            }
        }
        if let Some(absent) =
            indexes.iter().find(|&&index| partitions.iter().all(|it| it.id.index != index))
        {
            return Err(Error::refused(format_args!(
                "the archive has no partition {absent} of that topic"
            )));
        }
        blocking(|| check_broker_is_stopped(&LogDir::new(Arc::new(OsDisk), into.to_owned())))?;
        topics.iter().try_for_each(|topic| check_has_keys(topic, keys.as_ref()))?;
        let errors = unreadable.into_iter().map(|(_, error)| error).collect();
        Ok(Self { partitions, errors, keys, _target_lock: blocking(|| lock_dir(into))? })
    }

    pub async fn history(&self, partition: &Partition) -> Result<History> {
        load_history(partition.clone(), self.keys.as_ref()).await
    }
}

pub(super) async fn load_history(
    partition: Partition,
    keys: Option<&Arc<KeyStore>>,
) -> Result<History> {
    let manifest = partition.checked_manifest().await?.unwrap_or_default();
    Ok(History::new(partition, manifest).with_keys(keys.cloned()))
}

pub(super) fn check_broker_is_stopped(log_dir: &LogDir) -> Result<()> {
    match log_dir.broker_is_running()? {
        true => Err(Error::refused("a broker is running here; stop it, or restore elsewhere")
            .at(log_dir.path.display())),
        false => Ok(()),
    }
}

pub(super) fn check_has_keys(topic: &Topic, keys: Option<&Arc<KeyStore>>) -> Result<()> {
    match topic.shredding.is_some() && keys.is_none() {
        true => Err(Error::refused(format_args!(
            "{} is shredded; give --config with its [shred] table",
            topic.public_name()
        ))),
        false => Ok(()),
    }
}

/// Fails if what was restored lacks records or tombstones whose loss nobody has accepted.
pub fn check_complete(history: &History, restored: &Restored) -> Result<()> {
    let History { manifest, partition, .. } = history;
    let id = &partition.id;
    let is_accepted = |gap: &&Range<Offset>| {
        manifest.accepted_gaps.iter().any(|it| it.start <= gap.start && gap.end <= it.end)
    };
    let gaps = restored.gaps.iter().filter(|gap| !is_accepted(gap)).count() as u64;
    if gaps > 0 {
        let message =
            format_args!("all that the archive holds is restored, around {}", count(gaps, "gap"));
        return Err(Error::damaged(message).at(id));
    }
    match manifest.unaccepted_missed_tombstones_below().filter(|&end| restored.offsets.start < end)
    {
        Some(end) => {
            Err(Error::damaged(missed_tombstones(end)).at(format_args!("{id} is restored, but")))
        }
        None => Ok(()),
    }
}

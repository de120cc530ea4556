//! Follows a broker's copy of the KRaft metadata log, to learn which topics override
//! `cleanup.policy`. The cleaner's checkpoint also shows that a topic is compacted, but too late
//! for the topic's first uploads.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use super::{BatchReader, PartitionDir, ReadStep};
use crate::base::{Disk, Error, FileId, IoContext, Position, Result, TopicName};
use crate::format::names::{self, Stage};
use crate::format::{Batch, BatchHeader, Malformed, MetadataRecord, Offset};

pub struct MetadataLog {
    dir: PartitionDir,
    disk: Arc<dyn Disk>,
    state: Option<ReplayState>,
}

/// What the metadata log says up to `next_offset`.
#[derive(Default)]
struct ReplayState {
    compacts: HashMap<TopicName, bool>,
    next_offset: Offset,
    /// The file and position at which to continue reading.
    resume: Option<(FileId, Position)>,
}

impl MetadataLog {
    pub fn new(disk: Arc<dyn Disk>, log_dir: &Path) -> Self {
        let dir = PartitionDir::on(disk.clone(), log_dir.join(names::METADATA_LOG));
        Self { dir, disk, state: None }
    }

    /// Reads any new records, and returns whether the topic's own `cleanup.policy` includes
    /// `compact`. `None` if the topic has never had a policy of its own, or this log dir has no
    /// usable metadata log.
    pub fn compacts(&mut self, topic: &TopicName) -> Result<Option<bool>> {
        let mut files = self.dir.segments()?.unwrap_or_default();
        files.retain(|file| file.stage == Stage::Live);
        let Some(first) = files.first() else { return Ok(None) };
        let was_truncated = |state: &ReplayState| {
            let (id, position) = state.resume.unzip();
            files
                .iter()
                .any(|file| Some(file.stat.id) == id && Some(Position(file.stat.len)) < position)
        };
        // After a failure, the next call starts again from a snapshot.
        let mut state = match self.state.take() {
            Some(state) if state.next_offset >= first.base && !was_truncated(&state) => state,
            _ => self.load_snapshot()?,
        };
        if state.next_offset < first.base {
            return Ok(None);
        }
        let from = files.partition_point(|file| file.base <= state.next_offset) - 1;
        for file in &files[from..] {
            let position =
                state.resume.filter(|&(id, _)| id == file.stat.id).map(|(_, position)| position);
            let (position, next_offset) =
                self.replay(&file.path, position.unwrap_or_default(), &mut state)?;
            state.resume = Some((file.stat.id, position));
            state.next_offset = state.next_offset.max(next_offset);
        }
        Ok(self.state.insert(state).compacts.get(topic).copied())
    }

    /// The state in the newest snapshot, or an empty state if there is none.
    fn load_snapshot(&self) -> Result<ReplayState> {
        let names = self.disk.list(&self.dir.path).doing("list", &self.dir.path)?;
        let snapshots = names.iter().filter_map(|name| Some((names::parse_snapshot(name)?, name)));
        let mut state = ReplayState::default();
        if let Some((end, name)) = snapshots.max() {
            self.replay(&self.dir.path.join(name), Position(0), &mut state)?;
            state.next_offset = end;
        }
        Ok(state)
    }

    /// Applies the batches of one file to `state`. Returns the position and offset after the last
    /// whole batch.
    fn replay(
        &self,
        path: &Path,
        from: Position,
        state: &mut ReplayState,
    ) -> Result<(Position, Offset)> {
        let file = self.disk.open(path).doing("open", path)?;
        let mut reader = BatchReader::new(file, from, Offset::ZERO);
        loop {
            let reached = reader.cursor();
            match reader.step().doing("read", path)? {
                ReadStep::Good(batch) if batch.header.base_offset < state.next_offset => {}
                ReadStep::Good(batch) => {
                    state.apply(&batch).map_err(|cause| Error::damaged(cause).at(path.display()))?
                }
                ReadStep::End => return Ok(reached),
                // The broker is still writing this batch.
                ReadStep::Bad(bad) if bad.cause == Malformed::Truncated => return Ok(reached),
                ReadStep::Bad(bad) => return Err(Error::damaged(bad).at(path.display())),
            }
        }
    }
}

impl ReplayState {
    fn apply(&mut self, batch: &Batch) -> Result<(), Malformed> {
        if batch.header.has(BatchHeader::CONTROL) {
            return Ok(());
        }
        let (records, _lease) = batch.records_within_budget()?;
        for record in records {
            match MetadataRecord::parse(record?.value.unwrap_or_default())? {
                Some(MetadataRecord::TopicCreated(topic)) => self.compacts.remove(&topic),
                Some(MetadataRecord::CleanupPolicy { topic, compacts }) => {
                    self.compacts.insert(topic, compacts)
                }
                None => None,
            };
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::batches::{cleanup_policy, topic_created};
    use crate::testing::disk::MemoryDisk;
    use crate::testing::orders;

    #[test]
    fn it_follows_appends_rolls_snapshots_and_a_topic_that_is_created_again() {
        let disk = Arc::new(MemoryDisk::default());
        let mut log = MetadataLog::new(disk.clone(), Path::new("/logs"));
        let mut compacts = || log.compacts(&orders(0).topic).unwrap();
        let path = |name: &str| Path::new("/logs").join(names::METADATA_LOG).join(name);
        let segment = |base| path(&names::segment_file(Offset(base), "log"));
        assert_eq!(compacts(), None);

        let mut bytes = Vec::new();
        for (batch, expected) in [
            (topic_created(0), None),
            (cleanup_policy(1, Some("delete, compact")), Some(true)),
            (cleanup_policy(2, Some("delete")), Some(false)),
            (cleanup_policy(3, Some("compact")), Some(true)),
            (topic_created(4), None),
        ] {
            let before = compacts();
            for (part, expected) in [(&batch.bytes[..65], before), (&batch.bytes[65..], expected)] {
                bytes.extend_from_slice(part);
                disk.files().write(&segment(0), &bytes);
                assert_eq!(compacts(), expected);
            }
        }
        disk.files().write(&segment(5), &cleanup_policy(5, None).bytes);
        assert_eq!(compacts(), Some(false));

        [0, 5].into_iter().for_each(|base| disk.files().remove(&segment(base)).unwrap());
        disk.files().write(&segment(90), &topic_created(90).bytes);
        assert_eq!(compacts(), None);
        let snapshot = [topic_created(0).bytes, cleanup_policy(1, Some("compact")).bytes].concat();
        disk.files().write(&path("00000000000000000091-0000000001.checkpoint"), &snapshot);
        assert_eq!(compacts(), Some(true));
    }
}

//! Committed offsets, in a compacted log of their own.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use serde::{Deserialize, Serialize};

use super::quota::{Charge, Quota};
use super::{Requester, ServedName};
use crate::base::{
    Disk, Error, IoContext, OsDisk, Position, Result, System, Timestamp, blocking, lock,
};
use crate::embedded::{Log, LogConfig};
use crate::format::{
    Document, FileKind, LeaderEpoch, Offset, PartitionIndex, Record, TopicId, document,
};
use crate::log::{BatchReader, PartitionDir, ReadStep, SegmentFile};

/// Enough for about a million offsets without metadata.
const OFFSET_MEMORY: usize = 256 << 20;
/// The bytes that a group and an offset take beside their names and metadata.
const GROUP_OVERHEAD: usize = 1280;
const OFFSET_OVERHEAD: usize = 192;
/// A commit is split into batches of about this size. Each record repeats the group's id, so a
/// commit can be far larger than its request.
const BATCH_BYTES: usize = 1 << 20;

pub type ServedPartition = (ServedName, PartitionIndex);

/// One group's committed offset in one partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Committed {
    /// An offset means nothing in a later topic of the same name.
    pub topic_id: TopicId,
    pub offset: Offset,
    pub leader_epoch: LeaderEpoch,
    pub metadata: String,
}

impl Document for Committed {
    const KIND: FileKind = FileKind::GROUP_OFFSET;
}

/// By group id, then by partition.
pub type CommittedOffsets = BTreeMap<String, BTreeMap<ServedPartition, Committed>>;

/// `None` removes an offset.
type OffsetChange = (ServedPartition, Option<Committed>);

/// All committed offsets. They are kept in memory, and each change is appended to the log.
pub struct OffsetStore {
    log: Log,
    system: System,
    /// Held while a change is appended to the log.
    table: Mutex<OffsetTable>,
}

struct OffsetTable {
    by_group: CommittedOffsets,
    charges: BTreeMap<String, Charge>,
    quota: Quota,
}

/// The bytes that one offset is charged. They include the group's id, which is repeated for each
/// offset on disk and in the metrics.
fn offset_bytes(group: &str, (topic, _): &ServedPartition, committed: Option<&Committed>) -> usize {
    let fixed = OFFSET_OVERHEAD + group.len() + topic.as_str().len();
    committed.map_or(0, |committed| fixed + committed.metadata.len())
}

fn group_overhead(group: &str) -> usize {
    GROUP_OVERHEAD + 2 * group.len()
}

impl OffsetTable {
    /// Takes all of `by_group`, even if that is more than `capacity`.
    fn new(by_group: CommittedOffsets, capacity: usize) -> Self {
        let mut quota = Quota::new(capacity);
        let charges = by_group.iter().map(|(group, offsets)| {
            let each = offsets
                .iter()
                .map(|(partition, committed)| offset_bytes(group, partition, Some(committed)));
            let mut charge = Charge::default();
            quota.update(&mut charge, None, group_overhead(group) + each.sum::<usize>());
            (group.clone(), charge)
        });
        let charges = charges.collect();
        Self { by_group, charges, quota }
    }

    fn charge(&self, group: &str) -> Charge {
        self.charges.get(group).copied().unwrap_or_default()
    }

    /// The bytes that the group would hold after `changes`, which name no partition twice.
    fn bytes_after(&self, group: &str, changes: &[OffsetChange]) -> usize {
        let current = self.by_group.get(group);
        let before = self.charge(group).bytes.max(group_overhead(group));
        let after = changes.iter().fold(before, |bytes, (partition, new)| {
            let old = current.and_then(|current| current.get(partition));
            bytes + offset_bytes(group, partition, new.as_ref())
                - offset_bytes(group, partition, old)
        });
        if after == group_overhead(group) { 0 } else { after }
    }

    fn apply(&mut self, group: &str, requester: Requester, changes: &[OffsetChange]) {
        let mut charge = self.charge(group);
        let bytes = self.bytes_after(group, changes);
        self.quota.update(&mut charge, Some(requester), bytes);
        match bytes {
            0 => self.charges.remove(group),
            _ => self.charges.insert(group.to_owned(), charge),
        };
        for (partition, committed) in changes {
            apply(&mut self.by_group, group, partition.clone(), committed.clone());
        }
    }
}

fn record(
    group: &str,
    (partition, committed): &OffsetChange,
    timestamp: Timestamp,
) -> Result<Record> {
    let key = serde_json::to_vec(&(group, partition)).map_err(Error::refused)?;
    let value = committed.as_ref().map(document::encode).transpose()?;
    Ok(Record {
        offset: Offset::ZERO,
        timestamp,
        key: Some(key.into()),
        value,
        headers: Vec::new(),
    })
}

fn apply(
    by_group: &mut CommittedOffsets,
    group: &str,
    partition: ServedPartition,
    committed: Option<Committed>,
) {
    let offsets = by_group.entry(group.to_owned()).or_default();
    match committed {
        Some(committed) => offsets.insert(partition, committed),
        None => offsets.remove(&partition),
    };
    if offsets.is_empty() {
        by_group.remove(group);
    }
}

fn replay(by_group: &mut CommittedOffsets, Record { key, value, .. }: Record) -> Result<()> {
    let (group, partition): (String, ServedPartition) =
        serde_json::from_slice(&key.unwrap_or_default()).map_err(Error::damaged)?;
    apply(by_group, &group, partition, value.map(|value| document::decode(&value)).transpose()?);
    Ok(())
}

impl OffsetStore {
    /// Reads the offsets without locking the log, which a running server may have open.
    pub fn peek(dir: &Path) -> Result<CommittedOffsets> {
        let mut by_group = CommittedOffsets::new();
        let files = PartitionDir::at(dir).segments()?.unwrap_or_default();
        let open = |file: &SegmentFile| OsDisk.open(&file.path).doing("open", &file.path);
        for file in files.iter().map(open).collect::<Result<Vec<_>>>()? {
            let mut reader = BatchReader::new(file, Position(0), Offset::ZERO);
            // Stop at a bad batch, which the server may still be writing.
            while let ReadStep::Good(batch) = reader.step().doing("read", dir)? {
                let records = batch.records().and_then(Iterator::collect::<Result<Vec<_>, _>>);
                records
                    .map_err(Error::damaged)?
                    .into_iter()
                    .try_for_each(|record| replay(&mut by_group, record))?;
            }
        }
        Ok(by_group)
    }

    pub fn open(dir: &Path, system: System) -> Result<Self> {
        Self::open_with_capacity(dir, system, OFFSET_MEMORY)
    }

    fn open_with_capacity(dir: &Path, system: System, capacity: usize) -> Result<Self> {
        let config = [
            ("cleanup.policy", "compact"),
            ("segment.bytes", "8388608"),
            ("max.message.bytes", "134217728"),
        ];
        OsDisk.create_dir(dir).doing("create", dir)?;
        let log = Log::open(dir, LogConfig::parse(config)?)?;
        let mut by_group = CommittedOffsets::new();
        let mut records = log.read(log.offsets().start, 1 << 20)?;
        while let Some(next) = records.last().map(|last| last.offset + 1) {
            for record in records {
                replay(&mut by_group, record).map_err(|error| error.at(dir.display()))?;
            }
            records = log.read(next, 1 << 20)?;
        }
        Ok(Self { log, system, table: Mutex::new(OffsetTable::new(by_group, capacity)) })
    }

    /// For async callers. A commit holds the lock over file I/O, so any wait is in `blocking`.
    fn lock_for_reading(&self) -> MutexGuard<'_, OffsetTable> {
        self.table.try_lock().unwrap_or_else(|_| blocking(|| lock(&self.table)))
    }

    pub fn groups(&self) -> Vec<String> {
        self.lock_for_reading().by_group.keys().cloned().collect()
    }

    /// An upper bound on the size of a list of the groups.
    pub fn listing_bytes(&self) -> usize {
        self.lock_for_reading().by_group.keys().map(|group| OFFSET_OVERHEAD + group.len()).sum()
    }

    /// An upper bound on the size of a copy of the group's offsets. Zero if it has none.
    pub fn bytes(&self, group: &str) -> usize {
        self.lock_for_reading().charge(group).bytes
    }

    /// Calls `inspect` on a group's offsets, without copying them.
    pub fn read<T>(
        &self,
        group: &str,
        inspect: impl FnOnce(&BTreeMap<ServedPartition, Committed>) -> T,
    ) -> T {
        inspect(self.lock_for_reading().by_group.get(group).unwrap_or(&BTreeMap::new()))
    }

    /// Returns once the offsets are on disk.
    pub fn commit(
        &self,
        group: &str,
        requester: Requester,
        offsets: BTreeMap<ServedPartition, Committed>,
    ) -> Result<()> {
        let changes: Vec<_> = offsets
            .into_iter()
            .map(|(partition, committed)| (partition, Some(committed)))
            .collect();
        let mut table = lock(&self.table);
        if !table.quota.admits(table.charge(group), requester, table.bytes_after(group, &changes)) {
            return Err(Error::refused(format_args!(
                "no memory is left for the offsets of group {group:.200}; delete unused groups"
            )));
        }
        self.write(&mut table, group, requester, &changes)?;
        drop(table);
        self.log.flush()
    }

    /// Removes all of a group's offsets, and returns once that is on disk.
    pub fn delete(&self, group: &str, requester: Requester) -> Result<()> {
        let mut table = lock(&self.table);
        let partitions = table.by_group.get(group).into_iter().flat_map(BTreeMap::keys);
        let changes: Vec<_> = partitions.map(|partition| (partition.clone(), None)).collect();
        self.write(&mut table, group, requester, &changes)?;
        drop(table);
        self.log.flush()
    }

    fn write(
        &self,
        table: &mut OffsetTable,
        group: &str,
        requester: Requester,
        mut changes: &[OffsetChange],
    ) -> Result<()> {
        let now = self.system.now();
        while !changes.is_empty() {
            let mut records = Vec::new();
            let mut bytes = 0;
            while let Some(change) = changes.get(records.len()).filter(|_| bytes < BATCH_BYTES) {
                let record = record(group, change, now)?;
                bytes +=
                    record.key.iter().chain(&record.value).map(|part| part.len()).sum::<usize>();
                records.push(record);
            }
            self.log.append(&records, now)?;
            let (written, remaining) = changes.split_at(records.len());
            table.apply(group, requester, written);
            changes = remaining;
        }
        Ok(())
    }

    pub fn maintain(&self) -> Result<()> {
        self.log.maintain(self.system.now())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn client(id: &str) -> Requester {
        Requester::new(None, [127, 0, 0, 1].into(), id)
    }

    fn committed(partitions: i32, metadata_len: usize) -> BTreeMap<ServedPartition, Committed> {
        let offset = Committed {
            topic_id: TopicId(uuid::Uuid::from_u128(1)),
            offset: Offset(7),
            leader_epoch: LeaderEpoch(0),
            metadata: "m".repeat(metadata_len),
        };
        let partition = |index| ("orders".parse().unwrap(), PartitionIndex(index));
        (0..partitions).map(|index| (partition(index), offset.clone())).collect()
    }

    #[test]
    fn a_greedy_client_cannot_fill_the_quota_and_deleting_frees_its_bytes() {
        let dir = tempfile::tempdir().unwrap();
        let open = |capacity| {
            OffsetStore::open_with_capacity(dir.path(), System::real(), capacity).unwrap()
        };
        let offsets = open(4 << 20);
        let commit_large =
            |group: &str| offsets.commit(group, client("greedy"), committed(300, 4096));
        assert_eq!(
            ["a", "b", "c", "a"].map(|group| commit_large(group).is_ok()),
            [true, true, false, true]
        );
        offsets.commit("ordinary", client("other"), committed(10, 0)).unwrap();
        offsets.delete("a", client("greedy")).unwrap();
        commit_large("c").unwrap();
        let sizes =
            |offsets: &OffsetStore| ["a", "b", "c", "ordinary"].map(|group| offsets.bytes(group));
        let before = sizes(&offsets);
        drop(offsets);

        // What an earlier release stored may be over the limit.
        let offsets = open(1 << 20);
        assert_eq!(sizes(&offsets), before);
        assert_eq!(offsets.groups(), ["b", "c", "ordinary"]);
        assert_eq!(offsets.read("c", Clone::clone), committed(300, 4096));
        offsets.commit("ordinary", client("other"), committed(10, 0)).unwrap();
    }

    #[test]
    fn a_key_is_stored_as_the_first_release_stored_it() {
        let (partition, _) = committed(1, 0).pop_first().unwrap();
        let record = record("g", &(partition, None), Timestamp(0)).unwrap();
        assert_eq!(record.key.unwrap(), r#"["g",["orders",0]]"#);
    }
}

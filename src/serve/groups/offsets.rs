//! Committed offsets, in a compacted log of their own.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::quota::{Charge, Quota};
use super::{Owner, ServedName};
use crate::base::{Disk, Error, IoContext, OsDisk, Position, Result, System, Timestamp, lock};
use crate::embedded::{Log, LogConfig};
use crate::format::{
    Document, FileKind, LeaderEpoch, Offset, PartitionIndex, Record, TopicId, document,
};
use crate::log::{BatchReader, PartitionDir, ReadStep, SegmentFile};

/// Enough for about a million offsets without metadata.
const OFFSET_MEMORY: usize = 256 << 20;
/// What a group and an offset take beside their names and metadata.
const GROUP_OVERHEAD: usize = 1280;
const OFFSET_OVERHEAD: usize = 192;
/// Each record repeats the group's id, so a commit can be far larger than its request.
const BATCH_BYTES: usize = 1 << 20;

pub type Place = (ServedName, PartitionIndex);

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

pub type CommittedOffsets = BTreeMap<String, BTreeMap<Place, Committed>>;

/// `None` removes an offset.
type Change = (Place, Option<Committed>);

pub struct OffsetStore {
    log: Log,
    system: System,
    stored: Mutex<Stored>,
}

struct Stored {
    table: CommittedOffsets,
    charges: BTreeMap<String, Charge>,
    quota: Quota,
}

/// The group's id counts for each offset, as it does on disk and in the metrics.
fn offset_bytes(group: &str, (topic, _): &Place, committed: Option<&Committed>) -> usize {
    let fixed = OFFSET_OVERHEAD + group.len() + topic.as_str().len();
    committed.map_or(0, |committed| fixed + committed.metadata.len())
}

fn group_overhead(group: &str) -> usize {
    GROUP_OVERHEAD + 2 * group.len()
}

impl Stored {
    /// Takes all of `table`, even if that is more than `capacity`.
    fn new(table: CommittedOffsets, capacity: usize) -> Self {
        let mut quota = Quota::new(capacity);
        let charges = table.iter().map(|(group, offsets)| {
            let each = offsets.iter().map(|(place, at)| offset_bytes(group, place, Some(at)));
            let mut charge = Charge::default();
            quota.update(&mut charge, None, group_overhead(group) + each.sum::<usize>());
            (group.clone(), charge)
        });
        let charges = charges.collect();
        Self { table, charges, quota }
    }

    fn charge(&self, group: &str) -> Charge {
        self.charges.get(group).copied().unwrap_or_default()
    }

    /// What the group would hold after `changes`, which name no place twice.
    fn bytes_after(&self, group: &str, changes: &[Change]) -> usize {
        let known = self.table.get(group);
        let before = self.charge(group).bytes.max(group_overhead(group));
        let after = changes.iter().fold(before, |bytes, (place, new)| {
            let old = known.and_then(|known| known.get(place));
            bytes + offset_bytes(group, place, new.as_ref()) - offset_bytes(group, place, old)
        });
        if after == group_overhead(group) { 0 } else { after }
    }

    fn apply(&mut self, group: &str, asker: Owner, changes: &[Change]) {
        let mut charge = self.charge(group);
        let bytes = self.bytes_after(group, changes);
        self.quota.update(&mut charge, Some(asker), bytes);
        match bytes {
            0 => self.charges.remove(group),
            _ => self.charges.insert(group.to_owned(), charge),
        };
        for (place, committed) in changes {
            apply(&mut self.table, group, place.clone(), committed.clone());
        }
    }
}

fn record(group: &str, (place, committed): &Change, timestamp: Timestamp) -> Result<Record> {
    let key = serde_json::to_vec(&(group, place)).map_err(Error::refused)?;
    let value = committed.as_ref().map(document::encode).transpose()?;
    Ok(Record {
        offset: Offset::ZERO,
        timestamp,
        key: Some(key.into()),
        value,
        headers: Vec::new(),
    })
}

fn apply(table: &mut CommittedOffsets, group: &str, place: Place, committed: Option<Committed>) {
    let offsets = table.entry(group.to_owned()).or_default();
    match committed {
        Some(committed) => offsets.insert(place, committed),
        None => offsets.remove(&place),
    };
    if offsets.is_empty() {
        table.remove(group);
    }
}

fn replay(table: &mut CommittedOffsets, Record { key, value, .. }: Record) -> Result<()> {
    let (group, place): (String, Place) =
        serde_json::from_slice(&key.unwrap_or_default()).map_err(Error::damaged)?;
    apply(table, &group, place, value.map(|value| document::decode(&value)).transpose()?);
    Ok(())
}

impl OffsetStore {
    /// Reads the offsets without taking the log, which a running server may hold.
    pub fn peek(dir: &Path) -> Result<CommittedOffsets> {
        let (mut table, files) =
            (CommittedOffsets::new(), PartitionDir::at(dir).segments()?.unwrap_or_default());
        let open = |file: &SegmentFile| OsDisk.open(&file.path).doing("open", &file.path);
        for file in files.iter().map(open).collect::<Result<Vec<_>>>()? {
            let mut reader = BatchReader::new(file, Position(0), Offset::ZERO);
            // A batch that is being written ends the file.
            while let ReadStep::Good(batch) = reader.step().doing("read", dir)? {
                let records = batch.records().and_then(Iterator::collect::<Result<Vec<_>, _>>);
                records
                    .map_err(Error::damaged)?
                    .into_iter()
                    .try_for_each(|record| replay(&mut table, record))?;
            }
        }
        Ok(table)
    }

    pub fn open(dir: &Path, system: System) -> Result<Self> {
        Self::open_within(dir, system, OFFSET_MEMORY)
    }

    fn open_within(dir: &Path, system: System, capacity: usize) -> Result<Self> {
        let config = [
            ("cleanup.policy", "compact"),
            ("segment.bytes", "8388608"),
            ("max.message.bytes", "134217728"),
        ];
        OsDisk.create_dir(dir).doing("create", dir)?;
        let (log, mut table) =
            (Log::open(dir, LogConfig::parse(config)?)?, CommittedOffsets::new());
        let mut records = log.read(log.offsets().start, 1 << 20)?;
        while let Some(next) = records.last().map(|last| last.offset + 1) {
            for record in records {
                replay(&mut table, record).map_err(|error| error.at(dir.display()))?;
            }
            records = log.read(next, 1 << 20)?;
        }
        Ok(Self { log, system, stored: Mutex::new(Stored::new(table, capacity)) })
    }

    pub fn groups(&self) -> Vec<String> {
        lock(&self.stored).table.keys().cloned().collect()
    }

    /// No less than a list of the groups takes.
    pub fn listing_bytes(&self) -> usize {
        lock(&self.stored).table.keys().map(|group| OFFSET_OVERHEAD + group.len()).sum()
    }

    /// No less than a copy of the group's offsets takes. Zero if it has none.
    pub fn bytes(&self, group: &str) -> usize {
        lock(&self.stored).charge(group).bytes
    }

    /// Looks at a group's offsets without copying them.
    pub fn read<T>(&self, group: &str, look: impl FnOnce(&BTreeMap<Place, Committed>) -> T) -> T {
        look(lock(&self.stored).table.get(group).unwrap_or(&BTreeMap::new()))
    }

    /// Returns once the offsets are on disk.
    pub fn commit(
        &self,
        group: &str,
        asker: Owner,
        offsets: BTreeMap<Place, Committed>,
    ) -> Result<()> {
        let changes: Vec<_> = offsets.into_iter().map(|(place, at)| (place, Some(at))).collect();
        let mut stored = lock(&self.stored);
        if !stored.quota.admits(stored.charge(group), asker, stored.bytes_after(group, &changes)) {
            return Err(Error::refused(format_args!(
                "no memory is left for the offsets of group {group:.200}; delete unused groups"
            )));
        }
        self.write(&mut stored, group, asker, &changes)?;
        drop(stored);
        self.log.flush()
    }

    /// Removes all of a group's offsets, and returns once that is on disk.
    pub fn delete(&self, group: &str, asker: Owner) -> Result<()> {
        let mut stored = lock(&self.stored);
        let places = stored.table.get(group).into_iter().flat_map(BTreeMap::keys);
        let changes: Vec<_> = places.map(|place| (place.clone(), None)).collect();
        self.write(&mut stored, group, asker, &changes)?;
        drop(stored);
        self.log.flush()
    }

    fn write(
        &self,
        stored: &mut Stored,
        group: &str,
        asker: Owner,
        mut changes: &[Change],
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
            let (written, rest) = changes.split_at(records.len());
            stored.apply(group, asker, written);
            changes = rest;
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

    fn client(id: &str) -> Owner {
        Owner::new(None, [127, 0, 0, 1].into(), id)
    }

    fn committed(partitions: i32, metadata_len: usize) -> BTreeMap<Place, Committed> {
        let at = Committed {
            topic_id: TopicId(uuid::Uuid::from_u128(1)),
            offset: Offset(7),
            leader_epoch: LeaderEpoch(0),
            metadata: "m".repeat(metadata_len),
        };
        let place = |index| ("orders".parse().unwrap(), PartitionIndex(index));
        (0..partitions).map(|index| (place(index), at.clone())).collect()
    }

    #[test]
    fn a_greedy_client_leaves_room_and_deleting_gives_its_bytes_back() {
        let dir = tempfile::tempdir().unwrap();
        let open =
            |capacity| OffsetStore::open_within(dir.path(), System::real(), capacity).unwrap();
        let offsets = open(4 << 20);
        let hoard = |group: &str| offsets.commit(group, client("greedy"), committed(300, 4096));
        assert_eq!(
            ["a", "b", "c", "a"].map(|group| hoard(group).is_ok()),
            [true, true, false, true]
        );
        offsets.commit("ordinary", client("other"), committed(10, 0)).unwrap();
        offsets.delete("a", client("greedy")).unwrap();
        hoard("c").unwrap();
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
        let (place, _) = committed(1, 0).pop_first().unwrap();
        let record = record("g", &(place, None), Timestamp(0)).unwrap();
        assert_eq!(record.key.unwrap(), r#"["g",["orders",0]]"#);
    }
}

//! Committed offsets, in a compacted log of their own.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use crate::error::{Error, IoContext, Result};
use crate::format::{
    Document, FileKind, LeaderEpoch, Offset, PartitionIndex, Position, Record, TopicId, TopicName,
    document,
};
use crate::log::{BatchReader, Disk, Log, LogConfig, OsDisk, PartitionDir, SegmentFile, Step};
use crate::runtime::{Ambient, lock};

const MAX_OFFSETS: usize = 1_000_000;

pub type Place = (TopicName, PartitionIndex);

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

pub type Table = BTreeMap<String, BTreeMap<Place, Committed>>;

pub struct Offsets {
    log: Log,
    ambient: Ambient,
    table: Mutex<Table>,
}

fn apply(table: &mut Table, group: &str, place: Place, committed: Option<Committed>) {
    let offsets = table.entry(group.to_owned()).or_default();
    match committed {
        Some(committed) => offsets.insert(place, committed),
        None => offsets.remove(&place),
    };
    if offsets.is_empty() {
        table.remove(group);
    }
}

fn replay(table: &mut Table, Record { key, value, .. }: Record) -> Result<()> {
    let (group, place): (String, Place) =
        serde_json::from_slice(&key.unwrap_or_default()).map_err(Error::damaged)?;
    apply(table, &group, place, value.map(|value| document::decode(&value)).transpose()?);
    Ok(())
}

impl Offsets {
    /// Reads the offsets without taking the log, which a running server may hold.
    pub fn peek(dir: &Path) -> Result<Table> {
        let (mut table, files) =
            (Table::new(), PartitionDir::at(dir).segments()?.unwrap_or_default());
        let open = |file: &SegmentFile| OsDisk.open(&file.path).doing("open", &file.path);
        for file in files.iter().map(open).collect::<Result<Vec<_>>>()? {
            let mut reader = BatchReader::new(file, Position(0), Offset::ZERO);
            // A batch that is being written ends the file.
            while let Step::Good(batch) = reader.step().doing("read", dir)? {
                let records = batch.records().and_then(Iterator::collect::<Result<Vec<_>, _>>);
                records
                    .map_err(Error::damaged)?
                    .into_iter()
                    .try_for_each(|record| replay(&mut table, record))?;
            }
        }
        Ok(table)
    }
    pub fn open(dir: &Path, ambient: Ambient) -> Result<Self> {
        let config = [
            ("cleanup.policy", "compact"),
            ("segment.bytes", "8388608"),
            ("max.message.bytes", "134217728"),
        ];
        let (log, mut table) = (Log::open(dir, LogConfig::parse(config)?)?, Table::new());
        let mut records = log.read(log.offsets().start, 1 << 20)?;
        while let Some(next) = records.last().map(|last| last.offset + 1) {
            for record in records {
                replay(&mut table, record).map_err(|error| error.at(dir.display()))?;
            }
            records = log.read(next, 1 << 20)?;
        }
        Ok(Self { log, ambient, table: Mutex::new(table) })
    }

    pub fn groups(&self) -> Vec<String> {
        lock(&self.table).keys().cloned().collect()
    }

    pub fn of(&self, group: &str) -> BTreeMap<Place, Committed> {
        lock(&self.table).get(group).cloned().unwrap_or_default()
    }

    /// Returns once the changes are on disk. `None` removes an offset.
    pub fn commit(&self, group: &str, changes: Vec<(Place, Option<Committed>)>) -> Result<()> {
        let timestamp = self.ambient.now();
        let records = changes.iter().map(|(place, committed)| {
            let key = serde_json::to_vec(&(group, place)).map_err(Error::refused)?;
            let value = committed.as_ref().map(document::encode).transpose()?;
            Ok(Record {
                offset: Offset::ZERO,
                timestamp,
                key: Some(key.into()),
                value,
                headers: Vec::new(),
            })
        });
        let records = records.collect::<Result<Vec<_>>>()?;
        if !records.is_empty() {
            let table = &mut *lock(&self.table);
            let grows = changes.iter().any(|(place, new)| {
                new.is_some() && table.get(group).is_none_or(|known| !known.contains_key(place))
            });
            if grows && table.values().map(BTreeMap::len).sum::<usize>() >= MAX_OFFSETS {
                return Err(Error::refused(format_args!(
                    "{MAX_OFFSETS} offsets are stored; delete unused groups"
                )));
            }
            self.log.append(&records, timestamp)?;
            changes
                .into_iter()
                .for_each(|(place, committed)| apply(table, group, place, committed));
        }
        self.log.flush()
    }

    pub fn maintain(&self) -> Result<()> {
        self.log.maintain(self.ambient.now())
    }
}

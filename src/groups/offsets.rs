//! Committed offsets, in a compacted log of their own.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::format::{LeaderEpoch, Offset, PartitionIndex, Record, TopicId, TopicName, document};
use crate::log::{Log, LogConfig};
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

type Table = BTreeMap<String, BTreeMap<Place, Committed>>;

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

impl Offsets {
    pub fn open(dir: &Path, ambient: Ambient) -> Result<Self> {
        let config = [
            ("cleanup.policy", "compact"),
            ("segment.bytes", "8388608"),
            ("max.message.bytes", "134217728"),
        ];
        let (log, mut table) = (Log::open(dir, LogConfig::parse(config)?)?, Table::new());
        let mut records = log.read(log.offsets().start, 1 << 20)?;
        while let Some(next) = records.last().map(|last| last.offset + 1) {
            for Record { key, value, .. } in records {
                let (group, place): (String, Place) =
                    serde_json::from_slice(&key.unwrap_or_default()).map_err(Error::damaged)?;
                let committed = value.map(|value| document::decode(&value)).transpose();
                apply(
                    &mut table,
                    &group,
                    place,
                    committed.map_err(|error| error.at(dir.display()))?,
                );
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

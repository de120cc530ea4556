//! What a directory records of itself, and which offsets a run must read because of it.
//!
//! A partition is exported in *slices* of adjacent offsets. A slice has one file for each date.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::base::{Error, Result, Timestamp};
use crate::export::Selection;
use crate::export::decode::{SchemaId, SeenTypes};
use crate::export::plan::overlap;
use crate::format::{Document, FileKind, Offset, PartitionIndex, TopicId};

/// Hive's name for a null, which Spark, DuckDB and pyarrow know.
const NO_DATE: &str = "__HIVE_DEFAULT_PARTITION__";
const MILLIS_PER_DAY: i64 = 86_400_000;

/// A CRC-64, to notice that something has changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checksum(pub u64);

impl Checksum {
    pub fn of(value: &impl Serialize) -> Self {
        Self(crc_fast::crc64_nvme(&serde_json::to_vec(value).unwrap_or_default()))
    }
}

/// What all partitions of a topic's directory share.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub topic_id: TopicId,
    /// Of the options that must not change. A key may be personal data, so it is not stored.
    pub options: Checksum,
    pub to_time: Option<Timestamp>,
    pub to_offset: Option<Offset>,
    /// Of the key and the value.
    pub types: [SeenTypes; 2],
    /// Likewise, the ids that the registry lacked. Each run asks for them again.
    pub missing_schemas: [BTreeSet<SchemaId>; 2],
    /// Rises when one of those has appeared, so that its records are decoded after all.
    pub schemas_found: u64,
}

impl Document for Settings {
    const KIND: FileKind = FileKind::EXPORT_SETTINGS;
}

impl Settings {
    pub fn new(topic_id: TopicId, selection: &Selection, formats: impl Serialize) -> Self {
        let Selection { keys, headers, from_time, from_offset, to_time, to_offset, .. } = selection;
        let (keys, headers) = (BTreeSet::from_iter(keys), BTreeSet::from_iter(headers));
        let options = Checksum::of(&(keys, headers, from_time, from_offset, formats));
        Self {
            topic_id,
            options,
            to_time: *to_time,
            to_offset: *to_offset,
            types: Default::default(),
            missing_schemas: Default::default(),
            schemas_found: 0,
        }
    }

    /// Fails unless a run with these settings can go on from `earlier` without removing records
    /// that the archive still has.
    pub fn check_continues(&self, earlier: &Self) -> Result<()> {
        fn is_no_earlier<T: Ord>(new: Option<T>, old: Option<T>) -> bool {
            new.is_none() || old.is_some() && old <= new
        }
        if self.topic_id != earlier.topic_id {
            return Err(Error::refused(format_args!(
                "it holds the export of another topic of this name, with the id {}; delete it, or \
                 choose another output",
                earlier.topic_id
            )));
        }
        let continues = self.options == earlier.options
            && is_no_earlier(self.to_time, earlier.to_time)
            && is_no_earlier(self.to_offset, earlier.to_offset);
        continues.then_some(()).ok_or_else(|| {
            Error::usage(
                "it was exported with other filters or formats; repeat those, or choose another \
                 output. Only --to-time and --to-offset may change, and only forward",
            )
        })
    }
}

/// Days since 1970. `None` for a record without a timestamp, or with one beyond the year 9999.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Day(Option<i32>);

impl Day {
    pub fn of(time: Timestamp) -> Self {
        let has_date = time.0 >= 0 && jiff::Timestamp::from_millisecond(time.0).is_ok();
        Self(has_date.then_some((time.0 / MILLIS_PER_DAY) as i32))
    }

    fn directory(self) -> String {
        let start = self.0.map(|day| i64::from(day) * MILLIS_PER_DAY);
        let start = start.and_then(|millis| jiff::Timestamp::from_millisecond(millis).ok());
        format!("date={}", start.map_or(NO_DATE.to_owned(), |it| it.strftime("%F").to_string()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    pub offsets: Range<Offset>,
    /// Of all that decides the slice's contents. While it stays the same, so do they.
    pub inputs: Checksum,
    /// With the checksum of each file's records.
    pub files: Vec<(Day, Checksum)>,
}

impl Slice {
    /// Paths within the topic's directory. Other contents get another name, so that a file's
    /// presence shows that it is right.
    pub fn paths(&self, index: PartitionIndex) -> impl Iterator<Item = String> {
        self.files.iter().map(move |(day, Checksum(sum))| {
            format!("{}/{index}-{:020}-{sum:016x}.parquet", day.directory(), self.offsets.start.0)
        })
    }
}

/// The partition of a file that `Slice::paths` has named. `None` for anyone else's file.
pub fn partition_of(name: &str) -> Option<PartitionIndex> {
    let parts = Vec::from_iter(name.strip_suffix(".parquet")?.split('-'));
    let [index, offset, checksum] = parts[..] else { return None };
    let is_ours = offset.len() == 20 && checksum.len() == 16;
    index.parse().ok().filter(|_| is_ours).map(PartitionIndex)
}

/// The files that one partition should have. It is written before them, so a file that it lacks is
/// always out of date.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionState {
    /// By first offset. They do not overlap.
    pub slices: BTreeMap<Offset, Slice>,
    /// The `columns` and `erasures` that every slice reflects. A run sets them once that is so.
    pub columns: Checksum,
    pub erasures: u64,
}

impl Document for PartitionState {
    const KIND: FileKind = FileKind::EXPORT_STATE;
}

impl PartitionState {
    pub fn paths(&self, index: PartitionIndex) -> BTreeSet<String> {
        self.slices.values().flat_map(|slice| slice.paths(index)).collect()
    }

    pub fn end(&self) -> Option<Offset> {
        self.slices.values().next_back().map(|slice| slice.offsets.end)
    }

    /// Forgets the slices that have none of `offsets`.
    pub fn retain_within(&mut self, offsets: &Range<Offset>) {
        self.slices.retain(|_, slice| overlap(&slice.offsets, offsets).is_some());
    }

    /// The ranges to export, in order: what no slice covers of `offsets`, and the slices that are
    /// not current. Those keep their first offset, so that their unchanged files keep their names.
    pub fn pending(
        &self,
        offsets: &Range<Offset>,
        is_current: impl Fn(&Slice) -> bool,
    ) -> Vec<Range<Offset>> {
        let mut pending = Vec::new();
        let mut covered_to = offsets.start;
        for slice in self.slices.values().filter(|it| overlap(&it.offsets, offsets).is_some()) {
            pending.push(covered_to..slice.offsets.start);
            if slice.offsets.end > offsets.end || !is_current(slice) {
                pending.push(slice.offsets.start..slice.offsets.end.min(offsets.end));
            }
            covered_to = slice.offsets.end;
        }
        pending.push(covered_to..offsets.end);
        pending.retain(|range| !range.is_empty());
        pending
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::export::decode::Format;

    /// Never change these texts. Users have directories with such documents.
    #[test]
    fn a_run_goes_on_from_documents_of_version_1() {
        let settings = r#"{"topic_id":"AAECAwQFBgcICQoLDA0ODw","options":1748790337492376866,
            "to_time":null,"to_offset":2,"missing_schemas":[[],[7]],"schemas_found":1,"types":[
            {"structs":"null","others":{"list":{"decimal":[7,2]}}},
            {"structs":{"struct":["R",{
                "a":{"column_type":"large_long","default":"null","origin":{"record":[3,1]}},
                "b":{"column_type":{"map":{"timestamp":true}},"origin":"schema",
                     "default":{"map":[["k",{"timestamp":[5,true]}]]}}}]},
             "others":"null"}]}"#;
        let earlier: Settings = serde_json::from_str(settings).unwrap();
        let selection = Selection {
            keys: vec![b"k".into()],
            headers: vec![(b"a".into(), b"b".into())],
            from_time: Some(Timestamp(20_454 * MILLIS_PER_DAY)),
            from_offset: Some(Offset(1)),
            ..Default::default()
        };
        let formats = [None, Some(Format::Json)];
        Settings::new(earlier.topic_id, &selection, formats).check_continues(&earlier).unwrap();

        let state = r#"{"columns":2,"erasures":0,"slices":{"5":{"offsets":{"start":5,"end":9},"inputs":1,
            "files":[[null,254],[20717,255]]}}}"#;
        let state: PartitionState = serde_json::from_str(state).unwrap();
        let paths = [
            "date=2026-09-21/3-00000000000000000005-00000000000000ff.parquet",
            "date=__HIVE_DEFAULT_PARTITION__/3-00000000000000000005-00000000000000fe.parquet",
        ];
        assert_eq!(Vec::from_iter(state.paths(PartitionIndex(3))), paths);
    }
}

//! The promise that compaction makes: an archive builds the same table as the log that it came from.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;

use crate::format::{Batch, BatchHeader, MarkerType, Offset};
use crate::replay::{History, Isolation};
use crate::testing::consumer;

/// Each key's latest value.
pub type Table = BTreeMap<Bytes, Bytes>;

/// Whether `log[nth]` is outside any transaction, or in one that commits.
pub fn commits(log: &[Batch], nth: usize) -> bool {
    let header = log[nth].header;
    let mut same_producer =
        log[nth..].iter().filter(|later| later.header.producer_id == header.producer_id);
    !header.awaits_marker()
        || same_producer.find_map(|later| later.marker().unwrap()) == Some(MarkerType::Commit)
}

/// The table that the committed records at `offsets` build.
pub fn of_log(log: &[Batch], offsets: Range<Offset>) -> Table {
    of_log_at(log, |offset| offsets.contains(&offset))
}

pub fn of_log_at(log: &[Batch], includes: impl Fn(Offset) -> bool) -> Table {
    let visible = (0..log.len())
        .filter(|&nth| !log[nth].header.has(BatchHeader::CONTROL) && commits(log, nth));
    let records = visible.flat_map(|nth| log[nth].records().unwrap()).map(Result::unwrap);
    consumer::table(records.filter(|record| includes(record.offset)))
}

pub async fn of_archive(history: &History) -> Table {
    consumer::table(
        consumer::records(history, history.manifest.start_offset.0, Isolation::ReadCommitted).await,
    )
}

//! Reads history and filters it by the rules that Kafka's clients follow.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::format::{Batch, Offset, Record};
use crate::replay::{FetchedBatches, History, Isolation};

/// The batches of a reply that a client hands to its application.
pub fn visible(fetched: &FetchedBatches) -> Vec<Batch> {
    fetched.batches().unwrap().iter().for_each(|batch| batch.check_crc().unwrap());
    fetched.visible().unwrap()
}

/// Fetches from `offset` to the end, with a limit of `bytes` for each fetch.
pub async fn replies(
    history: &History,
    mut offset: Offset,
    isolation: Isolation,
    bytes: u64,
) -> Vec<FetchedBatches> {
    let mut replies = Vec::new();
    while offset < history.end(isolation) {
        let fetched = history.fetch(offset, isolation, bytes).await.unwrap();
        assert!(fetched.next_offset > offset, "a fetch at {offset} made no progress");
        offset = fetched.next_offset;
        replies.push(fetched);
    }
    replies
}

/// The records that an application sees from offset `from` on.
pub async fn records(history: &History, from: i64, isolation: Isolation) -> Vec<Record> {
    let mut results = Vec::new();
    // Fetching one batch at a time must give the same records as fetching all at once.
    for bytes in [1, 8 << 20] {
        let replies = replies(history, Offset(from), isolation, bytes).await;
        let all = replies.iter().flat_map(visible).flat_map(|batch| batch.records().unwrap());
        results.push(
            all.map(Result::unwrap).filter(|record| record.offset.0 >= from).collect::<Vec<_>>(),
        );
    }
    assert_eq!(results[0], results[1]);
    results.remove(0)
}

/// Each key's latest value, as an application builds it from a compacted topic.
pub fn table(records: impl IntoIterator<Item = Record>) -> BTreeMap<Bytes, Bytes> {
    let latest: BTreeMap<_, _> =
        records.into_iter().filter_map(|record| Some((record.key?, record.value))).collect();
    latest.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

pub async fn offsets(history: &History, from: i64, isolation: Isolation) -> Vec<i64> {
    records(history, from, isolation).await.iter().map(|record| record.offset.0).collect()
}

/// Every archived batch, markers included.
pub async fn stored(history: &History) -> Vec<Batch> {
    let replies =
        replies(history, history.manifest.start_offset, Isolation::ReadUncommitted, 8 << 20).await;
    replies.into_iter().flat_map(|fetched| fetched.batches().unwrap()).collect()
}

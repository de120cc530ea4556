//! Restores into temporary directories.

use std::path::Path;

use super::*;
use crate::base::{ErrorKind, Timestamp};
use crate::format::MarkerType::{Abort, Commit};
use crate::format::{Batch, Codec, Offset, batches};
use crate::replay::History;
use crate::testing::batches::{
    build, edge_case_records, header, marker, plain, tens, transactional,
};
use crate::testing::store::Fault;
use crate::testing::{ArchiveFixture, orders};

pub const EVERYTHING: Restore = Restore {
    from_offset: None,
    to_offset: None,
    from_time: None,
    to_time: None,
    topic_id: None,
    keep_epochs: false,
    segment_bytes: 500,
};

fn files(into: &Path) -> Vec<(String, Vec<u8>)> {
    let entries = std::fs::read_dir(into.join("orders-0")).unwrap().map(Result::unwrap);
    let mut all: Vec<_> = entries
        .map(|entry| {
            (entry.file_name().into_string().unwrap(), std::fs::read(entry.path()).unwrap())
        })
        .collect();
    all.sort();
    all
}

pub fn restored_batches(into: &Path) -> Vec<Batch> {
    let logs = files(into).into_iter().filter(|(name, _)| name.ends_with(".log"));
    logs.flat_map(|(_, bytes)| batches(bytes.into())).map(Result::unwrap).collect()
}

async fn restore(fixture: &ArchiveFixture, request: Restore) -> (Restored, Vec<Batch>) {
    let into = tempfile::tempdir().unwrap();
    let restored = request.run(&fixture.history().await, into.path(), |_, _| ()).await.unwrap();
    (restored, restored_batches(into.path()))
}

#[tokio::test]
async fn restore_changes_nothing_but_the_epochs() {
    let fixture = ArchiveFixture::new();
    let log: Vec<_> = Codec::ALL
        .into_iter()
        .zip((0..).step_by(3))
        .map(|(codec, at)| build(header(at..at + 3), codec, &edge_case_records(at)))
        .collect();
    let in_epoch_7: Vec<_> =
        log.iter().map(|batch| batch.with_leader_epoch(crate::format::LeaderEpoch(7))).collect();
    fixture.add(&in_epoch_7).await;
    assert_eq!(restore(&fixture, EVERYTHING).await.1, log);
    assert_eq!(restore(&fixture, Restore { keep_epochs: true, ..EVERYTHING }).await.1, in_epoch_7);
}

#[tokio::test]
async fn ranges_round_outwards_to_whole_batches() {
    let fixture = ArchiveFixture::new();
    fixture.add(&tens(0..100, 0)).await;
    let by_offset =
        Restore { from_offset: Some(Offset(25)), to_offset: Some(Offset(41)), ..EVERYTHING };
    assert_eq!(restore(&fixture, by_offset).await.1, tens(20..50, 0));
    let by_time =
        Restore { from_time: Some(Timestamp(1070)), to_time: Some(Timestamp(1090)), ..EVERYTHING };
    assert_eq!(restore(&fixture, by_time).await.1, tens(70..90, 0));
}

#[tokio::test]
async fn no_transaction_is_left_open_or_handed_to_the_wrong_marker() {
    let fixture = ArchiveFixture::new();
    fixture.add(&[transactional(9, 0..1)]).await;
    fixture.gap(1..10).await;
    fixture
        .add(&[transactional(1, 10..11), transactional(2, 11..12), transactional(3, 12..13)])
        .await;
    fixture.add(&[marker(1, 13, Commit), marker(2, 14, Abort), marker(9, 15, Commit)]).await;
    let (restored, log) =
        restore(&fixture, Restore { to_offset: Some(Offset(13)), ..EVERYTHING }).await;
    let summary = log.iter().map(|batch| {
        (
            batch.header.base_offset.0,
            batch.header.producer_id.0 - (1 << 52),
            batch.marker().unwrap(),
        )
    });
    let expected = [
        (10, 1, None),
        (11, 2, None),
        (12, 3, None),
        (13, 1, Some(Commit)),
        (14, 2, Some(Abort)),
        (15, 3, Some(Abort)),
    ];
    assert_eq!(summary.collect::<Vec<_>>(), expected);
    assert_eq!((restored.withheld, restored.closed_transactions, restored.gaps.len()), (1, 3, 1));
}

#[tokio::test]
async fn an_interrupted_restore_resumes_and_a_finished_one_is_never_overwritten() {
    let fixture = ArchiveFixture::new();
    fixture.add(&[transactional(1, 0..10)]).await;
    for base in (10..100).step_by(10) {
        fixture
            .add(&[if base == 90 { marker(1, base, Abort) } else { plain(base..base + 10, 0) }])
            .await;
    }
    let [uninterrupted, resumed] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    EVERYTHING.run(&fixture.history().await, uninterrupted.path(), |_, _| ()).await.unwrap();

    let failing = fixture.bucket.store(|call| {
        if call.key.contains("070-") { Fault::Fail(ErrorKind::Unavailable) } else { Fault::None }
    });
    let failing = crate::archive::Archive::new(failing, crate::base::System::real(), 0);
    let history = History::load(failing.partition(orders(0))).await.unwrap();
    EVERYTHING.run(&history, resumed.path(), |_, _| ()).await.unwrap_err();
    assert!(!resumed.path().join("orders-0").exists());
    fixture.bucket.take_calls();
    EVERYTHING.run(&fixture.history().await, resumed.path(), |_, _| ()).await.unwrap();
    assert!(!fixture.bucket.take_calls().iter().any(|call| call.key.contains("020-")));
    assert_eq!(files(resumed.path()), files(uninterrupted.path()));

    let other = Restore { keep_epochs: true, ..EVERYTHING };
    let error = other.run(&fixture.history().await, resumed.path(), |_, _| ()).await.unwrap_err();
    assert!(error.to_string().contains("never overwrites"), "{error}");
    assert_eq!(files(resumed.path()), files(uninterrupted.path()));
}

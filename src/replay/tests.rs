//! Isolation, seeks, gaps and the record stream.

use std::time::Duration;

use futures::StreamExt;

use super::History;
use super::Isolation::{ReadCommitted, ReadUncommitted};
use crate::archive::Change;
use crate::base::{ErrorKind, Timestamp};
use crate::cleanup::Merging;
use crate::format::MarkerType::{Abort, Commit};
use crate::format::{Codec, Offset};
use crate::maintain::{self, Settings};
use crate::testing::batches::{
    build, edge_case_records, header, marker, plain, record, sized, tens, transactional,
};
use crate::testing::consumer::{offsets, records};
use crate::testing::{ArchiveFixture, Layout, add, orders};

/// Every offset in the ranges, whose ends are exclusive.
fn offsets_in(ranges: &[(i64, i64)]) -> Vec<i64> {
    ranges.iter().flat_map(|&(first, next)| first..next).collect()
}

async fn seek(fixture: &ArchiveFixture, time: i64) -> Option<i64> {
    fixture
        .history()
        .await
        .seek(Timestamp(time), ReadCommitted)
        .await
        .unwrap()
        .map(|found| found.offset.0)
}

#[tokio::test]
async fn an_abort_after_a_roll_hides_the_records_before_it() {
    let fixture = ArchiveFixture::new();
    fixture.add(&[plain(0..90, 0), transactional(1, 90..100)]).await;
    let history = fixture.history().await;
    assert_eq!(offsets(&history, 0, ReadCommitted).await, offsets_in(&[(0, 90)]));
    assert_eq!(offsets(&history, 0, ReadUncommitted).await, offsets_in(&[(0, 100)]));

    fixture
        .add(&[
            transactional(1, 100..110),
            marker(1, 110, Abort),
            transactional(2, 111..116),
            marker(2, 116, Commit),
        ])
        .await;
    let history = fixture.history().await;
    for from in 0..117 {
        assert_eq!(
            offsets(&history, from, ReadCommitted).await,
            offsets_in(&[(from, 90), (from.max(111), 116)])
        );
        assert_eq!(
            offsets(&history, from, ReadUncommitted).await,
            offsets_in(&[(from, 110), (from.max(111), 116)])
        );
    }
}

#[tokio::test]
async fn an_abort_a_thousand_segments_later_costs_a_handful_of_gets() {
    let fixture = ArchiveFixture::new();
    let mut changes = vec![add(fixture.upload(&orders(0), &[transactional(1, 0..1)], 0..1).await)];
    for offset in 1..1000 {
        let batch =
            if offset == 700 { marker(1, offset, Abort) } else { plain(offset..offset + 1, 0) };
        changes.push(add(fixture.upload(&orders(0), &[batch], offset..offset + 1).await));
    }
    fixture.commit(&orders(0), &changes).await;
    fixture.bucket.take_calls();
    let fetched = fixture.history().await.fetch(Offset(0), ReadCommitted, 1 << 20).await.unwrap();
    assert_eq!(fetched.aborted.len(), 1);
    // The manifest, two pages, the index and the chunk.
    assert_eq!(fixture.bucket.take_calls().len(), 5);
}

#[tokio::test]
async fn a_seek_finds_the_first_record_at_or_after_the_time() {
    let fixture = ArchiveFixture::new();
    let compressed = build(
        header(0..3),
        Codec::Zstd,
        &[record(0, 100, ""), record(1, 300, ""), record(2, 200, "")],
    );
    let [fourth, fifth] = [(3, 500), (4, 400)]
        .map(|(at, time)| build(header(at..at + 1), Codec::None, &[record(at, time, "")]));
    fixture.add(&[compressed, fourth, fifth]).await;
    let latest = async || {
        fixture
            .history()
            .await
            .seek_max_timestamp(ReadCommitted)
            .await
            .unwrap()
            .map(|found| found.offset.0)
    };
    assert_eq!(
        [seek(&fixture, 250).await, seek(&fixture, 450).await, seek(&fixture, 501).await],
        [Some(1), Some(3), None]
    );
    fixture.trim(2).await;
    assert_eq!(
        [seek(&fixture, 0).await, seek(&fixture, 250).await, latest().await],
        [Some(2), Some(3), Some(3)]
    );
    fixture.trim(4).await;
    assert_eq!(latest().await, Some(4));
    fixture.trim(5).await;
    assert_eq!(latest().await, None);
}

#[tokio::test]
async fn compacted_and_empty_batches_lead_on_to_the_next_record() {
    let fixture = ArchiveFixture::new();
    let compacted = [
        build(header(10..20), Codec::Lz4, &[record(12, 1, "")]),
        build(header(20..30), Codec::None, &[]),
    ];
    fixture.commit(&orders(0), &[add(fixture.upload(&orders(0), &compacted, 0..38).await)]).await;
    fixture
        .commit(&orders(0), &[add(fixture.upload(&orders(0), &[plain(40..41, 0)], 38..41).await)])
        .await;
    let history = fixture.history().await;
    assert_eq!(offsets(&history, 10, ReadCommitted).await, [12, 40]);
    for from in [13, 20, 35] {
        assert_eq!(offsets(&history, from, ReadCommitted).await, [40]);
    }
    assert_eq!(history.manifest.gaps, []);
}

#[tokio::test]
async fn every_field_survives_upload_and_seek() {
    for codec in Codec::ALL {
        let fixture = ArchiveFixture::new();
        fixture.add(&[build(header(0..3), codec, &edge_case_records(0))]).await;
        assert_eq!(records(&fixture.history().await, 0, ReadCommitted).await, edge_case_records(0));
        assert_eq!(
            [seek(&fixture, 0).await, seek(&fixture, 1_798_000_000_001).await],
            [Some(0), None]
        );
    }
}

#[tokio::test]
async fn a_marker_lost_in_a_gap_hides_that_transaction_alone() {
    for (outcome, first) in [(Abort, (90, 90)), (Commit, (90, 100))] {
        let fixture = ArchiveFixture::new();
        fixture.add(&[plain(0..90, 0), transactional(1, 90..100)]).await;
        fixture.gap(100..300).await;
        fixture
            .add(&[plain(300..310, 0), transactional(1, 310..320), marker(1, 320, Commit)])
            .await;
        assert_eq!(
            offsets(&fixture.history().await, 0, ReadCommitted).await,
            offsets_in(&[(0, 90), (300, 320)])
        );
        assert_eq!(
            offsets(&fixture.history().await, 0, ReadUncommitted).await,
            offsets_in(&[(0, 100), (300, 320)])
        );

        fixture.add(&[marker(1, 100, outcome), plain(101..300, 0)]).await;
        assert_eq!(
            offsets(&fixture.history().await, 0, ReadCommitted).await,
            offsets_in(&[(0, 90), first, (101, 320)])
        );
    }
}

#[tokio::test]
async fn a_filled_gap_hands_its_open_transactions_to_the_segments_after_it() {
    let fixture = ArchiveFixture::new();
    fixture.gap(0..20).await;
    fixture.add(&tens(20..30, 0)).await;
    fixture.add(&[marker(1, 30, Abort), plain(31..40, 0)]).await;
    fixture.add(&[transactional(1, 0..10), transactional(2, 10..20)]).await;
    assert_eq!(fixture.history().await.end(ReadCommitted), Offset(10));
    fixture.add(&[marker(2, 40, Commit)]).await;
    assert_eq!(
        offsets(&fixture.history().await, 0, ReadCommitted).await,
        offsets_in(&[(10, 30), (31, 40)])
    );
}

#[tokio::test]
async fn damage_outside_the_batch_checksum_is_never_served() {
    for layout in [Layout::FormatOne, Layout::Plain] {
        check_damaged_epoch_is_not_served(ArchiveFixture::new().storing(layout)).await;
    }
}

async fn check_damaged_epoch_is_not_served(fixture: ArchiveFixture) {
    let second = sized(1, 900_000);
    fixture.add(&[sized(0, 900_000), second.clone()]).await;
    let key = &fixture.bucket.segments()[0];
    // The second batch's leader epoch.
    fixture.bucket.edit(key, |bytes| {
        let start = bytes.windows(30).rposition(|it| it == &second.bytes[..30]).unwrap();
        bytes[start + 15] ^= 1;
    });
    let history = fixture.history().await;
    assert_eq!(
        history.fetch(Offset(0), ReadCommitted, 8 << 20).await.unwrap().next_offset,
        Offset(1)
    );
    let error = history.fetch(Offset(1), ReadCommitted, 8 << 20).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Damaged);
    assert!(
        error.to_string().contains(key) && error.to_string().contains("offsets 1 to 1"),
        "{error}"
    );
}

/// The offsets that the stream gives, and the error that ends it.
async fn streamed(history: History, from: i64, to: i64) -> (Vec<i64>, Option<ErrorKind>) {
    let items: Vec<_> = history.committed_records(Offset(from)..Offset(to)).collect().await;
    let errors: Vec<_> = items.iter().filter_map(|item| item.as_ref().err()).collect();
    assert!(errors.is_empty() || (errors.len() == 1 && items.last().unwrap().is_err()));
    let offsets = items.iter().flatten().map(|record| record.offset.0).collect();
    (offsets, errors.first().map(|error| error.kind()))
}

#[tokio::test]
async fn the_record_stream_gives_exactly_the_committed_records_of_any_range() {
    let fixture = ArchiveFixture::new();
    fixture.add(&[plain(0..5, 0), transactional(1, 5..8), transactional(2, 8..11)]).await;
    fixture.add(&[marker(1, 11, Abort), marker(2, 12, Commit), plain(13..16, 0)]).await;
    fixture.add(&[transactional(1, 16..18), plain(18..20, 0)]).await;
    let committed = offsets_in(&[(0, 5), (8, 11), (13, 16)]);
    for from in 0..22 {
        for to in (0..22).chain([i64::MAX]) {
            let expected = committed.iter().copied().filter(|offset| (from..to).contains(offset));
            assert_eq!(
                streamed(fixture.history().await, from, to).await,
                (expected.collect(), None)
            );
        }
    }
}

#[tokio::test]
async fn the_record_stream_stops_at_what_is_missing_until_that_is_accepted() {
    let fixture = ArchiveFixture::new();
    fixture.add(&tens(0..20, 0)).await;
    fixture.gap(20..30).await;
    fixture.add(&tens(30..40, 0)).await;
    fixture.trim(5).await;
    let stream = async |from, to| streamed(fixture.history().await, from, to).await;
    assert_eq!(stream(4, 40).await, (vec![], Some(ErrorKind::Missing)));
    assert_eq!(stream(5, 20).await, (offsets_in(&[(5, 20)]), None));
    assert_eq!(stream(5, 40).await, (offsets_in(&[(5, 20)]), Some(ErrorKind::Refused)));
    fixture.commit(&orders(0), &[Change::AcceptGaps { before: Offset(25) }]).await;
    assert_eq!(stream(5, 25).await, (offsets_in(&[(5, 20)]), None));
    assert_eq!(stream(5, 40).await.1, Some(ErrorKind::Refused));
    fixture.commit(&orders(0), &[Change::AcceptGaps { before: Offset(30) }]).await;
    assert_eq!(stream(5, 40).await, (offsets_in(&[(5, 20), (30, 40)]), None));
}

#[tokio::test(start_paused = true)]
async fn the_record_stream_follows_a_merge_and_reports_a_trim_that_overtakes_it() {
    let fixture = ArchiveFixture::new();
    for first in [0, 10, 20, 30] {
        fixture.add(&tens(first..first + 10, 0)).await;
    }
    let merging_settings = Settings {
        merging: Merging { below: 1 << 20, up_to: 1 << 20 },
        delete_grace: Duration::ZERO,
        ..Settings::default()
    };
    let before_merge = fixture.history().await;
    maintain::tests::round(&fixture, &merging_settings).await;
    assert_eq!(fixture.bucket.segments().len(), 1);
    assert_eq!(streamed(before_merge, 0, 40).await, (offsets_in(&[(0, 40)]), None));

    let before_trim = fixture.history().await;
    fixture.trim(40).await;
    maintain::tests::round(&fixture, &merging_settings).await;
    assert_eq!(streamed(before_trim, 0, 40).await, (vec![], Some(ErrorKind::Missing)));
}

//! Compaction of the archive.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::time::advance;

use super::*;
use crate::cleanup::Compaction;
use crate::format::Record;
use crate::replay::Isolation::{ReadCommitted, ReadUncommitted};
use crate::testing::batches::{keyed, record};
use crate::testing::{add, compacting, consumer};

/// Compacts, holds tombstones for an hour, and deletes unlisted objects at once.
fn compacting_settings() -> Settings {
    Settings { delete_grace: Duration::ZERO, ..settings(compacting(HOUR)) }
}

/// Each visible record as `offset:key=value`, or `offset:key` for a tombstone.
async fn visible_records(fixture: &ArchiveFixture) -> String {
    let history = fixture.history().await;
    let records = consumer::records(&history, history.manifest.start_offset.0, ReadCommitted).await;
    let text = |record: Record| {
        format!(
            "{}:{}",
            record.offset,
            str::from_utf8(&record.value.or(record.key).unwrap()).unwrap()
        )
    };
    records.into_iter().map(text).collect::<Vec<_>>().join(" ")
}

/// A batch of 100 records with distinct keys, which compaction keeps.
fn filler(base: i64) -> Batch {
    keyed(
        0,
        base,
        &(base..base + 100).map(|n| format!("filler{n}=x")).collect::<Vec<_>>().join(" "),
    )
}

#[tokio::test(start_paused = true)]
async fn a_tombstone_is_held_and_then_goes_with_every_earlier_value() {
    let fixture = ArchiveFixture::new();
    fixture.add(&[keyed(0, 0, "ada=1 bob=1 ada=2")]).await;
    fixture.add(&[keyed(0, 3, "bob=2 ada")]).await;
    round(&fixture, &compacting_settings()).await;
    assert_eq!(
        (visible_records(&fixture).await.as_str(), fixture.bucket.holds(b"ada=")),
        ("3:bob=2 4:ada", false)
    );
    advance(HOUR - Duration::from_secs(1)).await;
    assert_eq!(round(&fixture, &compacting_settings()).await, [""; 0]);
    advance(Duration::from_secs(1)).await;
    round(&fixture, &compacting_settings()).await;
    assert_eq!(
        (
            visible_records(&fixture).await.as_str(),
            fixture.bucket.holds(b"ada"),
            findings(&fixture).await
        ),
        ("3:bob=2", false, vec![])
    );
    assert_eq!(round(&fixture, &compacting_settings()).await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_segment_is_rewritten_for_a_deleted_key_but_not_for_a_few_outdated_bytes() {
    let fixture = ArchiveFixture::new();
    fixture.add(&[keyed(0, 0, "ada=1 bob=1"), filler(2)]).await;
    fixture.add(&[keyed(0, 102, "ada=2")]).await;
    let before = fixture.bucket.segments();
    assert_eq!(
        round(&fixture, &compacting_settings()).await,
        ["compact offsets 0 to 102: rewrote 0 segments, saving 0 B"]
    );
    assert_eq!(fixture.bucket.segments(), before);

    // Even though the key has a value again, and the tombstone itself is outdated.
    fixture.add(&[keyed(0, 103, "ada ada=3")]).await;
    round(&fixture, &compacting_settings()).await;
    assert_eq!(
        [b"ada=1", b"ada=2", b"ada=3", b"bob=1"].map(|value| fixture.bucket.holds(value)),
        [false, false, true, true]
    );
}

#[tokio::test(start_paused = true)]
async fn a_pass_waits_for_the_dirty_ratio_or_max_lag_but_a_tombstone_only_for_its_retention() {
    let compaction = Compaction {
        min_dirty_ratio: 0.5,
        min_lag: HOUR / 2,
        max_lag: Some(HOUR * 24),
        delete_retention: Some(HOUR),
    };
    let settings = Settings {
        policies: Rules::always(Policy { compaction: Some(compaction), ..Policy::default() }),
        ..compacting_settings()
    };
    let fixture = ArchiveFixture::new();
    let add_with_current_time = async |batch: Batch| {
        let timestamp = fixture.archive.system.now();
        let records: Vec<_> = batch
            .records()
            .unwrap()
            .map(|record| Record { timestamp, ..record.unwrap() })
            .collect();
        fixture.add(&[batch.header.fill(&records).unwrap()]).await;
    };
    let compacts_after = async |wait| {
        advance(wait).await;
        round(&fixture, &settings).await.iter().any(|action| action.starts_with("compact"))
    };
    add_with_current_time(filler(0)).await;
    assert_eq!([compacts_after(HOUR / 4).await, compacts_after(HOUR / 4).await], [false, true]);
    add_with_current_time(keyed(0, 100, "filler1=y")).await;
    assert!(!compacts_after(HOUR * 2).await);
    fixture.bucket.take_calls();
    assert!(
        !compacts_after(HOUR * 2).await
            && !fixture.bucket.take_calls().iter().any(|call| call.is_on_segment())
    );
    assert!(compacts_after(HOUR * 20).await);
    add_with_current_time(keyed(0, 101, "filler2")).await;
    assert_eq!([compacts_after(HOUR * 3 / 4).await, compacts_after(HOUR / 4).await], [false, true]);
    assert!(!fixture.bucket.holds(b"filler2=x"));
}

#[tokio::test(start_paused = true)]
async fn aborted_records_go_and_outdate_nothing_and_an_open_transaction_is_left_alone() {
    let fixture = ArchiveFixture::new();
    fixture.add(&[keyed(0, 0, "a=1 b=1 c=1"), keyed(1, 3, "a=aborted")]).await;
    fixture
        .add(&[
            marker(1, 4, Abort),
            keyed(1, 5, "b=2"),
            marker(1, 6, Commit),
            keyed(1, 7, "b=3"),
            marker(1, 8, Commit),
            keyed(2, 9, "c"),
            marker(2, 10, Abort),
        ])
        .await;
    fixture.add(&[keyed(3, 11, "a=open"), keyed(0, 12, "c=later")]).await;
    round(&fixture, &compacting_settings()).await;
    assert_eq!(visible_records(&fixture).await, "0:a=1 2:c=1 7:b=3");
    let stored = consumer::stored(&fixture.history().await).await;
    assert_eq!(
        Vec::from_iter(stored.iter().map(|batch| batch.header.base_offset.0)),
        [0, 4, 7, 8, 10, 11, 12]
    );

    fixture.add(&[marker(3, 13, Commit)]).await;
    round(&fixture, &compacting_settings()).await;
    assert_eq!(
        (visible_records(&fixture).await.as_str(), findings(&fixture).await),
        ("7:b=3 11:a=open 12:c=later", vec![])
    );
}

#[tokio::test(start_paused = true)]
async fn no_late_upload_brings_a_deleted_key_back() {
    let fixture = ArchiveFixture::new();
    fixture.archive.partition(orders(0)).load_or_create(Offset(1), "").await.unwrap();
    fixture.add(&[keyed(0, 1, "ada=1")]).await;
    fixture.gap(2..3).await;
    fixture.add(&[keyed(0, 3, "ada bob=1")]).await;
    let compact_fully = async || {
        for _ in 0..2 {
            round(&fixture, &compacting_settings()).await;
            advance(HOUR).await;
        }
        visible_records(&fixture).await
    };
    assert_eq!(compact_fully().await, "3:ada 4:bob=1");
    fixture.add(&[keyed(0, 2, "ada=gap")]).await;
    assert_eq!(compact_fully().await, "4:bob=1");
    fixture.add(&[keyed(0, 0, "ada=front")]).await;
    assert_eq!(visible_records(&fixture).await, "4:bob=1");
}

#[tokio::test(start_paused = true)]
async fn a_pass_that_stops_after_any_call_or_runs_out_of_memory_never_changes_the_table() {
    let settings = Settings {
        cleaner_memory: 1,
        policies: Rules::always(compacting(Duration::ZERO)),
        ..compacting_settings()
    };
    for allowed_calls in (0..).step_by(3) {
        let fixture = ArchiveFixture::with_page_len(2);
        for (base, records) in [(0, "a=1 b=1"), (2, "c=1 a=2"), (4, "b c=2"), (6, "a d=1")] {
            fixture.add(&[keyed(0, base, records)]).await;
        }
        let table = async || {
            consumer::table(consumer::records(&fixture.history().await, 0, ReadCommitted).await)
        };
        let expected = table().await;
        let calls = Arc::new(AtomicUsize::new(0));
        let counted = calls.clone();
        let _ = try_round(&fixture, &settings, move |_| {
            if counted.fetch_add(1, Relaxed) < allowed_calls {
                Fault::None
            } else {
                Fault::Fail(ErrorKind::Refused)
            }
        })
        .await;
        assert_eq!(table().await, expected);
        round(&fixture, &settings).await;
        assert_eq!(
            (visible_records(&fixture).await.as_str(), findings(&fixture).await),
            ("5:c=2 7:d=1", vec![])
        );
        if calls.load(Relaxed) <= allowed_calls {
            return assert!(allowed_calls > 40);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn every_field_survives_compaction() {
    for codec in Codec::ALL {
        let fixture = ArchiveFixture::new();
        let deleted_key_record =
            |offset| Record { key: Some("doomed".into()), ..record(offset, 7, "") };
        fixture
            .add(&[
                build(
                    header(0..4),
                    codec,
                    &[&[deleted_key_record(0)], &edge_case_records(1)[..]].concat(),
                ),
                keyed(0, 4, "doomed"),
            ])
            .await;
        round(&fixture, &compacting_settings()).await;
        let history = fixture.history().await;
        assert_eq!(
            consumer::records(&history, 0, ReadUncommitted).await[..3],
            edge_case_records(1)
        );
        assert_eq!(consumer::stored(&history).await[0].header.codec(), Ok(codec));
    }
}

#[tokio::test(start_paused = true)]
async fn offsets_too_far_apart_for_one_map_take_two_passes() {
    let fixture = ArchiveFixture::new();
    let far = 5_000_000_000;
    let uploaded =
        fixture.upload(&orders(0), &[keyed(0, 0, "a=1"), keyed(0, far, "a=2")], 0..far + 1).await;
    fixture.commit(&orders(0), &[add(uploaded)]).await;
    round(&fixture, &compacting_settings()).await;
    assert_eq!(visible_records(&fixture).await, "5000000000:a=2");
}

#[tokio::test(start_paused = true)]
async fn a_restore_that_compaction_overtakes_goes_on_to_the_records_that_it_kept() {
    let fixture = ArchiveFixture::new();
    let into = tempfile::tempdir().unwrap();
    fixture.add(&[keyed(0, 0, "a=1"), keyed(0, 1, "b=1")]).await;
    round(&fixture, &compacting_settings()).await;
    let stale_history = fixture.history().await;
    fixture.add(&[keyed(0, 2, "a=2")]).await;
    round(&fixture, &compacting_settings()).await;
    EVERYTHING.run(&stale_history, into.path(), |_, _| ()).await.unwrap();
    assert_eq!(restored_batches(into.path()), [keyed(0, 1, "b=1"), keyed(0, 2, "a=2")]);
}

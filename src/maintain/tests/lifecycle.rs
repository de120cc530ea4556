//! Retention, merging and collection.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::time::advance;

use super::*;
use crate::archive::{Change, Replacement, Rewrite, Segment};
use crate::cleanup::Retention;
use crate::replay::Isolation::{ReadCommitted, ReadUncommitted};
use crate::testing::batches::{record, sized};
use crate::testing::consumer;

fn with_retention(age: Option<Duration>, bytes: Option<u64>) -> Settings {
    settings(Policy { retention: Retention { age, bytes }, ..Policy::default() })
}

fn with_merging(settings: Settings) -> Settings {
    Settings { merging: Merging { below: 1 << 20, up_to: 4 << 20 }, ..settings }
}

async fn add_dated(fixture: &ArchiveFixture, offset: i64, time: i64) {
    fixture
        .add(&[build(header(offset..offset + 1), Codec::None, &[record(offset, time, "")])])
        .await;
}

async fn start_offset(fixture: &ArchiveFixture) -> i64 {
    fixture.history().await.manifest.start_offset.0
}

#[tokio::test(start_paused = true)]
async fn retention_that_stops_after_any_call_leaves_a_readable_start_and_no_leftovers() {
    let limit = tens(0..10, 0)[0].bytes.len() as u64 * 2;
    let settings = Settings { delete_grace: Duration::ZERO, ..with_retention(None, Some(limit)) };
    for allowed_calls in 0.. {
        let fixture = ArchiveFixture::with_page_len(2);
        for base in (0..80).step_by(10) {
            fixture.add(&tens(base..base + 10, 0)).await;
        }
        let reader = fixture.history().await;
        let calls = Arc::new(AtomicUsize::new(0));
        let counted = calls.clone();
        let stopping = move |_: &Call| match counted.fetch_add(1, Relaxed).cmp(&allowed_calls) {
            std::cmp::Ordering::Less => Fault::None,
            std::cmp::Ordering::Equal => Fault::LoseReply,
            std::cmp::Ordering::Greater => Fault::Fail(ErrorKind::Unavailable),
        };
        let _ = try_round(&fixture, &settings, stopping).await;
        let earliest = start_offset(&fixture).await;
        assert_eq!(
            consumer::offsets(&fixture.history().await, earliest, ReadCommitted).await,
            Vec::from_iter(earliest..80)
        );
        // A reader with the old manifest either still reads, or is told to reload it.
        let stale = reader.fetch(Offset(0), ReadCommitted, 1).await;
        assert!(
            stale.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Conflict),
            "{stale:?}"
        );

        round(&fixture, &settings).await;
        assert_eq!(
            (
                start_offset(&fixture).await,
                findings(&fixture).await,
                fixture.bucket.segments().len()
            ),
            (60, vec![], 2)
        );
        if calls.load(Relaxed) <= allowed_calls {
            return assert!(allowed_calls > 20 && stale.is_err());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn records_dated_2099_or_not_at_all_expire_by_their_upload() {
    let fixture = ArchiveFixture::new();
    let settings = with_retention(Some(HOUR), None);
    add_dated(&fixture, 0, 4_070_908_800_000).await;
    add_dated(&fixture, 1, -1).await;
    advance(HOUR / 2).await;
    add_dated(&fixture, 2, fixture.archive.system.now().0).await;
    assert_eq!(round(&fixture, &settings).await, [""; 0]);

    advance(HOUR * 3 / 4).await;
    fixture.bucket.take_calls();
    let expected = [
        "expire offsets 0 to 0 (1 segment, 68 B): a record is dated after its upload, which is older than retention, 1h",
        "expire offsets 1 to 1 (1 segment, 68 B): the records have no time, and their upload is older than retention, 1h",
    ];
    assert_eq!(round(&fixture, &Settings { dry_run: true, ..settings.clone() }).await, expected);
    assert!(
        fixture.bucket.take_calls().iter().all(|call| ["get", "list"].contains(&call.operation))
    );
    assert_eq!(round(&fixture, &settings).await[..2], expected);

    fixture.add(&[plain(0..1, 0)]).await;
    assert_eq!(start_offset(&fixture).await, 2, "expired data was accepted again");
}

#[tokio::test(start_paused = true)]
async fn by_default_nothing_expires() {
    let fixture = ArchiveFixture::new();
    add_dated(&fixture, 0, 0).await;
    advance(HOUR * 24 * 365).await;
    assert_eq!(
        (round(&fixture, &Settings::default()).await, start_offset(&fixture).await),
        (vec![], 0)
    );
}

#[tokio::test(start_paused = true)]
async fn an_unlisted_object_goes_after_the_grace_period_and_can_never_be_committed_then() {
    let fixture = ArchiveFixture::new();
    let settings = settings(Policy::default());
    fixture.add(&tens(0..10, 0)).await;
    fixture.add(&tens(10..20, 0)).await;
    let [slow, stalled] = [
        fixture.upload(&orders(0), &tens(0..10, 0), 0..10).await.segment,
        fixture.upload(&orders(0), &tens(10..20, 0), 10..20).await.segment,
    ];
    let listed_segments = async || {
        let history = fixture.history().await;
        history.partition.segments(&history.manifest.entries).await.unwrap()
    };
    let old = listed_segments().await;
    let replace = |nth: usize, segment: &Segment| {
        let replacements =
            vec![Replacement { sources: vec![old[nth].clone()], segment: segment.clone() }];
        Change::Rewrite(Arc::new(Rewrite { replacements, ..Rewrite::default() }))
    };
    let foreign = format!("{}/notes.txt", fixture.archive.partition(orders(0)).directory);
    fixture.bucket.contents().objects.insert(foreign.clone(), "mine".into());
    assert!(
        round(&fixture, &settings).await[0]
            .starts_with("start the grace period of 2 unlisted objects")
    );

    advance(HOUR - Duration::from_secs(1)).await;
    assert_eq!(round(&fixture, &settings).await, [""; 0]);
    fixture.commit(&orders(0), &[replace(0, &slow)]).await;
    advance(Duration::from_secs(1)).await;
    assert!(round(&fixture, &settings).await[0].starts_with("delete 1 unlisted object "));
    fixture.commit(&orders(0), &[replace(1, &stalled)]).await;
    assert_eq!(listed_segments().await, [slow, old[1].clone()]);
    assert_eq!(
        consumer::offsets(&fixture.history().await, 0, ReadCommitted).await,
        Vec::from_iter(0..20)
    );
    advance(HOUR).await;
    assert!(round(&fixture, &settings).await[0].starts_with("delete 1 unlisted object "));
    assert_eq!(
        (fixture.bucket.keys(".garbage"), fixture.bucket.keys(".txt")),
        (vec![], vec![foreign])
    );
}

#[tokio::test(start_paused = true)]
async fn nothing_is_collected_around_a_damaged_page_or_a_manifest_that_is_lost_or_rolled_back() {
    let settings = Settings { delete_grace: Duration::ZERO, ..settings(Policy::default()) };
    for damage in ["page", "lost", "rolled back"] {
        let fixture = ArchiveFixture::with_page_len(2);
        for base in (0..60).step_by(10) {
            fixture.add(&tens(base..base + 10, 0)).await;
        }
        let (key, second) = fixture.bucket.contents().manifests[1].clone();
        match damage {
            "page" => fixture.bucket.edit(&fixture.bucket.keys(".page")[0], |bytes| bytes[60] ^= 1),
            "lost" => drop(fixture.bucket.contents().objects.remove(&key)),
            _ => drop(fixture.bucket.contents().objects.insert(key, second)),
        }
        let report = try_round(&fixture, &settings, |_| Fault::None).await.unwrap().remove(0);
        assert_eq!(
            (fixture.bucket.segments().len(), report.errors.is_empty()),
            (6, false),
            "{damage}: {report:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn merging_keeps_every_batch_and_what_read_committed_hides() {
    let fixture = ArchiveFixture::with_page_len(2);
    let settings = with_merging(settings(Policy::default()));
    let large = sized(1, 2 << 20);
    let log = [
        transactional(1, 0..1),
        large,
        transactional(2, 2..4),
        marker(1, 4, Abort),
        marker(2, 5, Abort),
        transactional(1, 6..8),
        marker(1, 8, Commit),
        transactional(3, 9..10),
    ];
    for batch in &log {
        fixture.add(std::slice::from_ref(batch)).await;
    }
    assert!(round(&fixture, &settings).await[0].starts_with("merge 6 segments into 1"));
    fixture.add(&[marker(3, 10, Abort)]).await;
    let history = fixture.history().await;
    assert_eq!((history.manifest.size().0, &consumer::stored(&history).await[..8]), (4, &log[..]));
    assert_eq!(consumer::offsets(&history, 0, ReadCommitted).await, [1, 6, 7]);
    assert!(!findings(&fixture).await.iter().any(Finding::is_problem));
}

#[tokio::test(start_paused = true)]
async fn merging_delays_no_expiry_by_more_than_a_tenth_and_rewrites_each_byte_a_few_times() {
    let fixture = ArchiveFixture::new();
    let settings = with_merging(with_retention(Some(HOUR * 200), None));
    let mut rewritten = 0;
    for hour in 0..300 {
        // Merging uploads the records again, which must not restart the retention of those that are
        // undated or dated in the future.
        add_dated(
            &fixture,
            hour,
            [fixture.archive.system.now().0, -1, i64::MAX][hour as usize % 3],
        )
        .await;
        fixture.bucket.take_calls();
        round(&fixture, &settings).await;
        rewritten += fixture
            .bucket
            .take_calls()
            .iter()
            .filter(|call| call.writes_records())
            .map(|call| call.len)
            .sum::<u64>();
        assert!(
            ((hour - 221).max(0)..=(hour - 200).max(0)).contains(&start_offset(&fixture).await),
            "at hour {hour}"
        );
        advance(HOUR).await;
    }
    let segments = fixture.history().await.manifest.size().0;
    assert!(segments < 20 && rewritten < 4 * 300 * 68, "{segments} segments, {rewritten} bytes");
}

#[tokio::test(start_paused = true)]
async fn a_restore_and_a_verify_go_on_when_their_objects_are_replaced() {
    let fixture = ArchiveFixture::with_page_len(2);
    let into = tempfile::tempdir().unwrap();
    for base in (0..60).step_by(10) {
        fixture.add(&tens(base..base + 10, 0)).await;
    }
    let before = fixture.history().await;
    let slow = fixture.bucket.store(|call| {
        if call.operation == "list" { Fault::Delay(Duration::from_secs(1)) } else { Fault::None }
    });
    let slow = fixture.bucket.open(slow, fixture.archive.system.clone(), 0).partition(orders(0));
    let settings =
        Settings { delete_grace: Duration::ZERO, ..with_merging(settings(Policy::default())) };
    let (report, _) = tokio::join!(verify(&slow, true), round(&fixture, &settings));
    assert_eq!(report.map(|report| (report.segments, report.findings)).unwrap(), (1, vec![]));
    EVERYTHING.run(&before, into.path(), |_, _| ()).await.unwrap();
    assert_eq!(restored_batches(into.path()), tens(0..60, 0));
}

#[tokio::test(start_paused = true)]
async fn a_removed_partition_keeps_only_a_manifest_that_refuses_its_records() {
    let fixture = ArchiveFixture::with_page_len(2);
    for base in (0..60).step_by(10) {
        fixture.add(&tens(base..base + 10, 0)).await;
    }
    assert!(remove(&fixture.archive.partition(orders(0))).await.unwrap() > 0);
    assert_eq!(
        fixture.bucket.keys("").len(),
        ["frostline.json", "topic.json", "its copy", "manifest.json", "its copy"].len()
    );
    fixture.add(&tens(50..60, 0)).await;
    fixture.add(&tens(60..70, 0)).await;
    assert_eq!(consumer::stored(&fixture.history().await).await, tens(60..70, 0));
    assert_eq!(fixture.history().await.end(ReadUncommitted), Offset(70));
}

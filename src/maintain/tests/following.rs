//! How the archive follows the broker's cleaner when no cleanup rule applies, and that compaction
//! does not delay retention.

use tokio::time::{advance, sleep};

use super::*;
use crate::archive::Change;
use crate::cleanup::{NEEDS_CLEANUP_RULE, Retention};
use crate::replay::Isolation::ReadCommitted;
use crate::testing::batches::keyed;
use crate::testing::{compacting, consumer, until};

const DAY: Duration = Duration::from_secs(86_400);

async fn broker_cleaned(fixture: &ArchiveFixture, to: i64, log_start: i64) {
    let cleaned = Change::BrokerCleaned { to: Offset(to), log_start: Offset(log_start) };
    fixture.commit(&orders(0), &[Change::BrokerCompacts, cleaned]).await;
}

/// The offsets that remain after rounds over several days.
async fn offsets_after_rounds(fixture: &ArchiveFixture, policy: Policy) -> Vec<i64> {
    let merging = Merging { below: 1 << 20, up_to: 1 << 20 };
    for _ in 0..4 {
        round(fixture, &Settings { merging, ..settings(policy) }).await;
        advance(DAY).await;
    }
    let history = fixture.history().await;
    consumer::offsets(&history, history.manifest.start_offset.0, ReadCommitted).await
}

async fn awaits_rule(fixture: &ArchiveFixture) -> bool {
    let reports = try_round(fixture, &settings(Policy::default()), |_| Fault::None).await;
    reports.unwrap()[0].warnings.contains(&NEEDS_CLEANUP_RULE)
}

#[tokio::test(start_paused = true)]
async fn the_archive_is_compacted_as_far_as_the_brokers_cleaner_has_got_and_no_further() {
    let fixture = ArchiveFixture::new();
    broker_cleaned(&fixture, 0, 0).await;
    fixture.add(&[keyed(0, 0, "ada=secret bob=1")]).await;
    fixture.add(&[keyed(0, 2, "ada"), keyed(0, 3, "bob=2 bob=3")]).await;
    assert_eq!(offsets_after_rounds(&fixture, Policy::default()).await, [0, 1, 2, 3, 4]);
    broker_cleaned(&fixture, 3, 0).await;
    assert_eq!(offsets_after_rounds(&fixture, Policy::default()).await, [1, 3, 4]);
    assert!(!fixture.bucket.holds(b"secret") && !awaits_rule(&fixture).await);
}

#[tokio::test(start_paused = true)]
async fn older_history_stays_with_its_tombstones_until_a_rule_decides() {
    let never_compacts = Policy { never_compacts: true, ..Policy::default() };
    for (rule, expected) in [(compacting(DAY), vec![6]), (never_compacts, vec![0, 1, 4, 5, 6])] {
        let fixture = ArchiveFixture::new();
        fixture.add(&[keyed(0, 0, "ada=1 bob=1")]).await;
        broker_cleaned(&fixture, 2, 0).await;
        fixture.add(&[keyed(0, 2, "ada=secret bob=2")]).await;
        fixture.add(&[keyed(0, 4, "ada bob=3")]).await;
        broker_cleaned(&fixture, 6, 0).await;
        assert_eq!(offsets_after_rounds(&fixture, Policy::default()).await, [0, 1, 4, 5]);
        assert!(!fixture.bucket.holds(b"secret") && awaits_rule(&fixture).await);

        fixture.add(&[keyed(0, 6, "bob=4")]).await;
        assert_eq!(offsets_after_rounds(&fixture, rule).await, expected);
        // A maintainer without the rule uses the scope that the manifest records.
        broker_cleaned(&fixture, 7, 0).await;
        assert_eq!(offsets_after_rounds(&fixture, Policy::default()).await, expected);
        assert!(!awaits_rule(&fixture).await);
    }
}

#[tokio::test(start_paused = true)]
async fn what_the_broker_expired_between_two_periods_of_compaction_is_older_history() {
    let fixture = ArchiveFixture::new();
    broker_cleaned(&fixture, 0, 0).await;
    for (base, records) in [(0, "a=1 a=2"), (2, "a=3 a=4"), (4, "a=5 a=6")] {
        fixture.add(&[keyed(0, base, records)]).await;
    }
    broker_cleaned(&fixture, 6, 4).await;
    assert_eq!(offsets_after_rounds(&fixture, Policy::default()).await, [0, 1, 2, 3, 5]);
}

#[tokio::test(start_paused = true)]
async fn a_pass_is_void_once_its_records_have_become_older_history() {
    let fixture = ArchiveFixture::new();
    broker_cleaned(&fixture, 0, 0).await;
    fixture.add(&[keyed(0, 0, "a=1 a=2")]).await;
    fixture.add(&[keyed(0, 2, "b=1 c=1")]).await;
    broker_cleaned(&fixture, 2, 0).await;
    let slow = |call: &Call| {
        if call.writes_records() { Fault::Delay(Duration::from_secs(5)) } else { Fault::None }
    };
    let expire_meanwhile = async {
        sleep(Duration::from_secs(2)).await;
        broker_cleaned(&fixture, 4, 3).await;
    };
    let settings = settings(Policy::default());
    tokio::join!(try_round(&fixture, &settings, slow), expire_meanwhile).0.unwrap();
    assert_eq!(fixture.bucket.segments().len(), 3, "no rewrite was under way");
    assert_eq!(offsets_after_rounds(&fixture, Policy::default()).await, [0, 1, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn retention_goes_on_while_compactions_hang() {
    const COMPACTED: i32 = 20;
    let fixture = ArchiveFixture::new();
    for index in 0..COMPACTED {
        fixture.add_to(&orders(index), &[keyed(0, 0, "a=1 a=2")]).await;
    }
    let retention = Retention { bytes: Some(1), age: None };
    let policy = Policy { retention, ..compacting(DAY) };
    let settings = Settings { interval: Duration::from_secs(5), ..settings(policy) };
    let hangs = |call: &Call| if call.is_on_segment() { Fault::Delay(HOUR) } else { Fault::None };
    let deadlines = crate::store::Deadlines { base: DAY, min_bytes_per_second: 1 };
    let store = fixture.bucket.store(hangs).with_deadlines(deadlines);
    let archive = fixture.bucket.open(store, system(fixture.began, 1), 0);
    let maintainer =
        Maintainer::new(archive, Arc::new(MemoryDisk::default()), "/uploads".into(), settings);
    let _running = tokio::spawn(Arc::new(maintainer.unwrap()).run());
    sleep(Duration::from_secs(60)).await;
    let last = orders(COMPACTED - 1);
    fixture.add_to(&last, &[keyed(0, 2, "b=1")]).await;
    let partition = fixture.archive.partition(last);
    until("it expires", async || partition.manifest().await.unwrap().start_offset == Offset(2))
        .await;
    assert!(fixture.began.elapsed() < Duration::from_secs(70));
}

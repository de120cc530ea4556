//! Adoptions of an archive in memory, into temporary log dirs.

use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;

use super::*;
use crate::archive::{Archive, Change, TopicRegistration};
use crate::base::ErrorKind;
use crate::format::MarkerType::{Abort, Commit};
use crate::format::{Batch, LeaderEpoch, checkpoint};
use crate::restore::tests::{EVERYTHING, restored_batches};
use crate::testing::batches::{marker, plain, tens, transactional};
use crate::testing::store::Fault;
use crate::testing::{ArchiveFixture, add, consumer, orders, topic_id};

/// A stopped broker of the cluster `number`, whose empty `orders-0` has that number as its topic id.
pub fn new_broker(number: u128) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    std::fs::create_dir(dir.path().join("orders-0")).unwrap();
    for (name, text) in [
        ("meta.properties", format!("cluster.id=cluster-{number}\nnode.id=1\n")),
        ("orders-0/partition.metadata", checkpoint::write_topic_id(topic_id(number))),
        ("orders-0/00000000000000000000.log", String::new()),
    ] {
        std::fs::write(dir.path().join(name), text).unwrap();
    }
    dir
}

pub async fn try_adopt(
    fixture: &ArchiveFixture,
    archive: Archive,
    broker: &TempDir,
    from_time: Option<i64>,
) -> Result<()> {
    let settings = Settings {
        log_dir: broker.path().to_owned(),
        from_time: from_time.map(Timestamp),
        segment_bytes: 500,
    };
    let plan = AdoptionPlan::new(archive, None, settings).await?;
    plan.fence(&fixture.uploads).await?;
    for replica in &plan.replicas {
        plan.write(replica).await?;
    }
    Ok(())
}

/// Returns the batches that the broker gets.
pub async fn adopt(fixture: &ArchiveFixture, number: u128, from_time: Option<i64>) -> Vec<Batch> {
    let broker = new_broker(number);
    try_adopt(fixture, fixture.archive.clone(), &broker, from_time).await.unwrap();
    restored_batches(broker.path())
}

/// Archives `batches` as a sidecar of the cluster `number` would.
pub async fn add_as(fixture: &ArchiveFixture, number: u128, batches: &[Batch]) {
    let partition = fixture.archive.partition(orders(0));
    let mut versioned = partition.find_versioned_manifest().await.unwrap().unwrap();
    let start = batches[0].header.base_offset;
    let mut writer = crate::archive::SegmentWriter::begin(
        &partition,
        &fixture.uploads,
        &versioned.manifest,
        start,
    )
    .await
    .unwrap();
    batches.iter().for_each(|batch| writer.append(batch).unwrap());
    let uploaded =
        Arc::new(writer.finish(batches[batches.len() - 1].header.next_offset()).await.unwrap());
    let replica_epoch = uploaded.epochs.latest();
    let changes =
        [Change::RequireTopicId(topic_id(number)), Change::Add { uploaded, replica_epoch }];
    assert!(partition.commit(&mut versioned, &changes).await.unwrap());
}

fn offsets(batches: &[Batch]) -> Vec<i64> {
    batches.iter().map(|batch| batch.header.base_offset.0).collect()
}

async fn committed(fixture: &ArchiveFixture) -> Vec<i64> {
    consumer::offsets(&fixture.history().await, 0, Isolation::ReadCommitted).await
}

#[tokio::test]
async fn the_old_records_have_epoch_zero_and_a_new_marker_cannot_commit_them() {
    let fixture = ArchiveFixture::new();
    let in_epoch_7 = |batch: Batch| batch.with_leader_epoch(LeaderEpoch(7));
    fixture.add(&[plain(0..2, 7), transactional(1, 2..3), plain(3..4, 7)].map(in_epoch_7)).await;
    assert_eq!(adopt(&fixture, 2, None).await, []);
    add_as(&fixture, 2, &[transactional(1, 5..6), marker(1, 6, Commit), plain(7..8, 2)]).await;
    assert_eq!(committed(&fixture).await, [0, 1, 3, 5, 7]);
    let history = fixture.history().await;
    let epochs = consumer::stored(&history).await.into_iter().map(|it| it.header.leader_epoch.0);
    assert_eq!(Vec::from_iter(epochs), [0, 0, 0, 0, 0, 0, 2]);
    let found = history.seek(Timestamp(1001), Isolation::ReadCommitted).await.unwrap().unwrap();
    assert_eq!((found.offset, found.leader_epoch), (Offset(1), LeaderEpoch(0)));
}

#[tokio::test]
async fn a_tail_starts_where_no_transaction_is_open_and_after_any_gap() {
    let fixture = ArchiveFixture::new();
    fixture.add(&[plain(0..1, 0)]).await;
    fixture.gap(1..2).await;
    fixture.add(&[plain(2..3, 0), transactional(1, 3..4)]).await;
    fixture.add(&[transactional(2, 4..5), marker(1, 5, Abort)]).await;
    fixture
        .add(&[plain(6..7, 0), marker(2, 7, Commit), plain(8..9, 0), transactional(3, 9..10)])
        .await;
    let broker = new_broker(2);
    for (from, first) in [(0, 2), (3, 3), (4, 3), (6, 3), (7, 3), (8, 8), (9, 9), (50, 11)] {
        let settings = Settings {
            log_dir: broker.path().to_owned(),
            from_time: Some(Timestamp(1000 + from)),
            segment_bytes: 500,
        };
        let plan = AdoptionPlan::new(fixture.archive.clone(), None, settings).await.unwrap();
        assert_eq!(
            plan.offsets_for(&plan.replicas[0]).await.unwrap(),
            Offset(first)..Offset(11),
            "{from}"
        );
    }
    let tail = adopt(&fixture, 2, Some(1006)).await;
    assert_eq!(offsets(&tail), Vec::from_iter(3..11));
    assert_eq!(tail[7].marker().unwrap(), Some(Abort));
    // Another broker of that cluster gets the same end.
    assert_eq!(adopt(&fixture, 2, Some(1006)).await, tail);
}

#[tokio::test]
async fn producer_ids_move_one_to_one_through_repeated_recoveries() {
    let fixture = ArchiveFixture::new();
    // The second id is from an earlier restore to another prefix.
    fixture.add(&[transactional(1, 0..1), transactional(1 + (1 << 52), 1..2)]).await;
    let moves =
        |batches: &[Batch]| Vec::from_iter(batches.iter().map(|it| it.header.producer_id.0 >> 52));
    assert_eq!(moves(&adopt(&fixture, 2, Some(0)).await), [1, 2, 1, 2]);
    add_as(&fixture, 2, &[transactional(1, 4..5)]).await;
    assert_eq!(moves(&adopt(&fixture, 3, Some(0)).await), [2, 3, 2, 3, 1, 1]);
    add_as(&fixture, 3, &[transactional(1, 6..7)]).await;
    for (topic_id, expected) in
        [(None, [3, 4, 3, 4, 2, 2, 1, 1]), (Some(topic_id(3)), [2, 3, 2, 3, 1, 1, 0, 0])]
    {
        let into = tempfile::tempdir().unwrap();
        Restore { topic_id, ..EVERYTHING }
            .run(&fixture.history().await, into.path(), |_, _| ())
            .await
            .unwrap();
        assert_eq!(moves(&restored_batches(into.path())), expected);
    }
}

#[tokio::test]
async fn no_earlier_cluster_can_write_register_or_adopt_again() {
    let fixture = ArchiveFixture::new();
    fixture.add(&tens(0..20, 3)).await;
    let partition = fixture.archive.partition(orders(0));
    let mut stale = partition.find_versioned_manifest().await.unwrap().unwrap();
    let in_flight = fixture.upload(&orders(0), &tens(20..30, 3), 20..30).await;
    adopt(&fixture, 2, None).await;
    adopt(&fixture, 3, None).await;
    assert!(!partition.commit(&mut stale, &[add(in_flight)]).await.unwrap());
    let register = async |name: &str, number, cluster: &str| {
        let registration = TopicRegistration {
            partition: PartitionId {
                topic: name.parse().unwrap(),
                topic_id: topic_id(number),
                ..orders(0)
            },
            cluster_id: Some(cluster.to_owned()),
            created_at: Timestamp(5),
            live: true,
            shredding: None,
            shredding_is_sure: false,
            continues_stand_in: false,
        };
        fixture.archive.register(&registration).await.map(|topic| topic.id).ok()
    };
    for (name, number, cluster) in [
        ("orders", 1, "cluster-3"),
        ("orders", 2, "cluster-3"),
        ("orders", 9, "cluster-2"),
        ("other", 9, "cluster-2"),
    ] {
        assert_eq!(register(name, number, cluster).await, None, "{name} {number} {cluster}");
    }
    assert_eq!(register("orders", 3, "cluster-3").await, Some(topic_id(1)));
    for number in [1, 2] {
        let error = try_adopt(&fixture, fixture.archive.clone(), &new_broker(number), None)
            .await
            .unwrap_err();
        assert!(error.to_string().contains("another cluster has adopted"), "{error}");
    }
    add_as(&fixture, 3, &tens(20..30, 1)).await;
    let late =
        try_adopt(&fixture, fixture.archive.clone(), &new_broker(3), None).await.unwrap_err();
    assert!(late.to_string().contains("has written to it since"), "{late}");
}

#[tokio::test(start_paused = true)]
async fn an_adoption_that_stops_at_any_call_is_finished_by_the_next() {
    for failing_from in 0.. {
        let fixture = ArchiveFixture::new();
        fixture.add(&[plain(0..1, 0), transactional(1, 1..2)]).await;
        let broker = new_broker(2);
        let calls = std::sync::atomic::AtomicUsize::new(0);
        let store = fixture.bucket.store(move |call| {
            let nth = calls.fetch_add(
                usize::from(!call.key.contains("probe")),
                std::sync::atomic::Ordering::Relaxed,
            );
            match nth.cmp(&failing_from) {
                std::cmp::Ordering::Less => Fault::None,
                std::cmp::Ordering::Equal => Fault::LoseReply,
                std::cmp::Ordering::Greater => Fault::Fail(ErrorKind::Unavailable),
            }
        });
        let first = try_adopt(
            &fixture,
            Archive::new(store, fixture.archive.system.clone(), 0),
            &broker,
            Some(0),
        )
        .await;
        try_adopt(&fixture, fixture.bucket.archive(), &broker, Some(0)).await.unwrap();
        assert_eq!(offsets(&restored_batches(broker.path())), [0, 1, 2], "{failing_from}");
        assert_eq!(fixture.history().await.manifest.adoptions.len(), 1);
        if first.is_ok() {
            return assert!(failing_from > 20);
        }
    }
}

#[tokio::test]
async fn a_replacement_that_was_killed_with_the_old_files_gone_is_finished() {
    let fixture = ArchiveFixture::new();
    fixture.add(&tens(0..20, 0)).await;
    let broker = new_broker(2);
    try_adopt(&fixture, fixture.archive.clone(), &broker, Some(0)).await.unwrap();
    std::fs::rename(broker.path().join("orders-0"), broker.path().join("orders-0.restoring"))
        .unwrap();
    std::fs::create_dir(broker.path().join("orders-0")).unwrap();
    try_adopt(&fixture, fixture.archive.clone(), &broker, None).await.unwrap();
    assert_eq!(offsets(&restored_batches(broker.path())), [0, 10]);
}

#[tokio::test]
async fn a_compacted_topic_is_written_in_full_but_not_around_a_gap() {
    let fixture = ArchiveFixture::new();
    fixture
        .commit(&orders(0), &[Change::BrokerCleaned { to: Offset::ZERO, log_start: Offset::ZERO }])
        .await;
    fixture.add(&tens(0..10, 0)).await;
    fixture.gap(10..20).await;
    fixture.add(&tens(20..30, 0)).await;
    let error =
        try_adopt(&fixture, fixture.archive.clone(), &new_broker(2), None).await.unwrap_err();
    assert!(error.to_string().contains("accept-gap --before 20"), "{error}");
    assert_eq!(fixture.archive.owner().await.unwrap(), None);
    fixture.commit(&orders(0), &[Change::AcceptGaps { before: Offset(20) }]).await;
    assert_eq!(offsets(&adopt(&fixture, 2, None).await), [0, 20]);
}

#[tokio::test]
async fn its_requests_do_not_grow_with_the_history() {
    let mut requests = Vec::new();
    for segments in [5, 50] {
        let fixture = ArchiveFixture::with_page_len(2);
        for base in 0..segments {
            fixture.add(&[plain(base..base + 1, 0)]).await;
        }
        fixture.bucket.take_calls();
        adopt(&fixture, 2, None).await;
        requests.push(fixture.bucket.take_calls().len());
    }
    assert_eq!(requests[0], requests[1]);
}

#[test]
fn an_upload_is_overdue_after_one_and_a_half_usual_pauses() {
    let overdue = |seconds: &[i64]| {
        let uploads = Vec::from_iter(seconds.iter().map(|it| Timestamp(it * 1000)));
        silence::overdue_at(&uploads, Duration::from_secs(735)).map(|at| at.0 / 1000)
    };
    assert_eq!(
        [&[][..], &[5], &[0, 1, 2], &[0, 60, 61, 121], &[0, 600, 1200]].map(overdue),
        [None, Some(5), Some(3), Some(211), Some(1935)]
    );
}

#[tokio::test(start_paused = true)]
async fn the_watch_ends_in_a_refusal_only_if_a_sidecar_answers_during_it() {
    let fixture = ArchiveFixture::new();
    fixture.add(&tens(0..10, 0)).await;
    let broker = new_broker(2);
    let settings =
        Settings { log_dir: broker.path().to_owned(), from_time: None, segment_bytes: 500 };
    let plan = AdoptionPlan::new(fixture.archive.clone(), None, settings).await.unwrap();
    let writes = plan.last_writes().await.unwrap();
    let silence = plan.silence_needed(&writes, Duration::from_secs(735));
    let answer = async {
        tokio::time::sleep(crate::archive::LIVENESS_INTERVAL).await;
        fixture.archive.answer_liveness("/old").await.unwrap();
    };
    let (watched, ()) = tokio::join!(plan.await_silence(&writes, silence), answer);
    assert!(watched.unwrap_err().to_string().contains("\"/old\" has records to upload"));
    plan.await_silence(&writes, silence).await.unwrap();
}

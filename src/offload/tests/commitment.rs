//! What may be uploaded, and when.

use super::*;
use crate::base::globs::TopicFilter;

#[tokio::test(start_paused = true)]
async fn missing_metadata_and_bad_indexes_do_not_matter() {
    let fixture = Fixture::new();
    let mut replica = with_segments(&[0, 30, 60, 90]);
    replica.append(&tens(90..100, 0));
    replica.set_running(false);
    for (base, junk) in [(0, vec![]), (30, vec![0; 4096]), (60, vec![0xff; 13])] {
        ["index", "timeindex"]
            .iter()
            .for_each(|kind| replica.disk.files().write(&replica.path(Offset(base), kind), &junk));
    }
    edit_segment(&replica, 90, |bytes| bytes.extend([0; 500]));
    for name in [names::PARTITION_METADATA, names::LEADER_EPOCHS] {
        replica.disk.files().remove(&replica.dir().join(name)).unwrap();
    }
    let sidecar = fixture
        .once(
            &replica,
            Settings { tail: true, assume_committed: true, ..replica.sidecar_settings() },
        )
        .await;
    let id = fixture
        .bucket
        .archive()
        .topic("orders")
        .await
        .unwrap()
        .unwrap()
        .partition_ids()
        .next()
        .unwrap();
    assert_eq!(consumer::stored(&fixture.history(&id).await).await, tens(0..100, 0));
    assert_eq!((sidecar.problems(), pin_count(&replica)), (String::new(), 0));
}

#[tokio::test(start_paused = true)]
async fn a_closed_segment_is_not_a_committed_one() {
    let fixture = Fixture::new();
    let mut replica = with_segments(&[0, 100]);
    replica.high_watermark = Offset(80);
    let _sidecar = fixture.start(&replica);
    fixture.await_archived(&[&replica], 80).await;
    replica.truncate(Offset(80));
    replica.segment(&tens(80..100, 1));
    fixture.await_archived(&[&replica], 100).await;
    assert_eq!(fixture.stored().await, [tens(0..80, 0), tens(80..100, 1)].concat());
    assert_eq!(fixture.manifest().await.divergences, []);
}

#[tokio::test(start_paused = true)]
async fn a_recreated_topic_starts_afresh_and_distrusts_the_old_watermark() {
    let fixture = Fixture::new();
    let mut replica = with_segments(&[0, 100]);
    let _sidecar = fixture.start(&replica);
    fixture.await_archived(&[&replica], 100).await;
    replica.disk.files().clock.0 += 1;
    replica.recreate(topic_id(2));
    replica.append(&[plain(0..50, 0), plain(50..100, 0)]);
    replica.roll();
    sleep(Duration::from_secs(30)).await;
    // A checkpoint that was prepared before the topic changed.
    replica.high_watermark = Offset(100);
    replica.checkpoint();
    sleep(Duration::from_secs(30)).await;
    replica.high_watermark = Offset(50);
    run_for(&[&replica], 30).await;
    assert_eq!(consumer::stored(&fixture.history(&replica.id).await).await, [plain(0..50, 0)]);
    let topics = fixture.bucket.archive().topics().await.unwrap();
    let listed: Vec<_> = topics.found.iter().map(|topic| (topic.public_name(), topic.id)).collect();
    assert_eq!(
        listed,
        [("orders".into(), topic_id(2)), (format!("orders.{}", topic_id(1)), topic_id(1))]
    );
    assert_eq!(fixture.stored().await, tens(0..100, 0));
}

#[tokio::test(start_paused = true)]
async fn a_stopped_brokers_watermark_does_not_cover_what_it_writes_after_a_restart() {
    let fixture = Fixture::new();
    let mut replica = with_segments(&[0, 10]);
    replica.high_watermark = Offset(1000);
    replica.checkpoint();
    replica.set_running(false);
    replica.disk.files().write(&replica.log_dir.join(names::CLEAN_SHUTDOWN), &[]);
    let _sidecar = fixture.start(&replica);
    fixture.await_archived(&[], 10).await;
    replica.set_running(true);
    replica.append(&tens(10..20, 0));
    replica.roll();
    sleep(Duration::from_secs(60)).await;
    assert_eq!(fixture.stored().await, tens(0..10, 0));
}

#[tokio::test(start_paused = true)]
async fn a_quiet_partition_is_uploaded_after_max_lag_and_then_costs_no_requests() {
    let fixture = Fixture::new();
    let mut replica = ModelReplica::new();
    replica.append(&tens(0..30, 0));
    replica.high_watermark = Offset(20);
    let _sidecar = fixture.start(&replica);
    run_for(&[&replica], 20).await;
    assert_eq!(fixture.stored().await, []);
    run_for(&[&replica], 4).await;
    assert_eq!(fixture.stored().await, tens(0..20, 0));
    // The manifest's copy follows after another `max_lag`.
    run_for(&[&replica], 21).await;
    fixture.bucket.take_calls();
    run_for(&[&replica], 600).await;
    assert_eq!((fixture.bucket.take_calls().len(), pin_count(&replica)), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_tail_that_is_rolled_and_deleted_in_one_step_is_archived() {
    let fixture = Fixture::new();
    let mut replica = ModelReplica::new();
    replica.append(&tens(0..30, 0));
    replica.high_watermark = Offset(30);
    let _sidecar = fixture.start_with(
        &replica,
        Settings { max_lag: Duration::from_secs(86_400), ..replica.sidecar_settings() },
    );
    run_for(&[&replica], 1).await;
    replica.roll();
    expire(&mut replica);
    fixture.await_archived(&[&replica], 30).await;
    assert_eq!(fixture.stored().await, tens(0..30, 0));
}

#[tokio::test(start_paused = true)]
async fn pins_outlive_an_election_whose_epochs_retention_drops_at_once() {
    let fixture = Fixture::new();
    let mut replica = with_segments(&[0, 10]);
    let _sidecar = fixture.start(&replica);
    fixture.await_archived(&[&replica], 10).await;
    replica.segment(&tens(10..20, 0));
    replica.segment(&tens(20..30, 1));
    sleep(Duration::from_secs(2)).await;
    expire(&mut replica);
    fixture.await_archived(&[&replica], 30).await;
    assert_eq!(fixture.gaps().await, []);
}

#[tokio::test(start_paused = true)]
async fn what_expired_before_the_first_start_is_no_gap() {
    let fixture = Fixture::new();
    let mut replica = with_segments(&[0, 10]);
    replica.segment(&tens(10..20, 1));
    replica.delete_before(Offset(10));
    let sidecar = fixture.start(&replica);
    run_for(&[&replica], 10).await;
    assert_eq!(
        (fixture.manifest().await.offsets(), sidecar.problems(), pin_count(&replica)),
        (Offset(10)..Offset(20), String::new(), 0)
    );
}

#[tokio::test(start_paused = true)]
async fn only_gcs_waits_a_second_between_writes_of_a_manifest() {
    for (url, pause) in [("gs://archive", Duration::from_secs(1)), ("s3://archive", Duration::ZERO)]
    {
        let fixture = Fixture::new();
        fixture.bucket.contents().url = Some(url);
        let replica = with_segments(&Vec::from_iter((0..=2000).step_by(10)));
        replica.checkpoint();
        replica.set_running(false);
        fixture.once(&replica, replica.sidecar_settings()).await;
        let writes = fixture.bucket.take_calls().into_iter().filter(Call::writes_manifest);
        let times = Vec::from_iter(writes.map(|call| call.at));
        let pauses = Vec::from_iter(times.windows(2).map(|pair| pair[1] - pair[0]));
        // After the manifest's creation and its lineage, the 200 segments share four commits.
        assert_eq!(pauses, [pause; 5], "{url}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_restart_uploads_nothing_twice() {
    let fixture = Fixture::new();
    let mut replica = with_segments(&Vec::from_iter((0..=2000).step_by(10)));
    replica.checkpoint();
    replica.set_running(false);
    fixture.once(&replica, replica.sidecar_settings()).await;
    replica.segment(&tens(2000..2010, 0));
    replica.checkpoint();
    fixture.once(&replica, replica.sidecar_settings()).await;
    assert_eq!(
        (fixture.stored().await, fixture.uploaded_bytes()),
        (tens(0..2010, 0), size(&tens(0..2010, 0)))
    );
}

#[tokio::test(start_paused = true)]
async fn what_was_trimmed_ahead_of_the_archive_is_never_uploaded() {
    let fixture = Fixture::new();
    let mut replica = with_segments(&[0, 100]);
    let sidecar = fixture.start(&replica);
    fixture.await_archived(&[&replica], 100).await;
    sidecar.outage();
    [100..200, 200..300].into_iter().for_each(|offsets| replica.segment(&tens(offsets, 0)));
    run_for(&[&replica], 5).await;
    expire(&mut replica);
    let partition = fixture.bucket.archive().partition(orders(0));
    partition
        .commit(
            &mut partition.load().await.unwrap().unwrap(),
            &[Change::Trim { before: Offset(250) }],
        )
        .await
        .unwrap();
    fixture.bucket.take_calls();
    sidecar.clear_faults();
    fixture.await_archived(&[&replica], 300).await;
    assert_eq!(
        (fixture.stored().await, fixture.uploaded_bytes(), pin_count(&replica)),
        (tens(250..300, 0), size(&tens(250..300, 0)), 0)
    );
}

#[tokio::test(start_paused = true)]
async fn the_cleaners_swap_under_an_upload_loses_no_original() {
    let fixture = Fixture::new();
    let mut replica = with_segments(&[0, 50, 100, 150]);
    let sidecar = fixture.start(&replica);
    sidecar.fail(|call| {
        if call.writes_records() { Fault::Delay(Duration::from_secs(5)) } else { Fault::None }
    });
    run_for(&[&replica], 4).await;
    for keep in [20, 40] {
        replica.clean(replica.segments.len() - 1, |batch| batch.header.base_offset.0 % keep == 0);
        replica.purge();
        run_for(&[&replica], 2).await;
    }
    fixture.await_archived(&[&replica], 150).await;
    assert_eq!(fixture.stored().await, tens(0..150, 0));
}

#[tokio::test(start_paused = true)]
async fn a_transaction_whose_marker_the_cleaner_may_have_removed_is_withheld() {
    let fixture = Fixture::new();
    let mut replica = ModelReplica::new();
    replica.segment(&[transactional(1, 0..5), transactional(2, 5..10)]);
    let sidecar = fixture.start(&replica);
    fixture.await_archived(&[&replica], 10).await;
    drop(sidecar);
    let commits = [
        marker(2, 11, MarkerType::Commit),
        transactional(1, 12..13),
        marker(1, 13, MarkerType::Commit),
        plain(14..20, 0),
    ];
    replica.segment(&[&[marker(1, 10, MarkerType::Abort)][..], &commits].concat());
    replica.clean(2, |batch| ![0, 10, 14].contains(&batch.header.base_offset.0));
    replica.purge();
    let _sidecar = fixture.start(&replica);
    fixture.await_archived(&[&replica], 20).await;
    assert_eq!(
        consumer::offsets(&fixture.history(&orders(0)).await, 0, Isolation::ReadCommitted).await,
        [5, 6, 7, 8, 9, 12]
    );
    assert_eq!(fixture.gaps().await, []);
}

#[test]
fn internal_topics_are_left_out_unless_asked_for() {
    let globs = |pattern: &str| vec![pattern.to_owned()].try_into().unwrap();
    let chosen = |filter: TopicFilter| {
        ["orders", "audit.eu", "audit.tmp", "__consumer_offsets"]
            .map(|name| filter.chooses(&name.parse().unwrap()))
    };
    assert_eq!(chosen(TopicFilter::default()), [true, true, true, false]);
    assert_eq!(chosen(TopicFilter { internal: true, ..TopicFilter::default() }), [true; 4]);
    assert_eq!(
        chosen(TopicFilter {
            include: Some(globs("audit.*")),
            exclude: globs("*.tmp"),
            internal: false,
            ..TopicFilter::default()
        }),
        [false, true, false, false]
    );
}

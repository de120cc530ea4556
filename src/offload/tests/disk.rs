//! What a broker's files do and do not show.

use super::*;
use crate::base::Timestamp;
use crate::testing::batches::old_message;
use crate::testing::disk::DISK_SIZE;

async fn causes(fixture: &Fixture) -> Vec<(i64, i64, GapCause)> {
    let manifest = fixture.manifest().await;
    manifest.gaps.iter().map(|it| (it.offsets.start.0, it.offsets.end.0, it.cause)).collect()
}

fn preallocate(replica: &ModelReplica) {
    let file = replica.disk.files().get(&replica.path(replica.segments.last().unwrap().0, "log"));
    *lock(&file.unwrap().preallocated) = 1 << 30;
}

#[tokio::test(start_paused = true)]
async fn pins_are_dropped_only_below_min_free_space_and_only_if_that_frees_space() {
    for (free, broker_has_link, gaps) in [
        (DISK_SIZE / 19, false, vec![]),
        (DISK_SIZE / 21, true, vec![]),
        (DISK_SIZE / 21, false, vec![(0, 100)]),
    ] {
        let fixture = Fixture::new();
        let mut replica = with_segments(&[0, 10]);
        replica.truncate(Offset(0));
        replica.begin_epoch(0);
        let sidecar = fixture.start(&replica);
        run_for(&[&replica], 5).await;
        sidecar.outage();
        replica.segment(&tens(0..100, 0));
        replica.disk.files().free_space = Some(free);
        run_for(&[&replica], 5).await;
        replica.delete_before(Offset::MAX);
        if !broker_has_link {
            replica.purge();
        }
        run_for(&[&replica], 5).await;
        sidecar.clear_faults();
        fixture.await_archived(&[&replica], 100).await;
        assert_eq!(fixture.gaps().await, gaps);
    }
}

#[tokio::test(start_paused = true)]
async fn a_preallocated_segment_counts_for_what_it_holds() {
    let fixture = Fixture::new();
    let mut replica = ModelReplica::new();
    // The preallocated file exists before the topic's id does.
    let metadata = replica.dir().join(names::PARTITION_METADATA);
    replica.disk.files().rename(&metadata, &replica.dir().join("later"));
    preallocate(&replica);
    let settings = Settings { pin_limit: Some(1 << 20), ..replica.sidecar_settings() };
    let sidecar = fixture.start_with(&replica, settings);
    run_for(&[&replica], 5).await;
    assert_eq!(fixture.bucket.keys("topic.json"), [""; 0]);

    sidecar.outage();
    replica.disk.files().rename(&replica.dir().join("later"), &metadata);
    replica.append(&tens(0..30, 0));
    replica.high_watermark = Offset(30);
    run_for(&[&replica], 5).await;
    assert_eq!(sidecar.backlog(), size(&tens(0..30, 0)));
    replica.mark_dir_deleted();
    replica.purge();
    sleep(Duration::from_secs(5)).await;
    assert_eq!(sidecar.offloader.replicas()[0].pinned_bytes, size(&tens(0..30, 0)));
    sidecar.clear_faults();
    fixture.await_archived(&[], 30).await;
    assert_eq!(fixture.stored().await, tens(0..30, 0));
}

#[tokio::test(start_paused = true)]
async fn only_the_messages_of_an_old_format_become_a_gap() {
    let fixture = Fixture::new();
    let mut replica = ModelReplica::new();
    // The last is compressed, and stands for several offsets.
    let old = [0, 1, 2, 3, 9].map(|offset| old_message(offset, 1)).concat();
    edit_segment(&replica, 0, |bytes| bytes.extend(old));
    // Epochs begin with the first modern batch.
    replica.segments[0].1.push(plain(0..10, 0));
    replica.segment(&tens(10..30, 0));
    let sidecar = fixture.start(&replica);
    fixture.await_archived(&[&replica], 30).await;
    assert_eq!(
        (causes(&fixture).await, fixture.stored().await),
        (vec![(0, 10, GapCause::OldFormat)], tens(10..30, 0))
    );
    assert!(
        sidecar.problems().contains("offsets 0 to 9 have a message format from before Kafka 0.11")
    );
}

#[tokio::test(start_paused = true)]
async fn each_part_of_a_gap_has_its_own_cause() {
    let fixture = Fixture::new();
    let mut replica = with_segments(&[0, 10]);
    let sidecar = fixture.start(&replica);
    fixture.await_archived(&[&replica], 10).await;
    drop(sidecar);
    replica.segment(&tens(10..20, 0));
    expire(&mut replica);
    replica.segment(&tens(20..40, 0));
    edit_segment(&replica, 20, |bytes| bytes[70] ^= 1);
    let _sidecar = fixture.start(&replica);
    fixture.await_archived(&[&replica], 40).await;
    assert_eq!(
        causes(&fixture).await,
        [(10, 20, GapCause::Gone), (20, 30, GapCause::DamagedOnBroker)]
    );
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_is_being_added_lists_no_gap_before_its_leaders_start() {
    let fixture = Fixture::new();
    let mut replica = ModelReplica::new();
    let _sidecar = fixture.start(&replica);
    run_for(&[&replica], 30).await;
    replica.restart_at(Offset(500));
    run_for(&[&replica], 5).await;
    replica.segment(&tens(500..600, 3));
    fixture.await_archived(&[&replica], 600).await;
    assert_eq!(
        (fixture.manifest().await.start_offset, fixture.gaps().await),
        (Offset(500), vec![])
    );
}

#[tokio::test(start_paused = true)]
async fn what_only_kafkas_own_tiering_holds_is_a_gap() {
    let fixture = Fixture::new();
    let replica = with_segments(&[0, 100, 200]);
    replica.disk.files().remove(&replica.path(Offset(0), "log")).unwrap();
    let _sidecar = fixture.start(&replica);
    fixture.await_archived(&[&replica], 200).await;
    assert_eq!(causes(&fixture).await, [(0, 100, GapCause::KafkaTieredStorage)]);
}

#[tokio::test(start_paused = true)]
async fn a_killed_brokers_checkpoint_is_not_believed_of_a_later_log() {
    // The watermark is an earlier topic's, or from before a truncation.
    for (watermark, recreated, is_older, expected_problem) in [
        (100, true, true, Some("is older than")),
        (10, true, true, Some("is older than")),
        (10, false, true, Some("is older than")),
        (100, false, false, Some("past the end")),
        (20, false, false, None),
    ] {
        let fixture = Fixture::new();
        let mut replica = with_segments(&[0, 100]);
        replica.high_watermark = Offset(watermark);
        replica.checkpoint();
        replica.disk.files().clock = Timestamp(is_older.into());
        if recreated {
            replica.recreate(topic_id(2))
        } else {
            replica.restart_at(Offset(0))
        }
        replica.purge();
        replica.append(&tens(0..20, 1));
        replica.disk.files().write(&replica.log_dir.join(names::LOCK), &[]);
        replica.set_running(false);
        let problems = fixture
            .once(&replica, Settings { tail: true, ..replica.sidecar_settings() })
            .await
            .problems();
        let archived = consumer::stored(&fixture.history(&replica.id).await).await;
        assert_eq!(archived.len(), if expected_problem.is_some() { 0 } else { 2 });
        assert!(
            expected_problem.map_or(problems.is_empty(), |it| problems.contains(it)),
            "{problems}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_cleaners_entry_for_an_earlier_topic_does_not_make_the_bucket_compact() {
    let fixture = Fixture::new();
    let mut replica = with_segments(&[0, 100]);
    replica.clean(1, |_| true);
    replica.recreate(topic_id(1));
    replica.purge();
    let _sidecar = fixture.start(&replica);
    run_for(&[&replica], 5).await;
    replica.segment(&tens(0..200, 0));
    fixture.await_archived(&[&replica], 200).await;
    let manifest = fixture.manifest().await;
    assert_eq!((manifest.broker_compacts, manifest.broker_cleaning), (false, None));
}

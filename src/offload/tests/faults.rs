//! Failures of the store and the disk.

use super::*;

fn is_part_of(partition: &str, call: &Call) -> bool {
    call.operation == "put_part" && call.key.contains(partition)
}

#[tokio::test(start_paused = true)]
async fn an_unanswered_part_times_out_while_other_partitions_advance() {
    let fixture = Fixture::new();
    let stuck = with_segments(&[0, 100]);
    let mut other = ModelReplica::on(stuck.disk.clone(), "a", orders(1));
    other.segment(&tens(0..100, 0));
    let sidecar = fixture.start(&stuck);
    sidecar.fail(|call| if is_part_of("/0/", call) { Fault::Silence } else { Fault::None });
    run_for(&[&stuck, &other], 6).await;
    assert_eq!(
        (fixture.history(&orders(1)).await.manifest.next_offset, fixture.stored().await),
        (Offset(100), Vec::new())
    );
    until("an upload is aborted", async || {
        fixture.bucket.contents().calls.iter().any(|call| call.operation == "abort_upload")
    })
    .await;
    sidecar.clear_faults();
    fixture.await_archived(&[&stuck], 100).await;
    until("no upload is left", async || fixture.bucket.contents().uploads.is_empty()).await;
}

#[tokio::test(start_paused = true)]
async fn an_upload_is_aborted_after_a_stop_and_after_a_crash() {
    for crash in [false, true] {
        let fixture = Fixture::new();
        let replica = with_segments(&[0, 100]);
        let mut sidecar = fixture.start(&replica);
        sidecar.fail(|call| {
            if call.operation == "complete_upload" { Fault::Silence } else { Fault::None }
        });
        run_for(&[&replica], 4).await;
        assert_eq!(fixture.bucket.contents().uploads.len(), 1);
        if crash {
            drop(sidecar);
            let _again = fixture.start(&replica);
            fixture.await_archived(&[&replica], 100).await;
        } else {
            sidecar.stop.cancel();
            (&mut sidecar.task).await.unwrap().unwrap();
        }
        assert_eq!(fixture.bucket.contents().uploads.len(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn pins_outlast_an_outage_and_a_restart_up_to_their_limit() {
    let segment = size(&tens(100..200, 0));
    for (pin_limit, free_space, gaps) in [
        (3 * segment, None, vec![]),
        (2 * segment, None, vec![(100, 200)]),
        (3 * segment, Some(0), vec![(100, 400)]),
    ] {
        let fixture = Fixture::new();
        let mut replica = with_segments(&[0, 100]);
        let settings = Settings { pin_limit: Some(pin_limit), ..replica.sidecar_settings() };
        let mut sidecar = fixture.start_with(&replica, settings.clone());
        fixture.await_archived(&[&replica], 100).await;
        replica.disk.files().free_space = free_space;
        for (base, kind) in [
            (100, ErrorKind::Refused),
            (200, ErrorKind::Unavailable),
            (300, ErrorKind::Unavailable),
        ] {
            if base == 200 {
                drop(sidecar);
                sidecar = fixture.start_with(&replica, settings.clone());
            }
            sidecar.fail(move |_| Fault::Fail(kind));
            replica.segment(&tens(base..base + 100, 0));
            run_for(&[&replica], 30).await;
            assert!(sidecar.backlog() >= segment);
            expire(&mut replica);
            run_for(&[&replica], 5).await;
        }
        sidecar.clear_faults();
        fixture.await_archived(&[&replica], 400).await;
        assert_eq!((fixture.gaps().await, pin_count(&replica)), (gaps, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn where_links_fail_open_files_stand_in() {
    let fixture = Fixture::new();
    let mut replica = with_segments(&[0, 100]);
    replica.disk.files().links_fail = true;
    let sidecar = fixture.start(&replica);
    sidecar.outage();
    run_for(&[&replica], 5).await;
    expire(&mut replica);
    run_for(&[&replica], 5).await;
    sidecar.clear_faults();
    fixture.await_archived(&[&replica], 100).await;
    assert_eq!(fixture.stored().await, tens(0..100, 0));
}

#[tokio::test(start_paused = true)]
async fn a_pin_is_used_only_as_far_as_it_was_known_to_be_committed() {
    let fixture = Fixture::new();
    let mut replica = with_segments(&[0, 100]);
    replica.high_watermark = Offset(60);
    let sidecar = fixture.start(&replica);
    sidecar.outage();
    run_for(&[&replica], 5).await;
    drop(sidecar);
    replica.mark_dir_deleted();
    replica.purge();
    let _again = fixture.start(&replica);
    until("the pin is released", async || pin_count(&replica) == 0).await;
    assert_eq!(fixture.stored().await, tens(0..60, 0));
}

#[tokio::test(start_paused = true)]
async fn what_was_deleted_while_the_sidecar_was_down_is_an_exact_gap() {
    let fixture = Fixture::new();
    let mut replica = with_segments(&[0, 100]);
    let sidecar = fixture.start(&replica);
    fixture.await_archived(&[&replica], 100).await;
    drop(sidecar);
    replica.segment(&tens(100..300, 0));
    expire(&mut replica);
    replica.segment(&tens(300..400, 0));
    let sidecar = fixture.start(&replica);
    fixture.await_archived(&[&replica], 400).await;
    assert_eq!(fixture.stored().await, [tens(0..100, 0), tens(300..400, 0)].concat());
    assert!(sidecar.problems().contains("offsets 100 to 299"));
    let report = verify(&fixture.bucket.archive().partition(orders(0)), true).await.unwrap();
    assert_eq!(
        report.findings,
        [Finding::Gap {
            offsets: (Offset(100), Offset(300)),
            cause: GapCause::Gone,
            read_as: None
        }]
    );
}

#[tokio::test(start_paused = true)]
async fn a_failed_commit_is_repeated_without_uploading_again() {
    let fixture = Fixture::new();
    let replica = with_segments(&[0, 100]);
    let sidecar = fixture.start(&replica);
    let uploaded = AtomicBool::new(false);
    sidecar.fail(move |call| {
        match uploaded.fetch_or(call.writes_records(), Relaxed) && call.writes_manifest() {
            true => Fault::Fail(ErrorKind::Unavailable),
            false => Fault::None,
        }
    });
    run_for(&[&replica], 60).await;
    assert_eq!(fixture.stored().await, []);
    sidecar.clear_faults();
    fixture.await_archived(&[&replica], 100).await;
    assert_eq!(fixture.uploaded_bytes(), size(&tens(0..100, 0)));
}

#[tokio::test(start_paused = true)]
async fn a_segment_that_fails_while_the_next_is_on_its_way_is_not_listed_and_comes_again() {
    let fixture = Fixture::new();
    let replica = with_segments(&[0, 100, 200, 300, 400]);
    let sidecar = fixture.start(&replica);
    let is_completed = |call: &Call, base| {
        call.operation == "complete_upload" && call.key.contains(&format!("{base:020}"))
    };
    sidecar.fail(move |call| match call {
        _ if is_completed(call, 100) => Fault::Silence,
        _ => Fault::None,
    });
    run_for(&[&replica], 300).await;
    assert!(fixture.bucket.take_calls().iter().any(|call| is_completed(call, 200)));
    assert_eq!(fixture.stored().await, tens(0..100, 0));
    sidecar.clear_faults();
    fixture.await_archived(&[&replica], 400).await;
    assert_eq!((fixture.stored().await, fixture.gaps().await), (tens(0..400, 0), vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_backfill_keeps_to_the_rate_limit_and_starves_no_other_partition() {
    let fixture = Fixture::new();
    let backfill = with_segments(&Vec::from_iter((0..=3000).step_by(100)));
    let mut small = ModelReplica::on(backfill.disk.clone(), "a", orders(1));
    let mut settings = Settings { parallel_partitions: 1, ..backfill.sidecar_settings() };
    settings.uploads.bytes_per_second = Some(1000);
    let _sidecar = fixture.start_with(&backfill, settings);
    run_for(&[&backfill], 10).await;
    small.segment(&tens(0..10, 0));
    run_for(&[&backfill, &small], 10).await;
    assert_eq!(fixture.history(&orders(1)).await.manifest.next_offset, Offset(10));
    let sent = fixture.bucket.take_calls().into_iter().filter(Call::writes_records);
    let bytes: u64 = sent.map(|call| call.len).sum();
    assert!((15_000..=20_000).contains(&bytes), "{bytes} bytes in 20 s");
}

#[tokio::test(start_paused = true)]
async fn a_rescan_skips_an_unchanged_directory_and_sees_two_changes_with_the_same_mtime() {
    let fixture = Fixture::new();
    let mut replica = with_segments(&[0, 100]);
    let _sidecar = fixture.start(&replica);
    fixture.await_archived(&[&replica], 100).await;
    run_for(&[&replica], 10).await;
    replica.disk.files().listed.clear();
    run_for(&[&replica], 60).await;
    let listed = replica.disk.files().listed.clone();
    assert!(listed.contains(&replica.log_dir) && !listed.contains(&replica.dir()), "{listed:?}");

    // With no file event and no checkpoint, only the directory's modification time reveals a roll.
    replica.disk.files().coarse_dir_times = true;
    replica.disk.files().clock = system(fixture.began, rand::random()).now();
    for start in [100, 200] {
        let pinned = pin_count(&replica);
        replica.segment(&tens(start..start + 100, 0));
        until("the new segment is pinned", async || pin_count(&replica) > pinned).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_sidecar_answers_an_adoption_only_while_it_has_records_pending() {
    let fixture = Fixture::new();
    let archive = fixture.bucket.archive();
    let mut replica = ModelReplica::new();
    replica.append(&tens(0..10, 0));
    replica.high_watermark = replica.end();
    let max_lag = Duration::from_secs(600);
    let _sidecar = fixture.start_with(&replica, Settings { max_lag, ..replica.sidecar_settings() });
    for is_pending in [true, false] {
        for _ in 0..5 {
            replica.checkpoint();
            sleep(Duration::from_secs(3)).await;
        }
        let answers = archive.ask_liveness().await.unwrap();
        sleep(LIVENESS_INTERVAL).await;
        assert_eq!(archive.liveness_answer_after(answers).await.unwrap().is_some(), is_pending);
        sleep(max_lag).await;
    }
}

//! Several sidecars on copies of one partition.

use super::*;

#[tokio::test(start_paused = true)]
async fn a_damaged_batch_is_named_and_a_healthy_replica_supplies_it() {
    let at = size(&tens(0..40, 0)) as usize;
    let last = size(&tens(0..90, 0)) as usize;
    // Damage to: a record's byte, a base offset in the middle, the last batch's base offset, a
    // whole header, a length and a magic byte.
    type Damage<'a> = &'a dyn Fn(&mut Vec<u8>);
    let damages: [(Damage, _, _); 6] = [
        (&|bytes| bytes[at + 70] ^= 1, (40, 50), format!("byte {at} (offsets 40 to 49)")),
        (&|bytes| bytes[at + 7] ^= 4, (40, 50), format!("byte {at} (offsets 40 to 49)")),
        (&|bytes| bytes[last + 7] ^= 32, (90, 100), format!("byte {last} (offsets 90 and later)")),
        (&|bytes| bytes[at..at + 100].fill(0), (40, 50), format!("byte {at} (offsets 40 to 49)")),
        (&|bytes| bytes[at + 10] ^= 1, (40, 50), format!("byte {at} (offsets 40 to 49)")),
        (&|bytes| bytes[at + 16] = 1, (40, 50), format!("byte {at} (offsets 40 to 49)")),
    ];
    for (damage, gap, place) in damages {
        let fixture = Fixture::new();
        let [mut damaged, healthy] = [(); 2].map(|()| with_segments(&[0, 100, 200]));
        damaged.clean(1, |_| true);
        damaged.purge();
        edit_segment(&damaged, 0, damage);
        let sidecar = fixture.start(&damaged);
        fixture.await_archived(&[&damaged], 200).await;
        assert_eq!(fixture.gaps().await, [gap]);
        let problems = sidecar.problems();
        assert!(problems.contains(&place), "{problems}");
        assert!(problems.contains("orders-0/00000000000000000000.log"), "{problems}");
        let _other = fixture.start(&healthy);
        run_for(&[&damaged, &healthy], 10).await;
        assert_eq!(fixture.stored().await, tens(0..200, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_paused_sidecar_cannot_undo_its_successors_work() {
    let fixture = Fixture::new();
    let a = with_segments(&[0, 100]);
    let b = with_segments(&[0, 70, 100]);
    let settings = Settings { uploads: Default::default(), ..a.sidecar_settings() };
    let paused = fixture.start_with(&a, settings);
    paused.fail(|call| {
        if call.writes_records() { Fault::Delay(Duration::from_secs(9)) } else { Fault::None }
    });
    run_for(&[&a], 3).await;
    let _successor = fixture.start(&b);
    fixture.await_archived(&[&a, &b], 100).await;
    let manifest = fixture.manifest().await;
    let objects = fixture.bucket.contents().objects.clone();
    assert_eq!(manifest.size().0, 2);
    run_for(&[&a, &b], 60).await;
    assert_eq!(fixture.manifest().await, manifest);
    assert!(objects.iter().all(|(key, bytes)| fixture.bucket.contents().objects[key] == bytes));
    assert_eq!(fixture.bucket.segments().len(), 3, "the paused upload never finished");
}

#[tokio::test(start_paused = true)]
async fn replicas_that_roll_differently_archive_each_offset_once() {
    let fixture = Fixture::new();
    let a = with_segments(&[0, 100]);
    let b = with_segments(&[0, 70, 150, 220]);
    let first = fixture.start(&a);
    fixture.await_archived(&[&a], 100).await;
    drop(first);
    let _second = fixture.start(&b);
    fixture.await_archived(&[&b], 220).await;
    let log = tens(0..220, 0);
    assert_eq!(
        (fixture.manifest().await.size().1, fixture.uploaded_bytes()),
        (size(&log), size(&log))
    );
    assert_eq!(fixture.stored().await, log);
}

#[tokio::test(start_paused = true)]
async fn in_steady_state_one_of_three_sidecars_uploads() {
    let fixture = Fixture::new();
    let mut replicas = [(); 3].map(|()| ModelReplica::new());
    let _sidecars = replicas.each_ref().map(|replica| fixture.start(replica));
    for step in 0..100 {
        for (replica, period) in replicas.iter_mut().zip([3, 4, 7]) {
            replica.append(&tens(step * 10..step * 10 + 10, 0));
            replica.high_watermark = replica.end();
            (step % period == 0).then(|| replica.roll());
        }
        run_for(&replicas.each_ref(), 1).await;
    }
    fixture.await_archived(&replicas.each_ref(), 1000).await;
    assert_eq!(fixture.uploaded_bytes(), size(&tens(0..1000, 0)));
    run_for(&replicas.each_ref(), 30).await;
    assert_eq!(replicas.each_ref().map(pin_count), [0; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_move_between_log_dirs_and_a_rename_in_mid_read_lose_nothing() {
    let fixture = Fixture::new();
    let mut old = with_segments(&[0, 100]);
    let mut new = ModelReplica::on(old.disk.clone(), "b", orders(0));
    new.mark_dir_deleted();
    new.purge();
    let settings = Settings {
        log_dirs: vec![old.log_dir.clone(), new.log_dir.clone()],
        ..old.sidecar_settings()
    };
    let sidecar = fixture.start_with(&old, settings);
    sidecar.fail(|call| {
        if call.writes_records() { Fault::Delay(Duration::from_secs(3)) } else { Fault::None }
    });
    old.segment(&tens(100..200, 0));
    run_for(&[&old], 4).await;
    old.delete_before(Offset(100));
    new = ModelReplica::on(old.disk.clone(), "b", orders(0));
    new.restart_at(Offset(100));
    new.segment(&tens(100..300, 0));
    old.mark_dir_deleted();
    old.purge();
    fixture.await_archived(&[&new], 300).await;
    run_for(&[&new], 30).await;
    assert_eq!((fixture.stored().await, pin_count(&old)), (tens(0..300, 0), 0));
}

#[tokio::test(start_paused = true)]
async fn pins_fill_the_gap_that_a_new_replica_left() {
    let fixture = Fixture::new();
    let mut a = with_segments(&[0, 100]);
    let b = with_segments(&[300, 400]);
    let sidecar = fixture.start(&a);
    fixture.await_archived(&[&a], 100).await;
    sidecar.outage();
    [100..200, 200..300].into_iter().for_each(|offsets| a.segment(&tens(offsets, 0)));
    run_for(&[&a], 3).await;
    expire(&mut a);
    a.mark_dir_deleted();
    a.purge();
    let _other = fixture.start(&b);
    fixture.await_archived(&[&a, &b], 400).await;
    assert_eq!(fixture.gaps().await, [(100, 300)]);

    // The sidecar can read that the archive's end has passed its pins, but cannot upload them yet.
    sidecar.fail(|call| {
        if call.writes_records() { Fault::Fail(ErrorKind::Unavailable) } else { Fault::None }
    });
    run_for(&[&a, &b], 60).await;
    assert_eq!(pin_count(&a), 2);
    sidecar.clear_faults();
    until("the pins are released", async || pin_count(&a) == 0).await;
    assert_eq!(fixture.stored().await, tens(0..400, 0));
}

#[tokio::test(start_paused = true)]
async fn an_unclean_election_is_found_at_once_and_the_stale_replica_never_wins() {
    let fixture = Fixture::new();
    let [mut stale, mut unclean] = [(); 2].map(|()| ModelReplica::new());
    stale.segment(&tens(0..100, 5));
    let _stale_sidecar = fixture.start(&stale);
    fixture.await_archived(&[&stale], 100).await;
    unclean.segment(&tens(0..80, 5));
    expire(&mut unclean);
    unclean.append(&tens(80..90, 6));
    unclean.high_watermark = Offset(90);
    let sidecar = fixture.start(&unclean);
    run_for(&[&unclean], 5).await;
    assert_eq!(fixture.manifest().await.divergences[0].offsets, Offset(80)..Offset(100));
    assert!(sidecar.problems().contains("reused offsets from 80"));

    stale.segment(&tens(100..120, 5));
    run_for(&[&stale, &unclean], 120).await;
    assert_eq!(fixture.stored().await, [tens(0..80, 5), tens(80..90, 6)].concat());
    let findings =
        verify(&fixture.bucket.archive().partition(orders(0)), true).await.unwrap().findings;
    let kept = findings.iter().find_map(|found| {
        if let Finding::Superseded { object, .. } = found { Some(object) } else { None }
    });
    let kept =
        fixture.bucket.contents().objects[kept.unwrap().trim_start_matches("memory:///")].clone();
    assert_eq!(
        crate::format::batches(zstd::decode_all(&*kept).unwrap().into())
            .map(Result::unwrap)
            .collect::<Vec<_>>(),
        tens(0..100, 5)
    );
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_copied_a_compacted_log_is_no_divergence() {
    let fixture = Fixture::new();
    let [mut original, mut copy] = [(); 2].map(|()| ModelReplica::new());
    let log = [tens(0..10, 1), tens(10..20, 2), tens(20..40, 3)].concat();
    original.segment(&log);
    let _sidecar = fixture.start(&original);
    fixture.await_archived(&[&original], 40).await;
    copy.segment(&[plain(0..10, 1), plain(30..40, 3), plain(40..50, 4)]);
    let _other = fixture.start(&copy);
    fixture.await_archived(&[&copy], 50).await;
    assert_eq!(fixture.stored().await, [log, tens(40..50, 4)].concat());
}

#[tokio::test(start_paused = true)]
async fn below_a_first_manifest_only_another_replicas_log_start_adds_records() {
    let fixture = Fixture::new();
    let starting_at = |log_start: i64| {
        let replica = with_segments(&[0, 100]);
        let epochs = format!("0\n1\n0 {log_start}\n");
        replica.disk.files().write(&replica.dir().join(names::LEADER_EPOCHS), epochs.as_bytes());
        replica
    };
    let purged = starting_at(55);
    let behind = starting_at(22);
    let offsets = async || {
        consumer::offsets(
            &fixture.history(&orders(0)).await,
            fixture.manifest().await.start_offset.0,
            Isolation::ReadCommitted,
        )
        .await
    };
    let _first = fixture.start(&purged);
    fixture.await_archived(&[&purged], 100).await;
    run_for(&[&purged], 60).await;
    assert_eq!(offsets().await, Vec::from_iter(55..100));
    let _second = fixture.start(&behind);
    run_for(&[&purged, &behind], 60).await;
    assert_eq!(offsets().await, Vec::from_iter(22..100));
    let manifest = fixture.manifest().await;
    assert_eq!((manifest.trimmed_to, manifest.gaps.len()), (Offset::ZERO, 0));
}

//! Several sidecars on copies of one partition.

use super::*;

#[tokio::test(start_paused = true)]
async fn a_damaged_batch_is_named_and_a_healthy_replica_supplies_it() {
    let at = size(&tens(0..40, 0)) as usize;
    let last = size(&tens(0..90, 0)) as usize;
    // A record's byte, a base offset in the middle, the last batch's base offset, a blanked header,
    // a length and a magic.
    type Harm<'a> = &'a dyn Fn(&mut Vec<u8>);
    let damages: [(Harm, _, _); 6] = [
        (&|bytes| bytes[at + 70] ^= 1, (40, 50), format!("byte {at} (offsets 40 to 49)")),
        (&|bytes| bytes[at + 7] ^= 4, (40, 50), format!("byte {at} (offsets 40 to 49)")),
        (&|bytes| bytes[last + 7] ^= 32, (90, 100), format!("byte {last} (offsets 90 and later)")),
        (&|bytes| bytes[at..at + 100].fill(0), (40, 50), format!("byte {at} (offsets 40 to 49)")),
        (&|bytes| bytes[at + 10] ^= 1, (40, 50), format!("byte {at} (offsets 40 to 49)")),
        (&|bytes| bytes[at + 16] = 1, (40, 50), format!("byte {at} (offsets 40 to 49)")),
    ];
    for (damage, gap, place) in damages {
        let (rig, [mut sick, healthy]) =
            (Rig::new(), [(); 2].map(|()| with_segments(&[0, 100, 200])));
        sick.clean(1, |_| true);
        sick.purge();
        edit(&sick, 0, damage);
        let sidecar = rig.start(&sick);
        rig.reach(&[&sick], 200).await;
        assert_eq!(rig.gaps().await, [gap]);
        let problems = sidecar.problems();
        assert!(problems.contains(&place), "{problems}");
        assert!(problems.contains("orders-0/00000000000000000000.log"), "{problems}");
        let _other = rig.start(&healthy);
        run_for(&[&sick, &healthy], 10).await;
        assert_eq!(rig.stored().await, tens(0..200, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_paused_sidecar_cannot_undo_its_successors_work() {
    let (rig, a, b) = (Rig::new(), with_segments(&[0, 100]), with_segments(&[0, 70, 100]));
    let settings = Settings { uploads: Default::default(), ..a.sidecar_settings() };
    let paused = rig.start_with(&a, settings);
    paused.fail(|call| {
        if call.writes_records() || call.key.ends_with(".indexes") {
            Fault::Delay(Duration::from_secs(9))
        } else {
            Fault::None
        }
    });
    run_for(&[&a], 3).await;
    let _successor = rig.start(&b);
    rig.reach(&[&a, &b], 100).await;
    let (manifest, objects) = (rig.manifest().await, rig.bucket.contents().objects.clone());
    assert_eq!(manifest.size().0, 2);
    run_for(&[&a, &b], 60).await;
    assert_eq!(rig.manifest().await, manifest);
    assert!(objects.iter().all(|(key, bytes)| rig.bucket.contents().objects[key] == bytes));
    assert_eq!(rig.bucket.keys(".log").len(), 3, "the paused upload never finished");
}

#[tokio::test(start_paused = true)]
async fn replicas_that_roll_differently_archive_each_offset_once() {
    let (rig, a, b) = (Rig::new(), with_segments(&[0, 100]), with_segments(&[0, 70, 150, 220]));
    let first = rig.start(&a);
    rig.reach(&[&a], 100).await;
    drop(first);
    let _second = rig.start(&b);
    rig.reach(&[&b], 220).await;
    let log = tens(0..220, 0);
    assert_eq!((rig.manifest().await.size().1, rig.uploaded()), (size(&log), size(&log)));
    assert_eq!(rig.stored().await, log);
}

#[tokio::test(start_paused = true)]
async fn in_steady_state_one_of_three_sidecars_uploads() {
    let (rig, mut replicas) = (Rig::new(), [(); 3].map(|()| ModelReplica::new()));
    let _sidecars = replicas.each_ref().map(|replica| rig.start(replica));
    for step in 0..100 {
        for (replica, period) in replicas.iter_mut().zip([3, 4, 7]) {
            replica.append(&tens(step * 10..step * 10 + 10, 0));
            replica.high_watermark = replica.end();
            (step % period == 0).then(|| replica.roll());
        }
        run_for(&replicas.each_ref(), 1).await;
    }
    rig.reach(&replicas.each_ref(), 1000).await;
    assert_eq!(rig.uploaded(), size(&tens(0..1000, 0)));
    run_for(&replicas.each_ref(), 30).await;
    assert_eq!(replicas.each_ref().map(pins), [0; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_move_between_log_dirs_and_a_rename_in_mid_read_lose_nothing() {
    let (rig, mut old) = (Rig::new(), with_segments(&[0, 100]));
    let mut new = ModelReplica::on(old.disk.clone(), "b", orders(0));
    new.mark_dir_deleted();
    new.purge();
    let settings = Settings {
        log_dirs: vec![old.log_dir.clone(), new.log_dir.clone()],
        ..old.sidecar_settings()
    };
    let sidecar = rig.start_with(&old, settings);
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
    rig.reach(&[&new], 300).await;
    run_for(&[&new], 30).await;
    assert_eq!((rig.stored().await, pins(&old)), (tens(0..300, 0), 0));
}

#[tokio::test(start_paused = true)]
async fn pins_fill_the_gap_that_a_new_replica_left() {
    let (rig, mut a, b) = (Rig::new(), with_segments(&[0, 100]), with_segments(&[300, 400]));
    let sidecar = rig.start(&a);
    rig.reach(&[&a], 100).await;
    sidecar.outage();
    [100..200, 200..300].into_iter().for_each(|offsets| a.segment(&tens(offsets, 0)));
    run_for(&[&a], 3).await;
    expire(&mut a);
    a.mark_dir_deleted();
    a.purge();
    let _other = rig.start(&b);
    rig.reach(&[&a, &b], 400).await;
    assert_eq!(rig.gaps().await, [(100, 300)]);

    // Able to read that the archive's end has passed its pins, but not yet to upload them.
    sidecar.fail(|call| {
        if call.writes_records() { Fault::Fail(ErrorKind::Unavailable) } else { Fault::None }
    });
    run_for(&[&a, &b], 60).await;
    assert_eq!(pins(&a), 2);
    sidecar.heal();
    until("the pins are released", async || pins(&a) == 0).await;
    assert_eq!(rig.stored().await, tens(0..400, 0));
}

#[tokio::test(start_paused = true)]
async fn an_unclean_election_is_found_at_once_and_the_stale_replica_never_wins() {
    let (rig, [mut stale, mut unclean]) = (Rig::new(), [(); 2].map(|()| ModelReplica::new()));
    stale.segment(&tens(0..100, 5));
    let _stale_sidecar = rig.start(&stale);
    rig.reach(&[&stale], 100).await;
    unclean.segment(&tens(0..80, 5));
    expire(&mut unclean);
    unclean.append(&tens(80..90, 6));
    unclean.high_watermark = Offset(90);
    let sidecar = rig.start(&unclean);
    run_for(&[&unclean], 5).await;
    assert_eq!(rig.manifest().await.divergences[0].offsets, Offset(80)..Offset(100));
    assert!(sidecar.problems().contains("reused offsets from 80"));

    stale.segment(&tens(100..120, 5));
    run_for(&[&stale, &unclean], 120).await;
    assert_eq!(rig.stored().await, [tens(0..80, 5), tens(80..90, 6)].concat());
    let findings = verify(&rig.bucket.archive().partition(orders(0)), true).await.unwrap().findings;
    let kept = findings.iter().find_map(|found| {
        if let Finding::Superseded { object, .. } = found { Some(object) } else { None }
    });
    let kept =
        rig.bucket.contents().objects[kept.unwrap().trim_start_matches("memory:///")].clone();
    assert_eq!(
        crate::format::batches(kept).map(Result::unwrap).collect::<Vec<_>>(),
        tens(0..100, 5)
    );
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_copied_a_compacted_log_is_no_divergence() {
    let (rig, [mut original, mut copy]) = (Rig::new(), [(); 2].map(|()| ModelReplica::new()));
    let log = [tens(0..10, 1), tens(10..20, 2), tens(20..40, 3)].concat();
    original.segment(&log);
    let _sidecar = rig.start(&original);
    rig.reach(&[&original], 40).await;
    copy.segment(&[plain(0..10, 1), plain(30..40, 3), plain(40..50, 4)]);
    let _other = rig.start(&copy);
    rig.reach(&[&copy], 50).await;
    assert_eq!(rig.stored().await, [log, tens(40..50, 4)].concat());
}

#[tokio::test(start_paused = true)]
async fn below_a_first_manifest_only_another_replicas_log_start_adds_records() {
    let rig = Rig::new();
    let starting_at = |log_start: i64| {
        let replica = with_segments(&[0, 100]);
        let epochs = format!("0\n1\n0 {log_start}\n");
        replica.disk.files().write(&replica.dir().join(names::LEADER_EPOCHS), epochs.as_bytes());
        replica
    };
    let (purged, behind) = (starting_at(55), starting_at(22));
    let offsets = async || {
        consumer::offsets(
            &rig.history(&orders(0)).await,
            rig.manifest().await.start_offset.0,
            Isolation::ReadCommitted,
        )
        .await
    };
    let _first = rig.start(&purged);
    rig.reach(&[&purged], 100).await;
    run_for(&[&purged], 60).await;
    assert_eq!(offsets().await, Vec::from_iter(55..100));
    let _second = rig.start(&behind);
    run_for(&[&purged, &behind], 60).await;
    assert_eq!(offsets().await, Vec::from_iter(22..100));
    let manifest = rig.manifest().await;
    assert_eq!((manifest.trimmed_to, manifest.gaps.len()), (Offset::ZERO, 0));
}

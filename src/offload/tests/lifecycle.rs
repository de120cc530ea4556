//! How a sidecar handles compacted and shredded topics.

use super::*;
use crate::archive::{CleaningPass, Rewrite};
use crate::base::globs::Rules;
use crate::shred::{ShredBy, ShredRule};
use crate::testing::batches::keyed;
use crate::testing::compacting;

fn shredding(replica: &ModelReplica) -> Settings {
    let rule = ShredRule { by: ShredBy::Key, without_subject: Default::default() };
    Settings {
        shredding: Rules::always(shred::ShredChoice::Sealed(rule)),
        ..replica.sidecar_settings()
    }
}

/// A stopped broker, whose cleaner removed `ada` and its tombstone while no sidecar ran.
async fn missed_tombstone(fixture: &Fixture) -> ModelReplica {
    let mut replica = ModelReplica::new();
    replica.set_running(false);
    replica.segment(&[keyed(0, 0, "old=1")]);
    replica.segment(&[keyed(0, 1, "ada=1"), keyed(0, 2, "bob=1")]);
    replica.checkpoint();
    fixture.once(&replica, replica.sidecar_settings()).await;
    replica.segment(&[keyed(0, 3, "ada"), keyed(0, 4, "cy=1")]);
    replica.clean(3, |batch| ![1, 3].contains(&batch.header.base_offset.0));
    replica.purge();
    replica.checkpoint();
    fixture.bucket.contents().manifests.clear();
    replica
}

async fn keys_in(history: &History) -> Vec<bytes::Bytes> {
    consumer::table(consumer::records(history, 0, Isolation::ReadCommitted).await)
        .into_keys()
        .collect()
}

#[tokio::test(start_paused = true)]
async fn no_manifest_ever_shows_a_key_whose_tombstone_the_sidecar_missed() {
    let fixture = Fixture::new();
    let replica = missed_tombstone(&fixture).await;
    let settings = Settings {
        policies: Rules::always(compacting(Duration::MAX)),
        ..replica.sidecar_settings()
    };
    assert_eq!(fixture.once(&replica, settings).await.problems(), "");
    let written = fixture.bucket.contents().manifests.clone();
    let written = written
        .iter()
        .map(|(_, bytes)| crate::format::document::decode::<Manifest>(bytes).unwrap());
    let past_the_tombstone: Vec<_> =
        written.filter(|manifest| manifest.next_offset > Offset(3)).collect();
    assert_eq!(past_the_tombstone, [Manifest::clone(&*fixture.manifest().await)]);
    assert_eq!(keys_in(&fixture.history(&orders(0)).await).await, ["bob", "cy", "old"]);
}

#[tokio::test(start_paused = true)]
async fn a_bucket_that_keeps_a_topic_whole_keeps_it_until_a_maintainer_compacts_it() {
    let fixture = Fixture::new();
    let replica = missed_tombstone(&fixture).await;
    fixture.once(&replica, replica.sidecar_settings()).await;
    let history = fixture.history(&orders(0)).await;
    assert!(history.manifest.broker_compacts && history.manifest.unreconciled);
    assert_eq!(keys_in(&history).await, ["ada", "bob", "cy", "old"]);
    let findings = verify(&history.partition, false).await.unwrap().findings;
    assert_eq!(findings, [Finding::MissedTombstones { offsets: (Offset(0), Offset(3)) }]);

    let mut versioned = history.partition.load().await.unwrap().unwrap();
    history
        .partition
        .commit(&mut versioned, &[Change::SetCompactionScope(CompactionScope::Everything)])
        .await
        .unwrap();
    fixture.once(&replica, replica.sidecar_settings()).await;
    let history = fixture.history(&orders(0)).await;
    assert!(!history.manifest.unreconciled && keys_in(&history).await == ["bob", "cy", "old"]);
}

/// Archives `log[..archived]` as one segment. Returns a replica that starts at `log[start]`, and
/// whose cleaner has kept only the batches at the indexes `kept`.
async fn cleaned_behind_an_archive(
    fixture: &Fixture,
    log: &[Batch],
    archived: usize,
    start: usize,
    kept: &[usize],
) -> ModelReplica {
    let [mut first, mut second] = [(); 2].map(|()| ModelReplica::new());
    first.segment(&log[..archived]);
    second.segment(&log[..start]);
    second.segment(&log[start..]);
    second.delete_before(log[start].header.base_offset);
    second.clean(1, |batch| kept.iter().any(|&nth| log[nth] == *batch));
    for replica in [&first, &second] {
        replica.purge();
        replica.checkpoint();
        replica.set_running(false);
    }
    fixture.once(&first, first.sidecar_settings()).await;
    second
}

async fn maintain(fixture: &Fixture) {
    let settings = crate::maintain::Settings {
        policies: Rules::always(compacting(Duration::MAX)),
        ..Default::default()
    };
    let disk = Arc::new(crate::testing::disk::MemoryDisk::default());
    let maintainer = crate::maintain::Maintainer::new(
        fixture.bucket.archive(),
        disk,
        "/uploads".into(),
        settings,
    )
    .unwrap();
    maintainer
        .round(|outcome| outcome.errors.into_iter().next().map_or(Ok(()), Err))
        .await
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_mirror_waits_until_the_archives_own_tombstones_have_reached_what_the_broker_has_deleted()
{
    let log = ["old=1", "gone=1", "gone", "ada=1", "ada", "bob=1"]
        .into_iter()
        .zip(0..)
        .map(|(record, at)| keyed(0, at, record));
    let fixture = Fixture::new();
    let replica = cleaned_behind_an_archive(&fixture, &log.collect::<Vec<_>>(), 4, 2, &[5]).await;
    let settings = Settings {
        policies: Rules::always(compacting(Duration::MAX)),
        ..replica.sidecar_settings()
    };
    assert!(fixture.once(&replica, settings.clone()).await.problems().contains("must first apply"));
    assert!(fixture.manifest().await.unreconciled);
    maintain(&fixture).await;
    assert_eq!(fixture.once(&replica, settings).await.problems(), "");
    assert_eq!(keys_in(&fixture.history(&orders(0)).await).await, ["bob", "old"]);
}

#[tokio::test(start_paused = true)]
async fn a_mirror_keeps_the_outcome_of_transactions_that_began_before_the_brokers_start() {
    let log = [
        keyed(1, 0, "kept=1"),
        keyed(2, 1, "aborted=1"),
        marker(1, 2, MarkerType::Commit),
        marker(2, 3, MarkerType::Abort),
        keyed(0, 4, "a=1"),
        keyed(0, 5, "a=2"),
    ];
    let fixture = Fixture::new();
    let replica = cleaned_behind_an_archive(&fixture, &log, 4, 2, &[5]).await;
    // As after a check that found no tombstone, and so removed no aborted record.
    let partition = fixture.history(&orders(0)).await.partition;
    let completes = CleaningPass { checked_to: Offset(4), ..CleaningPass::default() };
    let checked =
        Change::Rewrite(Arc::new(Rewrite { completes: Some(completes), ..Rewrite::default() }));
    partition
        .commit(
            &mut partition.load().await.unwrap().unwrap(),
            &[Change::SetCompactionScope(CompactionScope::Everything), checked],
        )
        .await
        .unwrap();
    let problems = fixture.once(&replica, replica.sidecar_settings()).await.problems();
    assert!(problems.contains("records below offset 2 may belong to deleted keys"), "{problems}");
    let history = fixture.history(&orders(0)).await;
    assert!(!history.manifest.unreconciled && keys_in(&history).await == ["a", "kept"]);
}

#[tokio::test(start_paused = true)]
async fn a_cleaned_pin_below_the_brokers_start_is_archived_and_not_mirrored_for_ever() {
    let fixture = Fixture::new();
    let mut replica = ModelReplica::new();
    replica.segment(&[keyed(0, 0, "a=1"), keyed(0, 1, "a=2")]);
    replica.clean(1, |batch| batch.header.base_offset == Offset(1));
    let settings = Settings {
        policies: Rules::always(compacting(Duration::MAX)),
        ..replica.sidecar_settings()
    };
    let sidecar = fixture.start_with(&replica, settings);
    sidecar.outage();
    run_for(&[&replica], 10).await;
    expire(&mut replica);
    replica.segment(&[keyed(0, 2, "b=1")]);
    sidecar.clear_faults();
    fixture.await_archived(&[&replica], 3).await;
    assert_eq!(keys_in(&fixture.history(&orders(0)).await).await, ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn a_sidecar_without_shred_by_refuses_the_topic_and_another_carries_on() {
    let fixture = Fixture::new();
    let mut replicas = [(); 3].map(|()| ModelReplica::new());
    let log = [keyed(0, 0, "ada=secret"), keyed(0, 1, "bob=secret")];
    replicas.iter_mut().for_each(|replica| replica.segment(&log[..1]));
    let writer = fixture.start_with(&replicas[0], shredding(&replicas[0]));
    fixture.await_archived(&[&replicas[0]], 1).await;
    drop(writer);

    replicas.iter_mut().for_each(|replica| replica.segment(&log[1..]));
    let _without_rule = fixture.start(&replicas[1]);
    run_for(&[&replicas[1]], 60).await;
    assert_eq!(fixture.manifest().await.next_offset, Offset(1));
    let _with_rule = fixture.start_with(&replicas[2], shredding(&replicas[2]));
    fixture.await_archived(&[&replicas[1], &replicas[2]], 2).await;
    assert_eq!(fixture.stored().await, log);

    replicas[1].recreate(topic_id(2));
    replicas[1].segment(&log);
    run_for(&[&replicas[1]], 60).await;
    assert!(!fixture.bucket.holds(b"secret") && !fixture.bucket.holds(b"ada"));
}

#[tokio::test(start_paused = true)]
async fn shredding_is_refused_on_a_clear_archive_and_under_another_key_store() {
    let mut replica = with_segments(&[0, 10]);
    replica.checkpoint();
    replica.set_running(false);
    let fixture = Fixture::new();
    fixture.once(&replica, replica.sidecar_settings()).await;
    assert!(
        fixture.once(&replica, shredding(&replica)).await.problems().contains("archived in clear")
    );

    replica.recreate(topic_id(2));
    let log = [keyed(0, 0, "ada=1 bob=1")];
    replica.segment(&log);
    replica.checkpoint();
    fixture.once(&replica, shredding(&replica)).await;
    assert_eq!(consumer::stored(&fixture.history(&replica.id).await).await, log);
    fixture.key_store.contents().objects.clear();
    assert!(
        fixture
            .once(&replica, shredding(&replica))
            .await
            .problems()
            .contains("correct shred.key_store")
    );
}

#[tokio::test(start_paused = true)]
async fn the_first_copy_of_a_cleaned_log_is_trusted_unless_the_cleaner_ran_meanwhile() {
    for cleaner_runs in [false, true] {
        let fixture = Fixture::new();
        let mut replica = ModelReplica::new();
        replica.segment(&[keyed(0, 0, "a=1"), keyed(0, 1, "b=1")]);
        // Offset 3 was cleaned away before any sidecar saw it.
        let second = [keyed(0, 2, "c=1"), keyed(0, 4, "a"), keyed(0, 5, "d=1")];
        if !cleaner_runs {
            replica.segment(&second);
        }
        let _sidecar = fixture.start(&replica);
        if cleaner_runs {
            fixture.await_archived(&[&replica], 2).await;
            replica.clean(1, |batch| batch.header.base_offset == Offset(1));
            replica.segment(&[second[0].clone(), second[2].clone()]);
        }
        fixture.await_archived(&[&replica], 6).await;
        assert_eq!(fixture.manifest().await.may_lack_tombstones(), cleaner_runs);
    }
}

#[tokio::test(start_paused = true)]
async fn by_default_a_missed_tombstone_is_put_right_unless_older_history_is_at_stake() {
    let fixture = Fixture::new();
    let mut replica = ModelReplica::new();
    replica.set_running(false);
    replica.segment(&[keyed(0, 0, "old=1"), keyed(0, 1, "ada=1")]);
    replica.clean(1, |_| true);
    replica.purge();
    replica.checkpoint();
    fixture.once(&replica, replica.sidecar_settings()).await;
    replica.segment(&[keyed(0, 2, "ada"), keyed(0, 3, "cy=1")]);
    replica.clean(2, |batch| [0, 3].contains(&batch.header.base_offset.0));
    replica.purge();
    replica.checkpoint();
    assert_eq!(fixture.once(&replica, replica.sidecar_settings()).await.problems(), "");
    let history = fixture.history(&orders(0)).await;
    assert!(
        history.manifest.unaccepted_missed_tombstones_below().is_none()
            && keys_in(&history).await == ["cy", "old"]
    );
}

#[tokio::test(start_paused = true)]
async fn only_what_is_archived_while_the_metadata_log_says_compact_is_followed() {
    let fixture = Fixture::new();
    let mut replica = ModelReplica::new();
    let log_dir = replica.dir().with_file_name(names::METADATA_LOG);
    let _sidecar = fixture.start(&replica);
    let mut metadata = Vec::new();
    let steps =
        [("compact", Some(0)), ("compact", Some(0)), ("delete", None), ("compact", Some(30))];
    for (nth, (policy, follows_from)) in (0..).zip(steps) {
        metadata.extend(crate::testing::batches::cleanup_policy(nth, Some(policy)).bytes);
        let file = log_dir.join(names::segment_file(Offset::ZERO, "log"));
        replica.disk.files().write(&file, &metadata);
        replica.segment(&tens(nth * 10..nth * 10 + 10, 0));
        fixture.await_archived(&[&replica], nth * 10 + 10).await;
        assert_eq!(fixture.manifest().await.broker_cleaning.map(|it| it.from.0), follows_from);
    }
}

#[tokio::test(start_paused = true)]
async fn a_saved_policy_overrules_the_cleaners_checkpoint_until_the_cleaner_runs_again() {
    use crate::archive::cluster_metadata::{SavedConfigs, SavedTopic, Topics};
    let fixture = Fixture::new();
    let archive = fixture.bucket.archive();
    let save = async |policy: &str| {
        let inherited = [("cleanup.policy".to_owned(), policy.to_owned())].into();
        let configs = Some(SavedConfigs { own: Default::default(), inherited });
        let topic = SavedTopic {
            topic_id: Some(topic_id(1)),
            partitions: 1,
            replication_factor: 1,
            configs,
        };
        let newest = archive.newest_cluster_metadata::<Topics>().await.unwrap();
        archive
            .save_cluster_metadata(newest, "id", [(orders(0).topic, topic)].into())
            .await
            .unwrap();
        tokio::time::sleep(Duration::from_secs(61)).await;
    };
    let mut replica = ModelReplica::new();
    let _sidecar = fixture.start(&replica);
    // The last step has compaction switched on again, after the maintainer has stopped.
    let steps = [
        ("compact", false, Some(0)),
        ("compact", true, Some(0)),
        ("delete", false, None),
        ("delete", false, None),
        ("delete", true, Some(40)),
    ];
    for (nth, (policy, cleans, follows_from)) in (0..).zip(steps) {
        save(policy).await;
        if cleans {
            replica.clean(replica.segments.len() - 1, |_| true);
        }
        replica.segment(&tens(nth * 10..nth * 10 + 10, 0));
        fixture.await_archived(&[&replica], nth * 10 + 10).await;
        assert_eq!(
            fixture.manifest().await.broker_cleaning.map(|it| it.from.0),
            follows_from,
            "{nth}"
        );
    }
}

//! Which history a replica's records belong to: after a lost manifest, a lost disk or an upgrade.

use futures::FutureExt;

use super::*;
use crate::archive::{Topic, UploadSettings, Uploads};
use crate::format::TopicId;
use crate::maintain::{Repair, remove};
use crate::testing::batches::keyed;
use crate::testing::proxy::TestProxy;
use crate::testing::upstream::{ModelBroker, ModelBrokerLog};

impl Fixture {
    /// The histories that the partition has set aside, oldest first.
    async fn earlier(&self) -> Vec<History> {
        let mut histories = Vec::new();
        for divergence in &self.manifest().await.divergences {
            let topic = self.bucket.archive().topic(&divergence.public_name(&orders(0))).await;
            let id = topic.unwrap().unwrap().archived_ids().next().unwrap();
            histories.push(self.history(&id).await);
        }
        histories
    }

    async fn trim(&self, before: i64) {
        let partition = self.bucket.archive().partition(orders(0));
        partition
            .amend(vec![Change::Trim { before: Offset(before) }], Offset(before))
            .await
            .unwrap();
    }

    async fn topics(&self) -> Vec<Topic> {
        self.bucket.archive().topics().await.unwrap().found
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_manifest_stops_uploads_but_not_pins_until_it_is_repaired() {
    for restarts in [false, true] {
        let fixture = Fixture::new();
        let mut replica = with_segments(&[0, 100]);
        let mut sidecar = fixture.start(&replica);
        fixture.await_archived(&[&replica], 100).await;
        run_for(&[&replica], 2).await;
        expire(&mut replica);
        fixture.bucket.contents().objects.retain(|key, _| !key.ends_with("manifest.json"));
        if restarts {
            drop(sidecar);
            sidecar = fixture.start(&replica);
        }
        let before = fixture.bucket.keys("");
        replica.segment(&tens(100..200, 0));
        run_for(&[&replica], 30).await;
        expire(&mut replica);
        run_for(&[&replica], 30).await;
        assert_eq!(fixture.bucket.keys(""), before);
        let failure = sidecar.offloader.replicas().remove(0).failure.unwrap();
        assert!(failure.to_string().contains("frostline repair"), "{failure}");

        let archive = fixture.bucket.archive();
        let uploads = Uploads::open(
            archive.clone(),
            &UploadSettings::default(),
            replica.disk.clone(),
            "/repair".into(),
        );
        let repair = Repair { archive: archive.clone(), uploads: uploads.unwrap(), deep: true };
        let topic = fixture.topics().await.remove(0);
        repair
            .partition(&topic, &archive.partition(orders(0)), &mut Vec::new(), &|_, _| {})
            .await
            .unwrap();
        fixture.await_archived(&[&replica], 200).await;
        assert_eq!(fixture.stored().await, tens(0..200, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_partition_that_begins_again_keeps_both_histories() {
    // The new log may have moved on before a sidecar sees it, and the old may be trimmed to its end.
    for (trimmed_to, new_start) in [(0, 0), (50, 0), (50, 20), (100, 0), (100, 20)] {
        let fixture = Fixture::new();
        let old = with_segments(&[0, 40, 100]);
        let sidecar = fixture.start(&old);
        fixture.await_archived(&[&old], 100).await;
        drop(sidecar);
        fixture.trim(trimmed_to).await;

        let mut new = ModelReplica::new();
        new.restart_at(Offset(new_start));
        new.segment(&tens(new_start..30, 2));
        let sidecar = fixture.start(&new);
        fixture.await_archived(&[&new], 30).await;
        assert_eq!(fixture.stored().await, tens(new_start..30, 2));
        let earlier = fixture.earlier().await;
        assert_eq!(earlier.len(), usize::from(trimmed_to < 100));
        for history in &earlier {
            assert_eq!(consumer::stored(history).await, tens(trimmed_to..100, 0));
            assert!(sidecar.problems().contains("has begun again"));
        }

        // The old replica cannot undo the restart, and a trim of the new history leaves the earlier
        // history alone.
        let _stale = fixture.start(&old);
        new.segment(&tens(30..200, 2));
        fixture.await_archived(&[&old, &new], 200).await;
        fixture.trim(150).await;
        assert_eq!(
            (fixture.stored().await, fixture.earlier().await.len()),
            (tens(150..200, 2), earlier.len())
        );
        for history in earlier {
            remove(&history.partition).await.unwrap();
            assert_eq!(
                (fixture.stored().await, fixture.earlier().await.len()),
                (tens(150..200, 2), 0)
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_empty_follower_or_a_leader_without_commits_never_begins_a_partition_again() {
    let fixture = Fixture::new();
    let old = with_segments(&[0, 100]);
    let _sidecar = fixture.start(&old);
    fixture.await_archived(&[&old], 100).await;
    let mut new = ModelReplica::new();
    let _other = fixture.start(&new);
    run_for(&[&old, &new], 30).await;
    new.append(&tens(0..10, 2));
    run_for(&[&old, &new], 30).await;
    assert_eq!((fixture.stored().await, fixture.earlier().await.len()), (tens(0..100, 0), 0));
}

#[tokio::test(start_paused = true)]
async fn a_trim_past_the_end_is_not_undone_by_a_clean_election() {
    let fixture = Fixture::new();
    let mut replica = with_segments(&[0, 100]);
    let _sidecar = fixture.start(&replica);
    fixture.await_archived(&[&replica], 100).await;
    fixture.trim(150).await;
    replica.segment(&tens(100..200, 1));
    fixture.await_archived(&[&replica], 200).await;
    assert_eq!(fixture.stored().await, tens(150..200, 1));
}

#[tokio::test(start_paused = true)]
async fn what_an_unclean_election_set_aside_is_read_without_its_unfinished_transactions() {
    let fixture = Fixture::new();
    let mut replica = ModelReplica::new();
    replica.segment(&[plain(0..10, 0), transactional(1, 10..12), transactional(2, 12..14)]);
    replica.segment(&[marker(1, 14, MarkerType::Commit), plain(15..20, 0)]);
    let _sidecar = fixture.start(&replica);
    fixture.await_archived(&[&replica], 20).await;
    replica.truncate(Offset(10));
    replica.segment(&[plain(10..13, 1)]);
    fixture.await_archived(&[&replica], 13).await;
    let committed = async |from| {
        consumer::offsets(&fixture.earlier().await[0], from, Isolation::ReadCommitted).await
    };
    assert_eq!(fixture.earlier().await[0].manifest.offsets(), Offset(10)..Offset(20));
    assert_eq!(committed(10).await, [10, 11, 15, 16, 17, 18, 19]);
    fixture.trim(12).await;
    assert_eq!(fixture.earlier().await[0].manifest.start_offset, Offset(12));
}

fn without_id(mut replica: ModelReplica) -> ModelReplica {
    replica.disk.files().remove(&replica.dir().join(names::PARTITION_METADATA)).unwrap();
    replica.id.topic_id = TopicId::stand_in(&replica.id.topic);
    replica
}

fn give_id(replica: &ModelReplica) {
    let text = crate::format::checkpoint::write_topic_id(topic_id(1));
    let mut files = replica.disk.files();
    files.clock = crate::base::Timestamp(5);
    files.write(&replica.dir().join(names::PARTITION_METADATA), text.as_bytes());
}

async fn await_archived_without_id(
    fixture: &Fixture,
    replica: &ModelReplica,
    next_offset: i64,
) -> History {
    let id = PartitionId { topic_id: TopicId::stand_in(&replica.id.topic), ..orders(0) };
    until("it is archived", async || {
        replica.checkpoint();
        fixture.history(&id).await.manifest.next_offset == Offset(next_offset)
    })
    .await;
    fixture.history(&id).await
}

#[tokio::test(start_paused = true)]
async fn an_archive_continues_when_an_upgrade_gives_its_topic_an_id() {
    for (sidecar_restarts, shares_records) in [(false, true), (true, true), (true, false)] {
        let fixture = Fixture::new();
        let mut replica = without_id(with_segments(&[0, 50, 100]));
        let mut sidecar = Some(fixture.start(&replica));
        await_archived_without_id(&fixture, &replica, 100).await;
        sidecar.take_if(|_| sidecar_restarts);
        replica.delete_before(Offset(if shares_records { 50 } else { 100 }));
        replica.purge();
        give_id(&replica);
        replica.segment(&tens(100..120, 1));

        let broker = ModelBroker::new();
        let written = [tens(0..100, 0), tens(100..120, 1)].concat();
        *broker.log() = ModelBrokerLog {
            served: Vec::new(),
            id: orders(0),
            start: Offset(100),
            high_watermark: Offset(120),
            batches: tens(100..120, 1),
            written: written.clone(),
            policy: Some("delete"),
        };
        let fetch = async || {
            TestProxy::new(&broker, fixture.bucket.archive()).consumer().fetch(Offset(0)).await
        };
        assert_eq!(fetch().await.unwrap_err(), kafka_protocol::ResponseError::KafkaStorageError);

        let _sidecar = sidecar.unwrap_or_else(|| fixture.start(&replica));
        assert_eq!(
            consumer::stored(&await_archived_without_id(&fixture, &replica, 120).await).await,
            written
        );
        assert_eq!(fixture.topics().await.len(), 1);
        assert_eq!(fetch().await.unwrap().batches().unwrap(), tens(0..50, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_directory_that_loses_its_id_is_no_new_topic_and_revives_nothing() {
    for (broker_runs, sidecar_restarts) in [(false, false), (true, false), (true, true)] {
        let fixture = Fixture::new();
        let replica = with_segments(&[0, 50, 100]);
        let mut sidecar = Some(fixture.start(&replica));
        fixture.await_archived(&[&replica], 100).await;
        fixture.trim(50).await;
        sidecar.take_if(|_| sidecar_restarts);
        replica.set_running(broker_runs);
        let mut replica = without_id(replica);
        let _sidecar = sidecar.unwrap_or_else(|| fixture.start(&replica));
        run_for(&[&replica], 30).await;
        assert_eq!(fixture.topics().await.len(), 1);

        replica.set_running(true);
        replica.segment(&tens(100..120, 0));
        fixture.await_archived(&[&replica], 120).await;
        give_id(&replica);
        replica.segment(&tens(120..140, 0));
        fixture.await_archived(&[&replica], 140).await;
        assert_eq!((fixture.topics().await.len(), fixture.stored().await), (1, tens(50..140, 0)));
    }
}

#[tokio::test(start_paused = true)]
async fn another_topic_of_the_name_is_not_taken_for_the_one_without_an_id() {
    let other = || {
        let mut replica = ModelReplica::new();
        replica.segment(&[keyed(0, 0, &["a=1"; 7].join(" ")), keyed(0, 7, &["b=1"; 23].join(" "))]);
        replica
    };
    for has_id in [true, false] {
        let fixture = Fixture::new();
        let old = without_id(with_segments(&[0, 100]));
        let sidecar = fixture.start(&old);
        await_archived_without_id(&fixture, &old, 100).await;
        drop(sidecar);
        let new = without_id(other());
        if has_id {
            give_id(&new);
        }
        let _sidecar = fixture.start(&new);
        let current = match has_id {
            true => fixture.await_archived(&[&new], 30).then(|()| fixture.manifest()).await,
            false => await_archived_without_id(&fixture, &new, 30).await.manifest,
        };
        assert_eq!(current.offsets(), Offset(0)..Offset(30));
        assert_eq!(fixture.topics().await.len() + current.divergences.len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_replaced_disk_shows_in_the_first_file_though_the_log_start_has_passed_the_archive() {
    for (batches, log_start) in
        [(tens(0..50, 2), 30), (tens(0..50, 2), 10), (vec![plain(0..50, 2)], 30)]
    {
        let fixture = Fixture::new();
        let old = with_segments(&[0, 20]);
        let sidecar = fixture.start(&old);
        fixture.await_archived(&[&old], 20).await;
        drop(sidecar);
        let mut new = ModelReplica::new();
        new.segment(&batches);
        new.delete_records(Offset(log_start));
        let _sidecar = fixture.start(&new);
        fixture.await_archived(&[&new], 50).await;
        let manifest = fixture.manifest().await;
        assert_eq!((manifest.start_offset.0, manifest.gaps.len()), (log_start, 0));
        assert_eq!(consumer::stored(&fixture.earlier().await[0]).await, tens(0..20, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_replica_that_learns_its_log_start_late_revives_nothing() {
    let fixture = Fixture::new();
    let mut replica = ModelReplica::new();
    replica.append(&[plain(0..50, 0)]);
    let _sidecar = fixture.start(&replica);
    until("the manifest", async || fixture.manifest().await.revision > 0).await;
    replica.delete_records(Offset(30));
    replica.segment(&tens(50..60, 0));
    fixture.await_archived(&[&replica], 60).await;
    assert_eq!(fixture.manifest().await.start_offset, Offset(30));
}

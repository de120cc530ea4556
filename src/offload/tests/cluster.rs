//! One offloader that reads a model cluster over the protocol.

use kafka_protocol::messages::ApiKey;

use super::*;
use crate::client::{Leader, NodeId};
use crate::format::LeaderEpoch;
use crate::testing::batches::keyed;
use crate::testing::cluster::ModelCluster;
use crate::testing::upstream::ModelBroker;

pub fn cluster_with(batches: &[Batch]) -> ModelCluster {
    let cluster = ModelCluster::new(ModelBroker::new());
    cluster.broker.log().append(batches);
    cluster
}

/// A cluster with `cleanup.policy=compact`, whose fetches bring one batch each.
fn compacting(batches: &[Batch], delete_retention_ms: &'static str) -> ModelCluster {
    let cluster = cluster_with(batches);
    cluster.state().max_fetch_bytes = 1;
    cluster.state().configs =
        [("cleanup.policy", "compact"), ("delete.retention.ms", delete_retention_ms)].into();
    cluster
}

fn clean(cluster: &ModelCluster, removed: &[i64]) {
    cluster.broker.log().batches.retain(|it| !removed.contains(&it.header.base_offset.0));
}

fn elect(cluster: &ModelCluster, node: i32, epochs: &[(i32, i64)]) {
    let state = &mut *cluster.state();
    state.leader = Leader { node: NodeId(node), epoch: LeaderEpoch(epochs.last().unwrap().0) };
    state.epochs = epochs.iter().map(|&(epoch, start)| (epoch, Offset(start))).collect();
}

fn with_source(cluster: &ModelCluster, change: impl FnOnce(&mut ClusterSource)) -> Settings {
    let mut settings = cluster.offload_settings();
    change(settings.cluster.as_mut().unwrap());
    settings
}

pub fn fetched_bytes(cluster: &ModelCluster) -> u64 {
    cluster.state().fetches.iter().map(|it| it.bytes as u64).sum()
}

fn brokers_fetched_from(cluster: &ModelCluster) -> Vec<i32> {
    let mut nodes = Vec::from_iter(cluster.state().fetches.drain(..).map(|it| it.node.0));
    nodes.dedup();
    nodes
}

impl Fixture {
    pub fn fetch_with(&self, settings: Settings) -> Sidecar {
        self.start_with(&ModelReplica::new(), settings)
    }

    async fn keys_in_table(&self) -> Vec<String> {
        let mut keys = BTreeSet::new();
        for record in
            self.stored().await.iter().flat_map(|it| it.records().unwrap()).map(Result::unwrap)
        {
            let key = String::from_utf8(record.key.unwrap().to_vec()).unwrap();
            if record.value.is_some() {
                keys.insert(key)
            } else {
                keys.remove(&key)
            };
        }
        keys.into_iter().collect()
    }
}

#[tokio::test(start_paused = true)]
async fn records_are_fetched_only_when_due_and_an_idle_partition_costs_the_store_nothing() {
    let fixture = Fixture::new();
    let cluster = cluster_with(&[]);
    let replica = ModelReplica::new();
    let offloader = fixture.start_with(&replica, cluster.offload_settings());
    run_for(&[], 5).await;
    cluster.broker.log().append(&tens(0..20, 0));
    cluster.broker.log().high_watermark = Offset(10);
    run_for(&[], 18).await;
    assert_eq!(fetched_bytes(&cluster), size(&tens(0..10, 0)), "one batch, to learn its size");
    assert_eq!(offloader.backlog(), size(&tens(0..10, 0)));
    assert_eq!(fixture.manifest().await.next_offset.0, 0);
    run_for(&[], 4).await;
    assert_eq!(fixture.stored().await, tens(0..10, 0), "only up to the high watermark");

    cluster.state().max_fetch_bytes = 300;
    cluster.broker.log().append(&tens(20..500, 0));
    run_for(&[], 5).await;
    let manifest = fixture.manifest().await;
    let sizes = Vec::from_iter(manifest.entries[1..].iter().map(|it| it.extent().bytes));
    assert!(sizes.len() > 3 && sizes.iter().all(|it| (1000..1300).contains(it)), "{sizes:?}");
    assert!(offloader.backlog() < 1000);
    fixture.await_archived(&[], 500).await;
    assert_eq!(fixture.stored().await, tens(0..500, 0));
    assert_eq!(fetched_bytes(&cluster), size(&tens(0..500, 0)) + size(&tens(0..10, 0)));

    run_for(&[], 30).await;
    fixture.bucket.take_calls();
    cluster.state().fetches.clear();
    elect(&cluster, 1, &[(0, 0), (1, 500)]);
    run_for(&[], 300).await;
    assert_eq!((fixture.bucket.take_calls().len(), cluster.state().fetches.len()), (0, 0));
    assert!(replica.disk.files().paths("/frostline", "").is_empty());
}

#[tokio::test(start_paused = true)]
async fn restarts_do_not_put_an_upload_off() {
    let fixture = Fixture::new();
    let cluster = cluster_with(&[]);
    for end in [10, 20] {
        cluster.broker.log().append(&tens(end - 10..end, 0));
        for _ in 0..4 {
            let _offloader = fixture.fetch_with(cluster.offload_settings());
            run_for(&[], 10).await;
        }
        assert_eq!(fixture.manifest().await.next_offset.0, end);
    }
}

#[tokio::test(start_paused = true)]
async fn what_the_brokers_delete_first_is_a_gap_even_inside_a_batch() {
    let fixture = Fixture::new();
    let cluster = cluster_with(&tens(0..30, 0));
    cluster.broker.log().delete_before(5);
    let offloader = fixture.fetch_with(cluster.offload_settings());
    fixture.await_archived(&[], 30).await;
    offloader.outage();
    cluster.broker.log().append(&[plain(30..40, 0), plain(40..50, 1)]);
    elect(&cluster, 1, &[(0, 5), (1, 40)]);
    run_for(&[], 30).await;
    cluster.broker.log().delete_before(43);
    offloader.clear_faults();
    fixture.await_archived(&[], 50).await;
    assert_eq!(
        (fixture.manifest().await.start_offset.0, fixture.gaps().await),
        (5, vec![(30, 43)])
    );
    let bases = Vec::from_iter(fixture.stored().await.iter().map(|it| it.header.base_offset.0));
    assert_eq!(bases, [5, 10, 20, 43]);
}

#[tokio::test(start_paused = true)]
async fn an_unclean_election_sets_records_aside_and_a_stale_follower_is_not_believed() {
    let fixture = Fixture::new();
    let cluster = cluster_with(&tens(0..30, 0));
    let _offloader = fixture.fetch_with(with_source(&cluster, |it| it.rack = Some("2".into())));
    fixture.await_archived(&[], 30).await;
    assert_eq!(brokers_fetched_from(&cluster), [2]);

    let mut stale = cluster.broker.log().clone();
    stale.append(&tens(30..50, 0));
    cluster.state().followers.insert(NodeId(2), stale);
    let new_log = [tens(0..10, 0), tens(10..50, 3)].concat();
    *cluster.broker.log() = cluster_with(&new_log).broker.log().clone();
    elect(&cluster, 1, &[(0, 0), (3, 10)]);
    fixture.await_archived(&[], 50).await;
    assert_eq!(fixture.stored().await, new_log);
    assert_eq!(fixture.manifest().await.divergences[0].offsets.start.0, 10);
    assert_eq!(brokers_fetched_from(&cluster), [2, 1]);

    cluster.state().followers.clear();
    run_for(&[], 60).await;
    cluster.broker.log().append(&tens(50..60, 3));
    fixture.await_archived(&[], 60).await;
    assert_eq!(brokers_fetched_from(&cluster), [2], "its rack again");
}

#[tokio::test(start_paused = true)]
async fn damage_is_fetched_from_another_replica_or_else_becomes_a_gap_of_its_own_offsets() {
    for sound_followers in [vec![2], vec![]] {
        let fixture = Fixture::new();
        let cluster = cluster_with(&tens(0..30, 0));
        let sound = cluster.broker.log().clone();
        cluster.state().followers =
            sound_followers.iter().map(|&it| (NodeId(it), sound.clone())).collect();
        let mut bytes = sound.batches[1].bytes.to_vec();
        *bytes.last_mut().unwrap() ^= 1;
        cluster.broker.log().batches[1].bytes = bytes.into();
        let offloader = fixture.fetch_with(cluster.offload_settings());
        fixture.await_archived(&[], 30).await;
        if !sound_followers.is_empty() {
            assert_eq!(fixture.stored().await, tens(0..30, 0));
            continue;
        }
        assert_eq!(fixture.gaps().await, [(10, 20)]);
        assert_eq!(fixture.manifest().await.gaps[0].cause, GapCause::DamagedOnBroker);
        assert!(offloader.problems().contains("orders-0 on broker 0"), "{}", offloader.problems());
        cluster.state().fetches.clear();
        for end in (40..80).step_by(10) {
            cluster.broker.log().append(&tens(end - 10..end, 0));
            run_for(&[], 1).await;
        }
        assert_eq!(fetched_bytes(&cluster), 0, "the damage is not fetched at each poll");
    }
}

#[tokio::test(start_paused = true)]
async fn fetches_keep_to_the_brokers_quota_and_to_the_rate_limit() {
    let fixture = Fixture::new();
    let cluster = cluster_with(&tens(0..300, 0));
    cluster.state().throttles = vec![7000, 5000];
    let settings = with_source(&cluster, |it| it.fetch_bytes_per_second = Some(400));
    fixture.once(&ModelReplica::new(), settings).await;
    assert_eq!(fixture.stored().await, tens(0..300, 0));
    let fetches = cluster.state().fetches.clone();
    let seconds = |from: usize, to: usize| (fetches[to].at - fetches[from].at).as_secs_f64();
    assert!(seconds(0, 1) >= 5.0 && seconds(1, 2) >= 7.0);
    let rate = (fetched_bytes(&cluster) - 800) as f64 / seconds(2, fetches.len() - 1);
    assert!((200.0..=400.0).contains(&rate), "{rate}");
}

#[tokio::test(start_paused = true)]
async fn a_new_topic_of_the_same_name_is_never_taken_for_the_old() {
    let fixture = Fixture::new();
    let cluster = cluster_with(&tens(0..10, 0));
    let settings =
        Settings { rescan_interval: Duration::from_secs(60), ..cluster.offload_settings() };
    let _offloader = fixture.fetch_with(settings);
    fixture.await_archived(&[], 10).await;
    let new_id = PartitionId { topic_id: topic_id(2), ..orders(0) };
    cluster.broker.log().id = new_id.clone();
    cluster.broker.log().append(&tens(10..40, 0));
    cluster.broker.log().delete_before(20);
    until("the new topic is archived", async || {
        fixture.history(&new_id).await.manifest.next_offset.0 == 40
    })
    .await;
    assert_eq!((fixture.manifest().await.next_offset.0, fixture.gaps().await), (10, vec![]));
    assert_eq!(fixture.bucket.archive().topic("orders").await.unwrap().unwrap().id, topic_id(2));
}

#[tokio::test(start_paused = true)]
async fn holes_that_are_too_new_to_hide_a_tombstone_need_no_mirror() {
    let fixture = Fixture::new();
    let cluster = compacting(&[keyed(0, 0, "a=1"), keyed(0, 1, "b=1")], "600000");
    let _offloader = fixture.fetch_with(cluster.offload_settings());
    fixture.await_archived(&[], 2).await;
    run_for(&[], 3600).await;
    cluster.broker.log().append(&[keyed(0, 2, "a=2"), keyed(0, 3, "a"), keyed(0, 4, "c=1")]);
    clean(&cluster, &[0, 2]);
    fixture.await_archived(&[], 5).await;
    run_for(&[], 5).await;
    let manifest = fixture.manifest().await;
    assert_eq!((manifest.generation, manifest.may_lack_tombstones()), (0, false));
    assert_eq!(manifest.broker_cleaning.unwrap().to.0, 3, "as far as the holes show");
    assert_eq!(fixture.keys_in_table().await, ["b", "c"]);
}

#[tokio::test(start_paused = true)]
async fn a_tombstone_that_went_during_an_outage_leaves_no_value_behind() {
    let fixture = Fixture::new();
    let cluster = compacting(&[keyed(0, 0, "a=1"), keyed(0, 1, "b=1")], "600000");
    let offloader = fixture.fetch_with(cluster.offload_settings());
    fixture.await_archived(&[], 2).await;
    offloader.outage();
    cluster.broker.log().append(&[keyed(0, 2, "a"), keyed(0, 3, "c=1")]);
    run_for(&[], 601).await;
    clean(&cluster, &[0, 2]);
    offloader.clear_faults();
    fixture.await_archived(&[], 4).await;
    assert_eq!(fixture.keys_in_table().await, ["b", "c"]);
    assert!(!fixture.manifest().await.may_lack_tombstones());
}

#[tokio::test(start_paused = true)]
async fn a_cleaner_that_overtakes_a_read_at_any_fetch_leaves_no_value_behind() {
    for overtaken_at in 1..12 {
        let fixture = Fixture::new();
        let log =
            ["x=1", "a=1", "b=1", "a", "x=2"].iter().zip(0..).map(|(it, at)| keyed(0, at, it));
        let cluster = compacting(&Vec::from_iter(log), "1000");
        clean(&cluster, &[0]);
        let mut fetches = 0;
        cluster.state().hook = Some(Box::new(move |api, _, log| {
            fetches += i32::from(api == ApiKey::Fetch);
            log.batches
                .retain(|it| fetches <= overtaken_at || ![1, 3].contains(&it.header.base_offset.0));
            // The two passes of a cleaner are `delete.retention.ms` apart.
            Some(Duration::from_millis(if api == ApiKey::Fetch { 1000 } else { 0 }))
        }));
        let _offloader = fixture.fetch_with(cluster.offload_settings());
        fixture.await_archived(&[], 5).await;
        assert_eq!(fixture.keys_in_table().await, ["b", "x"], "at fetch {overtaken_at}");
        assert!(!fixture.manifest().await.may_lack_tombstones());
    }
}

#[tokio::test(start_paused = true)]
async fn status_names_a_short_retention_and_a_silent_cluster_until_they_end() {
    let fixture = Fixture::new();
    let cluster = cluster_with(&tens(0..10, 0));
    cluster.state().configs.insert("retention.ms", "3600000");
    let running = fixture.fetch_with(cluster.offload_settings());
    let problems = || {
        let own = running.offloader.replicas().into_iter().flat_map(|it| it.problems);
        Vec::from_iter(own.chain(running.offloader.warnings())).join("\n")
    };
    until("the retention shows", async || problems().contains("its retention.ms is 1h")).await;
    cluster.state().configs.remove("retention.ms");
    until("it is healthy", async || problems().is_empty()).await;
    cluster.state().hook = Some(Box::new(|_, _, _| None));
    until("the cluster is missed", async || problems().contains("cannot see the cluster")).await;
    cluster.state().hook = None;
    until("it is healthy again", async || problems().is_empty()).await;
}

use kafka_protocol::messages::ApiKey;

use super::*;
use crate::archive::GapCause;
use crate::archive::MasterKeys;
use crate::client::NodeId;
use crate::format::{LeaderEpoch, MarkerType};
use crate::testing::add;
use crate::testing::batches::{keyed, marker, plain, sized, transactional};
use crate::testing::cluster::ClusterState;
use crate::testing::sealing::{BY_KEY, seal};
use crate::testing::store::Bucket;
use crate::testing::topic_id;
use crate::testing::upstream::ModelBrokerLog;

/// The broker's log start after a round, and the hold or the failure that the round reported last.
async fn round_of(fixture: &Fixture, maintainer: &ClusterMaintainer) -> (i64, String) {
    let mut cause = String::new();
    let note = |report: EvictionReport| {
        let hold = report.hold.map(|hold| format!("{hold:?}"));
        cause = report.failure.map(|error| error.to_string()).or(hold).unwrap_or_default();
        Ok(())
    };
    let result = maintainer.evict(note).await;
    (fixture.cluster.broker.log().start.0, result.err().map_or(cause, |error| error.to_string()))
}

/// `cause` is part of the reason that no more went, or empty if nothing else was due.
async fn assert_evicts_to(fixture: &Fixture, start: i64, cause: &str) {
    let found = round_of(fixture, &fixture.maintainer()).await;
    let is_expected =
        found.0 == start && found.1.contains(cause) && found.1.is_empty() == cause.is_empty();
    assert!(is_expected, "{found:?} is not ({start}, {cause:?})");
}

#[tokio::test(start_paused = true)]
async fn nothing_goes_without_a_rule_or_in_a_dry_run_and_then_only_what_is_archived() {
    let mut fixture = Fixture::with_archived(3).await.keeping(Retention::default());
    assert_evicts_to(&fixture, 0, "").await;
    fixture = fixture.keeping(Retention { age: Some(HOUR), bytes: None });
    fixture.settings.dry_run = true;
    fixture.archive.bucket.take_calls();
    assert_evicts_to(&fixture, 0, "NotArchived(Offset(30))").await;
    assert!(
        fixture
            .archive
            .bucket
            .take_calls()
            .iter()
            .all(|call| ["get", "list"].contains(&call.operation))
    );
    fixture.settings.dry_run = false;
    assert_evicts_to(&fixture, 30, "NotArchived(Offset(30))").await;
    assert!(fixture.archive.history().await.manifest.has_evicted_records());
    assert_evicts_to(&Fixture::with_archived(0).await, 0, "NoArchive").await;
    assert_evicts_to(&Fixture::with_archived(5).await, 50, "").await;
}

#[tokio::test(start_paused = true)]
async fn a_record_goes_when_it_is_old_enough_even_if_it_is_dated_wrongly() {
    let fixture = Fixture::new(&[]);
    let minutes = [-90, -50, -10, 1_000_000, 0];
    let mut log =
        Vec::from_iter((0..).zip(minutes).map(|(offset, minutes)| fixture.dated(offset, minutes)));
    log.push(header(5..6).fill(&[record(5, -1, "undated")]).unwrap());
    fixture.cluster.broker.log().append(&log);
    fixture.archive.add(&log[..5]).await;
    for start in [1, 2, 2, 3] {
        assert_evicts_to(&fixture, start, "").await;
        advance(18 * MINUTE).await;
    }
    // Only the first eviction needed a commit.
    assert_eq!(fixture.archive.history().await.manifest.revision, 3);
    fixture.archive.add(&log[5..]).await;
    assert_evicts_to(&fixture, 5, "").await;
    advance(59 * MINUTE).await;
    assert_evicts_to(&fixture, 5, "").await;
    advance(2 * MINUTE).await;
    assert_evicts_to(&fixture, 6, "").await;
}

#[tokio::test(start_paused = true)]
async fn the_size_limit_is_never_undercut_and_counts_what_is_not_archived() {
    let log = Vec::from_iter((0..8).map(|offset| sized(offset, 600_000)));
    let len = log[0].bytes.len() as u64;
    for (limit, start, cause) in
        [(9 * len, 0, ""), (5 * len + 1, 2, ""), (3 * len, 5, ""), (len, 6, "NotArchived")]
    {
        let fixture = Fixture::new(&log).keeping(Retention { age: None, bytes: Some(limit) });
        fixture.archive.add(&log[..3]).await;
        fixture.archive.add(&log[3..6]).await;
        assert_evicts_to(&fixture, start, cause).await;
        assert_evicts_to(&fixture, start, cause).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_gap_holds_eviction_until_it_is_accepted_unless_kafka_may_have_sound_records_there() {
    for (is_tiered, cause, hold) in [
        (false, GapCause::Gone, "Gap"),
        (true, GapCause::Gone, "KafkaTieredStorage"),
        (false, GapCause::KafkaTieredStorage, "KafkaTieredStorage"),
        (false, GapCause::DamagedInBucket, "DamagedInBucket"),
    ] {
        let fixture = Fixture::with_archived(1).await;
        fixture
            .cluster
            .state()
            .configs
            .extend(is_tiered.then_some(("remote.storage.enable", "true")));
        fixture
            .commit(Change::Gap { offsets: Offset(10)..Offset(20), replica_epoch: None, cause })
            .await;
        fixture.archive.add(&tens(20..30, 0)).await;
        assert_evicts_to(&fixture, 10, hold).await;
        // Accepting past the archive's end covers only what the brokers lack too.
        fixture.commit(Change::AcceptGaps { before: Offset(50) }).await;
        match hold {
            "Gap" => assert_evicts_to(&fixture, 30, "NotArchived").await,
            _ => assert_evicts_to(&fixture, 10, hold).await,
        }
    }
}

#[tokio::test(start_paused = true)]
async fn offsets_before_the_archives_start_go_only_if_they_were_trimmed_and_are_old() {
    let fixture = Fixture::with_archived(0).await;
    fixture.archive.archive.partition(orders(0)).create(Offset(20), "test").await.unwrap();
    fixture.archive.add(&tens(20..30, 0)).await;
    assert_evicts_to(&fixture, 0, "NotArchived(Offset(0))").await;
    fixture.archive.trim(10).await;
    assert_evicts_to(&fixture, 10, "NotArchived(Offset(10))").await;

    // Removing a topic's archive does not take its recent records from the brokers.
    let fixture = Fixture::new(&[]);
    let log = [fixture.dated(0, -90), fixture.dated(1, -30)];
    fixture.cluster.broker.log().append(&log);
    fixture.archive.add(&log).await;
    fixture.commit(Change::Clear).await;
    assert_evicts_to(&fixture, 1, "").await;
}

#[tokio::test(start_paused = true)]
async fn a_transaction_stays_until_the_archive_has_its_marker() {
    let log = [plain(0..5, 0), transactional(7, 5..10), plain(10..20, 0)];
    let end = [marker(7, 20, MarkerType::Abort)];
    let fixture = Fixture::new(&log);
    fixture.archive.add(&log).await;
    assert_evicts_to(&fixture, 5, "OpenTransaction(Offset(5))").await;
    fixture.cluster.broker.log().append(&end);
    assert_evicts_to(&fixture, 5, "MarkerNotArchived(Offset(5))").await;
    fixture.archive.gap(20..21).await;
    assert_evicts_to(&fixture, 5, "Gap").await;
    fixture.archive.add(&end).await;
    assert_evicts_to(&fixture, 21, "").await;
}

#[tokio::test(start_paused = true)]
async fn a_lost_or_damaged_object_keeps_the_brokers_copy() {
    type Damage = fn(&mut Vec<u8>);
    let flip: Damage = |bytes| bytes[30] ^= 1;
    let cut: Damage = |bytes| bytes.truncate(bytes.len() - 1);
    let objects = [
        (Layout::FormatOne, ".log"),
        (Layout::FormatOne, ".indexes"),
        (Layout::Plain, ".log.zst"),
        (Layout::Compressed, ".log.zst"),
        (Layout::Encrypted, ".log.enc"),
        (Layout::Compressed, "manifest.json"),
        (Layout::Compressed, "topic.json"),
    ];
    for (layout, suffix) in objects {
        for damage in [Some(flip), Some(cut).filter(|_| !suffix.ends_with("json")), None] {
            let fixture = Fixture::with_archived_as(layout, 3).await;
            let maintainer = fixture.maintainer();
            // What an earlier look has cached proves nothing.
            let partition = maintainer.archive.partition(orders(0));
            for segment in
                partition.segments(&partition.manifest().await.unwrap().entries).await.unwrap()
            {
                partition.index(&segment).await.unwrap();
            }
            let bucket = &fixture.archive.bucket;
            let key = bucket.keys(suffix).pop().unwrap();
            match damage {
                Some(damage) => bucket.edit(&key, damage),
                None => drop(bucket.contents().objects.remove(&key)),
            }
            let (start, cause) = round_of(&fixture, &maintainer).await;
            assert!(start == 0 && cause.contains(&key), "{key}: {start}, {cause}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn sealed_records_are_evicted_only_while_their_keys_exist() {
    let log = [keyed(0, 0, "ana=1"), keyed(0, 1, "ana=2"), keyed(0, 2, "bo=1")];
    let fixture = Fixture::new(&log);
    advance(2 * HOUR).await;
    let key_bucket = Bucket::default();
    let keys_under = |master| {
        let system = fixture.archive.archive.system.clone();
        KeyStore::new(key_bucket.store(|_| Fault::None), system, MasterKeys::of(&[master]), MINUTE)
    };
    let archive = async |offset: i64| {
        let batch = &log[offset as usize..][..1];
        let (sealer, sealed) = seal(&keys_under(1), BY_KEY, batch).await.unwrap();
        sealer.finish().await.unwrap();
        let mut uploaded = fixture.archive.upload(&orders(0), &sealed, offset..offset + 1).await;
        uploaded.segment.sealed = true;
        fixture.commit(add(uploaded)).await;
    };
    let assert_stops_at = async |maintainer: &ClusterMaintainer, start, cause: &str| {
        let found = round_of(&fixture, maintainer).await;
        assert!(found.0 == start && found.1.contains(cause), "{found:?}");
    };
    let maintainer = fixture.maintainer().with_keys(Some(keys_under(1)));

    archive(0).await;
    assert_stops_at(&fixture.maintainer(), 0, "[shred]").await;
    assert_stops_at(&fixture.maintainer().with_keys(Some(keys_under(2))), 0, "master key").await;
    assert_stops_at(&maintainer, 1, "NotArchived").await;

    // The key that the last round used proves nothing now.
    archive(1).await;
    let backup = std::mem::take(&mut key_bucket.contents().objects);
    assert_stops_at(&maintainer, 1, "it does not exist").await;
    key_bucket.contents().objects = backup.clone();
    assert_stops_at(&maintainer, 2, "NotArchived").await;

    // A backup lacks the keys of later subjects.
    archive(2).await;
    let current = std::mem::replace(&mut key_bucket.contents().objects, backup);
    assert_stops_at(&maintainer, 2, "no key for subject").await;
    key_bucket.contents().objects = current;
    assert_eq!(round_of(&fixture, &maintainer).await, (3, String::new()));
}

#[tokio::test(start_paused = true)]
async fn each_byte_is_read_back_once_and_a_slow_backlog_goes_in_steps() {
    let log = Vec::from_iter((0..6).map(|offset| sized(offset, 600_000)));
    let len = log[0].bytes.len() as u64;
    for (read_back, chunks) in [(ReadBack::All, 6), (ReadBack::LastChunk, 3)] {
        let mut fixture = Fixture::new(&log);
        // There, the stored bytes are exactly the batches.
        fixture.archive = fixture.archive.storing(Layout::FormatOne);
        fixture.settings.read_back = read_back;
        for segment in log.chunks(2) {
            fixture.archive.add(segment).await;
        }
        advance(2 * HOUR).await;
        fixture.archive.bucket.take_calls();
        let slow = |call: &Call| match call.is_on_segment() {
            true => Fault::Delay(Duration::from_secs(6)),
            false => Fault::None,
        };
        assert_eq!(round_of(&fixture, &fixture.maintainer_with(slow)).await, (6, String::new()));
        let reads = fixture.archive.bucket.take_calls().into_iter().filter(|it| it.is_on_segment());
        assert_eq!(reads.map(|call| call.len).sum::<u64>(), chunks * len);
        assert_eq!(fixture.cluster.state().deletions, [Offset(4), Offset(6)]);
    }
}

type Event = fn(&mut ClusterState, &mut ModelBrokerLog);

const RECREATION: Event = |_, log| log.id.topic_id = topic_id(2);
const OTHER_CLUSTER: Event = |state, _| state.id = "another";
const COMPACTION: Event = |state, _| {
    state.configs.insert("cleanup.policy", "delete,compact");
};
/// The same broker leads again, with other records from offset 25 on.
const UNCLEAN_ELECTIONS: Event = |state, _| {
    state.leader.epoch = LeaderEpoch(2);
    state.epochs = vec![(0, Offset::ZERO), (2, Offset(25))];
};

/// Makes `event` happen just before request number `at`. Returns the requests so far.
fn happen_at(fixture: &Fixture, at: usize, event: Event) -> Arc<Mutex<Vec<ApiKey>>> {
    let requests = Arc::new(Mutex::new(Vec::new()));
    let seen = requests.clone();
    fixture.cluster.state().hook = Some(Box::new(move |api, state, log| {
        if lock(&seen).len() == at {
            event(state, log);
        }
        lock(&seen).push(api);
        Some(Duration::ZERO)
    }));
    requests
}

#[tokio::test(start_paused = true)]
async fn a_change_before_the_last_check_stops_the_request_and_a_later_one_is_reported() {
    let calm = Fixture::with_archived(3).await;
    let requests = happen_at(&calm, usize::MAX, RECREATION);
    assert_evicts_to(&calm, 30, "NotArchived").await;
    let requests = lock(&requests).clone();
    let request = requests.iter().position(|api| *api == ApiKey::DeleteRecords).unwrap();
    let last_configs = requests.iter().rposition(|api| *api == ApiKey::DescribeConfigs).unwrap();
    for (event, last_seen_at) in [
        (RECREATION, request - 1),
        (OTHER_CLUSTER, request - 1),
        (UNCLEAN_ELECTIONS, request - 1),
        (COMPACTION, last_configs),
    ] {
        for at in 0..=last_seen_at {
            let fixture = Fixture::with_archived(3).await;
            happen_at(&fixture, at, event);
            let (start, cause) = round_of(&fixture, &fixture.maintainer()).await;
            assert!(start == 0 && !cause.is_empty(), "request {at} of {requests:?}: {start}");
        }
    }
    for (event, cause) in [(RECREATION, "created again"), (UNCLEAN_ELECTIONS, "several elections")]
    {
        let fixture = Fixture::with_archived(3).await;
        happen_at(&fixture, request, event);
        assert_evicts_to(&fixture, 30, cause).await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_request_is_neither_sent_late_nor_repeated() {
    let fixture = Fixture::with_archived(3).await;
    let slow = |api| Duration::from_secs(if api == ApiKey::Metadata { 3 } else { 0 });
    fixture.cluster.state().hook = Some(Box::new(move |api, _, _| Some(slow(api))));
    assert_evicts_to(&fixture, 0, "took too long").await;

    let mut requests = 0;
    fixture.cluster.state().hook = Some(Box::new(move |api, _, _| {
        requests += u32::from(api == ApiKey::DeleteRecords);
        assert!(requests <= 1);
        (api != ApiKey::DeleteRecords).then_some(Duration::ZERO)
    }));
    assert_evicts_to(&fixture, 30, "closed the connection").await;
    assert!(fixture.cluster.state().hook.is_some(), "the hook has panicked");
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_has_moved_is_found_and_a_log_that_began_again_is_left_alone() {
    let fixture = Fixture::with_archived(3).await;
    happen_at(&fixture, 3, |state, _| {
        state.leader = crate::client::Leader { node: NodeId(2), epoch: LeaderEpoch(1) };
        state.epochs.push((1, Offset(50)));
    });
    assert_evicts_to(&fixture, 30, "NotArchived").await;

    // The only replica's disk was replaced. The old log's trim says nothing about the new records.
    for (trimmed_to, cause) in [(0, "Diverged"), (30, "Diverged"), (1000, "NoEpochs")] {
        let fixture = Fixture::with_archived(3).await;
        fixture.archive.trim(trimmed_to).await;
        fixture.cluster.state().leader.epoch = LeaderEpoch(4);
        fixture.cluster.state().epochs = vec![(4, Offset::ZERO)];
        assert_evicts_to(&fixture, 0, cause).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_encrypted_archive_is_evicted_only_while_its_keys_are_in_the_bucket() {
    let fixture = Fixture::with_archived_as(Layout::Encrypted, 3).await;
    let maintainer = fixture.maintainer();
    maintainer.archive.check_data_keys().await.unwrap();
    let objects = fixture.archive.bucket.contents().objects.clone();
    fixture.archive.bucket.contents().objects.retain(|key, _| !key.contains("data-keys"));
    let (start, cause) = round_of(&fixture, &maintainer).await;
    assert!(start == 0 && cause.contains("data-keys"), "{start}, {cause}");
    fixture.archive.bucket.contents().objects.extend(objects);
    assert_eq!(round_of(&fixture, &maintainer).await.0, 30);
}

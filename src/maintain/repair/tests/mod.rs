//! Repair of one kind of damage at a time, and helpers that cause the damage.

mod combined;
mod format_2;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;

use super::*;
use crate::archive::{Change, GapCause, PartitionId, Shredding, UploadedSegment};
use crate::cleanup::{Merging, Policy};
use crate::format::MarkerType::{Abort, Commit};
use crate::format::{EpochHistory, LeaderEpoch, Offset};
use crate::maintain::tests::{findings, round, settings, try_round};
use crate::maintain::{Finding, Settings};
use crate::replay::History;
use crate::replay::Isolation::{ReadCommitted, ReadUncommitted};
use crate::testing::batches::{keyed, marker, plain, tens, transactional};
use crate::testing::disk::MemoryDisk;
use crate::testing::store::{Call, Fault};
use crate::testing::{ArchiveFixture, Layout, add, compacting, consumer, orders, system, topic_id};

fn repairer(
    fixture: &ArchiveFixture,
    dry_run: bool,
    faults: impl Fn(&Call) -> Fault + Send + Sync + 'static,
) -> Repair {
    let store = fixture.bucket.store(faults);
    let store = if dry_run { store.dry_run() } else { store };
    let archive =
        fixture.bucket.open(store, system(fixture.began, rand::random()), 0).with_page_len(2);
    let disk = Arc::new(MemoryDisk::default());
    let uploads = Uploads::open(archive.clone(), &Default::default(), disk, "/uploads".into());
    Repair { archive, uploads: uploads.unwrap(), deep: true }
}

async fn try_repair(repair: &Repair) -> Result<Vec<RepairStep>> {
    let name = orders(0).topic;
    let mut steps =
        repair.topic_file(&name, async { Ok(ConfiguredShredding::Unspecified) }).await?;
    for topic in repair.archive.topics_named(&name).await? {
        for partition in topic.partition_ids().map(|id| repair.archive.partition(id)) {
            repair.partition(&topic, &partition, &mut steps, &|_, _| {}).await?;
        }
    }
    Ok(steps)
}

fn objects(fixture: &ArchiveFixture) -> BTreeMap<String, Bytes> {
    fixture.bucket.contents().objects.clone()
}

/// Repairs, and returns the steps as text. Also asserts that a dry run plans the same steps and
/// writes nothing, that nothing is deleted, and that a second run finds nothing to do.
async fn repair(fixture: &ArchiveFixture) -> String {
    let run =
        async |dry_run| try_repair(&repairer(fixture, dry_run, |_| Fault::None)).await.unwrap();
    let before = objects(fixture);
    let planned = run(true).await;
    assert_eq!(objects(fixture), before);
    let steps = run(false).await;
    let kinds = |steps: &[RepairStep]| Vec::from_iter(steps.iter().map(std::mem::discriminant));
    assert_eq!(kinds(&steps), kinds(&planned));
    assert!(before.keys().all(|key| objects(fixture).contains_key(key)));
    assert_eq!(run(false).await, []);
    steps.iter().map(|step| format!("{step}\n")).collect()
}

fn delete(fixture: &ArchiveFixture, suffixes: &[&str]) {
    let has_suffix = |key: &String| suffixes.iter().any(|suffix| key.ends_with(suffix));
    fixture.bucket.contents().objects.retain(|key, _| !has_suffix(key));
}

/// The suffixes of the copies, which 0.1.0 did not write.
const COPIES: [&str; 3] = ["manifest-copy", ".page-copy", "/copy.json"];

async fn problems(fixture: &ArchiveFixture) -> Vec<Finding> {
    findings(fixture).await.into_iter().filter(Finding::is_problem).collect()
}

async fn committed_offsets(fixture: &ArchiveFixture) -> Vec<i64> {
    let history = fixture.history().await;
    consumer::offsets(&history, history.manifest.start_offset.0, ReadCommitted).await
}

/// An archive with pages of pages, and transactions that end several segments later. Also returns
/// its committed offsets.
async fn with_transactions() -> (ArchiveFixture, Vec<i64>) {
    with_transactions_as(Layout::default()).await
}

async fn with_transactions_as(layout: Layout) -> (ArchiveFixture, Vec<i64>) {
    let fixture = ArchiveFixture::with_page_len(2).storing(layout);
    fixture.add(&[plain(0..8, 0), transactional(1, 8..9), transactional(2, 9..10)]).await;
    for base in (10..80).step_by(10) {
        fixture.add(&[plain(base..base + 5, 0), plain(base + 5..base + 10, 0)]).await;
    }
    fixture.add(&[marker(1, 80, Abort), marker(2, 81, Commit), plain(82..90, 0)]).await;
    let offsets = committed_offsets(&fixture).await;
    assert_eq!(offsets, Vec::from_iter((0..8).chain(9..80).chain(82..90)));
    (fixture, offsets)
}

fn damage_manifest(fixture: &ArchiveFixture, damage: &str) {
    let earlier = |age| fixture.bucket.contents().manifests.iter().rev().nth(age).cloned().unwrap();
    let (key, bytes) = match damage {
        "is lost" => return delete(fixture, &["manifest.json"]),
        "is damaged" => (earlier(0).0, "{".into()),
        "was rolled back" => earlier(1),
        _ => earlier(6),
    };
    fixture.bucket.contents().objects.insert(key, bytes);
}

#[tokio::test(start_paused = true)]
async fn a_lost_or_rolled_back_manifest_stops_every_writer_until_it_is_restored_exactly() {
    for damage in ["is lost", "is damaged", "was rolled back", "was rolled back far"] {
        let (fixture, mut expected) = with_transactions().await;
        fixture.gap(90..95).await;
        fixture.commit(&orders(0), &[Change::AcceptGaps { before: Offset(95) }]).await;
        fixture.trim(25).await;
        expected.retain(|&offset| offset >= 25);
        let sound = fixture.history().await.manifest;
        damage_manifest(&fixture, damage);

        let before = objects(&fixture);
        let partition = fixture.bucket.archive().partition(orders(0));
        let refusal = partition.load_or_create(Offset(90), "sidecar").await.unwrap_err();
        assert!(refusal.to_string().contains("frostline repair"), "{refusal}");
        assert!(
            partition.amend(vec![Change::Trim { before: Offset(30) }], Offset(30)).await.is_err()
        );
        assert!(
            fixture.bucket.archive().partition(orders(0)).find_manifest_to_serve().await.is_err()
        );
        let no_grace = Settings { delete_grace: Duration::ZERO, ..Settings::default() };
        assert_eq!(
            try_round(&fixture, &no_grace, |_| Fault::None).await.unwrap()[0].errors.len(),
            1
        );
        assert_eq!((problems(&fixture).await.len(), objects(&fixture)), (1, before), "{damage}");

        let steps = repair(&fixture).await;
        assert!(
            steps.contains(damage.trim_end_matches(" far")) && steps.lines().count() == 1,
            "{steps}"
        );
        let repaired = fixture.history().await.manifest;
        assert_eq!(
            (repaired.trimmed_to, &repaired.accepted_gaps),
            (Offset(25), &sound.accepted_gaps)
        );
        assert!(repaired.revision > sound.revision && repaired.entries == sound.entries);
        assert_eq!(
            (committed_offsets(&fixture).await, problems(&fixture).await),
            (expected, vec![])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_manifest_that_is_lost_while_repair_reads_it_keeps_its_last_commit() {
    let (fixture, _) = with_transactions().await;
    let slow_manifest = |call: &Call| match call.key.ends_with("manifest.json") {
        true => Fault::Delay(Duration::from_secs(2)),
        false => Fault::None,
    };
    let repairer = repairer(&fixture, false, slow_manifest);
    let trim_and_lose = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        fixture.trim(25).await;
        damage_manifest(&fixture, "is lost");
    };
    let (steps, ()) = tokio::join!(try_repair(&repairer), trim_and_lose);
    assert!(matches!(steps.unwrap()[..], [RepairStep::ManifestFromCopy { .. }]));
    assert_eq!(fixture.history().await.manifest.start_offset, Offset(25));
}

#[tokio::test(start_paused = true)]
async fn without_any_copy_the_objects_are_enough_and_repair_says_what_comes_back() {
    let cases = Layout::ALL.map(|layout| [(layout, "is lost"), (layout, "was rolled back far")]);
    for (layout, damage) in cases.concat() {
        let (fixture, expected) = with_transactions_as(layout).await;
        fixture.trim(25).await;
        damage_manifest(&fixture, damage);
        delete(&fixture, &COPIES);
        assert_eq!(problems(&fixture).await.len(), 1);
        let steps = repair(&fixture).await;
        assert!(steps.contains("trimmed, expired, compacted or superseded come back"), "{steps}");
        assert_eq!(
            (committed_offsets(&fixture).await, problems(&fixture).await),
            (expected, vec![]),
            "{steps}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_rewrite_wins_over_its_sources_whether_or_not_they_were_deleted() {
    // Each deleted segment of a rolled-back manifest leaves its own gap, so the merged segment is
    // cut to fit those gaps.
    let cases = [(3600, "is lost", 1), (0, "is lost", 1), (0, "was rolled back", 4)];
    for (delete_grace, damage, segments) in cases {
        let fixture = ArchiveFixture::new();
        for (base, records) in [(0, "a=1 b=1"), (2, "a=2 c=1"), (4, "b=2 d=1")] {
            fixture.add(&[keyed(0, base, records)]).await;
        }
        let before = fixture.bucket.contents().manifests.last().cloned().unwrap();
        let merging = Merging { below: 1 << 20, up_to: 1 << 20 };
        let delete_grace = Duration::from_secs(delete_grace);
        fixture.add(&[keyed(0, 6, "e=1 f=1")]).await;
        round(&fixture, &Settings { merging, delete_grace, ..settings(Policy::default()) }).await;
        assert_eq!(fixture.history().await.manifest.size().0, 1);
        delete(&fixture, &["manifest.json", COPIES[0]]);
        if damage == "was rolled back" {
            fixture.bucket.contents().objects.extend([before]);
        }
        let steps = repair(&fixture).await;
        assert_eq!(fixture.history().await.manifest.size().0, segments, "{steps}");
        assert_eq!(
            (committed_offsets(&fixture).await, problems(&fixture).await),
            (Vec::from_iter(0..8), vec![])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_deleted_key_stays_deleted_though_its_old_objects_are_still_there() {
    let fixture = ArchiveFixture::new();
    fixture.add(&[keyed(0, 0, "ada=secret bob=1")]).await;
    fixture.add(&[keyed(0, 2, "ada")]).await;
    let settings = settings(compacting(Duration::ZERO));
    round(&fixture, &settings).await;
    assert!(committed_offsets(&fixture).await == [1] && fixture.bucket.holds(b"secret"));
    delete(&fixture, &["manifest.json"]);
    repair(&fixture).await;
    assert_eq!((committed_offsets(&fixture).await, problems(&fixture).await), (vec![1], vec![]));
}

#[tokio::test(start_paused = true)]
async fn each_page_and_index_is_rebuilt_with_or_without_copies() {
    for (suffix, has_copies) in [(".page", true), (".page", false), (".indexes", false)] {
        let layout = if suffix == ".page" { Layout::default() } else { Layout::FormatOne };
        let count = with_transactions_as(layout).await.0.bucket.keys(suffix).len();
        for nth in 0..=count {
            let (fixture, expected) = with_transactions_as(layout).await;
            delete(&fixture, if has_copies { &[] } else { &COPIES });
            match fixture.bucket.keys(suffix).get(nth) {
                Some(key) => fixture.bucket.edit(key, |bytes| bytes[20] ^= 1),
                None => delete(&fixture, &[suffix]),
            }
            assert_ne!(problems(&fixture).await, []);
            let steps = repair(&fixture).await;
            assert_eq!(steps.contains("come back"), suffix == ".page" && !has_copies, "{steps}");
            assert_eq!(
                (committed_offsets(&fixture).await, problems(&fixture).await),
                (expected, vec![]),
                "{steps}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn only_what_is_damaged_of_a_segment_becomes_a_gap_which_a_replica_can_fill() {
    let half = plain(30..35, 0).bytes.len();
    type Corruption<'a> = &'a dyn Fn(&mut Vec<u8>);
    let damages: [(Corruption, _); 7] = [
        (&|bytes| bytes[70] ^= 1, 30..35),
        (&|bytes| bytes[half + 70] ^= 1, 35..40),
        (&|bytes| bytes[7] ^= 1, 30..35),
        (&|bytes| bytes[half + 15] ^= 1, 35..40),
        (&|bytes| bytes.truncate(half + 9), 35..40),
        (&|bytes| bytes.clear(), 30..40),
        (&|bytes| bytes.push(0), 0..0),
    ];
    for (damage, lost) in damages {
        let (fixture, expected) = with_transactions_as(Layout::FormatOne).await;
        fixture.bucket.edit(&fixture.bucket.segments()[3], damage);
        repair(&fixture).await;
        let gap = Finding::Gap {
            offsets: (Offset(lost.start), Offset(lost.end)),
            cause: GapCause::DamagedInBucket,
            read_as: None,
        };
        assert_eq!(problems(&fixture).await, Vec::from_iter((!lost.is_empty()).then_some(gap)));
        for base in lost.step_by(5) {
            fixture.add(&[plain(base..base + 5, 0)]).await;
        }
        assert_eq!(
            (committed_offsets(&fixture).await, problems(&fixture).await),
            (expected, vec![])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_marker_withholds_its_records_until_a_replica_supplies_it() {
    let (fixture, expected) = with_transactions().await;
    delete(&fixture, &[&fixture.bucket.segments()[8]]);
    repair(&fixture).await;
    assert_eq!(committed_offsets(&fixture).await, Vec::from_iter((0..8).chain(10..80)));
    fixture.add(&[marker(1, 80, Abort), marker(2, 81, Commit), plain(82..90, 0)]).await;
    assert_eq!(committed_offsets(&fixture).await, expected);
}

#[tokio::test(start_paused = true)]
async fn the_sources_of_a_damaged_merge_take_its_place() {
    let (fixture, expected) = with_transactions().await;
    let sources = fixture.bucket.segments();
    let merging = Merging { below: 1 << 20, up_to: 1 << 20 };
    round(&fixture, &Settings { merging, ..settings(Policy::default()) }).await;
    let merged = fixture.bucket.segments().into_iter().find(|key| !sources.contains(key)).unwrap();
    fixture.bucket.edit(&merged, |bytes| bytes[300..400].fill(0));
    repair(&fixture).await;
    assert_eq!((committed_offsets(&fixture).await, problems(&fixture).await), (expected, vec![]));
}

#[tokio::test(start_paused = true)]
async fn an_object_with_missing_offsets_is_never_collected_and_can_be_listed() {
    let fixture = ArchiveFixture::new();
    let uploaded = [fixture.upload(&orders(0), &tens(10..20, 0), 10..20).await];
    fixture.add(&tens(0..10, 0)).await;
    let no_grace = Settings { delete_grace: Duration::ZERO, ..settings(Policy::default()) };
    assert_eq!(round(&fixture, &no_grace).await, [""; 0]);
    fixture.gap(10..30).await;
    fixture.add(&tens(30..40, 0)).await;
    // Collecting other garbage raises the fence above the unlisted object.
    fixture.upload(&orders(0), &tens(30..40, 0), 30..40).await;
    assert!(round(&fixture, &no_grace).await[0].starts_with("delete 1 "));
    let found = findings(&fixture).await;
    assert!(matches!(found[..], [Finding::Gap { .. }, Finding::Recoverable { .. }]), "{found:?}");
    assert_eq!(repair(&fixture).await, "list offsets 10 to 19 from 1 unlisted segment\n");
    assert_eq!(committed_offsets(&fixture).await, Vec::from_iter((0..20).chain(30..40)));
    let history = fixture.history().await;
    let listed = history.partition.segments(&history.manifest.entries).await.unwrap();
    assert!(listed.iter().all(|segment| segment.name != uploaded[0].segment.name));
}

/// Offsets 0 to 39 in epoch 0, of which a new leader reused those from `from`.
async fn with_divergence(from: i64) -> ArchiveFixture {
    let fixture = ArchiveFixture::new();
    let lineage = |epochs: &[(i32, i64)]| {
        let entries = epochs.iter().map(|&(epoch, start)| (LeaderEpoch(epoch), Offset(start)));
        EpochHistory::try_from(Vec::from_iter(entries)).unwrap()
    };
    fixture
        .commit(
            &orders(0),
            &[Change::Follow { lineage: lineage(&[(0, 0)]), examined: 1, superseded: None }],
        )
        .await;
    for base in [0, 20] {
        fixture.add(&tens(base..base + 20, 0)).await;
    }
    let examined = fixture.history().await.manifest.revision;
    let change = match from {
        0 => Change::Restart { lineage: lineage(&[(1, 0)]), examined, start: Offset(0) },
        _ => Change::Follow {
            lineage: lineage(&[(0, 0), (1, from)]),
            examined,
            superseded: Some(Offset(from)..Offset::MAX),
        },
    };
    fixture.commit(&orders(0), &[change]).await;
    let uploaded: UploadedSegment =
        fixture.upload(&orders(0), &tens(from..from + 10, 1), from..from + 10).await;
    fixture.commit(&orders(0), &[add(uploaded)]).await;
    fixture
}

#[tokio::test(start_paused = true)]
async fn an_older_leaders_records_are_set_aside_again_and_never_mixed_in() {
    for (from, keeps_old_manifest) in [(0, false), (20, false), (0, true), (20, true)] {
        let fixture = with_divergence(from).await;
        let old = fixture.bucket.contents().manifests.iter().rev().nth(2).cloned();
        delete(&fixture, &["manifest.json", COPIES[0]]);
        fixture.bucket.contents().objects.extend(old.filter(|_| keeps_old_manifest));
        let steps = repair(&fixture).await;
        let history = fixture.history().await;
        assert_eq!(
            consumer::stored(&history).await,
            [tens(0..from, 0), tens(from..from + 10, 1)].concat()
        );
        let name = history.manifest.divergences[0].public_name(&orders(0));
        assert!(steps.contains(&name), "{steps}");
        let archive = fixture.bucket.archive();
        let id = archive.topic(&name).await.unwrap().unwrap().archived_ids().next().unwrap();
        let earlier = History::load(archive.partition(id)).await.unwrap();
        assert_eq!(
            consumer::offsets(&earlier, from, ReadUncommitted).await,
            Vec::from_iter(from..40)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_repair_that_stops_at_any_call_is_finished_by_the_next() {
    for stop_at in 0.. {
        let (fixture, expected) = with_transactions().await;
        delete(&fixture, &["manifest.json", "topic.json", COPIES[1]]);
        fixture
            .bucket
            .edit(&fixture.bucket.segments()[1], |bytes| bytes.truncate(bytes.len() - 60));
        fixture.bucket.edit(&fixture.bucket.keys(".page")[0], |bytes| bytes.clear());
        fixture.bucket.edit(&fixture.bucket.segments()[7], |bytes| bytes.push(0));
        let writes = AtomicUsize::new(0);
        let faults = move |call: &Call| match writes
            .fetch_add(usize::from(call.operation == "put"), Relaxed)
        {
            nth if nth < stop_at => Fault::None,
            nth if nth == stop_at && call.operation == "put" => Fault::LoseReply,
            nth if nth == stop_at => Fault::None,
            _ => Fault::Fail(ErrorKind::Refused),
        };
        let finished = try_repair(&repairer(&fixture, false, faults)).await.is_ok();
        repair(&fixture).await;
        assert_eq!(
            (committed_offsets(&fixture).await, problems(&fixture).await),
            (expected, vec![]),
            "{stop_at}"
        );
        if finished {
            return assert!(stop_at > 8);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_topic_file_comes_back_from_its_copy_or_from_the_directories() {
    for has_copy in [true, false] {
        let fixture = ArchiveFixture::new();
        fixture.add_to(&orders(2), &tens(0..10, 0)).await;
        fixture.add_to(&PartitionId { topic_id: topic_id(2), ..orders(0) }, &tens(0..20, 0)).await;
        let listed = async || {
            let mut topics = fixture.bucket.archive().find_topics(&orders(0).topic).await?;
            topics.sort_by_key(|topic| topic.id);
            Ok::<_, crate::Error>(Vec::from_iter(topics.iter().map(|it| (it.id, it.partitions))))
        };
        let before = listed().await.unwrap();
        delete(&fixture, &["topic.json", "frostline.json"]);
        delete(&fixture, if has_copy { &[] } else { &COPIES });
        assert!(listed().await.is_err());
        assert!(fixture.bucket.archive().repair_format_file().await.unwrap());
        assert_eq!(repair(&fixture).await.contains("from its copy"), has_copy);
        assert_eq!(listed().await.unwrap(), before);
    }
}

#[tokio::test(start_paused = true)]
async fn a_topic_whose_whole_directory_is_gone_is_not_taken_for_one_never_archived() {
    let fixture = ArchiveFixture::new();
    fixture.add(&tens(0..10, 0)).await;
    fixture.bucket.contents().objects.retain(|key, _| !key.starts_with("orders/"));
    let archive = fixture.bucket.archive();
    assert_eq!(archive.topics().await.unwrap().unreadable.len(), 1);
    assert!(archive.locate(orders(0)).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_shredded_topic_is_not_rebuilt_as_one_in_clear() {
    let fixture = ArchiveFixture::new();
    let mut uploaded = fixture.upload(&orders(0), &tens(0..10, 0), 0..10).await;
    uploaded.segment.sealed = true;
    fixture.commit(&orders(0), &[add(uploaded)]).await;
    delete(&fixture, &["topic.json", COPIES[2]]);
    let repair = repairer(&fixture, false, |_| Fault::None);
    let name = orders(0).topic;
    let refusal =
        repair.topic_file(&name, async { Ok(ConfiguredShredding::Unspecified) }).await.unwrap_err();
    assert!(refusal.to_string().contains("[shred]"), "{refusal}");
    let shredding = Shredding { by: "key".into(), keys: "id".into() };
    repair
        .topic_file(&name, async { Ok(ConfiguredShredding::Sealed(shredding.clone())) })
        .await
        .unwrap();
    assert_eq!(repair.archive.topics_named(&name).await.unwrap()[0].shredding, Some(shredding));
}

#[tokio::test(start_paused = true)]
async fn an_adopted_archive_is_rebuilt_with_its_fence_and_without_the_old_clusters_last_upload() {
    use crate::restore::adopt::tests::{add_as, adopt};
    let manifests = ["manifest.json", "manifest-copy"];
    for lost in [&manifests[..1], &manifests, &["topic.json", "/copy.json"], &[".indexes"], &[]] {
        let layout = if lost == [".indexes"] { Layout::FormatOne } else { Layout::default() };
        let fixture = ArchiveFixture::new().storing(layout);
        fixture
            .add(&[
                plain(0..5, 2),
                plain(5..9, 7),
                transactional(1, 9..10).with_leader_epoch(LeaderEpoch(7)),
            ])
            .await;
        fixture.upload(&orders(0), &tens(10..90, 7), 10..90).await;
        adopt(&fixture, 2, None).await;
        add_as(&fixture, 2, &[plain(11..15, 1), plain(15..20, 2)]).await;
        if lost == manifests {
            // One segment then has epochs from both sides of the adoption.
            let merging = Merging { below: 1 << 20, up_to: 1 << 20 };
            tokio::time::sleep(Duration::from_secs(86_400)).await;
            round(&fixture, &Settings { merging, ..settings(Policy::default()) }).await;
        }
        delete(&fixture, lost);
        repair(&fixture).await;
        assert_eq!(
            committed_offsets(&fixture).await,
            Vec::from_iter((0..9).chain(11..20)),
            "{lost:?}"
        );
        let manifest = fixture.history().await.manifest;
        assert!(
            manifest.is_adopted_by(topic_id(2)) && manifest.divergences.is_empty(),
            "{manifest:?}"
        );
        assert!(fixture.archive.topic("orders").await.unwrap().unwrap().is_adopted_by(topic_id(2)));
        add_as(&fixture, 2, &[plain(20..30, 2)]).await;
    }
}

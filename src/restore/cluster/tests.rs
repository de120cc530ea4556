//! The decisions of a restore into a cluster. tests/e2e/copy.rs has the rest.

use std::collections::BTreeMap;

use futures::TryStreamExt;

use super::batcher::Batcher;
use super::progress::{CopyProgress, Mark};
use super::records::SourceRecords;
use super::*;
use crate::archive::cluster_metadata::{Saved, SavedConfigs, SavedTopic};
use crate::archive::{PartitionId, Topic};
use crate::client::{Acl, ProduceLimits, Producer};
use crate::format::MarkerType::{Abort, Commit};
use crate::format::{Offset, PartitionIndex, ProducerId, Record};
use crate::restore::adopt::tests::{add_as, adopt};
use crate::restore::sources::Sources;
use crate::testing::batches::{keyed, marker, plain, tens, transactional};
use crate::testing::{ArchiveFixture, orders, topic_id};

fn mark(source: i64, target: i64) -> Mark {
    Mark { source: Offset(source), target: Offset(target) }
}

fn progress(start: Mark) -> CopyProgress {
    CopyProgress {
        source: topic_id(1),
        target: topic_id(2),
        from_time: Some(Timestamp(i64::MAX)),
        diverged_at: Some(Timestamp(i64::MAX)),
        producer: Producer { id: ProducerId(i64::MAX), epoch: 0 },
        start,
        reached: start,
        marks: BTreeMap::new(),
        closed_at: Some(Offset::MAX),
        is_finished: false,
        left_out: Default::default(),
    }
}

async fn source(fixture: &ArchiveFixture) -> SourceRecords {
    let history = fixture.history().await;
    SourceRecords { open: history.manifest.open_transactions.clone(), history, needs_keys: false }
}

async fn records(source: &SourceRecords) -> Vec<Record> {
    source.read(Offset::ZERO..Offset::MAX).map_ok(|run| run.records).try_concat().await.unwrap()
}

#[tokio::test]
async fn batches_are_dense_and_in_sequence_and_each_group_finds_its_record() {
    let fixture = ArchiveFixture::new();
    fixture
        .add(&[
            plain(0..3, 0),
            transactional(1, 3..5),
            marker(1, 5, Abort),
            transactional(2, 6..7),
            plain(7..10, 0),
        ])
        .await;
    let source = source(&fixture).await;
    let limits = ProduceLimits {
        max_batch_bytes: 300,
        decompresses: false,
        log_append_time: false,
        max_before: None,
        max_after: None,
    };
    let mut batcher =
        Batcher::new(&progress(mark(0, 100)), limits, u64::MAX, &[1, 4, 7, 9].map(Offset));
    let mut outgoing = Vec::new();
    for run in source.read(Offset::ZERO..Offset::MAX).try_collect::<Vec<_>>().await.unwrap() {
        outgoing.extend(batcher.add(run).unwrap());
    }
    outgoing.extend(batcher.flush().unwrap());
    let shapes = outgoing
        .iter()
        .map(|it| (it.batch.header.base_sequence, it.batch.header.count, it.reached));
    assert_eq!(Vec::from_iter(shapes), [(0, 4, mark(8, 104)), (4, 2, mark(10, 106))]);
    let marks = outgoing.iter().flat_map(|it| it.marks.clone());
    assert_eq!(Vec::from_iter(marks), [mark(1, 101), mark(4, 103), mark(7, 103), mark(9, 105)]);
    assert_eq!(batcher.left_out.of_unknown_outcome, 1);
}

#[tokio::test]
async fn a_transaction_that_was_left_out_stays_out_though_it_commits_later() {
    let fixture = ArchiveFixture::new();
    fixture.add(&[transactional(1, 0..1)]).await;
    fixture.add(&[plain(1..2, 0), transactional(1, 2..3), marker(1, 3, Commit)]).await;
    let mut source = source(&fixture).await;
    assert_eq!(source.count(Offset(0)..Offset(3)).await.unwrap(), 3);
    source.close_at(Some(Offset(3))).await.unwrap();
    assert_eq!(source.count(Offset(0)..Offset(3)).await.unwrap(), 1);
}

#[tokio::test]
async fn a_resume_finds_its_place_whichever_side_has_lost_records() {
    let whole = ArchiveFixture::new();
    whole.add(&tens(0..10, 0)).await;
    let all = records(&source(&whole).await).await;
    // Six records were written. Each case has those that the archive and the topic still have.
    for (archived, in_topic, resumes_at) in [
        (&[0, 1, 2, 3, 4, 5, 6, 7, 8, 9][..], &[0, 1, 2, 3, 4, 5][..], 6),
        (&[0, 3, 5, 6, 7, 8, 9], &[0, 1, 2, 3, 4, 5], 6),
        (&[0, 1, 2, 7, 8], &[0, 1, 2, 3, 4, 5], 3),
        (&[0, 1, 2, 3, 4, 5, 6, 7, 8, 9], &[2, 5], 6),
        (&[1, 4, 5, 6], &[0, 5], 6),
    ] {
        let fixture = ArchiveFixture::new();
        let batches = Vec::from_iter(archived.iter().map(|&at| plain(at..at + 1, 0)));
        fixture
            .commit(
                &orders(0),
                &[crate::testing::add(fixture.upload(&orders(0), &batches, 0..10).await)],
            )
            .await;
        let written =
            in_topic.iter().map(|&at: &usize| (resume::digest(&all[at]), Offset(100 + at as i64)));
        let (source, positions) = (source(&fixture).await, [Offset(2)]);
        let (reached, marks) =
            resume::align(&source, mark(0, 100), written.collect(), Offset(106), &positions)
                .await
                .unwrap();
        assert_eq!((reached, marks.len()), (Offset(resumes_at), 1), "{archived:?} {in_topic:?}");
    }
}

#[tokio::test]
async fn a_resume_counts_records_that_are_all_the_same() {
    let fixture = ArchiveFixture::new();
    let same = |offset| Record {
        timestamp: Timestamp(1),
        offset: Offset(offset),
        ..keyed(0, 0, "k=v").records().unwrap().next().unwrap().unwrap()
    };
    let batch =
        crate::testing::batches::header(0..9).fill(&Vec::from_iter((0..9).map(same))).unwrap();
    fixture.add(&[batch]).await;
    let written = (2..6).map(|at| (resume::digest(&same(0)), Offset(at))).collect();
    let aligned =
        resume::align(&source(&fixture).await, mark(2, 2), written, Offset(6), &[Offset(4)]).await;
    assert_eq!(aligned.unwrap(), (Offset(6), vec![mark(4, 4)]));
}

#[test]
fn progress_fits_in_an_offsets_metadata_however_many_groups_there_are() {
    let far = 1 << 61;
    let mut progress = progress(mark(far, far));
    progress.reached = mark(far + 5000, far + 4000);
    progress.marks.extend((1..1000).map(|nth| (Offset(far + 2 * nth), Offset(far + nth))));
    let stored = progress.encode().unwrap();
    assert!(stored.metadata.len() <= 4096, "{}", stored.metadata.len());
    let around = |progress: &CopyProgress, at| progress.marks_around(Offset(far + at));
    assert_eq!(around(&progress, 4), (mark(far + 4, far + 2), mark(far + 4, far + 2)));
    let decoded = CopyProgress::decode(&stored).unwrap();
    assert_eq!(around(&decoded, 4), (mark(far + 2, far + 1), mark(far + 34, far + 17)));
    assert_eq!(around(&decoded, 9000), (progress.reached, progress.reached));
}

#[tokio::test]
async fn a_group_that_was_ahead_goes_to_the_first_record_of_the_next_cluster() {
    let fixture = ArchiveFixture::new();
    fixture.add(&[transactional(1, 0..10)]).await;
    adopt(&fixture, 2, None).await;
    add_as(&fixture, 2, &[plain(11..20, 1)]).await;
    adopt(&fixture, 3, None).await;
    let topic = fixture.archive.topic("orders").await.unwrap().unwrap();
    for (cluster, saved, expected) in [
        (1, 4, (4, 0)),
        (1, 10, (10, 0)),
        (1, 15, (11, 5)),
        (2, 15, (15, 0)),
        (2, 25, (20, 5)),
        (3, 25, (25, 0)),
    ] {
        let (offset, lost) =
            groups::after_adoption(&topic, PartitionIndex(0), topic_id(cluster), Offset(saved));
        assert_eq!((offset.0, lost), expected, "{cluster} {saved}");
    }
}

#[tokio::test]
async fn deleted_topics_stay_out_and_those_created_since_the_save_come_back() {
    let fixture = ArchiveFixture::new();
    // The fixture dates each topic by its id.
    for (name, id) in [
        ("kept", 1),
        ("deleted", 2),
        ("recreated", 3),
        ("recreated", 30),
        ("new", 40),
        ("__consumer_offsets", 4),
    ] {
        fixture
            .add_to(
                &PartitionId { topic: name.parse().unwrap(), topic_id: topic_id(id), ..orders(0) },
                &tens(0..10, 0),
            )
            .await;
    }
    let saved = [("kept", 1), ("recreated", 3), ("unarchived", 5)].map(|(name, id)| {
        (
            name.parse().unwrap(),
            SavedTopic {
                topic_id: Some(topic_id(id)),
                partitions: 1,
                replication_factor: 1,
                configs: None,
            },
        )
    });
    let saved = Saved {
        cluster_id: String::new(),
        saved_at: Timestamp(10),
        last_before_loss: None,
        contents: saved.into(),
    };
    let archived: Vec<Topic> = fixture.archive.topics().await.unwrap().found;
    let chosen = |saved, is_newest| {
        let topics = Sources::of(saved, &archived, is_newest).topics.into_iter();
        Vec::from_iter(
            topics
                .map(|it| format!("{}:{}", it.name, it.archived.map_or(0, |it| it.id.0.as_u128()))),
        )
        .join(" ")
    };
    assert_eq!(chosen(Some(&saved), true), "kept:1 new:40 recreated:30 unarchived:0");
    assert_eq!(chosen(Some(&saved), false), "kept:1 recreated:3 unarchived:0");
    assert_eq!(chosen(None, true), "deleted:2 kept:1 new:40 recreated:30");
}

#[test]
fn acls_follow_a_rename_and_reach_no_further_than_the_chosen_topics() {
    let acl = |text: &str| {
        let (kind, name) = text.split_once(' ').unwrap();
        let prefix = name.strip_suffix('~');
        Acl {
            resource_type: ["topic", "group", "cluster"].iter().position(|it| *it == kind).unwrap()
                as i8
                + 2,
            resource_name: prefix.unwrap_or(name).to_owned(),
            pattern_type: if prefix.is_some() { Acl::PREFIXED } else { Acl::LITERAL },
            principal: format!("User:{}", name.len()),
            host: "*".into(),
            operation: 3,
            permission_type: 2,
        }
    };
    let saved = [
        "topic orders",
        "topic ord~",
        "topic *",
        "topic users",
        "group *",
        "cluster kafka-cluster",
    ]
    .map(acl)
    .into();
    let names = |groups| {
        let chosen = acls::choose(&saved, &[("orders", "copy")], groups);
        Vec::from_iter(
            chosen.iter().map(|it| format!("{}/{}", it.resource_name, &it.principal[5..])),
        )
        .join(" ")
    };
    assert_eq!(names(None), "*/1 copy/4 copy/6 ord/4 users/5 */1 kafka-cluster/13");
    assert_eq!(names(Some(&["g"])), "copy/1 copy/4 copy/6 g/1");
}

#[test]
fn a_topic_keeps_its_configs_as_far_as_the_new_cluster_can() {
    let map = |text: &str| {
        BTreeMap::from_iter(
            text.split(' ')
                .map(|it| it.split_once('=').unwrap())
                .map(|(name, value)| (name.to_owned(), value.to_owned())),
        )
    };
    let saved = SavedConfigs {
        own: map(
            "min.insync.replicas=2 message.format.version=2.8 leader.replication.throttled.replicas=0:1 flush.ms=5 segment.ms=9",
        ),
        inherited: map("retention.ms=-1 cleanup.policy=delete segment.bytes=7"),
    };
    let defaults = map(
        "min.insync.replicas=1 retention.ms=1 cleanup.policy=delete segment.bytes=1 flush.ms=1 segment.ms=1",
    );
    let overrides = ["flush.ms=", "segment.ms = 3"].map(|it| it.parse().unwrap());
    let (chosen, notes) = configs::choose(&saved, &defaults, 1, &overrides);
    assert_eq!(chosen, map("min.insync.replicas=1 retention.ms=-1 segment.ms=3"));
    assert!(notes.len() == 2 && notes[0].contains("message.format.version"), "{notes:?}");
}

#[test]
fn a_rename_is_of_one_name_or_one_pattern() {
    let renamed = |rule: &str, name| {
        Some(
            rule.parse::<Rename>()
                .unwrap()
                .apply(name)?
                .map_or("invalid".into(), |it| it.to_string()),
        )
    };
    assert_eq!(renamed("a.*=b.*.old", "a.x").unwrap(), "b.x.old");
    assert_eq!(renamed("a=b c", "a").unwrap(), "invalid");
    assert_eq!([renamed("a=b", "ab"), renamed("a*a=*", "a")], [None, None]);
    assert!(["a", "*=b", "**=**"].iter().all(|it| it.parse::<Rename>().is_err()));
}

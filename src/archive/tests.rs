//! Commits under faults, topic registration, pages, the stored formats and the probe.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use proptest::prelude::*;

use super::manifest::ObjectName;
use super::*;
use crate::base::{ErrorKind, System, Timestamp};
use crate::format::{MarkerType, Offset, document};
use crate::replay::Isolation::ReadUncommitted;
use crate::testing::batches::{marker, plain, sized, tens, transactional};
use crate::testing::store::{Bucket, Fault};
use crate::testing::{ArchiveFixture, Layout, add, consumer, orders, seeded_config, topic_id};

/// A partition whose first manifest write meets `fault`.
fn partition_with_fault(bucket: &Bucket, fault: Fault) -> Partition {
    let has_failed = AtomicBool::new(false);
    let store = bucket.store(move |call| {
        if call.writes_manifest() && !has_failed.swap(true, Relaxed) { fault } else { Fault::None }
    });
    Archive::new(store, System::real(), 0).partition(orders(0))
}

#[tokio::test(start_paused = true)]
async fn a_lost_reply_adds_nothing_twice() {
    let fixture = ArchiveFixture::new();
    fixture.add(&tens(0..10, 0)).await;
    let partition = partition_with_fault(&fixture.bucket, Fault::LoseReply);
    let mut versioned = partition.load().await.unwrap().unwrap();
    let change = [add(fixture.upload(&orders(0), &tens(10..20, 0), 10..20).await)];
    for _ in 0..2 {
        partition.commit(&mut versioned, &change).await.unwrap();
        assert_eq!((versioned.manifest.revision, versioned.manifest.size().0), (3, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_that_arrives_late_changes_nothing() {
    let fixture = ArchiveFixture::new();
    fixture.add(&tens(0..10, 0)).await;
    let partition = partition_with_fault(&fixture.bucket, Fault::Late(Duration::from_secs(5)));
    let mut versioned = partition.load().await.unwrap().unwrap();
    let late = [add(fixture.upload(&orders(0), &tens(10..20, 0), 10..20).await)];
    assert_eq!(
        partition.commit(&mut versioned, &late).await.unwrap_err().kind(),
        ErrorKind::Unavailable
    );
    fixture.add(&tens(10..50, 0)).await;
    tokio::time::advance(Duration::from_secs(6)).await;
    partition.commit(&mut versioned, &late).await.unwrap();
    assert_eq!(
        consumer::offsets(&fixture.history().await, 0, ReadUncommitted).await,
        Vec::from_iter(0..50)
    );
}

#[tokio::test]
async fn a_store_that_ignores_conditions_is_refused() {
    let bucket = Bucket::default();
    bucket.contents().ignores_conditions = true;
    let error = bucket.archive().prepare_for_writing().await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported && error.to_string().contains("conditional"),
        "{error}"
    );
    assert_eq!(bucket.keys(""), [""; 0]);
}

#[tokio::test]
async fn a_newer_format_is_refused_by_name_and_left_alone() {
    let bucket = Bucket::default();
    bucket.contents().objects.insert("frostline.json".into(), r#"{"version":7}"#.into());
    let error = bucket.archive().prepare_for_writing().await.unwrap_err().to_string();
    assert!(error.contains("frostline.json") && error.contains("version 7"), "{error}");
    assert!(bucket.take_calls().iter().all(|call| call.operation == "get"));
}

#[tokio::test]
async fn only_a_newer_topic_with_a_live_directory_becomes_current() {
    let archive = Bucket::default().archive();
    let register = async |id, created_at, live, cluster: &str| {
        let partition = PartitionId { topic_id: topic_id(id), ..orders(2) };
        let registration = TopicRegistration {
            partition,
            cluster_id: Some(cluster.into()),
            created_at: Timestamp(created_at),
            live,
            shredding: None,
            shredding_is_sure: false,
            continues_stand_in: false,
        };
        archive.register(&registration).await?;
        archive.topic("orders").await.map(|topic| topic.unwrap().id)
    };
    assert_eq!(register(2, 20, true, "east").await.unwrap(), topic_id(2));
    assert_eq!(register(1, 10, true, "east").await.unwrap(), topic_id(2));
    assert_eq!(register(3, 30, false, "east").await.unwrap(), topic_id(2));
    assert_eq!(register(3, 30, true, "east").await.unwrap(), topic_id(3));
    assert_eq!(register(2, 99, true, "east").await.unwrap(), topic_id(3));
    assert!(
        register(4, 40, true, "west").await.unwrap_err().to_string().contains("its own prefix")
    );
    let old = archive.topic(&format!("orders.{}", topic_id(1))).await.unwrap().unwrap();
    assert_eq!((old.id, old.partitions, old.current), (topic_id(1), 3, false));
}

#[tokio::test]
async fn a_hundred_thousand_segments_keep_commits_small_and_seeks_short() {
    let fixture = ArchiveFixture::new();
    let real = 54_321;
    let template = fixture.upload(&orders(0), &[plain(0..1, 0)], 0..1).await;
    let partition = fixture.archive.partition(orders(0));
    let mut changes = Vec::new();
    // Offsets and times have as many digits as after seven years. Only segment `real` has objects.
    let base = |n: i64| 1_000_000 * n;
    let time = |n: i64| Timestamp(1_800_000_000_000 + n);
    let record = crate::testing::batches::record(base(real), time(real).0, "found");
    let batch = crate::testing::batches::build(
        plain(base(real)..base(real) + 1, 0).header,
        crate::format::Codec::None,
        &[record],
    );
    for n in 0..100_000 {
        let offsets = Offset(base(n))..Offset(base(n + 1));
        let name = ObjectName::new(Some(offsets.start), n as u64, "0123456789abcdef");
        let segment = Segment {
            name,
            offsets,
            bytes: 1 << 30,
            stored: Some(StoredSegment { bytes: 1 << 30, index_bytes: 30_000, key: None }),
            max_timestamp: time(n),
            ..template.segment.clone()
        };
        changes.push(add(match n == real {
            true => {
                fixture.upload(&orders(0), std::slice::from_ref(&batch), base(n)..base(n + 1)).await
            }
            false => UploadedSegment { segment, ..template.clone() },
        }));
    }
    let (bulk, singles) = changes.split_at(99_700);
    for group in bulk.chunks(5000) {
        fixture.commit(&orders(0), group).await;
    }
    let mut versioned = partition.load().await.unwrap().unwrap();
    let mut largest = 0;
    for change in singles.chunks(1) {
        fixture.bucket.take_calls();
        fixture.bucket.contents().manifests.clear();
        partition.commit(&mut versioned, change).await.unwrap();
        largest = largest.max(fixture.bucket.take_calls().iter().map(|call| call.len).sum());
    }
    assert_eq!(versioned.manifest.size().0, 100_000);
    assert!(largest < 256 << 10, "a commit wrote {largest} bytes");

    for by_time in [false, true] {
        fixture.bucket.archive().topic("orders").await.unwrap().unwrap();
        let history = fixture.history().await;
        let offset = match by_time {
            true => history.seek(time(real), ReadUncommitted).await.unwrap().unwrap().offset,
            false => Offset(base(real)),
        };
        assert_eq!(
            history.fetch(offset, ReadUncommitted, 1).await.unwrap().batches().unwrap(),
            std::slice::from_ref(&batch)
        );
        let gets = fixture.bucket.take_calls().len();
        println!("largest commit: {largest} bytes; cold seek: {gets} GETs");
        assert!(gets <= 5, "{gets} GETs");
    }
}

#[tokio::test]
async fn edits_reach_into_pages_of_pages() {
    let fixture = ArchiveFixture::with_page_len(2);
    for base in (0..400).step_by(10) {
        if base == 130 {
            fixture.gap(130..140).await
        } else {
            fixture.add(&tens(base..base + 10, 0)).await
        }
    }
    assert!(fixture.history().await.manifest.entries[0].level() > 2);
    fixture.add(&tens(130..140, 0)).await;
    fixture.trim(55).await;
    let history = fixture.history().await;
    assert_eq!(consumer::offsets(&history, 55, ReadUncommitted).await, Vec::from_iter(55..400));
    assert_eq!((history.manifest.size().0, history.manifest.gaps.len()), (35, 0));
    assert!(history.manifest.entries.len() < 12);
}

#[tokio::test]
async fn a_damaged_index_does_not_stop_a_gap_from_being_filled() {
    let fixture = ArchiveFixture::new();
    fixture.gap(0..10).await;
    fixture.add(&[marker(1, 10, MarkerType::Commit)]).await;
    fixture.bucket.edit(&fixture.bucket.segments()[0], |bytes| *bytes.last_mut().unwrap() ^= 1);
    fixture.add(&[transactional(1, 0..10)]).await;
    assert_eq!(fixture.history().await.manifest.gaps, []);
}

#[tokio::test]
async fn format_1_does_not_drift() {
    let fixture = ArchiveFixture::new().storing(Layout::FormatOne);
    let batches = [transactional(7, 0..2), marker(7, 2, MarkerType::Abort), transactional(8, 3..4)];
    fixture.add(&batches).await;
    let log: Vec<u8> = batches.iter().flat_map(|batch| batch.bytes.to_vec()).collect();
    let long = |numbers: &[i64]| {
        numbers.iter().flat_map(|number| number.to_be_bytes()).collect::<Vec<_>>()
    };
    let one = 1_u32.to_be_bytes();
    let len = (log.len() as u32).to_be_bytes();
    let crc = crate::format::crc32c(&log).to_be_bytes();
    let expected = [
        b"FLIX",
        &one,
        &one,
        &len,
        &long(&[4, 1003])[..],
        &crc,
        &one,
        &long(&[7, 2]),
        &[0],
        &one,
        &long(&[7, 0, 2]),
        &one,
        &long(&[8, 3]),
    ]
    .concat();
    let objects = fixture.bucket.contents().objects.clone();
    assert_eq!(objects[&fixture.bucket.segments()[0]], log);
    assert_eq!(objects[&fixture.bucket.keys(".indexes")[0]][..expected.len()], expected);

    let manifest = r#"{"revision":4,"commit_id":"c","writer":"w","trimmed_to":0,"start_offset":0,"next_offset":30,"leader_epoch":2,"epochs":{"2":[0,20]},"lineage":[[2,0]],"open_transactions":{},"gaps":[{"offsets":{"start":20,"end":30},"undecided":{"8":3},"listed_at":9,"filled_at":null}],"divergences":[],"fence":{"below":2,"raised_at":3},"generation":1,"broker_compacts":true,"unreconciled":false,"cleaning":{"first_dirty":10,"checked_to":20,"tombstones":[{"offsets":{"start":4,"end":6},"since":9}]},"entries":[{"page":{"name":"1xa","level":1,"extent":{"offsets":{"start":0,"end":10},"segments":2,"bytes":5,"max_timestamp":6}}},{"segment":{"name":"00000000000000000010-2xb","offsets":{"start":10,"end":20},"bytes":7,"max_timestamp":8,"uploaded_at":9,"dates":[7,8],"sealed":true,"cleaned":true,"open_since":3,"aborted":{"7":4}}}]}"#;
    let parsed: Manifest = serde_json::from_str(manifest).unwrap();
    parsed.check().unwrap();
    let stored = format!(
        "{{\"version\":1,\"crc32c\":{},\"body\":{manifest}}}\n",
        crate::format::crc32c(manifest.as_bytes())
    );
    assert_eq!(document::encode(&parsed).unwrap(), stored);
    assert!(serde_json::from_str::<Manifest>(&manifest.replace("1xa", "../other")).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..seeded_config() })]

    #[test]
    fn the_index_leads_to_the_batch_at_any_offset(sizes in proptest::collection::vec(1..1_300_000_usize, 1..12)) {
        // Odd offsets are holes.
        let batches: Vec<_> = sizes.iter().zip(0..).map(|(&size, n)| sized(2 * n, size)).collect();
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            let fixture = ArchiveFixture::new();
            fixture.add(&batches).await;
            let history = fixture.history().await;
            for offset in 0..history.manifest.next_offset.0 {
                let fetched = history.fetch(Offset(offset), ReadUncommitted, 1).await.unwrap();
                assert!(fetched.batches().unwrap() == [batches[(offset as usize).div_ceil(2)].clone()], "at {offset}");
            }
        });
    }

    #[test]
    fn any_index_under_a_good_checksum_is_refused_or_round_trips(body: Vec<u8>) {
        let mut bytes = [b"FLIX\0\0\0\x02", &body[..]].concat();
        bytes.extend(crate::format::crc32c(&bytes).to_be_bytes());
        if let Ok(index) = SegmentIndex::decode(&bytes) {
            prop_assert_eq!(SegmentIndex::decode(&index.encode()).unwrap(), index);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_probe_finds_a_store_that_checks_a_condition_and_writes_later() {
    let bucket = Bucket::default();
    bucket.archive().probe().await.unwrap();
    bucket.contents().checks_conditions_on_arrival = true;
    let error = bucket.archive().probe().await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported && error.to_string().contains("arrive together")
    );
    assert_eq!(bucket.keys(""), [""; 0]);
}

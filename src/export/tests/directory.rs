//! A directory must equal the archive after each run, and hold no record twice at any moment.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use ::parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;

use super::*;
use crate::archive::Change;
use crate::base::ErrorKind;
use crate::cleanup::{Merging, Policy};
use crate::export::decode::Format;
use crate::format::EpochHistory;
use crate::maintain::Settings;
use crate::maintain::tests::{round, settings};
use crate::store::Store;
use crate::testing::store::{Bucket, Call, Fault};
use crate::testing::{compacting, orders, system};

/// Twenty records a day, and about fifty in a slice. Every seventh is a day late.
fn days(offsets: Range<i64>, text: &str) -> Vec<Batch> {
    let each = |offset: i64| {
        let time = (1 + offset / 20 - i64::from(offset % 7 == 0)) * 86_400_000;
        let key = Some(offset.to_string().into());
        Record { key, ..record(offset, time, format!("{text}{offset:0130}")) }
    };
    let batch = |base: i64| {
        build(header(base..base + 10), Codec::None, &Vec::from_iter((base..base + 10).map(each)))
    };
    offsets.step_by(10).map(batch).collect()
}

async fn run_with(
    fixture: &ArchiveFixture,
    lake: &Bucket,
    selection: Selection,
    faults: impl Fn(&Call) -> Fault + Send + Sync + 'static,
) -> Result<Arc<Export>> {
    let export = Arc::new(export_of(fixture, selection).await);
    let output = OutputDirectory { store: lake.store(faults), path: None };
    export.to_parquet_directory(output).await?.pop().map_or(Ok(export), Err)
}

/// The offsets and values, in order. None may be there twice.
fn rows(lake: &Bucket) -> Vec<(i64, Option<Vec<u8>>)> {
    let mut rows = Vec::new();
    for key in lake.keys(".parquet") {
        let bytes = lake.contents().objects[&key].clone();
        for batch in ParquetRecordBatchReader::try_new(bytes, 1000).unwrap().map(Result::unwrap) {
            let offsets = batch["offset"].as_primitive::<Int64Type>().values().iter().copied();
            rows.extend(
                offsets.zip(batch["value"].as_binary::<i32>().iter().map(|it| it.map(Vec::from))),
            );
        }
    }
    rows.sort();
    assert!(rows.is_sorted_by(|left, right| left.0 < right.0), "a record is there twice");
    rows
}

/// Runs the export, checks it against the archive, and returns how many files it wrote and removed.
async fn update(fixture: &ArchiveFixture, lake: &Bucket) -> [usize; 2] {
    let before = BTreeSet::from_iter(lake.keys(".parquet"));
    run_with(fixture, lake, Selection::default(), |_| Fault::None).await.unwrap();
    let history = fixture.history().await;
    let records = history.clone().committed_records(history.manifest.offsets());
    let expected = records.map_ok(|it| (it.offset.0, it.value.map(Vec::from)));
    assert_eq!(rows(lake), expected.try_collect::<Vec<_>>().await.unwrap());
    let after = BTreeSet::from_iter(lake.keys(".parquet"));
    lake.take_calls();
    let again = run_with(fixture, lake, Selection::default(), |_| Fault::None).await.unwrap();
    assert_eq!(again.progress.bytes_read.load(Relaxed), 0);
    assert!(lake.take_calls().iter().all(|call| ["get", "list"].contains(&call.operation)));
    [(&after - &before).len(), (&before - &after).len()]
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_change_rewrites_only_the_files_that_it_affects() {
    let (fixture, lake) = (ArchiveFixture::with_page_len(2), Bucket::default());
    fixture.add(&days(0..100, "a")).await;
    fixture.gap(100..120).await;
    fixture.add(&days(120..200, "a")).await;
    fixture.commit(&orders(0), &[Change::AcceptGaps { before: Offset(120) }]).await;
    assert!(update(&fixture, &lake).await[0] > 10);
    fixture.add(&days(200..210, "a")).await;
    assert_eq!(update(&fixture, &lake).await, [2, 0], "new records");
    fixture.add(&days(100..120, "a")).await;
    let [written, removed] = update(&fixture, &lake).await;
    assert!((2..8).contains(&written) && removed < 6, "a filled gap: {written}, {removed}");
    let merging = Settings {
        merging: Merging { below: 1 << 20, up_to: 1 << 20 },
        ..settings(Policy::default())
    };
    tokio::time::advance(Duration::from_secs(7 * 86_400)).await;
    assert!(round(&fixture, &merging).await.concat().contains("merge"));
    assert_eq!(update(&fixture, &lake).await, [0, 0], "a merge");
    fixture.trim(5).await;
    assert_eq!(update(&fixture, &lake).await, [2, 2], "a trim within a slice");
    fixture.trim(70).await;
    assert!(update(&fixture, &lake).await[0] <= 2, "a trim of whole slices");

    fixture.add(&[keyed(0, 210, "150")]).await;
    update(&fixture, &lake).await;
    round(&fixture, &settings(compacting(Duration::from_secs(3600)))).await;
    assert_eq!(update(&fixture, &lake).await, [1, 1], "compaction");
    let lost = lake.keys(".parquet").remove(3);
    lake.contents().objects.remove(&lost);
    assert_eq!(update(&fixture, &lake).await, [1, 0], "a lost file");

    let examined = fixture.history().await.manifest.revision;
    let restart = Change::Restart { lineage: EpochHistory::default(), examined, start: Offset(80) };
    fixture.commit(&orders(0), &[restart]).await;
    fixture.add(&days(80..130, "b")).await;
    update(&fixture, &lake).await;
    assert!(rows(&lake).len() == 50, "a divergence");
}

/// An archive that has changed in several ways since the directory was last brought up to date.
async fn outdated() -> (ArchiveFixture, Bucket) {
    let (fixture, lake) = (ArchiveFixture::new(), Bucket::default());
    fixture.add(&days(0..80, "a")).await;
    fixture.gap(80..120).await;
    fixture.add(&days(120..140, "a")).await;
    fixture.commit(&orders(0), &[Change::AcceptGaps { before: Offset(120) }]).await;
    update(&fixture, &lake).await;
    fixture.add(&days(80..120, "a")).await;
    fixture.trim(15).await;
    fixture.add(&days(140..160, "a")).await;
    (fixture, lake)
}

#[tokio::test(start_paused = true)]
async fn a_kill_at_any_request_leaves_no_duplicate_and_the_next_run_finishes() {
    for last in 0.. {
        let (fixture, lake) = outdated().await;
        let calls = AtomicUsize::new(0);
        let die = move |call: &Call| match call.operation {
            "get" | "list" => Fault::None,
            _ if calls.fetch_add(1, Relaxed) == last => Fault::LoseReply,
            _ => Fault::None,
        };
        if run_with(&fixture, &lake, Selection::default(), die).await.is_ok() {
            return assert!(last > 10);
        }
        rows(&lake);
        fixture.add(&days(160..170, "a")).await;
        update(&fixture, &lake).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_that_stalls_and_is_overtaken_leaves_the_newer_runs_files() {
    for stall_at in 0.. {
        let (fixture, lake) = outdated().await;
        let calls = Arc::new(AtomicUsize::new(0));
        let counted = calls.clone();
        let stall = move |call: &Call| match call.operation {
            "get" | "list" => Fault::None,
            _ if counted.fetch_add(1, Relaxed) == stall_at => Fault::Delay(Duration::from_secs(5)),
            _ => Fault::None,
        };
        let newer = async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            fixture.trim(25).await;
            fixture.add(&days(160..170, "a")).await;
            update(&fixture, &lake).await;
            rows(&lake)
        };
        let (stalled, expected) =
            tokio::join!(run_with(&fixture, &lake, Selection::default(), stall), newer);
        if calls.load(Relaxed) <= stall_at {
            return assert!(stall_at > 10);
        }
        assert_eq!(stalled.err().map(|error| error.kind()), Some(ErrorKind::Conflict));
        assert!(rows(&lake).iter().all(|row| expected.contains(row)), "{stall_at}");
        update(&fixture, &lake).await;
    }
}

#[tokio::test]
async fn only_the_end_of_a_range_may_move_and_only_forward() {
    let (fixture, lake) = (ArchiveFixture::new(), Bucket::default());
    fixture.add(&days(0..100, "a")).await;
    let run = async |from: i64, to: i64| {
        let selection = between(from * 86_400_000, to * 86_400_000);
        run_with(&fixture, &lake, selection.clone(), |_| Fault::None).await?;
        let exported = Vec::from_iter(rows(&lake).into_iter().map(|row| row.0));
        assert_eq!(exported, offsets(&fixture, selection).await?);
        Ok::<_, Error>(exported.len())
    };
    assert_eq!([run(1, 2).await.unwrap(), run(1, 4).await.unwrap()], [20, 60]);
    for (from, to) in [(1, 3), (2, 4), (0, 4)] {
        assert_eq!(run(from, to).await.unwrap_err().kind(), ErrorKind::Usage);
    }
}

/// Ten records of about a sixth of a slice each, as JSON. `extra` is more fields for the first.
fn events(base: i64, extra: &str) -> Batch {
    let each = |offset: i64| {
        let extra = if offset == base { extra } else { "" };
        let value = format!(r#"{{{extra}"n":"{offset:01300}"}}"#);
        Record { key: Some(offset.to_string().into()), ..record(offset, 1000, value) }
    };
    build(header(base..base + 10), Codec::None, &Vec::from_iter((base..base + 10).map(each)))
}

#[tokio::test(start_paused = true)]
async fn a_json_fields_name_goes_with_the_last_record_that_has_it() {
    let (fixture, lake) = (ArchiveFixture::new(), Bucket::default());
    // Returns the names that are anywhere in the directory, and how many batches were read.
    let run = async || {
        let mut export = export_of(&fixture, Selection::default()).await;
        export.decoders[1] = Some(Decoder::new(Format::Json, &[], None, None).unwrap());
        let export = Arc::new(export);
        let output = OutputDirectory { store: lake.store(|_| Fault::None), path: None };
        assert!(export.to_parquet_directory(output).await.unwrap().is_empty());
        let objects = Vec::from_iter(lake.contents().objects.values().cloned());
        let text = objects.iter().map(|it| zstd::decode_all(&it[..]).unwrap_or(it.to_vec()));
        let text = String::from_utf8_lossy(&text.flatten().collect::<Vec<_>>()).into_owned();
        let names =
            ["alice", "bobby", "carol", "by_name"].into_iter().filter(|it| text.contains(it));
        (Vec::from_iter(names).join(" "), export.progress.bytes_read.load(Relaxed) / 13_000)
    };
    let extras = [
        r#""alice":1,"#,
        "",
        r#""by_name":[{"bobby":1}],"#,
        r#""by_name":[{"bobby":2}],"#,
        r#""by_name":[{"carol":1}],"#,
    ];
    for (extra, base) in extras.into_iter().chain([""; 15]).zip((0..).step_by(10)) {
        fixture.add(&[events(base, extra)]).await;
    }
    assert_eq!(run().await.0, "alice bobby carol by_name");
    fixture.trim(1).await;
    assert_eq!(run().await.0, "bobby carol by_name", "a trim");
    fixture.trim(12).await;
    let (names, batches) = run().await;
    assert!(names == "bobby carol by_name" && batches < 5, "a trim that takes no field: {batches}");

    let settings_before = lake.contents().objects["orders/_frostline/settings.json.zst"].clone();
    fixture.add(&[events(200, "")]).await;
    assert!(run().await.1 < 5, "new records");
    assert_eq!(lake.contents().objects["orders/_frostline/settings.json.zst"], settings_before);

    for (key, base, expected) in
        [("30", 210, "bobby carol by_name"), ("20", 211, "carol by_name"), ("40", 212, "")]
    {
        fixture.add(&[keyed(0, base, key)]).await;
        round(&fixture, &settings(compacting(Duration::from_secs(3600)))).await;
        assert_eq!(run().await.0, expected, "the compaction of {key}");
        assert_eq!(run().await.1, 0);
    }
}

async fn run_as_json(fixture: &ArchiveFixture, lake: Store, partition: Option<i32>) -> Vec<String> {
    let mut export = export_of(fixture, Selection::default()).await;
    export.decoders[1] = Some(Decoder::new(Format::Json, &[], None, None).unwrap());
    export.partition = partition.map(PartitionIndex);
    let output = OutputDirectory { store: lake, path: None };
    let errors = Arc::new(export).to_parquet_directory(output).await.unwrap();
    errors.iter().map(Error::to_string).collect()
}

/// How many rows there are, and the value's fields, which must be the same in all files.
fn rows_and_fields(lake: &Bucket) -> (usize, BTreeSet<String>) {
    let (mut rows, mut types) = (0, BTreeSet::new());
    for key in lake.keys(".parquet") {
        let bytes = lake.contents().objects[&key].clone();
        for batch in ParquetRecordBatchReader::try_new(bytes, 1000).unwrap().map(Result::unwrap) {
            rows += batch.num_rows();
            assert_eq!(batch["value_error"].null_count(), batch.num_rows());
            types.insert(batch["value"].as_struct().fields().clone());
        }
    }
    assert_eq!(types.len(), 1, "{types:?}");
    (rows, types.iter().flatten().map(|field| field.name().clone()).collect())
}

fn names(names: &str) -> BTreeSet<String> {
    names.split(' ').map(str::to_owned).collect()
}

#[tokio::test(start_paused = true)]
async fn new_columns_reach_the_files_of_a_partition_that_is_not_selected_or_has_a_gap() {
    let (fixture, lake) = (ArchiveFixture::new(), Bucket::default());
    let run = async |partition| run_as_json(&fixture, lake.store(|_| Fault::None), partition).await;
    fixture.add(&[events(0, r#""a":1,"#)]).await;
    fixture.add_to(&orders(1), &[events(0, r#""a":1,"b":1,"#)]).await;
    assert!(run(Some(0)).await.is_empty());
    fixture.add(&[events(10, "")]).await;
    assert!(run(Some(1)).await.is_empty());
    assert_eq!(rows_and_fields(&lake), (20, names("a b n")));

    fixture.gap(20..30).await;
    fixture.add(&[events(30, r#""c":1,"#)]).await;
    fixture.add_to(&orders(1), &[events(10, r#""d":1,"#)]).await;
    assert!(run(None).await.concat().contains("are a gap"));
    assert_eq!(rows_and_fields(&lake), (30, names("a b d n")));

    // The record that was known to have `a` goes, and the other partition still has one.
    fixture.commit(&orders(1), &[Change::Trim { before: Offset(1) }]).await;
    assert!(run(Some(1)).await.is_empty());
    assert_eq!(rows_and_fields(&lake), (29, names("a d n")));
}

#[tokio::test(start_paused = true)]
async fn runs_for_single_partitions_agree_on_the_columns_however_they_overlap() {
    for seed in 0..30 {
        let (fixture, lake) = (ArchiveFixture::new(), Bucket::default());
        for (index, name) in (0..).zip(["a", "b", "c"]) {
            fixture.add_to(&orders(index), &[events(0, &format!(r#""{name}":1,"#))]).await;
        }
        let run = |index: i32| {
            let system = system(fixture.began, 3 * seed + index as u64);
            let longest = Duration::from_millis(1 << ((seed + index as u64 * 3) % 8));
            run_as_json(
                &fixture,
                lake.store(move |_| Fault::Delay(system.jitter(longest))),
                Some(index),
            )
        };
        assert_eq!(futures::future::join_all((0..3).map(run)).await.concat(), [""; 0], "{seed}");
        assert_eq!(rows_and_fields(&lake), (30, names("a b c n")), "{seed}");
    }
}

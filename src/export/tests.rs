//! Exports from an archive in memory. The end-to-end tests ask other programs for their opinion.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::latest::LatestOffsets;
use super::*;
use crate::base::Timestamp;
use crate::format::MarkerType::{Abort, Commit};
use crate::format::{Batch, Codec, Offset};
use crate::testing::batches::{build, edge_case_records, header, keyed, marker, record};
use crate::testing::{ArchiveFixture, Layout, seeded_config};

#[cfg(feature = "parquet")]
mod directory;

pub(super) async fn export_of(fixture: &ArchiveFixture, selection: Selection) -> Export {
    let archive = fixture.bucket.archive();
    let topic = archive.topic("orders").await.unwrap().unwrap();
    let (decoders, progress) = ([None, None], Progress::default());
    Export { archive, keys: None, topic, partition: None, selection, decoders, progress }
}

pub(super) async fn text_of(export: Export) -> Result<String> {
    let dir = tempfile::tempdir().unwrap();
    let output = OutputFile::at_path(&dir.path().join("out"))?;
    Arc::new(export).to_json_lines(&output).await?;
    output.finish().await?;
    Ok(std::fs::read_to_string(dir.path().join("out")).unwrap())
}

async fn offsets(fixture: &ArchiveFixture, selection: Selection) -> Result<Vec<i64>> {
    let text = text_of(export_of(fixture, selection).await).await?;
    let offset = |line| serde_json::from_str::<Value>(line).unwrap()["offset"].as_i64().unwrap();
    Ok(text.lines().map(offset).collect())
}

fn between(from: i64, to: i64) -> Selection {
    Selection {
        from_time: Some(Timestamp(from)),
        to_time: Some(Timestamp(to)),
        ..Default::default()
    }
}

fn at_times(base: i64, times: &[i64], codec: Codec) -> Batch {
    let records =
        Vec::from_iter(times.iter().zip(base..).map(|(&time, offset)| record(offset, time, "v")));
    build(header(base..base + times.len() as i64), codec, &records)
}

#[tokio::test]
async fn a_line_keeps_every_byte_and_has_no_control_character() {
    let fixture = ArchiveFixture::new();
    let mut records = edge_case_records(0);
    records.push(record(3, -1, "\"\n\u{1b}[2J\u{7f}\u{9b}£"));
    fixture.add(&[build(header(0..4), Codec::Lz4, &records)]).await;
    let text = text_of(export_of(&fixture, Selection::default()).await).await.unwrap();
    assert!(text.chars().all(|it| it == '\n' || !it.is_control()));
    let line = |offset: i64, timestamp, key, value, headers| json!({"topic": "orders", "partition": 0, "offset": offset, "timestamp": timestamp, "key": key, "value": value, "headers": headers});
    let headers = json!([["trace", "a"], ["trace", null], ["trace", ""]]);
    let expected = [
        line(0, json!(1_798_000_000_000_i64), json!(null), json!(""), json!([])),
        line(1, json!(0), json!(""), json!(null), json!([])),
        line(2, json!(5), json!("k"), json!({"base64": "/wCA"}), headers),
        line(3, json!(null), json!(null), json!("\"\n\u{1b}[2J\u{7f}\u{9b}£"), json!([])),
    ];
    assert_eq!(Vec::from_iter(text.lines().map(|it| it.parse::<Value>().unwrap())), expected);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, ..seeded_config() })]

    #[test]
    fn a_time_range_has_exactly_its_records_and_reads_no_segment_without_one_near(
        segments in prop::collection::vec((prop::collection::vec(-1..60_i64, 1..4), 0..4_usize), 1..12),
        from in 0..60_i64,
        len in 1..20_i64,
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let mut fixture = ArchiveFixture::with_page_len(2);
            let mut times = Vec::new();
            let mut may_match = 0;
            for (segment, kind) in &segments {
                fixture = fixture.storing(if *kind == 0 { Layout::FormatOne } else { Layout::Plain });
                let codec = [Codec::None, Codec::None, Codec::Gzip, Codec::Zstd][*kind];
                fixture.add(&[at_times(times.len() as i64, segment, codec)]).await;
                times.extend(segment);
                let starts_in_time = *kind == 0 || segment.iter().any(|&it| it < from + len);
                may_match += usize::from(starts_in_time && segment.iter().any(|&it| it >= from));
            }
            fixture.bucket.take_calls();
            let expected = (0..).zip(times).filter(|(_, time)| (from..from + len).contains(time));
            let expected = Vec::from_iter(expected.map(|(offset, _): (i64, i64)| offset));
            assert_eq!(offsets(&fixture, between(from, from + len)).await.unwrap(), expected);
            let read = fixture.bucket.take_calls().into_iter().filter(|call| call.is_on_segment());
            assert_eq!(std::collections::BTreeSet::from_iter(read.map(|call| call.key)).len(), may_match);
        });
    }

    #[test]
    fn keys_that_went_to_the_file_keep_their_last_offset(
        records in prop::collection::vec((0..40_u8, any::<bool>()), 0..200),
        max_keys in 8..50_usize,
    ) {
        let mut latest = LatestOffsets::holding(max_keys);
        let mut model = std::collections::BTreeMap::new();
        for ((key, has_value), offset) in records.into_iter().zip(1_u64 << 40..) {
            latest.set(&[key], has_value.then_some(Offset(offset as i64))).unwrap();
            model.insert(key, has_value.then_some(offset));
        }
        prop_assert_eq!(latest.into_offsets().unwrap(), model.into_values().flatten().collect());
    }
}

#[tokio::test]
async fn a_gap_is_an_error_wherever_it_may_hold_records_of_the_range() {
    let fixture = ArchiveFixture::new();
    fixture.add(&[at_times(0, &[10, 20], Codec::None)]).await;
    fixture.gap(2..4).await;
    fixture.add(&[at_times(4, &[50, 60], Codec::None)]).await;
    let from = |offset| Selection { from_offset: Some(Offset(offset)), ..between(0, 99) };
    let to = |offset| Selection { to_offset: Some(Offset(offset)), ..between(0, 99) };
    assert_eq!(offsets(&fixture, from(4)).await.unwrap(), [4, 5]);
    assert_eq!(offsets(&fixture, to(2)).await.unwrap(), [0, 1]);
    // Whatever its neighbours' timestamps are, it may hold a late record or an early one.
    let times = [(0, 5), (0, 20), (30, 40), (51, 99), (70, 99)].map(|(from, to)| between(from, to));
    for selection in times.into_iter().chain([from(3), to(3), Selection::default()]) {
        let error = offsets(&fixture, selection).await.unwrap_err().to_string();
        assert!(error.contains("are a gap") && error.contains("accept-gap"), "{error}");
    }
}

#[tokio::test]
async fn a_range_that_may_begin_before_the_archive_gets_a_note() {
    let fixture = ArchiveFixture::new();
    for (base, times) in [(0, [10, 20]), (2, [30, 40]), (4, [50, 60])] {
        fixture.add(&[at_times(base, &times, Codec::None)]).await;
    }
    fixture.trim(3).await;
    let to_offset = Selection { to_offset: Some(Offset(2)), ..Default::default() };
    let from_start = Selection { from_offset: Some(Offset(3)), ..between(0, 99) };
    for (selection, has_note) in [
        (between(0, 15), true),
        (between(30, 99), true),
        (to_offset, true),
        (between(41, 99), false),
        (from_start, false),
        (Selection::default(), false),
    ] {
        let export = Arc::new(export_of(&fixture, selection).await);
        export.plan_all().await.unwrap();
        let expected = has_note.then_some("orders-0: the archive starts at offset 3");
        assert_eq!(export.progress.notes(), Vec::from_iter(expected));
    }
}

#[tokio::test]
async fn latest_is_the_table_as_of_the_ranges_end() {
    let fixture = ArchiveFixture::new();
    fixture.add(&[keyed(0, 0, "a=1 b=1 c=1 b"), keyed(7, 4, "a=2 c"), marker(7, 6, Abort)]).await;
    fixture.add(&[keyed(8, 7, "c=3"), marker(8, 8, Commit), at_times(9, &[1], Codec::None)]).await;
    let latest = Selection { latest: true, ..Default::default() };
    assert_eq!(offsets(&fixture, latest.clone()).await.unwrap(), [0, 7]);
    let earlier = Selection { to_time: Some(Timestamp(1003)), ..latest.clone() };
    assert_eq!(offsets(&fixture, earlier).await.unwrap(), [0, 1, 2]);
    let keys = vec![b"b".to_vec(), b"c".to_vec()];
    assert_eq!(offsets(&fixture, Selection { keys, ..latest }).await.unwrap(), [7]);
}

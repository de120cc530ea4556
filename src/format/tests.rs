//! Tests of the parsers and writers of Kafka's formats, and of Frostline's JSON files.

use bytes::Bytes;
use proptest::prelude::*;

use super::index::SparseIndexes;
use super::*;
use crate::base::{ErrorKind, Timestamp};
use crate::testing::batches::{build, compress, edge_case_records, header, plain, record};
use crate::testing::seeded_config;

fn reparse(bytes: impl Into<Bytes>) -> Result<Vec<Record>, Malformed> {
    let batch = batches(bytes.into()).next().ok_or(Malformed::Truncated)??;
    batch.check_crc()?;
    batch.records()?.collect()
}

fn with_body(codec: Codec, body: &[u8]) -> Bytes {
    BatchHeader { attributes: codec as u16, count: 1, ..header(0..1) }.encode(body).bytes
}

#[test]
fn the_checksum_is_crc32c() {
    assert_eq!(crc32c(b"123456789"), 0xe306_9283);
}

#[test]
fn every_field_survives_every_codec() {
    for codec in Codec::ALL {
        assert_eq!(
            reparse(build(header(7..10), codec, &edge_case_records(7)).bytes),
            Ok(edge_case_records(7)),
            "{codec:?}"
        );
    }
}

#[test]
fn xerial_snappy_spans_blocks() {
    let body =
        build(header(0..1), Codec::None, &[record(0, 5, "split in two")]).bytes.slice(HEADER_LEN..);
    let mut framed = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01".to_vec();
    for block in body.chunks(9).map(|half| compress(Codec::Snappy, half)) {
        framed.extend((block.len() as u32).to_be_bytes().into_iter().chain(block));
    }
    assert_eq!(
        reparse(with_body(Codec::Snappy, &framed)).unwrap()[0].value,
        Some("split in two".into())
    );
}

#[test]
fn log_append_time_overrides_each_records_own() {
    let header = BatchHeader { attributes: BatchHeader::LOG_APPEND_TIME, ..header(0..2) };
    let records =
        reparse(build(header, Codec::None, &[record(0, 9, ""), record(1, 3, "")]).bytes).unwrap();
    assert_eq!(records.iter().map(|record| record.timestamp.0).collect::<Vec<_>>(), [9, 9]);
}

#[test]
fn decompression_stops_at_its_cap() {
    let mebibyte = compress(Codec::Zstd, &vec![0; 1 << 20]);
    assert_eq!(reparse(with_body(Codec::Zstd, &mebibyte.repeat(257))), Err(Malformed::TooLarge));
    // Snappy states its length up front: here 2 GiB, and then 200 MiB from five bytes.
    assert_eq!(
        reparse(with_body(Codec::Snappy, &[0x80, 0x80, 0x80, 0x80, 8])),
        Err(Malformed::TooLarge)
    );
    assert_eq!(
        reparse(with_body(Codec::Snappy, &[0x80, 0x80, 0x80, 100, 0])),
        Err(Malformed::Truncated)
    );
}

#[test]
fn old_message_formats_are_reported_with_their_magic() {
    for magic in [0, 1] {
        let message = [&[0; 11][..], &[14, 1, 2, 3, 4, magic], &[0; 9]].concat();
        assert_eq!(BatchHeader::parse(&message), Err(Malformed::LegacyMagic(magic)));
    }
}

#[test]
fn a_fillers_record_lies_below_the_requested_offset_and_its_span_is_capped() {
    let filler = filler_batch(Offset(5)..Offset(9));
    assert_eq!(BatchHeader::parse(&filler.bytes).unwrap().offsets(), Offset(4)..Offset(9));
    assert_eq!(filler.records().unwrap().next().unwrap().unwrap().offset, Offset(4));
    let far = filler_batch(Offset(1)..Offset(1 << 40));
    assert_eq!(BatchHeader::parse(&far.bytes).unwrap().next_offset(), Offset(i32::MAX.into()));
}

#[test]
fn only_live_replicas_are_partitions() {
    let parse =
        |name| names::parse_partition_dir(name).map(|(topic, index)| (topic.to_string(), index.0));
    assert_eq!(parse("a-b.c-12"), Some(("a-b.c".into(), 12)));
    for other in [
        "a-0.0f1e-delete",
        "a-0.0f1e-future",
        "a-0.0f1e-stray",
        "__cluster_metadata-0",
        "a-+1",
        "-1",
        "..-1",
        "lost+found",
    ] {
        assert_eq!(parse(other), None, "{other}");
    }
}

#[test]
fn checkpoints_name_what_is_wrong() {
    let parse =
        |text| checkpoint::parse_offsets(text).map(|all| all.into_values().collect::<Vec<_>>());
    assert_eq!(parse("0\r\n1\r\norders 3 99\r\n"), Ok(vec![Offset(99)]));
    assert_eq!(parse(""), Ok(Vec::new()));
    for (text, complaint) in
        [("1\n0\n", "version"), ("0\n2\norders 0 1\n", "count"), ("0\n1\norders 0\n", "line 3")]
    {
        assert!(parse(text).unwrap_err().to_string().contains(complaint), "{text:?}");
    }
    assert!(checkpoint::parse_epochs("0\n2\n3 10\n2 20\n").is_err());
}

#[test]
fn documents_detect_damage_and_each_kind_has_its_own_versions() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct AtTwo(u8);
    impl Document for AtTwo {
        const KIND: FileKind = FileKind::MANIFEST;
    }
    let text = String::from_utf8(document::encode(&AtTwo(100)).unwrap().into()).unwrap();
    let read = |text: String| document::decode::<AtTwo>(text.as_bytes()).map(|body| body.0);
    let at = |version: u32| read(text.replace(":2,", &format!(":{version},")));
    assert_eq!([1, 2].map(|version| at(version).unwrap()), [100; 2]);
    assert_eq!(read(text.replace(":100}", ":101}")).unwrap_err().kind(), ErrorKind::Damaged);
    assert_eq!(at(0).unwrap_err().kind(), ErrorKind::Damaged);
    let newer = read(r#"{"version":3,"layout":"new"}"#.into()).unwrap_err();
    assert_eq!(newer.kind(), ErrorKind::Unsupported);
    assert!(newer.to_string().contains("manifest format version 3"), "{newer}");
    assert_eq!(FileKind::GARBAGE.check(2).unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn sparse_indexes_follow_the_brokers_rule() {
    let mut indexes = SparseIndexes::new(Offset(100));
    for base in (100..140).step_by(10) {
        indexes.append(&BatchHeader { len: 3000, ..plain(base..base + 10, 0).header });
    }
    assert_eq!(indexes.offset_index(), [29_i32.to_be_bytes(), 6000_i32.to_be_bytes()].concat());
    let entry = |time: i64, offset: i32| [&time.to_be_bytes()[..], &offset.to_be_bytes()].concat();
    assert_eq!(indexes.time_index(), [entry(1129, 29), entry(1139, 39)].concat());
}

/// A record's distance from the previous offset, its timestamp, its key and its value.
fn any_record() -> impl Strategy<Value = (i64, i64, Option<Vec<u8>>, Option<Vec<u8>>)> {
    let bytes = || proptest::option::of(proptest::collection::vec(any::<u8>(), 0..200));
    (1..1000_i64, 0..1_i64 << 50, bytes(), bytes())
}

proptest! {
    #![proptest_config(seeded_config())]

    #[test]
    fn records_round_trip(codec in 0..5_usize, fields in proptest::collection::vec(any_record(), 1..20)) {
        let mut offset = 0;
        let records: Vec<_> = fields.into_iter().map(|(step, time, key, value)| {
            offset += step;
            Record { key: key.map(Into::into), value: value.map(Into::into), ..record(offset, time, "") }
        }).collect();
        prop_assert_eq!(reparse(build(header(0..offset + 1), Codec::ALL[codec], &records).bytes), Ok(records));
    }

    #[test]
    fn a_flipped_bit_past_the_epoch_never_goes_unnoticed(codec in 0..5_usize, at: proptest::sample::Index, bit in 0..8_u8) {
        let mut bytes = build(header(0..3), Codec::ALL[codec], &edge_case_records(0)).bytes.to_vec();
        let at = 16 + at.index(bytes.len() - 16);
        bytes[at] ^= 1 << bit;
        prop_assert!(reparse(bytes).is_err());
    }

    #[test]
    fn any_body_under_a_good_checksum_gives_its_count_or_an_error(codec in 0..5_usize, body: Vec<u8>) {
        let parsed = reparse(with_body(Codec::ALL[codec], &body));
        prop_assert!(parsed.is_err() || parsed.is_ok_and(|records| records.len() == 1));
    }

    #[test]
    fn epoch_lookups_agree_with_a_scan(steps in proptest::collection::vec((1..4, 0..20_i64), 0..8), probe in 0..150_i64) {
        let mut epoch = 0;
        let mut start = 0;
        let entries: Vec<_> = steps.iter().map(|(epoch_step, offset_step)| {
            epoch += epoch_step;
            start += offset_step;
            (LeaderEpoch(epoch), Offset(start))
        }).collect();
        let history = EpochHistory::try_from(entries.clone()).unwrap();
        let expected = entries.iter().rfind(|(_, start)| start.0 <= probe).map(|(epoch, _)| *epoch);
        prop_assert_eq!(history.epoch_at(Offset(probe)), expected);
        prop_assert_eq!(checkpoint::parse_epochs(&checkpoint::write_epochs(&history)), Ok(history));
    }
}

fn scanned(batch: &Batch) -> Result<Vec<(Offset, Timestamp, bool)>, Malformed> {
    let mut seen = Vec::new();
    batch.scan::<()>(|record| {
        seen.push((record.offset, record.timestamp, record.has_key));
        std::ops::ControlFlow::Continue(())
    })?;
    Ok(seen)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..seeded_config() })]

    #[test]
    fn a_scan_accepts_exactly_what_parsing_accepts(
        codec in 0..5_usize,
        edits in proptest::collection::vec((any::<proptest::sample::Index>(), any::<u8>()), 0..3),
        extra in -2..3_isize,
    ) {
        let plain = build(header(0..3), Codec::None, &edge_case_records(0));
        let mut body = plain.bytes[HEADER_LEN..].to_vec();
        edits.iter().for_each(|(at, byte)| *at.get_mut(&mut body) = *byte);
        body.resize(body.len().saturating_add_signed(extra), 0);
        let batch = plain.header.with_codec(Codec::ALL[codec]).encode(&compress(Codec::ALL[codec], &body));
        let parsed = reparse(batch.bytes.clone()).ok().map(|records| {
            records.iter().map(|r| (r.offset, r.timestamp, r.key.is_some())).collect::<Vec<_>>()
        });
        prop_assert_eq!(scanned(&batch).ok(), parsed);
    }
}

#[test]
fn a_scan_stops_at_the_decompression_cap() {
    let mut start = Vec::new();
    // The record's length, its attributes and deltas, a null key, and the value's length.
    [300 << 20, 0, 0, 0, -1, 299 << 20].into_iter().for_each(|n| record::put_varint(&mut start, n));
    let zeros = compress(Codec::Zstd, &vec![0; 1 << 20]).repeat(300);
    let bytes = with_body(Codec::Zstd, &[compress(Codec::Zstd, &start), zeros].concat());
    assert_eq!(scanned(&batches(bytes).next().unwrap().unwrap()), Err(Malformed::TooLarge));
}

#[test]
fn a_decoders_memory_follows_the_largest_window_or_block() {
    let zstd_with_window = |log| {
        let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
        encoder.window_log(log).unwrap();
        std::io::Write::write_all(&mut encoder, b"records").unwrap();
        encoder.finish().unwrap()
    };
    let mebibytes = |codec, input: &[u8]| Decoder::memory(codec, input) >> 20;
    assert_eq!(mebibytes(Codec::Zstd, &[21, 27, 20].map(zstd_with_window).concat()), 128);
    assert_eq!(mebibytes(Codec::Zstd, &zstd_with_window(21)), 2);
    assert_eq!(mebibytes(Codec::Snappy, &compress(Codec::Snappy, &vec![0; 5 << 20])), 5);
    assert_eq!(mebibytes(Codec::Lz4, &compress(Codec::Lz4, &vec![0; 5 << 20])), 0);
    assert_eq!(mebibytes(Codec::Lz4, &[0x04, 0x22, 0x4d, 0x18, 0x60, 0x70]), 12);
}

#[test]
fn records_that_span_blocks_survive_any_recompression() {
    let records: Vec<_> = (0..9).map(|nth| record(nth, nth, vec![nth as u8; 30_000])).collect();
    for (from, to) in Codec::ALL.into_iter().flat_map(|from| Codec::ALL.map(|to| (from, to))) {
        let batch = build(header(0..9), from, &records);
        let stored = batch.recompress(to.into(), usize::MAX).unwrap().unwrap();
        assert_eq!(stored, build(header(0..9), to, &records));
        assert_eq!(reparse(stored.bytes), Ok(records.clone()));
        assert_eq!(batch.recompress(to.into(), stored.header.len - 1), Ok(None));
    }
}

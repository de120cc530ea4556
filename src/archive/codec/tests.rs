//! Format 2, byte for byte and under damage.

use std::sync::Arc;

use bytes::Bytes;
use proptest::prelude::*;

use super::decode::{WINDOW_LEN, check_and_index};
use super::*;
use crate::archive::{Archive, CachedChunk, Segment, SegmentIndex};
use crate::base::{ErrorKind, Position, System};
use crate::format::index::SparseIndexes;
use crate::format::{Batch, HEADER_LEN, Malformed, Offset, crc32c};
use crate::log::RecordBytes;
use crate::replay::History;
use crate::replay::Isolation::ReadUncommitted;
use crate::store::{Store, StoreUrl};
use crate::testing::batches::{noise, plain, sized, tens};
use crate::testing::{ArchiveFixture, Layout, consumer, orders, seeded_config};

struct Stored {
    fixture: ArchiveFixture,
    segment: Segment,
    index: Arc<SegmentIndex>,
    object: Bytes,
}

async fn store(layout: Layout, batches: &[Batch]) -> Stored {
    let fixture = ArchiveFixture::new().storing(layout);
    fixture.add(batches).await;
    let History { partition, manifest, .. } = fixture.history().await;
    let segment = partition.segments(&manifest.entries).await.unwrap().remove(0);
    let index = partition.index(&segment).await.unwrap();
    let object = fixture.bucket.contents().objects[&partition.segment_key(&segment)].clone();
    Stored { fixture, segment, index, object }
}

fn kafka_file(batches: &[Batch]) -> Vec<u8> {
    batches.iter().flat_map(|batch| batch.bytes.to_vec()).collect()
}

#[tokio::test]
async fn the_layout_does_not_drift() {
    let batch = plain(0..2, 0);
    let Stored { object, segment, index, .. } =
        store(Layout::Plain, std::slice::from_ref(&batch)).await;
    let header = |form: u8, stored: [usize; 2], position: usize, contents: &[u8]| {
        let mut out = [b"\x5a\x2a\x4d\x18\x2e\0\0\0FLSG\x02", &[form][..], &[0; 8]].concat();
        for [position, len] in [stored, [position, contents.len()]] {
            out.extend(
                (position as u64).to_be_bytes().into_iter().chain((len as u32).to_be_bytes()),
            );
        }
        out.extend(crc32c(contents).to_be_bytes());
        out.extend(crc32c(&out).to_be_bytes());
        out
    };
    assert_eq!(batch.bytes.len(), 81);
    let frame = b"\x28\xb5\x2f\xfd\x80\x38\x51\0\0\0\x89\x02\0";
    let mut entries = b"FLIX\0\0\0\x02\0\0\0\x01\0\0\0\x51".to_vec();
    entries.extend([2_i64, 1001].map(i64::to_be_bytes).concat());
    entries.extend([&index.chunks[0].crc.to_be_bytes()[..], &[1, 0, 0, 0, 148]].concat());
    entries.extend([1000_i64, 1001].map(i64::to_be_bytes).concat());
    entries.extend([0; 12]);
    entries.extend(crc32c(&entries).to_be_bytes());
    let index_header = header(3, [148, 189], 81, &entries);
    let expected = [
        &header(1, [0, 148], 0, &batch.bytes)[..],
        frame,
        &batch.bytes,
        &index_header,
        b"\x5a\x2a\x4d\x18\x49\0\0\0",
        &entries,
        &index_header,
    ];
    assert_eq!(object, expected.concat());
    assert_eq!(
        serde_json::to_string(&segment.stored).unwrap(),
        r#"{"bytes":337,"index_bytes":189}"#
    );
}

#[tokio::test]
async fn only_the_chunks_that_shrink_are_compressed_and_the_others_cost_next_to_nothing() {
    let shrinks = |offset| (3..5).contains(&offset) || offset == 7;
    let each =
        (0..9).map(
            |offset| if shrinks(offset) { sized(offset, 900_000) } else { noise(offset, 900_000) },
        );
    let batches = Vec::from_iter(each);
    let Stored { index, .. } = store(Layout::Compressed, &batches).await;
    for (chunk, offset) in index.chunks.iter().zip(0..) {
        let (form, longest) =
            if shrinks(offset) { (Form::Compressed, 1000) } else { (Form::Plain, chunk.len + 100) };
        assert!(chunk.stored.form == form && chunk.stored.len <= longest, "{chunk:?}");
    }
    let Stored { index, .. } = store(Layout::Plain, &batches).await;
    assert!(index.chunks.iter().all(|chunk| chunk.stored.form == Form::Plain));
}

#[tokio::test]
async fn repeats_that_no_sample_shows_are_found_too() {
    let value = noise(0, 40_000).records().unwrap().next().unwrap().unwrap().value.unwrap();
    let repeating = |offset| {
        let record = crate::testing::batches::record(offset, 0, value.repeat(20));
        crate::testing::batches::header(offset..offset + 1).fill(&[record]).unwrap()
    };
    let batches = Vec::from_iter([noise(0, 800_000)].into_iter().chain((1..66).map(repeating)));
    let Stored { index, .. } = store(Layout::Compressed, &batches).await;
    assert!(index.chunks[64..].iter().all(|chunk| chunk.stored.form == Form::Compressed));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_plain_chunk_in_a_local_store_is_served_from_its_file() {
    let batches = [noise(0, 300_000), noise(1, 700_000), sized(2, 900_000)];
    let Stored { fixture, .. } = store(Layout::Compressed, &batches).await;
    let dir = tempfile::tempdir().unwrap();
    for (key, bytes) in fixture.bucket.contents().objects.clone() {
        let path = dir.path().join(key);
        std::fs::create_dir_all(path.parent().unwrap())
            .and_then(|()| std::fs::write(path, bytes))
            .unwrap();
    }
    let store = Store::open(&StoreUrl::File(dir.path().into()), &[], &Default::default()).unwrap();
    let archive = Archive::new(store, System::real(), 8 << 20);
    let history = History::load(archive.partition(orders(0))).await.unwrap();
    for (batch, offset) in batches.iter().zip(0..) {
        let fetched = history.fetch(Offset(offset), ReadUncommitted, 1).await.unwrap();
        assert_eq!(matches!(fetched.records[..], [RecordBytes::File(_)]), offset < 2);
        assert!(fetched.batches().unwrap() == [batch.clone()]);
    }
}

#[tokio::test]
async fn no_flipped_bit_changes_what_is_read_and_hardly_any_goes_unnoticed() {
    let batches = tens(0..30, 0);
    for layout in [Layout::Plain, Layout::Compressed, Layout::Encrypted] {
        let Stored { fixture, object, .. } = store(layout, &batches).await;
        let key = fixture.bucket.segments().remove(0);
        let mut unnoticed = 0;
        for at in 0..object.len() {
            fixture.bucket.edit(&key, |bytes| {
                bytes.copy_from_slice(&object);
                bytes[at] ^= 1 << (at % 8);
            });
            match fixture.history().await.fetch(Offset(0), ReadUncommitted, 1 << 20).await {
                Ok(fetched) => {
                    assert_eq!(fetched.batches().unwrap(), batches);
                    unnoticed += 1;
                }
                Err(error) => assert!(
                    error.kind() == ErrorKind::Damaged && error.to_string().contains(&key),
                    "{error}"
                ),
            }
        }
        // A zstd frame has a few bits that change nothing.
        assert!(
            unnoticed <= if layout == Layout::Compressed { 4 } else { 0 },
            "{layout:?}: {unnoticed}"
        );
    }
}

#[test]
fn a_chunk_that_inflates_past_its_stated_size_or_short_of_it_is_refused() {
    let stated = vec![0; 100_000];
    for len in [stated.len() - 1, stated.len(), stated.len() + 1, 1 << 30] {
        let mut frame = Vec::new();
        // As a stream, so that the frame does not state a size of its own.
        zstd::stream::copy_encode(
            std::io::Read::take(std::io::repeat(0), len as u64),
            &mut frame,
            -5,
        )
        .unwrap();
        let piece = Piece {
            form: Form::Compressed,
            key: None,
            stored_position: Position(0),
            stored_len: (PIECE_HEADER_LEN + frame.len()) as u64,
            position: Position(0),
            len: stated.len() as u64,
            crc: crc32c(&stated),
        };
        assert!(piece.is_possible());
        let decoded =
            PieceDecoder::with_bytes(piece, &[piece.header(), frame].concat()).finish(None);
        let expected = match len.cmp(&stated.len()) {
            std::cmp::Ordering::Less => Err(Malformed::Checksum),
            std::cmp::Ordering::Equal => Ok(stated.len()),
            _ => Err(Malformed::invalid("a chunk does not decompress to its stated size")),
        };
        assert_eq!(decoded.map(|bytes| bytes.len()), expected);
    }
}

#[tokio::test]
async fn a_newer_segment_format_is_refused_by_name() {
    let Stored { fixture, segment, .. } = store(Layout::Plain, &tens(0..10, 0)).await;
    fixture.bucket.edit(&fixture.bucket.segments()[0], |bytes| {
        let header =
            &mut bytes[segment.stored.unwrap().index_range().start as usize..][..PIECE_HEADER_LEN];
        header[12] = 3;
        let (covered, crc) = header.split_last_chunk_mut().unwrap();
        *crc = crc32c(covered).to_be_bytes();
    });
    let error = fixture.history().await.fetch(Offset(0), ReadUncommitted, 1).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported
            && error.to_string().contains("segment format version 3"),
        "{error}"
    );
}

#[tokio::test]
async fn an_archived_object_inside_a_record_is_not_taken_for_the_next_chunk() {
    let inner = store(Layout::Plain, &tens(0..10, 0)).await.object;
    let record = crate::testing::batches::record(0, 0, inner);
    let outer = [crate::testing::batches::header(0..1).fill(&[record]).unwrap(), noise(1, 1 << 20)];
    let mut object = store(Layout::Plain, &outer).await.object.to_vec();
    object[0] ^= 1;
    let mut chunks = ChunkRecovery::new(Arc::new(Bytes::from(object)), None);
    let found = Vec::from_iter(std::iter::from_fn(|| chunks.next().unwrap()));
    assert!(
        matches!(&found[..], [Recovered::Damage(_), Recovered::Chunk(_, bytes), Recovered::Index { is_sound: true, .. }] if *bytes == outer[1].bytes)
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..seeded_config() })]

    #[test]
    fn any_batches_come_back_exactly_through_the_index_and_through_zstd(
        // Some lengths make a chunk end at, or next to, the end of a block.
        sizes in proptest::collection::vec((prop_oneof![1..300_usize, 130_995..131_005_usize, 1..1_300_000_usize], any::<bool>()), 1..8),
        layout in proptest::sample::select(&Layout::ALL[1..]),
        step in 1..100_000_usize,
    ) {
        let batches = Vec::from_iter(sizes.iter().zip(0..).map(|(&(len, shrinks), offset)| {
            if shrinks { sized(offset, len) } else { noise(offset, len) }
        }));
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            let Stored { fixture, segment, index, object } = store(layout, &batches).await;
            assert!(consumer::stored(&fixture.history().await).await == batches);
            assert_eq!(segment.stored_bytes(), object.len() as u64);
            if layout == Layout::Encrypted {
                return;
            }
            let file = kafka_file(&batches);
            assert!(zstd::decode_all(&*object).unwrap() == file);
            // The bytes may arrive cut at any point.
            let mut decoder = PieceDecoder::new(index.chunks[0].piece(None));
            assert!(object.chunks(step).any(|mut received| decoder.take_from(&mut received)));
            assert!(decoder.finish(None).unwrap() == file[..index.chunks[0].len as usize]);
        });
    }
}

#[test]
fn any_window_gives_the_same_index_and_notices_any_flipped_or_missing_byte() {
    let each = (0..9).map(|offset| sized(offset, [1, 5000, 70][offset as usize % 3]).bytes);
    let bytes = each.collect::<Vec<_>>().concat();
    let crc = crc32c(&bytes);
    let whole = CachedChunk::new(bytes.clone().into()).unwrap();
    let run = |bytes: &[u8], crc, window| {
        check_and_index(&RecordBytes::Memory(bytes.to_vec().into()), crc, &mut vec![0; window])
    };
    let positions = |index: &SparseIndexes| {
        (0..9).map(|offset| index.position_of(Offset(offset))).collect::<Vec<_>>()
    };
    for window in (HEADER_LEN..300).chain([WINDOW_LEN]) {
        assert_eq!(positions(&run(&bytes, crc, window).unwrap()), positions(&whole.index));
    }
    for at in (0..200).chain([bytes.len() - 1]) {
        let short = &bytes[..bytes.len() - 1 - at % 100];
        let mut flipped = bytes.clone();
        flipped[at] ^= 0x40;
        assert!(run(&flipped, crc, 100).is_err(), "byte {at}");
        assert!(run(short, crc32c(short), 100).is_err(), "{} bytes", short.len());
    }
}

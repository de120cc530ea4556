//! Repair of objects that hold their own index, in clear and encrypted.

use super::combined::{MANIFESTS, assert_accounted_for};
use super::*;
use crate::format::Batch;
use crate::testing::batches::{noise, sized};

const LAYOUTS: [Layout; 3] = [Layout::Plain, Layout::Compressed, Layout::Encrypted];

/// Two segments of three chunks, with two batches in each chunk. Also returns the batches.
async fn two_by_three(layout: Layout) -> (ArchiveFixture, Vec<Batch>) {
    let fixture = ArchiveFixture::new().storing(layout);
    // The noise keeps a compressed chunk long enough to be damaged in its middle.
    let chunks = (0..6).map(|nth| [noise(2 * nth, 500), sized(2 * nth + 1, 1_048_000 - 500)]);
    let all = Vec::from_iter(chunks.flatten());
    for segment in all.chunks(6) {
        fixture.add(segment).await;
    }
    (fixture, all)
}

/// The key of a segment's object, and where each of its pieces begins.
async fn pieces_of(fixture: &ArchiveFixture, nth: usize) -> (String, Vec<usize>) {
    let History { partition, manifest, .. } = fixture.history().await;
    let segment = partition.segments(&manifest.entries).await.unwrap().remove(nth);
    let chunks = partition.index(&segment).await.unwrap().chunks.clone();
    assert_eq!(chunks.len(), 3);
    let starts = chunks.iter().map(|chunk| chunk.stored.position.0);
    let starts = starts.chain([segment.stored.unwrap().index_range().start]);
    (partition.segment_key(&segment), starts.map(|start| start as usize).collect())
}

#[tokio::test(start_paused = true)]
async fn damage_costs_at_most_its_own_chunk_with_or_without_the_index_and_the_manifest() {
    const IN_HEADER: usize = 20;
    const IN_CONTENTS: usize = 300;
    for layout in LAYOUTS {
        for (piece, at) in [(0, IN_HEADER), (1, IN_HEADER), (1, IN_CONTENTS), (2, IN_CONTENTS)] {
            for (loses_index, loses_manifests) in [(false, false), (true, false), (true, true)] {
                let (fixture, written) = two_by_three(layout).await;
                let (key, starts) = pieces_of(&fixture, 0).await;
                fixture.bucket.edit(&key, |bytes| {
                    bytes[starts[piece] + at] ^= 1;
                    bytes.truncate(if loses_index { starts[3] } else { bytes.len() });
                });
                delete(&fixture, if loses_manifests { &MANIFESTS } else { &[] });
                let steps = repair(&fixture).await;
                let lost_batches = match (at, layout) {
                    _ if loses_index => 2,
                    (IN_HEADER, _) => 0,
                    (_, Layout::Plain) => 1,
                    _ => 2,
                };
                let case =
                    format!("{layout:?} {piece} {at} {loses_index} {loses_manifests}: {steps}");
                assert_eq!(
                    assert_accounted_for(&fixture, &written, &case).await,
                    12 - lost_batches,
                    "{case}"
                );
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_damaged_index_or_a_longer_object_loses_nothing() {
    for layout in LAYOUTS {
        for nth in 0..4 {
            let (fixture, written) = two_by_three(layout).await;
            let (key, starts) = pieces_of(&fixture, 1).await;
            fixture.bucket.edit(&key, |bytes| match nth {
                0 => bytes[starts[3] + 20] ^= 1,
                1 => bytes[starts[3] + 80] ^= 1,
                2 => bytes.truncate(starts[3]),
                _ => bytes.push(0),
            });
            let steps = repair(&fixture).await;
            assert!(steps.contains("none of which is damaged"), "{steps}");
            assert_eq!(consumer::stored(&fixture.history().await).await, written);
            assert_eq!(problems(&fixture).await, []);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_last_segment_that_is_cut_short_and_lost_with_the_manifest_ends_in_a_gap() {
    for layout in LAYOUTS {
        for kept_chunks in 0..3 {
            let (fixture, _) = two_by_three(layout).await;
            let (key, starts) = pieces_of(&fixture, 1).await;
            fixture.bucket.edit(&key, |bytes| bytes.truncate(starts[kept_chunks]));
            delete(&fixture, &MANIFESTS);
            repair(&fixture).await;
            let first_lost = Offset(6 + 2 * kept_chunks as i64);
            let gaps = fixture.history().await.manifest.damaged_offsets();
            assert_eq!(gaps, [first_lost..first_lost + 1], "{layout:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn without_the_right_key_nothing_is_taken_for_damage() {
    for master_keys in [None, Some(crate::archive::MasterKeys::of(&[2]))] {
        let (fixture, _) = with_transactions_as(Layout::Encrypted).await;
        delete(&fixture, &MANIFESTS);
        let before = objects(&fixture);
        let mut repair = repairer(&fixture, false, |_| Fault::None);
        repair.archive.master_keys = master_keys;
        assert_eq!(try_repair(&repair).await.unwrap_err().kind(), ErrorKind::Refused);
        assert_eq!(objects(&fixture), before);
    }
}

#[tokio::test(start_paused = true)]
async fn an_encrypted_partition_survives_the_loss_of_any_one_object_but_a_segment() {
    let count = objects(&with_transactions_as(Layout::Encrypted).await.0).len();
    for nth in 0..count {
        let (fixture, expected) = with_transactions_as(Layout::Encrypted).await;
        let key = objects(&fixture).into_keys().nth(nth).unwrap();
        if fixture.bucket.segments().contains(&key) {
            continue;
        }
        fixture.bucket.contents().objects.remove(&key);
        let archive = fixture.bucket.archive();
        archive.repair_format_file().await.unwrap();
        assert_eq!(
            archive.repair_key_files().await.unwrap().len(),
            usize::from(key.contains("data-keys"))
        );
        repair(&fixture).await;
        assert!(fixture.bucket.archive().check_data_keys().await.unwrap().is_empty(), "{key}");
        assert_eq!(
            (committed_offsets(&fixture).await, problems(&fixture).await),
            (expected, vec![]),
            "{key}"
        );
    }
}

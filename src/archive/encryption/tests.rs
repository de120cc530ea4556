//! Who may write and read an encrypted archive, what its bytes show, and the key files.

use tokio::time::advance;

use super::*;
use crate::archive::{ChunkCache, SegmentWriter};
use crate::base::{ErrorKind, System};
use crate::format::Offset;
use crate::replay::History;
use crate::replay::Isolation::ReadUncommitted;
use crate::testing::batches::{keyed, noise, tens};
use crate::testing::store::Fault;
use crate::testing::{ArchiveFixture, Layout, consumer, orders};

async fn encrypted() -> ArchiveFixture {
    let fixture = ArchiveFixture::new().storing(Layout::Encrypted);
    fixture.add(&tens(0..10, 0)).await;
    fixture
}

/// A new process, whose master keys are made from `seeds`.
fn process(fixture: &ArchiveFixture, seeds: &[u8]) -> Archive {
    let mut archive = fixture.bucket.archive();
    archive.master_keys = (!seeds.is_empty()).then(|| MasterKeys::of(seeds));
    archive
}

async fn read(archive: Archive, offset: i64) -> Result<usize> {
    let history = History::load(archive.partition(orders(0))).await?;
    Ok(history.fetch(Offset(offset), ReadUncommitted, 1).await?.batches()?.len())
}

async fn begin_segment(fixture: &ArchiveFixture, archive: &Archive) -> Result<()> {
    archive.exists().await?;
    let partition = archive.partition(orders(0));
    SegmentWriter::begin(&partition, &fixture.uploads, &Default::default(), Offset(0))
        .await
        .map(drop)
}

fn assert_refused<T>(result: Result<T>, words: &str) {
    let error = result.map(drop).unwrap_err();
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains(words), "{error}");
}

#[tokio::test]
async fn neither_the_bucket_nor_the_cache_holds_a_record_or_an_index_in_clear() {
    let fixture = ArchiveFixture::new().storing(Layout::Encrypted);
    let random = noise(0, 900_000);
    let written = [random.clone(), noise(1, 900_000), keyed(0, 2, "ada=secret")];
    fixture.add(&written).await;
    let needles = [&random.bytes[1000..1016], b"secret", b"FLIX"];
    assert!(needles.iter().all(|needle| !fixture.bucket.holds(needle)));

    let dir = tempfile::tempdir().unwrap();
    let mut downloads = Vec::new();
    for damages_a_file in [false, true, false] {
        let cache = ChunkCache::on_disk(dir.path(), 1 << 30).unwrap();
        let mut archive =
            Archive::with_cache(fixture.bucket.store(|_| Fault::None), System::real(), cache);
        archive.master_keys = fixture.archive.master_keys.clone();
        let history = History::load(archive.partition(orders(0))).await.unwrap();
        for (batch, offset) in written.iter().zip(0..) {
            let fetched = history.fetch(Offset(offset), ReadUncommitted, 1).await.unwrap();
            assert!(fetched.batches().unwrap() == [batch.clone()]);
        }
        downloads.push(
            fixture
                .bucket
                .take_calls()
                .iter()
                .filter(|it| it.operation == "get" && it.len > 1000)
                .count(),
        );
        let paths = std::fs::read_dir(dir.path()).unwrap().map(|entry| entry.unwrap().path());
        let chunks =
            Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|it| it == "chunk")));
        for bytes in chunks.iter().map(|path| std::fs::read(path).unwrap()) {
            assert!(
                needles.iter().all(|needle| bytes.windows(needle.len()).all(|it| it != *needle))
            );
        }
        if damages_a_file {
            std::fs::copy(&chunks[0], &chunks[1]).unwrap();
        }
    }
    assert_eq!(downloads, [2, 0, 1]);
}

#[tokio::test]
async fn a_missing_or_wrong_key_can_neither_read_nor_write() {
    let fixture = encrypted().await;
    for (seeds, words) in
        [(&[][..], "encryption.master_key_file"), (&[2], "no master key opens it")]
    {
        assert_refused(read(process(&fixture, seeds), 0).await, words);
        assert_refused(begin_segment(&fixture, &process(&fixture, seeds)).await, words);
        assert_refused(process(&fixture, seeds).check_data_keys().await, words);
    }
    assert_eq!(read(process(&fixture, &[2, 1]), 0).await.unwrap(), 1);
}

#[tokio::test]
async fn any_one_trace_of_encryption_keeps_a_writer_without_the_key_out() {
    let traces = [KEY_FILES[0], KEY_FILES[1], "frostline.json"];
    for kept in traces {
        let fixture = encrypted().await;
        fixture.bucket.contents().objects.retain(|key, _| key == kept || !traces.contains(&&**key));
        let keyless = process(&fixture, &[]);
        keyless.prepare_for_writing().await.unwrap();
        assert_refused(begin_segment(&fixture, &keyless).await, "the archive is encrypted");
        // Release 0.1.0 knows only version 1.
        assert!(
            fixture.bucket.contents().objects["frostline.json"].starts_with(br#"{"version":2"#)
        );
    }
}

#[tokio::test]
async fn the_segments_alone_keep_encryption_on_and_its_keys_from_being_replaced() {
    let fixture = encrypted().await;
    let lose = |names: &[&str]| {
        fixture.bucket.contents().objects.retain(|key, _| !names.contains(&&**key))
    };
    for (seeds, words) in [(&[][..], "the archive is encrypted"), (&[9], "lost or damaged")] {
        lose(&[KEY_FILES[0], KEY_FILES[1], "frostline.json"]);
        assert_refused(process(&fixture, seeds).check_data_keys().await, words);
        let writer = process(&fixture, seeds);
        writer.prepare_for_writing().await.unwrap();
        assert_refused(writer.key_for_writing().await, words);
    }

    // The format file is rolled back to before encryption.
    let clear = ArchiveFixture::new();
    clear.archive.prepare_for_writing().await.unwrap();
    let unmarked = clear.bucket.contents().objects["frostline.json"].clone();
    fixture.bucket.contents().objects.insert("frostline.json".into(), unmarked);
    let keyless = process(&fixture, &[]);
    let manifest = keyless.partition(orders(0)).load().await.unwrap().unwrap().manifest;
    assert_refused(keyless.key_for_adding_to(&manifest).await, "the archive is encrypted");
}

#[tokio::test(start_paused = true)]
async fn turning_encryption_on_stops_a_running_writer_and_leaves_older_segments_readable() {
    let mut fixture = ArchiveFixture::new();
    let keyless = process(&fixture, &[]);
    begin_segment(&fixture, &keyless).await.unwrap();
    for (layout, base) in Layout::ALL.into_iter().zip((0..).step_by(10)) {
        fixture = fixture.storing(layout);
        fixture.add(&tens(base..base + 10, 0)).await;
    }
    advance(RECHECK_AFTER).await;
    assert_refused(keyless.key_for_writing().await, "the archive is encrypted");
    assert_eq!(consumer::stored(&fixture.history().await).await, tens(0..40, 0));
}

#[tokio::test]
async fn a_piece_opens_only_at_its_own_place() {
    let fixture = ArchiveFixture::new().storing(Layout::Encrypted);
    for id in [orders(0), orders(1)] {
        fixture.add_to(&id, &[noise(0, 600_000), noise(1, 600_000)]).await;
    }
    let [ours, other] = &fixture.bucket.segments()[..] else { panic!() };
    let sound = fixture.bucket.contents().objects[ours].clone();
    let from_other_partition = fixture.bucket.contents().objects[other].to_vec();
    let history = fixture.history().await;
    let segment = history.partition.segments(&history.manifest.entries).await.unwrap().remove(0);
    let piece_len = history.partition.index(&segment).await.unwrap().chunks[0].stored.len as usize;
    let mut with_second_chunk_first = sound.to_vec();
    let header_len = crate::archive::codec::PIECE_HEADER_LEN;
    with_second_chunk_first.copy_within(piece_len + header_len..2 * piece_len, header_len);
    for forged in [from_other_partition, with_second_chunk_first] {
        fixture.bucket.edit(ours, |bytes| *bytes = forged);
        assert_eq!(read(fixture.bucket.archive(), 0).await.unwrap_err().kind(), ErrorKind::Damaged);
    }
}

#[tokio::test(start_paused = true)]
async fn rotation_rewrites_no_segment_and_gives_new_ones_a_new_key() {
    let mut fixture = encrypted().await;
    let before = fixture.bucket.contents().objects.clone();
    let running_reader = process(&fixture, &[2, 1]);
    read(running_reader.clone(), 0).await.unwrap();
    process(&fixture, &[2, 1]).rotate_keys().await.unwrap();
    let after = fixture.bucket.contents().objects.clone();
    let changed = after.iter().filter(|(key, bytes)| before.get(*key) != Some(bytes));
    assert_eq!(Vec::from_iter(changed.map(|(key, _)| key)), KEY_FILES);

    fixture.archive = process(&fixture, &[2]);
    fixture.add(&tens(10..20, 0)).await;
    for offset in [0, 10] {
        assert_eq!(read(running_reader.clone(), offset).await.unwrap(), 1);
        assert_eq!(read(process(&fixture, &[2]), offset).await.unwrap(), 1);
        assert_refused(read(process(&fixture, &[1]), offset).await, "no master key opens it");
    }
    // The old master key and the old key files open only the old segment.
    fixture
        .bucket
        .contents()
        .objects
        .extend(KEY_FILES.map(|key| (key.to_owned(), before[key].clone())));
    assert_eq!(read(process(&fixture, &[1]), 0).await.unwrap(), 1);
    assert_refused(read(process(&fixture, &[1]), 10).await, "which the archive lacks");
}

#[tokio::test(start_paused = true)]
async fn a_writer_restores_a_key_file_under_the_master_key_that_the_others_have() {
    for (name, is_deleted) in KEY_FILES.into_iter().flat_map(|name| [(name, true), (name, false)]) {
        let fixture = encrypted().await;
        match is_deleted {
            true => drop(fixture.bucket.contents().objects.remove(name)),
            false => fixture.bucket.edit(name, |bytes| bytes[30] ^= 1),
        }
        assert_eq!(read(process(&fixture, &[1]), 0).await.unwrap(), 1);
        assert_eq!(process(&fixture, &[1]).check_data_keys().await.unwrap().len(), 1);
        begin_segment(&fixture, &process(&fixture, &[2, 1])).await.unwrap();
        assert!(process(&fixture, &[1]).check_data_keys().await.unwrap().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn lost_keys_are_never_replaced_by_new_ones_but_a_running_writer_brings_them_back() {
    let fixture = encrypted().await;
    fixture.bucket.contents().objects.retain(|key, _| !KEY_FILES.contains(&&**key));
    assert_refused(begin_segment(&fixture, &process(&fixture, &[1])).await, "from a backup");
    assert_refused(read(process(&fixture, &[1]), 0).await, "from a backup");
    advance(RECHECK_AFTER).await;
    fixture.add(&tens(10..20, 0)).await;
    assert_eq!(consumer::stored(&fixture.history().await).await, tens(0..20, 0));
}

#[tokio::test(start_paused = true)]
async fn writers_that_start_together_agree_on_keys_that_both_files_have() {
    let fixture = ArchiveFixture::new();
    let writers = Vec::from_iter((0..8).map(|_| process(&fixture, &[1])));
    let chosen = futures::future::join_all(writers.iter().map(Archive::key_for_writing)).await;
    let files = writers[0].read_key_files(&MasterKeys::of(&[1])).await.unwrap();
    assert_eq!(files.lacking(&files.keys()), [""; 0]);
    assert!(chosen.into_iter().all(|id| files.keys().get(id.unwrap().unwrap()).is_some()));
}

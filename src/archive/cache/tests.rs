//! The cache and read-ahead, against a store that counts and delays.

use std::path::PathBuf;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::*;
use crate::archive::Archive;
use crate::base::System;
use crate::replay::Isolation::ReadUncommitted;
use crate::replay::{History, ReadAhead, ReadAheadState};
use crate::testing::batches::noise;
use crate::testing::store::Fault;
use crate::testing::{ArchiveFixture, orders};

const MIB: u64 = 1 << 20;

/// Each offset is a chunk of about a mebibyte.
async fn archive_with_chunks(segments: i64, chunks_per_segment: i64) -> ArchiveFixture {
    let fixture = ArchiveFixture::new();
    for base in (0..segments * chunks_per_segment).step_by(chunks_per_segment as usize) {
        let batches = (base..base + chunks_per_segment).map(|offset| noise(offset, 1_040_000));
        fixture.add(&batches.collect::<Vec<_>>()).await;
    }
    fixture
}

async fn open(fixture: &ArchiveFixture, cache: ChunkCache, latency: Duration) -> History {
    let archive = Archive::with_cache(
        fixture.bucket.store(move |_| Fault::Delay(latency)),
        System::real(),
        cache,
    );
    History::load(archive.partition(orders(0))).await.unwrap()
}

async fn on_disk(fixture: &ArchiveFixture, dir: &Path, mebibytes: u64) -> History {
    // Wait until an earlier cache's last writer has released the directory's lock.
    let deadline = std::time::Instant::now() + Duration::from_secs(120);
    while crate::base::lock_dir(dir).is_err() {
        assert!(std::time::Instant::now() < deadline, "the writers never ended");
        tokio::task::yield_now().await;
    }
    open(fixture, ChunkCache::on_disk(dir, mebibytes * MIB).unwrap(), Duration::ZERO).await
}

/// Reads and checks each offset, and returns the size in MiB of each download that was needed.
async fn read(
    fixture: &ArchiveFixture,
    history: &History,
    offsets: std::ops::Range<i64>,
    read_ahead: u64,
) -> Vec<u64> {
    let ahead = ReadAhead::new(read_ahead);
    let mut streams = ReadAheadState::default();
    fixture.bucket.take_calls();
    for offset in offsets {
        let fetched = history.fetch(Offset(offset), ReadUncommitted, MIB).await.unwrap();
        assert!(fetched.batches().unwrap() == [noise(offset, 1_040_000)], "at {offset}");
        ahead.follow(&mut streams, history, Offset(offset)..fetched.next_offset, fetched.len());
        tokio::task::yield_now().await;
    }
    fixture
        .bucket
        .take_calls()
        .iter()
        // An index is far smaller than a chunk.
        .filter(|call| call.is_on_segment() && call.len > MIB / 2)
        .map(|call| call.len.div_ceil(MIB))
        .collect()
}

fn files(dir: &Path) -> Vec<PathBuf> {
    let all = std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    all.filter(|path| path.extension().is_some_and(|end| end == "chunk")).collect()
}

#[tokio::test(start_paused = true)]
async fn the_cache_survives_a_restart_keeps_to_its_size_and_heals_any_damage() {
    let fixture = archive_with_chunks(1, 6).await;
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(read(&fixture, &on_disk(&fixture, dir.path(), 6).await, 0..6, 0).await.len(), 6);
    let flip = |path: &PathBuf| {
        let mut bytes = std::fs::read(path).unwrap();
        bytes[500_000] ^= 1;
        std::fs::write(path, bytes).unwrap();
    };
    flip(&files(dir.path())[0]);
    let history = on_disk(&fixture, dir.path(), 6).await;
    assert_eq!(read(&fixture, &history, 0..6, 0).await.len(), 1);

    let [flipped, truncated, removed, silently_flipped, ..] = &files(dir.path())[..] else {
        panic!()
    };
    let touch = |path, time| std::fs::File::open(path).unwrap().set_modified(time).unwrap();
    flip(flipped);
    touch(flipped, std::time::UNIX_EPOCH);
    std::fs::write(truncated, "short").unwrap();
    std::fs::remove_file(removed).unwrap();
    assert_eq!(read(&fixture, &history, 0..6, 0).await.len(), 3);
    let unchanged = silently_flipped.metadata().unwrap().modified().unwrap();
    flip(silently_flipped);
    touch(silently_flipped, unchanged);
    tokio::time::advance(Duration::from_secs(600)).await;
    assert_eq!(read(&fixture, &history, 0..6, 0).await.len(), 1);

    drop(history);
    let history = on_disk(&fixture, dir.path(), 2).await;
    read(&fixture, &history, 0..6, 0).await;
    assert_eq!(files(dir.path()).len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_cache_that_cannot_be_written_does_not_stop_reads() {
    let fixture = archive_with_chunks(1, 12).await;
    let parent = tempfile::tempdir().unwrap();
    for read_ahead in [0, u64::MAX] {
        let dir = parent.path().join(read_ahead.to_string());
        let history = on_disk(&fixture, &dir, 64).await;
        std::fs::remove_dir_all(&dir).unwrap();
        std::fs::write(&dir, "in the way").unwrap();
        for downloaded in [12, 0] {
            assert_eq!(
                read(&fixture, &history, 0..12, read_ahead).await.iter().sum::<u64>(),
                downloaded
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn one_big_scan_does_not_displace_what_is_read_again() {
    let fixture = archive_with_chunks(1, 60).await;
    let dir = tempfile::tempdir().unwrap();
    let in_memory = open(&fixture, ChunkCache::in_memory(12 * MIB), Duration::ZERO).await;
    for history in [on_disk(&fixture, dir.path(), 12).await, in_memory] {
        for _ in 0..2 {
            read(&fixture, &history, 0..4, u64::MAX).await;
        }
        let downloaded = read(&fixture, &history, 10..60, u64::MAX).await.iter().sum::<u64>();
        assert_eq!(downloaded, 50, "read-ahead displaced itself");
        assert_eq!(read(&fixture, &history, 0..4, 0).await, [0; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_read_ahead_into_a_cache_that_cannot_hold_it() {
    let fixture = archive_with_chunks(1, 4).await;
    let history = open(&fixture, ChunkCache::in_memory(MIB), Duration::ZERO).await;
    assert_eq!(read(&fixture, &history, 0..3, u64::MAX).await, [1; 3]);
    // Under paused time, this ends when no other task has work.
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(fixture.bucket.take_calls().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_seek_takes_two_round_trips_and_a_replay_few_large_requests_in_parallel() {
    let fixture = archive_with_chunks(4, 40).await;
    let latency = Duration::from_secs(1);
    let history = open(&fixture, ChunkCache::in_memory(512 * MIB), latency).await;
    let started = Instant::now();
    assert_eq!(
        (read(&fixture, &history, 155..156, 128 * MIB).await, started.elapsed()),
        (vec![1], latency * 2)
    );

    let started = Instant::now();
    let requests = read(&fixture, &history, 0..160, 128 * MIB).await;
    assert!(
        requests.len() <= 200 * 160 / 1024 && requests.iter().sum::<u64>() == 159,
        "{requests:?}"
    );
    assert!(started.elapsed() <= latency * 8, "{:?}", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn twenty_readers_that_wait_less_than_the_store_takes_share_one_download() {
    let fixture = archive_with_chunks(1, 1).await;
    let history = open(&fixture, ChunkCache::in_memory(MIB), Duration::from_secs(2)).await;
    fixture.bucket.take_calls();
    let reader = async |_| {
        let mut attempts = 1;
        while timeout(Duration::from_millis(500), history.fetch(Offset(0), ReadUncommitted, MIB))
            .await
            .map(Result::unwrap)
            .is_err()
        {
            attempts += 1;
        }
        attempts
    };
    let attempts = futures::future::join_all((0..20).map(reader)).await;
    assert!(attempts.iter().all(|&count| (8..=9).contains(&count)), "{attempts:?}");
    assert_eq!(fixture.bucket.take_calls().len(), ["index", "chunk"].len());
}

#[tokio::test(start_paused = true)]
async fn a_fast_replay_reaches_the_disk_when_it_is_repeated_and_serves_after_a_restart() {
    let fixture = archive_with_chunks(2, 100).await;
    let dir = tempfile::tempdir().unwrap();
    let history = on_disk(&fixture, dir.path(), 512).await;
    let mut downloaded = Vec::new();
    for _ in 0..2 {
        downloaded.push(read(&fixture, &history, 0..200, u64::MAX).await.iter().sum::<u64>());
    }
    assert!(downloaded[0] == 200 && (130..=152).contains(&downloaded[1]), "{downloaded:?}");
    drop(history);
    let history = on_disk(&fixture, dir.path(), 512).await;
    assert_eq!(read(&fixture, &history, 0..200, u64::MAX).await, [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_downloaded_twice_when_read_ahead_outgrows_its_memory() {
    let fixture = archive_with_chunks(2, 100).await;
    let dir = tempfile::tempdir().unwrap();
    // With so slow a store, the read-ahead window outgrows the write-behind queue.
    let cache = ChunkCache::on_disk(dir.path(), 512 * MIB).unwrap();
    let history = open(&fixture, cache, Duration::from_secs(1)).await;
    assert_eq!(read(&fixture, &history, 0..200, u64::MAX).await.iter().sum::<u64>(), 200);
}

#[tokio::test]
async fn what_is_trimmed_or_removed_leaves_the_disk_even_after_a_restart() {
    let fixture = archive_with_chunks(2, 3).await;
    let dir = tempfile::tempdir().unwrap();
    let files = || std::fs::read_dir(dir.path()).unwrap().count() - [".frostline-lock"].len();
    read(&fixture, &on_disk(&fixture, dir.path(), 64).await, 0..6, u64::MAX).await;
    std::fs::write(dir.path().join(format!("{:032x}-0.chunk", 7)), "from 0.1.0").unwrap();
    let archive = on_disk(&fixture, dir.path(), 64).await.partition.archive;
    archive.purge_cache().await;
    assert_eq!(files(), 6 + 2);
    fixture.trim(4).await;
    archive.purge_cache().await;
    assert_eq!(files(), 1 + 1);
    crate::maintain::remove(&fixture.archive.partition(orders(0))).await.unwrap();
    archive.purge_cache().await;
    assert_eq!(files(), 0);
}

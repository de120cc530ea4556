//! Seals records into an archive, and reads them back through erasures and key store faults.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::advance;

use super::*;
use crate::archive::MasterKeys;
use crate::base::{ErrorKind, System, Timestamp};
use crate::format::MarkerType::{Abort, Commit};
use crate::format::{Batch, Codec, Offset};
use crate::replay::History;
use crate::replay::Isolation::ReadCommitted;
use crate::testing::batches::{build, edge_case_records, header, keyed, marker, record};
use crate::testing::sealing::{BY_KEY, seal};
use crate::testing::store::{Bucket, Fault};
use crate::testing::{ArchiveFixture, add, consumer, orders};

const DELAY: Duration = Duration::from_secs(60);

struct Fixture {
    archive: ArchiveFixture,
    key_bucket: Bucket,
    outage: Arc<AtomicBool>,
}

impl Fixture {
    fn new() -> Self {
        Self {
            archive: ArchiveFixture::new(),
            key_bucket: Bucket::default(),
            outage: Arc::default(),
        }
    }

    /// The key store as a new process sees it, with an empty cache. Each byte seeds a master key.
    fn keys_with_masters(&self, masters: &[u8]) -> Arc<KeyStore> {
        let outage = self.outage.clone();
        let store = self.key_bucket.store(move |_| {
            if outage.load(Relaxed) { Fault::Fail(ErrorKind::Unavailable) } else { Fault::None }
        });
        KeyStore::new(store, System::real(), MasterKeys::of(masters), DELAY)
    }

    fn keys(&self) -> Arc<KeyStore> {
        self.keys_with_masters(&[1])
    }

    async fn commit(&self, (sealer, sealed): (Sealer, Vec<Batch>)) {
        sealer.finish().await.unwrap();
        let offsets =
            sealed[0].header.base_offset.0..sealed[sealed.len() - 1].header.next_offset().0;
        let mut uploaded = self.archive.upload(&orders(0), &sealed, offsets).await;
        assert!(!uploaded.segment.cleaned);
        uploaded.segment.sealed = true;
        self.archive.commit(&orders(0), &[add(uploaded)]).await;
    }

    async fn upload(&self, batches: &[Batch]) {
        self.commit(seal(&self.keys(), BY_KEY, batches).await.unwrap()).await;
    }

    async fn history(&self, keys: &Arc<KeyStore>) -> History {
        self.archive.history().await.with_keys(Some(keys.clone()))
    }

    async fn offsets(&self, keys: &Arc<KeyStore>) -> Vec<i64> {
        consumer::offsets(&self.history(keys).await, 0, ReadCommitted).await
    }

    async fn fetch_error(&self, keys: &Arc<KeyStore>) -> Error {
        self.history(keys).await.fetch(Offset(0), ReadCommitted, 1 << 20).await.unwrap_err()
    }
}

#[tokio::test(start_paused = true)]
async fn every_field_survives_shredding() {
    let fixture = Fixture::new();
    let long = |offset| record(offset, 9, "compressible ".repeat(50));
    let each = Codec::ALL.into_iter().zip((0..).step_by(4));
    let log: Vec<_> = each
        .map(|(codec, at)| {
            build(header(at..at + 4), codec, &[edge_case_records(at), vec![long(at + 3)]].concat())
        })
        .collect();
    fixture.upload(&log).await;
    let history = fixture.history(&fixture.keys()).await;
    assert_eq!(consumer::stored(&history).await, log);
    assert!(
        !fixture.archive.bucket.holds(b"trace") && !fixture.archive.bucket.holds(b"compressible")
    );
    assert!(history.manifest.size().1 < 5 * 650, "the long values were not compressed");
}

#[tokio::test(start_paused = true)]
async fn batches_that_grow_greatly_are_opened_a_few_at_a_time_and_none_is_skipped() {
    let fixture = Fixture::new();
    // About 600 KB each under snappy, and 500 bytes once sealed.
    let large = |at| build(header(at..at + 1), Codec::Snappy, &[record(at, at, vec![0; 12 << 20])]);
    let log = [0, 1, 2].map(large);
    fixture.upload(&log).await;
    let history = fixture.history(&fixture.keys()).await;
    let fetch = |offset| history.fetch(Offset(offset), ReadCommitted, 50 << 20);
    let first = fetch(0).await.unwrap();
    assert_eq!(first.next_offset, Offset(2));
    assert!([first.batches().unwrap(), fetch(2).await.unwrap().batches().unwrap()].concat() == log);
    let found = history.seek(Timestamp(2), ReadCommitted).await.unwrap();
    assert_eq!(found.map(|found| found.offset), Some(Offset(2)));
}

#[tokio::test(start_paused = true)]
async fn an_erased_subject_vanishes_from_a_shared_batch_and_an_outage_is_no_erasure() {
    let fixture = Fixture::new();
    let shared = keyed(0, 0, "xavier=1 yolanda=1 xavier=2 yolanda=2");
    let shared = build(
        shared.header,
        Codec::Zstd,
        &shared.records().unwrap().map(Result::unwrap).collect::<Vec<_>>(),
    );
    fixture
        .upload(&[
            shared,
            keyed(1, 4, "xavier=3"),
            marker(1, 5, Commit),
            keyed(1, 6, "yolanda=aborted"),
            marker(1, 7, Abort),
            keyed(0, 8, "xavier=4"),
        ])
        .await;
    let cached_keys = fixture.keys();
    let objects = fixture.archive.bucket.contents().objects.clone();
    assert_eq!(fixture.offsets(&cached_keys).await, [0, 1, 2, 3, 4, 8]);

    assert!(fixture.keys().erase(b"xavier").await.unwrap().destroyed_key);
    assert_eq!(fixture.offsets(&fixture.keys()).await, [1, 3]);
    advance(DELAY).await;
    assert_eq!(fixture.offsets(&cached_keys).await, [1, 3]);
    let history = fixture.history(&cached_keys).await;
    assert_eq!(history.seek(Timestamp(0), ReadCommitted).await.unwrap().unwrap().offset, Offset(1));
    assert!(fixture.archive.bucket.contents().objects == objects);
    assert!(
        [&fixture.key_bucket, &fixture.archive.bucket]
            .iter()
            .all(|store| !store.holds(b"xavier") && !store.holds(b"yolanda"))
    );

    fixture.outage.store(true, Relaxed);
    advance(DELAY).await;
    assert_eq!(fixture.fetch_error(&cached_keys).await.kind(), ErrorKind::Unavailable);
}

#[tokio::test(start_paused = true)]
async fn an_erase_reaches_records_that_are_uploaded_after_it() {
    let fixture = Fixture::new();
    let log = [
        keyed(0, 0, "known=1"),
        keyed(0, 1, "known=2 new=1 other=1"),
        keyed(0, 4, "known=3 new=2 unseen=1 other=2"),
    ];
    fixture.upload(&log[..1]).await;
    let in_flight = seal(&fixture.keys(), BY_KEY, &log[1..2]).await.unwrap();
    let mut destroyed = Vec::new();
    for subject in ["known", "new", "unseen", "known"] {
        destroyed.push(fixture.keys().erase(subject.as_bytes()).await.unwrap().destroyed_key);
    }
    fixture.commit(in_flight).await;
    fixture.upload(&log[2..]).await;
    assert_eq!(
        (fixture.offsets(&fixture.keys()).await, destroyed),
        (vec![3, 7], vec![true, false, false, false])
    );
}

#[tokio::test(start_paused = true)]
async fn two_sidecars_that_meet_a_subject_at_once_are_both_readable_and_both_erased() {
    let fixture = Fixture::new();
    let reader = fixture.keys();
    let first = seal(&fixture.keys(), BY_KEY, &[keyed(0, 0, "ada=1")]).await.unwrap();
    let second = seal(&fixture.keys(), BY_KEY, &[keyed(0, 1, "ada=2 bob=1")]).await.unwrap();
    fixture.commit(first).await;
    assert_eq!(fixture.offsets(&reader).await, [0]);
    advance(Duration::from_millis(1)).await;
    fixture.commit(second).await;
    assert_eq!(fixture.offsets(&reader).await, [0, 1, 2]);
    fixture.keys().erase(b"ada").await.unwrap();
    assert_eq!(fixture.offsets(&fixture.keys()).await, [2]);
}

#[tokio::test(start_paused = true)]
async fn without_subject_decides_whether_a_record_is_sealed_dropped_or_refused() {
    let named = |offset, values: &[Option<&'static str>]| Record {
        headers: values.iter().map(|value| (Bytes::from("user"), value.map(Bytes::from))).collect(),
        ..record(offset, 1, "secret")
    };
    let log = [build(
        header(0..4),
        Codec::None,
        &[
            named(0, &[Some("bob"), Some("ada")]),
            named(1, &[]),
            named(2, &[None]),
            named(3, &[Some("")]),
        ],
    )];
    let rule = |without_subject| ShredRule { by: "header:user".parse().unwrap(), without_subject };
    for (setting, expected) in
        [(WithoutSubject::Seal, vec![1, 2, 3]), (WithoutSubject::Drop, vec![])]
    {
        let fixture = Fixture::new();
        fixture.commit(seal(&fixture.keys(), rule(setting), &log).await.unwrap()).await;
        for subject in ["ada", ""] {
            fixture.keys().erase(subject.as_bytes()).await.unwrap();
        }
        assert_eq!(
            (fixture.offsets(&fixture.keys()).await, fixture.archive.bucket.holds(b"secret")),
            (expected, false)
        );
    }
    let refusal =
        seal(&Fixture::new().keys(), rule(WithoutSubject::Refuse), &log).await.err().unwrap();
    assert!(refusal.to_string().contains("offset 1 has no header:user"), "{refusal}");
}

#[tokio::test(start_paused = true)]
async fn a_lost_damaged_or_outdated_key_store_is_never_taken_for_an_erasure() {
    let fixture = Fixture::new();
    fixture.keys().prepare().await.unwrap();
    let empty = fixture.key_bucket.contents().objects.clone();
    fixture.upload(&[keyed(0, 0, "ada=1")]).await;
    let used = fixture.key_bucket.contents().objects.clone();
    let shard = used.keys().find(|&name| used[name] != empty[name]).unwrap();
    fixture.keys().erase(b"ada").await.unwrap();
    let erased = fixture.key_bucket.contents().objects.clone();
    let flipped = Bytes::from_iter(
        used[shard].iter().enumerate().map(|(at, byte)| byte ^ u8::from(at == 30)),
    );
    for (base, name, contents, cause) in [
        (&used, shard.as_str(), None, "does not exist"),
        (&used, "root", None, "does not exist"),
        (&used, shard, Some(flipped), "checksum"),
        (&used, shard, Some(empty[shard].clone()), "was not erased"),
        (&used, shard, Some(used["root"].clone()), "no master key opens it"),
        (&erased, shard, Some(used[shard].clone()), "lacks an erasure"),
    ] {
        let mut objects = base.clone();
        objects.remove(name);
        objects.extend(contents.map(|contents| (name.to_owned(), contents)));
        fixture.key_bucket.contents().objects = objects;
        let error = fixture.fetch_error(&fixture.keys()).await;
        assert!(
            error.kind() == ErrorKind::Refused && error.to_string().contains(cause),
            "{cause}: {error}"
        );
    }
    fixture.key_bucket.contents().objects.remove("root");
    assert!(fixture.keys().prepare().await.is_err(), "a new root would rename every subject");
    let keyless =
        fixture.archive.history().await.fetch(Offset(0), ReadCommitted, 1).await.unwrap_err();
    assert!(keyless.to_string().contains("[shred]"), "{keyless}");
}

#[tokio::test(start_paused = true)]
async fn the_master_key_rotates_while_processes_with_either_order_go_on() {
    let fixture = Fixture::new();
    fixture.upload(&[keyed(0, 0, "ada=1")]).await;
    fixture
        .commit(
            seal(&fixture.keys_with_masters(&[2, 1]), BY_KEY, &[keyed(0, 1, "bob=1")])
                .await
                .unwrap(),
        )
        .await;
    assert_eq!(
        fixture.offsets(&fixture.keys()).await,
        [0, 1],
        "a process without the new key was locked out early"
    );
    assert_eq!(
        [
            fixture.keys_with_masters(&[2, 1]).rotate().await.unwrap(),
            fixture.keys_with_masters(&[2]).rotate().await.unwrap()
        ],
        [257, 0]
    );
    assert_eq!(fixture.offsets(&fixture.keys_with_masters(&[2])).await, [0, 1]);
    assert!(
        fixture.fetch_error(&fixture.keys()).await.to_string().contains("no master key opens it")
    );
}

#[tokio::test(start_paused = true)]
async fn twenty_thousand_subjects_cost_a_few_requests_for_each_shard() {
    let fixture = Fixture::new();
    fixture.keys().prepare().await.unwrap();
    fixture.key_bucket.take_calls();
    let batch = |base: i64| {
        keyed(0, base, &(base..base + 100).map(|n| format!("{n}=v")).collect::<Vec<_>>().join(" "))
    };
    fixture.upload(&(0..20_000).step_by(100).map(batch).collect::<Vec<_>>()).await;
    let calls = fixture.key_bucket.take_calls();
    let uploading = calls.iter().filter(|call| !call.key.starts_with("=probe-")).count();
    assert_eq!(fixture.offsets(&fixture.keys()).await.len(), 20_000);
    assert!(
        uploading <= 3 * 256 + 16 && fixture.key_bucket.take_calls().len() == 257,
        "{uploading}"
    );
}

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::archive::Archive;
use crate::cleanup::{Merging, Policy};
use crate::error::ErrorKind;
use crate::format::Outcome::{Abort, Commit};
use crate::format::{Batch, Codec, Offset, Timestamp, batches};
use crate::globs::Rules;
use crate::replay::History;
use crate::testing::batches::{awkward, build, header, marker, plain, tens, transactional};
use crate::testing::disk::MemoryDisk;
use crate::testing::store::{Call, Fault};
use crate::testing::{Shelf, ambient, orders};

mod compaction;
mod following;
mod lifecycle;

const HOUR: Duration = Duration::from_secs(3600);

pub(super) fn settings(policy: Policy) -> Settings {
    let merging = Merging { below: 0, up_to: 0 };
    Settings { policies: Rules::always(policy), merging, delete_grace: HOUR, ..Settings::default() }
}

/// One round by a new process, whose calls meet `faults`.
pub(super) async fn try_round(
    shelf: &Shelf,
    settings: &Settings,
    faults: impl Fn(&Call) -> Fault + Send + Sync + 'static,
) -> crate::Result<Vec<Outcome>> {
    let archive = Archive::new(shelf.bucket.store(faults), ambient(shelf.began, rand::random()), 0)
        .with_page_len(2);
    let maintainer = Maintainer::new(
        archive,
        Arc::new(MemoryDisk::default()),
        "/uploads".into(),
        settings.clone(),
    )?;
    let mut outcomes = Vec::new();
    let note = |outcome| {
        outcomes.push(outcome);
        Ok(())
    };
    maintainer.round(note).await.map(|()| outcomes)
}

/// What a round did.
pub(super) async fn round(shelf: &Shelf, settings: &Settings) -> Vec<String> {
    let outcome = try_round(shelf, settings, |_| Fault::None).await.unwrap().remove(0);
    assert!(outcome.errors.is_empty(), "{outcome:?}");
    outcome.actions.iter().map(Action::to_string).collect()
}

pub(super) async fn findings(shelf: &Shelf) -> Vec<Finding> {
    verify(&shelf.bucket.archive().partition(orders(0)), true).await.unwrap().findings
}

const EVERYTHING: Restore = Restore {
    from_offset: None,
    to_offset: None,
    from_time: None,
    to_time: None,
    topic_id: None,
    keep_epochs: false,
    segment_bytes: 500,
};

fn files(into: &Path) -> Vec<(String, Vec<u8>)> {
    let entries = std::fs::read_dir(into.join("orders-0")).unwrap().map(Result::unwrap);
    let mut all: Vec<_> = entries
        .map(|entry| {
            (entry.file_name().into_string().unwrap(), std::fs::read(entry.path()).unwrap())
        })
        .collect();
    all.sort();
    all
}

fn restored_batches(into: &Path) -> Vec<Batch> {
    let logs = files(into).into_iter().filter(|(name, _)| name.ends_with(".log"));
    logs.flat_map(|(_, bytes)| batches(bytes.into())).map(Result::unwrap).collect()
}

async fn restore(shelf: &Shelf, request: Restore) -> (Restored, Vec<Batch>) {
    let into = tempfile::tempdir().unwrap();
    let restored = request.run(&shelf.history().await, into.path(), |_, _| ()).await.unwrap();
    (restored, restored_batches(into.path()))
}

#[tokio::test]
async fn restore_changes_nothing_but_the_epochs() {
    let shelf = Shelf::new();
    let log: Vec<_> = Codec::ALL
        .into_iter()
        .zip((0..).step_by(3))
        .map(|(codec, at)| build(header(at..at + 3), codec, &awkward(at)))
        .collect();
    let in_epoch_7: Vec<_> =
        log.iter().map(|batch| batch.with_leader_epoch(crate::format::LeaderEpoch(7))).collect();
    shelf.add(&in_epoch_7).await;
    assert_eq!(restore(&shelf, EVERYTHING).await.1, log);
    assert_eq!(restore(&shelf, Restore { keep_epochs: true, ..EVERYTHING }).await.1, in_epoch_7);
}

#[tokio::test]
async fn ranges_round_outwards_to_whole_batches() {
    let shelf = Shelf::new();
    shelf.add(&tens(0..100, 0)).await;
    let by_offset =
        Restore { from_offset: Some(Offset(25)), to_offset: Some(Offset(41)), ..EVERYTHING };
    assert_eq!(restore(&shelf, by_offset).await.1, tens(20..50, 0));
    let by_time =
        Restore { from_time: Some(Timestamp(1070)), to_time: Some(Timestamp(1090)), ..EVERYTHING };
    assert_eq!(restore(&shelf, by_time).await.1, tens(70..90, 0));
}

#[tokio::test]
async fn no_transaction_is_left_open_or_handed_to_the_wrong_marker() {
    let shelf = Shelf::new();
    shelf.add(&[transactional(9, 0..1)]).await;
    shelf.gap(1..10).await;
    shelf
        .add(&[transactional(1, 10..11), transactional(2, 11..12), transactional(3, 12..13)])
        .await;
    shelf.add(&[marker(1, 13, Commit), marker(2, 14, Abort), marker(9, 15, Commit)]).await;
    let (restored, log) =
        restore(&shelf, Restore { to_offset: Some(Offset(13)), ..EVERYTHING }).await;
    let summary = log.iter().map(|batch| {
        (
            batch.header.base_offset.0,
            batch.header.producer_id.0 - (1 << 52),
            batch.marker().unwrap(),
        )
    });
    let expected = [
        (10, 1, None),
        (11, 2, None),
        (12, 3, None),
        (13, 1, Some(Commit)),
        (14, 2, Some(Abort)),
        (15, 3, Some(Abort)),
    ];
    assert_eq!(summary.collect::<Vec<_>>(), expected);
    assert_eq!((restored.withheld, restored.closed_transactions, restored.gaps.len()), (1, 3, 1));
}

#[tokio::test]
async fn an_interrupted_restore_resumes_and_a_finished_one_is_never_overwritten() {
    let shelf = Shelf::new();
    shelf.add(&[transactional(1, 0..10)]).await;
    for base in (10..100).step_by(10) {
        shelf
            .add(&[if base == 90 { marker(1, base, Abort) } else { plain(base..base + 10, 0) }])
            .await;
    }
    let [whole, resumed] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    EVERYTHING.run(&shelf.history().await, whole.path(), |_, _| ()).await.unwrap();

    let failing = shelf.bucket.store(|call| {
        if call.key.contains("070-") { Fault::Fail(ErrorKind::Unavailable) } else { Fault::None }
    });
    let failing = crate::archive::Archive::new(failing, crate::runtime::Ambient::system(), 0);
    let history = History::load(failing.partition(orders(0))).await.unwrap();
    EVERYTHING.run(&history, resumed.path(), |_, _| ()).await.unwrap_err();
    assert!(!resumed.path().join("orders-0").exists());
    shelf.bucket.take_calls();
    EVERYTHING.run(&shelf.history().await, resumed.path(), |_, _| ()).await.unwrap();
    assert!(!shelf.bucket.take_calls().iter().any(|call| call.key.contains("020-")));
    assert_eq!(files(resumed.path()), files(whole.path()));

    let other = Restore { keep_epochs: true, ..EVERYTHING };
    let error = other.run(&shelf.history().await, resumed.path(), |_, _| ()).await.unwrap_err();
    assert!(error.to_string().contains("never overwrites"), "{error}");
    assert_eq!(files(resumed.path()), files(whole.path()));
}

#[tokio::test]
async fn verify_names_the_object_and_offsets_of_each_kind_of_damage() {
    type Harm = fn(&mut Vec<u8>);
    let cases: [(_, Option<Harm>, _, _); 8] = [
        (".log", None, false, Some((0, 10))),
        (".log", Some(|bytes| bytes.truncate(9)), false, Some((0, 10))),
        (".log", Some(|bytes| bytes[3] ^= 1), true, Some((0, 10))),
        (".indexes", None, false, Some((0, 10))),
        (".indexes", Some(|bytes| bytes[20] ^= 1), false, Some((0, 10))),
        (".page", None, false, Some((0, 20))),
        (".page", Some(|bytes| bytes[90] ^= 1), false, Some((0, 20))),
        ("manifest.json", Some(|bytes| bytes[90] ^= 1), false, None),
    ];
    for (suffix, harm, deep, expected) in cases {
        let shelf = Shelf::with_page_len(2);
        for base in [0, 10, 20] {
            shelf.add(&tens(base..base + 10, 0)).await;
        }
        let check = async |deep| {
            verify(&shelf.bucket.archive().partition(orders(0)), deep).await.unwrap().findings
        };
        assert_eq!(check(true).await, []);
        let key = shelf.bucket.keys(suffix).remove(0);
        match harm {
            Some(harm) => shelf.bucket.edit(&key, harm),
            None => drop(shelf.bucket.contents().objects.remove(&key)),
        }
        let problems: Vec<_> = check(deep).await.into_iter().filter(Finding::is_problem).collect();
        let [Finding::Damage { offsets, message }] = &problems[..] else {
            panic!("{suffix}: {problems:?}")
        };
        assert!(
            message.contains(&key) && offsets.map(|(first, next)| (first.0, next.0)) == expected,
            "{problems:?}"
        );
    }
}

#[tokio::test]
async fn an_orphan_is_listed_but_is_no_problem() {
    let shelf = Shelf::new();
    shelf.add(&tens(0..10, 0)).await;
    shelf.stage(&orders(0), &tens(10..20, 0), 10..20).await;
    let findings = verify(&shelf.archive.partition(orders(0)), false).await.unwrap().findings;
    assert!(
        matches!(findings[..], [Finding::Orphan { .. }, Finding::Orphan { .. }])
            && !findings[0].is_problem()
    );
}

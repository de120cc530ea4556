//! Tests of `verify`, and helpers that run a maintainer's round.

use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::base::ErrorKind;
use crate::base::globs::Rules;
use crate::cleanup::{Merging, Policy};
use crate::format::MarkerType::{Abort, Commit};
use crate::format::{Batch, Codec, Offset};
use crate::restore::tests::{EVERYTHING, restored_batches};
use crate::testing::batches::{
    build, edge_case_records, header, marker, plain, tens, transactional,
};
use crate::testing::disk::MemoryDisk;
use crate::testing::store::{Call, Fault};
use crate::testing::{ArchiveFixture, Layout, orders, system};

mod compaction;
mod following;
mod lifecycle;

const HOUR: Duration = Duration::from_secs(3600);

pub fn settings(policy: Policy) -> Settings {
    let merging = Merging { below: 0, up_to: 0 };
    Settings { policies: Rules::always(policy), merging, delete_grace: HOUR, ..Settings::default() }
}

/// Runs one round in a new maintainer, with `faults` injected into its store calls.
pub(super) async fn try_round(
    fixture: &ArchiveFixture,
    settings: &Settings,
    faults: impl Fn(&Call) -> Fault + Send + Sync + 'static,
) -> crate::Result<Vec<PartitionReport>> {
    let archive = fixture
        .bucket
        .open(fixture.bucket.store(faults), system(fixture.began, rand::random()), 0)
        .with_page_len(2);
    let maintainer = Maintainer::new(
        archive,
        Arc::new(MemoryDisk::default()),
        "/uploads".into(),
        settings.clone(),
    )?;
    let mut reports = Vec::new();
    let on_report = |report| {
        reports.push(report);
        Ok(())
    };
    maintainer.round(on_report).await.map(|()| reports)
}

/// Runs one round, which must succeed, and returns the first partition's actions as text.
pub async fn round(fixture: &ArchiveFixture, settings: &Settings) -> Vec<String> {
    let report = try_round(fixture, settings, |_| Fault::None).await.unwrap().remove(0);
    assert!(report.errors.is_empty(), "{report:?}");
    report.actions.iter().map(Action::to_string).collect()
}

pub(super) async fn findings(fixture: &ArchiveFixture) -> Vec<Finding> {
    verify(&fixture.bucket.archive().partition(orders(0)), true).await.unwrap().findings
}

#[tokio::test]
async fn verify_names_the_object_and_offsets_of_each_kind_of_damage() {
    type Corruption = fn(&mut Vec<u8>);
    let flip_first: Corruption = |bytes| bytes[3] ^= 1;
    let flip_last: Corruption = |bytes| *bytes.last_mut().unwrap() ^= 1;
    let mut cases: Vec<(_, _, Option<Corruption>, _, _)> = vec![
        (Layout::FormatOne, ".indexes", None, false, Some((0, 10))),
        (Layout::FormatOne, ".indexes", Some(|bytes| bytes[20] ^= 1), false, Some((0, 10))),
        (Layout::Plain, ".page", None, false, Some((0, 20))),
        (Layout::Plain, ".page", Some(|bytes| bytes[90] ^= 1), false, Some((0, 20))),
        (Layout::Plain, "manifest.json", Some(|bytes| bytes[90] ^= 1), false, None),
    ];
    for (layout, suffix) in Layout::ALL.into_iter().zip([".log", ".zst", ".zst", ".enc"]) {
        cases.extend([
            (layout, suffix, None, false, Some((0, 10))),
            (layout, suffix, Some((|bytes| bytes.truncate(9)) as Corruption), false, Some((0, 10))),
            (layout, suffix, Some(flip_first), true, Some((0, 10))),
            (layout, suffix, Some(flip_last), layout == Layout::FormatOne, Some((0, 10))),
        ]);
    }
    for (layout, suffix, damage, deep, expected) in cases {
        let fixture = ArchiveFixture::with_page_len(2).storing(layout);
        for base in [0, 10, 20] {
            fixture.add(&tens(base..base + 10, 0)).await;
        }
        let check = async |deep| {
            verify(&fixture.bucket.archive().partition(orders(0)), deep).await.unwrap().findings
        };
        assert_eq!(check(true).await, []);
        let key = fixture.bucket.keys(suffix).remove(0);
        match damage {
            Some(damage) => fixture.bucket.edit(&key, damage),
            None => drop(fixture.bucket.contents().objects.remove(&key)),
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
    let fixture = ArchiveFixture::new();
    fixture.add(&tens(0..10, 0)).await;
    fixture.upload(&orders(0), &tens(10..20, 0), 10..20).await;
    let findings = verify(&fixture.archive.partition(orders(0)), false).await.unwrap().findings;
    assert!(matches!(findings[..], [Finding::Orphan { .. }]) && !findings[0].is_problem());
}

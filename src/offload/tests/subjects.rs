//! Mistakes in `shred_by` that would put records where no erase reaches them.

use super::*;
use crate::base::globs::Rules;
use crate::format::{Codec, Record};
use crate::shred::{ShredChoice, ShredRule};
use crate::testing::batches::{build, header, record};

fn sealed_by(text: &str) -> ShredChoice {
    ShredChoice::Sealed(ShredRule {
        by: text.parse().unwrap(),
        without_subject: Default::default(),
    })
}

fn with_rules(replica: &ModelReplica, rules: &[(&str, ShredChoice)]) -> Settings {
    let each = rules
        .iter()
        .map(|(pattern, choice)| (vec![pattern.to_string()].try_into().unwrap(), choice.clone()));
    Settings { shredding: Rules(each.collect()), ..replica.sidecar_settings() }
}

fn with_headers(offset: i64, names: &[&'static str]) -> Batch {
    let headers = names.iter().map(|&name| (name.into(), Some("ada".into()))).collect();
    build(
        header(offset..offset + 1),
        Codec::Lz4,
        &[Record { headers, ..record(offset, 0, "secret") }],
    )
}

#[tokio::test(start_paused = true)]
async fn a_new_topic_stays_pinned_until_its_subject_is_found_or_corrected() {
    let fixture = Fixture::new();
    let mut replica = ModelReplica::new();
    let log = [with_headers(0, &["trace"]), with_headers(1, &["trace", "userId"])];
    replica.segment(&log[..1]);
    replica.segment(&log[1..]);
    let sidecar =
        fixture.start_with(&replica, with_rules(&replica, &[("*", sealed_by("header:userid"))]));
    run_for(&[&replica], 30).await;
    expire(&mut replica);
    run_for(&[&replica], 30).await;
    let failure = sidecar.offloader.replicas().remove(0).failure.unwrap().to_string();
    assert!(
        failure.contains("any of its 2 records, and the nearest header is \"userId\""),
        "{failure}"
    );
    assert_eq!((fixture.uploaded_bytes(), pin_count(&replica)), (0, 2));

    drop(sidecar);
    let _sidecar =
        fixture.start_with(&replica, with_rules(&replica, &[("*", sealed_by("header:userId"))]));
    fixture.await_archived(&[&replica], 2).await;
    let history = fixture.history(&orders(0)).await;
    assert_eq!(consumer::offsets(&history, 0, Isolation::ReadCommitted).await, [0, 1]);
    let segments = history.partition.segments(&history.manifest.entries).await.unwrap();
    assert_eq!(Vec::from_iter(segments.iter().map(|it| it.without_subject)), [Some(1), Some(0)]);
}

#[tokio::test(start_paused = true)]
async fn a_subject_in_one_partition_unblocks_the_others_and_makes_shred_by_final() {
    let fixture = Fixture::new();
    let mut replicas = [0, 1].map(|index| ModelReplica::on(Arc::default(), "a", orders(index)));
    replicas[0].segment(&[with_headers(0, &[])]);
    let start =
        |replica, by| fixture.start_with(replica, with_rules(replica, &[("*", sealed_by(by))]));
    replicas[1].segment(&[with_headers(0, &["user"])]);
    let _first = start(&replicas[0], "header:user");
    run_for(&[&replicas[0]], 30).await;
    assert_eq!(fixture.uploaded_bytes(), 0);
    let second = start(&replicas[1], "header:user");
    fixture.await_archived(&[&replicas[0], &replicas[1]], 1).await;
    drop(second);
    let other = start(&replicas[1], "key");
    run_for(&[&replicas[1]], 5).await;
    assert!(
        other.offloader.replicas()[0].failure.as_ref().unwrap().to_string().contains("header:user")
    );
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_a_later_rule_would_seal_is_in_clear_only_if_the_first_says_so() {
    let fixture = Fixture::new();
    let replica = with_segments(&[0, 10]);
    replica.checkpoint();
    replica.set_running(false);
    let rules = |first| with_rules(&replica, &[("*s", first), ("ord*", sealed_by("key"))]);
    let problems = fixture.once(&replica, rules(ShredChoice::Unspecified)).await.problems();
    assert!(
        problems.contains("match = \"*s\", which has no shred_by") && fixture.uploaded_bytes() == 0,
        "{problems}"
    );
    assert_eq!(fixture.once(&replica, rules(ShredChoice::Clear)).await.problems(), "");
    assert!(fixture.bucket.holds(&plain(0..10, 0).bytes));
}

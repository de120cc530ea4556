use kafka_protocol::messages::ApiKey;

use super::*;
use crate::archive::cluster_metadata::{Groups, SaveOutcome, Saved, Topics};
use crate::client::NodeId;
use crate::format::document;
use crate::testing::topic_id;

/// Saves, and returns the keys that were written.
async fn save(fixture: &Fixture) -> Vec<String> {
    fixture.archive.bucket.take_calls();
    for report in fixture.maintainer().save_metadata().await {
        assert!(report.failure.is_none(), "{:?}", report.failure);
    }
    let writes = fixture.archive.bucket.take_calls().into_iter().filter(|it| it.operation == "put");
    writes.map(|call| call.key).filter(|key| key.starts_with("=cluster")).collect()
}

async fn saved_offsets(fixture: &Fixture) -> Vec<(String, i64)> {
    let saved = fixture.archive.archive.cluster_metadata::<Groups>().await.unwrap().unwrap();
    let offsets = saved.contents.into_iter().map(|(group, topics)| {
        (group, topics[&orders(0).topic].partitions[&orders(0).index].offset.0)
    });
    offsets.collect()
}

#[tokio::test(start_paused = true)]
async fn only_what_has_changed_is_written_and_its_format_is_fixed() {
    let fixture = Fixture::with_archived(1).await;
    fixture.cluster.state().groups.insert("billing", 5);
    assert_eq!(save(&fixture).await.len(), 6);
    let body = |key: &str| {
        let file =
            String::from_utf8(fixture.archive.bucket.contents().objects[key].to_vec()).unwrap();
        assert!(file.starts_with(r#"{"version":1,"#), "{file}");
        file.split_once(r#""body":"#).unwrap().1.to_owned()
    };
    let head = r#"{"cluster_id":"model-cluster","saved_at":1800000000000,"last_before_loss":null,"contents":"#;
    let topics = r#"{"orders":{"topic_id":"AAAAAAAAAAAAAAAAAAAAAQ","partitions":1,"replication_factor":3,"configs":{"own":{"cleanup.policy":"delete"},"inherited":{}}}}"#;
    let groups = r#"{"billing":{"orders":{"topic_id":"AAAAAAAAAAAAAAAAAAAAAQ","partitions":{"0":{"offset":5,"leader_epoch":-1}}}}}"#;
    assert_eq!(body("=cluster/topics.json"), format!("{head}{topics}}}}}\n"));
    assert_eq!(body("=cluster/groups.json"), format!("{head}{groups}}}}}\n"));

    advance(MINUTE).await;
    assert_eq!(save(&fixture).await, [""; 0]);
    fixture.cluster.state().groups.insert("billing", 9);
    assert_eq!(
        save(&fixture).await,
        ["=cluster/groups/1800000060000.json", "=cluster/groups.json"]
    );
    fixture.archive.bucket.edit("=cluster/groups.json", |bytes| bytes[60] ^= 1);
    assert_eq!(save(&fixture).await, ["=cluster/groups.json"]);
    assert_eq!(saved_offsets(&fixture).await, [("billing".into(), 9)]);
}

#[tokio::test(start_paused = true)]
async fn the_last_version_before_a_cluster_was_emptied_outlasts_any_number_of_later_ones() {
    let fixture = Fixture::with_archived(1).await;
    save(&fixture).await;
    fixture.cluster.broker.log().id.topic_id = topic_id(2);
    let [topics, ..] = fixture.maintainer().save_metadata().await;
    assert!(matches!(topics.outcome, SaveOutcome::WrittenAfterLoss(_)));
    for nth in 0..120 {
        fixture.cluster.state().configs.insert("segment.ms", nth.to_string().leak());
        save(&fixture).await;
        advance(if nth == 110 { 1000 * HOUR } else { MINUTE }).await;
    }
    let objects = fixture.archive.bucket.contents().objects.clone();
    assert!(!objects.contains_key("=cluster/topics/1800000000000.json"), "nothing was thinned");
    let newest: Saved<Topics> = document::decode(&objects["=cluster/topics.json"]).unwrap();
    let key = format!("=cluster/topics/{}-before-loss.json", newest.last_before_loss.unwrap());
    let kept: Saved<Topics> = document::decode(&objects[&key]).unwrap();
    assert_eq!(kept.contents[&orders(0).topic].topic_id, Some(topic_id(1)));
}

#[tokio::test(start_paused = true)]
async fn another_cluster_is_never_saved() {
    // The archive's topics show which cluster is meant, or else what was saved first.
    for segments in [1, 0] {
        let fixture = Fixture::with_archived(segments).await;
        if segments == 0 {
            save(&fixture).await;
        }
        let before = fixture.archive.bucket.contents().objects.clone();
        fixture.cluster.state().id = "another";
        for report in fixture.maintainer().save_metadata().await {
            assert!(report.failure.unwrap().to_string().contains("belongs to cluster"));
        }
        assert_eq!(fixture.archive.bucket.contents().objects, before);
    }
}

#[tokio::test(start_paused = true)]
async fn a_coordinator_that_has_moved_is_found_and_a_silent_one_loses_no_group() {
    let fixture = Fixture::with_archived(1).await;
    fixture.cluster.state().groups.insert("billing", 5);
    fixture.cluster.state().coordinators = [NodeId(1), NodeId(2)];
    save(&fixture).await;
    assert_eq!(saved_offsets(&fixture).await, [("billing".into(), 5)]);

    fixture.cluster.state().hook =
        Some(Box::new(|api, _, _| (api != ApiKey::ListGroups).then_some(Duration::ZERO)));
    let [.., groups] = fixture.maintainer().save_metadata().await;
    assert!(groups.failure.is_some());
    assert_eq!(saved_offsets(&fixture).await, [("billing".into(), 5)]);
}

#[tokio::test(start_paused = true)]
async fn a_maintainer_that_stalls_cannot_bring_back_older_offsets() {
    let fixture = Fixture::with_archived(1).await;
    fixture.cluster.state().groups.insert("billing", 5);
    let stalled = fixture.maintainer_with(|call| {
        match call.operation == "put" && call.key.contains("groups") {
            true => Fault::Delay(Duration::from_secs(5)),
            false => Fault::None,
        }
    });
    let other = async {
        sleep(Duration::from_secs(2)).await;
        fixture.cluster.state().groups.insert("billing", 9);
        save(&fixture).await;
    };
    tokio::join!(stalled.save_metadata(), other);
    assert_eq!(saved_offsets(&fixture).await, [("billing".into(), 9)]);
}

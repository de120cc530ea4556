//! Several offloaders of one cluster, and sidecars beside them.

use super::cluster::{cluster_with, fetched_bytes};
use super::*;
use crate::archive::reads_cluster;
use crate::testing::cluster::ModelCluster;

/// Appends ten segments' worth, over twenty seconds. Returns the log's end.
async fn produce(cluster: &ModelCluster) -> i64 {
    for _ in 0..20 {
        let end = cluster.broker.log().end().0;
        cluster.broker.log().append(&tens(end..end + 30, 0));
        run_for(&[], 1).await;
    }
    cluster.broker.log().end().0
}

fn name(offloader: &Sidecar) -> &str {
    &offloader.offloader.0.peers.as_ref().unwrap().name
}

#[tokio::test(start_paused = true)]
async fn a_partition_moves_to_its_assignee_and_back_without_a_second_upload() {
    let mut handovers = 0;
    for _ in 0..8 {
        let fixture = Fixture::new();
        let cluster = cluster_with(&[]);
        let mut running = vec![fixture.fetch_with(cluster.offload_settings())];
        produce(&cluster).await;
        running.extend([(); 2].map(|()| fixture.fetch_with(cluster.offload_settings())));
        produce(&cluster).await;
        let writer = fixture.manifest().await.writer.clone();
        let at = running.iter().position(|it| name(it) == writer).unwrap();
        assert_eq!(
            running[at].offloader.0.peers.as_ref().unwrap().other_assignee(&orders(0)).await,
            None
        );
        handovers += usize::from(at > 0);

        drop(running.remove(at));
        let end = produce(&cluster).await;
        fixture.await_archived(&[], end).await;
        assert_eq!(fixture.stored().await, tens(0..end, 0));
        assert_eq!(fixture.uploaded_bytes(), size(&tens(0..end, 0)));

        run_for(&[], 60).await;
        fixture.bucket.take_calls();
        run_for(&[], 60).await;
        assert_eq!(fixture.bucket.take_calls().len(), 0);
    }
    assert!(handovers > 0, "the first offloader kept the partition every time");
}

#[tokio::test(start_paused = true)]
async fn an_offloader_that_has_stopped_is_not_waited_for() {
    let fixture = Fixture::new();
    let cluster = cluster_with(&tens(0..10, 0));
    let settings =
        Settings { takeover_after: Duration::from_secs(600), ..cluster.offload_settings() };
    let mut first = fixture.fetch_with(settings.clone());
    fixture.await_archived(&[], 10).await;
    first.stop.cancel();
    (&mut first.task).await.unwrap().unwrap();
    let _second = fixture.fetch_with(settings);
    cluster.broker.log().append(&tens(10..20, 0));
    run_for(&[], 25).await;
    assert_eq!(fixture.manifest().await.next_offset.0, 20);
}

#[tokio::test(start_paused = true)]
async fn a_writer_that_signs_the_list_and_cannot_upload_is_replaced_and_not_handed_back_to() {
    let fixture = Fixture::new();
    let cluster = cluster_with(&[]);
    let running = [(); 2].map(|()| fixture.fetch_with(cluster.offload_settings()));
    produce(&cluster).await;
    let writer = fixture.manifest().await.writer.clone();
    let broken = running.iter().find(|it| name(it) == writer).unwrap();
    broken.fail(
        |call| if call.writes_records() { Fault::Fail(ErrorKind::Refused) } else { Fault::None },
    );
    let end = produce(&cluster).await;
    let manifest = fixture.manifest().await;
    assert!(manifest.writer != writer && manifest.next_offset.0 > end - 120, "{manifest:?}");
}

#[tokio::test(start_paused = true)]
async fn a_sidecar_comes_first_and_one_offloader_fills_what_it_cannot_see() {
    let fixture = Fixture::new();
    let mut replica = with_segments(&[0, 10]);
    replica.join_cluster();
    let sidecar = fixture.start(&replica);
    fixture.await_archived(&[&replica], 10).await;
    drop(sidecar);
    replica.restart_at(Offset(300));
    replica.segment(&tens(300..310, 0));
    let sidecar = fixture.start(&replica);
    fixture.await_archived(&[&replica], 310).await;
    assert_eq!(fixture.gaps().await, [(10, 300)]);

    let cluster = cluster_with(&tens(0..310, 0));
    cluster.state().max_fetch_bytes = 300;
    cluster.state().hook = Some(Box::new(|_, _, _| Some(Duration::from_millis(50))));
    let _running = [(); 3].map(|()| fixture.fetch_with(cluster.offload_settings()));
    until("the gap is filled", async || fixture.gaps().await.is_empty()).await;
    assert_eq!(fixture.uploaded_bytes(), size(&tens(0..310, 0)));

    // More than a fetched segment's size waits for the broker's segment to roll.
    cluster.state().fetches.clear();
    let mut append = |offsets: std::ops::Range<i64>| {
        cluster.broker.log().append(&tens(offsets.clone(), 0));
        replica.append(&tens(offsets.clone(), 0));
        replica.high_watermark = Offset(offsets.end);
        replica.checkpoint();
    };
    append(310..600);
    fixture.await_archived(&[], 600).await;
    assert_eq!(fetched_bytes(&cluster), 0);

    drop(sidecar);
    append(600..610);
    fixture.await_archived(&[], 610).await;
    assert!(reads_cluster(&fixture.manifest().await.writer));
    let _sidecar = fixture.start(&replica);
    cluster.broker.log().append(&tens(610..620, 0));
    replica.segment(&tens(610..620, 0));
    run_for(&[&replica], 4).await;
    assert!(fixture.manifest().await.has_sidecar());
    assert_eq!(fixture.stored().await, tens(0..620, 0));
}

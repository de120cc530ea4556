//! What a partition that is written without pause costs, and the manifest's copy that pays for it.

use super::*;
use crate::archive::{MAX_UNCOPIED_APPENDS, Uploads};
use crate::maintain::{self, Maintainer, Repair};
use crate::testing::disk::MemoryDisk;

const MINUTE: Duration = Duration::from_secs(60);

/// A sidecar with the default timing, but polling less, so that a simulated day is quick.
fn start(fixture: &Fixture, replica: &ModelReplica) -> Sidecar {
    let defaults = Settings::new(Vec::new(), Default::default());
    let settings = Settings {
        max_lag: defaults.max_lag,
        uploads: defaults.uploads,
        poll_interval: Duration::from_secs(10),
        rescan_interval: defaults.rescan_interval,
        ..replica.sidecar_settings()
    };
    fixture.start_with(replica, settings)
}

async fn write_for(replica: &mut ModelReplica, time: Duration) {
    for _ in 0..time.as_secs() / 10 {
        let end = replica.end().0;
        replica.append(&[plain(end..end + 1, 0)]);
        replica.high_watermark = replica.end();
        replica.checkpoint();
        sleep(Duration::from_secs(10)).await;
    }
}

async fn revisions_that_the_copy_lacks(fixture: &Fixture) -> u64 {
    let copy = fixture.bucket.archive().partition(orders(0)).examine_copy().await.unwrap();
    fixture.manifest().await.revision - copy.sound().map_or(0, |copy| copy.revision)
}

#[tokio::test(start_paused = true)]
async fn a_day_takes_two_writes_for_each_upload_and_few_others() {
    let fixture = Fixture::new();
    let mut replica = ModelReplica::new();
    let _sidecar = start(&fixture, &replica);
    let archive =
        fixture.bucket.open(fixture.bucket.store(|_| Fault::None), system(fixture.began, 1), 0);
    let disk = Arc::new(MemoryDisk::default());
    let maintainer =
        Maintainer::new(archive, disk, "/uploads".into(), maintain::Settings::default());
    tokio::spawn(Arc::new(maintainer.unwrap()).run());
    write_for(&mut replica, 120 * MINUTE).await;
    fixture.bucket.take_calls();
    write_for(&mut replica, 24 * 60 * MINUTE).await;
    let calls = fixture.bucket.take_calls();
    // All partitions share a maintainer's listings of the topics.
    let of_partition = calls.iter().filter(|call| call.key.contains("orders/"));
    let paid = of_partition.filter(|call| !["get", "delete"].contains(&call.operation)).count();
    // Half of what release 0.1.0 took.
    assert!((2 * 140..=378).contains(&paid), "{paid} PUTs and LISTs");
    assert!(fixture.manifest().await.size().0 < 45, "the segments were not merged");
}

#[tokio::test(start_paused = true)]
async fn the_copy_lags_only_so_far_and_catches_up_once_the_partition_is_quiet() {
    let fixture = Fixture::new();
    let mut replica = ModelReplica::new();
    let mut sidecar = start(&fixture, &replica);
    let mut lags = Vec::new();
    for _ in 0..40 {
        write_for(&mut replica, 10 * MINUTE).await;
        lags.push(revisions_that_the_copy_lacks(&fixture).await);
    }
    assert_eq!(lags.into_iter().max(), Some(MAX_UNCOPIED_APPENDS));
    for restarts in [false, true] {
        write_for(&mut replica, 25 * MINUTE).await;
        fixture.await_archived(&[&replica], replica.end().0).await;
        assert!(revisions_that_the_copy_lacks(&fixture).await > 0);
        if restarts {
            drop(sidecar);
            sidecar = start(&fixture, &replica);
        }
        run_for(&[&replica], 11 * 60).await;
        assert_eq!(revisions_that_the_copy_lacks(&fixture).await, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_server_notices_a_rollback_that_the_copy_does_not_show() {
    let fixture = Fixture::new();
    let mut replica = ModelReplica::new();
    let sidecar = start(&fixture, &replica);
    let as_new_server = || fixture.bucket.archive().partition(orders(0));
    let key = as_new_server().manifest_key();
    write_for(&mut replica, 35 * MINUTE).await;
    let older = fixture.bucket.contents().objects[&key].clone();
    write_for(&mut replica, 20 * MINUTE).await;
    drop(sidecar);
    assert!(revisions_that_the_copy_lacks(&fixture).await > 2);
    as_new_server().find_manifest_to_serve().await.unwrap();

    fixture.bucket.contents().objects.insert(key, older);
    let partition = as_new_server();
    for _ in 0..2 {
        let error = partition.find_manifest_to_serve().await.unwrap_err();
        assert!(error.to_string().contains("gone back from revision"), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_manifest_that_is_lost_while_its_copy_lags_comes_back_whole_and_trimmed() {
    let fixture = Fixture::new();
    let mut replica = ModelReplica::new();
    let sidecar = start(&fixture, &replica);
    write_for(&mut replica, 45 * MINUTE).await;
    let archive = fixture.bucket.archive();
    let partition = archive.partition(orders(0));
    partition.amend(vec![Change::Trim { before: Offset(70) }], Offset(0)).await.unwrap();
    write_for(&mut replica, 60 * MINUTE).await;
    drop(sidecar);
    assert!(revisions_that_the_copy_lacks(&fixture).await > 3);
    let before = fixture.stored().await;
    fixture.bucket.contents().objects.remove(&partition.manifest_key());

    let disk = Arc::new(MemoryDisk::default());
    let uploads = Uploads::open(archive.clone(), &Default::default(), disk, "/uploads".into());
    let topic = archive.topic("orders").await.unwrap().unwrap();
    let repair = Repair { archive, uploads: uploads.unwrap(), deep: true };
    repair.partition(&topic, &partition, &mut Vec::new(), &|_, _| {}).await.unwrap();
    assert_eq!((fixture.stored().await, fixture.manifest().await.trimmed_to), (before, Offset(70)));
}

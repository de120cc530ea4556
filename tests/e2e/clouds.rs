//! The binary on Google Cloud Storage's stand-in and on Azurite.

use crate::support::assert_same;
use crate::support::azurite::Azurite;
use crate::support::clients::{COMMITTED, brief, kcat_read};
use crate::support::frostline::{Frostline, UNCOMPRESSED, assert_fails};
use crate::support::gcs::{Gcs, Rules};
use crate::support::http::header;
use crate::support::logs::write_segment;
use crate::support::minio::Minio;
use crate::support::process::wait_until;
use crate::support::seaweed::Seaweed;

const IMPORT: &str = "offload --log-dir logs --once --tail --assume-committed";

/// Makes two segments: one of two parts, and one that goes in a single request.
fn offload_verify_and_serve(frostline: &Frostline, storage: &str) {
    let partition = frostline.path("logs/orders-0");
    write_segment(&partition, 0..60, 100_000);
    let config = format!("[offload]\npart_size = '5MiB'\n{UNCOMPRESSED}{storage}");
    frostline.spawn(IMPORT, &config).finish();
    write_segment(&partition, 60..70, 20);
    frostline.spawn(IMPORT, &config).finish();
    std::fs::remove_dir_all(partition).unwrap();

    assert_eq!(frostline.listed("orders", "segments"), [2]);
    let verified: serde_json::Value =
        serde_json::from_str(&frostline.ok("verify --deep --json")).unwrap();
    assert_eq!(verified[0]["findings"], serde_json::json!([]));
    let server = frostline.serve("");
    let expected: Vec<_> = (0..70).map(|offset| format!("0 {offset} {offset:020}")).collect();
    let read = brief(&kcat_read(server.port, "orders", COMMITTED, "-o beginning"));
    assert_same("the replay", &read, &expected);
}

#[test]
fn gcs_holds_an_archive_despite_its_write_limit() {
    let gcs = Gcs::start(Rules::default());
    let frostline =
        Frostline { store: gcs.url("kafka/"), variables: gcs.variables(), ..Frostline::on_disk() };
    let key = "projects/p/locations/eu/keyRings/r/cryptoKeys/k";
    offload_verify_and_serve(&frostline, &format!("class = 'nearline'\nencryption_key = '{key}'"));
    assert!(gcs.throttled() > 0);
    let seen = gcs.server.seen();
    let with_storage_class: Vec<_> = seen
        .iter()
        .filter(|(request, _)| header(request, "x-goog-storage-class") == Some("NEARLINE"))
        .map(|(request, _)| {
            (request.method().as_str(), header(request, "x-goog-encryption-kms-key-name"))
        })
        .collect();
    assert_eq!(with_storage_class, [("POST", Some(key)), ("PUT", Some(key))]);
}

#[test]
fn azurite_holds_an_archive_with_only_its_segments_in_the_chosen_tier() {
    let azurite = Azurite::start();
    let store = azurite.url("kafka");
    let variables = azurite.variables();
    let frostline = Frostline { store, variables, ..Frostline::on_disk() };
    offload_verify_and_serve(&frostline, "class = 'Cool'\nencryption_key = 'scope1'");
    let tiers = azurite.tiers();
    assert_eq!(tiers.iter().filter(|(_, tier)| tier == "Cool").count(), 2, "{tiers:?}");
    for (name, tier) in tiers {
        assert_eq!(tier == "Cool", name.ends_with(".log.zst"), "{name}");
        assert!(!name.contains("=probe"), "{name} was not deleted");
    }
}

#[test]
fn no_topic_name_is_mistaken_for_an_error_in_a_stores_reply() {
    let minio = Minio::start();
    let frostline = Frostline::on(&minio);
    for topic in ["app.InternalErrors", "SlowDown", "NoSuchBucket.PreconditionFailed"] {
        write_segment(&frostline.path(&format!("logs/{topic}-0")), 0..60, 100_000);
    }
    frostline
        .spawn(IMPORT, "[offload]\npart_size = '5MiB'\n[storage]\ncompression = 'none'")
        .finish();
    assert_eq!(minio.objects("archive").keys().filter(|key| key.ends_with(".log.zst")).count(), 3);
    assert!(frostline.ok("verify --deep").starts_with("Read 3 segments"));
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn long_seaweedfs_is_refused_in_the_version_that_checks_a_condition_and_writes_later() {
    let on = |seaweed: &Seaweed| Frostline {
        store: "s3://archive/kafka".into(),
        variables: Minio::variables_for(&format!("http://127.0.0.1:{}", seaweed.port)),
        ..Frostline::on_disk()
    };
    let unsound = Seaweed::start("4.09");
    let frostline = on(&unsound);
    write_segment(&frostline.path("logs/orders-0"), 0..3, 20);
    wait_until("its volumes to be ready", || {
        !frostline.run("check").out.contains("did not answer")
    });
    for _ in 0..50 {
        assert_fails(frostline.run(IMPORT), 1, "conditional writes that arrive together");
    }
    drop(unsound);
    let sound = Seaweed::start("4.18");
    let frostline = on(&sound);
    wait_until("its volumes to be ready", || frostline.run("check").code == 0);
    offload_verify_and_serve(&frostline, "");
}

#[test]
fn a_directory_may_be_under_the_home_directory() {
    let mut frostline = Frostline { store: " file://~/archive/ ".into(), ..Frostline::on_disk() };
    frostline.set("HOME", &frostline.path("home").display().to_string());
    write_segment(&frostline.path("logs/orders-0"), 0..3, 20);
    frostline.ok(IMPORT);
    assert!(frostline.path("home/archive/frostline.json").exists());
}

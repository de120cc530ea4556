//! An archive that is encrypted from some point on, with a real broker, MinIO and a stock client.

use std::io::Write;

use crate::support::clients::{COMMITTED, kcat, kcat_read};
use crate::support::frostline::{Frostline, assert_fails};
use crate::support::kafka::Kafka;
use crate::support::logs::{commit, files, holds, write_master_key};
use crate::support::minio::Minio;
use crate::support::process::Process;

const OLD: &str = "[encryption]\nmaster_key_file = 'old.key'\n";
const NEW: &str = "[encryption]\nmaster_key_file = 'new.key'\n";
const IMPORT: &str = "offload --log-dir logs --once --tail --assume-committed";

fn with_keys(frostline: Frostline) -> Frostline {
    write_master_key(&frostline.path("old.key"), 1);
    write_master_key(&frostline.path("new.key"), 2);
    frostline
}

#[test]
fn a_brokers_records_come_back_exactly_through_encryption_rotation_and_a_merge() {
    let kafka = Kafka::start(1);
    let minio = Minio::start();
    let frostline = with_keys(Frostline::on(&minio));
    kafka.create_topic("orders", 1, &[]);
    let mut end = 0;
    let mut archive = |word: &str, config: &str| {
        let mut producer = Process::spawn(&mut kcat(kafka.port(1), "-P -t orders"));
        let lines: String = (0..500).map(|nth| format!("{word} {nth}\n")).collect();
        producer.stdin().write_all(lines.as_bytes()).unwrap();
        producer.finish();
        end += 500;
        let mut sidecar =
            frostline.sidecar(&kafka.log_dir(1), &format!("max_lag = '0s'\n{config}"));
        frostline.wait_for_archive("orders", &[end]);
        assert!(sidecar.process.terminate().success());
    };
    let bucket_holds = |word| minio.objects("archive").values().any(|bytes| holds(bytes, word));
    archive("public", "");
    archive("confidential", OLD);
    frostline
        .spawn("rotate-key", &format!("{NEW}previous_master_key_files = ['old.key']"))
        .finish();
    archive("restricted", NEW);
    archive("classified", NEW);
    assert_eq!(["public", "confidential", "restricted"].map(bucket_holds), [true, false, false]);

    let expected = kcat_read(kafka.port(1), "orders", COMMITTED, "-o beginning");
    let server = frostline.serve_with("--data-dir server", NEW);
    assert_eq!(kcat_read(server.port, "orders", COMMITTED, "-o beginning"), expected);
    let cached = files(&frostline.path("server/cache"), "chunk");
    let cache_holds = |word| cached.iter().any(|path| holds(&std::fs::read(path).unwrap(), word));
    assert_eq!(["public", "confidential", "restricted"].map(cache_holds), [true, false, false]);

    frostline.spawn("maintain --once", &format!("{NEW}[maintain]\ndelete_grace = '0s'")).finish();
    assert!(!bucket_holds("public"), "the merge left a segment in clear");
    assert_eq!(kcat_read(frostline.serve(NEW).port, "orders", COMMITTED, "-o beginning"), expected);
    let object =
        minio.objects("archive").into_keys().find(|key| key.ends_with(".log.enc")).unwrap();
    assert!(
        frostline
            .spawn(&format!("dump --records s3://archive/{object}"), NEW)
            .finish()
            .contains("public 499")
    );
}

#[test]
fn each_command_that_needs_the_key_says_so_and_the_others_do_without() {
    let frostline = with_keys(Frostline::on_disk());
    commit(&frostline.path("logs"), &[("orders", 0, &[0])]);
    frostline.spawn(IMPORT, OLD).finish();
    commit(&frostline.path("logs"), &[("orders", 0, &[0, 1000]), ("payments", 0, &[0])]);
    let dump = format!("dump {}", files(&frostline.path("store"), "enc")[0].display());
    for (config, cause) in [("", "the archive is encrypted"), (NEW, "encryption.master_key_file")] {
        for command in [
            IMPORT,
            "serve --listen 127.0.0.1:0",
            "verify",
            "maintain",
            "maintain --dry-run",
            "run --data-dir embedded --listen 127.0.0.1:0",
            "repair --yes",
            "restore --into restored",
            "restore --adopt --into restored --yes",
            &dump,
        ] {
            assert_fails(frostline.run_with(command, config), 1, cause);
        }
        assert!(frostline.run_with("check", config).out.contains(cause));
    }
    assert_eq!(
        (files(&frostline.path("store"), "zst"), files(&frostline.path("store"), "enc").len()),
        (vec![], 1)
    );
    assert!(!frostline.path("restored").exists());
    assert_eq!(frostline.listed("orders", "next_offset"), [1000]);
    frostline.ok("trim --topic orders --partition 0 --before 10 --yes");
    assert!(frostline.spawn(&dump, OLD).finish().contains("lastOffset: 999"));
    frostline.spawn("restore --into restored", OLD).finish();
}

#[test]
fn repair_brings_back_a_key_file_and_an_encrypted_partitions_manifest() {
    let frostline = with_keys(Frostline::on_disk());
    commit(&frostline.path("logs"), &[("orders", 0, &[0, 1000])]);
    frostline.spawn(IMPORT, OLD).finish();
    for lost in ["=data-keys", "=keys/data-keys-copy"] {
        std::fs::remove_file(frostline.path(&format!("store/{lost}"))).unwrap();
        let verified = frostline.run_with("verify --deep", OLD);
        assert!(verified.code == 1 && verified.out.contains(lost), "{}", verified.out);
        std::fs::remove_dir_all(frostline.path("store/=topics")).unwrap();
        files(&frostline.path("store"), "json")
            .iter()
            .for_each(|it| std::fs::remove_file(it).unwrap());
        let repaired = frostline.spawn("repair --yes", OLD).finish();
        assert!(
            repaired.contains(&format!("restore {lost} from the other key file")),
            "{repaired}"
        );
        frostline.spawn("verify --deep", OLD).finish();
        assert_eq!(
            kcat_read(frostline.serve(OLD).port, "orders", COMMITTED, "-o beginning").len(),
            2000
        );
    }
}

#[test]
fn a_key_file_from_before_a_rotation_is_explained_and_mended_with_both_keys() {
    let frostline = with_keys(Frostline::on_disk());
    // As an editor on Windows saves it.
    let key = std::fs::read_to_string(frostline.path("new.key")).unwrap();
    std::fs::write(frostline.path("new.key"), format!("\u{feff}{}\r\n", key.trim())).unwrap();
    commit(&frostline.path("logs"), &[("orders", 0, &[0])]);
    frostline.spawn(IMPORT, OLD).finish();
    let backup = std::fs::read(frostline.path("store/=data-keys")).unwrap();
    let both = format!("{NEW}previous_master_key_files = ['old.key']");
    frostline.spawn("rotate-key", &both).finish();
    commit(&frostline.path("logs"), &[("orders", 0, &[0, 1000])]);
    frostline.spawn(IMPORT, NEW).finish();

    std::fs::write(frostline.path("store/=data-keys"), backup).unwrap();
    for config in [OLD, NEW] {
        assert_fails(frostline.run_with("repair --yes", config), 1, "give both master keys");
    }
    frostline.spawn("rotate-key", &both).finish();
    frostline.spawn("verify --deep", NEW).finish();
}

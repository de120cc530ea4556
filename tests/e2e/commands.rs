//! What a user sees at the command line, above all when something is wrong.

use std::net::TcpListener;

use serde_json::{Value, json};

use crate::support::frostline::{Frostline, assert_fails};
use crate::support::logs::{batch, decompress, files, write_segment};
use crate::support::minio::Minio;
use crate::support::process::{free_ports, wait_until};

const IMPORT: &str = "offload --log-dir logs --once --tail --assume-committed";

#[test]
fn each_way_to_miss_the_store_is_named() {
    let minio = Minio::start();
    // Stands in for the instance-metadata address, and for a store that never answers.
    let silent = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [metadata, mute] =
        silent.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap()));
    let closed = format!("http://127.0.0.1:{}", free_ports(1));
    for (name, value, code, cause) in [
        ("store", "s3://wrong/kafka", 1, "the bucket does not exist"),
        ("AWS_SECRET_ACCESS_KEY", "wrong", 1, "rejects the credentials (SignatureDoesNotMatch)"),
        ("AWS_ACCESS_KEY_ID", "wrong", 1, "rejects the credentials (InvalidAccessKeyId)"),
        ("AWS_ACCESS_KEY_ID", "", 1, "credentials are missing"),
        ("AWS_ALLOW_HTTP", "", 2, "set AWS_ALLOW_HTTP=true"),
        ("AWS_ENDPOINT_URL", &closed, 1, "Connection refused"),
        ("AWS_ENDPOINT_URL", &mute, 1, "did not answer"),
    ] {
        let mut frostline = Frostline::on(&minio);
        write_segment(&frostline.path("logs/orders-0"), 0..3, 20);
        frostline.set("AWS_METADATA_ENDPOINT", &metadata);
        if name == "store" {
            frostline.store = value.into()
        } else {
            frostline.set(name, value)
        }
        assert_fails(
            frostline.run_with(IMPORT, "[storage]\ntimeout = '3s'\nmin_rate = '1GiB'"),
            code,
            cause,
        );
    }
    silent[0].set_nonblocking(true).unwrap();
    assert!(silent[0].accept().is_err(), "the metadata address was asked");
}

#[test]
fn each_local_mistake_is_named() {
    let frostline = Frostline::on_disk();
    assert_fails(frostline.run(IMPORT), 1, "cannot list the log dir");
    write_segment(&frostline.path("logs/orders-0"), 0..3, 20);
    assert_fails(frostline.run("ls"), 1, "there is no Frostline archive here");
    assert_fails(frostline.run("offload --once"), 2, "--log-dir");
    assert_fails(frostline.run("offload --once --log-dir logs"), 1, "add --assume-committed");
    assert_fails(frostline.run("offload --once --log-dir logs/orders-0"), 1, "name its parent");
    assert_fails(
        frostline.run("offload --once --log-dir logs --data-dir logs/state"),
        2,
        "inside the log dir",
    );
    assert_fails(
        frostline.run_with(IMPORT, "[offload]\npin_limt = '1GiB'"),
        2,
        "the nearest here is `pin_limit`",
    );
    assert_fails(frostline.run("serve --listen 0.0.0.0:0"), 2, "serve.allow_anonymous");
    let _running = frostline.sidecar(&frostline.path("logs"), "");
    assert_fails(
        frostline.run(&format!("{IMPORT} --data-dir sidecar-logs")),
        1,
        "another Frostline process",
    );
}

#[test]
fn an_old_message_format_is_named_and_the_rest_is_archived() {
    let frostline = Frostline::on_disk();
    let old = write_segment(&frostline.path("logs/orders-0"), 0..5, 20);
    let body = [&[1][..], &[0; 9], &[0xff; 8]].concat();
    let crc = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32IsoHdlc, &body) as u32;
    let message = |offset: i64| {
        [&offset.to_be_bytes()[..], &[0, 0, 0, 22], &crc.to_be_bytes(), &body].concat()
    };
    std::fs::write(old, [message(0), message(1), message(2), batch(3, 20), batch(4, 20)].concat())
        .unwrap();
    write_segment(&frostline.path("logs/orders-0"), 5..9, 20);
    assert_fails(
        frostline.run(IMPORT),
        1,
        "00000000000000000000.log: the batch at byte 0 (offsets 0 to 2) is unusable: it has magic 1",
    );
    assert_eq!(
        (frostline.listed("orders", "next_offset"), frostline.listed("orders", "gaps")),
        (vec![json!(9)], vec![json!([[0, 3]])])
    );
}

#[test]
fn ls_verify_dump_and_trim_agree_with_each_other() {
    let frostline = Frostline::on_disk();
    [0..100, 300..400]
        .into_iter()
        .for_each(|offsets| drop(write_segment(&frostline.path("logs/orders-0"), offsets, 100)));
    assert_fails(frostline.run(IMPORT), 1, "offsets 100 to 299");
    assert!(frostline.import(&frostline.path("logs")).starts_with("Uploaded 0 segments"));
    let objects = files(&frostline.path("store"), "zst");
    let stored: u64 = objects.iter().map(|object| object.metadata().unwrap().len()).sum();
    assert_eq!(
        (frostline.listed("orders", "stored_bytes"), stored < 4000),
        (vec![json!(stored)], true)
    );
    assert_eq!(
        frostline.ok("ls"),
        format!(
            "TOPIC   PARTITION  START  NEXT  SEGMENTS      SIZE   STORED  GAPS\n\
             orders          0      0   400         2  33.2 KiB  {:.1} KiB  100-299\n",
            stored as f64 / 1024.0
        )
    );
    let verified = frostline.run("verify");
    assert!(
        verified.code == 1 && verified.out.contains("GAP         orders-0, offsets 100 to 299"),
        "{}",
        verified.out
    );
    assert_fails(frostline.run("restore --into restored"), 1, "around 1 gap");

    assert_fails(frostline.run("trim --topic orders --partition 0 --before 310"), 2, "add --yes");
    assert_eq!(
        frostline.ok("trim --topic orders --partition 0 --before 310 --yes"),
        "orders-0 now starts at offset 310.\n"
    );
    assert!(frostline.ok("verify --deep").contains("orphan"));

    let object = files(&frostline.path("store"), "zst").remove(1);
    let dumped = frostline.ok(&format!("dump --records --json file://{}", object.display()));
    let first: Value = serde_json::from_str(dumped.lines().next().unwrap()).unwrap();
    assert_eq!(
        (&first["baseOffset"], &first["records"][0]["valueSize"]),
        (&json!(300), &json!(100))
    );
    let kafkas_file = frostline.path("300.log");
    let faults = [
        (decompress(&object), &kafkas_file, "byte 170 (offsets 301 to 301)"),
        (std::fs::read(&object).unwrap(), &object, "bytes from byte 0 are unusable"),
    ];
    for (mut bytes, path, fault) in faults {
        bytes[240] ^= 1;
        std::fs::write(path, bytes).unwrap();
        assert_fails(frostline.run(&format!("dump {}", path.display())), 1, fault);
    }
    let verified = frostline.run("verify --deep --json");
    let finding = &serde_json::from_str::<Value>(&verified.out).unwrap()[0]["findings"][0];
    assert_eq!(
        (verified.code, &finding["kind"], &finding["offsets"]),
        (1, &json!("damage"), &json!([300, 400]))
    );
}

#[test]
fn file_events_find_a_new_partition_and_a_roll_and_a_gap_shows_in_logs_and_metrics() {
    let frostline = Frostline::on_disk();
    let logs = frostline.path("logs");
    std::fs::create_dir(&logs).unwrap();
    std::fs::write(logs.join("replication-offset-checkpoint"), "0\n1\norders 0 30\n").unwrap();
    let mut sidecar =
        frostline.sidecar(&logs, "rescan_interval = '1h'\n[logging]\nformat = 'json'");
    // Each segment appears whole, as after a roll.
    let add = |offsets| {
        let file = write_segment(&frostline.path("staging"), offsets, 20);
        std::fs::create_dir_all(logs.join("orders-0")).unwrap();
        std::fs::rename(&file, logs.join("orders-0").join(file.file_name().unwrap())).unwrap();
    };
    [0..10, 20..30].into_iter().for_each(add);
    frostline.wait_for_archive("orders", &[20]);
    add(30..30);
    frostline.wait_for_archive("orders", &[30]);
    wait_until("the gauge", || sidecar.metric("frostline_gap_offsets") == 10.0);
    assert!(sidecar.process.terminate().success());
    let lines: Vec<Value> =
        sidecar.process.stderr().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines
            .iter()
            .any(|line| line["level"] == "ERROR" && line["first"] == 10 && line["last"] == 19),
        "{lines:?}"
    );
}

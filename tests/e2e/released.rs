//! What a release stored must open whole in every later one. `tests/fixtures` holds one sample for
//! each format version, and docs/testing.md says how to add the next.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use kafka_protocol::ResponseError::KafkaStorageError;
use kafka_protocol::records::Record;

use crate::support::clients::kcat;
use crate::support::frostline::Frostline;
use crate::support::logs::{commit, encode, files, record, write_master_key, write_segment};
use crate::support::process::{Process, free_ports, wait_until};

const CONFIG: &str = "[shred]\nkey_store = 'file://keys'\nmaster_key_file = 'master.key'\n\
                      [[topics]]\nmatch = 'users'\nshred_by = 'key'\n\
                      [[topics]]\nmatch = 'profiles'\ncleanup = 'compact'\ndelete_retention = '900y'\n";
const SMALL: &str = "[embedded.topic_defaults]\nsegment.bytes = 200\nlocal.retention.bytes = 200\n";
const ENCRYPTED: &str = "[encryption]\nmaster_key_file = 'master.key'\n";

fn embedded(frostline: &Frostline) -> (Process, u16) {
    let port = free_ports(1);
    let mut node = frostline.spawn(
        &format!("run --data-dir data --listen 127.0.0.1:{port}"),
        &format!("{CONFIG}{SMALL}[offload]\nmax_lag = '0s'"),
    );
    node.wait_for_log("listening");
    (node, port)
}

fn read(port: u16, arguments: &str) -> String {
    Process::spawn(kcat(port, &format!("-q -e -Z {arguments}")).args(["-f", "%o:%k=%s "])).finish()
}

fn produce(port: u16, topic: &str, lines: &str) {
    let mut producer = Process::spawn(&mut kcat(
        port,
        &format!("-P -t {topic} -K = -Z -X batch.num.messages=1 -X enable.idempotence=true"),
    ));
    writeln!(producer.stdin(), "{}", lines.replace(' ', "\n")).unwrap();
    producer.finish();
}

/// An embedded log with evicted, shredded and compacted topics and a group, in a bucket that also
/// has a broker's partition with pages, a gap and transactions, and a sidecar's pins.
fn write_sample(frostline: &Frostline) {
    std::fs::write(frostline.path("master.key"), "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=\n")
        .unwrap();
    let (mut node, port) = embedded(frostline);
    for topic in ["orders", "users", "profiles"] {
        produce(port, topic, "ada=1 bob=1 cy=1 ada=2 cy= bob=2");
        frostline.wait_for_archive(topic, &[6]);
    }
    wait_until("eviction", || files(&frostline.path("data/log/orders-0"), "log").len() < 3);
    Process::spawn(&mut kcat(port, "-q -G billing -X auto.offset.reset=earliest -c 4 orders"))
        .finish();
    assert!(node.terminate().success());

    let dir = frostline.path("logs/paged-0");
    (0..330)
        .filter(|&base| base != 7)
        .for_each(|base| drop(write_segment(&dir, base..base + 1, 20)));
    let by = |producer_id, offset| Record {
        transactional: true,
        producer_id,
        producer_epoch: 0,
        sequence: 0,
        ..record(offset, 20)
    };
    let marker = |producer, offset, kind| Record {
        control: true,
        key: Some(vec![0, 0, 0, kind].into()),
        value: Some(vec![0; 6].into()),
        ..by(producer, offset)
    };
    for batch in [by(1, 330), by(2, 331), marker(1, 332, 0), marker(2, 333, 1), by(1, 334)] {
        std::fs::write(dir.join(format!("{:020}.log", batch.offset)), encode(&[batch])).unwrap();
    }
    assert!(
        frostline
            .run("offload --log-dir logs --data-dir import --once --tail --assume-committed")
            .err
            .contains("offsets 7 to 7")
    );
    // A second gap, which readers may pass.
    write_segment(&frostline.path("logs/accepted-0"), 0..1, 20);
    write_segment(&frostline.path("logs/accepted-0"), 5..6, 20);
    frostline.run("offload --log-dir logs --data-dir import --once --tail --assume-committed");
    frostline.ok("accept-gap --topic accepted --partition 0 --before 5 --yes");
    std::fs::remove_dir_all(frostline.path("logs/accepted-0")).unwrap();
    frostline.spawn("maintain --once", &format!("{CONFIG}[maintain]\nmerge_below = 0")).finish();
    frostline.spawn("erase --subject ada --yes", CONFIG).finish();

    // A topic that is deleted while the store is out of reach lives on only in pins.
    std::fs::remove_dir_all(&dir).unwrap();
    write_segment(&frostline.path("logs/pinned-0"), 0..3, 20);
    std::fs::write(frostline.path("logs/pinned-0/leader-epoch-checkpoint"), "0\n1\n0 0\n").unwrap();
    std::fs::write(frostline.path("logs/replication-offset-checkpoint"), "0\n1\npinned 0 3\n")
        .unwrap();
    std::fs::rename(frostline.path("store"), frostline.path("away")).unwrap();
    std::fs::write(frostline.path("store"), "").unwrap();
    let mut sidecar = frostline.sidecar(&frostline.path("logs"), "");
    wait_until("the pin", || sidecar.metric("frostline_unarchived_bytes") > 0.0);
    std::fs::remove_dir_all(frostline.path("logs/pinned-0")).unwrap();
    wait_until("the pin to be the last copy", || sidecar.metric("frostline_pinned_bytes") > 0.0);
    assert!(sidecar.process.terminate().success());
    std::fs::remove_file(frostline.path("store")).unwrap();
    std::fs::rename(frostline.path("away"), frostline.path("store")).unwrap();
}

fn check_sample(frostline: &Frostline, format: u32) {
    let verified = frostline.run("verify --deep");
    assert!(
        verified.err.contains("found 1 problem")
            && verified.out.contains("GAP         paged-0, offsets 7 to 7"),
        "{}",
        verified.out
    );
    assert!(
        ["page", "garbage"].iter().all(|kind| !files(&frostline.path("store"), kind).is_empty())
    );
    let server = frostline.serve(CONFIG);
    let whole = "0:ada=1 1:bob=1 2:cy=1 3:ada=2 4:cy=NULL 5:bob=2 ";
    for (topic, expected) in [
        ("orders", whole),
        ("users", "1:bob=1 2:cy=1 4:cy=NULL 5:bob=2 "),
        ("profiles", "3:ada=2 4:cy=NULL 5:bob=2 "),
    ] {
        assert_eq!(read(server.port, &format!("-C -t {topic}")), expected);
    }
    if format >= 2 {
        assert_eq!(
            read(server.port, "-C -t accepted"),
            format!("0:NULL={:020} 5:NULL={:020} ", 0, 5)
        );
    }
    assert_eq!(server.client().fetch("paged", 0, 7).error_code, KafkaStorageError.code());
    frostline.ok("accept-gap --topic paged --partition 0 --before 8 --yes");
    let committed: String = (0..330)
        .chain([331])
        .filter(|&offset| offset != 7)
        .map(|offset| format!("{offset}:NULL={offset:020} "))
        .collect();
    assert_eq!(read(server.port, "-C -t paged"), committed);
    assert_eq!(server.client().list_offset("paged", 0, 1_700_000_000_100), Ok(100));

    let (_node, port) = embedded(frostline);
    produce(port, "orders", "new=1");
    assert_eq!(read(port, "-C -t orders"), format!("{whole}6:new=1 "));
    assert_eq!(read(port, "-G billing orders"), "4:cy=NULL 5:bob=2 6:new=1 ");
    frostline.wait_for_archive("orders", &[7]);

    // Pins are filed under their log dir's path, which differs in each run.
    let pins = frostline.path("sidecar-logs/pins");
    let logs = frostline.path("logs").canonicalize().unwrap();
    let pins_of_log_dir = std::fs::read_dir(&pins).unwrap().next().unwrap().unwrap().path();
    std::fs::rename(
        pins_of_log_dir,
        pins.join(format!("{:016x}", crc_fast::crc64_nvme(logs.as_os_str().as_encoded_bytes()))),
    )
    .unwrap();
    frostline.ok("offload --log-dir logs --data-dir sidecar-logs --once");
    assert_eq!(frostline.listed("pinned", "next_offset"), [3]);
    frostline
        .spawn("maintain --once", &format!("{CONFIG}[maintain]\ndelete_grace = '0s'"))
        .finish();
    assert_eq!(read(frostline.serve("").port, "-C -t paged"), committed);
}

/// Makes the commands use the sample's second archive.
fn with_encrypted_store(frostline: Frostline) -> Frostline {
    Frostline { store: format!("file://{}", frostline.path("encrypted").display()), ..frostline }
}

/// One segment in clear, and one under each of two data keys.
fn write_encrypted_sample(frostline: &Frostline) {
    let import = |bases, config| {
        commit(&frostline.path("source"), &[("orders", 0, bases)]);
        frostline.spawn("offload --log-dir source --once --assume-committed", config).finish();
    };
    write_master_key(&frostline.path("old.key"), 1);
    import(&[0], "");
    import(&[0, 1000], "[encryption]\nmaster_key_file = 'old.key'");
    let rotating = format!("{ENCRYPTED}previous_master_key_files = ['old.key']");
    frostline.spawn("rotate-key", &rotating).finish();
    import(&[0, 1000, 2000], ENCRYPTED);
}

fn check_encrypted_sample(frostline: &Frostline) {
    assert_eq!(["zst", "enc"].map(|kind| files(&frostline.path("encrypted"), kind).len()), [1, 2]);
    frostline.spawn("verify --deep", ENCRYPTED).finish();
    let expected: String =
        (0..3000).map(|offset| format!("{offset}:NULL={offset:020}{} ", ".".repeat(180))).collect();
    assert!(read(frostline.serve(ENCRYPTED).port, "-C -t orders") == expected);
}

fn tar(action: &str, file: &Path, dir: &Path, members: &[&str]) {
    Process::spawn(
        Command::new("tar")
            .arg(action)
            .arg(file)
            .args(["--numeric-owner", "-C"])
            .arg(dir)
            .args(members),
    )
    .finish();
}

#[test]
fn what_this_version_writes_makes_a_sample() {
    let frostline = Frostline::on_disk();
    write_sample(&frostline);
    let store = frostline.store.clone();
    let frostline = with_encrypted_store(frostline);
    write_encrypted_sample(&frostline);
    let members = ["store", "encrypted", "keys", "master.key", "data", "sidecar-logs", "logs"];
    tar(
        "-czf",
        &Path::new(env!("CARGO_TARGET_TMPDIR")).join("sample.tar.gz"),
        frostline.dir.path(),
        &members,
    );
    check_encrypted_sample(&frostline);
    check_sample(&Frostline { store, ..frostline }, u32::MAX);
}

#[test]
fn every_released_sample_opens_whole() {
    let samples = files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures"), "gz");
    assert!(!samples.is_empty());
    for sample in samples {
        let frostline = Frostline::on_disk();
        tar("-xzf", &sample, frostline.dir.path(), &[]);
        let name = sample.file_name().unwrap().to_str().unwrap();
        let format = name["format-".len()..name.find('.').unwrap()].parse().unwrap();
        check_sample(&frostline, format);
        if format >= 2 {
            check_encrypted_sample(&with_encrypted_store(frostline));
        }
    }
}

#[test]
#[ignore = "builds release 0.1.0; scripts/test --long runs it"]
fn long_the_first_release_refuses_new_data_by_name_and_changes_nothing() {
    let released = std::env::var("FROSTLINE_RELEASED").expect("to be run by scripts/test --long");
    for (config, refused) in [("", "manifest.json"), (ENCRYPTED, "frostline.json")] {
        let frostline = Frostline::on_disk();
        write_master_key(&frostline.path("master.key"), 1);
        let import = "offload --log-dir logs --once --assume-committed";
        let run_released = |arguments: &str| {
            let mut command = Command::new(&released);
            command.current_dir(&frostline.dir).args(arguments.split(' '));
            let mut process = Process::spawn(command.args(["--store", &frostline.store]));
            (process.wait().success(), process.stdout() + &process.stderr())
        };
        commit(&frostline.path("logs"), &[("orders", 0, &[0])]);
        assert!(run_released(import).0);
        commit(&frostline.path("logs"), &[("orders", 0, &[0, 1000])]);
        frostline.spawn(import, config).finish();
        commit(&frostline.path("logs"), &[("orders", 0, &[0, 1000, 2000])]);

        for command in [import, "verify", "ls", "maintain --once", "restore --into restored"] {
            let (succeeded, said) = run_released(command);
            assert!(!succeeded && said.contains(refused) && said.contains("version 2"), "{said}");
        }
        assert_eq!(files(&frostline.path("store"), "log").len(), 1);
        frostline.spawn("verify --deep", config).finish();
        assert_eq!(read(frostline.serve(config).port, "-C -t orders").split(' ').count(), 2001);
    }
}

//! Damage in the bucket: what it stops, what it does not, and `frostline repair`.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::clients::{COMMITTED, kcat, kcat_read};
use crate::support::frostline::{Frostline, assert_fails};
use crate::support::logs::{commit, write_master_key};
use crate::support::process::{Process, wait_until};

fn stored(frostline: &Frostline, suffix: &str) -> Vec<PathBuf> {
    let listed = Process::spawn(Command::new("find").arg(frostline.path("store"))).finish();
    let mut found =
        Vec::from_iter(listed.lines().filter(|it| it.ends_with(suffix)).map(PathBuf::from));
    found.sort();
    found
}

fn count_records(frostline: &Frostline, topic: &str) -> usize {
    kcat_read(frostline.serve("").port, topic, COMMITTED, "-o beginning").len()
}

#[test]
fn history_outlives_a_lost_manifest_a_restarted_sidecar_and_maintenance() {
    for lost in [&["manifest.json"][..], &["manifest.json", "manifest-copy"]] {
        let frostline = Frostline::on_disk();
        let logs = frostline.path("logs");
        commit(&logs, &[("orders", 0, &[0, 1000])]);
        frostline.import(&logs);
        lost.iter().for_each(|name| std::fs::remove_file(&stored(&frostline, name)[0]).unwrap());
        std::fs::remove_dir_all(logs.join("orders-0")).unwrap();
        commit(&logs, &[("orders", 0, &[2000])]);
        std::fs::write(logs.join("orders-0/leader-epoch-checkpoint"), "0\n1\n0 2000\n").unwrap();

        let sidecar = frostline.sidecar(&logs, "takeover_after = '1s'");
        sidecar.wait_for_status("frostline repair");
        std::fs::remove_file(logs.join("orders-0/00000000000000002000.log")).unwrap();
        wait_until("the pin", || sidecar.metric("frostline_pinned_bytes") > 0.0);
        let eager = "[maintain]\ndelete_grace = '0s'";
        assert_fails(frostline.run_with("maintain --once", eager), 1, "frostline repair");
        assert_fails(frostline.run("verify"), 1, "1 problem");
        let plan = frostline.ok("repair");
        assert!(plan.contains("orders-0: would ") && plan.contains("Add --yes"), "{plan}");
        assert_eq!(plan.contains("come back"), lost.len() == 2, "{plan}");
        assert_eq!(stored(&frostline, "manifest.json").len(), 0);
        assert_eq!(stored(&frostline, ".log.zst").len(), 2);

        frostline.ok("repair --yes");
        frostline.wait_for_archive("orders", &[3000]);
        assert_eq!(frostline.ok("repair --yes"), "Found nothing to repair in 1 partition.\n");
        frostline.spawn("maintain --once", eager).finish();
        frostline.ok("verify --deep");
        assert_eq!(count_records(&frostline, "orders"), 3000);
    }
}

#[test]
fn a_damaged_segment_is_replaced_from_a_log_dir_or_by_a_sidecar() {
    let frostline = Frostline::on_disk();
    let logs = frostline.path("logs");
    commit(&logs, &[("orders", 0, &[0, 1000])]);
    // Of a plain chunk, only the damaged batch is lost.
    let import = "offload --log-dir logs --once --tail --assume-committed";
    frostline.spawn(import, "[storage]\ncompression = 'none'").finish();
    let damage = |path: &PathBuf| {
        let mut bytes = std::fs::read(path).unwrap();
        bytes[270 * 500 + 200] ^= 1;
        std::fs::write(path, bytes).unwrap();
    };
    let segments = stored(&frostline, ".log.zst");

    damage(&segments[0]);
    assert_eq!(frostline.ok("repair --quick"), "Found nothing to repair in 1 partition.\n");
    assert_fails(frostline.run("repair --yes"), 1, "offsets 500 to 500 are a gap");
    assert_eq!(frostline.listed("orders", "gaps"), [json!([[500, 501]])]);
    let report = frostline.ok("repair --yes --log-dir logs");
    assert!(report.contains("replaced offsets 500 to 500 from a replica"), "{report}");

    let sidecar = frostline.sidecar(&logs, "");
    sidecar.wait_for_status("keeping up");
    damage(&segments[1]);
    let ran = frostline.run(&format!("repair --yes --admin 127.0.0.1:{}", sidecar.port - 1));
    assert!(ran.out.contains("list a gap at offsets 1500 to 1500"), "{}{}", ran.out, ran.err);
    wait_until("the sidecar to fill it", || frostline.listed("orders", "gaps") == [json!([])]);
    frostline.ok("verify --deep");
    assert_eq!(count_records(&frostline, "orders"), 2000);
}

#[test]
fn a_damaged_topic_file_affects_only_its_own_topic() {
    const CONFIG: &str = "[shred]\nkey_store = 'file://keys'\nmaster_key_file = 'master.key'\n\
                          [[topics]]\nmatch = '*'\nretention_bytes = 1";
    let frostline = Frostline::on_disk();
    write_master_key(&frostline.path("master.key"), 1);
    commit(&frostline.path("logs"), &[("orders", 0, &[0]), ("payments", 0, &[0, 1000])]);
    frostline.import(&frostline.path("logs"));
    std::fs::write(frostline.path("store/orders/topic.json"), "{\"vers").unwrap();

    let server = frostline.serve("");
    let topics = server.client().metadata(None).topics;
    let sound = topics.iter().filter(|topic| !topic.partitions.is_empty());
    assert!(topics.iter().all(|topic| topic.error_code == 0));
    assert_ne!(server.client().metadata(Some("orders")).topics[0].error_code, 0);
    assert_eq!(
        Vec::from_iter(sound.map(|topic| topic.name.as_deref().unwrap().as_str())),
        ["payments"]
    );
    let by_pattern = "-q -G all -X auto.offset.reset=earliest -c 2000 ^.*";
    assert_eq!(Process::spawn(&mut kcat(server.port, by_pattern)).finish().lines().count(), 2000);
    server.wait_for_status("orders/topic.json");

    for (command, done) in [
        ("ls", "payments"),
        ("status", "payments-0"),
        ("verify", "2 segments"),
        ("check", "conditional writes"),
        ("restore --into restored", "payments-0: offsets 0 to 1999"),
        ("erase --subject ada --yes", "Erased subject"),
        ("maintain --once", "payments-0: expire"),
    ] {
        let ran = frostline.run_with(command, CONFIG);
        let said = format!("{}{}", ran.out, ran.err);
        assert!(ran.code == 1 && ran.out.contains(done), "{command}: {said}");
        assert!(said.contains("orders/topic.json"), "{command}: {said}");
    }
    let receipt = frostline.run_with("erase --subject ada --yes --json", CONFIG).out;
    assert_eq!(
        serde_json::from_str::<Value>(&receipt).unwrap()["topics_unreadable"],
        json!(["orders"])
    );

    assert!(frostline.ok("repair --yes").contains("orders: restore topic.json from its copy"));
    assert_eq!(count_records(&frostline, "orders"), 1000);
}

//! What a sidecar meets in a broker's pod: log dirs that come late or have unknown names, and its own
//! failures, which must not end its container.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::frostline::{Frostline, assert_fails};
use crate::support::logs::{commit, files, write_segment};
use crate::support::process::Process;

/// Like a broker's log dir, it appears with its `meta.properties`. Its last record is not committed, and
/// so stays pinned.
fn create_log_dir(frostline: &Frostline, path: &str, topic: &str) {
    let staged = frostline.path("staged");
    commit(&staged, &[(topic, 0, &[0])]);
    write_segment(&staged.join(format!("{topic}-0")), 1000..1001, 200);
    std::fs::write(staged.join("meta.properties"), "version=1\ncluster.id=one\n").unwrap();
    std::fs::create_dir_all(frostline.path(path).parent().unwrap()).unwrap();
    std::fs::rename(staged, frostline.path(path)).unwrap();
}

#[test]
fn log_dirs_are_waited_for_and_a_glob_finds_later_ones() {
    let frostline = Frostline::on_disk();
    let dirs = "log_dirs = ['disk-*/*', 'plain']\npin_dirs = ['{parent}/pins', 'pins']\nmin_free_space = 0";
    let missing = "no directory with a meta.properties matches";
    assert_fails(frostline.run_with("offload --once", &format!("[offload]\n{dirs}")), 1, missing);
    assert!(frostline.run_with("check", &format!("[offload]\n{dirs}")).out.contains(missing));
    let sidecar = frostline.offloader("", dirs);
    sidecar.wait_for_status("waiting for the broker to create it");
    for (path, topic) in [("disk-0/kafka-log7", "a"), ("plain", "b"), ("disk-1/kafka-log7", "c")] {
        create_log_dir(&frostline, path, topic);
        frostline.wait_for_archive(topic, &[1000]);
    }
    sidecar.wait_for_status("keeping up with this broker");
    assert_eq!(
        ["disk-0/pins", "disk-1/pins", "pins"].map(|it| files(&frostline.path(it), "log").len()),
        [1; 3]
    );
    assert_eq!(sidecar.metric("frostline_partitions"), 3.0);

    assert_fails(
        frostline.run("offload --log-dir disk-*/kafka-log* --data-dir disk-2/kafka-log9/own"),
        2,
        "lies inside the log dir",
    );
    assert_fails(frostline.run("offload --log-dir disk-["), 2, "is not a valid glob");
    create_log_dir(&frostline, "odd[name]", "d");
    frostline.ok("offload --log-dir odd[name] --once --data-dir other");
    assert_eq!(frostline.listed("d", "next_offset"), [1000]);
}

#[test]
fn the_sidecars_container_outlives_a_bad_config_and_passes_a_stop_on() {
    let patch = std::fs::read_to_string(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/deploy/kubernetes/sidecar.yaml"
    ));
    let patch: Value = serde_norway::from_str(&patch.unwrap()).unwrap();
    let container = &patch["spec"]["template"]["spec"]["containers"][0];
    let fields = container.as_object().unwrap();
    assert!(
        fields.keys().all(|it| !it.ends_with("Probe"))
            && container["resources"]["limits"].is_null()
    );

    let frostline = Frostline::on_disk();
    let words = ["command", "args"].iter().flat_map(|key| container[key].as_array().unwrap());
    let mut words = words.map(|it| {
        it.as_str().unwrap().replace("/etc/frostline/", "").replace("$(STORE)", &frostline.store)
    });
    let binaries = Path::new(env!("CARGO_BIN_EXE_frostline")).parent().unwrap();
    let mut command = Command::new(words.next().unwrap());
    command.args(words).current_dir(&frostline.dir).env_clear();
    command.env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()));
    std::fs::write(frostline.path("offload.toml"), "[offload]\nlog_dir = ['logs']").unwrap();
    let mut container = Process::spawn(&mut command);
    container.wait_for_log("unknown key `log_dir`");

    create_log_dir(&frostline, "logs", "orders");
    std::fs::write(frostline.path("offload.toml"), "[offload]\nlog_dirs = ['logs']").unwrap();
    container.wait_for_log("offloading");
    frostline.wait_for_archive("orders", &[1000]);
    assert!(container.terminate().success() && container.stderr().contains("stopping"));
}

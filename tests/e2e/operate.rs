//! What an operator sees: the status page, metrics, `status`, `check` and `size`.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::authority::Authority;
use crate::support::browser;
use crate::support::clients::kcat;
use crate::support::frostline::{Frostline, assert_fails};
use crate::support::kafka::Kafka;
use crate::support::logs::{commit, files, to_produce, write_master_key, write_segment};
use crate::support::minio::{Minio, http_get};
use crate::support::process::{Process, free_ports, wait_for, wait_until};

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn a_stopped_store_shows_as_a_backlog_on_the_page_in_status_and_in_the_metrics() {
    let mut minio = Minio::start();
    let frostline = Frostline::on(&minio);
    let early = [0, 1000, 2000, 3000, 4000, 5000];
    let logs = frostline.path("logs");
    let late = [4000, 5000, 6000, 7000];
    commit(
        &logs,
        &[
            ("clicks", 0, &early),
            ("clicks", 1, &early),
            ("orders", 0, &early),
            ("orders", 1, &early),
            ("payments", 0, &[0, 1000, 3000, 4000]),
        ],
    );
    let sidecar =
        frostline.sidecar(&logs, "takeover_after = '4s'\n[admin]\npartition_metrics = true");
    let admin = sidecar.port - 1;
    let page = format!("http://127.0.0.1:{}/", sidecar.port - 1);
    let ask = format!("status --admin 127.0.0.1:{admin}");
    let status =
        || serde_json::from_str::<Value>(&frostline.run(&format!("{ask} --json")).out).unwrap();
    wait_until("the gap to be the only problem", || {
        status()["summary"]
            == "Do not shorten local retention. Problems in 1 of 5 partitions. No record that is known to be committed is waiting."
    });
    assert!(http_get(admin, "/readyz").unwrap().contains("200 OK"));
    for (partition, base) in ["clicks-0", "clicks-1", "orders-0", "orders-1"]
        .iter()
        .flat_map(|name| early[..4].iter().map(move |base| (name, base)))
    {
        std::fs::remove_file(logs.join(format!("{partition}/{base:020}.log"))).unwrap();
    }

    minio.kill();
    commit(
        &logs,
        &[
            ("clicks", 0, &early[4..]),
            ("clicks", 1, &early[4..]),
            ("orders", 0, &late),
            ("orders", 1, &early[4..]),
            ("payments", 0, &[4000]),
        ],
    );
    let row = wait_for("the backlog", || {
        let row = status()["partitions"]
            .as_array()?
            .iter()
            .find(|row| row["topic"] == "orders" && row["problems"] != json!([]))?
            .clone();
        (row["pending"] == json!([[6000, 8000]])
            && row["oldest_unarchived_seconds"].as_u64() > Some(0))
        .then_some(row)
    });
    assert_eq!(
        (&row["archived"], &row["local"], &row["unarchived_bytes"]),
        (&json!([0, 6000]), &json!([4000, 8000]), &json!(540_000))
    );
    wait_until("the gauges", || {
        sidecar.metric("frostline_unarchived_bytes") == 540_000.0
            && sidecar.metric("frostline_oldest_unarchived_seconds") > 0.0
    });
    assert_eq!(sidecar.metric("frostline_partition_unarchived_bytes{topic=\"orders\""), 540_000.0);
    let errors = |operation| {
        sidecar.metric(&format!(
            "frostline_store_requests_total{{operation=\"{operation}\",outcome=\"error\"}}"
        ))
    };
    assert!(errors("get") + errors("put") > 0.0);
    let shown = frostline.run(&ask);
    assert!(
        shown.code == 1
            && shown.out.contains("orders-0    ==============#######+++++++")
            && shown.out.contains("cannot reach the store"),
        "{}",
        shown.out
    );

    let dom = browser::dom(&page);
    let [backlog, gap, healthy] =
        ["orders-0", "payments-0", "clicks-0"].map(|name| dom.find(name).unwrap());
    assert!(
        backlog.max(gap) < healthy
            && dom.contains("pending: offsets 6000 to 7999")
            && dom.contains("gap: offsets 2000 to 2999"),
        "{dom}"
    );
    let searched = browser::dom(&format!("{page}?q=+CLICKS"));
    assert!(searched.contains("2 of 5 partitions") && !searched.contains("orders-0"), "{searched}");
    let picture = Path::new(env!("CARGO_TARGET_TMPDIR")).join("status.png");
    browser::screenshot(&page, &picture);
    assert!(std::fs::read(picture).unwrap().starts_with(b"\x89PNG"));

    minio.resume();
    frostline.ok("trim --topic payments --partition 0 --before 3000 --yes");
    frostline.wait_for_archive("orders", &[8000, 6000]);
    assert!(frostline.ok("status").starts_with("The archive has no gaps that stop readers."));
    wait_until("the sidecar to hear of the trim", || {
        frostline.run(&ask).out.starts_with("The archive is keeping up")
    });
}

#[test]
fn a_sidecar_that_cannot_tell_what_is_committed_does_not_say_that_all_is_well() {
    let frostline = Frostline::on_disk();
    write_segment(&frostline.path("logs/orders-0"), 0..5, 20);
    let sidecar = frostline.sidecar(&frostline.path("logs"), "");
    let ask = format!("status --admin 127.0.0.1:{}", sidecar.port - 1);
    wait_until("the partition", || {
        frostline.run(&ask).out.contains("has not shown yet what is committed")
    });
    assert_fails(frostline.run(&ask), 1, "there are problems");
    assert_fails(
        frostline.run(&format!("status --admin 127.0.0.1:{}", free_ports(1))),
        1,
        "check that Frostline is running",
    );
}

#[test]
fn names_from_disk_stay_text_and_a_sidecar_without_its_store_is_not_ready() {
    const NAME: &str = "\"><img\tsrc=x><b>";
    let mut frostline = Frostline::on_disk();
    commit(&frostline.path(NAME), &[("orders", 0, &[0])]);
    std::fs::write(frostline.path(&format!("{NAME}file")), "").unwrap();
    frostline.store = format!("file://{}file/store", frostline.path(NAME).display());
    let sidecar = frostline.sidecar(&frostline.path(NAME), "");
    let admin = sidecar.port - 1;
    wait_until("the problem", || {
        http_get(admin, "/").unwrap().contains("1 of 1 partitions")
            && sidecar.process.stderr().contains("cannot use the store")
    });
    let dom = browser::dom(&format!("http://127.0.0.1:{admin}/?q=%22%3E%3Cimg+src%3Dx%3E"))
        + &browser::dom(&format!("http://127.0.0.1:{admin}/"));
    let tags: BTreeSet<_> = dom
        .split('"')
        .step_by(2)
        .flat_map(|outside| outside.split('<').skip(1))
        .map(|tag| tag.split([' ', '\t', '>']).next().unwrap())
        .collect();
    let markup = http_get(admin, "/").unwrap();
    assert!(
        dom.contains("&lt;img\tsrc=x&gt;&lt;b&gt;")
            && !markup.contains("<img")
            && !tags.contains("img")
            && !tags.contains("b"),
        "{dom}"
    );
    assert!(
        http_get(admin, "/readyz").unwrap().contains("503")
            && http_get(admin, "/healthz").unwrap().contains("200 OK")
    );
}

/// The metrics of a maintainer with a login, whose broker has a record that is not archived.
fn cluster_metrics() -> [String; 2] {
    let frostline = Frostline::on_disk();
    let kafka = Kafka::start(1);
    kafka.create_topic("orders", 1, &[("retention.ms", "3153600000000")]);
    kafka.client().produce("orders", 0, to_produce(0, 20));
    let sidecar = frostline.sidecar(&kafka.log_dir(1), "max_lag = '0s'");
    frostline.wait_for_archive("orders", &[1]);
    drop(sidecar);
    kafka.client().produce("orders", 0, to_produce(1, 20));
    let maintainer = frostline.maintainer(&format!(
        "[cluster]\nbootstrap = ['127.0.0.1:{}']\n[admin]\npartition_metrics = true",
        kafka.port(1)
    ));
    let maintainers_page = wait_for("a survey", || {
        let page = http_get(maintainer.port - 1, "/metrics")?;
        let surveyed = [
            "broker_disk_bytes",
            "partition_deletion_margin_seconds",
            "cluster_deletion_margin_seconds",
        ];
        surveyed.iter().all(|name| page.contains(&format!("\nfrostline_{name}"))).then_some(page)
    });
    let offloader = frostline.offloader(&format!("--cluster 127.0.0.1:{}", kafka.port(1)), "");
    let offloaders_page = wait_for("a look at the topics", || {
        http_get(offloader.port - 1, "/metrics")
            .filter(|it| it.contains("\nfrostline_short_retention"))
    });
    [maintainers_page, offloaders_page]
}

/// The metrics of a listener with a certificate.
fn tls_metrics() -> String {
    let frostline = Frostline::on_disk();
    frostline.start_archive();
    let file = Authority::new(frostline.dir.path(), "servers").issue("server");
    let server = frostline.serve(&format!("tls = {{ cert_file = '{file}', key_file = '{file}' }}"));
    wait_for("a look at the certificate", || {
        http_get(server.port - 1, "/metrics")
            .filter(|page| page.contains("\nfrostline_certificate"))
    })
}

#[test]
fn every_metric_that_deploy_or_the_docs_name_exists_and_every_config_there_is_valid() {
    let frostline = Frostline::on_disk();
    let port = free_ports(2) + 1;
    commit(&frostline.path("logs"), &[("orders", 0, &[0, 1000])]);
    let config = "[offload]\nlog_dirs = ['logs']\n[maintain]\ninterval = '100ms'\n[admin]\npartition_metrics = true\n[[topics]]\nmatch = '*'\nretention = '100y'";
    let mut node = frostline
        .spawn(&format!("run --listen 127.0.0.1:{port} --admin 127.0.0.1:{}", port - 1), config);
    node.wait_for_log("listening");
    frostline.wait_for_archive("orders", &[2000]);
    Process::spawn(&mut kcat(port, "-q -G a\"b -X auto.offset.reset=earliest -c 150 orders"))
        .finish();

    let sources = [("deploy", "yml"), ("deploy", "json"), ("deploy", "md"), ("docs", "md")]
        .map(|(dir, kind)| files(&repository().join(dir), kind));
    let text: String =
        sources.concat().iter().map(|file| std::fs::read_to_string(file).unwrap()).collect();
    let named: BTreeSet<_> = text
        .split(|c: char| !c.is_ascii_lowercase() && c != '_')
        .filter(|word| word.starts_with("frostline_"))
        .collect();
    let page = wait_for("a round of maintenance", || {
        let page = http_get(port - 1, "/metrics").unwrap();
        page.contains("\nfrostline_unreconciled_partitions").then_some(page)
    });
    let [cluster_page, offloaders_page] = cluster_metrics();
    let tls_page = tls_metrics();
    let all = format!("{page}{cluster_page}{offloaders_page}{tls_page}");
    let absent = Vec::from_iter(named.iter().filter(|name| {
        !["{", " ", "_bucket"].iter().any(|next| all.contains(&format!("\n{name}{next}")))
    }));
    assert!(named.len() > 40 && absent.is_empty(), "{absent:?}");
    assert!(
        page.contains("frostline_group_lag_offsets{group=\"a\\\"b\",topic=\"orders\"} 1850\n"),
        "{page}"
    );
    for page in [page, cluster_page, offloaders_page, tls_page] {
        let mut promtool = Process::spawn(Command::new("promtool").args(["check", "metrics"]));
        let body = page.split_once("\r\n\r\n").unwrap().1;
        std::io::Write::write_all(promtool.stdin(), body.as_bytes()).unwrap();
        promtool.finish();
    }

    let configs = [
        files(&repository().join("deploy"), "toml"),
        vec![repository().join("config.example.toml")],
    ]
    .concat();
    assert_eq!(configs.len(), 6);
    configs.iter().for_each(|file| drop(frostline::Config::load(file).unwrap()));
}

#[test]
fn check_passes_a_sound_set_up_and_gives_each_fault_its_remedy() {
    let minio = Minio::start();
    let mut frostline = Frostline::on(&minio);
    commit(&frostline.path("logs"), &[("orders", 0, &[0])]);
    let check = "check --log-dir logs --data-dir state";
    let windows = |retention: &str| {
        format!(
            "[offload]\npin_limit = 1\nmin_free_space = 0\n[[topics]]\nmatch = 'a.*'\ndedup_window = '7d'\n{retention}"
        )
    };
    let sound = frostline
        .spawn(&format!("{check} --json --local-retention 1h"), &windows("retention = '1 week'"))
        .finish();
    let findings: Vec<Value> = serde_json::from_str(&sound).unwrap();
    assert!(
        findings.len() == 12 && findings.iter().all(|finding| finding["verdict"] == "ok"),
        "{sound}"
    );
    assert_eq!(Vec::from_iter(minio.objects("archive").into_keys()), [""; 0]);
    assert!(!frostline.path("state").exists());

    let says = |frostline: &Frostline, arguments: &str, config: &str, code, line: &str| {
        let ran = frostline.run_with(arguments, config);
        assert!(
            ran.code == code
                && ran.out.split_whitespace().collect::<Vec<_>>().join(" ").contains(line),
            "{line}: {}{}",
            ran.out,
            ran.err
        );
    };
    says(
        &frostline,
        check,
        &windows("retention = '8d'"),
        1,
        "FAIL dedup window a.*: consumers remember events for 7days, and a replay can reach back 8days",
    );
    says(
        &frostline,
        check,
        &windows(""),
        1,
        "reach back forever, so it would apply some twice; raise dedup_window",
    );
    says(
        &frostline,
        &format!("{check} --local-retention 10m"),
        "",
        0,
        "warn local retention the broker keeps perhaps only 10m, and an upload with a takeover can take 13m 30s",
    );
    commit(&frostline.path("brief"), &[("orders", 0, &[5000])]);
    says(
        &frostline,
        "check --log-dir brief",
        "",
        0,
        "warn local retention orders-0 keeps perhaps only",
    );
    says(&frostline, "check --log-dir absent", "", 1, "FAIL log dir cannot list the log dir");
    let elsewhere = tempfile::tempdir_in("/dev/shm").unwrap();
    says(
        &frostline,
        &format!("check --log-dir logs --data-dir {}", elsewhere.path().display()),
        "",
        1,
        "on the log dir's mount",
    );
    write_master_key(&frostline.path("master.key"), 0);
    let versioned = format!(
        "[shred]\nkey_store = '{}'\nmaster_key_file = 'master.key'",
        minio.create_bucket("keys", true)
    );
    says(&frostline, check, &versioned, 1, "keeps old versions");
    assert_fails(frostline.run_with(check, "[offload]\nmax_lag = 600"), 2, "line 2, max_lag");
    frostline.set("AWS_SECRET_ACCESS_KEY", "wrong");
    says(&frostline, check, "", 1, "rejects the credentials");
}

#[test]
fn check_fails_a_dead_upstream_an_open_cluster_and_another_clusters_prefix() {
    let frostline = Frostline::on_disk();
    let kafka = Kafka::start(1);
    let broker = kafka.port(1);
    let log_dir = kafka.log_dir(1);
    let proxy = format!("check --upstream 127.0.0.1:{broker}");
    let fails = |arguments: &str, config: &str, cause: &str| {
        let ran = frostline.run_with(arguments, config);
        let failed = ran.out.lines().any(|line| line.starts_with("FAIL") && line.contains(cause));
        assert!(ran.code == 1 && failed, "{cause}: {}{}", ran.out, ran.err);
    };
    fails(&proxy, "", "no Frostline archive");
    frostline.start_archive();
    frostline.ok(&proxy);
    let nowhere = format!("127.0.0.1:{}", free_ports(1));
    fails(&format!("{proxy},{nowhere}"), "", &nowhere);

    fails(&format!("check --upstream 127.0.0.1:{}", broker + 1), "", "a controller's listener");
    let taken = frostline.run_with(&proxy, &format!("[admin]\nlisten = '127.0.0.1:{broker}'")).out;
    assert!(taken.contains("cannot listen on"), "{taken}");

    let open = "[serve]\nlisten = '0.0.0.0:0'\nallow_plaintext_passwords = true";
    fails(&proxy, open, "the brokers need no login");
    let serve = format!("serve --upstream 127.0.0.1:{broker}");
    assert_fails(frostline.run_with(&serve, open), 2, "the brokers need no login");

    commit(&frostline.path("logs"), &[("orders", 0, &[0])]);
    std::fs::write(frostline.path("logs/meta.properties"), "cluster.id=another\n").unwrap();
    frostline.import(&frostline.path("logs"));
    for arguments in [proxy, format!("check --log-dir {}", log_dir.display())] {
        fails(&arguments, "", "give each cluster its own prefix");
    }
}

#[test]
fn preallocated_segments_count_as_what_they_take() {
    let frostline = Frostline::on_disk();
    let logs = frostline.path("logs");
    let store = frostline.path("store");
    commit(&logs, &Vec::from_iter((0..40).map(|index| ("orders", index, &[0][..]))));
    for active in files(&logs, "log").iter().filter(|it| it.ends_with("00000000000000001000.log")) {
        std::fs::File::create(active).unwrap().set_len(1 << 30).unwrap();
        std::fs::write(active.with_file_name("leader-epoch-checkpoint"), "0\n1\n0 0\n").unwrap();
    }
    std::fs::write(&store, "an outage").unwrap();
    let sidecar = frostline.sidecar(&logs, "pin_limit = '20GiB'");
    wait_until("the backlog", || sidecar.metric("frostline_unarchived_bytes") >= 40.0 * 270_000.0);
    assert!(sidecar.metric("frostline_unarchived_bytes") < 20e6);
    (0..40).for_each(|nth| std::fs::remove_dir_all(logs.join(format!("orders-{nth}"))).unwrap());
    wait_until("the pins", || sidecar.metric("frostline_pinned_bytes") >= 40.0 * 270_000.0);
    assert!(sidecar.metric("frostline_pinned_bytes") < 20e6);
    std::fs::remove_file(store).unwrap();
    frostline.wait_for_archive("orders", &[1000; 40]);
}

#[test]
fn background_work_runs_at_the_configured_niceness_and_the_rest_does_not() {
    let frostline = Frostline::on_disk();
    frostline.start_archive();
    let own = rustix::process::getpriority_process(None).unwrap();
    for (config, added) in [("", 10), ("background_nice = 3", 3)] {
        let maintainer = frostline.maintainer(config);
        let expected = std::collections::BTreeSet::from([own, (own + added).min(19)]);
        wait_until("the threads' priorities", || maintainer.process.nice_values() == expected);
    }
    assert_fails(frostline.run_with("maintain", "background_nice = 20"), 2, "background_nice");
}

#[test]
fn size_multiplies_out_and_completions_know_the_commands() {
    let frostline = Frostline::on_disk();
    let base = "size --rate 50000 --message-size 1KiB --replication 3 --retention";
    assert!(frostline.ok(&format!("{base} 1d")).contains("Broker disk                13.3 TB"));
    assert!(frostline.ok(&format!("{base} 7d")).contains("Broker disk                92.9 TB"));
    let options = "7d --compression 4 --brokers 6 --local-retention 1d --disk-price 0.1 --store-price 0.02 --put-price 0 --json";
    let estimate: Value =
        serde_json::from_str(&frostline.ok(&format!("{base} {options}"))).unwrap();
    let tiered = json!({"disk_bytes": 3_317_760_000_000_u64, "disk_bytes_per_broker": 552_960_000_000_u64, "archived_bytes": 7_741_440_000_000_u64, "store_bytes": 7_741_440_000_000_u64, "monthly_requests": 2_131_048, "monthly_cost": 486.6});
    assert_eq!(
        (&estimate["with_tiering"], &estimate["without_tiering"]["monthly_cost"]),
        (&tiered, &json!(2322.43))
    );
    assert_fails(
        frostline.run(&format!("{base} 1d --compression 0.25")),
        2,
        "write 4 for a quarter",
    );
    assert!(
        ["bash", "zsh", "fish"]
            .iter()
            .all(|shell| frostline.ok(&format!("completions {shell}")).contains("rotate-key"))
    );
    assert_eq!(frostline.ok("--version"), format!("frostline {}\n", env!("CARGO_PKG_VERSION")));
}

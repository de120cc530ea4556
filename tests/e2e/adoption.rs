//! What an adoption refuses, and what becomes of an old cluster that is still there. tests/e2e/drill.rs
//! has a whole recovery.

use kafka_protocol::ResponseError;
use rustix::process::Signal;

use crate::proxy::proxy_client;
use crate::support::assert_same;
use crate::support::clients::{COMMITTED, Java, brief, kcat_read};
use crate::support::frostline::{Frostline, assert_fails};
use crate::support::kafka::{Kafka, Release};
use crate::support::logs::{files, to_produce};
use crate::support::minio::http_get;
use crate::support::process::wait_until;
use crate::support::wire::{EARLIEST, LATEST};

fn snapshot(frostline: &Frostline) -> Vec<Vec<u8>> {
    files(&frostline.path("store"), "json")
        .iter()
        .map(|file| std::fs::read(file).unwrap())
        .collect()
}

/// Both clusters have one cluster id, as two containers of Kafka's image do.
#[test]
fn a_rehearsal_is_refused_and_the_old_cluster_is_fenced_in_every_role() {
    let frostline = Frostline::on_disk();
    let old = Kafka::start(1);
    let mut new = Kafka::start_as(&old.cluster_id, Release::Current, 1, |_| String::new());
    old.create_topic("orders", 1, &[("retention.ms", "-1")]);
    let old_sidecar = frostline.sidecar(&old.log_dir(1), "max_lag = '0s'");
    let mut offsets = 0..;
    let mut write_to_old =
        || old.client().produce("orders", 0, to_produce(offsets.next().unwrap(), 20));
    (0..10).for_each(|_| write_to_old());
    frostline.wait_for_archive("orders", &[10]);
    assert_eq!(old.client().delete_records("orders", 0, 5), 0);
    let old_proxy = frostline.proxy(old.port(1), "");
    let old_client = || proxy_client(&old_proxy);
    assert_eq!(old_client().fetch("orders", 0, 0).error_code, 0);

    // No maintainer has run, so only the archive knows the topic.
    let created =
        frostline.ok(&format!("restore --cluster 127.0.0.1:{} --only topics,acls", new.port(1)));
    assert!(
        created.contains("No maintainer has saved")
            && created.contains("orders: created with 1 partition"),
        "{created}"
    );
    new.offsets("orders", 1, LATEST);
    let mut proxy = frostline.proxy(new.port(1), "");
    proxy.process.wait_for_log("has not adopted");
    proxy.wait_for_status("has not adopted");
    let checked = frostline.run(&format!("check --upstream 127.0.0.1:{}", new.port(1)));
    assert!(checked.code == 1 && checked.out.contains("has not adopted"), "{}", checked.out);
    let groups = format!("restore --cluster 127.0.0.1:{} --only groups", new.port(1));
    assert!(frostline.ok(&groups).contains("No group's offsets were saved"));

    let adopt = format!("restore --into {} --adopt", new.log_dir(1).display());
    assert_fails(frostline.run(&adopt), 1, "a broker is running");
    new.stop(1);
    let before = snapshot(&frostline);
    let plan = frostline.ok(&adopt);
    assert!(
        plan.contains("orders-0: would get no records, and continue at offset 10")
            && plan.contains("Add --yes"),
        "{plan}"
    );
    let segment = new.log_dir(1).join("orders-0/00000000000000000000.log");
    std::fs::write(&segment, to_produce(0, 20)).unwrap();
    assert_fails(frostline.run(&format!("{adopt} --yes")), 1, "orders-0: it has records");
    std::fs::write(&segment, []).unwrap();
    assert_eq!(snapshot(&frostline), before);

    write_to_old();
    frostline.wait_for_archive("orders", &[11]);
    let mut rehearsal = frostline.spawn(&format!("{adopt} --yes"), "");
    rehearsal.wait_while_alive("the watch", |it| it.stdout().contains("Watching"));
    write_to_old();
    assert!(!rehearsal.wait().success() && rehearsal.stderr().contains("the old cluster is alive"));
    frostline.wait_for_archive("orders", &[12]);

    // The old cluster is cut off from the store, and takes more records.
    old_sidecar.process.signal(Signal::STOP);
    (0..8).for_each(|_| write_to_old());
    let report = frostline.ok(&format!("{adopt} --yes --watch 1s"));
    assert!(
        report.contains("orders-0: empty at offset 12")
            && report.contains("Every broker has adopted"),
        "{report}"
    );
    assert!(frostline.ok(&format!("{adopt} --yes")).contains("Every broker has adopted"));
    old_sidecar.process.signal(Signal::CONT);
    old_sidecar.wait_for_status("fenced");
    let restarted =
        frostline.run(&format!("offload --log-dir {} --once --tail", old.log_dir(1).display()));
    assert_fails(restarted, 1, "fenced");
    let rule = "[[topics]]\nmatch = '*'\nlocal_retention = '0s'";
    let maintained =
        frostline.run_with(&format!("maintain --once --cluster 127.0.0.1:{}", old.port(1)), rule);
    assert_fails(maintained, 1, "fenced");
    assert_eq!(old.offsets("orders", 1, EARLIEST), [5]);
    assert!(!frostline.path("store/=cluster/topics.json").exists());
    let retry = ResponseError::KafkaStorageError.code();
    wait_until("the old proxy to be fenced", || {
        old_client().fetch("orders", 0, 0).error_code == retry
    });
    assert_eq!(old_client().delete_records("orders", 0, 18), retry);
    assert_eq!(
        [frostline.listed("orders", "start_offset"), frostline.listed("orders", "next_offset")],
        [[0], [12]]
    );

    drop(old_sidecar);
    new.restart(1);
    let _sidecar = frostline.sidecar(&new.log_dir(1), "max_lag = '0s'");
    wait_until("the proxy's warning to end", || {
        !http_get(proxy.port - 1, "/status.json").unwrap().contains("has not adopted")
    });
    let written = Java::start("Produce", new.port(1), "orders", &[]).ask("send none 1 3 10");
    let history = (0..12).map(|offset| format!("0 {offset} {offset:020}")).chain(written);
    assert_same(
        "the history",
        &brief(&kcat_read(proxy.port, "orders", COMMITTED, "-o beginning")),
        &Vec::from_iter(history),
    );
    frostline.wait_for_archive("orders", &[15]);
    frostline.spawn(&format!("maintain --once --cluster 127.0.0.1:{}", new.port(1)), rule).finish();
    assert_eq!(new.offsets("orders", 1, EARLIEST), [15]);
    assert_eq!(kcat_read(proxy.port, "orders", COMMITTED, "-o beginning").len(), 15);
    frostline.ok("verify --deep");
}

fn adopt_twice(release: Release) {
    let frostline = Frostline::on_disk();
    let mut history = Vec::new();
    for (nth, more) in ["", "", " --from-time 0"].into_iter().enumerate() {
        let mut kafka = Kafka::start_release(release, 1, |_| String::new());
        let address = format!("127.0.0.1:{}", kafka.port(1));
        if nth == 0 {
            kafka.create_topic("orders", 1, &[]);
        } else {
            frostline.ok(&format!("restore --cluster {address} --only topics,acls"));
            kafka.offsets("orders", 1, LATEST);
            let proxy = frostline.proxy(kafka.port(1), "");
            proxy.wait_for_status("has not adopted");
            kafka.stop(1);
            frostline.ok(&format!(
                "restore --into {} --adopt --yes --watch 0s{more}",
                kafka.log_dir(1).display()
            ));
            kafka.restart(1);
            kafka.offsets("orders", 1, LATEST);
            frostline.ok(&format!("restore --cluster {address} --only groups"));
        }
        let mut producer = Java::start("Produce", kafka.port(1), "orders", &[]);
        producer.ask("begin none/t");
        let written = producer.ask("send none/t 1 5 10");
        ["commit none/t", "begin none/t", "send none/t 1 5 10"]
            .iter()
            .for_each(|it| drop(producer.ask(it)));
        let _sidecar = frostline.sidecar(&kafka.log_dir(1), "max_lag = '0s'");
        frostline.wait_for_archive("orders", &kafka.offsets("orders", 1, LATEST));
        history.extend(written.clone());
        let proxy = frostline.proxy(kafka.port(1), "");
        assert_same(
            "the history",
            &brief(&kcat_read(proxy.port, "orders", COMMITTED, "-o beginning")),
            &history,
        );
        let mut group = Java::start("Consume", proxy.port, "orders", &["group.id=g"]);
        assert_same("the group", &group.ask("follow read_committed 5"), &written);
        frostline.ok(&format!("maintain --once --cluster {address}"));
    }
    frostline.ok("verify --deep");
}

#[test]
#[ignore = "needs an older Kafka; scripts/test --long installs it"]
fn long_an_archive_is_adopted_twice_on_each_kafka() {
    [Release::Current, Release::Kraft("3.6.2"), Release::ZooKeeper("3.9.1")]
        .into_iter()
        .for_each(adopt_twice);
}

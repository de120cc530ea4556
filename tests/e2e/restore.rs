//! The steps in docs/restore-directories.md, from one real broker to another.

use kafka_protocol::records::Record;

use crate::support::assert_same;
use crate::support::clients::{COMMITTED, Java, UNCOMMITTED, kcat_read};
use crate::support::frostline::Frostline;
use crate::support::kafka::{Kafka, tool};
use crate::support::logs::{encode, files, record};
use crate::support::process::wait_until;
use crate::support::wire::{Client, LATEST};

#[test]
fn a_new_broker_serves_a_restored_topic_and_takes_new_writes() {
    let frostline = Frostline::on_disk();
    let mut old = Kafka::start(1);
    old.create_topic("orders", 3, &[]);
    Java::start("Produce", old.port(1), "orders", &[]).ask("send gzip 2 1000 3000");
    // A restart raises the leader epoch above the new cluster's.
    old.stop(1);
    old.restart(1);
    let mut producer = Java::start("Produce", old.port(1), "orders", &[]);
    let script = "begin lz4/a;send lz4/a 2 1000 3000;abort lz4/a;begin lz4/a;send lz4/a 2 100 30;commit lz4/a;begin lz4/a;send lz4/a 2 10 30";
    script.split(';').for_each(|command| drop(producer.ask(command)));
    let [committed, everything] = [COMMITTED, UNCOMMITTED]
        .map(|level| kcat_read(old.port(1), "orders", level, "-o beginning"));
    assert_eq!((committed.len(), everything.len()), (1100, 2110));
    let sidecar = frostline.sidecar(&old.log_dir(1), "max_lag = '0s'");
    let ends = old.offsets("orders", 3, LATEST);
    frostline.wait_for_archive("orders", &ends);
    let time = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    drop((sidecar, producer, old));

    let mut new = Kafka::start(1);
    new.create_topic("orders", 3, &[("retention.ms", "-1")]);
    let restore = format!(
        "restore --topic orders --topic-id {} --segment-bytes 1MiB --into {}",
        new.topic_id("orders"),
        new.log_dir(1).display()
    );
    assert!(frostline.run(&restore).err.contains("a broker is running"));
    new.stop(1);
    assert!(frostline.run(&restore).err.contains("never overwrites"));
    (0..3).for_each(|partition| {
        std::fs::remove_dir_all(new.log_dir(1).join(format!("orders-{partition}"))).unwrap()
    });
    let report = frostline.ok(&restore);
    assert!(
        report.contains("closed 1 transaction") && report.contains("orders-2: empty at offset 0"),
        "{report}"
    );
    let dir = new.log_dir(1).join("orders-0");
    let indexes: Vec<_> = ["index", "timeindex", "txnindex"]
        .iter()
        .flat_map(|kind| files(&dir, kind))
        .map(|path| path.display().to_string())
        .collect();
    let mut checker = crate::support::process::Process::spawn(
        crate::support::kafka::java("org.apache.kafka.tools.DumpLogSegments")
            .args(["--files", &indexes.join(",")]),
    );
    assert!(checker.wait().success() && checker.stdout().contains("lastStableOffset"));
    assert!(checker.stdout().contains("producerId: 450359962737"), "{}", checker.stdout());
    assert!(
        !checker.stderr().to_lowercase().contains("mismatch")
            && !checker.stderr().contains("out of order"),
        "{}",
        checker.stderr()
    );

    new.restart(1);
    assert_eq!(new.offsets("orders", 3, LATEST), [ends[0] + 1, ends[1] + 1, 0]);
    assert_same(
        "committed",
        &kcat_read(new.port(1), "orders", COMMITTED, "-o beginning"),
        &committed,
    );
    assert_same(
        "everything",
        &kcat_read(new.port(1), "orders", UNCOMMITTED, "-o beginning"),
        &everything,
    );

    let mut group = Java::start("Consume", new.port(1), "orders", &["group.id=g"]);
    assert_eq!(group.ask("follow read_committed 1100").len(), 1100);
    let written = Java::start("Produce", new.port(1), "orders", &[]).ask("send none 3 30 10");
    assert_same("after a restart of the group", &group.ask("follow read_committed 30"), &written);
    assert_eq!(Client::new(new.port(1)).list_offset("orders", 0, time), Ok(ends[0] + 1));
    assert!(
        tool(
            "GetOffsetShell",
            &format!("--bootstrap-server 127.0.0.1:{} --topic orders --time -2", new.port(1))
        )
        .contains("orders:0:0")
    );
}

#[test]
fn it_prints_the_range_that_it_wrote() {
    let frostline = Frostline::on_disk();
    let batch = |base| {
        let numbered =
            |offset| Record { sequence: offset as i32, producer_id: 1, ..record(offset, 20) };
        encode(&Vec::from_iter((base..base + 50).map(numbered)))
    };
    std::fs::create_dir_all(frostline.path("logs/orders-0")).unwrap();
    let segment = frostline.path("logs/orders-0/00000000000000000000.log");
    std::fs::write(segment, [0, 50, 100, 150].map(batch).concat()).unwrap();
    frostline.import(&frostline.path("logs"));
    let report = frostline.ok("restore --into restored --from-time 1700000000070 --to-offset 120");
    assert!(report.starts_with("orders-0: offsets 50 to 149,"), "{report}");
    assert!(frostline.path("restored/orders-0/00000000000000000050.log").exists());
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn long_a_replica_that_is_added_after_a_restore_takes_no_new_record_for_a_repeat() {
    let frostline = Frostline::on_disk();
    let old = Kafka::start(1);
    let producer = |kafka: &Kafka| Java::start("Produce", kafka.port(1), "orders", &[]);
    let send_three = |mut producer: Java| {
        (0..3).for_each(|_| drop(producer.ask("send none 1 1 10")));
        producer.all()
    };
    old.create_topic("orders", 1, &[]);
    send_three(producer(&old));
    let sidecar = frostline.sidecar(&old.log_dir(1), "max_lag = '0s'");
    frostline.wait_for_archive("orders", &[3]);
    drop((sidecar, old));

    // The first case is a control: a restore that keeps the producer ids does lose new records.
    for (keeps_ids, end) in [(true, 3), (false, 6)] {
        let mut new = Kafka::start(1);
        new.create_topic("orders", 1, &[]);
        let dir = new.log_dir(1).join("orders-0");
        let id = new.topic_id("orders");
        new.stop(1);
        let metadata = std::fs::read(dir.join("partition.metadata")).unwrap();
        std::fs::remove_dir_all(&dir).unwrap();
        let flags = if keeps_ids { "--keep-epochs".into() } else { format!("--topic-id {id}") };
        frostline
            .ok(&format!("restore --topic orders {flags} --into {}", new.log_dir(1).display()));
        std::fs::write(dir.join("partition.metadata"), metadata).unwrap();
        new.restart(1);
        // The producer gets its id while there is only one broker, so the id is 0.
        let mut producer = producer(&new);
        producer.ask("send none 1 0 10");
        let _second = new.join(2, "");
        new.reassign("orders", 0, vec![2.into()]);
        wait_until("the new replica to lead", || {
            new.client().metadata(Some("orders")).topics[0].partitions[0].leader_id == 2
        });
        assert_eq!(send_three(producer).len(), 3);
        assert_eq!(kcat_read(new.port(1), "orders", COMMITTED, "-o beginning").len(), end);
    }
}

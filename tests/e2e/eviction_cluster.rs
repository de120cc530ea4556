//! Eviction on three brokers with SASL and ACLs, while everything around it fails.

use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::assert_same;
use crate::support::clients::{COMMITTED, Java, UNCOMMITTED, brief, by_partition, kcat_read};
use crate::support::frostline::{Frostline, Service};
use crate::support::kafka::{Kafka, Release};
use crate::support::logs::files;
use crate::support::minio::Minio;
use crate::support::process::wait_until;
use crate::support::secured::{self, PASSWORD, READ, TOPIC};
use crate::support::wire::{EARLIEST, LATEST};

const LOCAL_RETENTION: Duration = Duration::from_secs(2);
const PARTITIONS: i32 = 2;

/// Plain records, and two producers whose transactions overlap, so that one is always open.
struct Workload {
    producer: Java,
    random: StdRng,
    /// The records of each producer's open transaction.
    open: [Option<Vec<String>>; 2],
    committed: Vec<String>,
    aborted: Vec<String>,
    turn: usize,
}

impl Workload {
    fn step(&mut self) {
        self.turn = 1 - self.turn;
        self.end_transaction(self.turn);
        self.committed.extend(self.producer.ask("send none 2 200 4000"));
        self.producer.ask(&format!("begin none/t{}", self.turn));
        self.open[self.turn] =
            Some(self.producer.ask(&format!("send none/t{} 2 50 4000", self.turn)));
    }

    fn end_transaction(&mut self, producer: usize) {
        let Some(records) = self.open[producer].take() else { return };
        let commits = self.random.random_ratio(2, 3);
        self.producer
            .ask(&format!("{} none/t{producer}", if commits { "commit" } else { "abort" }));
        if commits { &mut self.committed } else { &mut self.aborted }.extend(records);
    }
}

fn in_order(lines: &[String]) -> Vec<String> {
    let mut lines = lines.to_vec();
    lines.sort_by_key(|line| line.split(' ').nth(1).unwrap().parse::<i64>().unwrap());
    by_partition(&lines.join("\n"))
}

fn bytes_on_disk(kafka: &Kafka, id: i32) -> u64 {
    let dirs = (0..PARTITIONS).map(|index| kafka.log_dir(id).join(format!("ledger-{index}")));
    let segments = dirs.flat_map(|dir| [files(&dir, "log"), files(&dir, "deleted")].concat());
    segments.filter_map(|file| file.metadata().ok()).map(|found| found.len()).sum()
}

fn nothing_is_lost_and_the_disks_shrink(release: Release) {
    let seed = std::env::var("FROSTLINE_EVICTION_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = StdRng::seed_from_u64(seed);
    let mut minio = Minio::start();
    let mut kafka = secured::start(release, 3, |_| String::new());
    let frostline = Frostline::on(&minio);
    kafka.create_topic(
        "ledger",
        PARTITIONS,
        &[("retention.ms", "-1"), ("min.insync.replicas", "2")],
    );
    secured::allow_maintainer(&kafka, "frostline", "ledger");
    secured::allow(&kafka, "reader", &[(TOPIC, "ledger", READ)]);
    let config = format!(
        "{}[maintain]\ninterval = '500ms'\n[[topics]]\nmatch = 'ledger'\nlocal_retention = '{LOCAL_RETENTION:?}'",
        secured::cluster_table(&kafka)
    );
    let log_dirs = Vec::from_iter(kafka.ids().map(|id| kafka.log_dir(id)));
    let start_sidecars = || -> Vec<Service> {
        log_dirs
            .iter()
            .map(|dir| frostline.sidecar(dir, "max_lag = '1s'\ntakeover_after = '3s'"))
            .collect()
    };
    let sidecars = start_sidecars();
    let mut maintainers = [(); 2].map(|()| frostline.maintainer(&config));
    let mut work = Workload {
        producer: Java::start(
            "Produce",
            kafka.port(1),
            "ledger",
            &["delivery.timeout.ms=200000", "max.block.ms=200000"],
        ),
        random: StdRng::seed_from_u64(seed),
        open: [None, None],
        committed: Vec::new(),
        aborted: Vec::new(),
        turn: 0,
    };
    let mut step = |work: &mut Workload| {
        work.step();
        if random.random_ratio(1, 2) {
            maintainers[random.random_range(0..2)] = frostline.maintainer(&config);
        }
        random.random_range(0..PARTITIONS)
    };
    let offsets = |kafka: &Kafka, query| kafka.offsets("ledger", PARTITIONS, query);
    wait_until("a first eviction", || {
        step(&mut work);
        offsets(&kafka, EARLIEST).iter().all(|&start| start > 0)
    });

    // No sidecar runs for ten times the local retention. A leader dies, and then the store.
    drop(sidecars);
    let stopped_at = Instant::now();
    let archived = frostline.listed("ledger", "next_offset");
    let leader = kafka.leader("ledger", step(&mut work)).unwrap();
    kafka.kill(leader);
    (0..3).for_each(|_| _ = step(&mut work));
    minio.kill();
    kafka.restart(leader);
    (0..3).for_each(|_| _ = step(&mut work));
    minio.resume();
    wait_until("the outage to last", || {
        step(&mut work);
        stopped_at.elapsed() > 10 * LOCAL_RETENTION
    });
    let starts = offsets(&kafka, EARLIEST);
    assert!(starts.iter().zip(&archived).all(|(start, end)| *start <= end.as_i64().unwrap()));
    let fullest = bytes_on_disk(&kafka, leader % 3 + 1);
    assert!(fullest > 7 << 20, "{fullest}");

    // Another leader dies while eviction catches up.
    let _sidecars = start_sidecars();
    wait_until("eviction to resume", || {
        step(&mut work);
        offsets(&kafka, EARLIEST) != starts
    });
    let leader = kafka.leader("ledger", step(&mut work)).unwrap();
    kafka.kill(leader);
    step(&mut work);
    kafka.restart(leader);
    step(&mut work);
    (0..2).for_each(|producer| work.end_transaction(producer));
    work.committed.extend(work.producer.ask("send none 2 10 100"));
    wait_until("every record to be evicted", || {
        offsets(&kafka, EARLIEST) == offsets(&kafka, LATEST)
    });
    // Each partition keeps its active segment, of at most 1 MiB.
    wait_until("the disks to shrink", || {
        kafka.ids().all(|id| bytes_on_disk(&kafka, id) <= 2 << 20)
    });
    println!("a broker went from {fullest} to {} bytes", bytes_on_disk(&kafka, leader));

    let proxy = frostline
        .serve(&format!("upstream = {}\nbroker_ids = [1, 2, 3]", secured::addresses(&kafka)));
    let login = format!(
        "-o beginning -X security.protocol=SASL_PLAINTEXT -X sasl.mechanism=PLAIN -X sasl.username=reader -X sasl.password={PASSWORD}"
    );
    assert!(!work.aborted.is_empty());
    for (isolation, expected) in [
        (COMMITTED, work.committed.clone()),
        (UNCOMMITTED, [work.committed, work.aborted].concat()),
    ] {
        let read = kcat_read(proxy.port, "ledger", isolation, &login);
        assert_same(isolation, &brief(&read), &in_order(&expected));
    }
    assert!(frostline.listed("ledger", "gaps").iter().all(|gaps| *gaps == serde_json::json!([])));
    frostline.ok("verify --deep");
}

#[test]
fn with_every_sidecar_and_the_store_down_eviction_loses_nothing() {
    nothing_is_lost_and_the_disks_shrink(Release::Current);
}

#[test]
#[ignore = "needs an older Kafka; scripts/test --long installs it"]
fn long_eviction_loses_nothing_on_kafka_3_6() {
    nothing_is_lost_and_the_disks_shrink(Release::Kraft("3.6.2"));
}

#[test]
#[ignore = "needs an older Kafka; scripts/test --long installs it"]
fn long_eviction_loses_nothing_on_kafka_3_9_with_zookeeper() {
    nothing_is_lost_and_the_disks_shrink(Release::ZooKeeper("3.9.1"));
}

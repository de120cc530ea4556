//! Loses a cluster of three brokers, and recovers it each way with the commands of docs/restore.md.

use std::path::Path;
use std::process::Command;

use kafka_protocol::messages::DescribeAclsRequest;

use crate::support::assert_same;
use crate::support::clients::{COMMITTED, Java, UNCOMMITTED, brief, kcat, kcat_read};
use crate::support::frostline::{Frostline, Service};
use crate::support::kafka::{Kafka, Release};
use crate::support::process::{Process, wait_until};
use crate::support::secured::{self, GROUP, PASSWORD, READ, TOPIC};
use crate::support::wire::{EARLIEST, LATEST};

const SIDECAR: &str = "max_lag = '200ms'\ntakeover_after = '1s'";
/// One group speaks each of the two protocols.
const GROUPS: [(&str, &str, usize); 2] = [("billing", "classic", 200), ("audit", "consumer", 600)];

/// What the old cluster had. Each record is a partition, an offset and an id.
struct Lost {
    /// With every field, as the Java consumer prints them.
    committed: Vec<String>,
    unread: [Vec<String>; 2],
    table: Vec<String>,
    acls: Vec<String>,
    ends: Vec<i64>,
    /// A time in the middle of a transaction.
    since: u128,
}

fn start_cluster() -> Kafka {
    secured::start(Release::Current, 3, |_| {
        "broker.session.timeout.ms=4000\nbroker.heartbeat.interval.ms=500".into()
    })
}

fn sidecars(frostline: &Frostline, kafka: &Kafka) -> Vec<Service> {
    kafka.ids().map(|id| frostline.sidecar(&kafka.log_dir(id), SIDECAR)).collect()
}

fn maintainer(frostline: &Frostline, kafka: &Kafka) -> Service {
    frostline.maintainer(&format!(
        "{}[maintain]\nmetadata_interval = '300ms'",
        secured::cluster_table(kafka)
    ))
}

fn member(port: u16, group: &str, protocol: &str, more: &[&str]) -> Java {
    let own = [format!("group.id={group}"), format!("group.protocol={protocol}")];
    let fixed = ["max.poll.records=50", "enable.auto.commit=false", &own[0], &own[1]];
    Java::start("Consume", port, "orders", &[&fixed, more].concat())
}

fn acls(kafka: &Kafka) -> Vec<String> {
    let all = DescribeAclsRequest::default()
        .with_resource_type_filter(1)
        .with_resource_name_filter(None)
        .with_pattern_type_filter(1)
        .with_principal_filter(None)
        .with_host_filter(None)
        .with_operation(1)
        .with_permission_type(1);
    let found = kafka.client().call(&all, 2).resources;
    let each = found.iter().flat_map(|it| {
        it.acls.iter().map(move |acl| format!("{} {} {acl:?}", it.resource_type, it.resource_name))
    });
    let mut all = Vec::from_iter(each);
    all.sort();
    all
}

/// Each key's last value in `users`.
fn table(port: u16) -> Vec<String> {
    let printed =
        Process::spawn(kcat(port, "-C -e -q -t users -o beginning -K =").arg("-Z")).finish();
    let table: std::collections::BTreeMap<_, _> =
        printed.lines().map(|line| line.split_once('=').unwrap()).collect();
    table.into_values().filter(|value| *value != "NULL").map(str::to_owned).collect()
}

fn without_offsets(lines: &[String]) -> Vec<String> {
    let cut = |line: &String| {
        let [partition, _, rest] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        format!("{partition} {rest}")
    };
    lines.iter().map(cut).collect()
}

fn joined(first: &[String], second: &[String]) -> Vec<String> {
    crate::support::clients::by_partition(&[first, second].concat().join("\n"))
}

fn run_and_lose_a_cluster(frostline: &Frostline) -> Lost {
    let old = start_cluster();
    old.create_topic("orders", 2, &[("retention.ms", "-1"), ("min.insync.replicas", "2")]);
    old.create_topic("users", 1, &[("cleanup.policy", "compact")]);
    secured::allow_maintainer(&old, "frostline", "orders");
    secured::allow(&old, "reader", &[(TOPIC, "orders", READ), (GROUP, "*", READ)]);
    // The archived epochs end up above any that the new cluster reaches.
    (0..12).for_each(|_| old.move_leader("orders", 0));
    let sidecars = sidecars(frostline, &old);
    let _maintainer = maintainer(frostline, &old);

    let mut users = Java::start("Produce", old.port(1), "users", &[]);
    let mut producer = Java::start("Produce", old.port(1), "orders", &[]);
    ["put gzip 0 300 50", "put none 100 50 60", "put none 0 20 0"]
        .iter()
        .for_each(|it| drop(users.ask(it)));
    let mut committed = producer.ask("send gzip 2 400 100");
    ["begin lz4/a", "send lz4/a 2 100 100", "abort lz4/a"]
        .iter()
        .for_each(|it| drop(producer.ask(it)));
    committed.extend(producer.ask("send none 2 300 100"));
    producer.ask("begin lz4/a");
    committed.extend(producer.ask("send lz4/a 2 100 100"));
    let since = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() + 1;
    let mut members = GROUPS.map(|(group, protocol, _)| member(old.port(1), group, protocol, &[]));
    let read =
        [0, 1].map(|nth| members[nth].ask(&format!("follow read_committed {}", GROUPS[nth].2)));
    committed.extend(producer.ask("send lz4/a 2 100 100"));
    // The last transaction stays open, with committed records after it.
    ["commit lz4/a", "begin lz4/a", "send lz4/a 2 10 100"]
        .iter()
        .for_each(|it| drop(producer.ask(it)));
    committed.extend(producer.ask("send zstd 2 40 100"));
    let mut everything =
        Java::start("Consume", old.port(1), "orders", &[]).ask("read read_uncommitted earliest");
    everything.retain(|line| committed.contains(&brief(std::slice::from_ref(line))[0]));
    let ends = old.offsets("orders", 2, LATEST);
    frostline.wait_for_archive("orders", &ends);
    frostline.wait_for_archive("users", &old.offsets("users", 1, LATEST));

    // One group reads records that never reach the archive.
    drop(sidecars);
    producer.ask("send none 2 14 100");
    member(old.port(1), "eager", "classic", &[]).ask("follow read_uncommitted 1064");
    wait_until("the groups' offsets to be saved", || {
        std::fs::read_to_string(frostline.path("store/=cluster/groups.json"))
            .is_ok_and(|it| it.contains("eager"))
    });
    let unread = read
        .map(|read| Vec::from_iter(brief(&everything).into_iter().filter(|it| !read.contains(it))));
    Lost { committed: everything, unread, table: table(old.port(1)), acls: acls(&old), ends, since }
}

/// The `sh` blocks of one section of the runbook.
struct Runbook<'a> {
    frostline: &'a Frostline,
    steps: Vec<&'static str>,
}

impl<'a> Runbook<'a> {
    fn new(frostline: &'a Frostline, heading: &str) -> Self {
        let (_, section) =
            include_str!("../../docs/restore.md").split_once(&format!("\n## {heading}\n")).unwrap();
        let blocks = section.split("\n## ").next().unwrap().split("```sh\n").skip(1);
        std::fs::write(frostline.path("restore.toml"), format!("store = '{}'", frostline.store))
            .unwrap();
        Self { frostline, steps: blocks.map(|block| block.split("```").next().unwrap()).collect() }
    }

    fn run(&self, step: usize, variables: &[(&str, String)]) -> String {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-euc", self.steps[step]]).current_dir(&self.frostline.dir).env_clear();
        shell.env("PATH", Path::new(env!("CARGO_BIN_EXE_frostline")).parent().unwrap());
        let printed = Process::spawn(shell.envs(variables.to_vec())).finish();
        println!("{}{printed}", self.steps[step]);
        printed
    }
}

fn brokers(kafka: &Kafka) -> [(&'static str, String); 1] {
    [("BROKERS", format!("127.0.0.1:{},127.0.0.1:{}", kafka.port(1), kafka.port(2)))]
}

fn recover_by_copy(frostline: &Frostline, lost: &Lost) {
    let new = start_cluster();
    let runbook = Runbook::new(frostline, "Copy into a running cluster");
    assert_eq!(runbook.steps.len(), 2);
    assert!(runbook.run(0, &brokers(&new)).contains("orders-1: would copy offsets 0 to"));
    assert!(new.client().metadata(None).topics.is_empty() && acls(&new).is_empty());
    let report = runbook.run(1, &brokers(&new));
    assert!(
        report.contains("Copied 1310 records in 3 of 3 partitions. The cluster has 1310."),
        "{report}"
    );
    assert!(
        report.contains("3 replicas, min.insync.replicas=2, retention.ms=-1")
            && report.contains("at least 14 offsets")
    );

    let copied =
        Java::start("Consume", new.port(1), "orders", &[]).ask("read read_uncommitted earliest");
    assert_same("the copy", &without_offsets(&copied), &without_offsets(&lost.committed));
    assert_same("the table", &table(new.port(1)), &lost.table);
    assert_same("the ACLs", &acls(&new), &lost.acls);
    let written = Java::start("Produce", new.port(1), "orders", &[]).ask("send none 2 10 10");
    let groups = GROUPS
        .iter()
        .zip(&lost.unread)
        .map(|(group, unread)| (group.0, group.1, joined(unread, &written)));
    let mut members = Vec::new();
    for (group, protocol, expected) in groups.chain([("eager", "classic", written.clone())]) {
        let mut member = member(new.port(1), group, protocol, &["auto.offset.reset=none"]);
        member.tell(&format!("follow read_committed {}", expected.len()));
        members.push((group, member, expected));
    }
    for (group, mut member, expected) in members {
        assert_same(group, &without_offsets(&member.answer()), &without_offsets(&expected));
    }

    let new_prefix = Frostline::on_disk();
    let _sidecars = sidecars(&new_prefix, &new);
    new_prefix.wait_for_archive("orders", &new.offsets("orders", 2, LATEST));
    new_prefix.ok("verify --deep");
}

fn recover_by_adoption(frostline: &Frostline, lost: &Lost) {
    let mut new = start_cluster();
    let runbook = Runbook::new(frostline, "Adopt the archive");
    assert_eq!(runbook.steps.len(), 3);
    runbook.run(0, &brokers(&new));
    for (id, dir) in
        new.ids().flat_map(|id| ["orders-0", "orders-1", "users-0"].map(|dir| (id, dir)))
    {
        wait_until("the replica's directory", || new.log_dir(id).join(dir).exists());
    }
    // After an unclean stop, a broker rebuilds its producers' state from the batches.
    new.stop(1);
    (2..=3).for_each(|id| new.kill(id));
    for (id, outcome) in
        new.ids().zip(["Broker 3 remains: orders-0", "Start no broker", "Every broker has adopted"])
    {
        let variables =
            [("LOG_DIR", new.log_dir(id).display().to_string()), ("SINCE", lost.since.to_string())];
        let report = runbook.run(1, &variables);
        assert!(report.contains(outcome), "{report}");
    }
    new.restart_all();
    // The old sidecars' pins were lost with their machines.
    new.ids().for_each(|id| {
        std::fs::remove_dir_all(frostline.path(&format!("sidecar-broker-{id}"))).unwrap()
    });
    let sidecars = sidecars(frostline, &new);
    let proxy = frostline
        .serve(&format!("upstream = {}\nbroker_ids = [1, 2, 3]", secured::addresses(&new)));
    let _maintainer = maintainer(frostline, &new);
    wait_until("the new cluster's lack of groups to be saved", || {
        !std::fs::read_to_string(frostline.path("store/=cluster/groups.json"))
            .unwrap()
            .contains("eager")
    });
    let report = runbook.run(2, &brokers(&new));
    assert!(report.contains("The disaster cost at least 14 offsets."), "{report}");

    // The tail begins with the transaction that was open at `since`, and a marker follows the end.
    let ends = Vec::from_iter(lost.ends.iter().map(|end| end + 1));
    assert_eq!(new.offsets("orders", 2, EARLIEST), [401, 401]);
    wait_until("the high watermarks", || new.offsets("orders", 2, LATEST) == ends);
    assert_same("the table", &table(new.port(1)), &lost.table);
    assert_same("the ACLs", &acls(&new), &lost.acls);

    let jaas = format!(
        "sasl.jaas.config={} username=\"reader\" password=\"{PASSWORD}\";",
        secured::PLAIN_MODULE
    );
    let login = [
        "auto.offset.reset=none",
        "security.protocol=SASL_PLAINTEXT",
        "sasl.mechanism=PLAIN",
        &jaas,
    ];
    let mut members =
        GROUPS.map(|(group, protocol, _)| member(proxy.port, group, protocol, &login));
    members.iter_mut().for_each(|member| member.tell("follow read_committed 50"));
    members.iter_mut().for_each(|member| drop(member.answer()));
    // Each group starts again from a commit with an archived record's epoch, under a new leader.
    (0..2).for_each(|partition| new.move_leader("orders", partition));
    // These producers get the ids that the old ones had.
    let mut producer = Java::start("Produce", new.port(1), "orders", &[]);
    let mut written = producer.ask("send gzip 2 10 100");
    producer.ask("begin lz4/a");
    written = joined(&written, &producer.ask("send lz4/a 2 10 100"));
    producer.ask("commit lz4/a");
    for ((mut member, unread), (group, ..)) in members.into_iter().zip(&lost.unread).zip(GROUPS) {
        let expected = joined(unread, &written);
        member.ask(&format!("follow read_committed {}", expected.len() - member.all().len()));
        assert_same(group, &member.all(), &expected);
    }
    assert_same(
        "eager",
        &member(proxy.port, "eager", "classic", &login).ask("follow read_committed 20"),
        &written,
    );

    let as_user = |user| {
        format!(
            "-o beginning -X security.protocol=SASL_PLAINTEXT -X sasl.mechanism=PLAIN -X sasl.username={user} -X sasl.password={PASSWORD}"
        )
    };
    let history = joined(&brief(&lost.committed), &written);
    assert_same(
        "the history",
        &brief(&kcat_read(proxy.port, "orders", COMMITTED, &as_user("reader"))),
        &history,
    );
    let refused = crate::support::wire::Client::new(proxy.port + 2)
        .log_in("frostline", PASSWORD)
        .fetch("orders", 0, 0);
    assert_eq!((refused.error_code, crate::support::wire::len(&refused)), (29, 0));

    frostline.wait_for_archive("orders", &new.offsets("orders", 2, LATEST));
    let uploaded: f64 = sidecars.iter().map(|it| it.metric("frostline_uploaded_bytes_total")).sum();
    assert!((1.0..20_000.0).contains(&uploaded), "{uploaded} bytes are more than the new records");
    frostline.ok("verify --deep");
    let listener = frostline.serve("");
    assert_same(
        "the bucket alone",
        &brief(&kcat_read(listener.port, "orders", COMMITTED, "-o beginning")),
        &history,
    );
    assert_eq!(
        kcat_read(listener.port, "orders", UNCOMMITTED, "-o beginning").len(),
        history.len() + 110
    );
}

#[test]
fn a_lost_cluster_is_recovered_each_way_by_the_runbook() {
    let frostline = Frostline::on_disk();
    let lost = run_and_lose_a_cluster(&frostline);
    recover_by_copy(&frostline, &lost);
    recover_by_adoption(&frostline, &lost);
}

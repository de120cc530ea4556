//! Archiving over the protocol, for clusters that allow no sidecar.

use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;

use crate::lifecycle::table;
use crate::support::assert_same;
use crate::support::clients::{COMMITTED, Java, UNCOMMITTED, kcat_read};
use crate::support::frostline::{Frostline, Service, UNCOMPRESSED, assert_fails};
use crate::support::kafka::{Kafka, Release, java, tool};
use crate::support::logs::{batch, write_master_key};
use crate::support::minio::Minio;
use crate::support::process::{Process, wait_until};
use crate::support::secured::{self, DESCRIBE, DESCRIBE_CONFIGS, TOPIC};
use crate::support::tap::Tap;
use crate::support::wire::LATEST;

const PARTITIONS: i32 = 24;

fn replay(port: u16, topic: &str, isolation: &str) -> Vec<String> {
    kcat_read(port, topic, isolation, "-o beginning")
}

fn one_workload_replays_the_same_from_disk_and_over_the_protocol(release: Release) {
    let minio = Minio::start();
    let mut kafka = Kafka::start_release(release, 3, |_| {
        "broker.rack=zone-{id}\nlog.cleaner.backoff.ms=200".into()
    });
    kafka.create_topic("ledger", PARTITIONS, &[("min.insync.replicas", "2")]);
    // Kafka 3 sets no limit on timestamps. Without one, a restart must copy a cleaned log again.
    let compacted = [
        ("cleanup.policy", "compact"),
        ("min.cleanable.dirty.ratio", "0.01"),
        ("message.timestamp.after.max.ms", "3600000"),
    ];
    kafka.create_topic("users", 1, &compacted);

    let from_disk = Frostline::on_disk();
    let quick = "max_lag = '2s'\ntakeover_after = '4s'\n";
    let _sidecars =
        Vec::from_iter(kafka.ids().map(|id| from_disk.sidecar(&kafka.log_dir(id), quick)));
    let mut fetched = Frostline::on(&minio);
    let (tap, url) = Tap::start(minio.port);
    fetched.set("AWS_ENDPOINT_URL", &url);
    let brokers =
        Vec::from_iter(kafka.ids().map(|id| format!("127.0.0.1:{}", kafka.port(id)))).join(",");
    let start = |id: i32| {
        let config = format!("{quick}rack = 'zone-{id}'\nsegment_size = '1MiB'\n{UNCOMPRESSED}");
        Some(fetched.offloader(&format!("--cluster {brokers}"), &config))
    };
    let mut offloaders: Vec<Option<Service>> = kafka.ids().map(start).collect();

    let patient = ["delivery.timeout.ms=200000"];
    let mut ledger = Java::start("Produce", kafka.port(1), "ledger", &patient);
    let mut users = Java::start("Produce", kafka.port(1), "users", &patient);
    let mut round = 0;
    let mut write = |meanwhile: &mut dyn FnMut()| {
        round += 1;
        ledger.tell("begin none/one");
        ledger.tell(&format!("send none/one {PARTITIONS} 240 2000"));
        ledger.tell(&format!("send lz4 {PARTITIONS} 2400 4000"));
        ledger.tell(if round % 2 == 0 { "commit none/one" } else { "abort none/one" });
        users.tell(&format!("put none {} 300 4000", round * 20));
        users.tell(&format!("put none {} 10 0", round * 20));
        meanwhile();
        ledger.answer();
        users.answer();
    };
    let catch_up = |kafka: &Kafka, frostline: &Frostline| {
        for (topic, partitions) in [("ledger", PARTITIONS), ("users", 1)] {
            wait_until("the archive to catch up", || {
                frostline.listed(topic, "next_offset") == kafka.offsets(topic, partitions, LATEST)
            });
        }
    };

    for _ in 0..2 {
        write(&mut || {});
        catch_up(&kafka, &fetched);
    }
    for offloader in offloaders.iter().flatten() {
        assert!(
            offloader.metric("frostline_fetched_bytes_total{replica=\"follower") > 0.0,
            "each has a share, from its rack"
        );
    }
    write(&mut || ["ledger", "users"].into_iter().for_each(|topic| kafka.move_leader(topic, 0)));
    write(&mut || offloaders[0] = None);
    catch_up(&kafka, &fetched);

    // With every offloader down, the cleaner gets to records first.
    offloaders.clear();
    let cleaned_from = kafka.offsets("users", 1, LATEST)[0];
    (0..3).for_each(|_| write(&mut || {}));
    wait_until("the cleaners", || {
        kafka.ids().all(|id| {
            let checkpoint =
                std::fs::read_to_string(kafka.log_dir(id).join("cleaner-offset-checkpoint"));
            let line = checkpoint
                .unwrap_or_default()
                .lines()
                .find_map(|it| it.strip_prefix("users 0 ")?.parse().ok());
            line > Some(cleaned_from + 400)
        })
    });
    offloaders = kafka.ids().map(start).collect();
    let leader = kafka.leader("users", 0).unwrap();
    write(&mut || kafka.kill(leader));
    wait_until("the last markers", || {
        let port = kafka.port(leader % 3 + 1);
        replay(port, "ledger", COMMITTED).len() == 8 * 2400 + 4 * 240
    });
    catch_up(&kafka, &fetched);
    catch_up(&kafka, &from_disk);
    offloaders[0].as_ref().unwrap().wait_for_status("keeping up with the cluster");

    let bytes =
        |topic| fetched.listed(topic, "bytes").iter().map(|it| it.as_u64().unwrap()).sum::<u64>();
    let log = bytes("ledger") + bytes("users");
    let ratio = tap.sent.load(Relaxed) as f64 / log as f64;
    println!("three offloaders sent {ratio:.3} times the log");
    assert!(log > 60_000_000 && ratio < 1.1, "{ratio} times {log} bytes");

    let broker = kafka.port(leader % 3 + 1);
    let servers = [from_disk.serve(""), fetched.serve("")];
    for isolation in [COMMITTED, UNCOMMITTED] {
        let expected = replay(broker, "ledger", isolation);
        servers.iter().for_each(|it| {
            assert_same(isolation, &replay(it.port, "ledger", isolation), &expected)
        });
    }
    servers
        .iter()
        .for_each(|it| assert_same("the table", &table(it.port, "users"), &table(broker, "users")));
    assert!(
        replay(servers[1].port, "users", COMMITTED).len() < 8 * 310,
        "nothing was cleaned first"
    );
    fetched.ok("verify --deep");
    assert!(!fetched.path("frostline-data").exists(), "an offloader used the disk");
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn long_one_workload_replays_the_same_from_both_sources_on_each_kafka() {
    [Release::Current, Release::Kraft("3.6.2"), Release::ZooKeeper("3.9.1")]
        .into_iter()
        .for_each(one_workload_replays_the_same_from_disk_and_over_the_protocol);
}

/// The login is checked by a local stand-in for Amazon MSK, and not by MSK itself.
#[test]
fn with_an_iam_login_the_commands_that_check_prints_are_all_that_an_offloader_needs() {
    let kafka = secured::start(Release::Current, 1, |_| {
        "sasl.enabled.mechanisms=OAUTHBEARER\nconnections.max.reauth.ms=2000\n\
         listener.name.login.oauthbearer.sasl.server.callback.handler.class=IamVerifier\n\
         listener.name.login.oauthbearer.sasl.jaas.config=\
         org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required \
         unsecuredLoginStringClaim_sub=\"broker\" accessKey=\"AKID\" secretKey=\"open/sesame\" region=\"eu-west-1\";\n\
         quota.window.num=2"
            .into()
    });
    kafka.create_topic("users", 1, &[("retention.ms", "3600000")]);
    let mut users = Java::start("Produce", kafka.port(1), "users", &["batch.size=20000"]);
    users.ask("put none 0 300 4000");
    let mut frostline = Frostline::on_disk();
    write_master_key(&frostline.path("master.key"), 1);
    let config = format!(
        "from_cluster = true\nmax_lag = '0s'\nrescan_interval = '1s'\n\
         [cluster]\nbootstrap = {}\nsasl = {{ mechanism = 'AWS_MSK_IAM' }}\n\
         [shred]\nkey_store = 'file://{}'\nmaster_key_file = 'master.key'\nerase_delay = '1s'\n\
         [[topics]]\nmatch = 'users'\nshred_by = 'key'\n",
        secured::addresses(&kafka),
        frostline.path("keys").display(),
    );
    let run = |frostline: &Frostline, arguments: &str| {
        frostline.run_with(arguments, &format!("[offload]\n{config}"))
    };
    frostline.set("AWS_ACCESS_KEY_ID", "AKID");
    frostline.set("AWS_SESSION_TOKEN", "a+b/c==");
    for (secret, region, code, cause) in [
        ("open/sesame", "", 2, "needs the cluster's region"),
        ("open/sesame", "us-east-1", 1, "check cluster.sasl.region"),
        ("open/barley", "eu-west-1", 1, "kafka-cluster:Connect"),
    ] {
        frostline.set("AWS_SECRET_ACCESS_KEY", secret);
        frostline.set("AWS_REGION", region);
        let ran = run(&frostline, "offload --once");
        assert!(!ran.err.contains("open/"), "{}", ran.err);
        assert_fails(ran, code, cause);
    }
    frostline.set("AWS_SECRET_ACCESS_KEY", "open/sesame");

    secured::allow(&kafka, "frostline", &[(TOPIC, "*", DESCRIBE), (TOPIC, "*", DESCRIBE_CONFIGS)]);
    assert_fails(run(&frostline, "offload --once"), 1, "Fetch with TopicAuthorizationFailed");
    let admin = format!("127.0.0.1:{}", kafka.port(1));
    tool(
        "ConfigCommand",
        &format!(
            "--bootstrap-server {admin} --alter --user frostline --add-config consumer_byte_rate=300000"
        ),
    );
    let offloader = frostline.offloader("", &config);
    offloader.wait_for_status("its retention.ms is 1h");
    offloader.wait_for_status("TopicAuthorizationFailed");
    assert!(run(&frostline, "status").out.contains("its retention.ms is 1h"));
    let checked = run(&frostline, "check");
    let commands = Vec::from_iter(checked.out.lines().filter(|line| line.starts_with("kafka-")));
    assert!(checked.code == 1 && commands.len() == 2, "{}", checked.out);
    for (command, class) in commands.into_iter().zip(["AclCommand", "ConfigCommand"]) {
        let mut words =
            shlex::split(&command.replace("SUBJECT-OF-THE-TOKEN", "frostline")).unwrap();
        words[2].clone_from(&admin);
        Process::spawn(java(&format!("org.apache.kafka.tools.{class}")).args(&words[1..])).finish();
    }
    frostline.wait_for_archive("users", &[300]);
    offloader.wait_for_status("keeping up with the cluster");
    assert!(offloader.metric("frostline_cluster_throttled_fetches_total") > 0.0);
    assert_eq!(run(&frostline, "check").code, 0);

    assert_eq!(run(&frostline, "erase --subject user-00007 --yes").code, 0);
    let mut expected = replay(kafka.port(1), "users", COMMITTED);
    expected.remove(7);
    let server = frostline.serve(&format!("[offload]\n{config}"));
    assert_same("the replay", &replay(server.port, "users", COMMITTED), &expected);

    // What the broker deletes while nothing fetches is a gap, and no reader passes it unawares.
    drop(offloader);
    kafka.create_topic("orders", 1, &[]);
    secured::allow(&kafka, "frostline", &[(TOPIC, "orders", secured::READ)]);
    assert_eq!(run(&frostline, "offload --once").code, 0);
    (0..5).for_each(|_| kafka.client().produce("orders", 0, batch(0, 20)));
    assert_eq!(kafka.client().delete_records("orders", 0, 3), 0);
    assert_fails(run(&frostline, "offload --once"), 1, "offsets 0 to 2 were gone");
    assert_eq!(frostline.listed("orders", "gaps"), [json!([[0, 3]])]);
}

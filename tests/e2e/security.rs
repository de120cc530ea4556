//! TLS, SASL and who may read what.

use std::io::Write;

use kafka_protocol::ResponseError::{GroupAuthorizationFailed, TopicAuthorizationFailed};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::{JoinGroupRequest, MetadataRequest, SaslHandshakeRequest};

use crate::proxy::tiered;
use crate::support::certificate;
use crate::support::clients::{COMMITTED, Java, kcat, kcat_read};
use crate::support::frostline::Frostline;
use crate::support::kafka::{Kafka, tool};
use crate::support::logs::{batch, write_segment};
use crate::support::process::{Process, free_ports, wait_until};
use crate::support::wire::{Client, EARLIEST, fetch_request, len, produce_request, text};

fn kcat_login(ca: &str, mechanism: &str, user: &str, password: &str) -> String {
    format!(
        "-X security.protocol=SASL_SSL -X ssl.ca.location={ca} -X sasl.mechanism={mechanism} -X sasl.username={user} -X sasl.password={password}"
    )
}

fn java_reader(port: u16, topic: &str, ca: &str, user: &str, password: &str) -> Java {
    let module = "org.apache.kafka.common.security.scram.ScramLoginModule";
    let settings = [
        "security.protocol=SASL_SSL",
        "sasl.mechanism=SCRAM-SHA-512",
        "ssl.truststore.type=PEM",
        &format!("ssl.truststore.location={ca}"),
        &format!("sasl.jaas.config={module} required username=\"{user}\" password=\"{password}\";"),
    ];
    let mut reader = Java::start("Consume", port, topic, &settings);
    reader.tell("read read_committed earliest");
    reader
}

#[track_caller]
fn assert_denied(mut process: Process, reason: &str) {
    assert!(!process.wait().success() && process.stdout().is_empty());
    assert!(process.stderr().contains(reason), "{}", process.stderr());
}

#[test]
fn a_bucket_only_listener_has_its_own_users() {
    let frostline = Frostline::on_disk();
    ["audit.eu", "payroll"].iter().for_each(|topic| {
        drop(write_segment(&frostline.path(&format!("logs/{topic}-0")), 0..5, 20))
    });
    frostline.import(&frostline.path("logs"));
    let [ca, key, _] = certificate(frostline.dir.path());
    let users = "[[serve.users]]\nname = 'ana'\npassword = 'open-sesame'\nread = ['audit.*']\n[[serve.users]]\nname = 'bob'\npassword = 'b'";
    let server =
        frostline.serve(&format!("tls = {{ cert_file = '{ca}', key_file = '{key}' }}\n{users}"));
    for mechanism in ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] {
        assert_eq!(
            kcat_read(
                server.port,
                "audit.eu",
                COMMITTED,
                &kcat_login(&ca, mechanism, "ana", "open-sesame")
            )
            .len(),
            5
        );
        let wrong =
            format!("-C -e -t audit.eu {}", kcat_login(&ca, mechanism, "ana", "open-barley"));
        assert_denied(
            Process::spawn(&mut kcat(server.port, &wrong)),
            "wrong user name or password",
        );
    }
    assert_eq!(java_reader(server.port, "audit.eu", &ca, "ana", "open-sesame").answer().len(), 5);
    assert_denied(
        java_reader(server.port, "payroll", &ca, "ana", "open-sesame").process,
        "TopicAuthorizationException",
    );
    assert!(!server.process.stderr().contains("open-"));

    let plain = frostline.serve(users);
    assert!(Client::new(plain.port).try_call(&MetadataRequest::default(), 12).is_none());
    let mut ana = Client::new(plain.port).log_in("ana", "open-sesame");
    assert_eq!(ana.metadata(None).topics.len(), 1);
    assert_eq!(
        ["payroll", "absent"].map(|topic| ana.fetch(topic, 0, 0).error_code),
        [TopicAuthorizationFailed.code(); 2]
    );
    let protocols = vec![JoinGroupRequestProtocol::default().with_name(text("range"))];
    let join = JoinGroupRequest::default()
        .with_group_id(text("g").into())
        .with_session_timeout_ms(600_000)
        .with_protocols(protocols);
    assert_eq!(ana.call(&join, 5).error_code, 0);
    assert_eq!(
        Client::new(plain.port).log_in("bob", "b").call(&join, 5).error_code,
        GroupAuthorizationFailed.code()
    );
    let mut by_id = fetch_request("", [(0, 0)]);
    by_id.topics[0].topic_id =
        Client::new(frostline.serve("").port).metadata(Some("payroll")).topics[0].topic_id;
    assert_eq!(
        ana.call(&by_id, 13).responses[0].partitions[0].error_code,
        TopicAuthorizationFailed.code()
    );
}

#[test]
fn an_earlier_topic_of_a_name_needs_a_grant_of_its_own() {
    let frostline = Frostline::on_disk();
    let ids = ["AAAAAAAAAAAAAAAAAAAAAQ", "AAAAAAAAAAAAAAAAAAAAAg"];
    for id in ids {
        let dir = frostline.path(&format!("{id}/audit-0"));
        write_segment(&dir, 0..5, 20);
        std::fs::write(dir.join("partition.metadata"), format!("version: 0\ntopic_id: {id}"))
            .unwrap();
        frostline.import(&frostline.path(id));
    }
    let earlier = format!("audit.{}", ids[0]);
    let grants = [
        ("audit", false),
        ("audit.*", false),
        ("audit', 'audit.*", false),
        ("*.*", false),
        ("audit*", true),
        ("*", true),
        (&earlier, true),
    ];
    let users = grants.iter().enumerate().map(|(nth, (grant, _))| {
        format!("[[serve.users]]\nname = 'user{nth}'\npassword = 'p'\nread = ['{grant}']\n")
    });
    let server = frostline.serve(&users.collect::<String>());
    let mut by_id = fetch_request("", [(0, 0)]);
    by_id.topics[0].topic_id =
        frostline.serve("").client().metadata(Some(&earlier)).topics[0].topic_id;
    for (nth, (grant, allowed)) in grants.into_iter().enumerate() {
        let mut client = server.client().log_in(&format!("user{nth}"), "p");
        let codes = [
            client.fetch(&earlier, 0, 0).error_code,
            client.call(&by_id, 13).responses[0].partitions[0].error_code,
            client.list_offset(&earlier, 0, EARLIEST).err().unwrap_or(0),
            client.metadata(Some(&earlier)).topics[0].error_code,
        ];
        assert_eq!(
            codes,
            [if allowed { 0 } else { TopicAuthorizationFailed.code() }; 4],
            "{grant}"
        );
        let listed = client.metadata(None).topics;
        let is_earlier = |name: &str| name == earlier;
        assert_eq!(listed.iter().any(|it| is_earlier(it.name.as_ref().unwrap())), allowed);
    }
}

#[test]
fn the_broker_authorises_each_archived_read() {
    let frostline = Frostline::on_disk();
    let [ca, key, both] = certificate(frostline.dir.path());
    let module = |kind: &str, name: &str| {
        format!("org.apache.kafka.common.security.{kind}.{name}LoginModule required")
    };
    let mut kafka = Kafka::start_with(1, |spare| {
        format!(
            "listeners=PLAINTEXT://127.0.0.1:{},CONTROLLER://127.0.0.1:{},SASL_SSL://127.0.0.1:{spare}\n\
             authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer\n\
             super.users=User:ANONYMOUS\nssl.keystore.type=PEM\nssl.keystore.location={both}\n\
             sasl.enabled.mechanisms=SCRAM-SHA-512,PLAIN\n\
             listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={};\n\
             listener.name.sasl_ssl.plain.sasl.jaas.config={} user_ana=\"open-sesame\";",
            spare - 2,
            spare - 1,
            module("scram", "Scram"),
            module("plain", "Plain"),
        )
    });
    tiered(&kafka, &frostline, "secret", 1, (0..10, 20), 10..12);
    let admin = format!("--bootstrap-server 127.0.0.1:{}", kafka.port(1));
    let acl = |change: &str| tool("AclCommand", &format!("{admin} --topic secret {change}"));
    for (user, operation) in [("ana", "Read"), ("bob", "Describe")] {
        tool(
            "ConfigCommand",
            &format!(
                "{admin} --alter --user {user} --add-config SCRAM-SHA-512=[password=open-sesame]"
            ),
        );
        acl(&format!(
            "--add --allow-principal User:{user} --operation Describe --operation {operation}"
        ));
    }
    let upstream_tls = format!("upstream_tls = {{ ca_file = '{ca}' }}\n");
    let proxy = frostline.proxy(
        kafka.port(1) + 2,
        &format!("{upstream_tls}tls = {{ cert_file = '{ca}', key_file = '{key}' }}"),
    );

    assert_denied(
        java_reader(proxy.port, "secret", &ca, "bob", "open-sesame").process,
        "TopicAuthorizationException",
    );
    assert_denied(
        java_reader(proxy.port, "secret", &ca, "ana", "open-barley").process,
        "SaslAuthenticationException",
    );
    assert_eq!(proxy.metric("frostline_archive_served_bytes_total"), 0.0);
    assert_eq!(java_reader(proxy.port, "secret", &ca, "ana", "open-sesame").answer().len(), 12);
    assert_eq!(
        kcat_read(proxy.port, "secret", COMMITTED, &kcat_login(&ca, "PLAIN", "ana", "open-sesame"))
            .len(),
        12
    );
    assert!(
        proxy.metric("frostline_archive_served_bytes_total") > 0.0
            && !proxy.process.stderr().contains("open-")
    );

    // A proxy that has just started, and has no credentials to find the broker with.
    let mut fresh = frostline.proxy(kafka.port(1) + 2, &upstream_tls);
    let connect = || Client::new(fresh.port + 2).log_in("ana", "open-sesame");
    assert!(connect().try_call(&MetadataRequest::default(), 12).is_none());
    let mut ana = connect();
    let mut second = connect();
    assert!(len(&ana.fetch("secret", 0, 0)) > 0 && len(&second.fetch("secret", 0, 0)) > 0);
    let mut halfway = Client::new(fresh.port);
    halfway.call(&SaslHandshakeRequest::default().with_mechanism(text("PLAIN")), 1);
    halfway.0.write_all(&100_000_u32.to_be_bytes()).unwrap();
    fresh.process.wait_for_log("has not accepted this client's login");

    acl("--remove --force --allow-principal User:ana --operation Read");
    wait_until("the broker to deny a live read", || {
        second.fetch("secret", 0, 10).error_code == TopicAuthorizationFailed.code()
    });
    let denied = ana.fetch("secret", 0, 0);
    assert_eq!(
        (denied.error_code, len(&denied), ana.list_offset("secret", 0, EARLIEST)),
        (TopicAuthorizationFailed.code(), 0, Ok(0))
    );

    kafka.kill(1);
    assert!(ana.try_call(&fetch_request("secret", [(0, 0)]), 12).is_none());
    assert!(Client::new(fresh.port + 2).try_call(&fetch_request("secret", [(0, 0)]), 12).is_none());
}

#[test]
fn the_embedded_log_keeps_reading_and_writing_apart() {
    let user = |name: &str, right: &str| {
        format!("[[serve.users]]\nname = '{name}'\npassword = 'p'\n{right} = ['orders']\n")
    };
    let frostline = Frostline::on_disk();
    let node =
        frostline.embedded(free_ports(2) + 1, &(user("till", "write") + &user("ana", "read")));
    let [mut till, mut ana] = ["till", "ana"].map(|name| Client::new(node.port).log_in(name, "p"));
    assert_ne!(ana.metadata(Some("orders")).topics[0].error_code, 0, "a reader created a topic");
    till.metadata(Some("orders"));
    till.produce("orders", 0, batch(0, 20));
    assert!(len(&ana.fetch("orders", 0, 0)) > 0);
    let refusals = [
        till.fetch("orders", 0, 0).error_code,
        till.metadata(Some("other")).topics[0].error_code,
        ana.call(&produce_request("orders", 0, batch(1, 20)), 9).responses[0].partition_responses
            [0]
        .error_code,
        ana.delete_records("orders", 0, 1),
    ];
    assert_eq!(refusals, [TopicAuthorizationFailed.code(); 4]);
}

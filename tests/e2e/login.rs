//! Frostline's own login on a real broker: each mechanism, the permissions that `check` asks for, and
//! the metadata that it saves.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use base64::prelude::*;
use kafka_protocol::messages::FindCoordinatorRequest;
use kafka_protocol::messages::OffsetCommitRequest;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};
use serde_json::{Value, json};

use crate::proxy::tiered;
use crate::support::certificate;
use crate::support::clients::Java;
use crate::support::frostline::{Frostline, assert_fails};
use crate::support::http::{Server, header, reply};
use crate::support::kafka::{Kafka, Release, java, tool};
use crate::support::logs::{batch, files};
use crate::support::process::{Process, free_ports, wait_until};
use crate::support::secured::{self, PASSWORD};
use crate::support::wire::{EARLIEST, fetch_request, text};

/// An unsigned token for `frostline`, which Kafka's default validator takes.
fn token(seconds_left: i64) -> String {
    let now = jiff::Timestamp::now().as_second();
    let claims = json!({ "sub": "frostline", "iat": now - 3600, "exp": now + seconds_left });
    [json!({ "alg": "none" }), claims]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()) + ".")
        .concat()
}

fn commit(kafka: &Kafka, group: &str, offset: i64) {
    let partition = OffsetCommitRequestPartition::default().with_committed_offset(offset);
    let topic = OffsetCommitRequestTopic::default()
        .with_name(text("orders").into())
        .with_partitions(vec![partition]);
    let request =
        OffsetCommitRequest::default().with_group_id(text(group).into()).with_topics(vec![topic]);
    wait_until("the commit", || {
        kafka.client().call(&FindCoordinatorRequest::default().with_key(text(group)), 3);
        kafka.client().call(&request, 8).topics[0].partitions[0].error_code == 0
    });
}

fn saved(frostline: &Frostline, kind: &str) -> Value {
    let file =
        std::fs::read(frostline.path(&format!("store/=cluster/{kind}.json"))).unwrap_or_default();
    serde_json::from_slice::<Value>(&file).unwrap_or_default()["body"]["contents"].clone()
}

#[test]
fn every_mechanism_logs_in_and_logs_in_again() {
    let frostline = Frostline::on_disk();
    frostline.start_archive();
    let [ca, key, both] = certificate(frostline.dir.path());
    let mutual = free_ports(1);
    let kafka = secured::start(Release::Current, 1, |spare| {
        let module = |mechanism: &str, class: &str| {
            format!(
                "listener.name.login.{mechanism}.sasl.jaas.config=org.apache.kafka.common.security.{class}LoginModule required"
            )
        };
        format!(
            "listeners=PLAINTEXT://127.0.0.1:{},CONTROLLER://127.0.0.1:{},LOGIN://127.0.0.1:{spare},MUTUAL://127.0.0.1:{mutual}\n\
             listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,LOGIN:SASL_SSL,MUTUAL:SSL\n\
             ssl.keystore.type=PEM\nssl.keystore.location={both}\nssl.truststore.type=PEM\nssl.truststore.location={ca}\n\
             listener.name.mutual.ssl.client.auth=required\nssl.principal.mapping.rules=RULE:^CN=.*$/frostline/\n\
             super.users=User:ANONYMOUS;User:frostline;User:fr=st,line\nconnections.max.reauth.ms=2000\n\
             sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER\n{};\n{};\n\
             {} unsecuredLoginStringClaim_sub=\"broker\";",
            spare - 2,
            spare - 1,
            module("scram-sha-256", "scram.Scram"),
            module("scram-sha-512", "scram.Scram"),
            module("oauthbearer", "oauthbearer.OAuthBearer"),
        )
    });
    for hash in [256, 512] {
        let user = format!(
            "--user fr=st,line --add-config SCRAM-SHA-{hash}=[iterations=8192,password={PASSWORD}]"
        );
        tool(
            "ConfigCommand",
            &format!("--bootstrap-server 127.0.0.1:{} --alter {user}", kafka.port(1)),
        );
    }
    let is_up = Arc::new(AtomicBool::new(true));
    let provider_is_up = is_up.clone();
    let provider = Server::start(move |request| {
        let expected = format!("Basic {}", BASE64_STANDARD.encode(format!("the+id:{PASSWORD}")));
        let is_known = header(request, "authorization") == Some(&expected);
        match is_known && request.body() == "grant_type=client_credentials&scope=kafka" {
            _ if !provider_is_up.load(Relaxed) => reply(503, &[], ""),
            true => {
                reply(200, &[], json!({ "access_token": token(600), "expires_in": 2 }).to_string())
            }
            false => reply(401, &[], format!("{:?}", request.headers())),
        }
    });
    std::fs::write(frostline.path("password"), format!("\u{feff}{PASSWORD}\r\n")).unwrap();
    std::fs::write(frostline.path("token"), token(600) + "\n").unwrap();
    std::fs::write(frostline.path("expired"), token(-600)).unwrap();

    let port = secured::login_port(&kafka, 1);
    let table = |port: u16, keys: &str| {
        format!(
            "[maintain]\ninterval = '200ms'\n[cluster]\nbootstrap = ['127.0.0.1:{port}']\n{keys}"
        )
    };
    let sasl =
        |keys: &str| table(port, &format!("tls = {{ ca_file = '{ca}' }}\nsasl = {{ {keys} }}"));
    let password = |mechanism, user, key| {
        sasl(&format!("mechanism = '{mechanism}', username = '{user}', {key}"))
    };
    let oauth = |keys: &str| sasl(&format!("mechanism = 'OAUTHBEARER', {keys}"));
    let granted = |secret| {
        oauth(&format!(
            "token_url = '{}', client_id = 'the id', client_secret = '{secret}', scope = 'kafka'",
            provider.url
        ))
    };
    let right = "password_file = 'password'";
    let wrong = "password = 'open-barley'";
    for (config, cause) in [
        (password("PLAIN", "frostline", wrong), "refuses the login"),
        (password("SCRAM-SHA-512", "fr=st,line", wrong), "refuses the login"),
        (oauth("token_file = 'expired'"), "refuses the OAuth token"),
        (granted("open-barley"), "401 Unauthorized"),
        (table(port, ""), "[cluster.tls]"),
        (table(port, &format!("tls = {{ ca_file = '{ca}' }}")), "set cluster.sasl"),
        (table(mutual, &format!("tls = {{ ca_file = '{ca}' }}")), "[cluster.tls]"),
        (
            table(
                kafka.port(1),
                &format!("sasl = {{ mechanism = 'PLAIN', username = 'u', {wrong} }}"),
            ),
            "takes no SASL login",
        ),
    ] {
        let ran = frostline.run_with("maintain --once", &config);
        assert!(!ran.err.contains("open-") && !ran.err.contains("Basic"), "{}", ran.err);
        assert_fails(ran, 1, cause);
    }

    let configs = [
        password("PLAIN", "frostline", right),
        password("SCRAM-SHA-256", "fr=st,line", right),
        password("SCRAM-SHA-512", "fr=st,line", right),
        oauth("token_file = 'token', extensions = { tenant = 'one' }"),
        granted(PASSWORD),
        table(
            mutual,
            &format!("tls = {{ ca_file = '{ca}', cert_file = '{ca}', key_file = '{key}' }}"),
        ),
    ];
    let maintainers = configs
        .map(|config| frostline.maintainer(&format!("[logging]\nlevel = 'debug'\n{config}")));
    for maintainer in &maintainers[..5] {
        wait_until("two more logins", || {
            maintainer.process.stderr().matches("logged in again").count() >= 2
        });
    }
    for maintainer in &maintainers {
        assert!(maintainer.metric("frostline_broker_disk_bytes") > 0.0);
        assert_eq!(
            maintainer.metric("frostline_maintain_errors_total"),
            0.0,
            "{}",
            maintainer.process.stderr()
        );
        assert!(!maintainer.process.stderr().contains("open-"));
    }
    is_up.store(false, Relaxed);
    maintainers[4].wait_for_status("503 Service Unavailable");
    drop(maintainers);
    tokens_pass_through_the_proxy(&kafka, &frostline, &ca, &key);
}

/// The broker makes each client log in again every two seconds.
fn tokens_pass_through_the_proxy(kafka: &Kafka, frostline: &Frostline, ca: &str, key: &str) {
    tiered(kafka, frostline, "secret", 1, (0..10, 20), 10..12);
    let tls = format!("upstream_tls = {{ ca_file = '{ca}' }}\n");
    let plain = frostline.proxy(secured::login_port(kafka, 1), &tls);
    let logs_in = |token: String| {
        let mut client = plain.client();
        client.call(&SaslHandshakeRequest::default().with_mechanism(text("OAUTHBEARER")), 1);
        let message = format!("n,,\x01auth=Bearer {token}\x01\x01");
        client.call(&SaslAuthenticateRequest::default().with_auth_bytes(message.into()), 2);
        client.try_call(&fetch_request("secret", [(0, 0)]), 12).is_some_and(|it| {
            !it.responses.is_empty() && it.responses[0].partitions[0].error_code == 0
        })
    };
    assert_eq!([600, -600].map(|seconds| logs_in(token(seconds))), [true, false]);

    let proxy = frostline.proxy(
        secured::login_port(kafka, 1),
        &format!(
            "{tls}tls = {{ cert_file = '{ca}', key_file = '{key}' }}\narchive_read_quota = 300"
        ),
    );
    let settings = [
        "security.protocol=SASL_SSL",
        "sasl.mechanism=OAUTHBEARER",
        "ssl.truststore.type=PEM",
        &format!("ssl.truststore.location={ca}"),
        "max.partition.fetch.bytes=1",
        "sasl.jaas.config=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule \
         required unsecuredLoginStringClaim_sub=\"frostline\";",
    ];
    let mut reader = Java::start("Consume", proxy.port, "secret", &settings);
    assert_eq!(reader.ask("read read_committed earliest").len(), 12);
}

#[test]
fn the_commands_that_check_prints_are_all_that_a_maintainer_needs() {
    let kafka = secured::start(Release::Current, 1, |_| "log.retention.ms=-1".to_owned());
    let frostline = Frostline::on_disk();
    kafka.create_topic(
        "orders",
        2,
        &[("retention.bytes", "1000000000"), ("max.message.bytes", "5000")],
    );
    (0..5).for_each(|_| kafka.client().produce("orders", 0, batch(0, 20)));
    commit(&kafka, "billing \"eu\"", 2);
    let _sidecar = frostline.sidecar(&kafka.log_dir(1), "max_lag = '0s'");
    frostline.wait_for_archive("orders", &[5, 0]);
    let config = format!(
        "{}[maintain]\ninterval = '200ms'\n[[topics]]\nmatch = 'ord*'\nlocal_retention = '1h'",
        secured::cluster_table(&kafka)
    );
    assert_fails(
        frostline.run_with("maintain --once", &config),
        1,
        "orders-0: the broker answers Metadata with TopicAuthorizationFailed; `frostline check`",
    );

    // The topic's retention shows only once the login may read it.
    for (code, tools) in [(1, vec!["kafka-acls.sh"; 5]), (0, vec!["kafka-configs.sh"])] {
        let checked = frostline.run_with("check", &config);
        let commands =
            Vec::from_iter(checked.out.lines().filter(|line| line.starts_with("kafka-")));
        let commands = Vec::from_iter(commands.into_iter().map(|line| shlex::split(line).unwrap()));
        assert_eq!(
            (checked.code, Vec::from_iter(commands.iter().map(|words| &*words[0]))),
            (code, tools),
            "{}",
            checked.out
        );
        for mut words in commands {
            let class = if words[0] == "kafka-acls.sh" { "AclCommand" } else { "ConfigCommand" };
            words[2] = format!("127.0.0.1:{}", kafka.port(1));
            Process::spawn(java(&format!("org.apache.kafka.tools.{class}")).args(&words[1..]))
                .finish();
        }
    }
    wait_until("a clean check", || !frostline.spawn("check", &config).finish().contains("warn"));
    assert_eq!(kafka.offsets("orders", 1, EARLIEST), [0], "the check deleted records");
    let dry_run = frostline.spawn("maintain --dry-run", &config).finish();
    assert!(dry_run.contains("has not read offsets 2 to 4"), "{dry_run}");

    let maintainer = frostline.maintainer(&config);
    wait_until("eviction", || kafka.offsets("orders", 1, EARLIEST) == [5]);
    wait_until("the group's lag", || maintainer.metric("frostline_group_lag_offsets") == 3.0);
    wait_until("the ACLs", || {
        saved(&frostline, "acls").as_array().is_some_and(|acls| acls.len() == 5)
    });
    let own = json!({ "max.message.bytes": "5000", "retention.bytes": "-1", "retention.ms": "-1", "segment.bytes": "1048576" });
    let topics = saved(&frostline, "topics");
    assert_eq!(topics.as_object().unwrap().len(), 1);
    let orders = &topics["orders"];
    assert_eq!(
        [&orders["partitions"], &orders["replication_factor"], &orders["configs"]["own"]],
        [&json!(2), &json!(1), &own]
    );
    assert_eq!(orders["configs"]["inherited"]["file.delete.delay.ms"], "1000");
    assert_eq!(orders["topic_id"], kafka.topic_id("orders"));

    let versions = |kind| files(&frostline.path(&format!("store/=cluster/{kind}")), "json").len();
    let before = ["topics", "acls"].map(versions);
    for offset in [4, 5] {
        commit(&kafka, "billing \"eu\"", offset);
        wait_until("the new offset", || {
            saved(&frostline, "groups")["billing \"eu\""]["orders"]["partitions"]["0"]["offset"]
                == offset
        });
    }
    assert_eq!(["topics", "acls"].map(versions), before);
    assert_eq!(maintainer.metric("frostline_maintain_errors_total"), 0.0);
    let stored = files(&frostline.path("store"), "json");
    assert!(stored.iter().all(|file| !std::fs::read_to_string(file).unwrap().contains(PASSWORD)));
}

//! Client certificates, one port for all brokers, and files that change under a running server.

use std::path::Path;

use kafka_protocol::ResponseError::TopicAuthorizationFailed;
use kafka_protocol::messages::{ApiVersionsRequest, MetadataRequest};
use rcgen::DnType;

use crate::proxy::tiered;
use crate::support::assert_same;
use crate::support::authority::Authority;
use crate::support::clients::{COMMITTED, Java, brief, kcat_read};
use crate::support::frostline::{Frostline, Service, assert_fails};
use crate::support::kafka::{Kafka, Release};
use crate::support::logs::{batch, write_segment};
use crate::support::process::{free_ports, wait_until};
use crate::support::secured::{self, DESCRIBE_CONFIGS, READ, TOPIC};
use crate::support::wire::{Client, EARLIEST, LATEST, fetch_request, len};

const LOOPBACK: &str = "127.0.0.1";
const BROKER_HOST: &str = "broker_host = 'b{id}.kafka.test'\n";

/// The authorities of one deployment. Brokers trust only the issuer.
struct Authorities {
    servers: Authority,
    clients: Authority,
    issuer: Authority,
    server_file: String,
}

impl Authorities {
    fn new(dir: &Path) -> Self {
        let [servers, clients, issuer] =
            ["servers", "clients", "issuer"].map(|name| Authority::new(dir, name));
        Self { server_file: servers.issue("proxy"), servers, clients, issuer }
    }

    /// Makes the listener `LOGIN` require certificates.
    fn broker_settings(&self) -> String {
        format!(
            "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,LOGIN:SSL,OPEN:SSL\n\
             ssl.keystore.type=PEM\nssl.keystore.location={}\nssl.truststore.type=PEM\n\
             ssl.truststore.location={}\nlistener.name.login.ssl.client.auth=required\n",
            self.servers.issue("broker"),
            self.issuer.cert_file
        )
    }

    fn listener_keys(&self) -> String {
        format!(
            "tls = {{ cert_file = '{0}', key_file = '{0}' }}\n[serve.client_certificates]\n\
             ca_file = '{1}'\ncrl_files = ['{2}']\n",
            self.server_file,
            self.clients.cert_file,
            self.clients.revoke(&["revoked"])
        )
    }

    fn proxy_keys(&self, upstream: u16, issuer: &Authority) -> String {
        format!(
            "upstream = ['127.0.0.1:{upstream}']\nupstream_tls = {{ ca_file = '{}' }}\n{}\
             subjects = ['CN=*a*,O=Example', 'CN=revoked,O=Example', 'CN=bob, O=Example']\n\
             issuer_cert_file = '{}'\nissuer_key_file = '{}'\n",
            self.servers.cert_file,
            self.listener_keys(),
            issuer.cert_file,
            issuer.key_file
        )
    }

    fn java(&self, class: &str, port: u16, topic: &str, identity: &str) -> Java {
        let settings = self.servers.java_settings(identity);
        Java::start(class, port, topic, &Vec::from_iter(settings.iter().map(String::as_str)))
    }

    /// Certificates for `name` that nobody should accept.
    fn bad_identities(&self, name: &str) -> [String; 4] {
        let expire = |params: &mut rcgen::CertificateParams| {
            params.not_after = rcgen::date_time_ymd(2020, 1, 1)
        };
        [
            self.clients.issue_with(name, expire),
            self.clients.issue("revoked"),
            self.servers.issue(name),
            self.issuer.issue(name),
        ]
    }
}

fn is_served(client: &mut Client) -> bool {
    client.try_call(&MetadataRequest::default(), 12).is_some()
}

fn edit(file: &Path, old: &str, new: &str) {
    let text = std::fs::read_to_string(file).unwrap();
    assert!(text.contains(old));
    std::fs::write(file, text.replace(old, new)).unwrap();
}

#[test]
fn each_certificate_gets_through_the_proxy_what_the_brokers_acls_give_it() {
    let frostline = Frostline::on_disk();
    let trust = Authorities::new(frostline.dir.path());
    let open = free_ports(1);
    let kafka = secured::start(Release::Current, 1, |spare| {
        format!(
            "listeners=PLAINTEXT://127.0.0.1:{},CONTROLLER://127.0.0.1:{},LOGIN://127.0.0.1:{spare},\
             OPEN://127.0.0.1:{open}\n{}",
            spare - 2,
            spare - 1,
            trust.broker_settings()
        )
    });
    // Offsets 0 to 4 are only in the archive, 5 to 9 bypass the broker, and the rest are live.
    for (user, topic) in [("ana", "audit"), ("bob", "billing")] {
        tiered(&kafka, &frostline, topic, 1, (0..10, 20), 5..12);
        let grants = [(TOPIC, topic, READ), (TOPIC, topic, DESCRIBE_CONFIGS)];
        secured::allow(&kafka, &format!("CN={user},O=Example"), &grants);
    }
    let upstream = secured::login_port(&kafka, 1);
    let keys = trust.proxy_keys(upstream, &trust.issuer);
    let proxy = frostline.serve(&format!(
        "broker_ids = [1]\n{keys}[[topics]]\nmatch = '*'\nbypass_broker_after = '1h'"
    ));
    let [ana, bob] = ["ana", "bob"].map(|name| trust.clients.issue(name));
    let connect = |identity: &str| trust.servers.connect(LOOPBACK, proxy.port + 2, Some(identity));

    // Each is checked again after the other has connected, which a resumed TLS session would fail.
    for (identity, own, other) in [(&ana, "audit", "billing"), (&bob, "billing", "audit")].repeat(2)
    {
        let mut client = connect(identity);
        assert_eq!(client.metadata(None).topics.len(), 1);
        assert_eq!(client.list_offset(other, 0, EARLIEST), Err(TopicAuthorizationFailed.code()));
        for offset in [0, 5, 10] {
            let denied = client.fetch(other, 0, offset);
            assert_eq!((denied.error_code, len(&denied)), (TopicAuthorizationFailed.code(), 0));
            assert!(len(&client.fetch(own, 0, offset)) > 0);
        }
    }
    assert!(proxy.metric("frostline_bypassed_bytes_total") > 0.0);
    assert_eq!(
        kcat_read(proxy.port, "billing", COMMITTED, &trust.servers.kcat_settings(&bob)).len(),
        12
    );

    let unlisted = trust.clients.issue_with("eve", |params| {
        params.distinguished_name.push(DnType::OrganizationalUnitName, "Ä=b, #c+d");
        params.distinguished_name.push(DnType::CustomDnType(vec![2, 5, 4, 5]), "42");
    });
    for identity in trust.bad_identities("ana").iter().chain([&unlisted]) {
        assert!(!is_served(&mut connect(identity)), "{identity}");
    }
    assert!(!is_served(&mut trust.servers.connect(LOOPBACK, proxy.port, None)));
    let principal = r"2.5.4.5=#0c023432,OU=Ä\=b\, \#c\+d,CN=eve,O=Example";
    for logged in [
        &format!("{principal} is not in"),
        "CN=ana,O=Example has expired",
        "CN=revoked,O=Example is revoked",
        "CN=ana,O=Example is from no CA",
    ] {
        wait_until(logged, || proxy.process.stderr().contains(logged));
    }
    secured::allow(&kafka, principal, &[(TOPIC, "audit", READ)]);

    let (mut ana_open, mut bob_open) = (connect(&ana), connect(&bob));
    assert!(is_served(&mut ana_open) && is_served(&mut bob_open));
    edit(
        &frostline.config_with("CN=bob"),
        "'CN=bob, O=Example'",
        &format!("'CN=bob,O=Example', '{principal}'"),
    );
    trust.clients.revoke(&["bob"]);
    wait_until("the new subject", || is_served(&mut connect(&unlisted)));
    assert!(len(&connect(&unlisted).fetch("audit", 0, 5)) > 0);
    proxy.wait_for_status("grant its consumer DescribeConfigs");
    edit(&frostline.config_with("CN=bob"), "'1h'", "'2h'");
    wait_until("a warning", || {
        proxy.process.stderr().contains("only a restart applies that key=\"topics\"")
    });
    wait_until("the revocation", || !is_served(&mut bob_open));
    assert!(!is_served(&mut connect(&bob)) && is_served(&mut ana_open));

    let one_port = frostline.serve(&format!("{BROKER_HOST}{keys}"));
    let mut reader = trust.java("Consume", one_port.port, "audit", &ana);
    assert_eq!(reader.ask("read read_committed earliest").len(), 12);
    assert!(std::net::TcpStream::connect((LOOPBACK, one_port.port + 2)).is_err());

    for (upstream, issuer, cause) in [
        (open, &trust.issuer, "asks for no client certificate"),
        (upstream, &trust.clients, "truststore has issuer_cert_file"),
    ] {
        let keys = trust.proxy_keys(upstream, issuer);
        let wrong = frostline.serve(&keys);
        assert!(!is_served(&mut trust.servers.connect(LOOPBACK, wrong.port, Some(&ana))));
        wrong.wait_for_status(cause);
        assert!(frostline.run_with("check", &format!("[serve]\n{keys}")).out.contains(cause));
    }
    let checked = |keys: String| frostline.run_with("check", &format!("[serve]\n{keys}")).out;
    let sound = checked(format!("{BROKER_HOST}{keys}"));
    assert!(sound.contains("trusts the issuer") && !sound.contains("certificates"), "{sound}");
    let unsound = checked(format!(
        "broker_host = 'b{{id}}.other.test'\n{}",
        trust.proxy_keys(upstream, &trust.clients)
    ));
    assert!(
        unsound.contains("one of the clients' CAs") && unsound.contains("not for b1.other.test")
    );
}

#[test]
fn a_listeners_users_and_certificates_change_without_dropping_a_connection() {
    let frostline = Frostline::on_disk();
    for topic in ["audit", "billing"] {
        write_segment(&frostline.path(&format!("logs/{topic}-0")), 0..5, 20);
    }
    frostline.import(&frostline.path("logs"));
    let trust = Authorities::new(frostline.dir.path());
    let password_file = frostline.path("password");
    std::fs::write(&password_file, "first").unwrap();
    let mut server = frostline.serve(&format!(
        "{}[[serve.users]]\nname = 'ana'\nsubject = 'CN=ana,O=Example'\nread = ['audit']\n\
         [[serve.users]]\nname = 'bob'\npassword_file = 'password'\nread = ['billing']\n",
        trust.listener_keys()
    ));
    let identity = trust.clients.issue("ana");
    let port = server.port;
    let connect = |identity: Option<&str>| trust.servers.connect(LOOPBACK, port, identity);
    let reads =
        |client: &mut Client| ["audit", "billing"].map(|it| len(&client.fetch(it, 0, 0)) > 0);
    let (mut ana, mut bob) = (connect(Some(&identity)), connect(None).log_in("bob", "first"));
    assert_eq!([reads(&mut ana), reads(&mut bob)], [[true, false], [false, true]]);
    assert_eq!(reads(&mut connect(Some(&identity)).log_in("bob", "first")), [false, true]);
    assert_eq!(
        kcat_read(server.port, "audit", COMMITTED, &trust.servers.kcat_settings(&identity)).len(),
        5
    );
    for other in trust.bad_identities("ana").iter().chain([&trust.clients.issue("bob")]) {
        assert!(!is_served(&mut connect(Some(other))), "{other}");
    }
    assert!(!is_served(&mut connect(None)));

    // A bad password file does not hold up a new certificate, and neither does a bad config.
    let config = frostline.config_with("'ana'");
    std::fs::write(&password_file, "").unwrap();
    edit(&config, "read = ['audit']", "read = ['audit");
    std::fs::write(&trust.server_file, "half a file").unwrap();
    wait_until("three failures", || server.metric("frostline_reload_failures") == 3.0);
    for cause in ["it is empty", "no certificate in PEM form", "config: cannot reload"] {
        server.wait_for_status(cause);
    }
    assert!(is_served(&mut connect(None).log_in("bob", "first")));
    let [expired, ..] = trust.bad_identities("proxy");
    std::fs::rename(expired, &trust.server_file).unwrap();
    server.wait_for_status("CN=proxy,O=Example has expired");
    assert_eq!(
        server.metric("frostline_certificate_expiry_timestamp_seconds{certificate=\"crl"),
        7_258_118_400.0
    );
    std::fs::rename(trust.issuer.issue("renewed"), &trust.server_file).unwrap();
    let renewed = |identity: Option<&str>| trust.issuer.connect(LOOPBACK, port, identity);
    wait_until("the new certificate", || is_served(&mut renewed(Some(&identity))));

    std::fs::write(&password_file, "second\n").unwrap();
    edit(&config, "read = ['audit", "read = ['*']");
    wait_until("the new grant", || reads(&mut ana) == [true, true]);
    wait_until("no failure", || server.metric("frostline_reload_failures") == 0.0);
    assert!(is_served(&mut renewed(None).log_in("bob", "second")));
    assert_eq!(reads(&mut bob), [false, true]);
    edit(&config, "name = 'bob'", "name = 'robert'");
    wait_until("the removed user to lose its rights", || reads(&mut bob) == [false, false]);

    std::fs::write(&config, "").unwrap();
    server.wait_for_status("needs a restart");
    assert!(!is_served(&mut renewed(None)) && is_served(&mut ana));

    let soon = jiff::Timestamp::now().as_second() as u64 + 3;
    let brief = trust.clients.issue_with("ana", |params| {
        params.not_after = rcgen::date_time_ymd(1970, 1, 1) + std::time::Duration::from_secs(soon);
    });
    let mut expiring = renewed(Some(&brief));
    wait_until("the certificate to expire", || !is_served(&mut expiring));
    server.process.wait_for_log("CN=ana,O=Example has expired\n");
}

#[test]
fn the_embedded_log_takes_a_certificate_as_a_user() {
    let frostline = Frostline::on_disk();
    let trust = Authorities::new(frostline.dir.path());
    let user =
        "[[serve.users]]\nname = 'tills'\nsubject = 'CN=till-*,O=Example'\nwrite = ['orders']";
    let config = format!("[serve]\n{}", trust.listener_keys());
    assert_fails(frostline.run_with("run", &config), 2, "needs [[serve.users]]");
    let node: Service = frostline.embedded(free_ports(2) + 1, &(config + user));
    let mut till = trust.servers.connect(LOOPBACK, node.port, Some(&trust.clients.issue("till-7")));
    till.metadata(Some("orders"));
    till.produce("orders", 0, batch(0, 20));
    assert_eq!(till.fetch("orders", 0, 0).error_code, TopicAuthorizationFailed.code());
}

#[test]
#[ignore = "starts four brokers; scripts/test --long runs it"]
fn long_three_brokers_and_a_fourth_that_joins_work_through_one_port() {
    let frostline = Frostline::on_disk();
    frostline.start_archive();
    let trust = Authorities::new(frostline.dir.path());
    let listeners = |plain: u16, tls: u16| {
        format!("listeners=PLAINTEXT://127.0.0.1:{plain},LOGIN://127.0.0.1:{tls}")
    };
    let kafka = Kafka::start_with(3, |spare| {
        format!(
            "{},CONTROLLER://127.0.0.1:{}\n{}",
            listeners(spare - 2, spare),
            spare - 1,
            trust.broker_settings()
        )
    });
    kafka.create_topic("events", 3, &[]);
    let _sidecar = frostline.sidecar(&kafka.log_dir(1), "max_lag = '0s'");
    let keys = trust.proxy_keys(secured::login_port(&kafka, 1), &trust.issuer);
    let keys = format!("{BROKER_HOST}{keys}[[topics]]\nmatch = '*'\nbypass_broker_after = '0s'");
    let proxy = frostline.serve(&keys);
    let ana = trust.clients.issue("ana");
    let mut producer = trust.java("Produce", proxy.port, "events", &ana);
    for _ in 0..2 {
        producer.ask("send none 3 300 100");
        kafka.move_leader("events", 1);
    }
    frostline.wait_for_archive("events", &kafka.offsets("events", 3, LATEST));

    let ports = free_ports(2);
    let _fourth = kafka.join(4, &listeners(ports, ports + 1));
    kafka.reassign("events", 0, vec![4.into()]);
    wait_until("the fourth broker to lead", || {
        Client::new(ports).list_offset("events", 0, LATEST).is_ok()
    });
    producer.ask("send none 3 300 100");
    // A new proxy, which has to find each broker by its name alone.
    let fresh = frostline.serve(&keys);
    for node in [4, 3, 2, 1] {
        let mut client =
            trust.servers.connect(&format!("b{node}.kafka.test"), fresh.port, Some(&ana));
        let metadata = Client::new(kafka.port(1)).metadata(None);
        let mut asked =
            ApiVersionsRequest::default().with_cluster_id(metadata.cluster_id).with_node_id(node);
        (asked.client_software_name, asked.client_software_version) = ("t".into(), "1".into());
        assert_eq!(client.call(&asked, 5).error_code, 0);
        let leads = client.try_call(&fetch_request("events", [(0, 200)]), 12).unwrap();
        assert_eq!(leads.responses[0].partitions[0].error_code == 0, node == 4);
        let brokers = client.metadata(None).brokers;
        assert!(brokers.len() == 4 && brokers.iter().all(|it| it.port == i32::from(fresh.port)));
    }
    let read =
        trust.java("Consume", fresh.port, "events", &ana).ask("read read_committed earliest");
    assert_same("the records", &brief(&read), &producer.all());
    assert!(fresh.metric("frostline_bypassed_bytes_total") > 0.0);
    assert_eq!(fresh.metric("frostline_bypass_fallbacks_total"), 0.0);
}

//! Starts what the Helm chart renders from its Strimzi example as processes, against Kafka and MinIO.
//! Only paths and addresses are changed, and the login has only the ACLs of the example's KafkaUser.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use serde::Deserialize;
use serde_json::Value;

use crate::support::clients::{COMMITTED, kcat_read};
use crate::support::frostline::Frostline;
use crate::support::kafka::{Kafka, Release, tool, tools_dir};
use crate::support::logs::batch;
use crate::support::minio::{Minio, http_get};
use crate::support::process::{Process, free_ports, wait_until};
use crate::support::secured::{self, PASSWORD};
use crate::support::wire::EARLIEST;
use crate::support::{assert_same, certificate};

const HELM_DIR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm");

fn documents(yaml: &str) -> Vec<Value> {
    serde_norway::Deserializer::from_str(yaml).map(|it| Value::deserialize(it).unwrap()).collect()
}

fn render(example: &str, settings: &[&str]) -> Vec<Value> {
    let mut helm = Command::new(tools_dir().join("bin/helm"));
    helm.current_dir(HELM_DIR)
        .args(["template", "one", "frostline", "--values"])
        .arg(format!("examples/{example}.yaml"));
    documents(&Process::spawn(helm.args(settings.iter().flat_map(|it| ["--set", it]))).finish())
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// The objects of one release, and the Secrets that it refers to.
struct Installed {
    objects: Vec<Value>,
    secrets: BTreeMap<&'static str, Vec<(String, String)>>,
    frostline: Frostline,
}

impl Installed {
    fn object(&self, kinds: &[&str], name: &str) -> &Value {
        let is_it =
            |it: &&Value| kinds.contains(&text(&it["kind"])) && it["metadata"]["name"] == name;
        self.objects.iter().find(is_it).unwrap_or_else(|| panic!("no {kinds:?} is named {name}"))
    }

    fn pod(&self, role: &str) -> &Value {
        &self.object(&["Deployment", "StatefulSet"], &format!("one-frostline-{role}"))["spec"]["template"]
            ["spec"]
    }

    /// Lays the pod's volumes out under a new directory, and returns its command. With `admin`, it
    /// listens on loopback, and has that port for its probes.
    fn command(&self, role: &str, admin: Option<u16>) -> Command {
        let pod = self.pod(role);
        let container = &pod["containers"][0];
        let root = self.frostline.path(&format!("pod-{:x}", rand::random::<u32>()));
        let localize = |text: &str| {
            let text = ["/etc/frostline", "/var/lib/frostline"]
                .iter()
                .fold(text.to_owned(), |text, dir| {
                    text.replace(dir, &format!("{}{dir}", root.display()))
                });
            let Some(admin) = admin else { return text };
            let text = text.replace(":9644", &format!(":{admin}")).replace("0.0.0.0", "127.0.0.1");
            text.replace(&format!("one-frostline-{role}.default.svc.cluster.local"), "127.0.0.1")
        };
        for mount in list(&container["volumeMounts"]) {
            let dir = PathBuf::from(format!("{}{}", root.display(), text(&mount["mountPath"])));
            std::fs::create_dir_all(&dir).unwrap();
            let Some(volume) = list(&pod["volumes"]).iter().find(|it| it["name"] == mount["name"])
            else {
                continue;
            };
            if let Some(name) = volume["configMap"]["name"].as_str() {
                for (file, contents) in
                    self.object(&["ConfigMap"], name)["data"].as_object().unwrap()
                {
                    std::fs::write(dir.join(file), localize(text(contents))).unwrap();
                }
            } else if let Some(name) = volume["secret"]["secretName"].as_str() {
                self.secrets[name]
                    .iter()
                    .for_each(|(file, contents)| std::fs::write(dir.join(file), contents).unwrap());
            }
        }
        let mut command = Command::new(env!("CARGO_BIN_EXE_frostline"));
        command.env_clear().current_dir(&root);
        for source in list(&container["envFrom"]) {
            command.envs(self.secrets[text(&source["secretRef"]["name"])].clone());
        }
        for variable in list(&container["env"]) {
            command.env(text(&variable["name"]), variable["value"].as_str().unwrap_or_default());
        }
        let mut arguments =
            Vec::from_iter(list(&container["args"]).iter().map(|it| localize(text(it))));
        if admin.is_none() {
            arguments[0] = "check".into();
        }
        command.args(arguments);
        command
    }

    /// Waits until its probes pass.
    fn start(&self, role: &str) -> Process {
        let admin = free_ports(1);
        let mut process = Process::spawn(&mut self.command(role, Some(admin)));
        for probe in ["livenessProbe", "readinessProbe"] {
            let path = text(&self.pod(role)["containers"][0][probe]["httpGet"]["path"]);
            process.wait_while_alive(probe, |_| {
                http_get(admin, path).is_some_and(|it| it.contains(" 200 "))
            });
        }
        process
    }
}

/// Gives `frostline` the ACLs of the example's KafkaUser.
fn apply_kafka_user(kafka: &Kafka) {
    let user = documents(
        &std::fs::read_to_string(format!("{HELM_DIR}/examples/strimzi-users.yaml")).unwrap(),
    )
    .remove(0);
    let admin = format!("--bootstrap-server 127.0.0.1:{}", kafka.port(1));
    let name = text(&user["metadata"]["name"]);
    for acl in list(&user["spec"]["authorization"]["acls"]) {
        let resource = &acl["resource"];
        let operations: String = list(&acl["operations"])
            .iter()
            .map(|it| format!(" --operation {}", text(it)))
            .collect();
        let resource_name =
            resource["name"].as_str().map(|it| format!(" {it}")).unwrap_or_default();
        let pattern = if resource["patternType"] == "prefix" { "prefixed" } else { "literal" };
        tool(
            "AclCommand",
            &format!(
                "{admin} --add --allow-principal User:{name}{operations} --{}{resource_name} --resource-pattern-type {pattern}",
                text(&resource["type"])
            ),
        );
    }
    tool(
        "ConfigCommand",
        &format!("{admin} --alter --user {name} --add-config SCRAM-SHA-512=[password={PASSWORD}]"),
    );
}

#[test]
fn what_the_chart_renders_archives_evicts_and_replays_a_topic() {
    let minio = Minio::start();
    let frostline = Frostline::on(&minio);
    let [cert, key, both] = certificate(frostline.dir.path());
    let kafka = secured::start(Release::Current, 1, |_| {
        format!(
            "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,LOGIN:SASL_SSL\n\
             ssl.keystore.type=PEM\nssl.keystore.location={both}\nsasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512\n\
             listener.name.login.scram-sha-512.sasl.jaas.config=\
             org.apache.kafka.common.security.scram.ScramLoginModule required;"
        )
    });
    apply_kafka_user(&kafka);
    kafka.create_topic("orders", 2, &[("retention.ms", "-1")]);
    secured::allow(&kafka, "reader", &[(secured::TOPIC, "orders", secured::READ)]);
    (0..20).for_each(|nth| kafka.client().produce("orders", nth % 2, batch(0, 100 + nth as usize)));
    let expected = kcat_read(kafka.port(1), "orders", COMMITTED, "-o beginning");

    let listener_port = free_ports(4);
    let proxy_port = listener_port + 1;
    let objects = render(
        "strimzi",
        &[
            &format!("store={}", frostline.store),
            "env.AWS_REGION=us-east-1",
            &format!("cluster.bootstrap={{127.0.0.1:{}}}", secured::login_port(&kafka, 1)),
            &format!("listener.port={listener_port},proxy.port={proxy_port},proxy.brokerIds={{1}}"),
            "config.offload.max_lag=1s,config.topics[0].local_retention=1s,maintain.config.maintain.interval=1s",
        ],
    );
    let file = |name: &str, path: &str| (name.to_owned(), std::fs::read_to_string(path).unwrap());
    let password = vec![("password".to_owned(), PASSWORD.to_owned())];
    let secrets = [
        ("frostline-store", minio.variables()),
        ("my-cluster-cluster-ca-cert", vec![file("ca.crt", &cert)]),
        ("frostline-tls", vec![file("tls.crt", &cert), file("tls.key", &key)]),
        ("frostline", password.clone()),
        ("frostline-analytics", password),
    ];
    let installed = Installed { objects, secrets: secrets.into(), frostline };

    let _offloaders = [(); 2].map(|()| installed.start("offloader"));
    installed.frostline.wait_for_archive("orders", &[10, 10]);
    // A server is stricter on 0.0.0.0 than on loopback, so `check` gets the addresses as rendered.
    for role in ["offloader", "maintain", "proxy", "listener"] {
        let mut check = Process::spawn(&mut installed.command(role, None));
        assert!(check.wait().success(), "{role}: {}", check.stdout());
    }
    let _others = ["maintain", "proxy", "listener"].map(|role| installed.start(role));
    wait_until("eviction", || kafka.offsets("orders", 2, EARLIEST) == [10, 10]);
    for (role, port, user) in
        [("proxy", proxy_port, "reader"), ("listener", listener_port, "analytics")]
    {
        let login = format!(
            "-o beginning -X security.protocol=SASL_SSL -X ssl.ca.location={cert} -X sasl.mechanism=PLAIN \
             -X sasl.username={user} -X sasl.password={PASSWORD}"
        );
        assert_same(role, &kcat_read(port, "orders", COMMITTED, &login), &expected);
    }

    let ports = |all: &Value| {
        Vec::from_iter(list(all).iter().map(|it| it["port"].as_u64().unwrap() as u16))
    };
    let name = "one-frostline-proxy";
    assert_eq!(
        ports(&installed.object(&["Service"], name)["spec"]["ports"]),
        [proxy_port, proxy_port + 2]
    );
    assert_eq!(
        ports(&installed.object(&["NetworkPolicy"], name)["spec"]["ingress"][1]["ports"]),
        [proxy_port, proxy_port + 2]
    );
}

#[test]
fn the_msk_example_is_a_valid_config_and_no_peers_means_no_ingress() {
    let objects =
        render("msk", &["networkPolicy.monitoring=null", "config.offload.parallel_partitions=8"]);
    let of_kind =
        |kind: &'static str| Vec::from_iter(objects.iter().filter(move |it| it["kind"] == kind));
    assert_eq!([of_kind("ConfigMap").len(), of_kind("NetworkPolicy").len()], [2, 2]);
    for config in of_kind("ConfigMap").iter().map(|it| text(&it["data"]["frostline.toml"])) {
        frostline::Config::parse(config).unwrap();
        assert!(config.contains("[cluster.tls]") && config.contains("AWS_MSK_IAM"), "{config}");
    }
    assert!(of_kind("NetworkPolicy").iter().all(|it| list(&it["spec"]["ingress"]).is_empty()));
}

//! A cluster with SASL and ACLs. Tests administer it on each broker's first port, where they are a
//! super user. Everyone else logs in on the spare port.

use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::{CreateAclsRequest, DescribeAclsRequest};

use super::kafka::{Kafka, Release};
use super::process::wait_until;
use super::wire::{Client, text};

pub const PASSWORD: &str = "open-sesame";
pub const PLAIN_MODULE: &str = "org.apache.kafka.common.security.plain.PlainLoginModule required";

// Kafka's codes for resources and operations.
pub const TOPIC: i8 = 2;
pub const GROUP: i8 = 3;
pub const CLUSTER: i8 = 4;
pub const READ: i8 = 3;
pub const DELETE: i8 = 6;
pub const DESCRIBE: i8 = 8;
pub const DESCRIBE_CONFIGS: i8 = 10;

/// The users are `frostline` and `reader`, by PLAIN. `more` overrides broker properties.
pub fn start(release: Release, brokers: usize, more: impl Fn(u16) -> String) -> Kafka {
    let (controller, authorizer) = match release {
        Release::ZooKeeper(_) => (false, "kafka.security.authorizer.AclAuthorizer"),
        _ => (true, "org.apache.kafka.metadata.authorizer.StandardAuthorizer"),
    };
    Kafka::start_release(release, brokers, |spare| {
        let controller = if controller {
            format!(",CONTROLLER://127.0.0.1:{}", spare - 1)
        } else {
            String::new()
        };
        format!(
            "listeners=PLAINTEXT://127.0.0.1:{},LOGIN://127.0.0.1:{spare}{controller}\n\
             listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,LOGIN:SASL_PLAINTEXT\n\
             authorizer.class.name={authorizer}\nsuper.users=User:ANONYMOUS\n\
             early.start.listeners=PLAINTEXT{}\nsasl.enabled.mechanisms=PLAIN\n\
             listener.name.login.plain.sasl.jaas.config={PLAIN_MODULE} \
             user_frostline=\"{PASSWORD}\" user_reader=\"{PASSWORD}\";\n{}",
            spare - 2,
            if controller.is_empty() { "" } else { ",CONTROLLER" },
            more(spare)
        )
    })
}

pub fn login_port(kafka: &Kafka, id: i32) -> u16 {
    kafka.port(id) + 2
}

/// The brokers' login addresses, as a TOML array.
pub fn addresses(kafka: &Kafka) -> String {
    format!(
        "{:?}",
        Vec::from_iter(kafka.ids().map(|id| format!("127.0.0.1:{}", login_port(kafka, id))))
    )
}

pub fn cluster_table(kafka: &Kafka) -> String {
    format!(
        "[cluster]\nbootstrap = {}\nsasl = {{ mechanism = 'PLAIN', username = 'frostline', password = '{PASSWORD}' }}\n",
        addresses(kafka)
    )
}

/// Each grant is a resource type, a resource's name and an operation. Every broker must be running.
pub fn allow(kafka: &Kafka, user: &str, grants: &[(i8, &str, i8)]) {
    let principal = text(&format!("User:{user}"));
    let creations = grants.iter().map(|&(resource_type, name, operation)| {
        let acl =
            AclCreation::default().with_resource_type(resource_type).with_resource_name(text(name));
        acl.with_principal(principal.clone())
            .with_host(text("*"))
            .with_operation(operation)
            .with_permission_type(3)
    });
    let created =
        kafka.client().call(&CreateAclsRequest::default().with_creations(creations.collect()), 2);
    assert!(created.results.iter().all(|result| result.error_code == 0), "{created:?}");
    for (id, &(resource_type, name, operation)) in
        kafka.ids().flat_map(|id| grants.iter().map(move |it| (id, it)))
    {
        let filter = DescribeAclsRequest::default()
            .with_resource_type_filter(resource_type)
            .with_resource_name_filter(Some(text(name)))
            .with_principal_filter(Some(principal.clone()))
            .with_host_filter(None)
            .with_operation(operation)
            .with_permission_type(3);
        wait_until("the ACL to spread", || {
            !Client::new(kafka.port(id)).call(&filter, 2).resources.is_empty()
        });
    }
}

/// What docs/operations.md grants, and no more.
pub fn allow_maintainer(kafka: &Kafka, user: &str, evicted_topic: &str) {
    let grants = [
        (TOPIC, "*", DESCRIBE),
        (TOPIC, "*", DESCRIBE_CONFIGS),
        (GROUP, "*", DESCRIBE),
        (CLUSTER, "kafka-cluster", DESCRIBE),
        (TOPIC, evicted_topic, DELETE),
    ];
    allow(kafka, user, &grants);
}

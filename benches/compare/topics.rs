//! Creates, finds, alters and deletes topics on any one-node server.

use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{
    CreateTopicsRequest, DeleteTopicsRequest, IncrementalAlterConfigsRequest,
};
use uuid::Uuid;

use crate::support::process::{wait_for, wait_until};
use crate::support::wire::{Client, LATEST, text};

const TOPIC_RESOURCE: i8 = 2;

/// The port of the topic's leader, which behind the proxy is another, and the topic's id.
pub fn locate(bootstrap: u16, topic: &str) -> (u16, Uuid) {
    wait_for("the topic", || {
        let metadata = Client::new(bootstrap).metadata(Some(topic));
        let found = metadata.topics.first().filter(|found| found.error_code == 0)?;
        Some((metadata.brokers.first()?.port as u16, found.topic_id))
    })
}

pub fn create(port: u16, name: &str, partitions: i32, configs: &[(&str, &str)]) {
    let configs = configs.iter().map(|(name, value)| {
        CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
    });
    let topic = CreatableTopic::default()
        .with_name(text(name).into())
        .with_num_partitions(partitions)
        .with_replication_factor(1)
        .with_configs(configs.collect());
    let request = CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(60_000);
    let answer = Client::new(port).call(&request, 4).topics.remove(0);
    assert_eq!(answer.error_code, 0, "cannot create {name}: {:?}", answer.error_message);
    wait_for_leaders(port, name, partitions);
}

pub fn wait_for_leaders(port: u16, name: &str, partitions: i32) {
    let mut client = Client::new(port);
    for partition in 0..partitions {
        wait_until("a leader", || client.list_offset(name, partition, LATEST).is_ok());
    }
}

pub fn delete(port: u16, name: &str) {
    let request = DeleteTopicsRequest::default().with_topic_names(vec![text(name).into()]);
    let response = Client::new(port).call(&request.with_timeout_ms(60_000), 5);
    assert_eq!(response.responses[0].error_code, 0, "cannot delete {name}");
}

pub fn set(port: u16, name: &str, key: &str, value: &str) {
    let config = AlterableConfig::default().with_name(text(key)).with_value(Some(text(value)));
    let topic = AlterConfigsResource::default()
        .with_resource_type(TOPIC_RESOURCE)
        .with_resource_name(text(name))
        .with_configs(vec![config]);
    let request = IncrementalAlterConfigsRequest::default().with_resources(vec![topic]);
    let answer = Client::new(port).call(&request, 1).responses.remove(0);
    assert_eq!(answer.error_code, 0, "cannot set {key}: {:?}", answer.error_message);
}

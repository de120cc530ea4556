//! Asks a cluster how far its consumer groups have read.

use std::collections::BTreeSet;

use kafka_protocol::messages::{ListGroupsRequest, OffsetFetchRequest};

use super::{Cluster, Settings};
use crate::error::Result;
use crate::format::{LeaderEpoch, Offset, PartitionIndex, TopicName};
use crate::groups::{Committed, Table};
use crate::wire::check_code;

/// It has no credentials, so this fails on a listener that needs SASL.
pub async fn committed_offsets(settings: &Settings) -> Result<Table> {
    let (cluster, mut table) =
        (Cluster::new(settings.upstream.clone(), settings.network.clone()), Table::new());
    let brokers = cluster.connect(None).await?.0.brokers().await?;
    cluster.learn(brokers.clone());
    for (node, _) in brokers {
        // Each broker lists the groups that it coordinates.
        let (mut upstream, _) = cluster.connect(Some(node)).await?;
        let listed = upstream.ask(&ListGroupsRequest::default(), 3).await?;
        check_code(listed.error_code)?;
        for group in listed.groups {
            let request = OffsetFetchRequest::default()
                .with_group_id(group.group_id.clone())
                .with_topics(None);
            let answer = upstream.ask(&request, 7).await?;
            check_code(answer.error_code)?;
            let names: BTreeSet<TopicName> =
                answer.topics.iter().filter_map(|topic| topic.name.parse().ok()).collect();
            upstream
                .identify(
                    names
                        .into_iter()
                        .filter(|name| !upstream.ids.contains_key(name))
                        .collect::<Vec<_>>(),
                )
                .await?;
            for topic in answer.topics {
                let known =
                    topic.name.parse().ok().and_then(|name| upstream.ids.get_key_value(&name));
                let Some((name, &topic_id)) = known else { continue };
                let each = topic.partitions.iter().filter(|found| found.committed_offset >= 0).map(
                    |found| {
                        let (offset, leader_epoch) = (
                            Offset(found.committed_offset),
                            LeaderEpoch(found.committed_leader_epoch),
                        );
                        let committed =
                            Committed { topic_id, offset, leader_epoch, metadata: String::new() };
                        ((name.clone().into(), PartitionIndex(found.partition_index)), committed)
                    },
                );
                table.entry(group.group_id.to_string()).or_default().extend(each);
            }
        }
    }
    Ok(table)
}

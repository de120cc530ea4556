//! How full a broker's disks are, and with which partitions.

use std::collections::BTreeMap;

use kafka_protocol::messages::DescribeLogDirsRequest;

use super::own_client::check_code;
use super::{Client, NodeId, TopicPartition};
use crate::base::{Result, Space};
use crate::format::PartitionIndex;

pub struct LogDirUsage {
    pub path: String,
    /// `None` before Kafka 3.3.
    pub space: Option<Space>,
    /// The bytes in each replica's files, including those below its log start.
    pub replica_bytes: BTreeMap<TopicPartition, u64>,
}

impl Client {
    /// The log dirs of `node` that are online.
    pub async fn log_dirs(&self, node: NodeId) -> Result<Vec<LogDirUsage>> {
        let request = DescribeLogDirsRequest::default().with_topics(None);
        let response = self.ask(Some(node), &request).await?;
        check_code("DescribeLogDirs", response.error_code)?;
        let online = response.results.iter().filter(|dir| dir.error_code == 0);
        let each = online.map(|dir| {
            let replicas = dir.topics.iter().flat_map(|topic| {
                let current = topic.partitions.iter().filter(|replica| !replica.is_future_key);
                current.filter_map(|replica| {
                    let partition =
                        (topic.name.parse().ok()?, PartitionIndex(replica.partition_index));
                    Some((partition, replica.partition_size.try_into().ok()?))
                })
            });
            let sizes = u64::try_from(dir.total_bytes).ok().zip(dir.usable_bytes.try_into().ok());
            LogDirUsage {
                path: dir.log_dir.to_string(),
                space: sizes.map(|(total, free)| Space { total, free }),
                replica_bytes: replicas.collect(),
            }
        });
        Ok(each.collect())
    }
}

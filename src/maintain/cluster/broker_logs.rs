//! Asks the brokers what each partition's log holds, in a few requests for each broker.

use std::collections::BTreeMap;

use futures::future::join_all;

use super::ClusterMaintainer;
use crate::base::{Error, ErrorKind, Result, Space, Timestamp, TopicName};
use crate::client::{
    BrokerCleanup, ClusterDescription, Leader, NodeId, OffsetQuery, TopicPartition,
};
use crate::format::{Offset, TopicId};

/// A partition whose leader has just changed is asked for again, up to this many times in all.
const ATTEMPTS: u32 = 3;

/// One partition's log, as its leader described it.
#[derive(Clone, Debug)]
pub struct BrokerLog {
    pub topic_id: TopicId,
    pub leader: Leader,
    pub start: Offset,
    pub last_stable: Offset,
    pub high_watermark: Offset,
    /// The first record that is within the age limit of local retention. The start if there is no
    /// such limit, and the high watermark if the broker finds no such record.
    pub recent_from: Offset,
    /// The size of the leader's files, if the login may see it.
    pub bytes: Option<u64>,
    pub cleanup: BrokerCleanup,
}

/// The filesystem of one log dir.
#[derive(Clone, Debug)]
pub struct BrokerDisk {
    pub node: NodeId,
    pub log_dir: String,
    pub space: Space,
}

/// What the brokers hold of the topics that are meant to be archived.
pub struct BrokerLogs {
    pub cluster: ClusterDescription,
    pub logs: BTreeMap<TopicPartition, Result<BrokerLog>>,
    pub disks: Vec<BrokerDisk>,
    /// Failures that belong to no single partition.
    pub problems: Vec<Error>,
}

impl ClusterMaintainer {
    pub(super) async fn broker_logs(&self) -> Result<BrokerLogs> {
        let cluster = self.client.describe(None).await?;
        let mut problems = Vec::new();
        let mut wanted = Vec::new();
        for (name, topic) in cluster.topics.iter().filter(|it| self.settings.topics.chooses(it.0)) {
            match topic {
                Ok(topic) => wanted.extend(topic.partitions.keys().map(|&it| (name.clone(), it))),
                Err(error) => problems.push(error.clone().at(name)),
            }
        }
        let logs = self.ask_leaders(&cluster, wanted).await?;
        let mut found = BrokerLogs { cluster, logs, disks: Vec::new(), problems };
        for failures in 1..ATTEMPTS {
            let may_heal = |log: &Result<_>| {
                log.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable)
            };
            let failed = found.logs.iter().filter(|(_, log)| may_heal(log));
            let failed = Vec::from_iter(failed.map(|(partition, _)| partition.clone()));
            if failed.is_empty() {
                break;
            }
            self.client.back_off(failures).await;
            let again = async {
                let cluster = self.client.describe(Some(&topic_names(&failed))).await?;
                self.ask_leaders(&cluster, failed).await
            };
            // If this fails as a whole, each partition keeps its earlier error.
            found.logs.extend(again.await.unwrap_or_default());
        }
        self.add_sizes(&mut found).await;
        Ok(found)
    }

    async fn ask_leaders(
        &self,
        cluster: &ClusterDescription,
        wanted: Vec<TopicPartition>,
    ) -> Result<BTreeMap<TopicPartition, Result<BrokerLog>>> {
        let configs = self.client.topic_configs(None, &topic_names(&wanted)).await?;
        let blank_log = |partition: &TopicPartition| {
            let leader = cluster.leader(partition);
            let leader = leader.ok_or_else(|| Error::unavailable("it has no leader"))?;
            let topic_id = cluster.topic(&partition.0).and_then(|topic| topic.id);
            Ok(BrokerLog {
                topic_id: topic_id
                    .ok_or_else(|| Error::refused("the brokers give it no topic id"))?,
                leader,
                start: Offset::ZERO,
                last_stable: Offset::ZERO,
                high_watermark: Offset::ZERO,
                recent_from: Offset::ZERO,
                bytes: None,
                cleanup: configs[&partition.0].as_ref().map_err(Error::clone)?.cleanup,
            })
        };
        let mut logs = BTreeMap::new();
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        for partition in wanted {
            match blank_log(&partition) {
                Ok(log) => by_leader.entry(log.leader.node).or_default().push((partition, log)),
                Err(error) => drop(logs.insert(partition, Err(error))),
            }
        }
        let each = by_leader.into_iter().map(|(node, logs)| async move {
            let filled = self.fill_offsets(node, &logs).await;
            let filled = filled.unwrap_or_else(|error| vec![Err(error); logs.len()]);
            logs.into_iter().map(|(partition, _)| partition).zip(filled)
        });
        logs.extend(join_all(each).await.into_iter().flatten());
        Ok(logs)
    }

    /// Returns each of `logs` with its offsets, which all come from one leader epoch.
    async fn fill_offsets(
        &self,
        node: NodeId,
        logs: &[(TopicPartition, BrokerLog)],
    ) -> Result<Vec<Result<BrokerLog>>> {
        let ask_all = async |query| {
            let queries = logs.iter().map(|(partition, log)| (partition, log.leader.epoch, query));
            self.client.list_offsets(node, &Vec::from_iter(queries)).await
        };
        // Each offset only rises, so in this order each is at least the one before.
        let starts = ask_all(OffsetQuery::LogStart).await?;
        let stable_ends = ask_all(OffsetQuery::LastStable).await?;
        let ends = ask_all(OffsetQuery::HighWatermark).await?;
        let now = self.archive.system.now();
        let by_time = logs.iter().filter_map(|(partition, log)| {
            let age = self.settings.policies.of(&partition.0).local_retention.age?;
            Some((partition, log.leader.epoch, OffsetQuery::FirstSince(now - age)))
        });
        let by_time = Vec::from_iter(by_time);
        let recent = self.client.list_offsets(node, &by_time).await?;
        let recent: BTreeMap<_, _> = by_time.iter().map(|query| query.0).zip(recent).collect();

        let offset = |answer: &Result<Option<(Offset, Timestamp)>>| {
            let found =
                answer.clone()?.ok_or_else(|| Error::unavailable("its leader gives no offset"));
            found.map(|(offset, _)| offset)
        };
        let filled = logs.iter().enumerate().map(|(nth, (partition, log))| {
            let start = offset(&starts[nth])?;
            let high_watermark = offset(&ends[nth])?;
            let recent_from = match recent.get(partition).cloned().transpose()? {
                Some(found) => found.map_or(high_watermark, |(offset, _)| offset),
                None => start,
            };
            let last_stable = offset(&stable_ends[nth])?;
            Ok(BrokerLog { start, last_stable, high_watermark, recent_from, ..log.clone() })
        });
        Ok(filled.collect())
    }

    async fn add_sizes(&self, found: &mut BrokerLogs) {
        let brokers = &found.cluster.brokers;
        let answers = join_all(brokers.iter().map(|&node| self.client.log_dirs(node))).await;
        for (&node, log_dirs) in brokers.iter().zip(answers) {
            let log_dirs = log_dirs.unwrap_or_else(|error| {
                found
                    .problems
                    .push(error.at(format_args!("cannot see the disks of broker {node}")));
                Vec::new()
            });
            for log_dir in log_dirs {
                for (partition, bytes) in log_dir.replica_bytes {
                    let log = found.logs.get_mut(&partition).and_then(|log| log.as_mut().ok());
                    if let Some(log) = log.filter(|log| log.leader.node == node) {
                        log.bytes = Some(bytes);
                    }
                }
                let disk = |space| BrokerDisk { node, log_dir: log_dir.path, space };
                found.disks.extend(log_dir.space.map(disk));
            }
        }
    }
}

/// The distinct topics of `partitions`, which are in order.
pub(super) fn topic_names<'a>(
    partitions: impl IntoIterator<Item = &'a TopicPartition>,
) -> Vec<TopicName> {
    let mut names = Vec::from_iter(partitions.into_iter().map(|(name, _)| name.clone()));
    names.dedup();
    names
}

//! Keeps one replica for each partition of the cluster's chosen topics, with its leader and its
//! topic's configs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use super::ClusterContext;
use super::replica::RemoteReplica;
use crate::archive::{MAX_PARTITIONS, PartitionId};
use crate::base::globs::TopicChoice;
use crate::base::{Error, Result, TopicName, lock};
use crate::client::ClusterDescription;
use crate::format::describe_offsets;
use crate::offload::replica::Replica;

pub struct FollowedTopics {
    cluster: Arc<ClusterContext>,
    replicas: Mutex<BTreeMap<PartitionId, Arc<RemoteReplica>>>,
    /// Replicas that have no uploader yet.
    unstarted: Mutex<Vec<Arc<RemoteReplica>>>,
}

impl FollowedTopics {
    pub fn new(cluster: Arc<ClusterContext>) -> Self {
        Self { cluster, replicas: Mutex::default(), unstarted: Mutex::default() }
    }

    pub fn replicas(&self) -> Vec<Arc<RemoteReplica>> {
        lock(&self.replicas).values().filter(|it| !it.is_declined()).cloned().collect()
    }

    /// Takes the new replicas whose leader has answered. A replica's first view decides where a new
    /// archive starts.
    pub fn take_startable(&self) -> Vec<Arc<RemoteReplica>> {
        let mut unstarted = lock(&self.unstarted);
        unstarted.retain(|it| !it.state().is_gone);
        unstarted.extract_if(.., |it| it.has_view()).collect()
    }

    /// Reads the cluster's metadata, and the configs of new topics or, with `all_configs`, of all.
    /// Returns the problems of topics that have no replica to show them.
    pub async fn refresh(&self, all_configs: bool) -> Result<Vec<Error>> {
        let described = self.cluster.client.describe(None).await?;
        let mut problems = self.add_new(&described);
        self.remove_deleted(&described).await?;
        let replicas = self.replicas();
        for replica in &replicas {
            // A replica that has a leader already fails at the next look, with a better reason.
            if let Err(error) = replica.place(&described)
                && replica.state().placement.is_none()
            {
                replica.note_look(Err(error));
            }
        }
        let due = Vec::from_iter(
            replicas.iter().filter(|it| all_configs || it.state().cleanup.is_none()),
        );
        let names: BTreeSet<_> = due.iter().map(|it| it.partition.0.clone()).collect();
        let configs = self.cluster.client.topic_configs(None, &Vec::from_iter(names)).await?;
        for replica in due {
            match &configs[&replica.partition.0] {
                Ok(configs) => replica.update(|state| state.configure(configs.cleanup)),
                Err(error) if replica.has_view() => {
                    problems.push(error.clone().at(&replica.partition.0))
                }
                Err(error) => replica.note_look(Err(error.clone())),
            }
        }
        Ok(problems)
    }

    fn add_new(&self, described: &ClusterDescription) -> Vec<Error> {
        let offload = &self.cluster.offload;
        let mut problems = Vec::new();
        // The uploader of a repartition topic checks whether it has an archive.
        let is_followed =
            |name: &TopicName| offload.settings.topics.choice(name) != TopicChoice::Excluded;
        for (name, topic) in described.topics.iter().filter(|(name, _)| is_followed(name)) {
            let no_id = || {
                Error::refused("the brokers give it no topic id").remedy("archive it with sidecars")
            };
            let found = topic
                .as_ref()
                .map_err(Error::clone)
                .and_then(|it| Ok((it.id.ok_or_else(no_id)?, it)));
            let Ok((topic_id, topic)) = found.map_err(|error| problems.push(error.at(name))) else {
                continue;
            };
            for &index in topic.partitions.keys().filter(|it| (0..MAX_PARTITIONS).contains(&it.0)) {
                let id = PartitionId::new(name.clone(), topic_id, index);
                lock(&self.replicas).entry(id.clone()).or_insert_with(|| {
                    let replica =
                        RemoteReplica::new(self.cluster.clone(), described.id.clone(), id);
                    offload.follow(replica.clone());
                    lock(&self.unstarted).push(replica.clone());
                    replica
                });
            }
        }
        problems
    }

    /// A broker also leaves out a topic that the login may no longer see, which is no deletion.
    async fn remove_deleted(&self, described: &ClusterDescription) -> Result<()> {
        let is_absent = |id: &PartitionId| match described.topics.get(&id.topic) {
            Some(topic) => topic.as_ref().is_ok_and(|it| it.id != Some(id.topic_id)),
            None => true,
        };
        let absent = Vec::from_iter(
            lock(&self.replicas).values().filter(|it| is_absent(&it.shared.id)).cloned(),
        );
        let names: BTreeSet<_> = absent.iter().map(|it| &it.partition.0).collect();
        let hidden = self.cluster.client.hidden_topics(described, names.into_iter()).await?;
        let hidden = BTreeMap::from_iter(hidden);
        for replica in absent.iter().filter(|it| !hidden.contains_key(&it.partition.0)) {
            let id = &replica.shared.id;
            let pending = replica.shared.view().pending_offsets(&replica.manifest());
            if let Some(offsets) = pending.last().filter(|_| !replica.is_declined()) {
                let offsets = describe_offsets(offsets);
                tracing::warn!(partition = %id, "the topic is deleted, and the archive may lack its {offsets}");
            }
            replica.update(|state| state.is_gone = true);
            lock(&self.replicas).remove(id);
            self.cluster.offload.unfollow(&**replica);
        }
        Ok(())
    }
}

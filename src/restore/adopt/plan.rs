//! Matches a log dir's topics with the archive's, and refuses what cannot be adopted. It changes
//! nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};

use super::replica::{self, EmptyReplica};
use super::{Settings, compacted_from};
use crate::archive::cluster_metadata::Topics as SavedTopics;
use crate::archive::{Archive, PARALLEL_TOPIC_READS, PlacedTopic, Topic, Topics};
use crate::base::{Error, OsDisk, Result, TopicName, blocking};
use crate::client::NodeId;
use crate::format::{PartitionIndex, TopicId};
use crate::log::{LogDir, MetadataLog};
use crate::restore::job::{check_broker_is_stopped, check_has_keys};
use crate::restore::sources::Sources;
use crate::shred::KeyStore;

/// One broker's adoption, before anything is written.
pub struct AdoptionPlan {
    pub archive: Archive,
    pub(super) keys: Option<Arc<KeyStore>>,
    pub(super) settings: Settings,
    pub(super) log_dir: LogDir,
    pub cluster_id: String,
    pub node: NodeId,
    /// Every topic of the archive that can be read.
    pub archived: Vec<Topic>,
    /// An error for each of the others.
    pub errors: Vec<Error>,
    /// The topics that the cluster adopts, also those without a replica here.
    pub(super) topics: BTreeMap<TopicName, PlannedTopic>,
    /// Whether `restore --cluster` has recorded where the replicas are.
    pub(super) is_placed: bool,
    /// This broker's replicas that have yet to adopt the archive.
    pub replicas: Vec<EmptyReplica>,
    /// Those that an earlier run has done.
    pub adopted: Vec<EmptyReplica>,
}

pub(super) struct PlannedTopic {
    pub source: Topic,
    /// Its id on the new cluster.
    pub topic_id: TopicId,
    pub partitions: i32,
    pub compacts: bool,
}

impl PlannedTopic {
    pub fn is_fenced(&self) -> bool {
        self.source.is_adopted_by(self.topic_id)
    }

    pub fn indexes(&self) -> impl Iterator<Item = PartitionIndex> + use<> {
        (0..self.partitions).map(PartitionIndex)
    }

    fn check_is_new(&self, archived: &[Topic]) -> Result<()> {
        let is_known = |it: &&Topic| it.name == self.source.name && it.has_id(self.topic_id);
        let error = match archived.iter().find(is_known) {
            None => return Ok(()),
            Some(known) if known.is_adopted_by(self.topic_id) => return Ok(()),
            Some(known) if known.id_on_brokers() != self.topic_id => {
                Error::refused("another cluster has adopted its archive since this one had it")
                    .remedy("give --into a new cluster's log dir")
            }
            Some(_) => Error::refused("a sidecar has archived this very topic, so it is not a new one")
                .remedy(
                    "if this is the old cluster's disk, keep it, and give --into a new broker's log dir. On the new \
                     cluster, stop the sidecars and create the topic again. To refill a replaced disk, leave out --adopt",
                ),
        };
        Err(error.at(&self.source.name))
    }
}

impl AdoptionPlan {
    pub async fn new(
        archive: Archive,
        keys: Option<Arc<KeyStore>>,
        settings: Settings,
    ) -> Result<Self> {
        let log_dir = LogDir::new(Arc::new(OsDisk), settings.log_dir.clone());
        let (cluster_id, node) = blocking(|| identify(&log_dir))?;
        let Topics { found, unreadable } = archive.choose_topics(None).await?;
        let placement = archive.placement(&cluster_id).await?;
        let mut plan = Self {
            archive,
            keys,
            settings,
            log_dir,
            cluster_id,
            node,
            archived: found,
            errors: unreadable.into_iter().map(|(_, error)| error).collect(),
            topics: BTreeMap::new(),
            is_placed: false,
            replicas: Vec::new(),
            adopted: Vec::new(),
        };
        plan.match_topics(placement.unwrap_or_default().topics).await?;
        if plan.topics.is_empty() {
            return Err(Error::refused("it has none of the archive's topics")
                .remedy("start the brokers, and run `frostline restore --cluster ADDR --only topics,acls`")
                .at(plan.log_dir.path.display()));
        }
        blocking(|| plan.find_replicas())?;
        plan.check_partitions().await?;
        Ok(plan)
    }

    async fn match_topics(&mut self, mut placed: BTreeMap<TopicName, PlacedTopic>) -> Result<()> {
        let local = BTreeMap::from_iter(blocking(|| replica::topic_ids(&self.log_dir))?);
        // With other ids, the record is of an earlier cluster that had the same cluster id.
        if placed.iter().any(|(name, it)| local.get(name).is_some_and(|id| *id != it.topic_id)) {
            placed.clear();
        }
        self.is_placed = !placed.is_empty();
        let saved = self.archive.cluster_metadata_at::<SavedTopics>(None).await?;
        let sources = Sources::of(saved.as_ref(), &self.archived, true);
        let mut metadata_log = MetadataLog::new(Arc::new(OsDisk), &self.log_dir.path);
        for source in sources.topics.into_iter().chain(sources.deleted) {
            let name = &source.name;
            let named = || self.archived.iter().filter(|topic| topic.name == *name);
            let (archived, topic_id, partitions, compacts) =
                match (placed.get(name), local.get(name)) {
                    (Some(it), _) => (
                        named().find(|topic| topic.id == it.source),
                        it.topic_id,
                        it.partitions,
                        Some(it.compacts),
                    ),
                    (None, Some(&id)) => {
                        let adopted = named().find(|topic| topic.is_adopted_by(id));
                        let compacts = source.saved.as_ref().and_then(|saved| saved.compacts());
                        (adopted.or(source.archived.as_ref()), id, source.partitions(), compacts)
                    }
                    (None, None) => continue,
                };
            let Some(archived) = archived.cloned() else { continue };
            let compacts = blocking(|| metadata_log.compacts(name))?.or(compacts);
            let mut topic =
                PlannedTopic { source: archived, topic_id, partitions, compacts: false };
            topic.compacts = match compacts {
                Some(compacts) => compacts,
                None => self
                    .history(&topic, PartitionIndex(0))
                    .await?
                    .manifest
                    .broker_cleaning
                    .is_some(),
            };
            topic.check_is_new(&self.archived)?;
            if topic.compacts || self.settings.from_time.is_some() {
                check_has_keys(&topic.source, self.keys.as_ref())?;
            }
            self.topics.insert(name.clone(), topic);
        }
        Ok(())
    }

    fn find_replicas(&mut self) -> Result<()> {
        let mut partitions = self.log_dir.partitions()?;
        partitions.sort();
        for (topic, index) in partitions {
            let Some(planned) = self.topics.get(&topic).filter(|it| index.0 < it.partitions) else {
                continue;
            };
            let replica = EmptyReplica { topic, index };
            if replica.has_adopted(&self.log_dir, planned.topic_id)? {
                self.adopted.push(replica);
            } else {
                replica.check_replaceable(&self.log_dir)?;
                self.replicas.push(replica);
            }
        }
        Ok(())
    }

    /// Checks this broker's partitions, and before the fence those of every broker.
    async fn check_partitions(&self) -> Result<()> {
        let unfenced = self.topics.values().filter(|topic| !topic.is_fenced());
        let unfenced = unfenced.flat_map(|topic| topic.indexes().map(move |index| (topic, index)));
        let local = self.replicas.iter().map(|it| (&self.topics[&it.topic], it.index));
        let all = unfenced.chain(local.filter(|(topic, _)| topic.is_fenced()));
        let checks = Vec::from_iter(all.map(|(topic, index)| self.check_partition(topic, index)));
        futures::stream::iter(checks).buffered(PARALLEL_TOPIC_READS).try_collect().await
    }

    async fn check_partition(&self, topic: &PlannedTopic, index: PartitionIndex) -> Result<()> {
        let history = self.history(topic, index).await?;
        let manifest = &history.manifest;
        if manifest.is_adopted_by(topic.topic_id) && manifest.next_offset > manifest.adopted_at() {
            return Err(Error::refused(
                "this cluster has written to it since it adopted the archive",
            )
            .remedy("start this broker as it is, and it copies the partition from its leader")
            .at(&history.partition.id));
        }
        match topic.compacts {
            true => history.check_complete(&(compacted_from(&history)..manifest.next_offset)),
            false => Ok(()),
        }
    }
}

/// The cluster and the broker that a log dir belongs to. Fails if the broker is running.
fn identify(log_dir: &LogDir) -> Result<(String, NodeId)> {
    check_broker_is_stopped(log_dir)?;
    log_dir.cluster_id()?.zip(log_dir.node_id()?.map(NodeId)).ok_or_else(|| {
        Error::refused("it has no meta.properties that names a cluster and a broker")
            .remedy("give --into one of the log.dirs of a broker that has run")
            .at(log_dir.path.display())
    })
}

//! The topics on the new cluster: which they are, and creating them.

use std::collections::{BTreeMap, BTreeSet};

use super::{ClusterPlan, Context, configs};
use crate::archive::cluster_metadata::SavedConfigs;
use crate::archive::{Partition, PlacedTopic};
use crate::base::{Error, ErrorKind, Result, TopicName};
use crate::client::{BrokerCleanup, ClusterDescription, NewTopic, ProduceLimits, TopicDescription};
use crate::format::{PartitionIndex, TopicId};
use crate::restore::sources::SourceTopic;

/// One topic to restore, as it is or will be on the new cluster.
pub struct TargetTopic {
    pub(super) source: SourceTopic,
    pub name: TopicName,
    /// `None` until it exists.
    pub(super) id: Option<TopicId>,
    /// Present if the restore creates it.
    pub creation: Option<NewTopic>,
    pub(super) cleanup: BrokerCleanup,
    pub(super) limits: ProduceLimits,
    pub notes: Vec<String>,
}

impl TargetTopic {
    /// Its name in the archive.
    pub fn source_name(&self) -> String {
        match &self.source.archived {
            Some(archived) if self.source.saved.is_none() => archived.public_name(),
            _ => self.source.name.to_string(),
        }
    }

    /// Whether it is the archived topic itself, or has adopted the archive.
    pub(super) fn keeps_offsets(&self) -> bool {
        self.id.is_some_and(|id| self.source.has_id(id))
    }
}

fn id_of(name: &TopicName, described: &TopicDescription) -> TopicId {
    described.id.unwrap_or_else(|| TopicId::stand_in(name))
}

impl Context {
    /// `None` if the archive has nothing of this partition.
    pub(super) fn archived_partition(
        &self,
        source: &SourceTopic,
        index: PartitionIndex,
    ) -> Option<Partition> {
        let topic = source.archived.as_ref()?;
        let id =
            topic.partition(index).filter(|_| topic.set_aside.is_none_or(|it| it.index == index));
        id.map(|id| self.archive.partition(id))
    }

    pub(super) async fn plan_topic(
        &self,
        cluster: &ClusterDescription,
        source: SourceTopic,
        name: TopicName,
    ) -> Result<TargetTopic> {
        let Some(described) = cluster.topics.get(&name) else {
            return self.plan_creation(source, name).await;
        };
        let described = described.as_ref().map_err(Error::clone)?;
        if described.partitions.len() < source.partitions() as usize {
            return Err(Error::refused(format_args!(
                "it has {} of the {} partitions that it needs",
                described.partitions.len(),
                source.partitions()
            ))
            .remedy("add partitions, delete it, or use --rename"));
        }
        let mut found = self.client.topic_configs(None, std::slice::from_ref(&name)).await?;
        let found =
            found.remove(&name).ok_or_else(|| Error::internal("its configs are missing"))??;
        Ok(TargetTopic {
            source,
            id: Some(id_of(&name, described)),
            name,
            creation: None,
            cleanup: found.cleanup,
            limits: found.limits,
            notes: Vec::new(),
        })
    }

    async fn plan_creation(&self, source: SourceTopic, name: TopicName) -> Result<TargetTopic> {
        let saved_factor =
            source.saved.as_ref().and_then(|it| it.replication_factor.try_into().ok());
        let mut topic = NewTopic {
            name: name.clone(),
            partitions: source.partitions(),
            replication_factor: self.settings.replication_factor.or(saved_factor),
            configs: BTreeMap::new(),
        };
        let validate = async |topic: &NewTopic, remedy: &str| {
            self.client.validate_topic(topic).await.map_err(|error| match error.kind() {
                ErrorKind::Refused if !error.to_string().contains("Authorization") => {
                    error.remedy(remedy)
                }
                _ => error,
            })
        };
        let plain = validate(&topic, "see --replication-factor and --rename").await?;
        let saved = source.saved.as_ref().and_then(|saved| saved.configs.clone());
        let mut notes =
            Vec::from_iter(saved.is_none().then(|| "none of its configs were saved".to_owned()));
        let saved = match saved {
            Some(saved) => saved,
            None => self.configs_in_archive(&source).await?,
        };
        let (chosen, changes) = configs::choose(
            &saved,
            &plain.configs,
            plain.replication_factor,
            &self.settings.configs,
        );
        notes.extend(changes);
        topic.configs = chosen;
        topic.replication_factor = Some(plain.replication_factor);
        let validated = validate(
            &topic,
            "change the config with --topic-config KEY=VALUE, or drop it with KEY=",
        )
        .await?;
        Ok(TargetTopic {
            source,
            name,
            id: None,
            creation: Some(topic),
            cleanup: validated.cleanup,
            limits: validated.limits,
            notes,
        })
    }

    /// The one config that the archive itself shows.
    async fn configs_in_archive(&self, source: &SourceTopic) -> Result<SavedConfigs> {
        let mut own = BTreeMap::new();
        for partition in source.indexes().filter_map(|index| self.archived_partition(source, index))
        {
            if partition.manifest().await?.broker_cleaning.is_some() {
                own.insert("cleanup.policy".to_owned(), "compact".to_owned());
                break;
            }
        }
        Ok(SavedConfigs { own, inherited: BTreeMap::new() })
    }
}

impl ClusterPlan {
    /// Creates the missing topics, and waits until each partition's leader answers.
    pub async fn create_topics(&mut self) -> Result<()> {
        let client = &self.context.client;
        for creation in self.topics.iter().filter_map(|topic| topic.creation.as_ref()) {
            client
                .persist(|| client.create_topic(creation))
                .await
                .map_err(|it| it.at(&creation.name))?;
        }
        let topics = &self.topics;
        let describe = || async {
            let cluster = client.describe(None).await?;
            for topic in topics.iter().filter(|topic| topic.creation.is_some()) {
                let mut partitions =
                    topic.source.indexes().map(|index| (topic.name.clone(), index));
                if !partitions.all(|partition| cluster.leader(&partition).is_some()) {
                    return Err(Error::unavailable("it has no leader yet").at(&topic.name));
                }
            }
            Ok(cluster)
        };
        self.cluster = client.persist(describe).await?;
        for topic in &mut self.topics {
            topic.id =
                self.cluster.topic(&topic.name).map(|described| id_of(&topic.name, described));
        }
        Ok(())
    }

    /// Records in the bucket where the replicas are, of the topics that could adopt the archive.
    /// Returns whether there are any.
    pub async fn record_placement(&self) -> Result<bool> {
        let mut placed = BTreeMap::new();
        for topic in
            self.topics.iter().filter(|it| it.name == it.source.name && !it.keeps_offsets())
        {
            let archived = topic.source.archived.as_ref().filter(|it| it.set_aside.is_none());
            let Some((archived, described)) = archived.zip(self.cluster.topic(&topic.name)) else {
                continue;
            };
            let mut unadopted = BTreeMap::<_, BTreeSet<_>>::new();
            for (&index, nodes) in &described.replicas {
                for &node in nodes {
                    unadopted.entry(node).or_default().insert(index);
                }
            }
            let placed_topic = PlacedTopic {
                topic_id: id_of(&topic.name, described),
                source: archived.id,
                partitions: described.replicas.len() as i32,
                compacts: topic.cleanup.compacts,
                unadopted,
            };
            placed.insert(topic.name.clone(), placed_topic);
        }
        if placed.is_empty() {
            return Ok(false);
        }
        let is_current = |name: &_, it: &PlacedTopic| {
            self.cluster.topic(name).is_some_and(|described| id_of(name, described) == it.topic_id)
        };
        let edited = self.context.archive.edit_placement(&self.cluster.id, |placement| {
            placement.topics.retain(|name, topic| is_current(name, topic));
            placement.topics.extend(placed.clone());
        });
        edited.await.map(|_| true)
    }
}

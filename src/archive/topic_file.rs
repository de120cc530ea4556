//! `topic.json`: which topic a name stands for now, and which it stood for before.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::manifest::adoption::replaced_cluster;
use super::owner::other_cluster;
use super::{Adoption, Archive, PartitionId, Topic, topic};
use crate::base::{Error, ErrorKind, Result, Timestamp, TopicName};
use crate::format::{Document, FileKind, PartitionIndex, TopicId};
use crate::store::Condition;

/// More than a Kafka cluster holds. Keeps a stray directory name from costing memory.
pub const MAX_PARTITIONS: i32 = 1_000_000;
const ATTEMPTS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicFile {
    pub cluster_id: Option<String>,
    pub current: Incarnation,
    pub previous: Vec<Incarnation>,
}

impl Document for TopicFile {
    const KIND: FileKind = FileKind::TOPIC;

    fn version(&self) -> u32 {
        if self.incarnations().any(|it| it.broker_id.is_some() || it.awaits_subject) {
            2
        } else {
            1
        }
    }
}

/// One of the topics that have had the same name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation {
    pub topic_id: TopicId,
    /// The creation time of the first replica that a sidecar saw.
    pub created_at: Timestamp,
    pub partitions: i32,
    /// Fixed before the first upload, so that a topic's archive is sealed throughout or not at all.
    pub shredding: Option<Shredding>,
    /// No record has had the subject yet. So nothing is uploaded, and `shredding` can still be
    /// corrected. Since version 2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_subject: bool,
    /// The id that it has on the cluster that adopted it, or that an upgrade of the brokers gave a
    /// topic that had none. Since version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub broker_id: Option<TopicId>,
    /// Earlier values of `broker_id`. Since version 2.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_ids: Vec<TopicId>,
    /// Since version 2.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub adoptions: Adoptions,
}

/// A copy of each manifest's adoptions, without which `repair` could not rebuild it.
pub type Adoptions = BTreeMap<PartitionIndex, Vec<Adoption>>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shredding {
    /// As `shred_by` spells it.
    pub by: String,
    /// The id of the key store.
    pub keys: String,
}

/// What a sidecar knows of a topic from one partition's directory.
#[derive(Clone, Debug)]
pub struct TopicRegistration {
    pub partition: PartitionId,
    pub cluster_id: Option<String>,
    pub created_at: Timestamp,
    /// Whether the broker still has the partition. False if only pins remain.
    pub live: bool,
    pub shredding: Option<Shredding>,
    /// Whether `shredding` is known to be right: a record has the subject, or a rule says "none".
    pub shredding_is_sure: bool,
    /// Whether this log continues the current topic, which was archived under a stand-in id.
    pub continues_stand_in: bool,
}

impl Incarnation {
    fn has_id(&self, id: TopicId) -> bool {
        self.topic_id == id || self.broker_id == Some(id) || self.former_ids.contains(&id)
    }

    /// Records `adoptions`, and takes the ids that they name.
    pub fn set_adoptions(&mut self, adoptions: Adoptions) {
        let longest = adoptions.values().max_by_key(|it| it.len());
        for Adoption { topic_id, .. } in longest.into_iter().flatten() {
            if !self.has_id(*topic_id) {
                self.former_ids.extend(self.broker_id.replace(*topic_id));
            }
        }
        self.partitions = adoptions.keys().fold(self.partitions, |most, it| most.max(it.0 + 1));
        self.adoptions = adoptions;
    }

    fn update(&mut self, registration: &TopicRegistration) -> Result<()> {
        if !self.adoptions.is_empty() && self.broker_id != Some(registration.partition.topic_id) {
            return Err(replaced_cluster());
        }
        self.partitions = self.partitions.max(registration.partition.index.0 + 1);
        if self.awaits_subject && registration.shredding_is_sure {
            self.shredding.clone_from(&registration.shredding);
            self.awaits_subject = false;
        }
        if self.awaits_subject && registration.shredding.is_some() {
            return Ok(());
        }
        check_shredding_matches(&self.shredding, &registration.shredding)
    }
}

impl TopicFile {
    pub fn incarnations(&self) -> impl Iterator<Item = &Incarnation> {
        std::iter::once(&self.current).chain(&self.previous)
    }

    /// Whether this file has something that `topics` lack. A topic file is only ever added to.
    pub fn is_ahead_of(&self, topics: &[Topic]) -> bool {
        self.incarnations().any(|ours| {
            topics.iter().find(|it| it.id == ours.topic_id).is_none_or(|theirs| {
                theirs.partitions < ours.partitions.min(MAX_PARTITIONS)
                    || ours.broker_id.is_some_and(|id| !theirs.has_id(id))
                    || (theirs.awaits_subject && !ours.awaits_subject)
            })
        })
    }

    /// Each incarnation as a `Topic`, the current one first.
    pub fn topics(&self, name: &TopicName) -> Vec<Topic> {
        let each = self.incarnations().map(|incarnation| Topic {
            name: name.clone(),
            id: incarnation.topic_id,
            partitions: incarnation.partitions.min(MAX_PARTITIONS),
            current: incarnation.topic_id == self.current.topic_id,
            cluster_id: self.cluster_id.clone(),
            shredding: incarnation.shredding.clone(),
            awaits_subject: incarnation.awaits_subject,
            created_at: incarnation.created_at,
            broker_id: incarnation.broker_id,
            former_ids: incarnation.former_ids.clone(),
            adoptions: Arc::new(incarnation.adoptions.clone()),
            set_aside: None,
        });
        each.collect()
    }
}

/// The file as it should be after `registration`.
fn apply_registration(
    file: Option<TopicFile>,
    registration: &TopicRegistration,
) -> Result<TopicFile> {
    let PartitionId { topic_id, index, .. } = registration.partition;
    if index.0 >= MAX_PARTITIONS {
        return Err(Error::refused(format_args!("partition {index} is beyond the limit")));
    }
    let registered = Incarnation {
        topic_id,
        created_at: registration.created_at,
        partitions: index.0 + 1,
        shredding: registration.shredding.clone(),
        awaits_subject: registration.shredding.is_some() && !registration.shredding_is_sure,
        broker_id: None,
        former_ids: Vec::new(),
        adoptions: Adoptions::new(),
    };
    let Some(mut file) = file else {
        let cluster_id = registration.cluster_id.clone();
        return Ok(TopicFile { cluster_id, current: registered, previous: Vec::new() });
    };
    if let (Some(theirs), Some(ours)) = (&file.cluster_id, &registration.cluster_id)
        && theirs != ours
    {
        return Err(other_cluster(theirs, ours));
    }
    file.cluster_id = file.cluster_id.or_else(|| registration.cluster_id.clone());
    let is_known = file.incarnations().any(|incarnation| incarnation.has_id(topic_id));
    if registration.continues_stand_in && !is_known && file.current.topic_id.is_stand_in() {
        file.current.broker_id.get_or_insert(topic_id);
    }
    if file.current.has_id(topic_id) {
        return file.current.update(registration).map(|()| file);
    }
    let at = match file.previous.iter().position(|incarnation| incarnation.has_id(topic_id)) {
        Some(at) => at,
        None => {
            // A re-created topic may start shredding freely, but needs a rule to stop.
            if registered.shredding.is_none() && !registration.shredding_is_sure {
                check_shredding_matches(&file.current.shredding, &None)?;
            }
            file.previous.push(registered);
            file.previous.len() - 1
        }
    };
    let incarnation = &mut file.previous[at];
    incarnation.update(registration)?;
    // Comparing times keeps a broker that missed the re-creation from making the old topic current.
    if registration.live && incarnation.created_at > file.current.created_at {
        std::mem::swap(incarnation, &mut file.current);
    }
    Ok(file)
}

fn check_shredding_matches(
    recorded: &Option<Shredding>,
    configured: &Option<Shredding>,
) -> Result<()> {
    Err(Error::refused(match (recorded, configured) {
        _ if recorded == configured => return Ok(()),
        (Some(recorded), Some(ours)) if recorded.by == ours.by => format!(
            "the topic is sealed under key store {}, and this one is {}; correct shred.key_store",
            recorded.keys, ours.keys
        ),
        (Some(Shredding { by, .. }), _) => format!(
            "the topic is shredded; give this sidecar shred_by = {by:?} for it, and a [shred] table"
        ),
        (None, _) => "the topic is archived in clear, which no erase could reach; remove its \
                      shred_by, or archive it under a new prefix"
            .to_owned(),
    }))
}

impl Archive {
    /// Records a partition in `topic.json`, and returns the topic that it belongs to.
    pub async fn register(&self, registration: &TopicRegistration) -> Result<Topic> {
        let PartitionId { topic: name, topic_id, .. } = &registration.partition;
        let edit = |file| apply_registration(file, registration).map(Some);
        let file = self.edit_topic_file(name, registration.cluster_id.as_deref(), edit).await?;
        let topics = file.map(|file| file.topics(name)).unwrap_or_default();
        let found = topics.into_iter().find(|topic| topic.has_id(*topic_id));
        found.ok_or_else(|| Error::unavailable("the topic was not recorded"))
    }

    /// Records that the topic `name` now belongs to the cluster `cluster_id`. `adopted` has the id that
    /// the adopted topic is stored under, and its partitions' adoptions.
    pub async fn hand_over_topic(
        &self,
        name: &TopicName,
        cluster_id: &str,
        adopted: Option<(TopicId, &Adoptions)>,
    ) -> Result<()> {
        let edit = |file: Option<TopicFile>| {
            let mut file = file.ok_or_else(|| topic::no_such_topic(name.as_str()))?;
            file.cluster_id = Some(cluster_id.to_owned());
            let Some((id, adoptions)) = adopted else { return Ok(Some(file)) };
            if let Some(earlier) = file.previous.iter_mut().find(|it| it.topic_id == id) {
                std::mem::swap(earlier, &mut file.current);
            }
            file.current.set_adoptions(adoptions.clone());
            Ok(Some(file))
        };
        self.edit_topic_file(name, None, edit).await.map(drop)
    }

    /// Makes the copy of `topic.json` the same as the file.
    pub async fn back_up_topic(&self, name: &TopicName) -> Result<()> {
        self.edit_topic_file(name, None, Ok).await.map(drop)
    }

    /// `creator` is the cluster on whose behalf a file may be created.
    async fn edit_topic_file(
        &self,
        name: &TopicName,
        creator: Option<&str>,
        edit: impl Fn(Option<TopicFile>) -> Result<Option<TopicFile>>,
    ) -> Result<Option<TopicFile>> {
        for _ in 0..ATTEMPTS {
            match self.try_edit(name, creator, &edit).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                other => return other,
            }
        }
        self.try_edit(name, creator, &edit).await
    }

    async fn try_edit(
        &self,
        name: &TopicName,
        creator: Option<&str>,
        edit: impl Fn(Option<TopicFile>) -> Result<Option<TopicFile>>,
    ) -> Result<Option<TopicFile>> {
        let key = topic::key(name);
        // The copy is read first, so that its condition keeps an older file from replacing it.
        let copy = self.examine::<TopicFile>(&topic::copy_key(name)).await?;
        let (before, version) = self.read::<TopicFile>(&key).await?.unzip();
        // A new file in place of a lost one would forget earlier topics, and their shredding.
        if before.is_none() && !self.find_topics(name).await?.is_empty() {
            return Err(Error::new(ErrorKind::Conflict, "another writer created it first"));
        }
        if let Some(cluster_id) = creator.filter(|_| before.is_none())
            && let Some(owner) = self.owner().await?
        {
            owner.check(cluster_id, [])?;
        }
        if let (Some(copy), Some(file)) = (copy.sound(), &before)
            && copy.is_ahead_of(&file.topics(name))
        {
            return Err(self.topic_rolled_back(name));
        }
        let Some(after) = edit(before.clone()).map_err(|error| self.error_at(&key, error))? else {
            return Ok(None);
        };
        if before.as_ref() != Some(&after) {
            self.write(&key, &after, version.map_or(Condition::Absent, Condition::Unchanged))
                .await?;
        }
        if copy.sound() != Some(&after) {
            self.write(&topic::copy_key(name), &after, copy.condition()).await?;
        }
        Ok(Some(after))
    }
}

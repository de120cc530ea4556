//! Topics as readers find them: by name, by id, or all at once.

use std::sync::Arc;

use futures::{FutureExt, StreamExt};

use super::bucket::FORMAT_FILE;
use super::{
    Adoption, Adoptions, Archive, Partition, PartitionId, SetAsideHistory, Shredding, TopicFile,
};
use crate::base::{Error, Result, Timestamp, TopicName};
use crate::format::{PartitionIndex, TopicId};

pub const PARALLEL_TOPIC_READS: usize = 64;
/// The directory for copies of each `topic.json` and manifest. They survive the loss of a topic's
/// own directory.
pub(super) const COPIES: &str = "=topics";

/// One topic's archive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topic {
    pub name: TopicName,
    pub id: TopicId,
    pub partitions: i32,
    /// False once a later topic has taken the name.
    pub current: bool,
    pub cluster_id: Option<String>,
    pub shredding: Option<Shredding>,
    /// Nothing of it is uploaded until a record has the subject that `shredding` names.
    pub awaits_subject: bool,
    /// When the first replica that a sidecar saw was created.
    pub created_at: Timestamp,
    /// The id that brokers know it by, if it was adopted, or first archived without one.
    pub broker_id: Option<TopicId>,
    /// The ids that it had on the brokers between `id` and `broker_id`.
    pub former_ids: Vec<TopicId>,
    pub adoptions: Arc<Adoptions>,
    /// Present if this topic stands for one partition's earlier history. Its other partitions are
    /// empty.
    pub set_aside: Option<SetAsideHistory>,
}

/// The topics that could be read, and the errors of those that could not.
#[derive(Debug, Default)]
pub struct Topics {
    pub found: Vec<Topic>,
    pub unreadable: Vec<(TopicName, Error)>,
}

impl Topic {
    /// The name that clients and commands use: `<topic>` if current, or else `<topic>.<topic id>`.
    pub fn public_name(&self) -> String {
        if self.current { self.name.to_string() } else { format!("{}.{}", self.name, self.id) }
    }

    pub fn id_on_brokers(&self) -> TopicId {
        self.broker_id.unwrap_or(self.id)
    }

    /// Every id that it has had, oldest first.
    pub fn ids(&self) -> impl Iterator<Item = TopicId> {
        std::iter::once(self.id).chain(self.former_ids.iter().copied()).chain(self.broker_id)
    }

    pub fn has_id(&self, id: TopicId) -> bool {
        self.ids().any(|known| known == id)
    }

    pub fn is_adopted_by(&self, id: TopicId) -> bool {
        self.broker_id == Some(id) && !self.adoptions.is_empty()
    }

    pub fn adoptions_of(&self, index: PartitionIndex) -> &[Adoption] {
        self.adoptions.get(&index).map_or(&[], Vec::as_slice)
    }

    /// Splits `<topic>.<topic id>`.
    pub fn split_name(public_name: &str) -> Option<(TopicName, TopicId)> {
        let (name, id) = public_name.rsplit_once('.')?;
        name.parse().ok().zip(id.parse().ok())
    }

    /// Looks up `<topic>`, or else `<topic>.<topic id>` for any topic that has had the name.
    pub async fn by_public_name<F: Future<Output = Result<Vec<Self>>>>(
        public_name: &str,
        topics_named: impl Fn(TopicName) -> F,
    ) -> Result<Option<Self>> {
        if let Ok(name) = public_name.parse()
            && let Some(current) = topics_named(name).await?.into_iter().next()
        {
            return Ok(Some(current));
        }
        let Some((name, id)) = Self::split_name(public_name) else { return Ok(None) };
        Ok(Self::by_id(topics_named(name).await?, id))
    }

    /// The topic with this id, or the earlier history that the id encodes. Does not check that such
    /// a history exists.
    pub fn by_id(topics: Vec<Self>, id: TopicId) -> Option<Self> {
        topics.into_iter().find_map(|topic| match SetAsideHistory::parse(topic.id, id) {
            Some(history) => topic.partition(history.index).map(|_| topic.earlier_history(history)),
            None => (topic.id == id).then_some(topic),
        })
    }

    /// An earlier history of one of this topic's partitions, as a topic of its own.
    pub fn earlier_history(&self, history: SetAsideHistory) -> Self {
        Self {
            id: history.served_id(),
            partitions: history.index.0 + 1,
            current: false,
            broker_id: None,
            former_ids: Vec::new(),
            adoptions: Arc::default(),
            set_aside: Some(history),
            ..self.clone()
        }
    }

    pub fn partition(&self, index: PartitionIndex) -> Option<PartitionId> {
        let id = PartitionId::new(self.name.clone(), self.id, index);
        (0..self.partitions)
            .contains(&index.0)
            .then_some(PartitionId { set_aside: self.set_aside, ..id })
    }

    pub fn partition_ids(&self) -> impl Iterator<Item = PartitionId> {
        (0..self.partitions).filter_map(|index| self.partition(PartitionIndex(index)))
    }

    /// Like `partition_ids`, without the empty partitions that come before an earlier history's
    /// own.
    pub fn archived_ids(&self) -> impl Iterator<Item = PartitionId> {
        self.partition_ids()
            .filter(|id| self.set_aside.is_none_or(|history| history.index == id.index))
    }
}

pub fn no_such_topic(name: &str) -> Error {
    Error::refused(format_args!("the archive has no topic {name}; `frostline ls` lists them"))
}

/// A topic's directory. The legal topic name `frostline.json` would collide with the format file,
/// so it gets a suffix.
pub fn directory(topic: &TopicName) -> String {
    if topic.as_str() == FORMAT_FILE { format!("{topic}=") } else { topic.to_string() }
}

pub fn key(topic: &TopicName) -> String {
    format!("{}/topic.json", directory(topic))
}

pub fn copy_key(topic: &TopicName) -> String {
    format!("{COPIES}/{}/copy.json", directory(topic))
}

/// Runs `work` for each topic, `parallel` at a time, and returns the results in order. One topic's
/// failure never stops the others, so every command that covers all topics goes through this.
pub async fn for_each_topic<T, F: Future<Output = Result<T>>>(
    names: Vec<TopicName>,
    parallel: usize,
    work: impl Fn(TopicName) -> F,
) -> Vec<(TopicName, Result<T>)> {
    let each = names.into_iter().map(|name| work(name.clone()).map(|result| (name, result)));
    futures::stream::iter(each).buffered(parallel).collect().await
}

impl Archive {
    /// The topics that `topic.json` lists. An empty result does not prove that there never were
    /// any: for that, a reader needs `find_topics`.
    pub async fn topics_named(&self, name: &TopicName) -> Result<Vec<Topic>> {
        let Some((file, _)) = self.read::<TopicFile>(&key(name)).await? else {
            return Ok(Vec::new());
        };
        self.seen.note_topic(name);
        Ok(file.topics(name))
    }

    /// Looks up a topic or an earlier history by its public name.
    pub async fn topic(&self, public_name: &str) -> Result<Option<Topic>> {
        let named = |name| async move { self.find_topics(&name).await };
        let found = Topic::by_public_name(public_name, named).await?;
        let Some(id) = found.iter().flat_map(Topic::archived_ids).find(|id| id.set_aside.is_some())
        else {
            return Ok(found);
        };
        let is_listed = !self.partition(id).manifest().await?.offsets().is_empty();
        Ok(found.filter(|_| is_listed))
    }

    /// Finds the archive of a partition that a broker names. It may be stored under an earlier id.
    pub async fn locate(&self, id: PartitionId) -> Result<Partition> {
        let topics = self.find_topics(&id.topic).await?;
        if let Some(topic) = topics.iter().find(|topic| topic.has_id(id.topic_id)) {
            return Ok(Partition::new(self.clone(), id, topic.id));
        }
        let has_no_id = |it: &Topic| it.current && it.id.is_stand_in() && it.broker_id.is_none();
        if topics.iter().any(has_no_id) && id.set_aside.is_none() {
            let error = Error::unavailable("it was archived before the brokers gave it a topic id");
            return Err(error.remedy("a sidecar must first tell whether it is the same topic"));
        }
        Ok(self.partition(id))
    }

    /// The names that have a directory, and those whose directory has vanished.
    pub async fn topic_names(&self) -> Result<Vec<TopicName>> {
        let mut names = self.seen.topics();
        let (mut listing, copies) = tokio::try_join!(self.store.list(""), self.store.list(COPIES))?;
        if listing.objects.iter().all(|object| object.name != FORMAT_FILE) {
            self.exists().await?;
        }
        listing.directories.extend(copies.directories);
        let listed = listing.directories.iter().map(|name| name.trim_end_matches('='));
        names.extend(listed.filter_map(|name| name.parse().ok()));
        Ok(names.into_iter().collect())
    }

    /// The topic with this public name, or else every topic. Fails where there is no archive.
    pub async fn choose_topics(&self, public_name: Option<&str>) -> Result<Topics> {
        self.require().await?;
        let Some(name) = public_name else { return self.topics().await };
        let topic = self.topic(name).await?.ok_or_else(|| no_such_topic(name))?;
        Ok(Topics { found: vec![topic], unreadable: Vec::new() })
    }

    pub async fn choose_partition(
        &self,
        public_name: &str,
        index: PartitionIndex,
    ) -> Result<Partition> {
        let topics = self.choose_topics(Some(public_name)).await?;
        let id = topics.found.iter().flat_map(Topic::archived_ids).find(|id| id.index == index);
        id.map(|id| self.partition(id))
            .ok_or_else(|| Error::refused(format_args!("{public_name} has no partition {index}")))
    }

    pub async fn topics(&self) -> Result<Topics> {
        let read = |name| async move { self.checked_topics(&name).await };
        let mut topics = Topics::default();
        for (name, found) in
            for_each_topic(self.topic_names().await?, PARALLEL_TOPIC_READS, read).await
        {
            match found {
                Ok(found) => topics.found.extend(found),
                Err(error) => topics.unreadable.push((name, error)),
            }
        }
        Ok(topics)
    }
}

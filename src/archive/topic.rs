//! `topic.json`: which topic a name stands for now, and which it stood for before.

use futures::StreamExt;
use serde::{Deserialize, Serialize};

use super::bucket::MARKER;
use super::store::Condition;
use super::{Archive, PartitionId};
use crate::error::{Error, ErrorKind, Result};
use crate::format::{Document, FileKind, PartitionIndex, Timestamp, TopicId, TopicName};

/// More than a Kafka cluster holds. Keeps a stray directory name from costing memory.
const MAX_PARTITIONS: i32 = 1_000_000;
pub const PARALLEL_TOPIC_READS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct TopicFile {
    cluster_id: Option<String>,
    current: Incarnation,
    previous: Vec<Incarnation>,
}

impl Document for TopicFile {
    const KIND: FileKind = FileKind::TOPIC;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Incarnation {
    topic_id: TopicId,
    /// When the first replica that a sidecar saw of it was created.
    created_at: Timestamp,
    partitions: i32,
    /// Fixed by the first sidecar, so that a topic's archive is sealed throughout or not at all.
    shredding: Option<Shredding>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shredding {
    /// As `shred_by` spells it.
    pub by: String,
    /// The id of the key store.
    pub keys: String,
}

/// What a sidecar knows of a topic from one partition's directory.
#[derive(Clone, Debug)]
pub struct Sighting {
    pub partition: PartitionId,
    pub cluster_id: Option<String>,
    pub created_at: Timestamp,
    /// False if only pins remain.
    pub live: bool,
    pub shredding: Option<Shredding>,
}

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
}

impl Topic {
    /// The name that clients and commands know it by.
    pub fn public_name(&self) -> String {
        if self.current { self.name.to_string() } else { format!("{}.{}", self.name, self.id) }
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
        let Some((name, id)) = public_name.rsplit_once('.') else { return Ok(None) };
        let (Ok(name), Ok(id)) = (name.parse(), id.parse::<TopicId>()) else { return Ok(None) };
        Ok(topics_named(name).await?.into_iter().find(|topic| topic.id == id))
    }

    pub fn partition(&self, index: PartitionIndex) -> Option<PartitionId> {
        let id = PartitionId { topic: self.name.clone(), topic_id: self.id, index };
        (0..self.partitions).contains(&index.0).then_some(id)
    }

    pub fn partition_ids(&self) -> impl Iterator<Item = PartitionId> {
        (0..self.partitions).filter_map(|index| self.partition(PartitionIndex(index)))
    }
}

/// The file as it should be after `sighting`.
fn record(file: Option<TopicFile>, sighting: &Sighting) -> Result<TopicFile> {
    let PartitionId { topic_id, index, .. } = sighting.partition;
    if index.0 >= MAX_PARTITIONS {
        return Err(Error::refused(format_args!("partition {index} is beyond the limit")));
    }
    let seen = Incarnation {
        topic_id,
        created_at: sighting.created_at,
        partitions: index.0 + 1,
        shredding: sighting.shredding.clone(),
    };
    let Some(mut file) = file else {
        let cluster_id = sighting.cluster_id.clone();
        return Ok(TopicFile { cluster_id, current: seen, previous: Vec::new() });
    };
    if let (Some(theirs), Some(ours)) = (&file.cluster_id, &sighting.cluster_id)
        && theirs != ours
    {
        return Err(Error::refused(format_args!(
            "it belongs to cluster {theirs}, and this log dir to cluster {ours}; \
             give each cluster its own prefix"
        )));
    }
    // A topic that is created again may take up shredding, but not drop it.
    match std::iter::once(&file.current)
        .chain(&file.previous)
        .find(|known| known.topic_id == topic_id)
    {
        Some(known) => agree(&known.shredding, &seen.shredding)?,
        None if seen.shredding.is_none() => agree(&file.current.shredding, &None)?,
        None => {}
    }
    file.cluster_id = file.cluster_id.or_else(|| sighting.cluster_id.clone());
    if file.current.topic_id == topic_id {
        file.current.partitions = file.current.partitions.max(seen.partitions);
        return Ok(file);
    }
    let at = file.previous.iter().position(|known| known.topic_id == topic_id);
    let at = at.unwrap_or_else(|| {
        file.previous.push(seen.clone());
        file.previous.len() - 1
    });
    let known = &mut file.previous[at];
    known.partitions = known.partitions.max(seen.partitions);
    // The times keep a broker that slept through the re-creation from turning the name back.
    if sighting.live && known.created_at > file.current.created_at {
        std::mem::swap(known, &mut file.current);
    }
    Ok(file)
}

fn agree(recorded: &Option<Shredding>, configured: &Option<Shredding>) -> Result<()> {
    Err(Error::refused(match (recorded, configured) {
        _ if recorded == configured => return Ok(()),
        (Some(recorded), Some(ours)) if recorded.by == ours.by => format!(
            "the topic is sealed under key store {}, and this one is {}; correct shred.key_store",
            recorded.keys, ours.keys
        ),
        (Some(Shredding { by, .. }), _) => {
            format!(
                "the topic is shredded; give this sidecar shred_by = {by:?} for it, and a [shred] table"
            )
        }
        (None, _) => {
            "the topic is archived in clear, which no erase could reach; remove its shred_by, or \
                      archive it under a new prefix"
                .to_owned()
        }
    }))
}

/// A topic's directory. One legal name would collide with the bucket's marker.
pub(super) fn directory(topic: &TopicName) -> String {
    if topic.as_str() == MARKER { format!("{topic}=") } else { topic.to_string() }
}

pub(super) fn key(topic: &TopicName) -> String {
    format!("{}/topic.json", directory(topic))
}

impl Archive {
    pub async fn register(&self, sighting: &Sighting) -> Result<()> {
        let key = key(&sighting.partition.topic);
        let mut losses = 0;
        loop {
            let (before, version) = self.read::<TopicFile>(&key).await?.unzip();
            let after = record(before.clone(), sighting).map_err(|e| self.blame(&key, e))?;
            if before.as_ref() == Some(&after) {
                return Ok(());
            }
            let condition = version.map_or(Condition::Absent, Condition::Unchanged);
            match self.write(&key, &after, condition).await {
                Err(error) if error.kind() == ErrorKind::Conflict && losses < 16 => losses += 1,
                other => return other.map(drop),
            }
        }
    }

    /// What `topic.json` lists. Empty is only the store's word, so a reader needs `find_topics`.
    pub async fn topics_named(&self, name: &TopicName) -> Result<Vec<Topic>> {
        let Some((file, _)) = self.read::<TopicFile>(&key(name)).await? else {
            return Ok(Vec::new());
        };
        self.seen.note_topic(name);
        let topics = std::iter::once(&file.current).chain(&file.previous).map(|known| Topic {
            name: name.clone(),
            id: known.topic_id,
            partitions: known.partitions.min(MAX_PARTITIONS),
            current: known.topic_id == file.current.topic_id,
            cluster_id: file.cluster_id.clone(),
            shredding: known.shredding.clone(),
        });
        Ok(topics.collect())
    }

    pub async fn topic(&self, public_name: &str) -> Result<Option<Topic>> {
        Topic::by_public_name(public_name, |name| async move { self.find_topics(&name).await })
            .await
    }

    /// The names that have a directory, and those whose directory has vanished.
    pub async fn topic_names(&self) -> Result<Vec<TopicName>> {
        let mut names = self.seen.topics();
        let listing = self.store.list("").await?;
        if listing.objects.iter().all(|object| object.name != MARKER) {
            self.exists().await?;
        }
        let listed = listing.directories.iter().map(|name| name.trim_end_matches('='));
        names.extend(listed.filter_map(|name| name.parse().ok()));
        Ok(names.into_iter().collect())
    }

    /// For each name, the topics that have had it or why they cannot be read.
    pub async fn topics_by_name(&self) -> Result<Vec<Result<Vec<Topic>>>> {
        let each = futures::stream::iter(self.topic_names().await?)
            .map(|name| async move { self.find_topics(&name).await });
        Ok(each.buffered(PARALLEL_TOPIC_READS).collect().await)
    }

    pub async fn topics(&self) -> Result<Vec<Topic>> {
        let all: Result<Vec<_>> = self.topics_by_name().await?.into_iter().collect();
        Ok(all?.concat())
    }
}

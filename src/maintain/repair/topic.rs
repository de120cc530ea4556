//! Rebuilds `topic.json` from its copy, or from the directories beside it.

use std::sync::Arc;

use super::{Repair, RepairStep};
use crate::archive::{
    Adoptions, ChunkRecovery, Incarnation, MAX_PARTITIONS, ObjectState, PartitionId, REQUEST_LEN,
    Recovered, Shredding, TopicFile, topic,
};
use crate::base::{Error, Result, Timestamp, TopicName, blocking};
use crate::format::{PartitionIndex, SegmentFormat, TopicId, batches};
use crate::shred;

/// What the config says of a topic's shredding.
#[derive(Clone, Debug)]
pub enum ConfiguredShredding {
    /// The config does not say, or lacks the keys that shredding needs.
    Unspecified,
    /// The config says that the topic is not shredded.
    Clear,
    Sealed(Shredding),
}

/// What one topic id's directory shows.
struct TopicEvidence {
    incarnation: Incarnation,
    last_written: Timestamp,
    /// Whether the records are sealed, according to a manifest. `None` if no manifest says.
    sealed: Option<bool>,
    /// Whether the records have the shape of sealed ones. Unsealed records can have that shape too.
    looks_sealed: bool,
}

impl TopicEvidence {
    fn shredding(&self, configured: &ConfiguredShredding) -> Result<Option<Shredding>> {
        match (self.sealed.unwrap_or(self.looks_sealed), configured) {
            (false, _) => Ok(None),
            (true, ConfiguredShredding::Sealed(shredding)) => Ok(Some(shredding.clone())),
            (true, ConfiguredShredding::Clear) if self.sealed.is_none() => Ok(None),
            (true, _) => Err(Error::refused(
                "its records look shredded, and nothing tells how any more",
            )
            .remedy(
                "give --config with its [shred] table and its shred_by, which may be \"none\"",
            )),
        }
    }
}

impl Repair {
    /// Repairs the `topic.json` of `name` and its copy. `configured` is awaited only if a topic id
    /// must be rebuilt from its directory.
    pub async fn topic_file(
        &self,
        name: &TopicName,
        configured: impl Future<Output = Result<ConfiguredShredding>>,
    ) -> Result<Vec<RepairStep>> {
        let archive = &self.archive;
        let copy = archive.examine::<TopicFile>(&topic::copy_key(name)).await?;
        let stored = archive.examine::<TopicFile>(&topic::key(name)).await?;
        let topics = stored.sound().map(|file| file.topics(name)).unwrap_or_default();
        let newer_copy = copy.sound().filter(|copy| copy.is_ahead_of(&topics));
        let mut steps = Vec::from_iter(newer_copy.map(|_| RepairStep::TopicFileFromCopy));
        let mut file = newer_copy.or(stored.sound()).cloned();

        let unlisted = self.unlisted_ids(name, file.as_ref()).await?;
        if !unlisted.is_empty() {
            let configured = configured.await?;
            let last_written = match &file {
                Some(file) => {
                    self.inspect_directory(name, file.current.topic_id).await?.last_written
                }
                None => Timestamp::NONE,
            };
            for (nth, evidence) in unlisted.iter().enumerate() {
                let shredding = evidence.shredding(&configured)?;
                let mut incarnation = Incarnation { shredding, ..evidence.incarnation.clone() };
                let Some(file) = &mut file else {
                    let previous = Vec::new();
                    file = Some(TopicFile { cluster_id: None, current: incarnation, previous });
                    continue;
                };
                // The topic id that was written last becomes the current incarnation.
                if nth == 0 && last_written <= evidence.last_written {
                    std::mem::swap(&mut incarnation, &mut file.current);
                }
                file.previous.push(incarnation);
            }
            let shredded = file.as_ref().is_some_and(|file| file.current.shredding.is_some());
            steps.push(RepairStep::TopicFileFromDirectories {
                topics: unlisted.len() as u64,
                shredded,
            });
        }
        match file {
            Some(file) if !steps.is_empty() => {
                archive.write(&topic::key(name), &file, stored.condition()).await?;
            }
            None if !matches!((&stored, &copy), (ObjectState::Absent, ObjectState::Absent)) => {
                let error = Error::damaged("it is damaged, and the topic has no records to go by");
                let url = archive.store.url_of(&topic::key(name));
                return Err(error
                    .at(url)
                    .remedy(format_args!("delete it and {}", topic::copy_key(name))));
            }
            _ => {}
        }
        if stored.sound().is_some() && copy.sound().is_none() {
            steps.push(RepairStep::Copies(1));
        }
        archive.back_up_topic(name).await.map(|()| steps)
    }

    /// The topic ids that have records and are not in `file`, most recently written first.
    async fn unlisted_ids(
        &self,
        name: &TopicName,
        file: Option<&TopicFile>,
    ) -> Result<Vec<TopicEvidence>> {
        let mut found = Vec::new();
        for id in self
            .archive
            .unlisted_topic_ids(name, &file.map(|it| it.topics(name)).unwrap_or_default())
            .await?
        {
            found.push(self.inspect_directory(name, id).await?);
        }
        found.sort_by_key(|evidence| std::cmp::Reverse(evidence.last_written));
        Ok(found)
    }

    /// Judges by the first batches of a segment's object. `None` if they do not show it.
    async fn looks_sealed(&self, key: &str) -> Result<Option<bool>> {
        let judge =
            |bytes| batches(bytes).map_while(Result::ok).find_map(|it| shred::looks_sealed(&it));
        let head = self.archive.store.get_range(key, 0..REQUEST_LEN).await?;
        if SegmentFormat::of_name(key) == Some(SegmentFormat::One) {
            return Ok(judge(head));
        }
        let mut chunks = ChunkRecovery::new(Arc::new(head), self.archive.keys_for(key).await?);
        while let Some(found) = blocking(|| chunks.next())? {
            if let Recovered::Chunk(_, bytes) = found
                && let Some(verdict) = judge(bytes)
            {
                return Ok(Some(verdict));
            }
        }
        Ok(None)
    }

    async fn inspect_directory(
        &self,
        name: &TopicName,
        topic_id: TopicId,
    ) -> Result<TopicEvidence> {
        let directory = format!("{}/{topic_id}", topic::directory(name));
        let listed = self.archive.store.list(&directory).await?.directories;
        let indexes = listed.iter().filter_map(|index| index.parse::<i32>().ok());
        let mut write_times = Vec::new();
        let mut sealed = None;
        let mut looks_sealed = None;
        let mut partitions = 0;
        let mut adoptions = Adoptions::new();
        for index in indexes.filter(|index| (0..MAX_PARTITIONS).contains(index)) {
            partitions = partitions.max(index + 1);
            let id = PartitionId::new(name.clone(), topic_id, PartitionIndex(index));
            let partition = self.archive.partition(id);
            let objects = partition.objects().await?;
            for name in objects.0.keys() {
                let Some((format, object)) = objects.segment(name) else { continue };
                write_times.push(object.modified);
                if looks_sealed.is_none() {
                    looks_sealed =
                        self.looks_sealed(&partition.key(name, format.extension())).await?;
                }
            }
            for found in [partition.examine_manifest().await?, partition.examine_copy().await?] {
                let Some(manifest) = found.sound() else { continue };
                if !manifest.adoptions.is_empty() {
                    adoptions.entry(partition.id.index).or_insert(manifest.adoptions.clone());
                }
                if sealed.is_none() {
                    let last = partition.segment_at(&manifest.entries, manifest.next_offset + -1);
                    sealed = last.await.ok().flatten().map(|segment| segment.sealed);
                }
            }
        }
        let mut incarnation = Incarnation {
            topic_id,
            // Dated by its oldest segment, so any topic that a broker creates later takes over the
            // name.
            created_at: write_times
                .iter()
                .min()
                .copied()
                .filter(|_| !topic_id.is_stand_in())
                .unwrap_or_default(),
            partitions,
            shredding: None,
            awaits_subject: false,
            broker_id: None,
            former_ids: Vec::new(),
            adoptions: Adoptions::new(),
        };
        incarnation.set_adoptions(adoptions);
        Ok(TopicEvidence {
            incarnation,
            last_written: write_times.into_iter().max().unwrap_or_default(),
            sealed,
            // With no record to judge by, assume sealed: a shredded topic must not be rebuilt as
            // unshredded.
            looks_sealed: looks_sealed.unwrap_or(true),
        })
    }
}

//! Rebuilds `topic.json` from its copy, or from the directories beside it.

use super::{Repair, RepairStep};
use crate::archive::{
    Incarnation, MAX_PARTITIONS, ObjectState, PartitionId, REQUEST_LEN, Shredding, TopicFile,
    decode_without_index, topic,
};
use crate::base::{Error, Position, Result, Timestamp, TopicName};
use crate::format::{PartitionIndex, TopicId, batches};
use crate::shred;
use std::sync::Arc;

/// What the config says of a topic's shredding.
#[derive(Clone, Debug)]
pub enum Configured {
    Unsaid,
    Clear,
    Sealed(Shredding),
}

/// What one topic id's directory shows.
struct Traces {
    incarnation: Incarnation,
    last_written: Timestamp,
    /// Whether its records are sealed, if a manifest tells.
    sealed: Option<bool>,
    /// The same by their shape, which records in clear can have too.
    looks_sealed: bool,
}

impl Traces {
    fn shredding(&self, configured: &Configured) -> Result<Option<Shredding>> {
        match (self.sealed.unwrap_or(self.looks_sealed), configured) {
            (false, _) => Ok(None),
            (true, Configured::Sealed(shredding)) => Ok(Some(shredding.clone())),
            (true, Configured::Clear) if self.sealed.is_none() => Ok(None),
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
    /// `configured` is used only without a copy.
    pub async fn topic_file(
        &self,
        name: &TopicName,
        configured: impl Future<Output = Result<Configured>>,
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
                Some(file) => self.traces(name, file.current.topic_id).await?.last_written,
                None => Timestamp::NONE,
            };
            for (nth, traces) in unlisted.iter().enumerate() {
                let shredding = traces.shredding(&configured)?;
                let mut incarnation = Incarnation { shredding, ..traces.incarnation.clone() };
                let Some(file) = &mut file else {
                    let previous = Vec::new();
                    file = Some(TopicFile { cluster_id: None, current: incarnation, previous });
                    continue;
                };
                if nth == 0 && last_written <= traces.last_written {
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
                let place = archive.store.url_of(&topic::key(name));
                return Err(error
                    .at(place)
                    .remedy(format_args!("delete it and {}", topic::copy_key(name))));
            }
            _ => {}
        }
        if stored.sound().is_some() && copy.sound().is_none() {
            steps.push(RepairStep::Copies(1));
        }
        archive.back_up_topic(name).await.map(|()| steps)
    }

    /// The topic ids that have records and are not in `file`, the one written last first.
    async fn unlisted_ids(
        &self,
        name: &TopicName,
        file: Option<&TopicFile>,
    ) -> Result<Vec<Traces>> {
        let mut found = Vec::new();
        for id in self
            .archive
            .unlisted_topic_ids(name, &file.map(|it| it.topics(name)).unwrap_or_default())
            .await?
        {
            found.push(self.traces(name, id).await?);
        }
        found.sort_by_key(|traces| std::cmp::Reverse(traces.last_written));
        Ok(found)
    }

    async fn traces(&self, name: &TopicName, topic_id: TopicId) -> Result<Traces> {
        let directory = format!("{}/{topic_id}", topic::directory(name));
        let listed = self.archive.store.list(&directory).await?.directories;
        let indexes = listed.iter().filter_map(|index| index.parse::<i32>().ok());
        let mut times = Vec::new();
        let mut sealed = None;
        let mut looks_sealed = None;
        let mut partitions = 0;
        for index in indexes.filter(|index| (0..MAX_PARTITIONS).contains(index)) {
            partitions = partitions.max(index + 1);
            let id = PartitionId::new(name.clone(), topic_id, PartitionIndex(index));
            let partition = self.archive.partition(id);
            let objects = partition.objects().await?;
            times.extend(objects.0.values().filter_map(|it| Some(it.get("log")?.modified)));
            let logs = objects.0.keys().filter(|name| objects.get(name, "log").is_some());
            for key in Vec::from_iter(logs.map(|name| partition.key(name, "log"))) {
                if looks_sealed.is_none() {
                    let head = self.archive.store.get_range(&key, 0..REQUEST_LEN).await?;
                    let head = decode_without_index(Arc::new(head))
                        .read_at(Position(0), REQUEST_LEN as usize);
                    looks_sealed = batches(head.map_err(Error::damaged)?)
                        .map_while(Result::ok)
                        .find_map(|it| shred::looks_sealed(&it));
                }
            }
            for key in [partition.manifest_key(), partition.copy_key()] {
                if sealed.is_none()
                    && let Some(manifest) = partition.examine(&key).await?.sound()
                {
                    let last = partition.segment_at(&manifest.entries, manifest.next_offset + -1);
                    sealed = last.await.ok().flatten().map(|segment| segment.sealed);
                }
            }
        }
        let incarnation = Incarnation {
            topic_id,
            // Any topic that a broker creates from now on takes the name.
            created_at: times
                .iter()
                .min()
                .copied()
                .filter(|_| !topic_id.is_stand_in())
                .unwrap_or_default(),
            partitions,
            shredding: None,
            awaits_subject: false,
            broker_id: None,
        };
        Ok(Traces {
            incarnation,
            last_written: times.into_iter().max().unwrap_or_default(),
            sealed,
            // With no record to go by, it must not be taken for a topic in clear.
            looks_sealed: looks_sealed.unwrap_or(true),
        })
    }
}

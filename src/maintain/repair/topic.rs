//! Rebuilds `topic.json` from its copy, or from the directories beside it.

use super::{Repair, Step};
use crate::archive::{
    Found, Incarnation, MAX_PARTITIONS, PartitionId, Shredding, TopicFile, topic,
};
use crate::error::{Error, Result};
use crate::format::{PartitionIndex, Timestamp, TopicId, TopicName};

/// What one topic id's directory shows.
struct Traces {
    incarnation: Incarnation,
    last_written: Timestamp,
    /// Whether its records are sealed, if a manifest tells.
    sealed: Option<bool>,
}

impl Repair {
    /// `configured` is the shredding that the config asks for, which is used only without a copy.
    pub async fn topic_file(
        &self,
        name: &TopicName,
        configured: impl Future<Output = Result<Option<Shredding>>>,
    ) -> Result<Vec<Step>> {
        let archive = &self.archive;
        let copy = archive.examine::<TopicFile>(&topic::copy_key(name)).await?;
        let stored = archive.examine::<TopicFile>(&topic::key(name)).await?;
        let mut file = stored.sound().or(copy.sound()).cloned();
        let mut steps = Vec::new();
        steps.extend(
            (stored.sound().is_none() && file.is_some()).then_some(Step::TopicFileFromCopy),
        );

        let unlisted = self.unlisted_ids(name, file.as_ref()).await?;
        if !unlisted.is_empty() {
            let configured = configured.await?;
            let topics = unlisted.len() as u64;
            for Traces { mut incarnation, sealed, .. } in unlisted {
                if sealed == Some(true) && configured.is_none() {
                    let error = Error::refused("it is shredded, and nothing tells how any more");
                    return Err(
                        error.remedy("give --config with its [shred] table and its shred_by")
                    );
                }
                incarnation.shredding = configured.clone().filter(|_| sealed != Some(false));
                match &mut file {
                    Some(file) => file.previous.push(incarnation),
                    None => {
                        let previous = Vec::new();
                        file = Some(TopicFile { cluster_id: None, current: incarnation, previous });
                    }
                }
            }
            let shredded = file.as_ref().is_some_and(|file| file.current.shredding.is_some());
            steps.push(Step::TopicFileFromDirectories { topics, shredded });
        }
        match file {
            Some(file) if !steps.is_empty() => {
                archive.write(&topic::key(name), &file, stored.condition()).await?;
            }
            None if !matches!((&stored, &copy), (Found::Absent, Found::Absent)) => {
                let error = Error::damaged("it is damaged, and the topic has no records to go by");
                let place = archive.store.url_of(&topic::key(name));
                return Err(error
                    .at(place)
                    .remedy(format_args!("delete it and {}", topic::copy_key(name))));
            }
            _ => {}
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
        let mut partitions = 0;
        for index in indexes.filter(|index| (0..MAX_PARTITIONS).contains(index)) {
            partitions = partitions.max(index + 1);
            let id = PartitionId::new(name.clone(), topic_id, PartitionIndex(index));
            let partition = self.archive.partition(id);
            let objects = partition.objects().await?;
            times.extend(objects.0.values().filter_map(|it| Some(it.get("log")?.modified)));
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
        })
    }
}

//! Works out which topics the lost cluster had, from its saved metadata and the archive. No I/O.

use std::collections::BTreeMap;

use crate::archive::Topic;
use crate::archive::cluster_metadata::{Saved, SavedTopic, Topics};
use crate::base::TopicName;
use crate::format::{PartitionIndex, TopicId};

/// Kafka makes these itself, and their records refer to the old cluster's ids.
const KAFKAS_OWN: [&str; 4] =
    ["__consumer_offsets", "__transaction_state", "__share_group_state", "__remote_log_metadata"];

/// One topic to restore. At least one of its two parts is known.
#[derive(Clone, Debug)]
pub struct SourceTopic {
    pub name: TopicName,
    pub archived: Option<Topic>,
    pub saved: Option<SavedTopic>,
}

#[derive(Debug, Default)]
pub struct Sources {
    pub topics: Vec<SourceTopic>,
    /// Archived topics that the cluster no longer had when its metadata was saved.
    pub deleted: Vec<SourceTopic>,
}

impl SourceTopic {
    pub fn partitions(&self) -> i32 {
        let saved = self.saved.as_ref().map(|it| i32::try_from(it.partitions).unwrap_or(i32::MAX));
        saved.max(self.archived.as_ref().map(|it| it.partitions)).unwrap_or(1)
    }

    pub fn indexes(&self) -> impl Iterator<Item = PartitionIndex> + use<> {
        (0..self.partitions()).map(PartitionIndex)
    }

    pub fn has_id(&self, id: TopicId) -> bool {
        self.archived.as_ref().is_some_and(|topic| topic.has_id(id))
            || self.saved.as_ref().is_some_and(|saved| saved_id(&self.name, saved) == id)
    }
}

fn saved_id(name: &TopicName, saved: &SavedTopic) -> TopicId {
    saved.topic_id.unwrap_or_else(|| TopicId::stand_in(name))
}

impl Sources {
    /// With `is_newest`, a topic that was created after the metadata was saved counts too.
    pub fn of(saved: Option<&Saved<Topics>>, archived: &[Topic], is_newest: bool) -> Self {
        let is_unsaved_yet = |topic: &Topic| {
            saved.is_none_or(|saved| is_newest && topic.created_at > saved.saved_at)
        };
        let mut by_name = BTreeMap::<&TopicName, (Option<&SavedTopic>, Vec<&Topic>)>::new();
        for (name, topic) in saved.iter().flat_map(|saved| &saved.contents) {
            by_name.entry(name).or_default().0 = Some(topic);
        }
        archived.iter().for_each(|topic| by_name.entry(&topic.name).or_default().1.push(topic));
        by_name.retain(|name, _| !KAFKAS_OWN.contains(&name.as_str()));

        let mut sources = Self::default();
        for (name, (saved, incarnations)) in by_name {
            let current = incarnations.iter().find(|topic| topic.current);
            let same = saved
                .and_then(|it| incarnations.iter().find(|topic| topic.has_id(saved_id(name, it))));
            let newer = current.filter(|topic| is_unsaved_yet(topic));
            let (list, archived) = match saved.is_some() || newer.is_some() {
                true => (&mut sources.topics, newer.or(same)),
                false => (&mut sources.deleted, current),
            };
            let archived = archived.copied().cloned();
            list.push(SourceTopic { name: name.clone(), archived, saved: saved.cloned() });
        }
        sources
    }
}

//! Which cluster an archive belongs to.
//!
//! Each `topic.json` names its cluster. After an adoption, `=cluster/owner.json` also does, so that
//! the old cluster can neither add a topic nor save its metadata.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Archive;
use super::manifest::adoption::replaced_cluster;
use crate::base::{Error, Result, Timestamp};
use crate::format::{Document, FileKind, TopicId};

const KEY: &str = "=cluster/owner.json";

/// The cluster that adopted the archive last.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub cluster_id: String,
    /// The ids of its adopted topics.
    pub topic_ids: BTreeSet<TopicId>,
    /// The ids that those topics had before. Two clusters can have one cluster id, and these still
    /// tell them apart.
    pub former_topic_ids: BTreeSet<TopicId>,
    /// The old cluster's metadata is what was saved up to this time.
    pub metadata_at: Option<Timestamp>,
}

impl Document for Owner {
    const KIND: FileKind = FileKind::OWNER;
}

impl Owner {
    /// Fails unless a cluster with this id and these topics is the owner.
    pub fn check(&self, cluster_id: &str, topics: impl IntoIterator<Item = TopicId>) -> Result<()> {
        if topics.into_iter().any(|id| self.former_topic_ids.contains(&id)) {
            return Err(replaced_cluster());
        }
        match self.cluster_id == cluster_id {
            true => Ok(()),
            false => Err(other_cluster(&self.cluster_id, cluster_id)),
        }
    }

    /// Whether a cluster with these topics has adopted the archive, or begun to.
    pub fn has_any_of(&self, topics: impl IntoIterator<Item = TopicId>) -> bool {
        topics.into_iter().any(|id| self.topic_ids.contains(&id))
    }

    /// The record that takes the place of `earlier`, when this cluster adopts some topics.
    fn following(mut self, earlier: Option<Self>) -> Result<Self> {
        let Some(earlier) = earlier else { return Ok(self) };
        if !earlier.former_topic_ids.is_disjoint(&self.topic_ids) {
            return Err(replaced_cluster());
        }
        if earlier.has_any_of(self.topic_ids.iter().copied()) {
            self.metadata_at = earlier.metadata_at;
            self.topic_ids.extend(earlier.topic_ids.difference(&self.former_topic_ids));
        } else if earlier.cluster_id != self.cluster_id {
            self.former_topic_ids.extend(earlier.topic_ids);
        }
        self.former_topic_ids.extend(earlier.former_topic_ids);
        Ok(self)
    }
}

pub fn other_cluster(archived: &str, found: &str) -> Error {
    Error::refused(format_args!(
        "the archive belongs to cluster {archived:?}, and these brokers are cluster {found:?}, \
         which has not adopted it, or was fenced when the other did"
    ))
    .remedy(
        "give each cluster its own prefix, or, if this one is new and replaces the other, see \
         `frostline restore --adopt`",
    )
}

impl Archive {
    /// `None` if the archive was never adopted. A damaged record counts as none: each manifest and
    /// `topic.json` has its own fence.
    pub async fn owner(&self) -> Result<Option<Owner>> {
        Ok(self.examine::<Owner>(KEY).await?.sound().cloned())
    }

    /// Makes `owner` the owner, or adds its topics if it is already. Fails if it has been replaced.
    pub async fn set_owner(&self, owner: &Owner) -> Result<()> {
        self.update(KEY, |earlier| owner.clone().following(earlier)).await.map(drop)
    }

    /// Fails with `Refused` if the archive's history is not that of this cluster. It takes a few
    /// requests, however many topics there are.
    pub async fn check_adopted(&self, cluster_id: &str) -> Result<()> {
        if let Some(owner) = self.owner().await? {
            owner.check(cluster_id, [])?;
        } else if let Some(name) = self.topic_names().await?.first()
            && let Some(topic) = self.topics_named(name).await?.first()
            && let Some(other) = topic.cluster_id.as_ref().filter(|id| *id != cluster_id)
        {
            return Err(other_cluster(other, cluster_id));
        }
        let placement = self.placement(cluster_id).await?.unwrap_or_default();
        let Some((name, placed)) = placement.topics.iter().find(|(_, it)| !it.unadopted.is_empty())
        else {
            return Ok(());
        };
        if self.topics_named(name).await?.iter().any(|topic| topic.has_id(placed.topic_id)) {
            return Ok(());
        }
        Err(Error::refused(format_args!(
            "`restore` has created {name} on this cluster, which has not adopted its archive"
        ))
        .remedy("stop the brokers, and run `frostline restore --adopt` on each"))
    }
}

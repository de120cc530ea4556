//! A deleted topic's archive stays, and the topic's `retention.ms` still applies to it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Embedded;
use crate::archive::{PartitionId, Segment};
use crate::base::{Error, Result, Timestamp, TopicName, blocking, lock};
use crate::cleanup::Retention;
use crate::format::{Offset, PartitionIndex, TopicId};
use crate::maintain::trim;

/// A deleted topic whose archive has not fully expired yet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpiringTopic {
    pub name: TopicName,
    pub id: TopicId,
    /// Each partition's end offset.
    pub ends: Vec<Offset>,
    pub retention: Duration,
    pub deleted_at: Timestamp,
}

impl Embedded {
    /// Trims the deleted topics' archives, and returns an error for each topic that fails.
    pub(super) async fn expire_deleted(&self) -> Vec<Error> {
        let mut errors = Vec::new();
        for topic in blocking(|| lock(&self.registry).expiring.clone()) {
            errors.extend(self.expire(&topic).await.err().map(|it| it.at(&topic.name)));
        }
        errors
    }

    async fn expire(&self, topic: &ExpiringTopic) -> Result<()> {
        let now = self.archive.system.now();
        let all_expired = now.since(topic.deleted_at) > topic.retention;
        let retention = Retention { age: Some(topic.retention), bytes: None };
        for (index, &end) in (0..).map(PartitionIndex).zip(&topic.ends) {
            let id = PartitionId::new(topic.name.clone(), topic.id, index);
            let partition = self.archive.partition(id);
            let manifest = partition.manifest().await?;
            let segments = partition.segments(&manifest.entries).await?;
            let segments = Vec::from_iter(segments.iter().map(Segment::metadata));
            // The last trim goes to the log's end, to also cover records that are pinned but not
            // uploaded yet.
            let before =
                if all_expired { Some(end) } else { retention.expired_to(&segments, 0, now) };
            if let Some(before) = before.filter(|&before| before > manifest.trimmed_to) {
                trim(&partition, before).await?;
            }
        }
        if !all_expired {
            return Ok(());
        }
        blocking(|| {
            let registry = &mut *lock(&self.registry);
            registry.expiring.retain(|it| it.id != topic.id);
            self.save_registry(registry)
        })
    }
}

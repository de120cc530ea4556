//! How close retention is to records that consumer groups have yet to read.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::archive::{Archive, Partition, PartitionId};
use crate::base::globs::Rules;
use crate::base::{ErrorKind, Result, Timestamp, TopicName};
use crate::cleanup::Policy;
use crate::format::Offset;
use crate::serve::groups::CommittedOffsets;

const MAX_SERIES: usize = 10_000;

/// One consumer group's lag in one topic's archive.
pub struct GroupLag {
    pub group: String,
    pub topic: TopicName,
    /// Archived offsets that the group has not read, over all partitions.
    pub offsets: u64,
    /// The time until retention by age deletes the first unread offset.
    pub retention_margin: Option<Duration>,
}

/// One group's lag in one partition.
struct PartitionLag<'a> {
    group: &'a String,
    unread_offsets: u64,
    /// When retention by age deletes the first unread segment.
    expires_at: Option<Timestamp>,
}

async fn partition_lags<'a>(
    partition: &Partition,
    age: Option<Duration>,
    group_offsets: Vec<(&'a String, Offset)>,
) -> Result<Vec<PartitionLag<'a>>> {
    let Some(versioned) = partition.load().await? else { return Ok(Vec::new()) };
    let manifest = &versioned.manifest;
    let mut found = Vec::new();
    for (group, offset) in group_offsets {
        let first_unread = partition
            .walk(&manifest.entries, move |extent| age.is_some() && extent.offsets.end > offset)
            .next()
            .await?;
        let unread_offsets =
            (manifest.next_offset - offset.max(manifest.start_offset)).max(0) as u64;
        let expires_at =
            first_unread.zip(age).map(|(segment, age)| segment.metadata().newest() + age);
        found.push(PartitionLag { group, unread_offsets, expires_at });
    }
    Ok(found)
}

/// Returns the lags, with those nearest to expiry first. A damaged partition is left out. Any other
/// failure is an error, so that the caller's cache keeps its last measurement.
pub async fn measure(
    archive: &Archive,
    groups: &[CommittedOffsets],
    policies: &Rules<Policy>,
) -> Result<Vec<GroupLag>> {
    let mut group_offsets: BTreeMap<PartitionId, Vec<(&String, Offset)>> = BTreeMap::new();
    for (group, committed) in groups.iter().flatten() {
        // A group may have committed offsets for an earlier incarnation both as `<name>` and as
        // `<name>.<id>`. The higher offset counts.
        let mut furthest = BTreeMap::new();
        for ((name, index), at) in committed {
            let Some(topic) = name.topic(at.topic_id) else { continue };
            let id = PartitionId::new(topic, at.topic_id, *index);
            let offset = furthest.entry(id).or_insert(at.offset);
            *offset = at.offset.max(*offset);
        }
        for (id, offset) in furthest {
            group_offsets.entry(id).or_default().push((group, offset));
        }
    }
    let mut lags = BTreeMap::new();
    let now = archive.system.now();
    for (id, group_offsets) in group_offsets {
        let topic = id.topic.clone();
        let age = policies.of(&id.topic).retention.age;
        let partition = archive.partition(id);
        let found = match partition_lags(&partition, age, group_offsets).await {
            Err(error) if error.kind() == ErrorKind::Damaged => {
                tracing::warn!(%error, "cannot tell how far groups lag in this partition");
                continue;
            }
            other => other?,
        };
        for PartitionLag { group, unread_offsets, expires_at } in found {
            let retention_margin = expires_at.map(|at| at.since(now));
            let blank = || GroupLag {
                group: group.clone(),
                topic: topic.clone(),
                offsets: 0,
                retention_margin: None,
            };
            let lag = lags.entry((group, topic.clone())).or_insert_with(blank);
            lag.offsets += unread_offsets;
            lag.retention_margin = lag.retention_margin.into_iter().chain(retention_margin).min();
        }
    }
    let mut lags: Vec<GroupLag> = lags.into_values().collect();
    lags.sort_by_key(|lag| lag.retention_margin.unwrap_or(Duration::MAX));
    lags.truncate(MAX_SERIES);
    Ok(lags)
}

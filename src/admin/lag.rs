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

pub struct Lag {
    pub group: String,
    pub topic: TopicName,
    /// Archived offsets that the group has not read, over all partitions.
    pub offsets: u64,
    /// Until the first of them expires by age.
    pub margin: Option<Duration>,
}

/// How many offsets each group has not read, and when the first of them expires.
async fn standings<'a>(
    partition: &Partition,
    age: Option<Duration>,
    readers: Vec<(&'a String, Offset)>,
) -> Result<Vec<(&'a String, u64, Option<Timestamp>)>> {
    let (Some(snapshot), mut found) = (partition.load().await?, Vec::new()) else {
        return Ok(Vec::new());
    };
    let manifest = &snapshot.manifest;
    for (group, offset) in readers {
        let unread = partition
            .walk(&manifest.entries, move |extent| age.is_some() && extent.offsets.end > offset)
            .next()
            .await?;
        let behind = (manifest.next_offset - offset.max(manifest.start_offset)).max(0) as u64;
        found.push((
            group,
            behind,
            unread.zip(age).map(|(segment, age)| segment.metadata().newest() + age),
        ));
    }
    Ok(found)
}

/// A damaged partition is left out. Any other failure leaves the last measure standing.
pub async fn measure(
    archive: &Archive,
    groups: &[CommittedOffsets],
    policies: &Rules<Policy>,
) -> Result<Vec<Lag>> {
    let mut readers: BTreeMap<PartitionId, Vec<(&String, Offset)>> = BTreeMap::new();
    for (group, committed) in groups.iter().flatten() {
        // A group may have read an earlier topic under both of its names.
        let mut furthest = BTreeMap::new();
        for ((name, index), at) in committed {
            let Some(topic) = name.topic(at.topic_id) else { continue };
            let id = PartitionId::new(topic, at.topic_id, *index);
            let offset = furthest.entry(id).or_insert(at.offset);
            *offset = at.offset.max(*offset);
        }
        for (id, offset) in furthest {
            readers.entry(id).or_default().push((group, offset));
        }
    }
    let (mut lags, now) = (BTreeMap::new(), archive.system.now());
    for (id, readers) in readers {
        let (topic, age, partition) =
            (id.topic.clone(), policies.of(&id.topic).retention.age, archive.partition(id));
        let found = match standings(&partition, age, readers).await {
            Err(error) if error.kind() == ErrorKind::Damaged => {
                tracing::warn!(%error, "cannot tell how far groups lag in this partition");
                continue;
            }
            other => other?,
        };
        for (group, behind, expires_at) in found {
            let margin = expires_at.map(|at| at.since(now));
            let blank =
                || Lag { group: group.clone(), topic: topic.clone(), offsets: 0, margin: None };
            let lag = lags.entry((group, topic.clone())).or_insert_with(blank);
            lag.offsets += behind;
            lag.margin = lag.margin.into_iter().chain(margin).min();
        }
    }
    let mut lags: Vec<Lag> = lags.into_values().collect();
    lags.sort_by_key(|lag| lag.margin.unwrap_or(Duration::MAX));
    lags.truncate(MAX_SERIES);
    Ok(lags)
}

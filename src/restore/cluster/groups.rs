//! Moves each consumer group to the record that it would have read next.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::progress::{CopyProgress, PROGRESS_GROUP};
use super::{ClusterPlan, Context, CopiedPartition, TargetTopic};
use crate::archive::Topic;
use crate::archive::cluster_metadata::Groups;
use crate::base::{Error, Result, Timestamp, TopicName};
use crate::client::GroupPosition;
use crate::format::{LeaderEpoch, Offset, PartitionIndex, TopicId};

/// What a group had committed in one partition of the old cluster.
pub(super) struct SavedPosition {
    pub group: String,
    /// Its topic's place in `ClusterPlan::topics`.
    pub topic: usize,
    pub index: PartitionIndex,
    saved: GroupPosition,
    /// In the archive as it is now, which differs if the group was ahead of an adoption.
    pub offset: Offset,
    /// How far it was ahead then.
    lost: i64,
}

/// Where a group goes in one partition.
#[derive(Debug, Serialize)]
pub struct GroupMove {
    pub group: String,
    pub topic: TopicName,
    pub partition: PartitionIndex,
    pub saved_offset: Offset,
    pub offset: Offset,
    /// How many offsets the group had read that the archive never got.
    pub lost_offsets: i64,
    /// At most this many records come again, since the archive has changed after their copy.
    pub repeated_records: i64,
    /// Present if the group is further on already. It then stays there.
    pub stays_at: Option<Offset>,
    #[serde(skip)]
    metadata: String,
}

/// How many offsets the disaster is known to have cost. The old cluster may have had more, which no
/// group had read.
pub fn offsets_lost(moves: &[GroupMove]) -> i64 {
    let mut by_partition = BTreeMap::new();
    for each in moves {
        let lost = by_partition.entry((&each.topic, each.partition)).or_insert(0);
        *lost = each.lost_offsets.max(*lost);
    }
    by_partition.into_values().fold(0, i64::saturating_add)
}

/// Follows an offset of the cluster that knew the topic by `topic_id` through the next adoption. If
/// it was beyond the archive's end, it goes to the new cluster's first record. Also returns how far
/// beyond it was.
pub(super) fn after_adoption(
    topic: &Topic,
    index: PartitionIndex,
    topic_id: TopicId,
    offset: Offset,
) -> (Offset, i64) {
    let adoptions = topic.adoptions_of(index);
    let own = adoptions.iter().position(|adoption| adoption.topic_id == topic_id);
    match adoptions.get(own.map_or(0, |nth| nth + 1)) {
        Some(next) if offset > next.markers.start => {
            (next.markers.end, offset - next.markers.start)
        }
        _ => (offset, 0),
    }
}

impl ClusterPlan {
    pub(super) async fn find_positions(&mut self, metadata_time: Option<Timestamp>) -> Result<()> {
        let Context { archive, settings, .. } = &self.context;
        let Some(mut saved) = archive.cluster_metadata_at::<Groups>(metadata_time).await? else {
            return Ok(());
        };
        self.groups_saved_at = Some(saved.saved_at);
        saved.contents.retain(|name, _| {
            name != PROGRESS_GROUP && settings.groups.as_ref().is_none_or(|it| it.matches(name))
        });
        for (group, topics) in &saved.contents {
            for (nth, TargetTopic { source, .. }) in self.topics.iter().enumerate() {
                let Some(found) = topics.get(&source.name).filter(|it| source.has_id(it.topic_id))
                else {
                    continue;
                };
                for (&index, saved) in
                    found.partitions.iter().filter(|(index, _)| index.0 < source.partitions())
                {
                    let followed = source
                        .archived
                        .as_ref()
                        .map(|it| after_adoption(it, index, found.topic_id, saved.offset));
                    let (offset, lost) = followed.unwrap_or((saved.offset, 0));
                    self.positions.push(SavedPosition {
                        group: group.clone(),
                        topic: nth,
                        index,
                        saved: saved.clone(),
                        offset,
                        lost,
                    });
                }
            }
        }
        Ok(())
    }

    /// Fails if a pattern of `--group` chooses nothing. Its consumers would start without offsets.
    pub(super) fn check_group_patterns(&self) -> Result<()> {
        let Some(globs) = &self.context.settings.groups else { return Ok(()) };
        let used = BTreeSet::from_iter(self.groups().into_iter().flat_map(|it| globs.matching(it)));
        match globs.patterns().find(|pattern| !used.contains(pattern)) {
            Some(unused) => Err(Error::usage(format_args!(
                "--group: no group that matches {unused:?} has saved offsets in the chosen topics"
            ))),
            None => Ok(()),
        }
    }

    /// The groups to move.
    pub fn groups(&self) -> BTreeSet<&str> {
        self.positions.iter().map(|position| position.group.as_str()).collect()
    }

    pub(super) async fn check_groups(&mut self) -> Result<()> {
        let client = &self.context.client;
        let live = client.persist(|| client.groups_with_members(&self.cluster)).await?;
        let live = self.groups().into_iter().filter(|group| live.contains(*group)).map(|group| {
            Error::refused(format_args!("the group {group:?} has live members"))
                .remedy("stop them, or choose the other groups with --group")
        });
        let mut refusals = Vec::from_iter(live);
        let mut unready = BTreeSet::new();
        for position in self.positions.iter().filter(|_| !self.context.settings.parts.records) {
            let topic = &self.topics[position.topic];
            let is_archived =
                self.context.archived_partition(&topic.source, position.index).is_some();
            if is_archived
                && !topic.keeps_offsets()
                && !self.progress(topic, position.index)?.is_some_and(|it| it.is_finished)
            {
                unready.insert(&topic.name);
            }
        }
        refusals.extend(unready.into_iter().map(|name| {
            Error::refused("its groups have no records to go back to")
                .remedy("first adopt the archive, or copy with --only records")
                .at(name)
        }));
        self.refusals.extend(refusals);
        Ok(())
    }

    /// Works out where each group goes. A partition that this run has failed to copy is left out.
    pub async fn group_moves(&self, copied: &[CopiedPartition]) -> Result<Vec<GroupMove>> {
        let copied =
            BTreeMap::from_iter(copied.iter().map(|it| ((&it.topic, it.partition), &it.progress)));
        let mut archive_ends = BTreeMap::new();
        let mut moves = Vec::new();
        for position in &self.positions {
            let SavedPosition { group, index, saved, .. } = position;
            let topic = &self.topics[position.topic];
            let mut planned = GroupMove {
                group: group.clone(),
                topic: topic.name.clone(),
                partition: *index,
                saved_offset: saved.offset,
                offset: position.offset,
                lost_offsets: position.lost,
                repeated_records: 0,
                stays_at: None,
                metadata: saved.metadata.clone(),
            };
            match self.context.archived_partition(&topic.source, *index) {
                Some(partition) if !topic.keeps_offsets() => {
                    let progress = copied.get(&(&topic.name, *index)).copied().cloned();
                    let progress = progress.or(self.progress(topic, *index)?);
                    let Some(progress) = progress.filter(|it| it.is_finished) else { continue };
                    if !archive_ends.contains_key(&partition.id) {
                        archive_ends
                            .insert(partition.id.clone(), partition.manifest().await?.next_offset);
                    }
                    planned.lost_offsets += (position.offset - archive_ends[&partition.id]).max(0);
                    (planned.offset, planned.repeated_records) =
                        self.copied_offset(topic, position, &progress).await?;
                }
                Some(_) => {}
                // Whatever the partition gets is new to the group.
                None if topic.source.archived.is_some() || !topic.keeps_offsets() => {
                    planned.offset = Offset::ZERO
                }
                None => {}
            }
            let committed =
                self.committed.get(group).and_then(|it| it.get(&topic.name)?.partitions.get(index));
            planned.stays_at =
                committed.map(|it| it.offset).filter(|&offset| offset > planned.offset);
            moves.push(planned);
        }
        Ok(moves)
    }

    /// The new offset of the first record from `position` on, and by how much it may be too low.
    async fn copied_offset(
        &self,
        topic: &TargetTopic,
        position: &SavedPosition,
        progress: &CopyProgress,
    ) -> Result<(Offset, i64)> {
        let (below, above) = progress.marks_around(position.offset);
        let source = match below == above {
            true => None,
            false => self.context.source_records(topic, position.index).await?,
        };
        let Some(mut source) = source else { return Ok((below.target, 0)) };
        source.close_at(progress.closed_at).await?;
        let before = source.count(below.source..position.offset).await?;
        let after = source.count(position.offset..above.source).await?;
        // The records that the archive has lost since may have been on either side.
        Ok((
            (below.target + before).min(above.target),
            (above.target - below.target - before - after).max(0),
        ))
    }

    /// Commits the moves, and returns an error for each group that could not be moved.
    pub async fn move_groups(&self, moves: &[GroupMove]) -> Vec<Error> {
        let client = &self.context.client;
        let mut errors = Vec::new();
        for moves in moves.chunk_by(|left, right| left.group == right.group) {
            let positions = moves.iter().filter(|it| it.stays_at.is_none()).map(|it| {
                // The old cluster's epoch means nothing here, and a consumer would validate against it.
                let position = GroupPosition {
                    offset: it.offset,
                    leader_epoch: LeaderEpoch::NONE,
                    metadata: it.metadata.clone(),
                };
                ((it.topic.clone(), it.partition), position)
            });
            let positions = Vec::from_iter(positions);
            let group = &moves[0].group;
            if !positions.is_empty() {
                let committed = client.persist(|| client.commit_offsets(group, &positions)).await;
                errors
                    .extend(committed.err().map(|error| error.at(format_args!("group {group:?}"))));
            }
        }
        errors
    }
}
